"""FSDP2, HSDP, tensor parallelism and ZeRO on real ranks, against what torch gathers and what DCP reads."""

import random
import runpy
import shutil

import numpy as np
import pytest

import confser as cs

torch = pytest.importorskip("torch")

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.numpy import load_file
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils.data import DataLoader, DistributedSampler

from confser.cli import main
from confser.interop.torch import ResumableLoader
from tests.distributed.launching import ROOT
from tests.distributed.layouts import build, train, whole
from tests.distributed.worlds import world

LAYOUTS = {2: ["fsdp", "tp", "zero"], 3: ["fsdp", "ddp", "zero"], 4: ["hsdp", "fsdp+tp"]}
SAVED = [f"{layout}-{size}" for size in (2, 4) for layout in LAYOUTS[size]] + ["plain-1"]


def save_each(folder):
    size, found = dist.get_world_size(), {}
    for layout in LAYOUTS[size]:
        state, name = train(build(layout), 2), f"{layout}-{size}"
        with cs.Checkpoints(folder / name, background=layout in ("hsdp", "zero")) as store:
            store.restore(build(layout))
            found[name] = whole(state)
            store.save(2, state)
            train(state, 2)
        resumed = build(layout, seed=1)
        assert cs.Checkpoints(folder / name).restore(resumed) == 2
        assert cs.differences(whole(train(resumed, 2)), whole(state)) == [], name
    return found


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, plain = tmp_path_factory.mktemp("sharded"), train(build("plain"), 2)
    cs.Checkpoints(folder / "plain-1").save(2, plain)
    return folder, world(2, save_each, folder)[0] | world(4, save_each, folder)[0] | {"plain-1": whole(plain)}


def restore_each(folder, expected):
    for layout in LAYOUTS[dist.get_world_size()]:
        for number, name in enumerate(SAVED):
            state = train(build(layout, seed=1), number % 2)
            cs.restore(folder / name / "step-00000002.h5", state)
            assert cs.differences(whole(state), expected[name]) == [], (name, layout)
            train(state, 1)


@pytest.mark.parametrize("size", LAYOUTS)
def test_any_layout_restores_into_any_other(saved, size):
    world(size, restore_each, *saved)


@pytest.mark.parametrize("name", SAVED)
def test_one_process_reads_it_with_every_tool(saved, name, tmp_path):
    path, expected = saved[0] / name / "step-00000002.h5", saved[1][name]
    cs.verify(path)
    cs.consolidate(path, tmp_path / "one.h5")
    for file in path, tmp_path / "one.h5":
        cs.restore(file, state := build("plain", seed=1))
        assert cs.differences(whole(state), expected) == []
        loaded = cs.load(file)
        assert loaded["model"]["head.weight"].data_ptr() == loaded["model"]["embed.weight"].data_ptr()
        assert np.array_equal(loaded["optimizer"]["state"]["up.bias"]["exp_avg"], expected["up.bias/exp_avg"])
    with cs.open(path) as file:
        assert np.array_equal(
            file.array("model/down.weight")[3:8, 10:30], expected["down.weight"][3:8, 10:30]
        )
    for command in (
        ["inspect", path],
        ["diff", path, tmp_path / "one.h5"],
        ["convert", path, tmp_path / "w.safetensors"],
    ):
        with pytest.raises(SystemExit, match="0"):
            main(list(map(str, command)))
    assert np.array_equal(load_file(tmp_path / "w.safetensors")["up.weight"], expected["up.weight"])


@pytest.mark.parametrize("name", SAVED[:-1])
def test_each_value_is_written_once_and_every_rank_has_a_share(saved, name):
    path = saved[0] / name / "step-00000002.h5"
    sizes = [
        sum(array.nbytes for array in {id(each): each for _, each in cs.walk_arrays(tree)}.values())
        for tree in (cs.load(shard, raw=True) for shard in cs.read_index(path).shards)
    ]
    total = sum(np.asarray(each).nbytes for each in saved[1][name].values())
    assert sum(sizes) <= total
    assert min(sizes) > total / len(sizes) / 2


def through_dcp(folder, saving):
    state = train(build("fsdp", seed=0 if saving else 1), 2 if saving else 0)
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    if saving:
        dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=folder / "dcp")
        return cs.save(folder / "run.h5", state)
    dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=folder / "dcp")
    set_state_dict(state["model"], state["optimizer"], model_state_dict=model, optim_state_dict=optimizer)
    cs.restore(folder / "run.h5", ours := build("fsdp", seed=2))
    return cs.differences(whole(train(ours, 2)), whole(train(state | {"step": 2}, 2)))


