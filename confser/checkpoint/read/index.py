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
    """The dtype and shape of an array whose values were not read."""

    dtype: np.dtype[Any]
    """The type of its elements."""
    shape: tuple[int, ...]
    """Its length along each axis."""

    @property
    def size(self) -> int:
        """How many elements it has."""
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        """How many bytes its elements take."""
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class CheckpointIndex:
    """All of a checkpoint but the values of its arrays, as `read_index` gives it. Its dicts go by path."""

    format_version: int
    """The version of the file format: 1 for a file of confser 0.1, and 2 since."""
    file_bytes: int
    """The size of the file, without its shards and packs."""
    metrics: dict[str, float]
    """The named numbers that were saved with it."""
    environment: dict[str, str]
    """The versions of confser, Python and numpy that wrote the file, and the kind of machine."""
    shards: tuple[Path, ...]
    """The path of each rank's own file, if several ranks saved it and it was read from a path."""
    packs: tuple[Path, ...]
    """The paths of the files that hold the arrays of an incremental checkpoint."""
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
        """For each `FlatViews`, the table that says where its named arrays lie."""
        return {path: node.table for path, node in by_path(self._root, Flat, slices=False).items()}


class _InfoBuilder(Outliner):
    def _array(self, node: ArraySource) -> Any:
        return ArrayInfo(node.dtype, node.shape)


def read_index(file: File, *, storage_options: StorageOptions | None = None) -> CheckpointIndex:
    """Look inside a checkpoint, reading no array and needing none of its classes.

    Args:
        file: A path, a URL, or a file opened with `"rb"`.
        storage_options: How to reach a URL's bucket, where the environment does not say.

    Returns:
        Its metrics, its configs, and the dtype and shape of each array.

    Raises:
        CorruptCheckpointError: The file's index is damaged.
        CheckpointError: The file is missing or is no checkpoint.

    Examples:
        >>> cs.save("run.h5", {"model": {"w": np.ones((2, 3))}}, metrics={"loss": 0.1})
        >>> index = cs.read_index("run.h5")
        >>> index.metrics, index.arrays["model/w"].shape
        ({'loss': 0.1}, (2, 3))
    """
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
    """Check every byte of a checkpoint against its digests, in its shards and packs too.

    Args:
        file: A path, a URL, or a file opened with `"rb"`.
        storage_options: How to reach a URL's bucket, where the environment does not say.

    Raises:
        DamageError: The file is damaged. The error's `arrays` has the paths of those that are hit.
        EditedError: Only what HDF5 tools read has changed, so the file still loads.
        CheckpointError: The file is missing or is no checkpoint.

    Examples:
        >>> import os
        >>> cs.save("run.h5", {"w": np.ones(100_000)})
        >>> cs.verify("run.h5")
        >>> os.truncate("run.h5", 100_000)
        >>> try:
        ...     cs.verify("run.h5")
        ... except cs.DamageError as error:
        ...     print(error.arrays)
        ('w',)
    """
    with Reader(with_options(file, storage_options)) as reader:
        reader.verify_contents()
        reader.verify_structure()
