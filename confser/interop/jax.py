"""JAX arrays, typed random keys and pytree classes in checkpoints."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from confser.checkpoint import Adapter, Peers, Varying
from confser.errors import CheckpointError

# Marks an array that adapts its dtype to the other operand, as `jnp.full(3, 0.5)` does.
WEAK = "@weak"


class _Immutable(Adapter):
    def replaces(self, value: Any) -> bool:
        return True


class ArrayAdapter(_Immutable):
    name = "jax.Array"

    def handles(self, value: Any) -> bool:
        return isinstance(value, jax.Array)

    def get_state(self, value: Any, peers: Peers) -> Any:
        array = _on_host(value)
        return {WEAK: array} if value.weak_type else array

    def restore_target(self, value: Any, saved: Any, peers: Peers) -> Any:
        array = np.empty(value.shape, value.dtype)
        return {WEAK: array} if isinstance(saved, dict) and WEAK in saved else array

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        if isinstance(state, dict):
            return _placed_like(value, self.build(state))
        return _placed_like(value, state)

    def build(self, state: Any) -> Any:
        array = state[WEAK] if isinstance(state, dict) else state
        if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
            return array  # Without jax_enable_x64, JAX would round it to 32 bits.
        if isinstance(state, dict):
            # An assignment keeps the weak type of the array that it goes into.
            weak = jnp.full(array.shape, np.zeros((), array.dtype).item())
            if weak.dtype == array.dtype:
                return weak.at[...].set(array)
        return jax.device_put(array)


class KeyAdapter(_Immutable):
    name = "jax.Key"

    def handles(self, value: Any) -> bool:
        return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)

    def get_state(self, value: Any, peers: Peers) -> Any:
        _require_values(value)
        return {"impl": str(jax.random.key_impl(value)), "data": _on_host(jax.random.key_data(value))}

    def restore_target(self, value: Any, saved: Any, peers: Peers) -> Any:
        impl = str(jax.random.key_impl(value))
        if (
            not isinstance(saved, dict)
            or saved.get("impl") != impl
            or saved["data"].shape[:-1] != value.shape
        ):
            raise CheckpointError(f"the checkpoint has no {impl} key of shape {value.shape} here")
        return Varying(None)

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        return _placed_like(value, self.build(state))

    def build(self, state: Any) -> Any:
        return jax.random.wrap_key_data(state["data"], impl=state["impl"])


class PytreeAdapter(_Immutable):
    """A registered class, as its children by name. Its static fields are code, and stay the target's."""

    name = "jax.Pytree"

    def handles(self, value: Any) -> bool:
        return not isinstance(value, Mapping | tuple | list) and not jax.tree_util.all_leaves([value])

    def get_state(self, value: Any, peers: Peers) -> Any:
        return _children(value)[0]

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        children, structure = _children(value)
        return jax.tree.unflatten(structure, [state[name] for name in children])


def _children(node: Any) -> tuple[dict[str, Any], Any]:
    children, structure = jax.tree_util.tree_flatten_with_path(node, lambda child: child is not node)
    return {jax.tree_util.keystr(path, simple=True): child for path, child in children}, structure


def _require_values(array: Any) -> None:
    if isinstance(array, jax.core.Tracer):
        raise CheckpointError("this array is being traced; save outside jit, grad and vmap")
    if array.is_deleted():
        raise CheckpointError("this array was deleted or donated; save the one that the step returned")
    if not array.is_fully_addressable:
        raise CheckpointError("this array lies partly in other processes; gather it first")


def _on_host(array: Any) -> NDArray[Any]:
    _require_values(array)
    return np.asarray(array)


def _placed_like(target: Any, array: Any) -> Any:
    # An array that is not committed stays free to follow the others to their device.
    return jax.device_put(array, target.sharding if target.committed else None)


ADAPTERS = (KeyAdapter(), ArrayAdapter(), PytreeAdapter())
