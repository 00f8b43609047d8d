"""Everything in a checkpoint that makes it an HDF5 file: groups, datasets and named views, but no data.

h5py builds it once for each layout. Saving then only writes bytes at the offsets that h5py chose.
"""

import os
import re
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5g, h5p, h5s, h5t

from confser.checkpoint.dtypes import dtype_name
from confser.checkpoint.flat import unpack_table
from confser.checkpoint.header import HEADER_BYTES, gaps
from confser.checkpoint.layout import Layout
from confser.checkpoint.memory import Placement
from confser.checkpoint.sparse import SparseFile
from confser.checkpoint.transfer import Piece

_PAGE = 4096
_CACHE_BYTES = 128 << 10
_MAX_OPEN_GROUPS = 256
_ALIGNED_FROM_BYTES = 1 << 20
# HDF5 shows an array that is not in C order by one mapping for each line, and is slow with many.
_MAX_MAPPINGS = 1024
_UNFIT_IN_NAMES = re.compile(r"[%\x00-\x1f\x7f\ud800-\udfff]|^\.\Z")
_BYTE = np.dtype(np.uint8)


@dataclass(frozen=True)
class Skeleton:
    file_bytes: int
    index_offset: int
    varying_offset: int
    block_offsets: dict[int, int]
    pieces: list[Piece]
    """The bytes between the header and the end that belong to no dataset."""


@lru_cache(maxsize=4)
def build_skeleton(layout: Layout) -> Skeleton:
    recorded = SparseFile()
    options = {"alignment_threshold": _ALIGNED_FROM_BYTES, "alignment_interval": _PAGE}
    with h5py.File(recorded, "w", libver=("v108", "v110"), userblock_size=HEADER_BYTES, **options) as file:
        _limit_cache(file.id)
        builder = _Builder(file.id)
        index_offset = builder.dataset(".confser/index", _BYTE, (layout.index_room,))
        varying_offset = builder.dataset(".confser/varying", _BYTE, (layout.varying_room,))
        block_offsets = _add_arrays(builder, layout)
    end = recorded.seek(0, os.SEEK_END)
    pieces = [piece for start, stop in gaps(builder.extents, end) for piece in recorded.pieces(start, stop)]
    return Skeleton(end, index_offset, varying_offset, block_offsets, pieces)


def _limit_cache(file: Any) -> None:
    """HDF5 sizes its cache in bytes on disk, but a cached view takes some fifty times that in memory."""
    config = file.get_mdc_config()
    config.set_initial_size = True
    config.min_size = config.initial_size = config.max_size = _CACHE_BYTES
    file.set_mdc_config(config)


def _add_arrays(builder: "_Builder", layout: Layout) -> dict[int, int]:
    users = Counter(placement.block for _, placement in layout.arrays)
    buffered = {placement.block for _, _, buffers in layout.views for _, placement in buffers}
    alone = {at.block for _, at in layout.arrays if users[at.block] == 1 and at.strides is None} - buffered
    offsets = {}
    sources = {}
    for block, (dtype, length) in enumerate(layout.blocks):
        if block not in alone:
            name = f".confser/blocks/{block}"
            offsets[block] = builder.dataset(name, dtype, (length,))
            sources[block] = _Source(f"/{name}".encode(), dtype, h5s.create_simple((length,)))
    for path, placement in layout.arrays:
        if placement.block in alone:
            offsets[placement.block] = builder.dataset(path, placement.dtype, placement.shape)
        else:
            builder.view(path, placement, sources[placement.block])
    for path, packed, named_buffers in layout.views:
        buffers = dict(named_buffers)
        prefix = f"{path}/" if path else ""
        # By name, so that a group gets all its slots while it is open.
        rows = sorted(zip(*unpack_table(packed).columns, strict=True), key=lambda row: row[0])
        for name, slot, dtype_key, offset, shape, order in rows:
            placement = buffers[dtype_key].slice(offset, shape, order)
            builder.view(
                prefix + (name if slot is None else f"{name}/{slot}"), placement, sources[placement.block]
            )
    return offsets


@dataclass(frozen=True)
class _Source:
    """A flat dataset that views map."""

    name: bytes
    dtype: np.dtype[Any]
    space: Any


