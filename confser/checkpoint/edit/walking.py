"""Walks a saved tree and its target side by side, to find the models in them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from confser.checkpoint.arrays.sources import ArraySource
from confser.checkpoint.edit.models import Found, SavedModel
from confser.checkpoint.tree.adapters import Adapter, Peers, adapter_named
from confser.checkpoint.tree.kinds import (
    CONTAINERS,
    OBJECT,
    TYPED_VALUE,
    VARYING,
    classify,
    items_of,
    plain_form,
)
from confser.checkpoint.tree.nodes import (
    ATTRIBUTES,
    NOTES,
    PRIMITIVES,
    STATE_DICT,
    TYPED,
    Adapted,
    Branch,
    NamedTupleNode,
    Node,
    children_of,
    join,
    unwrap,
)

# Fields that tell a user's own `TrainState` from them.
_OF_A_RUN = re.compile(
    r"(\w+_)?(params|weights|variables|model|net|network)|(?!inner)(\w+_)?opt(imizer)?(_states?)?"
)
# Some of optax's have such fields too, beside one of these.
_OF_OPTAX = frozenset({"count", "weight_sum", "steps_since_sync", "max_dist", "estim_sq_dist"})


def is_container(node: Node) -> bool:
    """Whether its children are named parts, rather than the layout of one object's state."""
    if not isinstance(unwrap(node), Branch) or is_variable(node):
        return False
    if type(node) is not Adapted:
        return True
    if node.adapter.startswith(TYPED) or node.adapter == STATE_DICT or is_optimizer_state(node):
        return True
    return bool(getattr(adapter_named(node.adapter), "is_container", False))


def is_variable(node: Node) -> bool:
    """Whether it is one of nnx's, which holds its array as its "value"."""
    state = unwrap(node)
    return (
        isinstance(state, Branch)
        and len(state.children) == 1
        and isinstance(state.children.get("value"), ArraySource)
    )


def is_optimizer_state(node: Node) -> bool:
    """Whether it is one of optax's, all of which are named tuples, such as `ScaleByAdamState`."""
    state = unwrap(node)
    if not (isinstance(state, NamedTupleNode) and state.name.endswith(("State", "ApplyEvery"))):
        return False
    return not _OF_OPTAX.isdisjoint(state.children) or not any(map(_OF_A_RUN.fullmatch, state.children))


def saved_items(node: Node) -> list[tuple[Any, Node]]:
    children = state.children if isinstance(state := unwrap(node), Branch) else {}
    return [(key, child) for key, child in children.items() if key not in (NOTES, ATTRIBUTES)]


def live_items(value: Any, peers: Peers) -> Mapping[Any, Any] | None:
    """None for what is no container, and for a list of plain values, which may be a long history."""
    if type(value) in PRIMITIVES or (type(value) is list and PRIMITIVES.issuperset(map(type, value))):
        return None
    kind = classify(value)
    if isinstance(kind, Adapter):
        return kind.children(value, peers)
    if kind is VARYING:
        return live_items(value.value, peers)
    if kind is TYPED_VALUE:
        return live_items(plain_form(value)[1], peers)
    if kind is OBJECT:
        return dict(value.get_state())
    return items_of(value, kind) if kind in CONTAINERS else None


def parts_and_models(found: Found, peers: Peers) -> Iterator[Found | SavedModel]:
    """Each container and object, and the models that have a layout of their own, which are not entered."""
    path, node, live = found
    if not isinstance(node, Adapted | Branch):
        return
    owner = None if live is None else classify(live)
    if isinstance(node, Adapted) and getattr(adapter_named(node.adapter), "is_state_dict", False):
        own = live.state_dict() if getattr(owner, "is_state_dict", False) else live
        yield from parts_and_models(Found(path, node.state, own), peers)
        return
    if owner is OBJECT:
        owner = live
    elif isinstance(node, Adapted) and not hasattr(owner, "saved_model"):
        owner = adapter_named(node.adapter)
    if (make := getattr(owner, "saved_model", None)) and (model := make(found, peers)):
        yield model
        return
    yield found
    if is_container(node):
        ours = live_items(live, peers) or {}
        for key, child in children_of(node).items():
            yield from parts_and_models(Found(join(path, key), child, ours.get(key)), peers)
