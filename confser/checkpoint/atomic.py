"""Replaces a file so that a crash at any moment leaves the whole old one or the whole new one."""

import errno
import os
import re
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from confser.errors import CheckpointError

if sys.platform != "win32":
    import fcntl

_TEMPORARY = re.compile(r"\.confser-[0-9a-f]{16}\.tmp")
_SLOW_TO_DELETE_BYTES = 2 << 20


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """An unbuffered file that durably takes the place of `path`, if the block ends without an error."""
    path = Path(os.path.realpath(path))
    old = path.stat() if path.exists() else None
    if old and not stat.S_ISREG(old.st_mode):
        raise CheckpointError(f"{path} exists and is not a regular file")
    make_folder(path.parent)
    _clear_leftovers(path.parent)
    with ExitStack() as cleanup:
        temporary, file = _create_temporary(path.parent, cleanup)
        if old:
            with suppress(OSError):  # Some file systems have no permissions.
                temporary.chmod(stat.S_IMODE(old.st_mode))
        yield file
        _sync(file.fileno())
        if sys.platform == "win32":  # It renames no open file.
            file.close()
        with freeing_later(path):
            os.replace(temporary, path)
            cleanup.close()
            sync_folder(path.parent)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def sync_folder(folder: Path) -> None:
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
def locking(folder: Path) -> Iterator[None]:
    """Keep other writers out. The system drops the lock if the process dies."""
    if sys.platform == "win32":
        yield
        return
    with _descriptor(folder) as descriptor, _holding_lock(descriptor):
        yield


@contextmanager
def freeing_later(path: Path) -> Iterator[None]:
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


def _create_temporary(folder: Path, cleanup: ExitStack) -> tuple[Path, IO[bytes]]:
    while True:
        temporary = folder / f".confser-{os.urandom(8).hex()}.tmp"
        cleanup.callback(temporary.unlink, missing_ok=True)
        file = cleanup.enter_context(temporary.open("xb", buffering=0))
        # The lock marks the file as in use. Until it is held, another writer may take it for a leftover.
        cleanup.enter_context(_holding_lock(file.fileno()))
        if temporary.exists():
            return temporary, file


def _clear_leftovers(folder: Path) -> None:
    for name in filter(_TEMPORARY.fullmatch, os.listdir(folder)):
        with suppress(OSError), open(folder / name, "r+b") as file:
            if _lock(file.fileno(), wait=False):
                os.unlink(folder / name)


@contextmanager
def _holding_lock(descriptor: int) -> Iterator[None]:
    locked = _lock(descriptor, wait=True)
    try:
        yield
    finally:
        if locked:  # Closing is not enough: a child forked meanwhile shares the descriptor.
            fcntl.flock(descriptor, fcntl.LOCK_UN)


def _lock(descriptor: int, wait: bool) -> bool:
    """False if another process holds the lock, or the file system has none."""
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


@contextmanager
def _descriptor(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
