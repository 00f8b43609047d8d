"""Keeps Python's garbage collector out of a save or a load."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_pausing_threads: set[int] = set()


@contextmanager
def collecting_later() -> Iterator[None]:
    """A tree's nodes are many, short-lived and in no cycle, so the collector would search them in vain."""
    if not gc.isenabled():
        # Another thread may turn it on at any moment, so only whoever will do that turns it off.
        yield
        return
    try:
        _pausing_threads.add(threading.get_ident())
        gc.disable()
        yield
    finally:
        gc.enable()
        _pausing_threads.discard(threading.get_ident())


def _resume_in_child() -> None:
    """The threads that would have turned it on again are not in a forked child."""
    if _pausing_threads:
        _pausing_threads.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
