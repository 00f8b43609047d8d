"""A folder of numbered checkpoints."""

import operator
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from confser.checkpoint.arrays.ranks import Alone, Ranks, current_ranks
from confser.checkpoint.folder.retention import Best, Retention, SavedStep
from confser.checkpoint.format.header import ForeignFileError
from confser.checkpoint.format.manifest import SHARDS_SUFFIX
from confser.checkpoint.read.reader import Reader
from confser.checkpoint.read.restoring import restore
from confser.checkpoint.storage.locating import Location, locate_folder
from confser.checkpoint.write.admission import Admission, Admit
from confser.checkpoint.write.background import BackgroundSaver
from confser.checkpoint.write.saving import check_metrics, dispatch
from confser.checkpoint.write.together import clear_shards
from confser.errors import CheckpointError, ConfserWarning, CorruptCheckpointError
from confser.serial import MigrationStep

_NAME = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})\.h5")
# A lost first page makes a checkpoint look foreign. A newer format or a failing disk is not damage.
_UNSOUND = (CorruptCheckpointError, ForeignFileError)
_LOOKING = "looking for the latest checkpoint"


@dataclass
class _Known:
    """What was learnt about a file, valid for as long as its `signature` stays the same."""

    signature: object
    metrics: Mapping[str, float] | None
    sound: bool | None


