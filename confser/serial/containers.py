"""Fields that are made of other fields."""

import re
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np
from marshmallow import ValidationError

from confser.serial import everyday, omegaconf_nodes
from confser.serial.field_base import Field, Loader
from confser.serial.fields import Integer, Nested
from confser.serial.layouts import without_tokens
from confser.serial.problems import mismatch, show
from confser.serial.tree import decode, encode, encode_key, encode_mapping, is_tagged, wrapper_tag
from confser.serial.validators import apply_validator
from confser.serial.values import FrozenMap, IntKeyedMap, is_record

INTEGER_KEY = "-?[0-9]{1,2500}"
COLLECTIONS: dict[str, type] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


def each(function: Callable[..., Any], pairs: Iterable[tuple[Any, Any]], *loader: Any) -> list[Any]:
    """The function of each value, with the faults of all of them gathered under their keys."""
    results = []
    errors = {}
    for key, value in pairs:
        try:
            results.append(function(value, loader[0]) if loader else function(value))
        except ValidationError as error:
            errors[key] = error.messages
    if errors:
        raise ValidationError(errors)
    return results


def _is_sequence(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        # An empty array can claim any number of rows.
        return value.ndim == 1 or (value.ndim > 1 and value.size > 0)
    return isinstance(value, list | tuple | range)


class Items(Field):
    """A collection of `kind`. Unless it is frozen, one of another kind is wrapped, and comes back as that."""

    expected = "a list"
    takes: tuple[type, ...] = (list, tuple, range, np.ndarray)

    def __init__(self, item: Field, kind: type = tuple, frozen: bool = True) -> None:
        super().__init__()
        self.item = item
        self.parts = (item,)
        self.kind = kind
        self.frozen = frozen
        if kind is frozenset or not frozen:
            self.takes += (set, frozenset, deque) if frozen else (set, frozenset, deque, dict, Sequence)

    def read(self, value: Any, loader: Loader | None) -> Any:
        kind = self.kind
        if not self.frozen and loader is not None and (tag := wrapper_tag(value)) in COLLECTIONS:
            kind, value = COLLECTIONS[tag or ""], value[f"@{tag}"]
        if isinstance(value, set | frozenset | deque) and set in self.takes:
            value = list(value) if isinstance(value, deque) else everyday.in_order(value)
        if not (_is_sequence(value) or _is_list_node(value)):
            raise mismatch(value, self.expected)
        items = self._read_items(value, loader)
        try:
            return kind(items)
        except TypeError:
            raise mismatch(value, "a set, since its items cannot be hashed") from None

    def _read_items(self, value: Any, loader: Loader | None) -> list[Any]:
        return each(self.item.read, enumerate(value), loader)

    def write(self, value: Any) -> Any:
        kind = list if _is_list_node(value) else type(value)
        is_bounded = kind is deque and value.maxlen is not None
        if is_bounded or not (kind is self.kind or (not self.frozen and kind in COLLECTIONS.values())):
            raise mismatch(value, self.expected)
        items = self._write_items(everyday.in_order(value) if kind in (set, frozenset) else value)
        return items if kind is self.kind else {f"@{kind.__name__}": items}

    def _write_items(self, value: Any) -> list[Any]:
        return each(self.item.write, enumerate(value))


def _is_list_node(value: Any) -> bool:
    return omegaconf_nodes.is_node(value) and not isinstance(value, Mapping)


class FixedItems(Items):
    def __init__(self, items: Sequence[Field], frozen: bool = True) -> None:
        super().__init__(Field(), tuple, frozen)
        self.parts = self.items = items
        self.expected = f"a list of {len(items)}"

    def _pairs(self, value: Any) -> Iterable[tuple[int, tuple[Field, Any]]]:
        if len(value) != len(self.items):
            raise mismatch(value, self.expected)
        return enumerate(zip(self.items, value, strict=True))

    def _read_items(self, value: Any, loader: Loader | None) -> list[Any]:
        return each(lambda pair: pair[0].read(pair[1], loader), self._pairs(value))

    def _write_items(self, value: Any) -> list[Any]:
        return each(lambda pair: pair[0].write(pair[1]), self._pairs(value))


class Entries(Field):
    expected = "a mapping"
    takes = (dict, Mapping)

    def __init__(self, key: Field, item: Field, frozen: bool = True) -> None:
        super().__init__()
        self.key = key
        self.item = item
        self.parts = (key, item)
        self.integer_keys = isinstance(unchecked(key), Integer)
        self._kind = (IntKeyedMap if self.integer_keys else FrozenMap) if frozen else dict

    def read(self, value: Any, loader: Loader | None) -> Any:
        if not isinstance(value, Mapping) or (
            loader is not None and (is_tagged(value) or wrapper_tag(value))
        ):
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
        return self._kind(entries)

    def write(self, value: Any) -> Any:
        if not isinstance(value, Mapping):
            raise mismatch(value, self.expected)
        if omegaconf_nodes.is_node(value):
            value = omegaconf_nodes.dump(value)
        value = without_tokens(value)
        keys = each(self._write_key, ((key, key) for key in value))
        return encode_mapping(keys, each(self.item.write, value.items()))

    def _write_key(self, key: Any) -> Any:
        if self.key.takes == (object,):
            return encode_key(key)
        tree = self.key.write(key)
        return str(int(key)) if self.integer_keys else tree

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
    is_wrapped = not isinstance(key, Hashable) or isinstance(key, frozenset)
    return not (is_wrapped or is_record(key) or isinstance(key, Mapping))


class Union(Field):
    """The first member that accepts the value. Those that `take` its type as it is come first."""

    trial_reader: ClassVar[Callable[[], Loader]]
    """Set by `reader`, which is made of fields."""

    def __init__(self, members: Sequence[Field]) -> None:
        super().__init__()
        self.parts = self.members = members
        self.expected = " or ".join(dict.fromkeys(member.expected for member in members))
        self.takes = tuple(kind for member in members for kind in member.takes)

    def read(self, value: Any, loader: Loader | None) -> Any:
        return self._choose(value, loader)[1]

    def _choose(self, value: Any, loader: Loader | None) -> tuple[Field, Any]:
        errors = []
        for member in self.members:
            if isinstance(value, member.takes):
                try:
                    return member, member.read(value, loader)
                except ValidationError as error:
                    errors.append((member, error))
        if not errors:
            for member in self.members:
                with suppress(ValidationError):
                    return member, member.read(value, loader)
        if len(errors) > 1 and isinstance(value, dict) and not wrapper_tag(value):
            kind = Nested if loader is not None and is_tagged(value) else Entries
            errors = _preferring(Nested, _preferring(kind, errors))
        raise self._blame(value, errors)

    def _blame(self, value: Any, errors: list[tuple[Field, ValidationError]]) -> ValidationError:
        # A member that got inside the value has more to say than one that refused it whole.
        inside = [error for _, error in errors if isinstance(error.messages, dict)]
        if inside or len(errors) == 1:
            return inside[0] if inside else errors[0][1]
        return mismatch(value, self.expected)

    def write(self, value: Any) -> Any:
        errors = []
        for member in self.members:
            if isinstance(value, member.takes):
                try:
                    tree = member.write(value)
                except ValidationError as error:
                    errors.append((member, error))
                    continue
                if self._is_read_by(member, tree):
                    return tree
                is_named = everyday.is_named(everyday.converter_for(type(value)))
                if is_named and self._is_read_by(member, tree := encode(value)):
                    return tree
                reason = f"a file could not tell {show(value)} from the rest of its union"
                errors.insert(0, (member, ValidationError({None: [f"{reason}; register its class"]})))
        if not errors:
            held = self.read(value, None)
            if (
                isinstance(value, np.generic | int | float)
                and type(held) is not type(value)
                and held == value
            ):
                return self.write(held)
        raise self._blame(value, _preferring(Nested, errors) if is_record(value) else errors)

    def _is_read_by(self, member: Field, tree: Any) -> bool:
        """Reading may run constructors, so it is tried only where another member might take the tree."""
        if is_tagged(tree):
            return True
        kind = decode(tree) if isinstance(tree, dict) and len(tree) == 1 else tree
        if next((other for other in self.members if isinstance(kind, other.takes)), None) is member:
            return True
        try:
            return self._choose(decode(tree), Union.trial_reader())[0] is member
        except ValidationError:
            return False


def _preferring(
    kind: type, errors: list[tuple[Field, ValidationError]]
) -> list[tuple[Field, ValidationError]]:
    return [pair for pair in errors if isinstance(unchecked(pair[0]), kind)] or errors


class Checked(Field):
    """A field with the validators of its `Annotated` type."""

    def __init__(self, inner: Field, checks: Sequence[Callable[[Any], Any]], description: str) -> None:
        super().__init__()
        self.inner = inner
        self.parts = (inner,)
        self.checks = checks
        self.description = description
        self.expected, self.takes = inner.expected, inner.takes

    def read(self, value: Any, loader: Loader | None) -> Any:
        return self._check(self.inner.read(value, loader))

    def write(self, value: Any) -> Any:
        tree = self.inner.write(value)
        self._check(value)
        return tree

    def _check(self, value: Any) -> Any:
        if value is not None:
            for check in self.checks:
                apply_validator(check, value)
        return value


def unchecked(field: Field) -> Field:
    return unchecked(field.inner) if isinstance(field, Checked) else field
