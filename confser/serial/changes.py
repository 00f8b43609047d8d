"""Checked copies of a config, with some values changed."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import Enum
from typing import Any, TypeVar

from marshmallow import ValidationError

from confser.errors import ConfigError, Problem
from confser.serial.adopted import AdoptedSchema, copied
from confser.serial.adopted_fields import Kept
from confser.serial.class_schemas import ClassSchema, schema_of
from confser.serial.containers import Entries, FixedItems, Items, Union, unchecked
from confser.serial.field_base import Field, all_parts
from confser.serial.fields import TEXT
from confser.serial.problems import extend, report, reporting, show, suggest
from confser.serial.reader import Reader
from confser.serial.registry import REGISTRY
from confser.serial.tree import Untagged, decode, is_tagged
from confser.serial.untyped import PLAIN_DATA, Everyday, PlainData
from confser.serial.values import TAG, Record, is_record, values_of
from confser.serial.yaml_text import parse_yaml

T = TypeVar("T")

_SUBSCRIPT = r"""\[(?:(-?\d+)|'([^']*)'|"([^"]*)")\]"""
_NAME = r"[^.\[\]=]+"
_KEY = rf"{_SUBSCRIPT}|({_NAME})"
_SETTING = rf"(?s)(?P<path>(?:{_NAME}|{_SUBSCRIPT})(?:\.{_NAME}|{_SUBSCRIPT})*)=(?P<text>.*)"
_WORDS = {"null": None, "None": None, "true": True, "True": True, "false": False, "False": False}


def replace(config: T, /, **changes: Any) -> T:
    """Copy a config with some fields changed, and check the copy like a new one.

    Args:
        config: A config, or an instance of a dataclass, attrs class or pydantic model.
        **changes: The new values, by field.

    Returns:
        The copy, which keeps the config's secrets.

    Raises:
        ConfigError: There is no such field, or a value is not valid.

    Examples:
        >>> cs.replace(cs.Best("loss"), count=3).count
        3
    """
    cls = type(config)
    if not is_record(config):
        raise ConfigError(f"{show(config)} is not a config")
    schema, values = schema_of(cls), values_of(config)
    with reporting(cls.__name__):
        if unknown := [name for name in changes if name not in values and name not in schema.fields]:
            raise ValidationError({name: [schema.no_such_field(name)] for name in unknown})
        if isinstance(schema, AdoptedSchema):
            kept = {name: value for name, value in _arguments(config).items() if name not in changes}
            changed: T = schema.build(schema.read(kept | changes, None), list(kept))
            return changed
    return cls(**values | changes)


def _arguments(config: Any) -> dict[str, Any]:
    """What to give the class to make this config again. Fields that it derives are left for it to derive."""
    schema, values = schema_of(type(config)), values_of(config)
    if not isinstance(schema, AdoptedSchema):
        return values
    for name, declared in schema.layout.declared.items():
        if declared.argument is None:
            values.pop(name, None)
        elif declared.has_own_form and name not in schema.secrets:
            values[name] = schema.layout.own_form(config, name)
    return {name: Kept(copied(value)) for name, value in values.items()}


def override(config: T, settings: Iterable[str]) -> T:
    """Copy a config with settings such as `"model.dim=16"`, as they come from a command line.

    The settings are made in order, and then the copy is checked as a whole. They use the names of the class's
    current version. A misspelt path gives an error that offers close matches.

    | Setting | Meaning |
    |---|---|
    | `layers[0].units=16`, `layers.0.units=16` | An item. `-1` is the last; one past the end adds one. |
    | `weights['a.b']=2` | A key of a mapping, which is added if it is new. |
    | `flag=true`, `limit=null` | `True`, `False` and `None` work too. |
    | `sizes=[1, 2]`, `model={dim: 4}` | A list or a mapping, in YAML. It replaces the old one. |
    | `source={"@class": acme.Folder, path: a}` | A config of another class, in its current version. |
    | `name=007`, `name='null'` | Text, if the field takes nothing else, or if it is in quotes. |

    Args:
        config: A config, or an instance of a dataclass, attrs class or pydantic model.
        settings: Texts of the form `path=value`.

    Returns:
        The copy, which keeps the config's secrets.

    Raises:
        ConfigError: A setting has another form, its path leads nowhere, or its value is not valid.

    Examples:
        >>> best = cs.override(cs.Best("loss"), ["count=3", "mode=max"])
        >>> best.count, best.mode
        (3, 'max')
    """
    if isinstance(settings, str):
        raise ConfigError(f"the settings must be a list: [{settings!r}]")
    if not is_record(config):
        raise ConfigError(f"{show(config)} is not a config")
    root = _opened(config)
    for setting in settings:
        match = re.fullmatch(_SETTING, setting) if isinstance(setting, str) else None
        if match is None:
            raise ConfigError(f"{show(setting)} is not a setting such as rate=0.1 or layers[0].units=16")
        _assign(root, ["".join(groups).strip() for groups in re.findall(_KEY, match["path"])], match["text"])
    with reporting():
        changed: T = Reader(current=True).load(root)
    return changed


