"""Turns the nodes of a file into live values."""

from collections import namedtuple
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from confser.checkpoint.adapters import adapter_named
from confser.checkpoint.flat import FlatViews
from confser.checkpoint.memory import Array, Placement
from confser.checkpoint.nodes import Node, children_of, join, place, walk
from confser.checkpoint.packing import unpack
from confser.checkpoint.protocol import Blueprint, State
from confser.checkpoint.reader import File, Reader, open_reader
from confser.checkpoint.selection import select
from confser.errors import CheckpointError, ConfigError, CorruptCheckpointError
from confser.serial import MigrationStep, from_dict, upgrade_state

BLUEPRINT_KEY = "@blueprint"


def load(
    file: File,
    *,
    only: str | Iterable[str] | None = None,
    raw: bool = False,
    steps: list[MigrationStep] | None = None,
) -> Any:
    """The tree that was saved, verified and in memory.

    `only` takes patterns such as "ema/*"; whatever is selected just in part comes as a dict. With `raw` no
    class is needed: configs stay tagged dicts, and objects are their state, beside their "@blueprint".
    The migrations that were applied are appended to `steps`.
    """
    with open_reader(file) as reader:
        root = reader.manifest.root
        if only is None:
            reader.verify_structure()
        else:
            root = select(root, only)
        read_array = read_arrays(reader, root)
    builder = RawBuilder(read_array) if raw else Builder(read_array, reader.name, steps)
    return builder.build(root, "")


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
