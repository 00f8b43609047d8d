"""Rewrites a config that someone typed, changing as little of it as it can."""

import json
import re
from collections.abc import Mapping
from typing import Any

from confser.serial.config import schema_of
from confser.serial.registry import REGISTRY
from confser.serial.tree import encode
from confser.serial.values import TAG, VERSION, children

_BEFORE_VALUE = re.compile(r'(\s*)("(?:[^"\\]|\\.)*")(\s*:\s*)|(\s*)')
_AFTER_VALUE = re.compile(r"\s*,")


def leaves_out(node: Mapping[str, Any]) -> bool:
    """Whether a tagged mapping lacks its version, or a field that its version is known to have."""
    known = REGISTRY.get(node[TAG])
    is_current = known is not None and known.version == node.get(VERSION)
    fields = schema_of(known.cls).fields if known and is_current else {}
    return not node.keys() >= {VERSION, *fields}


def nearest(typed: Any, full: Any) -> Any:
    """The tree `full`, in the order of `typed` and without the defaults that that leaves out."""
    if typed == full and isinstance(typed, bool) == isinstance(full, bool):
        return typed
    if isinstance(full, list):
        before = dict(enumerate(typed)) if isinstance(typed, list) else {}
        return [nearest(before.get(index), item) for index, item in enumerate(full)]
    if not isinstance(full, dict):
        return full
    typed = typed if isinstance(typed, dict) else {}
    defaults = {VERSION: 1, **schema_of(REGISTRY[full[TAG]].cls).defaults} if TAG in full else {}
    kept = [key for key in full if key in typed or key not in defaults or encode(defaults[key]) != full[key]]
    order = [key for key in typed if key in full]
    for position, key in enumerate(kept):
        if key not in typed:
            order.insert(order.index(kept[position - 1]) + 1 if position else 0, key)
    return {key: nearest(typed.get(key), full[key]) for key in order}


def respelt(text: str, tree: Any) -> str:
    """JSON for `tree` that keeps the spacing and spelling of `text` wherever the value is the same."""
    body = text.strip()
    old = json.loads(body)
    if json.dumps(old) == json.dumps(tree):
        return text
    if isinstance(tree, dict | list) and type(old) is type(tree) and old:
        return text.replace(body, _container(body, old, tree), 1)
    return text.replace(body, _json(tree), 1)


def _container(text: str, old: Any, new: Any) -> str:
    spaces, labels, values = [], {}, {}
    end = 1
    for key, _ in children(old):
        if comma := _AFTER_VALUE.match(text, end):
            end = comma.end()
        before = _BEFORE_VALUE.match(text, end)
        assert before is not None
        space = before[1] or before[4] or ""
        _, stop = json.JSONDecoder().raw_decode(text, before.end())
        spaces.append(space)
        labels[key], values[key], end = before[0][len(space) :], text[before.end() : stop], stop
    members = []
    for position, (key, item) in enumerate(children(new)):
        space = spaces[position] if position < len(spaces) else spaces[-1] or " "
        if key in values:
            members.append(space + labels[key] + respelt(values[key], item))
        else:
            members.append(space + (f"{_json(key)}: " if isinstance(new, dict) else "") + _json(item))
    return text[0] + ",".join(members) + text[end:]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
