"""What a restore will do, as data that can be listed and checked before any of it happens."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import chain
from math import prod
from typing import Any

import numpy as np

from confser.checkpoint.arrays.aliases import find_views, overlapping
from confser.checkpoint.arrays.boxed import Boxed, pieces_of
from confser.checkpoint.arrays.boxes import Box
from confser.checkpoint.arrays.copying import Transfer, load_arrays, same_bits
from confser.checkpoint.arrays.sources import ArraySink, ArraySource
from confser.checkpoint.arrays.strided import Strided, by_space, in_host
from confser.checkpoint.read.actions import Action, Fill, Restoration, Walker
from confser.checkpoint.tree.adapters import Peers
from confser.checkpoint.tree.nodes import place
from confser.errors import CheckpointError, CheckpointMismatchError, CorruptCheckpointError, Problem
from confser.serial import MigrationStep
from confser.signals import Uninterrupted

# Up to this size, all values are verified in memory before the first is written, and read only once.
_STAGED_BYTES = 16 << 20


@dataclass
class Plan:
    source_name: str
    peers: Peers
    root: Action = None
    fills: list[Fill] = field(default_factory=list)
    restorations: list[Restoration] = field(default_factory=list)
    outer: list[Restoration] = field(default_factory=list)
    """Those that begin before all others, and finish after every action."""
    nested: list[tuple[Action, Any]] = field(default_factory=list)
    """The actions for objects that are reached only through a restoration, each with its object."""
    made_in_parts: list[tuple[str, ArraySource, Collection[Box]]] = field(default_factory=list)
    """The new sharded arrays, which no fill makes: each one's path, source, and boxes in this process."""
    problems: list[Problem] = field(default_factory=list)
    migrations: list[MigrationStep] = field(default_factory=list)

    def require_no_problems(self) -> None:
        if self.problems:
            message = f"{self.source_name} does not fit the target, which is unchanged"
            raise CheckpointMismatchError(message, problems=tuple(self.problems))

    def partial_reads(self) -> Iterator[tuple[str, ArraySource, Collection[Box]]]:
        """Of the arrays of which this process takes only some boxes."""
        filled = (
            (each.path, each.source, each.sink.boxes) for each in self.fills if isinstance(each.sink, Boxed)
        )
        for path, source, boxes in chain(filled, self.made_in_parts):
            if sum(box.size for box in boxes) < prod(source.shape):
                yield path, source, boxes

    def preview(self, action: Action, target: Any) -> Any:
        return Walker(self.peers, applying=False).take(action, target)

    def run(self, target: Any, agree: Callable[[], None] = lambda: None) -> None:
        """First all that can fail or be taken back, and only then what changes the target for good.

        In between it calls `agree`, with which other ranks may still stop it.
        """
        begun = []
        try:
            for restoration in (*self.outer, *self.restorations):
                begun.append(restoration)
                self.fills += restoration.begin()
            transfer = self._verified_transfer()
            agree()
        except BaseException:
            with Uninterrupted():
                for restoration in reversed(begun):
                    restoration.undo()
            raise
        with Uninterrupted():
            try:
                transfer.run()
            except CheckpointError as error:
                fate = "changed" if isinstance(error, CorruptCheckpointError) else "was lost"
                raise CheckpointError(
                    f"{self.source_name} {fate} after it was verified, so the target is only partly "
                    f"restored: {error}"
                ) from error
            for restoration in self.restorations:
                restoration.finish()
            walker = Walker(self.peers, applying=True)
            for action, part in (*self.nested, (self.root, target)):
                walker.take(action, part)
            for restoration in self.outer:
                restoration.finish()

    def _verified_transfer(self) -> Transfer:
        fills = self._without_overlaps()
        self.require_no_problems()
        sources, sinks = [fill.source for fill in fills], [fill.sink for fill in fills]
        staged = _to_stage(sources, sinks)
        for index, values in zip(staged, load_arrays([sources[index] for index in staged]), strict=True):
            sources[index] = in_host(values)
        transfer = Transfer(zip(sources, sinks, strict=True))
        transfer.verify()
        return transfer

    def _without_overlaps(self) -> list[Fill]:
        """Memory that targets share is written once. It is a problem if the checkpoint disagrees there."""
        fills = _by_piece(self.fills)
        sinks = [fill.sink for fill in fills]
        views = find_views(sinks)
        pairs = [(fills[view], fills[owner]) for view, owner in views.items()]
        clashes = [pair for pair in pairs if not _agree(*pair)]
        if views:
            fills = [fill for index, fill in enumerate(fills) if index not in views]
            sinks = [fill.sink for fill in fills]
        for indices, arrays in by_space(sinks).values():
            clashes += _crossing([fills[indices[at]] for at in overlapping(arrays)])
        for fill, other in clashes:
            message = f"{place(fill.path)} shares memory with {place(other.path)}, but not its saved values"
            self.problems.append(Problem(message, fill.path))
        for fill in fills:
            if (
                isinstance(fill.sink, Strided)
                and 0 in (fill.sink.strides or ())
                and not _repeats_like_its_sink(fill)
            ):
                message = f"{place(fill.path)} repeats its elements in the target, but not in the checkpoint"
                self.problems.append(Problem(message, fill.path))
        return fills


