"""What, besides the run itself, decides the bits of matrix products, `exp` and `cos`."""

import os
import platform
import threading
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController


@cache
def _blas_libraries() -> list[Any]:
    libraries = ThreadpoolController().select(user_api="blas").lib_controllers
    # scipy, for one, brings a BLAS of its own.
    return [library for library in libraries if "numpy" in library.filepath] or list(libraries)


@cache
def environment() -> dict[str, str]:
    """Two machines that agree in this give the same bits."""
    blas = [library.info() for library in _blas_libraries()]
    return {
        "numpy": np.__version__,
        "blas": ", ".join(
            f"{b['internal_api']} {b['version']} {b.get('architecture', '')}".strip() for b in blas
        ),
        "libc": " ".join(platform.libc_ver()).strip() or platform.system(),
        "cpu": " ".join([platform.machine(), *np.show_config("dicts")["SIMD Extensions"].get("found", [])]),
    }


class _BlasUsers:
    """The thread count belongs to the process, so runs that want different counts take turns."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.free = threading.Condition(self.lock)
        self.holders = self.waiting = self.count = 0
        self.undo: list[tuple[Any, int]] = []


_users = _BlasUsers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_users.__init__)  # type: ignore[misc]


def usual_blas_threads() -> int:
    """The count that BLAS has when no run is computing."""
    with _users.lock:
        counts = {library: library.get_num_threads() for library in _blas_libraries()} | dict(_users.undo)
    return max(counts.values(), default=1)


class BlasThreads:
    """Within this block, BLAS uses `count` threads."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __enter__(self) -> None:
        with _users.lock:
            while _users.holders and _users.count != self._count:
                _users.waiting += 1
                _users.free.wait()
                _users.waiting -= 1
            # Asked on every entry, since under OpenMP each thread has a count of its own.
            for library in _blas_libraries():
                if (count := library.get_num_threads()) != self._count:
                    library.set_num_threads(self._count)
                    if not _users.holders:
                        _users.undo.append((library, count))
            _users.count = self._count
            _users.holders += 1

    def __exit__(self, *exception: object) -> None:
        with _users.lock:
            _users.holders -= 1
            while _users.undo and not _users.holders:
                library, count = _users.undo.pop()
                library.set_num_threads(count)
            if _users.waiting:
                _users.free.notify_all()
