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
    """Saves files on another thread, so that training waits only while the state is copied.

    One save runs at a time, and the memory for its copy is kept for the next. Leaving a `with` block waits
    for the last save. So does the program when it exits: if that save fails, it prints a message and ends
    with status 1 (on Windows, the status is unchanged). Call `wait` before an `os._exit` of your own.

    In a `Pool` worker or other daemon, a forked child, or a program that is already exiting, `save` writes
    before it returns. For a folder, use `Checkpoints(..., background=True)`.

    Examples:
        >>> weights = np.zeros(2)
        >>> with cs.BackgroundSaver() as saver:
        ...     saver.save("run.h5", {"weights": weights})
        ...     weights += 1  # The file is not affected.
        >>> cs.load("run.h5")
        {'weights': array([0., 0.])}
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
        """Wait for the last save, copy the tree as it is now, and start writing the copy.

        Args:
            path: A path or a URL.
            tree: As for [`save`][confser.checkpoint.save].
            metrics: Named numbers to keep with it.
            ranks: The processes that save it together, as for `save`.

        Raises:
            CheckpointError: The tree cannot be saved, or the save before this one failed. In the second case
                this one is still made.
        """
        with self.turn():
            dispatch(locate_target(path), tree, unguarded(metrics), ranks, self.start)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """For `Checkpoints`: wait for the last save, hold off others, and raise its failure at the end."""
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
        """For `Checkpoints`: run `finish` on a copy of the tree. The caller holds the `turn`."""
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
        """Return once the last save is durable.

        Raises:
            CheckpointError: A save failed. Each failure is raised once.
        """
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
