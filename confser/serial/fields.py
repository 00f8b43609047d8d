"""Strict marshmallow fields for single values. Each serves both a constructor and a load."""

import inspect
from collections.abc import Mapping, Sequence
from enum import Enum, Flag
from typing import Any

import numpy as np
from marshmallow import ValidationError

from confser.serial.arrays import read_array, read_dtype
from confser.serial.class_schemas import SCHEMAS
from confser.serial.field_base import Field, Loader, all_parts
from confser.serial.layouts import layout_of
from confser.serial.problems import mismatch, outline, suggest, with_article
from confser.serial.tree import MAX_INTEGER_BITS, encode, unregistered
from confser.serial.values import HEADERS, TAG, VERSION, Record, is_config, is_record

SCALARS = (str, int, float, bytes, type(None))


class _Scalar(Field):
    def write(self, value: Any) -> Any:
        held = self.read(value, None)
        if held is not value and held != value and held == held:
            raise mismatch(value, self.expected)
        return encode(held)


class Null(_Scalar):
    expected = "None"
    takes = (type(None),)

    def read(self, value: Any, loader: Loader | None) -> None:
        if value is not None:
            raise mismatch(value, self.expected)


class Boolean(_Scalar):
    expected = "a boolean"
    takes = (bool, np.bool_)

    def read(self, value: Any, loader: Loader | None) -> bool:
        if not isinstance(value, self.takes):
            raise mismatch(value, self.expected)
        return bool(value)


class Integer(_Scalar):
    expected = "an integer"
    takes = (int, np.integer)

    def read(self, value: Any, loader: Loader | None) -> int:
        if type(value) is not int:
            # People type 1e5 for a count. Past 2**53 a float no longer says which integer was meant.
            is_whole = (
                isinstance(value, float | np.floating) and abs(float(value)) <= 2**53 and value % 1 == 0
            )
            if not is_whole and (isinstance(value, bool) or not isinstance(value, int | np.integer)):
                raise mismatch(value, self.expected)
            value = int(value)
        if value.bit_length() > MAX_INTEGER_BITS:
            raise ValidationError(f"the integer has more than {MAX_INTEGER_BITS} bits")
        return int(value)


class Float(_Scalar):
    expected = "a number"
    takes = (float, int, np.floating, np.integer)

    def read(self, value: Any, loader: Loader | None) -> float:
        if type(value) is float:
            return value
        if isinstance(value, bool) or not isinstance(value, float | int | np.floating | np.integer):
            raise mismatch(value, self.expected)
        try:
            return float(value)
        except OverflowError:
            raise mismatch(value, "within the range of a float") from None


class Text(_Scalar):
    expected = "text"
    takes = (str,)

    def read(self, value: Any, loader: Loader | None) -> str:
        if not isinstance(value, str):
            raise mismatch(value, self.expected)
        if type(value) is str and value.isascii():
            return value
        try:
            return value.encode().decode()
        except UnicodeEncodeError:
            raise mismatch(value, "valid Unicode") from None


class Bytes(_Scalar):
    expected = "bytes"
    takes = (bytes, bytearray)

    def read(self, value: Any, loader: Loader | None) -> bytes:
        if not isinstance(value, bytes | bytearray):
            raise mismatch(value, self.expected)
        return bytes(value)


class Choice(Field):
    """A `Literal` or an enum. A member of an enum is written as its value, and may be given as that."""

    def __init__(self, options: Sequence[Any], by_name: bool = False) -> None:
        super().__init__()
        self.options = options
        self.written = [option.value if isinstance(option, Enum) else option for option in options]
        # Hydra gives members by name, and a value that is no text or number can be written only so.
        self._names = {option.name: option for option in options if by_name and isinstance(option, Enum)}
        if self._names and not all(isinstance(written, SCALARS) for written in self.written):
            self.written = [option.name if isinstance(option, Enum) else option for option in options]
        self.expected = f"one of {', '.join(map(repr, self.written))}"
        self.takes = tuple({type(option) for option in (*options, *self.written, *self._names)})

    def read(self, value: Any, loader: Loader | None) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        for option, written in zip(self.options, self.written, strict=True):
            if value is option or (type(value) is type(written) and value == written):
                return option
        if type(value) is int and float in self.takes and abs(value) <= 2**53:
            return self.read(float(value), loader)
        if isinstance(value, str) and value in self._names:
            return self._names[value]
        words = [written for written in self.written if isinstance(written, str)]
        raise mismatch(value, self.expected + suggest(value, words))

    def write(self, value: Any) -> Any:
        held = self.read(value, None)
        if held is not value and held != value:
            raise mismatch(value, self.expected)
        return encode(next(w for option, w in zip(self.options, self.written, strict=True) if option is held))


class Flags(_Scalar):
    def __init__(self, flags: type[Flag]) -> None:
        super().__init__()
        self.flags = flags
        self.expected = f"a combination of {flags.__name__}"
        self.takes = (flags, int)

    def read(self, value: Any, loader: Loader | None) -> Flag:
        try:
            return value if isinstance(value, self.flags) else self.flags(INTEGER.read(value, loader))
        except ValueError:
            raise mismatch(value, self.expected) from None


class DType(_Scalar):
    expected = "a dtype"
    takes = (np.dtype, str, type)

    def read(self, value: Any, loader: Loader | None) -> np.dtype[Any]:
        return read_dtype(value)


