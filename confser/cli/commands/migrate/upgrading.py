"""What an out-of-date config file should hold instead."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgpack

from confser import serial
from confser.cli.inputs.config_files import ConfigFile
from confser.cli.inputs.sources import Kind, tagged_in
from confser.errors import ConfigError
from confser.serial.class_schemas import schema_of
from confser.serial.formats import SCHEMA_KEY
from confser.serial.reader import Reader
from confser.serial.registry import REGISTRY
from confser.serial.retyping import nearest, respelt
from confser.serial.secrets import secrets_in
from confser.serial.tree import Untagged, decode, encode, encode_key, encode_mapping, is_tagged
from confser.serial.values import TAG, VERSION, children, is_record
from confser.serial.yaml_text import write_yaml


def upgraded_tree(file: ConfigFile, config: Any) -> Any:
    """The file's tree in the current versions. One that can be written is checked to load as `config`."""
    if file.kind is Kind.TOML:
        return nearest(file.tree, _migrated(decode(file.tree), config))
    # Such as a time or a random id that the class fills in.
    varying = {change.path for change in serial.diff(config, file.load())}
    for tree in _candidates(file, config):
        migrations: list[serial.MigrationStep] = []
        content = rewritten(file, tree)
        with suppress(ConfigError):
            again = ConfigFile(file.path, file.cls, content).load(migrations)
            is_same = all(change.path in varying for change in serial.diff(config, again))
            if is_same and not migrations and secrets_in(again) == secrets_in(config):
                return tree
    raise ConfigError(
        "no new form of it was found that loads with the same values and secrets; edit it by hand"
    )


def rewritten(file: ConfigFile, tree: Any) -> bytes:
    """The file's content for another tree, in its own encoding and spelling."""
    if file.kind is Kind.MSGPACK:
        return bytes(msgpack.packb(tree))
    encoding = json.detect_encoding(file.content)
    text = file.content.decode(encoding)
    return (serial.rewrite_yaml if file.kind is Kind.YAML else respelt)(text, tree).encode(encoding)


def _candidates(file: ConfigFile, config: Any) -> Iterator[Any]:
    """A file that confser wrote goes on having every field, and a typed one gains as little as it can."""

    def typed() -> Any:
        return nearest(file.tree, _migrated(decode(file.tree), config))

    is_typed = _is_typed(file)
    if is_typed:
        yield typed()
    full = serial.to_dict(config)
    if isinstance(file.tree, dict) and SCHEMA_KEY in file.tree:
        full = {SCHEMA_KEY: file.tree[SCHEMA_KEY], **full}
    yield nearest(file.tree, full) if is_typed else full
    if not is_typed:
        yield typed()


def _is_typed(file: ConfigFile) -> bool:
    if file.cls is not None or any(map(_leaves_out, tagged_in(file.tree))):
        return True
    return file.kind is Kind.YAML and file.content != write_yaml(file.tree).encode()


def _leaves_out(node: Mapping[str, Any]) -> bool:
    """Whether a tagged mapping lacks its version, or a field that its version is known to have."""
    known = REGISTRY.get(node[TAG])
    is_current = known is not None and known.version == node.get(VERSION)
    return not node.keys() >= {VERSION, *(schema_of(known.cls).public if known and is_current else ())}


def _migrated(node: Any, loaded: Any) -> Any:
    """A tree after its migrations and before any constructor. What it `loaded` as tells untagged classes."""
    if not isinstance(node, dict | list | tuple):
        return encode(node)
    if type(node) is dict and (is_tagged(node) or serial.is_config(loaded)):
        node = _current(node, node[TAG] if TAG in node else serial.tag_of(loaded))
    parts = {str(key): part for key, part in children(loaded)}
    aliases = schema_of(type(loaded)).aliases if is_record(loaded) else {}
    items = [_migrated(item, parts.get(str(aliases.get(key, key)))) for key, item in children(node)]
    if isinstance(node, Untagged):
        return encode_mapping(list(map(encode_key, node)), items)
    return dict(zip(node, items, strict=True)) if isinstance(node, dict) else items


def _current(node: dict[str, Any], tag: str) -> dict[str, Any]:
    schema = {key: item for key, item in node.items() if key == SCHEMA_KEY}
    fields = {key: item for key, item in node.items() if key != SCHEMA_KEY}
    new, known = Reader().upgrade({TAG: tag} | fields, [])
    if known is not None:
        new[TAG] = known.tag
        if TAG not in node and known.tag == tag:
            del new[TAG]
    return schema | new
