"""Where `fit` resumes from and saves to, and what it refuses to."""

import copy
import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from confser.checkpoint import (
    BLUEPRINT_KEY,
    Alone,
    CheckpointFile,
    Checkpoints,
    IsSound,
    Lineage,
    Ranks,
    Retention,
    SavedStep,
    compare,
    describe,
    read_index,
    restore,
)
from confser.errors import (
    CheckpointError,
    CheckpointMismatchError,
    ConfigError,
    ConfserWarning,
    DivergenceError,
)
from confser.optim import Optimizer
from confser.serial import diff
from confser.training.compute.ranked import digest_of
from confser.training.data.datasets import Columns
from confser.training.data.fingerprints import CheckedData
from confser.training.listeners.base import Listener
from confser.training.listeners.built_in import Checkpointing
from confser.training.listeners.run import Run
from confser.training.loop.edits import Edits

Folder = str | os.PathLike[str] | Checkpoints | None

_USUAL = Checkpointing(epochs=1, minutes=10)


class _Steps(Retention):
    steps: Sequence[int]

    def select(self, saved: Sequence[SavedStep], is_sound: IsSound) -> Iterable[SavedStep]:
        return [each for each in saved if each.step in self.steps and not each.superseded]


class FolderMemory:
    """What one `Trainer` object knows of its folders. A script that runs again learns the same anew.

    A script may train in stages, changing the config, the data or the parameters between its calls of `fit`.
    Run again, each call must find the run as that call left it, so the end of each stage is kept.
    """

    def __init__(self) -> None:
        self.restored_step: int | None = None
        self._folders: dict[Path, Lineage] = {}
        self._metrics: tuple[int, dict[str, float]] | None = None
        self._stage_ends: list[int] = []
        self._last_end: tuple[int, Any] | None = None

    def open(
        self,
        run: Run,
        folder: Folder,
        listeners: Sequence[Listener],
        data: CheckedData,
        ranks: Ranks | None,
    ) -> tuple[Checkpoints | None, list[Listener]]:
        """The store, and a listener that says when to save if `listeners` has none."""
        policies = [listener for listener in listeners if isinstance(listener, Checkpointing)]
        if folder is None:
            if policies:
                message = "nothing will be saved: Checkpointing needs fit(..., checkpoints=folder)"
                warnings.warn(message, ConfserWarning, stacklevel=3)
            return None, []
        if isinstance(folder, Checkpoints):
            store = copy.copy(folder)
        elif isinstance(folder, str | os.PathLike):
            keep = [retention for policy in policies or [_USUAL] for retention in policy.keep]
            store = Checkpoints(folder, keep, background=any(policy.background for policy in policies))
        else:
            raise ConfigError(f"checkpoints: {folder!r} is neither a folder nor a Checkpoints")
        if self._last_end and self._last_end[1] != _stage_of(run, data):
            self._stage_ends.append(self._last_end[0])
        if store.keep:
            store.keep += (_Steps(self._stage_ends),)
        store.ranks = ranks or store.ranks
        return store, [] if policies else [_USUAL]

    def resume(
        self,
        run: Run,
        store: Checkpoints,
        data: CheckedData,
        limits: tuple[float, float],
        fresh: bool,
        edits: Edits,
    ) -> None:
        """Restore the run if the folder is ahead of it. Refuse a folder that holds another run."""
        steps = (store.ranks or Alone()).together("listing checkpoints", store.steps)[0]
        # A run that has just been built may also be behind within a step, by some accumulated batches.
        ahead = [store.path(step) for step in steps if step > run.step or (fresh and step == run.step)]
        latest = store.latest(verify=True) if ahead or store.folder not in self._folders else None
        if store.folder in self._folders:
            store.lineage.take_over(self._folders[store.folder])
        if latest in ahead:
            path = _end_of_stage(ahead[: ahead.index(latest) + 1], run, data, limits) or latest
            rolled_back = self._last_end is None and self.restored_step == run.step and run.step in steps
            _require_same_edits(path, run, edits, rolled_back)
            restore(path, run)
            self._adopt(store, path)
            if run.epoch > limits[0] or run.step > limits[1]:
                message = (
                    f"{store.folder} is already past this call's limit: the run is now at step {run.step}"
                )
                warnings.warn(message, ConfserWarning, stacklevel=3)
        elif latest and store.folder not in self._folders:
            loaded_from_it = self.restored_step is not None and latest == store.path(self.restored_step)
            departs = (
                Edits.saved_in(_progress_in(latest) or {}).first_departure(edits, _step_of(latest))
                is not None
            )
            if departs or (not loaded_from_it and _outline_if_same(latest, run, data) is None):
                raise CheckpointMismatchError(
                    f"{store.folder} holds a run with another config, other data or other parameters, "
                    "whose checkpoints would be deleted; use another folder"
                )
            self._adopt(store, latest)
        elif not (store.ranks or store.lineage.is_at(run.step)) and _holds(store.path(run.step), run):
            # The script has saved this very run through another store.
            self._adopt(store, store.path(run.step))
        if latest not in ahead and edits.made and edits.made[-1][0] == run.step:
            self._metrics = None  # They rated other parameters than those that the caller has put in since.
        self._folders[store.folder] = store.lineage

    def save(self, run: Run, store: Checkpoints, metrics: dict[str, float] | None) -> None:
        if run.step not in self._stage_ends:
            require_finite_state(run.optimizer, store.ranks)
            # Until the next update the parameters are the same, whatever else has changed.
            if metrics is None and self._metrics and self._metrics[0] == run.step:
                metrics = self._metrics[1]
            self._metrics = run.step, metrics or {}
            store.save(run.step, run, metrics=metrics)

    def note_end(self, run: Run, data: CheckedData) -> None:
        self._last_end = run.step, _stage_of(run, data)

    def _adopt(self, store: Checkpoints, path: Path) -> None:
        store.adopt(_step_of(path))
        self._metrics = _step_of(path), read_index(path).metrics


