"""A tree's nodes as plain data, with the arrays set aside, and back. See docs/format.md."""

import operator
import reprlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from confser.checkpoint.arrays.flat import unpack_table
from confser.checkpoint.arrays.sources import ArraySource
from confser.checkpoint.storage.packing import pack, unpack
from confser.checkpoint.tree.describing import buffers_fit
from confser.checkpoint.tree.nodes import (
    MAX_DEPTH,
    PRIMITIVES,
    Adapted,
    Branch,
    ConfigNode,
    DictNode,
    Divided,
    Flat,
    Leaf,
    ListNode,
    NamedTupleNode,
    Node,
    ObjectNode,
    PerRank,
    TupleNode,
    Values,
    adapted,
    are_values,
    rank_key,
    unwrap,
)
from confser.dtypes import dtype_name, dtype_named
from confser.errors import CheckpointError

# References to objects could otherwise make a small file stand for a tree that nobody can walk.
_MAX_REPEATED_NODES = 10_000_000


class Encoder:
    def __init__(self, root: Node) -> None:
        self.arrays: list[ArraySource] = []
        self.paths: list[str | None] = []
        """Of each array; None for a flat buffer."""
        self.tables: list[tuple[str, bytes, dict[str, int]]] = []
        self.wrapped: list[int] = []
        """The arrays that are all the state of an object, which is then what their path means."""
        self._objects: dict[Node, int] = {}
        self._repeats = False
        self.tree = self._encode(root, "")
        if self._repeats:
            try:
                Decoder(unpack(pack(self.tree)), self.arrays)
            except ValueError as error:
                raise CheckpointError(f"with each object counted wherever it stands, {error}") from None

    def _encode(self, node: Node, path: str) -> Any:
        if isinstance(node, ArraySource):
            self.arrays.append(node)
            self.paths.append(path)
            return "array", len(self.arrays) - 1
        if isinstance(node, Leaf | Values):
            return encode_plain(node)
        if isinstance(node, ConfigNode):
            return "config", node.packed
        if isinstance(node, Flat):
            indices = {key: index for index, key in enumerate(node.buffers, len(self.arrays))}
            self.arrays += node.buffers.values()
            self.paths += [None] * len(indices)
            self.tables.append((path, node.table.packed, indices))
            return "views", node.table.packed, indices
        if node in self._objects:
            self._repeats |= isinstance(unwrap(node), Branch)
            return "same", self._objects[node]
        if isinstance(node, Adapted):
            if isinstance(node.state, ArraySource):
                self.wrapped.append(len(self.arrays))
            return self._numbered(node, ("adapted", node.adapter, self._encode(node.state, path)))
        prefix = f"{path}/" if path else ""
        if isinstance(node, PerRank):
            return self._per_rank(node, prefix)
        children = [self._encode(child, f"{prefix}{key}") for key, child in node.children.items()]
        if isinstance(node, ObjectNode):
            return self._numbered(node, ("object", node.packed, list(node.children), children))
        if isinstance(node, NamedTupleNode):
            return "namedtuple", node.name, list(node.children), children
        if isinstance(node, ListNode | TupleNode):
            return "list" if isinstance(node, ListNode) else "tuple", None, None, children
        groups = (node.groups, node.group_of) if isinstance(node, Divided) else None
        return "dict", groups, list(node.children), children

    def _per_rank(self, node: PerRank, prefix: str) -> Any:
        numbers: dict[Node, int] = {}
        children: list[Any] = []
        for key, child in node.children.items():
            if numbers.setdefault(child, len(numbers)) == len(children):
                children.append(self._encode(child, prefix + key))
        if len(children) == node.size:
            return "ranks", children
        own = (node.children.get(rank_key(rank)) for rank in range(node.size))
        return "ranks", children, [None if child is None else numbers[child] for child in own]

    def _numbered(self, node: Node, encoded: Any) -> Any:
        self._objects[node] = len(self._objects)
        return encoded


def encode_plain(node: Leaf | Values) -> Any:
    if isinstance(node, Values):
        if node.are_primitives:
            return "values", node.items
        array = np.fromiter(node.items, type(node.items[0]), len(node.items))
        return "scalars", dtype_name(array.dtype), array.tobytes()
    if type(value := node.value) in PRIMITIVES:
        return value
    if isinstance(value, np.generic):
        array = np.asarray(value)
        return "scalar", dtype_name(array.dtype), array.tobytes()
    return "complex", value.real, value.imag


