"""JSON Schemas, so that editors complete and check typed files."""

import math
import re
from copy import deepcopy
from typing import Any

from marshmallow.validate import Length, OneOf, Range

from confser.serial import adopted_fields, containers, fields, untyped
from confser.serial.class_schemas import schema_of
from confser.serial.field_base import Field, all_parts
from confser.serial.formats import SCHEMA_KEY
from confser.serial.registry import REGISTRY, registered_classes, tag_of
from confser.serial.tree import NON_FINITE, VALUE, encode
from confser.serial.values import HEADERS, TAG, VERSION

Schema = dict[str, Any]


def json_schema(cls: type) -> Schema:
    """Describe a class's files as a JSON Schema (2020-12), with which an editor can check and complete them.

    It covers the class and its registered subclasses, in their current versions. It cannot express checks
    across fields, or validators that are functions, so loading may refuse more.

    Args:
        cls: A config class, or a dataclass or the like.

    Returns:
        The schema, as plain data for `json.dump`.

    Examples:
        >>> schema = cs.json_schema(cs.Latest)
        >>> "count" in schema["$defs"]["confser.Latest"]["properties"]
        True
    """
    builder = _Builder()
    root = builder.family(fields.Nested(cls))
    while builder.pending:
        pending = builder.pending.pop()
        builder.definitions[builder.name(pending)] = builder.config(pending)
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


def _is_foreign(field: Field) -> bool:
    """A type such as pydantic's URLs, which its own library reads and writes."""
    return isinstance(field, fields.Nested) and not field.concrete


def _identifier(cls: type) -> str:
    return re.sub(r"\W", "_", cls.__name__, flags=re.ASCII)


def _names(cls: type) -> list[str]:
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
    untyped.PlainData: {},
}


class _Builder:
    def __init__(self) -> None:
        self.classes = list(registered_classes().values())
        self.definitions: dict[str, Schema] = {}
        self.pending: list[type] = []
        self._untagged: dict[type, str] = {}
        self._families: dict[tuple[type, ...], str] = {}

    def name(self, cls: type) -> str:
        """A class's tag, or for one with none a name that no tag can have."""
        if cls in HEADERS:
            return tag_of(cls)
        return self._untagged.setdefault(cls, f"@{_identifier(cls)}-{len(self._untagged)}")

    def _refer(self, cls: type) -> Schema:
        if self.name(cls) not in self.definitions:
            self.definitions[self.name(cls)] = {}
            self.pending.append(cls)
        return _reference(self.name(cls))

    def family(self, field: fields.Nested) -> Schema:
        bases = field.bases
        if bases not in self._families:
            # "@" keeps the name apart from every tag, and the count from bases that share a name.
            name = self._families[bases] = f"@{_identifier(bases[0])}.{len(self._families)}"
            choice = self._choice_by_tag([cls for cls in self.classes if issubclass(cls, bases)])
            if concrete := [self._refer(cls) for cls in field.concrete]:
                choice = {"if": {"required": [TAG]}, "then": choice, "else": {"anyOf": concrete}}
            self.definitions[name] = choice
        return _reference(self._families[bases])

    def _choice_by_tag(self, members: list[type]) -> Schema:
        # With anyOf, a validator would descend into every member at every level.
        branches = [
            {
                "if": {"properties": {TAG: {"enum": _names(cls)}}, "required": [TAG], "type": "object"},
                "then": self._refer(cls),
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

    def config(self, cls: type) -> Schema:
        declared, version = schema_of(cls), HEADERS[cls][VERSION] if cls in HEADERS else 1
        properties: Schema = {SCHEMA_KEY: {"type": "string"}}
        if cls in HEADERS:
            properties[TAG] = {"enum": _names(cls)}
        properties[VERSION] = {"const": version}
        for name, field in declared.fields.items():
            properties[name] = self.field(field)
            if name in declared.written_defaults:
                properties[name] |= {"default": declared.written_defaults[name]}
        properties |= {alias: properties[name] for alias, name in declared.aliases.items()}
        # A field that has another spelling may be given under that.
        required = [name for name in declared.mandatory if name not in declared.aliases.values()]
        summary = (cls.__doc__ or "").strip().partition("\n")[0]
        # A dataclass with no docstring gets its signature as one, with the defaults of its secrets.
        summary = "" if summary.startswith(f"{cls.__name__}(") else summary
        described = _object(properties, required if version == 1 else [VERSION, *required])
        described["additionalProperties"] = declared.extra is not None
        return {"title": cls.__name__, "description": summary, **described}

    def field(self, field: Field) -> Any:
        match field:
            case _ if type(field) in _FIXED:
                return deepcopy(_FIXED[type(field)])
            case fields.Choice():
                return {"enum": [encode(written) for written in field.written]}
            case fields.NumpyScalar():
                return self.field(field.number)
            case fields.Nested():
                return self.family(field)
            case untyped.Everyday():
                is_text = field.converter.tag.startswith(("pathlib.", "uuid."))
                wrapped = {"type": "object", "maxProperties": 1}
                return {"anyOf": [{"type": "string"}, wrapped]} if is_text else {}
            case adopted_fields.Secret():
                return {"writeOnly": True}
            case adopted_fields.Held() if field.converts and any(map(_is_foreign, all_parts(field))):
                return {}
            case adopted_fields.Held():
                return {"anyOf": [self.field(field.inner), _object({f"@{VALUE}": {}})]}
            case containers.Items():
                return self._items(field)
            case containers.Entries():
                return self._entries(field)
            case containers.Union():
                return {"anyOf": [self.field(member) for member in field.members]}
            case containers.Checked():
                described = {"description": field.description} if field.description else {}
                return {"allOf": [self.field(field.inner), *map(_constraint, field.checks)], **described}
        raise TypeError(f"no JSON Schema for {field!r}")

    def _items(self, field: containers.Items) -> Schema:
        parts = [self.field(part) for part in field.parts]
        is_fixed = isinstance(field, containers.FixedItems)
        items = _tuple(parts) if is_fixed else {"type": "array", "items": parts[0]}
        kinds = {"^@(" + "|".join(containers.COLLECTIONS) + ")$": items}
        wrapped = {"type": "object", "patternProperties": kinds, "additionalProperties": False}
        return items if field.frozen else {"anyOf": [items, wrapped | {"minProperties": 1}]}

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
