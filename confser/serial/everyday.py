"""Everyday types and registered ones: each has a tag and a plain form, in configs and checkpoints alike."""

import copy
import datetime
import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

from confser.errors import ConfigError, RegistrationError
from confser.serial import omegaconf_nodes
from confser.serial.layouts import SECRET_NAMES, NeverAdopted, cached_by_class, layout_of, lineage, tokens_in

T = TypeVar("T")
SECRET = "secret"


class Converter(NamedTuple):
    """`load` takes the class to build and the plain form. `fill` makes one instance equal to another."""

    tag: str
    dump: Callable[[Any], Any]
    load: Callable[[Any, Any], Any]
    fill: Callable[[Any, Any], None] | None = None

    def build(self, cls: type, plain: Any) -> Any:
        try:
            return self.load(cls, plain)
        except Exception as error:
            raise ConfigError(f"not a valid {cls.__name__}: {str(error)[:200]!r}") from error


def in_order(items: Iterable[Any]) -> list[Any]:
    """The items of a set, in the same order in every process."""
    items = list(items)
    kinds = set(map(type, items))
    return sorted(items) if kinds in ({int}, {str}) else sorted(items, key=repr)


def _of(*kinds: type) -> Callable[[Any, Any], Any]:
    """A loader that calls the class, on a plain form that is of one of these kinds."""

    def load(cls: Any, plain: Any) -> Any:
        if not isinstance(plain, kinds):
            raise TypeError(f"it is written as {kinds[0].__name__}, not as {type(plain).__name__}")
        return cls(plain)

    return load


def _dump_moment(moment: Any) -> str:
    zone = getattr(moment.tzinfo, "key", None)
    return str(moment.isoformat()) + (f"[{zone}]" if zone else "")


def _load_moment(cls: Any, text: str) -> Any:
    text, _, zone = str.partition(text, "[")
    moment = cls.fromisoformat(text)
    if not zone:
        return moment
    info = import_module("zoneinfo").ZoneInfo(zone.removesuffix("]"))
    return moment.astimezone(info) if moment.tzinfo else moment.replace(tzinfo=info)


def _dump_duration(span: datetime.timedelta) -> Any:
    is_exact = abs(span.days) < 10_000
    return span.total_seconds() if is_exact else [span.days, span.seconds, span.microseconds]


def _load_duration(cls: Any, plain: Any) -> Any:
    return cls(*plain) if isinstance(plain, list | tuple) else cls(seconds=plain)


def _load_parts(cls: Any, plain: Any) -> Any:
    return cls(*plain) if isinstance(plain, list | tuple) else cls(plain)


def _load_dtype(cls: Any, name: str) -> Any:
    dtype = vars(sys.modules["torch"]).get(str.removeprefix(name, "torch."))
    if not isinstance(dtype, cls):
        raise ValueError(f"torch has no dtype {name}")
    return dtype


def _bounds(value: Any) -> list[Any]:
    return [value.start, value.stop, value.step]


def _fill_set(target: Any, new: Any) -> None:
    target.clear()
    target.update(new)


def _public_attributes(space: Any) -> dict[str, Any]:
    return {name: None if name in SECRET_NAMES else value for name, value in vars(space).items()}


def _fill_attributes(target: Any, new: Any) -> None:
    old = vars(target)
    merged = {name: _merged(old.get(name), value) for name, value in vars(new).items()}
    _fill_set(old, merged | {name: old[name] for name in SECRET_NAMES & old.keys()})


def is_namespace(value: Any) -> bool:
    converter = converter_for(type(value))
    return converter is not None and converter.dump is _public_attributes


def _public_fields(value: Any) -> dict[str, Any]:
    layout = layout_of(type(value))
    assert layout is not None
    values = layout.public_values(value).items()
    return {name: item for name, item in values if converter_for(type(item)) is not _SECRET}


def _fill_fields(target: Any, new: Any) -> None:
    layout = layout_of(type(target))
    assert layout is not None
    old = layout.values(target)
    for name, value in _public_fields(new).items():
        layout.assign(target, name, _merged(old.get(name), value))


def _merged(old: Any, new: Any) -> Any:
    """The new value, made of the old one's nested configs, which have their secrets."""
    if isinstance(old, Counter | OrderedDict | defaultdict) and type(new) is dict:
        entries, new = _merged(dict(old), new), copy.copy(old)
        new.clear()
        for key, item in entries.items():
            new[key] = item
        return new
    if type(old) is not type(new) or old is new:
        return new
    if type(new) in (list, tuple):
        return type(new)([*map(_merged, old, new), *new[len(old) :]])
    if type(new) is dict:
        return {key: _merged(old.get(key), item) for key, item in new.items()} | tokens_in(old)
    has_fields = isinstance(new, NeverAdopted) or layout_of(type(new)) or is_namespace(new)
    return refill(old, new) if has_fields else new