def _step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


def _holds(path: Path, run: Run) -> bool:
    try:
        with CheckpointFile(path) as file:
            return next(compare(describe(run), file.all_nodes), None) is None
    except CheckpointError:
        return False


def _stage_of(run: Run, data: CheckedData) -> Any:
    return run.blueprint(), data.fingerprint, digest_of(run.params.buffers.values())


def saved_columns(folder: Folder, step: int) -> Columns:
    """The names of columns in the latest checkpoint from this step on, which `fit` is about to resume."""
    if isinstance(folder, Checkpoints | str | os.PathLike):
        store = folder if isinstance(folder, Checkpoints) else Checkpoints(folder)
        for later in reversed([each for each in store.steps() if each >= step]):
            if progress := _progress_in(store.path(later)):
                return dict(progress.get("columns", {}))
    return {}


def _outline(path: Path) -> Any:
    """None for a file that is gone or cannot be understood, but an error for one that is out of reach."""
    try:
        return read_index(path).tree
    except CheckpointError as error:
        if isinstance(error.__cause__, OSError) and not isinstance(error.__cause__, FileNotFoundError):
            raise
        return None


def _progress_in(path: Path) -> Any:
    """None for a file that is damaged or holds no run, which a restore passes over or reports."""
    tree = _outline(path)
    return tree.get("progress") if isinstance(tree, dict) and BLUEPRINT_KEY in tree else None


def _require_same_edits(path: Path, run: Run, edits: Edits, rolled_back: bool) -> None:
    """Restoring must not drop parameters that the caller gave or edited."""
    if not (progress := _progress_in(path)):
        return
    saved = Edits.saved_in(progress)
    step = edits.first_departure(saved, run.step)
    unknown = [at for at, _ in set(edits.made) - set(saved.made) if at < saved.known_from]
    if step is None and rolled_back and run.step in unknown:
        step = run.step
    if step is not None:
        raise CheckpointMismatchError(
            f"{path} is ahead of this run, but went on from step {step} with other parameters, so resuming "
            "would drop those that were given or edited here. To train from them, use another folder; "
            "to carry on the folder's run, start from Trainer.load(folder)"
        )
    if unknown:
        message = (
            f"{path} is too old to say which parameters it was given; they are taken to be this script's"
        )
        warnings.warn(message, ConfserWarning, stacklevel=4)


def _outline_if_same(path: Path, run: Run, data: CheckedData) -> Any:
    """The checkpoint without its arrays, if it has this run's config and training data."""
    tree = _outline(path)
    if not isinstance(tree, dict) or diff(tree.get(BLUEPRINT_KEY), run.blueprint()):
        return None
    return tree if data.fits(tree["progress"]["fingerprints"].get("training")) else None


def _end_of_stage(
    paths: Sequence[Path], run: Run, data: CheckedData, limits: tuple[float, float]
) -> Path | None:
    """The first checkpoint at which this call of `fit` has nothing left to do."""

    def is_finished(tree: Any) -> bool:
        counters = tree["optimizer"]
        reached = counters["epoch"] >= limits[0] or counters["iteration"] >= limits[1]
        return bool(reached or tree["progress"]["stop_reason"])

    if (latest := _outline_if_same(paths[-1], run, data)) and not is_finished(latest):
        return None
    trees = ((path, _outline_if_same(path, run, data)) for path in paths)
    return next((path for path, tree in trees if tree and is_finished(tree)), None)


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
