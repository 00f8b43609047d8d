"""Flat buffers of which each rank holds only some ranges."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from confser.checkpoint.flat import FlatViews, Order, SliceTable
from confser.checkpoint.memory import Array
from confser.checkpoint.ranks import Ranks

# For each buffer, the starts and stops of ranges that are in order and do not touch.
Ranges = Mapping[str, Sequence[tuple[int, int]]]


class ShardedViews:
    """Is saved and restored as the `FlatViews` that the ranks' ranges make up between them."""

    def __init__(self, table: SliceTable, ranks: Ranks) -> None:
        self.table, self.ranks = table, ranks
        self.hold({}, {})

    def hold(self, held: Ranges, own: Ranges) -> None:
        """Make room for the `held` ranges. Of those this rank saves its `own`, which are no other's own."""
        self._own = own
        self._starts = {key: [start for start, _ in ranges] for key, ranges in held.items()}
        self._arrays = {
            key: [np.zeros(stop - start, key) for start, stop in ranges] for key, ranges in held.items()
        }

    def part(self, key: str, start: int, stop: int) -> Array:
        """A view of a range that this rank holds."""
        if start == stop:
            return np.empty(0, key)
        index = bisect_right(self._starts[key], start) - 1
        first = self._starts[key][index]
        return self._arrays[key][index][start - first : stop - first]

    def held(self) -> Iterator[tuple[str, int, Array]]:
        """Each range in this rank's memory: its buffer, its start and its values."""
        for key, starts in self._starts.items():
            yield from ((key, *pair) for pair in zip(starts, self._arrays[key], strict=True))

    def own(self) -> list[tuple[str, int, Array]]:
        """Like `held`, for the ranges that this rank saves."""
        return [(key, at, self.part(key, at, stop)) for key in self._own for at, stop in self._own[key]]

    def pieces_of(self, key: str, offset: int, shape: Sequence[int]) -> Iterator[tuple[int, Array]]:
        """What this rank holds of one slice: where in the slice each piece starts, and its values."""
        for start, array in zip(self._starts.get(key, ()), self._arrays.get(key, ()), strict=True):
            low, high = max(start, offset), min(start + len(array), offset + prod(shape))
            if low < high:
                yield low - offset, array[low - start : high - start]

    def rows(self) -> Iterator[tuple[str, str | None, str, int, tuple[int, ...], Order]]:
        return zip(*self.table.columns, strict=True)

    def gathered(self) -> FlatViews:
        """A copy of the whole. Every rank must ask for it."""
        buffers = {key: np.zeros(length, key) for key, length in sorted(self.table.lengths.items())}
        mine = [(key, start, array.tobytes()) for key, start, array in self.own()]
        for pieces in self.ranks.share("gathering the sharded state", mine):
            for key, start, data in pieces:
                values = np.frombuffer(data, key)
                buffers[key][start : start + len(values)] = values
        return FlatViews(self.table, buffers)

    def __reduce__(self) -> tuple[Any, ...]:
        return FlatViews, (self.table, self.gathered().buffers)
