"""The manifest: a checkpoint's whole tree, but for the bytes of its arrays. See docs/format.md."""

import platform
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from confser.checkpoint.dtypes import dtype_name, dtype_named
from confser.checkpoint.flat import unpack_table
from confser.checkpoint.memory import Array, Placement
from confser.checkpoint.nodes import CONTAINERS, MAX_DEPTH, Node, buffers_fit, join, walk
from confser.checkpoint.packing import pack, unpack
from confser.checkpoint.shards import Shards, decode_shards

# References to objects could otherwise make a small file stand for a tree that nobody can walk.
_MAX_REPEATED_NODES = 10_000_000
_KEYED = ("dict", "namedtuple", "object")


@dataclass(frozen=True)
class Manifest:
    root: Node
    """The tree with rank 0's values, where the ranks had their own."""
    metrics: dict[str, float]
    environment: dict[str, str]
    shards: Shards | None
    ranks: int
    """How many ranks have values of their own in the tree; 0 if it has no such values."""
    seen_by: Callable[[int | None], Node]
    """New nodes with that rank's values, or for None with all ranks' side by side."""

    def of_all_ranks(self) -> Node:
        return self.seen_by(None) if self.ranks else self.root


def rank_key(rank: int) -> str:
    return f"@rank{rank}"


class Encoder:
    """Turns nodes into plain data, setting their arrays aside."""

    def __init__(self, root: Node) -> None:
        self.arrays: list[Array | Placement] = []  # a placement for one that lies in shards
        self.varying: list[bool] = []
        self.named_arrays: list[tuple[str, int]] = []
        self.named_views: list[tuple[str, bytes, dict[str, int]]] = []
        self._objects: dict[Node, int] = {}
        self._tree = self._encode(root, "", varying=False)

    def manifest(
        self, placements: Sequence[Placement], metrics: Mapping[str, float], shards: Shards | None
    ) -> bytes:
        arrays = [(at.block, at.offset, dtype_name(at.dtype), at.shape, at.strides) for at in placements]
        content = {"tree": self._tree, "arrays": arrays, "metrics": metrics, "environment": _environment()}
        return pack(content | {"shards": shards._replace(varying=tuple(self.varying))} if shards else content)

    def _encode(self, node: Node, path: str, varying: bool) -> Any:
        kind, value = node.kind, node.value
        varying = varying or node.varying
        if kind == "value":
            return value
        if kind == "array":
            self.named_arrays.append((path, len(self.arrays)))
            return kind, self._set_aside(value, varying)
        if kind == "views":
            table, buffers = value
            indices = {name: self._set_aside(buffer, varying=False) for name, buffer in buffers.items()}
            self.named_views.append((path, table.packed, indices))
            return kind, table.packed, indices
        if kind == "complex":
            return kind, value.real, value.imag
        if kind == "scalar":
            array = np.asarray(value)
            return kind, dtype_name(array.dtype), array.tobytes()
        if kind in ("values", "config"):
            return kind, value
        if kind == "ranks":
            return kind, [self._encode(each, join(path, key), varying) for key, each in node.children.items()]
        if node in self._objects:
            return "same", self._objects[node]
        if kind == "adapted":
            encoded: tuple[Any, ...] = (kind, value[0], self._encode(value[1], path, varying))
        else:
            children = [self._encode(child, join(path, key), varying) for key, child in node.children.items()]
            encoded = (kind, value, list(node.children) if kind in _KEYED else None, children)
        if kind not in CONTAINERS:
            self._objects[node] = len(self._objects)
        return encoded

    def _set_aside(self, array: Array | Placement, varying: bool) -> int:
        self.arrays.append(array if isinstance(array, Placement) else np.asarray(array))
        self.varying.append(varying)
        return len(self.arrays) - 1


def _environment() -> dict[str, str]:
    return {
        "confser": sys.modules["confser"].__version__,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "system": sys.platform,
        "machine": platform.machine(),
    }


