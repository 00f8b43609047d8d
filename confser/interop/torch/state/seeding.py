"""Finds the generators that a dataset or a sampler holds, seeds them, and gives them back as they were."""

import ctypes
import inspect
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat
from operator import is_
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import xxhash

T = TypeVar("T")

GLOBALS = (random, np.random, torch.default_generator)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# A longer container holds samples, not transforms.
_MAX_ITEMS = 1000
_MAX_SEARCHED = 100_000
_ABSENT = object()
_TWISTER = ctypes.c_uint32 * 625  # numpy's mt19937_state: 624 words and a position


class Pass(NamedTuple):
    """One reading of a dataset, from which all its random draws follow."""

    seed: int
    epoch: int
    turn: int = 0
    """Tells apart several passes in one epoch."""

    @property
    def key(self) -> str:
        return f"{self.seed}/{self.epoch}" + (f".{self.turn}" if self.turn else "")


class Generators:
    """The global generators of Python, numpy and torch's CPU, and those that `owners` hold at any depth."""

    _lengths: list[int]
    _holders: list[dict[Any, Any]]
    _names: list[Any]
    _values: list[Any]

    def __init__(self, *owners: Any) -> None:
        self._owners = owners
        self._remade: set[str] = set()  # at each use, so that seeding them has no effect
        self.held: dict[str, Any] = {}
        """By the path of attributes and items that leads to each."""
        self._search()

    def refresh(self) -> set[str]:
        """Look again if a generator may have been made or replaced, and give the paths of those that were."""
        if list(map(len, self._containers)) == self._lengths and all(
            map(is_, map(dict.get, self._holders, self._names, repeat(_ABSENT)), self._values)
        ):
            return set()
        before = self.held
        self._search()
        return {path for path, each in self.held.items() if each is not before.get(path)} - self._remade

    def seed(self, key: str, by_order: bool = False) -> None:
        # With one seed, numpy and torch would draw the same bits.
        spelled = key.encode()
        random.seed(xxhash.xxh3_64_intdigest(spelled, 0) >> 32)
        np.random.seed(xxhash.xxh3_64_intdigest(spelled, 1) >> 32)  # noqa: NPY002
        torch.default_generator.manual_seed(xxhash.xxh3_64_intdigest(spelled, 2))
        for number, (path, generator) in enumerate(self.held.items(), len(GLOBALS)):
            # A path, unlike a number, does not depend on which other generators have been made so far.
            salt = number if by_order else xxhash.xxh3_64_intdigest(path.encode(errors="replace"))
            _seed(generator, xxhash.xxh3_64_intdigest(spelled, salt))

    def seeded(self, key: str, work: Callable[[], T]) -> T:
        """What `work` gives with every generator seeded. If it makes one, it runs again with that seeded."""
        made: set[str] = set()
        while True:
            self.seed(key)
            result = work()
            new = self.refresh()
            if new <= made:
                if new:
                    self._remade |= new
                    self._search()
                return result
            made |= new

    def states(self) -> list[tuple[Any, Any]]:
        """For `put_back`."""
        return [(each, get_state(each)) for each in (*GLOBALS, *self.held.values())]

    def plain_states(self) -> dict[str, Any]:
        """Of the held generators, for `load`."""
        return {path: plain_state(each) for path, each in self.held.items()}

    def load(self, states: dict[str, Any]) -> None:
        """A generator that its owner has yet to make is put in its place."""
        self.refresh()
        for path, state in states.items():
            owner, _, name = path.rpartition("/")
            if path not in self.held and self._attributes.get(owner, {name: 0}).get(name) is None:
                self.held[path] = self._attributes[owner][name] = _blank(state)
            if path in self.held:
                load_plain_state(self.held[path], state)

    def _search(self) -> None:
        self.held = {}
        self._attributes: dict[str, dict[str, Any]] = {}
        self._containers: list[Any] = []
        slots: list[Any] = []
        waiting = deque((str(number), owner, False) for number, owner in enumerate(self._owners))
        seen: set[int] = set()
        while waiting and len(seen) < _MAX_SEARCHED:
            path, value, is_attribute = waiting.popleft()
            if id(value) in seen or isinstance(value, random.SystemRandom):
                continue
            seen.add(id(value))
            if isinstance(value, GENERATORS):
                self.held[path] = value
            elif inspect.ismethod(value):
                waiting.append((path, value.__self__, False))
            elif not (inspect.ismodule(value) or inspect.isclass(value)):
                watched = []
                if isinstance(value, dict | list | tuple) and len(value) <= _MAX_ITEMS:
                    items = value.items() if isinstance(value, dict) else enumerate(value)
                    waiting += _parts(path, items, False)
                    watched += [value] if is_attribute and not isinstance(value, tuple) else []
                if isinstance(own := getattr(value, "__dict__", None), dict):
                    self._attributes[path] = own
                    waiting += _parts(path, own.items(), True)
                    watched.append(own)
                self._containers += watched
                slots += [
                    (holder, name, item)
                    for holder in watched
                    if isinstance(holder, dict)
                    for name, item in holder.items()
                    if item is None or (isinstance(item, GENERATORS) and f"{path}/{name}" not in self._remade)
                ]
        self._lengths = list(map(len, self._containers))
        self._holders, self._names, self._values = ([slot[at] for slot in slots] for at in range(3))


