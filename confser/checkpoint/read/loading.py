"""Loads a checkpoint into new objects."""

from collections.abc import Collection, Iterable
from typing import Any

from confser.checkpoint.arrays.copying import Transfer, load_arrays
from confser.checkpoint.arrays.ranks import Ranks, current_ranks
from confser.checkpoint.arrays.sharded import ShardedViews
from confser.checkpoint.edit.migrating import Migrator
from confser.checkpoint.read.reader import Reader
from confser.checkpoint.read.restoring import restore
from confser.checkpoint.read.views import tree_for
from confser.checkpoint.storage.locating import File
from confser.checkpoint.tree.building import Builder, RawBuilder, changes_state, loaded, unpack_config
from confser.checkpoint.tree.collecting import collecting_later
from confser.checkpoint.tree.compare import same_type
from confser.checkpoint.tree.nodes import (
    Flat,
    Leaf,
    ObjectNode,
    arrays_in,
    by_path,
    rebuilt,
)
from confser.checkpoint.tree.selection import Selection
from confser.errors import CheckpointError
from confser.remote import StorageOptions, with_options
from confser.serial import MigrationStep


@collecting_later()
def load(
    file: File,
    *,
    only: str | Iterable[str] | None = None,
    raw: bool = False,
    steps: list[MigrationStep] | None = None,
    rank: int | None = None,
    storage_options: StorageOptions | None = None,
) -> Any:
    """Read a checkpoint into new objects, verifying every byte that it reads.

    Configs and `Stateful` objects come back as such, migrated to their current versions. A model or an
    optimizer comes back as its state, unless it is a [versioned][confser.checkpoint.versioned] module that
    was built from one registered config. To fill objects that you have built, use
    [`restore`][confser.checkpoint.restore].

    Args:
        file: A path, a URL, or a file opened with `"rb"`, which is read from its start.
        only: Read just the paths that match this pattern, or any of several, such as `"ema/*"`. Patterns
            follow `fnmatch`, and `*` also crosses slashes. A list or an object that is selected only in part
            comes as a dict of what was stored.
        raw: Need no class, and run no migration. Configs then stay dicts, and a `Stateful` is its state, with
            its config under `"@blueprint"`.
        steps: A list, to which a `MigrationStep` is appended for each migration that ran.
        rank: Whose values to take, where the ranks that saved the file had their own. By default a rank gets
            its own, and a lone process those of rank 0. With `raw` the default is all of them, under
            `"@rank0"` and so on.
        storage_options: How to reach a URL's bucket, where the environment does not say.

    Returns:
        The tree that was saved.

    Raises:
        CorruptCheckpointError: The file is damaged.
        CheckpointError: The file is missing or is no checkpoint, or a pattern matches nothing.
        ConfigError: A config has an unknown tag, or cannot be migrated.

    Examples:
        >>> cs.save("run.h5", {"model": {"w": np.ones(2), "b": np.zeros(1)}, "step": 7})
        >>> cs.load("run.h5")["step"]
        7
        >>> cs.load("run.h5", only="model/w")
        {'model': {'w': array([1., 1.])}}
    """
    with Reader(with_options(file, storage_options)) as reader:
        if not raw:
            selection = Migrator(reader.name, steps=[] if steps is None else steps).selecting(only)
            root = tree_for(reader, selection, current_ranks(), rank)
        elif rank is None:
            root = reader.root if only is None else Selection(only).select(reader.root)
        else:
            root = tree_for(reader, None if only is None else Selection(only), current_ranks(), rank)
        values = loaded(root)
    return (RawBuilder(values) if raw else Builder(values, reader.name, steps, restore)).build(root, "")


def load_sharded(file: File, ranks: Ranks, paths: Collection[str]) -> Any:
    """Like `load`, but the flat buffers at `paths` are given to their object's `build` as `ShardedViews`.

    Only the ranges that it makes them hold are read. State that needs a migration comes whole instead.
    """
    with Reader(file) as reader:
        root = tree_for(reader, None, ranks, None)
        objects = by_path(root, ObjectNode, slices=False).items()
        migrating = any(
            changes_state(unpack_config(node.packed, at, reader.name, None)[1]) for at, node in objects
        )
        flats = by_path(root, Flat, slices=False).items()
        sharded = {
            node: ShardedViews(node.table, ranks) for at, node in flats if at in paths and not migrating
        }
        whole = arrays_in(rebuilt(root, lambda node: Leaf(None) if node in sharded else None))
        values = dict(zip(whole, load_arrays(whole), strict=True))
        tree = Builder(values | sharded, reader.name, None).build(root, "")
        pairs = [
            (node.buffers[key], buffer)
            for node, views in sharded.items()
            for key, buffer in views.buffers(own=False).items()
        ]
        if not all(same_type(*pair) for pair in pairs):
            raise CheckpointError(
                f"{reader.name} has another byte order; load and save it on one process first"
            )
        Transfer(pairs).run()
    return tree
