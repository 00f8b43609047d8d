"""Saves on another thread, from a copy of the state."""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import numpy as np

from confser.checkpoint.layout import Content, lay_out
from confser.checkpoint.memory import Array, Bytes, allocate, as_bytes
from confser.checkpoint.shard_saving import describe_for, save_together
from confser.checkpoint.transfer import BATCH_BYTES, run_on_threads
from confser.checkpoint.writing import write

_unawaited: set["BackgroundSaver"] = set()


class BackgroundSaver:
    """Copies the state and returns, while a thread writes it. One save runs at a time.

    A failure is raised by the next `save` or `wait`, or else ends the program with an error as it exits.
    The memory for the copy is kept for the next save, until the saver is dropped.
    """

    def __init__(self) -> None:
        self._finished = threading.Event()
        self._error: BaseException | None = None
        self._memory: list[Bytes] = []

    def save(
        self, path: str | os.PathLike[str], tree: Any, *, metrics: Mapping[str, float] | None = None
    ) -> None:
        """Like `confser.save`. The file gets the values that the tree has now.

        Ranks that save together do so before this returns.
        """
        self.wait()
        root, ranks = describe_for(path, tree, None)
        if ranks is None:
            self.start(lay_out(root, metrics), partial(write, Path(path).absolute()))
        else:
            save_together(Path(path), root, metrics, ranks)

    def start(self, content: Content, finish: Callable[[Content], None]) -> None:
        """Run `finish` on a copy of the content."""
        self.wait()
        # Imported here, since the thread may run while the interpreter exits or the program forks.
        import_module("confser.checkpoint.skeleton")
        copy = self._copy(content)

        def run() -> None:
            try:
                finish(copy)
            except BaseException as error:
                self._error = error
            finally:
                self._finished.set()

        self._finished.clear()
        threading.Thread(target=run, name="confser-save", daemon=False).start()
        _unawaited.add(self)

    def wait(self) -> None:
        """Return once the last save is durable, or raise its error."""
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


if sys.platform != "win32":
    # The thread does not live on in a child, which must not wait for it.
    os.register_at_fork(after_in_child=_unawaited.clear)
