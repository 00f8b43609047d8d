"""Tells the plain attributes that a run has changed from those that its script has."""

import inspect
import weakref
from collections import deque
from copy import deepcopy
from functools import cache
from typing import Any

import numpy as np

from confser.checkpoint import differences, nodes
from confser.errors import CheckpointError

# What `train`, `eval` and `inference_mode` set, though constructors take them too.
_MODES = frozenset({"deterministic", "use_running_average", "inference"})
_LIBRARIES = ("flax.", "equinox.")
_ABSENT = object()

_as_built: dict[int, dict[str, Any]] = {}
"""By id, since a dataclass may have no hash."""


def is_plain(value: Any, depth: int = 0) -> bool:
    if type(value) in nodes.PRIMITIVES or isinstance(value, np.number | np.bool_ | complex):
        return True
    if depth > nodes.MAX_DEPTH:
        return False
    if isinstance(value, dict):
        return all(is_plain(item, depth + 1) for item in value.items())
    return type(value) in (list, tuple, set, deque) and all(is_plain(item, depth + 1) for item in value)


def is_library_class(owner: Any) -> bool:
    return type(owner).__module__.startswith(_LIBRARIES)


def note(owner: Any, attributes: dict[str, Any]) -> bool:
    """Remember them as the script built them. False if that has happened before."""
    if id(owner) in _as_built:
        return False
    if hasattr(owner, "__weakref__"):
        _as_built[id(owner)] = deepcopy(attributes)
        weakref.finalize(owner, _as_built.pop, id(owner))
    return True


def notes_on(owner: Any, attributes: dict[str, Any]) -> dict[str, Any] | None:
    """How those were built that the run has changed, or None if nobody saw the object as it was built."""
    built = _as_built.get(id(owner))
    if built is None:
        return None
    return {name: old for name, old in built.items() if not _same(old, attributes.get(name, old))}


def restored(
    owner: Any,
    ours: dict[str, Any],
    saved: dict[str, Any],
    notes: dict[str, Any] | None,
    settings: str | None,
) -> dict[str, Any]:
    """The saved attributes that are to replace ours."""
    if notes is not None:
        note(owner, ours)
    differing = {name: value for name, value in saved.items() if not _same(value, ours.get(name, _ABSENT))}
    if settings == "saved" or not differing:
        return differing
    built = _as_built.get(id(owner))
    state = {name for name in differing if name not in ours}
    clashes: set[str] = set()
    if notes is not None and built is not None:
        for name in differing.keys() - state:
            before, now = notes.get(name, saved[name]), built.get(name, _ABSENT)
            if now is _ABSENT or _same(now, before) or _same(now, saved[name]):
                state.add(name)
            elif name in notes:
                (state if name in _MODES else clashes).add(name)
    else:
        state |= {name for name in differing if _looks_like_state(owner, name, ours.get(name))}
        if len(state) < len(differing):  # A number may follow from the setting that the script has changed.
            clashes = {name for name in state if isinstance(ours.get(name), float)}
    if clashes and settings is None:
        both = (
            f"{name} is {saved[name]!r} in the checkpoint and {ours[name]!r} here" for name in sorted(clashes)
        )
        raise CheckpointError(f'{"; ".join(both)}; choose with settings="saved" or settings="new"')
    return {name: value for name, value in differing.items() if name in state - clashes}


def _looks_like_state(owner: Any, name: str, value: Any) -> bool:
    if name in _MODES or is_library_class(owner):
        return name in _MODES
    is_counter = type(value) is int and value == 0
    return is_counter or name.lstrip("_") not in _arguments(type(owner))  # type: ignore[arg-type]


@cache
def _arguments(cls: type) -> frozenset[str]:
    constructors = [vars(base)["__init__"] for base in cls.__mro__ if "__init__" in vars(base)]
    return frozenset(name.lstrip("_") for each in constructors for name in inspect.signature(each).parameters)


def _same(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    return (type(a) in nodes.PRIMITIVES and a == b) or not differences(a, b)
