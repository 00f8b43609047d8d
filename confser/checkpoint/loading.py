"""Turns the nodes of a file into live values."""

from collections import namedtuple
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from confser.checkpoint.adapters import adapter_named
from confser.checkpoint.flat import FlatViews
from confser.checkpoint.memory import Array, Placement
from confser.checkpoint.nodes import Node, children_of, join, place, walk
from confser.checkpoint.packing import unpack
from confser.checkpoint.protocol import Blueprint, State
from confser.checkpoint.ranks import Ranks, current_ranks
from confser.checkpoint.reader import File, Reader, open_reader
from confser.checkpoint.selection import select
from confser.checkpoint.shard_loading import tree_for
from confser.checkpoint.sharded_views import ShardedViews
from confser.errors import CheckpointError, ConfigError, CorruptCheckpointError
from confser.serial import MigrationStep, from_dict, upgrade_state

BLUEPRINT_KEY = "@blueprint"


def load(
    file: File,
    *,
    only: str | Iterable[str] | None = None,
    raw: bool = False,
    steps: list[MigrationStep] | None = None,
    rank: int | None = None,
) -> Any:
    """The tree that was saved, verified and in memory.

    `only` takes patterns such as "ema/*"; whatever is selected just in part comes as a dict. With `raw` no
    class is needed: configs stay tagged dicts, and objects are their state, beside their "@blueprint".
    The migrations that were applied are appended to `steps`.

    Where the ranks that saved it had their own values, a rank gets its own and a lone process rank 0's,
    unless `rank` picks one. With `raw` and no `rank` they come side by side, under "@rank0" and so on.
    """
    with open_reader(file) as reader:
        if only is None:
            reader.verify_structure()
        if raw and rank is None:
            root = reader.manifest.of_all_ranks()
            root = root if only is None else select(root, only)
        else:
            ranks = current_ranks()
            root = tree_for(reader, only, ranks, 0 if rank is None and ranks.size == 1 else rank)
        read_array = read_arrays(reader, root)
    builder = RawBuilder(read_array) if raw else Builder(read_array, reader.name, steps)
    return builder.build(root, "")


def load_sharded(file: File, ranks: Ranks, paths: Collection[str]) -> Any:
    """Like `load`, but the flat buffers at `paths` are given to their object's `build` as `ShardedViews`.

    Only the ranges that it makes them hold are read. State that needs a migration comes whole instead.
    """
    with open_reader(file) as reader:
        reader.verify_structure()
        root = tree_for(reader, None, ranks, None)
        nodes = dict(walk(root, slices=False))
        objects = [(path, node) for path, node in nodes.items() if node.kind == "object"]
        migrating = any(
            changes_state(read_config(node, path, reader.name, None)[1]) for path, node in objects
        )
        sharded = [
            node for path, node in nodes.items() if path in paths and node.kind == "views" and not migrating
        ]
        for node in sharded:
            node.source = ShardedViews(node.value[0], ranks)
        tree = Builder(read_arrays(reader, root), reader.name, None).build(root, "")
        pairs = [
            (node.value[1][key].slice(start, values.shape, "C"), values)
            for node in sharded
            for key, start, values in node.source.held()
        ]
        if any(placement.dtype != values.dtype for placement, values in pairs):
            raise CheckpointError(
                f"{reader.name} has another byte order; load and save it on one process first"
            )
        reader.verify(placement for placement, _ in pairs)
        reader.fill(pairs)
    return tree


def placements_in(root: Node) -> list[Placement]:
    placements = []
    for _, node in walk(root, slices=False):
        if node.source is None and node.kind == "array":
            placements.append(node.value)
        elif node.source is None and node.kind == "views":
            placements += node.value[1].values()
    return placements


def read_arrays(reader: Reader, root: Node) -> Callable[[Placement], Array]:
    """Read all the arrays under a node. What was one array when it was saved is one array again."""
    placements = placements_in(root)
    blocks = reader.load(placements)
    nothing = np.empty(0, np.uint8), 0
    try:
        return {at: at.view(*blocks.get(at.block, nothing)) for at in placements}.__getitem__
    except (ValueError, OverflowError) as error:
        raise CorruptCheckpointError(f"{reader.name} is damaged: an array is malformed: {error}") from error


