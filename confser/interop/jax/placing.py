"""Makes the new arrays of a restore, on their targets' devices."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from confser.checkpoint import (
    Adapt,
    ArraySource,
    Box,
    Fill,
    Matcher,
    Restoration,
    Transfer,
    load_arrays,
    memo_of,
)
from confser.errors import CheckpointError
from confser.interop.jax.shards import box_of, room_for, sink_for

# On their way to an accelerator, arrays take about this much host memory at a time.
_BATCH_BYTES = 256 << 20


class _Wanted(NamedTuple):
    source: ArraySource
    sharding: Any
    weak: bool
    action: Adapt


class NewArrays(Restoration):
    """All are read, verified and placed before anything in the target changes, so one pass is enough."""

    def __init__(self) -> None:
        self._batches: list[list[_Wanted]] = [[]]
        self._bytes = 0

    @classmethod
    def of(cls, matcher: Matcher) -> "NewArrays":
        memo = memo_of(matcher.peers)
        if cls not in memo:
            memo[cls] = matcher.add(cls())
        return memo[cls]  # type: ignore[no-any-return]

    def add(self, source: ArraySource, sharding: Any, weak: bool, action: Adapt) -> None:
        """The new array will be the state of the step."""
        if self._bytes > _BATCH_BYTES:
            self._batches.append([])
            self._bytes = 0
        self._batches[-1].append(_Wanted(source, sharding, weak, action))
        self._bytes += source.nbytes

    def begin(self) -> Iterator[Fill]:
        for batch in self._batches:
            _make(batch)
        return iter(())


def _make(batch: list[_Wanted]) -> None:
    rooms = [(each, room_for(each.source, each.sharding)) for each in batch]
    whole = [each for each, room in rooms if room is None]
    values = load_arrays([each.source for each in whole])
    values = [weakened(value) if each.weak else value for each, value in zip(whole, values, strict=True)]
    for each, array in zip(whole, jax.device_put(values, [each.sharding for each in whole]), strict=True):
        each.action.state = array
    parts = [(each, room) for each, room in rooms if room is not None]
    Transfer((each.source, sink_for(each.source, room)) for each, room in parts).run()
    for each, room in parts:
        each.action.state = _from_shards(room, each.source, each.sharding, each.weak)
    jax.block_until_ready([each.action.state for each in batch])  # type: ignore[no-untyped-call]


def placed(source: ArraySource, sharding: Any) -> Any:
    """A new array, of which this process reads only its own part."""
    _make([wanted := _Wanted(source, sharding, False, Adapt(None, None, None))])  # type: ignore[arg-type]
    return wanted.action.state


def _from_shards(room: dict[Box, Any], source: ArraySource, sharding: Any, weak: bool) -> Any:
    """It needs no other process, which may have failed by now."""
    places = sharding.addressable_devices_indices_map(source.shape)
    shards = jax.device_put(
        [room[box_of(index or (), source.shape)] for index in places.values()], list(places)
    )
    array = jax.make_array_from_single_device_arrays(source.shape, sharding, shards, dtype=source.dtype)
    return jax.jit(weakened, out_shardings=sharding)(array) if weak else array


def weakened(array: Any) -> Any:
    """An array that adapts its dtype to the other operand, as `jnp.full(3, 0.5)` does."""
    weak = jnp.full(array.shape, np.zeros((), array.dtype).item())
    # An assignment keeps the weak type of the array that it goes into.
    return weak.at[...].set(array) if weak.dtype == array.dtype else array


def sharding_of(target: Any) -> Any:
    """Where the target's successor goes. With None it stays free to follow other arrays to their device."""
    if not isinstance(target, jax.ShapeDtypeStruct):
        if isinstance(target, jax.core.Tracer):
            raise CheckpointError("this array is being traced; restore outside jit, grad and vmap")
        sharding = target.sharding if target.committed or target.sharding.num_devices > 1 else None
    elif isinstance(mesh := getattr(sharding := target.sharding, "mesh", None), jax.sharding.AbstractMesh):
        if mesh.empty:
            return None
        if (current := jax.sharding.get_mesh()).shape_tuple != mesh.shape_tuple:
            raise CheckpointError(
                f"its sharding names no devices, only the axes {dict(mesh.shape)}; "
                "restore under jax.set_mesh with that mesh"
            )
        sharding = jax.NamedSharding(current, sharding.spec)
    return sharding


def device_name(sharding: Any) -> str:
    """What a file records of an array that is committed to one device."""
    if sharding is None or sharding.num_devices > 1:
        return ArraySource.device
    (device,) = sharding.device_set
    return f"{device.platform}:{device.id}"


def on_device(array: Any, name: str) -> Any:
    found = [each for each in jax.local_devices() if f"{each.platform}:{each.id}" == name]
    return jax.device_put(array, found[0]) if found and isinstance(array, jax.Array) else array
