"""From a live tree to its nodes."""

from collections.abc import Iterator, Mapping
from copy import copy
from typing import Any

import numpy as np

from confser.checkpoint.arrays.boxed import Boxed, gather
from confser.checkpoint.arrays.boxes import MAX_DIMENSIONS, whole
from confser.checkpoint.arrays.flat import FlatViews, SliceTable
from confser.checkpoint.arrays.ranks import Ranks
from confser.checkpoint.arrays.sharded import ShardedViews
from confser.checkpoint.arrays.sources import Array, ArraySource
from confser.checkpoint.arrays.strided import Strided, in_host
from confser.checkpoint.storage.packing import pack
from confser.checkpoint.tree.adapters import Adapter
from confser.checkpoint.tree.kinds import (
    ARRAY,
    CONTAINERS,
    DICT,
    FLAT,
    LEAF,
    LIST,
    NAMED_TUPLE,
    OBJECT,
    SOURCE,
    TYPED_VALUE,
    VARYING,
    Kind,
    TreePeers,
    classify,
    items_of,
    plain_form,
    too_deep,
    unsupported,
)
from confser.checkpoint.tree.nodes import (
    MAX_DEPTH,
    PRIMITIVES,
    Adapted,
    ConfigNode,
    DictNode,
    Flat,
    Leaf,
    ListNode,
    NamedTupleNode,
    Node,
    ObjectNode,
    TupleNode,
    Values,
    are_values,
    by_path,
    place,
    with_values,
)
from confser.dtypes import dtype_name
from confser.errors import CheckpointError, ConfserError
from confser.serial import to_dict
from confser.serial.layouts import tokens_in


class Description:
    """The nodes of a live tree, and what in it concerns other ranks. No array is copied."""

    def __init__(self, tree: Any) -> None:
        self.adapters: set[str] = set()
        self.ranks: Ranks | None = None
        self.spread: list[Boxed] = []
        """The arrays of which other ranks hold parts."""
        self.peers = TreePeers(tree)
        self._objects: dict[int, tuple[Any, Node]] = {}  # Keeping an object keeps its id from being reused.
        self._varying = False
        self.root = self._node(tree, "", 0)

    def gathered(self) -> Node:
        """The tree with all of each array. Every rank must ask for it."""
        if not self.spread:
            return self.root
        return with_values(self.root, self.spread, [gather(array) for array in self.spread])

    def _node(self, value: Any, path: str, depth: int) -> Node:
        if depth > MAX_DEPTH:
            raise too_deep(path)
        kind = classify(value)
        if kind is ARRAY:
            return self._array(in_host(value), path)
        if kind is LEAF:
            if (
                isinstance(value, np.generic)
                and value.dtype.kind not in "SU"
                and dtype_name(value.dtype) is None
            ):
                raise _unsupported_dtype(value.dtype, path)
            return Leaf(value)
        if type(kind) is not Kind or kind in (OBJECT, TYPED_VALUE):
            if kind is None:
                raise unsupported(value, path)
            if id(value) not in self._objects:
                self._objects[id(value)] = value, self._object(value, kind, path, depth)
            return self._objects[id(value)][1]
        if kind is LIST and are_values(value):
            return Values(tuple(value))
        if kind in CONTAINERS:
            children = self._children(items_of(value, kind), path, depth)
            if kind is NAMED_TUPLE:
                return NamedTupleNode(children, type(value).__name__)
            return (DictNode if kind is DICT else ListNode if kind is LIST else TupleNode)(children)
        if kind is VARYING:
            outer, self._varying = self._varying, True
            node = self._node(value.value, path, depth + 1)
            self._varying = outer
            return node
        if kind is SOURCE:
            return self._array(copy(value) if self._varying else value, path)
        return self._flat(value, path) if kind is FLAT else ConfigNode(_packed(value, path))

    def _children(self, items: Mapping[Any, Any], path: str, depth: int) -> dict[Any, Node]:
        prefix = f"{path}/" if path else ""
        if not {str}.issuperset(map(type, items)):
            items = {_key(key, path): child for key, child in items.items()}
        if depth == MAX_DEPTH and items:
            raise too_deep(path)
        if tokens := tokens_in(items):
            items = {**items, **dict.fromkeys(tokens)}
        return {
            key: Leaf(child) if type(child) in PRIMITIVES else self._node(child, f"{prefix}{key}", depth + 1)
            for key, child in items.items()
        }

    def _array(self, array: ArraySource, path: str) -> ArraySource:
        if dtype_name(array.dtype) is None:
            raise _unsupported_dtype(array.dtype, path)
        if len(array.shape) > MAX_DIMENSIONS:
            raise CheckpointError(
                f"{place(path)} has {len(array.shape)} dimensions; the most is {MAX_DIMENSIONS}"
            )
        if self._varying:
            array.varying = True
        if type(array) is Boxed and array.ranks is not None:
            self.ranks = array.ranks
            self.spread.append(array)
        return array

    def _flat(self, views: FlatViews | ShardedViews, path: str) -> Flat:
        if isinstance(views, ShardedViews):  # It may have no buffer.
            self.ranks = views.ranks
        buffers = {name: self._array(buffer, path) for name, buffer in flat_buffers(views, own=True).items()}
        if not buffers_fit(views.table, buffers):
            raise CheckpointError(f"the slices of {place(path)} do not lie within its flat buffers")
        return Flat(views.table, buffers)

    def _object(self, value: Any, adapter: Adapter | Kind, path: str, depth: int) -> Node:
        if adapter is OBJECT:
            children = self._children(value.get_state(), path, depth)
            return ObjectNode(children, _packed(value.blueprint(), path), value.replicated)
        if isinstance(adapter, Kind):
            name, state = plain_form(value)
            return Adapted(name, self._node(state, path, depth + 1))
        self.adapters.add(adapter.name)
        try:
            state = adapter.get_state(value, self.peers)
        except ConfserError as error:
            raise CheckpointError(f"{place(path)}: {error}") from error
        node = self._array(state, path) if type(state) is Strided else self._node(state, path, depth + 1)
        if not isinstance(node, ArraySource) or node.adapter is not None:
            return Adapted(adapter.name, node)
        node.adapter = adapter.name
        return node


