"""Any rank may die at any moment of a save."""

import os
import random
import signal
import sys
import threading
import time
from itertools import count

import pytest

import confser as cs
from confser.checkpoint.arrays import mailbox

torch = pytest.importorskip("torch")

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from confser.interop.torch import TorchRanks
from tests.distributed.worlds import TIMEOUT, running


def die_after(calls):
    """On whichever thread makes that call of a function, built-in ones included."""
    counter = count()

    def profile(frame, event, argument):
        if event in ("call", "c_call") and next(counter) == calls:
            os.kill(os.getpid(), signal.SIGKILL)

    threading.setprofile(profile)
    sys.setprofile(profile)


def save_until_one_dies(folder, victim, calls, background):
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (dist.get_world_size(),))
    part, copy = torch.zeros(50_000), torch.zeros(50_000)
    state = {"part": DTensor.from_local(part, mesh, [Shard(0)]), "copy": copy, "own": None}
    store = cs.Checkpoints(folder / "run", keep=cs.Latest(1), background=background)
    mailbox.BEAT_SECONDS = 0.02
    try:
        for step in count(1):
            part.fill_(step * 10 + rank), copy.fill_(step)
            store.save(step, state | {"own": (step, rank)})
            store.wait()
            (folder / f"reported-{step}").touch()
            if step == 1:
                TorchRanks().share("arming")
                mailbox.SILENCE_SECONDS = 0.3
                if rank == victim:
                    die_after(calls)
    except cs.CheckpointError:
        time.sleep(0.05)
        os._exit(3)


def kill_once(folder, seed):
    rng = random.Random(seed)
    size = rng.choice([2, 3])
    victim = rng.randrange(size)
    # Rank 0 makes some 12,000 calls in a save, and the others half as many.
    arguments = folder, victim, rng.randrange(15_000 if victim == 0 else 8_000), seed % 2 == 0
    with running(size, save_until_one_dies, *arguments) as (processes, errors):
        for process in processes:
            process.join(TIMEOUT / 3)
        assert not [path.read_text() for path in errors.glob("error-*")]
        statuses = [process.exitcode for process in processes]
    # On a crowded machine a live rank may pass for dead before the kill comes.
    assert set(statuses) - {3} <= {-signal.SIGKILL}, statuses

    store = cs.Checkpoints(folder / "run")
    for path in store.files():
        cs.verify(path)
    step = store.steps()[-1]
    assert step >= max(int(path.name.split("-")[1]) for path in folder.glob("reported-*"))
    for rank in range(size):
        state = cs.load(store.path(step), rank=rank)
        assert state["own"] == (step, rank) and (state["copy"] == step).all()
        assert (state["part"].view(size, -1)[rank] == step * 10 + rank).all()


@pytest.mark.parametrize("seed", range(6))
def test_the_last_checkpoint_is_whole_and_the_others_fail(seed, tmp_path):
    kill_once(tmp_path, seed)


@pytest.mark.stress
@pytest.mark.parametrize("seed", range(6, 206))
def test_so_it_is_200_times(seed, tmp_path):
    kill_once(tmp_path, seed)
