"""A saved optimizer, as it follows the edits of a module."""

from collections.abc import Mapping
from math import prod
from typing import Any

from torch.optim import Optimizer

from confser.checkpoint import Found, Origin, describe, load_arrays, nodes, outline, parts_of
from confser.errors import CheckpointMismatchError
from confser.interop.saved_modules import ADDED, notes_among
from confser.interop.torch.state.module_edits import SavedModule
from confser.interop.torch.state.optimizer_names import KIND, MODULE, SHAPES, kind_of, names_of

Node = nodes.Node

_UNNAMED = (
    "this state dict numbers its parameters, and it is not known which of them the edited ones are; restore "
    "it with the code that saved it and save it with confser, or leave it out with only="
)


class ModuleWithOptimizers(SavedModule):
    def followers(self, others: list[Found]) -> list[Found]:
        return [*(each for each in others if _follows(self, each)), *super().followers(others)]

    def carried(self, follower: Found) -> Node:
        return _carried(self, follower) if _is_optimizer(follower.node) else super().carried(follower)


def _is_optimizer(node: Node) -> bool:
    keys = nodes.children_of(node).keys()
    return SHAPES in keys or {"state", "param_groups"} <= keys


def _follows(model: SavedModule, other: Found) -> bool:
    """Whether it is an optimizer that may hold some of the module's parameters."""
    children, path = nodes.children_of(other.node), model.found.path
    if not _is_optimizer(other.node):
        return False
    if model.table and isinstance(other.live, Optimizer):
        return path in names_of(other.live, model.peers).modules
    if SHAPES not in children:
        return True
    names, owner = nodes.children_of(children[SHAPES]), notes_among(children).get(MODULE)
    if owner is None and any(str(name).startswith(f"{path}/") for name in names):
        return True
    own = {name for name in names if not str(name).startswith("#")}

    def fits(each: SavedModule) -> bool:
        return each.found.path == owner or (bool(own) and own <= each.entries.keys())

    return model.is_nearest(other, fits, owner or "")


def _carried(model: SavedModule, saved: Found) -> Node:
    children = dict(nodes.children_of(saved.node))
    if SHAPES not in children:
        if model.keeps_positions and _keeps_order_of_groups(model, saved.live):
            return saved.node
        children |= _with_names(model, children, saved.live)
    shapes = outline(children[SHAPES])
    # A state migration may have renamed a parameter in torch's own keys, and not among the shapes.
    if isinstance(listed := children.get("param_groups"), nodes.ListNode):
        named = (
            name for group in outline(listed) for name in group.get("params", ()) if name in model.entries
        )
        shapes = {name: list(getattr(model.entries[name], "shape", ())) for name in named} | shapes
    prefix = f"{model.found.path}/" if any(name.startswith(f"{model.found.path}/") for name in shapes) else ""
    ours = {
        name: parts_of(name.removeprefix(prefix))
        for name in shapes
        if name.removeprefix(prefix) in model.entries and name.startswith(prefix)
    }
    is_reshaped = model.has_gained_or_lost or any(model.reshaped())
    if not {"state", "param_groups"} <= children.keys() or not isinstance(
        children["param_groups"], nodes.ListNode
    ):
        if is_reshaped:
            raise CheckpointMismatchError(
                "this optimizer has a layout of its own, which can only follow a rename"
            )
        return saved.node
    # Each read of a file takes a whole chunk, so the counters are read together.
    counters = [each for each in nodes.arrays_in(children["state"]) if is_reshaped and not each.shape]
    state = nodes.children_of(nodes.with_values(children["state"], counters, load_arrays(counters)))
    groups = [
        dict(nodes.children_of(group)) for group in nodes.children_of(children["param_groups"]).values()
    ]
    members = [outline(group["params"]) for group in groups]
    numbers = {ours[name]: number for number, own in enumerate(members) for name in own if name in ours}
    slots = {ours[name]: nodes.children_of(entry) for name, entry in state.items() if name in ours}
    if is_reshaped:
        _require_separate(state, shapes)

    new_shapes = {name: shape for name, shape in shapes.items() if name not in ours}
    new_state = {name: entry for name, entry in state.items() if name not in ours}
    members = [[name for name in own if name not in ours] for own in members]
    for origin, (name, *_) in model.names.items():
        number = origin.agreed(lambda source: source.find(numbers, None), "their parameter group", None)
        if number is not None:
            members[number].append(prefix + name)
            new_shapes[prefix + name] = list(getattr(origin.value, "shape", ()))
            if carried := model.state_of(origin, slots):
                new_state[prefix + name] = nodes.DictNode(dict(carried))
    for group, own in zip(groups, members, strict=True):
        group["params"] = describe(own)
    notes = notes_among(children)
    notes[ADDED] = [
        *(at for at in notes.get(ADDED, ()) if not at.startswith(prefix)),
        *(prefix + at for at in model.added),
    ]
    children |= {
        "state": nodes.DictNode(new_state),
        "param_groups": nodes.ListNode(dict(enumerate(map(nodes.DictNode, groups)))),
        SHAPES: describe(new_shapes),
        nodes.NOTES: describe(notes),
    }
    return nodes.Adapted("torch.Optimizer", nodes.DictNode(children))


