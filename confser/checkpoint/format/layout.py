"""Decides where each byte of a save will lie, before any file is touched."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from confser.checkpoint.arrays.aliases import find_views
from confser.checkpoint.arrays.boxed import Boxed, Division, InShards, lies_in
from confser.checkpoint.arrays.boxes import Shape, is_shape
from confser.checkpoint.arrays.memory import ALIGNMENT, Column, Space, column
from confser.checkpoint.arrays.sources import ArraySource
from confser.checkpoint.arrays.strided import Strided
from confser.checkpoint.format.blocks import CHUNK_BYTES, MAX_BLOCK_BYTES, MAX_BLOCKS, OFFSET_BITS, Blocks
from confser.checkpoint.format.encoding import Encoder
from confser.checkpoint.format.header import DIGEST_BYTES, HEADER_BYTES
from confser.checkpoint.format.manifest import IN_BOXES, IN_SHARDS, SpecKey, pack_manifest, pack_rows
from confser.checkpoint.tree.nodes import Node
from confser.errors import CheckpointError

INDEX_OFFSET = HEADER_BYTES + 1024  # HDF5 keeps its superblock and its root group in between.

_PACKED_BYTES = 64 << 10
# Damage to a chunk hits all its arrays, so a few small arrays each keep a block of their own.
_LEAST_BLOCKS = 64
_SMALL_VARYING_BYTES = 1 << 20
_LEAST_ROOM = 4096
_EXTENT_BYTES = 16


class DatasetView(NamedTuple):
    """An array within one of a layout's datasets, or within none if it is empty."""

    dataset: int | None
    offset: int
    dtype: np.dtype[Any]
    shape: Shape
    strides: Shape | None


class Layout(NamedTuple):
    """All that the HDF5 structure depends on. It stays equal from one save of a run to the next.

    Small varying arrays are no part of it: they have no names, and share the room after the datasets.
    """

    index_room: int
    varying_room: int
    data_end: int
    datasets: tuple[tuple[str | None, np.dtype[Any], Shape], ...]
    """End to end after the index. One with no path is flat, and only its views have names."""
    views: tuple[tuple[str, DatasetView], ...]
    tables: tuple[tuple[str, bytes, tuple[tuple[str, DatasetView], ...]], ...]


@dataclass(frozen=True)
class Content:
    """A tree that is ready to be written."""

    manifest: bytes
    blocks: Blocks
    arrays: list[ArraySource]
    """Those whose bytes fill the blocks: as they lie if they are dense, and otherwise in C order."""
    addresses: Column
    layout: Layout


def lay_out(
    root: Node,
    metrics: Mapping[str, float],
    shards: Mapping[Space, bytes] | None = None,
    modes: Mapping[str, str] | None = None,
    packs: Mapping[Space, bytes] | None = None,
) -> Content:
    """Arrays in the `shards` and `packs`, each given with its identity, are named and not written again."""
    encoder = Encoder(root)
    table = _Table(encoder, [*(shards or ()), *(packs or ())])
    sizes = table.sizes[table.owners]
    named = len(table.owners) - table.unnamed
    addresses, block_sizes = _place(sizes, table.packed[table.owners], named)
    rows, boxes, divisions = table.rows(addresses)
    identities = list((shards or {}).values()), list((packs or {}).values())
    if unfit := [shape for _, shape, *_ in table.specs if not is_shape(shape)]:
        raise CheckpointError(f"an array has the shape {unfit[0]}, which is too large for a checkpoint")
    paths = encoder.paths.copy()
    for at in encoder.wrapped:
        paths[at] = None
    manifest = pack_manifest(
        encoder.tree, list(table.specs), rows, paths, boxes, divisions, *identities, metrics, modes or {}
    )

    index_room = _index_room(manifest, block_sizes)
    varying_room = _room_for(int(sizes[named:].sum()))
    start = INDEX_OFFSET + index_room
    layout = Layout(index_room, varying_room, start + int(sizes[:named].sum()) + varying_room, *table.names())
    blocks = Blocks(start + block_sizes.cumsum() - block_sizes, block_sizes)
    return Content(manifest, blocks, [encoder.arrays[at] for at in table.owners.tolist()], addresses, layout)


