"""The modules, optimizers, metrics, `Rngs` and variables of flax nnx, which are all filled in place."""

import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from confser.checkpoint import (
    ABSENT,
    UNTAGGED,
    Action,
    Adapt,
    Judge,
    Matcher,
    Peers,
    PlanningAdapter,
    Versioned,
    class_to_build,
    config_of,
    has_own_state,
    memo_of,
    nodes,
    record_of,
    versioned_classes,
)
from confser.errors import CheckpointError
from confser.interop.jax import attributes
from confser.interop.jax.objects import BOOKS, ObjectAdapter, Parts
from confser.interop.jax.pytrees import NAME, masked, unmasked

_CHILD = "@child"
"""Stands for a child in the record of what was built."""


def _is_a(value: Any, *names: str) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, tuple(getattr(nnx, name) for name in names))


class VariableAdapter(PlanningAdapter):
    """As the first adapter of its name, it also speaks for every saved pytree."""

    name = NAME
    is_container = True

    def handles(self, value: Any) -> bool:
        return _is_a(value, "Variable")

    def get_state(self, value: Any, peers: Peers) -> Any:
        return {"value": masked(value.get_raw_value())}

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        value.set_raw_value(unmasked(value.get_raw_value(), state["value"]))
        return value

    def build(self, state: Any) -> Any:
        """Notes on no attribute and no version would be in the way of those who read its children."""
        if isinstance(state, dict) and nodes.ATTRIBUTES not in state:
            tags = state.get(nodes.NOTES, {}).get(nodes.VERSIONS, ())
            if all(tag.startswith(UNTAGGED) for tag in tags):
                return {name: each for name, each in state.items() if name != nodes.NOTES}
        return state

    def revived(self, state: Any, restore: Callable[[Any, Any], None]) -> Any:
        notes = state.get(nodes.NOTES, {}) if isinstance(state, dict) else {}
        if "config" not in notes or (cls := class_to_build(notes[nodes.VERSIONS])) is None:
            return state
        draws = "rngs" in inspect.signature(cls.__init__).parameters  # type: ignore[misc]
        module = cls(notes["config"], **({"rngs": sys.modules["flax.nnx"].Rngs(0)} if draws else {}))
        restore(state, module)
        return module

    def plan(self, value: Any, saved: nodes.Node, path: str, matcher: Matcher) -> Action:
        if type(saved) is nodes.DictNode and "value" in saved.children:
            first, first_path = memo_of(matcher.peers).setdefault((VariableAdapter, saved), (value, path))
            if first is not value:
                raise CheckpointError(
                    f"it was one variable with {nodes.place(first_path)}, but the target has two"
                )
        else:  # As in what `nnx.to_pure_dict` gives.
            saved = nodes.DictNode({"value": saved})
        state = self.get_state(value, matcher.peers)
        return Adapt(self, state, matcher.match(saved, state, path))


class StateAdapter(PlanningAdapter):
    """A `State` names no class. So once a module has a migration, it notes the versions that it may have."""

    name = NAME
    is_container = True

    def possible_classes(self) -> list[Versioned]:
        module = sys.modules["flax.nnx"].Module
        return [each for each in versioned_classes().values() if issubclass(each.cls, module)]

    def handles(self, value: Any) -> bool:
        return _is_a(value, "State") and any(each.version > 1 for each in self.possible_classes())

    def children(self, value: Any, peers: Peers) -> dict[Any, Any]:
        return dict(value.raw_mapping)

    def get_state(self, value: Any, peers: Peers) -> Any:
        versions = {each.tag: each.version for each in self.possible_classes()}
        return {**value.raw_mapping, nodes.NOTES: {nodes.PROGRAM: versions}}

    def plan(self, value: Any, saved: nodes.Node, path: str, matcher: Matcher) -> Action:
        if isinstance(saved, nodes.Branch):
            children = {key: node for key, node in saved.children.items() if key != nodes.NOTES}
            saved = replace(saved, children=children)
        return matcher.match_state(saved, self, dict(value.raw_mapping), value, path)

    def plan_part(self, value: Any, saved: nodes.Selected, path: str, matcher: Matcher) -> Action:
        return self.plan(value, saved, path, matcher)

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        value.raw_mapping.update(state)
        return value


