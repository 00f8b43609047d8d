"""Loads a checkpoint into objects that already exist: all of it, or nothing."""

import os
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from functools import partial
from typing import Any

from confser.checkpoint.arrays.ranks import Ranks, current_ranks
from confser.checkpoint.edit.hints import suggested_edit
from confser.checkpoint.edit.migrating import Edits, Migrator
from confser.checkpoint.read.agreement import Agreement, restoring_ranks
from confser.checkpoint.read.matching import Settings, plan_restore
from confser.checkpoint.read.plan import Plan
from confser.checkpoint.read.reader import Reader
from confser.checkpoint.read.views import RankView
from confser.checkpoint.storage.locating import Location
from confser.checkpoint.tree.collecting import collecting_later
from confser.checkpoint.tree.describing import describe
from confser.checkpoint.tree.nodes import Node, Selected
from confser.checkpoint.tree.selection import Selection
from confser.errors import CheckpointError, CheckpointMismatchError, Remedy
from confser.remote import StorageOptions, with_options
from confser.serial import MigrationStep
from confser.serial.everyday import is_refillable


@collecting_later()
def restore(
    file: Any,
    target: Any,
    *,
    only: str | Iterable[str] | None = None,
    steps: list[MigrationStep] | None = None,
    ranks: Ranks | None = None,
    rank: int | None = None,
    settings: Settings = None,
    edit: Edits | None = None,
    versions: Mapping[str, int] | None = None,
    storage_options: StorageOptions | None = None,
) -> None:
    """Put the values of a checkpoint into objects that you have built: all of them, or none.

    Arrays, models and other mutable objects are filled in place. A value that cannot change, such as a step
    count, is replaced in the dict or list that holds it.

    Args:
        file: A path, a URL, a file opened with `"rb"`, or a tree in memory, whose values are copied.
        target: The tree to fill. It must have the keys, shapes and dtypes of the saved one.
        only: Restore just the paths that match this pattern, or any of several, as for
            [`load`][confser.checkpoint.load]. Only those need to fit.
        steps: A list, to which a `MigrationStep` is appended for each migration that ran.
        ranks: The processes that restore together, so that all targets change or none does. If it is given,
            or the target is sharded, all ranks must make this call.
        rank: Whose values to take, where the ranks that saved the file had their own. By default each rank
            takes its own.
        settings: Which value to take if the script has changed a setting, such as a learning rate: the
            `"saved"` one or the `"new"` one. By default that is an error.
        edit: Functions that edit the saved [`Weights`][confser.checkpoint.Weights] just this once, by path,
            as in `{"model": function}`. They run after the migrations.
        versions: The version of each module by its tag, for a source that does not record it, such as a plain
            state dict.
        storage_options: How to reach a URL's bucket, where the environment does not say.

    Raises:
        CheckpointMismatchError: The checkpoint does not fit the target. The error lists every misfit.
        CorruptCheckpointError: The file is damaged.
        CheckpointError: The file is missing or is no checkpoint, a pattern matches nothing, or the target as
            a whole cannot be changed in place.

    Examples:
        >>> cs.save("run.h5", {"weights": np.ones(3), "step": 7})
        >>> weights = np.zeros(3)
        >>> state = {"weights": weights, "step": 0}
        >>> cs.restore("run.h5", state)
        >>> weights, state["step"]
        (array([1., 1., 1.]), 7)
    """
    only = checked_options(only, settings, edit, versions)
    selection = Selection(() if only is None else only)
    migrator = Migrator("the source", target, edit or {}, versions or {})
    if _is_file(file):
        agreement = Agreement(restoring_ranks(ranks, target), target)
        with agreement, Reader(with_options(file, storage_options)) as reader:
            migrator.source_name = reader.name
            view = RankView(reader, group := ranks or current_ranks(), rank, divides=agreement.divides)
            saved = view.of(target, migrator.selecting(only))
            if view.is_stage:
                agreement.include(group)
            left = view.left if only is None else filter(selection.matches, view.left)

            def agree(plan: Plan) -> None:
                view.require_unmixed(plan.partial_reads())
                agreement.reach(left)

            _restore(saved, migrator, selection, settings, agree)
    else:
        _restore(migrator.selecting(only).select(describe(file)), migrator, selection, settings)
    if steps is not None:
        steps += migrator.steps


def checked_options(
    only: str | Iterable[str] | None,
    settings: Settings,
    edit: Edits | None,
    versions: Mapping[str, int] | None,
) -> str | list[str] | None:
    """Refuse what no restore would take. Returns the patterns, which can then be read more than once."""
    if settings not in (None, "saved", "new"):
        raise CheckpointError(f'settings is "saved" or "new", not {settings!r}')
    if edit or versions:
        Migrator("", None, edit or {}, versions or {})
    if only is None:
        return None
    patterns = list(only) if isinstance(only, Iterable) and not isinstance(only, str) else only
    Selection(patterns)
    return patterns


def _is_file(source: Any) -> bool:
    return (
        isinstance(source, str | os.PathLike | Location)
        or hasattr(type(source), "read")
        or hasattr(source, "readinto")
    )


def _restore(
    saved: Node,
    migrator: Migrator,
    selection: Selection,
    settings: Settings,
    agree: Callable[[Plan], None] = lambda plan: None,
) -> None:
    target = migrator.target
    try:
        plan = plan_restore(saved, target, migrator.peers, migrator.source_name, selection, settings)
        plan.require_no_problems()
        if not isinstance(target, MutableMapping | list) and not _changes_in_place(plan, target):
            remedy: Remedy | None = Remedy("mutable target", "save and restore it inside a dict")
            raise CheckpointError(f"a {type(target).__name__} cannot be changed in place", remedy=remedy)
        plan.run(target, partial(agree, plan))
    except CheckpointMismatchError as error:
        if type(saved) is Selected or error.remedy or not (remedy := suggested_edit(saved, target)):
            raise
        raise error.at("", remedy=remedy).with_traceback(error.__traceback__) from error.__cause__
    migrator.steps += plan.migrations


def _changes_in_place(plan: Plan, target: Any) -> bool:
    new = plan.preview(plan.root, target)
    return new is target or (type(new) is type(target) and is_refillable(target))
