"""A folder in object storage. An object appears whole or not at all, so nothing is written aside."""

import errno
import shutil
import threading
from bisect import bisect_right, insort
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, cast

from confser.checkpoint.storage.lease import Lease
from confser.checkpoint.storage.store import Download, FolderStore, Status, Upload
from confser.errors import CheckpointError
from confser.remote import Url
from confser.remote.files import NewObject, ObjectFile

if TYPE_CHECKING:
    from confser.remote.bucket import Stored

KEPT_BYTES = 512 << 20
"""How much of a checkpoint a restore holds in memory between verifying it and filling the target."""

# S3 copies at most 5 GiB in one request, which must also end before its timeout.
_COPIED_BYTES = 1 << 30
_SMALL_BYTES = 1 << 20


@dataclass
class _Family:
    """What a folder has in common with those beside its files."""

    lease: Lease | None = None
    bucket_exists: bool = False
    kept_bytes: int = 0
    mutex: threading.RLock = field(default_factory=threading.RLock)

    def confirm(self) -> None:
        if self.lease:
            self.lease.confirm()


class BucketStore(FolderStore):
    read_bytes = 4 << 20
    write_bytes = 2 << 20
    parallelism = 8
    writes_in_order = True
    is_remote = True

    def __init__(self, folder: Url, family: _Family | None = None) -> None:
        self._folder, self._family = folder, family or _Family()
        self._bucket, self._is_outermost = folder.bucket, family is None

    def label(self, name: str) -> str:
        return self._folder / name

    def address(self, name: str) -> str:
        return str(self._folder / name)

    def open(self, name: str) -> Download:
        try:
            return _ObjectDownload(self._file(name), self._family)
        except FileNotFoundError:
            if self._bucket.has_below(self._key(name)):
                raise CheckpointError(
                    f"{self.label(name)} is a folder; confser.Checkpoints finds the latest file in one"
                ) from None
        # A gateway in an outage says "not found" too. That listing has shown that the service answers.
        return _ObjectDownload(self._file(name), self._family)

    def create(self, name: str, size: int) -> "ObjectUpload":
        self._require_bucket()
        return ObjectUpload(NewObject(self._bucket, self._key(name), size), self._family)

    def names(self) -> list[str]:
        return list(self.listed_statuses())

    def listed_statuses(self) -> Mapping[str, Status]:
        listed = self._bucket.list(self._folder.key)
        if not listed and self._is_outermost:
            self._require_folder()
            listed = self._bucket.list(self._folder.key)
        self._family.bucket_exists = True
        return {name: _status(stored) for name, stored in listed.items()}

    def status(self, name: str) -> Status | None:
        stored = self._bucket.head(self._key(name))
        return stored and _status(stored)

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            self._family.confirm()
            self._bucket.delete(self._key(name))

    def copy(self, name: str, to: FolderStore, new_name: str) -> None:
        assert isinstance(to, BucketStore)
        source = self._file(name)
        if source.size <= _COPIED_BYTES:
            self._family.confirm()
            self._bucket.copy(self._key(name), to._key(new_name))
            return
        with to.create(new_name, source.size) as upload:
            shutil.copyfileobj(source, upload.file, 4 * self.read_bytes)
            upload.commit(new_name)

    def beside(self, name: str, suffix: str) -> FolderStore:
        return BucketStore(self._folder / (name + suffix), self._family)

    def neighbour(self, name: str, folder: str) -> FolderStore:
        return self.beside(folder, "")

    def tidy(self) -> None:
        pass  # A folder goes with its last object, and obstore cannot list unfinished uploads.

    @contextmanager
    def locked(self) -> Iterator[bool]:
        self._require_bucket()
        with Lease(self._folder) as lease:
            try:
                self._family.lease = lease
                yield True
            finally:
                self._family.lease = None

    def _key(self, name: str) -> str:
        return (self._folder / name).key

    def _file(self, name: str) -> ObjectFile:
        return ObjectFile(self._bucket, self._key(name), self.label(name))

    def _require_folder(self) -> None:
        """obstore takes any page that comes with status 200, such as a gateway's, for an empty listing."""
        with suppress(FileNotFoundError, PermissionError):
            self._bucket.start_of(self._key(".confser"), 1)
        # A role may have no rights but to what lies below the folder.
        with suppress(PermissionError):
            if self._folder.key and (found := self._bucket.head(self._folder.key)) and found.size:
                raise NotADirectoryError(errno.ENOTDIR, "it is a file, and no folder")

    def _require_bucket(self) -> None:
        """Some servers would make a bucket with a misspelt name."""
        if not self._family.bucket_exists:
            # A role that may only write is told nothing, and has no right to make one either.
            with suppress(PermissionError):
                self._bucket.has_below(self._key(".confser"))
            self._family.bucket_exists = True


def _status(stored: "Stored | None") -> Status:
    if stored is None:
        return Status(0, None, False, False, 0)
    # A listing and a header give the same in other forms.
    return Status(stored.size, (stored.version.e_tag or "").strip('"'), True, False, int(stored.modified))


class _ObjectDownload(Download):
    def __init__(self, file: ObjectFile, family: _Family) -> None:
        self._file, self._family, self.size = file, family, file.size
        self._kept: list[tuple[int, memoryview]] = []
        # Small arrays that are read one by one lie in the same chunk.
        self._last = 0, memoryview(b"")

    def read(self, ranges: Iterable[tuple[int, memoryview]], *, again: bool = False) -> None:
        missing = [rest for offset, buffer in ranges if (rest := self._from_memory(offset, buffer))]
        if not missing:
            return
        start, stop = min(at for at, _ in missing), max(at + len(buffer) for at, buffer in missing)
        if stop > self.size:
            raise EOFError(f"the file ends at byte {self.size:,}")
        data = self._file.fetch(start, stop)
        for offset, buffer in missing:
            buffer[:] = data[offset - start : offset - start + len(buffer)]
        with self._family.mutex:
            if again and self._family.kept_bytes + len(data) <= KEPT_BYTES:
                self._family.kept_bytes += len(data)
                insort(self._kept, (start, data), key=_start)
            elif len(data) <= _SMALL_BYTES:
                self._last = start, data

    def close(self) -> None:
        with self._family.mutex:
            self._family.kept_bytes -= sum(len(data) for _, data in self._kept)
            self._kept = []

    def _from_memory(self, offset: int, buffer: memoryview) -> tuple[int, memoryview] | None:
        """What is left to fetch."""
        while buffer:
            with self._family.mutex:
                at = bisect_right(self._kept, offset, key=_start)
                near = [*self._kept[max(at - 1, 0) : at], self._last]
            holding = [data[offset - start :] for start, data in near if start <= offset < start + len(data)]
            if not holding:
                return offset, buffer
            count = min(len(holding[0]), len(buffer))
            buffer[:count] = holding[0][:count]
            offset, buffer = offset + count, buffer[count:]
        return None


def _start(kept: tuple[int, memoryview]) -> int:
    return kept[0]


class ObjectUpload(Upload):
    def __init__(self, file: NewObject, family: _Family) -> None:
        self.file, self._family = file, family

    def write(self, offset: int, data: memoryview) -> None:
        assert offset == self.file.tell() or not data
        self.file.write(data)

    def commit(self, name: str, *, replace: bool = True) -> None:
        self.file.commit(replace, self._family.confirm)

    def as_file(self) -> AbstractContextManager[IO[bytes]]:
        return nullcontext(cast(IO[bytes], self.file))

    def abort(self) -> None:
        self.file.close()
