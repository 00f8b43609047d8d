"""Schedulers and gradient scalers, whose state dicts mix state with settings."""

import inspect
import warnings
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from confser.checkpoint import (
    Fill,
    LoadStateDict,
    Matcher,
    Peers,
    PlanningAdapter,
    Restoration,
    Snapshot,
    Step,
    nodes,
    outline,
)
from confser.errors import CheckpointError
from confser.interop.torch import internals
from confser.interop.torch.attributes import attributes_of
from confser.interop.torch.attributes_restoring import Assignments, AttributePlanner
from confser.interop.torch.optimizer_names import KIND, kind_of, require_kind
from confser.interop.torch.optimizer_options import kept_options_key
from confser.interop.torch.settings import AsBuilt, Judge, arguments_of, as_built, mark, same

_OURS = (KIND, nodes.ATTRIBUTES, nodes.NOTES)


def _without_code(state: Any) -> Any:
    """A scheduler's functions are not state: its constructor makes them again."""
    if type(state) is dict:
        return {
            key: _without_code(part)
            for key, part in state.items()
            if not (inspect.isroutine(part) or isinstance(part, partial | torch.optim.Optimizer))
            and key not in _OURS
        }
    return [_without_code(part) for part in state] if type(state) is list else state


def _entries(
    state: dict[str, Any], owner: Any, prefix: str = ""
) -> Iterator[tuple[str, dict[str, Any], str, Any]]:
    """Each value's name, dict, key and owner, also within the schedulers that it chains."""
    inner = list(internals.chained(owner))
    for key, value in state.items():
        if isinstance(value, list) and inner and len(value) == len(inner) and {dict} == set(map(type, value)):
            for number, (each, scheduler) in enumerate(zip(value, inner, strict=True)):
                yield from _entries(each, scheduler, f"{prefix}{key}/{number}/")
        else:
            yield f"{prefix}{key}", state, key, owner


class _StateDictAdapter(PlanningAdapter):
    def is_setting(self, owner: Any, key: str) -> bool:
        """With no record of how the script built it."""
        raise NotImplementedError

    def note(self, value: Any, peers: Peers) -> None:
        self._as_built(value, is_exact=True)

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        """After a restore of a part."""
        value.load_state_dict({key: part for key, part in state.items() if key not in _OURS})
        return value

    def _attributes(self, value: Any) -> dict[str, Any]:
        return {}

    def _values(self, value: Any) -> dict[str, Any]:
        entries = _entries(_without_code(value.state_dict()), value)
        return {name: place[key] for name, place, key, _ in entries} | self._attributes(value)

    def _as_built(self, value: Any, *, is_exact: bool) -> AsBuilt:
        return as_built(value, self._values(value), is_exact=is_exact)

    def _notes(self, value: Any) -> dict[str, Any]:
        return self._as_built(value, is_exact=False).notes(self._values(value))

    def _chosen(
        self, value: Any, children: Mapping[Any, nodes.Node], path: str, matcher: Matcher
    ) -> tuple[dict[str, Any], bool]:
        """The state dict to load, and whether it has any of the script's settings in place of saved ones."""
        notes = outline(children[nodes.NOTES]) if nodes.NOTES in children else {}
        judge, ours = Judge(self._as_built(value, is_exact=True), notes, matcher, path), self._values(value)
        saved = nodes.DictNode({key: node for key, node in children.items() if key not in _OURS})
        state, has_new = matcher.build(saved, _without_code(value.state_dict()), path), False
        for name, place, key, owner in _entries(state, value):
            if name in ours and not same(theirs := mark(place[key]), now := mark(ours[name])):
                # What a new rate makes of torch's own counters is no clash of its own.
                if key in internals.SCHEDULER_STATE:
                    continue
                verdict = judge.verdict(
                    name, theirs, now, is_argument=self.is_setting(owner, key), in_state_dict=True
                )
                if not judge.restores(verdict, name, theirs, now):
                    place[key], has_new = ours[name], True
        if nodes.ATTRIBUTES in children:
            planner = AttributePlanner(
                {"": value}, self._attributes(value), judge, Assignments(matcher), path
            )
            planner.plan(nodes.children_of(children[nodes.ATTRIBUTES]))
        return state, has_new