def test_a_resharded_run_goes_on_as_it_does_under_dcp(tmp_path):
    world(2, through_dcp, tmp_path, True)
    assert world(3, through_dcp, tmp_path, False) == [[]] * 3


class Counting(torch.optim.SGD):
    steps = 0

    def step(self, closure=None):
        self.steps += 1
        return super().step(closure)


def counted(path):
    for before, after in ("zero", "zero"), ("fsdp", "zero"), ("zero", "fsdp"):
        state, target = (build(layout, optimizer=Counting) for layout in (before, after))
        for each in state, target:
            each["schedule"] = torch.optim.lr_scheduler.StepLR(each["optimizer"], 1)
        cs.save(path, train(state, 2))
        cs.restore(path, target)
        assert getattr(target["optimizer"], "optim", target["optimizer"]).steps == 2


def test_under_zero_an_optimizer_keeps_its_attributes(tmp_path):
    world(2, counted, tmp_path / "run.h5")


def past_damage(folder):
    store, state = cs.Checkpoints(folder), train(build("fsdp"), 1)
    store.save(1, state)
    expected = whole(state)
    store.save(2, train(state, 1))
    if dist.get_rank() == 0:
        shard = cs.read_index(store.path(2)).shards[1]
        data = bytearray(shard.read_bytes())
        data[data.index(cs.load(shard, raw=True)["boxes"].popitem()[1].tobytes())] ^= 1
        shard.write_bytes(data)
    dist.barrier()
    before = whole(target := build("fsdp", seed=1))
    with pytest.raises(cs.CorruptCheckpointError, match="rank-1"):
        cs.restore(store.path(2), target)
    assert cs.differences(whole(target), before) == []
    with pytest.warns(cs.ConfserWarning, match="using step-00000001"):
        assert cs.Checkpoints(folder).restore(target) == 1
    assert cs.differences(whole(target), expected) == []
    with pytest.raises(cs.CheckpointMismatchError, match="extra"):
        cs.Checkpoints(folder).restore(target | ({"extra": 0} if dist.get_rank() else {}))


def test_damage_that_one_rank_meets_sends_all_back_a_step(tmp_path):
    world(2, past_damage, tmp_path)


def own_shard_only(path):
    cs.save(path, state := train(build("fsdp"), 1))
    own = path.parent / str(dist.get_rank()) / path.name
    shard = cs.read_index(path).shards[dist.get_rank()]
    (own.parent / shard.parent.name).mkdir(parents=True)
    shutil.copy(path, own)
    shutil.copy(shard, own.parent / shard.parent.name)
    cs.restore(own, target := build("fsdp", seed=1))
    return cs.differences(whole(target), whole(state))


def test_on_the_same_layout_a_rank_needs_only_its_own_shard(tmp_path):
    assert world(3, own_shard_only, tmp_path / "run.h5") == [[]] * 3


def on_other_meshes(folder):
    """Ranks of one tensor-parallel group read the same batches."""
    rank, data, rows = dist.get_rank(), list(range(48)), []
    for step, (groups, number) in enumerate([(2, rank // 2), (2, rank % 2), (4, rank), (1, 0)]):
        sampler = DistributedSampler(data, groups, number)
        store = cs.Checkpoints(folder)
        store.restore(state := {"loader": ResumableLoader(DataLoader(data, 2, sampler=sampler), seed=0)})
        for count, batch in enumerate(state["loader"]):
            rows += [(step, row) for row in batch.tolist()]
            if count == 1 and groups > 1:
                store.save(step, state)
                break
    return rows


def test_an_epoch_is_finished_by_as_many_ranks_on_another_mesh(tmp_path):
    used = {each for rows in world(4, on_other_meshes, tmp_path) for each in rows}
    assert sorted(row for _, row in used) == list(range(48))


def example(folder, steps):
    random.seed(0), np.random.seed(0)  # noqa: NPY002
    rows = list(runpy.run_path(ROOT / "docs/examples/fsdp.py")["train"](folder, steps))
    return rows, torch.rand(()).item()


def test_the_guides_loop_goes_on_exactly_on_2_ranks_and_finishes_its_epoch_on_3(tmp_path):
    first = world(2, example, tmp_path / "resumed", 6)
    shutil.copytree(tmp_path / "resumed", tmp_path / "grown")
    for folder in "straight", "resumed":
        world(2, example, tmp_path / folder, 14)
    ends = [cs.load(tmp_path / folder / "step-00000014.h5", raw=True) for folder in ("straight", "resumed")]
    assert cs.differences(*ends) == []

    later = world(3, example, tmp_path / "grown", 10)
    assert sorted(row for rows, _ in first + later for row in rows) == list(range(96))
    assert len({draw for _, draw in later}) == 3
