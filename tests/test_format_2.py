"""What release 0.2 wrote must still load, and resume. Its files are never written again."""

import shutil

import h5py
import numpy as np
import pytest

import confser as cs
from tests import format_2_files, frozen_runs
from tests.format_2_files import FOLDER
from tests.frozen_runs import STEPS, STOP
from tests.test_fixtures import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:this run began elsewhere")

WHOLE = np.arange(35, dtype=np.float32).reshape(5, 7)


def test_every_file_is_sound_and_of_format_2():
    paths = sorted(FOLDER.rglob("*.h5"))
    assert len(paths) > 20
    for path in paths:
        if path.parent.suffix != ".shards":
            cs.verify(path)
        assert cs.read_index(path).format_version == 2


def test_packed_arrays_and_every_kind_of_value_load():
    loaded, expected = cs.load(FOLDER / "packed.h5"), format_2_files.packed()
    assert cs.differences(loaded, expected) == []
    assert loaded["configs"] == expected["configs"] and loaded["typed"][1:] == expected["typed"][1:]
    assert loaded["generators"][0] is loaded["generators"][1]
    assert all(np.shares_memory(loaded["views"][0], view) for view in loaded["views"][1:4])
    with h5py.File(FOLDER / "packed.h5") as file:
        for name, array in expected["small"].items():
            np.testing.assert_array_equal(file["small"][name], array)


def test_an_incremental_folder_loads_and_takes_further_steps(tmp_path):
    store = cs.Checkpoints(shutil.copytree(FOLDER / "incremental", tmp_path / "a"), incremental=True)
    assert store.best("loss") == store.path(2)
    assert store.restore(format_2_files.incremental(0)) == 2
    store.save(3, format_2_files.incremental(3))
    for step in 1, 2, 3:
        assert cs.differences(cs.load(store.path(step)), format_2_files.incremental(step)) == []
    assert set.intersection(*(set(cs.read_index(store.path(step)).packs) for step in (1, 2, 3)))


def test_an_optimizer_resumes_bit_for_bit():
    resumed = frozen_runs.step_optimizer(cs.load(FOLDER / "optimizer.h5"), STEPS)
    assert cs.differences(resumed, cs.load(frozen_runs.FOLDER / "optimizer-finished.h5")) == []


@pytest.mark.parametrize(("name", "shards"), [("trainer.h5", 0), ("sharded.h5", 2)])
def test_a_trainer_resumes_from_the_middle_of_its_epoch(name, shards):
    assert len(cs.read_index(FOLDER / name).shards) == shards
    restored = frozen_runs.trainer()
    cs.restore(FOLDER / name, restored)
    for run in cs.Trainer.load(FOLDER / name), restored:
        assert (run.step, run.epoch) == (STOP, 1)
        assert_close(frozen_runs.fit(run, STEPS), cs.Trainer.load(FOLDER / "trainer-finished.h5"))


def test_a_torch_loop_resumes():
    pytest.importorskip("torch")
    state, finished = frozen_runs.torch_state(), frozen_runs.torch_state()
    cs.restore(FOLDER / "torch.h5", state)
    cs.restore(FOLDER / "torch-finished.h5", finished)
    assert state["step"] == STOP
    frozen_runs.step_torch(state, STEPS)
    assert_close(*([each["model"], each["optimizer"]] for each in (state, finished)))


def test_a_versioned_module_migrates_with_its_optimizer():
    pytest.importorskip("torch")
    state = format_2_files.versioned_state(2)
    assert cs.Checkpoints(FOLDER / "versioned").restore(state) == 1
    weight = state["model"].head.weight
    assert (weight.tolist(), state["model"].temperature) == ([[-1, -1]], 0.25)
    assert state["optimizer"].state[weight]["momentum_buffer"].tolist() == [[4, 4]]


def test_jax_libraries_restore():
    pytest.importorskip("flax")
    from tests.interop.jax.jax_runs import plain_values, released_tree

    cs.restore(FOLDER / "jax-libraries.h5", target := released_tree(1), settings="saved")
    assert plain_values(target) == plain_values(released_tree(2))


@pytest.mark.parametrize("folder", ["dtensors", "dtensors-incremental"])
def test_one_process_reads_what_two_ranks_wrote(folder):
    for rank in 0, 1:
        loaded = cs.load(FOLDER / folder / "step-00000002.h5", raw=True, rank=rank)
        own = {"own": np.full(300, rank), "stage": {f"layer{rank}": np.full(2, rank)}}
        tensors = dict.fromkeys(("rows", "columns", "copies"), WHOLE)
        np.testing.assert_equal(loaded, {"tensors": tensors, "step": 2, **own})


def restore_tensors():
    wholes = []
    for folder in "dtensors", "dtensors-incremental":
        state = {"tensors": format_2_files.sharded_state(0)}
        cs.Checkpoints(FOLDER / folder).restore(state, only="tensors")
        wholes += [each.full_tensor().numpy() for each in state["tensors"].values()]
    return wholes


def test_three_ranks_restore_what_two_wrote():
    pytest.importorskip("torch")
    from tests.distributed.worlds import world

    np.testing.assert_equal(world(3, restore_tensors), [[WHOLE] * 6] * 3)


def test_a_lightning_run_resumes(tmp_path):
    pytest.importorskip("lightning")
    from tests.interop.forking import alone
    from tests.interop.lightning.lightning_runs import fit

    resumed = alone(fit, shutil.copytree(FOLDER / "lightning", tmp_path / "a"), saves="link", seed=7)
    unbroken = alone(fit, tmp_path / "b", saves="link")
    assert resumed["batches"] < unbroken["batches"]
    assert resumed["result"]["seen"] == unbroken["result"]["seen"]
    for key, metrics in unbroken["result"]["logged"].items():
        assert resumed["result"]["logged"][key] == pytest.approx(metrics, rel=1e-3)


def test_a_transformers_run_resumes(tmp_path):
    pytest.importorskip("transformers")
    from tests.interop.forking import alone
    from tests.interop.transformers.transformers_runs import train

    resumed = alone(train, shutil.copytree(FOLDER / "transformers", tmp_path / "a"))
    unbroken = alone(train, tmp_path / "b")
    assert resumed["steps"] < unbroken["steps"]
    for ours, theirs in zip(resumed["result"]["logged"], unbroken["result"]["logged"], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3)
