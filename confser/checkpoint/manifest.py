"""The manifest: a checkpoint's whole tree, but for the bytes of its arrays. See docs/format.md."""

import platform
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from confser.checkpoint.dtypes import dtype_name, dtype_named
from confser.checkpoint.flat import unpack_table
from confser.checkpoint.memory import Array, Placement
from confser.checkpoint.nodes import CONTAINERS, MAX_DEPTH, Node, buffers_fit, join
from confser.checkpoint.packing import pack, unpack

# References to objects could otherwise make a small file stand for a tree that nobody can walk.
_MAX_REPEATED_NODES = 10_000_000
_KEYED = ("dict", "namedtuple", "object")


@dataclass(frozen=True)
class Manifest:
    root: Node
    metrics: dict[str, float]
    environment: dict[str, str]


class Encoder:
    """Turns nodes into plain data, setting their arrays aside."""

    def __init__(self, root: Node) -> None:
        self.arrays: list[Array] = []
        self.varying: list[bool] = []
        self.named_arrays: list[tuple[str, int]] = []
        self.named_views: list[tuple[str, bytes, dict[str, int]]] = []
        self._objects: dict[Node, int] = {}
        self._tree = self._encode(root, "", varying=False)

    def manifest(self, placements: Sequence[Placement], metrics: Mapping[str, float]) -> bytes:
        arrays = [(at.block, at.offset, dtype_name(at.dtype), at.shape, at.strides) for at in placements]
        return pack({"tree": self._tree, "arrays": arrays, "metrics": metrics, "environment": _environment()})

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

    def _set_aside(self, array: Array, varying: bool) -> int:
        self.arrays.append(np.asarray(array))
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
    placements = [_placement(block_sizes, *fields) for fields in content["arrays"]]
    metrics = {name: float(value) for name, value in content["metrics"].items()}
    return Manifest(_Decoder(placements).node(content["tree"], 0), metrics, dict(content["environment"]))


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
    def __init__(self, placements: Sequence[Placement]) -> None:
        self._placements = placements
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
