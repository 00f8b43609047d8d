"""A JAX array's values in host memory, shard by shard."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from confser.checkpoint import HOST, ArraySink, ArraySource, Box, Strided
from confser.errors import CheckpointError

_ALIGNMENT = 64  # XLA's CPU backend takes memory that is aligned so without copying it.


class Shards(ArraySink):
    """An array that is never put together. Each shard is a numpy array, or a JAX array on one device."""

    def __init__(self, dtype: np.dtype[Any], shape: tuple[int, ...], shards: dict[Box, Any]) -> None:
        self.dtype, self.shape, self.nbytes = dtype, shape, prod(shape) * dtype.itemsize
        self.shards = shards

    def read(self, box: Box) -> NDArray[Any]:
        parts = list(self._meeting(box))
        if len(parts) == 1:
            return parts[0][1]
        values = np.empty(box.shape, self.dtype)
        for slices, part in parts:
            values[slices] = part
        return values

    def write(self, box: Box, values: NDArray[Any]) -> None:
        for slices, part in self._meeting(box):
            part[...] = values[slices]

    def _meeting(self, box: Box) -> Iterator[tuple[tuple[slice, ...], NDArray[Any]]]:
        for held, shard in self.shards.items():
            if (common := held.intersection(box)).size:
                yield common.within(box).slices, np.asarray(shard)[common.within(held).slices]


class Abstract(ArraySource):
    """Has a place in a tree, which a restore of other parts looks through, but cannot be saved."""

    def __init__(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self.dtype, self.shape, self.nbytes = dtype, shape, prod(shape) * dtype.itemsize

    def read(self, box: Box) -> NDArray[Any]:
        raise CheckpointError(
            f"a ShapeDtypeStruct ({self.dtype} of shape {self.shape}) has no values; restore into it first"
        )


def source_of(array: Any) -> ArraySource:
    """On the CPU it copies nothing."""
    if array.is_fully_replicated or not array.size:
        values = np.asarray(array, order="C")
        return Strided(HOST, values.ctypes.data, values.dtype, values.shape, None, values.nbytes, values)
    shards = {box_of(shard.index, array.shape): shard.data for shard in array.addressable_shards}
    return Shards(array.dtype, array.shape, shards)


def room_for(source: ArraySource, sharding: Any) -> Shards | None:
    """Empty shards to read into, or None if they are whole rows, and so slices of one array."""
    shape = source.shape
    if sharding is None or sharding.shard_shape(shape)[1:] == shape[1:]:
        return None
    boxes = {box_of(index, shape) for index in sharding.devices_indices_map(shape).values()}
    return Shards(source.dtype, shape, {box: _aligned(box.shape, source.dtype) for box in boxes})


def box_of(index: tuple[slice, ...], shape: tuple[int, ...]) -> Box:
    ranges = [range(length)[part] for part, length in zip(index, shape, strict=True)]
    return Box(tuple(each.start for each in ranges), tuple(map(len, ranges)))


def _aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    memory = np.empty(prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)
