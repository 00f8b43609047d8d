"""The processes of `torchrun` as ranks that save one checkpoint."""

import os
import time
import warnings
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from confser.checkpoint import Ranks, generators, pack, register_ranks, unpack
from confser.errors import CheckpointError, ConfserWarning
from confser.interop.torch.internals import default_store

_PATIENCE = timedelta(seconds=60)
_REMEDY = "all ranks must save a tree with generators or a loader; to save on one, pass ranks=confser.Alone()"


class TorchRanks(Ranks):
    """The ranks of torch's default process group.

    They talk through the group's store, so that it works with any backend, and a rank that saves by itself
    cannot be mistaken by the others for one that sends gradients.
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
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        # torchrun's store outlives the workers that it restarts, and still has what they left in it.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = default_store(f"confser/{attempt}")

    def exchange(self, value: Any) -> list[Any]:
        store = self._store
        call = store.add(f"calls/{self.rank}", 1)
        store.set(f"{call}/{self.rank}", pack(value))
        keys = [f"{call}/{rank}" for rank in range(self.size)]
        self._wait_for(keys)
        values = [unpack(store.get(key)) for key in keys]
        store.set(f"{call}/{self.rank}/read", b"")
        if self.rank == 0:
            # It may be the store's host, and so must not exit while others still read.
            receipts = [f"{key}/read" for key in keys]
            self._wait_for(receipts)
            for key in keys + receipts:
                store.delete_key(key)
        return values

    def _wait_for(self, keys: list[str]) -> None:
        start, warned = time.monotonic(), False
        while not self._store.check(keys):
            waited = timedelta(seconds=time.monotonic() - start)
            if waited > self._store.timeout or (waited > _PATIENCE and not warned):
                absent = [rank for rank, key in enumerate(keys) if not self._store.check([key])]
                message = f"rank {self.rank} has waited {waited.seconds} s for ranks {absent}; {_REMEDY}"
                if waited > self._store.timeout:
                    raise CheckpointError(message)
                warnings.warn(message, ConfserWarning, stacklevel=2)
                warned = True
            time.sleep(min(0.0005 + waited.total_seconds() / 20, 0.1))


def _in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


register_ranks(lambda: TorchRanks() if _in_group() else None)
