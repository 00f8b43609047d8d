"""The processes of `torchrun` as ranks that save one checkpoint."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from confser.checkpoint import Board, Mailbox, generators, register_ranks
from confser.errors import CheckpointError
from confser.interop.torch import internals
from confser.interop.torch.ranks.dtensors import is_dtensor


class TorchRanks(Mailbox):
    """The processes of torch's default process group, for `ranks=`.

    You need it only where the tree does not show that all must take part, as with the stages of a pipeline.
    They talk through the group's key-value store, so this works with any backend, and never mixes with the
    training's collectives.

    Raises:
        CheckpointError: `torch.distributed.init_process_group` has not been called.
    """

    private = frozenset(
        {"torch.GlobalRandomState", "torch.Generator", "torch.ResumableLoader"}
        | {adapter.name for adapter in generators.ADAPTERS}
    )

    def __init__(self) -> None:
        if not _in_group():
            raise CheckpointError(
                "there is no process group; call torch.distributed.init_process_group first"
            )
        self._store = _store_of_group()
        super().__init__(self._store, dist.get_rank(), dist.get_world_size())

    def spans(self, value: Any) -> bool:
        if isinstance(value, torch.nn.Module):
            return any(
                internals.is_fully_sharded(module)
                or any(is_dtensor(each) for own in internals.members(module)[:2] for each in own.values())
                for module in value.modules()
            )
        if isinstance(value, torch.optim.Optimizer):
            parameters = (each for group in value.param_groups for each in group["params"])
            return internals.is_zero(value) or any(map(is_dtensor, parameters))
        return is_dtensor(value)

    def first_claim(self, name: str, content: Callable[[], bytes]) -> int | None:
        # A forked worker shares its rank's connection, and under MPI only all ranks together can make one.
        is_rank = self._store.process == os.getpid() and torch.utils.data.get_worker_info() is None
        return super().first_claim(name, content) if is_rank and self._store.is_open else None


class _Store(Board):
    def __init__(self) -> None:
        self.process = os.getpid()
        # Each node counts its own restarts, and only those after a failure.
        self.attempt = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{dist.get_world_size()}"
        self._given = None if dist.get_backend() == "mpi" else internals.default_store()

    @property
    def is_open(self) -> bool:
        return self._given is not None

    @cached_property
    def _store(self) -> Any:
        if self._given is None:
            self._given = _new_store()
        # A connection of its own is not held up while the training waits on the store. torch 2.6 has none.
        store = self._given
        with suppress(AttributeError, RuntimeError):
            store = store.clone()
        return dist.PrefixStore("confser", store)  # type: ignore[attr-defined]

    @property
    def timeout(self) -> float:
        return float((self._given or self._store).timeout.total_seconds())

    def put(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def put_first(self, key: str, value: bytes) -> bytes:
        return bytes(self._store.compare_set(key, b"", value))

    def get(self, key: str) -> bytes | None:
        return self._store.get(key) if self._store.check([key]) else None

    def delete(self, key: str) -> None:
        self._store.delete_key(key)

    def count(self, key: str) -> int:
        return int(self._store.add(key, 1))


def _new_store() -> Any:
    """torch's MPI backend has no store, so rank 0 starts one, and tells the others where."""
    connect = partial(dist.TCPStore, timeout=dist.default_pg_timeout)  # type: ignore[attr-defined]
    if dist.get_rank() != 0:
        place: list[Any] = [None, None]
        dist.broadcast_object_list(place, src=0)
        return connect(place[0], place[1])
    host = os.environ.get("MASTER_ADDR") or socket.gethostname()
    listener = socket.create_server((host, 0))
    port = listener.getsockname()[1]
    store = connect(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    dist.broadcast_object_list([host, port], src=0)
    return store


_stores: WeakKeyDictionary[Any, _Store] = WeakKeyDictionary()


def _store_of_group() -> _Store:
    if dist.group.WORLD not in _stores:
        _stores[dist.group.WORLD] = _Store()
    return _stores[dist.group.WORLD]


def _in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def count_of_ranks() -> int:
    return dist.get_world_size() if _in_group() else 1


def rank_of_this_process() -> int:
    return dist.get_rank() if _in_group() else 0


def from_all_ranks(value: Any) -> list[Any]:
    gathered = [value] * count_of_ranks()
    if len(gathered) > 1:
        dist.all_gather_object(gathered, value)
    return gathered


register_ranks(lambda: TorchRanks() if _in_group() else None)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: _in_group() and _store_of_group())
