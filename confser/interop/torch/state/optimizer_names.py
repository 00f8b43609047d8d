"""An optimizer's state dict with names where torch has numbers."""

from collections.abc import Mapping
from itertools import count
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from confser.checkpoint import (
    Peers,
    memo_of,
    nodes,
    outline,
)
from confser.errors import CheckpointError, listing
from confser.interop.torch import internals
from confser.interop.torch.state.module_table import table_of

KIND = "@kind"
SHAPES = "@shapes"
GRADIENTS = "@gradients"
OPTIONS = "@options"
"""The groups of an optimizer whose state dict has a layout of its own."""
MODULE = "module"
"""Among the notes, the key of the path of the module that holds all the parameters."""
ADDED_KEYS = (KIND, SHAPES, OPTIONS, GRADIENTS, nodes.ATTRIBUTES, nodes.NOTES)

Groups = list[dict[str, torch.Tensor]]


def kind_of(value: Any) -> str:
    """The name of the class, and those of the schedulers that it chains."""
    if internals.is_zero(value):
        return kind_of(local_optimizer(value))
    parts = ", ".join(map(kind_of, internals.chained(value)))
    return type(value).__name__ + (f"({parts})" if parts else "")


def require_kind(value: Any, saved: nodes.Node, keys: set[str]) -> Mapping[Any, nodes.Node]:
    """The saved children. A bare state dict does not say whose it is, and is known by these keys."""
    children = nodes.children_of(saved)
    theirs = outline(children[KIND]) if KIND in children else None
    if theirs != kind_of(value) and not (theirs is None and keys <= children.keys()):
        raise CheckpointError(f"the checkpoint has {theirs or 'other data'}, the target {kind_of(value)}")
    return children


class Names:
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
        self.modules = {path for path, _ in found.values()}
        # With the module's path, if several hold them.
        several = len(self.modules) > 1 or loose.keys() - found.keys()
        in_tree = loose | {key: f"{path}/{name}" if several else name for key, (path, name) in found.items()}
        self.module = None if several else next(iter(self.modules), None)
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
        self.loose = {name: each for name, each in self.all.items() if id(each) not in found}
        """Those that are no module's, which would have saved their gradients."""


def names_of(optimizer: Optimizer, peers: Peers) -> Names:
    memo, key = memo_of(peers), (Names, id(optimizer))
    if key not in memo:
        memo[key] = Names(optimizer, peers)
    return memo[key]  # type: ignore[no-any-return]


def has_usual_layout(state: Any, groups: Groups | None = None) -> bool:
    if not (
        isinstance(state, Mapping) and isinstance(state.get("state"), Mapping) and "param_groups" in state
    ):
        return False
    return groups is None or [len(group.get("params", ())) for group in state["param_groups"]] == list(
        map(len, groups)
    )


def named_state_dict(optimizer: Optimizer, names: Names) -> dict[str, Any]:
    """It has names where torch has numbers, which `load_state_dict` accepts."""
    state = _zero_state_dict(optimizer) if internals.is_zero(optimizer) else dict(optimizer.state_dict())
    if not has_usual_layout(state, names.groups):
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


def local_optimizer(zero: Any) -> Optimizer:
    """That which has this rank's part of the state of a `ZeroRedundancyOptimizer`."""
    if internals.is_overlapped(zero) or not internals.is_ordinary_optimizer(zero.optim):
        raise CheckpointError(
            "this ZeroRedundancyOptimizer overlaps with DDP, or wraps an optimizer with a state dict of its "
            "own; save what its consolidate_state_dict and state_dict give"
        )
    return zero.optim  # type: ignore[no-any-return]


def _zero_state_dict(zero: Optimizer) -> dict[str, Any]:
    """All the groups, and the state that this rank has."""
    own, numbers = local_optimizer(zero).state, count()
    parameters = (each for group in zero.param_groups for each in group["params"])
    return {
        "state": {number: own[each] for number, each in enumerate(parameters) if each in own},
        "param_groups": [
            {**group, "params": [next(numbers) for _ in group["params"]]} for group in zero.param_groups
        ],
    }


def numbered_state_dict(state: Mapping[str, Any], names: Names) -> dict[str, Any]:
    plain = {key: part for key, part in state.items() if key not in ADDED_KEYS}
    if not has_usual_layout(state, names.groups) or KIND not in state:
        return plain
    numbers = {name: number for number, name in enumerate(names.all)}
    groups = zip(state["param_groups"], names.groups, strict=True)
    packed = [{**group, "params": [numbers[name] for name in named]} for group, named in groups]
    slots = {numbers.get(name, name): each for name, each in state["state"].items()}
    return {**plain, "state": slots, "param_groups": packed}


def require_same_parameters(groups: Groups, saved: list[Any], shapes: Mapping[str, Any]) -> None:
    _require_as_many(groups, saved)
    for number, (ours, group) in enumerate(zip(groups, saved, strict=True)):
        if ours.keys() != (theirs := set(group["params"])):
            raise CheckpointError(
                f"group {number} has {listing(sorted(theirs - ours.keys())) or 'nothing'} only in the "
                f"checkpoint, and {listing(sorted(ours.keys() - theirs)) or 'nothing'} only in the target "
                "(names come from the modules beside the optimizer)"
            )
        # A state migration may have renamed a parameter in torch's own keys, and not among the shapes.
        for name, parameter in ours.items():
            if not is_lazy(parameter) and parameter.shape != (
                shape := tuple(shapes.get(name, parameter.shape))
            ):
                raise CheckpointError(
                    f"{name!r} has shape {shape} in the checkpoint, not {tuple(parameter.shape)}"
                )


def _require_as_many(groups: Groups, saved: list[Any]) -> None:
    if len(groups) != len(saved):
        raise CheckpointError(
            f"the checkpoint has {len(saved)} parameter group(s), the target {len(groups)}; "
            "add any that the run added before you restore"
        )


def by_position(groups: Groups, saved: list[Any]) -> dict[Any, torch.Tensor]:
    """For a bare state dict, as torch matches it."""
    _require_as_many(groups, saved)
    if (theirs := [len(group["params"]) for group in saved]) != (ours := list(map(len, groups))):
        raise CheckpointError(f"the checkpoint's groups have {theirs} parameters, the target's {ours}")
    keys = [key for group in saved for key in group["params"]]
    return dict(zip(keys, (each for group in groups for each in group.values()), strict=True))
