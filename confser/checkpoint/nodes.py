"""A tree of live values, or the content of a file, as nodes of a few kinds."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np

from confser.checkpoint import generators
from confser.checkpoint.adapters import Adapter, adapter_for, register_adapter
from confser.checkpoint.dtypes import dtype_name
from confser.checkpoint.flat import FlatViews
from confser.checkpoint.memory import Array, Placement
from confser.checkpoint.packing import pack
from confser.checkpoint.protocol import Stateful, Varying
from confser.checkpoint.ranks import Ranks
from confser.checkpoint.sharded_views import ShardedViews
from confser.errors import CheckpointError, ConfserError
from confser.serial import Config, to_dict

MAX_DEPTH = 100
MAX_DIMENSIONS = 32  # HDF5's limit
PRIMITIVES = frozenset({type(None), bool, int, float, str, bytes})
CONTAINERS = frozenset({"dict", "list", "tuple", "namedtuple"})

_NO_CHILDREN: Mapping[Any, "Node"] = MappingProxyType({})
_KIND_OF_TYPE = {
    **dict.fromkeys(PRIMITIVES, "value"),
    complex: "complex",
    np.ndarray: "array",
    np.memmap: "array",
    dict: "dict",
    list: "list",
    tuple: "tuple",
}
_KIND_OF_BASE = (
    (np.generic, "scalar"),
    (FlatViews, "views"),
    (Stateful, "object"),
    (Config, "config"),
    (Varying, "varying"),
    (ShardedViews, "sharded"),
)

for _adapter in generators.ADAPTERS:
    register_adapter(_adapter)


@dataclass(slots=True, eq=False)
class Node:
    """One value of a tree. What `value` holds depends on `kind`:

    value, complex, scalar    the value itself
    values                    a list of primitives, kept whole because histories are long
    array                     the array, or its `Placement` in a file
    views                     the `SliceTable`, and each buffer as for an array
    sharded                   the `ShardedViews`, until they are saved as views
    ranks                     nothing; the children are each rank's own value
    config, object            the config or blueprint, packed; an object's children are its state
    namedtuple                the name of its class
    adapted                   the name of its adapter, and the node of its state
    part                      that `value` of the node of which only some children were selected
    """

    kind: str
    value: Any = None
    children: Mapping[Any, "Node"] = field(default_factory=lambda: _NO_CHILDREN)
    source: Any = None
    """The live value that the node describes; None if it was read from a file."""
    varying: bool = False
    own: bool = False
    """Whether the node was read as one rank's own."""


def join(path: str, key: Any) -> str:
    return f"{path}/{key}" if path else str(key)


def place(path: str) -> str:
    """A path for a message, with any control character made harmless."""
    return repr(path) if path else "the root"


def classify(value: Any) -> tuple[str | None, Adapter | None]:
    """The kind of node for a live value, or None if there is none; and its adapter if it needs one."""
    if kind := _KIND_OF_TYPE.get(type(value)):
        return kind, None
    for base, kind in _KIND_OF_BASE:
        if isinstance(value, base):
            return kind, None
    if adapter := adapter_for(value):
        return "adapted", adapter
    if isinstance(value, Mapping):
        return "dict", None
    if isinstance(value, tuple):
        return "namedtuple" if hasattr(value, "_fields") else "tuple", None
    return "list" if isinstance(value, list) else None, None


def items_of(container: Any, kind: str) -> Mapping[Any, Any]:
    if kind == "namedtuple":
        return dict(zip(container._fields, container, strict=True))
    return container if kind in ("dict", "views") else dict(enumerate(container))


def check_depth(depth: int, path: str) -> None:
    if depth > MAX_DEPTH:
        raise CheckpointError(
            f"{place(path[:80])} nests over {MAX_DEPTH} deep; does the tree contain itself?"
        )


def unsupported(value: Any, path: str) -> CheckpointError:
    return CheckpointError(
        f"{place(path)} is of type {type(value).__qualname__}, which a checkpoint cannot hold. Use arrays, "
        "numbers, text, mappings, lists, tuples and configs, or make the class a confser.Stateful"
    )


