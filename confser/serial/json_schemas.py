"""JSON Schemas, so that editors complete and check typed files."""

import math
from copy import deepcopy
from typing import Any

from marshmallow.validate import Length, OneOf, Range

from confser.serial import containers, fields
from confser.serial.config import Config, schema_of
from confser.serial.formats import SCHEMA_KEY
from confser.serial.registry import REGISTRY, registered_classes, tag_of
from confser.serial.tree import NON_FINITE, encode
from confser.serial.values import TAG, VERSION

Schema = dict[str, Any]


def json_schema(cls: type[Config]) -> Schema:
    """A JSON Schema (2020-12) for a class and its registered subclasses, in their current versions.

    Checks across fields and validators that are functions cannot be expressed, so loading may refuse more.
    """
    builder = _Builder()
    root = builder.family((cls,))
    while builder.pending:
        pending = builder.pending.pop()
        builder.definitions[tag_of(pending)] = builder.config(pending)
    return {
        SCHEMA_KEY: "https://json-schema.org/draft/2020-12/schema",
        "title": cls.__name__,
        **root,
        "$defs": dict(sorted(builder.definitions.items())),
    }


def _object(properties: Schema, required: list[str] | None = None) -> Schema:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties) if required is None else required,
        "additionalProperties": False,
    }


def _reference(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _names(cls: type[Config]) -> list[str]:
    return [tag_of(cls), *REGISTRY[tag_of(cls)].aliases]


_BIG_INTEGER = _object({"@int": {"type": "string", "pattern": f"^{containers.INTEGER_KEY}$"}})
_STORED_ARRAY = _object(
    {
        "dtype": {"type": "string"},
        "shape": {"type": "array", "items": {"type": "integer", "minimum": 0}},
        "data": {"type": ["array", "string"]},
    }
)
_FIXED: dict[type, Schema] = {
    fields.Null: {"type": "null"},
    fields.Boolean: {"type": "boolean"},
    fields.Integer: {"anyOf": [{"type": "integer"}, _BIG_INTEGER]},
    fields.Float: {"anyOf": [{"type": "number"}, _object({"@float": {"enum": list(NON_FINITE)}})]},
    fields.Text: {"type": "string"},
    fields.Bytes: _object({"@bytes": {"type": "string", "contentEncoding": "base64"}}),
    fields.Flags: {"type": "integer"},
    fields.DType: {"type": "string", "examples": ["float32", "float64"]},
    fields.Array: {"anyOf": [{"type": "array"}, _object({"@array": _STORED_ARRAY})]},
    containers.PlainData: {},
}


class _Builder:
    def __init__(self) -> None:
        self.classes = list(registered_classes().values())
        self.definitions: dict[str, Schema] = {}
        self.pending: list[type[Config]] = []
        self._families: dict[tuple[type, ...], str] = {}

    def family(self, bases: tuple[type, ...]) -> Schema:
        if bases not in self._families:
            # "@" keeps the name apart from every tag, and the count from bases that share a name.
            name = self._families[bases] = f"@{bases[0].__name__}.{len(self._families)}"
            members = [cls for cls in self.classes if issubclass(cls, bases)]
            self.pending += [cls for cls in members if tag_of(cls) not in self.definitions]
            self.definitions[name] = self._choice_by_tag(members)
        return _reference(self._families[bases])

    @staticmethod
    def _choice_by_tag(members: list[type[Config]]) -> Schema:
        # With anyOf, a validator would descend into every member at every level.
        branches = [
            {
                "if": {"properties": {TAG: {"enum": _names(cls)}}, "required": [TAG], "type": "object"},
                "then": _reference(tag_of(cls)),
            }
            for cls in members
        ]
        tags = [name for cls in members for name in _names(cls)]
        return {
            "type": "object",
            "properties": {TAG: {"enum": tags}},
            "required": [TAG],
            "allOf": branches or [{"not": {}}],
        }

    def config(self, cls: type[Config]) -> Schema:
        declared, version = schema_of(cls), REGISTRY[tag_of(cls)].version
        properties = {SCHEMA_KEY: {"type": "string"}, TAG: {"enum": _names(cls)}, VERSION: {"const": version}}
        required = [TAG] if version == 1 else [TAG, VERSION]
        for name, field in declared.fields.items():
            if name in declared.defaults:
                properties[name] = self.field(field) | {"default": encode(declared.defaults[name])}
            else:
                properties[name] = self.field(field)
                required.append(name)
        summary = (cls.__doc__ or "").strip().partition("\n")[0]
        return {"title": cls.__name__, "description": summary, **_object(properties, required)}

    def field(self, field: fields.Field) -> Any:
        match field:
            case _ if type(field) in _FIXED:
                return deepcopy(_FIXED[type(field)])
            case fields.Choice():
                return {"enum": [encode(written) for written in field.written]}
            case fields.NumpyScalar():
                return self.field(field.number)
            case fields.Nested():
                return self.family(field.bases)
            case containers.Items():
                return {"type": "array", "items": self.field(field.item)}
            case containers.FixedItems():
                return _tuple([self.field(item) for item in field.items])
            case containers.Entries():
                return self._entries(field)
            case containers.Union():
                return {"anyOf": [self.field(member) for member in field.members]}
            case containers.Checked():
                described = {"description": field.description} if field.description else {}
                return {"allOf": [self.field(field.inner), *map(_constraint, field.checks)], **described}
        raise TypeError(f"no JSON Schema for {field!r}")

    def _entries(self, field: containers.Entries) -> Schema:
        key, item = self.field(field.key), self.field(field.item)
        names = {"pattern": f"^{containers.INTEGER_KEY}$"} if field.integer_keys else key
        plain = {"type": "object", "propertyNames": names, "additionalProperties": item}
        return {"anyOf": [plain, _object({"@map": {"type": "array", "items": _tuple([key, item])}})]}


def _tuple(items: list[Schema]) -> Schema:
    prefix = {"prefixItems": items} if items else {}
    return {"type": "array", **prefix, "minItems": len(items), "maxItems": len(items)}


def _constraint(validator: Any) -> Schema:
    """Keywords for a validator. Each applies only to its own JSON type, as a union needs."""
    if isinstance(validator, Range):
        bounds = {
            "minimum" if validator.min_inclusive else "exclusiveMinimum": validator.min,
            "maximum" if validator.max_inclusive else "exclusiveMaximum": validator.max,
        }
        numbers = {key: encode(n) for key, n in bounds.items() if n is not None and math.isfinite(n)}
        return {**numbers, "items": numbers}
    if isinstance(validator, Length):
        low, high = validator.min, validator.max
        if validator.equal is not None:
            low = high = validator.equal
        lengths = {"minItems": low, "minLength": low, "maxItems": high, "maxLength": high}
        return {key: length for key, length in lengths.items() if length is not None}
    if isinstance(validator, OneOf):
        return {"enum": [*map(encode, validator.choices), None]}
    return {}
