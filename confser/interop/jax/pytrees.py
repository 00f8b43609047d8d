"""A pytree's children, and the functions among their leaves."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from confser.checkpoint import Adapter, Peers, has_own_state, nodes, register_adapter
from confser.errors import CheckpointError

NAME = "jax.Pytree"

_NEVER_CODE = nodes.PRIMITIVES | {np.ndarray, complex}


def is_pytree(value: Any) -> bool:
    return not isinstance(value, Mapping | tuple | list) and not jax.tree_util.all_leaves([value])


def children_of(node: Any) -> tuple[dict[str, Any], Any]:
    children, structure = jax.tree_util.tree_flatten_with_path(node, lambda child: child is not node)
    return {jax.tree_util.keystr(path, simple=True): child for path, child in children}, structure


@dataclass(slots=True)
class _Code:
    """Stands in a state for a leaf that is not saved."""

    leaf: Any


class _CodeAdapter(Adapter):
    name = "jax.Code"
    types = (_Code,)

    def get_state(self, value: Any, peers: Peers) -> Any:
        return None

    def restore_target(self, value: Any, saved: Any, peers: Peers) -> Any:
        if type(saved) not in nodes.PRIMITIVES:
            raise CheckpointError(f"the checkpoint has values, the target a {type(value.leaf).__name__}")

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        return value


register_adapter(_CodeAdapter())


def is_function(leaf: Any) -> bool:
    return (callable(leaf) or isinstance(leaf, np.dtype)) and not has_own_state(leaf)


def masked(value: Any, is_code: Callable[[Any], bool] = is_function, depth: int = 0) -> Any:
    """The value with a mark for each leaf that is code. A container that has none stays the same object."""
    if type(value) in _NEVER_CODE or isinstance(value, jax.Array) or depth > nodes.MAX_DEPTH:
        return value
    if (items := _items(value)) is None:
        return _Code(value) if is_code(value) else value
    changed = {k: new for k, old in items.items() if (new := masked(old, is_code, depth + 1)) is not old}
    return _like(value, {**items, **changed}) if changed else value


def unmasked(old: Any, new: Any) -> Any:
    """`new` is what a restore made of `masked(old)`."""
    if type(new) is _Code:
        return new.leaf
    if new is old or (items := _items(new)) is None or (olds := _items(old)) is None:
        return new
    changed = {k: back for k, each in items.items() if (back := unmasked(olds.get(k), each)) is not each}
    return _like(new, {**items, **changed}) if changed else new


def _items(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, dict):
        return value
    return dict(enumerate(value)) if isinstance(value, list | tuple) else None


def _like(container: Any, items: dict[Any, Any]) -> Any:
    if isinstance(container, dict):
        return container | items  # It keeps the class of an OrderedDict or a defaultdict.
    return getattr(container, "_make", type(container))(items.values())
