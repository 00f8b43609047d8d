"""DTensors wherever they stand, and FSDP in the states that a run leaves it in."""

from itertools import product

import numpy as np
import pytest

import confser as cs

torch = pytest.importorskip("torch")

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from confser.interop.torch import TorchRanks
from tests.distributed.layouts import Net, backward, build, full, train, whole
from tests.distributed.worlds import world


def placements(folder):
    mesh, rank = init_device_mesh("cpu", (2, 2)), dist.get_rank()
    kinds = [
        *product([Replicate(), Shard(0), Shard(1)], repeat=2),
        (_StridedShard(0, split_factor=2), Shard(0)),
    ]
    kinds += [(_StridedShard(1, split_factor=2), Replicate())]
    for shape in (7, 12), (1, 4), (0, 4):
        values = torch.arange(np.prod(shape), dtype=torch.bfloat16).reshape(shape)
        tensors = [distribute_tensor(values, mesh, each, src_data_rank=None) for each in kinds]
        cs.save(folder / "all.h5", tensors)
        assert all(torch.equal(each, values) for each in cs.load(folder / "all.h5"))
        targets = [torch.zeros_like(each) for each in tensors[::-1]]
        cs.restore(folder / "all.h5", targets)
        assert all(
            torch.equal(a.to_local(), b.to_local()) for a, b in zip(targets, tensors[::-1], strict=True)
        )

    # Some ranks are outside its mesh, and one has no dimensions.
    some = distribute_tensor(torch.arange(5.0), DeviceMesh("cpu", [1, 3]), [Shard(0)])
    cs.save(folder / "some.h5", [some, distribute_tensor(torch.tensor(3.0), mesh, [Replicate()] * 2)])
    assert [each.tolist() for each in cs.load(folder / "some.h5")] == [[0, 1, 2, 3, 4], 3]

    def local(value, *where):
        return DTensor.from_local(torch.full((2,), float(value)), mesh, where)

    for where in (Replicate(), Shard(0)), (Partial(), Shard(0)):
        cs.save(folder / "own.h5", [local(rank, *where)])
        cs.restore(folder / "own.h5", target := [local(9, *where)])
        assert target[0].to_local().tolist() == [rank] * 2
    with pytest.raises(cs.CheckpointMismatchError, match="yet to be reduced"):
        cs.restore(folder / "own.h5", [local(9, Replicate(), Shard(0))])
    with pytest.raises(cs.CheckpointError, match="leave some of it out"):
        cs.save(folder / "never.h5", {f"w{rank}": local(0, Shard(0), Shard(0))})
    with pytest.raises(cs.CheckpointError, match="all must save it together"):
        cs.save(folder / "never.h5", tensors[1:2] + target, ranks=cs.Alone())
    with pytest.raises(cs.CheckpointError, match="cannot hold"):
        cs.save(folder / "never.h5", [target, object() if rank == 2 else None])
    assert not (folder / "never.h5").exists()


def test_every_placement(tmp_path):
    world(4, placements, tmp_path)


class Average:
    def __init__(self, model):
        self.shadow = {name: each.detach().clone() for name, each in model.named_parameters()}

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


class OwnLoading(torch.optim.Adam):
    def load_state_dict(self, state):
        super().load_state_dict(state)


def resumes(path, state, target, go_on=lambda state: train(state, 2)):
    cs.save(path, state)
    cs.restore(path, target)
    assert cs.differences(whole(go_on(target)), whole(go_on(state))) == []


def states_of_a_run(path):
    for optimizer in torch.optim.NAdam, OwnLoading, torch.optim.Adagrad:
        resumes(path, train(build("fsdp", 0, optimizer), 1), build("fsdp", 1, optimizer))

    # After an evaluation, the root's parameters are gathered.
    state, target = train(build("fsdp"), 1), build("fsdp", 1)
    with torch.no_grad():
        for each in state, target:
            each["model"](torch.zeros(1, dtype=torch.long))
    resumes(path, state, target)

    # In the midst of accumulating, also onto gradients that were zeroed in place.
    for _ in range(2):
        backward(state, part=1)
        resumes(path, state, build("fsdp", 1))
        backward(state)
        state["optimizer"].step()
        state["optimizer"].zero_grad(set_to_none=False)
        resumes(path, state, target)
    cs.save(path, state)
    for each in state, target:
        each["model"].set_requires_gradient_sync(False)
        backward(each)
        each["model"].set_requires_gradient_sync(True)
    with pytest.raises(cs.CheckpointError, match="has not reduced"):
        cs.save(path, state)
    cs.restore(path, target)
    cs.restore(path, state := build("fsdp", 1))
    assert cs.differences(whole(train(target, 1)), whole(train(state, 1))) == []

    with torch.device("meta"):
        model = Net()
    for part in model.up, model.down, model:
        fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
    resumes(path, state, {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "step": 0})

    target, calls = build("fsdp", 1), []
    target["model"].register_load_state_dict_post_hook(lambda model, keys: calls.append(full(model.up.bias)))
    expected = full(state["model"].up.bias)
    resumes(path, state, target)
    assert np.array_equal(calls, [expected])

    state, target = (build("fsdp", seed) for seed in (0, 1))
    for each in state, target:
        each["average"] = Average(each["model"])
        each["model"].up.mask = each["model"].up.bias.detach() > 0
        each["model"].up.register_buffer("cache", each["model"].up.bias.detach() * 2, persistent=False)
    target["average"].shadow, target["norm"] = {}, None  # As one that begins with the first step.
    state["norm"] = state["model"].up.bias.detach().sum()
    resumes(path, state, target)
    assert full(target["norm"]) == full(state["norm"])
    pairs = [
        (each["average"].shadow["up.bias"], each["model"].up.mask, each["model"].up.cache)
        for each in (state, target)
    ]
    assert all(torch.equal(a.to_local(), b.to_local()) for a, b in zip(*pairs, strict=True))

    untied = Net()
    untied.head.weight = nn.Parameter(untied.head.weight.detach() + 1)
    cs.save(path, fully_shard(untied, mesh=init_device_mesh("cpu", (2,))))
    with pytest.raises(cs.CheckpointMismatchError, match="shares memory"):
        cs.restore(path, target["model"])
    cs.save(path, target["model"])
    with pytest.raises(cs.CheckpointMismatchError, match="was tied"):
        cs.restore(path, untied)


