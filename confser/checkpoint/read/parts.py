"""An open checkpoint, from which parts are read by path."""

import operator
from collections.abc import Iterator
from functools import cached_property
from glob import escape
from math import prod
from typing import Any, Self

import numpy as np

from confser.checkpoint.arrays.boxed import pieces_of
from confser.checkpoint.arrays.boxes import Box
from confser.checkpoint.arrays.ranks import current_ranks
from confser.checkpoint.arrays.sources import Array, ArraySource
from confser.checkpoint.arrays.strided import by_space, spans
from confser.checkpoint.edit.migrating import Migrator
from confser.checkpoint.edit.objects import may_be_due, require_no_loose_state
from confser.checkpoint.read.index import CheckpointIndex, index_of
from confser.checkpoint.read.reader import Reader
from confser.checkpoint.read.restoring import restore
from confser.checkpoint.read.views import tree_for
from confser.checkpoint.storage.locating import File
from confser.checkpoint.tree.building import Builder, loaded
from confser.checkpoint.tree.nodes import DictNode, Node, arrays_in, children_of, noun, place, unwrap
from confser.checkpoint.tree.selection import MissingPathError, Selection, node_at
from confser.errors import CheckpointError

# A slice with steps is read with what lies between them, in parts of at most this size.
_STEPPED_BYTES = 512 << 10


class CheckpointFile:
    """An open checkpoint, as [`open`][confser.checkpoint.open] gives it.

    `file[path]` reads the part of the tree at a path such as `"model/head.weight"`, as `load` would give it.
    It reads only the bytes that it needs, and verifies them. A path that is not there raises an error that is
    both a `KeyError` and a `CheckpointError`. `path in file` asks without reading.
    """

    def __init__(self, file: File, rank: int | None = None) -> None:
        self._reader = Reader(file)
        self._rank = rank
        self._may_be_old = may_be_due(self._reader.manifest.packed_tree()[-1])
        self._current: dict[str, Node] = {}

    def __getitem__(self, path: str) -> Any:
        """The part of the tree at a path, as `load` would give it."""
        node = self._node(path)
        return Builder(loaded(node), self._reader.name, None, restore).build(node, path)

    def array(self, path: str) -> "StoredArray":
        """Find an array without reading it.

        Args:
            path: Where it is in the tree.

        Returns:
            An object that reads a slice when you index it.

        Raises:
            CheckpointError: There is no array at that path.
        """
        node = unwrap(self._node(path))
        if not isinstance(node, ArraySource):
            raise CheckpointError(f"{self._reader.name} has {noun(node)} at {place(path)}, not an array")
        return StoredArray(node)

    def __contains__(self, path: str) -> bool:
        try:
            self._node(path)
        except MissingPathError:
            return False
        return True

    def __iter__(self) -> Iterator[str]:
        return map(
            str, children_of(self.current() if self._may_be_old and not self._has_parts else self.nodes)
        )

    def keys(self) -> list[str]:
        """The paths at the top of the tree. `index.arrays` has those of all arrays."""
        return list(self)

    @property
    def metrics(self) -> dict[str, float]:
        """The named numbers that were saved with it."""
        return dict(self._reader.manifest.metrics)

    @cached_property
    def index(self) -> CheckpointIndex:
        """What `read_index` gives."""
        return index_of(self._reader)

    def close(self) -> None:
        """Close the file. Values that were read stay valid, but a `StoredArray` can read no more."""
        self._reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def holding_shards(self) -> Self:
        """Open its shards and packs now, so that they can still be read once retention has deleted them."""
        try:
            if self._reader.manifest.shards or self._reader.manifest.packs:
                for space, (_, arrays) in by_space(pieces_of(arrays_in(self.all_nodes))).items():
                    space.require(*spans(arrays))
        except BaseException:
            self.close()
            raise
        return self

    @property
    def all_nodes(self) -> Node:
        """For confser's own tools: the stored tree, with the values of all ranks."""
        return self._reader.root

    @cached_property
    def nodes(self) -> Node:
        """For confser's own tools: the stored tree as this rank sees it."""
        return tree_for(self._reader, None, current_ranks(), self._rank)

    def current(self, top: str = "") -> Node:
        """For confser's own tools: `nodes`, migrated under one key at its top, or else everywhere."""
        top = top if self._has_parts else ""
        if top not in self._current:
            if arrays_in(children_of(self.nodes).get(top, self.nodes)):
                require_no_loose_state(self.nodes, self._reader.name)
            migrator = Migrator(self._reader.name, builds_objects=False)
            self._current[top] = migrator(self.nodes, Selection(escape(top)) if top else None)
        return self._current[top]

    @cached_property
    def _has_parts(self) -> bool:
        """Whether it is a dict of several things, rather than one model."""
        return type(self.nodes) is DictNode and not all(
            isinstance(each, ArraySource) for each in self.nodes.children.values()
        )

    def _node(self, path: str) -> Node:
        if not isinstance(path, str):
            raise CheckpointError(f"a path is text, such as 'model/head.weight', not {path!r}")
        if not self._may_be_old and (array := self._reader.array_at(path)):
            return array
        try:
            root = self.current(path.partition("/")[0]) if self._may_be_old else self.nodes
            return node_at(self._reader.root if "@rank" in path else root, path)
        except MissingPathError as error:
            raise error.at(self._reader.name, file=self._reader.name) from None


