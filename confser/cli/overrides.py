"""Applies `--set PATH=VALUE` to a run's config."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from confser import serial
from confser.cli.messages import naming
from confser.errors import ConfigError
from confser.serial.formats import parse_json
from confser.serial.problems import extend, show, suggest
from confser.training import TrainerConfig, cpus

_KEY = re.compile(r"""\[(?:(-?\d+)|'([^']*)'|"([^"]*)")\]|([^.\[\]]+)""")
_PATH = re.compile(r"[^.\[\]]+(\.[^.\[\]]+|\[(-?\d+|'[^']*'|\"[^\"]*\")\])*")


def overridden(config: TrainerConfig, settings: Sequence[tuple[str, str]]) -> TrainerConfig:
    """The config with all the settings made, in order, and then checked as a whole."""
    tree = serial.to_dict(config)
    for path, text in settings:
        with naming(f"--set {path}"):
            keys, value = _keys(path, tree), parse_value(text)
            if keys == ["training", "devices"] and isinstance(value, int):
                value = [serial.to_dict(device) for device in cpus(value)]
            _assign(tree, keys, value)
    with naming("--set"):
        changed: TrainerConfig = serial.from_dict(tree)
    return changed


def _keys(path: str, tree: dict[str, Any]) -> list[str]:
    if not _PATH.fullmatch(path):
        raise ConfigError("a path looks like updater.learning_rate or model.layers[0].units")
    keys = ["".join(groups) for groups in _KEY.findall(path)]
    if keys[0] in ("model", "training"):
        return keys
    return ["model" if keys[0] in tree["model"] else "training", *keys]


def parse_value(text: str) -> Any:
    """JSON, a number as Python writes it, or else plain text."""
    if text.startswith(("{", "[", '"')):
        return parse_json(text)
    for parse in (json.loads, int, float):
        with suppress(ValueError):
            return parse(text)
    return text


def _assign(node: Any, keys: Sequence[str], value: Any, place: str = "") -> None:
    key: Any = keys[0]
    is_last = len(keys) == 1
    if isinstance(node, list):
        if is_last and key == str(len(node)):
            node.append(None)
        if key not in map(str, range(-len(node), len(node))):
            raise ConfigError(f"{place} is a list of {len(node)}, so it has no item {key}")
        key = int(key)
    elif not isinstance(node, dict):
        raise ConfigError(f"{place} is {show(node)}, which has no {key!r}; set it whole, as JSON")
    elif key not in node and not is_last:
        raise ConfigError(f"{place} has no {key!r}{suggest(key, node)}")
    if is_last:
        node[key] = value
    else:
        _assign(node[key], keys[1:], value, extend(place, key))
