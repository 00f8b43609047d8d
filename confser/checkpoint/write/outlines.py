"""What a rank tells rank 0 about its tree, so that nothing is written twice and nothing is lost.

The skeleton is the tree without its values. Most ranks have the same, and only one of them sends it.
"""

import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from confser.checkpoint.arrays.aliases import find_views
from confser.checkpoint.arrays.boxed import Boxed, is_spread
from confser.checkpoint.arrays.copying import all_bytes
from confser.checkpoint.arrays.sources import ArraySource
from confser.checkpoint.format.encoding import encode_plain
from confser.checkpoint.format.header import digest
from confser.checkpoint.storage.packing import pack
from confser.checkpoint.tree.nodes import (
    NOTES,
    Adapted,
    Branch,
    Flat,
    Leaf,
    NamedTupleNode,
    Node,
    ObjectNode,
    Values,
    arrays_in,
    walk,
)
from confser.dtypes import dtype_name

# The kinds of entries in a skeleton, beside the names of the classes of nodes.
WHOLE, PRIVATE, SPREAD, REPLICATED = "whole", "private", "spread", "replicated"
_MARK_BYTES = 8
_NO_MARK = bytes(_MARK_BYTES)


class OutlineEntry(NamedTuple):
    kind: str
    label: Any
    """Of a whole value: its size, and the entry in whose memory it lies. Of a spread array: its type."""
    keys: tuple[Any, ...] = ()
    children: tuple[int, ...] = ()


class Contents(NamedTuple):
    """Columns are compressed, and have an item for each entry."""

    marks: bytes
    """Digests of the values that other ranks may hold too."""
    holdings: bytes
    """For a spread array, the number of its item of `boxes`."""
    boxes: Any


class Outline:
    """Entries come after their children, so the root's is the last. A node that occurs twice has one."""

    def __init__(self, root: Node, private: frozenset[str]) -> None:
        self.nodes: list[Node] = []
        self._entries: list[OutlineEntry] = []
        self._numbers: dict[Node, int] = {}
        self._private = private
        self._add(root)
        self._note_owners()
        self.skeleton = pack(self._entries)

    def contents(self) -> Contents:
        marks, holdings = [], np.zeros(len(self.nodes), "<u4")
        boxes: dict[Any, int] = {}
        for number, (node, entry) in enumerate(zip(self.nodes, self._entries, strict=True)):
            if isinstance(node, Boxed) and entry.kind == SPREAD:
                holdings[number] = boxes.setdefault(tuple(node.boxes), len(boxes))
            is_compared = entry.kind == WHOLE or (entry.kind == SPREAD and getattr(node, "repeated", False))
            marks.append(digest(_content(node))[:_MARK_BYTES] if is_compared else _NO_MARK)
        return Contents(zlib.compress(b"".join(marks), 1), zlib.compress(holdings.tobytes(), 1), list(boxes))

    def _add(self, node: Node) -> int:
        if node not in self._numbers:
            self._entries.append(self._entry(node))
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return self._numbers[node]

    def _entry(self, node: Node) -> OutlineEntry:
        if isinstance(node, ArraySource):
            if not is_spread(node):
                return OutlineEntry(WHOLE, (node.nbytes, None))
            device = node.device.partition(":")[0]
            return OutlineEntry(
                SPREAD, (dtype_name(node.dtype), node.shape, node.adapter, device, node.varying)
            )
        if isinstance(node, Adapted):
            if node.adapter in self._private and not any(map(is_spread, arrays_in(node))):
                return OutlineEntry(PRIVATE, (0, None))
            return OutlineEntry(type(node).__name__, node.adapter, (), (self._add(node.state),))
        if isinstance(node, Flat) or (isinstance(node, ObjectNode) and node.replicated):
            arrays = arrays_in(node)
            if spread := tuple(map(self._add, filter(is_spread, arrays))):
                return OutlineEntry(REPLICATED, digest(_content(node, with_arrays=False)), (), spread)
            return OutlineEntry(
                WHOLE, (sum(each.nbytes for each in arrays) if isinstance(node, Flat) else 0, None)
            )
        if isinstance(node, Branch):
            label = node.name if isinstance(node, NamedTupleNode) else getattr(node, "packed", None)
            children = tuple(map(self._add, node.children.values()))
            return OutlineEntry(type(node).__name__, label, tuple(node.children), children)
        return OutlineEntry(WHOLE, (0, None))

    def _note_owners(self) -> None:
        """Views of the same memory stay so only if they are written to one file."""
        arrays = [node for node in self.nodes if isinstance(node, ArraySource) and not is_spread(node)]
        for view, owner in find_views(arrays).items():
            label = arrays[owner].nbytes, self._numbers[arrays[owner]]
            self._entries[self._numbers[arrays[view]]] = OutlineEntry(WHOLE, label)


def content_digest(root: Node) -> bytes:
    """Equal for trees with the same values, wherever those lie."""
    nodes = ((path, node) for path, node in walk(root, slices=False) if NOTES not in path.split("/"))
    return digest(part for path, node in nodes for part in (pack(path), digest(_content(node))))


def _content(node: Node, *, with_arrays: bool = True) -> Iterator[Any]:
    """Of a node without its children."""
    if isinstance(node, ArraySource):
        yield pack([dtype_name(node.dtype), node.shape, node.adapter])
        pieces = [piece for _, piece in node.pieces] if isinstance(node, Boxed) and node.ranks else [node]
        for piece in pieces:
            yield from all_bytes(piece)
    elif isinstance(node, Flat):
        yield node.table.packed
        for buffer in node.buffers.values() if with_arrays else ():
            yield from _content(buffer)
    elif isinstance(node, Leaf | Values):
        yield pack(["value", encode_plain(node)])
    else:
        yield pack([type(node).__name__, getattr(node, "packed", None)])
