"""The fields of one class, through which its instances are read and written."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

from marshmallow import ValidationError

from confser.serial.field_base import Field, Loader
from confser.serial.problems import MAX_REPORTED, suggest
from confser.serial.values import HEADERS, TAG, VERSION, values_of

# Unrolling takes as long as about this many uses save.
USES_BEFORE_UNROLLING = 100


class ClassSchema:
    # The field for keys that the class does not declare, if it takes any.
    extra: Field | None = None
    # Never written.
    secrets: frozenset[str] = frozenset()

    def __init__(self, cls: type[Any]) -> None:
        self.cls = cls
        self.name = cls.__name__
        self.fields: dict[str, Field] = {}
        self.required: set[str] = set()
        # Other keys under which a typed file may give a field.
        self.aliases: dict[str, str] = {}
        # The same as `load_any` and `write_any`, and faster once the class has been used enough.
        self.load: Callable[[Mapping[Any, Any], Loader], Any] = partial(self._counted, self.load_any)
        self.write: Callable[[Any], dict[str, Any]] = partial(self._counted, self.write_any)
        self._uses = 0

    def _counted(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._uses += 1
        if self._uses >= USES_BEFORE_UNROLLING:
            self.load, self.write = self.unrolled()
        return function(*arguments)

    def unrolled(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        raise NotImplementedError

    @property
    def defaults(self) -> dict[str, Any]:
        raise NotImplementedError

    def load_any(self, tree: Mapping[Any, Any], loader: Loader) -> Any:
        """The instance that a mapping of the current version describes."""
        raise NotImplementedError

    def read(self, given: Mapping[Any, Any], loader: Loader | None) -> dict[str, Any]:
        """The checked value of each field that is given."""
        values = {}
        errors: dict[Any, Any] = {}
        for key, value in given.items():
            if key in (TAG, VERSION):
                continue
            name = self.aliases.get(key, key)
            field = self.fields.get(name, self.extra if isinstance(name, str) else None)
            if field is None:
                errors[key] = [self.no_such_field(key, len(errors) < MAX_REPORTED)]
            elif name in values:
                errors[key] = [f"{name} is given more than once"]
            else:
                try:
                    values[name] = field.read(value, loader)
                except ValidationError as error:
                    values[name], errors[key] = None, error.messages
        if not values.keys() >= self.required:
            for name, field in self.fields.items():
                if name in self.required and name not in values:
                    errors[name] = [f"missing; {self.name} needs {field.expected} here"]
        if errors:
            raise ValidationError(errors)
        return values

    def no_such_field(self, key: Any, with_hint: bool = True) -> str:
        hint = suggest(key, self.fields) if with_hint else ""
        listing = f"; its fields are {', '.join(self.fields)}" if 0 < len(self.fields) <= 40 else ""
        return f"{self.name} has no such field{hint or listing}"

    def write_any(self, instance: Any) -> dict[str, Any]:
        tree = dict(HEADERS.get(self.cls, ()))
        errors = {}
        for name, value in values_of(instance).items():
            try:
                if name not in self.secrets:
                    tree[name] = self.write_field(instance, name, value)
                elif name in self.mandatory:
                    tree[name] = {"@secret": None}
            except ValidationError as error:
                errors[name] = error.messages
        if errors:
            raise ValidationError(errors)
        return tree

    def write_field(self, instance: Any, name: str, value: Any) -> Any:
        return self.fields[name].write(value)

    @cached_property
    def mandatory(self) -> list[str]:
        """The fields that have no default. `required` has those whose absence the class would not report."""
        return [name for name in self.fields if name in self.required]

    @cached_property
    def public(self) -> list[str]:
        """The declared fields that are written."""
        return [name for name in self.fields if name not in self.secrets]

    @cached_property
    def written_defaults(self) -> dict[str, Any]:
        """The tree of each default that can be written."""
        trees = {}
        for name, default in self.defaults.items():
            try:
                if name not in self.secrets:
                    trees[name] = self.fields[name].write(default)
            except ValidationError:
                continue
        return trees


class _Schemas(dict[type, ClassSchema]):
    make: Callable[[type], ClassSchema]
    """Set by `config`: a schema is made of fields, and a field for a nested class needs its schema."""

    def __missing__(self, cls: type) -> ClassSchema:
        return self.setdefault(cls, self.make(cls))


SCHEMAS = _Schemas()
schema_of: Callable[[type], ClassSchema] = SCHEMAS.__getitem__