def outline(node: Node, describe_array: Callable[[Placement], Any] = lambda placement: placement) -> Any:
    """The raw tree with something small in place of each array, so that no data is read."""
    return _Outliner(describe_array).build(node, "")


class RawBuilder:
    """Builds plain data and arrays."""

    def __init__(self, array: Callable[[Placement], Any]) -> None:
        self._array = array
        self._objects: dict[Node, Any] = {}

    def build(self, node: Node, path: str) -> Any:
        kind = node.kind
        if node.source is not None:
            return node.source
        if kind == "array":
            return self._array(node.value)
        if kind in ("value", "complex", "scalar"):
            return node.value
        if kind == "values":
            return list(node.value)
        if kind == "views":
            return self._views(node, path)
        if kind == "config":
            return self._config(node, path)
        if kind in ("object", "adapted"):
            if node not in self._objects:
                self._objects[node] = (self._object if kind == "object" else self._adapted)(node, path)
            return self._objects[node]
        children = self.children(node, path)
        if kind == "namedtuple":
            return _named_tuple(node.value, tuple(children))(*children.values())
        if kind in ("list", "tuple"):
            return (list if kind == "list" else tuple)(children.values())
        return children

    def children(self, node: Node, path: str) -> dict[Any, Any]:
        return {key: self.build(child, join(path, key)) for key, child in children_of(node).items()}

    def _views(self, node: Node, path: str) -> Any:
        table, buffers = node.value
        return FlatViews(table, {name: self._array(buffer) for name, buffer in buffers.items()})

    def _config(self, node: Node, path: str) -> Any:
        return unpack(node.value, lists=True)

    def _object(self, node: Node, path: str) -> Any:
        return {BLUEPRINT_KEY: self._config(node, path), **self.children(node, path)}

    def _adapted(self, node: Node, path: str) -> Any:
        return self.build(node.value[1], path)


class _Outliner(RawBuilder):
    def _views(self, node: Node, path: str) -> Any:
        return self.children(node, path)


class Builder(RawBuilder):
    """Builds configs and objects too, migrating them as needed."""

    def __init__(self, array: Callable[[Placement], Any], file_name: str, steps: list[MigrationStep] | None):
        super().__init__(array)
        self._file_name = file_name
        self._steps = steps

    def _config(self, node: Node, path: str) -> Any:
        return read_config(node, path, self._file_name, self._steps)[0]

    def _object(self, node: Node, path: str) -> Any:
        blueprint, steps = read_config(node, path, self._file_name, self._steps)
        if not isinstance(blueprint, Blueprint):
            raise CheckpointError(
                f"{self._file_name}: the config of the object at {place(path)} is no Blueprint"
            )
        return blueprint.build(upgraded(blueprint, steps, self.children(node, path)))

    def _adapted(self, node: Node, path: str) -> Any:
        state = super()._adapted(node, path)
        adapter = adapter_named(node.value[0])
        return adapter.build(state) if adapter else state


def read_config(
    node: Node, path: str, file_name: str, all_steps: list[MigrationStep] | None
) -> tuple[Any, list[MigrationStep]]:
    steps: list[MigrationStep] = []
    try:
        config = from_dict(unpack(node.value, lists=True), steps=steps)
    except ConfigError as error:
        raise ConfigError(
            f"{file_name}, at {place(path)}: {error}\nload(..., raw=True) reads the file without its classes"
        ) from error
    if all_steps is not None:
        all_steps += steps
    return config, steps


def changes_state(steps: Iterable[MigrationStep]) -> bool:
    return any(step.changes_state for step in steps)


def upgraded(blueprint: Blueprint, steps: list[MigrationStep], state: State) -> State:
    return blueprint.upgrade_state(state, partial(upgrade_state, steps)) if changes_state(steps) else state


@lru_cache(maxsize=256)
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """A class with the saved name and fields. The original is never imported."""
    try:
        return namedtuple(name, fields, rename=True)
    except ValueError:
        return namedtuple("Fields", fields, rename=True)
