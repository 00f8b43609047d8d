"""Config files, in the format that their extension names."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, overload

from confser.errors import ConfigError, naming
from confser.remote import FilePath, as_path
from confser.serial import formats, texts
from confser.serial.formats import Steps
from confser.serial.json_text import parse_json
from confser.serial.problems import Locate
from confser.serial.toml_text import parse_located_toml
from confser.serial.tree import decode
from confser.serial.yaml_text import parse_located_yaml

T = TypeVar("T")

PARSERS: dict[str, Callable[[bytes], tuple[Any, Locate | None]]] = {
    ".json": lambda data: (parse_json(data), None),
    ".yaml": parse_located_yaml,
    ".yml": parse_located_yaml,
    ".toml": parse_located_toml,
    ".msgpack": lambda data: (formats.parse_msgpack(data), None),
}
_WRITERS: dict[str, Callable[[Any], bytes]] = {
    ".json": lambda config: f"{formats.to_json(config)}\n".encode(),
    ".yaml": lambda config: formats.to_yaml(config).encode(),
    ".yml": lambda config: formats.to_yaml(config).encode(),
    ".msgpack": formats.to_msgpack,
}


def _naming(path: FilePath) -> AbstractContextManager[None]:
    return naming(os.fspath(path), file=str(os.fspath(path)))


def _by_extension(path: FilePath, table: dict[str, T], verb: str) -> T:
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in table:
        raise ConfigError(f"confser can {verb} a config only as {', '.join(table)}")
    return table[suffix]


def _parse(path: FilePath) -> tuple[Any, Locate | None]:
    parse = _by_extension(path, PARSERS, "read")
    place = as_path(path)
    with place.open("rb") as file:
        texts.check_size(place.stat().st_size, "any format")
        return parse(file.read())


def read_tree(path: FilePath) -> Any:
    """Read a config file as it is written, with no class, no check and no migration.

    Args:
        path: As for [`read_config`][confser.serial.read_config].

    Returns:
        Plain data, for `from_dict` or `diff`.

    Raises:
        ConfigError: The extension is unknown, or the file is not in that format.
        OSError: The file cannot be read.

    Examples:
        >>> cs.write_config("keep.yaml", cs.Latest(3))
        >>> cs.read_tree("keep.yaml")
        {'@class': 'confser.Latest', '@version': 1, 'count': 3}
    """
    with _naming(path):
        return _parse(path)[0]


@overload
def read_config(path: FilePath, cls: type[T], *, steps: Steps = None, opaque: bool = False) -> T: ...
@overload
def read_config(path: FilePath, cls: Any = None, *, steps: Steps = None, opaque: bool = False) -> Any: ...
def read_config(path: FilePath, cls: Any = None, *, steps: Steps = None, opaque: bool = False) -> Any:
    """Load a config from a file, as [`from_dict`][confser.serial.from_dict] does from plain data.

    Args:
        path: A path or URL that ends in `.json`, `.yaml`, `.yml`, `.toml` or `.msgpack`.
        cls: The class to load. By default the tags decide.
        steps: A list, to which the migrations that ran are appended.
        opaque: Load a config whose tag is unknown as an `Opaque`.

    Returns:
        The config.

    Raises:
        ConfigError: The extension is another one, or the file holds no valid config.
        OSError: The file cannot be read.

    Examples:
        >>> from dataclasses import dataclass
        >>> @dataclass
        ... class Train:
        ...     rate: float
        ...     epochs: int = 10
        >>> with open("train.yaml", "w") as file:
        ...     print("rate: 3e-4", file=file)
        >>> cs.read_config("train.yaml", Train)
        Train(rate=0.0003, epochs=10)
    """
    with _naming(path):
        tree, locate = _parse(path)
        return formats.load_tree(decode(tree), cls, steps, opaque, locate)


def content_for(path: FilePath, config: Any) -> bytes:
    with _naming(path):
        return _by_extension(path, _WRITERS, "write")(config)