def _opened(value: Any) -> Any:
    """A dict or a list to change in place of a value. What is inside it stays live."""
    value = value.value if isinstance(value, Kept) else value
    if isinstance(value, Record) and value._is_opaque:
        raise ConfigError("its class is not installed, so it can only be set whole")
    if is_record(value):
        return {TAG: type(value), **_arguments(value)}
    if isinstance(value, Mapping) and not is_tagged(value):
        return Untagged(value)
    return list(value) if isinstance(value, tuple) else value


def _assign(node: Any, words: list[str], text: str) -> None:
    path = ""
    field: Field = PLAIN_DATA
    for position, word in enumerate(words, 1):
        is_last = position == len(words)
        try:
            key = _key_in(node, word, is_last)
        except ValidationError as error:
            raise report(error, extend(path, int(word) if word.isdecimal() else word)) from None
        path, field = extend(path, key), _field_in(node, key, field)
        try:
            node[key] = _value(text, field) if is_last else _opened(node[key])
        except ConfigError as error:
            raise ConfigError(problems=(Problem(f"{path}: {error}", path),)) from None
        if key == TAG:
            node.update({name: item.value for name, item in node.items() if isinstance(item, Kept)})
        node = node[key]


def _schema_in(node: Any) -> ClassSchema | None:
    tag = node[TAG] if is_tagged(node) else None
    if isinstance(tag, str) and tag in REGISTRY:
        return schema_of(REGISTRY[tag].cls)
    return schema_of(tag) if isinstance(tag, type) else None


def _key_in(node: Any, word: str, is_last: bool) -> Any:
    if isinstance(node, list):
        if is_last and word == str(len(node)):
            node.append(None)
        if word not in map(str, range(-len(node), len(node))):
            raise ValidationError(f"no such item in a list of {len(node)}")
        return int(word)
    if not isinstance(node, dict):
        raise ValidationError(f"{show(node)} has no such part; set it whole")
    schema = _schema_in(node)
    word = schema.aliases.get(word, word) if schema else word
    keys = {str(key.value if isinstance(key, Enum) else key): key for key in node}
    if word in keys:
        return keys[word]
    if is_last and (schema is None or word in schema.fields):
        return word
    hint = suggest(word, keys)
    raise ValidationError(schema.no_such_field(word) if schema and not hint else f"no such field{hint}")


def _field_in(node: Any, key: Any, outer: Field) -> Field:
    """The field of one part of a node, as far as the annotations tell."""
    if (schema := _schema_in(node)) is not None:
        return TEXT if key == TAG else schema.fields.get(key, PLAIN_DATA)
    for part in all_parts(outer):
        if isinstance(part, FixedItems):
            if isinstance(node, list) and len(part.items) == len(node):
                return part.items[int(key)]
        elif isinstance(part, Items if isinstance(node, list) else Entries):
            return part.item
    return PLAIN_DATA


def _value(text: str, field: Field) -> Any:
    field = unchecked(field)
    try:
        value = parse_value(text)
    except ConfigError:
        if not _takes(field, text) or isinstance(field, PlainData):
            raise
        return text
    is_for_text = not isinstance(value, str) and not isinstance(value, _kinds_taken(field))
    return text if is_for_text and _takes(field, text) else value


def _kinds_taken(field: Field) -> tuple[type, ...]:
    # An everyday type tries whatever it is given, but a path such as 2024 or a decimal such as 0.10 is text.
    members = map(unchecked, field.members if isinstance(field, Union) else [field])
    return tuple(kind for member in members if not _is_spelt(member) for kind in member.takes)


def _is_spelt(field: Field) -> bool:
    return isinstance(field, Everyday) and field.converter.dump is str


def _takes(field: Field, text: str) -> bool:
    try:
        field.read(text, None)
    except ValidationError:
        return False
    return True


def parse_value(text: str) -> Any:
    """What a value on a command line means: a number, a word such as `null`, YAML in brackets, or text."""
    if text.startswith(("{", "[", '"', "'")):
        return decode(parse_yaml(text))
    if text in _WORDS:
        return _WORDS[text]
    for parse in (int, float):
        with suppress(ValueError):
            return parse(text)
    return text
