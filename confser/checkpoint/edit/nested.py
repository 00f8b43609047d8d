"""Weights in nested containers: JAX's trees, nnx's modules, and dicts of arrays."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from confser.checkpoint.arrays.boxes import Shape
from confser.checkpoint.edit.containers import ContainerBuilder, PlaceIndex, notes_in, wrapped
from confser.checkpoint.edit.editor import Editing
from confser.checkpoint.edit.mirrors import Mirrors
from confser.checkpoint.edit.models import SavedModel
from confser.checkpoint.edit.origins import Origin, Parts, Saved
from confser.checkpoint.edit.places import Place, Weight, parts_of
from confser.checkpoint.edit.versions import Versioned
from confser.checkpoint.edit.walking import (
    is_container,
    is_optimizer_state,
    is_variable,
    live_items,
    saved_items,
)
from confser.checkpoint.tree.building import outline
from confser.checkpoint.tree.kinds import classify, too_deep
from confser.checkpoint.tree.nodes import KEPT, MAX_DEPTH, PROGRAM, VERSIONS, Adapted, DictNode, Node, join


@dataclass(eq=False)
class NestedModel(SavedModel):
    """All of a tree but the models at the paths `apart`, which have a layout of their own."""

    apart: Collection[str] = ()
    is_wanted: Callable[[str], bool] = lambda path: True
    has_copies: bool = False
    """Whether plain copies of a module's weights follow, as they do in a migration."""

    @cached_property
    def editing(self) -> Editing:
        return Editing("/")

    @cached_property
    def records(self) -> Mapping[Parts, Mapping[str, int]]:
        def visit(node: Node, path: str) -> Iterator[tuple[Parts, Mapping[str, int]]]:
            if is_container(node) and not is_optimizer_state(node) and path not in self.apart:
                if versions := notes_in(node).get(VERSIONS):
                    yield parts_of(path), outline(versions)
                for key, child in saved_items(node):
                    yield from visit(child, join(path, key))

        return dict(visit(self.found.node, ""))

    @cached_property
    def classes(self) -> Mapping[Parts, type]:
        return {parts: type(value) for parts, (value, is_leaf) in self._live.items() if not is_leaf}

    @cached_property
    def shapes(self) -> Mapping[Parts, Shape | None]:
        leaves = ((parts, value) for parts, (value, is_leaf) in self._live.items() if is_leaf)
        return {parts: shape for parts, value in leaves if (shape := _shape_of(value)) is not None}

    def fill(self, top: Place) -> None:
        index, shared = self._index, dict[Node, tuple[Weight, Saved]]()
        for parts, name in index.names.items():
            place, node = top.make_saved(name, "/"), index.nodes[parts]
            if isinstance(node, Adapted) and node.adapter == KEPT:
                place.is_new = place.is_kept = True
            elif parts in index.arrays:
                origin = Saved(name, index.arrays[parts], [])
                own = Weight(origin), origin
                place.weight, origin = shared.setdefault(node, own) if is_variable(node) else own
                origin.places.append(parts)

    def is_bare(self, place: Place) -> bool:
        node = self._index.nodes.get(place.former)
        return not isinstance(node, Adapted) or PROGRAM in notes_in(node)

    @property
    def program_versions(self) -> dict[str, int]:
        """What weights that name no class have noted of the program that saved them."""
        notes = (notes_in(node).get(PROGRAM) for node in self._index.nodes.values())
        return {tag: version for each in notes if each for tag, version in outline(each).items()}

    def unnamed_classes(self) -> Iterator[tuple[str, Versioned]]:
        """Where the target has weights that name no class, with each class that may be theirs."""
        for parts, (value, is_leaf) in self._live.items():
            if not is_leaf and (classes := getattr(classify(value), "possible_classes", None)):
                name = self._index.names.get(parts)
                yield from ((name, each) for each in classes() if name is not None and self.is_wanted(name))

    def rebuilt(self) -> Node:
        index, made = self._index, dict[Origin, Node]()

        def leaf(origin: Origin, place: Place) -> Node:
            if type(origin) is Saved:
                return index.nodes[origin.places[0]]
            return made.setdefault(origin, wrapped(origin.array, index.nodes.get(place.former)))

        followed = Mirrors(self, index, self.is_wanted).followed(self.has_copies)
        return ContainerBuilder(index, leaf, followed, is_model=True).node(self.top) or DictNode({})

    @cached_property
    def _index(self) -> PlaceIndex:
        return PlaceIndex(self.found.node, (), self.apart)

    @cached_property
    def _live(self) -> dict[Parts, tuple[Any, bool]]:
        """Each part of the target, and whether it is a leaf."""
        found = {}

        def visit(value: Any, parts: Parts, depth: int) -> None:
            if depth > MAX_DEPTH:
                raise too_deep("/".join(parts))
            items = live_items(value, self.peers)
            if items and items.keys() == {"value"} and _shape_of(items["value"]) is not None:
                value, items = items["value"], None
            found[parts] = value, items is None
            for key, child in items.items() if items else ():
                visit(child, (*parts, *parts_of(str(key))), depth + 1)

        if self.found.live is not None:
            visit(self.found.live, (), 0)
        return found


def _shape_of(value: Any) -> Shape | None:
    try:
        return tuple(value.shape)
    except (AttributeError, TypeError, RuntimeError):  # The last is a lazy tensor's.
        return None
