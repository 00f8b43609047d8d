"""What wraps each field of an adopted class."""

from contextlib import suppress
from functools import cached_property
from typing import Any

from marshmallow import ValidationError

from confser.errors import ConfigError, Remedy
from confser.serial import everyday
from confser.serial.containers import Checked
from confser.serial.field_base import Field, Loader, all_parts
from confser.serial.fields import Nested
from confser.serial.layouts import Layout
from confser.serial.tree import VALUE, encode, is_tagged, wrapper_tag
from confser.serial.untyped import EXACT_DATA
from confser.serial.values import TAG, is_record, loose_identity

NO_DEFAULT = object()
NOT_SAVED = object()
_NUMBERS = {bool, int, float}


class Kept:
    """A value that the class already held, to be handed to its constructor with no check."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Held(Checked):
    """A field of an adopted class. Nothing enforces its annotation, so it may hold something else."""

    def __init__(self, inner: Field, layout: Layout, converts: bool = False, default: Any = NO_DEFAULT):
        super().__init__(inner, (), "")
        self._has_hooks = layout.has_hooks
        self.converts = converts
        self._default = default

    def read(self, value: Any, loader: Loader | None) -> Any:
        if isinstance(value, Kept):
            return value.value
        if loader is not None and wrapper_tag(value) == VALUE:
            value = EXACT_DATA.read(value[f"@{VALUE}"], loader)
            self._tolerate(value)
            return value
        try:
            return self.inner.read(value, loader)
        except ValidationError:
            if self.is_default(value):
                return value
            if self._has_hooks and loader is not None and is_tagged(value) and isinstance(value[TAG], type):
                return loader.load(value)  # What the constructor made, opened by `override`.
            # Left to the class, a nested mapping would miss its migrations and its check for unknown keys.
            if self.converts and not (loader is not None and self.nests and _has_mapping(value)):
                with suppress(ValidationError):
                    return EXACT_DATA.read(value, loader)
            raise

    def write(self, value: Any) -> Any:
        try:
            return self.inner.write(value)
        except ValidationError as error:
            with suppress(ValidationError):
                self._tolerate(value)
                return {f"@{VALUE}": encode(value, exact=True)}
            raise error from None

    def _tolerate(self, value: Any) -> None:
        """A constructor may have made anything. Otherwise the value must be near to one that fits."""
        is_number = type(value) in _NUMBERS and type(value) not in self.takes and _NUMBERS & set(self.takes)
        if not (self._has_hooks or value is None or is_number or self.is_default(value)):
            try:
                self.inner.read(value, None)
            except ValidationError:
                if (pair := everyday.to_plain(value)) is None or is_record(value):
                    raise
                self.inner.read(pair[1], None)

    def is_default(self, value: Any) -> bool:
        return self._default is not NO_DEFAULT and loose_identity(value) == loose_identity(self._default)

    @cached_property
    def nests(self) -> bool:
        return any(isinstance(part, Nested) and part.untagged for part in all_parts(self.inner))


def _has_mapping(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(map(_has_mapping, value)))


class UnsavedSecret:
    """Stands for a secret that has no default, in a config that was loaded. It is false, and has no text."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"<the secret {self._name}, which is never saved>"

    def __bool__(self) -> bool:
        return False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UnsavedSecret)

    def __hash__(self) -> int:
        return 0

    def __str__(self) -> str:
        raise self._error()

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name if name.startswith("_") else str(self._error()))

    def _error(self) -> ConfigError:
        remedy = Remedy("replace", f"set it with confser.replace(config, {self._name}=...)", self._name)
        return ConfigError(f"{self._name} is a secret, so it was not saved with this config", remedy=remedy)


class Secret(Checked):
    """Read if a typed file gives it, and never shown in a message."""

    def __init__(self, inner: Field, name: str) -> None:
        super().__init__(inner, (), "")
        self._unsaved = UnsavedSecret(name)

    def read(self, value: Any, loader: Loader | None) -> Any:
        if wrapper_tag(value) == everyday.SECRET or isinstance(value, UnsavedSecret):
            return self._unsaved
        try:
            return self.inner.read(value, loader)
        except ValidationError:
            raise ValidationError(f"this secret is not {self.expected}") from None
