"""Tells what the run changed, which is state, from what the script changed, which is a setting.

The first time that confser meets an object, it notes the object's values. A checkpoint says how they had
changed by then, so a later start can compare what its script builds with what the first one built.
"""

import inspect
import re
import reprlib
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import Any, Protocol
from weakref import finalize, ref

import numpy as np

from confser.checkpoint.arrays.boxed import is_spread
from confser.checkpoint.arrays.copying import all_bytes
from confser.checkpoint.arrays.sources import ArraySource
from confser.checkpoint.format.header import digest
from confser.checkpoint.read.matching import Matcher
from confser.checkpoint.storage.packing import pack
from confser.checkpoint.tree import nodes
from confser.checkpoint.tree.describing import Description
from confser.errors import Remedy
from confser.serial import to_plain
from confser.serial.layouts import tokens_in

ABSENT: Any = b"\0absent"
# What describes the machine is neither state nor a setting. Only its value tells `data_dir` from `drop_path`.
_OF_THE_MACHINE = re.compile(
    r"(^|_)((local|global|node)_rank|world_size|devices?|device_ids|pid|(?P<rank>rank)"
    r"|is_(local_)?(main|master)(_process)?|is_(global|rank)_zero|(gpu|device)_id|num_processes"
    r"|(?P<text>path|dir|folder|host(name)?|password|secret|(api|access|auth|hub|hf)_(key|token)))$"
)
_match_machine = lru_cache(maxsize=4096)(_OF_THE_MACHINE.search)


class Attributes(Protocol):
    """The plain attributes of an object, by name."""

    @property
    def values(self) -> Mapping[str, Any]: ...

    @property
    def helpers(self) -> Collection[str]: ...

    def is_deleted(self, name: str) -> bool:
        """Of one that has no value here. It may instead have come to hold what a checkpoint cannot."""


@dataclass
class AsBuilt:
    marks: dict[str, Any]
    is_exact: bool
    """False if it was first met by a save, when the run may have changed it already."""
    tensors: dict[str, ref[Any]]
    containers: dict[str, int]
    """Their ids. Like the tensors, they are the object's own; one that the run put there may be another's."""
    helpers: Collection[str]
    extras: dict[str, Any]
    start: Any = None
    """Of a scheduler: where its schedule begins."""

    def notes(self, attributes: Attributes, others: Mapping[str, Any]) -> dict[str, Any]:
        """What a checkpoint keeps: the first mark of each value that has changed."""
        now = marks_of({**others, **attributes.values})
        names = {} if now == self.marks else {**self.marks, **now}
        pairs = (
            (name, self.marks.get(name, ABSENT))
            for name in names
            if name in now or attributes.is_deleted(name)
        )
        changed = {name: first for name, first in pairs if not same(first, now.get(name, ABSENT))}
        return {"exact": self.is_exact, "changed": changed, **self.extras}


_noted: dict[int, AsBuilt] = {}
"""By id, since an object may have no hash, or be equal to another."""


def as_built(
    owner: Any,
    attributes: Attributes,
    others: Mapping[str, Any],
    is_exact: bool,
    extras: Callable[[], dict[str, Any]],
    inherited: AsBuilt | None = None,
) -> AsBuilt:
    if (built := _noted.get(id(owner))) is None:
        values = {**others, **attributes.values}
        objects = [(name, value) for name, value in values.items() if type(value) not in nodes.PRIMITIVES]
        tensors = {name: ref(value) for name, value in objects if _is_tensor(value)}
        ids = {name: id(value) for name, value in objects if name not in tensors}
        built = inherited or AsBuilt(marks_of(values), is_exact, tensors, ids, attributes.helpers, extras())
        if type(owner).__weakrefoffset__:
            _noted[id(owner)] = built
            finalize(owner, _noted.pop, id(owner))
    return built


def helpers_of(owner: Any) -> Collection[str] | None:
    """The paths of those that the script built, or None if the object has not been met."""
    return _noted[id(owner)].helpers if id(owner) in _noted else None


def marks_of(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value if type(value) in nodes.PRIMITIVES else mark(value) for name, value in values.items()}


def mark(value: Any) -> Any:
    """Plain data that changes when the value does: the value itself if it is small, or else a digest."""
    if type(value) in nodes.PRIMITIVES:
        return value
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return value.item()
    if isinstance(value, list | tuple | deque | set | frozenset | Mapping):
        if isinstance(value, Mapping):
            public = {**value, **dict.fromkeys(tokens_in(value))}
            items = [[mark(key), mark(item)] for key, item in public.items()]
        else:
            items = list(value) if nodes.PRIMITIVES.issuperset(map(type, value)) else list(map(mark, value))
        items = sorted(items, key=repr) if isinstance(value, set | frozenset | Mapping) else items
        return items if len(items) <= 16 else digest([pack(items)])
    if isinstance(value, np.ndarray | ArraySource) or _is_tensor(value):
        arrays = nodes.arrays_in(Description(value).root)
        return digest(part for array in arrays for part in _parts(array))
    plain = to_plain(value)
    return None if plain is None else mark(plain[1])


def _parts(array: ArraySource) -> Any:
    yield pack(array.shape)
    if not is_spread(array):  # Each rank would then have another mark.
        yield from all_bytes(array)


def same(a: Any, b: Any) -> bool:
    return bool(a == b or pack(a) == pack(b))  # NaN is not equal to itself.


class Verdict(Enum):
    RESTORE = auto()
    KEEP = auto()
    CLASH = auto()


class Judge:
    """Decides for the values of one object, given the notes in its checkpoint."""

    def __init__(self, built: AsBuilt, notes: Mapping[str, Any], matcher: Matcher, path: str) -> None:
        self.built, self.notes, self.matcher, self._path = built, notes, matcher, path
        self.has_kept = False
        """Whether any value of the script's stays."""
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
            if not self.is_reshaped(name):
                return Verdict.RESTORE
            # It may as well describe the weights as they were.
            return Verdict.KEEP if now is ABSENT else Verdict.CLASH
        return Verdict.CLASH if in_state_dict or run_changed else Verdict.KEEP

    def is_reshaped(self, name: str) -> bool:
        """Whether an edit has remade the weights of the attribute's owner."""
        return name.rpartition(".")[0] in self.notes.get(nodes.RESHAPED, ())

    def restores(self, verdict: Verdict, name: str, saved: Any, now: Any) -> bool:
        """Whether the saved value is taken. A clash is a problem until `settings=` has chosen."""
        settings = self.matcher.settings
        if verdict is Verdict.CLASH and settings is None:
            first = f", which began as {_shown(self.changed[name])}" if name in self.changed else ""
            self.matcher.problem(
                self._path,
                f"{name!r} is {_shown(saved)} in the checkpoint{first}, but the script sets {_shown(now)}",
                Remedy("settings", 'choose with settings="saved" or settings="new"'),
            )
        restores = verdict is Verdict.RESTORE or settings == "saved"
        self.has_kept |= not restores
        return restores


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


def is_of_the_machine(name: str, value: Any, world_size: Callable[[], int]) -> bool:
    if not (match := _match_machine(name)):
        return False
    if match["text"]:
        return value is None or isinstance(value, str)
    if match["rank"] and isinstance(value, int):  # A larger one is that of a matrix.
        return value < world_size()
    return not _is_tensor(value)


def _is_tensor(value: Any) -> bool:
    """Whether it is an array of any library but numpy."""
    return hasattr(type(value), "__dlpack__") and not isinstance(value, np.ndarray)
