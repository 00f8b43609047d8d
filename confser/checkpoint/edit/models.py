"""The interface between the editor and each way in which weights lie in a tree."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from confser.checkpoint.arrays.boxes import Shape
from confser.checkpoint.edit.editor import Editing
from confser.checkpoint.edit.origins import Changed, Origin, Parts, Role, Saved, Slots
from confser.checkpoint.edit.places import Place
from confser.checkpoint.tree.adapters import Adapter, Peers
from confser.checkpoint.tree.nodes import KEPT, Node


@dataclass(frozen=True)
class New:
    """What `load` gives for a nested weight that a migration has added. A restore keeps the target's."""

    is_optional: bool


class NewAdapter(Adapter):
    name = KEPT
    types = (New,)

    def get_state(self, value: Any, peers: Peers) -> Any:
        return value.is_optional

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        return value

    def build(self, state: Any) -> Any:
        return New(state)


class Found(NamedTuple):
    """A part of the saved tree, and what the target has in its place, if anything."""

    path: str
    node: Node
    live: Any = None


@dataclass(eq=False)
class SavedModel(ABC):
    """Named weights in a saved tree."""

    found: Found
    peers: Peers

    def __post_init__(self) -> None:
        self.restarted: dict[str, None] = {}
        """The weights whose optimizer state an edit has reset."""
        self.rivals: list[SavedModel] = [self]
        """All the models in the tree, and first those with a migration due."""

    @property
    @abstractmethod
    def editing(self) -> Editing: ...

    @property
    @abstractmethod
    def records(self) -> Mapping[Parts, Mapping[str, int]]:
        """The versions that the checkpoint notes, for each module."""

    @property
    @abstractmethod
    def classes(self) -> Mapping[Parts, type]:
        """Of the target's modules."""

    @property
    @abstractmethod
    def shapes(self) -> Mapping[Parts, Shape | None]:
        """Of the target's weights."""

    @abstractmethod
    def fill(self, top: Place) -> None:
        """Enter every saved name."""

    @abstractmethod
    def is_bare(self, place: Place) -> bool:
        """Whether the source could not have noted a module's version, as a plain state dict cannot."""

    @abstractmethod
    def rebuilt(self) -> Node:
        """What stands in the tree once it is edited."""

    def followers(self, others: list[Found]) -> list[Found]:
        """Those that hold something for each of its weights."""
        return []

    def copies(self, others: list[Found]) -> list[Found]:
        """Plain copies of its weights, which follow a migration. An edit names all that it is for."""
        return []

    def carried(self, follower: Found) -> Node:
        """What stands in the place of a follower or a copy once the model is edited."""
        raise NotImplementedError

    @cached_property
    def top(self) -> Place:
        self.fill(top := Place(former=()))
        for parts, record in self.records.items():
            top.make_saved(self.editing.separator.join(parts), self.editing.separator).record = dict(record)
        return top

    def state_of(self, origin: Origin, saved: Mapping[Parts, Slots]) -> Slots:
        """The optimizer state of an edited weight, given that of the saved ones."""

        def slots_of(source: Saved) -> Slots:
            return source.find(saved, {})

        slots = origin.carry(slots_of, Role.STATE)
        if not slots and any(map(slots_of, origin.sources())):
            self.restarted[origin.name] = None
        return slots

    def reshaped(self) -> Iterator[tuple[str, Origin]]:
        """The weights that have had more than a new name."""
        for name, origin in self.top.origins():
            is_reset = isinstance(origin, Changed) and not origin.function and type(origin.source) is Saved
            if type(origin) is not Saved and not is_reset:
                yield name, origin
