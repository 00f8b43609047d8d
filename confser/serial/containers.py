"""Fields that are made of other fields."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import repeat
from typing import Any

import numpy as np
from marshmallow import ValidationError

from confser.serial.fields import (
    ANY_CONFIG,
    BOOLEAN,
    BYTES,
    FLOAT,
    INTEGER,
    NULL,
    TEXT,
    Array,
    Field,
    Integer,
    Loader,
    Nested,
)
from confser.serial.problems import Unreadable, mismatch
from confser.serial.tree import is_tagged
from confser.serial.validators import apply_validator
from confser.serial.values import TAG, FrozenMap, IntKeyedMap, Record

INTEGER_KEY = "-?[0-9]{1,2500}"


def _read_items(fields: Iterable[Field], values: Iterable[Any], loader: Loader | None) -> tuple[Any, ...]:
    items = []
    errors = {}
    for index, (field, value) in enumerate(zip(fields, values, strict=False)):
        try:
            items.append(field.read(value, loader))
        except ValidationError as error:
            errors[index] = error.messages
    if errors:
        raise ValidationError(errors)
    return tuple(items)


def _is_sequence(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        # An empty array can claim any number of rows.
        return value.ndim == 1 or (value.ndim > 1 and value.size > 0)
    return isinstance(value, list | tuple | range)


class Items(Field):
    expected = "a list"
    takes = (list, tuple, range, np.ndarray)

    def __init__(self, item: Field) -> None:
        super().__init__()
        self.item = item

    def read(self, value: Any, loader: Loader | None) -> tuple[Any, ...]:
        if not _is_sequence(value):
            raise mismatch(value, self.expected)
        return _read_items(repeat(self.item), value, loader)


class FixedItems(Field):
    takes = Items.takes

    def __init__(self, items: Sequence[Field]) -> None:
        super().__init__()
        self.items = items
        self.expected = f"a list of {len(items)}"

    def read(self, value: Any, loader: Loader | None) -> tuple[Any, ...]:
        if not _is_sequence(value) or len(value) != len(self.items):
            raise mismatch(value, self.expected)
        return _read_items(self.items, value, loader)


class Entries(Field):
    expected = "a mapping"
    takes = (dict, Mapping)

    def __init__(self, key: Field, item: Field) -> None:
        super().__init__()
        self.key = key
        self.item = item
        self.integer_keys = isinstance(unchecked(key), Integer)

    def read(self, value: Any, loader: Loader | None) -> FrozenMap:
        if not isinstance(value, Mapping) or (loader is not None and is_tagged(value)):
            raise mismatch(value, self.expected)
        entries = {}
        errors = {}
        for given_key, item in value.items():
            try:
                key = self._read_key(given_key, loader)
                if key in entries:
                    raise ValidationError("this key is given more than once")
                entries[key] = self.item.read(item, loader)
            except ValidationError as error:
                errors[given_key] = error.messages
        if errors:
            raise ValidationError(errors)
        return IntKeyedMap(entries) if self.integer_keys else FrozenMap(entries)

    def _read_key(self, key: Any, loader: Loader | None) -> Any:
        if self.integer_keys and isinstance(key, str) and re.fullmatch(INTEGER_KEY, key):
            key = int(key)
        try:
            key = self.key.read(key, loader)
        except ValidationError as error:
            raise ValidationError(f"the key {error}") from None
        if not _is_plain_key(key):
            raise mismatch(key, "usable as a key")
        return key


def _is_plain_key(key: Any) -> bool:
    if isinstance(key, tuple):
        return all(map(_is_plain_key, key))
    return not isinstance(key, Record | Mapping | np.ndarray)


class Union(Field):
    """The first member that accepts the value. Those that `take` its type as it is come first."""

    def __init__(self, members: Sequence[Field], expected: str = "") -> None:
        super().__init__()
        self.members = members
        self.expected = expected or " or ".join(dict.fromkeys(member.expected for member in members))
        self.takes = tuple(kind for member in members for kind in member.takes)

    def read(self, value: Any, loader: Loader | None) -> Any:
        errors = []
        for member in self.members:
            if isinstance(value, member.takes):
                try:
                    return member.read(value, loader)
                except ValidationError as error:
                    errors.append((member, error))
        if not errors:
            for member in self.members:
                with suppress(ValidationError):
                    return member.read(value, loader)
        if len(errors) > 1 and isinstance(value, dict):
            is_config = loader is not None and is_tagged(value)
            errors = [pair for pair in errors if isinstance(unchecked(pair[0]), Nested) == is_config]
        # A member that got inside the value has more to say than one that refused it whole.
        inside = [error for _, error in errors if isinstance(error.messages, dict)]
        if inside or len(errors) == 1:
            raise inside[0] if inside else errors[0][1]
        raise mismatch(value, self.expected)


class PlainData(Union):
    """A field annotated `Any`: whatever can be written without an annotation to explain it."""

    def __init__(self) -> None:
        super().__init__(
            [], "plain data (None, a number, text, bytes, an array, a config, a list or a mapping)"
        )
        self.takes = (object,)
        scalars = [NULL, BOOLEAN, INTEGER, FLOAT, TEXT, BYTES]
        self.members = [*scalars, ANY_CONFIG, Entries(self, self), Items(self)]
        self.array = Array()

    def read(self, value: Any, loader: Loader | None) -> Any:
        if isinstance(value, np.ndarray):
            return self.array.read(value, loader)
        return super().read(value, loader)


class Checked(Field):
    """A field with the validators of its `Annotated` type."""

    def __init__(self, inner: Field, checks: Sequence[Callable[[Any], Any]], description: str) -> None:
        super().__init__()
        self.inner = inner
        self.checks = checks
        self.description = description
        self.expected, self.takes = inner.expected, inner.takes

    def read(self, value: Any, loader: Loader | None) -> Any:
        value = self.inner.read(value, loader)
        if value is not None:
            for check in self.checks:
                apply_validator(check, value)
        return value


def unchecked(field: Field) -> Field:
    return unchecked(field.inner) if isinstance(field, Checked) else field


class Document(Field):
    """The top of a document: a config, or lists and mappings of them."""

    def read(self, value: Any, loader: Loader | None) -> Any:
        if isinstance(value, list | tuple):
            return list(Items(self).read(value, loader))
        if isinstance(value, Mapping) and not (loader is not None and is_tagged(value)):
            nested = (Record, Mapping, list, tuple, Unreadable)
            if loader is None or all(isinstance(item, nested) for item in value.values()):
                return dict(Entries(PLAIN_DATA, self).read(value, loader))
            raise mismatch(value, f'a config, which has a "{TAG}" key, nor a mapping of configs')
        return ANY_CONFIG.read(value, loader)


PLAIN_DATA = PlainData()
DOCUMENT = Document()
