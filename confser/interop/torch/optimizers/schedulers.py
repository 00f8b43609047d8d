"""Schedulers, gradient scalers and the like, whose state dicts mix state with settings."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from confser.checkpoint import (
    Action,
    AsBuilt,
    Judge,
    LoadStateDict,
    Matcher,
    Peers,
    arguments_of,
    as_built,
    helpers_of,
    mark,
    nodes,
    same,
)
from confser.errors import CheckpointError, Remedy
from confser.interop.saved_modules import RUNTIME, notes_among
from confser.interop.torch import internals
from confser.interop.torch.optimizers.functions import constants_of, is_function
from confser.interop.torch.optimizers.options import kept_options_key
from confser.interop.torch.optimizers.replaying import (
    Place,
    Replay,
    Schedule,
    driven_options,
    entries,
    replayed,
)
from confser.interop.torch.state.attributes import Attributes, holds
from confser.interop.torch.state.attributes_restoring import Assignments, AttributePlanner, note_objects
from confser.interop.torch.state.hooks import LoadAfterFills
from confser.interop.torch.state.module_notes import state_dict_notes
from confser.interop.torch.state.optimizer_names import KIND, kind_of, require_kind
from confser.interop.torch.state.parts import CompletingAdapter

_OURS = (RUNTIME, KIND, nodes.ATTRIBUTES, nodes.NOTES)
_RATES = frozenset({"decay", "ema_decay", "momentum", "beta", "tau"})


def _without_code(state: Any) -> Any:
    """A scheduler's functions are not state: its constructor makes them again."""
    if type(state) is dict:
        return {
            key: _without_code(part)
            for key, part in state.items()
            if not (is_function(part) or isinstance(part, Optimizer)) and key not in _OURS
        }
    return [_without_code(part) for part in state] if type(state) is list else state


