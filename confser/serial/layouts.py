"""What a class from elsewhere says about its fields: a dataclass, attrs, pydantic or Transformers class.

This is the only module that tells those kinds apart. It imports none of their libraries, since a class of
theirs exists only once they are loaded.
"""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Annotated, Any, NamedTuple, TypeVar, get_args

from marshmallow import ValidationError

# Transformers masks these wherever it writes its arguments.
SECRET_NAMES = frozenset({"hub_token", "push_to_hub_token"})
_NAMED_SECRETS: dict[type, set[str]] = {}
_ABSENT = object()

T = TypeVar("T")


class NeverAdopted:
    """The base of confser's own configs, which are dataclasses with rules of their own."""


class Declared(NamedTuple):
    """One field. `argument` is the constructor's name for it, or None if the constructor does not take it."""

    name: str
    hint: Any
    argument: str | None
    required: bool
    default: Callable[[], Any] | None = None
    factory: Callable[[], Any] | None = None
    aliases: tuple[str, ...] = ()
    # The class converts what it is given, so it may take more than the annotation says.
    converts: bool = False
    secret: bool = False
    # The class reads it only in the form in which its own library writes it.
    has_own_form: bool = False


def tokens_in(mapping: Mapping[Any, Any]) -> dict[str, str]:
    """The secrets of a plain mapping. They are text, since a model may have a weight of such a name."""
    return {name: mapping[name] for name in SECRET_NAMES if name in mapping and type(mapping[name]) is str}


def without_tokens(mapping: Mapping[Any, Any]) -> Mapping[Any, Any]:
    tokens = tokens_in(mapping)
    return {key: item for key, item in mapping.items() if key not in tokens} if tokens else mapping


def cached_by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """`functools.cache`, whose annotations do not let a class through."""
    return cache(function)


def lineage(cls: type) -> Iterator[str]:
    """The names of a class and its bases, each with its top-level package, such as "pathlib.Path"."""
    for base in cls.__mro__:
        yield f"{str(base.__module__).partition('.')[0]}.{base.__name__}".removeprefix("builtins.")


def mentions(hint: Any) -> Iterator[Any]:
    """An annotation and all its parts."""
    yield getattr(hint, "__origin__", hint)
    for argument in get_args(hint):
        yield from mentions(argument)


def _constant(value: Any) -> Callable[[], Any]:
    return lambda: value


def _dataclass_fields(cls: type) -> Iterator[Declared]:
    for field in dataclasses.fields(cls):
        # "???" is how a Hydra structured config says that there is no default.
        lacks = field.default is dataclasses.MISSING or (
            type(field.default) is str and field.default == "???"
        )
        default = None if lacks else _constant(field.default)
        factory = None if field.default_factory is dataclasses.MISSING else field.default_factory
        required = field.init and not (default or factory)
        yield Declared(field.name, field.type, field.name if field.init else None, required, default, factory)


class Layout:
    """The fields of a class, and how to take an instance apart and to make one."""

    # Whether the constructor runs code of the class's own, which may change what it is given.
    has_hooks = False
    # Whether it takes keys that it does not declare.
    is_open = False
    # Whether it may find a required value elsewhere, such as in the environment.
    fills_in = False
    # Whether a default escapes the validation that the same value would get as an argument.
    skips_defaults = False
    has_own_forms = False
    is_frozen = False

    def __init__(self, cls: type[Any], declared: Iterator[Declared]) -> None:
        self.cls = cls
        self.declared = {field.name: field for field in declared}
        self.secrets = {name for name, field in self.declared.items() if field.secret or name in SECRET_NAMES}
        self.secrets.update(*(_NAMED_SECRETS.get(base, ()) for base in cls.__mro__))

    def add_secrets(self, names: Sequence[str]) -> None:
        """These hold for subclasses too."""
        _NAMED_SECRETS.setdefault(self.cls, set()).update(names)
        self.secrets.update(names)
        for layout in filter(None, map(layout_of, self.cls.__subclasses__())):
            layout.add_secrets(names)

    def values(self, instance: Any) -> dict[str, Any]:
        """The fields that are set, secrets included."""
        found = {name: getattr(instance, name, _ABSENT) for name in self.declared}
        return {name: value for name, value in found.items() if value is not _ABSENT}

    def public_values(self, instance: Any) -> dict[str, Any]:
        return {name: value for name, value in self.values(instance).items() if name not in self.secrets}

    def build(self, values: Mapping[str, Any]) -> Any:
        """A new instance, through the class's own constructor."""
        names = {name: self.declared[name].argument if name in self.declared else name for name in values}
        instance = self._construct({names[name] or "": values[name] for name in values if names[name]})
        for name, argument in names.items():
            if argument is None:
                self.assign(instance, name, values[name])
        return instance

    def _construct(self, arguments: dict[str, Any]) -> Any:
        return self.cls(**arguments)

    def assemble(self, values: Mapping[str, Any]) -> Any:
        """A new instance, with no validation."""
        instance = object.__new__(self.cls)
        for name, field in self.declared.items():
            if name not in values and (make := field.default or field.factory):
                self.assign(instance, name, make())
        for name, value in values.items():
            self.assign(instance, name, value)
        return instance

    def assign(self, instance: Any, name: str, value: Any) -> None:
        """Set a field with no check and no conversion."""
        object.__setattr__(instance, name, value)

    def own_form(self, instance: Any, name: str) -> Any:
        """A field as the class's own library writes it."""
        raise NotImplementedError


