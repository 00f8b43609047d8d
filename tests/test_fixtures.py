"""What released versions wrote must still load, and resume. `--record-golden` only ever adds files."""

import numpy as np
import pytest
from hypothesis import Phase, find, settings

import confser as cs
from confser.testing.strategies import configs
from tests import frozen_runs
from tests.frozen_runs import FOLDER, STEPS, STOP
from tests.training import cases

BUILT_IN = cs.registered_classes("confser")
FIRST_FOUND = settings(max_examples=500, phases=[Phase.generate], derandomize=True, database=None)

# The fixtures were written on one machine, and most runs of the tests are on another.
pytestmark = pytest.mark.filterwarnings("ignore:this run began elsewhere")


@pytest.mark.parametrize("tag", BUILT_IN)
def test_every_recording_still_loads(golden, tag):
    cls = BUILT_IN[tag]
    golden.sample(cls, lambda: find(configs(cls), lambda config: True, settings=FIRST_FOUND))


@pytest.mark.parametrize("case", [cases.dense, cases.convolutional, cases.recurrent, cases.graph])
def test_whole_runs_configs_still_load(golden, case):
    golden(cs.TrainerConfig(*case()[:2]), f"{case.__name__}-run")


def test_no_class_changed_without_a_new_version(schema_lock):
    schema_lock("confser")


def test_a_frozen_optimizer_resumes_bit_for_bit():
    resumed = frozen_runs.step_optimizer(cs.load(FOLDER / "optimizer.h5"), STEPS)
    assert cs.differences(resumed, cs.load(FOLDER / "optimizer-finished.h5")) == []
    assert cs.differences(resumed, frozen_runs.step_optimizer(frozen_runs.optimizer(), STEPS)) == []


def assert_close(a, b):
    """Matrix products round differently from one machine to the next. These runs are in float64."""
    first, second = dict(cs.walk_arrays(a)), dict(cs.walk_arrays(b))
    assert first.keys() == second.keys()
    for path, array in first.items():
        np.testing.assert_allclose(array, second[path], rtol=1e-9, atol=1e-12, err_msg=path)


@pytest.mark.parametrize("name", ["trainer.h5", "sharded.h5"])
def test_a_frozen_trainer_resumes_from_the_middle_of_its_epoch(name, monkeypatch):
    # The finished run's running variance lacks the variance between its two devices.
    monkeypatch.setattr(cs.BatchNorm, "between_parts", lambda self, samples: {})
    finished = cs.Trainer.load(FOLDER / "trainer-finished.h5")
    restored = frozen_runs.trainer()
    cs.restore(FOLDER / name, restored)
    for run in (cs.Trainer.load(FOLDER / name), restored):
        assert (run.step, run.epoch) == (STOP, 1)
        assert_close(frozen_runs.fit(run, STEPS), finished)
        np.testing.assert_allclose(run.history["steps"]["loss"], finished.history["steps"]["loss"], rtol=1e-9)


def test_only_the_running_variance_has_moved_since_the_frozen_trainer():
    finished = dict(cs.walk_arrays(cs.Trainer.load(FOLDER / "trainer-finished.h5")))
    for path, array in cs.walk_arrays(frozen_runs.fit(cs.Trainer.load(FOLDER / "trainer.h5"), STEPS)):
        if path.endswith("layer1/variance"):
            assert (array > finished[path]).all()
        else:
            np.testing.assert_allclose(array, finished[path], rtol=1e-9, atol=1e-12, err_msg=path)


def test_the_sharded_fixture_has_shards():
    assert len(cs.read_index(FOLDER / "sharded.h5").shards) == 2


def test_a_frozen_torch_loop_resumes():
    pytest.importorskip("torch")
    state = frozen_runs.torch_state()
    cs.restore(FOLDER / "torch.h5", state)
    assert state["step"] == STOP
    frozen_runs.step_torch(state, STEPS)
    finished = frozen_runs.torch_state()
    cs.restore(FOLDER / "torch-finished.h5", finished)
    assert_close(*([each["model"], each["optimizer"]] for each in (state, finished)))
