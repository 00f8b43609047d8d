"""Loads a checkpoint into objects that already exist: all of it, or nothing."""

import os
from collections.abc import Iterable, MutableMapping
from typing import Any

from confser.checkpoint.arrays.ranks import Ranks, current_ranks
from confser.checkpoint.read.loading import tree_for
from confser.checkpoint.read.matching import plan_restore
from confser.checkpoint.read.reader import Reader
from confser.checkpoint.storage.locating import Location
from confser.checkpoint.tree.describing import describe
from confser.checkpoint.tree.nodes import Node
from confser.checkpoint.tree.selection import Selection
from confser.errors import CheckpointError, CheckpointMismatchError
from confser.serial import MigrationStep


def restore(
    file: Any,
    target: Any,
    *,
    only: str | Iterable[str] | None = None,
    steps: list[MigrationStep] | None = None,
    ranks: Ranks | None = None,
    rank: int | None = None,
) -> None:
    """Fill the arrays and objects of `target` in place, and replace its plain data, such as a step count.

    `file` is a path, a binary file object, or a tree in memory, whose values are copied. It must match the
    target in keys, shapes, dtypes and blueprints, or with `only` in what those patterns select. If it does
    not, or is damaged, the target is left as it was.

    Where the ranks that saved it had their own values, each of as many `ranks` gets its own, unless `rank`
    says whose to take. By default `ranks` is the group that this process belongs to.
    """
    selection = None if only is None else Selection(only)
    if (
        isinstance(file, str | os.PathLike | Location)
        or hasattr(type(file), "read")
        or hasattr(file, "readinto")
    ):
        with Reader(file) as reader:
            saved = tree_for(reader, selection, ranks or current_ranks(), rank)
            migrations = restore_nodes(saved, target, reader.name, selection)
    else:
        saved = selection.select(describe(file)) if selection else describe(file)
        migrations = restore_nodes(saved, target, "the source", selection)
    if steps is not None:
        steps += migrations


def restore_nodes(saved: Node, target: Any, name: str, selection: Selection | None) -> list[MigrationStep]:
    plan = plan_restore(saved, target, name, selection or Selection(()))
    if plan.problems:
        lines = "".join(f"\n  {problem}" for problem in plan.problems)
        raise CheckpointMismatchError(f"{name} does not fit the target, which is unchanged:{lines}")
    if not isinstance(target, MutableMapping | list) and plan.preview(plan.root, target) is not target:
        raise CheckpointError(
            f"a {type(target).__name__} cannot be changed in place; save and restore it inside a dict"
        )
    plan.fill(name)
    plan.apply(plan.root, target)
    return plan.migrations
