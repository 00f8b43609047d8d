"""The base of every config, and the schema that its annotations give."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar, dataclass_transform

from marshmallow import ValidationError

from confser.errors import ConfigError, RegistrationError
from confser.serial.adopted import AdoptedSchema, copied
from confser.serial.adopted_fields import Secret, UnsavedSecret
from confser.serial.class_schemas import SCHEMAS, ClassSchema, schema_of
from confser.serial.containers import Items
from confser.serial.field_base import Field, Loader, all_parts
from confser.serial.fields import Nested
from confser.serial.hints import field_for, resolve
from confser.serial.layouts import SECRET_NAMES, layout_of
from confser.serial.problems import TOO_DEEP, report, show
from confser.serial.tree import encode
from confser.serial.unrolling import unrolled_load, unrolled_write
from confser.serial.untyped import Everyday
from confser.serial.values import Record

C = TypeVar("C", bound="Config")


class ConfigSchema(ClassSchema):
    """The fields and the checked defaults of a `Config`. Constructors and loads both go through `read`."""

    def __init__(self, cls: type["Config"], scope: Mapping[str, Any]) -> None:
        super().__init__(cls)
        self._defaults: dict[str, Any] = {}
        # A value has passed its field already, so most are written with no further look at that.
        self._annotated: set[str] = set()
        self.secrets = SECRET_NAMES.intersection(cls._field_names)
        for declared in dataclasses.fields(cls):
            try:
                self._add(declared, _field_of(cls, declared, scope))
            except RegistrationError as error:
                raise RegistrationError(f"{cls.__qualname__}.{declared.name}: {error}") from None

    def _add(self, declared: dataclasses.Field[Any], field: Field) -> None:
        if not declared.init:
            raise RegistrationError("a field cannot have init=False; use functools.cached_property")
        self.fields[declared.name] = Secret(field, declared.name) if declared.name in self.secrets else field
        if any(map(_stands_for_a_tag, all_parts(field))):
            self._annotated.add(declared.name)
        default = declared.default
        if declared.default_factory is not dataclasses.MISSING:
            default = declared.default_factory()
        if default is dataclasses.MISSING:
            self.required.add(declared.name)
        else:
            try:
                self._defaults[declared.name] = field.read(default, None)
            except ValidationError as error:
                raise RegistrationError(f"the default is not valid: {report(error)}") from None

    @property
    def defaults(self) -> dict[str, Any]:
        return self._defaults

    def load_any(self, tree: Mapping[Any, Any], loader: Loader) -> Any:
        unknown_before = loader.unknown_count
        values = self.read(tree, loader)
        # A default may be a mutable dataclass, which no two configs may share.
        defaults = {name: copied(value) for name, value in self._defaults.items() if name not in values}
        return self._validated(assemble(self.cls, defaults | values), loader, unknown_before)

    def _validated(self, config: Any, loader: Loader, unknown_before: int) -> Any:
        # Checks across fields would ask an opaque child, or an unsaved secret, for what it lacks.
        if loader.unknown_count == unknown_before and not (self.secrets and _lacks_a_secret(config)):
            try:
                config.validate()
            except (ConfigError, ValidationError):
                raise
            except Exception as error:
                raise ConfigError(f"{self.name} does not accept these values: {error!r}") from error
        return config

    def unrolled(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        if self.secrets:
            return self.load_any, self.write_any
        making = ["config = new(cls)", "values = config.__dict__"]
        making += [f"values[{name!r}] = v{index}" for index, name in enumerate(self.fields)]
        has_checks = self.cls.validate is not Config.validate
        making += ["return validated(config, loader, unknown_before)" if has_checks else "return config"]
        return unrolled_load(self, making, new=object.__new__, validated=self._validated), unrolled_write(
            self
        )

    def write_field(self, instance: Any, name: str, value: Any) -> Any:
        return self.fields[name].write(value) if name in self._annotated else encode(value)


def _lacks_a_secret(config: "Config") -> bool:
    return any(isinstance(getattr(config, name, None), UnsavedSecret) for name in SECRET_NAMES)


def _stands_for_a_tag(field: Field) -> bool:
    if isinstance(field, Nested):
        return bool(field.untagged)
    return isinstance(field, Everyday) or (isinstance(field, Items) and field.kind is frozenset)


def assemble(cls: type[C], values: dict[str, Any]) -> C:
    """An instance of values that are already checked, which its constructor would check again."""
    config = object.__new__(cls)
    config.__dict__.update(values)
    return config


def _field_of(cls: type["Config"], declared: dataclasses.Field[Any], scope: Mapping[str, Any]) -> Field:
    """The field for one annotation, made once for the class that declares it and its subclasses."""
    lineage = reversed(cls.__mro__)
    owner = next(base for base in lineage if declared in vars(base).get("__dataclass_fields__", {}).values())
    made: dict[str, Field] = vars(owner).get("_own_fields", {})
    if declared.name not in made:
        names = {**scope, owner.__name__: owner if issubclass(owner, Config) else cls}
        made[declared.name] = field_for(resolve(declared.type, owner, names))
    return made[declared.name]


def _make_schema(cls: type) -> ClassSchema:
    if (layout := layout_of(cls)) is not None:
        return AdoptedSchema(cls, layout)
    if not issubclass(cls, Config):
        raise ConfigError(f"{show(cls)} is not a Config, a dataclass, or an attrs or pydantic class")
    try:
        return ConfigSchema(cls, {})
    except NameError as error:
        raise RegistrationError(f"{cls.__qualname__} has an unresolved annotation: {error}") from None


SCHEMAS.make = _make_schema


def as_dataclass(cls: type[Any]) -> None:
    dataclasses.dataclass(cls, frozen=True, eq=False, repr=False)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Config(Record):
    """The base of confser's own configs, and of yours if you like: a frozen dataclass that checks its fields.

    Declare the fields by annotation, and [`register`][confser.serial.register] the class to save it.
    `KW_ONLY`, `ClassVar`, `field(default_factory=...)`, `functools.cached_property` and inheritance work as
    in a dataclass. In place of `__init__` and `__post_init__`, write `validate`.

    A config can be hashed, copied and pickled, and prints as the code that builds it. In comparisons NaN
    equals NaN, `-0.0` differs from `0.0`, and the order of a mapping does not count.

    Raises:
        ConfigError: An argument does not fit its annotation, or `validate` refuses it.

    Examples:
        >>> class Model(cs.Config):
        ...     widths: list[int]
        ...     dropout: float = 0.1
        >>> Model([64, 32]).widths
        (64, 32)
        >>> Model([64, 3.5])
        Traceback (most recent call last):
        confser.errors.ConfigError: ...widths[1]...
    """

    _own_fields: ClassVar[dict[str, Field]]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__post_init__ is not Config.__post_init__ or "__init__" in vars(cls):
            raise RegistrationError(
                f"{cls.__qualname__} defines __init__ or __post_init__, which loading does not run. Declare "
                "fields by annotation, check them in validate(), and derive values with cached_property"
            )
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
        """Override this to check the fields against each other. It runs on construction and on load.

        Raises:
            ConfigError: The fields do not go together.
        """

    def __post_init__(self) -> None:
        self.__setstate__(self._values())
        try:
            if SECRET_NAMES.isdisjoint(self._field_names) or not _lacks_a_secret(self):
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