class StoredArray(ArraySource):
    """An array in an open checkpoint. Indexing it with integers, slices and `...` reads that part.

    A part comes as a numpy array. The object can also stand for its values in a tree that is saved, compared
    or restored from, for as long as the file is open.

    Examples:
        >>> cs.save("run.h5", {"table": np.arange(12).reshape(4, 3)})
        >>> with cs.open("run.h5") as file:
        ...     table = file.array("table")
        ...     table.shape, table[-1]
        ((4, 3), array([ 9, 10, 11]))
    """

    def __init__(self, source: ArraySource) -> None:
        self._source = source
        self.dtype, self.shape, self.nbytes = source.dtype, source.shape, source.nbytes
        self.adapter, self.device = source.adapter, source.device
        self.ndim, self.size = len(self.shape), prod(self.shape)

    def read(self, box: Box) -> Array:
        return self._source.read(box)

    def part(self, box: Box) -> ArraySource:
        return self._source.part(box)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array with no dimensions has no length")
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[...], dtype)

    def __repr__(self) -> str:
        return f"<StoredArray of {self.dtype}, shape {self.shape}>"

    def __getitem__(self, index: Any) -> Any:
        keys = index if isinstance(index, tuple) else (index,)
        if not all(map(_is_basic, keys)):
            raise TypeError(f"a stored array takes integers, slices, None and ..., not {index!r}")
        # numpy checks the index, and words the errors.
        np.broadcast_to(0, self.shape)[index]
        lengths, indexed = iter(self.shape), sum(key is not None and key is not ... for key in keys)
        ranges: list[range] = []
        then: list[Any] = []
        for key in keys:
            if isinstance(key, slice):
                picked = range(next(lengths))[key]
                ranges.append(picked[:: 1 if picked.step > 0 else -1])
                then.append(slice(None, None, 1 if picked.step > 0 else -1))
            elif key is None or key is ...:
                ranges += [range(next(lengths)) for _ in range(self.ndim - indexed if key is ... else 0)]
                then.append(key)
            else:
                first = range(next(lengths))[operator.index(key)]
                ranges.append(range(first, first + 1))
                then.append(0)
        values = self._read([*ranges, *map(range, lengths)])[tuple(then)]
        # As numpy's own would be, but torch takes no negative strides.
        return values.copy() if min(values.strides, default=0) < 0 else values

    def _read(self, ranges: list[range]) -> Array:
        shape = tuple(map(len, ranges))
        if 0 in shape:
            return np.empty(shape, self.dtype)
        hull = Box(tuple(each[0] for each in ranges), tuple(each[-1] - each[0] + 1 for each in ranges))
        if hull.shape == shape:
            return self._source.read(hull)
        values = np.empty(shape, self.dtype)
        if hull.size * self.dtype.itemsize <= _STEPPED_BYTES:
            values[...] = self._source.read(hull)[tuple(slice(None, None, each.step) for each in ranges)]
        else:
            axis = next(axis for axis, length in enumerate(shape) if length > 1)
            for half in slice(None, shape[axis] // 2), slice(shape[axis] // 2, None):
                part = [*ranges[:axis], ranges[axis][half], *ranges[axis + 1 :]]
                values[(slice(None),) * axis + (half,)] = self._read(part)
        return values


def _is_basic(key: Any) -> bool:
    is_integer = isinstance(key, int | np.integer) and not isinstance(key, bool)
    return is_integer or key is None or key is ... or isinstance(key, slice)
