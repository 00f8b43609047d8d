"""Pytrees whose children are attributes: flax nnx's objects, mutable dataclasses and equinox's modules."""

import dataclasses
import sys
from abc import abstractmethod
from collections import deque
from copy import copy
from typing import Any, NamedTuple

import jax
import numpy as np

from confser.checkpoint import (
    Adapt,
    Adapter,
    Matcher,
    Peers,
    PlanningAdapter,
    Step,
    has_own_state,
    memo_of,
    nodes,
    note_as_built,
)
from confser.errors import CheckpointError
from confser.interop.jax import attributes
from confser.interop.jax.pytrees import NAME, children_of, is_pytree, masked, unmasked

# nnx keeps its own books in attributes that begin so. Release 0.1 saved one of them.
_BOOKS = "_pytree__"


class _Parts(NamedTuple):
    children: dict[str, Any]
    plain: dict[str, Any]
    """Each of these may be state or a setting."""


class _ObjectAdapter(PlanningAdapter):
    name = NAME

    @abstractmethod
    def parts(self, value: Any, peers: Peers) -> _Parts: ...

    def assign(self, value: Any, name: str, new: Any, in_place: bool) -> None:
        old = getattr(value, name, None)
        new = unmasked(old, new)
        object.__setattr__(value, name, _in_place(old, new) if in_place else new)

    def get_state(self, value: Any, peers: Peers) -> Any:
        state, plain = self.parts(value, peers)
        if plain:
            state[nodes.ATTRIBUTES] = plain
            if (notes := attributes.notes_on(value, plain)) is not None:
                state[nodes.NOTES] = notes
        return state

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        for name, new in (state | state.get(nodes.ATTRIBUTES, {})).items():
            if name not in (nodes.ATTRIBUTES, nodes.NOTES):
                self.assign(value, name, new, in_place=False)
        return value

    def note(self, value: Any, peers: Peers) -> None:
        children, plain = self.parts(value, peers)
        if attributes.note(value, plain):
            note_as_built(children)

    def plan(self, value: Any, saved: nodes.Node, path: str, matcher: Matcher) -> Step:
        if not isinstance(saved, nodes.DictNode):
            raise CheckpointError(
                f"the checkpoint has {nodes.noun(saved)}, the target a {type(value).__name__}"
            )
        children, plain = self.parts(value, matcher.peers)
        theirs = dict(saved.children)
        self.align(value, children, plain, theirs)
        saved_plain = _plain_values(theirs.pop(nodes.ATTRIBUTES, None), plain, path, matcher) or {}
        notes = _plain_values(theirs.pop(nodes.NOTES, None), plain, path, matcher)
        for name in saved_plain.keys() - plain.keys():  # The run has added it, unless the name is taken.
            if name in children or name.startswith((_BOOKS, "__")) or not _is_free(value, name):
                del saved_plain[name]
        for name in sorted(children.keys() ^ theirs.keys(), key=str):
            matcher.problem(
                nodes.join(path, name), f"missing from the {'target' if name in theirs else 'checkpoint'}"
            )
            (theirs if name in theirs else children).pop(name)
        for name, node in theirs.items():
            if children.get(name, ...) is None and _needs_a_class(node, value):
                matcher.problem(
                    nodes.join(path, name),
                    f"the checkpoint has {nodes.noun(node)}, the target None; make it before the restore",
                )
        taken = attributes.restored(value, plain, saved_plain, notes, matcher.settings)
        assignment = _Assignment(self, taken, self.needs_a_copy(value, saved, path, matcher))
        return Adapt(assignment, children, matcher.match(nodes.DictNode(theirs), children, path))

    def align(
        self, value: Any, children: dict[str, Any], plain: dict[str, Any], theirs: dict[str, Any]
    ) -> None:
        """Settle what is a child on one side only."""

    def needs_a_copy(self, value: Any, saved: nodes.Node, path: str, matcher: Matcher) -> bool:
        """Whether the object itself cannot take what was saved. It may raise to refuse."""
        return False


