"""Transformers runs that are killed in real processes end as unbroken ones do."""

import json
import os
import shutil

import pytest

import confser as cs

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytest.importorskip("lightning")
from tests.interop.forking import KILLED, alone, on_ranks
from tests.interop.lightning.test_lightning import (
    cases,
    command,
    flip,
    results,
)
from tests.interop.transformers.transformers_runs import (
    new_model,
    train,
)

BEST = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
EPOCHS = {"save_strategy": "epoch", "logging_strategy": "epoch", "num_train_epochs": 4, "count": 8}
WORKERS = {"dataloader_num_workers": 2}
SETUPS = {
    "each step": {"eval_on_start": True, "logging_strategy": "epoch"},
    "each epoch": EPOCHS,
    "accumulation, best": {"gradient_accumulation_steps": 2, "num_train_epochs": 3, **BEST},
    "early stopping": {"patience": 6, "save_total_limit": 1, **BEST},
    "workers, LoRA": {"lora": True, **WORKERS},
    "persistent workers, bf16": {"bf16": True, "dataloader_persistent_workers": True, **WORKERS},
    "a shuffled stream": {"data": "stream", "max_steps": 8, "gradient_accumulation_steps": 2},
    "a stream with workers": {"data": "stream", "max_steps": 8, **WORKERS},
    "a subclass with its own loader": {"kind": "subclass", "max_steps": 8},
    "2 ranks": {"ranks": 2, "count": 36},
    "3 ranks": {"ranks": 3, "count": 60, "gradient_accumulation_steps": 2, "num_train_epochs": 3},
    "a stream on 2 ranks": {"ranks": 2, "data": "stream", "count": 31, "max_steps": 8},
}


QUICK = ["early stopping", "workers, LoRA", "a shuffled stream"]


@pytest.mark.parametrize("setup", cases(SETUPS, QUICK))
def test_a_run_that_is_killed_twice_ends_the_same(tmp_path, setup):
    ranks, setup = setup.get("ranks", 1), {key: each for key, each in setup.items() if key != "ranks"}
    unbroken = on_ranks(ranks, train, tmp_path / "a", **setup)
    for at in unbroken[0]["hooks"] // 3, 5:
        assert on_ranks(ranks, train, tmp_path / "b", at, **setup)[0] == KILLED
    resumed = on_ranks(ranks, train, tmp_path / "b", **setup)
    assert results(resumed) == results(unbroken)
    assert resumed[0]["steps"] < unbroken[0]["steps"]


@pytest.mark.stress
@pytest.mark.parametrize("how", ["kill", "terminate"])
@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
def test_a_run_may_be_stopped_at_any_hook(tmp_path, setup, how):
    ranks, setup = setup.get("ranks", 1), {key: each for key, each in setup.items() if key != "ranks"}
    unbroken = on_ranks(ranks, train, tmp_path / "a", **setup)
    for at in range(1, unbroken[0]["hooks"] + (how == "kill")):
        stopped = on_ranks(ranks, train, tmp_path / str(at), at, how, **setup)[0]
        assert stopped == KILLED or stopped["exit"] == 143
        assert results(on_ranks(ranks, train, tmp_path / str(at), **setup)) == results(unbroken), at


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return alone(train, tmp_path_factory.mktemp("unbroken"))["result"]


@pytest.fixture(scope="module")
def killed_once(tmp_path_factory):
    """With the checkpoints 2 and 3."""
    root = tmp_path_factory.mktemp("killed")
    assert alone(train, root, 7) == KILLED
    return root


@pytest.fixture
def killed(killed_once, tmp_path):
    return shutil.copytree(killed_once, tmp_path / "run")


