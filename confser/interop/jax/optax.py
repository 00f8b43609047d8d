"""The state of `optax.inject_hyperparams`, whose arrays hold settings."""

import sys
from collections import namedtuple
from functools import cache
from typing import Any

from confser.checkpoint import Action, Adapt, Judge, Matcher, Peers, PlanningAdapter, nodes, note_as_built
from confser.interop.jax.attributes import kept_numbers, number_of
from confser.interop.jax.records import Record, paths_of


class HyperparamsAdapter(PlanningAdapter):
    """It is saved as the named tuple that it is, with the notes among its hyperparameters."""

    name = "jax.Hyperparams"

    def handles(self, value: Any) -> bool:
        optax = sys.modules.get("optax")
        return optax is not None and isinstance(value, optax.InjectStatefulHyperparamsState)

    def get_state(self, value: Any, peers: Peers) -> Any:
        notes = _record(value, peers).notes()
        return _twin(value, value.hyperparams | ({nodes.NOTES: notes} if notes["exact"] else {}))

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        state = self.build(state)
        return type(value)(*state._replace(hyperparams=value.hyperparams | state.hyperparams))

    def note(self, value: Any, peers: Peers) -> None:
        _record(value, peers).note()
        note_as_built(dict.fromkeys(paths_of(value, {}, peers), value._asdict()))

    def plan(self, value: Any, saved: nodes.Node, path: str, matcher: Matcher) -> Action:
        parts, record = dict(nodes.children_of(saved)), _record(value, matcher.peers)
        theirs, ours = dict(nodes.children_of(parts.get("hyperparams", saved))), dict(value.hyperparams)
        notes = matcher.build(theirs.pop(nodes.NOTES), None, path) if nodes.NOTES in theirs else {}
        judge = Judge(record.at_restore(matcher), notes, matcher, nodes.join(path, "hyperparams"))
        for name in list(kept_numbers(record.watched, theirs, judge)):
            del theirs[name], ours[name]
        parts["hyperparams"], state = nodes.DictNode(theirs), _twin(value, ours)
        return Adapt(self, state, matcher.match(nodes.DictNode(parts), state, path))

    def build(self, state: Any) -> Any:
        numbers = {name: each for name, each in state.hyperparams.items() if name != nodes.NOTES}
        return state._replace(hyperparams=numbers)

    def replaces(self, value: Any) -> bool:
        return True


def _record(value: Any, peers: Peers) -> Record:
    """What a schedule sets at each step is no setting."""
    numbers = {
        k: number_of(each) for k, each in value.hyperparams.items() if k not in value.hyperparams_states
    }
    watched = {name: number for name, number in numbers.items() if number is not None}
    return Record(value, watched, value._asdict(), peers)


def _twin(value: Any, hyperparams: dict[str, Any]) -> Any:
    """A named tuple that this adapter does not handle again."""
    return _class_like(type(value).__name__, value._fields)(*value._replace(hyperparams=hyperparams))


_class_like: Any = cache(namedtuple)
