"""Picks parts of a tree by patterns over their paths."""

import re
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import translate
from typing import Any

from confser.checkpoint.adapters import Peers
from confser.checkpoint.nodes import (
    CONTAINERS,
    Node,
    check_depth,
    children_of,
    classify,
    items_of,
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
        self.patterns = {text: _compile(text) for text in texts}
        self._stems = [re.split(r"[*?\[]", text)[0] for text in texts]

    def matches(self, path: str) -> bool:
        return any(pattern.match(path) for pattern in self.patterns.values())

    def within(self, value: Any, path: str, peers: Peers, depth: int) -> Iterator[str]:
        """The outermost paths that match in a live value, which is entered only if some could."""
        check_depth(depth, path)
        if self.matches(path):
            yield path
        elif any(stem.startswith(f"{path}/") or f"{path}/".startswith(stem) for stem in self._stems):
            for key, child in _live_children(value, peers).items():
                yield from self.within(child, join(path, key), peers, depth + 1)


def _live_children(value: Any, peers: Peers) -> Mapping[Any, Any]:
    kind, adapter = classify(value)
    if adapter:
        return _live_children(adapter.get_state(value, peers), peers)
    if kind == "object":
        return dict(value.get_state())
    if kind == "sharded":
        return {name if slot is None else join(name, slot): None for name, slot, *_ in value.rows()}
    return items_of(value, kind) if kind in (*CONTAINERS, "views") else {}


def select(root: Node, only: str | Iterable[str]) -> Node:
    """The tree cut down to what the patterns match. Each must match something."""
    patterns = Selection(only).patterns
    unused = set(patterns)

    def prune(node: Node, path: str) -> Node | None:
        matching = {text for text, pattern in patterns.items() if path and pattern.match(path)}
        unused.difference_update(matching)
        if matching and not unused:
            return node
        node_itself = unwrap(node)
        children = {} if node_itself.kind == "values" else children_of(node_itself)
        kept = {key: part for key, child in children.items() if (part := prune(child, join(path, key)))}
        if matching:
            return node
        return (
            Node("part", node_itself.value if node_itself.kind == "object" else None, kept) if kept else None
        )

    selected = prune(root, "")
    if unused or selected is None:
        top = list(children_of(root))[:20]
        raise CheckpointError(f"no path matches {sorted(unused)}; the top level holds {top}")
    return selected


def _compile(text: str) -> re.Pattern[str]:
    # A path always matches itself, brackets and all. "dense0" also finds the key "dense0/weight".
    return re.compile(rf"{re.escape(text)}(/|\Z)|{translate(text)}|{translate(text + '/*')}")
