"""Records what an elementwise function does to its arrays.

The function is called with stand-ins for the arrays. Each number meets them as a constant of their dtype.
"""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NamedTuple, NoReturn

import numpy as np

from confser.errors import ConfigError
from confser.optim.engine.numbers import Number

# A function and its operands. Operand i >= 0 is the result of operation i, where the inputs come first;
# operand ~k is constant k.
Operation = tuple[Any, ...]
INPUT: Operation = (None,)


def _binary(ufunc: np.ufunc, reflected: bool = False) -> Callable[["Traced", Any], "Traced"]:
    if reflected:
        return lambda self, other: self._emit(ufunc, other, self)
    return lambda self, other: self._emit(ufunc, self, other)


class Recorded(NamedTuple):
    operations: tuple[Operation, ...]
    results: tuple[int, ...]  # the operation that gives each
    constants: tuple[Any, ...]


class Traced:
    """Stands in for an array."""

    __slots__ = ("constants", "index", "operations")

    def __init__(self, operations: list[Operation], constants: list[Any], index: int) -> None:
        self.operations = operations
        self.constants = constants
        self.index = index

    __add__, __radd__ = _binary(np.add), _binary(np.add, reflected=True)
    __sub__, __rsub__ = _binary(np.subtract), _binary(np.subtract, reflected=True)
    __mul__, __rmul__ = _binary(np.multiply), _binary(np.multiply, reflected=True)
    __truediv__, __rtruediv__ = _binary(np.divide), _binary(np.divide, reflected=True)
    __rpow__ = _binary(np.power, reflected=True)
    __lt__, __le__ = _binary(np.less), _binary(np.less_equal)
    __gt__, __ge__ = _binary(np.greater), _binary(np.greater_equal)
    __eq__, __ne__ = _binary(np.equal), _binary(np.not_equal)  # type: ignore[assignment]
    __and__, __or__ = _binary(np.logical_and), _binary(np.logical_or)

    def __neg__(self) -> "Traced":
        return self._emit(np.negative, self)

    def __abs__(self) -> "Traced":
        return self._emit(np.absolute, self)

    def __invert__(self) -> "Traced":
        return self._emit(np.logical_not, self)

    def __pow__(self, exponent: Any) -> "Traced":
        if isinstance(exponent, Real) and float(exponent) in (0.5, 2):
            return self._emit(np.square if exponent == 2 else np.sqrt, self)
        return self._emit(np.power, self, exponent)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> "Traced":
        if method != "__call__" or options or ufunc.nout != 1 or ufunc.signature:
            _refuse(f"np.{ufunc.__name__} as a reduction or with options")
        if ufunc is np.power and operands[0] is self:
            return Traced.__pow__(self, operands[1])
        return self._emit(ufunc, *operands)

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> "Traced":
        if function is np.where and len(operands) == 3:
            return self._emit(where, *operands)
        if function is not np.clip or len(operands) != 3 or options:
            _refuse(f"np.{function.__name__}")
        value, low, high = operands
        raised: Traced = value if low is None else self._emit(np.maximum, value, low)
        return raised if high is None else self._emit(np.minimum, raised, high)

    def __bool__(self) -> NoReturn:
        _refuse("`if`, `min` or `max` on an array")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse(f"an array's `.{name}`")

    def _emit(self, function: Any, *values: Any) -> "Traced":
        operation, operations, constants = [function], self.operations, self.constants
        for value in values:
            if type(value) is Traced:
                operation.append(value.index)
            else:
                operation.append(~len(constants))
                constants.append(value if type(value) is float else _number(value))
        operations.append(tuple(operation))
        return Traced(operations, constants, len(operations) - 1)


def as_one_operation(function: Callable[..., Any], *operands: Traced) -> Traced:
    """Record `function(*arrays, out=array)` without looking into it. It is never compiled."""
    return operands[0]._emit(function, *operands)


def where(condition: Any, yes: Any, no: Any, out: Any) -> None:
    """`np.where`, called like a ufunc."""
    out[...] = np.where(condition, yes, no)


def trace(function: Callable[..., Sequence[Any]], inputs: int) -> Recorded:
    operations = [INPUT] * inputs
    constants: list[Any] = []
    arrays = [Traced(operations, constants, index) for index in range(inputs)]
    results: list[int] = []
    for value in function(*arrays):
        # Each result is stored in a place of its own, so it needs an operation of its own.
        if type(value) is not Traced or value.index < inputs or value.index in results:
            value = arrays[0]._emit(np.positive, value)
        results.append(value.index)
    return Recorded(tuple(operations), tuple(results), tuple(constants))


def _number(value: Any) -> float | Number:
    if type(value) is Number:
        return value
    if not isinstance(value, Real):
        raise ConfigError(
            f"a rule can combine its arrays only with numbers, not with {value!r}; "
            "to get the current value of a scheduled field, name it as a keyword-only argument"
        )
    return float(value)


def _refuse(what: str) -> NoReturn:
    raise ConfigError(
        f"a rule must be elementwise and pure, so it cannot use {what}; "
        "it may use operators, numpy's ufuncs, np.where and np.clip"
    )
