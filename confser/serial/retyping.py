"""Rewrites a config that someone typed, changing as little of it as it can."""

import json
import re
from datetime import date, time
from typing import Any

from confser.serial.tree import decode, encode
from confser.serial.values import TAG, VERSION, children, identity

_BEFORE_VALUE = re.compile(r'(\s*)("(?:[^"\\]|\\.)*")(\s*:\s*)|(\s*)')
_AFTER_VALUE = re.compile(r"\s*,")


def nearest(typed: Any, new: Any) -> Any:
    """The tree `new`, in the order of `typed` and with its spelling of the values that they share."""
    if same(typed, new):
        return typed
    if isinstance(new, list):
        before = dict(enumerate(typed)) if isinstance(typed, list) else {}
        return [nearest(before.get(index), item) for index, item in enumerate(new)]
    if not (isinstance(new, dict) and isinstance(typed, dict)):
        return new
    renamed = renamed_keys(typed, new)
    sources = {renamed.get(key, key): key for key in typed if key in new or key in renamed}
    order, keys = list(sources), list(new)
    for position, key in enumerate(keys):
        if key not in sources:
            order.insert(order.index(keys[position - 1]) + 1 if position else 0, key)
    return {key: nearest(typed[sources[key]], new[key]) if key in sources else new[key] for key in order}


def same(typed: Any, new: Any) -> bool:
    if isinstance(typed, date | time) and encode(typed) == new:  # TOML has these itself.
        return True
    return identity(decode(typed)) == identity(decode(new))


def renamed_keys(old: dict[Any, Any], new: dict[Any, Any]) -> dict[Any, Any]:
    """The key that takes the place of each one that is gone: one with its value, or else the next new one."""
    added = [key for key in new if key not in old and key not in (TAG, VERSION)]
    gone = [key for key in old if key not in new]
    renamed = {}
    for key in gone:
        if twins := [other for other in added if same(old[key], new[other])]:
            renamed[key] = twins[0]
            added.remove(twins[0])
    return renamed | dict(zip((key for key in gone if key not in renamed), added, strict=False))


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
    if isinstance(new, dict):
        values |= {name: values[key] for key, name in renamed_keys(old, new).items()}
    members = []
    for position, (key, item) in enumerate(children(new)):
        space = spaces[position] if position < len(spaces) else spaces[-1] or " "
        label = labels.get(key, f"{_json(key)}: " if isinstance(new, dict) else "")
        members.append(space + label + (respelt(values[key], item) if key in values else _json(item)))
    return text[0] + ",".join(members) + text[end:]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