def test_without_random_data_it_has_the_bits_of_transformers_also_from_its_checkpoints(tmp_path):
    stock = alone(train, tmp_path / "a", data="plain", kind="stock", resume=None)["result"]
    assert alone(train, tmp_path / "b", data="plain")["result"] == stock
    alone(train, tmp_path / "c", 7, data="plain", kind="stock", resume=None)
    resumed = alone(train, tmp_path / "c", 3, data="plain") and alone(train, tmp_path / "c", data="plain")
    assert (resumed["result"]["weights"], resumed["steps"]) == (stock["weights"], 6)


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("model.safetensors", flip),
        pytest.param("confser.h5", flip, marks=pytest.mark.stress),
        pytest.param("optimizer.pt", os.unlink, marks=pytest.mark.stress),
        ("confser.h5", os.unlink),
    ],
)
def test_damage_is_named_and_passed_over(killed, unbroken, name, harm):
    harm(killed / "checkpoint-3" / name)
    resumed = alone(train, killed)
    assert (resumed["result"], resumed["steps"]) == (unbroken, 8)
    assert "checkpoint-3" in resumed["warnings"][0] and name in resumed["warnings"][0]
    assert sorted(os.listdir(killed)) == ["_damaged-1-checkpoint-3", "checkpoint-10", "checkpoint-9"]


def test_with_no_sound_checkpoint_it_does_not_start_again(killed):
    for path in killed.glob("*/optimizer.pt"):
        flip(path)
    for resume in True, str(killed / "checkpoint-3"):
        with pytest.raises(cs.DamageError, match=r"checkpoint-3 is damaged: 'optimizer\.pt'"):
            alone(train, killed, resume=resume)
    assert sorted(os.listdir(killed)) == ["checkpoint-2", "checkpoint-3"]


@pytest.mark.parametrize("step", [1, 4])
def test_a_kill_amid_a_save_leaves_the_only_checkpoint(tmp_path, unbroken, step):
    assert alone(train, tmp_path, save_total_limit=1, dies_in=(step, "_save_rng_state")) == KILLED
    resumed = alone(train, tmp_path, save_total_limit=1)
    assert (resumed["result"], resumed["steps"]) == (unbroken, 11 - step)


@pytest.mark.parametrize(
    ("before", "after", "steps"),
    [(1, 2, 4 + 4 + 6), pytest.param(2, 1, 4 + 4 + 12, marks=pytest.mark.stress)],
)
def test_on_other_ranks_every_epoch_is_finished_and_the_schedule_with_them(tmp_path, before, after, steps):
    """An epoch is 12 batches. Four steps come before the change, and another kill after it."""
    setup = {"count": 48, "logging_steps": 1, "eval_strategy": "no"}
    assert on_ranks(before, train, tmp_path, 9, **setup)[0] == KILLED
    assert on_ranks(after, train, tmp_path, 5, **setup)[0] == KILLED
    result = on_ranks(after, train, tmp_path, **setup)[0]["result"]
    assert result["step"] == steps
    assert result["logged"][-2]["learning_rate"] == pytest.approx(0.02 / (steps - 2))


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.stress), 2])
def test_sigterm_to_all_processes_of_one_rank_saves_the_step_and_stops(tmp_path, ranks):
    setup = EPOCHS | {"count": 8 * ranks, "num_train_epochs": 2} | (WORKERS if ranks == 1 else {})
    unbroken = on_ranks(ranks, train, tmp_path / "a", **setup)
    stopped = on_ranks(ranks, train, tmp_path / "b", 2, "terminate", **setup)
    assert [each["exit"] for each in stopped] == [143] * ranks
    # The end of the epoch saves the same step again.
    assert on_ranks(ranks, train, tmp_path / "b", dies_in=(2, "_save_rng_state"), **setup)[0] == KILLED
    resumed = on_ranks(ranks, train, tmp_path / "b", **setup)
    assert (results(resumed), resumed[0]["steps"]) == (results(unbroken), 2)


def test_the_frameworks_tools_read_the_folders(killed, tmp_path):
    transformers.AutoModelForCausalLM.from_pretrained(killed / "checkpoint-3")
    assert alone(train, killed, kind="stock", max_steps=4)["steps"] == 1
    assert alone(train, killed)["steps"] == 6
    alone(train, tmp_path / "lora", lora=True, max_steps=1)
    peft.PeftModel.from_pretrained(new_model(), tmp_path / "lora/checkpoint-1")


def test_the_commands_take_the_folder(killed):
    listed = json.loads(command("inspect", killed, "--json").stdout)["checkpoints"]
    assert [(each["step"], each["resumes"]) for each in listed] == [(2, "exactly"), (3, "exactly")]
    flip(killed / "checkpoint-3/model.safetensors")
    result = command("verify", killed)
    assert (result.returncode, result.stdout.count("sound")) == (1, 1)
    assert "model.safetensors" in result.stderr
