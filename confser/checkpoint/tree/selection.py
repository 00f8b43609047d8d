"""Picks parts of a tree by their paths."""

import re
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import translate
from typing import Any

from confser.checkpoint.arrays.sources import ArraySource
from confser.checkpoint.tree.adapters import Adapter, Peers
from confser.checkpoint.tree.kinds import (
    CONTAINERS,
    FLAT,
    OBJECT,
    TYPED_VALUE,
    VARYING,
    classify,
    items_of,
    plain_form,
    too_deep,
)
from confser.checkpoint.tree.nodes import (
    MAX_DEPTH,
    Branch,
    DictNode,
    Node,
    ObjectNode,
    Selected,
    Values,
    by_path,
    children_of,
    join,
    unwrap,
)
from confser.errors import CheckpointError


class Selection:
    """Patterns over paths."""

    def __init__(self, only: str | Iterable[str]) -> None:
        texts = list(only) if isinstance(only, Iterable) and not isinstance(only, str) else [only]
        if not all(isinstance(text, str) for text in texts):
            raise CheckpointError(f"only= takes patterns such as 'model/*', not {only!r}")
        self._patterns = {text: _compile(text) for text in texts}
        self._stems = [re.split(r"[*?\[]", text)[0] for text in texts]

    @property
    def edited(self) -> Iterable[str]:
        """The paths of the modules whose weights `select` has changed."""
        return ()

    def matches(self, path: str) -> bool:
        return any(pattern.match(path) for pattern in self._patterns.values())

    def reaches(self, path: str) -> bool:
        """Whether anything at or below the path may match."""
        return self.matches(path) or self._may_match_below(path)

    def within(self, value: Any, path: str, peers: Peers, depth: int) -> Iterator[str]:
        """The outermost paths that match in a live value."""
        if depth > MAX_DEPTH:
            raise too_deep(path)
        if self.matches(path):
            yield path
        elif self._may_match_below(path):
            for key, child in _live_children(value, peers).items():
                yield from self.within(child, join(path, key), peers, depth + 1)

    def select(self, root: Node) -> Node:
        """The tree cut down to what the patterns match. Each must match something."""
        unused = set(self._patterns)

        def prune(node: Node, path: str) -> "Node | None":
            matching = {text for text, pattern in self._patterns.items() if path and pattern.match(path)}
            unused.difference_update(matching)
            if matching and not unused:
                return node
            state = unwrap(node)
            kept = {}
            if not _is_list_of_primitives(state) and self._may_match_below(path):
                pruned = ((key, prune(child, join(path, key))) for key, child in children_of(state).items())
                kept = {key: part for key, part in pruned if part is not None}
            if matching:
                return node
            if not kept:
                return None
            parts = {key: getattr(part, "whole", part) for key, part in kept.items()}
            is_whole = isinstance(state, Branch) and parts == state.children
            return Selected(
                kept, state.packed if isinstance(state, ObjectNode) else None, node if is_whole else None
            )

        selected = prune(root, "")
        if unused or selected is None:
            raise CheckpointError(f"no path matches {sorted(unused)}; {_top_of(root)}")
        return selected

    def _may_match_below(self, path: str) -> bool:
        below = f"{path}/" if path else ""
        return any(stem.startswith(below) or below.startswith(stem) for stem in self._stems)


def node_at(root: Node, path: str) -> Node:
    """The node with exactly this path. Keys may have slashes of their own, so a path may end within some."""
    found = _find(root, path) if path else root
    if found is None and "~" in path:
        found = by_path(root, ArraySource).get(path)
    if found is None:
        raise MissingPathError(f"there is no {path!r}; {_top_of(root)}")
    return found


class MissingPathError(CheckpointError, KeyError):
    __str__ = CheckpointError.__str__


def _find(node: Node, path: str) -> "Node | None":
    below = {}
    for key, child in children_of(node).items():
        name = str(key)
        if name == path:
            return child
        if path.startswith(f"{name}/") and (found := _find(child, path[len(name) + 1 :])) is not None:
            return found
        if name.startswith(f"{path}/"):
            below[name[len(path) + 1 :]] = child
    return DictNode(below) if below else None


def _is_list_of_primitives(node: Node) -> bool:
    return isinstance(node, Values) and node.are_primitives


def _top_of(root: Node) -> str:
    return f"the top level holds {list(children_of(root))[:20]}"


def _live_children(value: Any, peers: Peers) -> Mapping[Any, Any]:
    kind = classify(value)
    if isinstance(kind, Adapter):
        return _live_children(kind.get_state(value, peers), peers)
    if kind is VARYING:
        return _live_children(value.value, peers)
    if kind is FLAT:
        rows = zip(value.table.names, value.table.slots, strict=True)
        return {name if slot is None else join(name, slot): None for name, slot in rows}
    if kind is TYPED_VALUE:
        return _live_children(plain_form(value)[1], peers)
    if kind is OBJECT:
        return dict(value.get_state())
    return items_of(value, kind) if kind in CONTAINERS else {}


def _compile(text: str) -> re.Pattern[str]:
    # A path always matches itself, brackets and all. "dense0" also finds the key "dense0/weight".
    return re.compile(rf"{re.escape(text)}(/|\Z)|{translate(text)}|{translate(text + '/*')}")
