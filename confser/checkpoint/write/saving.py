"""Saves a tree. Every save comes through `dispatch`, which alone chooses how it is done."""

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

from confser.checkpoint.arrays.ranks import Ranks, current_ranks
from confser.checkpoint.storage.locating import File, Location, locate, saving_to
from confser.checkpoint.storage.store import FolderStore, Store
from confser.checkpoint.tree.describing import Description
from confser.checkpoint.tree.nodes import Node
from confser.checkpoint.write.admission import Admission, Guard, write_if_admitted
from confser.checkpoint.write.together import SAVING, clear_shards, save_together
from confser.errors import CheckpointError
from confser.remote import StorageOptions, with_options

Later = Callable[[Node, Callable[[Node], None]], None]
"""Takes a tree, and calls the function with a copy of it on another thread."""


def save(
    file: File,
    tree: Any,
    *,
    metrics: Mapping[str, float] | None = None,
    ranks: Ranks | None = None,
    storage_options: StorageOptions | None = None,
) -> None:
    """Save a tree of arrays, plain data, configs and stateful objects to a path, a URL or a binary file.

    A path is replaced atomically and durably: whatever happens, it holds the whole old or the whole new file.
    `ranks` all make this call, and save one checkpoint between them. By default they are those that the
    tree is spread over, if it has sharded state or values that are private to a rank.
    `storage_options` say how to reach a URL's bucket, where the environment does not.
    """
    dispatch(locate_target(with_options(file, storage_options)), tree, unguarded(metrics), ranks)


def dispatch(
    location: Location,
    tree: Any,
    guard: Guard,
    ranks: Ranks | None,
    later: Later | None = None,
    step: int | None = None,
) -> None:
    """Save with other ranks if they share the tree and the location; or else alone, now or `later`.

    With a `step`, the location that counts is the folder, and ranks that share it must save the same step.
    """
    description = Description(tree)
    if ranks is None:
        current = current_ranks()
        private = current if current.private & description.adapters else None
        ranks = description.ranks or private
    if (
        ranks is not None
        and ranks.size > 1
        and _is_shared(location.store, location.name if step is None else "", ranks)
    ):
        if step is not None:
            ranks.share(f"saving step {step}")
        save_together(location, description, guard, ranks)
    elif later:
        later(description.gathered(), partial(save_alone, location, guard))
    else:
        save_alone(location, guard, description.gathered())


def save_alone(location: Location, guard: Guard, root: Node) -> None:
    with saving_to(location), guard() as admit:
        if write_if_admitted(location, admit, root):
            clear_shards(location)


def unguarded(metrics: Mapping[str, Any] | None, modes: Mapping[str, str] | None = None) -> Guard:
    admission = Admission(check_metrics(metrics), modes or {})
    return lambda: nullcontext(lambda root: admission)


def locate_target(file: File) -> Location:
    if isinstance(file, str) and not os.path.basename(file):
        raise CheckpointError(
            f"save needs a file's name, not {file!r}; confser.Checkpoints saves into a folder"
        )
    return locate(file)


def check_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    if not isinstance(metrics, Mapping | None):
        raise CheckpointError(f"metrics are named numbers, such as {{'loss': 0.1}}, not {metrics!r}")
    checked = {}
    for name, value in (metrics or {}).items():
        try:
            if not isinstance(name, str) or isinstance(value, str | bytes):
                raise TypeError
            # `float` of a tensor that needs a gradient warns.
            checked[name] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            raise CheckpointError(f"a metric is a name and one number, but {name!r} is {value!r}") from None
    return checked


def _is_shared(store: Store, name: str, ranks: Ranks) -> bool:
    addresses = ranks.share(SAVING, store.address(name) if isinstance(store, FolderStore) else None)
    named = [address for address in addresses if address is not None]
    if len(named) == ranks.size and len(set(named)) == 1:
        return True
    if len(set(named)) < len(named):
        raise CheckpointError(
            f"the ranks must save to one path, or each to its own, not to {sorted(set(named))}"
        )
    return False
