"""Saves on another thread, from a copy of the state."""

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import numpy as np

from confser.checkpoint.layout import Content, lay_out
from confser.checkpoint.memory import Array, Bytes, allocate, as_bytes
from confser.checkpoint.shard_saving import describe_for, save_together
from confser.checkpoint.transfer import BATCH_BYTES, run_on_threads
from confser.checkpoint.writing import write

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
        self._memory: list[Bytes] = []
        self._become_idle()
        _savers.add(self)

    def save(
        self, path: str | os.PathLike[str], tree: Any, *, metrics: Mapping[str, float] | None = None
    ) -> None:
        """Like `confser.save`. The file gets the values that the tree has now.

        Ranks that save together do so before this returns.
        """
        with self.turn():
            root, ranks = describe_for(path, tree, None)
            if ranks is None:
                self.start(lay_out(root, metrics), partial(write, Path(path).absolute()))
            else:
                save_together(Path(path), root, metrics, ranks)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait for the last save, and keep other threads from starting one."""
        with self._lock:
            self.wait()
            yield

    def start(self, content: Content, finish: Callable[[Content], None]) -> None:
        """Run `finish` on a copy of the content. The caller holds the `turn`."""
        # Imported here, since the thread may run while the interpreter exits or the program forks.
        import_module("confser.checkpoint.skeleton")
        _report_when_worker_ends(os.getpid())
        copy = self._copy(content)
        finished = threading.Event()

        def run() -> None:
            try:
                finish(copy)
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

    def _copy(self, content: Content) -> Content:
        sizes = [block.nbytes for block in content.blocks]
        # Blocks before the first one that changed in size keep their memory, whose pages are already mapped.
        kept = 0
        while kept < min(len(sizes), len(self._memory)) and sizes[kept] == len(self._memory[kept]):
            kept += 1
        self._memory[kept:] = []
        self._memory += allocate(sizes[kept:])

        jobs: list[list[tuple[Array, Array]]] = [[]]
        job_bytes = 0
        for block, memory in zip(content.blocks, self._memory, strict=True):
            for pair in _parts(block, memory):
                if job_bytes >= BATCH_BYTES:
                    jobs.append([])
                    job_bytes = 0
                jobs[-1].append(pair)
                job_bytes += pair[0].nbytes
        run_on_threads(_copy_all, jobs, sum(sizes))
        return replace(content, blocks=list(self._memory))


def _parts(block: Array, memory: Bytes) -> list[tuple[Array, Array]]:
    if not block.flags.c_contiguous:
        return [(memory.view(block.dtype).reshape(block.shape), block)]
    source = as_bytes(block)
    # Large parts let the C library copy past the processor's caches.
    step = max(BATCH_BYTES, -(-len(source) // 4))
    return [
        (memory[start : start + step], source[start : start + step]) for start in range(0, len(source), step)
    ]


def _copy_all(pairs: list[tuple[Array, Array]]) -> None:
    for target, source in pairs:
        np.copyto(target, source)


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
