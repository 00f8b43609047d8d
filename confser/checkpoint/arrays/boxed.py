"""Arrays that are made of boxes, each of which lies somewhere of its own."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from confser.checkpoint.arrays.boxes import Box, Shape
from confser.checkpoint.arrays.memory import Column
from confser.checkpoint.arrays.ranks import Ranks
from confser.checkpoint.arrays.sources import Array, ArraySink, ArraySource

Piece = tuple[Box, ArraySource]


class Boxed(ArraySink):
    """With `ranks`, this process has only some of the pieces, and the other ranks have the rest."""

    def __init__(
        self, dtype: np.dtype[Any], shape: Shape, pieces: Sequence[Piece], ranks: Ranks | None = None
    ) -> None:
        self.dtype, self.shape, self.nbytes = dtype, shape, prod(shape) * dtype.itemsize
        self.pieces, self.ranks = pieces, ranks

    @property
    def boxes(self) -> Sequence[Box]:
        return [box for box, _ in self.pieces]

    def meeting(self, box: Box) -> Iterator[Piece]:
        """The parts of the pieces that lie in a box."""
        starts, stops = self._corners
        overlap = np.minimum(stops, np.add(*box)) > np.maximum(starts, box.start)
        for index in np.flatnonzero(overlap.all(axis=1)).tolist():
            held, piece = self.pieces[index]
            common = held.intersection(box)
            yield common, piece.part(common.within(held))

    def part(self, box: Box) -> ArraySource:
        pieces = [(common.within(box), piece) for common, piece in self.meeting(box)]
        if len(pieces) == 1 and pieces[0][0].shape == box.shape:
            return pieces[0][1]
        return Boxed(self.dtype, box.shape, pieces, self.ranks)

    def read(self, box: Box) -> Array:
        parts = [(common, piece.read(common.within(common))) for common, piece in self.meeting(box)]
        if len(parts) == 1 and parts[0][0] == box:
            return parts[0][1]
        values = np.empty(box.shape, self.dtype)
        for common, part in parts:
            values[common.within(box).slices] = part
        return values

    def write(self, box: Box, values: Array) -> None:
        for common, piece in self.meeting(box):
            assert isinstance(piece, ArraySink)
            piece.write(common.within(common), np.asarray(values[common.within(box).slices]))

    @cached_property
    def _corners(self) -> tuple[Column, Column]:
        boxes = np.array(self.boxes, np.int64).reshape(len(self.pieces), 2, len(self.shape))
        return boxes[:, 0], boxes.sum(axis=1)


def pieces_of(arrays: Iterable[ArraySource]) -> list[ArraySource]:
    """The arrays that are in one piece, and the pieces of the others."""
    return [
        piece
        for array in arrays
        for piece in (dict(array.pieces).values() if type(array) is Boxed else (array,))
    ]


def gather(array: Boxed) -> Array:
    """A copy of the whole of an array that is spread over ranks. Every rank must ask for it."""
    assert array.ranks is not None
    values = np.zeros(array.shape, array.dtype)
    mine = [(*box, piece.read(box.within(box)).tobytes()) for box, piece in array.pieces]
    for pieces in array.ranks.share("gathering the sharded state", mine):
        for start, shape, data in pieces:
            values[Box(start, shape).slices] = np.frombuffer(data, array.dtype).reshape(shape)
    return values
