"""An open checkpoint, from which parts are read by path."""

from collections.abc import Iterator
from functools import cached_property
from glob import escape
from typing import Any, Self

from confser.checkpoint.arrays.ranks import current_ranks
from confser.checkpoint.arrays.slicing import StoredArray
from confser.checkpoint.arrays.sources import ArraySource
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
                self._reader.require_contents()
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
