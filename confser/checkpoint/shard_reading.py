"""The bytes that a main file keeps in its shards. A shard is opened when it is first needed."""

import os
import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np

from confser.checkpoint.header import DamageError, ForeignFileError
from confser.checkpoint.memory import Bytes, Placement
from confser.checkpoint.shards import Run, Shards, shard_path
from confser.errors import CheckpointError

if TYPE_CHECKING:
    from confser.checkpoint.reader import Reader

Opener = Callable[[os.PathLike[str]], "Reader"]


class ShardReader:
    """Its blocks are numbered from 0, and its ranges count bytes."""

    def __init__(self, shards: Shards, name: str, opener: Opener | None) -> None:
        self._shards, self._name, self._opener = shards, name, opener
        self._starts = [list(accumulate((run.size for run in runs), initial=0)) for runs in shards.blocks]
        self._open: dict[int, Reader] = {}
        self._lock = threading.Lock()

    def shard(self, rank: int) -> "Reader":
        with self._lock:
            if rank not in self._open:
                self._open[rank] = self._opened(rank)
            return self._open[rank]

    def verify(self, ranges: Iterable[tuple[int, int, int]]) -> None:
        """Check the bytes from a start to a stop of each of these blocks."""
        needed = defaultdict(list)
        for block, start, stop in ranges:
            for run in self._runs(block, start, stop):
                needed[run.rank].append(_placement(run))
        for rank, placements in needed.items():
            self.shard(rank).verify(placements)

    def read(self, block: int, start: int, memory: Bytes) -> None:
        """Fill `memory` with bytes that `verify` has passed."""
        at = 0
        for run in self._runs(block, start, start + len(memory)):
            self.shard(run.rank).fill([(_placement(run), memory[at : at + run.size])])
            at += run.size

    def _runs(self, block: int, start: int, stop: int) -> Iterator[Run]:
        starts, runs = self._starts[block], self._shards.blocks[block]
        index = bisect_right(starts, start) - 1
        while start < stop:
            run, end = runs[index], min(stop, starts[index + 1])
            yield run._replace(offset=run.offset + start - starts[index], size=end - start)
            start, index = end, index + 1

    def _opened(self, rank: int) -> "Reader":
        if self._opener is None:
            raise CheckpointError(
                f"{self._name} has shards, which are found from its path; pass that instead of a file object"
            )
        path = shard_path(self._name, rank, self._shards.digests[rank])
        lead = f"{self._name} is damaged: the shard of rank {rank} of {len(self._shards.digests)}, {path},"
        if not path.is_file():
            raise DamageError(f"{lead} is missing; keep the folder {path.parent.name} beside the file")
        try:
            reader = self._opener(path)
        except ForeignFileError:
            raise DamageError(f"{lead} is no checkpoint") from None
        if reader.identity != self._shards.digests[rank]:
            raise DamageError(f"{lead} is of another rank or another checkpoint")
        reader.verify_structure()
        sizes = reader.block_sizes
        for run in (run for runs in self._shards.blocks for run in runs if run.rank == rank):
            if run.block >= len(sizes) or run.offset + run.size > sizes[run.block]:
                raise DamageError(f"{lead} lacks bytes that the main file expects")
        return reader


def _placement(run: Run) -> Placement:
    return Placement(run.block, run.offset, np.dtype(np.uint8), (run.size,), None)
