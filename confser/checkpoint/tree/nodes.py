"""A tree of live values, or the content of a file, as nodes. An array's node is its `ArraySource`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from confser.checkpoint.arrays.flat import SliceTable, slice_of
from confser.checkpoint.arrays.sources import Array, ArraySource
from confser.checkpoint.arrays.strided import Strided, in_host

MAX_DEPTH = 100
PRIMITIVES = frozenset({type(None), bool, int, float, str, bytes})
_NUMPY_NUMBERS = frozenset(np.dtype(code).type for code in "?bhilqBHILQefdFD")

TYPED = "@"
"""Before the tag of an everyday or registered type, it makes the name of an `Adapted` node's adapter."""
STATE_DICT = "confser.StateDict"
"""The adapter's name for any object with `state_dict` and `load_state_dict`."""
NOTES = "@notes"
"""The key of what an adapter notes for a later restore. It is no state, and so makes no difference."""
ATTRIBUTES = "@attributes"
"""The key of an object's plain attributes. Format 1 lacks them, which makes no difference either."""
VERSIONS = "classes"
"""Among the notes, the key of the versions of a module's classes."""
PROGRAM = "program"
"""Among the notes of weights that name no class: the versions of the classes that they may belong to."""
RESHAPED = "reshaped"
"""Among the notes, the key of the paths of the modules whose own weights an edit has remade."""
KEPT = "confser.Kept"
"""The adapter's name for what stands in an edited tree where the target keeps its own value."""

Node: TypeAlias = "ArraySource | Leaf | Values | Flat | ConfigNode | Adapted | Branch"


@dataclass(slots=True, eq=False)
class Leaf:
    """A primitive, a complex number or a numpy scalar."""

    value: Any


@dataclass(slots=True, eq=False)
class Values:
    """A list of primitives, or of numpy's numbers of one type, kept whole because histories are long."""

    items: tuple[Any, ...]

    @property
    def are_primitives(self) -> bool:
        return not self.items or type(self.items[0]) in PRIMITIVES


def are_values(items: Iterable[Any]) -> bool:
    """Whether `Values` can hold them."""
    types = set(map(type, items))
    return types <= PRIMITIVES or (len(types) == 1 and types <= _NUMPY_NUMBERS)


@dataclass(slots=True, eq=False)
class Flat:
    """Flat buffers with named slices."""

    table: SliceTable
    buffers: Mapping[str, ArraySource]


@dataclass(slots=True, eq=False)
class ConfigNode:
    packed: bytes


@dataclass(slots=True, eq=False)
class Adapted:
    """A foreign object. Its state stands in the tree where it does."""

    adapter: str
    state: Node


@dataclass(slots=True, eq=False)
class Branch:
    children: dict[Any, Node]


@dataclass(slots=True, eq=False)
class DictNode(Branch):
    pass


@dataclass(slots=True, eq=False)
class ListNode(Branch):
    pass


@dataclass(slots=True, eq=False)
class TupleNode(Branch):
    pass


@dataclass(slots=True, eq=False)
class NamedTupleNode(Branch):
    name: str


@dataclass(slots=True, eq=False)
class ObjectNode(Branch):
    """A `Stateful`: its state, and its blueprint, packed."""

    packed: bytes
    replicated: bool = False


@dataclass(slots=True, eq=False)
class PerRank(Branch):
    """A value of which each rank has its own, under `rank_key`. Ranks that have none are left out."""

    size: int

    def holders(self) -> list[int]:
        return [rank for rank in range(self.size) if rank_key(rank) in self.children]

    def of(self, rank: int) -> "Node":
        """That of the first holder, if the rank has none."""
        return self.children.get(rank_key(rank)) or next(iter(self.children.values()))


@dataclass(slots=True, eq=False)
class Divided(DictNode):
    """A mapping with the keys of all ranks, each of which had only some."""

    groups: Sequence[Sequence[int]]
    """For each set of keys that occurs, their positions among the children."""
    group_of: Sequence[int | None]
    """For each rank; None if it had no such mapping."""

    def keys_of(self, rank: int) -> list[Any]:
        keys, group = list(self.children), self.group_of[rank]
        return keys if group is None else [keys[at] for at in self.groups[group]]


@dataclass(slots=True, eq=False)
class Selected(Branch):
    """Some of a node's children, and its blueprint if it is an object."""

    packed: bytes | None = None
    whole: "Node | None" = None
    """The node itself, if nothing of it was left out."""


_NOUNS = {
    Leaf: "a value",
    Values: "a list",
    ListNode: "a list",
    TupleNode: "a tuple",
    NamedTupleNode: "a named tuple",
    ConfigNode: "a config",
    ObjectNode: "an object",
}


def noun(node: Node) -> str:
    """What a message calls the node. Nodes with the same noun can be compared."""
    node = unwrap(node)
    return "an array" if isinstance(node, ArraySource) else _NOUNS.get(type(node), "a mapping")


