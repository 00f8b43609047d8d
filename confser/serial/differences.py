"""Where two configs differ."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from confser.serial import everyday, omegaconf_nodes
from confser.serial.layouts import without_tokens
from confser.serial.problems import extend, reporting, show
from confser.serial.tree import decode, is_tagged, wrapper_tag
from confser.serial.untyped import DOCUMENT
from confser.serial.values import TAG, children, identity, is_record


class Absent(Enum):
    ABSENT = "absent"

    def __repr__(self) -> str:
        return "nothing"


ABSENT = Absent.ABSENT
"""Stands for the missing side of a difference between two configs."""


@dataclass(frozen=True)
class Change:
    """One difference between two configs, as `diff` gives it. It prints as a line of text.

    Attributes:
        path: Where it is, such as `"layers[0].units"`.
        old: The value in the first, or `ABSENT`. A nested config appears as a dict with its tag.
        new: Likewise for the second.
    """

    path: str
    old: Any
    new: Any

    def __str__(self) -> str:
        place = f"{self.path}: " if self.path else ""
        return f"{place}{show(self.old)} -> {show(self.new)}"


def diff(a: Any, b: Any) -> list[Change]:
    """List the differences between two configs. Secrets are left out.

    Args:
        a: A config, what `to_dict` gave for one, or a list or mapping of them.
        b: The one to compare it with.

    Returns:
        One entry for each path that differs. The list is empty if they are equal.

    Raises:
        ConfigError: One holds a value that cannot be written.

    Examples:
        >>> for change in cs.diff(cs.Best("loss"), cs.Best("loss", count=3)):
        ...     print(change)
        count: 1 -> 3
    """
    with reporting():
        return list(_compare(decode(_written(a)), decode(_written(b)), ""))


def _written(value: Any) -> Any:
    if is_record(value):
        return DOCUMENT.write(value)
    if everyday.is_namespace(value) or omegaconf_nodes.is_node(value):
        _, value = everyday.to_plain(value)  # type: ignore[misc]
    if isinstance(value, Mapping):
        return {key: _written(item) for key, item in without_tokens(value).items()}
    if isinstance(value, list | tuple):
        return [_written(item) for item in value]
    return value


def _compare(old: Any, new: Any, path: str) -> Iterator[Change]:
    if (tag := wrapper_tag(old)) and tag == wrapper_tag(new):
        yield from _compare(old[f"@{tag}"], new[f"@{tag}"], path)
    elif _same_kind(old, new):
        before, after = dict(children(old)), dict(children(new))
        for key in before | after:
            yield from _compare(before.get(key, ABSENT), after.get(key, ABSENT), extend(path, key))
    elif identity(old) != identity(new):
        yield _first_element(old, new, path) or Change(path, old, new)


def _same_kind(old: Any, new: Any) -> bool:
    if is_tagged(old) or is_tagged(new):
        return is_tagged(old) and is_tagged(new) and old[TAG] == new[TAG]
    if wrapper_tag(old) or wrapper_tag(new):
        return False
    return any(isinstance(old, kind) and isinstance(new, kind) for kind in (dict, list))


def _first_element(old: Any, new: Any, path: str) -> Change | None:
    """Where two arrays of one shape and dtype first differ."""
    if not (isinstance(old, np.ndarray) and isinstance(new, np.ndarray)):
        return None
    if old.shape != new.shape or old.dtype != new.dtype or old.ndim == 0:
        return None
    unequal = np.frombuffer(old.tobytes(), np.uint8) != np.frombuffer(new.tobytes(), np.uint8)
    index = np.unravel_index(unequal.argmax() // old.itemsize, old.shape)
    return Change(f"{path}[{', '.join(map(str, index))}]", old[index].item(), new[index].item())
