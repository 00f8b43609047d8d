"""The immutable values that configs are made of: how they compare and how they print."""

import dataclasses
import math
from collections import deque
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from confser.serial.everyday import converter_for, in_order, is_named
from confser.serial.layouts import SECRET_NAMES, NeverAdopted, layout_of, without_tokens

TAG = "@class"
VERSION = "@version"
# The tag and the version of each registered class. A subclass has its own, so is never saved as its parent.
HEADERS: dict[type, dict[str, Any]] = {}


class FrozenMap(Mapping[Any, Any]):
    """What a mapping field holds. It keeps the order of its keys and, like a dict, compares without it."""

    def __init__(self, entries: Mapping[Any, Any]) -> None:
        self._entries = dict(entries)

    def __getitem__(self, key: Any) -> Any:
        return self._entries[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __hash__(self) -> int:
        return hash(frozenset(self._entries))

    def __repr__(self) -> str:
        return (
            "{"
            + ", ".join(f"{as_code(key)}: {as_code(item)}" for key, item in without_tokens(self).items())
            + "}"
        )


class IntKeyedMap(FrozenMap):
    """A mapping whose field says that its keys are integers, so they can be written as plain text."""


class Verbatim(FrozenMap):
    """A wrapped value of an unknown type, or inside an opaque config, to be written back as it was read."""


class Record(NeverAdopted):
    """The half of `Config` that needs no schema: equality, hashing and printing."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    _field_names: ClassVar[tuple[str, ...]] = ()
    _is_opaque: ClassVar[bool] = False

    def _values(self) -> dict[str, Any]:
        return {name: self.__dict__[name] for name in self._field_names}

    def _public_values(self) -> dict[str, Any]:
        return {name: self.__dict__[name] for name in self._field_names if name not in SECRET_NAMES}

    @cached_property
    def _identity(self) -> tuple[Any, ...]:
        return tuple(map(identity, self._values().values()))

    @cached_property
    def _hash(self) -> int:
        return hash((type(self), self._identity))

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return self is other or self._identity == other._identity

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        arguments = [
            f"{name}={as_code(value)}"
            for name, value in self._public_values().items()
            if identity(value) != identity(self.__dataclass_fields__[name].default)
        ]
        return f"{type(self).__name__}({', '.join(arguments)})"


def identity(value: Any) -> tuple[Any, ...]:
    """A key that is equal for values that are written alike: NaN is NaN, but -0.0 is not 0.0, nor 1 True."""
    if isinstance(value, float | np.floating):
        return float, float(value).hex()
    if type(value) in (str, int, bool, type(None)) or isinstance(value, Record):
        return type(value), value
    if layout_of(type(value)) is not None:
        return type(value), frozenset((name, loose_identity(item)) for name, item in children(value))
    if isinstance(value, tuple | list):
        return tuple, tuple(map(identity, value))
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.shape, value.tobytes()
    if isinstance(value, Mapping):
        return Mapping, frozenset((identity(key), identity(item)) for key, item in value.items())
    if (converter := converter_for(type(value))) and is_named(converter):
        return converter.tag, identity(converter.dump(value))
    return type(value), value


def loose_identity(value: Any) -> tuple[Any, ...]:
    """An adopted class may hold 1 where it says `float`, and that is written as 1.0."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Enum) and isinstance(value, str | int):
        value = value.value
    if type(value) is int and abs(value) <= 2**53:
        return identity(float(value))
    if type(value) in (list, tuple, dict):
        return type(value), frozenset((key, loose_identity(item)) for key, item in children(value))
    return identity(value)


def as_code(value: Any) -> str:
    """Python source that a constructor takes for this value."""
    if isinstance(value, Enum):
        name = type(value).__name__
        return f"{name}.{value.name}" if str(value.name).isidentifier() else f"{name}({value.value!r})"
    if isinstance(value, np.generic):
        return as_code(value.item())
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if type(value) in (tuple, list):
        items = ", ".join(map(as_code, value))
        return f"({items},)" if len(value) == 1 else f"({items})"
    if isinstance(value, np.dtype):
        return repr(value.name)
    if isinstance(value, np.ndarray):
        if value.size == 0:
            return f"np.empty({value.shape}, dtype={value.dtype.name!r})"
        return f"np.array({as_code(value.tolist())}, dtype={value.dtype.name!r})"
    return repr(value)


def is_config(value: Any) -> bool:
    """Tell whether a value is a `Config` or an instance of a registered class.

    Examples:
        >>> cs.is_config(cs.Latest(3)), cs.is_config(cs.Latest), cs.is_config({"count": 3})
        (True, False, False)
    """
    return type(value) in HEADERS or isinstance(value, Record)


def is_record(value: Any) -> bool:
    """Whether this is a `Config`, or an instance of a class that could be adopted."""
    return isinstance(value, Record) or layout_of(type(value)) is not None


def values_of(record: Any) -> dict[str, Any]:
    """The fields of a record, secrets included."""
    layout = layout_of(type(record))
    return Record._values(record) if layout is None else layout.values(record)


def children(value: Any) -> Iterator[tuple[Any, Any]]:
    """The keys and values one level inside a config, a mapping, a sequence or a set. Secrets are left out."""
    if isinstance(value, Record):
        yield from value._public_values().items()
    elif (layout := layout_of(type(value))) is not None:
        yield from layout.public_values(value).items()
    elif isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, tuple | list | deque):
        yield from enumerate(value)
    elif isinstance(value, set | frozenset):
        yield from enumerate(in_order(value))
