"""Optimizers, with their state by parameter name."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from confser.checkpoint import (
    Action,
    Adapt,
    AsBuilt,
    Judge,
    Matcher,
    Peers,
    Varying,
    as_built,
    describe,
    helpers_of,
    marks_of,
    nodes,
    outline,
)
from confser.errors import CheckpointError
from confser.interop.saved_modules import ADDED, notes_among
from confser.interop.torch import internals
from confser.interop.torch.optimizers.flat_optimizer import FlatOptimizer
from confser.interop.torch.optimizers.options import NO_OPTIONS, OptionJudge, SetOptions, options_of
from confser.interop.torch.optimizers.slots import LoadUncast, plan_slots, sharded_slots, spans
from confser.interop.torch.state.attributes import Attributes
from confser.interop.torch.state.attributes_restoring import Assignments, AttributePlanner, note_objects
from confser.interop.torch.state.gradients import gradients_of, plan_gradients
from confser.interop.torch.state.hooks import LoadAfterFills
from confser.interop.torch.state.module_notes import under
from confser.interop.torch.state.optimizer_names import (
    ADDED_KEYS,
    GRADIENTS,
    KIND,
    MODULE,
    OPTIONS,
    SHAPES,
    Names,
    by_position,
    kind_of,
    local_optimizer,
    named_state_dict,
    names_of,
    numbered_state_dict,
    require_kind,
    require_same_parameters,
)
from confser.interop.torch.state.parts import CompletingAdapter
from confser.interop.torch.state.stages import OptimizerParts
from confser.interop.torch.state.tensors import room_for


def _attributes(optimizer: Optimizer) -> Attributes:
    found = Attributes(helpers_of(optimizer))
    if isinstance(optimizer, FlatOptimizer):
        return found
    owner = local_optimizer(optimizer) if internals.is_zero(optimizer) else optimizer
    return found.add(owner, internals.OPTIMIZER_ATTRIBUTES)


def _as_built(optimizer: Optimizer, *, is_exact: bool) -> AsBuilt:
    def extras() -> dict[str, Any]:
        return {"defaults": marks_of(getattr(optimizer, "defaults", {}))}

    return as_built(optimizer, _attributes(optimizer), options_of(optimizer), is_exact, extras)


class OptimizerAdapter(OptimizerParts, CompletingAdapter):
    name = "torch.Optimizer"
    types = (Optimizer,)

    def get_state(self, value: Any, peers: Peers) -> Any:
        names, attributes = names_of(value, peers), _attributes(value)
        shapes = {name: [] if is_lazy(each) else list(each.shape) for name, each in names.all.items()}
        gradients, of_gradients = gradients_of(names.loose, peers)
        notes = _as_built(value, is_exact=False).notes(attributes, options_of(value)) | of_gradients
        notes[MODULE] = names.module
        ours = {KIND: kind_of(value), SHAPES: shapes, nodes.ATTRIBUTES: attributes.values, nodes.NOTES: notes}
        state = named_state_dict(value, names)
        if not ("param_groups" in state and "state" in state):
            state[OPTIONS] = [
                Attributes(()).add(SimpleNamespace(**group), NO_OPTIONS).values
                for group in value.param_groups
            ]
        return state | ours | ({GRADIENTS: gradients} if gradients else {})

    def note(self, value: Any, peers: Peers) -> None:
        _as_built(value, is_exact=True)
        note_objects(_attributes(value))

    def plan_part(self, value: Any, saved: nodes.Selected, path: str, matcher: Matcher) -> Action:
        names = names_of(value, matcher.peers)
        for name, slots in nodes.children_of(saved.children.get("state", nodes.Leaf(None))).items():
            shapes = [each.shape for each in nodes.arrays_in(slots) if each.shape]
            if name not in names.all:
                raise CheckpointError(f"the state of {name!r} has no parameter in the target")
            if shapes and not any(spans(shape, names.all[name]) for shape in shapes):
                raise CheckpointError(f"the state of {name!r} has the shapes {shapes}, unlike its parameter")
        return super().plan_part(value, saved, path, matcher)

    def plan(self, value: Any, saved: nodes.Node, path: str, matcher: Matcher) -> Action:
        children, names = (
            require_kind(value, saved, {"state", "param_groups"}),
            names_of(value, matcher.peers),
        )
        notes = notes_among(children)
        judge = Judge(_as_built(value, is_exact=True), notes, matcher, path)
        options = OptionJudge(value, judge, matcher)
        if "param_groups" in children and "state" in children:
            action = self._plan_usual_layout(value, children, names, options, path, matcher)
        else:
            own = value.state_dict()
            state = matcher.build(
                nodes.DictNode({key: children[key] for key in children if key not in ADDED_KEYS}), own, path
            )
            action = matcher.add(LoadAfterFills(value, state, own, planned=matcher.plan.fills))
            groups = matcher.build(children[OPTIONS], None, path) if OPTIONS in children else []
            chosen = [options.chosen(*pair) for pair in enumerate(groups[: len(value.param_groups)])]
            matcher.add(SetOptions(value, chosen, ()))
        if nodes.ATTRIBUTES in children:
            planner = AttributePlanner(_attributes(value), judge, Assignments(matcher), path)
            planner.plan(nodes.children_of(children[nodes.ATTRIBUTES]))
        if "zeroed" in notes:
            gradients = nodes.children_of(children[GRADIENTS]) if GRADIENTS in children else {}
            plan_gradients(names.loose, gradients, notes, path, matcher)
        return action

    def _plan_usual_layout(
        self,
        value: Any,
        children: Mapping[Any, nodes.Node],
        names: Names,
        judge: OptionJudge,
        path: str,
        matcher: Matcher,
    ) -> Action:
        groups = matcher.build(children["param_groups"], None, nodes.join(path, "param_groups"))
        if KIND in children:
            shapes = outline(children[SHAPES])
            added = under(names.all.keys() - shapes.keys(), notes_among(children).get(ADDED, ()))
            for number, ours in enumerate(names.groups):
                if number == len(groups) and ours and ours.keys() <= set(added):
                    groups.append({**value.param_groups[number], "params": []})
                for name in [name for name in added if name in ours and number < len(groups)]:
                    groups[number]["params"].append(name)
                    shapes[name] = ours[name].shape
            require_same_parameters(names.groups, groups, shapes)
            parameters = names.all
        else:
            parameters = by_position(names.groups, groups)
        groups = [judge.chosen(number, group) for number, group in enumerate(groups)]
        slots = nodes.children_of(children["state"])
        if (is_zero := internals.is_zero(value)) or internals.is_ordinary_optimizer(value):
            matcher.add(SetOptions(value, groups, judge.dropped))
            if is_zero:
                value = local_optimizer(value)
                held = {id(each) for group in value.param_groups for each in group["params"]}
                slots = {name: node for name, node in slots.items() if id(parameters.get(name)) in held}
            return plan_slots(value, slots, parameters, path, matcher)
        rest = nodes.DictNode(
            {key: node for key, node in children.items() if key not in (*ADDED_KEYS[1:], "param_groups")}
        )
        own = named_state_dict(value, names) if not isinstance(value, FlatOptimizer) else None
        if own is not None:
            like = {**own, "state": {**own.get("state", {}), **sharded_slots(slots, parameters)}}
            state = matcher.build(rest, like, path) | {"param_groups": groups}
            return matcher.add(
                LoadUncast(value, numbered_state_dict(state, names), own, planned=matcher.plan.fills)
            )
        # It keeps its state in buffers of its own, so the slots are read straight into those.
        shown = outline(rest)
        if KIND in children and (fresh := names.all.keys() - shown["state"].keys()):
            shown["state"] |= value.fresh_state({name: names.all[name] for name in fresh})
            rest = nodes.DictNode(dict(nodes.children_of(describe(shown))))
        migrates = any(value.check_state_dict(shown | {"param_groups": groups}))
        room = Varying(None) if migrates else room_for(shown, _flat_slots(value, names))
        return Adapt(_FlatAdapter(groups), room, matcher.match(rest, room, path))


@dataclass
class _FlatAdapter(OptimizerAdapter):
    groups: list[dict[str, Any]]

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        state = {**state, "param_groups": self.groups}
        LoadUncast(value, numbered_state_dict(state, names_of(value, peers)), None).load()
        return value


def _flat_slots(optimizer: FlatOptimizer, names: Names) -> dict[str, Any]:
    """Also after a step that was cut short, when it has no state dict."""
    return {"state": {name: dict(optimizer.state[parameter]) for name, parameter in names.all.items()}}
