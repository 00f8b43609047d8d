"""Divides independent tasks among the cores."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from queue import SimpleQueue
from typing import Any

from confser.errors import ConfigError

Task = tuple[Callable[..., Any], Sequence[Any]]

# More than this only queue for memory and the GIL.
_MOST_BY_DEFAULT = 8
_MOST_HELPERS = 32


def usable_cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_count() -> int:
    """CONFSER_THREADS, or else the cores that this process may use."""
    given = os.environ.get("CONFSER_THREADS")
    if not given:
        return min(usable_cores(), _MOST_BY_DEFAULT)
    if not given.isdecimal() or int(given) < 1:
        raise ConfigError(f"CONFSER_THREADS is {given!r}, but it must be a whole number from 1")
    return int(given)


@cache
def shared_pool() -> ThreadPoolExecutor:
    """This process's pool. Its threads start when they are first needed."""
    return ThreadPoolExecutor(thread_name_prefix="confser")


_this_thread = threading.local()


def offer(pool: ThreadPoolExecutor, function: Callable[..., Any], *arguments: Any) -> Future[Any] | None:
    """None if no pool takes work: the interpreter is shutting down, or this is a signal handler that has
    interrupted an offer, whose lock it would wait for in vain."""
    if getattr(_this_thread, "is_offering", False):
        return None
    try:
        _this_thread.is_offering = True
        return pool.submit(function, *arguments)
    except RuntimeError:
        return None
    finally:
        _this_thread.is_offering = False


class _Request:
    """Asks for one helper. The first to take `claim` decides: a helper works, and the asker withdraws."""

    __slots__ = ("claim", "error", "take", "waiting")

    def __init__(self, waiting: deque[Task], take: Callable[[], Task]) -> None:
        self.waiting, self.take = waiting, take
        self.claim = threading.Lock()
        self.error: BaseException | None = None

    def serve(self) -> None:
        if self.claim.acquire(blocking=False):
            try:
                _work(self.waiting, self.take)
            except BaseException as error:
                self.error = error
            finally:
                self.claim.release()


class _Helpers:
    """Threads that wait on a queue. A pool's futures would take as long as updating 100,000 values."""

    def __init__(self) -> None:
        self.queue: SimpleQueue[_Request] = SimpleQueue()
        self.open: set[_Request] = set()
        self._count = 0

    def ask(self, request: _Request) -> None:
        self.open.add(request)
        if self._count < min(len(self.open), _MOST_HELPERS):
            # No thread starts while the interpreter shuts down, and the asker then does the work.
            with suppress(RuntimeError):
                threading.Thread(target=self._serve, name="confser-helper", daemon=True).start()
                self._count += 1
        self.queue.put(request)

    def _serve(self) -> None:
        while True:
            self.queue.get().serve()


_helpers = _Helpers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=shared_pool.cache_clear)
    os.register_at_fork(after_in_child=_helpers.__init__)  # type: ignore[misc]


def _work(waiting: deque[Task], take: Callable[[], Task]) -> None:
    try:
        while waiting:
            try:
                function, arguments = take()
            except IndexError:
                return
            function(*arguments)
    finally:
        waiting.clear()


def run_tasks(tasks: Sequence[Task], threads: int, *, in_order: bool = False) -> None:
    """Run the tasks on this thread and on up to `threads - 1` others. None is running once this ends.

    They start `in_order`, as a disk likes it, or else from both ends, so that each core tends to get the
    memory that it had last time.
    """
    # Python 3.11 would wait for ever for a thread that is started as late as a `__del__` at exit.
    if threads == 1 or len(tasks) < 2 or sys.is_finalizing():
        for function, arguments in tasks:
            function(*arguments)
        return
    waiting = deque(tasks)
    take = waiting.popleft if in_order else waiting.pop
    requests = [_Request(waiting, take) for _ in range(min(threads, len(tasks)) - 1)]
    try:
        for request in requests:
            _helpers.ask(request)
        _work(waiting, waiting.popleft)
    finally:
        waiting.clear()
        for request in requests:
            request.claim.acquire()
        _helpers.open.difference_update(requests)
    for request in requests:
        if request.error is not None:
            raise request.error
