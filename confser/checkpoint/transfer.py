"""Moves bytes between memory and a file, on a few threads."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import IO, Any, NamedTuple, TypeVar

BATCH_BYTES = 4 << 20
_BATCH_PIECES = 500  # With the gaps between them, below every system's limit on the buffers of one call.
_MAX_THREADS = 4
_SHARED_JOB_BYTES = 32 << 10  # Over smaller jobs, threads would only queue for the interpreter.
_SYNC_FILE_RANGE_WRITE = 2

Job = TypeVar("Job")


class Piece(NamedTuple):
    """A run of bytes in a file. `chunk` numbers its digest, if it has one of its own."""

    offset: int
    size: int
    memory: Any
    chunk: int | None = None


def batch(pieces: Iterable[Piece], gap: int = 0) -> list[list[Piece]]:
    """Group pieces that lie at most `gap` bytes apart, so that one system call moves each group."""
    batches: list[list[Piece]] = []
    end = limit = -1
    for piece in sorted(pieces, key=lambda piece: piece.offset):
        follows = end <= piece.offset <= end + gap and piece.offset + piece.size <= limit
        if not follows or len(batches[-1]) == _BATCH_PIECES:
            batches.append([])
            limit = piece.offset + BATCH_BYTES
        batches[-1].append(piece)
        end = piece.offset + piece.size
    return batches


def run_on_threads(work: Callable[[Job], object], jobs: Sequence[Job], total_bytes: int) -> None:
    """Do the jobs, about in order. Nothing is still running when this returns or raises."""
    remaining = list(reversed(jobs))
    errors: list[BaseException] = []

    def serve() -> None:
        try:
            while not errors:
                try:
                    job = remaining.pop()
                except IndexError:
                    return
                work(job)
        except BaseException as error:
            errors.append(error)

    # No pool: it would not survive a fork, and takes no work while the interpreter waits for a last save.
    helpers = []
    for _ in range(_count_threads(len(jobs), total_bytes) - 1):
        with suppress(RuntimeError):
            helper = threading.Thread(target=serve, name="confser-io")
            helper.start()
            helpers.append(helper)
    serve()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]


def _count_threads(jobs: int, total_bytes: int) -> int:
    if total_bytes < max(BATCH_BYTES, jobs * _SHARED_JOB_BYTES):
        return 1
    return min(usable_cores(), _MAX_THREADS, jobs)


def usable_cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class RandomAccess:
    """Reads and writes at given offsets of any seekable binary file, from several threads."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._lock = threading.Lock()

    def size(self) -> int:
        self._file.seek(0, os.SEEK_END)
        return self._file.tell()

    def read(self, offset: int, buffers: Sequence[memoryview]) -> None:
        """Fill the buffers, or raise EOFError."""
        _repeat(self._read_some, offset, buffers)

    def write(self, offset: int, buffers: Sequence[memoryview]) -> None:
        _repeat(self._write_some, offset, buffers)

    def reserve(self, size: int) -> None:
        """Say how large the file will be, where that makes writing it faster."""

    def _read_some(self, offset: int, buffers: Sequence[memoryview]) -> int:
        with self._lock:
            self._file.seek(offset)
            data = self._file.read(min(len(buffers[0]), BATCH_BYTES))
        buffers[0][: len(data)] = data
        return len(data)

    def _write_some(self, offset: int, buffers: Sequence[memoryview]) -> int:
        with self._lock:
            self._file.seek(offset)
            return self._file.write(buffers[0])


class _Positional(RandomAccess):
    """For a real file, whose threads then need no lock and no copies."""

    def reserve(self, size: int) -> None:
        if sys.platform == "linux" and size > BATCH_BYTES:
            # Not posix_fallocate, which writes every block where the file system cannot reserve them.
            # If it fails for want of room, so will the writes.
            _libc().fallocate(self._file.fileno(), 0, ctypes.c_int64(0), ctypes.c_int64(size))

    def _read_some(self, offset: int, buffers: Sequence[memoryview]) -> int:
        return os.preadv(self._file.fileno(), buffers, offset)

    def _write_some(self, offset: int, buffers: Sequence[memoryview]) -> int:
        count = os.pwritev(self._file.fileno(), buffers, offset)
        if sys.platform == "linux":
            # The disk starts now, so that the final fsync has little left to wait for.
            span = ctypes.c_int64(offset), ctypes.c_int64(count)
            _libc().sync_file_range(self._file.fileno(), *span, _SYNC_FILE_RANGE_WRITE)
        return count


def direct_access(file: IO[bytes]) -> RandomAccess:
    """The fastest access to an unbuffered file on disk."""
    return _Positional(file) if hasattr(os, "preadv") else RandomAccess(file)


def write_all(file: IO[bytes], buffers: Sequence[memoryview]) -> None:
    """Write at the file's position. A raw file or a socket may take less than it is given."""

    def write_some(_: int, remaining: Sequence[memoryview]) -> int:
        count = file.write(remaining[0])
        return len(remaining[0]) if count is None else count

    _repeat(write_some, 0, buffers)


def _repeat(
    move: Callable[[int, Sequence[memoryview]], int], offset: int, buffers: Sequence[memoryview]
) -> None:
    """Call `move` until it has moved all the bytes; it may stop short anywhere."""
    end = offset + sum(map(len, buffers))
    while offset < end:
        count = move(offset, buffers)
        if not count:
            raise EOFError(f"the file ends at byte {offset:,}")
        offset += count
        if offset < end:
            done = 0
            while count >= len(buffers[done]):
                count -= len(buffers[done])
                done += 1
            buffers = [buffers[done][count:], *buffers[done + 1 :]]


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
