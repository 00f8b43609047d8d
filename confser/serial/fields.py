"""Strict marshmallow fields for single values. Each serves both a constructor and a load."""

from collections.abc import Sequence
from enum import Enum, Flag
from typing import Any, Protocol

import marshmallow
import numpy as np
from marshmallow import ValidationError

from confser.serial.arrays import read_array, read_dtype
from confser.serial.problems import mismatch, show, suggest, with_article
from confser.serial.tree import encode, is_tagged, unregistered
from confser.serial.values import TAG, Record

MAX_INTEGER_BITS = 8192


class Loader(Protocol):
    def load(self, tree: dict[Any, Any]) -> Record:
        """The config that a tagged dict describes."""


class Field(marshmallow.fields.Field[Any]):
    expected = ""
    # The types that make this the member of a union to try, and to blame if the value is refused.
    takes: tuple[type, ...] = ()

    def read(self, value: Any, loader: Loader | None) -> Any:
        """The checked, immutable form of a value. With no loader, nested configs must be live objects."""
        raise NotImplementedError

    def _deserialize(self, value: Any, attr: str | None, data: Any, **kwargs: Any) -> Any:
        return self.read(value, None)

    def _serialize(self, value: Any, attr: str | None, obj: Any, **kwargs: Any) -> Any:
        return encode(value)


class Null(Field):
    expected = "None"
    takes = (type(None),)

    def read(self, value: Any, loader: Loader | None) -> None:
        if value is not None:
            raise mismatch(value, self.expected)


class Boolean(Field):
    expected = "a boolean"
    takes = (bool, np.bool_)

    def read(self, value: Any, loader: Loader | None) -> bool:
        if not isinstance(value, self.takes):
            raise mismatch(value, self.expected)
        return bool(value)


class Integer(Field):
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


class Float(Field):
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


class Text(Field):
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


class Bytes(Field):
    expected = "bytes"
    takes = (bytes, bytearray)

    def read(self, value: Any, loader: Loader | None) -> bytes:
        if not isinstance(value, bytes | bytearray):
            raise mismatch(value, self.expected)
        return bytes(value)


class Choice(Field):
    """A `Literal` or an enum. A member of an enum is written as its value, and may be given as that."""

    def __init__(self, options: Sequence[Any]) -> None:
        super().__init__()
        self.options = options
        self.written = [option.value if isinstance(option, Enum) else option for option in options]
        self.expected = f"one of {', '.join(map(repr, self.written))}"
        self.takes = tuple({type(option) for option in (*options, *self.written)})

    def read(self, value: Any, loader: Loader | None) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        for option, written in zip(self.options, self.written, strict=True):
            if value is option or (type(value) is type(written) and value == written):
                return option
        if type(value) is int and float in self.takes and abs(value) <= 2**53:
            return self.read(float(value), loader)
        words = [written for written in self.written if isinstance(written, str)]
        raise mismatch(value, self.expected + suggest(value, words))


class Flags(Field):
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


class DType(Field):
    expected = "a dtype"
    takes = (np.dtype, str, type)

    def read(self, value: Any, loader: Loader | None) -> np.dtype[Any]:
        return read_dtype(value)


class Array(Field):
    expected = "an array"
    takes = (np.ndarray, list, tuple)

    def __init__(self, dtype: np.dtype[Any] | None = None) -> None:
        super().__init__()
        self.dtype = dtype

    def read(self, value: Any, loader: Loader | None) -> Any:
        return read_array(value, self.dtype)


class NumpyScalar(Field):
    def __init__(self, dtype: np.dtype[Any]) -> None:
        super().__init__()
        self.dtype = dtype
        self.number = {"b": BOOLEAN, "f": FLOAT}.get(dtype.kind, INTEGER)
        self.expected, self.takes = self.number.expected, self.number.takes

    def read(self, value: Any, loader: Loader | None) -> Any:
        return read_array([self.number.read(value, loader)], self.dtype)[0]


class Nested(Field):
    """A config of any registered subclass of `bases`."""

    takes = (Record, dict)

    def __init__(self, *bases: type[Record]) -> None:
        super().__init__()
        self.bases = bases
        self.expected = " or ".join(
            "a config" if base is Record else with_article(base.__name__) for base in bases
        )

    def read(self, value: Any, loader: Loader | None) -> Record:
        if loader is not None and is_tagged(value):
            value = loader.load(value)
        if isinstance(value, Record):
            if value._is_opaque:
                return value
            if isinstance(value, self.bases):
                if value._header is None:
                    raise unregistered(type(value))
                return value
        elif loader is not None and isinstance(value, dict):
            raise ValidationError(f'{show(value)} needs a "{TAG}" key that names {self.expected}')
        raise mismatch(value, self.expected)


NULL, BOOLEAN, INTEGER, FLOAT, TEXT, BYTES = Null(), Boolean(), Integer(), Float(), Text(), Bytes()
ANY_CONFIG = Nested(Record)
