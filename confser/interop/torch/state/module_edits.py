"""A saved module under an edit, with its modes, gradients and attributes."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, TypeVar

from torch import nn
from torch.nn.parameter import is_lazy

from confser.checkpoint import (
    Editing,
    Found,
    Origin,
    Parts,
    Place,
    Role,
    Saved,
    SavedModel,
    Strided,
    Weight,
    class_to_build,
    common_length,
    describe,
    nodes,
    outline,
    parts_of,
)
from confser.errors import CheckpointMismatchError
from confser.interop.saved_modules import ADDED, MODULE_ADAPTER, RUNTIME, TENSOR_ADAPTER, is_bare, notes_among
from confser.interop.torch import internals
from confser.interop.torch.state.module_notes import CONFIG, by_tag, plainly_named, records_in, under
from confser.interop.torch.state.module_table import ModuleTable, table_of
from confser.interop.torch.state.optimizer_names import KIND

T = TypeVar("T")
Node = nodes.Node

# An object whose state dict is a module's is saved with the last three beside it.
_NO_ENTRIES = (RUNTIME, KIND, nodes.ATTRIBUTES, nodes.NOTES)
_WRAPPERS = re.compile(rf"(?:(?:module|{internals.COMPILED})\.)*")


class SavedModule(SavedModel):
    @cached_property
    def editing(self) -> Editing:
        return Editing(".", TENSOR_ADAPTER, has_only_weights=nodes.ATTRIBUTES not in self._runtime)

    @cached_property
    def records(self) -> Mapping[Parts, Mapping[str, int]]:
        return {parts_of(path): record for path, record in self._plain(records_in(self._notes)).items()}

    @cached_property
    def classes(self) -> Mapping[Parts, type]:
        if self.table is None:
            records = internals.classes_in(self.found.live).items()
            return {parts_of(path): cls for path, record in records if (cls := class_to_build(record))}
        # A wrapper and its module have one path, and the module comes last.
        return {parts_of(path): type(each) for _, path, each in self.table.places}

    @cached_property
    def shapes(self) -> Mapping[Parts, tuple[int, ...] | None]:
        entries = (self.table.state_dict() if self.table else self._state_dict).items()
        return {
            parts_of(name): tuple(each.shape) if not is_lazy(each) and hasattr(each, "shape") else None
            for name, each in entries
            if not name.endswith("_extra_state")
        }

    @cached_property
    def table(self) -> ModuleTable | None:
        live = self.found.live
        return table_of(live, self.peers) if isinstance(live, nn.Module) else None

    @cached_property
    def entries(self) -> dict[str, Node]:
        return self._plain(self._saved)

    @property
    def names(self) -> dict[Origin, list[str]]:
        """Of each edited weight: several, if they are tied, and first the one that an optimizer goes by."""
        found: dict[Origin, list[str]] = {}
        for name, place in self._weights:
            assert place.weight is not None
            found.setdefault(place.weight.origin, []).append(name)
        own = self.table.parameters if self.table else {}
        return {origin: sorted(names, key=lambda name: name not in own) for origin, names in found.items()}

    @property
    def added(self) -> list[str]:
        return [name for name, place in self.top.walk() if place.is_new]

    @property
    def has_gained_or_lost(self) -> bool:
        left = {place for origin in self.names for source in origin.sources() for place in source.places}
        return bool(self.added) or len(left) < len(self.entries)

    @property
    def keeps_positions(self) -> bool:
        """Whether the edits only rename, and leave each parameter in its place as far as the target shows."""
        if any(type(origin) is not Saved for origin in self.names) or self.has_gained_or_lost:
            return False
        own = self.table.parameters if self.table else {}
        return [names[0] for names in self.names.values() if names[0] in own] == list(own)

    def fill(self, top: Place) -> None:
        weights: dict[Any, Weight] = {}
        for name, node in self.entries.items():
            key: Any = name
            if isinstance(node, Strided) and node.nbytes:
                key = node.space, node.address, node.dtype, node.shape, node.strides
            elif getattr(node, "nbytes", 0):
                key = node
            weight = top.make_saved(name, ".").weight = weights.setdefault(key, Weight(Saved(name, node, [])))
            assert isinstance(weight.origin, Saved)
            weight.origin.places.append(parts_of(name))
        others = (*self._part("buffers"), *self._part(nodes.ATTRIBUTES), *self._list("eval"))
        for name in (*others, *self._notes.get("changed", ()), *self._notes.get("configs", ())):
            top.make_saved(name, ".")
        for name in self._notes.get(ADDED, ()):
            place = top.make(name, ".")
            place.is_new, place.is_kept = True, not any(place.origins())

    def is_bare(self, place: Place) -> bool:
        return is_bare(self._notes) if self._runtime else True

    def rebuilt(self) -> Node:
        notes, runtime = dict(self._notes), dict(self._runtime)
        for key in ("changed", "configs", "versions"):
            if key in notes:
                notes[key] = self._moved(self._plain(notes[key]))
        for key in ("buffers", nodes.ATTRIBUTES):
            if key in runtime:
                runtime[key] = nodes.DictNode(self._moved(self._part(key)))
        if "eval" in runtime:
            runtime["eval"] = describe(self._modes(self._list("eval")))
            runtime["frozen"] = describe(self._labelled(self._list("frozen"), "requires_grad"))
        if "eval" in notes:
            notes["eval"] = self._modes(notes["eval"])
            notes["frozen"] = self._labelled(notes["frozen"], "requires_grad")
        if "zeroed" in notes:
            gradients = self._carried(self._part("gradients"), Role.GRADIENT, once=True)
            runtime.pop("gradients", None)
            runtime |= {"gradients": nodes.DictNode(gradients)} if gradients else {}
            notes["zeroed"] = self._labelled(notes["zeroed"], "having a gradient")
        reshaped = list(dict.fromkeys(name.rpartition(".")[0] for name, _ in self.reshaped()))
        notes |= {
            ADDED: self.added,
            nodes.RESHAPED: [*notes.get(nodes.RESHAPED, ()), *reshaped],
            "buckets": {},
        }
        notes[nodes.VERSIONS] = by_tag({name: place.record for name, place in self.top.walk()})
        config = {CONFIG: self._part(nodes.NOTES)[CONFIG]} if notes.pop(CONFIG, None) else {}
        runtime[nodes.NOTES] = nodes.DictNode({**nodes.children_of(describe(notes)), **config})
        entries = {name: place.weight.origin.value for name, place in self._weights if place.weight}
        entries |= {
            key: node for key, node in nodes.children_of(self.found.node).items() if key in _NO_ENTRIES
        }
        # A state dict is only a copy, so it is given its own values for what is new.
        own = self._state_dict
        entries |= {name: describe(own[name]) for name in under(own, self.added) if name not in entries}
        return nodes.Adapted(MODULE_ADAPTER, nodes.DictNode({**entries, RUNTIME: nodes.DictNode(runtime)}))  # type: ignore[dict-item]

    def followers(self, others: list[Found]) -> list[Found]:
        return [each for each in others if self._are_its_gradients(each)]

    def copies(self, others: list[Found]) -> list[Found]:
        def is_list(saved: Mapping[Any, Node]) -> bool:
            shapes = (getattr(each, "shape", None) for each in self.entries.values())
            return 2 * len(saved) >= len(self.entries) and all(
                getattr(each, "shape", ...) in shapes for each in saved.values()
            )

        def is_copy(other: Found) -> bool:
            saved = nodes.children_of(other.node)
            if type(other.node) is nodes.DictNode:
                return self.is_nearest(other, lambda model: model._copied(saved) is not None)
            return type(other.node) is nodes.ListNode and is_list(saved)

        return list(filter(is_copy, others))

    def is_nearest(self, other: Found, fits: Callable[["SavedModule"], bool], owner: str = "") -> bool:
        """Whether this is the one module that the other follows, of all that it fits, such as an average.

        `owner` is the path that its module had when it was saved. The tree may have been moved since.
        """

        def nearness(model: SavedModule) -> tuple[int, bool, int]:
            path = parts_of(model.found.path)
            ending = common_length(path[::-1], parts_of(owner)[::-1])
            return ending, ending == len(path), common_length(path, parts_of(other.path))

        fitting = (each for each in self.rivals if isinstance(each, SavedModule) and fits(each))
        return fits(self) and max(fitting, key=nearness).found.node is self.found.node

    def carried(self, follower: Found) -> Node:
        if type(follower.node) is nodes.ListNode:
            if self.keeps_positions:
                return follower.node
            raise CheckpointMismatchError(
                f"it lists weights like those of {nodes.place(self.found.path)} with no names, so it cannot "
                "follow the migration; leave it out with only="
            )
        node, saved = follower.node, nodes.children_of(follower.node)
        arrays = {name: each for name, each in saved.items() if not isinstance(each, nodes.Leaf)}
        if isinstance(node, nodes.Adapted):
            new = self._carried(arrays, Role.GRADIENT, once=True)
            names = self.table.parameters if self.table else (names[0] for names in self.names.values())
            return nodes.Adapted(
                node.adapter, nodes.DictNode({**dict.fromkeys(names, nodes.Leaf(None)), **new})
            )
        outer, inner = self._copied(saved) or ("", "")
        arrays = {inner + name.removeprefix(outer): each for name, each in arrays.items()}
        new = self._carried(arrays, Role.COPY, once=len(saved) < len(under(self.entries, [inner[:-1]])))
        if inner:
            places = (f"{name}." for name, place in self.top.walk() if place.former == parts_of(inner[:-1]))
            inner = next(places, inner)
        new = {outer + name.removeprefix(inner): each for name, each in new.items() if name.startswith(inner)}
        ours = follower.live if isinstance(follower.live, Mapping) else {}
        added = [outer + name.removeprefix(inner) for name in self.added if name.startswith(inner)]
        return nodes.DictNode(new | {name: nodes.kept() for name in under(ours, added) if name not in new})

    def _copied(self, saved: Mapping[Any, Node]) -> tuple[str, str] | None:
        """If it has copies of weights: the prefix that only its names have, and that which they lack."""
        if not saved or not all(isinstance(name, str) for name in saved):
            return None
        wrappers = min((_WRAPPERS.findall(name)[0] for name in saved), key=len)
        for outer in dict.fromkeys(("", wrappers)):
            shapes = {name.removeprefix(outer): getattr(each, "shape", ...) for name, each in saved.items()}
            # A name such as "weight" alone says little of whose it is.
            first, is_telling = next(iter(shapes)), all("." in name for name in shapes)
            if not is_telling and 2 * len(saved) < len(self.entries):
                continue
            inners = [name.removesuffix(first) for name in self.entries if name.endswith(f".{first}")]
            for inner in ("", *inners) if is_telling else ("",):
                theirs = (getattr(self.entries.get(inner + name), "shape", None) for name in shapes)
                if all(a == b for a, b in zip(shapes.values(), theirs, strict=True)):
                    return outer, inner
        return None

    @cached_property
    def _runtime(self) -> Mapping[Any, Node]:
        children = nodes.children_of(self.found.node)
        return nodes.children_of(children[RUNTIME]) if RUNTIME in children else {}

    @cached_property
    def _notes(self) -> dict[str, Any]:
        return notes_among(self._runtime)

    @property
    def _weights(self) -> list[tuple[str, Place]]:
        """In the saved order."""
        order = {parts_of(name): at for at, name in enumerate(self.entries)}
        found = [pair for pair in self.top.walk() if pair[1].weight]
        return sorted(found, key=lambda pair: order.get(pair[1].former or (), len(order)))

    @cached_property
    def _saved(self) -> dict[str, Node]:
        return {
            key: node for key, node in nodes.children_of(self.found.node).items() if key not in _NO_ENTRIES
        }

    @property
    def _state_dict(self) -> Mapping[str, Any]:
        """The target, if it is one."""
        return self.found.live if isinstance(self.found.live, Mapping) else {}

    def _plain(self, by_name: dict[str, T]) -> dict[str, T]:
        if self.table is None or "eval" in self._runtime:
            return by_name
        return plainly_named(by_name, self._saved, self.table)

    def _part(self, key: str) -> Mapping[Any, Node]:
        return nodes.children_of(self._runtime[key]) if key in self._runtime else {}

    def _list(self, key: str) -> list[str]:
        return list(outline(self._runtime[key])) if key in self._runtime else []

    def _moved(self, by_name: Mapping[str, Any]) -> dict[str, Any]:
        by_place = {parts_of(name): each for name, each in by_name.items()}
        return {name: by_place[at] for name, place in self.top.walk() if (at := place.former) in by_place}

    def _modes(self, in_eval: Iterable[str]) -> list[str]:
        """A submodule that an edit has made to hold others is in the mode of its parent."""
        saved, found = set(map(parts_of, in_eval)), dict[str, None]()
        for name, place in self.top.walk():
            is_made = place.former is None and place.children and not place.is_new
            if place.former in saved or (is_made and name.rpartition(".")[0] in found):
                found[name] = None
        return list(found)

    def _labelled(self, names: Iterable[str], what: str) -> list[str]:
        marked = dict.fromkeys(map(parts_of, names), True)
        return [
            own[0]
            for origin, own in self.names.items()
            if origin.agreed(lambda source: source.find(marked, False), what, False)
        ]

    def _carried(self, saved: Mapping[str, Node], role: Role, *, once: bool) -> dict[str, Node]:
        """Of one array for each of some weights. With `once`, a tied one gets only its first name."""
        slots = {parts_of(name): {"": node} for name, node in saved.items()}
        return {
            name: node
            for origin, names in self.names.items()
            for node in origin.carry(lambda source: source.find(slots, {}), role).values()
            for name in (names[:1] if once else names)
        }

    def _are_its_gradients(self, other: Found) -> bool:
        if getattr(other.node, "adapter", None) != "torch.Gradients":
            return False
        if self.table and other.live is not None:
            return table_of(other.live.module, self.peers).modules[""] is self.table.modules[""]
        names = nodes.children_of(other.node).keys()
        return self.is_nearest(other, lambda model: names <= model.entries.keys())
