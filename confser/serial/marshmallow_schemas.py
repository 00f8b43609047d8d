"""A config's fields as a marshmallow `Schema`, for programs that already speak marshmallow."""

from copy import copy
from functools import cache
from typing import Any

import marshmallow
from marshmallow import ValidationError

from confser.errors import ConfigError
from confser.serial.class_schemas import schema_of
from confser.serial.containers import Items
from confser.serial.fields import Nested
from confser.serial.reader import Reader
from confser.serial.registry import tag_of, version_of
from confser.serial.tree import decode
from confser.serial.values import TAG, VERSION


@cache
def marshmallow_schema(cls: type[Any]) -> marshmallow.Schema:
    """Make a marshmallow schema for a class, for a library that expects one.

    Args:
        cls: A registered class.

    Returns:
        A schema that dumps what `to_dict` does, and loads what `from_dict` does. Its `load` raises
            marshmallow's `ValidationError`.

    Raises:
        ConfigError: The class is not registered.

    Examples:
        >>> cs.marshmallow_schema(cs.Latest).load({"count": 3})
        Latest(count=3)
    """
    declared: dict[str, Any] = {
        TAG: marshmallow.fields.Constant(tag_of(cls)),
        VERSION: marshmallow.fields.Constant(version_of(cls)),
        **{name: copy(schema_of(cls).fields[name]) for name in schema_of(cls).public},
    }

    class ConfigSchema(marshmallow.Schema):
        class Meta:
            include = declared
            register = False

        def dump(self, obj: Any, *, many: bool | None = None) -> Any:
            return (Items(Nested(cls), list) if many else Nested(cls)).write(list(obj) if many else obj)

        def load(self, data: Any, *, many: bool | None = None, **options: Any) -> Any:
            field = Items(Nested(cls)) if many else Nested(cls)
            try:
                return field.read(decode(data), Reader())
            except ConfigError as error:
                raise ValidationError(str(error)) from None

    return ConfigSchema()
