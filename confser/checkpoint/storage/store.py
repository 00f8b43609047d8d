"""The interface to wherever checkpoints lie. Its methods report failures as `OSError`."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import IO, NamedTuple, Self


class Status(NamedTuple):
    size: int
    version: Hashable
    """Changes whenever the content may have."""
    is_file: bool
    read_only: bool
    modified: float
    """When its content was written, in seconds by the store's own clock."""


class Download(ABC):
    """One version of a file, open for reading from several threads."""

    size: int

    @abstractmethod
    def read(self, ranges: Iterable[tuple[int, memoryview]], *, again: bool = False) -> None:
        """Fill each buffer from its offset, or raise `EOFError`. The ranges lie close together.

        With `again`, they will soon be read once more.
        """

    @abstractmethod
    def close(self) -> None: ...


class Upload(ABC):
    """A new file that nobody sees before `commit`. Leaving its `with` block without one aborts it."""

    @abstractmethod
    def write(self, offset: int, data: memoryview) -> None: ...

    @abstractmethod
    def commit(self, name: str, *, replace: bool = True) -> None:
        """Make the file durable under this name. Without `replace`, a taken name is a `FileExistsError`."""

    @abstractmethod
    def abort(self) -> None:
        """Drop what was not committed."""

    def as_file(self) -> AbstractContextManager[IO[bytes]]:
        """For a writer that wants a file object, in place of `write`."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.abort()


class Store(ABC):
    """A folder of named files."""

    read_bytes: int
    """The size of a request that it serves best."""
    write_bytes: int
    parallelism: int
    """How many requests are worth making at once."""
    writes_in_order: bool
    """Whether an upload must be written from its first byte to its last, by one thread."""
    is_remote = False
    """Whether each request takes a round trip, and each byte costs a download."""

    @abstractmethod
    def label(self, name: str) -> str:
        """What a message calls a file."""

    @abstractmethod
    def open(self, name: str) -> Download: ...

    @abstractmethod
    def create(self, name: str, size: int) -> Upload:
        """Begin a file of at least this size. Unless it `writes_in_order`, `commit` may give another name."""


class FolderStore(Store):
    """A store that, unlike a file object, has other files beside the one."""

    @abstractmethod
    def address(self, name: str) -> str:
        """The same text in every process that means this file."""

    @abstractmethod
    def names(self) -> list[str]:
        """Of all its entries; none if the folder has yet to be made, but an error if it is out of reach."""

    @abstractmethod
    def status(self, name: str) -> Status | None:
        """None if there is no such entry."""

    def listed_statuses(self) -> Mapping[str, Status | None]:
        """All its `names`, with the status of each if a listing tells it, as that of a remote store does."""
        return dict.fromkeys(self.names())

    def statuses_of(self, names: Collection[str]) -> dict[str, Status | None]:
        """In one listing, where each would take a request."""
        status_of = self.listed_statuses().get if self.is_remote and len(names) > 1 else self.status
        return {name: status_of(name) for name in names}

    @abstractmethod
    def delete(self, names: Iterable[str]) -> None:
        """Durably. A name that is gone already is no error."""

    @abstractmethod
    def copy(self, name: str, to: "FolderStore", new_name: str) -> None:
        """Durably and whole, to this folder or one `beside` it. A file that has the new name gives way."""

    @abstractmethod
    def beside(self, name: str, suffix: str) -> "FolderStore":
        """The folder that belongs to a file, and is named after it."""

    @abstractmethod
    def neighbour(self, name: str, folder: str) -> "FolderStore":
        """A folder that lies beside a file, wherever a link has led to that."""

    @abstractmethod
    def tidy(self) -> None:
        """Drop the uploads of writers that are surely dead, and the folder itself if it is then empty."""

    @abstractmethod
    def locked(self) -> AbstractContextManager[bool]:
        """Keep other writers out, and say whether that is sure of all.

        No lock outlives its process for long.
        """
