"""From what a caller names to the store that holds it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

from confser.checkpoint.storage.buckets import BucketStore
from confser.checkpoint.storage.local import LocalStore
from confser.checkpoint.storage.store import FolderStore, Store
from confser.checkpoint.storage.streams import StreamStore
from confser.errors import CheckpointError
from confser.remote.url import as_url

FilePath = str | os.PathLike[str]
File = FilePath | IO[bytes]


class Location(NamedTuple):
    store: Store
    name: str

    def __str__(self) -> str:
        return self.store.label(self.name)


def locate(file: File | Location) -> Location:
    if isinstance(file, Location):
        return file
    if isinstance(file, str | os.PathLike):
        if url := as_url(file):
            if not url.name:
                raise CheckpointError(f"{url} is a bucket; name a file in it, or use confser.Checkpoints")
            return Location(BucketStore(url.parent), url.name)
        folder, name = os.path.split(os.fsdecode(file))
        return Location(LocalStore(folder), name)
    return Location(StreamStore(file), "")


def locate_folder(folder: FilePath) -> FolderStore:
    url = as_url(folder)
    return BucketStore(url) if url else LocalStore(os.fsdecode(folder), spares_links=True)


def is_folder(file: File) -> bool:
    if not isinstance(file, str | os.PathLike):
        return False
    try:
        return url.is_dir() if (url := as_url(file)) else os.path.isdir(file)
    except OSError as error:
        raise CheckpointError(f"cannot read {file}: {error.strerror or error}") from error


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
    store, name = locate(path)
    with saving_to(path), store.create(name, 0) as upload:
        with upload.as_file() as file:
            yield file
        upload.commit(name)
