"""Configs whose class is not installed."""

from collections.abc import Mapping
from typing import Any, ClassVar

from confser.errors import ConfigError
from confser.serial.config import Config
from confser.serial.values import TAG, VERSION


class Opaque(Config):
    """Stands for a config whose tag is unknown, so that a tool can edit a file without its classes.

    Loading with `opaque=True` gives these. One fits any config field, and is written back as it was read, but
    for a `hub_token`. The configs inside it are opaque too, and are not migrated. Those around it skip
    `validate`.

    Args:
        node: The whole mapping that was read, with its `"@class"`.

    Examples:
        >>> unknown = cs.from_dict({"@class": "acme.Unknown", "size": 3}, opaque=True)
        >>> unknown.tag, unknown.fields
        ('acme.Unknown', {'size': 3})
    """

    node: Mapping[str, Any]
    _is_opaque: ClassVar[bool] = True

    def validate(self) -> None:
        if not isinstance(self.node.get(TAG), str):
            raise ConfigError(f'an opaque node needs a "{TAG}" key that holds text')

    @property
    def tag(self) -> str:
        """The tag that it was read with."""
        return str(self.node[TAG])

    @property
    def version(self) -> Any:
        """The version that it was read with, or 1 if it had none."""
        return self.node.get(VERSION, 1)

    @property
    def fields(self) -> dict[str, Any]:
        """All its other entries."""
        return {name: value for name, value in self.node.items() if name not in (TAG, VERSION)}
