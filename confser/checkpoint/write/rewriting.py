"""Writes a checkpoint again as one file, with every rank's values and all else as it was."""

from collections.abc import Callable

from confser.checkpoint.edit.migrating import Migrator, module_versions
from confser.checkpoint.edit.objects import require_no_loose_state
from confser.checkpoint.edit.versions import BY_NAME, UNTAGGED
from confser.checkpoint.read.reader import Reader
from confser.checkpoint.read.views import own_view
from confser.checkpoint.storage.locating import File
from confser.checkpoint.storage.packing import pack
from confser.checkpoint.tree.building import Builder, changes_state, loaded, unpack_config
from confser.checkpoint.tree.describing import describe
from confser.checkpoint.tree.nodes import (
    ConfigNode,
    ListNode,
    Node,
    ObjectNode,
    PerRank,
    by_path,
    children_of,
    join,
    place,
    rebuilt,
)
from confser.checkpoint.write.saving import locate_target, save_alone, unguarded
from confser.errors import CheckpointError
from confser.remote import StorageOptions, with_options
from confser.serial import MigrationStep, to_dict


def consolidate(source: File, target: File, *, storage_options: StorageOptions | None = None) -> None:
    """Write a checkpoint that has shards or packs as one file, which needs no other.

    Its metrics and the values of all its ranks are kept. Nothing is migrated, and no class is needed.

    Args:
        source: The path or URL of the checkpoint.
        target: A path, a URL, or a file opened with `"wb"`.
        storage_options: How to reach the bucket of either URL, where the environment does not say.

    Raises:
        CorruptCheckpointError: The source is damaged, or lacks a shard or a pack.
        CheckpointError: The source is missing, or the target cannot be written.

    Examples:
        >>> step = cs.Checkpoints("runs/a", incremental=True).save(1, {"w": np.ones(2)})
        >>> cs.consolidate(step, "alone.h5")
        >>> cs.load("alone.h5")
        {'w': array([1., 1.])}
    """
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


def due_weights_migrations(file: File) -> list[MigrationStep]:
    """Those that `migrate` would run. It refuses a file with a module whose class the program lacks."""
    with Reader(file) as reader:
        require_no_loose_state(reader.root, reader.name)
        steps = []
        for tag, version in sorted(module_versions(own_view(reader.root, 0))):
            if tag not in BY_NAME and not tag.startswith(UNTAGGED):
                raise CheckpointError(
                    f"{reader.name}: no class has the tag {tag!r}; import the module that has it"
                )
            if (known := BY_NAME.get(tag)) and version > known.version:
                raise CheckpointError(
                    f"{reader.name}: {tag} is version {version} there, and {known.version} here"
                )
            steps += (
                [MigrationStep("", known.tag, at, at + 1, None, True) for at in range(version, known.version)]
                if known
                else []
            )
        return steps


def _with_modules_migrated(reader: Reader) -> Node:
    if reader.ranks:
        trial = Migrator(reader.name)
        trial(own_view(reader.root, 0))
        for own in by_path(reader.root, PerRank, slices=False):
            for path in trial.changed:
                if f"{own}/".startswith(join(path, "")) or f"{path}/".startswith(join(own, "")):
                    raise _per_rank(reader, own)
        if not trial.steps:
            return reader.root
    return Migrator(reader.name)(reader.root)


def _per_rank(reader: Reader, path: str) -> CheckpointError:
    return CheckpointError(
        f"{reader.name}: {place(path)} differs from rank to rank, so only a load can migrate it"
    )


def _migrated(reader: Reader) -> Node:
    require_no_loose_state(reader.root, reader.name)
    for path, node in by_path(reader.root, ObjectNode, slices=False).items():
        if by_path(node, PerRank, slices=False) and changes_state(
            unpack_config(node.packed, path, reader.name, None)[1]
        ):
            raise _per_rank(reader, path)
    root = _with_modules_migrated(reader)
    paths = {node: path for path, node in by_path(root, ConfigNode | ObjectNode, slices=False).items()}
    current: dict[Node, bytes] = {}
    changing: dict[Node, str] = {}
    for node, path in paths.items():
        config, steps = unpack_config(node.packed, path, reader.name, None)
        current[node] = pack(to_dict(config))
        if isinstance(node, ObjectNode) and changes_state(steps):
            changing[node] = path
    # State migrations are written for the live values that a load gives them.
    objects = ListNode(dict(enumerate(changing)))
    builder = Builder(loaded(objects), reader.name, None)
    live = describe([builder.build(node, path) for node, path in changing.items()])
    replacements = dict(zip(changing, children_of(live).values(), strict=True))
    for node, packed in current.items():
        node.packed = packed  # type: ignore[union-attr]
    return rebuilt(root, replacements.get)
