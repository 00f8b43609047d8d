"""Optimizers, with their state by parameter name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.graph import increment_version
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from confser.checkpoint import (
    Adapt,
    ArraySource,
    LoadStateDict,
    Matcher,
    Peers,
    PlanningAdapter,
    Restoration,
    Step,
    Varying,
    memo_of,
    nodes,
    outline,
)
from confser.errors import CheckpointError
from confser.interop.torch import internals
from confser.interop.torch.attributes import attributes_of
from confser.interop.torch.attributes_restoring import Assignments, AttributePlanner
from confser.interop.torch.gradients import gradients_of, plan_gradients
from confser.interop.torch.module_table import table_of
from confser.interop.torch.optimizer import FlatOptimizer
from confser.interop.torch.settings import AsBuilt, Judge, as_built, mark, marks_of, same
from confser.interop.torch.tensors import as_sink, fits, room_for, torch_dtype
from confser.optim.plan import listing

KIND = "@kind"
SHAPES = "@shapes"
GRADIENTS = "@gradients"
_OURS = (KIND, SHAPES, GRADIENTS, nodes.ATTRIBUTES, nodes.NOTES)
_NO_OPTIONS = ("params", "param_names")
_SET_BY_SCHEDULERS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr")

Groups = list[dict[str, torch.Tensor]]


def kind_of(value: Any) -> str:
    """The name of the class, and those of the schedulers that it chains."""
    parts = ", ".join(map(kind_of, internals.chained(value)))
    return type(value).__name__ + (f"({parts})" if parts else "")


def require_kind(value: Any, saved: nodes.Node, keys: set[str]) -> Mapping[Any, nodes.Node]:
    """The saved children. A bare state dict does not say whose it is, and is known by these keys."""
    children = nodes.children_of(saved)
    theirs = outline(children[KIND]) if KIND in children else None
    if theirs != kind_of(value) and not (theirs is None and keys <= children.keys()):
        raise CheckpointError(f"the checkpoint has {theirs or 'other data'}, the target {kind_of(value)}")
    return children


class _Names:
    """An optimizer's parameters by their names within the modules beside it."""

    def __init__(self, optimizer: Optimizer, peers: Peers) -> None:
        wanted = {id(each) for group in optimizer.param_groups for each in group["params"]}
        found: dict[int, tuple[str, str]] = {}
        loose = {}
        for path, peer in sorted(peers, key=lambda pair: pair[0]):
            if isinstance(peer, torch.nn.Module):
                for name, parameter in table_of(peer, peers).parameters.items():
                    if id(parameter) in wanted:
                        found.setdefault(id(parameter), (path, name))
            elif id(peer) in wanted:
                loose[id(peer)] = path
        # With the module's path, if several hold them.
        several = len({path for path, _ in found.values()}) > 1 or loose.keys() - found.keys()
        in_tree = loose | {key: f"{path}/{name}" if several else name for key, (path, name) in found.items()}
        self.groups: Groups = []
        self.all: dict[str, torch.Tensor] = {}
        for number, group in enumerate(optimizer.param_groups):
            named = {}
            for at, parameter in enumerate(group["params"]):
                name = in_tree.get(id(parameter)) or (
                    group["param_names"][at] if "param_names" in group else ""
                )
                name = f"#{number}.{at}" if not name or name in self.all else name
                self.all[name] = named[name] = parameter
            self.groups.append(named)
        self.loose = {
            name: each for name, each in self.all.items() if id(each) in loose and id(each) not in found
        }
        """Those that stand in the tree outside any module, which would have saved their gradients."""


def _names(optimizer: Optimizer, peers: Peers) -> _Names:
    memo, key = memo_of(peers), (_Names, id(optimizer))
    if key not in memo:
        memo[key] = _Names(optimizer, peers)
    return memo[key]  # type: ignore[no-any-return]


