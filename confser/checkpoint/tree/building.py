"""From nodes to live values."""

from collections import namedtuple
from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache, partial
from typing import Any

from confser.checkpoint.arrays.copying import load_arrays
from confser.checkpoint.arrays.flat import FlatViews
from confser.checkpoint.arrays.sources import ArraySource
from confser.checkpoint.storage.packing import unpack
from confser.checkpoint.tree.adapters import adapter_named
from confser.checkpoint.tree.nodes import (
    TYPED,
    Adapted,
    Branch,
    ConfigNode,
    Flat,
    Leaf,
    ListNode,
    NamedTupleNode,
    Node,
    ObjectNode,
    TupleNode,
    Values,
    arrays_in,
    children_of,
    join,
    place,
)
from confser.checkpoint.tree.protocol import Blueprint, State
from confser.errors import CheckpointError, CheckpointMismatchError, ConfigError, ConfserError, Remedy
from confser.serial import MigrationStep, from_dict, from_plain, upgrade_state

BLUEPRINT_KEY = "@blueprint"

_UNFIT = (LookupError, TypeError, ValueError, AttributeError)


def loaded(root: Node) -> dict[Node, Any]:
    """The values of all the arrays under a node."""
    sources = arrays_in(root)
    return dict(zip(sources, load_arrays(sources), strict=True))


def outline(node: Node) -> Any:
    """The raw tree with each array's `ArraySource` in its place, so that no data is read."""
    return node if isinstance(node, ArraySource) else Outliner({}).build(node, "")


class RawBuilder:
    """Builds plain data. `made` has the values of some nodes already, and of all arrays."""

    def __init__(self, made: dict[Node, Any]) -> None:
        self._made = made

    def build(self, node: Node, path: str) -> Any:
        if node in self._made:
            return self._made[node]
        if isinstance(node, Leaf):
            return node.value
        if isinstance(node, ArraySource):
            return self._array(node)
        if isinstance(node, Values):
            return list(node.items)
        if isinstance(node, Flat):
            return self._flat(node, path)
        if isinstance(node, ConfigNode):
            return self._config(node, path)
        if isinstance(node, Adapted):
            return self._made.setdefault(node, self._adapted(node, path))
        if isinstance(node, ObjectNode):
            return self._made.setdefault(node, self._object(node, path))
        children = self.children(node, path)
        if isinstance(node, NamedTupleNode):
            return named_tuple(node.name, tuple(children))(*children.values())
        if isinstance(node, ListNode | TupleNode):
            return (list if isinstance(node, ListNode) else tuple)(children.values())
        return children

    def children(self, node: Branch | Flat, path: str) -> dict[Any, Any]:
        made = self._made
        return {
            key: made[child] if child in made else self.build(child, join(path, key))
            for key, child in children_of(node).items()
        }

    def _array(self, node: ArraySource) -> Any:
        return node

    def _flat(self, node: Flat, path: str) -> Any:
        return FlatViews(node.table, {name: self._made[buffer] for name, buffer in node.buffers.items()})

    def _config(self, node: ConfigNode | ObjectNode, path: str) -> Any:
        return unpack(node.packed, lists=True)

    def _object(self, node: ObjectNode, path: str) -> Any:
        return {BLUEPRINT_KEY: self._config(node, path), **self.children(node, path)}

    def _adapted(self, node: Adapted, path: str) -> Any:
        return self.build(node.state, path)


class Outliner(RawBuilder):
    def _flat(self, node: Flat, path: str) -> Any:
        return self.children(node, path)


class Builder(RawBuilder):
    """Builds configs, objects and other libraries' arrays too, migrating them as needed."""

    def __init__(
        self,
        made: Mapping[Any, Any],
        source_name: str,
        steps: list[MigrationStep] | None,
        restore: Callable[[Any, Any], None] | None = None,
    ):
        """With `restore`, it also builds the modules that their classes can."""
        self._restore = restore
        self._source_name = source_name
        self._steps = steps
        self._adapter_named = cache(adapter_named)
        super().__init__(
            {
                node: self._adapt(name, value) if (name := getattr(node, "adapter", None)) else value
                for node, value in made.items()
            }
        )

    def _config(self, node: ConfigNode | ObjectNode, path: str) -> Any:
        return unpack_config(node.packed, path, self._source_name, self._steps)[0]

    def _object(self, node: ObjectNode, path: str) -> Any:
        blueprint, steps = unpack_config(node.packed, path, self._source_name, self._steps)
        if not isinstance(blueprint, Blueprint):
            raise CheckpointError(
                f"{self._source_name}: the config of the object at {place(path)} is no Blueprint"
            )
        restore, self._restore = self._restore, None  # An object's `build` is written for state dicts.
        state = self.children(node, path)
        self._restore = restore
        try:
            return blueprint.build(upgraded(blueprint, steps, state))
        except ConfserError:
            raise
        except _UNFIT as error:
            raise self._unfit(f"the {type(blueprint).__name__} at {place(path)}", error) from error

    def _adapted(self, node: Adapted, path: str) -> Any:
        value = self._adapt(node.adapter, super()._adapted(node, path))
        if self._restore is None or (adapter := self._adapter_named(node.adapter)) is None:
            return value
        try:
            return adapter.revived(value, self._restore)
        except CheckpointMismatchError as error:
            remedy = Remedy("raw", "build it and restore into it, or load with raw=True", True)
            where = f"{self._source_name}: the module at {place(path)}"
            raise error.at(f"{where} is not as its class builds it from its config", remedy=remedy) from error

    def _adapt(self, name: str, state: Any) -> Any:
        adapter = self._adapter_named(name)
        try:
            if adapter:
                return adapter.build(state)
            return from_plain(name.removeprefix(TYPED), state) if name.startswith(TYPED) else state
        except CheckpointError:
            raise
        except _UNFIT as error:
            raise self._unfit(f"a {name}", error) from error

    def _unfit(self, what: str, error: Exception) -> Exception:
        return CheckpointError(f"{self._source_name}: {what} cannot be built from its saved state: {error!r}")


def unpack_config(
    packed: bytes, path: str, source_name: str, all_steps: list[MigrationStep] | None
) -> tuple[Any, list[MigrationStep]]:
    steps: list[MigrationStep] = []
    try:
        config = from_dict(unpack(packed, lists=True), steps=steps)
    except ConfigError as error:
        remedy = Remedy("raw", "load(..., raw=True) reads the file without its classes", True)
        raise error.at(f"{source_name}, at {place(path)}", file=source_name, remedy=remedy) from error
    if all_steps is not None:
        all_steps += steps
    return config, steps


def changes_state(steps: Iterable[MigrationStep]) -> bool:
    return any(step.changes_state for step in steps)


def upgraded(blueprint: Blueprint, steps: list[MigrationStep], state: State) -> State:
    return blueprint.upgrade_state(state, partial(upgrade_state, steps)) if changes_state(steps) else state


@lru_cache(maxsize=256)
def named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """A class with the saved name and fields. The original is never imported."""
    try:
        return namedtuple(name, fields, rename=True)
    except ValueError:
        return namedtuple("Fields", fields, rename=True)