def _require_separate(state: Mapping[Any, Node], shapes: Mapping[str, Any]) -> None:
    """L-BFGS keeps vectors over all parameters under the name of the first."""
    total = sum(map(prod, shapes.values()))
    for name, entry in state.items() if len(shapes) > 1 else ():
        for key, slot in nodes.children_of(entry).items():
            if any(each.shape == (total,) for each in nodes.arrays_in(slot)) and total > prod(
                shapes.get(name, ())
            ):
                raise CheckpointMismatchError(
                    f"its {key!r} spans all parameters, and cannot follow the edit; leave it out with only="
                )


def _former_groups(model: SavedModule, optimizer: Optimizer) -> list[list[str]]:
    """The saved names of what each of the target's groups holds."""
    assert model.table is not None
    origins: dict[str, Origin] = {name: origin for origin, names in model.names.items() for name in names}
    own = {id(parameter): name for name, parameter in model.table.parameters.items()}
    position = {name: at for at, name in enumerate(model.table.parameters)}
    saved_position = {name: at for at, name in enumerate(model.entries)}
    groups = []
    for group in optimizer.param_groups:
        if not all(id(parameter) in own for parameter in group["params"]):
            raise CheckpointMismatchError(_UNNAMED)
        names = [own[id(parameter)] for parameter in group["params"]]
        names = [name for name in names if name in origins]
        former = list({source.name: None for name in names for source in origins[name].sources()})
        # A group that lists its parameters in the module's order did so then, too.
        if names == sorted(names, key=position.__getitem__):
            former.sort(key=saved_position.__getitem__)
        elif names == sorted(names):  # And so did one that sorts them by name.
            former.sort()
        groups.append(former)
    return groups


def _keeps_order_of_groups(model: SavedModule, live: Any) -> bool:
    """A rename moves a parameter in a group that is sorted by name, or in a module that is not at hand."""
    former = {names[0]: origin.name for origin, names in model.names.items()}
    if all(new == old for new, old in former.items()):
        return True
    if model.table is None or not isinstance(live, Optimizer):
        return False
    own = {id(parameter): name for name, parameter in model.table.parameters.items() if name in former}
    groups = ([own[id(each)] for each in group["params"] if id(each) in own] for group in live.param_groups)
    return all(names != sorted(names) or names == sorted(names, key=former.__getitem__) for names in groups)


def _with_names(model: SavedModule, children: Mapping[Any, Node], live: Any) -> dict[Any, Node]:
    """What makes torch's own state dict of an optimizer one with names."""
    if model.table is None or not isinstance(live, Optimizer):
        raise CheckpointMismatchError(_UNNAMED)
    groups = [dict(nodes.children_of(each)) for each in nodes.children_of(children["param_groups"]).values()]
    numbered, former = [outline(group["params"]) for group in groups], _former_groups(model, live)
    stated = [outline(group["param_names"]) for group in groups if "param_names" in group]
    if len(stated) == len(groups) and all(name in model.entries for own in stated for name in own):
        former = stated
    if list(map(len, numbered)) != list(map(len, former[: len(numbered)])):
        raise CheckpointMismatchError(_UNNAMED)
    names = {
        key: name
        for keys, own in zip(numbered, former, strict=False)
        for key, name in zip(keys, own, strict=True)
    }
    state = {names[key]: entry for key, entry in nodes.children_of(children["state"]).items()}
    shapes = {name: list(getattr(model.entries[name], "shape", ())) for name in names.values()}
    for name, entry in state.items():
        found = [each.shape for each in nodes.arrays_in(entry) if prod(each.shape) == prod(shapes[name]) > 1]
        if any(prod(each.shape) > 1 for each in nodes.arrays_in(entry)) and tuple(shapes[name]) not in found:
            raise CheckpointMismatchError(_UNNAMED)
    for group, own in zip(groups, former, strict=False):
        group.pop("param_names", None)
        group["params"] = describe(own)
    return {
        "state": nodes.DictNode(state),
        "param_groups": nodes.ListNode(dict(enumerate(map(nodes.DictNode, groups)))),
        SHAPES: describe(shapes),
        KIND: describe(kind_of(live)),
    }
