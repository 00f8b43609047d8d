"""Elementwise functions of arrays of any layout, as layers need them, with the same bits on both engines."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial
from itertools import repeat
from math import prod
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from confser.optim.engine.blocked import PIECE, scratch, silently, ufunc_calls
from confser.optim.engine.compiled import DTYPES, Kernel, Upgradable, may_compile
from confser.optim.engine.stages import stages_of
from confser.optim.engine.strided import Shape, plan_loops, strided_kernel, table_of
from confser.optim.engine.tracing import Recorded, Traced, trace

Array = NDArray[Any]
Outputs = Array | Sequence[Array]
# A function, and its arguments at each step.
_Calls = tuple[Callable[..., None], list[Any]]

# Below this, describing the arrays to a compiled loop takes longer than numpy's passes over them.
WORTH_A_LOOP = 1 << 14
_WORTH_LOOPS_BY_STEP = 6
# A model has a dozen formulas to compile, so each waits for this many times the values that a rule waits for.
_PATIENCE = 16
# How many values numpy could have done in the time that it takes to start one step's calls.
_LEAST_WORK_PER_STEP = 1 << 13


class Formula:
    """A function of arrays, written as an updater's rule is, that is called like a ufunc.

    The inputs broadcast to the outputs' shape. An output may be one of the inputs, as the very same object,
    and must not overlap them otherwise.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._program = cache(self._record)

    def __call__(self, *inputs: Any, out: Outputs | None = None) -> Array:
        """Returns the first output. Without `out` there is one, laid out as the first input."""
        if type(inputs[0]) is Traced:
            return cast(Array, self._function(*inputs))
        if out is None:
            out = np.empty_like(inputs[0])
        if type(self._function) is np.ufunc and inputs[0].size < WORTH_A_LOOP:
            return cast(Array, self._function(*inputs, out=out))
        program, arrays = self._bind(inputs, out)
        program.run(arrays)
        return arrays[0]

    def by_step(self, *inputs: Array, out: Outputs) -> Callable[[int], None]:
        """A function that computes one index of the first axis, whose inputs may be earlier steps' outputs.

        An array whose first axis has length 1 serves every step, as an output too. Call it with numpy's
        warnings turned off.
        """
        program, arrays = self._bind(inputs, out)
        return program.by_step(arrays)

    def _bind(self, inputs: Sequence[Array], out: Outputs) -> tuple["_Program", list[Array]]:
        arrays = [out] if isinstance(out, np.ndarray) else list(out)
        outputs = list(map(id, arrays))
        if set(outputs).isdisjoint(map(id, inputs)):
            arrays += inputs
            return self._program(arrays[0].dtype, range(len(outputs), len(arrays)), len(arrays)), arrays
        places = []
        for array in inputs:
            if id(array) in outputs:
                places.append(outputs.index(id(array)))
            else:
                places.append(len(arrays))
                arrays.append(array)
        return self._program(arrays[0].dtype, tuple(places), len(arrays)), arrays

    def _record(self, dtype: np.dtype[Any], places: Sequence[int], arrays: int) -> "_Program":
        def function(*values: Traced) -> Sequence[Any]:
            results = self._function(*(values[place] for place in places))
            return results if isinstance(results, tuple | list) else (results,)

        return _Program(trace(function, arrays), dtype)


