"""The plain attributes of modules, optimizers and schedulers: which are saved, and how they come back."""

import random
import re
from collections import deque
from collections.abc import Collection
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from confser.checkpoint import has_own_state, nodes
from confser.interop.torch.tensors import has_values

_CONTAINERS = (list, tuple, dict, set, deque)
_OWN_STATE = (
    torch.Generator,
    np.random.Generator,
    np.random.RandomState,
    random.Random,
    torch.amp.GradScaler,
)
# Shapes say the first two as well, and the others are marks that libraries leave.
_LEFT_OUT = frozenset({"in_features", "out_features", "_is_hf_initialized", "_is_torch_compile"})
# What describes the machine is neither state nor a setting.
_OF_THE_MACHINE = re.compile(r"(^|_)(rank|world_size|devices?|device_ids|path|dir|folder|pid|host(name)?)$")
_MAX_DEPTH = 16


def attributes_of(owner: Any, others: Collection[str], prefix: str = "") -> dict[str, Any]:
    """Those that a checkpoint can hold, apart from the `others`. An optimizer that it holds counts too."""
    own, found = vars(owner), {}
    for name in sorted(own.keys() - others - _LEFT_OUT):
        value = own[name]
        if _is_of_the_machine(name) and not isinstance(value, torch.Tensor):
            continue
        if type(value) in nodes.PRIMITIVES or _is_state(value, owner, 0):
            found[prefix + name] = value
    return found


@lru_cache(maxsize=4096)
def _is_of_the_machine(name: str) -> bool:
    return bool(_OF_THE_MACHINE.search(name))


def _is_state(value: Any, owner: Any, depth: int) -> bool:
    if isinstance(value, _CONTAINERS):
        if isinstance(value, dict) and not nodes.PRIMITIVES.issuperset(map(type, value)):
            return False
        items = value.values() if isinstance(value, dict) else value
        return nodes.PRIMITIVES.issuperset(map(type, items)) or (
            depth < _MAX_DEPTH
            and all(type(item) in nodes.PRIMITIVES or _is_state(item, owner, depth + 1) for item in items)
        )
    if isinstance(value, torch.Tensor):
        return not isinstance(value, torch.nn.Parameter) and has_values(value)
    if isinstance(value, np.ndarray | np.generic):
        return type(value) is not np.ma.MaskedArray and value.dtype.kind in "biufc"
    if isinstance(value, Optimizer | LRScheduler):
        return not isinstance(owner, LRScheduler) and value is not owner
    return isinstance(value, _OWN_STATE) and has_own_state(value)


def holds_objects(value: Any) -> bool:
    """Whether there is a generator or an optimizer in it, which is always restored in place."""
    if isinstance(value, _CONTAINERS):
        return any(map(holds_objects, value.values() if isinstance(value, dict) else value))
    return isinstance(value, (*_OWN_STATE, Optimizer, LRScheduler))
