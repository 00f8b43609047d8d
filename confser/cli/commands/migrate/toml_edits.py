"""Tells a person how to change a TOML file, since confser writes none."""

import json
import re
from collections.abc import Iterator
from typing import Any

from confser.serial.retyping import renamed_keys, same
from confser.serial.values import children


def toml_edits(old: Any, new: Any, table: str = "") -> Iterator[str]:
    """One line for each key to rename, set or remove, in TOML's own spelling."""
    before, after = dict(children(old)), dict(children(new))
    place = f"in {table}: " if table else "at the top: "
    for key, name in renamed_keys(before, after).items():
        if same(before[key], after[name]):
            yield f"{place}rename {_key(key)} to {_key(name)}"
            del before[key], after[name]
    for key in before | after:
        was, now = before.get(key), after.get(key)
        if key in before and key in after and same(was, now):
            continue
        if _has_tables(was, now):
            inner = f"{table}[{key}]" if isinstance(old, list) else ".".join(filter(None, (table, _key(key))))
            yield from toml_edits(was, now, inner)
        elif key not in after:
            yield f"{place}remove {_key(key)}"
        elif now is None:
            yield f"{place}{_key(key)} is now null, which TOML lacks; leave it out if that is its default"
        else:
            yield f"{place}set {_key(key)} = {_value(now)}"


def _has_tables(old: Any, new: Any) -> bool:
    """Whether both are tables, or equally long lists of them."""
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(isinstance(item, dict) for item in (*old, *new))
    return isinstance(old, dict) and isinstance(new, dict)


def _key(key: Any) -> str:
    return str(key) if re.fullmatch(r"[\w-]+", str(key), re.ASCII) else _value(str(key))


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_key(key)} = {_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str | bool) else str(value)
