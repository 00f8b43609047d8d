"""A folder of numbered checkpoints."""

import operator
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from confser.checkpoint.arrays.ranks import Alone, Ranks, current_ranks
from confser.checkpoint.edit.migrating import Edits
from confser.checkpoint.folder.catalog import Catalog, Check, name_of
from confser.checkpoint.folder.committing import Commit
from confser.checkpoint.folder.finding import SoundStep, find_best, find_latest
from confser.checkpoint.folder.lineage import Lineage
from confser.checkpoint.folder.retention import Retention, modes_of
from confser.checkpoint.read.agreement import restoring_ranks
from confser.checkpoint.read.matching import Settings
from confser.checkpoint.read.restoring import checked_options, restore
from confser.checkpoint.storage.locating import locate_folder
from confser.checkpoint.tree.adapters import noting_in
from confser.checkpoint.tree.describing import note_as_built
from confser.checkpoint.tree.nodes import Node
from confser.checkpoint.write.background import BackgroundSaver
from confser.checkpoint.write.saving import check_metrics, dispatch
from confser.errors import CheckpointError, ConfserWarning
from confser.remote import StorageOptions, as_path, with_options
from confser.serial import MigrationStep

T = TypeVar("T")


class Checkpoints:
    """A *store*: it saves the numbered checkpoints of one run in a folder, and finds the latest sound one.

    Leaving a `with` block waits for a background save.

    Args:
        folder: A path, which the first save creates, or an `s3://`, `gs://` or `az://` URL. The paths that
            the store returns are then `Url`s.
        keep: Policies such as `Latest`, `Best` and `Every`. After each save, the checkpoints that none of
            them selects are deleted. With no policy, all stay.
        background: Let `save` return once it has copied the state, as a
            [`BackgroundSaver`][confser.checkpoint.BackgroundSaver] does.
        incremental: Write only the arrays that the folder does not have yet. A checkpoint then needs its
            folder, and [`consolidate`][confser.checkpoint.consolidate] makes one that stands alone.
        ranks: The processes that share the work. All must then call `save`, `latest` and `restore`. By
            default the tree decides, as for [`save`][confser.checkpoint.save].
        storage_options: How to reach a URL's bucket, where the environment does not say.

    Raises:
        CheckpointError: `folder` is no path or URL, or `keep` holds something other than policies.

    Examples:
        >>> store = cs.Checkpoints("runs/a", keep=cs.Latest(2))
        >>> state = {"weights": np.zeros(2), "step": 0}
        >>> store.restore(state)  # On the first start it finds nothing.
        >>> while state["step"] < 5:
        ...     state["weights"] += 1
        ...     state["step"] += 1
        ...     path = store.save(state["step"], state)
        >>> store.steps()
        [4, 5]
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        keep: Retention | Iterable[Retention] = (),
        *,
        background: bool = False,
        incremental: bool = False,
        ranks: Ranks | None = None,
        storage_options: StorageOptions | None = None,
    ) -> None:
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise CheckpointError(
                f"checkpoints need a folder's name, such as 'runs/a' or '.', not {folder!r}"
            )
        self.folder = as_path(with_options(folder, storage_options)).absolute()
        self._store = locate_folder(self.folder)
        self.keep = tuple(keep) if isinstance(keep, Iterable) else (keep,)
        if not all(isinstance(policy, Retention) for policy in self.keep):
            raise CheckpointError(f"keep takes policies such as [confser.Latest(3)], not {keep!r}")
        self.background, self.incremental = background, incremental
        self.ranks = ranks
        self._notes: dict[Any, Any] = {}
        self._saver = BackgroundSaver()
        # Only whoever holds the saver's turn, or its thread, uses this catalog.
        self._catalog = self._new_catalog()
        self.lineage = Lineage(self._catalog)
        """For confser's trainers: the record of what this store has saved and restored."""

    def path(self, step: int) -> Path:
        """The path that a step's checkpoint has, or would have: `step-00000100.h5` in the folder."""
        return self.folder / name_of(step)

    def steps(self) -> list[int]:
        """The steps that have a file, sound or not, in order."""
        self.wait()
        return self._new_catalog().steps()

    def files(self) -> dict[Path, int]:
        """The step of each file, in order. One that was set aside comes before that which took its name."""
        self.wait()
        catalog = self._new_catalog()
        catalog.refresh()
        return {self.folder / each.name: each.step for each in catalog.files}

    def save(
        self, step: int, tree: Any, *, metrics: Mapping[str, float] | None = None, rewind: bool = False
    ) -> Path:
        """Save a checkpoint, and then delete those that no policy keeps.

        Saving the same content again is in order, and keeps the metrics that the step had.

        Args:
            step: Its number, from 0 up.
            tree: As for [`save`][confser.checkpoint.save].
            metrics: Named numbers for `best` and `Best` to go by, such as `{"loss": 0.1}`.
            rewind: Make this the folder's latest step whatever is there, and delete the later checkpoints.

        Returns:
            The checkpoint's path. In the background, the file may not be there yet.

        Raises:
            CheckpointError: The tree cannot be saved or written, or an earlier background save failed.
                Without `rewind`, also if the step is below a sound checkpoint, if it has other content that
                this store neither saved nor restored, or if another run has saved in the folder meanwhile.

        Examples:
            >>> store = cs.Checkpoints("runs/a")
            >>> store.save(200, {"w": np.ones(2)}).name
            'step-00000200.h5'
            >>> path = store.save(100, {"w": np.zeros(2)}, rewind=True)
            >>> store.steps()
            [100]
        """
        if isinstance(step, bool) or not hasattr(step, "__index__") or step < 0:
            raise CheckpointError(f"a step is a whole number from 0 up, not {step!r}")
        step = operator.index(step)
        commit = Commit(
            self._catalog, self.lineage, self.keep, step, check_metrics(metrics), rewind, self.incremental
        )

        location, is_later = self._catalog.location(name_of(step)), False

        def note_others_commit() -> None:
            if not commit.checked:
                self.lineage.carry_on_from(step, self._catalog.entry(location.name))

        def later(root: Node, finish: Callable[[Node], None]) -> None:
            nonlocal is_later
            is_later = True

            def run(copy: Node) -> None:
                finish(copy)
                note_others_commit()

            self._saver.start(root, run)

        with self._saver.turn(), noting_in(self._notes):
            self._check_metric_names(commit.metrics)
            in_background = later if self.background else None
            into_packs = commit.shard_into_packs if self.incremental else None
            dispatch(location, tree, commit.guard, self.ranks, in_background, step, commit.check, into_packs)
            if not is_later:
                note_others_commit()
        return self.path(step)

    def wait(self) -> None:
        """Return once the last background save is durable, or raise its error."""
        self._saver.wait()

    def latest(self, *, verify: bool = False) -> Path | None:
        """Find the sound checkpoint with the highest step. It warns of each damaged one that it passes.

        Args:
            verify: In a bucket, download and check the arrays too, and not just the index and the file's
                size. On a disk they are always checked.

        Returns:
            Its path, or None if the folder has no checkpoint or does not exist.

        Raises:
            CorruptCheckpointError: The folder has checkpoints, and all are damaged.
            CheckpointError: The folder cannot be listed.
        """
        found = self._find_latest(lambda path: path, Check.ARRAYS if verify else self._catalog.usual_check)
        return found.result if found else None

    def read_latest(self, read: Callable[[Path], T]) -> T:
        """Read the latest sound checkpoint, even while a running job replaces it.

        Unlike `read(store.latest())`, it tries again if that file is deleted in between.

        Args:
            read: A function that takes the path, such as `cs.load`.

        Returns:
            What `read` returned.

        Raises:
            CheckpointError: The folder holds no sound checkpoint.

        Examples:
            >>> path = cs.Checkpoints("runs/a").save(1, {"step": 1})
            >>> cs.Checkpoints("runs/a").read_latest(cs.load)
            {'step': 1}
        """
        if (found := self._find_latest(read, self._catalog.usual_check)) is None:
            raise CheckpointError(f"the folder {self.folder} holds no checkpoint")
        return found.result

    def best(self, metric: str, mode: Literal["min", "max"] | None = None) -> Path | None:
        """Find the sound checkpoint with the best value of a metric. In a bucket it downloads no arrays.

        Args:
            metric: A name that was in the `metrics` of some saves.
            mode: Whether the lowest or the highest value is best. By default it is the mode of this store's
                `Best` for the metric, or else that which the files were saved with, or else `"min"`.

        Returns:
            Its path, or None if no sound checkpoint has the metric.

        Raises:
            CheckpointError: The folder cannot be listed.
            ConfigError: `mode` is neither `"min"` nor `"max"`.

        Examples:
            >>> store = cs.Checkpoints("runs/a")
            >>> for step, loss in enumerate([0.9, 0.2, 0.5]):
            ...     path = store.save(step, {"step": step}, metrics={"loss": loss})
            >>> store.best("loss").name
            'step-00000001.h5'
        """
        with self._saver.turn():
            return find_best(self._catalog, metric, mode or modes_of(self.keep).get(metric))

    def restore(
        self,
        target: Any,
        *,
        only: str | Iterable[str] | None = None,
        steps: list[MigrationStep] | None = None,
        rank: int | None = None,
        settings: Settings = None,
        edit: Edits | None = None,
        versions: Mapping[str, int] | None = None,
    ) -> int | None:
        """Restore from the latest sound checkpoint, if there is one. It warns of each damaged one.

        Call it on the first start too. It then notes what the script has built, so that a later start can
        tell what the run changed from what the script did. The options are those of
        [`restore`][confser.checkpoint.restore].

        Args:
            target: The tree to fill.
            only: Restore just the paths that match these patterns.
            steps: A list, to which the migrations that ran are appended.
            rank: Whose values to take, where the ranks had their own.
            settings: `"saved"` or `"new"`, for a setting that the script has changed.
            edit: Functions that edit the saved weights just this once, by path.
            versions: The version of each module by its tag, where the checkpoint does not record it.

        Returns:
            The step that was restored, or None if the folder has no checkpoint.

        Raises:
            CheckpointMismatchError: The latest sound checkpoint does not fit the target, which is unchanged.
            CorruptCheckpointError: The folder has checkpoints, and all are damaged.
            CheckpointError: The folder cannot be listed, or an option is not valid.

        Examples:
            >>> path = cs.Checkpoints("runs/a").save(3, {"w": np.ones(2)})
            >>> state = {"w": np.zeros(2)}
            >>> cs.Checkpoints("runs/a").restore(state), state
            (3, {'w': array([1., 1.])})
        """
        # Also with nothing to restore, or a mistake would show only once the run has been killed.
        patterns = checked_options(only, settings, edit, versions)
        read = partial(
            restore,
            target=target,
            only=patterns,
            steps=steps,
            ranks=self.ranks,
            rank=rank,
            settings=settings,
            edit=edit,
            versions=versions,
        )
        # Ranks that restore apart check all of it, so as to settle on the same step.
        with noting_in(self._notes):
            ranks = restoring_ranks(self.ranks, target)
            is_apart = ranks.size == 1 and (self.ranks or current_ranks()).size > 1
            found = self._find_latest(read, Check.ARRAYS if is_apart else Check.NOTHING, ranks)
            if found is None:
                note_as_built(target)
        if found is None:
            self.lineage.note_nothing_to_restore()
            return None
        self.lineage.carry_on_from(found.step, found.entry)
        return found.step

    def adopt(self, step: int) -> None:
        """Count a step as restored, so that this store may go on from it.

        Args:
            step: The step whose file you have read the run from in another way, such as with `load`.
        """
        with self._saver.turn():
            self.lineage.carry_on_from(step, self._catalog.entry(name_of(step)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.wait()

    def _new_catalog(self) -> Catalog:
        return Catalog(self._store, self.folder)

    def _find_latest(
        self, read: Callable[[Path], T], check: Check, ranks: Ranks | None = None
    ) -> SoundStep[T] | None:
        ranks = ranks or self.ranks or Alone()
        ranks.together("waiting for the last save", self.wait)
        found = find_latest(self._new_catalog(), ranks, read, check)
        self.lineage.note_latest(found.step if found else None)
        if found:
            for name, damage in found.damage.items():
                self.lineage.note_damage(name)
                warnings.warn(f"using {name_of(found.step)}, because {damage}", ConfserWarning, stacklevel=3)
        return found

    def _check_metric_names(self, metrics: Mapping[str, float]) -> None:
        """A misspelt name would keep every checkpoint."""
        for name in modes_of(self.keep).keys() - metrics.keys() if metrics else ():
            if not any(name in each.metrics for each in self._catalog.remembered()):
                message = f"keep asks for the best {name!r}, but this save has only {list(metrics)}"
                warnings.warn(message, ConfserWarning, stacklevel=3)
