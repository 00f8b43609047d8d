"""Picks parts of a tree by patterns over their paths."""

import re
from collections.abc import Iterable
from fnmatch import translate

from confser.checkpoint.nodes import Node, children_of, join, unwrap
from confser.errors import CheckpointError


def select(root: Node, only: str | Iterable[str]) -> Node:
    """The tree cut down to what the patterns match. Each must match something."""
    patterns = {text: _compile(text) for text in ([only] if isinstance(only, str) else only)}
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
