"""Gradients that no step has used yet, as in the middle of accumulation, are state. The others are not."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from confser.checkpoint import Adapter, ArraySource, Matcher, Peers, Restoration, Varying, memo_of, nodes
from confser.interop.torch.ranks.dtensors import is_dtensor
from confser.interop.torch.state.module_table import table_of
from confser.interop.torch.state.tensors import fits, has_values
from confser.interop.torch_steps import used_gradients


def gradients_of(
    parameters: Mapping[str, torch.Tensor], peers: Peers
) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """Those to save, and notes on those that come back as zeros: an optimizer tells zeros from None."""
    present = {
        name: grad for name, each in parameters.items() if each.is_leaf and (grad := each.grad) is not None
    }
    used = _used(peers) if present else set()
    waiting = {
        name: grad
        for name, grad in present.items()
        if id(grad) not in used and has_values(grad) and _any(grad)
    }
    zeroed = [name for name, grad in present.items() if name not in waiting and not grad.is_sparse]
    return waiting, {"zeroed": zeroed, "stepped": bool(zeroed) and id(present[zeroed[0]]) in used}


def _used(peers: Peers) -> set[int]:
    memo = memo_of(peers)
    if used_gradients not in memo:
        memo[used_gradients] = used_gradients()
    return memo[used_gradients]  # type: ignore[no-any-return]


def _any(gradient: torch.Tensor) -> bool:
    # All ranks must give the same answer for a DTensor.
    return gradient.is_sparse or is_dtensor(gradient) or bool(gradient.any())


@dataclass(eq=False)
class SetGradients(Restoration):
    gradients: list[tuple[torch.Tensor, torch.Tensor | None]]
    zeroed: list[torch.Tensor]

    def finish(self) -> None:
        for parameter, gradient in self.gradients:
            parameter.grad = None if gradient is None else _laid_out_like(parameter, gradient)
        for parameter in self.zeroed:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter, requires_grad=False)
            else:
                parameter.grad.detach().zero_()


def plan_gradients(
    parameters: Mapping[str, torch.Tensor],
    saved: Mapping[str, nodes.Node],
    notes: Mapping[str, Any],
    path: str,
    matcher: Matcher,
) -> None:
    action, new = SetGradients([], []), {}
    zeros, used = set(notes["zeroed"]), _used(matcher.peers) if notes.get("stepped") else set()
    for name, parameter in parameters.items():
        if not parameter.is_leaf:
            continue
        gradient = parameter.grad
        if name in saved:
            # In place, since it may be a view of a flat buffer or of a bucket.
            if isinstance(node := saved[name], ArraySource) and fits(gradient, node):
                matcher.match_nested(node, gradient, f"{path}/{name}")
            else:
                new[name] = node
        elif name in zeros:
            if id(gradient) not in used:  # The loop will clear one that is as it did the saved one.
                action.zeroed.append(parameter)
        elif gradient is not None:
            action.gradients.append((parameter, None))
    if new:
        built = matcher.build(nodes.DictNode(new), dict(parameters), path)
        action.gradients += [(parameters[name], gradient) for name, gradient in built.items()]
    matcher.add(action)


def _laid_out_like(parameter: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor | None:
    """None for one of a parameter that a hook has reshaped."""
    if gradient.shape != parameter.shape:
        return None
    if is_dtensor(gradient):
        return gradient
    if gradient.is_sparse or gradient.stride() == parameter.stride():
        return gradient.to(parameter.device)
    return torch.empty_like(parameter, dtype=gradient.dtype, requires_grad=False).copy_(gradient)


class Gradients:
    """Stands in a tree for all of a module's gradients, also those that a step has used.

    A module brings back by itself the gradients that wait for a step. You need this only if your loop does
    not clear them after one.

    Args:
        module: The model.

    Examples:
        >>> import torch
        >>> from confser.interop.torch import Gradients
        >>> model = torch.nn.Linear(1, 1)
        >>> model(torch.ones(1)).backward()
        >>> cs.save("gradients.h5", Gradients(model))
        >>> model.zero_grad()
        >>> cs.restore("gradients.h5", Gradients(model))
        >>> model.bias.grad
        tensor([1.])
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module


class GradientsAdapter(Adapter):
    name = "torch.Gradients"
    types = (Gradients,)

    def get_state(self, value: Any, peers: Peers) -> Any:
        return {name: parameter.grad for name, parameter in table_of(value.module, peers).parameters.items()}

    def restore_target(self, value: Any, saved: Any, peers: Peers) -> Any:
        return {
            name: torch.empty_like(parameter) if hasattr(saved.get(name), "shape") else Varying(None)
            for name, parameter in table_of(value.module, peers).parameters.items()
        }

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        for name, parameter in table_of(value.module, peers).parameters.items():
            parameter.grad = None if state[name] is None else state[name].to(parameter.device)
        return value