def _by_piece(fills: list[Fill]) -> list[Fill]:
    """Of a target that is made of boxes, only those count."""
    if Boxed not in {type(fill.sink) for fill in fills}:
        return fills
    pieces = []
    for fill in fills:
        if isinstance(fill.sink, Boxed):
            held: Any = fill.sink.pieces
            pieces += [Fill(fill.path, fill.source.part(box), piece) for box, piece in held if box.size]
        else:
            pieces.append(fill)
    return pieces


def _to_stage(sources: list[ArraySource], sinks: list[ArraySink]) -> list[int]:
    """The sources to copy first: all if they are small, or else those in memory that a target may overlap."""
    if sum([source.nbytes for source in sources]) <= _STAGED_BYTES:
        return list(range(len(sources)))
    spaces = {getattr(source, "space", None) for source in sources}
    if all(space and not space.is_memory for space in spaces):
        return []
    pieces = [(index, piece) for index, source in enumerate(sources) for piece in pieces_of([source])]
    staged: set[int] = set()
    for space, (indices, arrays) in by_space([*(piece for _, piece in pieces), *sinks]).items():
        touching = [indices[at] for at in overlapping(arrays)] if space.is_memory else []
        if max(touching, default=-1) >= len(pieces):
            staged.update(pieces[at][0] for at in touching if at < len(pieces))
    return sorted(staged)


def _repeats_like_its_sink(fill: Fill) -> bool:
    assert isinstance(fill.sink, Strided)
    shape = tuple(
        length if stride else 1
        for length, stride in zip(fill.sink.shape, fill.sink.full_strides, strict=True)
    )
    once = fill.source.read(Box((0,) * len(shape), shape))
    return same_bits(in_host(np.broadcast_to(once, fill.sink.shape)), fill.source)


def _crossing(fills: list[Fill]) -> Iterator[tuple[Fill, Fill]]:
    """Of targets whose bounds meet, though neither lies within the other: those that would spoil another."""
    groups: list[list[tuple[Fill, Strided]]] = []
    end = 0
    for fill, sink in sorted(((fill, fill.sink) for fill in fills), key=lambda pair: pair[1].bounds):  # type: ignore[attr-defined]
        assert isinstance(sink, Strided)
        if sink.bounds[0] >= end:
            groups.append([])
        groups[-1].append((fill, sink))
        end = max(end, sink.bounds[1])
    for group in groups:
        # A rehearsal in memory of their own, of which only the pages that they touch cost anything.
        start = group[0][1].bounds[0]
        memory = np.empty(max(sink.bounds[1] for _, sink in group) - start, np.uint8)
        copies = [
            in_host(np.ndarray(sink.shape, sink.dtype, memory, sink.address - start, sink.strides))
            for _, sink in group
        ]
        for (fill, _), copy in zip(group, copies, strict=True):
            Transfer([(fill.source, copy)]).run()
        for index, (fill, _) in enumerate(group[:-1]):
            if not same_bits(copies[index], fill.source):
                yield fill, group[index + 1][0]


def _agree(view: Fill, owner: Fill) -> bool:
    """Whether the owner's saved values give the view its own."""
    sink, outer = view.sink, owner.sink
    if not (isinstance(sink, Strided) and isinstance(outer, Strided)):
        return view.source is owner.source or same_bits(view.source, owner.source)
    offset = sink.address - outer.address
    if isinstance(source := view.source, Strided) and isinstance(saved := owner.source, Strided):
        same_layout = source.strides == sink.strides and saved.strides == outer.strides
        if source.space is saved.space and same_layout and source.address - saved.address == offset:
            return True
    if (offset, sink.dtype, sink.shape, sink.strides) == (0, outer.dtype, outer.shape, outer.strides):
        return view.source is owner.source or same_bits(view.source, owner.source)
    return not any(_crossing([view, owner]))
