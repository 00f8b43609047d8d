"""Plans how saved attributes reach their owners, leaving alone what the script has changed."""

import re
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, is_dataclass
from enum import Enum
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from confser.checkpoint import (
    ABSENT,
    ArraySource,
    Judge,
    Matcher,
    Restoration,
    Strided,
    Verdict,
    arguments_of,
    describe,
    mark,
    nodes,
    note_as_built,
    same,
)
from confser.interop.torch import internals
from confser.interop.torch.state.attributes import RUN_OBJECTS, Attributes, holds, holds_dtensor
from confser.interop.torch.state.chance import differs_by_chance

_OF_SETTINGS = re.compile(r"(^|_)(config|cfg|args|opts?|options|h?params|settings)$")
_OF_CHANCE = re.compile(r"(^|[._])(seed|perm|permutation)s?$")
_REFILLED = (list, dict, set, deque)


def note_objects(attributes: Attributes) -> None:
    """The optimizers and schedulers among them keep notes of their own."""
    note_as_built([value for value in attributes.values.values() if holds(value, RUN_OBJECTS)])


@dataclass
class Assignments:
    """Decides whether a saved value can go into the one that is there."""

    matcher: Matcher
    taken: list[tuple[Any, ArraySource]] = field(default_factory=list)
    """The sources and sinks of the tensors that are filled in any case."""

    def fits(self, saved: nodes.Node, old: Any) -> bool:
        theirs, ours = (dict(nodes.walk(node)) for node in (saved, describe(old)))
        if list(theirs) != list(ours) or isinstance(old, set | deque):
            return False
        arrays = []
        for source, sink in zip(theirs.values(), ours.values(), strict=True):
            if isinstance(source, ArraySource) and isinstance(sink, ArraySource):
                arrays.append((source, sink))
            elif not (isinstance(source, nodes.Branch) and isinstance(sink, nodes.Branch)):
                return False
        return bool(arrays) and all(
            (source.dtype, source.shape) == (sink.dtype, sink.shape)
            and getattr(sink, "writeable", False)
            and 0 not in (getattr(sink, "strides", None) or ())
            # Two attributes that begin as one tensor may have parted since.
            and self._origins.setdefault(_address(sink), _address(source)) == _address(source)
            for source, sink in arrays
        )

    @cached_property
    def _origins(self) -> dict[Any, Any]:
        return {_address(sink): _address(source) for source, sink in self.taken}


def _is_free(owner: Any, key: str, was_state: bool) -> bool:
    """False if something that is no plain state stands there, such as a function or a parameter."""
    if isinstance(owner, nn.Module):
        members = internals.members(owner)
        if key in members.parameters or key in members.children:
            return False
        if (buffer := members.buffers.get(key)) is not None:
            return key in members.transient and _is_meta(buffer)
    if key in getattr(owner, "__dict__", ()):
        return was_state or _is_meta(vars(owner)[key])
    default = getattr(type(owner), key, None)
    return owner is not None and not (callable(default) or isinstance(default, property))


