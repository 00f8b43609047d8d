"""Puts saved state into an optimizer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.graph import increment_version
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from confser.checkpoint import (
    Action,
    ArraySource,
    Boxed,
    Matcher,
    Restoration,
    nodes,
)
from confser.interop.torch.optimizers.flat_optimizer import FlatOptimizer
from confser.interop.torch.ranks.dtensors import empty_beside, is_dtensor
from confser.interop.torch.state.hooks import LoadAfterFills
from confser.interop.torch.state.optimizer_names import has_usual_layout
from confser.interop.torch.state.tensors import as_sink, fits, torch_dtype


def plan_slots(
    optimizer: Optimizer,
    saved: Mapping[Any, nodes.Node],
    parameters: Mapping[Any, torch.Tensor],
    path: str,
    matcher: Matcher,
) -> Action:
    """What `load_state_dict` would do, but into the slots that are there, and with no cast."""
    action, prefix = _SetSlots(optimizer), nodes.join(path, "state")
    fresh: dict[Any, nodes.Node] = {}
    for name, entry in saved.items():
        parameter = parameters.get(name)
        if parameter is None or not isinstance(entry, nodes.DictNode):
            fresh[name, None] = entry
            continue
        old, slots = optimizer.state.get(parameter, {}), {}
        for key, node in entry.children.items():
            slots[key] = slot = old.get(key)
            if isinstance(node, ArraySource) and not (is_fit := fits(slot, node)):
                slots[key] = slot = _room_beside(parameter, node)
                is_fit = slot is not None
            if isinstance(node, ArraySource) and is_fit:
                matcher.fill(node, as_sink(slot), f"{prefix}/{name}/{key}")
                action.filled.append(slot)
            else:
                fresh[name, key] = node
        action.state[name] = slots
    if fresh:
        # Each is a plain tensor, whatever else in the tree is sharded.
        like = dict.fromkeys(fresh, torch.empty(0, device="cpu"))
        for (name, key), value in matcher.build(nodes.DictNode(fresh), like, prefix).items():
            if key is None:
                action.state[name] = value
            else:
                action.state[name][key] = value
                action.fresh.append((name, key))
    action.parameters = parameters
    return matcher.add(action)


def sharded_slots(saved: Mapping[Any, nodes.Node], parameters: Mapping[Any, torch.Tensor]) -> dict[Any, Any]:
    """For each saved slot that is to be a DTensor, its parameter, which says how it is sharded."""
    return {
        name: {
            key: parameter
            for key, node in nodes.children_of(entry).items()
            if isinstance(node, ArraySource) and _is_sharded_state(node, parameter)
        }
        for name, entry in saved.items()
        if (parameter := parameters.get(name)) is not None and is_dtensor(parameter)
    }


def _is_sharded_state(saved: ArraySource, parameter: torch.Tensor) -> bool:
    """Of a parameter that is a DTensor. A count of steps is not, nor what each rank had for its own part."""
    return isinstance(saved, Boxed) or (bool(saved.shape) and spans(saved.shape, parameter))


def spans(shape: tuple[int, ...], parameter: torch.Tensor) -> bool:
    """Factored state has length 1 along some axes."""
    ours = shape if is_lazy(parameter) else parameter.shape
    return len(shape) == len(ours) and all(a in (1, b) for a, b in zip(shape, ours, strict=True))


def _room_beside(parameter: torch.Tensor, saved: ArraySource) -> torch.Tensor | None:
    """So that a rank reads only its part, and a GPU's state need not all pass through the host at once."""
    if is_dtensor(parameter) and _is_sharded_state(saved, parameter):
        return empty_beside(parameter, saved.shape, torch_dtype(saved.dtype))
    if not saved.shape or is_dtensor(parameter):
        return None
    if is_lazy(parameter) or parameter.is_meta or parameter.is_cpu or saved.shape != parameter.shape:
        return None
    return torch.empty_like(parameter, dtype=torch_dtype(saved.dtype), requires_grad=False)


@dataclass(eq=False)
class _SetSlots(Restoration):
    optimizer: Optimizer
    parameters: Mapping[Any, torch.Tensor] = field(default_factory=dict)
    state: dict[Any, Any] = field(default_factory=dict)
    filled: list[torch.Tensor] = field(default_factory=list)
    fresh: list[tuple[Any, str]] = field(default_factory=list)

    def finish(self) -> None:
        optimizer = self.optimizer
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
    if not isinstance(slot, torch.Tensor) or is_lazy(parameter) or is_dtensor(slot):
        return slot
    if is_dtensor(parameter):
        return slot.to(parameter.device)
    # Fused kernels assume that state lies in memory as its parameter does.
    if not slot.is_sparse and slot.shape == parameter.shape and slot.stride() != parameter.stride():
        return torch.empty_like(parameter, dtype=slot.dtype, requires_grad=False).copy_(slot)
    return slot.to(parameter.device)


class LoadUncast(LoadAfterFills):
    """`load_state_dict` casts state to its parameter's dtype, which would change the run."""

    def load(self) -> None:
        super().load()
        if isinstance(self.target, FlatOptimizer) or not has_usual_layout(self.state):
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
