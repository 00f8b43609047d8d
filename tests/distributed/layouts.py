"""One small model in each way of spreading it over ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


class Net(nn.Module):
    """Its sizes divide unevenly, its gate leaves most ranks nothing, and its head is tied."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(67, 10), nn.Linear(10, 67, bias=False)
        self.up, self.down, self.gate = nn.Linear(10, 44), nn.Linear(44, 10), nn.Linear(10, 1)
        self.head.weight = self.embed.weight
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, tokens):
        self.seen += 1
        x = self.embed(tokens)
        return self.head(x + self.down(self.up(x).relu()) * self.gate(x))


def build(layout, seed=0, optimizer=torch.optim.AdamW):
    torch.manual_seed(seed)
    model, size = Net(), dist.get_world_size() if dist.is_initialized() else 1
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    if layout == "fsdp":
        mesh = init_device_mesh("cpu", (size,))
        for part in model.up, model.down, model:
            fully_shard(part, mesh=mesh)
    elif layout == "hsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("copies", "parts")))
    elif layout == "tp":
        parallelize_module(model, init_device_mesh("cpu", (size,)), plan)
    elif layout == "fsdp+tp":
        mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("dp", "tp"))
        fully_shard(parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])
    elif layout in ("ddp", "zero"):
        model = nn.parallel.DistributedDataParallel(model)
    if layout == "zero":
        return {
            "model": model,
            "optimizer": ZeroRedundancyOptimizer(model.parameters(), optimizer),
            "step": 0,
        }
    return {"model": model, "optimizer": optimizer(model.parameters()), "step": 0}


def backward(state, part=0):
    tokens = torch.randint(67, (5, 2), generator=torch.Generator().manual_seed(state["step"] * 10 + part))
    nn.functional.cross_entropy(state["model"](tokens[:, 0]), tokens[:, 1]).backward()


def train(state, steps):
    for _ in range(steps):
        backward(state)
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["step"] += 1
    return state


def full(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().numpy().copy()


def whole(state):
    """All its values, gathered by torch itself."""
    model, optimizer = getattr(state["model"], "module", state["model"]), state["optimizer"]
    values = {name: full(each) for name, each in model.state_dict().items()}
    slots = {
        f"{name}/{key}": full(slot)
        for name, parameter in model.named_parameters()
        for key, slot in getattr(optimizer, "optim", optimizer).state.get(parameter, {}).items()
    }
    if isinstance(optimizer, ZeroRedundancyOptimizer):
        dist.all_gather_object(parts := [None] * dist.get_world_size(), slots)
        slots = {name: slot for part in parts for name, slot in part.items()}
    return values | slots | {"step": state["step"]}
