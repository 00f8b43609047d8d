"""`fit` uses the parameters that it is given, or refuses."""

import copy
import shutil

import numpy as np
import pytest

import confser as cs
from tests import frozen_runs
from tests.training.cases import assert_same_run, dense

MODEL, CONFIG, DATA = dense(listeners=[cs.Checkpointing(epochs=1, keep=[cs.Latest(2)])])


def given(value=None):
    params = None if value is None else {"layer2/bias": np.full(3, value)}
    return cs.Trainer(MODEL, CONFIG, params=params)


def edited(run, value):
    run.params["layer2/bias"] = np.full(3, value)
    return run


def assert_refused(run, folder, **options):
    before, files = copy.deepcopy(run), {path: path.read_bytes() for path in folder.glob("*.h5")}
    with pytest.raises(cs.CheckpointMismatchError, match="other parameters"):
        run.fit(**DATA, epochs=9, checkpoints=folder, **options)
    assert_same_run(run, before)
    assert {path: path.read_bytes() for path in folder.glob("*.h5")} == files


@pytest.mark.parametrize("first", [None, 1.0])
def test_other_first_values_are_refused_and_the_same_resume(tmp_path, first):
    given(first).fit(**DATA, epochs=4, checkpoints=tmp_path / "a")
    assert_refused(given(2.0), tmp_path / "a")
    assert_refused(edited(given(first), 2.0), tmp_path / "a", new_data=True)
    unbroken = given(first).fit(**DATA, epochs=5, checkpoints=tmp_path / "b")
    assert_same_run(given(first).fit(**DATA, epochs=5, checkpoints=tmp_path / "a"), unbroken)


def test_an_edited_rollback_is_refused_also_after_a_save(tmp_path):
    given().fit(**DATA, epochs=3, checkpoints=tmp_path / "run")
    run = edited(cs.Trainer.load(cs.Checkpoints(tmp_path / "run").path(12)), 2.0)
    assert_refused(run, tmp_path / "run")
    run.save(tmp_path / "edited.h5")
    assert_refused(cs.Trainer.load(tmp_path / "edited.h5"), tmp_path / "run")


def test_an_edit_to_the_latest_is_used(tmp_path):
    run = edited(given().fit(**DATA, epochs=2, checkpoints=tmp_path / "a"), 2.0)
    loaded = edited(cs.Trainer.load(tmp_path / "a"), 2.0).fit(**DATA, epochs=3, checkpoints=tmp_path / "a")
    assert_same_run(loaded, run.fit(**DATA, epochs=3, checkpoints=tmp_path / "b"))


@pytest.mark.parametrize("epochs", [1, 4])
def test_a_run_from_other_first_values_leaves_the_folder_alone(tmp_path, epochs):
    given().fit(**DATA, epochs=3, checkpoints=tmp_path / "a")
    given(1.0).fit(**DATA, epochs=epochs, checkpoints=tmp_path / "b")
    assert_refused(cs.Trainer.load(tmp_path / "b"), tmp_path / "a")


def test_a_staged_script_resumes_until_its_edit_changes(tmp_path):
    def first_stage(folder):
        run = given(1.0).fit(**DATA, epochs=1, checkpoints=folder)
        run.train_batch(DATA["x"], DATA["y"])
        return run.fit(**DATA, epochs=2, checkpoints=folder)

    def script(folder, epochs):
        return edited(first_stage(folder), 2.0).fit(**DATA, epochs=epochs, checkpoints=folder)

    script(tmp_path / "a", 5)
    assert_same_run(script(tmp_path / "a", 6), script(tmp_path / "b", 6))
    assert_refused(edited(first_stage(tmp_path / "a"), 3.0), tmp_path / "a")


@pytest.mark.filterwarnings("ignore:this run began elsewhere")
def test_a_folder_without_a_record_of_edits(tmp_path):
    store = cs.Checkpoints(tmp_path)
    shutil.copy(frozen_runs.FOLDER / "trainer.h5", store.path(frozen_runs.STOP))
    shutil.copy(frozen_runs.FOLDER / "trainer-finished.h5", store.path(frozen_runs.STEPS))
    data = {"x": frozen_runs.X, "y": frozen_runs.Y, "validation": (frozen_runs.X[:9] / 2, frozen_runs.Y[:9])}
    rolled_back = cs.Trainer.load(store.path(frozen_runs.STOP))
    rolled_back.params["layer3/bias"] = np.ones(3)
    with pytest.raises(cs.CheckpointMismatchError, match="other parameters"):
        rolled_back.fit(**data, epochs=4, checkpoints=tmp_path)
    for epochs in (4, 5):
        plain = frozen_runs.trainer()
        with pytest.warns(cs.ConfserWarning, match="too old"):
            run = cs.Trainer(plain.model, plain.config, params=plain.params)
            assert run.fit(**data, epochs=epochs, checkpoints=tmp_path).epoch == epochs


def test_a_script_may_save_its_run_itself_between_two_fits(tmp_path):
    x = np.random.default_rng(0).normal(size=(32, 3))
    y = (x[:, 0] > 0).astype(int)
    net = cs.Sequential([cs.Dense(2)], input=cs.FeedForward(3))
    run = cs.Trainer(net, cs.TrainingConfig(cs.CrossEntropy(), batch_size=16))
    store = cs.Checkpoints(tmp_path)
    run.fit(x, y, epochs=1, checkpoints=store).fit(x, y, epochs=2, checkpoints=tmp_path)
    run.fit(x, y, epochs=3, checkpoints=store).train_batch(x[:16], y[:16])
    cs.Checkpoints(tmp_path).save(run.step, run)
    run.fit(x, y, epochs=4, checkpoints=tmp_path)
    assert cs.differences(cs.Trainer.load(tmp_path), run) == []

    other = cs.Trainer.load(tmp_path)
    for each, part in (run, slice(16)), (other, slice(16, None)):
        each.train_batch(x[part], y[part])
    cs.Checkpoints(tmp_path).save(other.step, other)
    with pytest.raises(cs.CheckpointError, match="another run"):
        run.fit(x, y, epochs=5, checkpoints=tmp_path)
