"""Modules and optimizers of which each rank holds other names, as the stages of a pipeline do."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from confser.checkpoint import NamedParts, Peers, nodes, outline
from confser.interop.saved_modules import RUNTIME
from confser.interop.torch import internals
from confser.interop.torch.state.module_table import table_of
from confser.interop.torch.state.optimizer_names import GRADIENTS, names_of

BUFFERS = "persistent"
"""The note of which entries of a state dict are buffers."""


class ModuleParts(NamedParts):
    name_lists: ClassVar[frozenset[str]] = frozenset({"eval", "frozen", "zeroed", BUFFERS, nodes.VERSIONS})

    def parts(self, value: Any, peers: Peers) -> Mapping[str, Any]:
        return table_of(value, peers).state_dict()

    def settled(self, state: nodes.Node, differing: list[str]) -> tuple[nodes.Node, list[str]]:
        """Buffers, such as batch norm's, come from one rank. What the script built for each rank stays."""
        notes = outline(_at(state, RUNTIME, nodes.NOTES))
        taken, changed, built = set(notes.get(BUFFERS, ())), notes.get("changed", {}), set()
        for path in differing:
            match path.split("/"):
                case ["@runtime", "buffers" | "@attributes", name, *_]:
                    taken.add(path)
                    built |= set() if name in changed else {name}
        for key in "buffers", nodes.ATTRIBUTES:
            state = _keeping(state, (RUNTIME, key), lambda name: name not in built)
        return state, [path for path in differing if path not in taken]

    def own_part(self, value: Any, joined: nodes.Node, own: "nodes.Node | None", peers: Peers) -> nodes.Node:
        table, names = table_of(value, peers), set(self.parts(value, peers))

        def is_ours(name: str) -> bool:
            path, _, key = name.rpartition(".")
            is_buffer = path in table.modules and key in internals.members(table.modules[path]).buffers
            return name in names or name == RUNTIME or is_buffer

        def has_owner(name: str) -> bool:
            return name.rpartition(".")[0] in table.attributes.owners

        theirs = nodes.children_of(own or nodes.DictNode({}))
        if not names <= nodes.children_of(joined).keys() or (
            names <= theirs.keys() and all(map(is_ours, theirs))
        ):
            return own or joined
        for keys, keep in (
            ((), is_ours),
            ((RUNTIME, "buffers"), is_ours),
            *(((RUNTIME, *at, "frozen"), is_ours) for at in ((), (nodes.NOTES,))),
            *(((RUNTIME, *at, "eval"), table.modules.__contains__) for at in ((), (nodes.NOTES,))),
            ((RUNTIME, "gradients"), is_ours),
            ((RUNTIME, nodes.ATTRIBUTES), has_owner),
            ((RUNTIME, nodes.NOTES, "changed"), has_owner),
            ((RUNTIME, nodes.NOTES, "versions"), table.modules.__contains__),
        ):
            joined = _keeping(joined, keys, keep)
        return joined


class OptimizerParts(NamedParts):
    name_lists: ClassVar[frozenset[str]] = frozenset({"params", "zeroed"})

    def parts(self, value: Any, peers: Peers) -> Mapping[str, Any]:
        return names_of(value, peers).all

    def own_part(self, value: Any, joined: nodes.Node, own: "nodes.Node | None", peers: Peers) -> nodes.Node:
        names = set(self.parts(value, peers))
        if not names <= _parameters(joined):
            return own or joined
        # Under ZeRO a rank knows all parameters, but had the state of only some.
        with_state = names & _at(joined, "state").children.keys()
        if own and _parameters(own) == names and with_state <= _at(own, "state").children.keys():
            return own
        others = _parameters(joined) - names
        groups = [("param_groups", number, "params") for number in _at(joined, "param_groups").children]
        for keys in ("state",), (GRADIENTS,), *groups:
            joined = _keeping(joined, keys, lambda name: name not in others)
        return joined


def _parameters(state: nodes.Node) -> set[Any]:
    lists = (nodes.children_of(group).get("params") for group in _at(state, "param_groups").children.values())
    return {name for each in lists if isinstance(each, nodes.Values) for name in each.items}


def _at(node: nodes.Node, *keys: str) -> nodes.DictNode:
    for key in keys:
        node = nodes.children_of(node).get(key, nodes.Leaf(None))
    return nodes.DictNode(dict(nodes.children_of(node)))


def _keeping(node: nodes.Node, keys: tuple[Any, ...], keep: Callable[[Any], bool]) -> nodes.Node:
    """The tree with only some of the names in the mapping or the list at these keys."""
    if isinstance(node, nodes.Values) and not keys:
        return nodes.Values(tuple(filter(keep, node.items)))
    if not isinstance(node, nodes.DictNode | nodes.ListNode) or (keys and keys[0] not in node.children):
        return node
    if keys:
        return type(node)(node.children | {keys[0]: _keeping(node.children[keys[0]], keys[1:], keep)})
    return type(node)({name: child for name, child in node.children.items() if keep(name)})
