"""The processes of `jax.distributed` as ranks that save one checkpoint."""

import os
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
from jax._src.distributed import global_state  # JAX has no public name for its key-value store.

from confser.checkpoint import Board, Mailbox, register_ranks
from confser.errors import CheckpointError


class JaxRanks(Mailbox):
    """The processes that `jax.distributed.initialize` has joined, for `ranks=`.

    You need it only where the tree has no array that is sharded across them. They talk through JAX's
    coordinator.

    Raises:
        CheckpointError: `jax.distributed.initialize` has not been called.
    """

    def __init__(self) -> None:
        if global_state.client is None:
            raise CheckpointError("this process is in no group; call jax.distributed.initialize first")
        self._coordinator = _coordinator(global_state.client)
        super().__init__(self._coordinator, global_state.process_id, global_state.num_processes)

    def spans(self, value: Any) -> bool:
        shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(value))
        return any(map(_is_global, shardings))

    def first_claim(self, name: str, content: Callable[[], bytes]) -> int | None:
        # A forked child cannot use its parent's connection.
        return super().first_claim(name, content) if self._coordinator.process == os.getpid() else None


def _is_global(sharding: Any) -> bool:
    if isinstance(mesh := getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        return not mesh.empty and bool(jax.sharding.get_mesh().is_multi_process)
    return isinstance(sharding, jax.sharding.Sharding) and not sharding.is_fully_addressable


class _Coordinator(Board):
    timeout = 1800.0

    def __init__(self, client: Any) -> None:
        self.process = os.getpid()
        self._client, self._counts = client, Counter[str]()

    def put(self, key: str, value: bytes) -> None:
        self._client.key_value_set_bytes(_full(key), value, allow_overwrite=True)

    def put_first(self, key: str, value: bytes) -> bytes:
        try:
            self._client.key_value_set_bytes(_full(key), value)
        except RuntimeError as error:
            if "ALREADY_EXISTS" not in str(error):
                raise
        return self.get(key) or value

    def get(self, key: str) -> bytes | None:
        try:
            return self._client.key_value_try_get_bytes(_full(key))  # type: ignore[no-any-return]
        except RuntimeError as error:
            if "NOT_FOUND" not in str(error):
                raise
            return None

    def delete(self, key: str) -> None:
        self._client.key_value_delete(_full(key))

    def count(self, key: str) -> int:
        self._counts[key] += 1
        return self._counts[key]


def _full(key: str) -> str:
    return f"confser/{key}"


_coordinator = lru_cache(maxsize=1)(_Coordinator)

register_ranks(lambda: None if global_state.client is None else JaxRanks())
