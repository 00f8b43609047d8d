"""Writes a checkpoint again as one file, with every rank's values and all else as it was."""

from collections.abc import Callable

from confser.checkpoint.read.reader import Reader
from confser.checkpoint.storage.locating import File
from confser.checkpoint.storage.packing import pack
from confser.checkpoint.tree.building import Builder, changes_state, loaded, read_config
from confser.checkpoint.tree.describing import describe
from confser.checkpoint.tree.nodes import (
    ConfigNode,
    ListNode,
    Node,
    ObjectNode,
    PerRank,
    by_path,
    children_of,
    place,
    rebuilt,
)
from confser.checkpoint.write.saving import locate_target, save_alone, unguarded
from confser.errors import CheckpointError
from confser.remote import StorageOptions, with_options
from confser.serial import to_dict


def consolidate(source: File, target: File, *, storage_options: StorageOptions | None = None) -> None:
    """Write a checkpoint and its shards as the one file that a single process would have saved."""
    source, target = with_options(source, storage_options), with_options(target, storage_options)
    with Reader(source) as reader:
        save_alone(
            locate_target(target), unguarded(reader.manifest.metrics, reader.manifest.modes), reader.root
        )


def migrate(file: File, before_writing: Callable[[], object] = lambda: None) -> None:
    """Bring the configs and the state in a file up to date. Only state that changes is held in memory."""
    with Reader(file) as reader:
        root = _migrated(reader)
        reader.verify_contents()
        before_writing()
        save_alone(locate_target(file), unguarded(reader.manifest.metrics, reader.manifest.modes), root)


def _migrated(reader: Reader) -> Node:
    paths = {node: path for path, node in by_path(reader.root, ConfigNode | ObjectNode, slices=False).items()}
    current: dict[Node, bytes] = {}
    changing: dict[Node, str] = {}
    for node, path in paths.items():
        config, steps = read_config(node.packed, path, reader.name, None)
        current[node] = pack(to_dict(config))
        if isinstance(node, ObjectNode) and changes_state(steps):
            if by_path(node, PerRank, slices=False):
                raise CheckpointError(
                    f"{reader.name}: {place(path)} differs from rank to rank, so only a load can migrate it"
                )
            changing[node] = path
    # State migrations are written for the live values that a load gives them.
    objects = ListNode(dict(enumerate(changing)))
    builder = Builder(loaded(objects), reader.name, None)
    live = describe([builder.build(node, path) for node, path in changing.items()])
    replacements = dict(zip(changing, children_of(live).values(), strict=True))
    for node, packed in current.items():
        node.packed = packed  # type: ignore[union-attr]
    return rebuilt(reader.root, replacements.get)
