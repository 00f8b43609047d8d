"""Nested containers as named places, and edited places as containers again."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from confser.checkpoint.arrays.boxes import Shape
from confser.checkpoint.arrays.sources import ArraySource
from confser.checkpoint.edit.origins import Origin, Parts, Saved
from confser.checkpoint.edit.places import Place, parts_of
from confser.checkpoint.edit.walking import is_container, is_optimizer_state, is_variable, saved_items
from confser.checkpoint.tree.building import outline
from confser.checkpoint.tree.describing import describe
from confser.checkpoint.tree.nodes import (
    ATTRIBUTES,
    NOTES,
    RESHAPED,
    VERSIONS,
    Adapted,
    Branch,
    DictNode,
    Divided,
    ListNode,
    Node,
    TupleNode,
    arrays_in,
    children_of,
    join,
    kept,
    rebuilt,
    unwrap,
)
from confser.errors import CheckpointMismatchError


class PlaceIndex:
    """The nodes of a tree by their places, which begin with `start`.

    It enters no optimizer's state, no plain data such as a history, and nothing at the paths `apart`.
    """

    def __init__(self, root: Node, start: Parts = (), apart: Collection[str] = ()) -> None:
        self.nodes: dict[Parts | None, Node] = {}
        self.keys: dict[Parts | None, Any] = {}
        self.names: dict[Parts, str] = {}
        self.attributes: set[Parts] = set()
        self.containers: set[Parts] = set()
        self.arrays: dict[Parts, ArraySource] = {}
        self._apart = apart
        self._visit(root, start, "")

    @cached_property
    def shapes(self) -> Mapping[Parts, Mapping[Parts, Shape]]:
        """For each place, those of the arrays in it."""
        found: dict[Parts, dict[Parts, Shape]] = defaultdict(dict)
        for parts, array in self.arrays.items():
            for length in range(len(parts) + 1):
                found[parts[:length]][parts[length:]] = array.shape
        return dict(found)

    def _visit(self, node: Node, parts: Parts, name: str) -> None:
        if parts in self.names:
            raise CheckpointMismatchError(
                f"{name!r} and {self.names[parts]!r} are one name to an edit; save them under other keys"
            )
        self.nodes[parts], self.names[parts] = node, name
        if isinstance(array := children_of(node)["value"] if is_variable(node) else node, ArraySource):
            self.arrays[parts] = array
        elif name in self._apart or (name and is_optimizer_state(node)):
            return
        elif is_container(node) and (isinstance(node, Adapted) or arrays_in(node)):
            self._enter(node, parts, name)

    def _enter(self, node: Node, parts: Parts, name: str) -> None:
        self.containers.add(parts)
        for key, child in saved_items(node):
            self.keys[inner := (*parts, *(parts_of(str(key)) or ("",)))] = key
            self._visit(child, inner, join(name, key))
        for key, child in children_of(children_of(node).get(ATTRIBUTES, DictNode({}))).items():
            self.attributes.add(inner := (*parts, str(key)))
            self.nodes[inner], self.keys[inner], self.names[inner] = child, key, join(name, key)


def wrapped(array: Node, former: "Node | None") -> Node:
    """As a variable, if the former was one."""
    return _like(former, {"value": array}) if former and is_variable(former) else array


def notes_in(node: "Node | None") -> Mapping[Any, Node]:
    notes = children_of(node).get(NOTES) if isinstance(node, Adapted | DictNode) else None
    return children_of(notes) if notes else {}


@dataclass
class ContainerBuilder:
    """Makes the edited tree of a model, or that of a mirror of it, in the containers that the `index` has."""

    index: PlaceIndex
    leaf: Callable[[Origin, Place], "Node | None"]
    replaced: Mapping[Node, Node]
    is_model: bool

    def node(self, place: Place) -> "Node | None":
        """None for what the tree does not have, and for a container that has lost all its weights."""
        old, was_entered = self.index.nodes.get(place.former), place.former in self.index.containers
        if place.is_kept:
            return kept(is_optional=not self.is_model)
        if old is not None and old in self.replaced:
            return self.replaced[old]
        if place.weight:
            return self.leaf(place.weight.origin, place)
        # In a mirror, one mark may stand for a whole subtree that its optimizer leaves out.
        if old is not None and not was_entered and not (place.children and (self.is_model or arrays_in(old))):
            return rebuilt(old, self.replaced.get) if is_optimizer_state(old) else old
        old = old if was_entered else None
        children: dict[Any, Node] = {}
        attributes: dict[Any, Node] = {}
        renamed = {}
        for text, child in self._items(place, old):
            if (node := self.node(child)) is not None:
                key = renamed[self.index.keys.get(child.former)] = self._key(text, child, old)
                (attributes if child.former in self.index.attributes else children)[key] = node
        if not children and (old is None or (place.former and arrays_in(old))):
            return None
        more = {ATTRIBUTES: DictNode(attributes)} if attributes else {}
        if notes := {**notes_in(old), **children_of(describe(self._notes(place, old, renamed, more)))}:
            more[NOTES] = DictNode(notes)
        return _like(old, children | more)

    def _items(self, place: Place, old: "Node | None") -> Iterator[tuple[str, Place]]:
        """Keys may have several parts, as "dense/weight" has."""
        is_flat = old is not None and any(len(parts_of(str(key))) > 1 for key in children_of(old))
        waiting = list(place.children.items())[::-1]
        while waiting:
            text, child = waiting.pop()
            if is_flat and child.children and child.former not in self.index.containers:
                waiting += [(text + each.separator + part, each) for part, each in child.children.items()][
                    ::-1
                ]
            else:
                yield text, child

    def _key(self, text: str, child: Place, old: "Node | None") -> Any:
        if child.former in self.index.keys and str(key := self.index.keys[child.former]) == text:
            return key
        is_numbered = old is not None and any(type(key) is int for key in children_of(old))
        return int(text) if is_numbered and text.isdecimal() else text

    def _notes(self, place: Place, old: "Node | None", renamed: Mapping[Any, Any], attributes: Any) -> Any:
        notes: dict[str, Any] = {VERSIONS: place.record} if self.is_model and place.record else {}
        if changed := notes_in(old).get("changed"):
            notes["changed"] = {renamed.get(name, name): first for name, first in outline(changed).items()}
        own = (child.weight.origin for child in place.children.values() if child.weight)
        return notes | (
            {RESHAPED: [""]} if attributes and any(type(each) is not Saved for each in own) else {}
        )


def _like(old: "Node | None", children: dict[Any, Node]) -> Node:
    """A container of the old one's kind, as far as the keys allow."""
    state = None if old is None else unwrap(old)
    new = copy(state) if isinstance(state, Branch) else DictNode({})
    if isinstance(new, ListNode | TupleNode) and children.keys() != set(range(len(children))):
        new = DictNode({})
    if isinstance(new, Divided) and list(children) != list(new.children):  # It goes by their positions.
        new = DictNode({})
    new.children = dict(sorted(children.items())) if isinstance(new, ListNode | TupleNode) else children
    return Adapted(old.adapter, new) if isinstance(old, Adapted) else new
