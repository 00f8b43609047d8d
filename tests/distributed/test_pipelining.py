"""torch's own pipeline schedule, with stages that are saved by one call and need no `ranks=`."""

import pytest

import confser as cs

torch = pytest.importorskip("torch")

import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from confser.interop.torch import GlobalRandomState
from tests.distributed.worlds import world


class Layers(nn.ModuleDict):
    def forward(self, x):
        for layer in self.values():
            x = layer(x).tanh()
        return x


def state_of(seed, rank=0, size=1):
    torch.manual_seed(seed)
    layers = [(str(number), nn.Linear(4, 4)) for number in range(6)]
    model = Layers(layers[6 * rank // size : 6 * (rank + 1) // size])
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "rng": GlobalRandomState()}


def train(folder, seed):
    rank, size = dist.get_rank(), dist.get_world_size()
    store, state = cs.Checkpoints(folder), state_of(seed, rank, size)
    step = store.restore(state) or 0
    stage = PipelineStage(state["model"], rank, size, torch.device("cpu"))
    inputs = [torch.arange(16.0).view(4, 4)] if rank == 0 else []
    ScheduleGPipe(stage, 4, nn.functional.mse_loss).step(*inputs, target=torch.ones(4, 4))
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    store.save(step + 1, state)


def without_a_layer(folder):
    state = state_of(0, dist.get_rank(), 3)
    if dist.get_rank() == 1:
        del state["model"]["3"]
        state["optimizer"] = torch.optim.Adam(state["model"].parameters())
    with pytest.raises(cs.CheckpointMismatchError, match=r"no rank has 'model/3\.bias'"):
        cs.Checkpoints(folder).restore(state)
    if dist.get_rank() == 0:  # The whole model needs no other rank.
        assert cs.Checkpoints(folder).restore(state_of(0), only="model") == 2


def test_two_stages_go_on_as_three_and_then_as_one_model(tmp_path):
    for size in 2, 3:
        world(size, train, tmp_path, size)
    world(3, without_a_layer, tmp_path)
    cs.Checkpoints(tmp_path).restore(state := state_of(0))
    expected = state_of(2)
    for _ in range(2):
        nn.functional.mse_loss(expected["model"](torch.arange(16.0).view(4, 4)), torch.ones(4, 4)).backward()
        expected["optimizer"].step()
        expected["optimizer"].zero_grad()
    # The schedule adds up four small batches, so the last bits differ.
    torch.testing.assert_close(state["model"].state_dict(), expected["model"].state_dict())
    torch.testing.assert_close(*(each["optimizer"].state_dict()["state"] for each in (state, expected)))
