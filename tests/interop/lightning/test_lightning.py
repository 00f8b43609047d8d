"""Lightning runs that are killed in real processes end as unbroken ones do."""

import io
import os
import shutil
import subprocess
import sys

import pytest

import confser as cs
from confser.interop import seals

torch = pytest.importorskip("torch")
pytest.importorskip("lightning")
from tests.interop.forking import KILLED, alone, on_ranks
from tests.interop.lightning.lightning_runs import (
    Net,
    fit,
)

MID_EPOCH = {"val_check_interval": 3, "accumulate_grad_batches": 2}
SETUPS = {
    "each step": {},
    "best, with validation amid accumulation": {"saves": "best", **MID_EPOCH},
    "early stopping": {"saves": "best", "patience": 2, "max_epochs": 9, "count": 8},
    "early stopping in mid-epoch": {"patience": 2, "val_check_interval": 2},
    "workers": {"workers": 2, "max_epochs": 2},
    "persistent workers, bf16": {
        "workers": 2,
        "persistent": True,
        "precision": "bf16-mixed",
        "max_epochs": 2,
    },
    "stream": {"data": "stream", "accumulate_grad_batches": 2},
    "stream with workers": {"data": "stream", "workers": 2, "persistent": True, "max_epochs": 2},
    "two loaders": {"data": "two"},
    "two streams": {"data": "two streams"},
    "limits": {"saves": "best", "max_steps": 8, "limit_train_batches": 3},
    "reloading": {"saves": "link", "reload_dataloaders_every_n_epochs": 1},
    "a subclass of ModelCheckpoint": {"saves": "subclass", **MID_EPOCH},
    "best weights only": {"saves": "weights"},
    "weight averaging": {"averages": True, "max_epochs": 4, "count": 16},
    "2 ranks": {"ranks": 2, "count": 40, "max_epochs": 2},
    "3 ranks": {"ranks": 3, "count": 60, "max_epochs": 2, "saves": "best", **MID_EPOCH},
    "FSDP2, in shards": {"ranks": 2, "count": 40, "max_epochs": 2, "shards": True, **MID_EPOCH},
    "FSDP2, in one file": {"ranks": 2, "count": 40, "max_epochs": 2, "shards": False},
}


def cases(setups, quick):
    return [
        pytest.param(each, id=name, marks=() if name in quick else pytest.mark.stress)
        for name, each in setups.items()
    ]


QUICK = [
    "each step",
    "early stopping in mid-epoch",
    "persistent workers, bf16",
    "two streams",
    "2 ranks",
]


def results(outcomes):
    return [each["result"] for each in outcomes]


def files_in(root):
    return sorted(os.listdir(root / "checkpoints"))


@pytest.mark.parametrize("setup", cases(SETUPS, QUICK))
def test_a_run_that_is_killed_twice_ends_the_same(tmp_path, setup):
    ranks, setup = setup.get("ranks", 1), {key: each for key, each in setup.items() if key != "ranks"}
    unbroken = on_ranks(ranks, fit, tmp_path / "a", **setup)
    for at in unbroken[0]["hooks"] // 2, 4:
        assert on_ranks(ranks, fit, tmp_path / "b", at, **setup)[0] == KILLED
    # Another seed shows that nothing comes from the script's own.
    resumed = on_ranks(ranks, fit, tmp_path / "b", seed=7 if ranks == 1 else 0, **setup)
    assert results(resumed) == results(unbroken)
    assert resumed[0]["batches"] < unbroken[0]["batches"]
    assert resumed[0]["warnings"] == []


@pytest.mark.stress
@pytest.mark.parametrize("how", ["kill", "terminate"])
@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
def test_a_run_may_be_stopped_at_any_hook(tmp_path, setup, how):
    ranks, setup = setup.get("ranks", 1), {key: each for key, each in setup.items() if key != "ranks"}
    unbroken = on_ranks(ranks, fit, tmp_path / "a", **setup)
    for at in range(1, unbroken[0]["hooks"] + (how == "kill")):
        stopped = on_ranks(ranks, fit, tmp_path / str(at), at, how, **setup)[0]
        assert stopped == KILLED or stopped["exit"] == 143
        assert results(on_ranks(ranks, fit, tmp_path / str(at), **setup)) == results(unbroken), at


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    root = tmp_path_factory.mktemp("unbroken")
    return alone(fit, root) | {"root": root}