def lay_out_pack(arrays: Sequence[ArraySource], label: Sequence[int] = ()) -> Content:
    """A file whose tree is only the `label`. Each array has a block of its own, and no name."""
    manifest = pack_manifest(("values", label), [], column([]), [], [], [], [], [], {}, {})
    sizes = column([array.nbytes for array in arrays])
    index_room, total = _index_room(manifest, sizes), int(sizes.sum())
    start = INDEX_OFFSET + index_room
    layout = Layout(index_room, 0, start + total, ((None, np.dtype(np.uint8), (total,)),), (), ())
    blocks = Blocks(start + sizes.cumsum() - sizes, sizes)
    return Content(manifest, blocks, list(arrays), np.arange(len(sizes)) << OFFSET_BITS, layout)


def is_dense(array: ArraySource) -> bool:
    return type(array) is Strided and (array.strides is None or array.dense)


class _Table:
    """The arrays of a tree in columns: which own their bytes, in the file's order, and which are views."""

    def __init__(self, encoder: Encoder, shards: Sequence[Space]) -> None:
        self._encoder, self._arrays = encoder, encoder.arrays
        self._files = {space: number for number, space in enumerate(shards, 1)}
        self.specs: dict[SpecKey, int] = {}
        arrays = self._arrays
        self._elsewhere = (
            [at for at, array in enumerate(arrays) if lies_in(array, self._files)] if shards else []
        )
        self.sizes = column([array.nbytes for array in arrays])
        self.sizes[self._elsewhere] = 0
        self._views = {view: owner for view, owner in find_views(arrays).items() if self.sizes[view]}
        # The strides that each has in the file.
        self._strides: list[Shape | None] = [getattr(array, "strides", None) for array in arrays]
        strided = [at for at, strides in enumerate(self._strides) if strides and self.sizes[at]]
        for at in strided:
            if not is_dense(arrays[self._views.get(at, at)]):
                self._strides[at] = None
        buffers = [at for *_, indices in encoder.tables for at in indices.values()]
        flat = [at for at in strided if self._strides[at]] + buffers
        flat += [view for view, owner in self._views.items() if self._geometry(view) != self._geometry(owner)]
        self._flat = {self._views.get(at, at) for at in flat}

        varying = np.array([array.varying for array in arrays], bool)
        varying[buffers] = False
        for view, owner in self._views.items():
            varying[owner] &= varying[view]
        unnamed = varying & (self.sizes <= _SMALL_VARYING_BYTES)
        self._unnamed = unnamed
        self.packed = self.sizes < _PACKED_BYTES
        self.packed[list(self._flat)] = False
        is_owner = self.sizes > 0
        is_owner[list(self._views)] = False
        # With the most divisible sizes first, each packed array is aligned without padding.
        alignment = np.where(self.packed, np.minimum(self.sizes & -self.sizes, ALIGNMENT), 0)
        order = np.lexsort((-alignment, unnamed))
        self.owners = order[is_owner[order]]
        self.unnamed = int(unnamed[self.owners].sum())

    def rows(self, addresses: Column) -> tuple[Column, list[tuple[list[Shape], bytes]], list[Division]]:
        """Each array's row, given the address of each owner; and the boxes and divisions that rows name."""
        specs, arrays = self.specs, self._arrays
        rows = np.zeros((len(arrays), 4), np.int64)
        rows[:, 0] = [
            specs.setdefault((a.dtype, a.shape, strides, a.adapter, a.device, a.varying), len(specs))
            for a, strides in zip(arrays, self._strides, strict=True)
        ]
        rows[:, 3] = np.arange(len(arrays))  # Empty arrays would otherwise have equal rows, and so be one.
        rows[self.owners, 2], rows[self.owners, 3] = addresses >> OFFSET_BITS, addresses % MAX_BLOCK_BYTES
        for view, owner in self._views.items():
            rows[view, 2:] = rows[owner, 2], rows[owner, 3] + self._geometry(view)[0]
        boxes: list[tuple[list[Shape], bytes]] = []
        divisions: dict[int, tuple[int, Division]] = {}
        for at in self._elsewhere:
            if not isinstance(array := arrays[at], Boxed):
                rows[at] = self._row_in_shard(array)
            elif isinstance(found := array.pieces, InShards):
                entry, _ = divisions.setdefault(id(found.division), (len(divisions), found.division))
                rows[at, 1:] = IN_SHARDS, entry, found.number
            else:
                rows[at, 1:] = IN_BOXES, 0, len(boxes)
                pieces = [self._row_in_shard(piece) for _, piece in array.pieces]
                boxes.append(([box.start for box in array.boxes], pack_rows(pieces)))
        return rows, boxes, [division for _, division in divisions.values()]

    def names(self) -> tuple[Any, Any, Any]:
        """The `datasets`, `views` and `tables` of the layout."""
        arrays, paths, flat = self._arrays, self._encoder.paths, self._flat
        owners = self.owners[: len(self.owners) - self.unnamed].tolist()
        datasets = tuple(
            (None, arrays[at].dtype, (prod(arrays[at].shape),))
            if at in flat
            else (paths[at], arrays[at].dtype, arrays[at].shape)
            for at in owners
        )
        empty = np.flatnonzero((self.sizes == 0) & ~self._unnamed).tolist()
        wanted = {*self._views, *flat, *empty}.difference(self._elsewhere)
        numbers = {at: number for number, at in enumerate(owners)} if wanted else {}
        views = {
            at: DatasetView(numbers.get(self._views.get(at, at)), *self._geometry(at))
            for at in sorted(wanted)
            if not self._unnamed[self._views.get(at, at)]
        }
        return (
            datasets,
            tuple((paths[at], view) for at, view in views.items() if paths[at] is not None),
            tuple(
                (path, packed, tuple((key, views[at]) for key, at in indices.items()))
                for path, packed, indices in self._encoder.tables
                if all(at in views for at in indices.values())
            ),
        )

    def _geometry(self, at: int) -> tuple[int, np.dtype[Any], Shape, Shape | None]:
        """The array's offset in its owner, its dtype, its shape and its strides."""
        array, owner = self._arrays[at], self._arrays[self._views.get(at, at)]
        offset = (
            array.address - owner.address if isinstance(array, Strided) and isinstance(owner, Strided) else 0
        )
        return offset, array.dtype, array.shape, self._strides[at]

    def _row_in_shard(self, array: ArraySource) -> tuple[int, ...]:
        assert isinstance(array, Strided)
        key = array.dtype, array.shape, array.strides, array.adapter, array.device, array.varying
        spec = self.specs.setdefault(key, len(self.specs))
        return spec, self._files[array.space], *divmod(array.address, MAX_BLOCK_BYTES)


