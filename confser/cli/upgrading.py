"""Loads a checkpoint for saving again, with its configs and state migrated and all else as it was."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from confser.checkpoint import Adapter, Blueprint, Stateful, register_adapter
from confser.checkpoint.adapters import Peers
from confser.checkpoint.loading import Builder, changes_state, read_arrays, read_config
from confser.checkpoint.nodes import Node
from confser.checkpoint.protocol import State
from confser.checkpoint.reader import open_reader


def load_upgraded(path: Path) -> Any:
    with open_reader(path) as reader:
        reader.verify_structure()
        root = reader.manifest.root
        read_array = read_arrays(reader, root)
    return _Keeper(read_array, reader.name, None).build(root, "")


@dataclass
class _Stored(Stateful):
    """Is saved as the object that it stands for."""

    config: Blueprint
    state: State

    def blueprint(self) -> Blueprint:
        return self.config

    def get_state(self) -> State:
        return self.state

    def set_state(self, state: State) -> None:
        self.state = state


@dataclass
class _Foreign:
    """An object of another library. Loading would turn a torch module into a plain dict; this does not."""

    adapter: Adapter
    state: Any


class _Verbatim(Adapter):
    """Saves a `_Foreign` under the name of the adapter that first saved it."""

    def handles(self, value: Any) -> bool:
        return isinstance(value, _Foreign) and value.adapter is self

    def get_state(self, value: _Foreign, peers: Peers) -> Any:
        return value.state

    def set_state(self, value: _Foreign, state: Any, peers: Peers) -> _Foreign:
        value.state = state
        return value


@cache
def _verbatim(name: str) -> Adapter:
    adapter = _Verbatim()
    # It is registered under another name, so as not to replace the real adapter.
    vars(adapter)["name"] = f"verbatim {name}"
    register_adapter(adapter)
    vars(adapter)["name"] = name
    return adapter


class _Keeper(Builder):
    def _object(self, node: Node, path: str) -> Any:
        blueprint, steps = read_config(node, path, self._file_name, None)
        if changes_state(steps):
            # State migrations are written for the live values that a load gives them.
            return Builder(self._array, self._file_name, None).build(node, path)
        return _Stored(blueprint, self.children(node, path))

    def _adapted(self, node: Node, path: str) -> Any:
        name, state = node.value
        return _Foreign(_verbatim(name), self.build(state, path))
