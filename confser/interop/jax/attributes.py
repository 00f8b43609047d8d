"""The plain attributes of JAX's objects: which are saved, and which of them a restore brings back."""

from collections import deque
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any, NamedTuple

import jax
import numpy as np

from confser.checkpoint import ABSENT, Judge, Verdict, arguments_of, is_of_the_machine, mark, nodes, same

# What `train`, `eval` and `inference_mode` set, though constructors take them too.
_MODES = frozenset({"deterministic", "use_running_average", "inference"})
_LIBRARIES = ("jax.", "flax.", "equinox.")


class Watched(NamedTuple):
    """The values of an object of which a checkpoint says how they began."""

    owner: Any
    values: Mapping[str, Any]
    helpers: tuple[str, ...] = ()

    def is_deleted(self, name: str) -> bool:
        return name not in getattr(self.owner, "__dict__", ()) or isinstance(
            getattr(self.owner, name), jax.Array
        )


def is_attribute(name: str, value: Any) -> bool:
    is_member = isinstance(value, Enum) and type(value.value) in nodes.PRIMITIVES
    return (is_member or is_plain(value)) and not is_of_the_machine(name, value, jax.process_count)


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


def restored(owner: Any, ours: Mapping[str, Any], saved: Mapping[str, Any], judge: Judge) -> dict[str, Any]:
    """The values that are to replace ours. `ABSENT` stands for one that is to go."""
    taken, verdicts = {}, {}
    for name, value in saved.items():
        theirs, now = mark(value), mark(ours.get(name, ABSENT))
        if not same(theirs, now):
            is_argument = name in ours and _is_argument(owner, name, ours[name])
            verdict = judge.verdict(name, theirs, now, is_argument=is_argument, in_state_dict=False)
            verdicts[name] = verdict, theirs, now
        elif type(value) is not type(ours.get(name)):
            taken[name] = value
    # With no record, a number may be state, or follow from a setting that has changed.
    is_in_doubt = not judge.has_record and any(each[0] is not Verdict.RESTORE for each in verdicts.values())
    for name, (verdict, theirs, now) in verdicts.items():
        if verdict is Verdict.RESTORE and is_in_doubt and type(now) is float and name not in judge.changed:
            verdict = Verdict.CLASH
        if judge.restores(verdict, name, theirs, now):
            taken[name] = saved[name]
    return taken | {name: ABSENT for name in ours if name not in saved and came_later(name, judge)}


def number_of(value: Any) -> Any:
    """A number, or that of a scalar array or variable, in its shortest decimal form. Otherwise None."""
    leaves = jax.tree.leaves(value)
    if len(leaves) != 1 or not isinstance(leaves[0], jax.Array | np.ndarray | np.number | int | float):
        return None
    if isinstance(leaves[0], jax.core.Tracer) or np.shape(leaves[0]) or _is_deleted(leaves[0]):
        return None
    number = np.asarray(leaves[0])[()]
    return float(str(number)) if jax.numpy.issubdtype(number.dtype, np.floating) else number.item()


def _is_deleted(value: Any) -> bool:
    return isinstance(value, jax.Array) and value.is_deleted()


def kept_numbers(ours: Mapping[str, Any], theirs: Mapping[Any, nodes.Node], judge: Judge) -> Iterator[str]:
    """Of children that are numbers: those that the script has changed, and that so stay as it has them."""
    for name, now in ours.items():
        if name not in theirs or judge.changed.get(name) == ABSENT:  # Or the run began with no values.
            continue
        saved = number_of(judge.matcher.build(theirs[name], None, ""))
        if saved is not None and not same(saved, now):
            verdict = judge.verdict(name, saved, now, is_argument=True, in_state_dict=True)
            if not judge.restores(verdict, name, saved, now):
                yield name


def came_later(name: str, judge: Judge) -> bool:
    """For what only the target has: whether the run added it after the checkpoint, or had deleted it."""
    return name in judge.changed or (judge.built.is_exact and judge.built.marks.get(name, ABSENT) is ABSENT)


def _is_argument(owner: Any, name: str, value: Any) -> bool:
    if name in _MODES or is_library_class(owner):
        return name not in _MODES
    # A dataclass takes its counters and histories as arguments too.
    is_empty = type(value) in (int, list) and not value
    return not is_empty and name in arguments_of(owner)