def _scalar(dtype: np.dtype[Any], data: bytes) -> Any:
    (value,) = np.frombuffer(data, dtype)
    if dtype.kind in "SU":
        # An array drops the zeros that end a text. A single one is how the empty text is stored.
        length, zero = (len(data), b"\0") if dtype.kind == "S" else (len(data) // 4, "\0")
        return type(value)(value.ljust(length, zero)) if length > 1 else value
    return value


class Decoder:
    """Raises ValueError, or another built-in error, at what is malformed."""

    def __init__(self, tree: Any, arrays: Sequence[ArraySource]) -> None:
        self.ranks = 0
        """How many ranks have values of their own in the tree; 0 if it has no such values."""
        self._arrays = arrays
        self._objects: list[tuple[Node, int, int]] = []  # each with its number of nodes, and its height
        self._count = self._repeated = self._deepest = 0
        (self.root,) = self._nodes((tree,), 0)

    def _nodes(self, encoded: Any, depth: int) -> list[Node]:
        if encoded:
            self._reach(depth, len(encoded))
        arrays = self._arrays
        return [
            Leaf(each)
            if type(each) is not tuple
            else arrays[each[1]]
            if each[0] == "array"
            else self._node(each, depth)
            for each in encoded
        ]

    def _reach(self, depth: int, count: int) -> None:
        self._count += count
        if depth > self._deepest:
            self._deepest = depth
        if depth > MAX_DEPTH or self._repeated > _MAX_REPEATED_NODES:
            raise ValueError(f"the tree nests over {MAX_DEPTH} deep, or repeats itself too often")

    def _node(self, encoded: tuple[Any, ...], depth: int) -> Node:
        match encoded:
            case "dict", None, tuple(keys), tuple(children):
                return DictNode(self._keyed(keys, children, depth))
            case "values", tuple(values) if PRIMITIVES.issuperset(map(type, values)):
                return Values(values)
            case ("list" | "tuple") as kind, None, None, tuple(children):
                return (ListNode if kind == "list" else TupleNode)(
                    dict(enumerate(self._nodes(children, depth + 1)))
                )
            case "namedtuple", str(name), tuple(keys), tuple(children):
                return NamedTupleNode(self._keyed(keys, children, depth), name)
            case "views", bytes(packed), dict(indices):
                table, buffers = unpack_table(packed), {key: self._arrays[at] for key, at in indices.items()}
                if not buffers_fit(table, buffers):
                    raise ValueError("slices do not lie within their flat buffers")
                return Flat(table, buffers)
            case "complex", float(real), float(imaginary):
                return Leaf(complex(real, imaginary))
            case "scalar", str(dtype), bytes(data):
                return Leaf(_scalar(dtype_named(dtype), data))
            case "scalars", str(dtype), bytes(data):
                if not are_values(numbers := tuple(np.frombuffer(data, dtype_named(dtype)))):
                    raise ValueError(f"a list of numbers has the dtype {reprlib.repr(dtype)}")
                return Values(numbers)
            case "config", bytes(packed):
                unpack(packed)
                return ConfigNode(packed)
            case "ranks", tuple(each):
                return self._per_rank(each, tuple(range(len(each))), depth)
            case "ranks", tuple(each), tuple(numbers):
                return self._per_rank(each, numbers, depth)
            case "dict", (tuple(groups), tuple(numbers)), tuple(keys), tuple(children):
                self._note_ranks(numbers, len(groups))
                if not all(type(at) is int and 0 <= at < len(keys) for group in groups for at in group):
                    raise ValueError("a rank has keys that its mapping lacks")
                return Divided(self._keyed(keys, children, depth), groups, numbers)
            case "same", int(index):
                node, weight, height = self._objects[index]
                self._repeated += weight
                self._reach(depth + height, weight)
                return node
            case ("adapted", str(), _) | ("object", bytes(), tuple(), tuple()):
                return self._object(encoded, depth)
        raise ValueError(f"a node of the kind {reprlib.repr(encoded[0])} is unknown, or has other parts")

    def _per_rank(self, encoded: tuple[Any, ...], numbers: tuple[Any, ...], depth: int) -> Node:
        self._note_ranks(numbers, len(encoded))
        nodes, repeats = [], Counter(numbers)
        for number, each in enumerate(encoded):
            count = self._count
            nodes += self._nodes((each,), depth + 1)
            extra = (self._count - count - 1) * (repeats[number] - 1)
            self._repeated += extra
            self._reach(depth, extra)
        own = {rank_key(rank): nodes[number] for rank, number in enumerate(numbers) if number is not None}
        return PerRank(own, len(numbers))

    def _note_ranks(self, numbers: tuple[Any, ...], count: int) -> None:
        """`numbers` say for each rank which of so many things is its own."""
        numbers = tuple(None if each is None else operator.index(each) for each in numbers)
        if not count or self.ranks not in (0, len(numbers)) or set(numbers) - {None} != set(range(count)):
            raise ValueError("its ranks' own values are malformed, or of different numbers of ranks")
        self.ranks = len(numbers)

    def _object(self, encoded: tuple[Any, ...], depth: int) -> Node:
        count, deepest, self._deepest = self._count, self._deepest, depth
        if encoded[0] == "adapted":
            node = adapted(encoded[1], *self._nodes(encoded[2:], depth + 1))
        else:
            unpack(encoded[1])
            node = ObjectNode(self._keyed(encoded[2], encoded[3], depth), encoded[1])
        self._objects.append((node, self._count - count, self._deepest - depth))
        self._deepest = max(deepest, self._deepest)
        return node

    def _keyed(self, keys: tuple[Any, ...], children: tuple[Any, ...], depth: int) -> dict[Any, Node]:
        keyed = dict(zip(keys, self._nodes(children, depth + 1), strict=True))
        if len(keyed) < len(keys):
            raise ValueError("a mapping has a key twice")
        return keyed
