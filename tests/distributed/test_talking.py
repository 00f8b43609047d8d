"""How torch's ranks reach each other, and what happens when they save without a word."""

import os

import numpy as np
import pytest

import confser as cs

torch = pytest.importorskip("torch")

import torch.distributed as dist

from confser.interop.torch import (
    TorchRanks,
    internals,
)
from confser.interop.torch.ranks import distributed
from tests.distributed.worlds import world


def large_exchange():
    rank, store = dist.get_rank(), internals.default_store()
    values = TorchRanks().exchange(bytes([rank]) * 9_000_000)
    assert values == [bytes([each]) * 9_000_000 for each in range(2)]
    dist.barrier()
    keys = store.num_keys()
    dist.barrier()
    TorchRanks().exchange(None)
    dist.barrier()
    assert store.num_keys() == keys


def test_a_message_may_be_larger_than_the_store_takes_and_leaves_nothing_there():
    world(2, large_exchange)


def restarted(path):
    """torchrun keeps its store for the workers that it starts anew, and each node counts its own restarts."""
    rank = dist.get_rank()
    for attempt, size in enumerate([2, 3, 3]):
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank if attempt == 2 else 0)
        distributed._stores.clear()
        if rank < size:
            (ranks := TorchRanks()).size = size
            cs.save(path, [attempt, rank], ranks=ranks)
            assert cs.load(path, rank=rank) == [attempt, rank]
        dist.barrier()


def test_ranks_meet_in_the_store_of_a_restarted_job(tmp_path):
    world(3, restarted, tmp_path / "run.h5")


def without_a_store(path):
    dist.get_backend, internals.default_store = lambda: "mpi", None
    if dist.get_rank() == 0:
        cs.save(path, 0)
    cs.save(path, [dist.get_rank()], ranks=TorchRanks())
    return cs.load(path)


def test_a_backend_without_a_store_gets_one(tmp_path):
    assert world(2, without_a_store, tmp_path / "run.h5") == [[0], [1]]


def apart(folder):
    rank, outcomes = dist.get_rank(), []
    store = cs.Checkpoints(folder / "run")
    for save in (
        lambda tree: cs.save(folder / "one.h5", tree),
        lambda tree: store.save(1, tree),
        lambda tree: store.save(1, tree, rewind=True),
    ):
        try:
            save({"w": np.full(3, rank)})
            outcomes.append(rank)
        except cs.CheckpointError as error:
            assert "ranks=TorchRanks()" in str(error)
            outcomes.append(None)
        dist.barrier()
        read = cs.load(folder / "one.h5" if len(outcomes) == 1 else store.path(1))
        assert outcomes[-1] is None or read["w"][0] == rank
        dist.barrier()
    for value in range(3):
        cs.save(folder / "equal.h5", value)
        cs.save(folder / f"own-{rank}.h5", rank)
        if rank == 0:
            cs.save(folder / "first.h5", value)
    return [each is not None for each in outcomes]


def test_of_ranks_that_save_other_values_to_one_file_all_but_one_hear_of_it(tmp_path):
    assert np.sum(world(3, apart, tmp_path), axis=0).tolist() == [1, 1, 1]
