"""Hypothesis strategies derived from a config's annotations."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
from marshmallow import ValidationError
from marshmallow.validate import Length, OneOf, Range

from confser.errors import ConfigError, needing_extra
from confser.serial import adopted, containers, fields, registered_classes, replace, to_dict, untyped
from confser.serial.class_schemas import schema_of
from confser.serial.field_base import Field
from confser.serial.problems import reporting

with needing_extra("testing", __name__):
    from hypothesis import reject
    from hypothesis import strategies as st
    from hypothesis.extra import numpy as arrays

# Configs nested deeper than this are plain, so that recursion ends.
MAX_NESTING = 2
ATTEMPTS = 20

_PLAIN_DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.binary(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)
_DTYPES = st.sampled_from(["float32", "float64", "float16", "int64", "uint8", "bool"])
_FIXED: dict[type, st.SearchStrategy[Any]] = {
    fields.Null: st.none(),
    fields.Boolean: st.booleans(),
    fields.Text: st.text(max_size=5),
    fields.Bytes: st.binary(max_size=5),
    fields.DType: _DTYPES,
    untyped.PlainData: _PLAIN_DATA,
}
_PLAIN: dict[type, Sequence[Any]] = {
    fields.Text: ("a", "b"),
    fields.Integer: (1, 2, 0, 3),
    fields.Float: (0.5, 0.125, 2.0),
}
# For the everyday types of which hypothesis makes none, by tag or by package.
_PLAIN_FORMS: dict[str, Sequence[Any]] = {
    "pathlib": (".", "a", "/runs/é 1.h5"),
    "argparse": ({}, {"rate": 0.5}),
    "types": ({}, {"rate": 0.5}),
    "collections": ([], {"items": [1], "maxlen": 2}),
    "secret": ("a", "a longer secret"),
    "torch.dtype": ("float32", "bfloat16", "int64"),
    "torch.device": ("cpu", "cuda:1"),
    "torch.Size": ([], [2, 3]),
}


def configs(base: type, examples: Sequence[Any] = ()) -> st.SearchStrategy[Any]:
    """Valid instances of a registered class, or of the registered subclasses of an unregistered one.

    Where random fields rarely pass a class's `validate`, give `examples`: they are varied field by field.
    """
    classes = list(registered_classes().values())
    # In a new project this takes seconds, which hypothesis would otherwise count as a slow draw.
    _FIXED[fields.Text].validate()

    @st.composite
    def build(draw: st.DrawFn) -> Any:
        drawer = _Drawer(draw, classes, examples)
        try:
            return drawer.instance(base, 0) if base in classes else drawer.member(fields.Nested(base), 0)
        except ConfigError:
            reject()

    return build()


@dataclass
class _Drawer:
    draw: st.DrawFn
    classes: list[type]
    examples: Sequence[Any]
    # Two names, small numbers and short lists: what checks across fields accept most often.
    plain: bool = False

    def member(self, field: fields.Nested, depth: int) -> Any:
        members = [cls for cls in self.classes if issubclass(cls, field.bases)]
        members += [cls for cls in field.untagged if cls not in members]
        if depth > MAX_NESTING:
            fewest = min(map(_count_required, members), default=0)
            members = [cls for cls in members if _count_required(cls) == fewest]
        if not members or depth > 3 * MAX_NESTING:
            raise ConfigError("no instance fits")
        return self.instance(self.draw(st.sampled_from(members)), depth)

    def instance(self, cls: type, depth: int) -> Any:
        """A plain instance, with some fields then varied freely wherever that keeps it valid."""
        known = [example for example in self.examples if type(example) is cls]
        config = self.draw(st.sampled_from(known)) if known else self._plain_instance(cls, depth)
        if self.plain or depth >= MAX_NESTING:
            return config
        for name, field in schema_of(cls).fields.items():
            if name in _arguments(cls) and self.draw(st.booleans()):
                with suppress(ConfigError):
                    config = _saveable(replace(config, **{name: self.value(field, (), depth)}))
        return config

    def _plain_instance(self, cls: type, depth: int) -> Any:
        schema = schema_of(cls)
        drawer = _Drawer(self.draw, self.classes, self.examples, plain=True)
        for attempt in range(ATTEMPTS if depth == 0 else 2):
            # Some attempts vary the defaults too, which may not fit the rest.
            given = [
                (name, field)
                for name, field in schema.fields.items()
                if name in schema.mandatory
                or (attempt % 2 and name in _arguments(cls) and self.draw(st.booleans()))
            ]
            with suppress(ConfigError):
                values = {name: drawer.value(field, (), depth) for name, field in given}
                if not isinstance(schema, adopted.AdoptedSchema):
                    return _saveable(cls(**values))
                with reporting():
                    return _saveable(schema.build(schema.read(values, None), []))
        raise ConfigError("no instance fits")

    def value(self, field: Field, checks: Sequence[Any], depth: int) -> Any:
        match field:
            case containers.Checked():
                choices = next((check.choices for check in field.checks if isinstance(check, OneOf)), None)
                if choices is not None:
                    return self.draw(st.sampled_from(list(choices)))
                return self.value(field.inner, [*checks, *field.checks], depth)
            case _ if self.plain and (options := _plain_values(field, checks)):
                return self.draw(st.sampled_from(options))
            case _ if type(field) in _FIXED:
                return self.draw(_FIXED[type(field)])
            case untyped.Everyday():
                return self.draw(_everyday(field))
            case fields.Nested():
                return self.member(field, depth + 1)
            case containers.Union():
                return self.value(self.draw(st.sampled_from(field.members)), checks, depth)
            case containers.FixedItems():
                return [self.value(item, checks, depth) for item in field.items]
            case containers.Items():
                bounds = [check for check in checks if isinstance(check, Range)]
                return [self.value(field.item, bounds, depth) for _ in range(self._length(checks))]
            case containers.Entries():
                key = fields.TEXT if field.key is untyped.PLAIN_DATA else field.key
                keys = [_hashable(self.value(key, (), depth)) for _ in range(self._length(checks))]
                return {each: self.value(field.item, (), depth) for each in keys}
        return self.draw(_leaf(field, checks))

    def _length(self, checks: Sequence[Any]) -> int:
        length = next((check for check in checks if isinstance(check, Length)), Length(min=0))
        low = length.equal or length.min or 0
        high = max(low, 1) if self.plain else low + 2
        return self.draw(st.integers(low, length.equal or min(length.max or high, high)))


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if isinstance(key, list) else key


def _count_required(cls: type) -> int:
    return len(schema_of(cls).mandatory)


def _arguments(cls: type) -> list[str]:
    """The fields that are worth varying: those that the constructor takes and a file holds."""
    schema = schema_of(cls)
    return schema.arguments if isinstance(schema, adopted.AdoptedSchema) else schema.public


def _saveable(config: Any) -> Any:
    """An adopted class accepts anything that its own code does, which may be more than a file can tell."""
    to_dict(config)
    return config


def _everyday(field: untyped.Everyday) -> st.SearchStrategy[Any]:
    plain_forms = _PLAIN_FORMS.get(field.converter.tag.partition(".")[0]) or _PLAIN_FORMS.get(
        field.converter.tag
    )
    if plain_forms is not None:
        return st.sampled_from(plain_forms).map(lambda plain: field.read(plain, None))
    # A registered type may have a strategy through hypothesis's own `register_type_strategy`.
    return st.from_type(field.cls).filter(lambda value: not isinstance(value, Decimal) or not value.is_nan())


def _leaf(field: Field, checks: Sequence[Any]) -> st.SearchStrategy[Any]:
    bounds = next((check for check in checks if isinstance(check, Range)), Range())
    match field:
        case fields.Integer():
            low = (
                None
                if bounds.min in (None, -math.inf)
                else math.floor(bounds.min) + (not bounds.min_inclusive)
            )
            high = (
                None if bounds.max in (None, math.inf) else math.ceil(bounds.max) - (not bounds.max_inclusive)
            )
            return st.integers(low, high)
        case fields.Float():
            exclude_min = bounds.min is not None and not bounds.min_inclusive
            exclude_max = bounds.max is not None and not bounds.max_inclusive
            return st.floats(bounds.min, bounds.max, exclude_min=exclude_min, exclude_max=exclude_max)
        case fields.Choice():
            return st.sampled_from(field.options)
        case fields.Flags():
            return st.sampled_from(field.flags)
        case fields.NumpyScalar():
            return arrays.from_dtype(field.dtype)
        case fields.Array():
            shapes = arrays.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3)
            return arrays.arrays(_DTYPES.map(np.dtype) if field.dtype is None else field.dtype, shapes)
    raise TypeError(f"no strategy for {field!r}")


def _plain_values(field: Field, checks: Sequence[Any]) -> list[Any]:
    accepted = []
    for value in _PLAIN.get(type(field), ()):
        with suppress(ValidationError):
            accepted.append(containers.Checked(field, checks, "").read(value, None))
    return accepted
