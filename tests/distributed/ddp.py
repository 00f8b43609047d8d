"""A DDP loop, for `torchrun -m tests.distributed.ddp FOLDER LEG`."""

import random
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import confser as cs
from confser.checkpoint.arrays import mailbox
from confser.interop.torch import GlobalRandomState, ResumableLoader


def network():
    return nn.Sequential(nn.Linear(4, 300), nn.BatchNorm1d(300), nn.Dropout(0.3), nn.Linear(300, 300))


def train(folder, steps, seed):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(40, 4), torch.randn(40, 300))
    torch.manual_seed(seed + dist.get_rank())
    random.seed(seed + dist.get_rank())
    np.random.seed(seed + dist.get_rank())  # noqa: NPY002
    model = nn.parallel.DistributedDataParallel(network())
    optimizer = torch.optim.Adam(model.parameters())
    loader = ResumableLoader(DataLoader(data, 4, sampler=DistributedSampler(data)), seed=3)
    state = {"model": model, "optimizer": optimizer, "loader": loader, "rng": GlobalRandomState(), "step": 0}
    store = cs.Checkpoints(folder, keep=[cs.Latest(2)])
    store.restore(state)
    while state["step"] < steps:
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
            state["step"] += 1
            store.save(state["step"], state)
            if state["step"] == steps:
                break
    if dist.get_rank() == 0:
        cs.save(folder / "weights.h5", model)
        cs.save(folder / "alone.h5", state, ranks=cs.Alone())


def save_generators_on_one_rank(folder):
    if dist.get_rank() == 0:
        mailbox.PATIENCE_SECONDS = 0
        dist.distributed_c10d._get_default_store().set_timeout(timedelta(seconds=1))
        with pytest.warns(cs.ConfserWarning, match="Alone"), pytest.raises(cs.CheckpointError) as caught:
            cs.save(folder / "never.h5", {"rng": GlobalRandomState()})
        (folder / "error.txt").write_text(str(caught.value))
    dist.barrier()


def main(folder, leg):
    dist.init_process_group("gloo")
    if leg == "begin":
        train(folder / "straight", 12, seed=1)
        train(folder / "resumed", 7, seed=1)
    else:
        train(folder / "resumed", 12, seed=50)
        save_generators_on_one_rank(folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
