"""A folder on a disk. A crash at any moment leaves the whole old file or the whole new one."""

import ctypes
import errno
import os
import re
import shutil
import stat
import sys
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO

from confser.checkpoint.storage.locks import (
    delete_if_unlocked,
    holding_folder,
    holding_lock,
    lock_scope,
    shuts_out,
)
from confser.checkpoint.storage.store import Download, FolderStore, Status, Upload
from confser.checkpoint.storage.streams import SeekingDownload
from confser.errors import CheckpointError
from confser.threads import offer, usable_cores

if sys.platform != "win32":
    import fcntl

_TEMPORARY = re.compile(r"\.confser-[0-9a-f]{16}([0-9a-f]*)\.tmp")  # Chance, then the scope of its lock.
_SLOW_TO_DELETE_BYTES = 2 << 20
_MAX_THREADS = 4
_SYNC_FILE_RANGE_WRITE = 2


class LocalStore(FolderStore):
    # Small enough to stay in the processor's cache between being moved and being hashed.
    read_bytes = 2 << 20
    write_bytes = 2 << 20
    writes_in_order = False

    def __init__(self, folder: str, *, spares_links: bool = False) -> None:
        """With `spares_links` a link counts as read-only, since its file may be another run's."""
        self._shown, self._spares_links = folder, spares_links
        # The working directory may change while a file is open, or is saved in the background.
        self._folder = folder if os.path.isabs(folder) else os.path.join(os.getcwd(), folder)
        self._listed: list[str] | None = None
        self.parallelism = min(usable_cores(), _MAX_THREADS)

    def label(self, name: str) -> str:
        return os.path.join(self._shown, name)

    def address(self, name: str) -> str:
        return os.path.realpath(os.path.join(self._folder, name))

    def open(self, name: str) -> Download:
        path = os.path.join(self._folder, name)
        if os.path.isdir(path):
            raise CheckpointError(
                f"{self.label(name)} is a folder; confser.Checkpoints finds the latest file in one"
            )
        return _FileDownload(open(path, "rb", buffering=0))

    def create(self, name: str, size: int) -> "FileUpload":
        _make_folder(Path(self._folder))  # By the name that was given, whose links are not yet resolved.
        status = self.status(name)
        if status and not status.is_file and os.path.exists(self.address(name)):
            raise CheckpointError(f"{self.label(name)} exists and is not a regular file")
        if status and status.read_only:
            raise CheckpointError(f"{self.label(name)} is read-only, so it is not replaced")
        path, listed, self._listed = Path(self.address(name)), self._listed, None
        # A large folder takes longer to list again than a small file does to save.
        _clear_leftovers(path.parent, listed if os.fspath(path.parent) == self.address("") else None)
        return FileUpload(self, path, size)

    def names(self) -> list[str]:
        try:
            self._listed = os.listdir(self._folder)
            return self._listed
        except FileNotFoundError:
            _require_reachable(Path(self._folder))
            return []

    def status(self, name: str) -> Status | None:
        path = os.path.join(self._folder, name)
        try:
            found = os.stat(path)
        except FileNotFoundError:
            return Status(0, None, False, False, 0) if os.path.islink(path) else None
        version = found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
        read_only = not found.st_mode & 0o222 or (self._spares_links and os.path.islink(path))
        return Status(found.st_size, version, stat.S_ISREG(found.st_mode), read_only, found.st_mtime)

    def delete(self, names: Iterable[str]) -> None:
        if paths := [Path(self._folder, name) for name in names]:
            for path in paths:
                with _freeing_later(path):
                    path.unlink(missing_ok=True)
            _sync_folder(Path(self._folder))

    def copy(self, name: str, to: FolderStore, new_name: str) -> None:
        source, target = self.address(name), Path(to.address(new_name))
        _make_folder(target.parent)
        try:
            os.link(source, target)  # No file is ever changed in place, so they can share their bytes.
            _sync_folder(target.parent)
        except OSError:
            with open(source, "rb") as file, FileUpload(self, target, 0) as upload:
                with upload.as_file() as copy:
                    shutil.copyfileobj(file, copy)
                upload.commit(str(target))

    def beside(self, name: str, suffix: str) -> FolderStore:
        return LocalStore(self.address(name) + suffix)

    def neighbour(self, name: str, folder: str) -> FolderStore:
        return LocalStore(os.path.join(os.path.dirname(self.address(name)), folder))

    def tidy(self) -> None:
        with suppress(OSError):
            _clear_leftovers(Path(self._folder))
            os.rmdir(self._folder)

    @contextmanager
    def locked(self) -> Iterator[bool]:
        folder = Path(self._folder)
        _make_folder(folder)
        if sys.platform == "win32":
            yield False
            return
        with _descriptor(folder) as descriptor, holding_folder(descriptor):
            with _descriptor(folder) as again:
                sure = shuts_out(folder, again)
            yield sure


class _FileDownload(SeekingDownload):
    def close(self) -> None:
        self._file.close()

    def _read_some(self, offset: int, buffer: memoryview) -> int:
        if hasattr(os, "preadv"):  # Threads then need no lock and no copy.
            return os.preadv(self._file.fileno(), [buffer], offset)
        return super()._read_some(offset, buffer)


