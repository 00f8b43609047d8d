"""Adapters for the random generators of numpy and of the standard library."""

import random
from abc import abstractmethod
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
import xxhash

from confser.checkpoint.storage.packing import pack
from confser.checkpoint.tree.adapters import Adapter, Peers
from confser.checkpoint.tree.protocol import Varying
from confser.errors import CheckpointError

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_MAX_POOL = 4096


class _GeneratorAdapter(Adapter):
    @abstractmethod
    def read(self, generator: Any) -> dict[str, Any]: ...

    @abstractmethod
    def write(self, generator: Any, state: dict[str, Any]) -> None: ...

    @abstractmethod
    def blank(self, algorithm: str, seed: int = 0) -> Any: ...

    def get_state(self, value: Any, peers: Peers) -> Any:
        state = self.read(value)
        self.blank(state["bit_generator"])  # Refuses an algorithm that could not be loaded again.
        return Varying(_without_arrays(state))

    def restore_target(self, value: Any, saved: Any, peers: Peers) -> Any:
        self.build(saved)
        ours, theirs = self.read(value)["bit_generator"], saved["bit_generator"]
        if ours != theirs:
            raise CheckpointError(f"the checkpoint has a {theirs} generator, the target a {ours} generator")
        return Varying(None)

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        self.write(value, state)
        return value

    def regroup(self, states: list[Any], rank: int, size: int) -> Any:
        """A generator that all ranks had alike stays so. Otherwise a new rank gets a stream of its own."""
        state = states[rank % len(states)]
        if rank < len(states) or all(each == state for each in states):
            return state
        seed = xxhash.xxh3_64_intdigest(pack(state), rank)
        return _without_arrays(self.read(self.blank(state["bit_generator"], seed)))

    def build(self, state: Any) -> Any:
        try:
            # numpy takes these on trust, and would allocate by the first and index by the others.
            pool, inner = (state.get("seed_sequence") or {}).get("pool_size", 0), state.get("state", {})
            position = inner.get("pos", 0) if isinstance(inner, dict) else 0
            if not (pool <= _MAX_POOL and 0 <= position <= 624 and state.get("buffer_pos", 0) >= 0):
                raise ValueError
            return self.set_state(self.blank(state["bit_generator"]), state, ())
        except (LookupError, TypeError, ValueError, OverflowError, AttributeError) as error:
            raise CheckpointError(f"what was saved is not the state of a {self.name}") from error


class _BitGenerator(_GeneratorAdapter):
    name = "numpy.BitGenerator"
    types: ClassVar[tuple[type, ...]] = (np.random.BitGenerator,)

    def read(self, generator: Any) -> dict[str, Any]:
        # The seed sequence decides what `spawn` gives next.
        return {**generator.state, "seed_sequence": getattr(generator.seed_seq, "state", None)}

    def write(self, generator: Any, state: dict[str, Any]) -> None:
        seeds = state["seed_sequence"] and np.random.SeedSequence(**state["seed_sequence"])
        generator.__setstate__((state, seeds))

    def blank(self, algorithm: str, seed: int = 0) -> Any:
        return _bit_generator(algorithm, seed)


class _Generator(_BitGenerator):
    name = "numpy.Generator"
    types = (np.random.Generator,)

    def read(self, generator: Any) -> dict[str, Any]:
        return super().read(generator.bit_generator)

    def write(self, generator: Any, state: dict[str, Any]) -> None:
        super().write(generator.bit_generator, state)

    def blank(self, algorithm: str, seed: int = 0) -> Any:
        return np.random.Generator(_bit_generator(algorithm, seed))


class _RandomState(_GeneratorAdapter):
    name = "numpy.RandomState"
    types = (np.random.RandomState, ModuleType)

    def handles(self, value: Any) -> bool:
        return value is np.random or isinstance(value, np.random.RandomState)

    def read(self, generator: Any) -> dict[str, Any]:
        return dict(generator.get_state(legacy=False))

    def write(self, generator: Any, state: dict[str, Any]) -> None:
        generator.set_state(state)

    def blank(self, algorithm: str, seed: int = 0) -> Any:
        return np.random.RandomState(_bit_generator(algorithm, seed))


class _Random(_GeneratorAdapter):
    name = "random.Random"
    types = (random.Random, ModuleType)

    def handles(self, value: Any) -> bool:
        return value is random or (
            isinstance(value, random.Random) and type(value) is not random.SystemRandom
        )

    def read(self, generator: Any) -> dict[str, Any]:
        version, words, gauss = generator.getstate()
        return {"bit_generator": "MT19937", "version": version, "words": list(words), "gauss": gauss}

    def write(self, generator: Any, state: dict[str, Any]) -> None:
        generator.setstate((state["version"], tuple(state["words"]), state["gauss"]))

    def blank(self, algorithm: str, seed: int = 0) -> Any:
        return random.Random(seed)


def _bit_generator(algorithm: str, seed: int) -> Any:
    if algorithm not in _BIT_GENERATORS:
        raise CheckpointError(f"the bit generator {algorithm!r} is not one of {', '.join(_BIT_GENERATORS)}")
    return getattr(np.random, algorithm)(seed)


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


ADAPTERS = (_Generator(), _BitGenerator(), _RandomState(), _Random())