def _is_meta(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_meta


def _held(owner: Any, key: str) -> Any:
    buffers = internals.members(owner).buffers if isinstance(owner, nn.Module) else {}
    return buffers[key] if key in buffers else vars(owner).get(key, ABSENT)


def _address(array: Any) -> Any:
    return (array.space, array.address) if isinstance(array, Strided) else array


@dataclass(eq=False)
class SetAttributes(Restoration):
    refill: Callable[[Any, Any], Any]
    changes: list[tuple[Any, str, Any, Any, bool, bool]] = field(default_factory=list)
    """An owner, a name, the old value and the new one, whether it is a buffer, and whether it is filled."""

    kept: list[tuple[Any, str, Any]] = field(default_factory=list)
    """The script's settings, which `set_extra_state` or a hook may have put back."""

    def finish(self) -> None:
        for owner, name, value in self.kept:
            vars(owner)[name] = value
        for owner, name, old, new, is_buffer, is_filled in self.changes:
            values = internals.members(owner).buffers if is_buffer else vars(owner)
            if values.get(name, ABSENT) is not old:
                continue  # A load hook has set it, as it would have under torch's own loading.
            if new is ABSENT:
                del values[name]
            else:
                values[name] = self.refill(old, new) if is_filled else new
                if is_buffer:
                    internals.members(owner).transient.add(name)


class AttributePlanner:
    def __init__(
        self,
        attributes: Attributes,
        judge: Judge,
        assignments: Assignments,
        path: str,
        buffers: Mapping[str, Tensor] | None = None,
    ):
        self._owners, self._helpers = attributes.owners, attributes.helpers
        self._ours = {**attributes.values, **(buffers or {})}
        self._judge, self._assignments, self._path = judge, assignments, path
        self._matcher = assignments.matcher
        self._action = SetAttributes(self._matcher.refill)
        self.reconfigured: set[str] = set()
        """The paths of the owners that the script has given other settings."""
        self.is_seeded: bool | None = True
        """Whether the script draws the same random numbers at each start. None if nothing tells."""

    def plan(
        self, saved: Mapping[str, nodes.Node], buffers: Collection[str] = (), *, is_whole: bool = True
    ) -> None:
        ours = self._ours
        # Most are numbers that nothing has changed.
        differing = {
            name: node
            for name, node in saved.items()
            if type(node) is not nodes.Leaf
            or type(now := ours.get(name, ABSENT)) is not type(node.value)
            or now != node.value
        }
        plain = {
            name: node
            for name, node in differing.items()
            if not nodes.arrays_in(node) and not holds(ours.get(name))
        }
        for name in [name for name, node in plain.items() if self._has_lost_its_enum(name, node)]:
            plain[name] = nodes.unwrap(plain[name])
        values = self._matcher.build(nodes.DictNode(plain), dict(ours), self._path) if plain else {}
        verdicts = {name: self._verdict(name, mark(value)) for name, value in values.items()}
        for name in [name for name, verdict in verdicts.items() if verdict is not Verdict.RESTORE]:
            self.reconfigured.add(path := name.rpartition(".")[0])
            while path in self._helpers:
                self.reconfigured.add(path := self._helpers[path][0])
        for name, node in differing.items():
            if (owner := self._owner(name)) is not None:
                if name in values:
                    self._plan_plain(owner, name, values[name], verdicts[name], name in buffers)
                else:
                    self._plan_arrays(owner, name, node, name in buffers)
        for name in [name for name in ours if name not in saved and is_whole]:
            # The run made it after this checkpoint, or had deleted it by then.
            if name in self._judge.changed or (
                name not in self._judge.built.marks and self._judge.built.is_exact
            ):
                self._set(self._owners[name.rpartition(".")[0]], name, ABSENT, False)
        self._matcher.add(self._action)

    def _has_lost_its_enum(self, name: str, node: nodes.Node) -> bool:
        """The script has another value there now, so the member need not be built."""
        is_enum = isinstance(node, nodes.Adapted) and node.adapter == f"{nodes.TYPED}enum"
        is_scripts = name not in self._judge.changed and self._matcher.settings != "saved"
        return (
            is_enum and is_scripts and self._judge.has_record and not isinstance(self._ours.get(name), Enum)
        )

    def _owner(self, name: str) -> Any:
        path, _, key = name.rpartition(".")
        owner = self._owners.get(path)
        if owner is None and name in self._judge.changed and self._judge.has_record:
            self._matcher.problem(self._path, f"the run changed {name!r}, which has no place in the target")
        was_state = name in self._judge.changed or name in self._judge.built.marks
        return owner if name in self._ours or _is_free(owner, key, was_state) else None

    def _now(self, name: str) -> Any:
        return mark(self._ours[name]) if name in self._ours else ABSENT

    def _verdict(self, name: str, saved: Any) -> Verdict:
        if same(saved, now := self._now(name)) or (name in self._judge.changed and name.endswith("time")):
            return Verdict.RESTORE  # A clock reads differently at each start.
        is_argument = self._is_argument(name)
        may_be_drawn = not (self.is_seeded or is_argument) and bool(_OF_CHANCE.search(name))
        if may_be_drawn and self.is_seeded is False:
            return Verdict.RESTORE
        verdict = self._judge.verdict(name, saved, now, is_argument=is_argument, in_state_dict=False)
        return Verdict.CLASH if may_be_drawn and verdict is Verdict.KEEP else verdict

    def _is_argument(self, name: str) -> bool:
        path, _, key = name.rpartition(".")
        owner = self._owners.get(path)
        if path in self._helpers and (is_dataclass(owner) or isinstance(owner, SimpleNamespace)):
            # Its constructor takes every field, so what counts is how its holder came by it.
            holder, key = self._helpers[path]
            return bool(_OF_SETTINGS.search(key)) or self._is_argument(f"{holder}.{key}".removeprefix("."))
        return key in arguments_of(owner)

    def _follows_new_settings(self, name: str) -> bool:
        return any(not path or name.startswith(f"{path}.") for path in self.reconfigured)

    def _is_in_doubt(self, name: str) -> bool:
        """With no record, a value may follow from a setting that has changed, or be state."""
        judge = self._judge
        unknown = not judge.has_record and name not in judge.changed and name in self._ours
        return unknown and name.rpartition(".")[0] in self.reconfigured

    def _may_be_chance(self, name: str, saved: nodes.Node, ours: Any) -> bool:
        """No setting explains the difference: it may be a random draw, or what `to_empty` has left."""
        is_explained = self._follows_new_settings(name) or self._judge.is_reshaped(name)
        return self.is_seeded is None and not is_explained and differs_by_chance(saved, ours, is_seeded=False)

    def _plan_plain(self, owner: Any, name: str, value: Any, verdict: Verdict, is_buffer: bool) -> None:
        saved, now = mark(value), self._now(name)
        # A container's mark does not tell its order, and it may be one that another attribute changes.
        if same(saved, now) and type(value) is type(self._ours[name]) and not isinstance(value, _REFILLED):
            return
        if verdict is Verdict.RESTORE and isinstance(value, float | np.floating) and self._is_in_doubt(name):
            verdict = Verdict.CLASH
        if self._judge.restores(verdict, name, saved, now):
            self._set(owner, name, value, is_buffer)
        elif self._judge.has_record and (key := name.rpartition(".")[2]) in vars(owner):
            self._action.kept.append((owner, key, vars(owner)[key]))

    def _plan_arrays(self, owner: Any, name: str, node: nodes.Node, is_buffer: bool) -> None:
        old, path, judge = self._ours.get(name), nodes.join(self._path, name), self._judge
        if holds(old, RUN_OBJECTS) or (holds(old) and _paths_in(node) == _paths_in(describe(old))):
            self._matcher.match_nested(node, old, path)
            return
        if isinstance(node, nodes.Adapted) and node.adapter in ("torch.Optimizer", "torch.LRScheduler"):
            self._matcher.problem(path, f"the checkpoint has a {node.adapter} here; build the target's first")
            return
        if holds_dtensor(old):  # No rank can tell by itself whether the script has changed it.
            self._set(owner, name, self._matcher.build(node, old, path), is_buffer)
            return
        is_argument = self._is_argument(name)
        # One that differs from start to start with no change to the script is random, and part of the run.
        if not _is_meta(_held(owner, name.rpartition(".")[2])) and (
            self._follows_new_settings(name)
            or judge.is_reshaped(name)
            or (judge.has_record and not differs_by_chance(node, old, is_seeded=self.is_seeded is not False))
            or (is_argument and not is_buffer)
        ):
            saved, now = (
                mark(node if isinstance(node, ArraySource) else self._matcher.build(node, old, path)),
                self._now(name),
            )
            verdict = Verdict.RESTORE
            if not same(saved, now):
                is_argument = is_argument or (is_buffer and old is not None)
                verdict = judge.verdict(name, saved, now, is_argument=is_argument, in_state_dict=False)
                if verdict is Verdict.RESTORE and not is_buffer and self._is_in_doubt(name):
                    verdict = Verdict.CLASH
                if verdict is Verdict.KEEP and self._may_be_chance(name, node, old):
                    verdict = Verdict.CLASH
            if not judge.restores(verdict, name, saved, now):
                return
        # A tensor that the run put there may be another's, such as a view of the data set.
        first = judge.built.tensors.get(name)
        is_own = first() is old if first else same(self._now(name), judge.built.marks.get(name, ABSENT))
        if is_own and type(old) not in nodes.PRIMITIVES and self._assignments.fits(node, old):
            self._matcher.match_nested(node, old, path)
        else:
            self._set(owner, name, self._matcher.build(node, old, path), is_buffer)

    def _set(self, owner: Any, name: str, value: Any, is_buffer: bool) -> None:
        key = name.rpartition(".")[2]
        if isinstance(owner, nn.Module):
            is_buffer = key in internals.members(owner).buffers or (is_buffer and key not in vars(owner))
        old = _held(owner, key)
        is_filled = isinstance(old, _REFILLED) and self._judge.built.containers.get(name) == id(old)
        self._action.changes.append((owner, key, old, value, is_buffer, is_filled))


def _paths_in(node: nodes.Node) -> list[str]:
    return [path for path, _ in nodes.walk(node)]