class _Program:
    """A recording that stores result i in array i."""

    def __init__(self, recorded: Recorded, dtype: np.dtype[Any]) -> None:
        self._recorded, self._dtype = recorded, dtype
        self._calls, self._spare = ufunc_calls(recorded.operations, recorded.results)
        self._constants = [np.array(number, dtype) for number in recorded.constants]
        self._stages, self._extra = stages_of(recorded)
        self._plan = lru_cache(maxsize=256)(self._make_plan)

    @silently
    def run(self, arrays: list[Array]) -> None:
        first = arrays[0]
        if first.size >= WORTH_A_LOOP and len(self._stages) == 1:
            outputs = arrays[: len(self._recorded.results)]
            if not all(out.flags.writeable and out.shape == first.shape for out in outputs):
                raise ValueError("the outputs must be writable, and have one shape")
            if may_compile() and (loops := self._loops(0, arrays, first.shape, first.size, False)):
                # On this thread alone: between two matrix products, BLAS's threads spin on the other cores.
                kernel, table = loops
                kernel(table, 0, table[0])
                return
        if first.size <= PIECE // 2:
            self._calls(*arrays, *[np.empty_like(first) for _ in range(self._spare)], *self._constants)
            return
        order = sorted(range(first.ndim), key=lambda axis: -abs(first.strides[axis]))
        whole = [a if a.shape == first.shape else np.broadcast_to(a, first.shape) for a in arrays]
        buffers = scratch(self._dtype, self._spare)
        for piece in _pieces([array.transpose(order) for array in whole]):
            spare = [flat[: piece[0].size].reshape(piece[0].shape) for flat in buffers]
            self._calls(*piece, *spare, *self._constants)

    def by_step(self, arrays: list[Array]) -> Callable[[int], None]:
        length, shape = max(map(len, arrays)), arrays[0].shape[1:]
        work = length * max(prod(shape), _LEAST_WORK_PER_STEP)
        stages, extra = self._stages, self._extra
        all_loops = []
        if (length >= _WORTH_LOOPS_BY_STEP or prod(shape) >= WORTH_A_LOOP) and may_compile():
            with_extra = [*arrays, *(np.empty((1, *shape), self._dtype) for _ in range(extra))]
            all_loops = [
                self._loops(at, with_extra, (length, *shape), work, True) for at in range(len(stages))
            ]

        def with_numpy(function: Callable[..., None], spare: int, own: list[Array]) -> _Calls:
            fixed = [np.empty(shape, self._dtype) for _ in range(spare)] + self._constants
            if length == 1:
                return function, [[array[0] for array in own] + fixed]
            rows = [array if len(array) > 1 else repeat(array[0], length) for array in own]
            return function, list(zip(*rows, *map(repeat, fixed), strict=False))

        if not any(all_loops):
            return partial(_run_step, [with_numpy(self._calls, self._spare, arrays)], arrays)
        calls = [
            (loops[0], [(loops[1], t, t + 1) for t in range(length)])
            if loops
            else with_numpy(*ufunc_calls(*recorded[:2]), [with_extra[place] for place in places])
            for (recorded, places, _), loops in zip(stages, all_loops, strict=True)
        ]
        return partial(_run_step, calls, with_extra)

    def _loops(
        self, stage: int, arrays: list[Array], shape: Shape, work: int, keeps_first: bool
    ) -> tuple[Kernel, Array] | None:
        """The kernel and the table of the stage with this number, if it is compiled by now."""
        own = [arrays[place] for place in self._stages[stage].places]
        layouts = tuple([(a.shape, a.strides, a.dtype, a.flags.aligned) for a in own])
        if (plan := self._plan(stage, shape, layouts, keeps_first)) is None:
            return None
        kernels, sizes, strides = plan
        kernel = kernels.choose(work // _PATIENCE)
        return None if kernel is kernels.plain else (kernel, table_of(own, sizes, strides))

    def _make_plan(
        self, stage: int, shape: Shape, layouts: tuple[Any, ...], keeps_first: bool
    ) -> tuple[Upgradable, list[int], list[int]] | None:
        (recorded, _, is_fusable), dtype = self._stages[stage], self._dtype
        if not is_fusable or dtype not in DTYPES or any(each[2:] != (dtype, True) for each in layouts):
            return None
        nest, sizes, strides = plan_loops(shape, [each[:2] for each in layouts], dtype.itemsize, keeps_first)
        return strided_kernel(recorded, dtype, nest), sizes, strides


def _run_step(calls: list[_Calls], kept_alive: list[Array], t: int) -> None:
    for function, arguments in calls:
        function(*arguments[t])


def _pieces(arrays: list[Array]) -> Iterator[list[Array]]:
    """Arrays of one shape, cut along their first axes into pieces that fit the scratch buffers."""
    if rows := PIECE // arrays[0][0].size:
        for at in range(0, len(arrays[0]), rows):
            yield [array[at : at + rows] for array in arrays]
    else:
        for row in zip(*arrays, strict=True):
            yield from _pieces(list(row))