def _has_usual_layout(state: Any, groups: Groups | None = None) -> bool:
    if not (
        isinstance(state, Mapping) and isinstance(state.get("state"), Mapping) and "param_groups" in state
    ):
        return False
    return groups is None or [len(group.get("params", ())) for group in state["param_groups"]] == list(
        map(len, groups)
    )


def _named_state_dict(optimizer: Optimizer, names: _Names) -> dict[str, Any]:
    """It has names where torch has numbers, which `load_state_dict` accepts."""
    state = dict(optimizer.state_dict())
    if not _has_usual_layout(state, names.groups):
        return state
    numbered: dict[int, str] = {}
    packed = []
    for group, named in zip(state["param_groups"], names.groups, strict=True):
        numbered.update(zip(group["params"], named, strict=True))
        packed.append({**{key: group[key] for key in group if key != "param_names"}, "params": list(named)})
    # The order in which parameters first got state depends on where the run was resumed.
    slots = {name: state["state"][number] for number, name in numbered.items() if number in state["state"]}
    slots |= {key: other for key, other in state["state"].items() if key not in numbered}
    return {**state, "state": slots, "param_groups": packed}


def _numbered_state_dict(state: Mapping[str, Any], names: _Names) -> dict[str, Any]:
    plain = {key: part for key, part in state.items() if key not in _OURS}
    if not _has_usual_layout(state, names.groups) or KIND not in state:
        return plain
    numbers = {name: number for number, name in enumerate(names.all)}
    groups = zip(state["param_groups"], names.groups, strict=True)
    packed = [{**group, "params": [numbers[name] for name in named]} for group, named in groups]
    slots = {numbers.get(name, name): each for name, each in state["state"].items()}
    return {**plain, "state": slots, "param_groups": packed}


def _options(optimizer: Optimizer) -> dict[str, Any]:
    groups = enumerate(optimizer.param_groups)
    return {
        f"param_groups/{at}/{key}": group[key]
        for at, group in groups
        for key in group
        if key not in _NO_OPTIONS
    }


def _attributes(optimizer: Optimizer) -> dict[str, Any]:
    if isinstance(optimizer, FlatOptimizer):
        return {}
    return attributes_of(optimizer, internals.OPTIMIZER_ATTRIBUTES)


def _as_built(optimizer: Optimizer, *, is_exact: bool) -> AsBuilt:
    def extras() -> dict[str, Any]:
        return {"defaults": marks_of(getattr(optimizer, "defaults", {}))}

    return as_built(optimizer, _options(optimizer) | _attributes(optimizer), is_exact=is_exact, extras=extras)


