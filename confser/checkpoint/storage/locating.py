"""From what a caller names to the store that holds it."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

from confser.checkpoint.storage.local import LocalStore
from confser.checkpoint.storage.store import FolderStore, Store
from confser.checkpoint.storage.streams import StreamStore
from confser.errors import CheckpointError

FilePath = str | os.PathLike[str]
File = FilePath | IO[bytes]

# `Path` leaves one slash of the two. A single letter is a drive.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://|(s3a?|gc?s|az|abfss?|hdfs|https?):/")


class Location(NamedTuple):
    store: Store
    name: str

    def __str__(self) -> str:
        return self.store.label(self.name)


def locate(file: File | Location) -> Location:
    if isinstance(file, Location):
        return file
    if isinstance(file, str | os.PathLike):
        folder, name = os.path.split(_local(file))
        return Location(LocalStore(folder), name)
    return Location(StreamStore(file), "")


def locate_folder(folder: FilePath) -> FolderStore:
    return LocalStore(_local(folder), spares_links=True)


def is_folder(file: File) -> bool:
    return isinstance(file, str | os.PathLike) and os.path.isdir(_local(file))


@contextmanager
def saving_to(file: object) -> Iterator[None]:
    """Names the file in a failure of its store."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot save {file}: {error.strerror or error}") from error


@contextmanager
def replacing(path: FilePath) -> Iterator[IO[bytes]]:
    """A file that durably takes the place of `path`, if the block ends without an error."""
    folder, name = os.path.split(_local(path))
    with saving_to(path), LocalStore(folder).create(name, 0) as upload:
        with open(upload.file.fileno(), "wb", closefd=False) as file:
            yield file
        upload.commit(name)


def _local(path: FilePath) -> str:
    text = os.fsdecode(path)
    if url := _URL.match(text):
        # The rest of a URL may hold a password.
        raise CheckpointError(
            f"{url[1] or url[2]}:// is a URL, and confser reads and writes only local paths"
        )
    return text
