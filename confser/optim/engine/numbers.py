"""Records how a function works out its numbers, so that a later step need only repeat that arithmetic."""

import operator
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NoReturn, ParamSpec, TypeVar, cast

P = ParamSpec("P")
R = TypeVar("R")


class Arithmetic:
    """Calls on numbered cells. The first cells take the inputs."""

    def __init__(self, inputs: int) -> None:
        self._cells: list[Any] = [None] * inputs
        self._calls: list[tuple[int, Callable[..., Any], Callable[[list[Any]], Any], bool]] = []
        self.inputs = [Number(self, cell) for cell in range(inputs)]

    def call(self, function: Callable[..., Any], *operands: Any) -> "Number":
        fetch = operator.itemgetter(*map(self._cell_of, operands))
        self._calls.append((cell := self._cell_of(None), function, fetch, len(operands) > 1))
        return Number(self, cell)

    def function_for(self, outputs: Sequence[Any]) -> Callable[..., tuple[float, ...]]:
        """From the inputs to the values of `outputs`, which are stand-ins or plain numbers."""
        wanted, calls, known = list(map(self._cell_of, outputs)), self._calls, self._cells[len(self.inputs) :]

        def values(*inputs: Any) -> tuple[float, ...]:
            cells = [*inputs, *known]
            for cell, function, fetch, takes_several in calls:
                cells[cell] = function(*fetch(cells)) if takes_several else function(fetch(cells))
            return tuple([float(cells[cell]) for cell in wanted])

        return values

    def _cell_of(self, value: Any) -> int:
        if type(value) is Number:
            return value.cell
        self._cells.append(value)
        return len(self._cells) - 1


def _operators(function: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def method(self: "Number", other: Any) -> Any:
        is_number = isinstance(other, int | float | Number)
        return self.arithmetic.call(function, self, other) if is_number else NotImplemented

    return method, lambda self, other: self.arithmetic.call(function, other, self)


class Number:
    """Stands in for a number that changes from step to step. Nothing can branch on it."""

    __slots__ = ("arithmetic", "cell")

    def __init__(self, arithmetic: Arithmetic, cell: int) -> None:
        self.arithmetic = arithmetic
        self.cell = cell

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)

    def __bool__(self, *other: object) -> NoReturn:
        raise TypeError("a number that changes from step to step cannot be tested")

    __eq__ = __bool__


def each_step(function: Callable[P, R]) -> Callable[P, R]:
    """Makes a function of numbers take stand-ins too. It is then called at each step, with their values."""

    @wraps(function)
    def wrapper(*operands: Any, **options: Any) -> Any:
        for operand in operands:
            if type(operand) is Number:
                return operand.arithmetic.call(function, *operands)
        return function(*operands, **options)

    return cast(Callable[P, R], wrapper)
