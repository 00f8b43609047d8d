"""A config file, as it was written and as it loads."""

from pathlib import Path
from typing import Any

import confser as cs
from confser import serial
from confser.cli.inputs.sources import TRAINER_TAG, kind_of
from confser.errors import ConfigError, naming
from confser.serial.files import PARSERS
from confser.serial.formats import Steps, load_tree
from confser.serial.problems import with_article
from confser.serial.texts import check_size
from confser.serial.tree import decode, is_tagged
from confser.serial.values import TAG


class ConfigFile:
    """`cls` is its class if it has no tag at the top. `content` stands in for what is on disk."""

    def __init__(self, path: Path, cls: type | None = None, content: bytes | None = None) -> None:
        self.path, self.kind = path, kind_of(path)
        with naming(path):
            if not self.kind.is_config:
                raise ConfigError("it is not a config file")
            check_size(path.stat().st_size, "any format")
            self.content = path.read_bytes() if content is None else content
            # Not by its extension, which a backup lacks.
            self.tree, self._locate = PARSERS[f".{self.kind.name.lower()}"](self.content)
        self.is_tagged = is_tagged(self.tree)
        self.cls = None if self.is_tagged else cls

    def load(self, migrations: Steps = None, opaque: bool = False) -> Any:
        with naming(self.path):
            config = load_tree(decode(self.tree), self.cls, migrations, opaque, self._locate)
            if not any(serial.walk(config)):
                raise ConfigError(
                    f'it holds no config; add a tag, such as "{TAG}": "{TRAINER_TAG}", or use --class'
                )
        return config


def read_trainer_config(path: Path) -> "cs.TrainerConfig":
    config = ConfigFile(path, cs.TrainerConfig).load()
    if not isinstance(config, cs.TrainerConfig):
        raise ConfigError(
            f"{path} holds {with_article(type(config).__name__)}, but training needs "
            f'{{"{TAG}": "{TRAINER_TAG}", "model": ..., "training": ...}}'
        )
    return config