def note_as_built(tree: Any) -> None:
    """Let adapters note what a script has built, so that a restore can tell state from settings."""
    peers = TreePeers(tree)
    for _, value in peers:
        if isinstance(adapter := classify(value), Adapter):
            adapter.note(value, peers)


def describe(tree: Any) -> Node:
    """The nodes of a live tree. Only arrays that are spread over ranks are copied, to make them whole."""
    return Description(tree).gathered()


def walk_arrays(tree: Any) -> Iterator[tuple[str, Array]]:
    """Go through every array that a checkpoint of the tree would hold, also those inside objects.

    Args:
        tree: Anything that [`save`][confser.checkpoint.save] takes.

    Yields:
        Each array's path, and its values as a numpy array, which may be a view of the original.

    Raises:
        CheckpointError: The tree holds a value that cannot be saved.

    Examples:
        >>> dict(cs.walk_arrays({"layers": [{"w": np.ones(2)}], "step": 7}))
        {'layers/0/w': array([1., 1.])}
    """
    for path, source in by_path(describe(tree), ArraySource).items():
        yield path, source.read(whole(source.shape))


def flat_buffers(views: FlatViews | ShardedViews, *, own: bool) -> Mapping[str, ArraySource]:
    if isinstance(views, ShardedViews):
        return views.buffers(own=own)
    return {name: in_host(buffer) for name, buffer in sorted(views.buffers.items())}


def buffers_fit(table: SliceTable, buffers: Mapping[str, ArraySource]) -> bool:
    shapes = {name: buffer.shape for name, buffer in buffers.items() if len(buffer.shape) == 1}
    return all(name in shapes and length <= shapes[name][0] for name, length in table.lengths.items())


def _unsupported_dtype(dtype: np.dtype[Any], path: str) -> CheckpointError:
    return CheckpointError(f"{place(path)} has dtype {dtype}, which a checkpoint cannot hold")


def _packed(config: Any, path: str) -> bytes:
    try:
        return pack(to_dict(config))
    except ConfserError as error:
        raise CheckpointError(f"{place(path)}: {error}") from error


def _key(key: Any, path: str, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise too_deep(path)
    if isinstance(key, np.generic) and key.dtype.kind not in "MmV":  # Those would become numbers or bytes.
        key = key.item()
    if type(key) is tuple:
        return tuple(_key(part, path, depth + 1) for part in key)
    if type(key) not in PRIMITIVES:
        raise CheckpointError(f"{place(path)} has the key {key!r}; keys are text, numbers or tuples of them")
    return key
