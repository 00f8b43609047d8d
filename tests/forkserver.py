"""A process has one fork server, so all tests share one list of what it imports."""

import multiprocessing

_preloaded = []


def preloading(*modules):
    _preloaded.extend(modules)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_preloaded)
    return context
