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
from confser.checkpoint.folder.finding import Found, find_best, find_latest
from confser.checkpoint.folder.lineage import Lineage
from confser.checkpoint.folder.retention import Retention, modes_of
from confser.checkpoint.read.agreement import restoring_ranks
from confser.checkpoint.read.matching import Settings
from confser.checkpoint.read.restoring import restore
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
    """Saves the numbered checkpoints of one run in a folder, and finds the latest sound one.

    With no `keep`, all stay. With `background`, `save` returns once it has copied the state; see
    `BackgroundSaver`. With `ranks`, all of them must call `save`, `latest` and `restore`, and share the work.

    With `incremental`, a save writes only the arrays that the folder does not have, and its file needs the
    folder; `consolidate` makes one that stands alone.

    `folder` may be an s3://, gs:// or az:// URL, with `storage_options` for what the environment does not
    say. The paths that the store gives are then `Url`s, which carry those options.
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

    def path(self, step: int) -> Path:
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
        """Save, and then delete what no policy keeps.

        It refuses a step below a sound checkpoint, other content for a step that this store neither saved nor
        restored, and a folder in which another run has saved meanwhile. `rewind` overrides all three, and
        deletes the later checkpoints. The same content saved again keeps the metrics that it had.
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
        """The sound checkpoint with the highest step, or None if the folder has no checkpoint.

        In a bucket it checks the index and that all the bytes are there; `verify` downloads the arrays too.
        """
        found = self._find_latest(lambda path: path, Check.ARRAYS if verify else self._catalog.usual_check)
        return found.result if found else None

    def read_latest(self, read: Callable[[Path], T]) -> T:
        """What `read`, such as `confser.load`, makes of the latest sound checkpoint.

        Unlike `read(store.latest())`, it tries again if a running job deletes that file in between.
        """
        if (found := self._find_latest(read, self._catalog.usual_check)) is None:
            raise CheckpointError(f"the folder {self.folder} holds no checkpoint")
        return found.result

    def best(self, metric: str, mode: Literal["min", "max"] | None = None) -> Path | None:
        """The sound checkpoint with the best value of a metric, or None if none has it.

        By default `mode` is that of this store's `Best` for the metric, or else of the one that the folder
        was saved with, or else "min". In a bucket it goes by the indexes, and downloads no arrays.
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
        """Restore from the latest sound checkpoint and return its step; with none, leave the target alone.

        Call it on the first start too: it then notes what the script has built, so that a later start can
        tell what the run changed from what the script did. The options are those of `confser.restore`.
        """
        patterns = only if only is None or isinstance(only, str) else list(only)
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
        """Count a step as restored by this store, when the run was read from its file in another way."""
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
    ) -> Found[T] | None:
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
