"""Rank 0 makes one tree of all ranks' outlines, and decides who writes what."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from confser.checkpoint.arrays.boxed import Boxed, Division, InShards
from confser.checkpoint.arrays.boxes import Box, Shape, cover_exactly
from confser.checkpoint.arrays.memory import Column, column
from confser.checkpoint.arrays.sources import ArraySource
from confser.checkpoint.storage.packing import unpack
from confser.checkpoint.tree.nodes import (
    Adapted,
    DictNode,
    Divided,
    Leaf,
    ListNode,
    NamedTupleNode,
    Node,
    ObjectNode,
    PerRank,
    TupleNode,
    join,
    place,
    rank_key,
    rebuilt,
)
from confser.checkpoint.write.outlines import PRIVATE, REPLICATED, SPREAD, WHOLE, Contents, OutlineEntry
from confser.dtypes import dtype_named
from confser.errors import CheckpointError

# Smaller values are not worth spreading. Those of rank 0 lie in the main file.
_SMALL_BYTES = 1024
_BRANCHES: dict[str, Callable[..., Node]] = {
    each.__name__: each for each in (DictNode, ListNode, TupleNode, NamedTupleNode, ObjectNode)
}


class Orders(NamedTuple):
    """What one rank writes into its shard."""

    whole: Sequence[int]
    """Entries of its outline."""
    spread: bytes
    """Compressed rows of an entry, the array's number in the checkpoint, and a key of `starts`."""
    starts: Sequence[tuple[int, Sequence[Shape]]]
    """Of the boxes that it writes of such an array."""

    def boxes(self) -> list[tuple[int, int, Shape]]:
        rows = np.frombuffer(zlib.decompress(self.spread), "<i8").reshape(3, -1).cumsum(axis=1).T.tolist()
        starts = dict(self.starts)
        return [(entry, number, start) for entry, number, key in rows for start in starts.get(key, ())]


class _Group:
    """Ranks with one skeleton. Its tables have a row for each entry, and a column for each rank."""

    def __init__(self, skeleton: bytes, ranks: list[int], contents: Sequence[Contents]) -> None:
        self.ranks = ranks
        self.entries = [OutlineEntry(*each) for each in unpack(skeleton)]
        self.marks = np.empty((len(self.entries), len(ranks)), "<u8")
        self.holdings = np.empty(self.marks.shape, "<u4")
        for at, rank in enumerate(ranks):
            self.marks[:, at] = np.frombuffer(zlib.decompress(contents[rank].marks), "<u8")
            self.holdings[:, at] = np.frombuffer(zlib.decompress(contents[rank].holdings), "<u4")
        self.spread: list[tuple[int, int, int]] = []

    @cached_property
    def packed_spread(self) -> bytes:
        rows = np.array(self.spread, "<i8").reshape(-1, 3).T
        return zlib.compress(np.diff(rows, prepend=0).tobytes(), 1)


Cases = tuple[tuple[_Group, int], ...]
"""One place of the tree: its entry in each group that has it."""


@dataclass(slots=True, eq=False)
class _Wanted(Leaf):
    """Stands for a node until the shards are written. Its value makes that node."""


class _Holders:
    """Which ranks hold each box of an array. Arrays of one shape and sharding share it."""

    def __init__(self, held: Mapping[int, Any]) -> None:
        self.of_box: dict[Box, list[int]] = defaultdict(list)
        self.held = {rank: [Box(*box) for box in boxes] for rank, boxes in held.items()}
        for rank in sorted(held):
            for box in self.held[rank]:
                self.of_box[box].append(rank)
        self.copies = max(map(len, self.of_box.values()), default=1)
        self.of_first = column(next(iter(self.of_box.values()), [0]))
        firsts: dict[Any, int] = {}
        self.twins = column([firsts.setdefault(boxes, at) for at, boxes in enumerate(held.values())])
        """For each rank in the order of `held`, the place there of the first that holds the same boxes."""
        self.are_comparable = sum(map(len, firsts)) == len(self.of_box)
        """A mark covers all of a rank's boxes, so it says nothing of ranks that share only some."""
        self.divisions: dict[int, tuple[int, Division, Column]] = {}


