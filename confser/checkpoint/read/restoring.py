"""Loads a checkpoint into objects that already exist: all of it, or nothing."""

import os
from collections.abc import Iterable, MutableMapping
from typing import Any

from confser.checkpoint.arrays.ranks import Ranks, current_ranks
from confser.checkpoint.read.loading import collecting_later
from confser.checkpoint.read.matching import Settings, plan_restore
from confser.checkpoint.read.plan import Plan
from confser.checkpoint.read.reader import Reader
from confser.checkpoint.read.views import View
from confser.checkpoint.storage.locating import Location
from confser.checkpoint.tree.describing import describe
from confser.checkpoint.tree.nodes import Node
from confser.checkpoint.tree.selection import Selection
from confser.errors import CheckpointError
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
    storage_options: StorageOptions | None = None,
) -> None:
    """Fill the arrays and objects of `target` in place, and replace its plain data, such as a step count.

    `file` is a path, a binary file object, or a tree in memory, whose values are copied. It must match the
    target in keys, shapes, dtypes and blueprints, or with `only` in what those patterns select. If it does
    not, or is damaged, the target is left as it was.

    A setting that the script has changed, such as a rate, is an error until `settings` says which to take:
    "saved" or "new".

    Where the ranks that saved it had their own values, each of as many `ranks` gets its own, unless `rank`
    says whose to take. By default `ranks` is the group that this process belongs to.
    """
    if settings not in (None, "saved", "new"):
        raise CheckpointError(f'settings is "saved" or "new", not {settings!r}')
    selection = None if only is None else Selection(only)
    if (
        isinstance(file, str | os.PathLike | Location)
        or hasattr(type(file), "read")
        or hasattr(file, "readinto")
    ):
        with Reader(with_options(file, storage_options)) as reader:
            saved = View(reader, ranks or current_ranks(), rank).of(target, selection)
            migrations = _restore(saved, target, reader.name, selection, settings)
    else:
        saved = selection.select(describe(file)) if selection else describe(file)
        migrations = _restore(saved, target, "the source", selection, settings)
    if steps is not None:
        steps += migrations


def _restore(
    saved: Node, target: Any, name: str, selection: Selection | None, settings: Settings
) -> list[MigrationStep]:
    plan = plan_restore(saved, target, name, selection or Selection(()), settings)
    plan.require_no_problems()
    if not isinstance(target, MutableMapping | list) and not _changes_in_place(plan, target):
        raise CheckpointError(
            f"a {type(target).__name__} cannot be changed in place; save and restore it inside a dict"
        )
    plan.run(target)
    return plan.migrations


def _changes_in_place(plan: Plan, target: Any) -> bool:
    new = plan.preview(plan.root, target)
    return new is target or (type(new) is type(target) and is_refillable(target))
