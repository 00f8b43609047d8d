"""Opens whatever holds a checkpoint: a file, or a folder of them."""

from typing import cast

from confser.checkpoint.folder.checkpoints import Checkpoints
from confser.checkpoint.read.parts import CheckpointFile
from confser.checkpoint.storage.locating import File, FilePath, is_folder


def open(source: File, *, rank: int | None = None) -> CheckpointFile:
    """Open a checkpoint to read parts of it: `file["model/head.weight"]`, `file.array("embedding")[:10]`.

    `source` is a path, a binary file object, or a folder, of which it takes the latest sound checkpoint.
    `rank` is as for `load`.
    """
    if not is_folder(source):
        return CheckpointFile(source, rank)
    return Checkpoints(cast(FilePath, source)).read_latest(
        lambda path: CheckpointFile(path, rank).holding_shards()
    )