def _lend_secrets(old: Any, new: Any) -> None:
    """A `Config` is replaced and not filled, so the new one takes over the secrets inside the old one."""
    layout = layout_of(type(new))
    if type(old) is not type(new) or old is new:
        return
    if isinstance(new, list | tuple):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    elif layout is not None:
        old, instance, new = layout.values(old), new, layout.public_values(new)
        for name in layout.secrets & old.keys():
            layout.assign(instance, name, old[name])
    elif is_namespace(new):
        vars(new).update({name: vars(old)[name] for name in SECRET_NAMES & vars(old).keys()})
    elif isinstance(new, NeverAdopted):
        old, new = vars(old), vars(new)
        new.update({name: old[name] for name in SECRET_NAMES & old.keys()})
        for cached in "_identity", "_hash":
            new.pop(cached, None)
    if isinstance(new, Mapping):
        entries: Any = getattr(new, "_entries", new)  # Those of a `FrozenMap`.
        entries.update(tokens_in(old))
        for key in new:
            _lend_secrets(old.get(key), new[key])


_TEXT, _LIST = _of(str), _of(list, tuple)
_BUILT_IN = {
    converter.tag: converter
    for converter in (
        *(Converter(f"pathlib.{kind}Path", str, _TEXT) for kind in ("", "PurePosix", "PureWindows", "Pure")),
        Converter("confser.Url", str, _TEXT),
        Converter("set", in_order, _LIST, _fill_set),
        Converter("frozenset", in_order, _LIST),
        Converter("range", _bounds, lambda cls, plain: cls(*plain)),
        Converter("slice", _bounds, lambda cls, plain: cls(*_LIST(tuple, plain))),
        Converter("complex", lambda number: [number.real, number.imag], _load_parts),
        Converter("datetime.datetime", _dump_moment, _load_moment),
        Converter("datetime.time", _dump_moment, _load_moment),
        Converter("datetime.date", datetime.date.isoformat, lambda cls, text: cls.fromisoformat(text)),
        Converter("datetime.timedelta", _dump_duration, _load_duration),
        Converter("decimal.Decimal", str, lambda cls, plain: cls(str(plain))),
        Converter("uuid.UUID", str, _TEXT),
        Converter(
            "collections.deque",
            lambda queue: {"items": list(queue), "maxlen": queue.maxlen},
            lambda cls, plain: (
                cls(plain["items"], plain["maxlen"]) if isinstance(plain, dict) else _LIST(cls, plain)
            ),
            lambda target, new: deque.__init__(target, list(new), new.maxlen),
        ),
        *(
            Converter(tag, _public_attributes, lambda cls, plain: cls(**plain), _fill_attributes)
            for tag in ("argparse.Namespace", "types.SimpleNamespace")
        ),
        Converter("torch.dtype", lambda dtype: str(dtype).removeprefix("torch."), _load_dtype),
        Converter("torch.device", str, _TEXT),
        Converter("torch.Size", list, _LIST),
    )
}
# A tag does not say which class these were, so only a target or an annotation can bring them back.
_ENUM = Converter("enum", lambda member: member.value, lambda cls, plain: cls(plain))
_SECRET = Converter(SECRET, lambda _: None, lambda cls, plain: cls(plain))
_FIELDS = Converter(
    "fields",
    _public_fields,
    lambda cls, plain: layout_of(cls).build(plain),  # type: ignore[union-attr]
    _fill_fields,
)
_OMEGACONF = Converter("omegaconf", omegaconf_nodes.dump, _of(dict, list), omegaconf_nodes.fill)
_BY_BASE = _BUILT_IN | {"omegaconf.Container": _OMEGACONF, "pydantic._SecretBase": _SECRET}

_REGISTERED: dict[type, Converter] = {}
_REGISTERED_TAGS: dict[str, type] = {}
# Called when a type is registered, to forget what was worked out without it.
ON_REGISTER: list[Callable[[], None]] = []


def register_type(cls: type[T], tag: str, *, dump: Callable[[T], Any], load: Callable[[Any], T]) -> None:
    """Let configs and checkpoints hold the values of an immutable class. Call it before a config uses it.

    Args:
        cls: The class.
        tag: Its name in files, such as `"acme.Fraction"`.
        dump: Turns a value into anything that can already be saved.
        load: Turns that back into a value.

    Raises:
        RegistrationError: The class is plain data already, or the tag has no dot or belongs to another class.

    Examples:
        >>> from ipaddress import IPv4Address
        >>> cs.register_type(IPv4Address, "acme.Address", dump=str, load=IPv4Address)
        >>> cs.save("run.h5", {"host": IPv4Address("192.0.2.1")})
        >>> cs.load("run.h5")
        {'host': IPv4Address('192.0.2.1')}
    """
    if not isinstance(cls, type) or cls in (str, int, float, bool, bytes, list, tuple, dict, object):
        raise RegistrationError(f"register_type takes a class that is not already plain data, not {cls!r}")
    if not isinstance(tag, str) or not re.fullmatch(r"\w[\w-]*\.[\w.-]+", tag) or tag in _BUILT_IN:
        raise RegistrationError(f'{tag!r} is not a free tag; write "yourproject.{cls.__name__}"')
    owner = _REGISTERED_TAGS.get(tag, cls)
    if (owner.__module__, owner.__qualname__) != (cls.__module__, cls.__qualname__):
        raise RegistrationError(f"the tag {tag!r} belongs to {owner.__module__}.{owner.__qualname__}")
    _REGISTERED[cls] = Converter(tag, dump, lambda _, plain: load(plain))
    _REGISTERED_TAGS[tag] = cls
    converter_for.cache_clear()  # type: ignore[attr-defined]
    for forget in ON_REGISTER:
        forget()