class Array(Field):
    expected = "an array"
    takes = (np.ndarray, list, tuple)

    def __init__(self, dtype: np.dtype[Any] | None = None, frozen: bool = True) -> None:
        super().__init__()
        self.dtype = dtype
        self.frozen = frozen

    def read(self, value: Any, loader: Loader | None) -> Any:
        array = read_array(value, self.dtype)
        array.flags.writeable = not self.frozen
        return array

    def write(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray) or (self.dtype is not None and value.dtype != self.dtype):
            raise mismatch(value, self.expected)
        return encode(value)


class NumpyScalar(_Scalar):
    def __init__(self, dtype: np.dtype[Any]) -> None:
        super().__init__()
        self.dtype = dtype
        self.number = {"b": BOOLEAN, "f": FLOAT}.get(dtype.kind, INTEGER)
        self.expected, self.takes = self.number.expected, self.number.takes

    def read(self, value: Any, loader: Loader | None) -> Any:
        return read_array([self.number.read(value, loader)], self.dtype)[0]


class Nested(Field):
    """A config of any registered subclass of `bases`, or of one of them that can be told without a tag."""

    def __init__(self, *bases: type, only_whole: bool = False) -> None:
        super().__init__()
        self.bases = bases
        self.untagged = [base for base in bases if layout_of(base) and not inspect.isabstract(base)]
        # Beside a mapping in a union, an untagged one is a config only if it has exactly a class's fields.
        self._only_whole = only_whole
        self._tuples = [base for base in self.untagged if issubclass(base, tuple)]
        self.takes = (Record, dict, *bases, *((list, tuple) if self._tuples else ()))
        self.expected = " or ".join(
            "a config" if base in (Record, object) else with_article(base.__name__) for base in bases
        )

    def read(self, value: Any, loader: Loader | None) -> Any:
        if loader is not None and isinstance(value, dict):
            if type(value) is not dict or TAG not in value:
                value = loader.load(value, self._class_of(value))
            elif isinstance(value[TAG], type) and not issubclass(value[TAG], self.bases):
                # Hydra's own schema for what is declared here as another class.
                value = self.read({key: item for key, item in value.items() if key != TAG}, loader)
            else:
                value = loader.load(value)
        elif self._tuples and type(value) in (list, tuple):
            schema = SCHEMAS[self._tuples[0]]
            if len(value) <= len(schema.fields):
                return schema.cls(**schema.read(dict(zip(schema.fields, value, strict=False)), loader))
        fits = isinstance(value, self.bases)
        if fits and (type(value) in HEADERS or layout_of(type(value))):
            return value
        if isinstance(value, Record) and value._is_opaque:
            return value
        if fits and (isinstance(value, Record) or self is not ANY_CONFIG):
            encode(value)  # Says what to do about it.
        raise mismatch(value, self.expected)

    @property
    def concrete(self) -> list[type]:
        """The classes that a mapping with no tag may be."""
        return [base for base in self.bases if base in HEADERS or base in self.untagged]

    def _class_of(self, tree: Mapping[Any, Any]) -> type:
        classes = self.concrete
        if len(self.bases) > 1 or self._only_whole:
            classes = _best_fits(classes, tree, self._only_whole)
        if len(classes) != 1 or TAG in tree:
            raise ValidationError(f'{outline(tree)} needs a "{TAG}" key that names {self.expected}')
        return classes[0]

    def write(self, value: Any) -> Any:
        if is_config(value):
            return encode(self.read(value, None))
        if not isinstance(value, self.bases):
            raise mismatch(value, self.expected)
        if type(value) not in self.untagged:
            raise unregistered(type(value)) if is_record(value) else mismatch(value, self._saveable)
        tree = self.write_untagged(value)
        if len(self.bases) > 1 and _best_fits(self.concrete, tree, False) != [type(value)]:
            raise ValidationError(f"a file could not tell {self.expected} apart: {unregistered(type(value))}")
        return tree

    _saveable = "a value that can be saved; see confser.register and confser.register_type"

    @staticmethod
    def write_untagged(value: Any) -> dict[str, Any]:
        return SCHEMAS[type(value)].write(value)


def _best_fits(classes: list[type], tree: Mapping[Any, Any], only_whole: bool) -> list[type]:
    """The classes that an untagged mapping may be: by its literal fields, and then by its keys."""
    whole, partial, named = [], [], []
    for cls in classes:
        schema = SCHEMAS[cls]
        given = {schema.aliases.get(key, key): item for key, item in tree.items() if key != VERSION}
        choices = [_is_chosen(schema.fields[name], given[name]) for name in given if name in schema.fields]
        if False in choices:
            continue
        if True in choices:
            named.append(cls)
        if given.keys() - schema.secrets == set(schema.public):
            whole.append(cls)
        elif given.keys() >= set(schema.mandatory) and (schema.extra or given.keys() <= schema.fields.keys()):
            partial.append(cls)
    if only_whole:
        return whole
    # With a misspelt key nothing fits, and the class that a literal names can say which key it is.
    return whole or partial or named or classes


def _is_chosen(field: Field, value: Any) -> bool | None:
    """Whether a field of choices takes the value; None for any other field."""
    *outer, choice = all_parts(field)
    if not isinstance(choice, Choice) or any(part.takes != choice.takes for part in outer):
        return None
    try:
        choice.read(value, None)
    except ValidationError:
        return False
    return True


NULL, BOOLEAN, INTEGER, FLOAT, TEXT, BYTES = Null(), Boolean(), Integer(), Float(), Text(), Bytes()
ANY_CONFIG = Nested(object)
