"""An FSDP2 loop that resumes on any number of ranks.

torchrun --nproc-per-node=2 fsdp.py runs/a 5
torchrun --nproc-per-node=3 fsdp.py runs/a 12
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import confser as cs
from confser.interop.torch import GlobalRandomState, ResumableLoader


def train(folder, steps):
    """Yields the rows that this rank has trained on."""
    torch.manual_seed(0)
    data = TensorDataset(torch.arange(96), inputs := torch.randn(96, 8), inputs.sum(1, keepdim=True))
    model = nn.Sequential(nn.Linear(8, 50), nn.BatchNorm1d(50), nn.Dropout(0.1), nn.Linear(50, 1))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    torch.manual_seed(dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters())
    loader = ResumableLoader(DataLoader(data, 4, sampler=DistributedSampler(data)), seed=0)
    state = {"model": model, "optimizer": optimizer, "loader": loader, "rng": GlobalRandomState(), "step": 0}

    with cs.Checkpoints(folder, keep=[cs.Latest(2)], background=True) as store:
        store.restore(state)
        while state["step"] < steps:
            for rows, x, y in loader:
                nn.functional.mse_loss(model(x), y).backward()
                optimizer.step()
                optimizer.zero_grad()
                state["step"] += 1
                store.save(state["step"], state)
                yield from rows.tolist()
                if state["step"] == steps:
                    break


if __name__ == "__main__":
    dist.init_process_group("gloo")
    print(f"rank {dist.get_rank()} trained on the rows", list(train(sys.argv[1], int(sys.argv[2]))))
    dist.destroy_process_group()