@cached_by_class
def converter_for(cls: type) -> Converter | None:
    if cls in _REGISTERED:
        return _REGISTERED[cls]
    if issubclass(cls, Enum):
        return _ENUM
    if layout_of(cls) is not None:
        return None if issubclass(cls, tuple) else _FIELDS
    for base, name in zip(cls.__mro__, lineage(cls), strict=True):
        if converter := _REGISTERED.get(base) or _BY_BASE.get(name):
            return converter
    return None


def is_named(converter: Converter | None) -> bool:
    """Whether the converter's tag is enough to build a value."""
    return converter is not None and (converter.tag in _BUILT_IN or converter.tag in _REGISTERED_TAGS)


def is_type_tag(tag: str) -> bool:
    return "." in tag or tag in _BUILT_IN or tag in (SECRET, "tuple", "list")


def class_tagged(tag: str) -> type | None:
    """The class of a tag. Only the standard library is imported for it, and only by the table above."""
    if tag not in _BUILT_IN:
        return _REGISTERED_TAGS.get(tag)
    package, _, name = tag.rpartition(".")
    module = sys.modules.get(package) if package == "torch" else import_module(package or "builtins")
    return getattr(module, name, None)


def to_plain(value: Any) -> tuple[str, Any] | None:
    """Turn a path, a set, a date, a dataclass or a value of a registered type into simpler data.

    What a container holds, such as the arrays in a deque, is left as it is.

    Args:
        value: Any value.

    Returns:
        The tag of its type and its plain form, or None if it is of no such type.

    Examples:
        >>> from datetime import date
        >>> cs.to_plain(date(2020, 1, 2))
        ('datetime.date', '2020-01-02')
    """
    converter = converter_for(type(value))
    return None if converter is None else (converter.tag, converter.dump(value))


def from_plain(tag: str, plain: Any, like: Any = None) -> Any:
    """Build a value again from what `to_plain` gave.

    Args:
        tag: The tag of its type.
        plain: Its plain form.
        like: If this has the same tag, the value is of its class. A dataclass or an enum needs that, since
            its tag names no class.

    Returns:
        The value, or `plain` itself if neither the tag nor `like` tells its class.

    Examples:
        >>> cs.from_plain(*cs.to_plain(range(3)))
        range(0, 3)
    """
    converter = converter_for(type(like))
    if converter is None or converter.tag != tag:
        cls = class_tagged(tag)
        return plain if cls is None else (_BUILT_IN.get(tag) or _REGISTERED[cls]).build(cls, plain)
    if converter is _SECRET:
        return like
    return _with_fields(like, plain) if converter is _FIELDS else converter.build(type(like), plain)


def _with_fields(like: Any, plain: dict[str, Any]) -> Any:
    """The values were held by an instance, so they do not go through the constructor again."""
    layout, new = layout_of(type(like)), copy.copy(like)
    assert layout is not None
    for name, value in plain.items():
        if name not in layout.declared and not layout.is_open:
            raise ConfigError(f"{type(like).__name__} has no field {name!r}")
        layout.assign(new, name, value)
    return new


def is_refillable(target: Any) -> bool:
    """Whether `refill` changes it in place."""
    converter, layout = converter_for(type(target)), layout_of(type(target))
    return converter is not None and converter.fill is not None and not (layout and layout.is_frozen)


def refill(target: Any, new: Any) -> Any:
    """Make a set, a deque, a dataclass or the like equal to another, in place if it can change.

    Args:
        target: The value to fill. Its secrets stay.
        new: The value to take.

    Returns:
        `target`, or a new value if that cannot change or is of another class.

    Examples:
        >>> seen = {1}
        >>> cs.refill(seen, {2, 3}) is seen, seen
        (True, {2, 3})
    """
    if isinstance(target, NeverAdopted):
        _lend_secrets(target, new)
    converter = converter_for(type(target))
    if type(new) is not type(target) or new is target or converter is None or converter.fill is None:
        return new
    if (layout := layout_of(type(target))) and layout.is_frozen:
        target = copy.copy(target)
    converter.fill(target, new)
    return target
