"""What a schema lock records of a class, and how it tells that the class has changed."""

from collections.abc import Iterator
from typing import Any

from marshmallow import ValidationError
from marshmallow.validate import Length, OneOf, Range

from confser.serial import Config, containers, fields, tag_of, untyped, version_of
from confser.serial.class_schemas import schema_of
from confser.serial.field_base import Field, all_parts
from confser.serial.layouts import layout_of
from confser.serial.reader import Reader
from confser.serial.tree import decode, encode
from confser.serial.values import HEADERS, Record, as_code, identity

# Recorded locks hold these words and those of `_describe`, so they may never change.
_WORDS: dict[type, str] = {
    fields.Null: "None",
    fields.Boolean: "bool",
    fields.Integer: "int",
    fields.Float: "float",
    fields.Text: "str",
    fields.Bytes: "bytes",
    fields.DType: "dtype",
    untyped.PlainData: "Any",
}
_BASES = "@bases"


def describe_class(cls: type, outer: tuple[type, ...] = ()) -> dict[str, Any]:
    """Each field's type and default, and the base classes that decide where a config may stand."""
    schema = schema_of(cls)
    described: dict[str, Any] = {}
    for name, field in schema.fields.items():
        described[name] = {"type": _describe(field)}
        if bases := sorted(set(map(_name_of, _bases_taken(field)))):
            described[name]["takes"] = bases
        if name in schema.written_defaults:
            described[name]["default"] = schema.written_defaults[name]
        if inner := [each for each in _untagged(field) if each not in (cls, *outer)]:
            described[name]["holds"] = [describe_class(each, (*outer, cls)) for each in inner]
    is_base = (lambda base: issubclass(base, Config)) if issubclass(cls, Config) else layout_of
    ancestors = [base for base in cls.__mro__[1:] if is_base(base) and base is not Config]
    return described | {_BASES: sorted(map(_name_of, ancestors))}


def _untagged(field: Field) -> list[type]:
    """The classes in a field that have no version of their own, and so count as part of their holder's."""
    return [base for base in _bases_taken(field) if layout_of(base) and base not in HEADERS]


def _name_of(cls: type) -> str:
    return f"{cls.__module__.partition('.')[0]}.{cls.__qualname__}"


def _bases_taken(field: Field) -> tuple[type, ...]:
    return tuple(base for part in all_parts(field) if isinstance(part, fields.Nested) for base in part.bases)


def _classes_named(name: str) -> list[type]:
    """There is none once a base class has been renamed, which changes no file."""
    found, pending = [], [Record, *(base for cls in HEADERS for base in cls.__mro__ if layout_of(base))]
    while pending:
        cls = pending.pop()
        pending += cls.__subclasses__() if issubclass(cls, Record) else []
        found += [cls] if _name_of(cls) == name else []
    return found


def _describe(field: Field) -> str:
    match field:
        case _ if type(field) in _WORDS:
            return _WORDS[type(field)]
        case fields.Choice():
            return f"Literal[{', '.join(sorted(map(repr, field.written)))}]"
        case fields.Flags():
            return f"Flag{sorted(member.value for member in field.flags)}"
        case fields.NumpyScalar():
            return field.dtype.name
        case fields.Array():
            return "array" if field.dtype is None else f"array[{field.dtype.name}]"
        case fields.Nested():
            return "config"
        case untyped.Everyday():
            return field.converter.tag
        case containers.FixedItems():
            return f"tuple[{', '.join(map(_describe, field.items))}]"
        case containers.Items():
            return f"{'Set' if field.kind in (set, frozenset) else 'Sequence'}[{_describe(field.item)}]"
        case containers.Entries():
            return f"Mapping[{_describe(field.key)}, {_describe(field.item)}]"
        case containers.Union():
            return " | ".join(sorted(map(_describe, field.members)))
        case containers.Checked():
            limits = ", ".join(limit for check in field.checks for limit in _limits(check))
            return _describe(field.inner) + (f" ({limits})" if limits else "")
    raise TypeError(f"no description for {field!r}")


