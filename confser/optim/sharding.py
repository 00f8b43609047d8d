"""Divides an optimizer's state and work among ranks: each updates one range of each parameter buffer."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from confser.checkpoint import FlatViews, Ranges, Ranks, ShardedViews
from confser.optim.layout import MASTER, locations
from confser.optim.plan import Settings


class ArrayRanks(Ranks):
    """Ranks that can also move large arrays."""

    @abstractmethod
    def complete(self, flat: NDArray[Any], bounds: Sequence[int]) -> None:
        """Copy `flat[bounds[r] : bounds[r + 1]]` from each rank r to all others. It follows a `share`."""


class Shard:
    """What this rank updates. It makes `state` hold the slots of that, and all masters, which like the
    parameters that they stand behind are needed whole."""

    def __init__(self, plan: Mapping[str, Settings], params: FlatViews, state: ShardedViews) -> None:
        assert isinstance(state.ranks, ArrayRanks)
        self._ranks, self._params, self._state = state.ranks, params, state
        table = params.table
        rows = sorted(zip(table.dtypes, table.offsets, table.names, map(prod, table.shapes), strict=True))
        self._moving = [row for row in rows if not plan[row[2]].frozen]
        self._bounds = {}
        for key in params.buffers:
            loads = [
                (at, size, len(plan[name].updater.slots)) for of, at, name, size in self._moving if of == key
            ]
            self._bounds[key] = _balanced(loads, self._ranks.size)

        where, held, own = locations(params), [], []
        for name, slot, key, offset, shape, _ in state.rows():
            mine = self.within(*where[name, None], prod(shape))
            own.append((key, offset + mine.start, offset + mine.stop))
            held.append((key, offset, offset + prod(shape)) if slot == MASTER else own[-1])
        state.hold(_merged(held), _merged(own))
        self._updated = self._stretches()

    def within(self, key: str, offset: int, size: int) -> slice:
        """This rank's part of a range of a parameter buffer, counted from the range's start."""
        rank = self._ranks.rank
        return slice(*self._clipped(key, offset, size)[rank : rank + 2])

    def complete(self) -> None:
        """Give every rank the values that the others have updated."""
        self._ranks.share("updating")
        for values, bounds in self._updated:
            self._ranks.complete(values, bounds)

    def _clipped(self, key: str, offset: int, size: int) -> list[int]:
        return [min(max(bound - offset, 0), size) for bound in self._bounds[key]]

    def _stretches(self) -> list[tuple[NDArray[Any], list[int]]]:
        """The parameters that move, or their masters, in as few arrays as possible; and each one's bounds."""
        masters = {name: (key, at) for name, slot, key, at, *_ in self._state.rows() if slot == MASTER}
        stretches: list[list[Any]] = []
        for key, offset, name, size in self._moving:
            home, start = masters.get(name, (key, offset))
            if stretches and stretches[-1][:4] == [key, home, start - offset, offset]:
                stretches[-1][3] += size
            else:
                stretches.append([key, home, start - offset, offset + size, offset])
        return [
            (
                self._params.buffers[key][start:stop]
                if home == key
                else self._state.part(home, start + shift, stop + shift),
                self._clipped(key, start, stop - start),
            )
            for key, home, shift, stop, start in stretches
        ]


def _balanced(loads: Sequence[tuple[int, int, int]], count: int) -> list[int]:
    """Bounds that give each of `count` ranks as much state. A load is an offset, a size and its slots."""
    if not loads:
        return [0] * (count + 1)
    stateless = not any(slots for *_, slots in loads)
    weights = [size * (1 if stateless else slots) for _, size, slots in loads]
    before = list(accumulate(weights, initial=0))
    bounds = [0]
    for rank in range(1, count):
        wanted = before[-1] * rank // count
        index = min(int(np.searchsorted(before, wanted, "right")), len(loads)) - 1
        offset, size, _ = loads[index]
        bounds.append(offset + (wanted - before[index]) * size // max(1, weights[index]))
    return [*bounds, loads[-1][0] + loads[-1][1]]


def _merged(ranges: Iterable[tuple[str, int, int]]) -> Ranges:
    merged: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for key, start, stop in sorted(ranges):
        if start < stop:
            touching = merged[key] and merged[key][-1][1] == start
            merged[key].append((merged[key].pop()[0] if touching else start, stop))
    return dict(merged)
