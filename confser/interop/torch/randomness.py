"""torch's generators in checkpoints, and the global random state as a whole."""

import random
import warnings
from typing import Any

import numpy as np
import torch

from confser.checkpoint import Adapter, Peers, Varying
from confser.errors import CheckpointError, ConfserWarning


class GeneratorAdapter(Adapter):
    name = "torch.Generator"
    types = (torch.Generator,)

    def get_state(self, value: Any, peers: Peers) -> Any:
        return {"device": value.device.type, "state": value.get_state()}

    def restore_target(self, value: Any, saved: Any, peers: Peers) -> Any:
        if not isinstance(saved, dict) or saved.get("device") != value.device.type:
            raise CheckpointError(f"the checkpoint has no generator for the device {value.device.type!r}")
        return self.get_state(value, peers)

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        value.set_state(state["state"])
        return value

    def build(self, state: Any) -> Any:
        return self.set_state(torch.Generator(), state, ()) if state["device"] == "cpu" else state


class GlobalRandomState:
    """Stands in a checkpoint for the global generators of Python, numpy and torch, on every device in use."""


def _backends() -> dict[str, Any]:
    return {"cuda": torch.cuda, "xpu": torch.xpu, "mps": torch.mps}


def _device_states() -> dict[str, list[torch.Tensor]]:
    return {
        name: [backend.get_rng_state(index) for index in range(backend.device_count())]
        for name, backend in _backends().items()
        if (backend.is_available() if name == "mps" else backend.is_initialized())
    }


def _set_device_states(name: str, states: list[torch.Tensor]) -> None:
    backend = _backends()[name]
    count = backend.device_count()
    if count < len(states):
        message = (
            f"the run had {len(states)} {name} device(s) and now has {count}, so its random draws differ"
        )
        warnings.warn(message, ConfserWarning, stacklevel=2)
    if count and name != "mps":
        # Until then torch only queues the call, and later lets a queued manual_seed override it.
        backend.init()
    for index, state in enumerate(states[:count]):
        backend.set_rng_state(state, index)


class GlobalRandomAdapter(Adapter):
    name = "torch.GlobalRandomState"
    types = (GlobalRandomState,)

    def get_state(self, value: Any, peers: Peers) -> Any:
        on_host = {"python": random, "numpy": np.random, "torch": torch.default_generator}
        return {**on_host, "devices": Varying(_device_states())}

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        for name in _backends().keys() & state["devices"].keys():
            _set_device_states(name, state["devices"][name])
        return value
