"""The two interfaces through which all arrays are read and written."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from confser.checkpoint.arrays.boxes import Box, Shape, whole

Array = NDArray[Any]


class ArraySource:  # No ABC, whose `isinstance` is slow.
    """An array whose values are read a [`Box`][confser.checkpoint.Box] at a time.

    It can stand in any tree that is saved, and need not fit in memory. A subclass sets `dtype`, `shape` and
    `nbytes`, and defines `read`.

    Examples:
        >>> class Sevens(cs.ArraySource):
        ...     dtype, shape, nbytes = np.dtype("int8"), (3,), 3
        ...
        ...     def read(self, box):
        ...         return np.full(box.shape, 7, self.dtype)
        >>> cs.save("sevens.h5", Sevens())
        >>> cs.load("sevens.h5")
        array([7, 7, 7], dtype=int8)
    """

    dtype: np.dtype[Any]
    """The type of its elements."""
    shape: Shape
    """The shape of the whole array, even if this process holds only some `boxes`."""
    nbytes: int
    """How many bytes the whole array's elements take."""
    adapter: str | None = None
    """The name of the adapter that makes a library's own array of it on `load`."""
    device: str = "cpu"
    """Where it lies, such as `"cuda:0"`. The checkpoint records it."""
    varying: bool = False
    """Whether it is within a `Varying`. confser sets this."""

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
    """If this is false, a restore into it is refused."""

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
