"""Tagged configs, with versions and migrations, to and from JSON, msgpack, YAML and TOML."""

from importlib import import_module
from typing import TYPE_CHECKING

from confser.serial.changes import override, replace
from confser.serial.config import Config
from confser.serial.differences import ABSENT, Change, diff
from confser.serial.everyday import from_plain, refill, register_type, to_plain
from confser.serial.formats import (
    from_dict,
    from_json,
    from_msgpack,
    from_yaml,
    to_dict,
    to_json,
    to_msgpack,
    to_yaml,
)
from confser.serial.migrations import MigrationStep, migration, state_migration, upgrade_state
from confser.serial.opaque import Opaque
from confser.serial.reader import walk
from confser.serial.registry import register, registered_classes, tag_of, version_of
from confser.serial.values import is_config

__all__ = [
    "ABSENT",
    "Change",
    "Config",
    "MigrationStep",
    "Opaque",
    "diff",
    "from_dict",
    "from_json",
    "from_msgpack",
    "from_plain",
    "from_yaml",
    "is_config",
    "json_schema",
    "marshmallow_schema",
    "migration",
    "override",
    "read_config",
    "read_tree",
    "refill",
    "register",
    "register_type",
    "registered_classes",
    "replace",
    "rewrite_yaml",
    "state_migration",
    "tag_of",
    "to_dict",
    "to_json",
    "to_msgpack",
    "to_plain",
    "to_yaml",
    "upgrade_state",
    "version_of",
    "walk",
]

if TYPE_CHECKING:
    from confser.serial.files import read_config, read_tree
    from confser.serial.json_schemas import json_schema
    from confser.serial.marshmallow_schemas import marshmallow_schema
    from confser.serial.yaml_rewriting import rewrite_yaml
else:
    # Every program that saves a checkpoint imports this package, and few of them use these.
    _LATER = {
        "json_schema": "json_schemas",
        "marshmallow_schema": "marshmallow_schemas",
        "rewrite_yaml": "yaml_rewriting",
        **dict.fromkeys(("read_config", "read_tree"), "files"),
    }

    def __getattr__(name):
        if name not in _LATER:
            raise AttributeError(f"module 'confser.serial' has no attribute {name!r}")
        return getattr(import_module(f"confser.serial.{_LATER[name]}"), name)
