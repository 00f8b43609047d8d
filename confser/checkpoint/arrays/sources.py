"""The two interfaces through which all arrays are read and written."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from confser.checkpoint.arrays.boxes import Box, Shape, whole

Array = NDArray[Any]


class ArraySource:  # No ABC, whose `isinstance` is slow.
    """An array whose values can be read a box at a time. It can stand in any tree that is saved."""

    dtype: np.dtype[Any]
    shape: Shape
    """Of the whole array, even if this process holds only some `boxes`."""
    nbytes: int
    adapter: str | None = None
    """The name of the adapter that makes a library's own array of it on `load`."""
    device: str = "cpu"
    varying: bool = False

    @property
    def boxes(self) -> Sequence[Box]:
        """The parts that this process holds."""
        return [whole(self.shape)]

    def read(self, box: Box) -> Array:
        """The values of a box that it holds, in host memory. They may be a view."""
        raise NotImplementedError

    def part(self, box: Box) -> "ArraySource":
        """A box within one of its `boxes`, as an array of its own. That of a sink is a sink."""
        return self if box.shape == self.shape else _Window(self, box)


class ArraySink(ArraySource):
    """An array that a restore can fill, a box at a time."""

    writeable: bool = True

    def write(self, box: Box, values: Array) -> None:
        """Take values of its dtype, for a box that it holds."""
        raise NotImplementedError


class _Window(ArraySink):
    def __init__(self, array: ArraySource, box: Box) -> None:
        self._array, self._start = array, box.start
        self.dtype, self.shape, self.nbytes = array.dtype, box.shape, box.size * array.dtype.itemsize

    def read(self, box: Box) -> Array:
        return self._array.read(self._moved(box))

    def write(self, box: Box, values: Array) -> None:
        assert isinstance(self._array, ArraySink)
        self._array.write(self._moved(box), values)

    def _moved(self, box: Box) -> Box:
        return Box(tuple(a + b for a, b in zip(self._start, box.start, strict=True)), box.shape)