class VariableAdapter(_ObjectAdapter):
    def handles(self, value: Any) -> bool:
        return (nnx := sys.modules.get("flax.nnx")) is not None and isinstance(value, nnx.Variable)

    def parts(self, value: Any, peers: Peers) -> _Parts:
        return _Parts({"value": masked(value.get_raw_value())}, {})

    def assign(self, value: Any, name: str, new: Any, in_place: bool) -> None:
        value.set_raw_value(unmasked(value.get_raw_value(), new))

    def note(self, value: Any, peers: Peers) -> None:
        pass

    def needs_a_copy(self, value: Any, saved: nodes.Node, path: str, matcher: Matcher) -> bool:
        first, first_path = memo_of(matcher.peers).setdefault((VariableAdapter, saved), (value, path))
        if first is not value:
            raise CheckpointError(
                f"it was one variable with {nodes.place(first_path)}, but the target has two"
            )
        return False


class NnxAdapter(_ObjectAdapter):
    """Modules, optimizers, metrics and `Rngs`."""

    def handles(self, value: Any) -> bool:
        return (nnx := sys.modules.get("flax.nnx")) is not None and isinstance(value, nnx.Pytree)

    def parts(self, value: Any, peers: Peers) -> _Parts:
        parts = _Parts({}, {})
        # A module may refer to one that holds it. Objects are visited from the root down.
        holders = memo_of(peers).setdefault(NnxAdapter, {})
        above = {id(value), *holders.get(id(value), ())}
        for name, each in sorted(vars(value).items()):
            if name.startswith(_BOOKS) or id(each) in above:
                continue
            if not value._pytree__nodes.get(name) and attributes.is_plain(each):
                parts.plain[name] = each
            elif value._pytree__nodes.get(name) or self._holds_state(each):
                parts.children[name] = masked(each)
                holders.setdefault(id(each), above)
        return parts

    def align(
        self, value: Any, children: dict[str, Any], plain: dict[str, Any], theirs: dict[str, Any]
    ) -> None:
        if theirs.pop(f"{_BOOKS}state", None):  # Release 0.1 saved only what nnx calls data.
            for name in children.keys() - theirs.keys():
                if not value._pytree__nodes.get(name):
                    del children[name]
        for name in theirs.keys() & plain.keys():
            children[name] = plain.pop(name)

    def _holds_state(self, value: Any) -> bool:
        leaves = [] if callable(value) and not self.handles(value) else jax.tree.leaves(value, self.handles)
        return any(isinstance(leaf, np.ndarray) or has_own_state(leaf) for leaf in leaves)


class DataclassAdapter(_ObjectAdapter):
    """A mutable dataclass whose children are its fields."""

    def handles(self, value: Any) -> bool:
        if not dataclasses.is_dataclass(value) or isinstance(value, type) or not is_pytree(value):
            return False
        return not value.__dataclass_params__.frozen and self._fields(value) is not None  # type: ignore[attr-defined]

    def parts(self, value: Any, peers: Peers) -> _Parts:
        children = self._fields(value) or {}
        names = [field.name for field in dataclasses.fields(value) if field.name not in children]
        others = {name: getattr(value, name, ...) for name in names}
        return _Parts(masked(children), {k: each for k, each in others.items() if attributes.is_plain(each)})

    def needs_a_copy(self, value: Any, saved: nodes.Node, path: str, matcher: Matcher) -> bool:
        # As with a dict, `ema=params` names one object twice only until the first step.
        first = memo_of(matcher.peers).setdefault((DataclassAdapter, id(value)), path)
        return bool(first != path)

    def replaces(self, value: Any) -> bool:
        return True

    def _fields(self, value: Any) -> dict[str, Any] | None:
        """The children under the names that JAX gives them, if each is the field of that name."""
        children = children_of(value)[0]
        return children if all(getattr(value, k, ...) is each for k, each in children.items()) else None


