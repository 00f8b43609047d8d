"""JAX's arrays, typed random keys and refs. A `ShapeDtypeStruct` can stand for the first two in a target."""

from functools import cache
from typing import Any

import jax
import numpy as np

from confser.checkpoint import (
    Action,
    Adapt,
    Adapter,
    ArraySource,
    Matcher,
    Peers,
    PlanningAdapter,
    dtype_name,
    nodes,
)
from confser.errors import CheckpointError
from confser.interop.jax.placing import NewArrays, device_name, on_device, placed, sharding_of, weakened
from confser.interop.jax.shards import Abstract, local_boxes, source_of

WEAK = "@weak"

_ARRAYS = (jax.Array, jax.ShapeDtypeStruct, jax.core.Tracer)


class _Immutable(PlanningAdapter):
    types = _ARRAYS

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        return state if isinstance(state, jax.Array) else value

    def replaces(self, value: Any) -> bool:
        return True


class ArrayAdapter(_Immutable):
    name = "jax.Array"

    def handles(self, value: Any) -> bool:
        return isinstance(value, _ARRAYS) and not _is_key(value.dtype)

    def get_state(self, value: Any, peers: Peers) -> Any:
        if isinstance(value, jax.ShapeDtypeStruct):
            return Abstract(value.dtype, value.shape)
        _require_values(value)
        source = source_of(value)
        if value.committed:
            source.device = device_name(value.sharding)
        return {WEAK: source} if value.weak_type else source

    def plan(self, value: Any, saved: nodes.Node, path: str, matcher: Matcher) -> Action:
        source = saved
        if not isinstance(saved, ArraySource):
            # jit makes an array of a Python number, and a script may put a number in an array's place.
            if (
                isinstance(saved, nodes.Leaf)
                and type(saved.value) in (bool, int, float, complex)
                and not value.shape
            ):
                return matcher.match(saved, None, path)
            source = nodes.children_of(saved).get(WEAK, saved)
        if not isinstance(source, ArraySource):
            raise CheckpointError(f"the checkpoint has {nodes.noun(saved)}, the target an array")
        dtype, shape = value.dtype, value.shape
        if source.shape != shape or dtype_name(source.dtype) != dtype_name(dtype):
            theirs, ours = (f"{array.dtype} of shape {array.shape}" for array in (source, value))
            raise CheckpointError(f"the checkpoint has {theirs}, the target {ours}")
        if dtype.itemsize >= 8 and not _is_enabled(dtype):
            raise CheckpointError(f"JAX would round its {dtype} values; set jax_enable_x64")
        sharding = sharding_of(value)
        matcher.devices[source.device] = device_name(sharding)
        if sharding is not None and not sharding.is_fully_addressable:
            matcher.plan.made_in_parts.append((path, source, local_boxes(shape, sharding)))
        action = Adapt(self, source, None)
        NewArrays.of(matcher).add(source, sharding, source is not saved, action)
        return action

    def build(self, state: Any) -> Any:
        array = state[WEAK] if isinstance(state, dict) else state
        if not _is_enabled(array.dtype):
            return array
        return jax.device_put(weakened(array) if isinstance(state, dict) else array)

    def sharded_like(self, value: Any, saved: Any, peers: Peers) -> Any:
        is_global = isinstance(value, jax.Array) and not value.is_fully_addressable
        if is_global and isinstance(saved, ArraySource) and len(saved.shape) == value.ndim:
            return placed(saved, value.sharding)
        return None

    def moved(self, value: Any, device: str) -> Any:
        return on_device(value, device)


class KeyAdapter(_Immutable):
    name = "jax.Key"

    def handles(self, value: Any) -> bool:
        return isinstance(value, _ARRAYS) and _is_key(value.dtype)

    def get_state(self, value: Any, peers: Peers) -> Any:
        if isinstance(value, jax.ShapeDtypeStruct):
            return Abstract(np.dtype(np.uint32), value.shape)
        _require_values(value)
        data = jax.random.key_data(value)
        return {
            "impl": _implementation(value),
            "data": np.asarray(data) if value.is_fully_addressable else source_of(data),
        }

    def plan(self, value: Any, saved: nodes.Node, path: str, matcher: Matcher) -> Action:
        impl, parts = _implementation(value), nodes.children_of(saved)
        if (
            getattr(parts.get("impl"), "value", None) != impl
            or not isinstance(data := parts.get("data"), ArraySource)
            or data.shape[:-1] != value.shape
        ):
            raise CheckpointError(f"the checkpoint has no {impl} key of shape {value.shape} here")
        if (sharding := sharding_of(value)) is not None and not sharding.is_fully_addressable:
            # A sharding leaves the last axis, which it does not name, whole.
            matcher.plan.made_in_parts.append((path, data, local_boxes(data.shape, sharding)))
            return Adapt(self, jax.random.wrap_key_data(placed(data, sharding), impl=impl), None)
        key = matcher.build(nodes.Adapted(self.name, saved), None, path)
        return Adapt(self, jax.device_put(key, sharding), None)

    def build(self, state: Any) -> Any:
        return jax.random.wrap_key_data(state["data"], impl=state["impl"])


class RefAdapter(Adapter):
    name = "jax.Ref"
    types = (jax.Ref,)

    def get_state(self, value: Any, peers: Peers) -> Any:
        return {"value": value[...]}

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        value[...] = state["value"]
        return value

    def build(self, state: Any) -> Any:
        return jax.new_ref(state["value"]) if isinstance(state["value"], jax.Array) else state


@cache
def _is_key(dtype: Any) -> bool:
    return bool(jax.numpy.issubdtype(dtype, jax.dtypes.prng_key))


def _is_enabled(dtype: Any) -> bool:
    """Without jax_enable_x64, JAX rounds to 32 bits."""
    return bool(jax.dtypes.canonicalize_dtype(dtype) == dtype)


def _implementation(key: Any) -> str:
    if not isinstance(key, jax.ShapeDtypeStruct):
        return str(jax.random.key_impl(key))
    names = []
    jax.eval_shape(lambda traced: names.append(_implementation(traced)), key)
    return names[0]


def _require_values(array: Any) -> None:
    if isinstance(array, jax.core.Tracer):
        raise CheckpointError("this array is being traced; save outside jit, grad and vmap")
    if array.is_deleted():
        raise CheckpointError("this array was deleted or donated; save the one that the step returned")
