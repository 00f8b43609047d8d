"""Plans how saved attributes reach their owners, leaving alone what the script has changed."""

from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from torch import nn

from confser.checkpoint import ArraySource, Matcher, Restoration, Strided, describe, nodes
from confser.interop.torch import internals
from confser.interop.torch.attributes import holds_objects
from confser.interop.torch.settings import ABSENT, Judge, Verdict, arguments_of, mark, same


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


def _is_free(owner: Any, key: str) -> bool:
    """False if something that is no plain state stands there, such as a function or a parameter."""
    if isinstance(owner, nn.Module):
        members = internals.members(owner)
        if key in members.parameters or key in members.children or members.buffers.get(key) is not None:
            return False
    default = getattr(type(owner), key, None)
    return (
        owner is not None
        and key not in vars(owner)
        and not (callable(default) or isinstance(default, property))
    )


def _address(array: Any) -> Any:
    return (array.space, array.address) if isinstance(array, Strided) else array


@dataclass(eq=False)
class SetAttributes(Restoration):
    changes: list[tuple[Any, str, Any, Any, bool]] = field(default_factory=list)
    """An owner, a name, the old value and the new one, and whether it is a buffer."""

    def finish(self) -> None:
        filled: set[int] = set()
        for owner, name, old, new, is_buffer in self.changes:
            values = internals.members(owner).buffers if is_buffer else vars(owner)
            if values.get(name, ABSENT) is not old:
                continue  # A load hook has set it, as it would have under torch's own loading.
            if new is ABSENT:
                del values[name]
            elif isinstance(old, list | dict | set) and type(old) is type(new) and id(old) not in filled:
                filled.add(id(old))
                old.clear()
                (old.extend if isinstance(old, list) else old.update)(new)
            else:
                values[name] = new
                if is_buffer:
                    internals.members(owner).transient.add(name)


class AttributePlanner:
    """An attribute's name is its owner's path, a dot, and its own name."""

    def __init__(
        self,
        owners: Mapping[str, Any],
        ours: Mapping[str, Any],
        judge: Judge,
        assignments: Assignments,
        path: str,
    ):
        self._owners, self._ours, self._judge, self._assignments, self._path = (
            owners,
            ours,
            judge,
            assignments,
            path,
        )
        self._matcher = assignments.matcher
        self._step = SetAttributes()
        self.reconfigured: set[str] = set()
        """The paths of the owners that the script has given other settings."""
        self.is_seeded = True
        """Whether the script draws the same random numbers at each start."""

    def plan(self, saved: Mapping[str, nodes.Node], buffers: Collection[str] = ()) -> None:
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
            if not nodes.arrays_in(node) and not holds_objects(ours.get(name))
        }
        values = self._matcher.build(nodes.DictNode(plain), dict(ours), self._path) if plain else {}
        verdicts = {name: self._verdict(name, mark(value)) for name, value in values.items()}
        self.reconfigured |= {
            name.rpartition(".")[0] for name, verdict in verdicts.items() if verdict is not Verdict.RESTORE
        }
        for name, node in differing.items():
            if (owner := self._owner(name)) is not None:
                if name in values:
                    self._plan_plain(owner, name, values[name], verdicts[name], name in buffers)
                else:
                    self._plan_arrays(owner, name, node, name in buffers)
        for name in [name for name in ours if name not in saved]:
            # The run made it after this checkpoint, or had deleted it by then.
            if name in self._judge.changed or (
                name not in self._judge.built.marks and self._judge.built.is_exact
            ):
                self._set(self._owners[name.rpartition(".")[0]], name, ABSENT, False)
        self._matcher.add(self._step)

    def _owner(self, name: str) -> Any:
        path, _, key = name.rpartition(".")
        owner = self._owners.get(path)
        if owner is None and name in self._judge.changed:
            self._matcher.problem(self._path, f"the run changed {name!r}, which has no place in the target")
        return owner if name in self._ours or _is_free(owner, key) else None

    def _now(self, name: str) -> Any:
        return mark(self._ours[name]) if name in self._ours else ABSENT

    def _verdict(self, name: str, saved: Any) -> Verdict:
        path, _, key = name.rpartition(".")
        if same(saved, now := self._now(name)) or (name in self._judge.changed and key.endswith("time")):
            return Verdict.RESTORE  # A clock reads differently at each start.
        is_argument = key in arguments_of(self._owners.get(path))
        return self._judge.verdict(name, saved, now, is_argument=is_argument, in_state_dict=False)

    def _follows_new_settings(self, name: str) -> bool:
        return any(not path or name.startswith(f"{path}.") for path in self.reconfigured)

    def _is_in_doubt(self, name: str) -> bool:
        """With no record, a value may follow from a setting that has changed, or be state."""
        judge = self._judge
        unknown = not judge.has_record and name not in judge.changed and name in self._ours
        return unknown and name.rpartition(".")[0] in self.reconfigured

    def _plan_plain(self, owner: Any, name: str, value: Any, verdict: Verdict, is_buffer: bool) -> None:
        saved, now = mark(value), self._now(name)
        if same(saved, now) and type(value) is type(self._ours[name]):
            return
        if verdict is Verdict.RESTORE and isinstance(value, float | np.floating) and self._is_in_doubt(name):
            verdict = Verdict.CLASH
        if self._judge.restores(verdict, name, saved, now):
            self._set(owner, name, value, is_buffer)

    def _plan_arrays(self, owner: Any, name: str, node: nodes.Node, is_buffer: bool) -> None:
        old, path, judge = self._ours.get(name), nodes.join(self._path, name), self._judge
        if holds_objects(old):
            self._matcher.match_nested(node, old, path)
            return
        if isinstance(node, nodes.Adapted) and node.adapter in ("torch.Optimizer", "torch.LRScheduler"):
            self._matcher.problem(path, f"the checkpoint has a {node.adapter} here; build the target's first")
            return
        is_argument = name.rpartition(".")[2] in arguments_of(owner)
        # One that differs from start to start with no change to the script is random, and part of the run.
        if (
            self._follows_new_settings(name)
            or (judge.has_record and self.is_seeded)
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
        old = (internals.members(owner).buffers if is_buffer else vars(owner)).get(key, ABSENT)
        self._step.changes.append((owner, key, old, value, is_buffer))
