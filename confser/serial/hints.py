"""From a type annotation to its field.

A `Config` is frozen: it holds tuples and frozen mappings, and every annotation must be understood. An adopted
class holds what its annotations say, and one that is not understood matters only when a value is written.
"""

import collections
import collections.abc as abc
import os
import sys
import typing
from enum import Enum, Flag
from importlib import import_module
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import numpy as np
from marshmallow.validate import Length, Range, Validator

from confser.errors import RegistrationError
from confser.serial import containers, everyday, fields
from confser.serial.containers import Checked, Entries, FixedItems, Items, unchecked
from confser.serial.field_base import Field
from confser.serial.fields import Choice, Nested
from confser.serial.layouts import layout_of
from confser.serial.problems import RECIPE
from confser.serial.untyped import EXACT_DATA, PLAIN_DATA, Everyday, PlainData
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
}
_NUMPY_SCALARS = {np.dtype(code).type for code in "?bBhHiIlLqQefd"}
# What an adopted class holds for each annotation of a collection.
_COLLECTIONS: dict[Any, type] = {
    **dict.fromkeys((list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable), list),
    **dict.fromkeys((set, abc.Set, abc.MutableSet), set),
    **{kind: kind for kind in (tuple, frozenset, collections.deque)},
}
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping, collections.OrderedDict, collections.defaultdict)
# A union tries narrow members first, so that a value lands in the same member when it is read back.
_UNION_ORDER = (Choice, fields.Flags, fields.DType, fields.Integer, fields.NumpyScalar, fields.Array)


def resolve(hint: Any, owner: type, scope: abc.Mapping[str, Any]) -> Any:
    """An annotation of `owner`, with the names in it looked up."""
    module = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    nested = {name: value for name, value in vars(owner).items() if isinstance(value, type)}
    holder = SimpleNamespace(__annotations__={"hint": hint})
    return get_type_hints(holder, module, {**scope, **nested}, include_extras=True)["hint"]


def field_for(hint: Any, frozen: bool = True, or_none: bool = False) -> Field:
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if origin is Annotated:
        return _annotated(field_for(arguments[0], frozen, or_none), arguments[1:], frozen)
    if origin is typing.Union or origin is UnionType or or_none:
        hints = arguments if origin in (typing.Union, UnionType) else (hint,)
        hints += (None,) if or_none and not {None, NoneType}.intersection(map(_hashable, hints)) else ()
        return _union([field_for(each, frozen) for each in hints], frozen)
    if origin is Literal:
        return _choice(arguments, frozen)
    if origin is typing.Final and arguments:
        return field_for(arguments[0], frozen)
    if isinstance(hint, typing.NewType):
        return field_for(hint.__supertype__, frozen)
    if type(origin).__name__ == "TypeAliasType" and (frozen or origin.__name__ not in str(origin.__value__)):
        # A `type` statement, from Python 3.12 on.
        return field_for(origin.__value__[arguments] if arguments else origin.__value__, frozen)
    if origin is Any:
        return PLAIN_DATA if frozen else EXACT_DATA
    if origin is None or isinstance(origin, type):
        return _field_for_class(origin, arguments, hint, frozen)
    return _unsupported(hint, frozen)


def _hashable(hint: Any) -> Any:
    return hint if hint is None or isinstance(hint, type) else object


def _field_for_class(origin: Any, arguments: tuple[Any, ...], hint: Any, frozen: bool) -> Field:
    if origin in _SIMPLE:
        return _SIMPLE[origin]
    if origin is tuple and hint not in (tuple, typing.Tuple) and arguments[-1:] != (...,):  # noqa: UP006
        return FixedItems([field_for(argument, frozen) for argument in arguments], frozen)
    if (kind := _COLLECTIONS.get(origin)) and not (frozen and kind is collections.deque):
        if frozen:
            kind = frozenset if kind in (set, frozenset) else tuple
        return Items(field_for(arguments[0] if arguments else Any, frozen), kind, frozen)
    if origin in _MAPPINGS:
        key, item = arguments or (Any, Any)
        return Entries(_key_field(key, frozen), field_for(item, frozen), frozen)
    if origin is np.ndarray:
        scalar = next(iter(get_args(arguments[1])), None) if arguments else None
        is_concrete = scalar in _NUMPY_SCALARS or scalar in (np.complex64, np.complex128)
        return fields.Array(np.dtype(scalar) if is_concrete else None, frozen)
    if origin in _NUMPY_SCALARS:
        return fields.NumpyScalar(np.dtype(origin))
    if origin is os.PathLike:
        origin = import_module("pathlib").Path
    converter = everyday.converter_for(origin)
    if converter and (everyday.is_named(converter) or (converter.tag == everyday.SECRET and not frozen)):
        return Everyday(origin, converter)
    if issubclass(origin, Record) or layout_of(origin):
        return Nested(origin)
    if issubclass(origin, Flag):
        return fields.Flags(origin)
    if issubclass(origin, Enum):
        return _choice(list(origin), frozen)
    is_structural = origin is object or issubclass(origin, abc.Mapping | abc.Sequence | str)
    if frozen or is_structural or getattr(origin, "_is_protocol", False):
        return _unsupported(hint, frozen)
    # Perhaps the base of registered classes.
    return Nested(origin)


