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


class _Gate:
    """The thread count belongs to the process, so runs that want different counts take turns."""

    def __init__(self) -> None:
        self.turn = threading.Condition()
        self.holders = 0
        self.count = 0
        self.before: list[int] = []


_gate = _Gate()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_gate.__init__)  # type: ignore[misc]


def usual_blas_threads() -> int:
    """The count that BLAS has when no run is computing."""
    with _gate.turn:
        counts = _gate.before if _gate.holders else [library.num_threads for library in _blas_libraries()]
        return max(counts, default=1)


class BlasThreads:
    """Within this block, BLAS uses `count` threads."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __enter__(self) -> None:
        with _gate.turn:
            while _gate.holders and _gate.count != self._count:
                _gate.turn.wait()
            current = [library.num_threads for library in _blas_libraries()]
            if not _gate.holders:
                _gate.count, _gate.before = self._count, current
            _gate.holders += 1
            # Set on every entry, since under OpenMP each thread has a count of its own.
            for library, count in zip(_blas_libraries(), current, strict=True):
                if count != self._count:
                    library.set_num_threads(self._count)

    def __exit__(self, *exception: object) -> None:
        with _gate.turn:
            _gate.holders -= 1
            if not _gate.holders:
                for library, count in zip(_blas_libraries(), _gate.before, strict=True):
                    if count != self._count:
                        library.set_num_threads(count)
                _gate.turn.notify_all()
