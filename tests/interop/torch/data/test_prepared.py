"""Loops of accelerate and Fabric, whose prepared objects go into `state` as they are."""

import os
import random

import numpy as np
import pytest

import confser as cs

torch = pytest.importorskip("torch")
accelerate = pytest.importorskip("accelerate")
L = pytest.importorskip("lightning")
from torch.utils.data import DataLoader

from confser.interop.torch import GlobalRandomState, ResumableLoader
from tests.interop.forking import KILLED, alone, die, on_ranks
from tests.interop.lightning.lightning_runs import (
    Noisy,
    Stream,
    digest,
)


def loop(root, library, wraps, dies_at=None, *, count=26, stream=False, stops_at=None):
    rank, ranks = (int(os.environ.get(name, default)) for name, default in [("RANK", 0), ("WORLD_SIZE", 1)])
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 3))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    torch.manual_seed(rank), random.seed(rank)
    loader = DataLoader(Stream(count), 2) if stream else DataLoader(Noisy(count), 2, shuffle=True)
    loader = ResumableLoader(loader) if wraps == "before" else loader
    state = {}
    if library == "accelerate":
        tool = state["accelerator"] = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        model, optimizer, schedule, loader = tool.prepare(model, optimizer, schedule, loader)
    else:
        tool = L.Fabric(accelerator="cpu", devices=ranks, strategy="ddp" if ranks > 1 else "auto")
        tool.launch()
        (model, optimizer), loader = tool.setup(model, optimizer), tool.setup_dataloaders(loader)
    loader = ResumableLoader(loader) if wraps == "after" else loader
    state |= {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader}
    state |= {"random": GlobalRandomState(), "step": 0}
    own = [torch.Generator().manual_seed(rank), np.random.default_rng(rank), random.Random(rank)]
    state["own"], state["shared"] = own, np.random.default_rng(0)
    store, seen = cs.Checkpoints(root, keep=[cs.Latest(1)]), []
    store.restore(state)

    def step(x, y):
        tool.backward(torch.nn.functional.cross_entropy(model(x), y))
        optimizer.step(), schedule.step(), optimizer.zero_grad()

    for epoch in range(loader.epoch, 2):
        for x, y, index in loader:
            if library == "accelerate":
                with tool.accumulate(model):
                    step(x, y)
            else:
                step(x, y)
            seen.append((epoch, index.tolist()))
            state["step"] += 1
            if state["step"] in (dies_at, stops_at):
                store.save(state["step"], state)
                if ranks > 1:
                    torch.distributed.barrier()
                return die() if dies_at else {"seen": seen}
    draws = [torch.rand(()).item(), random.random(), torch.rand((), generator=own[0]).item()]
    draws += [each.random() for each in (*own[1:], state["shared"])]
    return {"weights": digest(model.state_dict()), "seen": seen, "draws": draws}


def of_epoch(outcomes, epoch):
    return [index for each in outcomes for at, batch in each["seen"] if at == epoch for index in batch]


@pytest.mark.parametrize("wraps", ["before", "after", "never"])
@pytest.mark.parametrize("library", ["accelerate", "fabric"])
def test_ranks_share_the_data_and_resume_exactly(tmp_path, library, wraps):
    unbroken = on_ranks(2, loop, tmp_path / "a", library, wraps, count=20)
    assert sorted(of_epoch(unbroken, 0)) == sorted(of_epoch(unbroken, 1)) == list(range(20))
    assert of_epoch(unbroken, 0) != of_epoch(unbroken, 1)
    for step in 5, 8:  # On an epoch's last batch, and amid accumulation.
        assert on_ranks(2, loop, tmp_path / "b", library, wraps, step, count=20)[0] == KILLED
    resumed = on_ranks(2, loop, tmp_path / "b", library, wraps, count=20)
    assert resumed == [each | {"seen": each["seen"][8:]} for each in unbroken]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_stream_that_accelerate_dispatches(tmp_path, ranks):
    options = {"stream": True, "count": 9}
    unbroken = on_ranks(ranks, loop, tmp_path / "a", "accelerate", "after", **options)
    last = len(unbroken[0]["seen"]) // 2
    for step in last, last + 1:
        assert on_ranks(ranks, loop, tmp_path / "b", "accelerate", "after", step, **options)[0] == KILLED
    resumed = on_ranks(ranks, loop, tmp_path / "b", "accelerate", "after", **options)
    assert resumed == [each | {"seen": each["seen"][last + 1 :]} for each in unbroken]


@pytest.mark.parametrize(
    ("library", "before", "after"), [("fabric", 2, 3), ("accelerate", 1, 2), ("accelerate", 3, 1)]
)
def test_other_ranks_see_the_rest_of_the_epoch_and_draw_differently(tmp_path, library, before, after):
    first = on_ranks(before, loop, tmp_path, library, "before", stops_at=2)
    rest = on_ranks(after, loop, tmp_path, library, "before")
    assert sorted(of_epoch(first + rest, 0)) == list(range(26))
    distinct = [len(set(draws)) for draws in zip(*(each["draws"] for each in rest), strict=True)]
    assert distinct == [after] * 2 + [after if before > 1 else 1] * 3 + [1]


def save_a_loader_that_has_begun(path):
    loader = accelerate.Accelerator(cpu=True).prepare(DataLoader(range(9)))
    for _ in loader:
        cs.save(path, {"loader": loader})


def test_a_prepared_loader_whose_place_is_unknown_is_refused(tmp_path):
    with pytest.raises(cs.CheckpointError, match="call restore before the loop"):
        alone(save_a_loader_that_has_begun, tmp_path / "a.h5")
