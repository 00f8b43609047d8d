"""Flat buffers of which each rank holds only some ranges."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from confser.checkpoint.arrays.boxed import Boxed, gather
from confser.checkpoint.arrays.boxes import Box
from confser.checkpoint.arrays.flat import FlatViews, Order, SliceTable
from confser.checkpoint.arrays.ranks import Ranks
from confser.checkpoint.arrays.sources import Array
from confser.checkpoint.arrays.strided import in_host

# For each buffer, the starts and stops of ranges that are in order and do not touch.
Ranges = Mapping[str, Sequence[tuple[int, int]]]


class ShardedViews:
    """Is saved and restored as the `FlatViews` that the ranks' ranges make up between them."""

    def __init__(self, table: SliceTable, ranks: Ranks) -> None:
        self.table, self.ranks = table, ranks
        self.hold({}, {})

    def hold(self, held: Ranges, own: Ranges) -> None:
        """Make room for the `held` ranges. Of those this rank saves its `own`, which are no other's own."""
        self._held, self._own = held, own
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

    def buffers(self, *, own: bool) -> dict[str, Boxed]:
        """The whole buffers, with the pieces that this rank holds, or only with its `own`."""
        ranges = self._own if own else self._held
        return {
            key: Boxed(
                np.dtype(key),
                (length,),
                [(Box((a,), (b - a,)), in_host(self.part(key, a, b))) for a, b in ranges.get(key, ())],
                self.ranks,
            )
            for key, length in sorted(self.table.lengths.items())
        }

    def rows(self) -> Iterator[tuple[str, str | None, str, int, tuple[int, ...], Order]]:
        return zip(*self.table.columns, strict=True)

    def gathered(self) -> FlatViews:
        """A copy of the whole. Every rank must ask for it."""
        return FlatViews(self.table, {key: gather(each) for key, each in self.buffers(own=True).items()})

    def __reduce__(self) -> tuple[Any, ...]:
        return FlatViews, (self.table, self.gathered().buffers)
