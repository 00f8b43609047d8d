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
    """The tagged tree in a config file, as it is written, for `from_dict` or `diff`."""
    with _naming(path):
        return _parse(path)[0]


@overload
def read_config(path: FilePath, cls: type[T], *, steps: Steps = None, opaque: bool = False) -> T: ...
@overload
def read_config(path: FilePath, cls: Any = None, *, steps: Steps = None, opaque: bool = False) -> Any: ...
def read_config(path: FilePath, cls: Any = None, *, steps: Steps = None, opaque: bool = False) -> Any:
    """Load a .json, .yaml, .yml, .toml or .msgpack file. See `from_dict` for the options."""
    with _naming(path):
        tree, locate = _parse(path)
        return formats.load_tree(decode(tree), cls, steps, opaque, locate)


def content_for(path: FilePath, config: Any) -> bytes:
    with _naming(path):
        return _by_extension(path, _WRITERS, "write")(config)
