"""The arrays that a restore will write, gathered so that all are checked before any is touched."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from confser.checkpoint.loading import read_arrays
from confser.checkpoint.memory import Array, Placement, as_bytes, in_memory_order, share, strides_of
from confser.checkpoint.nodes import Node, place
from confser.checkpoint.reader import Reader


class Fill(NamedTuple):
    path: str
    saved: Placement | Array
    """An array if a state migration has already brought it into memory."""
    target: Array


class Fills:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.pending: list[Fill] = []

    def drop_overlaps(self) -> Iterator[str]:
        """Write memory that targets share just once, and name those for which the checkpoint disagrees."""
        fills = self.pending
        owners, placements = share([fill.target for fill in fills])
        self.pending = [fills[owner] for owner in owners]
        loaded: dict[int, Array] = {}
        for fill, at in zip(fills, placements, strict=True):
            owner = self.pending[at.block]
            if fill is owner or _saved_as_view(fill, at, owner):
                continue
            if at.block not in loaded:
                like_target = np.empty_like(owner.target)
                like_target[...] = self._load(owner)
                dense = in_memory_order(owner.target).flags.c_contiguous
                loaded = {at.block: in_memory_order(like_target) if dense else like_target.copy("C")}
            if at.view(as_bytes(loaded[at.block])).tobytes() != self._load(fill).tobytes():
                yield f"{place(fill.path)} shares memory with {place(owner.path)}, but not its saved values"

    def write(self) -> None:
        """Verify all the saved arrays, and only then fill the targets."""
        stored = [(saved, target) for _, saved, target in self.pending if isinstance(saved, Placement)]
        self._reader.verify(saved for saved, _ in stored)
        self._reader.fill(stored)
        for _, saved, target in self.pending:
            if not isinstance(saved, Placement):
                target[...] = saved

    def _load(self, fill: Fill) -> Array:
        if isinstance(fill.saved, Placement):
            return read_arrays(self._reader, Node("array", fill.saved))(fill.saved)
        return fill.saved


def _saved_as_view(fill: Fill, at: Placement, owner: Fill) -> bool:
    """Whether the saved arrays overlap just as their targets do."""
    if not (isinstance(fill.saved, Placement) and isinstance(owner.saved, Placement)):
        return False
    expected = at._replace(block=owner.saved.block, offset=owner.saved.offset + at.offset)
    dense = in_memory_order(owner.target).flags.c_contiguous
    return fill.saved == expected and owner.saved.strides == (strides_of(owner.target) if dense else None)
