import numpy as np

import confser as cs
from tests.forkserver import preloading

LARGE = 20 << 20
"""Bytes that go up in several parts."""

_CONTEXT = preloading("confser.checkpoint.format.structure", "confser.remote.clients", "pytest")


def state(seed, size=4000):
    return {"w": np.random.default_rng(seed).integers(0, 1 << 32, size // 4, np.uint32), "seed": seed}


def same(a, b):
    return cs.differences(a, b) == []


def started(function, *arguments):
    """A child of a process that has imported the libraries and made no request, which obstore needs."""
    child = _CONTEXT.Process(target=function, args=arguments)
    child.start()
    return child


def status_of(child):
    child.join(120)
    child.kill()
    return child.exitcode