def _key_field(hint: Any, frozen: bool) -> Field:
    field = field_for(hint, frozen)
    return PLAIN_DATA if field is EXACT_DATA else field


def _unsupported(hint: Any, frozen: bool) -> Field:
    if not frozen:
        return EXACT_DATA
    if (get_origin(hint) or hint) is abc.Callable:
        raise RegistrationError(RECIPE)
    raise RegistrationError(
        f"{hint!r} cannot be saved. A field may be a bool, int, float, str, bytes, Literal, Enum, numpy "
        "dtype, scalar or array, an everyday type such as Path, a config or a dataclass, Any, or a union, "
        "Sequence, set, tuple or Mapping of those. Add other classes with register_type"
    )


def _annotated(field: Field, extras: tuple[Any, ...], frozen: bool) -> Field:
    description = " ".join(extra for extra in extras if isinstance(extra, str))
    if not frozen:
        return Checked(field, [check for extra in extras for check in _known_checks(extra)], description)
    for extra in extras:
        # A constraint from another library would otherwise look enforced and not be.
        if isinstance(extra, type) or not (callable(extra) or isinstance(extra, str)):
            raise RegistrationError(f"{extra!r} is not a marshmallow validator, a function or a description")
    return Checked(field, [extra for extra in extras if callable(extra)], description)


def _known_checks(extra: Any) -> abc.Iterator[Validator]:
    """marshmallow's validators, and the bounds that pydantic takes from `annotated_types`."""
    if isinstance(extra, Validator):
        yield extra
    elif type(extra).__module__ == "pydantic.fields":
        yield from (check for inner in getattr(extra, "metadata", ()) for check in _known_checks(inner))
    elif type(extra).__module__.startswith("annotated_types"):
        for name, make in _BOUNDS.items():
            if isinstance(bound := getattr(extra, name, None), int | float):
                yield make(bound)


_BOUNDS: dict[str, abc.Callable[[Any], Validator]] = {
    "ge": lambda bound: Range(min=bound),
    "gt": lambda bound: Range(min=bound, min_inclusive=False),
    "le": lambda bound: Range(max=bound),
    "lt": lambda bound: Range(max=bound, max_inclusive=False),
    "min_length": lambda bound: Length(min=bound),
    "max_length": lambda bound: Length(max=bound),
}


def _choice(options: abc.Sequence[Any], frozen: bool) -> Choice:
    choice = Choice(options, by_name=not frozen)
    for written in choice.written:
        if frozen and type(written) not in (str, int, float, bool, bytes, NoneType):
            raise RegistrationError(f"a choice is saved as its value, and {written!r} is no text or number")
    if frozen and len({(type(written), written) for written in choice.written}) < len(
        set(map(repr, options))
    ):
        raise RegistrationError(f"a file could not tell these choices apart: {list(options)}")
    return choice


def _union(members: list[Field], frozen: bool) -> Field:
    bare = [unchecked(member) for member in members]
    takes_all = any(isinstance(member, PlainData) for member in bare)
    if takes_all and (frozen or all(isinstance(member, PlainData | fields.Null) for member in bare)):
        return field_for(Any, frozen)
    mappings = sum(isinstance(member, Entries | PlainData) for member in bare)
    if frozen:
        if mappings > 1:
            raise RegistrationError("a file could not tell two mappings in one union apart; use one Mapping")
        _choice(
            [option for member in bare if isinstance(member, Choice) for option in member.options], frozen
        )
    # With no checks of its own, an annotated class joins the others, so that one field chooses among them.
    members = [
        inner if isinstance(inner, Nested) and not getattr(member, "checks", ()) else member
        for member, inner in zip(members, bare, strict=True)
    ]
    bases = [base for member in members if isinstance(member, Nested) for base in member.bases]
    if bases:
        nested = Nested(*bases, only_whole=mappings > 0)
        others = [member for member in members if not isinstance(member, Nested)]
        members = [nested, *others] if nested.untagged else [*others, nested]
    return members[0] if len(members) == 1 else containers.Union(sorted(members, key=_union_rank))


def _union_rank(member: Field) -> int:
    kind = type(unchecked(member))
    last = (fields.Null, Everyday, PlainData)
    if kind in last:
        return len(_UNION_ORDER) + 1 + last.index(kind)
    return _UNION_ORDER.index(kind) if kind in _UNION_ORDER else len(_UNION_ORDER)