class _Builder:
    """Uses h5py's low-level calls, which are several times faster than `create_virtual_dataset`."""

    def __init__(self, file: Any) -> None:
        self.extents: list[tuple[int, int]] = []
        self._file = file
        self._groups = {"": b"/"}
        self._open: dict[bytes, Any] = {}
        self._taken: set[bytes] = set()
        self._group_options = _untimed(h5p.GROUP_CREATE)
        self._view_options = _untimed(h5p.DATASET_CREATE)
        self._dataset_options = _untimed(h5p.DATASET_CREATE)
        self._dataset_options.set_alloc_time(h5d.ALLOC_TIME_EARLY)
        self._dataset_options.set_fill_time(h5d.FILL_TIME_NEVER)
        self._link_options = h5p.create(h5p.LINK_CREATE)
        self._link_options.set_char_encoding(h5t.CSET_UTF8)
        self._space = lru_cache(maxsize=None)(h5s.create_simple)

    def dataset(self, path: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> int:
        """Make room for an array, and return its offset in the file."""
        dataset = self._create(path, dtype, self._space(shape), self._dataset_options)
        if 0 in shape:
            return HEADER_BYTES
        offset: int = dataset.get_offset()
        self.extents.append((offset, offset + prod(shape) * dtype.itemsize))
        return offset

    def view(self, path: str, placement: Placement, source: _Source) -> None:
        """Name a part of a flat dataset, if HDF5 can express how it lies there."""
        _, offset, dtype, shape, strides = placement
        if 0 in shape:
            self.dataset(path, dtype, shape)
            return
        if dtype != source.dtype or offset % dtype.itemsize:
            return
        start = offset // dtype.itemsize
        if strides is None:
            options = self._view_options.copy()
            source.space.select_hyperslab((start,), (1,), None, (prod(shape),))
            options.set_virtual(self._space(shape), b".", source.name, source.space)
            self._create(path, dtype, self._space(shape), options)
        elif all(stride > 0 and stride % dtype.itemsize == 0 for stride in strides):
            if prod(shape) // max(shape) <= _MAX_MAPPINGS:
                self._view_by_lines(path, placement, start, source)
            else:
                turned = placement._replace(shape=shape[::-1], strides=None)
                if turned.steps == strides[::-1]:
                    self.view(f"{path}.T", turned, source)

    def _view_by_lines(self, path: str, placement: Placement, start: int, source: _Source) -> None:
        shape = placement.shape
        steps = [stride // placement.dtype.itemsize for stride in placement.steps]
        axis = shape.index(max(shape))
        line = tuple(length if other == axis else 1 for other, length in enumerate(shape))
        space = h5s.create_simple(shape)
        options = self._view_options.copy()
        for corner in np.ndindex(*shape[:axis], 1, *shape[axis + 1 :]):
            space.select_hyperslab(corner, (1,) * len(shape), None, line)
            first = start + sum(index * step for index, step in zip(corner, steps, strict=True))
            source.space.select_hyperslab((first,), (shape[axis],), (steps[axis],))
            options.set_virtual(space, b".", source.name, source.space)
        self._create(path, placement.dtype, self._space(shape), options)

    def _create(self, path: str, dtype: np.dtype[Any], space: Any, options: Any) -> Any:
        split = path.rfind("/") + 1
        group, name = self._claim(self._group(path[:split]), path[split:])
        return h5d.create(group, name, _hdf5_type(dtype), space, dcpl=options, lcpl=self._link_options)

    def _group(self, prefix: str) -> bytes:
        """The HDF5 path of the group for a tree's path. Both end in a slash."""
        if prefix not in self._groups:
            parent = ""
            for key in prefix.split("/")[:-1]:
                if (child := f"{parent}{key}/") not in self._groups:
                    group, name = self._claim(self._groups[parent], key)
                    self._groups[child] = created = self._groups[parent] + name + b"/"
                    self._open[created] = h5g.create(group, name, self._link_options, self._group_options)
                parent = child
        return self._groups[prefix]

    def _claim(self, group: bytes, key: str) -> tuple[Any, bytes]:
        """The open group, and a name for the key that is still free in it."""
        name = (_UNFIT_IN_NAMES.sub(lambda match: f"%{ord(match[0]):02X}", key) or "%").encode()
        if group + name in self._taken:
            name += b"%%~%d" % len(self._taken)
        self._taken.add(group + name)
        if len(self._open) > _MAX_OPEN_GROUPS:
            self._open.clear()
        if group not in self._open:
            self._open[group] = h5g.open(self._file, group)
        return self._open[group], name


def _untimed(kind: Any) -> Any:
    options = h5p.create(kind)
    options.set_obj_track_times(False)
    return options


@lru_cache(maxsize=64)
def _hdf5_type(dtype: np.dtype[Any]) -> Any:
    name = dtype_name(dtype) or ""
    if name == "bfloat16":
        bfloat16 = h5t.IEEE_F32LE.copy()
        bfloat16.set_fields(15, 7, 8, 0, 7)
        bfloat16.set_precision(16)
        bfloat16.set_size(2)
        return bfloat16
    if name == dtype.str and dtype.kind in "biufcS":
        return h5t.py_create(np.dtype(name), logical=True)
    return h5t.create(h5t.OPAQUE, dtype.itemsize)