class OptimizerAdapter(PlanningAdapter):
    name = "torch.Optimizer"
    types = (Optimizer,)

    def get_state(self, value: Any, peers: Peers) -> Any:
        names, attributes = _names(value, peers), _attributes(value)
        shapes = {name: [] if is_lazy(each) else list(each.shape) for name, each in names.all.items()}
        gradients, zeroed = gradients_of(names.loose, peers)
        notes = _as_built(value, is_exact=False).notes(_options(value) | attributes) | {"zeroed": zeroed}
        ours = {KIND: kind_of(value), SHAPES: shapes, nodes.ATTRIBUTES: attributes, nodes.NOTES: notes}
        return _named_state_dict(value, names) | ours | ({GRADIENTS: gradients} if gradients else {})

    def note(self, value: Any, peers: Peers) -> None:
        _as_built(value, is_exact=True)
        for inner in _attributes(value).values():
            if isinstance(inner, Optimizer):
                self.note(inner, peers)

    def plan(self, value: Any, saved: nodes.Node, path: str, matcher: Matcher) -> Step:
        children, names = require_kind(value, saved, {"state", "param_groups"}), _names(value, matcher.peers)
        notes = outline(children[nodes.NOTES]) if nodes.NOTES in children else {}
        judge = Judge(_as_built(value, is_exact=True), notes, matcher, path)
        if "param_groups" in children and "state" in children:
            step = self._plan_usual_layout(
                value, children, names, _OptionJudge(value, judge, notes, matcher), path, matcher
            )
        else:
            own = value.state_dict()
            state = matcher.build(
                nodes.DictNode({key: children[key] for key in children if key not in _OURS}), own, path
            )
            step = matcher.add(LoadStateDict(value, state, own))
        if notes:
            planner = AttributePlanner({"": value}, _attributes(value), judge, Assignments(matcher), path)
            planner.plan(nodes.children_of(children[nodes.ATTRIBUTES]))
            gradients = nodes.children_of(children[GRADIENTS]) if GRADIENTS in children else {}
            plan_gradients(names.loose, gradients, notes["zeroed"], path, matcher)
        return step

    def _plan_usual_layout(
        self,
        value: Any,
        children: Mapping[Any, nodes.Node],
        names: _Names,
        judge: "_OptionJudge",
        path: str,
        matcher: Matcher,
    ) -> Step:
        groups = matcher.build(children["param_groups"], None, nodes.join(path, "param_groups"))
        if KIND in children:
            _require_same_parameters(names.groups, groups, outline(children[SHAPES]))
            parameters = names.all
        else:
            parameters = _by_position(names.groups, groups)
        groups = [judge.chosen(number, group) for number, group in enumerate(groups)]
        if internals.is_ordinary_optimizer(value):
            return _plan_slots(value, nodes.children_of(children["state"]), groups, parameters, path, matcher)
        rest = nodes.DictNode(
            {key: node for key, node in children.items() if key not in (*_OURS[1:], "param_groups")}
        )
        own = _named_state_dict(value, names) if not isinstance(value, FlatOptimizer) else None
        if own is not None:
            state = matcher.build(rest, own, path) | {"param_groups": groups}
            return matcher.add(_LoadUncast(value, _numbered_state_dict(state, names), own))
        # It keeps its state in buffers of its own, so the slots are read straight into those.
        shown = outline(rest)
        migrates = any(value.check_state_dict(shown | {"param_groups": groups}))
        room = Varying(None) if migrates else room_for(shown, _flat_slots(value, names))
        return Adapt(_FlatAdapter(groups), room, matcher.match(rest, room, path))

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        """After a restore of a part."""
        _LoadUncast(value, _numbered_state_dict(state, _names(value, peers)), None).load()
        return value


@dataclass
class _FlatAdapter(OptimizerAdapter):
    groups: list[dict[str, Any]]

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        return super().set_state(value, {**state, "param_groups": self.groups}, peers)


def _flat_slots(optimizer: FlatOptimizer, names: _Names) -> dict[str, Any]:
    """Also after a step that was cut short, when it has no state dict."""
    return {"state": {name: dict(optimizer.state[parameter]) for name, parameter in names.all.items()}}


