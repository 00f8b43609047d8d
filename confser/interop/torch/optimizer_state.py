"""Optimizers, with their state by parameter name; schedulers; and gradient scalers."""

import inspect
from functools import partial
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim.lr_scheduler import LRScheduler

from confser.checkpoint import Adapter, Peers, Varying
from confser.errors import CheckpointError
from confser.interop.torch.modules import named_parameters
from confser.interop.torch.optimizer import FlatOptimizer
from confser.interop.torch.tensors import room_for
from confser.optim.plan import listing

KIND = "@kind"
SHAPES = "@shapes"


def _names_in_tree(wanted: set[torch.Tensor], peers: Peers) -> dict[torch.Tensor, str]:
    """The names of parameters within the modules beside them; with the path, if several modules hold them."""
    found: dict[torch.Tensor, tuple[str, str]] = {}
    loose = {}
    for path, peer in sorted(peers, key=lambda pair: pair[0]):
        if isinstance(peer, torch.nn.Module):
            for name, parameter in named_parameters(peer).items():
                if parameter in wanted:
                    found.setdefault(parameter, (path, name))
        elif isinstance(peer, torch.Tensor) and peer in wanted:
            loose[peer] = path
    several = len({path for path, _ in found.values()}) > 1 or loose.keys() - found.keys()
    return loose | {each: f"{path}/{name}" if several else name for each, (path, name) in found.items()}


def _named_groups(optimizer: torch.optim.Optimizer, peers: Peers) -> list[dict[str, torch.Tensor]]:
    in_tree = _names_in_tree({each for group in optimizer.param_groups for each in group["params"]}, peers)
    groups, taken = [], set()
    for number, group in enumerate(optimizer.param_groups):
        named = {}
        for at, parameter in enumerate(group["params"]):
            position = f"#{number}.{at}"
            name = in_tree.get(parameter) or (
                group["param_names"][at] if "param_names" in group else position
            )
            name = position if name in taken else name
            taken.add(name)
            named[name] = parameter
        groups.append(named)
    return groups


def _kind(value: Any) -> str:
    """The name of the class, and those of the schedulers that it chains."""
    parts = ", ".join(map(_kind, getattr(value, "_schedulers", ())))
    return type(value).__name__ + (f"({parts})" if parts else "")


def _require_kind(value: Any, saved: Any) -> None:
    theirs = saved.get(KIND) if isinstance(saved, dict) else None
    if theirs != _kind(value):
        raise CheckpointError(f"the checkpoint has {theirs or 'other data'}, the target {_kind(value)}")


def _require_same_parameters(groups: list[dict[str, torch.Tensor]], saved: Any) -> None:
    if len(groups) != len(saved["param_groups"]):
        raise CheckpointError(
            f"the checkpoint has {len(saved['param_groups'])} parameter group(s), the target {len(groups)}; "
            "add any that the run added before you restore"
        )
    for number, (ours, group) in enumerate(zip(groups, saved["param_groups"], strict=True)):
        if ours.keys() != (theirs := set(group["params"])):
            raise CheckpointError(
                f"group {number} has {listing(sorted(theirs - ours.keys())) or 'nothing'} only in the "
                f"checkpoint, and {listing(sorted(ours.keys() - theirs)) or 'nothing'} only in the target "
                "(names come from the modules beside the optimizer)"
            )
        for name, parameter in ours.items():
            if not is_lazy(parameter) and tuple(parameter.shape) != (shape := tuple(saved[SHAPES][name])):
                raise CheckpointError(
                    f"{name!r} has shape {shape} in the checkpoint, not {tuple(parameter.shape)}"
                )


