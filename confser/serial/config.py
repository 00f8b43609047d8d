"""The base of every config, and the schema that its annotations give."""

import dataclasses
import sys
from collections.abc import Mapping
from functools import cached_property
from types import SimpleNamespace
from typing import Any, ClassVar, TypeVar, dataclass_transform, get_type_hints

from marshmallow import ValidationError

from confser.errors import RegistrationError
from confser.serial.fields import Field, Loader
from confser.serial.hints import field_for
from confser.serial.problems import MAX_REPORTED, report, suggest
from confser.serial.tree import TOO_DEEP
from confser.serial.values import TAG, VERSION, Record


class ClassSchema:
    """The fields and the checked defaults of one class. Constructors and loads both go through `read`."""

    def __init__(self, cls: type["Config"], scope: Mapping[str, Any]) -> None:
        self.name = cls.__name__
        self.fields: dict[str, Field] = {}
        self.defaults: dict[str, Any] = {}
        for declared in dataclasses.fields(cls):
            try:
                self._add(declared, _field_of(cls, declared, scope))
            except RegistrationError as error:
                raise RegistrationError(f"{cls.__qualname__}.{declared.name}: {error}") from None

    def _add(self, declared: dataclasses.Field[Any], field: Field) -> None:
        if not declared.init:
            raise RegistrationError("a field cannot have init=False; use functools.cached_property")
        self.fields[declared.name] = field
        default = declared.default
        if declared.default_factory is not dataclasses.MISSING:
            default = declared.default_factory()
        if default is not dataclasses.MISSING:
            try:
                self.defaults[declared.name] = field.read(default, None)
            except ValidationError as error:
                raise RegistrationError(f"the default is not valid: {report(error)}") from None

    def read(self, given: Mapping[Any, Any], loader: Loader | None) -> dict[str, Any]:
        values = self.defaults.copy()
        errors: dict[Any, Any] = {}
        for name, value in given.items():
            field = self.fields.get(name)
            if field is not None:
                try:
                    values[name] = field.read(value, loader)
                except ValidationError as error:
                    errors[name] = error.messages
            elif name != TAG and name != VERSION:
                hint = suggest(name, self.fields) if len(errors) < MAX_REPORTED else ""
                errors[name] = [f"{self.name} has no such field{hint or self._listing}"]
        if len(values) < len(self.fields):
            for name, field in self.fields.items():
                if name not in values and name not in errors:
                    errors[name] = [f"missing; {self.name} needs {field.expected} here"]
        if errors:
            raise ValidationError(errors)
        return values

    @cached_property
    def _listing(self) -> str:
        return f"; its fields are {', '.join(self.fields)}" if self.fields else ""


def _field_of(cls: type["Config"], declared: dataclasses.Field[Any], scope: Mapping[str, Any]) -> Field:
    """The field for one annotation, made once for the class that declares it and its subclasses."""
    lineage = reversed(cls.__mro__)
    owner = next(base for base in lineage if declared in vars(base).get("__dataclass_fields__", {}).values())
    made: dict[str, Field] = vars(owner).get("_own_fields", {})
    if declared.name not in made:
        module = getattr(sys.modules.get(owner.__module__), "__dict__", {})
        nested = {name: value for name, value in vars(owner).items() if isinstance(value, type)}
        names = {**scope, **nested, owner.__name__: owner if issubclass(owner, Config) else cls}
        holder = SimpleNamespace(__annotations__={"hint": declared.type})
        made[declared.name] = field_for(get_type_hints(holder, module, names, include_extras=True)["hint"])
    return made[declared.name]


def schema_of(cls: type["Config"]) -> ClassSchema:
    if cls._schema is None:
        try:
            cls._schema = ClassSchema(cls, {})
        except NameError as error:
            raise RegistrationError(f"{cls.__qualname__} has an unresolved annotation: {error}") from None
    return cls._schema


def as_dataclass(cls: type[Any]) -> None:
    dataclasses.dataclass(cls, frozen=True, eq=False, repr=False)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Config(Record):
    """The base of every config. A subclass is a frozen dataclass whose constructor checks its arguments."""

    _schema: ClassVar[ClassSchema | None] = None
    _own_fields: ClassVar[dict[str, Field]]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__post_init__ is not Config.__post_init__ or "__init__" in vars(cls):
            raise RegistrationError(
                f"{cls.__qualname__} defines __init__ or __post_init__, which loading does not run. Declare "
                "fields by annotation, check them in validate(), and derive values with cached_property"
            )
        cls._header = None
        cls._schema = None
        cls._own_fields = {}
        inherited = getattr(cls, "__dataclass_fields__", {})
        # Given no docstring, dataclass spends half its time on making one.
        documentation, cls.__doc__ = cls.__doc__, cls.__name__
        as_dataclass(cls)
        cls.__doc__ = documentation
        cls._field_names = tuple(field.name for field in dataclasses.fields(cls))
        for name in cls._field_names:
            if name in vars(cls) and cls.__dataclass_fields__[name] is inherited.get(name):
                raise RegistrationError(
                    f"{cls.__qualname__}.{name} overrides a field, so it needs an annotation"
                )

    def validate(self) -> None:
        """Check the fields against each other, raising `ConfigError`. Runs on construction and on load."""

    def __post_init__(self) -> None:
        self.__setstate__(self._values())
        try:
            self.validate()
        except ValidationError as error:
            raise report(error, type(self).__name__) from None

    def __getstate__(self) -> dict[str, Any]:
        # Cached properties stay behind: a hash, for one, is different in the next process.
        return self._values()

    def __setstate__(self, values: dict[str, Any]) -> None:
        cls = type(self)
        try:
            self.__dict__.update(schema_of(cls).read(values, None))
        except ValidationError as error:
            raise report(error, cls.__name__) from None
        except RecursionError:
            raise report(ValidationError(TOO_DEEP), cls.__name__) from None


C = TypeVar("C", bound=Config)


def replace(config: C, /, **changes: Any) -> C:
    """A copy of `config` with some fields changed, checked like a new one."""
    cls = type(config)
    if not changes.keys() <= set(cls._field_names):
        try:
            schema_of(cls).read(config._values() | changes, None)
        except ValidationError as error:
            raise report(error, cls.__name__) from None
    return cls(**config._values() | changes)