class Checkpoints:
    """Saves numbered checkpoints in a folder, and finds the latest sound one.

    With no `keep`, all stay. With `background`, `save` returns once it has copied the state; see
    `BackgroundSaver`. With `ranks`, all of them must call `save`, `latest` and `restore`, and share the work.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        keep: Retention | Iterable[Retention] = (),
        *,
        background: bool = False,
        ranks: Ranks | None = None,
    ) -> None:
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise CheckpointError(
                f"checkpoints need a folder's name, such as 'runs/a' or '.', not {folder!r}"
            )
        locate_folder(folder)
        self.folder = Path(folder).absolute()
        self._store = locate_folder(self.folder)
        self.keep = tuple(keep) if isinstance(keep, Iterable) else (keep,)
        if not all(isinstance(policy, Retention) for policy in self.keep):
            raise CheckpointError(f"keep takes policies such as [confser.Latest(3)], not {keep!r}")
        self.background = background
        self.ranks = ranks
        self._saver = BackgroundSaver()
        self._known: dict[Path, _Known] = {}

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}.h5"

    def steps(self) -> list[int]:
        """The steps that have a file, sound or not, in order."""
        self.wait()
        return self._steps()

    def save(
        self, step: int, tree: Any, *, metrics: Mapping[str, float] | None = None, rewind: bool = False
    ) -> Path:
        """Save, and then delete what no policy keeps.

        A step below a sound checkpoint is refused, unless `rewind` says to delete the later ones.
        Saving a step again without `metrics` keeps those that it had.
        """
        if isinstance(step, bool) or not hasattr(step, "__index__") or step < 0:
            raise CheckpointError(f"a step is a whole number from 0 up, not {step!r}")
        step = operator.index(step)
        with self._saver.turn():
            if metrics is None and not rewind:
                # A save on pre-emption often repeats the last step, which must still count as the best.
                metrics = next(
                    (each.metrics for each in self._saved(after=step - 1) if each.step == step), None
                )
            checked = check_metrics(metrics)
            self._check_metric_names(checked)
            if self.background:
                self._check_order(step, rewind)
            guard = partial(self._committing, step, rewind, checked)
            later = self._saver.start if self.background else None
            dispatch(self._location(step), tree, guard, self.ranks, later, step)
        return self.path(step)

    def wait(self) -> None:
        """Return once the last background save is durable, or raise its error."""
        self._saver.wait()

    def latest(self) -> Path | None:
        """The sound checkpoint with the highest step, or None if the folder has no checkpoint."""
        step = self._newest_that_passes(self._verify)
        return None if step is None else self.path(step)

    def best(self, metric: str, mode: Literal["min", "max"] = "min") -> Path | None:
        """The sound checkpoint with the best value of a metric, or None if none has it."""
        self.wait()
        rated = [each for each in self._saved() if metric in each.metrics]
        return next((each.path for each in Best(metric, 1, mode).select(rated, self._is_sound)), None)

    def restore(
        self,
        target: Any,
        *,
        only: str | Iterable[str] | None = None,
        steps: list[MigrationStep] | None = None,
        rank: int | None = None,
    ) -> int | None:
        """Restore from the latest sound checkpoint and return its step; with none, leave the target alone."""
        patterns = only if only is None or isinstance(only, str) else list(only)

        def attempt(path: Path) -> None:
            # A rank reads only its part, but must not settle on another step than the others.
            if (self.ranks or current_ranks()).size > 1:
                self._verify(path)
            restore(path, target, only=patterns, steps=steps, ranks=self.ranks, rank=rank)

        return self._newest_that_passes(attempt)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.wait()

    def _verify(self, path: Path) -> None:
        """Check every byte, dividing the shards among the ranks."""
        ranks = self.ranks or Alone()

        def find_damage() -> str | None:
            try:
                with Reader(Location(self._store, path.name)) as reader:
                    reader.verify_contents(ranks.rank, ranks.size)
            except _UNSOUND as error:
                return str(error)
            return None

        if damage := next(filter(None, ranks.together(_LOOKING, find_damage)), None):
            raise CorruptCheckpointError(damage)

    def _steps(self, suffix: str = "") -> list[int]:
        try:
            names = [name.removesuffix(suffix) for name in self._store.names() if name.endswith(suffix)]
        except OSError as error:
            raise CheckpointError(f"cannot list {self.folder}: {error.strerror}") from error
        return sorted(int(match[1]) for name in names if (match := _NAME.fullmatch(name)))

    def _newest_that_passes(self, attempt: Callable[[Path], None]) -> int | None:
        damage = []
        for step in reversed((self.ranks or Alone()).together(_LOOKING, self.steps)[0]):
            try:
                attempt(self.path(step))
            except CheckpointError as error:
                if self.ranks is None and step not in self._steps():
                    return self._newest_that_passes(attempt)  # A writer has replaced it with a later one.
                if not isinstance(error, _UNSOUND) and self.path(step).is_file():
                    raise
                self._known.pop(self.path(step), None)
                damage.append(str(error))
                continue
            for message in damage:
                warnings.warn(
                    f"using {self.path(step).name}, because {message}", ConfserWarning, stacklevel=3
                )
            return step
        if damage:
            lines = "".join(f"\n  {message}" for message in damage)
            raise CorruptCheckpointError(
                f"no checkpoint in {self.folder} is sound; to start afresh, move them:{lines}"
            )
        return None

    def _check_metric_names(self, metrics: Mapping[str, float]) -> None:
        """A misspelt name would keep every checkpoint."""
        for policy in self.keep:
            if isinstance(policy, Best) and metrics and policy.metric not in metrics:
                message = f"keep asks for the best {policy.metric!r}, but this save has only {list(metrics)}"
                if not any(policy.metric in each.metrics for each in self._saved()):
                    warnings.warn(message, ConfserWarning, stacklevel=3)

    def _check_order(self, step: int, rewind: bool) -> None:
        if not rewind and (later := next(filter(self._is_sound, reversed(self._saved(after=step))), None)):
            raise CheckpointError(
                f"step {step} is below {later.path}. Restore that first, save to another folder, "
                "or pass rewind=True to delete the later checkpoints"
            )

    def _location(self, step: int) -> Location:
        return Location(self._store, self.path(step).name)

    @contextmanager
    def _committing(self, step: int, rewind: bool, metrics: Mapping[str, float]) -> Iterator[Admit]:
        with self._store.locked():
            self._check_order(step, rewind)
            yield lambda root: Admission(metrics, {})
            self._learn(self.path(step)).sound = True
            if rewind:
                self._delete(self._saved(after=step))
            if self.keep:
                self._prune(step)
            # The shards of files that were just deleted, and of saves that were never finished.
            for orphan in self._steps(SHARDS_SUFFIX):
                if self._store.status(self.path(orphan).name) is None:
                    clear_shards(self._location(orphan))

    def _prune(self, newest: int) -> None:
        saved = self._saved()
        kept = {newest, *(each.step for policy in self.keep for each in policy.select(saved, self._is_sound))}
        self._delete(each for each in saved if each.step not in kept)

    def _delete(self, unwanted: Iterable[SavedStep]) -> None:
        paths = [each.path for each in unwanted]
        self._store.delete(path.name for path in paths)
        for path in paths:
            del self._known[path]

    def _saved(self, after: int = -1) -> list[SavedStep]:
        """The files whose index shows them to be checkpoints. No other file is ever deleted."""
        saved = []
        for step in self._steps():
            with suppress(FileNotFoundError):
                if step > after and (metrics := self._learn(self.path(step)).metrics) is not None:
                    saved.append(SavedStep(step, self.path(step), metrics))
        return saved

    def _learn(self, path: Path) -> _Known:
        if (status := self._store.status(path.name)) is None:
            raise FileNotFoundError(path)
        signature = status, self._store.status(path.name + SHARDS_SUFFIX)
        if path not in self._known or self._known[path].signature != signature:
            known = _Known(signature, None, False)
            if status.is_file:
                with suppress(*_UNSOUND), Reader(Location(self._store, path.name)) as reader:
                    known = _Known(signature, reader.manifest.metrics, None)
            self._known[path] = known
        return self._known[path]

    def _is_sound(self, saved: SavedStep) -> bool:
        known = self._known[saved.path]
        if known.sound is None:
            try:
                with Reader(self._location(saved.step)) as reader:
                    reader.verify_contents()
                known.sound = True
            except _UNSOUND:
                known.sound = False
        return known.sound
