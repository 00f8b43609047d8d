"""Reads and writes a class from elsewhere, which keeps its own constructor and its own kinds of value."""

import copy
import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any

from marshmallow import ValidationError

from confser.errors import ConfigError, RegistrationError
from confser.serial import everyday
from confser.serial.adopted_fields import NO_DEFAULT, NOT_SAVED, Held, Kept, Secret, UnsavedSecret
from confser.serial.class_schemas import SCHEMAS, ClassSchema
from confser.serial.containers import unchecked
from confser.serial.field_base import Loader
from confser.serial.hints import field_for, resolve
from confser.serial.layouts import Declared, Layout, layout_of, mentions
from confser.serial.problems import show
from confser.serial.secrets import secrets_in
from confser.serial.tree import VALUE, encode, wrapper_tag
from confser.serial.unrolling import unrolled_load, unrolled_write
from confser.serial.untyped import EXACT_DATA
from confser.serial.values import children, identity, is_record

# The local classes that a class's postponed annotations may name.
SCOPES: dict[type, Mapping[str, Any]] = {}


def _is_secret_type(hint: Any) -> bool:
    converters = (everyday.converter_for(part) for part in mentions(hint) if isinstance(part, type))
    return any(converter is not None and converter.tag == everyday.SECRET for converter in converters)


