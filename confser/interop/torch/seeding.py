"""Lends a dataset or a sampler seeded generators, and gives them back as they were."""

import inspect
import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# A longer container holds samples, not transforms.
_MAX_ITEMS = 1000
_MAX_SEARCHED = 100_000


def held_generators(*owners: Any) -> list[Any]:
    """The generators among the attributes of these objects, at any depth, in an order that repeats."""
    found, waiting = [], deque(owners)
    seen: set[int] = set()
    while waiting and len(seen) < _MAX_SEARCHED:
        value = waiting.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if not isinstance(value, _GENERATORS):
            waiting += _parts(value)
        elif not isinstance(value, random.SystemRandom):
            found.append(value)
    return found


def _parts(value: Any) -> list[Any]:
    if inspect.ismethod(value):
        return [value.__self__]
    if inspect.ismodule(value) or inspect.isclass(value):
        return []
    items: Iterable[Any] = ()
    if isinstance(value, dict | list | tuple) and len(value) <= _MAX_ITEMS:
        items = value.values() if isinstance(value, dict) else value
    parts = (*items, *getattr(value, "__dict__", {}).values())
    return [part for part in parts if not isinstance(part, str | bytes | int | float | np.ndarray)]


class Generators:
    """The global generators of Python, numpy and torch's CPU, and those that `owners` hold."""

    def __init__(self, *owners: Any) -> None:
        self._all: list[Any] = [random, np.random, torch.default_generator, *held_generators(*owners)]

    def seed(self, key: str) -> None:
        for number, generator in enumerate(self._all):
            # With one seed, numpy and torch would draw the same bits.
            seed = xxhash.xxh3_64_intdigest(key.encode(), number)
            if isinstance(generator, torch.Generator):
                generator.manual_seed(seed)
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(seed).state
            else:
                generator.seed(seed >> 32)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        states = [_get_state(generator) for generator in self._all]
        try:
            yield
        finally:
            for generator, state in zip(self._all, states, strict=True):
                _set_state(generator, state)


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)
