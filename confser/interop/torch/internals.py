"""What confser knows of torch's private names. The tests hold it against the oldest and the newest torch."""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.optim import Optimizer

from confser.checkpoint import UNTAGGED

# Where torch.compile and activation checkpointing keep the module that they wrap. The second leaves no
# trace in a state dict.
COMPILED, CHECKPOINTED = "_orig_mod", "_checkpoint_wrapped_module"

MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
# In which a ParameterDict or a ParameterList notes what it holds, as its names do too.
MEMBER_LISTS = frozenset({"_keys", "_size", "_is_hf_initialized"})
OPTIMIZER_ATTRIBUTES = frozenset({*vars(torch.optim.SGD([torch.zeros(1)])), "_step_count"})
# Of torch's own schedulers. Whatever else they hold follows from their constructor.
SCHEDULER_STATE = frozenset(
    {"last_epoch", "_step_count", "_last_lr", "_get_lr_called_within_step", "_is_initial"}
    | {"T_cur", "T_i", "best", "num_bad_epochs", "cooldown_counter"}
)

_MODULE_METHODS = (
    "state_dict",
    "load_state_dict",
    "_save_to_state_dict",
    "get_extra_state",
    "set_extra_state",
)
# The last two differ from the first only for a state dict of an earlier version.
_USUAL_LOADERS = tuple(kind._load_from_state_dict for kind in (nn.Module, _NormBase, _InstanceNorm))
_OPTIMIZER_HOOKS = tuple(
    f"_optimizer_{call}_{when}_hooks"
    for call in ("state_dict", "load_state_dict")
    for when in ("pre", "post")
)
_CLASSES = "confser"
_MARKERS: dict[Any, Any] = {}
"""Each method that marks a state dict, with the class's own that it wraps, if any."""


class Members(NamedTuple):
    """A module's own dicts."""

    parameters: dict[str, Any]
    buffers: dict[str, Any]
    transient: set[str]
    """The names of the buffers that are not persistent."""
    children: dict[str, Any]


def members(module: nn.Module) -> Members:
    return Members(module._parameters, module._buffers, module._non_persistent_buffers_set, module._modules)


def version_of(module: nn.Module) -> int:
    return module._version


def set_versions(
    state_dict: Any, versions: Mapping[str, int], classes: Mapping[str, Mapping[str, int]] | None = None
) -> None:
    """Tell `load_state_dict` the version of the module at each path."""
    state_dict._metadata = {path: {"version": version} for path, version in versions.items()}
    for path, record in (classes or {}).items():
        if tags := _tags_in(record):
            state_dict._metadata.setdefault(path, {"version": 1})[_CLASSES] = tags


def metadata_of(state_dict: Any) -> Mapping[str, Any]:
    return (getattr(state_dict, "_metadata", None) if isinstance(state_dict, dict) else None) or {}


def versions_in(state_dict: Any) -> dict[str, int]:
    """Of the modules that are past their first."""
    found = {path: each.get("version", 1) for path, each in metadata_of(state_dict).items()}
    return {path: version for path, version in found.items() if version != 1}


def classes_in(state_dict: Any) -> dict[str, dict[str, int]]:
    """The tags and versions of its versioned modules."""
    return {path: each[_CLASSES] for path, each in metadata_of(state_dict).items() if _CLASSES in each}


def mark_state_dicts(cls: Any, record_of: Callable[[type], Mapping[str, int]]) -> None:
    """Have them say which versions the class has. Unlike a hook, that leaves nothing on its instances."""
    own = vars(cls).get("_save_to_state_dict")

    def save(self: nn.Module, destination: Any, prefix: str, keep_vars: bool) -> None:
        (own.__get__(self) if own else super(cls, self)._save_to_state_dict)(destination, prefix, keep_vars)
        if (metadata := metadata_of(destination).get(prefix[:-1])) is not None:
            metadata[_CLASSES] = _tags_in(record_of(type(self)))

    _MARKERS[save] = own
    cls._save_to_state_dict = save