class AdoptedSchema(ClassSchema):
    def __init__(self, cls: type[Any], layout: Layout) -> None:
        super().__init__(cls)
        self.layout = layout
        for name, declared in layout.declared.items():
            hint = self._resolved(declared)
            if _is_secret_type(hint):
                layout.secrets.add(name)
            hint = Any if declared.has_own_form else hint
            default = declared.default() if declared.default else NO_DEFAULT
            field = field_for(hint, frozen=False, or_none=default is None)
            self.fields[name] = Held(field, layout, declared.converts, default)
            if name in layout.secrets:
                self.fields[name] = Secret(self.fields[name], name)
            self.aliases |= {alias: name for alias in declared.aliases if alias not in layout.declared}
        self.secrets = frozenset(layout.secrets)
        if layout.is_open:
            self.extra = Held(EXACT_DATA, layout)
        elif not layout.fills_in:
            self.required = set(self.mandatory)

    def _resolved(self, declared: Declared) -> Any:
        lineage = self.cls.__mro__
        owner = next((c for c in lineage if declared.name in inspect.get_annotations(c)), self.cls)
        try:
            return resolve(declared.hint, owner, {**SCOPES.get(self.cls, {}), owner.__name__: owner})
        except (NameError, AttributeError, TypeError, SyntaxError):
            return Any  # Such as a name that is imported only for type checkers.

    @cached_property
    def mandatory(self) -> list[str]:
        return [name for name, declared in self.layout.declared.items() if declared.required]

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """Those that are the same each time, which a time or a random id is not."""
        defaults = {}
        for name in self.public:
            declared = self.layout.declared[name]
            if make := declared.default or declared.factory:
                first = make()
                if declared.default or identity(first) == identity(make()):
                    defaults[name] = first
        return defaults

    def load_any(self, tree: Mapping[Any, Any], loader: Loader) -> Any:
        values = self.read(tree, loader)
        kept = [name for name in values if isinstance(tree.get(name), Kept)]
        is_whole = loader.is_saved and not kept and all(name in values for name in self.arguments)
        is_held = is_whole or (loader.is_saved and loader.has_migrated)
        held = [name for name in values if name not in self.secrets] if is_held else kept
        written = tree if is_whole and loader.is_written else None
        try:
            return self.build(values, held, written, may_lack_secrets=loader.is_written)
        except ValidationError as error:
            if isinstance(faults := error.messages, dict):
                # The class names a field by its alias, and the file perhaps otherwise.
                spelt = {self.aliases.get(key, key): key for key in tree}
                error.messages = {spelt.get(self.aliases.get(key, key), key): faults[key] for key in faults}
            raise

    def build(
        self, values: dict[str, Any], held: list[str], written: Any = None, *, may_lack_secrets: bool = False
    ) -> Any:
        """An instance, as `_constructed` gives it. Its constructor never sees an `UnsavedSecret`."""
        unsaved = {name: values[name] for name in self.secrets if isinstance(values.get(name), UnsavedSecret)}
        if unsaved:
            values = {name: value for name, value in values.items() if name not in unsaved}
            held = [name for name in held if name not in unsaved]
            # The class may find them itself, as pydantic's settings do in the environment.
            with suppress(ValidationError):
                return self._constructed(values, held, written)
        try:
            blanks = {name: self._secret(name, "") for name in unsaved}
            instance = self._constructed(values | blanks, held, written)
        except ValidationError as error:
            if may_lack_secrets or unsaved:
                with suppress(ValidationError):
                    return self._with_stand_ins(values, unsaved, held, written)
            faults = error.messages if isinstance(error.messages, dict) else {}
            # A check that names no other field is taken to object to the blanks.
            if unsaved and {self.aliases.get(key, key) for key in faults} <= {*unsaved, None}:
                return self.layout.assemble(values | unsaved)
            raise
        for name, secret in unsaved.items():
            if not getattr(instance, name, None):  # Or its constructor has filled the blank.
                self.layout.assign(instance, name, secret)
        return instance

    def _with_stand_ins(
        self, values: dict[str, Any], required: dict[str, Any], held: list[str], written: Any
    ) -> Any:
        """For a class that needs a secret to be set, as where pushing to a hub needs a token."""
        declared = self.layout.declared
        unsaved = {
            name: make()
            for name in self.secrets & declared.keys() - values.keys()
            if (make := declared[name].default)
        } | required
        if not unsaved:
            raise ValidationError("no secret is missing")
        instance = self._constructed(
            values | {name: self._secret(name, "not saved") for name in unsaved}, held, written
        )
        for name, value in unsaved.items():
            self.layout.assign(instance, name, value)
        return instance

    @cached_property
    def arguments(self) -> list[str]:
        """The fields that the constructor takes and a file holds."""
        return [name for name in self.public if self.layout.declared[name].argument]

    def _secret(self, name: str, text: str) -> Any:
        """This text as a secret, or None for one of another kind."""
        field = unchecked(self.fields[name])
        with suppress(ValidationError):
            return field.read(text.encode() if "bytes" in field.expected.lower() else text, None)
        return None

    def _constructed(self, values: dict[str, Any], held: list[str], written: Mapping[Any, Any] | None) -> Any:
        """An instance from the class's constructor. The `held` values have been through that once already.

        If they come from a tree that confser has `written`, they stay, though the constructor may convert
        their types. Otherwise it may derive a value or put it in a normal form again; but one that it changes
        every time, by scaling it or adding to it, is put back.
        """
        if not (held and self.layout.has_hooks):
            return self._construct(values)
        # pydantic does not validate a default, and so might change or refuse one that it was given.
        fields = {name: field for name in held if isinstance(field := self.fields.get(name), Held)}
        unset = {
            name
            for name, field in fields.items()
            if self.layout.skips_defaults and field.is_default(values[name])
        }
        given = {name: value for name, value in values.items() if name not in unset}
        instance = self._construct(copied(given))
        now = self.layout.values(instance)
        changed = {
            name: now[name]
            for name in held
            if type(now.get(name)) is type(values[name]) and identity(now.get(name)) != identity(values[name])
        }
        if written is not None:
            back = [name for name in held if name in changed or wrapper_tag(written.get(name)) == VALUE]
        else:
            back = self._changed_again(given, changed)
        for name in back:
            self.layout.assign(instance, name, values[name])
        return instance

    def _changed_again(self, given: dict[str, Any], changed: dict[str, Any]) -> list[str]:
        if changed:
            with suppress(ValidationError):
                again = self.layout.values(self._construct(copied(given | changed)))
                return [name for name in changed if identity(again.get(name)) != identity(changed[name])]
        return []

    def _construct(self, values: dict[str, Any]) -> Any:
        try:
            return self.layout.build(values)
        except RecursionError:
            raise
        except Exception as error:
            reason = str(error) if isinstance(error, ConfigError) else repr(error)
            refusal = f"{self.name} does not accept these values: {reason}"
            messages = error.messages if isinstance(error, ValidationError) else [refusal]
            found = chain.from_iterable(secrets_in(values, self.secrets).values())
            secrets = [text for text in found if len(text) > 3]  # Stars for a short one would garble it all.
            # A traceback would print the cause, and with it a secret that the class quoted.
            raise ValidationError(_without(secrets, messages)) from None if secrets else error

    def unrolled(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        if self.layout.has_hooks or len(self.arguments) < len(self.fields):
            return self.load_any, self.write_any
        declared = self.layout.declared.values()
        arguments = ", ".join(f"{field.argument}=v{index}" for index, field in enumerate(declared))
        making = [f"try: return cls({arguments})", "except Exception: return general(tree, loader)"]
        return unrolled_load(self, making), unrolled_write(self)

    def write_any(self, instance: Any) -> dict[str, Any]:
        return {name: tree for name, tree in super().write_any(instance).items() if tree is not NOT_SAVED}

    def write_field(self, instance: Any, name: str, value: Any) -> Any:
        field, declared = self.fields.get(name, self.extra), self.layout.declared.get(name)
        assert isinstance(field, Held)
        if not isinstance(name, str) or name.startswith("@"):
            raise ValidationError(f"{show(name)} cannot be the name of a field")
        try:
            if declared is not None and declared.has_own_form:
                return encode(self.layout.own_form(instance, name), exact=True)
            return field.write(value)
        except ValidationError:
            if declared is not None and declared.argument is None:
                return NOT_SAVED  # The constructor makes it.
            if not (field.inner is EXACT_DATA and declared is not None):
                with suppress(ValidationError):
                    return self._as_argument(instance, name, value, field)
            raise

    def _as_argument(self, instance: Any, name: str, value: Any, field: Held) -> Any:
        """The plain data from which the constructor made a value whose class a file cannot name."""
        if self.layout.has_own_forms and not is_record(value) and not field.nests and not callable(value):
            return encode(self.layout.own_form(instance, name), exact=True)
        if self.layout.has_hooks and not self.layout.has_own_forms and everyday.to_plain(value):
            return field.inner.write(_flattened(value))
        raise ValidationError("no such form")


def _without(secrets: list[str], messages: Any) -> Any:
    if isinstance(messages, dict):
        return {key: _without(secrets, inner) for key, inner in messages.items()}
    if isinstance(messages, list):
        return [_without(secrets, inner) for inner in messages]
    return re.sub("|".join(map(re.escape, secrets)), "***", messages) if secrets else messages


def _flattened(value: Any) -> Any:
    converter = everyday.converter_for(type(value))
    if converter is not None and converter.tag in ("fields", "enum"):
        value = converter.dump(value)
    if isinstance(value, dict):
        return {key: _flattened(item) for key, item in value.items()}
    return list(map(_flattened, value)) if isinstance(value, list) else value


def copied(value: Any) -> Any:
    """A copy that shares no list, dict, set or adopted instance with the value."""
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(copied, value))
    layout = layout_of(type(value))
    if layout is not None and not isinstance(value, tuple):
        value = copy.copy(value)
        for name, item in children(value):
            if (twin := copied(item)) is not item:
                layout.assign(value, name, twin)
    return value


def check_adoptable(layout: Layout) -> None:
    for name, field in getattr(layout.cls, "__dataclass_fields__", {}).items():
        is_init_only = name not in layout.declared and "InitVar" in str(field.type)
        if is_init_only and field.default is dataclasses.MISSING:
            raise RegistrationError(
                f"{layout.cls.__qualname__}.{name} is an InitVar with no default. An instance does not keep "
                "it, so could not be built again; give it a default, or make it a field"
            )


def forget_schemas() -> None:
    for cls in [cls for cls, schema in SCHEMAS.items() if isinstance(schema, AdoptedSchema)]:
        del SCHEMAS[cls]


everyday.ON_REGISTER.append(forget_schemas)