@pytest.fixture(scope="module")
def killed_once(tmp_path_factory):
    """In the second epoch, after step 7."""
    root = tmp_path_factory.mktemp("killed") / "run"
    assert alone(fit, root, 12) == KILLED
    return root, shutil.copytree(root, root.with_name("copy"))


@pytest.fixture
def killed(killed_once):
    """Always at the same path, since Lightning forgets its best checkpoints when they move."""
    root, copy = killed_once
    shutil.rmtree(root)
    return shutil.copytree(copy, root)


def flip(path, at=0.5):
    data = bytearray(path.read_bytes())
    data[int(at * (len(data) - 1))] ^= 4
    path.write_bytes(data)


def test_lightning_alone_drifts(tmp_path):
    unbroken = alone(fit, tmp_path / "a", stock=True)
    alone(fit, tmp_path / "b", 12, stock=True)
    assert alone(fit, tmp_path / "b", stock=True)["result"]["weights"] != unbroken["result"]["weights"]


def test_it_trains_on_each_sample_once_an_epoch_and_leaves_lightnings_files(tmp_path, unbroken):
    for epoch in range(3):
        seen = [index for at, batch in unbroken["result"]["seen"] if at == epoch for index in batch]
        assert sorted(seen) == list(range(20)) != seen
    stock = alone(fit, tmp_path, stock=True)
    assert stock["result"]["logged"].keys() == unbroken["result"]["logged"].keys()
    ours, theirs = (torch.load(root / "checkpoints/last.ckpt") for root in (unbroken["root"], tmp_path))
    assert ours.keys() - theirs.keys() == {"confser"}
    assert (ours["epoch"], ours["global_step"]) == (theirs["epoch"], theirs["global_step"])
    assert len(files_in(tmp_path)) == len(files_in(unbroken["root"]))


@pytest.mark.parametrize(
    ("harm", "names", "batches"),
    [
        (flip, ["last.ckpt"], 8),
        (lambda path: path.write_bytes(path.read_bytes()[:999]), ["last.ckpt", "epoch=1-step=7.ckpt"], 10),
    ],
)
def test_damage_is_named_and_passed_over(killed, unbroken, harm, names, batches):
    for name in names:
        harm(killed / "checkpoints" / name)
    resumed = alone(fit, killed)
    assert resumed["result"] == unbroken["result"]
    assert resumed["batches"] == batches
    assert all(any(name in warning for warning in resumed["warnings"]) for name in names)
    assert files_in(killed) == sorted(files_in(unbroken["root"]) + [f"{name}.damaged" for name in names])


def test_the_folder_may_be_a_url(tmp_path, unbroken):
    url = f"bucket:/{tmp_path}/far"
    assert alone(fit, tmp_path, 12, url=url) == KILLED
    flip(tmp_path / "far/last.ckpt")
    resumed = alone(fit, tmp_path, url=url)
    assert (resumed["result"], resumed["batches"]) == (unbroken["result"], 8)
    assert sorted(os.listdir(tmp_path / "far")) == [*files_in(unbroken["root"]), "last.ckpt.damaged"]


def test_with_no_sound_checkpoint_it_does_not_start_again(killed):
    for path in (killed / "checkpoints").iterdir():
        flip(path)
    before = files_in(killed)
    for path in "last", killed / "checkpoints/last.ckpt":
        with pytest.raises(cs.DamageError, match=r"last\.ckpt is damaged"):
            alone(fit, killed, ckpt_path=path)
    assert files_in(killed) == before