class FileUpload(Upload):
    """A temporary file in the folder of the one that it will replace."""

    def __init__(self, store: LocalStore, path: Path, size: int) -> None:
        self._store, self._lock = store, threading.Lock()
        with ExitStack() as cleanup:
            self._temporary, self.file = _create_temporary(path.parent, cleanup)
            with suppress(OSError):  # There may be no old file, or no permissions.
                self._temporary.chmod(stat.S_IMODE(path.stat().st_mode))
            if sys.platform == "linux" and size > store.write_bytes:
                # Not posix_fallocate, which writes every block where the file system cannot reserve them.
                # If it fails for want of room, so will the writes.
                _libc().fallocate(self.file.fileno(), 0, ctypes.c_int64(0), ctypes.c_int64(size))
            self._flusher = cleanup.enter_context(ThreadPoolExecutor(1, "confser-flush"))
            self._flush: Future[int] | None = None
            self._cleanup = cleanup.pop_all()

    def write(self, offset: int, data: memoryview) -> None:
        done = 0
        while done < len(data):
            done += self._write_some(offset + done, data[done:])
        is_queued = self._flush and not (self._flush.running() or self._flush.done())
        if sys.platform == "linux" and done > self._store.write_bytes // 2 and not is_queued:
            # The disk starts now, so that the final fsync has little left to wait for. The call waits while
            # the disk is busy, and meanwhile the writer can build the file's HDF5 structure.
            everything = self.file.fileno(), ctypes.c_int64(0), ctypes.c_int64(0), _SYNC_FILE_RANGE_WRITE
            self._flush = offer(self._flusher, _libc().sync_file_range, *everything)

    def commit(self, name: str, *, replace: bool = True) -> None:
        path = Path(self._store.address(name))
        _sync(self.file.fileno())
        if sys.platform == "win32":  # It renames no open file.
            self.file.close()
        with _freeing_later(path):
            (os.replace if replace else _place_if_absent)(self._temporary, path)
            self._cleanup.close()
            _sync_folder(path.parent)

    def as_file(self) -> IO[bytes]:
        return open(self.file.fileno(), "wb", closefd=False)

    def abort(self) -> None:
        self._cleanup.close()

    def _write_some(self, offset: int, data: memoryview) -> int:
        if hasattr(os, "pwrite"):
            return os.pwrite(self.file.fileno(), data, offset)
        with self._lock:
            self.file.seek(offset)
            return self.file.write(data)


def _place_if_absent(temporary: Path, path: Path) -> None:
    try:
        os.link(temporary, path)
    except OSError:
        # The name is taken, or the file system has no hard links and so no atomic way to tell.
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST)) from None
        os.replace(temporary, path)


def _require_reachable(folder: Path) -> None:
    """A folder behind a link that leads nowhere is not one that has yet to be made."""
    for place in folder, *folder.parents:
        if place.is_symlink() and not place.exists():
            cause = f"{place} is a link to {place.readlink()}, which is not there; is its volume mounted?"
            raise OSError(errno.ENOENT, cause)


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _require_reachable(folder)
        if folder.exists() and not folder.is_dir():
            raise NotADirectoryError(errno.ENOTDIR, f"{folder} is not a folder")
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    if sys.platform != "win32":
        with _descriptor(folder) as descriptor:
            try:
                _sync(descriptor)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot.
                    raise


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There, fsync leaves the data in the drive's own cache.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


@contextmanager
def _freeing_later(path: Path) -> Iterator[None]:
    """Around the removal of a large file: leave the slow freeing of its pages to another thread."""
    held = None
    with suppress(OSError):
        if sys.platform != "win32" and path.stat().st_size > _SLOW_TO_DELETE_BYTES:
            held = os.open(path, os.O_RDONLY)
    try:
        yield
    finally:
        if held is not None:
            try:
                threading.Thread(target=os.close, args=(held,), name="confser-free").start()
            except RuntimeError:
                os.close(held)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _create_temporary(folder: Path, cleanup: ExitStack) -> tuple[Path, IO[bytes]]:
    while True:
        temporary = folder / f".confser-{os.urandom(8).hex()}{lock_scope(folder)}.tmp"
        cleanup.callback(temporary.unlink, missing_ok=True)
        file = cleanup.enter_context(temporary.open("xb", buffering=0))
        # The lock marks the file as in use. Until it is held, another writer may take it for a leftover.
        cleanup.enter_context(holding_lock(file.fileno()))
        if temporary.exists():
            return temporary, file


def _clear_leftovers(folder: Path, names: list[str] | None = None) -> None:
    """A free lock shows that the writer is dead only if this process would see that writer's lock."""
    for name in [name for name in names or os.listdir(folder) if name[0] == "."]:
        if (match := _TEMPORARY.fullmatch(name)) and match[1] == lock_scope(folder):
            with suppress(OSError):
                delete_if_unlocked(folder / name)


@contextmanager
def _descriptor(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
