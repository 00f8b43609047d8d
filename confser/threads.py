"""Shares independent tasks among the cores."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

from confser.errors import ConfigError

Task = tuple[Callable[..., Any], Sequence[Any]]

# More than this only queue for memory and the GIL.
_MOST_BY_DEFAULT = 8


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


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=shared_pool.cache_clear)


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


def run_tasks(tasks: Sequence[Task], threads: int, *, in_order: bool = False) -> None:
    """Run the tasks on this thread and on up to `threads - 1` others. None is running once this ends.

    They start `in_order`, as a disk likes it, or else from both ends, so that each core tends to get the
    memory that it had last time.
    """
    if threads == 1 or len(tasks) < 2:
        for function, arguments in tasks:
            function(*arguments)
        return
    waiting = deque(tasks)

    def work(take: Callable[[], Task]) -> None:
        try:
            while True:
                try:
                    function, arguments = take()
                except IndexError:
                    return
                function(*arguments)
        finally:
            waiting.clear()

    helpers = []
    try:
        for _ in range(min(threads, len(tasks)) - 1):
            if helper := offer(shared_pool(), work, waiting.popleft if in_order else waiting.pop):
                helpers.append(helper)
        work(waiting.popleft)
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        for helper in started:
            helper.exception()
    for helper in started:
        helper.result()