class _Dataclass(Layout):
    def __init__(self, cls: type[Any]) -> None:
        source = getattr(getattr(cls.__init__, "__code__", None), "co_filename", "")
        is_generated = source.startswith("<string>")
        super().__init__(cls, _dataclass_fields(cls) if is_generated else _as_constructor_has_them(cls))
        self.is_frozen = cls.__dataclass_params__.frozen
        self.has_hooks = hasattr(cls, "__post_init__") or not is_generated


def _as_constructor_has_them(cls: type[Any]) -> Iterator[Declared]:
    """A hand-written `__init__` may leave fields out, and keep other arguments under their own names."""
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    named = {
        each.name: each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
    takes_any = cls.__init__ is not object.__init__ and len(named) < len(parameters)
    for field in _dataclass_fields(cls):
        is_taken = takes_any or field.name in named
        yield field if is_taken else field._replace(argument=None, required=False)
    for name, parameter in named.items():
        if name not in cls.__dataclass_fields__:
            hint = Any if parameter.annotation is parameter.empty else parameter.annotation
            required = parameter.default is parameter.empty
            yield Declared(name, hint, name, required, None if required else _constant(parameter.default))


class _NamedTuple(Layout):
    is_frozen = True

    def __init__(self, cls: type[Any]) -> None:
        hints, defaults = getattr(cls, "__annotations__", {}), cls._field_defaults
        makers = {name: _constant(value) for name, value in defaults.items()}
        super().__init__(
            cls, (Declared(n, hints.get(n, Any), n, n not in makers, makers.get(n)) for n in cls._fields)
        )


class _Attrs(Layout):
    def __init__(self, cls: type[Any]) -> None:
        super().__init__(cls, map(self._declare, cls.__attrs_attrs__))
        self.is_frozen = cls.__setattr__.__name__ == "_frozen_setattrs"
        converts = any(field.converts for field in self.declared.values())
        self.has_hooks = converts or hasattr(cls, "__attrs_post_init__") or hasattr(cls, "__attrs_init__")

    @staticmethod
    def _declare(field: Any) -> Declared:
        attr = sys.modules["attr"]
        required = field.default is attr.NOTHING
        is_made = isinstance(field.default, attr.Factory)
        return Declared(
            field.name,
            field.type or Any,
            field.alias if field.init else None,
            required and field.init,
            None if required or is_made else _constant(field.default),
            field.default.factory if is_made and not field.default.takes_self else None,
            aliases=(field.alias,),
            converts=field.converter is not None,
        )


class _Pydantic(Layout):
    """A model, or one of pydantic's dataclasses."""

    has_hooks = has_own_forms = fills_in = True

    def __init__(self, cls: type[Any]) -> None:
        self._decorators = cls.__pydantic_decorators__
        self._is_model = not dataclasses.is_dataclass(cls)
        if self._is_model and not cls.__pydantic_complete__:
            cls.model_rebuild(raise_errors=False)
        self._options = cls.model_config if self._is_model else cls.__pydantic_config__
        super().__init__(cls, (self._declare(*pair) for pair in cls.__pydantic_fields__.items()))
        self.is_frozen = self._options.get("frozen") or not (
            self._is_model or not cls.__dataclass_params__.frozen
        )
        self.skips_defaults = "pydantic_settings.BaseSettings" not in lineage(cls)
        validators = self._decorators.model_validators.values()
        reshapes = any(validator.info.mode != "after" for validator in validators)
        self.is_open = reshapes or self._options.get("extra") == "allow"

    def _declare(self, name: str, field: Any) -> Declared:
        alias = field.validation_alias or field.alias
        aliases = tuple(each for each in getattr(alias, "choices", [alias]) if isinstance(each, str))
        argument = aliases[0] if aliases and self._options.get("validate_by_alias", True) else name
        has_default = not field.is_required() and field.default_factory is None
        extras = [*field.metadata, *filter(None, [field.description])]
        return Declared(
            name,
            Annotated[(field.annotation, *extras)] if extras else field.annotation,
            None if field.init is False else argument,
            field.is_required(),
            field.get_default if has_default else None,
            None if field.default_factory_takes_validated_data else field.default_factory,
            aliases,
            converts=True,
            secret=field.exclude is True,
            has_own_form=self._has_own_form(name, field.metadata),
        )

    def _has_own_form(self, name: str, metadata: list[Any]) -> bool:
        """Whether the field has both a serializer and a validator that reads what that wrote."""
        kinds = {type(extra).__name__ for extra in metadata}
        decorators = [
            *self._decorators.field_serializers.values(),
            *self._decorators.field_validators.values(),
        ]
        for info in (each.info for each in decorators if {name, "*"} & set(each.info.fields)):
            kinds.add(
                info.mode.title() + ("Serializer" if "Serializer" in type(info).__name__ else "Validator")
            )
        writes = kinds & {"PlainSerializer", "WrapSerializer"}
        reads = kinds & {"BeforeValidator", "PlainValidator", "WrapValidator"}
        return bool((writes and reads) or kinds & {"Json", "EncodedStr", "EncodedBytes"})

    def values(self, instance: Any) -> dict[str, Any]:
        return super().values(instance) | (getattr(instance, "__pydantic_extra__", None) or {})

    def _construct(self, arguments: dict[str, Any], strict: bool | None = None) -> Any:
        try:
            if not self._is_model or self.cls.__pydantic_root_model__:
                return self.cls(**arguments)
            return self.cls.model_validate(arguments, by_name=True, strict=strict)
        except sys.modules["pydantic_core"].ValidationError as error:
            # A strict model takes the text of an address or the like from JSON, so it must here too.
            if strict is None and all(fault["type"] == "is_instance_of" for fault in error.errors()):
                return self._construct(arguments, strict=False)
            # pydantic's own text quotes the input, which may be a secret.
            messages: dict[Any, Any] = {}
            for fault in error.errors():
                place = messages
                for key in fault["loc"]:
                    place = place.setdefault(key, {})
                place.setdefault(None, []).append(fault["msg"])
            raise ValidationError(messages) from None

    def assemble(self, values: Mapping[str, Any]) -> Any:
        return self.cls.model_construct(**values) if self._is_model else super().assemble(values)

    def assign(self, instance: Any, name: str, value: Any) -> None:
        extra = getattr(instance, "__pydantic_extra__", None)
        if name in self.declared or extra is None:
            super().assign(instance, name, value)
        else:
            extra[name] = value

    def own_form(self, instance: Any, name: str) -> Any:
        dump = self.cls.__pydantic_serializer__.to_python
        try:
            tree = dump(instance, mode="json", include={name}, by_alias=False, round_trip=True)
        except sys.modules["pydantic_core"].PydanticSerializationError as error:
            raise ValidationError(str(error)) from None
        return tree if getattr(self.cls, "__pydantic_root_model__", False) else tree[name]


class _Transformers(Layout):
    """A model's config or a generation config. Each keeps any keyword that it is given as an attribute."""

    has_hooks = is_open = True
    # The private attributes that hold a keyword. The others are bookkeeping.
    _PRIVATE: Mapping[str, str] = {
        "name_or_path": "_name_or_path",
        "output_attentions": "_output_attentions",
        "attn_implementation": "_attn_implementation_internal",
        "experts_implementation": "_experts_implementation_internal",
        "_from_model_config": "_from_model_config",
    }
    # Other nested configs it builds from a dict by itself.
    _NESTED: Mapping[str, str] = {
        "compile_config": "CompileConfig",
        "continuous_batching_config": "ContinuousBatchingConfig",
    }

    def __init__(self, cls: type[Any]) -> None:
        super().__init__(cls, _dataclass_fields(cls) if dataclasses.is_dataclass(cls) else iter(()))
        self.secrets |= {"token", "use_auth_token", *SECRET_NAMES}
        self._model_type = getattr(cls, "model_type", None)

    def values(self, instance: Any) -> dict[str, Any]:
        held = vars(instance)
        # A parent config finds the class of a nested one by its model type.
        values = {"model_type": self._model_type} if self._model_type else {}
        values |= {name: value for name, value in held.items() if name in self.declared or name[0] != "_"}
        return values | {name: held[key] for name, key in self._PRIVATE.items() if held.get(key) is not None}

    def _construct(self, arguments: dict[str, Any]) -> Any:
        for name in arguments:
            if name.startswith("_") and name not in self.declared and name not in self._PRIVATE:
                raise ValidationError({name: ["a file cannot set a private attribute"]})
        if arguments.get("model_type", _ABSENT) == self._model_type:
            del arguments["model_type"]
        for name, class_name in self._NESTED.items():
            if isinstance(arguments.get(name), dict):
                arguments[name] = getattr(sys.modules["transformers"], class_name)(**arguments[name])
        return self.cls(**arguments)

    def assign(self, instance: Any, name: str, value: Any) -> None:
        held = vars(instance)
        if name != "model_type" or value != self._model_type:
            held[self._PRIVATE[name] if self._PRIVATE.get(name) in held else name] = value


_TRANSFORMERS = {f"transformers.{name}Config" for name in ("PreTrained", "Pretrained", "Generation")}


@cached_by_class
def layout_of(cls: type) -> Layout | None:
    """None for a class that does not declare its fields in one of the known ways."""
    if issubclass(cls, NeverAdopted):
        return None
    if _TRANSFORMERS.intersection(lineage(cls)):
        return _Transformers(cls)
    if hasattr(cls, "__pydantic_fields__") and hasattr(cls, "__pydantic_decorators__"):
        return _Pydantic(cls)
    if hasattr(cls, "__attrs_attrs__"):
        return _Attrs(cls)
    if dataclasses.is_dataclass(cls):
        return _Dataclass(cls)
    return _NamedTuple(cls) if issubclass(cls, tuple) and hasattr(cls, "_field_defaults") else None
