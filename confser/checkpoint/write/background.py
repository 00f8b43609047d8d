"""Saves on another thread, from a copy of the state."""

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any, Self

import numpy as np

from confser.checkpoint.arrays.copying import load_arrays
from confser.checkpoint.arrays.memory import ALIGNMENT, Bytes, Column, allocate, column
from confser.checkpoint.tree.nodes import Node, arrays_in, with_values
from confser.checkpoint.write.saving import dispatch, locate_target, unguarded

_savers: weakref.WeakSet["BackgroundSaver"] = weakref.WeakSet()
# Those whose save still runs, or has failed and nobody has heard of it.
_unawaited: set["BackgroundSaver"] = set()


class BackgroundSaver:
    """Copies the state and returns, while a thread writes it. One save runs at a time.

    A failure is raised by the next `save` or `wait`, or else ends the program with an error as it exits.
    The memory for the copy is kept for the next save, until the saver is dropped.
    """

    _error: BaseException | None

    def __init__(self) -> None:
        self._memory: Bytes = np.empty(0, np.uint8)
        self._become_idle()
        _savers.add(self)

    def save(
        self, path: str | os.PathLike[str], tree: Any, *, metrics: Mapping[str, float] | None = None
    ) -> None:
        """Like `confser.save`. The file gets the values that the tree has now.

        Ranks that save together do so before this returns.
        """
        with self.turn():
            dispatch(locate_target(path), tree, unguarded(metrics), None, self.start)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait for the last save, and keep other threads from starting one."""
        with self._lock:
            self.wait()
            yield

    def start(self, root: Node, finish: Callable[[Node], None]) -> None:
        """Run `finish` on a copy of the tree. The caller holds the `turn`."""
        # Imported here, since the thread may run while the interpreter exits or the program forks.
        import_module("confser.checkpoint.format.structure")
        _report_when_worker_ends(os.getpid())
        arrays = arrays_in(root)
        values = load_arrays(arrays, self._allocate)
        finished = threading.Event()

        def run() -> None:
            try:
                finish(with_values(root, arrays, values))
                _unawaited.discard(self)
            except BaseException as error:
                self._error = error
            finally:
                finished.set()

        self._finished = finished
        _unawaited.add(self)
        try:
            threading.Thread(target=run, name="confser-save", daemon=False).start()
        except RuntimeError:  # No thread started, so none must be waited for.
            _unawaited.discard(self)
            raise

    def wait(self) -> None:
        """Return once the last save is durable, or raise its error."""
        with self._lock:
            if self in _unawaited:
                self._finished.wait()
                _unawaited.discard(self)
                error, self._error = self._error, None
                if error:
                    raise error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.wait()

    def _become_idle(self) -> None:
        self._lock = threading.RLock()
        self._finished = threading.Event()
        self._error = None

    def _allocate(self, sizes: Column) -> tuple[list[Bytes], Column, Column]:
        """The memory of the last save if it is enough, since its pages are mapped already."""
        padded = sizes + -sizes % ALIGNMENT
        if len(self._memory) < (needed := int(padded.sum())):
            self._memory = np.empty(0, np.uint8)
            # With room for a history to grow. Pages that are never touched cost nothing.
            (self._memory,), _, _ = allocate(column([needed + needed // 8]))
        return [self._memory], np.zeros_like(sizes), padded.cumsum() - padded


@atexit.register
def _report_failures() -> None:
    failed = False
    for saver in list(_unawaited):
        try:
            saver.wait()
        except Exception as error:
            print(f"confser: a background save failed: {error}", file=sys.stderr)
            failed = True
    if failed:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # An exit handler has no other way to change the exit status.


@cache
def _report_when_worker_ends(pid: int) -> None:
    """A forked worker of `multiprocessing` runs no exit handlers, but it does run these, the lowest last."""
    if (multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.parent_process():
        import_module("multiprocessing.util").Finalize(None, _report_failures, exitpriority=-1000)


def _forget_threads() -> None:
    """No other thread lives on in a child, which must wait neither for a save nor for a lock."""
    _unawaited.clear()
    for saver in _savers:
        saver._become_idle()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_threads)