class _OptionJudge:
    """Chooses between each group's saved options and the script's."""

    def __init__(
        self, optimizer: Optimizer, judge: Judge, notes: Mapping[str, Any], matcher: Matcher
    ) -> None:
        self._optimizer, self._judge, self._defaults = optimizer, judge, notes.get("defaults")
        schedulers = [peer for _, peer in matcher.peers if isinstance(peer, LRScheduler)]
        self._is_scheduled = any(each.optimizer.param_groups is optimizer.param_groups for each in schedulers)
        self.kept: set[tuple[int, str]] = matcher.peers.memo.setdefault(kept_options_key(optimizer), set())

    def chosen(self, number: int, saved: dict[str, Any]) -> dict[str, Any]:
        ours, chosen = self._optimizer.param_groups[number], dict(saved)
        for key in [key for key in ours if key not in _NO_OPTIONS and key in saved]:
            name, theirs, now = (
                f"param_groups/{number}/{key}",
                _option_mark(saved[key]),
                _option_mark(ours[key]),
            )
            if same(theirs, now):
                continue
            is_argument = self._is_argument(key, saved, ours)
            verdict = self._judge.verdict(
                name, mark(saved[key]), mark(ours[key]), is_argument=is_argument, in_state_dict=True
            )
            if not self._judge.restores(verdict, name, theirs, now):
                chosen[key] = ours[key]
                self.kept.add((number, key))
        return chosen

    def _is_argument(self, key: str, saved: Mapping[str, Any], ours: Mapping[str, Any]) -> bool:
        """With no record: whether the difference is the script's, as far as the checkpoint tells."""
        if key == "lr" and "initial_lr" in saved and "initial_lr" in ours:
            return not same(mark(saved["initial_lr"]), mark(ours["initial_lr"]))
        if key in ("momentum", "betas") and "max_momentum" in saved:  # A cyclic schedule sets them.
            return False
        default = self._judge.built.extras["defaults"].get(key)
        if self._defaults is not None and same(default, mark(ours[key])):
            return not same(default, self._defaults.get(key))
        if key == "lr" and self._is_scheduled:
            return False
        return key in self._judge.built.extras["defaults"] or key in _SET_BY_SCHEDULERS


def kept_options_key(optimizer: Optimizer) -> Any:
    """Under which a restore's memo has the groups and options for which the script's values stay."""
    return _OptionJudge, id(optimizer.param_groups)


def _option_mark(value: Any) -> Any:
    """A rate may be a tensor, and is shown as a number."""
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else mark(value)


def _require_same_parameters(groups: Groups, saved: list[Any], shapes: Mapping[str, Any]) -> None:
    _require_as_many(groups, saved)
    for number, (ours, group) in enumerate(zip(groups, saved, strict=True)):
        if ours.keys() != (theirs := set(group["params"])):
            raise CheckpointError(
                f"group {number} has {listing(sorted(theirs - ours.keys())) or 'nothing'} only in the "
                f"checkpoint, and {listing(sorted(ours.keys() - theirs)) or 'nothing'} only in the target "
                "(names come from the modules beside the optimizer)"
            )
        for name, parameter in ours.items():
            if not is_lazy(parameter) and parameter.shape != (shape := tuple(shapes[name])):
                raise CheckpointError(
                    f"{name!r} has shape {shape} in the checkpoint, not {tuple(parameter.shape)}"
                )


def _require_as_many(groups: Groups, saved: list[Any]) -> None:
    if len(groups) != len(saved):
        raise CheckpointError(
            f"the checkpoint has {len(saved)} parameter group(s), the target {len(groups)}; "
            "add any that the run added before you restore"
        )


def _by_position(groups: Groups, saved: list[Any]) -> dict[Any, torch.Tensor]:
    """For a bare state dict, as torch matches it."""
    _require_as_many(groups, saved)
    if (theirs := [len(group["params"]) for group in saved]) != (ours := list(map(len, groups))):
        raise CheckpointError(f"the checkpoint's groups have {theirs} parameters, the target's {ours}")
    keys = [key for group in saved for key in group["params"]]
    return dict(zip(keys, (each for group in groups for each in group.values()), strict=True))


def _plan_slots(
    optimizer: Optimizer,
    saved: Mapping[Any, nodes.Node],
    groups: list[Any],
    parameters: Mapping[Any, torch.Tensor],
    path: str,
    matcher: Matcher,
) -> Step:
    """What `load_state_dict` would do, but into the slots that are there, and with no cast."""
    step, prefix = _SetSlots(optimizer, groups), nodes.join(path, "state")
    fresh: dict[Any, nodes.Node] = {}
    for name, entry in saved.items():
        parameter = parameters.get(name)
        if parameter is None or not isinstance(entry, nodes.DictNode):
            fresh[name, None] = entry
            continue
        old, slots = optimizer.state.get(parameter, {}), {}
        for key, node in entry.children.items():
            slots[key] = slot = old.get(key)
            if isinstance(node, ArraySource) and node.shape and node.device != "cpu" and not fits(slot, node):
                slots[key] = slot = _room_beside(parameter, node)
            if isinstance(node, ArraySource) and fits(slot, node):
                matcher.fill(node, as_sink(slot), f"{prefix}/{name}/{key}")
                step.filled.append(slot)
            else:
                fresh[name, key] = node
        step.state[name] = slots
    if fresh:
        for (name, key), value in matcher.build(nodes.DictNode(fresh), None, prefix).items():
            if key is None:
                step.state[name] = value
            else:
                step.state[name][key] = value
                step.fresh.append((name, key))
    step.parameters = parameters
    return matcher.add(step)


