"""What becomes of each part of a restore's target, as data."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator, Mapping, MutableMapping
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from confser.checkpoint.arrays.sources import ArraySink, ArraySource
from confser.checkpoint.tree.adapters import Adapter, Peers
from confser.checkpoint.tree.compare import differences
from confser.checkpoint.tree.kinds import DICT, NAMED_TUPLE, Kind, items_of
from confser.checkpoint.tree.nodes import PRIMITIVES
from confser.serial import from_plain, refill

Action: TypeAlias = "Replace | Refill | Unwrap | Update | Convert | SetState | Adapt | Restoration | None"
"""None leaves a part as it is once the arrays are filled."""


class Fill(NamedTuple):
    path: str
    source: ArraySource
    sink: ArraySink


@dataclass(slots=True, eq=False)
class Replace:
    value: Any


@dataclass(slots=True, eq=False)
class Refill:
    """Like `Replace`, but whatever is mutable keeps its identity, at any depth."""

    value: Any


@dataclass(slots=True, eq=False)
class Unwrap:
    """Of a `Varying`, whose value takes the action and then stands in its place."""

    action: Action


@dataclass(slots=True, eq=False)
class Update:
    """Of a container, some of whose items have actions."""

    kind: Kind
    actions: dict[Any, Action]
    in_a_copy: bool = False
    """For one that also stands elsewhere in the target, where it gets other values."""


@dataclass(slots=True, eq=False)
class Convert:
    """Of a typed value, such as a dataclass, whose plain form takes the action."""

    tag: str
    plain: Any
    action: Action


@dataclass(slots=True, eq=False)
class SetState:
    """Of a `Stateful`."""

    state: dict[str, Any]
    action: Action


@dataclass(slots=True, eq=False)
class Adapt:
    """Of an object whose adapter gave `state` as its `restore_target`."""

    adapter: Adapter
    state: Any
    action: Action


class Restoration:
    """Of an object that stays in its place, and is changed in two phases."""

    def begin(self) -> Iterator[Fill]:
        """Do all that can fail, such as the user's hooks, before any array is filled. Gives further fills."""
        return iter(())

    def undo(self) -> None:
        """Take back whatever `begin` did, even if it raised."""

    def finish(self) -> None:
        """Once the arrays are filled. It must not fail."""


class Walker:
    """Takes actions. Unless it is `applying`, it changes nothing and only shows what they would give, apart
    from the arrays and objects that are filled in place."""

    def __init__(self, peers: Peers, *, applying: bool) -> None:
        self._peers, self._applying = peers, applying
        self._taken: dict[Action, Any] = {}
        self._refilled: dict[int, Any] = {}

    def take(self, action: Action, target: Any) -> Any:
        """Returns what then stands in the target's place. A part that occurs twice is restored once."""
        if action is None or isinstance(action, Restoration):
            return target
        if action not in self._taken:
            self._taken[action] = self._result(action, target)
        return self._taken[action]

    def _result(self, action: Action, target: Any) -> Any:
        if isinstance(action, Adapt):
            if self._applying:
                return action.adapter.set_state(target, self.take(action.action, action.state), self._peers)
            return self.take(action.action, action.state) if action.adapter.replaces(target) else target
        if isinstance(action, Update):
            return self._update(action, target)
        if isinstance(action, Refill) and self._applying:
            return self.refill(target, action.value)
        if isinstance(action, Replace | Refill):
            return action.value
        if isinstance(action, Unwrap):
            return self.take(action.action, target.value)
        if isinstance(action, Convert):
            new = from_plain(action.tag, self.take(action.action, action.plain), target)
            return refill(target, new) if self._applying else new
        if isinstance(action, SetState) and self._applying:
            target.set_state(self.take(action.action, action.state))
        return target

    def _update(self, action: Update, target: Any) -> Any:
        ours = items_of(target, action.kind)
        results = ((key, ours[key], each) for key, each in action.actions.items())
        changed = {key: new for key, old, each in results if (new := self.take(each, old)) is not old}
        if not changed:
            return target
        if not isinstance(target, MutableMapping | list):
            values = {**ours, **changed}
            if action.kind is NAMED_TUPLE:
                return type(target)(*values.values())
            return type(target)(values if action.kind is DICT else values.values())
        if not self._applying:
            return {**ours, **changed} if action.kind is DICT else list({**ours, **changed}.values())
        result = copy(target) if action.in_a_copy else target
        for key, value in changed.items():
            result[key] = value
        return result

    def refill(self, old: Any, new: Any) -> Any:
        """The new value, within the old one as far as that is mutable."""
        if type(new) in PRIMITIVES or type(old) in PRIMITIVES:
            return new
        if id(old) in self._refilled:  # It stands in two places, and stays so only if they are equal.
            return new if differences(old, new) else old
        self._refilled[id(old)] = old
        if isinstance(old, list | tuple) and type(new) in (list, tuple):
            items = [*map(self.refill, old, new), *new[len(old) :]]
            if not isinstance(old, list) or not isinstance(new, list):
                return type(new)(items)
            old[:] = items
            return old
        if isinstance(old, dict) and isinstance(new, dict):
            entries = {key: self.refill(old.get(key), value) for key, value in new.items()}
            old.clear()
            for key, value in entries.items():
                old[key] = value
            return old
        return refill(old, new)


def dict_like(old: Any, entries: Mapping[Any, Any]) -> dict[Any, Any]:
    """A new dict, in the class of the old one if that is a `Counter` or the like."""
    new: dict[Any, Any] = copy(old) if isinstance(old, Counter | OrderedDict | defaultdict) else {}
    new.clear()
    for key, value in entries.items():
        new[key] = value
    return new
