"""Fields for values that carry their own types: `Any`, everyday types, and the top of a document."""

import datetime
from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np
from marshmallow import ValidationError

from confser.errors import ConfigError, Remedy
from confser.serial import everyday, omegaconf_nodes
from confser.serial.class_schemas import SCHEMAS
from confser.serial.containers import Entries, Items, Union, each
from confser.serial.field_base import Field, Loader
from confser.serial.fields import ANY_CONFIG, BOOLEAN, BYTES, FLOAT, INTEGER, NULL, TEXT, Array
from confser.serial.problems import Unreadable, advised, mismatch, outline, show, with_article
from confser.serial.tree import encode, encode_mapping, is_tagged, unregistered, wrapper_tag
from confser.serial.values import HEADERS, TAG, VERSION, Verbatim, is_config, is_record

_SCALAR = Union([NULL, BOOLEAN, INTEGER, FLOAT, TEXT, BYTES])


class PlainData(Field):
    """A field annotated `Any`: whatever can be written without an annotation to explain it."""

    expected = "plain data (None, a number, text, bytes, an array, a config, a list or a mapping)"
    takes = (object,)

    def __init__(self, frozen: bool) -> None:
        super().__init__()
        self.frozen = frozen
        self._array = Array(frozen=frozen)
        self._entries = Entries(self if frozen else PLAIN_DATA, self, frozen)
        self._items = Items(self, tuple if frozen else list, frozen)

    def read(self, value: Any, loader: Loader | None) -> Any:
        if not self.frozen and isinstance(value, Enum):
            return value
        if isinstance(value, _SCALAR.takes):
            return _SCALAR.read(value, loader)
        if loader is not None and (tag := wrapper_tag(value)):
            return self._unwrap(tag, value[f"@{tag}"], loader)
        if is_config(value) or (loader is not None and is_tagged(value)):
            return ANY_CONFIG.read(value, loader)
        if isinstance(value, np.ndarray):
            return self._array.read(value, loader)
        if isinstance(value, Verbatim):
            return value
        if omegaconf_nodes.is_node(value):
            value = omegaconf_nodes.dump(value, with_secrets=True)
        if isinstance(value, Mapping):
            return self._entries.read(value, loader)
        if type(value) is list or (self.frozen and isinstance(value, list | tuple | range)):
            return self._items.read(value, loader)
        return self._other(value)

    def _other(self, value: Any) -> Any:
        converter = everyday.converter_for(type(value))
        if self.frozen and isinstance(value, set | frozenset):
            return frozenset(self._items.read(list(value), None))
        if everyday.is_named(converter) or (not self.frozen and (converter or isinstance(value, tuple))):
            return value
        raise unregistered(type(value)) if is_record(value) else mismatch(value, self.expected)

    def _unwrap(self, tag: str, content: Any, loader: Loader) -> Any:
        cls = everyday.class_tagged(tag)
        if loader.keeps(cls is not None or "." not in tag):
            return Verbatim({f"@{tag}": PLAIN_DATA.read(content, loader)})
        if tag == everyday.SECRET:
            return None
        if cls is None and "." in tag:
            remedy = Remedy("import", "import the module that has or registers it", tag)
            raise advised(f"unknown type {show(tag)}", remedy)
        plain = EXACT_DATA.read(content, loader)
        if tag in ("tuple", "list") and isinstance(plain, list):
            value = tuple(plain) if tag == "tuple" else plain
        else:
            try:
                value = everyday.from_plain(tag, plain)
            except ConfigError as error:
                raise ValidationError(str(error)) from error
        return self.read(value, None) if self.frozen and not isinstance(value, range) else value

    def write(self, value: Any) -> Any:
        return encode(value, exact=not self.frozen)


PLAIN_DATA = PlainData(frozen=True)
EXACT_DATA = PlainData(frozen=False)


class Everyday(Field):
    """A `Path`, a date or the like, or a registered type. The annotation stands in for its tag."""

    def __init__(self, cls: type, converter: everyday.Converter) -> None:
        super().__init__()
        self.cls = cls
        self.converter = converter
        self.expected = with_article(cls.__name__)
        self.takes = (cls, str, int, float, bytes, list, dict)

    def read(self, value: Any, loader: Loader | None) -> Any:
        if not self._is_instance(value):
            value = EXACT_DATA.read(value, loader)
        if self._is_instance(value) or isinstance(value, Verbatim):
            return value
        try:
            return self.converter.build(self.cls, value)
        except ConfigError as error:
            raise ValidationError(f"{show(value)} is {error}") from error

    def _is_instance(self, value: Any) -> bool:
        has_time = self.cls is datetime.date and isinstance(value, datetime.datetime)
        return isinstance(value, self.cls) and not has_time

    def write(self, value: Any) -> Any:
        if not (self._is_instance(value) or isinstance(value, Verbatim)):
            raise mismatch(value, self.expected)
        is_own = everyday.converter_for(type(value)) is self.converter
        return encode(self.converter.dump(value) if is_own else value, exact=True)


class Document(Field):
    """The top of a document: a config, or lists and mappings of them."""

    def read(self, value: Any, loader: Loader | None) -> Any:
        if loader is not None and type(value) is dict and TAG in value:
            return loader.load(value)
        if isinstance(value, list):
            return each(self.read, enumerate(value), loader)
        if isinstance(value, Mapping):
            if all(
                isinstance(item, Mapping | list | Unreadable) or is_record(item) for item in value.values()
            ):
                return dict(Entries(PLAIN_DATA, self).read(value, loader))
            remedy = Remedy("cls", "add one, or pass the class to load")
            raise advised(f'{outline(value)} has no "{TAG}" key', remedy)
        return ANY_CONFIG.read(value, loader)

    def write(self, value: Any) -> Any:
        if type(value) in HEADERS:
            return SCHEMAS[type(value)].write(value)
        if is_config(value):
            return encode(value)
        if is_record(value) and not any(base in HEADERS for base in type(value).__mro__):
            return {VERSION: 1} | ANY_CONFIG.write_untagged(value)
        if isinstance(value, list | tuple) and not is_record(value):
            return each(self.write, enumerate(value))
        if isinstance(value, Mapping):
            keys = Entries(PLAIN_DATA, NULL).read(dict.fromkeys(value), None)
            return encode_mapping(list(map(encode, keys)), each(self.write, value.items()))
        raise unregistered(type(value)) if is_record(value) else mismatch(value, "a config")


DOCUMENT = Document()
