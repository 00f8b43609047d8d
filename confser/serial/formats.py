"""Configs to and from dicts, JSON, msgpack and YAML. Each takes a config, or lists and mappings of them."""

from typing import Any, TypeVar, overload

import msgpack

from confser.errors import ConfigError, Remedy
from confser.serial import omegaconf_nodes
from confser.serial.hints import field_for
from confser.serial.json_text import decode_json, write_json
from confser.serial.migrations import MigrationStep
from confser.serial.problems import TOO_DEEP, Locate, Unreadable, reporting, show
from confser.serial.reader import Reader
from confser.serial.texts import check_size
from confser.serial.tree import decode, from_pairs, is_shallow
from confser.serial.untyped import DOCUMENT
from confser.serial.values import TAG
from confser.serial.yaml_text import parse_located_yaml, write_yaml

# Editors find a file's JSON Schema under this key.
SCHEMA_KEY = "$schema"

T = TypeVar("T")
Steps = list[MigrationStep] | None


def to_dict(config: Any) -> Any:
    """A tree of dicts, lists, text, finite numbers, booleans and None, which every format holds exactly."""
    with reporting():
        tree = DOCUMENT.write(config)
        if not is_shallow(tree):
            decode(tree)  # Refuses what reading would.
        return tree


def to_json(config: Any, *, indent: int | None = 2) -> str:
    """Standard JSON, with fields in the order of their declaration."""
    return write_json(to_dict(config), indent)


def to_yaml(config: Any) -> str:
    """The same tree as in JSON, as YAML."""
    return write_yaml(to_dict(config))


def to_msgpack(config: Any) -> bytes:
    """The same tree as in JSON, but smaller."""
    data: bytes = msgpack.packb(to_dict(config))
    check_size(len(data), "msgpack")
    return data


def load_tree(tree: Any, cls: Any, steps: Steps, opaque: bool, locate: Locate | None = None) -> Any:
    """Load a decoded tree that nothing else refers to."""
    if isinstance(tree, dict) and isinstance(tree.get(SCHEMA_KEY), str):
        del tree[SCHEMA_KEY]
    if isinstance(cls, str | list | bool):
        raise ConfigError(f"{show(cls)} is not a class to load")
    reader = Reader(opaque)
    try:
        with reporting(locate=locate):
            loaded = (DOCUMENT if cls is None else field_for(cls, frozen=False)).read(tree, reader)
    except ConfigError as error:
        if any(problem.remedy and problem.remedy.name == "import" for problem in error.problems):
            raise error.at("", remedy=Remedy("opaque", "or load with opaque=True", True)) from None
        raise
    if steps is not None:
        steps.extend(reader.applied(loaded))
    return loaded


@overload
def from_dict(tree: Any, cls: type[T], *, steps: Steps = None, opaque: bool = False) -> T: ...
@overload
def from_dict(tree: Any, cls: Any = None, *, steps: Steps = None, opaque: bool = False) -> Any: ...
def from_dict(tree: Any, cls: Any = None, *, steps: Steps = None, opaque: bool = False) -> Any:
    """Load what `to_dict` gave, in this or any earlier version, or Hydra's `DictConfig`. It is not changed.

    With `cls`, the result is of that class, and the tree needs no tag where the annotations name a class.
    The migrations that were applied are appended to `steps`. With `opaque`, a config whose tag is unknown
    loads as an `Opaque` instead of being an error.
    """
    with reporting():
        tree = decode(omegaconf_nodes.resolved(tree, TAG) if omegaconf_nodes.is_node(tree) else tree)
    return load_tree(tree, cls, steps, opaque)


@overload
def from_json(data: str | bytes, cls: type[T], *, steps: Steps = None, opaque: bool = False) -> T: ...
@overload
def from_json(data: str | bytes, cls: Any = None, *, steps: Steps = None, opaque: bool = False) -> Any: ...
def from_json(data: str | bytes, cls: Any = None, *, steps: Steps = None, opaque: bool = False) -> Any:
    """Load JSON text, or the bytes of a file in UTF-8, UTF-16 or UTF-32. See `from_dict` for the options."""
    return load_tree(decode_json(data), cls, steps, opaque)


@overload
def from_msgpack(data: bytes, cls: type[T], *, steps: Steps = None, opaque: bool = False) -> T: ...
@overload
def from_msgpack(data: bytes, cls: Any = None, *, steps: Steps = None, opaque: bool = False) -> Any: ...
def from_msgpack(data: bytes, cls: Any = None, *, steps: Steps = None, opaque: bool = False) -> Any:
    """Load what `to_msgpack` gave. See `from_dict` for the options."""
    return load_tree(decode(parse_msgpack(data)), cls, steps, opaque)


def parse_msgpack(data: bytes) -> Any:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise ConfigError(f"{show(data)} is not msgpack bytes; for a file, use read_config")
    check_size(len(data), "msgpack")
    try:
        return msgpack.unpackb(
            data,
            object_pairs_hook=lambda pairs: from_pairs(list(pairs)),
            ext_hook=lambda code, _: Unreadable(f"msgpack extension type {code} is not supported"),
        )
    except msgpack.StackError:
        raise ConfigError(TOO_DEEP) from None
    except (ValueError, OverflowError, msgpack.UnpackException) as error:
        raise ConfigError(f"not valid msgpack: {str(error) or type(error).__name__}") from None


@overload
def from_yaml(data: str | bytes, cls: type[T], *, steps: Steps = None, opaque: bool = False) -> T: ...
@overload
def from_yaml(data: str | bytes, cls: Any = None, *, steps: Steps = None, opaque: bool = False) -> Any: ...
def from_yaml(data: str | bytes, cls: Any = None, *, steps: Steps = None, opaque: bool = False) -> Any:
    """Load YAML 1.2, as text or as the bytes of a file. See `from_dict` for the options."""
    tree, locate = parse_located_yaml(data)
    return load_tree(decode(tree), cls, steps, opaque, locate)