def decode(packed: bytes | memoryview, block_sizes: Sequence[int]) -> Manifest:
    """Raises ValueError, or another built-in error, if the manifest is malformed."""
    content = unpack(packed)
    shards = decode_shards(*content["shards"]) if "shards" in content else None
    if shards:
        block_sizes = [*block_sizes, *shards.sizes]
        if len(shards.varying) != len(content["arrays"]):
            raise ValueError("its list of shards is for other arrays")
    placements = [_placement(block_sizes, *fields) for fields in content["arrays"]]
    metrics = {name: float(value) for name, value in content["metrics"].items()}
    decoder = _Decoder(placements, 0)
    root = decoder.node(content["tree"], 0)

    def seen_by(rank: int | None) -> Node:
        return _Decoder(placements, rank).node(content["tree"], 0)

    return Manifest(root, metrics, dict(content["environment"]), shards, decoder.ranks, seen_by)


def _placement(
    sizes: Sequence[int], block: int, offset: int, dtype: str, shape: Any, strides: Any
) -> Placement:
    placement = Placement(block, offset, dtype_named(dtype), shape, strides)
    if set(map(type, (block, offset, *shape, *(strides or ())))) != {int} or min((block, 0, *shape)) < 0:
        raise ValueError(f"an array has the shape {shape}")
    low, high = placement.bounds
    if low < 0 or high > sizes[block]:
        raise ValueError(f"an array of shape {shape} is larger than the bytes that the file has for it")
    return placement


class _Decoder:
    def __init__(self, placements: Sequence[Placement], rank: int | None) -> None:
        self._placements, self._rank = placements, rank
        self.ranks = 0
        self._objects: list[tuple[Node, int]] = []
        self._count = self._repeated = 0

    def node(self, encoded: Any, depth: int) -> Node:
        self._count += 1
        if depth > MAX_DEPTH or self._repeated > _MAX_REPEATED_NODES:
            raise ValueError(f"the tree nests over {MAX_DEPTH} deep, or repeats itself too often")
        if type(encoded) is not tuple:
            return Node("value", encoded)
        count_before = self._count
        match encoded:
            case "array", index:
                return Node("array", self._placements[index])
            case "views", bytes(packed), indices:
                table = unpack_table(packed)
                buffers = {name: self._placements[index] for name, index in indices.items()}
                if not buffers_fit(table.lengths, buffers):
                    raise ValueError("slices do not lie within their flat buffers")
                return Node("views", (table, buffers))
            case "complex", float(real), float(imaginary):
                return Node("complex", complex(real, imaginary))
            case "scalar", dtype, bytes(data):
                return Node("scalar", np.frombuffer(data, dtype_named(dtype))[0])
            case "values", tuple(values):
                return Node("values", values)
            case "config", bytes(packed):
                unpack(packed)
                return Node("config", packed)
            case "ranks", tuple(each):
                return self._own([self.node(child, depth + 1) for child in each])
            case "same", index:
                node, weight = self._objects[index]
                self._count += weight
                self._repeated += weight
                return node
            case "adapted", str(name), state:
                node = Node("adapted", (name, self.node(state, depth + 1)))
            case kind, value, keys, children if kind in CONTAINERS or kind == "object":
                if kind == "object":
                    unpack(value)
                pairs = zip(keys if kind in _KEYED else range(len(children)), children, strict=True)
                node = Node(kind, value, {key: self.node(child, depth + 1) for key, child in pairs})
            case _:
                raise ValueError(f"unknown kind of node {encoded[0]!r}")
        if node.kind not in CONTAINERS:
            self._objects.append((node, self._count - count_before))
        return node

    def _own(self, each: list[Node]) -> Node:
        if self.ranks not in (0, len(each)):
            raise ValueError("its values are of different numbers of ranks")
        self.ranks = len(each)
        if self._rank is None:
            return Node("ranks", None, {rank_key(rank): node for rank, node in enumerate(each)})
        for _, node in walk(each[self._rank], slices=False):
            node.own = True
        return each[self._rank]
