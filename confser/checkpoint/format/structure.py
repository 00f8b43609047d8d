"""Everything in a checkpoint that makes it an HDF5 file: groups, datasets and named views, but no data.

h5py builds it once for each layout, around a hollow in which the index and the data lie end to end.
"""

import io
import os
import re
from functools import lru_cache
from itertools import count
from math import prod
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5g, h5p, h5s, h5t

from confser.checkpoint.arrays.flat import slice_of, unpack_table
from confser.checkpoint.arrays.memory import HOST
from confser.checkpoint.arrays.strided import Strided
from confser.checkpoint.format.header import HEADER_BYTES
from confser.checkpoint.format.layout import INDEX_OFFSET, DatasetView, Layout
from confser.dtypes import dtype_name
from confser.errors import CheckpointError

_CACHE_BYTES = 128 << 10
_MAX_OPEN_GROUPS = 256
# HDF5 shows an array that is not in C order by one mapping for each line, and is slow with many.
_MAX_MAPPINGS = 1024
_UNFIT_IN_NAMES = re.compile(r"[%\x00-\x1f\x7f\ud800-\udfff]|^\.\Z")
# HDF5 keeps a name of over 4 kB among the data, which would then not lie end to end.
_MAX_NAME_LENGTH = 1000
_BYTE = np.dtype(np.uint8)


class Structure(NamedTuple):
    head: memoryview
    """From the header to the index."""
    tail: memoryview
    """From the data to the end of the file."""


@lru_cache(maxsize=4)
def build_structure(layout: Layout) -> Structure:
    hollow = _HollowFile(layout.data_end)
    with h5py.File(hollow, "w", libver=("v108", "v110"), userblock_size=HEADER_BYTES) as file:
        _limit_cache(file.id)
        builder = _Builder(file.id, layout.data_end)
        builder.dataset(".confser/index", _BYTE, (layout.index_room,))
        sources: list[Any] = []
        flats = count()
        for path, dtype, shape in layout.datasets:
            name = f".confser/blocks/{next(flats)}" if path is None else path
            sources.append(_Source(builder.dataset(name, dtype, shape), dtype, shape))
        builder.dataset(".confser/varying", _BYTE, (layout.varying_room,))
        _add_views(builder, layout, sources)
    return Structure(memoryview(hollow.head)[HEADER_BYTES:], memoryview(hollow.tail))


class _HollowFile(io.RawIOBase):
    """A file in memory that keeps nothing from `INDEX_OFFSET` to `end`."""

    def __init__(self, end: int) -> None:
        self.head, self.tail = bytearray(INDEX_OFFSET), bytearray()
        self._end, self._position, self._empty = end, 0, True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (
            offset + (0, self._position, 0 if self._empty else self._end + len(self.tail))[whence]
        )
        return self._position

    def truncate(self, size: int | None = None) -> int:
        size = self._position if size is None else size
        length = max(size - self._end, 0)
        self.tail[length:] = bytes(max(length - len(self.tail), 0))
        return size

    def write(self, data: Any) -> int:
        part, start = self._advance(size := memoryview(data).nbytes)
        part[start : start + size] = memoryview(data).cast("B")
        self._empty = False
        return size

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        part, start = self._advance(len(target))
        target[:] = part[start : start + len(target)].ljust(len(target), b"\0")
        return len(target)

    def _advance(self, size: int) -> tuple[bytearray, int]:
        start, self._position = self._position, self._position + size
        if start < self._end:
            return self.head, start
        if len(self.tail) < start - self._end:
            self.truncate(start)
        return self.tail, start - self._end


def _limit_cache(file: Any) -> None:
    """HDF5 sizes its cache in bytes on disk, but a cached view takes some fifty times that in memory."""
    config = file.get_mdc_config()
    config.set_initial_size = True
    config.min_size = config.initial_size = config.max_size = _CACHE_BYTES
    file.set_mdc_config(config)


def _add_views(builder: "_Builder", layout: Layout, sources: list["_Source"]) -> None:
    def strided(view: DatasetView) -> Strided:
        nbytes = prod(view.shape) * view.dtype.itemsize
        return Strided(HOST, view.offset, view.dtype, view.shape, view.strides, nbytes)

    for path, view in layout.views:
        builder.view(path, strided(view), None if view.dataset is None else sources[view.dataset])
    for path, packed, views in layout.tables:
        buffers = {
            key: (strided(at), None if at.dataset is None else sources[at.dataset]) for key, at in views
        }
        prefix = f"{path}/" if path else ""
        # By name, so that a group gets all its slots while it is open.
        for name, slot, key, *where in sorted(
            zip(*unpack_table(packed).columns, strict=True), key=lambda row: row[0]
        ):
            buffer, source = buffers[key]
            array = slice_of(buffer, *where)
            assert isinstance(array, Strided)
            builder.view(prefix + (name if slot is None else f"{name}/{slot}"), array, source)