class NnxAdapter(ObjectAdapter):
    def handles(self, value: Any) -> bool:
        return _is_a(value, "Pytree")

    def parts(self, value: Any, peers: Peers) -> Parts:
        parts = Parts({}, {})
        # A module may refer to one that holds it. Objects are visited from the root down.
        holders = memo_of(peers).setdefault(NnxAdapter, {})
        above = {id(value), *holders.get(id(value), ())}
        for name, each in sorted(vars(value).items()):
            if name.startswith(BOOKS) or id(each) in above:
                continue
            if not value._pytree__nodes.get(name) and attributes.is_attribute(name, each):
                parts.plain[name] = each
            elif value._pytree__nodes.get(name) or _holds_state(each):
                parts.children[name] = masked(each)
                holders.setdefault(id(each), above)
        return parts

    def watched(self, parts: Parts) -> dict[str, Any]:
        return parts.plain | {name: None if each is None else _CHILD for name, each in parts.children.items()}

    def notes(self, value: Any, parts: Parts, peers: Peers) -> dict[str, Any]:
        """They also say how to make each variable that the run has added."""
        notes = super().notes(value, parts, peers)
        added = {
            name: [type(each).__qualname__, dict(each.get_metadata())]
            for name, each in parts.children.items()
            if _is_a(each, "Variable") and (name in notes["changed"] or _is_a(each, "Cache", "Intermediate"))
        }
        added = {name: recipe for name, recipe in added.items() if attributes.is_plain(recipe)}
        more = {"variables": added, nodes.VERSIONS: dict(record_of(type(value))), "config": config_of(value)}  # type: ignore[arg-type]
        return notes | {key: each for key, each in more.items() if each not in (None, {})}

    def align(self, value: Any, parts: Parts, theirs: dict[str, Any], judge: Judge) -> dict[str, Any]:
        children, plain = parts
        if theirs.pop(f"{BOOKS}state", None):  # Release 0.1 saved only what nnx calls data.
            for name in children.keys() - theirs.keys():
                if not value._pytree__nodes.get(name):
                    del children[name]
        for name in theirs.keys() & plain.keys():
            children[name] = plain.pop(name)
        recipes = judge.notes.get("variables", {})
        for name in theirs.keys() - {nodes.ATTRIBUTES, nodes.NOTES}:
            if getattr(value, str(name), None) is None and (name in recipes or name in judge.changed):
                children[name] = _variable(*recipes[name]) if name in recipes else None
        # What the run has added since the checkpoint, or had taken away by then.
        saved_plain = nodes.children_of(theirs.get(nodes.ATTRIBUTES, nodes.DictNode({})))
        taken = {}
        for name in list(children):
            node = theirs.get(name, saved_plain.get(name))
            is_none = isinstance(node, nodes.Leaf) and node.value is None
            was_none = judge.built.is_exact and judge.built.marks.get(name, ABSENT) is None
            if (node is None or is_none) and (was_none or attributes.came_later(name, judge)):
                taken[name] = None if is_none else ABSENT
                del children[name]
                theirs.pop(name, None)
        return taken

    def filled(self, value: Any, children: dict[str, Any], plain: dict[str, Any], in_a_copy: bool) -> Any:
        is_data = sys.modules["flax.nnx"].is_data
        added = [
            name for name, new in children.items() if getattr(value, name, None) is None and is_data(new)
        ]
        if added and value._pytree__is_pytree:
            vars(value)[f"{BOOKS}nodes"] = value._pytree__nodes.update(dict.fromkeys(added, True))
        return super().filled(value, children, plain, in_a_copy)


def _holds_state(value: Any) -> bool:
    def is_node(each: Any) -> bool:
        return _is_a(each, "Pytree", "Variable")

    leaves = [] if callable(value) and not is_node(value) else jax.tree.leaves(value, is_node)
    return any(isinstance(leaf, np.ndarray) or has_own_state(leaf) for leaf in leaves)


def _variable(class_name: str, metadata: dict[str, Any]) -> Any:
    """One with no value yet, or None if the program has no such class. Nothing is imported."""
    classes = {cls.__qualname__: cls for cls in _with_subclasses(sys.modules["flax.nnx"].Variable)}
    return classes[class_name].from_metadata(None, metadata) if class_name in classes else None


def _with_subclasses(cls: Any) -> Iterator[Any]:
    yield cls
    for each in cls.__subclasses__():
        yield from _with_subclasses(each)