def test_a_save_of_several_files_is_finished_after_a_kill_amid_them(tmp_path):
    unbroken = alone(fit, tmp_path / "a", max_epochs=1, saves="weights")
    alone(fit, tmp_path / "b", max_epochs=1, saves="weights", val_check_interval=5)
    (tmp_path / "b/checkpoints/epoch=0-step=5.ckpt").unlink()
    resumed = alone(fit, tmp_path / "b", max_epochs=1, saves="weights", val_check_interval=5)
    assert resumed["result"]["best"] == unbroken["result"]["best"]


@pytest.mark.parametrize(
    "setup", [{"saves": "best", "workers": 2, **MID_EPOCH}, {"saves": "none", "ranks": 2}]
)
def test_sigterm_to_all_processes_of_one_rank_saves_the_step_and_stops(tmp_path, setup):
    ranks, setup = setup.get("ranks", 1), {key: each for key, each in setup.items() if key != "ranks"}
    unbroken = on_ranks(ranks, fit, tmp_path / "a", **setup)
    assert [each["exit"] for each in on_ranks(ranks, fit, tmp_path / "b", 2, "terminate", **setup)] == [
        143
    ] * ranks
    resumed = on_ranks(ranks, fit, tmp_path / "b", **setup)
    assert results(resumed) == results(unbroken)
    assert resumed[0]["batches"] == unbroken[0]["batches"] - 1


def test_a_run_goes_on_past_its_first_limit(tmp_path):
    unbroken = alone(fit, tmp_path / "a", saves="best", val_check_interval=1)
    alone(fit, tmp_path / "b", saves="best", val_check_interval=1, max_steps=2)
    resumed = alone(fit, tmp_path / "b", saves="best", val_check_interval=1)
    assert resumed["result"]["weights"] == unbroken["result"]["weights"]


def test_checkpoints_pass_between_the_two_trainers(tmp_path, killed):
    assert alone(fit, killed, stock=True)["result"]["step"] == 15
    alone(fit, tmp_path / "a", 12, stock=True)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    stock, ours = alone(fit, tmp_path / "a", stock=True), alone(fit, tmp_path / "b")
    assert (ours["batches"], ours["result"]["step"]) == (stock["batches"], 15) == (8, 15)
    assert Net.load_from_checkpoint(tmp_path / "b/checkpoints/last.ckpt").hparams.width == 8


@pytest.mark.parametrize(("before", "after"), [pytest.param(2, 3, marks=pytest.mark.stress), (2, 1)])
def test_on_other_ranks_the_epoch_goes_on_with_the_samples_that_are_left(tmp_path, before, after):
    first = on_ranks(before, fit, tmp_path, count=47, max_steps=2)
    rest = on_ranks(after, fit, tmp_path, count=47, max_epochs=1)
    seen = [i for each in first for _, batch in each["result"]["seen"] for i in batch]
    seen += [i for each in rest for _, batch in each["result"]["seen"][2:] for i in batch]
    assert sorted(seen) == list(range(47))


def test_the_commands_take_the_folder(killed):
    folder = killed / "checkpoints"
    assert "resumes exactly" in command("inspect", folder).stdout
    assert command("verify", folder).returncode == 0
    flip(folder / "last.ckpt")
    result = command("verify", folder)
    assert (result.returncode, result.stdout.count("sound")) == (1, 2)
    assert "last.ckpt is damaged" in result.stderr.replace("\n", "")


def command(*arguments):
    options = {"capture_output": True, "text": True, "env": os.environ | {"COLUMNS": "500"}}
    return subprocess.run([sys.executable, "-m", "confser", *arguments], **options)


def test_every_flipped_bit_and_every_cut_is_noticed():
    seals.write_sealed(
        file := io.BytesIO(), {"step": 1}, lambda sealed: torch.save({"w": torch.ones(2)}, sealed)
    )
    data = file.getvalue()
    assert seals.check_file(file, "a") == {"step": 1}
    assert torch.load(io.BytesIO(data))["w"].tolist() == [1, 1]
    for at in range(len(data)):
        flipped = (data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :] for bit in (at % 8, 7))
        for harmed in data[:at], *flipped:
            with pytest.raises(cs.DamageError):
                seals.check_file(io.BytesIO(harmed), "a")
