"""Hypothesis strategies derived from a config's annotations. Needs the hypothesis package."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from hypothesis import reject
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from marshmallow import ValidationError
from marshmallow.validate import Length, OneOf, Range

from confser.errors import ConfigError
from confser.serial import Config, containers, fields, registered_classes, replace
from confser.serial.config import schema_of

# Below this many configs, fields keep their defaults and lists are short, so that recursion ends.
MAX_NESTING = 2
ATTEMPTS = 6

_PLAIN_DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.binary(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)
_DTYPES = st.sampled_from(["float32", "float64", "float16", "int64", "uint8", "bool"])
_FIXED: dict[type, st.SearchStrategy[Any]] = {
    fields.Null: st.none(),
    fields.Boolean: st.booleans(),
    # Names often have to match each other, which random text never would.
    fields.Text: st.sampled_from("ab") | st.text(max_size=5),
    fields.Bytes: st.binary(max_size=5),
    fields.DType: _DTYPES,
    containers.PlainData: _PLAIN_DATA,
}


def configs(base: type[Config], examples: Sequence[Config] = ()) -> st.SearchStrategy[Any]:
    """Valid instances of a registered class, or of the registered subclasses of an unregistered one.

    Where random fields rarely pass a class's `validate`, give `examples`: they are varied field by field.
    """
    classes = list(registered_classes().values())

    @st.composite
    def build(draw: st.DrawFn) -> Config:
        drawer = _Drawer(draw, classes, examples)
        try:
            return drawer.instance(base, 0) if base in classes else drawer.member((base,), 0)
        except ConfigError:
            reject()

    return build()


class _Drawer:
    def __init__(self, draw: st.DrawFn, classes: list[type[Config]], examples: Sequence[Config]) -> None:
        self.draw = draw
        self.classes = classes
        self.examples = examples

    def member(self, bases: tuple[type, ...], depth: int) -> Config:
        members = [cls for cls in self.classes if issubclass(cls, bases)]
        if depth > MAX_NESTING:
            fewest = min(map(_count_required, members), default=0)
            members = [cls for cls in members if _count_required(cls) == fewest]
        if not members or depth > 3 * MAX_NESTING:
            raise ConfigError("no instance fits")
        return self.instance(self.draw(st.sampled_from(members)), depth)

    def instance(self, cls: type[Config], depth: int) -> Config:
        schema = schema_of(cls)
        known = [example for example in self.examples if type(example) is cls]
        start = self.draw(st.sampled_from(known))._values() if known else schema.defaults
        config = self._required(cls, start, depth)
        for name, field in schema.fields.items() if depth < MAX_NESTING else ():
            if self.draw(st.booleans()):
                with suppress(ConfigError):
                    config = replace(config, **{name: self.value(field, (), depth)})
        return config

    def _required(self, cls: type[Config], start: dict[str, Any], depth: int) -> Config:
        """The first valid instance. Some attempts vary the defaults too, which may not fit the rest."""
        declared = schema_of(cls).fields
        for attempt in range(ATTEMPTS if depth < MAX_NESTING else 1):
            names = [
                name for name in declared if name not in start or (attempt % 2 and self.draw(st.booleans()))
            ]
            with suppress(ConfigError):
                return cls(**start | {name: self.value(declared[name], (), depth) for name in names})
        raise ConfigError("no instance fits")

    def value(self, field: fields.Field, checks: Sequence[Any], depth: int) -> Any:
        match field:
            case containers.Checked():
                choices = next((check.choices for check in field.checks if isinstance(check, OneOf)), None)
                if choices is not None:
                    return self.draw(st.sampled_from(list(choices)))
                return self.value(field.inner, [*checks, *field.checks], depth)
            case _ if type(field) in _FIXED:
                return self.draw(_FIXED[type(field)])
            case fields.Nested():
                return self.member(field.bases, depth + 1)
            case containers.Union():
                return self.value(self.draw(st.sampled_from(field.members)), checks, depth)
            case containers.FixedItems():
                return [self.value(item, checks, depth) for item in field.items]
            case containers.Items():
                bounds = [check for check in checks if isinstance(check, Range)]
                return [self.value(field.item, bounds, depth) for _ in range(self._length(checks))]
            case containers.Entries():
                keys = [_hashable(self.value(field.key, (), depth)) for _ in range(self._length(checks))]
                return {key: self.value(field.item, (), depth) for key in keys}
        return self.draw(_leaf(field, checks))

    def _length(self, checks: Sequence[Any]) -> int:
        length = next((check for check in checks if isinstance(check, Length)), Length(min=0))
        low = length.equal or length.min or 0
        return self.draw(st.integers(low, length.equal or min(length.max or low + 2, low + 2)))


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if isinstance(key, list) else key


def _count_required(cls: type[Config]) -> int:
    schema = schema_of(cls)
    return sum(name not in schema.defaults for name in schema.fields)


def _leaf(field: fields.Field, checks: Sequence[Any]) -> st.SearchStrategy[Any]:
    bounds = next((check for check in checks if isinstance(check, Range)), Range())
    match field:
        case fields.Integer():
            low = None if bounds.min is None else math.floor(bounds.min) + (not bounds.min_inclusive)
            high = (
                None if bounds.max in (None, math.inf) else math.ceil(bounds.max) - (not bounds.max_inclusive)
            )
            return _everyday((1, 2, 3, 8), bounds) | st.integers(low, high)
        case fields.Float():
            exclude_min = bounds.min is not None and not bounds.min_inclusive
            exclude_max = bounds.max is not None and not bounds.max_inclusive
            anything = st.floats(bounds.min, bounds.max, exclude_min=exclude_min, exclude_max=exclude_max)
            return _everyday((0.5, 0.125, 2.0), bounds) | anything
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


def _everyday(numbers: Sequence[float], bounds: Range) -> st.SearchStrategy[float]:
    """Small numbers, which checks across fields accept more often than arbitrary ones."""
    inside = []
    for number in numbers:
        with suppress(ValidationError):
            inside.append(bounds(number))
    return st.sampled_from(inside) if inside else st.nothing()
