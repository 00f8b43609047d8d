"""Values to and from trees that both JSON and msgpack hold exactly.

A value that either format would lose is wrapped in a mapping with one key, such as {"@float": "nan"}.
"""

import base64
import gc
import math
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

import numpy as np
from marshmallow import ValidationError

from confser.errors import ConfigError
from confser.serial import everyday
from confser.serial.arrays import array_from_tree, array_to_tree, read_array
from confser.serial.class_schemas import SCHEMAS
from confser.serial.layouts import without_tokens
from confser.serial.problems import MAX_DEPTH, TOO_DEEP, Unreadable, mismatch
from confser.serial.values import HEADERS, TAG, IntKeyedMap, Record, Verbatim, is_record

MAX_INTEGER_BITS = 8192
# Wraps a value that an adopted class holds against its annotation.
VALUE = "value"
NON_FINITE = ("nan", "inf", "-inf")

_SCALARS = frozenset({str, int, float, bool, type(None)})


class Untagged(dict[Any, Any]):
    """A mapping that was written as pairs. It is data, even if one of its keys is "@class"."""


def is_tagged(value: Any) -> bool:
    return type(value) is dict and TAG in value


def wrapper_tag(value: Any) -> str | None:
    """The tag of a wrapped value that `decode` leaves to the fields, such as {"@set": [1]}."""
    if type(value) is dict and len(value) == 1:
        (key,) = value
        if isinstance(key, str) and key[:1] == "@" and (key[1:] == VALUE or everyday.is_type_tag(key[1:])):
            return key[1:]
    return None


def unregistered(cls: type) -> ValidationError:
    name = cls.__name__
    call = f'confser.register("yourproject.{name}")'
    remedy = f"decorate it with @{call}" if issubclass(cls, Record) else f"call {call}({name})"
    return ValidationError(f"{name} is not registered; {remedy}")


def encode(value: Any, exact: bool = False) -> Any:
    """The tree of a value, with no annotation to go by.

    A `Config` holds every sequence as a tuple and knows its enums. With `exact`, neither is assumed.
    """
    kind = type(value)
    if kind is bool or value is None or (kind is str and (value.isascii() or _is_unicode(value))):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"@float": str(value)}
    if kind is int:
        if value.bit_length() > MAX_INTEGER_BITS:
            raise ValidationError(f"the integer has more than {MAX_INTEGER_BITS} bits")
        return value if -(2**63) <= value < 2**64 else {"@int": str(value)}
    if kind in HEADERS:
        return SCHEMAS[kind].write(value)
    if isinstance(value, Verbatim) or (isinstance(value, Record) and value._is_opaque):
        node = value if isinstance(value, Verbatim) else value._values()["node"]
        return {key: encode(item) for key, item in without_tokens(node).items()}
    converter = everyday.converter_for(kind)
    if converter is not None and (everyday.is_named(converter) or converter.tag == everyday.SECRET):
        return {f"@{converter.tag}": encode(converter.dump(value), exact=True)}
    if converter is not None and converter.tag == "omegaconf":
        return encode(converter.dump(value), exact)
    return _encode_other(value, exact)


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise mismatch(text, "valid Unicode") from None
    return True


def _encode_other(value: Any, exact: bool) -> Any:
    if isinstance(value, tuple | list):
        items = [encode(item, exact) for item in value]
        return {"@tuple": items} if exact and isinstance(value, tuple) else items
    if is_record(value):
        raise unregistered(type(value))
    if isinstance(value, Mapping):
        value = without_tokens(value)
        keys = list(map(str if isinstance(value, IntKeyedMap) else encode_key, value))
        return encode_mapping(keys, [encode(item, exact) for item in value.values()])
    if isinstance(value, Enum) and (not exact or value == value.value):
        return encode(value.value)
    if isinstance(value, np.ndarray):
        return {"@array": array_to_tree(read_array(value))}
    if isinstance(value, np.generic) and not isinstance(value.item(), np.generic):
        return encode(value.item(), exact)
    if isinstance(value, np.dtype) and not exact:
        return value.name
    if isinstance(value, bytes | bytearray):
        return {"@bytes": base64.b64encode(value).decode()}
    raise mismatch(value, f"a value that can be saved here{'' if callable(value) else _REMEDY}")


_REMEDY = "; annotate the field with its class, or see confser.register and confser.register_type"


def encode_key(key: Any) -> Any:
    if type(key) is tuple:
        return list(map(encode_key, key))
    tree = encode(key, exact=True)
    if wrapper_tag(tree) or is_record(key):
        raise mismatch(key, "usable as a key with no annotation")
    return tree


def encode_mapping(keys: list[Any], items: list[Any]) -> Any:
    if all(isinstance(key, str) and not key.startswith("@") for key in keys):
        return dict(zip(keys, items, strict=True))
    return {"@map": [[key, item] for key, item in zip(keys, items, strict=True)]}


def is_shallow(tree: Any) -> bool:
    """Whether a tree of lists and dicts is certainly within the limit of depth."""
    level, depth = [tree], 0
    while level and depth < MAX_DEPTH:
        # The contents of a whole level of containers, in one call.
        level, depth = gc.get_referents(*level), depth + 1
    return not level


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
