"""How arrays lie in memory, and which of them are views of others."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

Array = NDArray[Any]
Bytes = NDArray[np.uint8]

_HUGE_PAGE = 2 << 20
_ALIGNMENT = 64
# Arrays share allocations of about this size: one array that is kept alive holds on to no more.
_ARENA_BYTES = 64 << 20


class Placement(NamedTuple):
    """An array as a view of a block of bytes. `offset` and `strides` count bytes; None means C order."""

    block: int
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides, those of C order included."""
        axes = range(len(self.shape))
        return self.strides or tuple(prod(self.shape[axis + 1 :]) * self.dtype.itemsize for axis in axes)

    @property
    def bounds(self) -> tuple[int, int]:
        """The first byte that the array touches, and the one after its last."""
        if self.strides is None or 0 in self.shape:
            return self.offset, self.offset + self.nbytes
        reaches = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        back = sum(reach for reach in reaches if reach < 0)
        return self.offset + back, self.offset + sum(reaches) - back + self.dtype.itemsize

    def view(self, memory: Bytes, start: int = 0) -> Array:
        """The array, given the bytes of its block from `start` on."""
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        return np.ndarray(self.shape, self.dtype, memory, self.offset - start, self.strides)

    def slice(self, offset: int, shape: tuple[int, ...], order: str) -> "Placement":
        """A slice of this flat buffer, as a `SliceTable` describes it."""
        step = self.strides[0] if self.strides else self.dtype.itemsize
        strides = None
        if self.strides or (order == "F" and sum(length > 1 for length in shape) > 1):
            faster = [shape[:axis] if order == "F" else shape[axis + 1 :] for axis in range(len(shape))]
            strides = tuple(step * prod(lengths) for lengths in faster)
        return Placement(self.block, self.offset + offset * step, self.dtype, shape, strides)


def strides_of(array: Array) -> tuple[int, ...] | None:
    return None if array.flags.c_contiguous else array.strides


def in_memory_order(array: Array) -> Array:
    """The array with its axes turned so that it is C-contiguous, or itself if it has gaps."""
    if array.flags.c_contiguous:
        return array
    turned = array.transpose(np.argsort(array.strides)[::-1])
    return turned if turned.flags.c_contiguous else array


def as_bytes(contiguous: Array) -> Bytes:
    return contiguous.reshape(-1).view(np.uint8)


def gather(array: Array, start: int, stop: int) -> Bytes:
    """A range of the bytes that the array has in C order, copying little more than those."""
    if array.flags.c_contiguous:
        return as_bytes(array)[start:stop]
    row = array.nbytes // len(array)
    first, last = start // row, -(-stop // row)
    if array.ndim == 1 or row < stop - start:
        return as_bytes(np.ascontiguousarray(array[first:last]))[start - first * row : stop - first * row]
    rows = range(first, last)
    return np.concatenate([gather(array[i], max(start - i * row, 0), min(stop - i * row, row)) for i in rows])


def share(arrays: Sequence[Array]) -> tuple[list[int], list[Placement]]:
    """Place the arrays in blocks, so that one that lies within another takes no room of its own.

    Returns the index of the array that owns each block, and every array's placement. The block holds its
    owner's `in_memory_order`. Blocks are numbered by first use, so addresses leave no trace in the result.
    """
    addresses = [array.__array_interface__["data"][0] for array in arrays]
    dense = [in_memory_order(array).flags.c_contiguous for array in arrays]
    spans = []
    for index, array in enumerate(arrays):
        if array.size:
            start = addresses[index]
            low, high = (start, start + array.nbytes) if dense[index] else byte_bounds(array)
            spans.append((low, -high, not dense[index], index))

    owners = list(range(len(arrays)))
    gapped: dict[Any, int] = {}
    widest, end = 0, 0
    for _, negated_high, has_gaps, index in sorted(spans):
        if -negated_high <= end:
            owners[index] = widest
        elif has_gaps:
            array = arrays[index]
            owners[index] = gapped.setdefault(
                (addresses[index], array.dtype, array.shape, array.strides), index
            )
        else:
            widest, end = index, -negated_high

    blocks: dict[int, int] = {}
    placements = []
    for array, address, owner in zip(arrays, addresses, owners, strict=True):
        block = blocks.setdefault(owner, len(blocks))
        strides = strides_of(array) if dense[owner] else None
        placements.append(Placement(block, address - addresses[owner], array.dtype, array.shape, strides))
    return list(blocks), placements


def allocate(sizes: Sequence[int]) -> list[Bytes]:
    """Memory of each size, cut from large allocations: those get huge pages, and so few page faults."""
    memory: list[Bytes] = []
    waiting: list[tuple[int, int]] = []
    used = 0
    for count, size in enumerate(sizes, start=1):
        waiting.append((used, used + size))
        used += size + -size % _ALIGNMENT
        if count == len(sizes) or used + sizes[count] > _ARENA_BYTES:
            # numpy asks for huge pages from 4 MiB on, and gets them only between aligned addresses.
            alignment = _HUGE_PAGE if used >= _HUGE_PAGE else _ALIGNMENT
            arena = np.empty(used + -used % alignment + alignment, np.uint8)
            arena = arena[-arena.ctypes.data % alignment :]
            memory += [arena[start:stop] for start, stop in waiting]
            waiting, used = [], 0
    return memory