class _Source(NamedTuple):
    """A dataset that has data."""

    name: bytes
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class _Builder:
    """Uses h5py's low-level calls, which are several times faster than `create_virtual_dataset`."""

    def __init__(self, file: Any, data_end: int) -> None:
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
        self._selectable = lru_cache(maxsize=64)(h5s.create_simple)
        # The room of a dataset with no name is freed when it is closed, and HDF5 then fills it from the
        # front with the next datasets' data, while all else goes after it.
        room = h5d.create(
            file, None, h5t.STD_U8LE, self._space((data_end - HEADER_BYTES,)), self._dataset_options
        )
        self._offset: int = room.get_offset()
        self._group(".confser/")
        room.close()
        self.dataset(".confser/padding", _BYTE, (INDEX_OFFSET - self._offset,))

    def dataset(self, path: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
        """Name the next bytes of the hollow. Returns the name that HDF5 knows them by."""
        name, dataset = self._create(path, dtype, shape, self._dataset_options)
        if size := prod(shape) * dtype.itemsize:
            if dataset.get_offset() != self._offset:
                raise CheckpointError(f"HDF5 {h5py.version.hdf5_version} does not lay datasets end to end")
            self._offset += size
        return name

    def view(self, path: str, array: Strided, source: _Source | None) -> None:
        """Name a part of a dataset, if HDF5 can express how it lies there."""
        dtype, shape, strides = array.dtype, array.shape, array.strides
        if source is None or 0 in shape:
            self.dataset(path, dtype, shape)
        elif (dtype, shape, strides) == (source.dtype, source.shape, None):
            group, name, _ = self._claim_path(path)
            group.links.create_hard(name, self._file, source.name, self._link_options)
        elif dtype != source.dtype or array.address % dtype.itemsize:
            return
        elif strides is None:
            options, flat = self._view_options.copy(), self._selectable(source.shape)
            flat.select_hyperslab((array.address // dtype.itemsize,), (1,), None, (prod(shape),))
            options.set_virtual(self._space(shape), b".", source.name, flat)
            self._create(path, dtype, shape, options)
        elif all(stride > 0 and stride % dtype.itemsize == 0 for stride in strides):
            if prod(shape) // max(shape) <= _MAX_MAPPINGS:
                self._view_by_lines(path, array, source)
            elif (turned := array.at(0, shape[::-1], strides[::-1])).strides is None:
                self.view(f"{path}.T", turned, source)

    def _view_by_lines(self, path: str, array: Strided, source: _Source) -> None:
        shape, size = array.shape, array.dtype.itemsize
        strides = [stride // size for stride in array.full_strides]
        axis = shape.index(max(shape))
        line = tuple(length if other == axis else 1 for other, length in enumerate(shape))
        space, flat = h5s.create_simple(shape), self._selectable(source.shape)
        options = self._view_options.copy()
        for corner in np.ndindex(*shape[:axis], 1, *shape[axis + 1 :]):
            space.select_hyperslab(corner, (1,) * len(shape), None, line)
            first = array.address // size + sum(
                index * stride for index, stride in zip(corner, strides, strict=True)
            )
            flat.select_hyperslab((first,), (shape[axis],), (strides[axis],))
            options.set_virtual(space, b".", source.name, flat)
        self._create(path, array.dtype, shape, options)

    def _create(
        self, path: str, dtype: np.dtype[Any], shape: tuple[int, ...], options: Any
    ) -> tuple[bytes, Any]:
        group, name, full_name = self._claim_path(path)
        return full_name, h5d.create(
            group, name, _hdf5_type(dtype), self._space(shape), options, self._link_options
        )

    def _claim_path(self, path: str) -> tuple[Any, bytes, bytes]:
        split = path.rfind("/") + 1
        parent = self._group(path[:split])
        group, name = self._claim(parent, path[split:])
        return group, name, parent + name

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
        fit = _UNFIT_IN_NAMES.sub(lambda match: f"%{ord(match[0]):02X}", key)
        name = (fit[:_MAX_NAME_LENGTH] or "%").encode()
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
