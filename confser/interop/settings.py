"""Tells what the run changed, which is state, from what the script changed, which is a setting.

The first time that confser meets an object, it notes the object's values. A checkpoint says how they had
changed by then, so a later start can compare what its script builds with what the first one built.
"""

import inspect
import re
import reprlib
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from typing import Any
from weakref import finalize, ref

import numpy as np

from confser.checkpoint import ArraySource, Matcher, describe, digest, nodes, pack, read_bytes
from confser.serial import to_plain

_TILE_BYTES = 4 << 20
ABSENT: Any = b"\0absent"
_OF_THE_MACHINE = re.compile(r"(^|_)(rank|world_size|devices?|device_ids|path|dir|folder|pid|host(name)?)$")


@dataclass
class AsBuilt:
    marks: dict[str, Any]
    is_exact: bool
    """False if it was first met by a save, when the run may have changed it already."""
    tensors: dict[str, ref[Any]]
    extras: dict[str, Any] = field(default_factory=dict)

    def notes(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """What a checkpoint keeps: the first mark of each value that has changed."""
        now = marks_of(values)
        names = {} if now == self.marks else {**self.marks, **now}
        pairs = ((name, self.marks.get(name, ABSENT)) for name in names)
        changed = {name: first for name, first in pairs if not same(first, now.get(name, ABSENT))}
        return {"exact": self.is_exact, "changed": changed, **self.extras}


_noted: dict[int, AsBuilt] = {}
"""By id, since an object may have no hash, or be equal to another."""


def as_built(
    owner: Any, values: Mapping[str, Any], *, is_exact: bool, extras: Callable[[], dict[str, Any]] = dict
) -> AsBuilt:
    if (built := _noted.get(id(owner))) is None:
        tensors = {name: ref(value) for name, value in values.items() if _is_tensor(value)}
        built = AsBuilt(marks_of(values), is_exact, tensors, extras())
        if type(owner).__weakrefoffset__:
            _noted[id(owner)] = built
            finalize(owner, _noted.pop, id(owner))
    return built


def _is_tensor(value: Any) -> bool:
    """Whether it is an array of any library but numpy."""
    return hasattr(type(value), "__dlpack__") and not isinstance(value, np.ndarray)


def marks_of(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value if type(value) in nodes.PRIMITIVES else mark(value) for name, value in values.items()}


def mark(value: Any) -> Any:
    """Plain data that changes when the value does: the value itself if it is small, or else a digest."""
    if type(value) in nodes.PRIMITIVES:
        return value
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return value.item()
    if isinstance(value, list | tuple | deque | set | Mapping):
        if isinstance(value, Mapping):
            items = [[mark(key), mark(item)] for key, item in value.items()]
        else:
            items = list(value) if nodes.PRIMITIVES.issuperset(map(type, value)) else list(map(mark, value))
        items = sorted(items, key=repr) if isinstance(value, set | Mapping) else items
        return items if len(items) <= 16 else digest([pack(items)])
    if isinstance(value, np.ndarray | ArraySource) or _is_tensor(value):
        arrays = nodes.arrays_in(describe(value))
        return digest(part for array in arrays for part in _parts(array))
    plain = to_plain(value)
    return None if plain is None else mark(plain[1])


def _parts(array: ArraySource) -> Any:
    yield pack(array.shape)
    for start in range(0, array.nbytes, _TILE_BYTES):
        yield read_bytes(array, start, min(start + _TILE_BYTES, array.nbytes))


def same(a: Any, b: Any) -> bool:
    return bool(a == b or pack(a) == pack(b))  # NaN is not equal to itself.


class Verdict(Enum):
    RESTORE = auto()
    KEEP = auto()
    CLASH = auto()


class Judge:
    """Decides for the values of one object, given the notes in its checkpoint."""

    def __init__(self, built: AsBuilt, notes: Mapping[str, Any], matcher: Matcher, path: str) -> None:
        self.built, self.notes, self._matcher, self._path = built, notes, matcher, path
        self.has_record: bool = notes.get("exact") is True
        self.changed: Mapping[str, Any] = notes.get("changed", {})

    def verdict(self, name: str, saved: Any, now: Any, *, is_argument: bool, in_state_dict: bool) -> Verdict:
        """For the marks of a value that is not the same in the checkpoint and in the target."""
        ours = self.built.marks.get(name, ABSENT)
        run_changed = name in self.changed
        if same(ours, self.changed.get(name, saved)) or (
            run_changed and not (self.has_record and self.built.is_exact)
        ):
            return Verdict.RESTORE
        if not self.has_record and not (is_argument and same(ours, now)):
            return Verdict.RESTORE
        return Verdict.CLASH if in_state_dict or run_changed else Verdict.KEEP

    def restores(self, verdict: Verdict, name: str, saved: Any, now: Any) -> bool:
        """Whether the saved value is taken. A clash is a problem until `settings=` has chosen."""
        settings = self._matcher.settings
        if verdict is Verdict.CLASH and settings is None:
            first = f", which began as {_shown(self.changed[name])}" if name in self.changed else ""
            self._matcher.problem(
                self._path,
                f"{name!r} is {_shown(saved)} in the checkpoint{first}, but the script sets {_shown(now)}; "
                'choose with settings="saved" or settings="new"',
            )
        return verdict is Verdict.RESTORE or settings == "saved"


def _shown(marked: Any) -> str:
    if isinstance(marked, bytes):
        return "absent" if marked == ABSENT else f"values with the digest {marked[:4].hex()}"
    return reprlib.repr(marked)


def arguments_of(owner: Any) -> frozenset[str]:
    """The names under which an object may keep what its constructors take."""
    return _arguments_of_class(type(owner))  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def _arguments_of_class(cls: type) -> frozenset[str]:
    constructors = (vars(base).get("__init__") for base in cls.__mro__)
    names = {
        name
        for each in constructors
        if inspect.isfunction(each)
        for name in inspect.signature(each).parameters
    }
    return frozenset(names | {f"_{name}" for name in names})


@lru_cache(maxsize=4096)
def is_of_the_machine(name: str) -> bool:
    """What describes the machine, such as a path or a rank, is neither state nor a setting."""
    return bool(_OF_THE_MACHINE.search(name))