class TreePeers:
    """The adapted objects of a tree, looked for only if an adapter asks."""

    def __init__(self, tree: Any) -> None:
        self._tree = tree

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self._found)

    @cached_property
    def _found(self) -> list[tuple[str, Any]]:
        return list(self._search(self._tree, "", 0))

    def _search(self, value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
        check_depth(depth, path)
        kind, _ = classify(value)
        if kind == "adapted":
            yield path, value
        elif kind in ("varying", "object"):
            yield from self._search(value.value if kind == "varying" else value.get_state(), path, depth + 1)
        elif kind in CONTAINERS:
            for key, child in items_of(value, kind).items():
                yield from self._search(child, join(path, key), depth + 1)


@dataclass
class Survey:
    """What `describe` has met that concerns other ranks."""

    ranks: Ranks | None = None
    adapters: set[str] = field(default_factory=set)


def describe(tree: Any, survey: Survey | None = None) -> Node:
    """The nodes of a live tree. Arrays are not copied, but without a `survey` sharded ones are gathered."""
    return _Describer(tree, survey).node(tree, "", 0)


class _Describer:
    def __init__(self, tree: Any, survey: Survey | None) -> None:
        self._survey = survey
        self._peers = TreePeers(tree)
        self._objects: dict[int, Node] = {}

    def node(self, value: Any, path: str, depth: int) -> Node:
        check_depth(depth, path)
        kind, adapter = classify(value)
        if kind is None:
            raise unsupported(value, path)
        if kind == "varying":
            node = self.node(value.value, path, depth + 1)
            node.varying = True
            return node
        if kind == "sharded":
            if self._survey is None:
                return self.node(value.gathered(), path, depth)
            self._survey.ranks = value.ranks
        if kind in ("object", "adapted"):
            if id(value) not in self._objects:
                self._objects[id(value)] = self._object(value, adapter, path, depth)
            return self._objects[id(value)]
        if kind == "list" and PRIMITIVES.issuperset(map(type, value)):
            return Node("values", value, source=value)
        if kind in CONTAINERS:
            name = type(value).__name__ if kind == "namedtuple" else None
            return Node(kind, name, self._children(items_of(value, kind), path, depth), value)
        return Node(kind, _leaf(value, kind, path), _NO_CHILDREN, value)

    def _children(self, items: Mapping[Any, Any], path: str, depth: int) -> dict[Any, Node]:
        return {_key(key, path): self.node(child, join(path, key), depth + 1) for key, child in items.items()}

    def _object(self, value: Any, adapter: Adapter | None, path: str, depth: int) -> Node:
        if adapter is None:
            children = self._children(value.get_state(), path, depth)
            return Node("object", _leaf(value.blueprint(), "config", path), children, value)
        if self._survey:
            self._survey.adapters.add(adapter.name)
        try:
            state = adapter.get_state(value, self._peers)
        except ConfserError as error:
            raise CheckpointError(f"{place(path)}: {error}") from error
        return Node("adapted", (adapter.name, self.node(state, path, depth + 1)), source=value)


def _leaf(value: Any, kind: str, path: str) -> Any:
    if kind == "array" or (kind == "scalar" and value.itemsize):
        if dtype_name(value.dtype) is None:
            raise CheckpointError(f"{place(path)} has dtype {value.dtype}, which a checkpoint cannot hold")
        if value.ndim > MAX_DIMENSIONS:
            raise CheckpointError(f"{place(path)} has {value.ndim} dimensions; the most is {MAX_DIMENSIONS}")
    elif kind == "views":
        buffers = {name: _leaf(buffer, "array", path) for name, buffer in sorted(value.buffers.items())}
        if not buffers_fit(value.table.lengths, buffers):
            raise CheckpointError(f"the slices of {place(path)} do not lie within its flat buffers")
        return value.table, buffers
    elif kind == "config":
        try:
            return pack(to_dict(value))
        except ConfserError as error:
            raise CheckpointError(f"{place(path)}: {error}") from error
    return value


def buffers_fit(lengths: Mapping[str, int], buffers: Mapping[str, Any]) -> bool:
    shapes = {name: buffer.shape for name, buffer in buffers.items() if len(buffer.shape) == 1}
    return all(name in shapes and length <= shapes[name][0] for name, length in lengths.items())


def _key(key: Any, path: str) -> Any:
    if isinstance(key, np.generic):
        key = key.item()
    if type(key) is tuple:
        return tuple(_key(part, path) for part in key)
    if type(key) not in PRIMITIVES:
        raise CheckpointError(f"{place(path)} has the key {key!r}; keys are text, numbers or tuples of them")
    return key


def unwrap(node: Node) -> Node:
    """The state of an adapted object stands in the tree where the object does."""
    while node.kind == "adapted":
        node = node.value[1]
    return node


def children_of(node: Node) -> Mapping[Any, Node]:
    """A node's children, spelling out those that are kept whole: slices, and lists of primitives."""
    node = unwrap(node)
    if node.kind == "values":
        return {index: Node("value", value) for index, value in enumerate(node.value)}
    if node.kind != "views":
        return node.children
    if node.source is not None:
        return describe(dict(node.source)).children
    table, buffers = node.value
    children: dict[str, Any] = {}
    for name, slot, dtype, offset, shape, order in zip(*table.columns, strict=True):
        array = Node("array", buffers[dtype].slice(offset, shape, order))
        if slot is None:
            children[name] = array
        else:
            if name not in children or children[name].kind != "dict":
                children[name] = Node("dict", None, {})
            children[name].children[slot] = array
    return children


def walk(node: Node, path: str = "", *, slices: bool = True) -> Iterator[tuple[str, Node]]:
    """Every node with its path, parents first. Without `slices`, it does not enter flat views."""
    node = unwrap(node)
    yield path, node
    for key, child in (children_of(node) if slices and node.kind == "views" else node.children).items():
        yield from walk(child, join(path, key), slices=slices)


def map_arrays(root: Node, change: Callable[[Placement], Any]) -> None:
    """Replace each placement of a tree that was read from a file."""
    for node in dict.fromkeys(node for _, node in walk(root, slices=False) if node.source is None):
        if node.kind == "array":
            node.value = change(node.value)
        elif node.kind == "views":
            table, buffers = node.value
            node.value = table, {key: change(buffer) for key, buffer in buffers.items()}


def walk_arrays(tree: Any) -> Iterator[tuple[str, Array]]:
    """Each array of anything that can be saved, with its path. Objects and flat views are entered."""
    return ((path, node.value) for path, node in walk(describe(tree)) if node.kind == "array")
