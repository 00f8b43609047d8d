"""What tools ask of a checkpoint: what it holds, and whether it is sound."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from confser.checkpoint.flat import SliceTable
from confser.checkpoint.header import FORMAT_VERSION
from confser.checkpoint.loading import outline
from confser.checkpoint.memory import Placement
from confser.checkpoint.nodes import Node, walk
from confser.checkpoint.packing import unpack
from confser.checkpoint.reader import File, open_reader
from confser.checkpoint.shards import shard_path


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
    _root: Node = field(repr=False)

    @cached_property
    def tree(self) -> Any:
        """What `load(..., raw=True)` gives, with an `ArrayInfo` for each array."""
        return outline(self._root, _info)

    @cached_property
    def arrays(self) -> dict[str, ArrayInfo]:
        """Every array, the slices of flat buffers included."""
        return {path: _info(node.value) for path, node in walk(self._root) if node.kind == "array"}

    @cached_property
    def configs(self) -> dict[str, Any]:
        """Configs and the blueprints of objects, as the tagged data that was written."""
        nodes = walk(self._root, slices=False)
        return {
            path: unpack(node.value, lists=True) for path, node in nodes if node.kind in ("config", "object")
        }

    @cached_property
    def tables(self) -> dict[str, SliceTable]:
        return {path: node.value[0] for path, node in walk(self._root, slices=False) if node.kind == "views"}


def read_index(file: File) -> CheckpointIndex:
    """Look inside a checkpoint, reading no array and needing none of its classes."""
    with open_reader(file) as reader:
        manifest = reader.manifest
    digests = manifest.shards.digests if manifest.shards and isinstance(file, str | os.PathLike) else ()
    shards = tuple(shard_path(reader.name, rank, digest) for rank, digest in enumerate(digests))
    return CheckpointIndex(
        FORMAT_VERSION,
        reader.file_bytes,
        manifest.metrics,
        manifest.environment,
        shards,
        manifest.of_all_ranks(),
    )


def verify(file: File) -> None:
    """Check every byte. A `DamageError` says what is wrong, and has the paths of the `arrays` hit."""
    with open_reader(file) as reader:
        reader.verify_structure()
        reader.verify()
        reader.verify_shards()


def _info(placement: Placement) -> ArrayInfo:
    return ArrayInfo(placement.dtype, placement.shape)
