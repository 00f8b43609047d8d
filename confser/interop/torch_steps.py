"""Knows which gradients an optimizer's step has used, so that a checkpoint need not hold them.

It stands apart from `confser.interop.torch` so that `import confser` can start it at no cost, before the
first step. A gradient whose step it has missed counts as unused, and is saved.
"""

from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

# For each optimizer, the gradients of its last step, with their counts of changes at the time.
_used: WeakKeyDictionary[torch.optim.Optimizer, list[tuple[ref[torch.Tensor], int]]] = WeakKeyDictionary()


def used_gradients() -> set[int]:
    """The ids of those that have not changed since a step."""
    return {
        id(gradient)
        for gradients in list(_used.values())
        for reference, version in gradients
        if (gradient := reference()) is not None and _changes(gradient) == version
    }


def _changes(gradient: torch.Tensor) -> int:
    # FSDP adds to the local part of a DTensor, which the DTensor itself does not count.
    return gradient._version + getattr(gradient, "_local_tensor", gradient)._version


def _after_step(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
    if not torch.compiler.is_compiling() and isinstance(optimizer, Hashable):
        _used[optimizer] = [
            (ref(gradient), _changes(gradient))
            for group in optimizer.param_groups
            for parameter in group["params"]
            if (gradient := parameter.grad) is not None and not gradient.is_inference()
        ]


register_optimizer_step_post_hook(_after_step)
