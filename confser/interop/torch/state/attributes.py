"""The plain attributes of modules, optimizers and schedulers: which of them a checkpoint holds."""

import sys
from collections import deque
from collections.abc import Collection, Iterator
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from confser.checkpoint import has_own_state, is_of_the_machine, nodes
from confser.interop.torch import internals
from confser.interop.torch.ranks.distributed import count_of_ranks
from confser.interop.torch.ranks.dtensors import is_dtensor
from confser.interop.torch.state.seeding import GENERATORS
from confser.interop.torch.state.tensors import has_values

_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_VALUES = (complex, Decimal, range, torch.dtype)
RUN_OBJECTS = (Optimizer, LRScheduler, torch.amp.GradScaler)
"""A restore cannot build these; it only fills them."""
# Shapes say the first two as well, and the others are marks that libraries leave.
_LEFT_OUT = frozenset(
    {
        "in_features",
        "out_features",
        "_is_hf_initialized",
        "_is_torch_compile",
        "_compile_kwargs",
        "_is_fsdp_managed_module",
        "_fsdp_use_orig_params",
        "_distribute_module_applied",
    }
)
_OF_PARAMETERS = (nn.ParameterDict, nn.ParameterList)
_MAX_DEPTH = 16
_MAX_HELPER_DEPTH, _MAX_HELPER_ATTRIBUTES = 2, 32


class Attributes:
    """An attribute's name is its owner's path, a dot, and its own name.

    A helper is a small object that holds only such attributes, as a meter or an annealer does. It is an owner
    too. If `known` is given, only the helpers at those paths count: a restore cannot build one.
    """

    def __init__(self, known: Collection[str] | None) -> None:
        self.values: dict[str, Any] = {}
        self.owners: dict[str, Any] = {}
        self.helpers: dict[str, tuple[str, str]] = {}
        """For the path of each, its holder's path and the attribute that it lies in."""
        self._known, self._seen = known, set[int]()

    def add(self, owner: Any, others: Collection[str], path: str = "") -> "Attributes":
        """Its attributes apart from the `others`. An optimizer that it holds counts too."""
        own, prefix = vars(owner), f"{path}." if path else ""
        self.owners[path] = owner
        for name in sorted(
            own.keys() - others - (internals.MEMBER_LISTS if isinstance(owner, _OF_PARAMETERS) else _LEFT_OUT)
        ):
            value = own[name]
            if is_of_the_machine(name, value, count_of_ranks):
                continue
            if type(value) in nodes.PRIMITIVES or _is_state(value, owner, 0):
                self.values[prefix + name] = value
            else:
                self._add_helpers(value, path, name)
        return self

    def is_deleted(self, name: str) -> bool:
        """Of one that has no value here. It may instead have come to hold what a checkpoint cannot."""
        path, _, key = name.rpartition(".")
        owner = self.owners.get(path)
        is_member = isinstance(owner, nn.Module) and any(key in each for each in internals.members(owner))
        return owner is not None and key not in vars(owner) and not is_member

    def _add_helpers(self, value: Any, holder: str, name: str) -> None:
        for suffix, item in _possible_helpers(value):
            path = f"{holder}.{name}{suffix}" if holder else name + suffix
            if id(item) not in self._seen and (
                _is_helper(item, 1) if self._known is None else path in self._known
            ):
                self._seen.add(id(item))
                self.helpers[path] = holder, name
                self.add(item, (), path)


def is_plain(value: Any) -> bool:
    """Whether a checkpoint can hold it, and give it back with no object to fill."""
    return type(value) in nodes.PRIMITIVES or (_is_state(value, None, 0) and not holds(value))


def _is_state(value: Any, owner: Any, depth: int) -> bool:
    if isinstance(value, _CONTAINERS):
        if isinstance(value, dict) and not all(map(_is_key, value)):
            return False
        items = _items_of(value)
        return nodes.PRIMITIVES.issuperset(map(type, items)) or (
            depth < _MAX_DEPTH
            and all(type(item) in nodes.PRIMITIVES or _is_state(item, owner, depth + 1) for item in items)
        )
    if isinstance(value, torch.Tensor):
        return not isinstance(value, nn.Parameter) and has_values(value)
    if isinstance(value, np.ndarray | np.generic):
        return type(value) is not np.ma.MaskedArray and value.dtype.kind in "biufc"
    if isinstance(value, Optimizer):  # A scheduler only steers its optimizer.
        return value is not owner and hasattr(owner, "zero_grad")
    if isinstance(value, LRScheduler):
        return not isinstance(owner, LRScheduler)
    if isinstance(value, Enum):
        return type(value.value) in nodes.PRIMITIVES
    return isinstance(value, _VALUES) or (
        isinstance(value, (*GENERATORS, torch.amp.GradScaler)) and has_own_state(value)
    )


def _is_key(key: Any) -> bool:
    return type(key) in nodes.PRIMITIVES or (type(key) is tuple and all(map(_is_key, key)))


def _items_of(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def holds(value: Any, kinds: tuple[type, ...] = (*GENERATORS, *RUN_OBJECTS), depth: int = 0) -> bool:
    """By default, whether there is an object in it that is restored in place."""
    if isinstance(value, _CONTAINERS):
        return depth < _MAX_DEPTH and any(holds(item, kinds, depth + 1) for item in _items_of(value))
    return isinstance(value, kinds)


def holds_dtensor(value: Any) -> bool:
    return any(map(holds_dtensor, _items_of(value))) if isinstance(value, _CONTAINERS) else is_dtensor(value)


def _possible_helpers(value: Any) -> Iterator[tuple[str, Any]]:
    if _may_be_helper(type(value)):  # type: ignore[arg-type]
        yield "", value
    elif isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((f"[{key}]", item) for key, item in items if _may_be_helper(type(item)))  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def _may_be_helper(cls: type) -> bool:
    """Not torch's own objects, a data set, a logger, or a config, which has `to_dict` or cannot change."""
    packages = {base.__module__.partition(".")[0] for base in cls.__mro__[:-1]} - {"abc", "typing"}
    return cls is SimpleNamespace or (
        cls.__dictoffset__ != 0
        and cls.__setattr__ is object.__setattr__  # type: ignore[comparison-overlap]
        and not hasattr(cls, "to_dict")
        and packages.isdisjoint({"torch", "numpy", "confser", *sys.stdlib_module_names})
    )


def _is_helper(value: Any, depth: int) -> bool:
    """One that reaches further, such as a trainer or a tokenizer, has a life of its own."""
    own = vars(value).values()
    return len(own) <= _MAX_HELPER_ATTRIBUTES and all(
        type(each) in nodes.PRIMITIVES
        or (_is_state(each, value, 0) and not holds(each, RUN_OBJECTS))
        or holds(each, (nn.Module, nn.Parameter, torch.device))
        or (
            depth < _MAX_HELPER_DEPTH and _is_helper(each, depth + 1)
            if _may_be_helper(type(each))  # type: ignore[arg-type]
            else callable(each)
        )
        for each in own
    )
