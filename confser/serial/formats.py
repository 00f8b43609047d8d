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
    """Turn a config into the plain data that every format holds exactly.

    Args:
        config: A config, an instance of a dataclass or the like, or a list or mapping of them.

    Returns:
        Dicts, lists, text, finite numbers, booleans and None. A registered class has its tag and its version
            beside its fields.

    Raises:
        ConfigError: It holds a value that cannot be written, such as a function.

    Examples:
        >>> cs.to_dict(cs.Latest(3))
        {'@class': 'confser.Latest', '@version': 1, 'count': 3}
    """
    with reporting():
        tree = DOCUMENT.write(config)
        if not is_shallow(tree):
            decode(tree)  # Refuses what reading would.
        return tree


def to_json(config: Any, *, indent: int | None = 2) -> str:
    """Write a config as standard JSON, with its fields in the order of their declaration.

    Args:
        config: As for [`to_dict`][confser.serial.to_dict].
        indent: Spaces for each level, or None for one line.

    Returns:
        The text.

    Raises:
        ConfigError: It holds a value that cannot be written.

    Examples:
        >>> print(cs.to_json(cs.Latest(3)))
        {
          "@class": "confser.Latest",
          "@version": 1,
          "count": 3
        }
    """
    return write_json(to_dict(config), indent)


def to_yaml(config: Any) -> str:
    """Write a config as YAML, which means the same to readers of YAML 1.1 and 1.2.

    Args:
        config: As for [`to_dict`][confser.serial.to_dict].

    Returns:
        The text.

    Raises:
        ConfigError: It holds a value that cannot be written.

    Examples:
        >>> print(cs.to_yaml(cs.Latest(3)))
        "@class": confser.Latest
        "@version": 1
        count: 3
    """
    return write_yaml(to_dict(config))


def to_msgpack(config: Any) -> bytes:
    """Write a config as msgpack, a binary format that is smaller than JSON.

    Args:
        config: As for [`to_dict`][confser.serial.to_dict].

    Returns:
        The bytes.

    Raises:
        ConfigError: It holds a value that cannot be written.

    Examples:
        >>> cs.from_msgpack(cs.to_msgpack(cs.Latest(3)))
        Latest(count=3)
    """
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
    """Load a config from plain data, checking it and migrating it to the current version.

    Args:
        tree: What `to_dict` gave in this or any earlier version, or Hydra's `DictConfig`. It is not changed.
        cls: The class to load, or an annotation such as `list[Model]`. The tree then needs no tags where the
            annotations name a class. By default the tags decide.
        steps: A list, to which a `MigrationStep` is appended for each migration that ran.
        opaque: Load a config whose tag is unknown as an [`Opaque`][confser.serial.Opaque], instead of
            failing.

    Returns:
        The config, or the list or mapping of configs.

    Raises:
        ConfigError: A value is not valid, a key or a tag is unknown, a version is too new, or a migration
            fails. Its `problems` list the bad values.

    Examples:
        >>> cs.from_dict({"@class": "confser.Latest", "count": 3})
        Latest(count=3)
        >>> cs.from_dict({"count": 3}, cs.Latest)
        Latest(count=3)
    """
    with reporting():
        tree = decode(omegaconf_nodes.resolved(tree, TAG) if omegaconf_nodes.is_node(tree) else tree)
    return load_tree(tree, cls, steps, opaque)


@overload
def from_json(data: str | bytes, cls: type[T], *, steps: Steps = None, opaque: bool = False) -> T: ...
@overload
def from_json(data: str | bytes, cls: Any = None, *, steps: Steps = None, opaque: bool = False) -> Any: ...
def from_json(data: str | bytes, cls: Any = None, *, steps: Steps = None, opaque: bool = False) -> Any:
    """Load a config from JSON, as [`from_dict`][confser.serial.from_dict] does from plain data.

    Args:
        data: Text, or the bytes of a file in UTF-8, UTF-16 or UTF-32.
        cls: The class to load. By default the tags decide.
        steps: A list, to which the migrations that ran are appended.
        opaque: Load a config whose tag is unknown as an `Opaque`.

    Returns:
        The config.

    Raises:
        ConfigError: It is not JSON, repeats a key, or holds no valid config.

    Examples:
        >>> cs.from_json('{"count": 3}', cs.Latest)
        Latest(count=3)
    """
    return load_tree(decode_json(data), cls, steps, opaque)


@overload
def from_msgpack(data: bytes, cls: type[T], *, steps: Steps = None, opaque: bool = False) -> T: ...
@overload
def from_msgpack(data: bytes, cls: Any = None, *, steps: Steps = None, opaque: bool = False) -> Any: ...
def from_msgpack(data: bytes, cls: Any = None, *, steps: Steps = None, opaque: bool = False) -> Any:
    """Load a config from msgpack, as [`from_dict`][confser.serial.from_dict] does from plain data.

    Args:
        data: What `to_msgpack` gave.
        cls: The class to load. By default the tags decide.
        steps: A list, to which the migrations that ran are appended.
        opaque: Load a config whose tag is unknown as an `Opaque`.

    Returns:
        The config.

    Raises:
        ConfigError: It is not msgpack, repeats a key, or holds no valid config.

    Examples:
        >>> cs.from_msgpack(cs.to_msgpack([cs.Latest(3)]), list[cs.Latest])
        [Latest(count=3)]
    """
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
    """Load a config from YAML 1.2, as [`from_dict`][confser.serial.from_dict] does from plain data.

    Args:
        data: Text, or the bytes of a file.
        cls: The class to load. By default the tags decide.
        steps: A list, to which the migrations that ran are appended.
        opaque: Load a config whose tag is unknown as an `Opaque`.

    Returns:
        The config.

    Raises:
        ConfigError: It is not YAML, repeats a key, or holds no valid config. A problem names its line.

    Examples:
        >>> cs.from_yaml("count: 3", cs.Latest)
        Latest(count=3)
    """
    tree, locate = parse_located_yaml(data)
    return load_tree(decode(tree), cls, steps, opaque, locate)
