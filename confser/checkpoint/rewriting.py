"""Reads a checkpoint for writing again as one file, with every rank's values and all else as it was."""

from confser.checkpoint.layout import Content, lay_out
from confser.checkpoint.loading import Builder, changes_state, read_arrays, read_config
from confser.checkpoint.nodes import Node, describe, map_arrays, place, walk
from confser.checkpoint.packing import pack
from confser.checkpoint.reader import File, open_reader
from confser.checkpoint.writing import write
from confser.errors import CheckpointError
from confser.serial import to_dict


def consolidate(source: File, target: File) -> None:
    """Write a checkpoint and its shards as the one file that a single process would have saved."""
    write(target, reread(source))


def reread(file: File, *, migrate: bool = False) -> Content:
    """With `migrate`, configs and state are brought up to date; otherwise no class is needed."""
    with open_reader(file) as reader:
        reader.verify_structure()
        manifest = reader.manifest
        root = manifest.seen_by(None)
        read_array = read_arrays(reader, root)
    if migrate:
        _migrate(root, Builder(read_array, reader.name, None), reader.name)
    map_arrays(root, read_array)
    varying = manifest.shards.varying if manifest.shards and not migrate else None
    return lay_out(root, manifest.metrics, varying=varying)


def _migrate(root: Node, builder: Builder, name: str) -> None:
    updated: dict[Node, Node] = {}
    for path, node in walk(root, slices=False):
        if node.kind in ("config", "object"):
            config, steps = read_config(node, path, name, None)
            if node.kind == "config" or not changes_state(steps):
                updated[node] = Node(node.kind, pack(to_dict(config)), node.children)
            elif any(each.kind == "ranks" for _, each in walk(node, slices=False)):
                raise CheckpointError(
                    f"{name}: {place(path)} differs from rank to rank, so only a load can migrate it"
                )
            else:
                # State migrations are written for the live values that a load gives them.
                updated[node] = describe(builder.build(node, path))
    for node, new in updated.items():
        node.value, node.children = new.value, new.children
