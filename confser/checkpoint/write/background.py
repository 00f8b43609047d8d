"""Saves on another thread, from a copy of the state."""

import atexit
import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from importlib import import_module
from typing import Any, Self

import numpy as np

from confser.checkpoint.arrays.boxed import Boxed, is_spread, pieces_of
from confser.checkpoint.arrays.copying import Allocator, load_arrays
from confser.checkpoint.arrays.memory import ALIGNMENT, Bytes, Column, Space
from confser.checkpoint.arrays.ranks import Ranks
from confser.checkpoint.arrays.strided import in_host
from confser.checkpoint.tree.nodes import Node, arrays_in, rebuilt, with_values
from confser.checkpoint.write.saving import dispatch, locate_target, unguarded

_savers: weakref.WeakSet["BackgroundSaver"] = weakref.WeakSet()
# Those whose save still runs, or has failed and nobody has heard of it.
_unawaited: set["BackgroundSaver"] = set()
_forked = False


class BackgroundSaver:
    """Copies the state and returns, while a thread writes it. One save runs at a time.

    A failure is raised by the next `save`, once that has been tried too, or by `wait`; or else it ends the
    program with an error as it exits. In a process that may end without waiting for its threads, such as a
    `Pool` worker, `save` writes before it returns. The memory for the copy is kept for the next save.
    """

    _errors: list[BaseException]
    _turns: int

    def __init__(self) -> None:
        self._memory: dict[Space, Bytes] = {}
        self._become_idle()
        _savers.add(self)

    def save(
        self,
        path: str | os.PathLike[str],
        tree: Any,
        *,
        metrics: Mapping[str, float] | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        """Like `confser.save`. The file gets the values that the tree has now."""
        with self.turn():
            dispatch(locate_target(path), tree, unguarded(metrics), ranks, self.start)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait for the last save, and keep other threads from starting one. Its failure is raised last."""
        with self._lock:
            self._turns += 1
            try:
                self._finished.wait()
                failed = bool(self._errors)
                yield
            finally:
                self._turns -= 1
            if failed:
                self.wait()

    def start(self, root: Node, finish: Callable[[Node], None]) -> None:
        """Run `finish` on a copy of the tree. The caller holds the `turn`."""
        # A second turn is a signal handler's, and the save that it interrupts will use the memory.
        if self._turns > 1 or not _waits_for_threads():
            finish(root)
            return
        # Imported here, since the thread may run while the interpreter exits or the program forks.
        import_module("confser.checkpoint.format.structure")
        copied = _copier(root, self._allocate)
        finished, starting = threading.Event(), threading.Lock()

        def run() -> None:
            try:
                with starting:  # The caller would otherwise wait for this thread to let go of the GIL.
                    pass
                finish(copied())
            except BaseException as error:
                self._errors.append(error)
            finally:
                if not self._errors:
                    _unawaited.discard(self)
                finished.set()

        _unawaited.add(self)
        self._finished = finished
        try:
            with starting:
                threading.Thread(target=run, name="confser-save", daemon=False).start()
        except RuntimeError:  # There is no thread to be had.
            run()

    def wait(self) -> None:
        """Return once the last save is durable, or raise the first failure that nobody has heard of."""
        with self._lock:
            self._finished.wait()
            _unawaited.discard(self)
            errors, self._errors = self._errors, []
            for later in errors[1:]:
                errors[0].add_note(f"The next save failed too: {later}")
            if errors:
                raise errors[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.wait()

    def _become_idle(self) -> None:
        self._lock = threading.RLock()
        self._finished = threading.Event()
        self._finished.set()
        self._errors = []
        self._turns = 0

    def _allocate(self, space: Space, sizes: Column) -> tuple[list[Bytes], Column, Column]:
        """The memory of the last save if it is enough, since its pages are mapped already."""
        padded = sizes + -sizes % ALIGNMENT
        if len(self._memory.get(space, ())) < (needed := int(padded.sum())):
            self._memory.pop(space, None)
            # With room for a history to grow. Pages that are never touched cost nothing.
            self._memory[space] = space.room(needed + needed // 8)
        return [self._memory[space]], np.zeros_like(sizes), padded.cumsum() - padded


def _copier(root: Node, allocator: Allocator) -> Callable[[], Node]:
    """Copies the values that this process holds. The function makes a tree of them, on any thread."""
    arrays = arrays_in(root)
    spread = [array for array in arrays if type(array) is Boxed and array.ranks]
    held = [array for array in arrays if not is_spread(array)] + pieces_of(spread) if spread else arrays
    values = load_arrays(held, allocator)

    def copied() -> Node:
        pieces = iter(values[len(arrays) - len(spread) :])
        copies: dict[Node, Node] = {}
        for array in spread:
            copies[array] = new = copy(array)
            new.pieces = [(box, in_host(next(pieces))) for box in array.boxes]
        return with_values(rebuilt(root, copies.get) if spread else root, held, values)

    return copied


def finish_saves() -> None:
    """Return once no save is running. Failures are left for their savers to raise."""
    for saver in list(_unawaited):
        saver._finished.wait()


def _waits_for_threads() -> bool:
    """Whether this process will wait for a thread, and run its exit handlers, when its work is done."""
    if _forked or not threading.main_thread().is_alive():
        return False
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None or multiprocessing.parent_process() is None:
        return True
    # Daemons, such as a pool's workers, are terminated. A forked process leaves through os._exit.
    return not multiprocessing.current_process().daemon and multiprocessing.get_start_method() == "spawn"


@atexit.register
def _report_failures() -> None:
    failed = False
    for saver in list(_unawaited):
        try:
            saver.wait()
        except Exception as error:
            print(f"confser: a background save failed: {error}", file=sys.stderr)
            failed = True
    if failed and sys.platform != "win32":
        # Python's exit handlers cannot change the status. Those of C can, and they run, last first, only
        # after Python has run its own and closed the program's files.
        libc = ctypes.CDLL(None)
        for name, argument in ("_exit", 1), ("fflush", None):
            libc["__cxa_atexit"](libc[name], ctypes.c_void_p(argument), None)


def _forget_threads() -> None:
    """No other thread lives on in a child, which must wait neither for a save nor for a lock."""
    global _forked
    _forked = True
    _unawaited.clear()
    for saver in _savers:
        saver._become_idle()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_threads)
