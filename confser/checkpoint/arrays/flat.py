"""Flat buffers with named views."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import compress
from math import prod
from operator import add
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from confser.checkpoint.arrays.boxed import Boxed, Piece
from confser.checkpoint.arrays.boxes import Box, Shape, boxes_of_range, c_strides, is_shape
from confser.checkpoint.arrays.sources import ArraySource
from confser.checkpoint.arrays.strided import Strided
from confser.checkpoint.storage.packing import pack, unpack
from confser.errors import DataError

Order = Literal["C", "F"]


@dataclass(frozen=True, eq=False)
class SliceTable:
    """Where each named slice lies, in columns, so that thousands of them cost little to store and compare.

    A slice is found by `name`, and under that by `slot` unless the slot is None. Its dtype, a name such as
    "float32", says which buffer holds it. Offsets count elements.
    """

    names: tuple[str, ...]
    slots: tuple[str | None, ...]
    dtypes: tuple[str, ...]
    offsets: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]
    orders: tuple[Order, ...]

    @cached_property
    def columns(self) -> tuple[tuple[Any, ...], ...]:
        return self.names, self.slots, self.dtypes, self.offsets, self.shapes, self.orders

    @cached_property
    def packed(self) -> bytes:
        """The table as a checkpoint stores it. Equal tables give equal bytes."""
        return pack(self.columns)

    @cached_property
    def lengths(self) -> dict[str, int]:
        """How many elements each buffer needs."""
        ends = list(map(add, self.offsets, map(prod, self.shapes)))
        return {dtype: max(compress(ends, map(dtype.__eq__, self.dtypes))) for dtype in set(self.dtypes)}


@lru_cache(maxsize=8)
def unpack_table(packed: bytes) -> SliceTable:
    """The inverse of `SliceTable.packed`. It checks whole columns, so as to run no Python for each slice."""
    table = SliceTable(*unpack(packed))
    if not (
        len(set(map(len, table.columns))) == 1
        and set(map(type, table.names + table.dtypes)) <= {str}
        and set(map(type, table.slots)) <= {str, type(None)}
        and set(table.orders) <= {"C", "F"}
        and set(map(type, table.offsets)) <= {int}
        and min(table.offsets, default=0) >= 0
        and all(map(is_shape, set(table.shapes)))
    ):
        raise ValueError("a slice table is malformed")
    vars(table)["packed"] = packed
    return table


def slice_of(buffer: ArraySource, offset: int, shape: Shape, order: Order) -> ArraySource:
    """A slice of a flat buffer, as a `SliceTable` describes it."""
    if isinstance(buffer, Strided):
        stride = buffer.full_strides[0]
        if order == "C" and not buffer.strides:
            return buffer.at(offset * stride, shape, None)
        strides = c_strides(shape, stride) if order == "C" else c_strides(shape[::-1], stride)[::-1]
        return buffer.at(offset * stride, shape, strides)
    assert isinstance(buffer, Boxed)
    pieces = _SlicePieces(buffer, offset, shape, order)
    return Boxed(buffer.dtype, shape, pieces, buffer.ranks)


class _SlicePieces(Sequence[Piece]):
    """They are found when they are needed, since that may open shards."""

    def __init__(self, buffer: Boxed, offset: int, shape: Shape, order: Order) -> None:
        self._slice = buffer, offset, shape, order

    def __len__(self) -> int:
        return len(self._pieces)

    def __getitem__(self, index: Any) -> Any:
        return self._pieces[index]

    @cached_property
    def _pieces(self) -> list[Piece]:
        buffer, offset, shape, order = self._slice
        turn = 1 if order == "C" else -1
        pieces = []
        for ((start,), (length,)), part in buffer.meeting(Box((offset,), (prod(shape),))):
            done = 0
            for box in boxes_of_range(shape[::turn], start - offset, start - offset + length):
                turned = Box(box.start[::turn], box.shape[::turn])
                pieces.append((turned, slice_of(part, done, turned.shape, order)))
                done += box.size
        return pieces


class Views(Mapping[str, Any]):
    """Named arrays that stay where they are: assigning to a name copies into its array."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self._entries = entries

    def __getitem__(self, name: str) -> Any:
        return self._entries[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in self._entries:
            raise DataError(f"there is no array named {name!r}")
        target = self._entries[name]
        if not isinstance(target, np.ndarray):
            raise DataError(f"{name!r} holds the slots {list(target)}; assign to one of them")
        try:
            if (shape := np.shape(value)) in ((), target.shape):
                np.copyto(target, value)
                return
        except (TypeError, ValueError) as error:
            raise DataError(f"{name!r} holds {target.dtype}, and cannot take this value: {error}") from error
        raise DataError(f"{name!r} has shape {target.shape}, but the value has shape {shape}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({dict(self)!r})"


class FlatViews(Views):
    """A mapping of named arrays that are views of one flat buffer for each dtype, as an optimizer's are.

    Assigning to a name copies into its array. A checkpoint stores each buffer whole.

    Args:
        table: Where each named array lies.
        buffers: The one-dimensional arrays, by the name of their dtype.
    """

    def __init__(self, table: SliceTable, buffers: Mapping[str, NDArray[Any]]) -> None:
        self.table = table
        self.buffers = buffers

    @cached_property
    def _entries(self) -> Mapping[str, Any]:  # type: ignore[override]
        # Made on first use: saving and loading need only the table and the buffers.
        entries: dict[str, Any] = {}
        for name, slot, dtype, offset, shape, order in zip(*self.table.columns, strict=True):
            view = self.buffers[dtype][offset : offset + prod(shape)].reshape(shape, order=order)
            if slot is None:
                entries[name] = view
            else:
                entries.setdefault(name, {})[slot] = view
        return {name: Views(entry) if isinstance(entry, dict) else entry for name, entry in entries.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        # Copying the views one by one would cut them loose from the buffers.
        return type(self), (self.table, self.buffers)
