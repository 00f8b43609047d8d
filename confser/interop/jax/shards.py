"""A JAX array's values in host memory, shard by shard."""

from math import prod
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from confser.checkpoint import HOST, ArraySink, ArraySource, Box, Boxed, Strided, in_host
from confser.errors import CheckpointError
from confser.interop.jax.distributed import JaxRanks

_ALIGNMENT = 64  # XLA's CPU backend takes memory that is aligned so without copying it.


class _OnDevice(ArraySource):
    """A shard on an accelerator. It is fetched when it is read."""

    def __init__(self, shard: Any) -> None:
        self.dtype, self.shape, self.nbytes, self._shard = shard.dtype, shard.shape, shard.nbytes, shard

    def read(self, box: Box) -> NDArray[Any]:
        return np.asarray(self._shard)[box.slices]


class _AllShards(ArraySink):
    """Filled as one array, so that each saved row is read once, and not once for each shard of columns."""

    def __init__(self, shards: Boxed) -> None:
        self.dtype, self.shape, self.nbytes, self._shards = shards.dtype, shards.shape, shards.nbytes, shards

    def write(self, box: Box, values: NDArray[Any]) -> None:
        self._shards.write(box, values)


class Abstract(ArraySource):
    """Has a place in a tree, which a restore of other parts looks through, but cannot be saved."""

    def __init__(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self.dtype, self.shape, self.nbytes = dtype, shape, prod(shape) * dtype.itemsize

    def read(self, box: Box) -> NDArray[Any]:
        raise CheckpointError(
            f"a ShapeDtypeStruct ({self.dtype} of shape {self.shape}) has no values; restore into it first"
        )


def source_of(array: Any) -> ArraySource:
    """On the CPU it copies nothing. Of a global array it has the boxes that this process holds."""
    is_whole = array.is_fully_addressable
    if not array.size:
        return in_host(np.empty(array.shape, array.dtype))
    if is_whole and array.is_fully_replicated:
        return _in_host(array)
    shards = {box_of(shard.index, array.shape): shard for shard in array.addressable_shards}
    pieces = [
        (box, _in_host(shard.data) if shard.device.platform == "cpu" else _OnDevice(shard.data))
        for box, shard in sorted(shards.items())
    ]
    source = Boxed(array.dtype, array.shape, pieces, None if is_whole else JaxRanks())
    source.repeated = not is_whole and (
        prod(array.sharding.shard_shape(array.shape)) * jax.device_count() > array.size
    )
    return source


def _in_host(array: Any) -> ArraySource:
    values = np.asarray(array, order="C")
    return Strided(HOST, values.ctypes.data, values.dtype, values.shape, None, values.nbytes, values)


def room_for(source: ArraySource, sharding: Any) -> dict[Box, NDArray[Any]] | None:
    """Empty shards for this process to read into, or None if it needs all, and they are whole rows."""
    shape = source.shape
    if sharding is None or (sharding.is_fully_addressable and sharding.shard_shape(shape)[1:] == shape[1:]):
        return None
    return {box: _aligned(box.shape, source.dtype) for box in local_boxes(shape, sharding)}


def local_boxes(shape: tuple[int, ...], sharding: Any) -> set[Box]:
    return {box_of(index, shape) for index in sharding.addressable_devices_indices_map(shape).values()}


def sink_for(source: ArraySource, room: dict[Box, NDArray[Any]]) -> ArraySink:
    shards = Boxed(source.dtype, source.shape, [(box, in_host(shard)) for box, shard in room.items()])
    return _AllShards(shards) if shards.is_complete and not isinstance(source, Boxed) else shards


def box_of(index: tuple[slice, ...], shape: tuple[int, ...]) -> Box:
    ranges = [range(length)[part] for part, length in zip(index, shape, strict=True)]
    return Box(tuple(each.start for each in ranges), tuple(map(len, ranges)))


def _aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    memory = np.empty(prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)
