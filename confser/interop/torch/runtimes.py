"""A module's modes, attributes and other state, without its weights."""

from typing import Any

from torch import nn

from confser import checkpoint
from confser.checkpoint import Action, Matcher, Peers, nodes
from confser.interop.torch.state.module_table import table_of
from confser.interop.torch.state.modules import ModuleAdapter


class Runtime:
    """Stands in a checkpoint for a module without its weights, which are saved or built elsewhere."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module


class _RuntimeAdapter(ModuleAdapter):
    name = "torch.ModuleRuntime"
    types = (Runtime,)  # type: ignore[assignment]

    def get_state(self, value: Any, peers: Peers) -> Any:
        return super().get_state(_without_weights(value.module, peers), peers)

    def saved_model(self, *args: Any) -> None:
        """It has no weights to migrate."""

    def plan(self, value: Any, saved: nodes.Node, path: str, matcher: Matcher) -> Action:
        return super().plan(_without_weights(value.module, matcher.peers), saved, path, matcher)


checkpoint.register_adapter(_RuntimeAdapter())


def _without_weights(module: nn.Module, peers: Peers) -> nn.Module:
    table = table_of(module, peers)  # The same one for the rest of this save or restore.
    table.tensors, table.is_ordinary = {}, True
    return module
