"""Runs recorded operations with numpy, over pieces that stay in the cache, without allocating."""

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from confser.optim.engine.tracing import INPUT, Operation

# Smaller pieces spend too much of their time holding the GIL, and larger ones leave the cache.
PIECE = 1 << 17


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.buffers: dict[np.dtype[Any], list[NDArray[Any]]] = {}


_scratch = _Scratch()


def aligned_zeros(size: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Zeros that start on a cache line, so that no vector load straddles two."""
    padded = np.zeros(size + 64 // dtype.itemsize, dtype)
    start = -padded.ctypes.data % 64 // dtype.itemsize
    return padded[start : start + size]


def scratch(dtype: np.dtype[Any], count: int) -> list[NDArray[Any]]:
    """This thread's own buffers of one piece each."""
    buffers = _scratch.buffers.setdefault(dtype, [])
    while len(buffers) < count:
        buffers.append(aligned_zeros(PIECE, dtype))
    return buffers[:count]


def define(name: str, lines: Sequence[str], names: dict[str, Any]) -> Callable[..., Any]:
    """The function whose source, after its name, is `lines`, and which sees `names` as its globals."""
    namespace = {**names, "__name__": __name__}
    # numba files its cache under the function's name, beside the file that the code claims to be from.
    exec(compile(f"def {name}" + "\n".join(lines), __file__, "exec"), namespace)
    function: Callable[..., Any] = namespace[name]
    return function


@lru_cache(maxsize=1024)
def ufunc_calls(
    operations: tuple[Operation, ...], results: tuple[int, ...]
) -> tuple[Callable[..., None], int]:
    """A function of the arrays, some spare arrays and the constants, which stores result i in array i; and
    how many spare arrays it takes."""
    calls, spare = _allocate(operations, results)
    registers = ", ".join(f"r{index}" for index in range(operations.count(INPUT) + spare))
    lines = [f"({registers}, *c):"]
    for index, (_, operands, target) in enumerate(calls):
        names = ", ".join(f"r{operand}" if operand >= 0 else f"c[{~operand}]" for operand in operands)
        lines.append(f"    f{index}({names}, out=r{target})")
    return define("calls", lines, {f"f{index}": call[0] for index, call in enumerate(calls)}), spare


# numba is silent too, and a warning turned into an error would leave half a step.
silently = np.errstate(all="ignore")


class NumpyKernel:
    """Stores result i in array i, for flat arrays of at most one piece."""

    def __init__(
        self, operations: tuple[Operation, ...], results: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        self._dtype = dtype
        self._local = threading.local()
        self._calls, self._spare = ufunc_calls(operations, results)

    @silently
    def __call__(self, *arguments: Any) -> None:
        *arrays, constants = arguments
        local = self._local
        if getattr(local, "size", None) != len(arrays[0]):
            self._prepare(len(arrays[0]), len(constants))
        local.numbers[:] = constants
        self._calls(*arrays, *local.others)

    def _prepare(self, size: int, constants: int) -> None:
        """The arguments after the arrays, which this thread keeps while the size stays the same."""
        numbers = np.empty(constants, self._dtype)
        spare = [buffer[:size] for buffer in scratch(self._dtype, self._spare)]
        # ufuncs take 0-d arrays faster than Python's numbers.
        self._local.others = spare + [numbers[k, ...] for k in range(constants)]
        self._local.numbers, self._local.size = numbers, size


def _allocate(
    operations: Sequence[Operation], results: Sequence[int]
) -> tuple[list[tuple[Any, tuple[int, ...], int]], int]:
    """The calls on registers, and how many scratch registers they need. Work is in place where it can be."""
    inputs = operations.count(INPUT)
    last_use = {operand: index for index, (_, *operands) in enumerate(operations) for operand in operands}
    last_use.update(dict.fromkeys(results, len(operations)))
    register_of = {index: index for index in range(inputs)}
    free = [index for index in range(len(results)) if index not in last_use]
    registers = inputs
    calls = []
    for index, (function, *operands) in enumerate(operations[inputs:], inputs):
        sources = tuple(register_of[operand] if operand >= 0 else operand for operand in operands)
        ended = {register_of[operand] for operand in operands if operand >= 0 and last_use[operand] == index}
        # Arrays that take no result are read-only.
        ended -= set(range(len(results), inputs))
        free += ended
        home = results.index(index) if index in results else None
        if home is not None and home in free:
            target = home
        else:
            # A result must not sit in another result's array.
            in_place = sorted(register for register in ended if home is None or register >= inputs)
            choices = in_place or [register for register in free if register >= inputs]
            target = choices[0] if choices else registers
        if target in free:
            free.remove(target)
        registers = max(registers, target + 1)
        register_of[index] = target
        calls.append((function, sources, target))
    strays = [
        (home, register_of[result]) for home, result in enumerate(results) if register_of[result] != home
    ]
    return calls + [(np.positive, (register,), home) for home, register in strays], registers - inputs
