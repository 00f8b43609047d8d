"""The other files that hold blocks of a checkpoint: what shards and packs have in common, and packs."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Generic, TypeVar

import numpy as np

from confser.checkpoint.arrays.memory import (
    Column,
    Space,
)
from confser.checkpoint.arrays.strided import Strided
from confser.checkpoint.format.header import (
    DamageError,
    ForeignFileError,
)
from confser.checkpoint.format.manifest import PACKS_FOLDER, pack_name
from confser.checkpoint.read.verifying import AbsentError, VerifiedFile
from confser.checkpoint.storage.limits import allow_open_files
from confser.checkpoint.storage.locating import Location
from confser.checkpoint.storage.store import FolderStore
from confser.errors import CheckpointError

F = TypeVar("F", bound=VerifiedFile)
NamingArrays = Callable[[str, Callable[[Strided], bool]], DamageError]
"""Makes an error of a message, with the paths of the arrays that have a piece which the test says is hit."""


class Companion(Space, Generic[F]):
    """A file that has blocks of a checkpoint. It is opened when it is first needed."""

    def __init__(self, main: Location, identity: bytes, count: int) -> None:
        """It is one of `count` such files."""
        self._main, self.identity, self._count = main, identity, count
        self._reader: F | None = None
        self._lock = threading.Lock()
        self._closed = False

    @abstractmethod
    def location(self) -> Location: ...

    @abstractmethod
    def _new_reader(self) -> F: ...

    @abstractmethod
    def _unusable(self, problem: str | None) -> DamageError:
        """With no `problem`, it is missing."""

    def require(self, starts: Column, sizes: Column) -> None:
        with self.reading() as reader:
            reader.require(starts, sizes)

    def verify(self, starts: Column, sizes: Column) -> None:
        with self.reading() as reader:
            reader.verify(starts, sizes)

    def copy(self, starts: Column, sizes: Column, targets: Column) -> None:
        with self.reading() as reader:
            reader.copy(starts, sizes, targets)

    def copy_to_new(self, starts: Column, sizes: Column, targets: Column) -> None:
        with self.reading() as reader:
            reader.copy_to_new(starts, sizes, targets)

    def close(self) -> None:
        self._closed = True
        if self._reader:
            self._reader.close()

    def reading(self) -> AbstractContextManager[F]:
        return nullcontext(self.reader())

    def reader(self) -> F:
        with self._lock:
            if self._reader is None:
                self._reader = self._open()
            return self._reader

    def _folder(self, kind: str) -> FolderStore:
        if not isinstance(self._main.store, FolderStore):
            raise CheckpointError(
                f"{self._main} has {kind}, which are found from its path; pass that instead of a file object"
            )
        return self._main.store

    def _open(self) -> F:
        if self._closed:
            raise CheckpointError(f"{self._main} is closed; read it inside the `with` block")
        allow_open_files(self._count)
        try:
            reader = self._new_reader()
        except AbsentError:
            raise self._unusable(None) from None
        except ForeignFileError:
            raise self._unusable("is no checkpoint") from None
        if reader.identity != self.identity:
            reader.close()
            raise self._unusable("is of another rank or another checkpoint")
        return reader


class Pack(Companion[VerifiedFile]):
    """Its blocks have no names, so its damage is told as that of the checkpoint that is read."""

    def __init__(
        self, main: Location, identity: bytes, count: int = 1, naming_arrays: NamingArrays | None = None
    ) -> None:
        super().__init__(main, identity, count)
        self._naming_arrays = naming_arrays

    def location(self) -> Location:
        return Location(
            self._folder("packs").neighbour(self._main.name, PACKS_FOLDER), pack_name(self.identity)
        )

    @contextmanager
    def reading(self) -> Iterator[VerifiedFile]:
        try:
            yield self.reader()
        except DamageError as error:
            if self._naming_arrays is None:
                raise
            pack, chunks = self._reader, None if error.chunks is None else np.unique(error.chunks)
            raise self._naming_arrays(
                f"{self._main} is damaged: {error}",
                lambda piece: (
                    piece.space is self and (not pack or chunks is None or pack.hits(chunks, piece))
                ),
            ) from None

    def _new_reader(self) -> VerifiedFile:
        return VerifiedFile(self.location())

    def _unusable(self, problem: str | None) -> DamageError:
        advice = (
            "is missing; copy its whole folder, or make it one file there, with confser.consolidate or "
            "`confser convert`"
        )
        return DamageError(f"it was saved incrementally, and its pack {self.location()} {problem or advice}")
