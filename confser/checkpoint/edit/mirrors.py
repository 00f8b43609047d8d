"""Mirrors: subtrees with a leaf for each of some weights, as an optax state's `mu` or an average has."""

from collections.abc import Callable, Iterator, Mapping
from math import prod
from typing import Any

from confser.checkpoint.edit.containers import ContainerBuilder, PlaceIndex, wrapped
from confser.checkpoint.edit.models import SavedModel
from confser.checkpoint.edit.origins import Origin, Parts, Role, Saved
from confser.checkpoint.edit.places import Place, common_length, is_within, parts_of
from confser.checkpoint.edit.walking import is_container, is_optimizer_state, saved_items
from confser.checkpoint.tree.nodes import Adapted, DictNode, Node, arrays_in, join, kept, place
from confser.errors import CheckpointMismatchError

Outcome = frozenset[tuple[Parts, Any, Any]]


class Mirrors:
    """Of a model that has been edited."""

    def __init__(self, model: SavedModel, index: PlaceIndex, is_wanted: Callable[[str], bool]) -> None:
        self._model, self._index = model, index
        self._places = {each.former: each for _, each in reversed(list(model.top.walk()))}
        self._owners = [at for at in index.shapes if at not in index.names or is_wanted(index.names[at])]
        self._outcomes: dict[Parts, Outcome] = {}
        self._is_wanted = is_wanted

    def followed(self, with_copies: bool) -> dict[Node, Node]:
        """What stands in the place of each that changes."""
        index, found = self._index, dict[Node, Node]()
        copies: list[Parts] = []
        for parts in self._copies() if with_copies else ():
            if any(is_within(parts, copy) for copy in copies):
                continue
            modules = [
                at for at in self._owners if type(index.nodes.get(at)) is Adapted and self._is_copy(parts, at)
            ]
            copies += [parts] if modules else []
            found |= self._follow(index.nodes[parts], index.names[parts], modules, "", Role.COPY)
            self._owners = [at for at in self._owners if not (modules and is_within(at, parts))]
        for parts, name in index.names.items():
            if parts and is_optimizer_state(index.nodes[parts]) and self._is_wanted(name):
                for path, key, field in _fields(index.nodes[parts], name):
                    role = Role.GRADIENT if key in ("acc_grads", "grad_acc") else Role.STATE
                    found |= self._follow(field, path, self._owners, key, role)
        return found

    def _copies(self) -> list[Parts]:
        """Plain dicts that are no part of a module and hold none, like what `nnx.state` gives."""
        marked = [
            each.former for _, each in self._model.top.walk() if each.record and each.former is not None
        ]
        return [
            parts
            for parts in sorted(self._index.containers, key=len)
            if type(self._index.nodes[parts]) is DictNode
            and not any(is_within(parts, at) or is_within(at, parts) for at in marked)
        ]

    def _is_copy(self, parts: Parts, owner: Parts) -> bool:
        own, theirs = self._index.shapes.get(parts, {}), self._index.shapes[owner]
        return not is_within(parts, owner) and 2 * len(own) >= len(theirs) and own.items() <= theirs.items()

    def _follow(self, mirror: Node, path: str, owners: list[Parts], key: Any, role: Role) -> dict[Node, Node]:
        own = PlaceIndex(mirror).shapes.get((), {})
        owner = self._owner(own, path, owners)
        if owner is None:
            if role is not Role.COPY and own and own != {(): ()}:
                self._require_unaffected(own, path, owners)
            return {}
        index = PlaceIndex(mirror, owner)
        slots = {parts: {key: array} for parts, array in index.arrays.items()}

        def leaf(origin: Origin, _: Place) -> "Node | None":
            formers = [source.find(index.nodes, None) for source in origin.sources()]  # type: ignore[arg-type]
            # An optimizer may leave a weight out, or have a mark in its place.
            if formers and (type(origin) is Saved or not any(each and arrays_in(each) for each in formers)):
                return formers[0]
            if role is Role.STATE:
                new = self._model.state_of(origin, slots)
            else:
                new = origin.carry(lambda source: source.find(slots, {}), role)
            return (
                wrapped(next(iter(new.values())), next(iter(formers), None))
                if new
                else kept(is_optional=True)
            )

        top = self._places.get(owner)
        return {mirror: (top and ContainerBuilder(index, leaf, {}, is_model=False).node(top)) or DictNode({})}

    def _require_unaffected(self, own: Mapping[Parts, Any], path: str, owners: list[Parts]) -> None:
        """Refuse state that is one vector over edited weights, or has several arrays for one of them."""
        if any(own.items() <= self._index.shapes[at].items() for at in owners):
            return  # It mirrors weights that were not edited.
        for at in sorted(self._index.containers.intersection(owners), key=lambda at: (-len(at), at)):
            shapes = self._index.shapes[at]
            if own == {(): (sum(map(prod, shapes.values())),)}:
                is_affected = self._outcome(at) != _unedited(shapes)
            else:
                names = {parts[:-1] for parts in own}
                is_affected = names <= shapes.keys() and any(
                    source.find({(*at, *name): True for name in names}, False)
                    for _, origin in self._model.reshaped()
                    for source in origin.sources()
                )
            if is_affected:
                raise CheckpointMismatchError(
                    f"{place(path)} has not one array for each weight of {place('/'.join(at))}, so it cannot "
                    "follow the edit; leave it out with only="
                )

    def _owner(self, own: Mapping[Parts, Any], path: str, owners: list[Parts]) -> Parts | None:
        """The weights that the mirror is for, if they have been edited."""
        here, shapes = parts_of(path), self._index.shapes
        if not own or own == {(): ()}:
            return None
        nearness = {
            at: (own.items() <= shapes[at].items(), common_length(at, here))
            for at in owners
            if own.keys() <= shapes[at].keys() and (() not in own or own == shapes[at])
        }
        best = max(nearness.values(), default=None)
        outcomes = {at: self._outcome(at) for at, each in nearness.items() if each == best}
        if len(set(outcomes.values())) > 1:
            # Twins, such as two networks of one shape. The target may tell which of them this is for.
            names = " or ".join(place("/".join(at)) for at in outcomes)
            wanted = {at[len(here) :] for at in self._model.shapes if is_within(at, here)}
            outcomes = {at: each for at, each in outcomes.items() if _has_all(each, wanted)}
            if len(set(outcomes.values())) != 1:
                raise CheckpointMismatchError(
                    f"{place(path)} may be for {names}, which are edited differently; edit them alike, or "
                    "restore each with what is for it, through only="
                )
        owner = next(iter(outcomes), None)
        return None if owner is None or outcomes[owner] == _unedited(shapes[owner]) else owner

    def _outcome(self, start: Parts) -> Outcome:
        """Each weight's name, shape and making, which are equal where weights were edited alike."""
        if start not in self._outcomes:
            found: set[tuple[Parts, Any, Any]] = set()
            for name, each in self._places[start].walk() if start in self._places else ():
                if each.weight and hasattr(value := each.weight.origin.value, "shape"):
                    origin = each.weight.origin
                    sources = (
                        at for source in origin.sources() for at in source.places if is_within(at, start)
                    )
                    how = type(origin), getattr(origin, "box", None), *each.weight.functions
                    making = how, tuple(at[len(start) :] for at in sources)
                    found.add((parts_of(name), value.shape, making))  # type: ignore[union-attr]
                elif each.is_kept:
                    found.add((parts_of(name), None, None))
            self._outcomes[start] = frozenset(found)
        return self._outcomes[start]


def _unedited(shapes: Mapping[Parts, Any]) -> Outcome:
    return frozenset((parts, shape, ((Saved, None), (parts,))) for parts, shape in shapes.items())


def _has_all(outcome: Outcome, names: set[Parts]) -> bool:
    own, new = {name for name, *_ in outcome}, [name for name, shape, _ in outcome if shape is None]
    return all(name in own or any(is_within(name, at) for at in new) for name in names)


def _fields(state: Node, path: str) -> Iterator[tuple[str, Any, Node]]:
    """The fields of an optax state that hold no further states."""
    for key, child in saved_items(state):
        if _holds_a_state(child):
            yield from _fields(child, join(path, key))
        else:
            yield join(path, key), key, child


def _holds_a_state(node: Node) -> bool:
    return is_optimizer_state(node) or (
        is_container(node) and any(_holds_a_state(child) for _, child in saved_items(node))
    )
