"""The lock of a folder in a bucket: a small object that its holder keeps rewriting.

No service tells whether a process is alive. So a lock that has not been rewritten for a while is taken over,
and a holder makes sure that it still has it before each change. One that was only slow loses its save, and
harms no other.
"""

import errno
import itertools
import os
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, Self

from confser.remote import Url

if TYPE_CHECKING:
    from confser.remote.bucket import Version

LEASE_SECONDS = 15.0

_NAME = ".confser-lock"
_LOOK_AGAIN_SECONDS = 0.2
_MOST_REFUSALS = 25

# The tokens of locks that this process has let go of, but could not delete.
_abandoned: set[bytes] = set()


class _Holder(NamedTuple):
    token: bytes
    number: bytes
    version: "Version"
    modified: float


class Lease:
    def __init__(self, folder: Url) -> None:
        self._bucket, self._key = folder.bucket, (folder / _NAME).key
        self._token, self._writes = os.urandom(16).hex().encode(), itertools.count()
        self._version: Version | None = None
        self._written_at = 0.0, 0.0
        self._mutex, self._ending = threading.RLock(), threading.Event()

    def __enter__(self) -> Self:
        try:
            self._acquire()
        except BaseException:
            _abandoned.add(self._token)
            raise
        with suppress(RuntimeError):  # With no thread to be had, `confirm` alone renews it.
            threading.Thread(target=self._keep_alive, name="confser-lease", daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._ending.set()
        _abandoned.add(self._token)
        with suppress(OSError), self._mutex:
            self.confirm()
            self._version = None
            self._bucket.delete(self._key)
            _abandoned.discard(self._token)

    def confirm(self) -> None:
        """Raise unless nobody else can get the lock for most of `LEASE_SECONDS` from now."""
        with self._mutex:
            # The one clock may be set back, and the other stands still while the machine sleeps.
            while self._version and (
                max(time.time() - self._written_at[0], time.monotonic() - self._written_at[1])
                > LEASE_SECONDS / 5
            ):
                started = time.monotonic()
                self._write(self._version)
                if time.monotonic() - started < LEASE_SECONDS / 2:
                    break
            if self._version is None:
                raise OSError(errno.ENOLCK, "this save stalled, and another has taken over its folder")

    def _keep_alive(self) -> None:
        while not self._ending.wait(LEASE_SECONDS / 10):
            with suppress(OSError):
                self.confirm()

    def _acquire(self) -> None:
        ahead: float | None = None
        holder, refusals = self._write("absent"), 0
        while self._version is None:
            refusals = 0 if holder else refusals + 1
            if refusals > _MOST_REFUSALS:
                raise OSError(errno.ENOLCK, f"the service keeps refusing to make {_NAME}, but has none")
            if holder and ahead is None and holder.token not in _abandoned:
                ahead = self._clock_ahead()
            # The service's times are in whole seconds.
            if holder and (
                holder.token in _abandoned
                or time.monotonic() + (ahead or 0) - holder.modified > LEASE_SECONDS + 1
            ):
                holder = self._write(holder.version)
            else:
                time.sleep(_LOOK_AGAIN_SECONDS)
                holder = (holder and self._holder()) or self._write("absent")

    def _write(self, only_if: "Version | str") -> _Holder | None:
        """If that fails, the lock is not held, and this gives whose it is."""
        from confser.remote.bucket import ChangedError

        now, number = (time.time(), time.monotonic()), b"%d" % next(self._writes)
        try:
            self._version = self._bucket.put(self._key, self._token + b" " + number, only_if)
        except (FileExistsError, FileNotFoundError, ChangedError) as error:
            if isinstance(error, FileNotFoundError) and only_if == "absent":
                raise
            holder = self._holder()
            if holder is None or holder.token != self._token:
                self._version = None
                return holder
            # A try got through, and only its answer was lost.
            self._version = holder.version
            if holder.number != number:
                return self._write(holder.version)
        self._written_at = now
        return None

    def _holder(self) -> _Holder | None:
        with suppress(FileNotFoundError):
            stored, content = self._bucket.start_of(self._key, 100)
            token, _, number = bytes(content).partition(b" ")
            return _Holder(token, number, stored.version, stored.modified)
        return None

    def _clock_ahead(self) -> float:
        """How far the service's clock is ahead of the monotonic one. No two machines' need agree."""
        key = f"{self._key}-{self._token.decode()}"
        self._bucket.put(key, b"clock")
        now = time.monotonic()
        stored = self._bucket.start_of(key, 1)[0]
        with suppress(OSError):
            self._bucket.delete(key)
        return stored.modified - now