class Merger:
    def __init__(self, skeletons: Mapping[bytes, list[int]], contents: Sequence[Contents]) -> None:
        """`skeletons` has the ranks of each, in order of their first."""
        self._size, self._contents = len(contents), contents
        self._groups = [_Group(skeleton, ranks, contents) for skeleton, ranks in skeletons.items()]
        self._made: dict[Cases, Node] = {}
        self._holders: dict[Any, _Holders] = {}
        self._writers: dict[tuple[_Group, int, int], int] = {}
        self._loads = np.zeros(self._size, np.int64)
        self._whole: list[list[int]] = [[] for _ in contents]
        self._starts: list[dict[int, list[Shape]]] = [{} for _ in contents]
        self._arrays = self._divisions = 0
        self._root = self._merge(tuple((group, len(group.entries) - 1) for group in self._groups), "")

    def orders(self) -> list[Orders]:
        groups = {rank: group for group in self._groups for rank in group.ranks}
        return [
            Orders(
                list(dict.fromkeys(self._whole[rank])),
                groups[rank].packed_spread,
                list(self._starts[rank].items()),
            )
            for rank in range(self._size)
        ]

    def tree(self, own: Sequence[Node], written: Sequence[Mapping[int, Node]], shards: Sequence[Any]) -> Node:
        """Given the nodes of rank 0's outline, and the whole values that each rank has written."""
        self._own, self._written, self._shards = own, written, shards
        self._built: dict[Node, Node] = {}
        return self._build(self._root)

    def _build(self, node: Node) -> Node:
        return rebuilt(node, lambda each: each.value() if type(each) is _Wanted else None, self._built)

    def _merge(self, cases: Cases, path: str) -> Node:
        if cases not in self._made:
            kinds: dict[Any, list[tuple[_Group, int]]] = defaultdict(list)
            for group, number in cases:
                kind, label, keys, children = group.entries[number]
                form = (
                    kind
                    if kind in (WHOLE, PRIVATE, DictNode.__name__)
                    else (kind, label, keys, len(children))
                )
                kinds[form].append((group, number))
            if len(kinds) == 1:
                self._made[cases] = self._merge_alike(cases, path)
            else:
                nodes = [(self._merge(tuple(alike), path), _ranks_of(alike)) for alike in kinds.values()]
                self._made[cases] = self._per_rank({rank: node for node, ranks in nodes for rank in ranks})
        return self._made[cases]

    def _merge_alike(self, cases: Cases, path: str) -> Node:
        entries = [group.entries[number] for group, number in cases]
        kind, label, keys, children = entries[0]
        if kind in (WHOLE, PRIVATE):
            return self._merge_values(cases, kind == PRIVATE)
        if kind == SPREAD:
            return self._merge_boxes(cases, label, path)
        if any(entry.keys != keys for entry in entries):
            return self._merge_keys(cases, entries, path)
        merged = [
            self._merge(
                tuple(
                    [(group, entry.children[at]) for (group, _), entry in zip(cases, entries, strict=True)]
                ),
                join(path, keys[at]) if keys else path,
            )
            for at in range(len(children))
        ]
        if kind == REPLICATED:
            if len(cases) < len(self._groups):
                raise CheckpointError(
                    f"{place(path)} has sharded state, so all ranks must have the same there"
                )
            return _Wanted(lambda: self._with_parts(cases[0][1], dict(zip(children, merged, strict=True))))
        if kind == Adapted.__name__:
            return Adapted(label, *merged)
        return _BRANCHES[kind](dict(zip(keys, merged, strict=True)), *(() if label is None else (label,)))

    def _merge_keys(self, cases: Cases, entries: Sequence[OutlineEntry], path: str) -> Node:
        below: dict[Any, list[tuple[_Group, int]]] = defaultdict(list)
        sets: dict[tuple[Any, ...], int] = {}
        group_of: list[int | None] = [None] * self._size
        for (group, _), entry in zip(cases, entries, strict=True):
            for key, child in zip(entry.keys, entry.children, strict=True):
                below[key].append((group, child))
            number = sets.setdefault(entry.keys, len(sets))
            for rank in group.ranks:
                group_of[rank] = number
        children = {key: self._merge(tuple(each), join(path, key)) for key, each in below.items()}
        positions = {key: at for at, key in enumerate(children)}
        return Divided(children, [[positions[key] for key in keys] for keys in sets], group_of)

    def _merge_values(self, cases: Cases, is_private: bool) -> Node:
        marks = _joined([group.marks[number] for group, number in cases])
        if not is_private and (marks == marks[0]).all():
            return self._value(*cases[0], cases[0][0].ranks, is_shared=len(marks) > 1)
        places = [(group, number, rank) for group, number in cases for rank in group.ranks]
        equals: dict[int, list[tuple[_Group, int, int]]] = defaultdict(list)
        for mark, each in zip(range(len(places)) if is_private else marks.tolist(), places, strict=True):
            equals[mark].append(each)
        nodes: dict[int, Node] = {}
        for alike in equals.values():
            group, number, first = alike[0]
            node = self._value(group, number, [first], is_shared=len(alike) > 1)
            nodes |= {rank: node for _, _, rank in alike}
        return self._per_rank(nodes)

    def _value(self, group: _Group, number: int, ranks: list[int], *, is_shared: bool) -> Node:
        """One of the `ranks` writes it."""
        size, owner = group.entries[number].label
        writer = ranks[0]
        if size >= _SMALL_BYTES:
            key = group, number if owner is None else owner, len(ranks) if len(ranks) > 1 else -writer
            if key not in self._writers:
                self._writers[key] = ranks[int(self._loads[ranks].argmin())]
                self._loads[self._writers[key]] += size
            writer = self._writers[key]
        if writer == 0 and size < _SMALL_BYTES:
            return _Wanted(lambda: _located(self._own[number], is_shared))
        self._whole[writer].append(number)
        return _Wanted(lambda: _located(self._written[writer][number], is_shared))

    def _merge_boxes(self, cases: Cases, label: Any, path: str) -> Node:
        shape = label[1]
        key = shape, tuple([(group, group.holdings[number].tobytes()) for group, number in cases])
        if (holders := self._holders.get(key)) is None:
            holders = self._holders[key] = _Holders(
                {
                    rank: self._contents[rank].boxes[at]
                    for group, number in cases
                    for rank, at in zip(group.ranks, group.holdings[number].tolist(), strict=True)
                }
            )
            if not cover_exactly(list(holders.of_box), shape):
                raise CheckpointError(
                    f"the ranks' parts of {place(path)} overlap, or leave some of it out; all ranks that "
                    "hold a part must save it, under the same name"
                )
        marks = _joined([group.marks[number] for group, number in cases])
        if holders.copies == 1 or (holders.are_comparable and (marks == marks[holders.twins]).all()):
            return self._array(cases, label, holders, int(self._loads[holders.of_first].argmin()))
        # Ranks that ought to hold copies have other values, or may have, and each gets its own back.
        copies: dict[int, Node] = {}
        nodes = {}
        for rank, boxes in holders.held.items():
            turns = {holders.of_box[box].index(rank) for box in boxes} or {0}
            turn = turns.pop() if len(turns) == 1 else ~rank
            if turn not in copies:
                copies[turn] = self._array(cases, label, holders, turn)
            nodes[rank] = copies[turn]
        return self._per_rank(nodes)

    def _array(self, cases: Cases, label: Any, holders: _Holders, turn: int) -> Node:
        """Each box is written by the holder whose turn it is; with `~rank`, by that rank if it holds it."""
        name, shape, *tags = label
        if turn not in holders.divisions:
            writers = [
                ~turn if ~turn in ranks else ranks[turn % len(ranks)] for ranks in holders.of_box.values()
            ]
            for box, rank in zip(holders.of_box, writers, strict=True):
                self._starts[rank].setdefault(self._divisions, []).append(box.start)
            division = Division.of(list(holders.of_box), writers, len(shape))
            holders.divisions[turn] = self._divisions, division, column([box.size for box in holders.of_box])
            self._divisions += 1
        key, division, sizes = holders.divisions[turn]
        dtype, number = dtype_named(name), self._arrays
        self._arrays += 1
        if holders.copies > 1:
            self._loads[division.ranks] += sizes * dtype.itemsize
        for group, entry in cases:
            group.spread.append((entry, number, key))

        def build() -> Node:
            array = Boxed(dtype, shape, InShards(division, number, dtype, self._shards))
            array.adapter, array.device, array.varying = tags
            return array

        return _Wanted(build)

    def _with_parts(self, number: int, parts: Mapping[int, Node]) -> Node:
        replacements = {self._own[entry]: self._build(node) for entry, node in parts.items()}
        return rebuilt(self._own[number], replacements.get)

    def _per_rank(self, nodes: Mapping[int, Node]) -> Node:
        return PerRank({rank_key(rank): nodes[rank] for rank in sorted(nodes)}, self._size)


def _ranks_of(cases: Sequence[tuple[_Group, int]]) -> list[int]:
    return [rank for group, _ in cases for rank in group.ranks]


def _joined(rows: list[Any]) -> Any:
    return rows[0] if len(rows) == 1 else np.concatenate(rows)


def _located(node: Node, is_shared: bool) -> Node:
    """An array of several ranks belongs on each one's own device, and not on its writer's."""
    if is_shared and isinstance(node, ArraySource) and ":" in node.device:
        node = copy(node)
        node.device = node.device.partition(":")[0]
    return node
