"""Values to and from trees that both JSON and msgpack hold exactly.

A value that either format would lose is wrapped in a mapping with one key, such as {"@float": "nan"}.
"""

import base64
import math
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

import numpy as np
from marshmallow import ValidationError

from confser.errors import ConfigError
from confser.serial.arrays import array_from_tree, array_to_tree
from confser.serial.problems import Unreadable, mismatch, show
from confser.serial.values import TAG, IntKeyedMap, Record, children

MAX_DEPTH = 100
TOO_DEEP = f"the config is nested more than {MAX_DEPTH} levels deep"
NON_FINITE = ("nan", "inf", "-inf")

_SCALARS = frozenset({str, int, float, bool, type(None)})


class Untagged(dict[Any, Any]):
    """A mapping that was written as pairs. It is data, even if one of its keys is "@class"."""


def is_tagged(value: Any) -> bool:
    return type(value) is dict and TAG in value


def unregistered(cls: type) -> ValidationError:
    name = cls.__name__
    return ValidationError(
        f'{name} is not registered; decorate it with @confser.register("yourproject.{name}")'
    )


def encode(value: Any, depth: int = 0) -> Any:
    """The tree of a value that a field has accepted."""
    kind = type(value)
    if kind is str or kind is bool or value is None:
        return value
    if kind is float:
        return value if math.isfinite(value) else {"@float": str(value)}
    if kind is int:
        return value if -(2**63) <= value < 2**64 else {"@int": str(value)}
    if isinstance(value, Record | tuple | list | Mapping):
        return _encode_container(value, depth + 1)
    if isinstance(value, Enum):
        return encode(value.value, depth)
    if isinstance(value, np.generic):
        return encode(value.item(), depth)
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, np.ndarray):
        return {"@array": array_to_tree(value)}
    if isinstance(value, bytes):
        return {"@bytes": base64.b64encode(value).decode()}
    raise ConfigError(f"{show(value)} cannot be written")


def _encode_container(value: Any, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ConfigError(TOO_DEEP)
    if isinstance(value, Record):
        if value._is_opaque:
            return {key: encode(item, depth) for key, item in children(value._values()["node"])}
        if value._header is None:
            raise ConfigError(str(unregistered(type(value))))
        tree = value._header.copy()
        for name in value._field_names:
            tree[name] = encode(value.__dict__[name], depth)
        return tree
    if isinstance(value, tuple | list):
        return [encode(item, depth) for item in value]
    if isinstance(value, IntKeyedMap):
        return {str(key): encode(item, depth) for key, item in value.items()}
    pairs = [[encode(key, depth), encode(item, depth)] for key, item in value.items()]
    if all(isinstance(key, str) and not key.startswith("@") for key, _ in pairs):
        return dict(pairs)
    return {"@map": pairs}


def decode(tree: Any, depth: int = 0) -> Any:
    """A copy of a tree with its wrapped values unwrapped. Configs stay dicts, for migrations to work on."""
    if not isinstance(tree, dict | list | tuple | Mapping):
        return tree
    is_mapping = not isinstance(tree, list | tuple)
    if is_mapping and len(tree) == 1:
        ((key, content),) = tree.items()  # type: ignore[union-attr]
        if key in _UNWRAP:
            return _unwrap(key, content)
    depth += 1
    if depth > MAX_DEPTH:
        raise ConfigError(TOO_DEEP)
    if isinstance(tree, list | tuple):
        return [item if type(item) in _SCALARS else decode(item, depth) for item in tree]
    if len(tree) == 1 and "@map" in tree:
        return _decode_pairs(tree["@map"], depth)
    return {key: item if type(item) in _SCALARS else decode(item, depth) for key, item in tree.items()}


def from_pairs(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """A dict in which a repeated key is marked, where a parser would let the last one win."""
    entries = dict(pairs)
    if len(entries) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                entries[key] = Unreadable("this key is given more than once")
            seen.add(key)
    return entries


def _decode_pairs(pairs: Any, depth: int) -> Any:
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        return Unreadable("@map must hold a list of [key, value] pairs")
    decoded = [(_as_key(decode(key, depth)), decode(item, depth)) for key, item in pairs]
    try:
        return Untagged(from_pairs(decoded))
    except TypeError:
        return Unreadable("a key in @map is a mapping or an array")


def _as_key(value: Any) -> Any:
    return tuple(map(_as_key, value)) if isinstance(value, list) else value


def _unwrap(key: str, content: Any) -> Any:
    try:
        if key != "@array" and not isinstance(content, str):
            raise mismatch(content, "text")
        return _UNWRAP[key](content)
    except (ValueError, OverflowError, ValidationError) as error:
        return Unreadable(f"{key} is malformed: {error}")


def _non_finite(text: str) -> float:
    if text not in NON_FINITE:
        raise mismatch(text, f"one of {NON_FINITE}")
    return float(text)


_UNWRAP: dict[str, Callable[[Any], Any]] = {
    "@float": _non_finite,
    "@int": int,
    "@bytes": lambda text: base64.b64decode(text, validate=True),
    "@array": array_from_tree,
}