class EquinoxAdapter(_ObjectAdapter):
    """A module cannot change, so a copy of it is filled."""

    def handles(self, value: Any) -> bool:
        return (equinox := sys.modules.get("equinox")) is not None and isinstance(value, equinox.Module)

    def parts(self, value: Any, peers: Peers) -> _Parts:
        fields = children_of(value)[0]
        plain = {
            name: each for name, each in fields.items() if each is not None and attributes.is_plain(each)
        }
        return _Parts({k: masked(each, _is_no_array) for k, each in fields.items() if k not in plain}, plain)

    def align(
        self, value: Any, children: dict[str, Any], plain: dict[str, Any], theirs: dict[str, Any]
    ) -> None:
        saved_plain = dict(nodes.children_of(theirs.get(nodes.ATTRIBUTES, nodes.DictNode({}))))
        for name in theirs.keys() & plain.keys():
            if nodes.arrays_in(theirs[name]):  # jit has made an array of the number.
                children[name] = plain.pop(name)
            else:  # As release 0.1 saved it, or None.
                saved_plain[name] = theirs.pop(name)
        for name in saved_plain.keys() & children.keys():
            if children[name] is None:
                plain[name] = children.pop(name)
            else:
                theirs[name] = saved_plain.pop(name)
        theirs[nodes.ATTRIBUTES] = nodes.DictNode(saved_plain)

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        return super().set_state(copy(value), state, peers)

    def note(self, value: Any, peers: Peers) -> None:
        """Each step makes new modules, so nothing that is noted of one would last."""

    def needs_a_copy(self, value: Any, saved: nodes.Node, path: str, matcher: Matcher) -> bool:
        return True

    def replaces(self, value: Any) -> bool:
        return True


@dataclasses.dataclass(eq=False)
class _Assignment(Adapter):
    """Gives an object, or a copy that takes its place, its filled children and some plain attributes."""

    name = NAME
    adapter: _ObjectAdapter
    taken: dict[str, Any]
    to_a_copy: bool

    def get_state(self, value: Any, peers: Peers) -> Any:
        return self.adapter.get_state(value, peers)

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        owner = copy(value) if self.to_a_copy else value
        for name, new in (state | self.taken).items():
            # A copy shares its lists with the original.
            self.adapter.assign(owner, name, new, in_place=not self.to_a_copy and attributes.is_plain(new))
        return owner

    def replaces(self, value: Any) -> bool:
        return self.to_a_copy


def _plain_values(node: Any, ours: dict[str, Any], path: str, matcher: Matcher) -> dict[str, Any] | None:
    if node is None:
        return None
    parts = nodes.children_of(node).items()
    return {str(name): matcher.build(part, ours.get(name), nodes.join(path, name)) for name, part in parts}


def _is_free(owner: Any, name: str) -> bool:
    """Whether the object has no such attribute, or only a plain default in its class."""
    return attributes.is_plain(getattr(type(owner), name, None)) and name not in getattr(
        owner, "__dict__", ()
    )


def _needs_a_class(saved: nodes.Node, owner: Any) -> bool:
    """Whether a saved child cannot take the place of None: an object, or a weight that a layer lacks."""
    if isinstance(saved, nodes.Adapted) and saved.adapter == NAME:
        return True
    return attributes.is_library_class(owner) and bool(nodes.arrays_in(saved))


def _is_no_array(leaf: Any) -> bool:
    is_data = isinstance(leaf, np.ndarray | np.generic) or has_own_state(leaf)
    return not is_data and jax.tree_util.all_leaves([leaf])


def _in_place(old: Any, new: Any) -> Any:
    """The script may hold a list or the like too."""
    if new is old or type(new) is not type(old) or not isinstance(old, list | deque | dict | set):
        return new
    old.clear()
    (old.extend if isinstance(old, list | deque) else old.update)(new)
    return old