class SchedulerAdapter(_StateDictAdapter):
    """The current rate is the optimizer's state, so the two can be restored in either order."""

    name = "torch.LRScheduler"
    types = (LRScheduler,)

    def is_setting(self, owner: Any, key: str) -> bool:
        is_torchs = type(owner).__module__.startswith("torch.optim.")
        return is_torchs or key == "base_lrs" or key in arguments_of(owner)

    def get_state(self, value: Any, peers: Peers) -> Any:
        ours = {
            KIND: kind_of(value),
            nodes.ATTRIBUTES: self._attributes(value),
            nodes.NOTES: self._notes(value),
        }
        return _without_code(value.state_dict()) | ours

    def plan(self, value: Any, saved: nodes.Node, path: str, matcher: Matcher) -> Step:
        state, has_new = self._chosen(value, require_kind(value, saved, {"last_epoch"}), path, matcher)
        if matcher.settings == "new" and not isinstance(value, ReduceLROnPlateau):
            key = _Replay, id(value.optimizer)
            if key not in matcher.peers.memo:
                kept = matcher.peers.memo.setdefault(kept_options_key(value.optimizer), set())
                matcher.peers.memo[key] = replay = _Replay(value.optimizer, kept, [])
                matcher.add(replay, around_others=True)
            matcher.peers.memo[key].schedules.append((value, state, has_new))
        return matcher.add(LoadStateDict(value, state, None))

    def _attributes(self, value: Any) -> dict[str, Any]:
        """Those that a state dict of its own leaves out."""
        return attributes_of(value, value.state_dict().keys())


@dataclass(eq=False)
class _Replay(Restoration):
    """Under new settings, finds the rates of the place in the schedule by stepping to it from the start.

    Most of torch's schedulers compute each rate from the last one, so the saved rate would lead them astray.
    """

    optimizer: torch.optim.Optimizer
    kept: set[tuple[int, str]]
    """The groups and options for which the script's values stay."""
    schedules: list[tuple[Any, dict[str, Any], bool]]
    """Each of its schedulers, the state dict that it will load, and whether that has new settings."""
    _options: list[dict[str, Any]] | None = None

    def begin(self) -> Iterator[Fill]:
        if not (any(has_new for *_, has_new in self.schedules) or any("lr" in key for _, key in self.kept)):
            return iter(())
        groups = self.optimizer.param_groups
        snapshot = Snapshot([each for each, *_ in self.schedules], [group["lr"] for group in groups])
        try:
            with warnings.catch_warnings(action="ignore"):  # That the optimizer has not stepped.
                for scheduler, state, _ in self.schedules:
                    for _ in range(int(state["last_epoch"]) - int(scheduler.last_epoch)):
                        scheduler.step()
                    replayed = {
                        name: place[key]
                        for name, place, key, _ in _entries(scheduler.state_dict(), scheduler)
                    }
                    for name, place, key, _ in _entries(state, scheduler):
                        if key in internals.SCHEDULER_STATE and name in replayed:
                            place[key] = deepcopy(replayed[name])
            driven = [("lr", "momentum", "betas") if "max_momentum" in group else ("lr",) for group in groups]
            self._options = [
                {key: deepcopy(group[key]) for key in keys if key in group}
                for group, keys in zip(groups, driven, strict=True)
            ]
        finally:
            snapshot.put_back()
        return iter(())

    def finish(self) -> None:
        for group, options in zip(self.optimizer.param_groups, self._options or (), strict=False):
            group.update(options)


class ScalerAdapter(_StateDictAdapter):
    name = "torch.GradScaler"
    types = (torch.amp.GradScaler,)

    def is_setting(self, owner: Any, key: str) -> bool:
        return key in arguments_of(owner)

    def get_state(self, value: Any, peers: Peers) -> Any:
        # torch takes an empty one for that of a disabled scaler.
        return value.state_dict() | ({nodes.NOTES: self._notes(value)} if value.is_enabled() else {})

    def plan(self, value: Any, saved: nodes.Node, path: str, matcher: Matcher) -> Step:
        children = nodes.children_of(saved)
        if not isinstance(saved, nodes.DictNode) or children.keys() - _OURS != value.state_dict().keys():
            state = "an enabled" if value.is_enabled() else "a disabled"
            raise CheckpointError(f"the target is {state} GradScaler, and what was saved is not")
        return matcher.add(LoadStateDict(value, self._chosen(value, children, path, matcher)[0], vars(value)))