def adapted(adapter: str, state: Node) -> Node:
    """An object that is just an array stays one, so that thousands of tensors cost no more nodes."""
    if isinstance(state, ArraySource) and state.adapter is None:
        state = copy(state)
        state.adapter = adapter
        return state
    return Adapted(adapter, state)


def kept(*, is_optional: bool = False) -> Node:
    """An optional one is for state, which the target need not have for every weight."""
    return Adapted(KEPT, Leaf(is_optional))


def rank_key(rank: int) -> str:
    return f"@rank{rank}"


def join(path: str, key: Any) -> str:
    return f"{path}/{key}" if path else str(key)


def place(path: str) -> str:
    """A path for a message, with any control character made harmless."""
    return repr(path) if path else "the root"


def places(paths: Sequence[str], most: int = 12) -> str:
    """Several, cut short where there are many."""
    more = f" and {len(paths) - most:,} more" if len(paths) > most else ""
    return ", ".join(map(place, paths[:most])) + more


def distinct(paths: Sequence[str]) -> Sequence[str]:
    """The keys 1 and "1" spell the same path. Later ones get "~2", "~3" and so on."""
    taken = set(paths)
    if len(taken) == len(paths):
        return paths
    seen: Counter[str] = Counter()
    result = []
    for path in paths:
        seen[path] += 1
        while seen[path] > 1 and f"{path}~{seen[path]}" in taken:
            seen[path] += 1
        result.append(path if seen[path] == 1 else f"{path}~{seen[path]}")
    return result


def unwrap(node: Node) -> Node:
    while type(node) is Adapted:
        node = node.state
    return node


def children_of(node: Node) -> Mapping[Any, Node]:
    """A node's children, spelling out those that are kept whole: slices, and lists of primitives."""
    node = unwrap(node)
    if isinstance(node, Branch):
        return node.children
    if isinstance(node, Values):
        return dict(enumerate(map(Leaf, node.items)))
    children: dict[str, Node] = {}
    if isinstance(node, Flat):
        for name, slot, dtype, offset, shape, order in zip(*node.table.columns, strict=True):
            array = slice_of(node.buffers[dtype], offset, shape, order)
            if slot is None:
                children[name] = array
            elif isinstance(slots := children.get(name), DictNode):
                slots.children[slot] = array
            else:
                children[name] = DictNode({slot: array})
    return children


def walk(node: Node, path: str = "", *, slices: bool = True) -> Iterator[tuple[str, Node]]:
    """Every node with its path, parents first. Without `slices`, it does not enter flat buffers."""
    node = unwrap(node)
    yield path, node
    if isinstance(node, Branch) or (slices and isinstance(node, Flat)):
        for key, child in children_of(node).items():
            yield from walk(child, join(path, key), slices=slices)


def by_path(root: Node, kinds: Any, *, slices: bool = True) -> dict[str, Any]:
    """The nodes of some kinds, each under a path of its own."""
    found = [pair for pair in walk(root, slices=slices) if isinstance(pair[1], kinds)]
    return dict(zip(distinct([path for path, _ in found]), (node for _, node in found), strict=True))


def arrays_in(root: Node) -> list[ArraySource]:
    """Each array and flat buffer, once."""
    found: dict[Any, None] = {}
    seen, waiting = set(), [root]
    while waiting:
        node = waiting.pop()
        if isinstance(node, Branch):
            if set(map(type, node.children.values())) == {Strided}:
                found |= dict.fromkeys(node.children.values())
            elif node not in seen:
                seen.add(node)
                waiting += reversed(node.children.values())
        elif type(node) is Adapted:
            waiting.append(node.state)
        elif type(node) is Flat:
            found |= dict.fromkeys(node.buffers.values())
        elif type(node) not in (Leaf, Values, ConfigNode):
            found[node] = None
    return list(found)


def rebuilt(
    root: Node, change: Callable[[Node], "Node | None"], known: dict[Node, Node] | None = None
) -> Node:
    """A tree in which `change` has replaced some nodes, the outermost first. What was shared stays so."""
    made = {} if known is None else known

    def visit(node: Node) -> Any:
        if node not in made:
            if (new := change(node)) is not None:
                made[node] = new
            elif isinstance(node, Branch):
                made[node] = copy(node)
                made[node].children = {key: visit(child) for key, child in node.children.items()}  # type: ignore[union-attr]
            elif isinstance(node, Adapted):
                made[node] = replace(node, state=visit(node.state))
            elif isinstance(node, Flat):
                made[node] = Flat(node.table, {key: visit(buffer) for key, buffer in node.buffers.items()})
            else:
                return node
        return made[node]

    return visit(root)  # type: ignore[no-any-return]


def with_values(root: Node, sources: Sequence[ArraySource], values: Sequence[Array]) -> Node:
    """The tree with these values in place of those arrays."""
    replacements: dict[Node, Node] = {}
    for source, array in zip(sources, values, strict=True):
        replacements[source] = new = in_host(array)
        new.adapter, new.device, new.varying = source.adapter, source.device, source.varying
    return rebuilt(root, replacements.get)
