"""What every field is, and what it may ask of the reader of a document."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import marshmallow


class Loader(Protocol):
    # The document gives versions, so its values are those that instances held, and not what a person typed.
    is_saved: bool
    # It gives its class too, as every document does that confser writes.
    is_written: bool
    has_migrated: bool
    unknown_count: int

    def load(self, tree: dict[Any, Any], cls: type | None = None) -> Any:
        """The config that a dict describes. One with no tag needs `cls`."""

    def keeps(self, is_known: bool) -> bool:
        """Whether a wrapped value stays as it is written."""


class Field(marshmallow.fields.Field[Any]):
    expected = ""
    # The types that make this the member of a union to try, and to blame if the value is refused.
    takes: tuple[type, ...] = ()
    parts: Sequence["Field"] = ()

    def read(self, value: Any, loader: Loader | None) -> Any:
        """The checked form of a value. With no loader, nested configs must be live objects."""
        raise NotImplementedError

    def write(self, value: Any) -> Any:
        """The tree from which `read` gives an equal value."""
        raise NotImplementedError

    def _deserialize(self, value: Any, attr: str | None, data: Any, **kwargs: Any) -> Any:
        return self.read(value, None)

    def _serialize(self, value: Any, attr: str | None, obj: Any, **kwargs: Any) -> Any:
        return self.write(value)


def all_parts(field: Field) -> Iterator[Field]:
    """A field and those that it is made of. It does not enter nested classes."""
    yield field
    for part in field.parts:
        yield from all_parts(part)
