"""Opens whatever holds a checkpoint: a file, or a folder of them."""

from typing import cast

from confser.checkpoint.folder.checkpoints import Checkpoints
from confser.checkpoint.read.parts import CheckpointFile
from confser.checkpoint.storage.locating import File, FilePath, is_folder
from confser.remote import StorageOptions, with_options


def open(
    source: File, *, rank: int | None = None, storage_options: StorageOptions | None = None
) -> CheckpointFile:
    """Open a checkpoint to read parts of it, without reading the rest.

    Args:
        source: A path, a URL, a file opened with `"rb"`, or a folder, whose latest sound checkpoint is taken.
        rank: Whose values to take, as for [`load`][confser.checkpoint.load].
        storage_options: How to reach a URL's bucket, where the environment does not say.

    Returns:
        The open file. Use it in a `with` block, or close it.

    Raises:
        CorruptCheckpointError: The file's index is damaged. Damage to an array shows when that is read.
        CheckpointError: The file is missing or is no checkpoint, or the folder holds none.

    Examples:
        >>> cs.save("run.h5", {"model": {"table": np.arange(1000)}, "step": 7})
        >>> with cs.open("run.h5") as file:
        ...     file["step"], file.array("model/table")[10:13]
        (7, array([10, 11, 12]))
    """
    source = with_options(source, storage_options)
    if not is_folder(source):
        return CheckpointFile(source, rank)
    return Checkpoints(cast(FilePath, source)).read_latest(
        lambda path: CheckpointFile(path, rank).holding_shards()
    )
