"""A binary file object as a store of one file."""

import io
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import IO

from confser.checkpoint.storage.store import Download, Store, Upload
from confser.errors import CheckpointError


class StreamStore(Store):
    """It is read from its start and written at its position."""

    read_bytes = write_bytes = 4 << 20
    parallelism = 1
    writes_in_order = True

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def label(self, name: str) -> str:
        return str(getattr(self._file, "name", "the file object"))

    def open(self, name: str) -> Download:
        file = self._file
        if isinstance(file, io.TextIOBase) or not hasattr(file, "read"):
            raise CheckpointError(f"expected a path or a file opened with 'rb', not {type(file).__name__}")
        if getattr(file, "closed", False):
            raise CheckpointError(f"cannot read {self.label(name)}: it is closed")
        return SeekingDownload(file if file.seekable() else io.BytesIO(file.read()))

    def create(self, name: str, size: int) -> Upload:
        file = self._file
        if isinstance(file, io.TextIOBase) or not hasattr(file, "write"):
            raise CheckpointError(
                f"save needs a path or a file opened with 'wb' first, not {type(file).__name__}"
            )
        if isinstance(file, io.IOBase) and (file.closed or not file.writable()):
            raise CheckpointError(
                "save needs a file opened with 'wb', but this one is closed or only for reading"
            )
        return _StreamUpload(file)


class SeekingDownload(Download):
    """Leaves the file open, since it is the caller's."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._lock = threading.Lock()
        file.seek(0, os.SEEK_END)
        self.size = file.tell()

    def read(self, ranges: Iterable[tuple[int, memoryview]], *, again: bool = False) -> None:
        for offset, buffer in ranges:
            while buffer:
                if not (count := self._read_some(offset, buffer)):
                    raise EOFError(f"the file ends at byte {offset:,}")
                offset, buffer = offset + count, buffer[count:]

    def close(self) -> None:
        pass

    def _read_some(self, offset: int, buffer: memoryview) -> int:
        with self._lock:
            self._file.seek(offset)
            data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class _StreamUpload(Upload):
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, offset: int, data: memoryview) -> None:
        # The file may keep what it is given, and the caller's buffer is used again.
        remaining = memoryview(bytes(data))
        while remaining:
            count = self._file.write(remaining)
            # From a raw file None means that it took nothing. Other writers often just return no count.
            if count is None and not isinstance(self._file, io.RawIOBase):
                return
            if not count:
                raise BlockingIOError("the file takes no more bytes now; open it in blocking mode")
            remaining = remaining[count:]

    def commit(self, name: str, *, replace: bool = True) -> None:
        if hasattr(self._file, "flush"):
            self._file.flush()
        with suppress(AttributeError, OSError):  # Pipes and compressors cannot, and hold nothing older.
            self._file.truncate()

    def abort(self) -> None:
        pass
