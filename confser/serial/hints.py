"""From a type annotation to its field."""

import collections.abc
import typing
from enum import Enum, Flag
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, get_args, get_origin

import numpy as np

from confser.errors import RegistrationError
from confser.serial import containers, fields
from confser.serial.containers import PLAIN_DATA, Checked, Entries, FixedItems, Items, unchecked
from confser.serial.fields import Choice, Field, Nested
from confser.serial.problems import RECIPE
from confser.serial.values import Record

_SIMPLE: dict[Any, Field] = {
    None: fields.NULL,
    NoneType: fields.NULL,
    bool: fields.BOOLEAN,
    int: fields.INTEGER,
    float: fields.FLOAT,
    str: fields.TEXT,
    bytes: fields.BYTES,
    np.dtype: fields.DType(),
    Any: PLAIN_DATA,
}
_NUMPY_SCALARS = {np.dtype(code).type for code in "?bBhHiIlLqQefd"}
# A union tries narrow members first, so that a value lands in the same member when it is read back.
_UNION_ORDER = (Choice, fields.Flags, fields.DType, fields.Integer, fields.NumpyScalar, fields.Array)


def field_for(hint: Any) -> Field:
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if origin is Annotated:
        return _annotated(arguments[0], arguments[1:])
    if origin is typing.Union or origin is UnionType:
        return _union([field_for(argument) for argument in arguments])
    if origin is Literal:
        return _choice(arguments)
    if origin is typing.Final and arguments:
        return field_for(arguments[0])
    if isinstance(hint, typing.NewType):
        return field_for(hint.__supertype__)
    if type(origin).__name__ == "TypeAliasType":
        # A `type` statement, from Python 3.12 on.
        return field_for(origin.__value__[arguments] if arguments else origin.__value__)
    if origin is None or origin is Any or isinstance(origin, type):
        return _field_for_class(origin, arguments, hint)
    raise _unsupported(hint)


def _field_for_class(origin: Any, arguments: tuple[Any, ...], hint: Any) -> Field:
    if origin in _SIMPLE:
        return _SIMPLE[origin]
    if origin is tuple and hint is not tuple and arguments[-1:] != (...,):
        return FixedItems([field_for(argument) for argument in arguments])
    if origin in (tuple, list, collections.abc.Sequence):
        return Items(field_for(arguments[0]) if arguments else PLAIN_DATA)
    if origin in (dict, collections.abc.Mapping):
        return Entries(*map(field_for, arguments or (Any, Any)))
    if origin is np.ndarray:
        scalar = next(iter(get_args(arguments[1])), None) if arguments else None
        is_concrete = scalar in _NUMPY_SCALARS or scalar in (np.complex64, np.complex128)
        return fields.Array(np.dtype(scalar) if is_concrete else None)
    if origin in _NUMPY_SCALARS:
        return fields.NumpyScalar(np.dtype(origin))
    if issubclass(origin, Record):
        return Nested(origin)
    if issubclass(origin, Flag):
        return fields.Flags(origin)
    if issubclass(origin, Enum):
        return _choice(list(origin))
    if origin is collections.abc.Callable:
        raise RegistrationError(RECIPE)
    raise _unsupported(hint)


def _unsupported(hint: Any) -> RegistrationError:
    return RegistrationError(
        f"{hint!r} cannot be saved. A field may be a bool, int, float, str, bytes, Literal, Enum, numpy "
        "dtype, scalar or array, a subclass of Config, Any, or a union, Sequence, tuple or Mapping of those"
    )


def _annotated(hint: Any, extras: tuple[Any, ...]) -> Field:
    checks = [extra for extra in extras if callable(extra)]
    description = " ".join(extra for extra in extras if isinstance(extra, str))
    for extra in extras:
        # A constraint from another library would otherwise look enforced and not be.
        if isinstance(extra, type) or not (callable(extra) or isinstance(extra, str)):
            raise RegistrationError(f"{extra!r} is not a marshmallow validator, a function or a description")
    return Checked(field_for(hint), checks, description)


def _choice(options: collections.abc.Sequence[Any]) -> Choice:
    choice = Choice(options)
    for written in choice.written:
        if type(written) not in (str, int, float, bool, bytes, NoneType):
            raise RegistrationError(f"a choice is saved as its value, and {written!r} is no text or number")
    if len({(type(written), written) for written in choice.written}) < len(set(map(repr, options))):
        raise RegistrationError(f"a file could not tell these choices apart: {list(options)}")
    return choice


def _union(members: list[Field]) -> Field:
    bare = [unchecked(member) for member in members]
    if PLAIN_DATA in bare:
        return PLAIN_DATA
    if sum(isinstance(member, Entries) for member in bare) > 1:
        raise RegistrationError("a file could not tell two mappings in one union apart; use one Mapping")
    _choice([option for member in bare if isinstance(member, Choice) for option in member.options])
    bases = [base for member in members if isinstance(member, Nested) for base in member.bases]
    if bases:
        members = [*(member for member in members if not isinstance(member, Nested)), Nested(*bases)]
    return members[0] if len(members) == 1 else containers.Union(sorted(members, key=_union_rank))


def _union_rank(member: Field) -> int:
    kind = type(unchecked(member))
    if kind is fields.Null:
        return len(_UNION_ORDER) + 1
    return _UNION_ORDER.index(kind) if kind in _UNION_ORDER else len(_UNION_ORDER)
