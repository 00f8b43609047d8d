"""Configs whose class is not installed."""

from collections.abc import Mapping
from typing import Any, ClassVar

from confser.errors import ConfigError
from confser.serial.config import Config
from confser.serial.values import TAG, VERSION


class Opaque(Config):
    """Stands for a config with an unknown tag. It fits any config field and is written back as it was read.

    `node` is the whole tagged mapping. The configs inside it are opaque too, and are not migrated.
    """

    node: Mapping[str, Any]
    _is_opaque: ClassVar[bool] = True

    def validate(self) -> None:
        if not isinstance(self.node.get(TAG), str):
            raise ConfigError(f'an opaque node needs a "{TAG}" key that holds text')

    @property
    def tag(self) -> str:
        return str(self.node[TAG])

    @property
    def version(self) -> Any:
        return self.node.get(VERSION, 1)

    @property
    def fields(self) -> dict[str, Any]:
        return {name: value for name, value in self.node.items() if name not in (TAG, VERSION)}