def _parts(path: str, items: Iterable[tuple[Any, Any]], are_attributes: bool) -> Iterator[Any]:
    for at, (name, part) in enumerate(items):
        if not isinstance(part, str | bytes | int | float | np.ndarray | torch.Tensor):
            yield f"{path}/{name if isinstance(name, str | int) else at}", part, are_attributes


def put_back(states: list[tuple[Any, Any]]) -> None:
    for generator, state in states:
        set_state(generator, state)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed >> 32)


def get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if generator is np.random and type(bits := np.random.get_bit_generator()) is np.random.MT19937:
        return _numpys_global_state(bits)
    return generator.get_state(legacy=False)


def _numpys_global_state(bits: Any) -> Any:
    """`np.random.get_state` copies word by word, which takes a fifth as long as a batch of cheap samples."""
    words = _TWISTER.from_address(bits.ctypes.state_address)
    before = bytes(words)
    # Normal values come in pairs. One that was left over is handed out with no new draw.
    normal = np.random.standard_normal()  # noqa: NPY002
    state: Any = before
    if bytes(words) == before:
        inner = {"key": words[:-1], "pos": words[-1]}
        state = {"bit_generator": "MT19937", "state": inner, "has_gauss": 1, "gauss": normal}
    set_state(np.random, state)
    return state


def set_state(generator: Any, state: Any) -> None:
    if isinstance(state, bytes):
        words = np.frombuffer(state, np.uint32)
        if type(bits := generator.get_bit_generator()) is not np.random.MT19937 or words[624] > 624:
            raise ValueError("that is not a state of numpy's global generator")
        generator.seed(0)  # It drops a normal value that is left over.
        memoryview(_TWISTER.from_address(bits.ctypes.state_address)).cast("B")[:] = state
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


def plain_state(generator: Any) -> tuple[str, Any]:
    """Its kind, and a state with no array in it."""
    state = get_state(generator)
    if isinstance(generator, torch.Generator):
        return "torch", state.numpy().tobytes()
    if isinstance(state, tuple):
        return "python", state
    return "numpy" if isinstance(generator, np.random.Generator) else "legacy numpy", _listed(state)


def load_plain_state(generator: Any, plain: tuple[str, Any]) -> None:
    kind, state = plain
    set_state(generator, torch.frombuffer(bytearray(state), dtype=torch.uint8) if kind == "torch" else state)


def _listed(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _listed(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _blank(plain: tuple[str, Any]) -> Any:
    kind, state = plain
    if kind in ("torch", "python"):
        return torch.Generator() if kind == "torch" else random.Random()
    algorithms: dict[str, Any] = {each.__name__: each for each in np.random.BitGenerator.__subclasses__()}
    bits = algorithms[state["bit_generator"]](0)
    return np.random.Generator(bits) if kind == "numpy" else np.random.RandomState(bits)
