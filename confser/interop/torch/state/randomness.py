"""torch's generators in checkpoints, and the global random state as a whole."""

import random
import warnings
from typing import Any

import numpy as np
import torch
import xxhash

from confser.checkpoint import Adapter, Peers, Varying, nodes
from confser.errors import CheckpointError, ConfserWarning
from confser.interop.torch.ranks.distributed import count_of_ranks, rank_of_this_process
from confser.interop.torch.state.seeding import Generators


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

    def regroup(self, states: list[Any], rank: int, size: int) -> Any:
        """A generator that all ranks had alike stays so. Otherwise a new rank gets a stream of its own."""
        state = states[rank % len(states)]
        if rank < len(states) or all(np.array_equal(each["state"], state["state"]) for each in states):
            return state
        seed = xxhash.xxh3_64_intdigest(np.asarray(state["state"]).tobytes(), rank)
        return state | {"state": torch.Generator(state["device"]).manual_seed(seed).get_state()}

    def build(self, state: Any) -> Any:
        return self.set_state(torch.Generator(), state, ()) if state["device"] == "cpu" else state


class GlobalRandomState:
    """Stands in a tree for the global generators of Python, numpy and torch, on every device in use.

    Put one into your state, so that dropout draws the same values after a resume.

    Examples:
        >>> import torch
        >>> from confser.interop.torch import GlobalRandomState
        >>> state = {"random": GlobalRandomState()}
        >>> cs.save("run.h5", state)
        >>> first = torch.rand(3)
        >>> cs.restore("run.h5", state)
        >>> torch.equal(torch.rand(3), first)
        True
    """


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
        return {**on_host, "devices": Varying(_device_states()), nodes.NOTES: {"ranks": count_of_ranks()}}

    def restore_target(self, value: Any, saved: Any, peers: Peers) -> Any:
        target = self.get_state(value, peers)
        if isinstance(saved, dict) and nodes.NOTES not in saved:  # From release 0.1.
            del target[nodes.NOTES]
        return target

    def regroup(self, states: list[Any], rank: int, size: int) -> Any:
        return states[rank % len(states)] | {nodes.NOTES: {"ranks": len(states)}}

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        for name in _backends().keys() & state["devices"].keys():
            _set_device_states(name, state["devices"][name])
        rank = rank_of_this_process()
        if nodes.NOTES in state and rank >= state[nodes.NOTES]["ranks"]:
            _branch_off(rank)
        return value


def _branch_off(rank: int) -> None:
    """Give a rank that the saved run did not have streams of its own, which follow from the restored ones."""
    seed = int(torch.randint(1 << 62, (), device="cpu"))
    torch.manual_seed(xxhash.xxh3_64_intdigest(f"{seed}/{rank}/devices".encode()))
    Generators().seed(f"{seed}/{rank}")
