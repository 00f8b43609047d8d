"""What each live value is to a checkpoint."""

from collections.abc import Iterator, Mapping
from enum import Enum, auto
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from confser.checkpoint.arrays.flat import FlatViews
from confser.checkpoint.arrays.ranks import Ranks
from confser.checkpoint.arrays.sharded import ShardedViews
from confser.checkpoint.arrays.sources import ArraySource
from confser.checkpoint.tree import generators
from confser.checkpoint.tree.adapters import Adapter, adapter_for, adapter_named, register_adapter
from confser.checkpoint.tree.nodes import (
    MAX_DEPTH,
    PRIMITIVES,
    STATE_DICT,
    TYPED,
    are_values,
    join,
    place,
)
from confser.checkpoint.tree.protocol import Stateful, Varying
from confser.errors import CheckpointError
from confser.serial import Config, is_config, to_plain
from confser.serial.everyday import converter_for

for _adapter in generators.ADAPTERS:
    register_adapter(_adapter)


class Kind(Enum):
    """What a live value is to a checkpoint, unless it has an adapter."""

    LEAF = auto()
    CONFIG = auto()
    ARRAY = auto()
    SOURCE = auto()
    FLAT = auto()
    OBJECT = auto()
    VARYING = auto()
    DICT = auto()
    LIST = auto()
    TUPLE = auto()
    NAMED_TUPLE = auto()
    TYPED_VALUE = auto()
    """Of an everyday type, such as a set or a dataclass, or of a registered one."""


# A global is found several times as fast as a member of an enum.
(
    LEAF,
    CONFIG,
    ARRAY,
    SOURCE,
    FLAT,
    OBJECT,
    VARYING,
    DICT,
    LIST,
    TUPLE,
    NAMED_TUPLE,
    TYPED_VALUE,
) = Kind
CONTAINERS = (DICT, LIST, TUPLE, NAMED_TUPLE)

_KIND_OF_TYPE = {
    **dict.fromkeys((*PRIMITIVES, complex), LEAF),
    np.ndarray: ARRAY,
    np.memmap: ARRAY,
    dict: DICT,
    list: LIST,
    tuple: TUPLE,
}
_KIND_OF_BASE = (
    (np.generic, LEAF),
    (ArraySource, SOURCE),
    (FlatViews, FLAT),
    (ShardedViews, FLAT),
    (Stateful, OBJECT),
    (Config, CONFIG),
    (Varying, VARYING),
)


def classify(value: Any) -> Kind | Adapter | None:
    """None if a checkpoint cannot hold the value."""
    if kind := _kind_of_class(type(value)) or adapter_for(value):  # type: ignore[arg-type]
        return kind
    if is_config(value):
        return CONFIG
    if (last := adapter_named(STATE_DICT)) and last.handles(value):
        return last
    if converter_for(type(value)):
        return TYPED_VALUE
    if isinstance(value, Mapping):
        return DICT
    if isinstance(value, tuple):
        return NAMED_TUPLE if hasattr(value, "_fields") else TUPLE
    return LIST if isinstance(value, list) else None


@lru_cache(maxsize=1024)
def _kind_of_class(cls: type) -> Kind | None:
    return _KIND_OF_TYPE.get(cls) or next(
        (kind for base, kind in _KIND_OF_BASE if issubclass(cls, base)), None
    )


def has_own_state(value: Any) -> bool:
    """Whether the value is an object that a restore fills, rather than plain data."""
    return (kind := classify(value)) is OBJECT or isinstance(kind, Adapter)


def plain_form(value: Any) -> tuple[str, Any]:
    """The adapter's name and the state of a typed value."""
    tag, plain = to_plain(value) or ("", None)
    return TYPED + tag, plain


def items_of(container: Any, kind: object) -> Mapping[Any, Any]:
    if kind is DICT:
        return container  # type: ignore[no-any-return]
    return dict(
        zip(container._fields, container, strict=True) if kind is NAMED_TUPLE else enumerate(container)
    )


def too_deep(path: str) -> CheckpointError:
    return CheckpointError(f"{place(path[:80])} nests over {MAX_DEPTH} deep; does the tree contain itself?")


def unsupported(value: Any, path: str) -> CheckpointError:
    return CheckpointError(
        f"{place(path)} is of type {type(value).__qualname__}, which a checkpoint cannot hold. Use arrays, "
        "numbers, text, containers and dataclasses; give the class state_dict and load_state_dict; or use "
        "confser.register_type on it, or confser.register on the config class that holds it"
    )


class TreePeers:
    """The adapted objects of a tree, looked for only if an adapter asks."""

    def __init__(self, tree: Any) -> None:
        self._tree = tree
        self.memo: dict[Any, Any] = {}

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self._found)

    @cached_property
    def _found(self) -> list[tuple[str, Any]]:
        return list(self._search(self._tree, "", 0))

    def _search(self, value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
        if depth > MAX_DEPTH:
            raise too_deep(path)
        kind = classify(value)
        if kind is VARYING or kind is OBJECT:
            yield from self._search(value.value if kind is VARYING else value.get_state(), path, depth + 1)
        elif kind in CONTAINERS and not (kind is LIST and are_values(value)):
            for key, child in items_of(value, kind).items():
                if type(child) not in PRIMITIVES:
                    yield from self._search(child, join(path, key), depth + 1)
        elif kind is TYPED_VALUE:
            yield from self._search(plain_form(value)[1], path, depth + 1)
        elif isinstance(kind, Adapter):
            yield path, value


def is_spanned(ranks: Ranks, tree: Any) -> bool:
    """Whether other ranks hold parts of an object in the tree, or among these `TreePeers`."""
    peers = tree if isinstance(tree, TreePeers) else TreePeers(tree)
    return ranks.size > 1 and any(ranks.spans(value) for _, value in peers)
