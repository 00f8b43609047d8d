"""Registered pytree classes, and equinox's modules."""

import dataclasses
import sys
from collections.abc import Collection, Iterator
from copy import copy
from typing import Any

import jax
import numpy as np

from confser.checkpoint import (
    Action,
    Adapt,
    Fill,
    Judge,
    Matcher,
    Peers,
    Restoration,
    has_own_state,
    memo_of,
    nodes,
)
from confser.errors import CheckpointMismatchError
from confser.interop.jax import attributes
from confser.interop.jax.objects import ObjectAdapter, Parts, assign
from confser.interop.jax.pytrees import children_of, is_pytree, masked, unmasked


class PytreeAdapter(ObjectAdapter):
    """A class as its children by name. Its functions stay the target's."""

    def handles(self, value: Any) -> bool:
        return is_pytree(value)

    def parts(self, value: Any, peers: Peers) -> Parts:
        children = children_of(value)[0]
        return Parts(masked(children), _static_attributes(value, children))

    def watched(self, parts: Parts) -> dict[str, Any]:
        return parts.plain | _numbers(parts.children)

    def judges(self, parts: Parts) -> bool:
        return bool(self.watched(parts))

    def align(self, value: Any, parts: Parts, theirs: dict[str, Any], judge: Judge) -> dict[str, Any]:
        if judge.has_record:
            for name in list(attributes.kept_numbers(_numbers(parts.children), theirs, judge)):
                del parts.children[name], theirs[name]
        return {}

    def is_immutable(self, value: Any) -> bool:
        is_open = dataclasses.is_dataclass(value) or hasattr(value, "__dict__")
        has_own_setter = "__setattr__" in {name for base in type(value).__mro__[:-1] for name in vars(base)}
        return not is_open or has_own_setter or attributes.is_library_class(value)

    def is_taken(self, value: Any, path: str, matcher: Matcher) -> bool:
        # As with a dict, `ema=params` names one object twice only until the first step.
        first = memo_of(matcher.peers).setdefault((PytreeAdapter, id(value)), path)
        return bool(first != path)

    def filled(self, value: Any, children: dict[str, Any], plain: dict[str, Any], in_a_copy: bool) -> Any:
        if self._is_assigned(value):
            return super().filled(value, children, plain, in_a_copy)
        old, structure = children_of(value)
        leaves = [unmasked(each, children.get(name, each)) for name, each in old.items()]
        owner = new = jax.tree.unflatten(structure, leaves)
        if not self.is_immutable(value):
            # Only the class knows in which attributes its children stand, and what follows from them.
            owner = copy(value) if in_a_copy else value
            for name, each in _attributes(new).items():
                if any(each is leaf for leaf in leaves) or _holds_arrays(each):
                    assign(owner, name, each, in_place=False)
        for name, each in plain.items():
            assign(owner, name, each, in_place=not in_a_copy)
        return owner

    def plan(self, value: Any, saved: nodes.Node, path: str, matcher: Matcher) -> Action:
        action = super().plan(value, saved, path, matcher)
        if (
            isinstance(action, Adapt)
            and not attributes.is_library_class(value)
            and not self._is_assigned(value)
        ):
            matcher.add(_Rehearsal(value, action, path, matcher))
        return action

    def _is_assigned(self, value: Any) -> bool:
        """Whether its children can be set as attributes, with none of the class's own code."""
        named = children_of(value)[0].items()
        return not self.is_immutable(value) and all(getattr(value, k, ...) is each for k, each in named)

    def replaces(self, value: Any) -> bool:
        return True


@dataclasses.dataclass(eq=False)
class _Rehearsal(Restoration):
    """Lets a class refuse its new arrays while the target is still as it was."""

    value: Any
    action: Adapt
    path: str
    matcher: Matcher

    def begin(self) -> Iterator[Fill]:
        old, structure = children_of(self.value)
        new = self.matcher.plan.preview(self.action.action, self.action.state)
        leaves = [new[name] if isinstance(new.get(name), jax.Array) else each for name, each in old.items()]
        try:
            jax.tree.unflatten(structure, leaves)
        except Exception as error:
            raise CheckpointMismatchError(
                f"{nodes.place(self.path)}: {type(self.value).__name__} refuses the saved values, "
                f"so the target is unchanged: {error!r}"
            ) from error
        return iter(())


class EquinoxAdapter(ObjectAdapter):
    """A module cannot change, so a copy of it is filled."""

    def handles(self, value: Any) -> bool:
        return (equinox := sys.modules.get("equinox")) is not None and isinstance(value, equinox.Module)

    def parts(self, value: Any, peers: Peers) -> Parts:
        fields = children_of(value)[0]
        leaves = {k: each for k, each in fields.items() if each is not None and attributes.is_plain(each)}
        children = {k: masked(each, _is_no_array) for k, each in fields.items() if k not in leaves}
        plain = {k: each for k, each in leaves.items() if attributes.is_attribute(k, each)}
        return Parts(children, plain | _static_attributes(value, fields))

    def align(self, value: Any, parts: Parts, theirs: dict[str, Any], judge: Judge) -> dict[str, Any]:
        children, plain = parts
        # Release 0.1 saved what describes the machine too.
        for name in theirs.keys() - children.keys() - plain.keys():
            if attributes.is_plain(each := getattr(value, name, ...)) and not attributes.is_attribute(
                name, each
            ):
                del theirs[name]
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
        return {}

    def is_immutable(self, value: Any) -> bool:
        return True

    def replaces(self, value: Any) -> bool:
        return True


def _attributes(value: Any) -> dict[str, Any]:
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    named = {field.name: getattr(value, field.name) for field in fields if hasattr(value, field.name)}
    return named | getattr(value, "__dict__", {})


def _static_attributes(value: Any, children: Collection[str]) -> dict[str, Any]:
    """Those of a library's class are code."""
    found = {} if attributes.is_library_class(value) else _attributes(value)
    return {
        name: each
        for name, each in sorted(found.items())
        if name not in children and not name.startswith("__") and attributes.is_attribute(name, each)
    }


def _numbers(children: dict[str, Any]) -> dict[str, Any]:
    """Python's numbers, and the weak scalars that jit makes of them."""
    found = {
        name: attributes.number_of(each)
        for name, each in children.items()
        if (type(each) in (int, float) or getattr(each, "weak_type", False))
        and attributes.is_attribute(name, 0)
    }
    return {name: number for name, number in found.items() if number is not None}


def _holds_arrays(value: Any) -> bool:
    return any(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(value))


def _is_no_array(leaf: Any) -> bool:
    is_data = isinstance(leaf, np.ndarray | np.generic) or has_own_state(leaf)
    return not is_data and jax.tree_util.all_leaves([leaf])