def _limits(validator: Any) -> Iterator[str]:
    if isinstance(validator, Range):
        if validator.min is not None:
            yield f"{'>=' if validator.min_inclusive else '>'} {validator.min}"
        if validator.max is not None:
            yield f"{'<=' if validator.max_inclusive else '<'} {validator.max}"
    elif isinstance(validator, Length):
        lengths = {">=": validator.min, "<=": validator.max, "==": validator.equal}
        yield from (f"length {sign} {length}" for sign, length in lengths.items() if length is not None)
    elif isinstance(validator, OneOf):
        yield f"one of {', '.join(sorted(repr(encode(choice)) for choice in validator.choices))}"


def compare(recorded: dict[str, Any], cls: type) -> list[str]:
    """Nothing if the class is as it was recorded; otherwise what changed, with a migration to start from."""
    changes = list(_changes(recorded, cls))
    if not changes:
        return []
    tag, version = tag_of(cls), version_of(cls)
    placement = "add to the class" if issubclass(cls, Config) else "add to the class, or to migrations=[...]"
    lines = [
        f"{tag} changed, but is still version {version}: {'; '.join(change for change, _ in changes)}.",
        f"Register it with version={version + 1}, and {placement}:",
        f"    @migration(from_version={version})",
        f"    def _from_version_{version}(old):",
        *(f"        {code}" for _, code in changes),
        "        return old",
    ]
    return ["\n  ".join(lines)]


def _changes(recorded: dict[str, Any], cls: type) -> Iterator[tuple[str, str]]:
    current = describe_class(cls)
    for base in recorded[_BASES]:
        if (classes := _classes_named(base)) and not issubclass(cls, tuple(classes)):
            yield f"it no longer derives from {base}", f"# old files hold it where a field takes {base}"
    for name in [name for name in recorded | current if name != _BASES]:
        old, new = recorded.get(name), current.get(name)
        if old is None:
            yield f"{name} is new", f"old[{name!r}] = ...  # the value that behaves as before"
        elif new is None:
            # A typed file may rely on the old default.
            arguments = repr(name) + (f", {old['default']!r}" if "default" in old else "")
            yield f"{name} is gone", f"old.pop({arguments})  # or move it to its new field"
        else:
            if old["type"] != new["type"]:
                yield f"{name} was {old['type']} and is {new['type']}", f"# convert old[{name!r}] if needed"
            taken = _bases_taken(schema_of(cls).fields[name])
            for base in old.get("takes", ()):
                if (classes := _classes_named(base)) and not any(issubclass(one, taken) for one in classes):
                    yield f"{name} no longer takes every {base}", f"# replace old[{name!r}] if it is refused"
            yield from _inner_changes(name, old.get("holds", []), schema_of(cls).fields[name], cls)
            if "default" not in old:
                if "default" in new:
                    yield f"{name} has gained a default", f"# old files all have {name!r}"
            elif "default" not in new or not _is_default(old["default"], cls, name):
                was = old["default"]
                now = as_code(schema_of(cls).defaults[name]) if "default" in new else "gone"
                yield f"the default of {name} was {was!r} and is {now}", f"old.setdefault({name!r}, {was!r})"


def _inner_changes(name: str, recorded: list[Any], field: Field, holder: type) -> Iterator[tuple[str, str]]:
    """A recorded class is unchanged if any class of the field still fits it, since names do not matter."""
    # One that was registered since is still version 1, or has migrations of its own.
    classes = [base for base in _bases_taken(field) if layout_of(base) and base is not holder]
    if any(base in HEADERS and version_of(base) > 1 for base in classes):
        classes = _untagged(field)
        recorded = recorded if classes else []
    for described in recorded:
        gone = [("a class that it held is gone", "")]
        for change, _ in min((list(_changes(described, each)) for each in classes), key=len, default=gone):
            yield f"in {name}, {change}", f"# change old[{name!r}] to suit: {change}"


def _is_default(recorded: Any, cls: type, name: str) -> bool:
    """The recorded default is loaded, so that a new version of a nested default is no change here."""
    schema = schema_of(cls)
    if identity(recorded) == identity(schema.written_defaults[name]):
        return True
    try:
        field = schema.fields[name]
        loaded = field.read(decode(recorded), Reader())
        return identity(field.write(loaded)) == identity(schema.written_defaults[name])
    except ValidationError:
        return False
