"""Runs an elementwise function over flat arrays, with numpy or numba, on any number of threads.

The function is written once. Every way of running it gives the same bits.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from confser.optim.engine.blocked import PIECE, NumpyKernel
from confser.optim.engine.compiled import DTYPES, Kernel, Upgradable, bits_of, fuse, probe_values
from confser.optim.engine.formulas import Formula
from confser.optim.engine.norms import WORTH_A_THREAD, task_count
from confser.optim.engine.tracing import INPUT, Operation, Traced, as_one_operation, trace
from confser.threads import Task, run_tasks, thread_count

__all__ = [
    "DTYPES",
    "Elementwise",
    "Formula",
    "Job",
    "Recording",
    "Traced",
    "as_one_operation",
    "prepare",
    "record",
]

# What a rule computes with: an array, or the stand-in that records what is done to it.
Elementwise: TypeAlias = Any

# A program, its flat arrays of one length, and its constants.
Job = tuple[Upgradable, Sequence[NDArray[Any]], tuple[float, ...]]

Recording = tuple[Upgradable, tuple[Any, ...]]


def record(function: Callable[..., Sequence[Elementwise]], inputs: int, dtype: np.dtype[Any]) -> Recording:
    """A program that replaces the function's first arrays by its results, and the constants that it met."""
    operations, results, constants = trace(function, inputs)
    return _program(operations, results, len(constants), dtype), constants


def prepare(jobs: Sequence[Job]) -> Callable[[], None]:
    """Choose or compile the kernels of jobs whose arrays do not overlap, and return what runs them."""
    if len(jobs) == 1:
        program, arrays, constants = jobs[0]
        if len(arrays[0]) <= PIECE:
            # For a small model, the planning below would take as long as the arithmetic.
            return partial(program.choose(len(arrays[0])), *arrays, constants)
    work: dict[Upgradable, int] = {}
    total = 0
    for program, arrays, _ in jobs:
        work[program] = work.get(program, 0) + len(arrays[0])
        total += len(arrays[0])
    kernels = {program: program.choose(size) for program, size in work.items()}
    threads = thread_count() if total >= max(WORTH_A_THREAD, len(jobs) * PIECE // 16) else 1
    tasks: list[Task] = []
    for program, arrays, constants in jobs:
        kernel, size = kernels[program], len(arrays[0])
        piece = PIECE if kernel is program.plain else -(-total // task_count(total, threads))
        if size <= piece:
            tasks.append((kernel, (*arrays, constants)))
        else:
            for at in range(0, size, piece):
                tasks.append((kernel, (*[array[at : at + piece] for array in arrays], constants)))
    return partial(run_tasks, tasks, threads)


@lru_cache(maxsize=256)
def _program(
    operations: tuple[Operation, ...], results: tuple[int, ...], constants: int, dtype: np.dtype[Any]
) -> Upgradable:
    def probe(kernel: Kernel) -> bytes:
        arrays = probe_values(operations.count(INPUT), dtype)
        kernel(*arrays, tuple(np.random.default_rng(0).uniform(0.1, 0.9, constants).tolist()))
        return bits_of(arrays)

    plain = NumpyKernel(operations, results, dtype)
    return Upgradable(plain, lambda: fuse(operations, results, constants, dtype), probe)
