"""An object in a bucket as a binary file, to read or to write."""

import errno
import io
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import Full, Queue
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from confser.remote.bucket import Bucket

_FIRST_BYTES = 64 << 10
_REQUEST_BYTES = 16 << 20
# S3 and Google take up to 10,000 parts of 5 MiB to 5 GiB. Azure takes more.
_PART_BYTES = 8 << 20
_PLANNED_PARTS = 9000
_PARTS_AT_ONCE = 5
_PIECE_BYTES = 2 << 20


class ObjectFile(io.RawIOBase):
    """One version of an object. A read fails once it has been replaced."""

    def __init__(self, bucket: "Bucket", key: str, name: str) -> None:
        self._bucket, self._key, self.name, self._position = bucket, key, name, 0
        try:
            self._stored, self._start = bucket.start_of(key, _FIRST_BYTES)
        except OSError as error:
            error.filename = name
            raise
        self.size = self._stored.size

    def fetch(self, start: int, stop: int) -> memoryview:
        """Any thread may call this."""
        if stop <= len(self._start):
            return self._start[start:stop]
        return self._bucket.read(self._key, self._stored.version, start, stop)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self.size)[whence]) < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self._next(len(buffer))
        memoryview(buffer).cast("B")[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._next(self.size), b""))

    def _next(self, most: int) -> memoryview:
        start = self._position
        stop = min(start + min(most, _REQUEST_BYTES), self.size)
        if start < len(self._start):
            stop = min(stop, len(self._start))
        data = self.fetch(start, stop) if start < stop else memoryview(b"")
        self._position += len(data)
        return data


class _AbortedError(Exception):
    pass


class NewObject(io.RawIOBase):
    """Nobody sees it before `commit`. A small one goes in one request, and a large one in parts meanwhile."""

    def __init__(self, bucket: "Bucket", key: str, size: int) -> None:
        """`size` is about how large it will be, or 0."""
        self._bucket, self._key = bucket, key
        # Of an unknown size, it may grow to 320 GiB.
        self._part_bytes = max(_PART_BYTES, -(-size // _PLANNED_PARTS)) if size else 4 * _PART_BYTES
        self._held: list[bytes] = []
        self._written = 0
        self._pieces: Queue[bytes | None] = Queue(2)
        self._sender: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._aborted = False

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._written

    def write(self, data: Any) -> int:
        view = memoryview(data)
        view = view.cast("B") if view.nbytes else memoryview(b"")
        for start in range(0, len(view), _PIECE_BYTES):
            # obstore keeps the very buffer that it is given.
            self._held.append(piece := bytes(view[start : start + _PIECE_BYTES]))
            self._written += len(piece)
            if self._written > _PART_BYTES:
                self._send_held()
        return len(view)

    def commit(self, replace: bool, check: Callable[[], None]) -> None:
        """`check` may still refuse it. Without `replace`, a taken name is a `FileExistsError`."""
        # obstore completes an upload in parts unconditionally. In a folder, the lease closes that gap.
        if self._sender and not replace and self._bucket.head(self._key):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
        check()
        if self._sender is None:
            self._bucket.put(self._key, b"".join(self._held), None if replace else "absent")
            return
        self._hand_over(None)
        self._sender.join()
        if self._failure:
            raise self._failure

    def close(self) -> None:
        """Abort what was not committed."""
        self._aborted = True
        if self._sender and self._sender.is_alive():
            with suppress(Full):
                self._pieces.put_nowait(b"")
            self._sender.join()
        self._held.clear()
        super().close()

    def _send_held(self) -> None:
        if self._sender is None:
            # obstore pulls the bytes, while they are pushed here, perhaps out of another of its calls.
            self._sender = threading.Thread(target=self._send, name="confser-upload", daemon=True)
            self._sender.start()
        while self._held:
            self._hand_over(self._held.pop(0))

    def _hand_over(self, piece: bytes | None) -> None:
        while not self._failure:
            with suppress(Full):
                return self._pieces.put(piece, timeout=0.1)
        raise self._failure

    def _send(self) -> None:
        try:
            self._bucket.put_in_parts(self._key, self._taken(), self._part_bytes, _PARTS_AT_ONCE)
        except BaseException as error:
            self._failure = error

    def _taken(self) -> Iterator[bytes]:
        while (piece := self._pieces.get()) is not None:
            if self._aborted:
                raise _AbortedError
            yield piece