def _tags_in(record: Mapping[str, int]) -> dict[str, int]:
    return {tag: version for tag, version in record.items() if not tag.startswith(UNTAGGED)}


def is_ordinary(module: nn.Module) -> bool:
    """Whether its state dict is just its own tensors, and loading one just copies them."""
    own = vars(module)
    return _is_ordinary_class(type(module)) and not (  # type: ignore[arg-type]
        module._state_dict_hooks
        or _has_own_hooks(module)
        or "state_dict" in own
        or "load_state_dict" in own
        or "_load_from_state_dict" in own
    )


@lru_cache(maxsize=1024)
def _is_ordinary_class(cls: type[nn.Module]) -> bool:
    own = (
        vars(base).get(name)
        for base in cls.__mro__[: cls.__mro__.index(nn.Module)]
        for name in _MODULE_METHODS
    )
    inherits = all(method is None or _MARKERS.get(method, method) is None for method in own)
    return inherits and cls._load_from_state_dict in _USUAL_LOADERS


def is_ordinary_optimizer(optimizer: Optimizer) -> bool:
    """Whether its state dict is just `state` and `param_groups`, and only torch's code takes one."""
    cls, own = type(optimizer), vars(optimizer)
    return (
        all(
            getattr(cls, name) is getattr(Optimizer, name) and name not in own for name in _MODULE_METHODS[:2]
        )
        and cls.__setstate__.__module__.startswith("torch.optim.")
        and all(own.get(name) == {} for name in _OPTIMIZER_HOOKS)
    )


def chained(scheduler: Any) -> Iterator[Any]:
    return iter(getattr(scheduler, "_schedulers", ()))


def last_rates(state: dict[str, Any]) -> list[float] | None:
    """Those that a scheduler's state dict says it has set."""
    return [float(rate) for rate in state["_last_lr"]] if "_last_lr" in state else None


def skip_towards(scheduler: Any, place: int) -> None:
    """To one step before it, if the scheduler is of the kind that needs no earlier rate."""
    if type(scheduler) is torch.optim.lr_scheduler.LambdaLR and place:
        scheduler._step_count += place - 1 - scheduler.last_epoch
        scheduler.last_epoch = place - 1


def sparse_parts(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """As they lie. Coalescing would change the order of later sums."""
    return {"indices": tensor._indices(), "values": tensor._values()}


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def default_store() -> Any:
    """The key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def is_fully_sharded(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def _has_own_hooks(module: nn.Module) -> bool:
    """FSDP's do not count: they only put the shards back in place, as `reshard` does."""
    hooks = (
        module._state_dict_pre_hooks,
        module._load_state_dict_pre_hooks,
        module._load_state_dict_post_hooks,
    )
    return any(hooks) and not all(_is_fsdps(hook) for each in hooks for hook in each.values())


def _is_fsdps(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp._fully_shard.")


def reshard(module: nn.Module) -> None:
    """After a forward pass, FSDP may have left gathered copies in the place of a module's parameters."""
    if module._state_dict_pre_hooks:
        for hook in filter(_is_fsdps, module._state_dict_pre_hooks.values()):
            hook(module, "", True)


def unreduced_gradients(module: Any) -> list[tuple[Any, str]]:
    """The objects and attributes in which FSDP keeps gradients for which syncing was turned off."""
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    places: list[tuple[Any, str]] = []
    for group in filter(None, groups):
        places.append((group, "_partial_reduce_output"))
        for each in group.fsdp_params:
            places += (each, "unsharded_accumulated_grad"), (getattr(each, "_unsharded_param", None), "grad")
    return [place for place in places if getattr(*place, None) is not None]


def is_zero(optimizer: Any) -> bool:
    """Whether it is a `ZeroRedundancyOptimizer`, whose `optim` has this rank's part of the state."""
    return hasattr(type(optimizer), "consolidate_state_dict") and hasattr(type(optimizer), "_local_step")


def is_overlapped(zero: Any) -> bool:
    return bool(zero._overlap_with_ddp)
