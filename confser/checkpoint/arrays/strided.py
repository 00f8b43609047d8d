"""Arrays that lie at an address with strides: numpy's, tensors, and those in a file."""

from collections import defaultdict
from collections.abc import Sequence
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np

from confser.checkpoint.arrays.boxes import Box, Shape, c_strides, tiles, whole
from confser.checkpoint.arrays.memory import ALIGNMENT, HOST, Column, Space, address_of, column
from confser.checkpoint.arrays.sources import Array, ArraySink, ArraySource

# A box with gaps is read with all that lies between its values, in parts of this size.
_SPAN_BYTES = 1 << 20


class Strided(ArraySink):
    """`address` is that of its first element. `strides` count bytes, and None means C order.

    `owner` keeps host memory alive: the numpy array that this is, or any other object.
    """

    def __init__(
        self,
        space: Space,
        address: int,
        dtype: np.dtype[Any],
        shape: Shape,
        strides: Shape | None,
        nbytes: int,
        owner: Any = None,
    ) -> None:
        self.space = space
        self.address = address
        self.dtype = dtype
        self.shape = shape
        self.strides = strides
        self.nbytes = nbytes
        self.owner = owner

    @property
    def full_strides(self) -> Shape:
        """The strides, those of C order included."""
        return self.strides or c_strides(self.shape, self.dtype.itemsize)

    @property
    def bounds(self) -> tuple[int, int]:
        """The first address that the array touches, and the one after its last."""
        if self.strides is None or not self.nbytes:
            return self.address, self.address + self.nbytes
        reaches = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        back = sum(reach for reach in reaches if reach < 0)
        return self.address + back, self.address + sum(reaches) - back + self.dtype.itemsize

    @property
    def dense(self) -> bool:
        """Whether its elements lie end to end from its address, with the axes in any order."""
        if self.strides is None or not self.nbytes:
            return True
        expected = self.dtype.itemsize
        for stride, length in sorted(zip(self.strides, self.shape, strict=True)):
            if length > 1 and stride != expected:
                return False
            expected *= length
        return True

    def at(self, offset: int, shape: Shape, strides: Shape | None) -> "Strided":
        """Another view of the same bytes."""
        size = self.dtype.itemsize
        if strides is not None:
            strides = unless_c_order(shape, strides, size)
        view = Strided(self.space, self.address + offset, self.dtype, shape, strides, prod(shape) * size)
        view.owner, view.writeable = self, self.writeable
        return view

    def part(self, box: Box) -> "Strided":
        if box.shape == self.shape:
            return self
        strides = self.full_strides
        return self.at(
            sum(index * stride for index, stride in zip(box.start, strides, strict=True)), box.shape, strides
        )

    def view(self) -> Array:
        """The array itself, if it is in host memory."""
        assert self.space is HOST
        if isinstance(self.owner, np.ndarray):
            return self.owner
        if not self.nbytes:
            return np.empty(self.shape, self.dtype)
        low, high = self.bounds
        interface = {
            "data": (low, not self.writeable),
            "typestr": "|u1",
            "shape": (high - low,),
            "version": 3,
        }
        memory = np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner))
        return np.ndarray(self.shape, self.dtype, memory, self.address - low, self.strides)

    def read(self, box: Box) -> Array:
        part = self.part(box)
        if self.space is HOST:
            return part.view()
        if part.nbytes:
            self.space.require(*spans([part]))
        if part.dense:
            return part._fetched()
        values = np.empty(box.shape, self.dtype)
        for tile in tiles(whole(box.shape), part.full_strides, _SPAN_BYTES):
            values[tile.slices] = part.part(tile)._fetched()
        return values

    def write(self, box: Box, values: Array) -> None:
        part = self.part(box)
        if self.space is HOST:
            part.view()[...] = values
            return
        # On a device, what lies between the values is fetched and goes back with them.
        for tile in tiles(whole(box.shape), part.full_strides, _SPAN_BYTES) if part.nbytes else ():
            there = part.part(tile)
            here = there._fetched()
            here[...] = values[tile.slices]
            starts, sizes = spans([there])
            self.space.fill(starts, HOST, spans([in_host(here)])[0], sizes)

    def _fetched(self) -> Array:
        if not self.nbytes:
            return np.empty(self.shape, self.dtype)
        starts, sizes = spans([self])
        memory = np.empty(sizes[0] + ALIGNMENT, np.uint8)
        padding = -(address := address_of(memory)) % ALIGNMENT
        self.space.copy(starts, sizes, column([address + padding]))
        return np.ndarray(self.shape, self.dtype, memory, padding + self.address - starts[0], self.strides)


def in_host(array: Array) -> Strided:
    flags = array.flags
    strides = None if flags.c_contiguous else array.strides
    source = Strided(HOST, address_of(array), array.dtype, array.shape, strides, array.nbytes, array)
    if not flags.writeable:
        source.writeable = False
    return source


def unless_c_order(shape: Shape, strides: Shape, itemsize: int) -> Shape | None:
    usual = zip(shape, strides, c_strides(shape, itemsize), strict=True)
    return None if 0 in shape or all(length == 1 or a == b for length, a, b in usual) else strides


def spans(arrays: Sequence[Strided]) -> tuple[Column, Column]:
    """The first address of each array, and how many bytes lie between that and its end."""
    starts, sizes = [array.address for array in arrays], [array.nbytes for array in arrays]
    for index in [index for index, array in enumerate(arrays) if array.strides]:
        starts[index], end = arrays[index].bounds
        sizes[index] = end - starts[index]
    return column(starts), column(sizes)


def by_space(sources: Sequence[ArraySource]) -> dict[Space, tuple[list[int], list[Strided]]]:
    """The strided arrays that are not empty, with their indices."""
    strided: Sequence[Any] = sources
    if set(map(type, sources)) == {Strided}:
        spaces = {array.space if array.nbytes else None for array in strided}
        if len(spaces) == 1 and None not in spaces:
            return {strided[0].space: (list(range(len(sources))), list(strided))}
    indices = defaultdict(list)
    for index, source in enumerate(sources):
        if type(source) is Strided and source.nbytes:
            indices[source.space].append(index)
    return {space: (found, [strided[index] for index in found]) for space, found in indices.items()}
