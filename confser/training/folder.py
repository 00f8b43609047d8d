"""Where `fit` saves, and what it refuses to."""

import copy
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from confser.checkpoint import Alone, Checkpoints, Ranks
from confser.errors import ConfserWarning, DivergenceError
from confser.optim import Optimizer
from confser.training.listener import Listener
from confser.training.listeners import Checkpointing

Folder = str | os.PathLike[str] | Checkpoints | None

_USUAL = Checkpointing(epochs=1, minutes=10)


def open_folder(
    folder: Folder, listeners: Sequence[Listener], ranks: Ranks | None
) -> tuple[Checkpoints | None, list[Listener]]:
    """The store, and a listener that says when to save if `listeners` has none."""
    policies = [listener for listener in listeners if isinstance(listener, Checkpointing)]
    if folder is None:
        if policies:
            message = "nothing will be saved: Checkpointing needs fit(..., checkpoints=folder)"
            warnings.warn(message, ConfserWarning, stacklevel=3)
        return None, []
    if not isinstance(folder, Checkpoints):
        keep = [retention for policy in policies or [_USUAL] for retention in policy.keep]
        folder = Checkpoints(folder, keep, background=any(policy.background for policy in policies))
    if ranks:
        folder = copy.copy(folder)
        folder.ranks = ranks
    return folder, [] if policies else [_USUAL]


def latest_from(store: Checkpoints, step: int) -> Path | None:
    """The latest sound checkpoint, if it is of this step or a later one."""
    steps = (store.ranks or Alone()).together("listing checkpoints", store.steps)[0]
    paths = [store.path(saved) for saved in steps if saved >= step]
    latest = store.latest() if paths else None
    return latest if latest in paths else None


def require_finite_state(optimizer: Optimizer, ranks: Ranks | None) -> None:
    """A diverged run must not push the last good checkpoint out of its folder."""
    buffers = [*optimizer.params.buffers.values(), *optimizer.state_in_memory()]
    if not all((ranks or Alone()).share("checking the state", all(map(_is_finite, buffers)))):
        raise DivergenceError(
            f"step {optimizer.iteration} left values that are not finite, so it was not saved; "
            "lower the learning rate, or clip the gradients"
        )


def _is_finite(buffer: NDArray[Any]) -> bool:
    # Unlike np.isfinite on the whole, the extremes need no second array.
    return bool(np.isfinite([buffer.min(initial=0), buffer.max(initial=0)]).all())