def test_fsdp_resumes_from_each_state_of_a_run(tmp_path):
    world(2, states_of_a_run, tmp_path / "run.h5")


def copies_that_differ(path):
    mesh, values = init_device_mesh("cpu", (2, 2)), torch.full((4,), float(dist.get_rank()))
    for saved in values, DTensor.from_local(values[:2], mesh, [Replicate(), Shard(0)]):
        cs.save(path, [saved], ranks=TorchRanks())
        target = [distribute_tensor(torch.full((4,), 9.0), mesh, [Shard(0), Replicate()])]
        with pytest.raises(cs.CheckpointMismatchError, match="each had its own '0'"):
            cs.restore(path, target)
        assert full(target[0]).tolist() == [9] * 4
        cs.restore(path, target, rank=2)
    assert full(target[0]).tolist() == [2, 2, 3, 3]


def test_copies_that_differ_are_not_mixed_on_another_mesh(tmp_path):
    world(4, copies_that_differ, tmp_path / "run.h5")


def left_empty(folder):
    def start(device):
        with torch.device(device):
            model = nn.Linear(2, 2)
            model.register_buffer("powers", torch.tensor([1, 0.1]), persistent=False)
        return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))

    store = cs.Checkpoints(folder)
    store.restore(model := start("cpu"))
    store.save(1, model)
    (target := start("meta").to_empty(device="cpu")).powers.zero_()
    with pytest.raises(cs.CheckpointMismatchError, match="'powers' is"):
        store.restore(target)
    store.restore(target, settings="saved")
    assert torch.equal(target.powers, model.powers)


def test_what_to_empty_left_in_a_buffer_does_not_pass_for_a_setting(tmp_path):
    world(2, left_empty, tmp_path)


class Before(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k = nn.Linear(3, 5), nn.Linear(3, 5)

    def forward(self, x):
        return torch.cat([self.q(x), self.k(x)])


def stepped(model):
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer, "step": 0}


def save_before(path):
    cs.save(path, old := stepped(Before()))
    return whole(old)


def restore_fused(path):
    @cs.versioned("tests.Fused", version=2)
    class Fused(nn.Module):
        def __init__(self):
            super().__init__()
            self.qk = nn.Linear(3, 10)

        def forward(self, x):
            return self.qk(x)

        @cs.weights_migration(from_version=1)
        def _fuse(weights):
            weights.join(["q", "k"], "qk", axis=0)

    cs.restore(path, new := stepped(Fused()))
    cs.save(path, new)
    cs.restore(path, again := stepped(Fused()))
    return whole(again)


def test_weights_are_migrated_between_shards(tmp_path):
    before, after = world(2, save_before, tmp_path / "a.h5")[0], world(3, restore_fused, tmp_path / "a.h5")[0]
    for name in "weight", "bias/exp_avg":
        assert np.array_equal(after[f"qk.{name}"], np.concatenate([before[f"q.{name}"], before[f"k.{name}"]]))


def copies_that_differ_in_a_module(path):
    mesh = init_device_mesh("cpu", (2, 2))

    def module(placements, value, *names):
        local = torch.full((4 // len(names) // 2,), float(value))
        weights = {name: nn.Parameter(DTensor.from_local(local.clone(), mesh, placements)) for name in names}
        return nn.ParameterDict(weights)

    hooked = module([Shard(0), Replicate()], 9, "a", "b")
    hooked.register_load_state_dict_post_hook(lambda *arguments: None)
    joined = module([Shard(0), Replicate()], 9, "both")
    cs.save(path, module([Replicate(), Shard(0)], dist.get_rank(), "a", "b"))
    for target, edit in (
        (hooked, None),
        (joined, {"": lambda weights: weights.join(["a", "b"], "both", axis=0)}),
    ):
        with pytest.raises(cs.CheckpointMismatchError, match="each had its own") as caught:
            cs.restore(path, target, edit=edit)
        assert {value for each in target.values() for value in full(each).tolist()} == {9}
        cs.restore(path, target, edit=edit, **{caught.value.remedy.name: caught.value.remedy.value})
        assert [value for each in target.values() for value in full(each).tolist()] == [0, 1, 0, 1]


def test_copies_that_differ_are_not_mixed_through_a_hook_or_an_edit(tmp_path):
    world(4, copies_that_differ_in_a_module, tmp_path / "run.h5")