class OptimizerAdapter(Adapter):
    """The state is a state dict that has names where torch has numbers, so `load_state_dict` accepts it."""

    name = "torch.Optimizer"
    types = (torch.optim.Optimizer,)

    def get_state(self, value: Any, peers: Peers) -> Any:
        state, groups = dict(value.state_dict()), _named_groups(value, peers)
        names: dict[int, str] = {}
        packed = []
        for group, named in zip(state["param_groups"], groups, strict=True):
            names.update(zip(group["params"], named, strict=True))
            options = {key: option for key, option in group.items() if key != "param_names"}
            packed.append({**options, "params": list(named)})
        # The order in which parameters first got state depends on where the run was resumed.
        slots = {name: state["state"][number] for number, name in names.items() if number in state["state"]}
        slots |= {key: other for key, other in state["state"].items() if key not in names}
        shapes = {name: [] if is_lazy(p) else list(p.shape) for named in groups for name, p in named.items()}
        return {**state, "state": slots, "param_groups": packed, KIND: _kind(value), SHAPES: shapes}

    def restore_target(self, value: Any, saved: Any, peers: Peers) -> Any:
        _require_kind(value, saved)
        _require_same_parameters(_named_groups(value, peers), saved)
        if isinstance(value, FlatOptimizer) and any(value.check_state_dict(saved)):
            return Varying(None)  # Old slots must not be read into the live ones.
        return room_for(saved, {**self.get_state(value, peers), SHAPES: None})

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        groups = _named_groups(value, peers)
        parameters = {name: parameter for named in groups for name, parameter in named.items()}
        numbers = {name: number for number, name in enumerate(parameters)}
        packed = [
            {**group, "params": [numbers[name] for name in named]}
            for group, named in zip(state["param_groups"], groups, strict=True)
        ]
        slots = {numbers.get(name, name): each for name, each in state["state"].items()}
        others = {key: other for key, other in state.items() if key not in (KIND, SHAPES)}
        value.load_state_dict({**others, "state": slots, "param_groups": packed})
        if not isinstance(value, FlatOptimizer):
            for name in parameters.keys() & state["state"].keys():
                _undo_casts(parameters[name], state["state"][name], value.state[parameters[name]])
        return value


def _undo_casts(parameter: torch.Tensor, saved: dict[str, Any], loaded: dict[str, Any]) -> None:
    """`load_state_dict` casts state to its parameter's dtype, which would change the run."""
    for key, slot in saved.items():
        if isinstance(slot, torch.Tensor) and isinstance(loaded.get(key), torch.Tensor):
            if loaded[key].dtype != slot.dtype:
                loaded[key] = slot.to(loaded[key].device)
            # Fused kernels assume that state lies in memory as its parameter does.
            comparable = not (slot.is_sparse or is_lazy(parameter)) and slot.shape == parameter.shape
            if comparable and loaded[key].stride() != parameter.stride():
                loaded[key] = torch.empty_like(parameter, dtype=slot.dtype).copy_(slot)


def _without_code(state: Any) -> Any:
    """A scheduler's functions are not state: its constructor makes them again."""
    if type(state) is dict:
        return {
            key: _without_code(part)
            for key, part in state.items()
            if not (inspect.isroutine(part) or isinstance(part, partial | torch.optim.Optimizer))
        }
    return [_without_code(part) for part in state] if type(state) is list else state


class SchedulerAdapter(Adapter):
    """The current rate is the optimizer's state, so the two can be restored in either order."""

    name = "torch.LRScheduler"
    types = (LRScheduler,)

    def get_state(self, value: Any, peers: Peers) -> Any:
        return {**_without_code(value.state_dict()), KIND: _kind(value)}

    def restore_target(self, value: Any, saved: Any, peers: Peers) -> Any:
        _require_kind(value, saved)
        return room_for(saved, self.get_state(value, peers))

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        value.load_state_dict({key: part for key, part in state.items() if key != KIND})
        return value


class ScalerAdapter(Adapter):
    name = "torch.GradScaler"
    types = (torch.amp.GradScaler,)

    def get_state(self, value: Any, peers: Peers) -> Any:
        return value.state_dict()

    def restore_target(self, value: Any, saved: Any, peers: Peers) -> Any:
        if not isinstance(saved, dict) or saved.keys() != value.state_dict().keys():
            state = "an enabled" if value.is_enabled() else "a disabled"
            raise CheckpointError(f"the target is {state} GradScaler, and what was saved is not")
        return Varying(None)

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        value.load_state_dict(state)
        return value
