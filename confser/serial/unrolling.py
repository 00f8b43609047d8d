"""A schema's loop over its fields, written out as one function, as `dataclasses` does for `__init__`.

A call for each field costs more than the check itself. So the usual values, which their field would return
unchanged, are tested in line. Every other value still goes to its field, and so does every fault.
"""

import math
from collections.abc import Callable
from typing import Any

from marshmallow import ValidationError
from marshmallow.validate import Range

from confser.serial import fields
from confser.serial.class_schemas import SCHEMAS, ClassSchema
from confser.serial.containers import Checked, Union
from confser.serial.field_base import Field
from confser.serial.values import HEADERS, TAG, VERSION

# What each kind of field both reads and writes as it is. The bounds of a float keep NaN out too.
_AS_IT_IS: dict[type, tuple[type, str]] = {
    fields.Null: (type(None), "{0} is None"),
    fields.Boolean: (bool, "type({0}) is bool"),
    fields.Integer: (int, "type({0}) is int and -1073741823 < {0} < 1073741823"),
    fields.Float: (float, "type({0}) is float and -1e308 < {0} < 1e308"),
    fields.Text: (str, "type({0}) is str and {0}.isascii()"),
}


def _takers(field: Field, kind: type) -> tuple[Field | None, list[Any]]:
    """The field that gets the first look at a value of this type, and the checks around it."""
    if isinstance(field, Checked):
        inner, checks = _takers(field.inner, kind)
        return inner, [*checks, *field.checks]
    if isinstance(field, Union):
        first = next((member for member in field.members if issubclass(kind, member.takes)), None)
        return (None, []) if first is None else _takers(first, kind)
    return field, []


def _bounds(check: Any, name: str) -> list[str] | None:
    """A check as Python expressions, or None if it cannot be one."""
    if type(check) is not Range:
        return None
    limits = [(check.min, ">", check.min_inclusive), (check.max, "<", check.max_inclusive)]
    limits = [limit for limit in limits if limit[0] is not None]
    if not all(type(bound) in (int, float) and math.isfinite(bound) for bound, _, _ in limits):
        return None
    return [f"{name} {sign}{'=' * bool(inclusive)} {bound!r}" for bound, sign, inclusive in limits]


def _is_as_it_is(field: Field, name: str) -> str:
    options = []
    for field_class, (kind, test) in _AS_IT_IS.items():
        taker, checks = _takers(field, kind)
        bounds = [] if field_class is fields.Null else [_bounds(check, name) for check in checks]
        if type(taker) is field_class and None not in bounds and (kind in (int, float) or not bounds):
            options.append(
                " and ".join([test.format(name), *(each for some in bounds for each in some or ())])
            )
    return " or ".join(options) or "False"


def _bases(field: Field) -> tuple[type, ...]:
    """The classes of the tagged configs that the field takes with no further check."""
    taker, checks = _takers(field, dict)
    is_free = isinstance(taker, fields.Nested) and all(type(check) is Range for check in checks)
    return taker.bases if is_free and isinstance(taker, fields.Nested) else ()


def _define(schema: ClassSchema, lines: list[str], **names: Any) -> Callable[..., Any]:
    names |= {"ValidationError": ValidationError, "SCHEMAS": SCHEMAS, "HEADERS": HEADERS, "cls": schema.cls}
    for index, field in enumerate(schema.fields.values()):
        names |= {f"read{index}": field.read, f"bases{index}": _bases(field)}
    exec(compile("\n".join(lines), f"<unrolled {schema.name}>", "exec"), names)
    function: Callable[..., Any] = names["unrolled"]
    return function


def unrolled_load(schema: ClassSchema, making: list[str], **names: Any) -> Callable[..., Any]:
    """`schema.load`. The lines of `making` return an instance of the checked values v0, v1 and so on."""
    lines = [
        "def unrolled(tree, loader):",
        f" if len(tree) - ({TAG!r} in tree) - ({VERSION!r} in tree) != {len(schema.fields)}:",
        "  return general(tree, loader)",
        " try:",
        *(f"  v{index} = tree[{name!r}]" for index, name in enumerate(schema.fields)),
        "  unknown_before = loader.unknown_count",
        " except KeyError:",
        "  return general(tree, loader)",
        " try:",
    ]
    for index, field in enumerate(schema.fields.values()):
        v = f"v{index}"
        lines += [f"  if {_is_as_it_is(field, v)}: pass"]
        if _bases(field):
            lines += [
                f"  elif type({v}) is dict and {VERSION!r} in {v} and {TAG!r} in {v}:",
                f"   {v} = loader.load({v})",
                f"   if not isinstance({v}, bases{index}): {v} = read{index}({v}, loader)",
            ]
        lines += [f"  else: {v} = read{index}({v}, loader)"]
    # The loader remembers each nested config, so finding all the faults repeats little.
    lines += ["  pass", " except ValidationError:", "  return general(tree, loader)"]
    return _define(schema, [*lines, *(f" {line}" for line in making)], general=schema.load_any, **names)


def unrolled_write(schema: ClassSchema) -> Callable[..., Any]:
    """`schema.write`."""
    lines = [
        "def unrolled(instance):",
        " try:",
        *(f"  v{index} = instance.{name}" for index, name in enumerate(schema.fields)),
        "  errors = {}",
        " except AttributeError:",
        "  return general(instance)",
    ]
    entries = [f"{key!r}: {value!r}" for key, value in HEADERS.get(schema.cls, {}).items()]
    for index, (name, field) in enumerate(schema.fields.items()):
        v = f"v{index}"
        is_tagged = f"type({v}) in HEADERS and isinstance({v}, bases{index})" if _bases(field) else "False"
        lines += [
            f" if not ({_is_as_it_is(field, v)}):",
            "  try:",
            f"   if {is_tagged}: {v} = SCHEMAS[type({v})].write({v})",
            f"   else: {v} = write_field(instance, {name!r}, {v})",
            "  except ValidationError as error:",
            f"   errors[{name!r}] = error.messages",
        ]
        entries.append(f"{name!r}: {v}")
    lines += [" if errors: raise ValidationError(errors)", f" return {{{', '.join(entries)}}}"]
    return _define(schema, lines, general=schema.write_any, write_field=schema.write_field)
