"""Restores an object that has children, which are state, and plain attributes, which may be settings."""

import dataclasses
from abc import abstractmethod
from collections import deque
from copy import copy, deepcopy
from enum import Enum
from typing import Any, NamedTuple

from confser.checkpoint import (
    ABSENT,
    Action,
    Adapt,
    Adapter,
    Judge,
    Matcher,
    Peers,
    PlanningAdapter,
    nodes,
    note_as_built,
)
from confser.errors import CheckpointError
from confser.interop.jax import attributes
from confser.interop.jax.pytrees import NAME, unmasked
from confser.interop.jax.records import Record, paths_of

# nnx keeps its own books in attributes that begin so. Release 0.1 saved one of them.
BOOKS = "_pytree__"


class Parts(NamedTuple):
    children: dict[str, Any]
    plain: dict[str, Any]
    """Each of these may be state or a setting."""


class ObjectAdapter(PlanningAdapter):
    name = NAME
    is_container = True

    @abstractmethod
    def parts(self, value: Any, peers: Peers) -> Parts: ...

    def children(self, value: Any, peers: Peers) -> dict[str, Any]:
        return self.parts(value, peers).children

    def watched(self, parts: Parts) -> dict[str, Any]:
        """The values of which a checkpoint says how they began."""
        return parts.plain

    def judges(self, parts: Parts) -> bool:
        """Whether the object has any value that may be a setting."""
        return bool(parts.plain)

    def record(self, value: Any, parts: Parts, peers: Peers) -> Record:
        return Record(value, self.watched(parts), parts.children, peers)

    def notes(self, value: Any, parts: Parts, peers: Peers) -> dict[str, Any]:
        return self.record(value, parts, peers).notes()

    def align(self, value: Any, parts: Parts, theirs: dict[str, Any], judge: Judge) -> dict[str, Any]:
        """Settle what is a child on one side only. Returns further attributes to set."""
        return {}

    def is_taken(self, value: Any, path: str, matcher: Matcher) -> bool:
        """Whether the object gets other values elsewhere in the target, so that a copy must get these."""
        return False

    def filled(self, value: Any, children: dict[str, Any], plain: dict[str, Any], in_a_copy: bool) -> Any:
        owner = copy(value) if in_a_copy else value
        for name, new in (children | plain).items():
            assign(owner, name, new, in_place=not in_a_copy)  # A copy shares its lists with the original.
        return owner

    def get_state(self, value: Any, peers: Peers) -> Any:
        parts = self.parts(value, peers)
        state = parts.children | ({nodes.ATTRIBUTES: parts.plain} if parts.plain else {})
        notes = self.notes(value, parts, peers)
        is_needed = any(each for key, each in notes.items() if key != "exact" or self.judges(parts))
        return state | ({nodes.NOTES: notes} if is_needed else {})

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        children = {name: new for name, new in state.items() if name not in (nodes.ATTRIBUTES, nodes.NOTES)}
        return self.filled(value, children, state.get(nodes.ATTRIBUTES, {}), self.is_immutable(value))

    def is_immutable(self, value: Any) -> bool:
        return False

    def note(self, value: Any, peers: Peers) -> None:
        parts = self.parts(value, peers)
        self.record(value, parts, peers).note()
        # The peers of a part would not know what holds it.
        if id(value) not in _noting:
            _noting.add(id(value))
            try:
                note_as_built(dict.fromkeys(paths_of(value, parts.children, peers), parts.children))
            finally:
                _noting.remove(id(value))

    def plan(self, value: Any, saved: nodes.Node, path: str, matcher: Matcher) -> Action:
        if not isinstance(saved, nodes.DictNode):
            raise CheckpointError(
                f"the checkpoint has {nodes.noun(saved)}, the target a {type(value).__name__}"
            )
        children, plain = parts = self.parts(value, matcher.peers)
        theirs = {str(key): node for key, node in saved.children.items()}  # A `State` numbers a list's items.
        notes = matcher.build(theirs[nodes.NOTES], None, path) if nodes.NOTES in theirs else {}
        judge = Judge(self.record(value, parts, matcher.peers).at_restore(matcher), notes, matcher, path)
        taken = self.align(value, parts, theirs, judge)
        theirs.pop(nodes.NOTES, None)
        saved_plain = {
            name: matcher.build(node, plain.get(name), nodes.join(path, name))
            for name, node in nodes.children_of(theirs.pop(nodes.ATTRIBUTES, nodes.DictNode({}))).items()
            if _has_a_place(value, name, node, parts, judge)
        }
        for name in sorted(children.keys() ^ theirs.keys(), key=str):
            matcher.problem(
                nodes.join(path, name), f"missing from the {'target' if name in theirs else 'checkpoint'}"
            )
            (theirs if name in theirs else children).pop(name)
        for name, node in theirs.items():
            if children[name] is None and name not in judge.changed and _is_a_weight(node, value):
                matcher.problem(
                    nodes.join(path, name), f"the checkpoint has {nodes.noun(node)}, the target None"
                )
            elif children[name] is None and isinstance(node, nodes.Adapted) and node.adapter == NAME:
                matcher.problem(
                    nodes.join(path, name),
                    "the checkpoint has an object, the target None; make it before the restore",
                )
        taken |= attributes.restored(value, plain, saved_plain, judge)
        if not (in_a_copy := self.is_immutable(value)) and self.is_taken(value, path, matcher):
            in_a_copy, taken = True, deepcopy(plain) | taken  # The original will have changed by then.
        action = matcher.match(nodes.DictNode(theirs), children, path)
        return Adapt(_Assignment(self, taken, in_a_copy), children, action)


_noting: set[int] = set()


@dataclasses.dataclass(eq=False)
class _Assignment(Adapter):
    """Gives an object, or a copy that takes its place, its filled children and some plain attributes."""

    name = NAME
    adapter: ObjectAdapter
    taken: dict[str, Any]
    in_a_copy: bool

    def get_state(self, value: Any, peers: Peers) -> Any:
        return self.adapter.get_state(value, peers)

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        return self.adapter.filled(value, state, self.taken, self.in_a_copy)

    def replaces(self, value: Any) -> bool:
        return self.in_a_copy


def assign(owner: Any, name: str, new: Any, *, in_place: bool) -> None:
    if new is ABSENT:
        vars(owner).pop(name, None)
        return
    old = getattr(owner, name, None)
    new = unmasked(old, new)
    object.__setattr__(owner, name, _in_place(old, new) if in_place and attributes.is_plain(new) else new)


def _has_a_place(owner: Any, name: Any, node: nodes.Node, parts: Parts, judge: Judge) -> bool:
    """Whether a saved attribute concerns the target. The run may have added it."""
    if getattr(node, "adapter", None) == nodes.TYPED + "enum" and name not in judge.changed:
        return isinstance(parts.plain.get(name), Enum)  # Only a member tells the class.
    if name in parts.plain:
        return True
    return (
        isinstance(name, str)
        and name not in parts.children
        and not name.startswith((BOOKS, "__"))
        and name not in getattr(owner, "__dict__", {name})
        and attributes.is_plain(getattr(type(owner), name, None))
    )


def _is_a_weight(saved: nodes.Node, owner: Any) -> bool:
    """Such as the bias that a layer is now built without."""
    return attributes.is_library_class(owner) and callable(owner) and bool(nodes.arrays_in(saved))


def _in_place(old: Any, new: Any) -> Any:
    """The script may hold a list or the like too."""
    if new is old or type(new) is not type(old) or not isinstance(old, list | deque | dict | set):
        return new
    old.clear()
    (old.extend if isinstance(old, list | deque) else old.update)(new)
    return old