def _place(sizes: Column, packed: Any, named: int) -> tuple[Column, Column]:
    """The address of each array, and the size of each block. No block has both named and unnamed ones."""
    ends = sizes.cumsum()
    begins = ends - sizes
    starts_block = ~packed
    for part in np.flatnonzero(packed[:named]), named + np.flatnonzero(packed[named:]):
        first, stop = (int(part[0]), int(part[-1]) + 1) if len(part) else (0, 0)
        most = max(len(part) // _LEAST_BLOCKS, 1)
        while first < stop:
            starts_block[first] = True
            first = min(first + most, int(ends.searchsorted(begins[first] + CHUNK_BYTES, "right")))
    blocks = starts_block.cumsum() - 1
    block_begins = begins[starts_block]
    return blocks << OFFSET_BITS | (begins - block_begins[blocks]), np.diff(block_begins, append=sizes.sum())


def _index_room(manifest: bytes, block_sizes: Column) -> int:
    if len(block_sizes) > MAX_BLOCKS or block_sizes.max(initial=0) >= MAX_BLOCK_BYTES:
        raise CheckpointError(f"a file holds at most {MAX_BLOCKS:,} large arrays, each of under 4 TiB")
    chunks = int((-(-block_sizes // CHUNK_BYTES)).sum())
    return _room_for(len(manifest) + len(block_sizes) * _EXTENT_BYTES + chunks * DIGEST_BYTES)


def _room_for(size: int) -> int:
    """Rounded up by at most half, so that growth seldom changes the layout."""
    step = max(_LEAST_ROOM, 1 << max(size.bit_length() - 2, 0))
    return size + -size % step
