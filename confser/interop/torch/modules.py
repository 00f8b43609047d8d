"""Modules: their state dict under plain names, and what a state dict leaves out."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from confser.checkpoint import Adapter, Peers, Varying
from confser.errors import CheckpointError
from confser.interop.torch.tensors import fits, room_for

RUNTIME = "@runtime"
# Where torch.compile and activation checkpointing keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def plain_namer(module: nn.Module) -> Callable[[str], str]:
    """A function that gives a name within `module` as it would be without torch's wrappers."""

    def parts_of(name: str) -> list[str]:
        return [part for part in name.split(".") if part and part not in _WRAPPED]

    children = module.named_modules(remove_duplicate=False)
    parallel = [[*parts_of(name), "module"] for name, child in children if isinstance(child, _PARALLEL)]

    def plain(name: str) -> str:
        parts = parts_of(name)
        return ".".join(part for at, part in enumerate(parts) if parts[: at + 1] not in parallel)

    return plain


def named_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    plain = plain_namer(module)
    return {plain(name): parameter for name, parameter in module.named_parameters()}


def plain_state_dict(module: nn.Module) -> dict[str, Any]:
    plain = plain_namer(module)
    return {plain(name): value for name, value in module.state_dict(keep_vars=True).items()}


def load_plain_state_dict(module: nn.Module, state: dict[str, Any]) -> None:
    """Runs the module's hooks and `set_extra_state`. A tensor that is already its own is not copied."""
    plain, entries = plain_namer(module), module.state_dict(keep_vars=True)
    for name in entries:
        entries[name] = state[plain(name)]
    module.load_state_dict(entries)


def _transient_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    plain = plain_namer(module)
    return {
        plain(f"{path}.{name}"): buffer
        for path, child in module.named_modules()
        for name, buffer in child.named_buffers(recurse=False)
        if name in child._non_persistent_buffers_set and buffer.layout == torch.strided and not buffer.is_meta
    }


def _resizable_buffers(module: nn.Module) -> set[str]:
    """The observers of quantization-aware training take their shapes from the state that they load."""
    plain = plain_namer(module)
    return {
        plain(f"{path}.{name}")
        for path, child in module.named_modules()
        if hasattr(child, "calculate_qparams")
        for name, _ in child.named_buffers(recurse=False)
    }


class StateDict(OrderedDict[str, Any]):
    """What `load` gives for a module. It fits `load_state_dict`, and loses nothing if it is saved again."""

    runtime: Any

    def __reduce__(self) -> Any:
        # So that torch.save writes a file that torch.load accepts.
        return OrderedDict(self).__reduce__()


class StateDictAdapter(Adapter):
    name = "torch.Module"
    types: ClassVar[tuple[type, ...]] = (StateDict,)

    def handles(self, value: Any) -> bool:
        return isinstance(value, StateDict) and hasattr(value, "runtime")

    def get_state(self, value: Any, peers: Peers) -> Any:
        return {**value, RUNTIME: value.runtime}

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        value.update(state)
        value.runtime = value.pop(RUNTIME)
        return value

    def build(self, state: Any) -> Any:
        return self.set_state(StateDict(), state, ())


class ModuleAdapter(StateDictAdapter):
    types = (nn.Module,)

    def handles(self, value: Any) -> bool:
        return isinstance(value, nn.Module)

    def get_state(self, value: Any, peers: Peers) -> Any:
        plain = plain_namer(value)
        training = {plain(name): child.training for name, child in value.named_modules()}
        parameters = named_parameters(value)
        runtime = {
            "eval": [name for name, mode in training.items() if not mode],
            "frozen": [name for name, parameter in parameters.items() if not parameter.requires_grad],
            "buffers": _transient_buffers(value),
        }
        return {**plain_state_dict(value), RUNTIME: runtime}

    def restore_target(self, value: Any, saved: Any, peers: Peers) -> Any:
        if not isinstance(saved, dict):
            raise CheckpointError("the checkpoint has no module here")
        target, resizable = plain_state_dict(value), _resizable_buffers(value)
        for name, entry in target.items():
            if is_lazy(entry) or name in resizable:
                target[name] = Varying(None)
            elif name.endswith("_extra_state") or not isinstance(entry, torch.Tensor):
                target[name] = room_for(saved.get(name), entry)
        # A bare state dict has no such part.
        if RUNTIME in saved:
            ours = _transient_buffers(value)
            # One that has another shape by now is a cache, which its module knows how to fill.
            buffers = {
                name: ours[name] if fits(ours.get(name), outline) else Varying(None)
                for name, outline in saved[RUNTIME]["buffers"].items()
            }
            target[RUNTIME] = {"eval": [], "frozen": [], "buffers": buffers}
        return target

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        load_plain_state_dict(value, state)
        if RUNTIME in state:
            plain = plain_namer(value)
            in_eval, frozen = set(state[RUNTIME]["eval"]), set(state[RUNTIME]["frozen"])
            for name, child in value.named_modules():
                child.training = plain(name) not in in_eval
            for name, parameter in named_parameters(value).items():
                parameter.requires_grad_(name not in frozen)
        return value

    def build(self, state: Any) -> Any:
        return StateDictAdapter().build(state)


class Gradients:
    """Stands in a checkpoint for a module's gradients, for a loop that saves while it accumulates them."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module


class GradientsAdapter(Adapter):
    name = "torch.Gradients"
    types = (Gradients,)

    def get_state(self, value: Any, peers: Peers) -> Any:
        return {name: parameter.grad for name, parameter in named_parameters(value.module).items()}

    def restore_target(self, value: Any, saved: Any, peers: Peers) -> Any:
        return {
            name: torch.empty_like(parameter) if hasattr(saved.get(name), "shape") else Varying(None)
            for name, parameter in named_parameters(value.module).items()
        }

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        for name, parameter in named_parameters(value.module).items():
            parameter.grad = None if state[name] is None else state[name].to(parameter.device)
        return value