def _room_beside(parameter: torch.Tensor, saved: ArraySource) -> torch.Tensor | None:
    """So that a GPU's state need not all pass through the host at once."""
    if is_lazy(parameter) or parameter.is_meta or parameter.is_cpu or saved.shape != parameter.shape:
        return None
    return torch.empty_like(parameter, dtype=torch_dtype(saved.dtype), requires_grad=False)


@dataclass(eq=False)
class _SetSlots(Restoration):
    optimizer: Optimizer
    groups: list[dict[str, Any]]
    parameters: Mapping[Any, torch.Tensor] = field(default_factory=dict)
    state: dict[Any, Any] = field(default_factory=dict)
    filled: list[torch.Tensor] = field(default_factory=list)
    fresh: list[tuple[Any, str]] = field(default_factory=list)

    def finish(self) -> None:
        optimizer = self.optimizer
        for ours, saved in zip(optimizer.param_groups, self.groups, strict=True):
            for key in saved.keys() - _NO_OPTIONS:
                if (
                    isinstance(old := ours.get(key), torch.Tensor)
                    and isinstance(saved[key], torch.Tensor)
                    and old.shape == saved[key].shape
                ):
                    old.copy_(saved[key])  # A compiled step holds on to it.
                else:
                    ours[key] = saved[key]
        if self.fresh:
            on_device = {
                id(each)
                for group in optimizer.param_groups
                if group.get("fused") or group.get("capturable")
                for each in group["params"]
            }
            for name, key in self.fresh:
                parameter, slots = self.parameters[name], self.state[name]
                if key != "step" or id(parameter) in on_device:
                    slots[key] = _beside(parameter, slots[key])
        optimizer.state.clear()
        optimizer.state.update({self.parameters.get(name, name): slots for name, slots in self.state.items()})
        # It brings what an older torch saved up to date.
        optimizer.__setstate__({})
        increment_version(self.filled)


def _beside(parameter: torch.Tensor, slot: Any) -> Any:
    if not isinstance(slot, torch.Tensor) or is_lazy(parameter):
        return slot
    # Fused kernels assume that state lies in memory as its parameter does.
    if not slot.is_sparse and slot.shape == parameter.shape and slot.stride() != parameter.stride():
        return torch.empty_like(parameter, dtype=slot.dtype, requires_grad=False).copy_(slot)
    return slot.to(parameter.device)


class _LoadUncast(LoadStateDict):
    """`load_state_dict` casts state to its parameter's dtype, which would change the run."""

    def load(self) -> None:
        super().load()
        if isinstance(self.target, FlatOptimizer) or not _has_usual_layout(self.state):
            return
        parameters = [each for group in self.target.param_groups for each in group["params"]]
        numbers = [number for group in self.state["param_groups"] for number in group["params"]]
        for number, parameter in zip(numbers, parameters, strict=False):
            loaded = getattr(self.target, "state", {}).get(parameter, {})
            for key, slot in self.state["state"].get(number, {}).items() if loaded else ():
                if (
                    isinstance(slot, torch.Tensor)
                    and isinstance(now := loaded.get(key), torch.Tensor)
                    and key != "step"
                ):
                    loaded[key] = _beside(parameter, now if now.dtype == slot.dtype else slot)
