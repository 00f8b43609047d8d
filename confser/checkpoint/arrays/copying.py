"""Moves values from any array to any other, and into new memory."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from confser.checkpoint.arrays.aliases import find_views
from confser.checkpoint.arrays.boxed import Boxed, pieces_of
from confser.checkpoint.arrays.boxes import Box, Shape, boxes_of_range, c_strides, tiles, whole
from confser.checkpoint.arrays.memory import (
    ALIGNMENT,
    Bytes,
    Column,
    Space,
    address_of,
    allocate,
    column,
)
from confser.checkpoint.arrays.sources import Array, ArraySource
from confser.checkpoint.arrays.strided import Strided, by_space, in_host, spans

Pair = tuple[ArraySource, ArraySource]
"""A source, and a sink of its dtype and shape."""
Allocator = Callable[[Space, Column], tuple[list[Bytes], Column, Column]]

_TILE_BYTES = 2 << 20


class Transfer:
    """Fills sinks from sources, in a few buffers of memory whatever their size."""

    def __init__(self, pairs: Iterable[Pair]) -> None:
        straight: dict[tuple[Space, Space], list[int]] = defaultdict(list)
        self._by_tiles: list[Pair] = []
        self._pairs = list(_intersections(pairs))  # Keeps the memory alive that the addresses stand for.
        for source, sink in self._pairs:
            if (
                type(source) is Strided
                and type(sink) is Strided
                and source.strides == sink.strides
                and (sink.strides is None or sink.dense)
            ):
                straight[source.space, sink.space] += source.address, source.nbytes, sink.address
            else:
                self._by_tiles.append((source, sink))
        self._straight = {pair: column(numbers).reshape(-1, 3).T for pair, numbers in straight.items()}

    def verify(self) -> None:
        """Raise whatever reading the sources would."""
        for (space, _), (starts, sizes, _) in self._straight.items():
            space.verify(starts, sizes)
        for space, (_, arrays) in by_space([source for source, _ in self._by_tiles]).items():
            space.verify(*spans(arrays))

    def run(self) -> None:
        for (space, target), (starts, sizes, addresses) in self._straight.items():
            target.fill(addresses, space, starts, sizes)
        for source, sink in self._by_tiles:
            for tile in _tiles_of(source):
                sink.write(tile, source.read(tile).view(sink.dtype))  # type: ignore[attr-defined]


def _intersections(pairs: Iterable[Pair]) -> Iterator[Pair]:
    """The same work, between arrays that are each in one piece."""
    for pair in pairs:
        source, sink = pair
        if not sink.nbytes:
            continue
        if type(source) is type(sink) is Strided:
            yield pair
        elif isinstance(sink, Boxed) or list(sink.boxes) != [whole(sink.shape)]:
            yield from _intersections((source.part(box), sink.part(box)) for box in sink.boxes)
        elif isinstance(source, Boxed):
            yield from _intersections((piece, sink.part(box)) for box, piece in source.pieces)
        elif (inner := source.part(whole(source.shape))) is not source:
            yield from _intersections([(inner, sink)])
        else:
            yield pair


def _anew(space: Space, sizes: Column) -> tuple[list[Bytes], Column, Column]:
    return allocate(sizes)


def load_arrays(sources: Sequence[ArraySource], allocator: Allocator = _anew) -> list[Array]:
    """Copies in host memory. Views of the same bytes are views of the same copy."""
    if len(sources) == 1 and type(only := sources[0]) is Strided and not only.space.is_memory and only.dense:
        return [only.read(whole(only.shape))]
    loaded: list[Any] = [None] * len(sources)
    for space, (indices, arrays) in by_space(sources).items():
        if space.is_memory and not all(array.dense for array in arrays):
            # The bytes in the gaps are another's, unless the array is a view of a dense one.
            views = find_views(arrays)
            kept = [at for at in range(len(arrays)) if arrays[views.get(at, at)].dense]
            indices, arrays = [indices[at] for at in kept], [arrays[at] for at in kept]
        copies = _load_from(space, arrays, allocator if space.is_memory else _anew) if arrays else []
        if len(copies) == len(sources):
            return copies
        for index, copy in zip(indices, copies, strict=True):
            loaded[index] = copy
    others = {
        _identity(source): source for source, array in zip(sources, loaded, strict=True) if array is None
    }
    require_stored(pieces_of(others.values()))
    made = {key: np.empty(source.shape, source.dtype) for key, source in others.items()}
    Transfer((others[key], in_host(copy)) for key, copy in made.items()).run()
    return [
        made[_identity(source)] if array is None else array
        for source, array in zip(sources, loaded, strict=True)
    ]


def require_stored(pieces: Sequence[ArraySource]) -> None:
    """Raise unless their files have the bytes of these arrays, none of which is read."""
    for space, (_, arrays) in by_space(pieces).items():
        space.require(*spans(arrays))


def _identity(source: ArraySource) -> object:
    if type(source) is Strided:
        return source.space, source.address, source.dtype, source.shape, source.strides
    return source


def _load_from(space: Space, arrays: Sequence[Strided], allocator: Allocator) -> list[Array]:
    starts, sizes = spans(arrays)
    space.require(starts, sizes)
    # Arrays that overlap or lie end to end are copied as one range.
    order = starts.argsort(kind="stable")
    lows, highs = starts[order], np.maximum.accumulate((starts + sizes)[order])
    begins = np.append(True, lows[1:] > highs[:-1])
    lows, highs = lows[begins], highs[np.append(begins[1:], True)]
    skews = lows % ALIGNMENT
    arenas, numbers, offsets = allocator(space, highs - lows + skews)
    offsets = offsets + skews
    space.copy_to_new(lows, highs - lows, column([address_of(arena) for arena in arenas])[numbers] + offsets)
    ranges = np.empty_like(order)
    ranges[order] = begins.cumsum() - 1
    places = zip(arrays, numbers[ranges].tolist(), (offsets - lows)[ranges].tolist(), strict=True)
    return [
        np.ndarray(array.shape, array.dtype, arenas[number], array.address + shift, array.strides)
        for array, number, shift in places
    ]


def same_bits(a: ArraySource, b: ArraySource) -> bool:
    return not any(differing_values(a, b))


def differing_values(a: ArraySource, b: ArraySource) -> Iterator[tuple[Array, Array]]:
    """A tile at a time, the values of two arrays of one shape and dtype that differ in any bit."""
    if _strides_of(a) != _strides_of(b):
        a, b = in_c_order(a), in_c_order(b)
    leading = b if _strides_of(b) == c_strides(b.shape, b.dtype.itemsize) else a
    for tile in _tiles_of(leading) if a.nbytes else ():
        first, second = (_bytes_of(each.read(tile)) for each in (a, b))
        if not np.array_equal(first, second):
            differing = (first != second).reshape(-1, a.dtype.itemsize).any(axis=1)
            yield first.view(a.dtype)[differing], second.view(a.dtype)[differing]


def in_c_order(source: ArraySource) -> ArraySource:
    """For reading row by row. Each row of a stored array in another order would take reading all of it, so a
    large one is turned around once, in a temporary file."""
    array = source.part(whole(source.shape))
    is_turned = type(array) is Strided and array.strides and array.dense and not array.space.is_memory
    if not is_turned or source.nbytes <= 2 * _TILE_BYTES:
        return source
    with tempfile.TemporaryFile() as file:
        for _ in range(0, source.nbytes, _TILE_BYTES):
            file.write(bytes(_TILE_BYTES))  # Under a map, a full disk would kill the process.
        copy = in_host(np.memmap(file, source.dtype, "r+", shape=source.shape))
    Transfer([(array, copy)]).run()
    return copy


def read_bytes(source: ArraySource, start: int, stop: int) -> Bytes:
    """A range of the bytes that the array has in C order, reading little more than those."""
    size = source.dtype.itemsize
    boxes = boxes_of_range(source.shape, start // size, -(-stop // size))
    parts = [_bytes_of(source.read(box)) for box in boxes]
    return (parts[0] if len(parts) == 1 else np.concatenate(parts))[start % size :][: stop - start]


def all_bytes(source: ArraySource) -> Iterator[Bytes]:
    """All its bytes in C order, a little at a time."""
    for start in range(0, source.nbytes, 2 * _TILE_BYTES):
        yield read_bytes(source, start, min(start + 2 * _TILE_BYTES, source.nbytes))


def _bytes_of(values: Array) -> Bytes:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


def _tiles_of(source: ArraySource) -> Iterator[Box]:
    """They follow the source's order, so that a file is read once."""
    strides = tuple(max(abs(stride), source.dtype.itemsize) for stride in _strides_of(source))
    return tiles(whole(source.shape), strides, _TILE_BYTES)


def _strides_of(source: ArraySource) -> Shape:
    array = source.part(whole(source.shape))
    return array.full_strides if isinstance(array, Strided) else c_strides(array.shape, array.dtype.itemsize)
