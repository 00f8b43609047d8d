"""Locks that die with their process, and how far they reach."""

import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

import xxhash

if sys.platform != "win32":
    import fcntl

_ON_ONE_MACHINE = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay"}
_OPTION_FOR_SHARED_LOCKS = {"nfs": "local_lock=none", "nfs4": "local_lock=none", "lustre": "flock"}

_folder_locks: set[int] = set()


@contextmanager
def holding_lock(descriptor: int) -> Iterator[None]:
    locked = _lock(descriptor, wait=True)
    try:
        yield
    finally:
        if locked:  # Closing is not enough: a child forked meanwhile shares the descriptor.
            fcntl.flock(descriptor, fcntl.LOCK_UN)


@contextmanager
def holding_folder(descriptor: int) -> Iterator[None]:
    """A child that is forked meanwhile does not keep the folder locked if its parent is killed."""
    _folder_locks.add(descriptor)
    try:
        with holding_lock(descriptor):
            yield
    finally:
        _folder_locks.discard(descriptor)


def shuts_out(folder: Path, descriptor: int) -> bool:
    """Whether a lock that is held on a folder stops everyone. On a network, only those on files may."""
    return _mount_of(*_place(folder))[0] in _ON_ONE_MACHINE and not _lock(descriptor, wait=False)


def delete_if_unlocked(path: Path) -> None:
    with open(path, "r+b") as file, open(path, "r+b") as again:
        # Some file systems grant every lock, and then getting one proves nothing.
        if _lock(file.fileno(), wait=False) and not _lock(again.fileno(), wait=False):
            os.unlink(path)


def lock_scope(folder: Path) -> str:
    """The same text in processes that see each other's locks here; empty if all that reach the folder do."""
    path, device = _place(folder)
    kind, options = _mount_of(path, device)
    if kind in _ON_ONE_MACHINE or _OPTION_FOR_SHARED_LOCKS.get(kind) in options:
        return ""
    # Containers on one machine share its kernel, and so its locks, whatever their host names.
    machine = _system_file("/proc/sys/kernel/random/boot_id") or platform.node()
    return xxhash.xxh3_64_hexdigest(os.fsencode(f"{machine} {device}"))


def _place(folder: Path) -> tuple[str, int]:
    return os.path.realpath(folder), folder.stat().st_dev


@lru_cache
def _mount_of(folder: str, device: int) -> tuple[str, list[str]]:
    """The kind of file system and its options, where the system tells. A new mount has a new `device`."""
    found: tuple[str, list[str]] = "", []
    depth = 0
    for line in _system_file("/proc/self/mountinfo").split("\n")[:-1]:
        fields = line.split(" ")
        point = Path(re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), fields[4]))
        if len(point.parts) >= depth and Path(folder).is_relative_to(point):
            found, depth = (fields[-3], fields[-1].split(",")), len(point.parts)
    return found


def _system_file(path: str) -> str:
    with suppress(OSError):
        return os.fsdecode(Path(path).read_bytes())
    return ""


def _lock(descriptor: int, wait: bool) -> bool:
    """False if another process holds the lock, or the file system has none."""
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _let_go_of_folders() -> None:
    while _folder_locks:
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), _folder_locks.pop(), inheritable=False)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_let_go_of_folders)
