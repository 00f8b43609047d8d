"""What tools ask of a checkpoint: what it holds, and whether it is sound."""

from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from confser.checkpoint.arrays.flat import SliceTable
from confser.checkpoint.arrays.sources import ArraySource
from confser.checkpoint.read.reader import Reader
from confser.checkpoint.storage.locating import File
from confser.checkpoint.storage.packing import unpack
from confser.checkpoint.tree.building import Outliner
from confser.checkpoint.tree.nodes import ConfigNode, Flat, Node, ObjectNode, by_path
from confser.remote import StorageOptions, as_path, with_options


@dataclass(frozen=True)
class ArrayInfo:
    """Stands for an array whose data was not read."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class CheckpointIndex:
    """All of a checkpoint but the data of its arrays. Its mappings are keyed by path."""

    format_version: int
    file_bytes: int
    metrics: dict[str, float]
    environment: dict[str, str]
    """The versions of confser, Python and numpy that wrote the file, and the kind of machine."""
    shards: tuple[Path, ...]
    """Where each rank's shard belongs, if the checkpoint has shards and was read from a path."""
    packs: tuple[Path, ...]
    """Likewise for the packs in which an incremental checkpoint's own file has its arrays."""
    _root: Node = field(repr=False)

    @cached_property
    def tree(self) -> Any:
        """What `load(..., raw=True)` gives, with an `ArrayInfo` for each array."""
        return _InfoBuilder({}).build(self._root, "")

    @cached_property
    def arrays(self) -> dict[str, ArrayInfo]:
        """Every array, the slices of flat buffers included."""
        arrays = by_path(self._root, ArraySource)
        return {path: ArrayInfo(array.dtype, array.shape) for path, array in arrays.items()}

    @cached_property
    def configs(self) -> dict[str, Any]:
        """Configs and the blueprints of objects, as the tagged data that was written."""
        nodes = by_path(self._root, ConfigNode | ObjectNode, slices=False)
        return {path: unpack(node.packed, lists=True) for path, node in nodes.items()}

    @cached_property
    def tables(self) -> dict[str, SliceTable]:
        return {path: node.table for path, node in by_path(self._root, Flat, slices=False).items()}


class _InfoBuilder(Outliner):
    def _array(self, node: ArraySource) -> Any:
        return ArrayInfo(node.dtype, node.shape)


def read_index(file: File, *, storage_options: StorageOptions | None = None) -> CheckpointIndex:
    """Look inside a checkpoint, reading no array and needing none of its classes."""
    with Reader(with_options(file, storage_options)) as reader:
        return index_of(reader)


def index_of(reader: Reader) -> CheckpointIndex:
    manifest = reader.manifest
    shards, packs = (
        tuple(as_path(store.label(name)) for store, name in locations)
        for locations in (reader.shard_locations(), reader.pack_locations())
    )
    return CheckpointIndex(
        reader.header.version,
        reader.file_bytes,
        manifest.metrics,
        manifest.environment,
        shards,
        packs,
        reader.root,
    )


def verify(file: File, *, storage_options: StorageOptions | None = None) -> None:
    """Check every byte. A `DamageError` says what is wrong, and has the paths of the `arrays` hit.

    It is an `EditedError` if the file still loads, since only what HDF5 tools read has changed.
    """
    with Reader(with_options(file, storage_options)) as reader:
        reader.verify_contents()
        reader.verify_structure()
