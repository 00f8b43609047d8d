"""Knows which gradients an optimizer's step has used, so that a checkpoint need not hold them.

It stands apart from `confser.interop.torch` so that `import confser` can start it at no cost, before the
first step. A gradient whose step it has missed counts as unused, and is saved.
"""

from collections.abc import Hashable
from itertools import chain
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

# For each optimizer, the gradients of its last step, with their counts of changes at the time.
_used: WeakKeyDictionary[torch.optim.Optimizer, tuple[list[ref[torch.Tensor]], list[int]]] = (
    WeakKeyDictionary()
)
_gradient_of, _version_of = attrgetter("grad"), attrgetter("_version")


def used_gradients() -> set[int]:
    """The ids of those that have not changed since a step."""
    return {
        id(gradient)
        for references, versions in list(_used.values())
        for reference, version in zip(references, versions, strict=True)
        if (gradient := reference()) is not None and _changes(gradient) == version
    }


def _changes(gradient: torch.Tensor) -> int:
    # FSDP adds to the local part of a DTensor, which the DTensor itself does not count.
    local = getattr(gradient, "_local_tensor", None)
    return gradient._version + (0 if local is None else local._version)


def _after_step(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
    if not torch.compiler.is_compiling() and isinstance(optimizer, Hashable):
        # In columns, since a model may have thousands and this runs at every step.
        found = (map(_gradient_of, group["params"]) for group in optimizer.param_groups)
        gradients = [gradient for gradient in chain.from_iterable(found) if gradient is not None]
        changes = _version_of if set(map(type, gradients)) == {torch.Tensor} else _changes
        try:
            versions = list(map(changes, gradients))
        except RuntimeError:
            # A tensor from inference mode counts no changes.
            gradients = [gradient for gradient in gradients if not gradient.is_inference()]
            versions = list(map(changes, gradients))
        _used[optimizer] = list(map(ref, gradients)), versions


register_optimizer_step_post_hook(_after_step)
