"""Indexes an unread array as numpy would, and reads only what the index takes."""

import operator
from math import prod
from typing import Any

import numpy as np

from confser.checkpoint.arrays.boxes import Box
from confser.checkpoint.arrays.sources import Array, ArraySource

# A slice with steps is read with what lies between them, in parts of at most this size.
_STEPPED_BYTES = 512 << 10


class StoredArray(ArraySource):
    """An array in an open checkpoint. Indexing it with integers, slices and `...` reads that part.

    A part comes as a numpy array. The object can also stand for its values in a tree that is saved, compared
    or restored from, for as long as the file is open.

    Examples:
        >>> cs.save("run.h5", {"table": np.arange(12).reshape(4, 3)})
        >>> with cs.open("run.h5") as file:
        ...     table = file.array("table")
        ...     table.shape, table[-1]
        ((4, 3), array([ 9, 10, 11]))
    """

    def __init__(self, source: ArraySource) -> None:
        self._source = source
        self.dtype, self.shape, self.nbytes = source.dtype, source.shape, source.nbytes
        self.adapter, self.device = source.adapter, source.device
        self.ndim, self.size = len(self.shape), prod(self.shape)

    def read(self, box: Box) -> Array:
        return self._source.read(box)

    def part(self, box: Box) -> ArraySource:
        return self._source.part(box)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array with no dimensions has no length")
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[...], dtype)

    def __repr__(self) -> str:
        return f"<StoredArray of {self.dtype}, shape {self.shape}>"

    def __getitem__(self, index: Any) -> Any:
        keys = index if isinstance(index, tuple) else (index,)
        if not all(map(_is_basic, keys)):
            raise TypeError(f"a stored array takes integers, slices, None and ..., not {index!r}")
        # numpy checks the index, and words the errors.
        np.broadcast_to(0, self.shape)[index]
        lengths, indexed = iter(self.shape), sum(key is not None and key is not ... for key in keys)
        ranges: list[range] = []
        then: list[Any] = []
        for key in keys:
            if isinstance(key, slice):
                picked = range(next(lengths))[key]
                ranges.append(picked[:: 1 if picked.step > 0 else -1])
                then.append(slice(None, None, 1 if picked.step > 0 else -1))
            elif key is None or key is ...:
                ranges += [range(next(lengths)) for _ in range(self.ndim - indexed if key is ... else 0)]
                then.append(key)
            else:
                first = range(next(lengths))[operator.index(key)]
                ranges.append(range(first, first + 1))
                then.append(0)
        values = self._read([*ranges, *map(range, lengths)])[tuple(then)]
        # As numpy's own would be, but torch takes no negative strides.
        return values.copy() if min(values.strides, default=0) < 0 else values

    def _read(self, ranges: list[range]) -> Array:
        shape = tuple(map(len, ranges))
        if 0 in shape:
            return np.empty(shape, self.dtype)
        hull = Box(tuple(each[0] for each in ranges), tuple(each[-1] - each[0] + 1 for each in ranges))
        if hull.shape == shape:
            return self._source.read(hull)
        values = np.empty(shape, self.dtype)
        if hull.size * self.dtype.itemsize <= _STEPPED_BYTES:
            values[...] = self._source.read(hull)[tuple(slice(None, None, each.step) for each in ranges)]
        else:
            axis = next(axis for axis, length in enumerate(shape) if length > 1)
            for half in slice(None, shape[axis] // 2), slice(shape[axis] // 2, None):
                part = [*ranges[:axis], ranges[axis][half], *ranges[axis + 1 :]]
                values[(slice(None),) * axis + (half,)] = self._read(part)
        return values


def _is_basic(key: Any) -> bool:
    is_integer = isinstance(key, int | np.integer) and not isinstance(key, bool)
    return is_integer or key is None or key is ... or isinstance(key, slice)
