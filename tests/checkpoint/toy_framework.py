"""A toy with the traits of torch and JAX that adapters must cope with, and its adapters."""

import numpy as np

from confser.checkpoint import Adapter
from confser.errors import CheckpointError


class Tensor:
    def __init__(self, data, device="cpu"):
        self.data, self.device = np.array(data), device


class Immutable:
    def __init__(self, data):
        self.data = np.array(data)
        self.data.flags.writeable = False


class Module:
    def __init__(self, **tensors):
        self.tensors = tensors


class Momentum:
    """Knows its parameters only as objects, and has state only for those that it has stepped."""

    def __init__(self, module):
        self.parameters = list(module.tensors.values())
        self.state = {}


class TensorAdapter(Adapter):
    name = "toy.Tensor"

    def handles(self, value):
        return isinstance(value, Tensor)

    def get_state(self, value, peers):
        return value.data if value.device == "cpu" else value.data.copy()

    def set_state(self, value, state, peers):
        if value.device != "cpu":
            value.data[...] = state
        return value

    def build(self, state):
        return Tensor(state)


class ImmutableAdapter(Adapter):
    name = "toy.Immutable"

    def handles(self, value):
        return isinstance(value, Immutable)

    def get_state(self, value, peers):
        return value.data

    def restore_target(self, value, saved, peers):
        return np.empty_like(value.data)

    def replaces(self, value):
        return True

    def set_state(self, value, state, peers):
        return Immutable(state)


class ModuleAdapter(Adapter):
    name = "toy.Module"

    def handles(self, value):
        return isinstance(value, Module)

    def get_state(self, value, peers):
        return dict(value.tensors)

    def set_state(self, value, state, peers):
        return value


class MomentumAdapter(Adapter):
    name = "toy.Momentum"

    def handles(self, value):
        return isinstance(value, Momentum)

    def get_state(self, value, peers):
        return {
            name: value.state[each] for name, each in parameters(value, peers).items() if each in value.state
        }

    def restore_target(self, value, saved, peers):
        fresh = {name: Tensor(np.empty(slot.shape, slot.dtype)) for name, slot in saved.items()}
        return {
            name: value.state.get(each, fresh[name])
            for name, each in parameters(value, peers).items()
            if name in saved
        }

    def set_state(self, value, state, peers):
        value.state = {parameters(value, peers)[name]: slot for name, slot in state.items()}
        return value


def parameters(optimizer, peers):
    modules = [peer for _, peer in peers if isinstance(peer, Module)]
    if not modules:
        raise CheckpointError("save the module too")
    return {
        name: each
        for module in modules
        for name, each in module.tensors.items()
        if each in optimizer.parameters
    }


ADAPTERS = (TensorAdapter(), ImmutableAdapter(), ModuleAdapter(), MomentumAdapter())
