"""What a script's hooks change is part of the run, under both trainers."""

import os

import pytest

import confser as cs

for name in "lightning", "transformers", "peft":
    pytest.importorskip(name)
from tests.interop.forking import KILLED, alone
from tests.interop.hooked_runs import fit, train
from tests.interop.lightning.test_lightning import cases

SETUPS = {
    "values as an epoch starts": (fit, [7, 11], {"start": "values", "unfreezes": True}),
    "values as it ends, and a sampler's": (fit, [7], {"end": "values", "validated": True}),
    "with persistent workers": (fit, [7], {"start": "values", "persistent": True}),
    "a transform in each epoch": (fit, [7, 9], {"start": "a transform"}),
    "a transform in one epoch": (fit, [7, 11], {"start": "one transform"}),
    "loaders built in each epoch": (fit, [7], {"build": True, "reload": 1}),
    "loaders built in every second": (fit, [7], {"build": True, "reload": 2}),
    "Transformers, values": (train, [6], {"start": "values", "end": "values"}),
    "Transformers, a transform and the weights": (train, [6], {"start": "by epoch", "shrinks": True}),
    "Transformers, a subclass and a stopped epoch": (train, [2], {"anneals": True, "stops": 2}),
}


SLOW = ["with persistent workers", "a transform in each epoch", "loaders built in each epoch"]


@pytest.mark.parametrize("case", cases(SETUPS, SETUPS.keys() - SLOW))
def test_a_killed_run_ends_the_same(tmp_path, case):
    run, kills, setup = case
    for at in kills:
        assert alone(run, tmp_path / "b", at, **setup) == KILLED
    assert alone(run, tmp_path / "b", **setup) == alone(run, tmp_path / "a", **setup)


@pytest.mark.parametrize("run", [fit, train])
def test_a_transform_that_no_hook_makes_again_is_an_error(tmp_path, run):
    assert alone(run, tmp_path, 7, end="a transform") == KILLED
    with pytest.raises(
        cs.CheckpointError, match=r"replaced train_dataloader.*\.dataset\.transform"
    ) as caught:
        alone(run, tmp_path, end="a transform")
    assert caught.value.remedy.name == "ignore_data_skip"
    assert "result" in alone(run, tmp_path, end="a transform", skips=True)


def test_a_scripts_own_save_in_a_step_that_never_ends_falls_back_or_is_refused(tmp_path):
    own = tmp_path / "own.ckpt"
    assert alone(fit, tmp_path, 1, own=own) == KILLED
    with pytest.raises(cs.CheckpointError, match="in the midst of a step that never ended"):
        alone(fit, tmp_path, own=own)
    assert alone(fit, tmp_path, 2, own=own, accepts=True) == KILLED
    own.unlink()
    assert alone(fit, tmp_path, 6, own=own) == KILLED
    assert alone(fit, tmp_path, own=own)["result"] == alone(fit, tmp_path / "a")["result"]
    assert sorted(os.listdir(tmp_path)) == ["a", "own.ckpt"]
