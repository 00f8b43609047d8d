"""Opens whatever holds a checkpoint: a file, or a folder of them."""

from typing import cast

from confser.checkpoint.folder.checkpoints import Checkpoints
from confser.checkpoint.read.parts import CheckpointFile
from confser.checkpoint.storage.locating import File, FilePath, is_folder
from confser.remote import StorageOptions, with_options


def open(
    source: File, *, rank: int | None = None, storage_options: StorageOptions | None = None
) -> CheckpointFile:
    """Open a checkpoint to read parts of it: `file["model/head.weight"]`, `file.array("embedding")[:10]`.

    `source` is a path, a URL, a binary file object, or a folder, of which it takes the latest sound
    checkpoint. `rank` and `storage_options` are as for `load`.
    """
    source = with_options(source, storage_options)
    if not is_folder(source):
        return CheckpointFile(source, rank)
    return Checkpoints(cast(FilePath, source)).read_latest(
        lambda path: CheckpointFile(path, rank).holding_shards()
    )
