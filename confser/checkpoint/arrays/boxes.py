"""Boxes: slices of an array along every axis, with no steps."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

Shape = tuple[int, ...]

MAX_DIMENSIONS = 32  # HDF5's limit
_MAX_ELEMENTS = 1 << 48
_MAX_DIVIDED_AXES = 8


class Box(NamedTuple):
    """A rectangular part of an array: a slice along each axis, with no steps."""

    start: Shape
    """The index of its first element."""
    shape: Shape
    """Its length along each axis."""

    @property
    def size(self) -> int:
        """How many elements it has."""
        return prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index that takes it out of a numpy array, as in `array[box.slices]`."""
        return tuple(slice(start, start + length) for start, length in zip(*self, strict=True))

    def intersection(self, other: "Box") -> "Box":
        """The part that lies in both boxes. Its size is 0 if they do not meet."""
        start = tuple(map(max, self.start, other.start))
        stops = (min(mine.stop, theirs.stop) for mine, theirs in zip(self.slices, other.slices, strict=True))
        return Box(start, tuple(max(stop - first, 0) for first, stop in zip(start, stops, strict=True)))

    def within(self, outer: "Box") -> "Box":
        """The same box, counted from the corner of one that contains it."""
        return Box(tuple(a - b for a, b in zip(self.start, outer.start, strict=True)), self.shape)


def is_shape(value: object) -> bool:
    """Whether something from a file is a shape that numpy can take."""
    return (
        type(value) is tuple
        and len(value) <= MAX_DIMENSIONS
        and all(type(length) is int and length >= 0 for length in value)
        and prod(filter(None, value)) < _MAX_ELEMENTS
    )


def whole(shape: Shape) -> Box:
    return Box((0,) * len(shape), shape)


def c_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


def boxes_of_range(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The few boxes that hold the elements from `start` to `stop` in C order, in that order."""
    if start >= stop:
        return
    if not shape:
        yield whole(shape)
        return
    row = prod(shape[1:])
    while start < stop:
        index, inside = divmod(start, row)
        if not inside and (rows := (stop - start) // row):
            yield Box((index, *(0,) * len(shape[1:])), (rows, *shape[1:]))
            start += rows * row
        else:
            count = min(row - inside, stop - start)
            for box in boxes_of_range(shape[1:], inside, inside + count):
                yield Box((index, *box.start), (1, *box.shape))
            start += count


def tiles(box: Box, strides: Shape, most_bytes: int) -> Iterator[Box]:
    """The box, halved until each part spans at most so many bytes of an array with these strides."""
    reaches = [(length - 1) * max(abs(stride), 1) for length, stride in zip(box.shape, strides, strict=True)]
    if max(sum(reaches), box.size) <= most_bytes:
        yield box
        return
    axis = reaches.index(max(reaches))
    half = box.shape[axis] // 2
    for offset, length in (0, half), (half, box.shape[axis] - half):
        start = (*box.start[:axis], box.start[axis] + offset, *box.start[axis + 1 :])
        yield from tiles(Box(start, (*box.shape[:axis], length, *box.shape[axis + 1 :])), strides, most_bytes)


def cover_exactly(boxes: Sequence[Box], shape: Shape) -> bool:
    """Whether each element of the array lies in exactly one box: then all inner corners cancel."""
    if any(len(box.start) != len(shape) or len(box.shape) != len(shape) for box in boxes):
        return False
    filled = [box for box in boxes if box.size]
    if 0 in shape:
        return not filled
    axes = [
        axis
        for axis, length in enumerate(shape)
        if any((box.start[axis], box.shape[axis]) != (0, length) for box in filled)
    ]
    if len(axes) > _MAX_DIVIDED_AXES:
        return False
    corners: Counter[Shape] = Counter()
    for box, sign in (*((box, 1) for box in filled), (whole(shape), -1)):
        for far in product((0, 1), repeat=len(axes)):
            corner = (box.start[axis] + end * box.shape[axis] for axis, end in zip(axes, far, strict=True))
            corners[tuple(corner)] += sign * (-1) ** sum(far)
    return not any(corners.values())
