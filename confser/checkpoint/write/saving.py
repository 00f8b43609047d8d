"""Saves a tree. Every save comes through `dispatch`, which alone chooses how it is done."""

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

from confser.checkpoint.arrays.ranks import Alone, Ranks, current_ranks, require_same_topic
from confser.checkpoint.storage.locating import File, Location, locate, saving_to
from confser.checkpoint.storage.store import FolderStore
from confser.checkpoint.tree.collecting import collecting_later
from confser.checkpoint.tree.describing import Description
from confser.checkpoint.tree.kinds import is_spanned
from confser.checkpoint.tree.nodes import Node
from confser.checkpoint.write.admission import Admission, Guard, write_if_admitted
from confser.checkpoint.write.incremental import PackShard
from confser.checkpoint.write.outlines import content_digest
from confser.checkpoint.write.together import clear_shards, save_together
from confser.errors import CheckpointError
from confser.remote import StorageOptions, with_options

SAVING = "saving"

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
    """Save a tree to one checkpoint file.

    A path is replaced atomically and durably: whatever happens, it holds the whole old file or the whole new
    one. Missing folders are made. A file object is written at its position, and not atomically.

    Args:
        file: A path, an `s3://`, `gs://` or `az://` URL, or a file opened with `"wb"`.
        tree: Arrays, plain data, configs and objects such as models, nested in dicts, lists and tuples.
        metrics: Named numbers to keep with it, such as `{"loss": 0.1}`. Reading them later reads no array.
        ranks: The processes that all make this call, and save one checkpoint between them. By default the
            tree decides: all take part if it has sharded state or values that belong to one rank.
        storage_options: How to reach a URL's bucket, where the environment does not say.

    Raises:
        CheckpointError: The tree holds a value that cannot be saved, a metric is not a number, or the file
            cannot be written.

    Examples:
        >>> cs.save("run.h5", {"weights": np.ones(3), "step": 7}, metrics={"loss": 0.1})
        >>> cs.load("run.h5")
        {'weights': array([1., 1., 1.]), 'step': 7}
    """
    dispatch(locate_target(with_options(file, storage_options)), tree, unguarded(metrics), ranks)


@collecting_later()
def dispatch(
    location: Location,
    tree: Any,
    guard: Guard,
    ranks: Ranks | None,
    later: Later | None = None,
    step: int | None = None,
    check: Callable[[], None] = lambda: None,
    into_packs: PackShard | None = None,
) -> None:
    """Save with other ranks if they share the tree and the location, or else alone; now, or `later`.

    With a `step`, the location that counts is the folder, and ranks that share it must save the same step.
    The process that will commit calls `check` before it leaves anything for later.
    """
    current = current_ranks()
    try:
        description = Description(tree)
    except Exception as error:
        # The others would otherwise wait for this rank.
        if (others := ranks or (current if is_spanned(current, tree) else Alone())).size > 1:
            others.consult(SAVING, partial(_raise, error), list)
        raise
    is_shared = is_spanned(current, description.peers)
    group = ranks or description.ranks
    if group is None and (is_shared or current.private & description.adapters):
        group = current
    if group and group.size > 1 and _is_one_place(location, step, group, check if later else lambda: None):
        aside = group.aside()
        finish = partial(save_together, location, guard, aside or group, into_packs=into_packs)
        if later and aside:
            later(description.root, finish)
        else:
            finish(description.root)
        return
    if is_shared and not (description.spread and all(array.is_complete for array in description.spread)):
        raise CheckpointError(
            "other ranks hold parts of this tree, so all must save it together, to one path or folder"
        )
    is_whole = is_shared or (description.ranks or Alone()).size == 1
    root = description.root if is_whole else description.gathered()
    if group is None and current.size > 1 and isinstance(location.store, FolderStore):
        _require_no_rival(location, root, current)
    if later:
        check()
        later(root, partial(save_alone, location, guard))
    else:
        save_alone(location, guard, root)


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


def _is_one_place(location: Location, step: int | None, ranks: Ranks, check: Callable[[], None]) -> bool:
    """Whether all ranks save to the same; if not, each must have its own."""
    store, name = location

    def own() -> tuple[str | None, int | None]:
        return store.address(name if step is None else "") if isinstance(store, FolderStore) else None, step

    def answer(places: list[Any]) -> list[bool]:
        named = [address for address, _ in places if address is not None]
        is_one = len(named) == ranks.size and len(set(named)) == 1
        if len(set(named)) < len(named) and not is_one:
            raise CheckpointError(
                f"the ranks must save to one path, or each to its own, not to {sorted(set(named))[:20]}"
            )
        if is_one:
            require_same_topic([f"saving step {each}" for _, each in places], 0)
            check()
        return [is_one] * ranks.size

    return bool(ranks.consult(SAVING, own, answer))


def _require_no_rival(location: Location, root: Node, ranks: Ranks) -> None:
    """Ranks that each save by themselves to one file would leave only the last one's values."""
    assert isinstance(location.store, FolderStore)
    rival = ranks.first_claim(location.store.address(location.name), partial(content_digest, root))
    if rival is not None:
        raise CheckpointError(
            f"rank {rival} saves other values to {location}, so those of rank {ranks.rank} were not saved. "
            f"To keep each rank's, pass ranks={type(ranks).__name__}() on all; or else save on one rank only"
        )


def _raise(error: Exception) -> None:
    raise error
