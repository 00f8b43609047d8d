"""Sums of squares whose bits depend on the values alone: not on the engine, the threads or the machine.

An array is cut into chunks. In a chunk, value i is added to lane i % 256 in the array's dtype; the lanes are
then added in order, in float64. `math.fsum` adds the chunks, so their order does not matter.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from confser.optim.engine import compiled
from confser.optim.engine.blocked import PIECE, scratch
from confser.threads import Task, run_tasks, thread_count

# Waking a thread costs as much as updating about 50,000 values.
WORTH_A_THREAD = 200_000

_LANES = 256
CHUNK = 1 << 16

# The start and stop of each chunk, and where its sum goes.
Chunks = tuple[NDArray[Any], NDArray[np.int64], NDArray[np.int64], NDArray[np.float64]]


def chunk_bounds(start: int, size: int) -> list[tuple[int, int]]:
    return [(at, min(at + CHUNK, start + size)) for at in range(start, start + size, CHUNK)]


def task_count(size: int, threads: int) -> int:
    """How many tasks to cut compiled work into. More even out a late thread, but each takes the GIL."""
    return 1 if threads == 1 else threads * min(max(size // (threads * 500_000), 2), 8)


def fill_sums(jobs: Sequence[Chunks], size: int) -> None:
    """Compute the sum of squares of every chunk. The chunks hold `size` values in all."""
    threads = thread_count() if size >= 2 * WORTH_A_THREAD else 1
    kernels = {dtype: _kernel(dtype).choose(size) for dtype in {values.dtype for values, *_ in jobs}}
    step = math.ceil(sum(len(sums) for *_, sums in jobs) / task_count(size, threads))
    tasks: list[Task] = []
    for values, starts, stops, sums in jobs:
        for at in range(0, len(sums), step):
            part = slice(at, at + step)
            tasks.append((kernels[values.dtype], (values, starts[part], stops[part], sums[part])))
    run_tasks(tasks, threads)
    for values, starts, stops, sums in jobs:
        # The squares of an exploding float32 gradient overflow long before the gradient does.
        if values.dtype == np.float32 and sums.max() == math.inf:
            for i in np.flatnonzero(np.isinf(sums)):
                sums[i] = _chunk_sum(values[starts[i] : stops[i]].astype(np.float64), np.square)


def total(sums: Sequence[float]) -> float:
    try:
        return math.fsum(sums)
    except OverflowError:
        return math.inf


def sum_of_squares(values: NDArray[Any]) -> float:
    return total(chunk_sums(values, chunks_of([values.size])))


def chunks_of(sizes: Sequence[int]) -> NDArray[np.int64]:
    """The starts and the stops of the chunks of arrays that lie end to end. No chunk spans two."""
    starts = accumulate(sizes, initial=0)
    bounds = [
        chunk for size, start in zip(sizes, starts, strict=False) for chunk in chunk_bounds(start, size)
    ]
    return np.array(bounds, np.int64).reshape(-1, 2).T.copy()


def chunk_sums(values: NDArray[Any], chunks: NDArray[np.int64]) -> list[float]:
    sums = np.empty(chunks.shape[1])
    if len(sums):
        fill_sums([(values, chunks[0], chunks[1], sums)], values.size)
    return list(sums.tolist())


def wide_norm(chunks: Sequence[NDArray[Any]]) -> Fraction | None:
    """The L2 norm of values whose squares may leave the range of their dtype. None unless all are finite."""
    peak = float(np.max([np.absolute(chunk).max() for chunk in chunks]))
    if not math.isfinite(peak):
        return None
    if not peak:
        return Fraction(0)
    exponent = math.frexp(peak)[1]
    with np.errstate(under="ignore"):
        sums = [_chunk_sum(np.ldexp(chunk, -exponent), np.square) for chunk in chunks]
    return Fraction(math.sqrt(total(sums))) * Fraction(2) ** exponent


def sum_of_magnitudes(values: NDArray[Any]) -> float:
    return total(
        [_chunk_sum(values[start:stop], np.absolute) for start, stop in chunk_bounds(0, values.size)]
    )


def norms_over(array: NDArray[Any], axes: tuple[int, ...]) -> NDArray[Any]:
    """L2 norms over `axes`, which are kept with length 1. Works through the first axis, a piece at a time."""
    sums = np.zeros([1 if axis in axes else length for axis, length in enumerate(array.shape)], array.dtype)
    rows = max(1, PIECE // max(1, math.prod(array.shape[1:])))
    for at in range(0, len(array), rows):
        target = sums if 0 in axes else sums[at : at + rows]
        target += np.square(array[at : at + rows]).sum(axes, keepdims=True)
    np.sqrt(sums, out=sums)
    return sums


def _chunk_sum(chunk: NDArray[Any], term: np.ufunc) -> float:
    (buffer,) = scratch(chunk.dtype, 1)
    size = len(chunk)
    lanes = term(chunk, buffer[:size])
    if size > _LANES:
        padded = size + -size % _LANES
        buffer[size:padded] = 0
        # Along any but the fastest axis numpy adds in plain order, not pairwise.
        lanes = np.add.reduce(buffer[:padded].reshape(-1, _LANES))
    return float(np.add.accumulate(lanes, dtype=np.float64)[-1])


def _numpy_sums(values: NDArray[Any], starts: NDArray[Any], stops: NDArray[Any], sums: NDArray[Any]) -> None:
    with np.errstate(all="ignore"):
        sums[:] = [
            _chunk_sum(values[start:stop], np.square) for start, stop in zip(starts, stops, strict=True)
        ]


def _loop_sums(values: NDArray[Any], starts: NDArray[Any], stops: NDArray[Any], sums: NDArray[Any]) -> None:
    lanes = np.empty(_LANES, values.dtype)
    for index in range(len(sums)):
        chunk = values[starts[index] : stops[index]]
        lanes[:] = 0
        whole = len(chunk) // (4 * _LANES)
        # Four rows at a time, to load and store each lane less often.
        rows = chunk[: whole * 4 * _LANES].reshape(whole, 4, _LANES)
        for row in range(whole):
            for lane in range(_LANES):
                a, b, c, d = rows[row, 0, lane], rows[row, 1, lane], rows[row, 2, lane], rows[row, 3, lane]
                lanes[lane] = lanes[lane] + a * a + b * b + c * c + d * d
        for at in range(whole * 4 * _LANES, len(chunk), _LANES):
            rest = chunk[at : at + _LANES]
            for lane in range(len(rest)):
                lanes[lane] += rest[lane] * rest[lane]
        result = 0.0
        for lane in range(min(_LANES, len(chunk))):
            result += lanes[lane]
        sums[index] = result


@cache
def _kernel(dtype: np.dtype[Any]) -> compiled.Upgradable:
    def signature(numba: Any) -> tuple[Any, ...]:
        inputs = [compiled.vector(numba, kind, readonly=True) for kind in (dtype, np.int64, np.int64)]
        return *inputs, compiled.vector(numba, np.float64, readonly=False)

    def probe(kernel: compiled.Kernel) -> bytes:
        values = np.random.default_rng(0).standard_normal(5000).astype(dtype)
        sums = np.empty(3)
        kernel(values, np.array([0, 7, 400], np.int64), np.array([7, 400, 5000], np.int64), sums)
        return sums.tobytes()

    return compiled.Upgradable(_numpy_sums, lambda: compiled.jit(_loop_sums, signature), probe)
