"""What a restore will do, as data that can be listed and checked before any of it happens."""

from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from confser.checkpoint.arrays.aliases import find_views, overlapping
from confser.checkpoint.arrays.boxed import Boxed
from confser.checkpoint.arrays.boxes import whole
from confser.checkpoint.arrays.copying import Transfer, load_arrays, same_bits
from confser.checkpoint.arrays.memory import HOST
from confser.checkpoint.arrays.sources import ArraySink, ArraySource
from confser.checkpoint.arrays.strided import Strided, in_host
from confser.checkpoint.tree.adapters import Adapter, Peers
from confser.checkpoint.tree.describing import DICT, NAMED_TUPLE, Kind, items_of
from confser.checkpoint.tree.nodes import place
from confser.checkpoint.tree.protocol import Stateful
from confser.errors import CheckpointError, CorruptCheckpointError
from confser.serial import MigrationStep

Step: TypeAlias = "Replace | Unwrap | Update | SetState | Adapt | None"
"""What becomes of one part of the target once its arrays are filled. None leaves it as it then is."""

# Up to this size, all values are verified in memory before the first is written, and read only once.
_STAGED_BYTES = 16 << 20


@dataclass(slots=True, eq=False)
class Replace:
    value: Any


@dataclass(slots=True, eq=False)
class Unwrap:
    """Of a `Varying` whose value is not replaced whole."""

    step: Step


@dataclass(slots=True, eq=False)
class Update:
    """Of a container, some of whose items have steps."""

    kind: Kind
    steps: dict[Any, Step]


@dataclass(slots=True, eq=False)
class SetState:
    """Of a `Stateful`."""

    state: dict[str, Any]
    step: Step


@dataclass(slots=True, eq=False)
class Adapt:
    """Of an object whose adapter gave `state` as its `restore_target`."""

    adapter: Adapter
    state: Any
    step: Step


class Fill(NamedTuple):
    path: str
    source: ArraySource
    sink: ArraySink


@dataclass
class Plan:
    peers: Peers
    root: Step = None
    fills: list[Fill] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    migrations: list[MigrationStep] = field(default_factory=list)
    _applied: dict[Step, Any] = field(default_factory=dict)

    def drop_overlaps(self) -> None:
        """Write memory that targets share just once. It is a problem if the checkpoint disagrees there."""
        views = find_views([fill.sink for fill in self.fills])
        for view, owner in views.items():
            fill, first = self.fills[view], self.fills[owner]
            if not _agree(fill, first):
                self.problems.append(
                    f"{place(fill.path)} shares memory with {place(first.path)}, but not its saved values"
                )
        if views:
            self.fills = [fill for index, fill in enumerate(self.fills) if index not in views]

    def fill(self, source_name: str) -> None:
        """Verify all the saved arrays, and only then write the targets."""
        sources = [fill.source for fill in self.fills]
        sinks = [fill.sink for fill in self.fills]
        staged = list(self._to_stage(sources, sinks))
        for index, values in zip(staged, load_arrays([sources[index] for index in staged]), strict=True):
            sources[index] = in_host(values)
        transfer = Transfer(zip(sources, sinks, strict=True))
        transfer.verify()
        try:
            transfer.run()
        except CorruptCheckpointError as error:
            raise CheckpointError(
                f"{source_name} changed after it was verified, so the target is only partly restored: {error}"
            ) from error

    def preview(self, step: Step, target: Any) -> Any:
        """What a part of the target will become, but for the arrays and objects that are filled in place."""
        if step is None or isinstance(step, SetState):
            return target
        if isinstance(step, Replace):
            return step.value
        if isinstance(step, Unwrap):
            return self.preview(step.step, target.value)
        if isinstance(step, Adapt):
            return self.preview(step.step, step.state) if step.adapter.replaces(target) else target
        ours = items_of(target, step.kind)
        changed = {
            key: new
            for key, each in step.steps.items()
            if (new := self.preview(each, ours[key])) is not ours[key]
        }
        if changed and isinstance(target, MutableMapping | list):
            return {**ours, **changed} if step.kind is DICT else list({**ours, **changed}.values())
        return _like(target, step.kind, {**ours, **changed}) if changed else target

    def apply(self, step: Step, target: Any) -> Any:
        """Take a step, and return what then stands in the target's place."""
        if step is None:
            return target
        if isinstance(step, Replace):
            return step.value
        if isinstance(step, Unwrap):
            return self.apply(step.step, target.value)
        if isinstance(step, Update):
            return self._update(step, target)
        # An object that occurs twice is restored once.
        if step not in self._applied:
            state = self.apply(step.step, step.state)
            if isinstance(step, Adapt):
                self._applied[step] = step.adapter.set_state(target, state, self.peers)
            else:
                assert isinstance(target, Stateful)
                target.set_state(state)
                self._applied[step] = target
        return self._applied[step]

    def _update(self, step: Update, target: Any) -> Any:
        ours = items_of(target, step.kind)
        changed = {
            key: new
            for key, each in step.steps.items()
            if (new := self.apply(each, old := ours[key])) is not old
        }
        if not isinstance(target, MutableMapping | list):
            return _like(target, step.kind, {**ours, **changed}) if changed else target
        for key, value in changed.items():
            target[key] = value
        return target

    @staticmethod
    def _to_stage(sources: list[ArraySource], sinks: list[ArraySink]) -> Iterator[int]:
        """The sources to copy first: all if they are small, or else those that a target overlaps."""
        if sum(source.nbytes for source in sources) <= _STAGED_BYTES and all(
            type(sink) is not Boxed for sink in sinks
        ):
            yield from range(len(sources))
            return
        arrays: list[Any] = [*sources, *sinks]
        hosted = [
            index for index, array in enumerate(arrays) if type(array) is Strided and array.space is HOST
        ]
        if hosted and hosted[0] < len(sources):
            touching = {hosted[at] for at in overlapping([arrays[index] for index in hosted])}
            if max(touching, default=0) >= len(sources):
                yield from (index for index in touching if index < len(sources))


def _like(target: Any, kind: Kind, values: Mapping[Any, Any]) -> Any:
    if kind is NAMED_TUPLE:
        return type(target)(*values.values())
    return type(target)(values if kind is DICT else values.values())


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
    memory = np.empty(outer.nbytes, np.uint8)
    np.ndarray(outer.shape, owner.source.dtype, memory, 0, outer.strides)[...] = owner.source.read(
        whole(outer.shape)
    )
    return same_bits(in_host(np.ndarray(sink.shape, sink.dtype, memory, offset, sink.strides)), view.source)
