"""Any object with `state_dict` and `load_state_dict` that no other adapter takes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from confser.checkpoint.read.actions import Action
from confser.checkpoint.read.matching import Matcher, PlanningAdapter
from confser.checkpoint.read.settings import AsBuilt, Judge, arguments_of, as_built, is_of_the_machine, same
from confser.checkpoint.read.snapshots import LoadStateDict
from confser.checkpoint.tree.adapters import Peers
from confser.checkpoint.tree.building import outline
from confser.checkpoint.tree.kinds import has_own_state
from confser.checkpoint.tree.nodes import (
    NOTES,
    STATE_DICT,
    Branch,
    DictNode,
    Flat,
    Node,
    Selected,
    noun,
)
from confser.errors import CheckpointError


class _Arguments(NamedTuple):
    """The numbers, flags and texts that an object keeps of those that its constructor took."""

    values: dict[str, Any]
    helpers: tuple[str, ...] = ()

    def is_deleted(self, name: str) -> bool:
        return False


def _arguments(owner: Any) -> _Arguments:
    own = getattr(owner, "__dict__", {})
    # A seed that the script leaves to chance differs at each start.
    names = [name for name in sorted(own.keys() & arguments_of(owner)) if "seed" not in name]
    plain = {name: own[name] for name in names if type(own[name]) in (int, float, bool, str)}
    return _Arguments({name: each for name, each in plain.items() if not is_of_the_machine(name, each, int)})


def _as_built(owner: Any, *, is_exact: bool) -> AsBuilt:
    return as_built(owner, _arguments(owner), {}, is_exact, dict)


class AnyStateDictAdapter(PlanningAdapter):
    name = STATE_DICT
    is_state_dict = True
    types = ()  # Its turn comes last, after configs.

    def handles(self, value: Any) -> bool:
        methods = (getattr(type(value), name, None) for name in ("state_dict", "load_state_dict"))
        return all(map(callable, methods)) and not isinstance(value, Mapping)

    def note(self, value: Any, peers: Peers) -> None:
        _as_built(value, is_exact=True)

    def get_state(self, value: Any, peers: Peers) -> Any:
        state, built = value.state_dict(), _as_built(value, is_exact=False)
        if not (isinstance(state, dict) and built.is_exact and built.marks) or has_own_state(state):
            return state
        return {**state, NOTES: built.notes(_arguments(value), {})}

    def plan(self, value: Any, saved: Node, path: str, matcher: Matcher) -> Action:
        built, own, notes = _as_built(value, is_exact=True), value.state_dict(), {}
        if isinstance(own, Mapping) and not isinstance(saved, Branch | Flat):
            raise CheckpointError(f"the checkpoint has {noun(saved)}, the target a {type(value).__name__}")
        if isinstance(saved, DictNode) and NOTES in saved.children and isinstance(own, Mapping):
            notes = outline(saved.children[NOTES])
            added = {key for key in saved.children if str(key).startswith("@") and key not in own}
            saved = DictNode({key: node for key, node in saved.children.items() if key not in added})
        if has_own_state(own) and isinstance(saved, DictNode):  # It is a module's, whose notes are no entry.
            saved = DictNode(
                {key: node for key, node in saved.children.items() if key in own or key != "@runtime"}
            )
        state = matcher.build(saved, own, path)
        # With no record, an argument may as well be where a counter starts.
        if (judge := Judge(built, notes, matcher, path)).has_record:
            for name, now in _arguments(value).values.items():
                key = name if name in state else name.removeprefix("_")
                if type(theirs := state.get(key)) in (int, float, bool, str) and not same(theirs, now):
                    verdict = judge.verdict(name, theirs, now, is_argument=True, in_state_dict=True)
                    state[key] = theirs if judge.restores(verdict, name, theirs, now) else now
        return matcher.add(LoadStateDict(value, state, own))

    def plan_part(self, value: Any, saved: Selected, path: str, matcher: Matcher) -> Action:
        raise CheckpointError("an object that loads its own state dict can only be restored whole")

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        """Its plan has done all."""
        return value

    def build(self, state: Any) -> Any:
        return (
            {key: part for key, part in state.items() if key != NOTES} if isinstance(state, dict) else state
        )
