"""Arrays that are made of boxes, each of which lies somewhere of its own."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from confser.checkpoint.arrays.boxes import Box, Shape
from confser.checkpoint.arrays.memory import Column, Space
from confser.checkpoint.arrays.ranks import Ranks
from confser.checkpoint.arrays.sources import Array, ArraySink, ArraySource
from confser.checkpoint.arrays.strided import Strided
from confser.errors import CheckpointError

Piece = tuple[Box, ArraySource]


class Division(NamedTuple):
    """The boxes of an array, and the rank whose shard has each. Arrays of one shape and sharding share it."""

    starts: Column
    stops: Column
    ranks: Column

    @classmethod
    def of(cls, boxes: Sequence[Box], ranks: Sequence[int], dimensions: int) -> "Division":
        corners = np.array(boxes, np.int64).reshape(len(boxes), 2, dimensions)
        return cls(corners[:, 0], corners.sum(axis=1), np.array(ranks, np.int64))

    def box(self, index: int) -> Box:
        start = self.starts[index]
        return Box(tuple(start.tolist()), tuple((self.stops[index] - start).tolist()))


class InShards(Sequence[Piece]):
    """The pieces of a stored array. Each is looked up in its shard's own index, when it is needed."""

    def __init__(self, division: Division, number: int, dtype: np.dtype[Any], shards: Sequence[Any]) -> None:
        self.division, self.number, self._dtype, self.shards = division, number, dtype, shards

    def __len__(self) -> int:
        return len(self.division.ranks)

    def __getitem__(self, index: Any) -> Any:
        box = self.division.box(index)
        return box, self.shards[self.division.ranks[index]].piece(self.number, box, self._dtype)


class Boxed(ArraySink):
    """With `ranks`, this process has only some of the pieces, and the other ranks have the rest."""

    repeated = False
    """Whether other ranks may hold some of the same boxes."""

    def __init__(
        self, dtype: np.dtype[Any], shape: Shape, pieces: Sequence[Piece], ranks: Ranks | None = None
    ) -> None:
        self.dtype, self.shape, self.nbytes = dtype, shape, prod(shape) * dtype.itemsize
        self.pieces, self.ranks = pieces, ranks

    @property
    def boxes(self) -> Sequence[Box]:
        if isinstance(self.pieces, InShards):
            return list(map(self.pieces.division.box, range(len(self.pieces))))
        return [box for box, _ in self.pieces]

    @property
    def is_complete(self) -> bool:
        return sum(box.size for box in self.boxes) == prod(self.shape)

    def meeting(self, box: Box) -> Iterator[Piece]:
        """The parts of the pieces that lie in a box."""
        starts, stops, _ = self._division
        first, size = np.array(box, np.int64).reshape(2, -1 if box.start else 0)
        overlap = np.minimum(stops, first + size) > np.maximum(starts, first)
        for index in overlap.all(axis=1).nonzero()[0].tolist():
            held, piece = self.pieces[index]
            if held == box:
                yield held, piece
            else:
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
        if sum(common.size for common, _ in parts) < box.size:
            raise CheckpointError("a part of this array lies in another process")
        values = np.empty(box.shape, self.dtype)
        for common, part in parts:
            values[common.within(box).slices] = part
        return values

    def write(self, box: Box, values: Array) -> None:
        for common, piece in self.meeting(box):
            assert isinstance(piece, ArraySink)
            piece.write(common.within(common), np.asarray(values[common.within(box).slices]))

    @cached_property
    def _division(self) -> Division:
        if isinstance(self.pieces, InShards):
            return self.pieces.division
        return Division.of(self.boxes, (), len(self.shape))


def is_spread(array: object) -> bool:
    """Whether it is this rank's part of an array."""
    return type(array) is Boxed and array.ranks is not None


def is_in_shards(array: object) -> bool:
    return type(array) is Boxed and isinstance(array.pieces, InShards)


def lies_in(array: ArraySource, files: Collection[Space]) -> bool:
    """Whether it has bytes in any of these files. No shard is opened to tell."""
    if not array.nbytes:
        return False
    if not isinstance(array, Boxed):
        return isinstance(array, Strided) and array.space in files
    if isinstance(array.pieces, InShards):
        return array.pieces.shards[0] in files
    return any(lies_in(piece, files) for _, piece in array.pieces)


def pieces_of(arrays: Iterable[ArraySource]) -> list[ArraySource]:
    """The arrays that are in one piece, and the pieces of the others."""
    return [
        piece
        for array in arrays
        for piece in ((each for _, each in array.pieces) if type(array) is Boxed else (array,))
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
