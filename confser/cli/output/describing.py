"""Configs as short calls, such as Adam(learning_rate=0.01)."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from confser import serial
from confser.checkpoint import ArrayInfo, dtype_name
from confser.serial import ABSENT, Config, Opaque
from confser.serial.class_schemas import schema_of
from confser.serial.layouts import without_tokens
from confser.serial.values import TAG, VERSION, as_code, children, identity, is_record

Report = dict[str, Any]

_MOST_ITEMS = 8
# Their fields are sentences, which the import report shows.
_SHOWN_ELSEWHERE = ("confser.ImportReport", "confser.UnknownSchedule", "confser.UnknownLoss")
_SHOWN_EVEN_IF_DEFAULT = ("learning_rate",)


def name_of(config: Any) -> str:
    return serial.tag_of(config).removeprefix("confser.")


def as_call(value: Any, without: Collection[str] = ()) -> str:
    """A config, a tagged dict or a field's value. Defaults are left out, and long data is cut short."""
    if value is ABSENT:
        return "nothing"
    if isinstance(value, Opaque):
        value = value.node
    if is_record(value):
        defaults = schema_of(type(value)).defaults
        chosen = {
            name: item
            for name, item in children(value)
            if name in _SHOWN_EVEN_IF_DEFAULT or identity(item) != identity(defaults.get(name, ABSENT))
        }
        value = {TAG: serial.tag_of(value) if serial.is_config(value) else type(value).__name__, **chosen}
    if isinstance(value, Mapping) and TAG in value:
        hidden = value if value[TAG] in _SHOWN_ELSEWHERE else (TAG, VERSION, *without)
        arguments = [
            _argument(name, item) for name, item in without_tokens(value).items() if name not in hidden
        ]
        return f"{str(value[TAG]).removeprefix('confser.')}({', '.join(arguments)})"
    if isinstance(value, Mapping):
        return (
            "{" + _items([f"{key!r}: {as_call(item)}" for key, item in without_tokens(value).items()]) + "}"
        )
    if isinstance(value, list | tuple):
        return f"[{_items([as_call(item) for item in value])}]"
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    return as_code(value)


def _argument(name: str, value: Any) -> str:
    # With its keyword, a schedule makes a word too long for a table's column.
    bare = name == "learning_rate" and isinstance(value, Config | Mapping)
    return as_call(value) if bare else f"{name}={as_call(value)}"


def _items(items: list[str]) -> str:
    more = f" and {len(items) - _MOST_ITEMS:,} more" if len(items) > _MOST_ITEMS else ""
    return ", ".join(items[:_MOST_ITEMS]) + more


def about_array(info: ArrayInfo) -> Report:
    named = info.dtype.name if info.dtype.kind in "biufc" else dtype_name(info.dtype)
    return {"dtype": named, "shape": info.shape, "size": info.size}
