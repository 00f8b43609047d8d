"""Checkpoints of a real optimizer."""

import h5py
import numpy as np
import pytest

import confser as cs


def stepped(names, steps):
    optimizer = cs.Optimizer({name: np.ones((2, 3), np.float32) for name in names}, cs.Adam(0.1))
    for _ in range(steps):
        step(optimizer)
    return optimizer


def step(optimizer):
    optimizer.step({name: weight * len(name) for name, weight in optimizer.params.items()})


def test_a_model_that_views_its_optimizer_still_trains_after_a_load(tmp_path):
    optimizer = stepped(["dense0/weight"], 2)
    cs.save(tmp_path / "a.h5", {"model": dict(optimizer.params), "optimizer": optimizer})
    with h5py.File(tmp_path / "a.h5") as file:
        assert np.array_equal(file["optimizer/state/dense0/weight/m"], optimizer.state["dense0/weight"]["m"])
    loaded = cs.load(tmp_path / "a.h5")
    step(optimizer)
    step(loaded["optimizer"])
    assert cs.differences(loaded["model"], dict(optimizer.params)) == []


@pytest.mark.parametrize("names", [["a", "bb"], ["bb", "a"]])
def test_state_arrives_by_name_in_an_optimizer_that_never_stepped(tmp_path, names):
    saved, target = stepped(["a", "bb"], 3), stepped(names, 0)
    cs.save(tmp_path / "a.h5", {"model": dict(saved.params), "optimizer": saved})
    cs.restore(tmp_path / "a.h5", {"model": dict(target.params), "optimizer": target})
    step(saved)
    step(target)
    assert cs.differences(saved, target) == []