def _functions(scheduler: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in vars(scheduler).items():
        for number, each in enumerate(value if isinstance(value, list) else [value]):
            path = f"{prefix}{name}/{number}" if isinstance(value, list) else prefix + name
            if isinstance(each, LRScheduler) and each in internals.chained(scheduler):
                yield from _functions(each, f"{path}/")
            elif is_function(each):
                yield path, each


class _StateDictAdapter(CompletingAdapter):
    def is_setting(self, owner: Any, key: str) -> bool:
        """With no record of how the script built it."""
        return key in arguments_of(owner)

    def note(self, value: Any, peers: Peers) -> None:
        self._as_built(value, is_exact=True)
        note_objects(self._attributes(value))

    def get_state(self, value: Any, peers: Peers) -> Any:
        ours = {
            KIND: kind_of(value),
            nodes.ATTRIBUTES: self._attributes(value).values,
            nodes.NOTES: self._notes(value),
        }
        return _without_code(dict(value.state_dict())) | ours

    def _attributes(self, value: Any) -> Attributes:
        """Those that its state dict leaves out."""
        return Attributes(helpers_of(value)).add(value, value.state_dict().keys())

    def _judged(self, value: Any) -> dict[str, Any]:
        """The entries of its state dict that may be settings."""
        found = entries(_without_code(dict(value.state_dict())), value)
        return {name: place[key] for name, place, key, _ in found}

    def _extras(self, value: Any) -> dict[str, Any]:
        return {}

    def _as_built(self, value: Any, *, is_exact: bool) -> AsBuilt:
        return as_built(
            value, self._attributes(value), self._judged(value), is_exact, lambda: self._extras(value)
        )

    def _notes(self, value: Any) -> dict[str, Any]:
        return self._as_built(value, is_exact=False).notes(self._attributes(value), self._judged(value))

    def _plan_loading(
        self, value: Any, children: Mapping[Any, nodes.Node], own: Any, path: str, matcher: Matcher
    ) -> tuple[LoadStateDict, Judge]:
        notes = notes_among(children)
        judge, ours = Judge(self._as_built(value, is_exact=True), notes, matcher, path), self._judged(value)
        saved = nodes.DictNode({key: node for key, node in children.items() if key not in _OURS})
        state = matcher.build(saved, _without_code(dict(value.state_dict())), path)
        for name, place, key, owner in entries(state, value):
            # What a new rate makes of torch's own counters is no clash of its own.
            if name not in ours or key in internals.SCHEDULER_STATE:
                continue
            if not same(theirs := mark(place[key]), now := mark(ours[name])):
                verdict = judge.verdict(
                    name, theirs, now, is_argument=self.is_setting(owner, key), in_state_dict=True
                )
                if not judge.restores(verdict, name, theirs, now):
                    place[key] = ours[name]
        # First, so that the objects in its attributes have the last word.
        matcher.add(action := LoadAfterFills(value, state, own, planned=matcher.plan.fills if own else ()))
        if nodes.ATTRIBUTES in children:
            planner = AttributePlanner(self._attributes(value), judge, Assignments(matcher), path)
            planner.plan(nodes.children_of(children[nodes.ATTRIBUTES]))
        return action, judge


class SchedulerAdapter(_StateDictAdapter):
    """The current rate is the optimizer's state, so the two can be restored in either order."""

    name = "torch.LRScheduler"
    types = (LRScheduler,)

    def is_setting(self, owner: Any, key: str) -> bool:
        is_torchs = type(owner).__module__.startswith("torch.optim.")
        return is_torchs or key == "base_lrs" or key in arguments_of(owner)

    def plan(self, value: Any, saved: nodes.Node, path: str, matcher: Matcher) -> Action:
        children = require_kind(value, saved, {"last_epoch"})
        action, judge = self._plan_loading(value, children, None, path, matcher)
        if isinstance(value, ReduceLROnPlateau) or "last_epoch" not in action.state:
            return action
        schedule = Schedule(value, judge.built.start, action.state, path)
        has_new = judge.has_kept or _has_new_function(schedule, judge, matcher)
        if matcher.settings == "new":
            key, memo = (Replay, id(value.optimizer)), matcher.peers.memo
            if key not in memo:
                memo[key] = Replay(value.optimizer, memo.setdefault(kept_options_key(value.optimizer), set()))
                matcher.add(memo[key], around_others=True)
            memo[key].schedules.append(schedule)
            memo[key].has_new |= has_new
        return action

    def _extras(self, value: Any) -> dict[str, Any]:
        constants = [constants_of(function, path) for path, function in _functions(value)]
        return {"functions": {name: each for found in constants for name, each in found.items()}}

    def _as_built(self, value: Any, *, is_exact: bool) -> AsBuilt:
        built = super()._as_built(value, is_exact=is_exact)
        if built.start is None:
            built.start = Place(deepcopy(_without_code(value.state_dict())), driven_options(value.optimizer))
        return built


def _has_new_function(schedule: Schedule, judge: Judge, matcher: Matcher) -> bool:
    """Whether the script's functions give another rate at the saved place, which is a clash."""
    scheduler, _, state, path = schedule
    theirs, ours = judge.notes.get("functions"), judge.built.extras["functions"]
    is_as_saved = not isinstance(scheduler, LambdaLR) if theirs is None else same(theirs, ours)
    if is_as_saved or (rates := internals.last_rates(state)) is None:
        return False
    if same(new := internals.last_rates(replayed(scheduler.optimizer, [schedule])[0].state), rates):
        return False
    if matcher.settings is None or (matcher.settings == "saved" and judge.has_record):
        causes = "".join(
            f"; {name.rpartition('/')[2]!r} was {theirs[name]} and is {value}"
            for name, value in ours.items()
            if not isinstance(value, bytes) and theirs and not same(theirs.get(name, value), value)
        )
        choice = "put the function back, or pass" if judge.has_record else 'choose with settings="saved" or'
        matcher.problem(
            path,
            f"the rates are {rates} in the checkpoint, but the script's function gives {new} at that step"
            f"{causes}",
            Remedy("settings", f'{choice} settings="new"', "new"),
        )
    return True


class CompanionAdapter(_StateDictAdapter):
    """For what has a state dict and derives from none of torch's classes: a wrapper of an optimizer or a
    scheduler, a scheduler, or a moving average of weights."""

    name = "torch.Companion"
    is_state_dict = True

    def get_state(self, value: Any, peers: Peers) -> Any:
        notes = state_dict_notes(value.state_dict())
        return super().get_state(value, peers) | (
            {RUNTIME: {nodes.NOTES: notes}} if notes[nodes.VERSIONS] else {}
        )

    def handles(self, value: Any) -> bool:
        if not (hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")):
            return False
        is_average = not _RATES.isdisjoint(arguments_of(value)) and _has(value, torch.Tensor, nn.Module)
        return (is_average or _steers(value)) and isinstance(value.state_dict(), Mapping)

    def is_setting(self, owner: Any, key: str) -> bool:
        return key in _RATES or (_steers(owner) and (key in arguments_of(owner) or key.startswith("base_")))

    def plan(self, value: Any, saved: nodes.Node, path: str, matcher: Matcher) -> Action:
        if not isinstance(saved, nodes.DictNode):
            raise CheckpointError(f"the checkpoint has {nodes.noun(saved)}, the target a {kind_of(value)}")
        return self._plan_loading(value, saved.children, value.state_dict(), path, matcher)[0]

    def _attributes(self, value: Any) -> Attributes:
        return super()._attributes(value) if _steers(value) else Attributes(())

    def _judged(self, value: Any) -> dict[str, Any]:
        """What it only passes on is judged where it lies."""
        own, found = vars(value).keys() - {"state", "param_groups"}, super()._judged(value).items()
        return {name: each for name, each in found if name in own and not holds(each, (torch.Tensor,))}


def _steers(value: Any) -> bool:
    return hasattr(value, "step") and _has(value, Optimizer, LRScheduler) and not _has(value, nn.Module)


def _has(value: Any, *kinds: type) -> bool:
    return any(holds(each, kinds) for each in getattr(value, "__dict__", {}).values())


class ScalerAdapter(_StateDictAdapter):
    name = "torch.GradScaler"
    types = (torch.amp.GradScaler,)

    def get_state(self, value: Any, peers: Peers) -> Any:
        # torch takes an empty one for that of a disabled scaler.
        return value.state_dict() | ({nodes.NOTES: self._notes(value)} if value.is_enabled() else {})

    def plan(self, value: Any, saved: nodes.Node, path: str, matcher: Matcher) -> Action:
        children = nodes.children_of(saved)
        if not isinstance(saved, nodes.DictNode) or children.keys() - _OURS != value.state_dict().keys():
            state = "an enabled" if value.is_enabled() else "a disabled"
            raise CheckpointError(f"the target is {state} GradScaler, and what was saved is not")
        return self._plan_loading(value, children, vars(value), path, matcher)[0]

    def _attributes(self, value: Any) -> Attributes:
        return Attributes(())
