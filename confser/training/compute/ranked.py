"""A run on several ranks: who computes which parts, and what the ranks must have in common."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from confser.checkpoint import FlatViews, digest
from confser.errors import ConfigError
from confser.optim import Optimizer
from confser.preprocessors import Workspace
from confser.preprocessors.workspace import Array
from confser.training.compute.mpi import Mpi
from confser.training.compute.parts import Carry, Result, Work, compute_part, merge, split, zeros_like
from confser.training.data.batch import Batch


class RankedParts:
    """Like `Parts`. In each round a rank computes one part, and adds up one range of all their gradients."""

    def __init__(self, optimizer: Optimizer, devices: int, ranks: Mpi) -> None:
        self._total, self._devices, self._ranks = optimizer.grads, devices, ranks
        self._workspaces = {index: Workspace() for index in range(ranks.rank, devices, ranks.size)}
        self._grads = zeros_like(self._total)
        self._bounds, self._received = {}, {}
        for dtype, buffer in self._total.buffers.items():
            bounds = self._bounds[dtype] = [
                len(buffer) * rank // ranks.size for rank in range(ranks.size + 1)
            ]
            length = bounds[ranks.rank + 1] - bounds[ranks.rank]
            self._received[dtype] = np.empty((min(devices, ranks.size), length), buffer.dtype)

    def compute(self, work: Work, batch: Batch, carry: Carry | None) -> Result:
        ranks, whole = self._ranks, self._devices == 1
        parts = [(batch, carry)] if whole else split(batch, carry, self._devices)
        work = work if whole else work._replace(blas_threads=1)

        def compute_own() -> Result | None:
            index = first + ranks.rank
            if index >= len(parts):
                return None
            return compute_part(work, index, *parts[index], self._grads, self._workspaces[index])[0]

        results: list[Result] = []
        for first in range(0, len(parts), ranks.size):
            results += filter(None, ranks.together("training", compute_own))
            self._add(self._grads, len(results) - first, begin=first == 0)
        for dtype, buffer in self._total.buffers.items():
            ranks.complete(buffer, self._bounds[dtype])
        return results[0] if whole else merge(work.network, results)

    def _add(self, grads: FlatViews, count: int, begin: bool) -> None:
        rank = self._ranks.rank
        for dtype, bounds in self._bounds.items():
            received = self._received[dtype][:count]
            self._ranks.send_ranges(grads.buffers[dtype], bounds, count, received)
            total = self._total.buffers[dtype][bounds[rank] : bounds[rank + 1]]
            if begin:
                total[...], received = received[0], received[1:]
            with np.errstate(all="ignore"):
                for part in received:
                    total += part


def require_same(ranks: Mpi, doing: str, facts: Mapping[str, Any]) -> None:
    """Refuse to train ranks that were meant to be one run, but are not."""
    first, *others = ranks.share(doing, facts)
    for rank, theirs in enumerate(others, 1):
        if differing := [name for name in first if first[name] != theirs[name]]:
            raise ConfigError(
                f"ranks 0 and {rank} differ in their {' and '.join(differing)}. They train one run, so each "
                "needs the same of everything, and all the data; for separate runs, pass "
                "executor=ThreadPoolExecutor()"
            )


def digest_of(arrays: Iterable[Array | None]) -> bytes:
    return digest(
        np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays if array is not None
    )
