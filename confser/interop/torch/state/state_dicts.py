"""State dicts that say which versions their modules have: those of `load`, and a versioned class's."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from confser.checkpoint import (
    Action,
    Adapter,
    Found,
    Matcher,
    Peers,
    PlanningAdapter,
    SavedModel,
    class_to_build,
    nodes,
)
from confser.interop.saved_modules import MODULE_ADAPTER, RUNTIME
from confser.interop.torch import internals
from confser.interop.torch.state.module_notes import CONFIG, records_in, state_dict_notes, with_parents
from confser.interop.torch.state.module_table import table_of
from confser.interop.torch.state.optimizer_edits import ModuleWithOptimizers


class StateDict(OrderedDict[str, Any]):
    """What `load` gives for a module. It fits `load_state_dict`, and loses nothing if it is saved again."""

    runtime: Any

    def __reduce__(self) -> Any:
        # So that torch.save writes a file that torch.load accepts.
        plain = OrderedDict(self)
        vars(plain).update({key: value for key, value in vars(self).items() if key != "runtime"})
        return plain.__reduce__()


class SavedAsModule(Adapter):
    """What the adapters share whose objects are saved as modules are."""

    name = MODULE_ADAPTER

    def build(self, state: Any) -> Any:
        return _filled(StateDict(), state)

    def revived(self, state: Any, restore: Callable[[Any, Any], None]) -> Any:
        notes = state.runtime.get(nodes.NOTES, {})
        if CONFIG not in notes or (cls := class_to_build(records_in(notes).get("", {}))) is None:
            return state
        with torch.random.fork_rng(devices=[]):  # A load leaves the random streams as they are.
            module = cls(notes[CONFIG])
        for name, tensor in table_of(module).tensors.items():
            if name in state and state[name].dtype != tensor.dtype:  # The script had cast it.
                tensor.data = tensor.data.to(state[name].dtype)
        restore(state, module)
        return module

    def saved_model(self, found: Found, peers: Peers) -> SavedModel | None:
        is_ours = getattr(found.node, "adapter", self.name) == self.name
        return (
            ModuleWithOptimizers(found, peers)
            if is_ours and isinstance(nodes.unwrap(found.node), nodes.DictNode)
            else None
        )


class StateDictAdapter(SavedAsModule, PlanningAdapter):
    """Also for what `state_dict` gives, if the module has a versioned class in it."""

    types = (OrderedDict,)

    def handles(self, value: Any) -> bool:
        return _is_loaded(value) or (type(value) is OrderedDict and bool(internals.classes_in(value)))

    def get_state(self, value: Any, peers: Peers) -> Any:
        return {
            **value,
            RUNTIME: value.runtime if _is_loaded(value) else {nodes.NOTES: state_dict_notes(value)},
        }

    def plan(self, value: Any, saved: nodes.Node, path: str, matcher: Matcher) -> Action:
        if _is_loaded(value) or not isinstance(saved, nodes.Branch):
            return matcher.match_state(saved, self, self.get_state(value, matcher.peers), value, path)
        entries = replace(
            saved, children={key: node for key, node in saved.children.items() if key != RUNTIME}
        )
        return matcher.match_state(entries, self, dict(value), value, path)

    def plan_part(self, value: Any, saved: nodes.Selected, path: str, matcher: Matcher) -> Action:
        return self.plan(value, saved, path, matcher)

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        if _is_loaded(value):
            return _filled(value, state)
        value.update(state)
        return value


def _is_loaded(value: Any) -> bool:
    return isinstance(value, StateDict) and hasattr(value, "runtime")


def _filled(value: StateDict, state: Mapping[str, Any]) -> StateDict:
    value.update(state)
    value.runtime = value.pop(RUNTIME)
    notes = value.runtime.get(nodes.NOTES, {})
    if (versions := notes.get("versions")) is not None:
        paths = with_parents({name.rpartition(".")[0] for name in value})
        internals.set_versions(value, dict.fromkeys(paths, 1) | versions, records_in(notes))
    return value
