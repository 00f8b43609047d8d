import subprocess
import sys

import h5py
import numpy as np
import pytest

import confser as cs
from tests.optim.cases import UPDATERS, arrays, bits, train


def every_updater():
    return {
        name: cs.Optimizer(
            arrays(0, dtype=np.float32),
            updater,
            regularization=[cs.WeightDecay(cs.WarmupSchedule(0.01, 500))],
            gradient_normalization=cs.ClipGlobalNorm(3),
        )
        for name, updater in UPDATERS.items()
    }


@pytest.mark.parametrize(
    ("steps", "stride"), [(20, 10), pytest.param(10_000, 1000, marks=pytest.mark.stress)]
)
def test_training_in_slices_of_new_processes_equals_one_run(tmp_path, steps, stride):
    path = tmp_path / "run.h5"
    script = f"""
import confser as cs
from tests.optim.cases import train
runs = cs.load({str(path)!r})
cs.save({str(path)!r}, {{name: train(run, run.iteration + {stride}) for name, run in runs.items()}})"""
    cs.save(path, every_updater())
    for _ in range(steps // stride):
        subprocess.run([sys.executable, "-c", script], check=True)
    resumed = cs.load(path)
    for name, straight in every_updater().items():
        assert bits(resumed[name]) == bits(train(straight, steps)), name


@pytest.mark.parametrize("stop", range(9))
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_restoring_into_a_fresh_optimizer_at_any_point_of_a_joined_schedule(tmp_path, stop, dtype):
    def fresh(seed):
        rate = cs.WarmupSchedule(cs.CosineSchedule(0.1, 10), 5)
        return cs.Optimizer(
            arrays(seed, dtype=dtype), cs.Adam(rate, beta1=cs.PiecewiseSchedule({0: 0.5, 6: 0.9}))
        )

    cs.save(tmp_path / "run.h5", {"optimizer": train(fresh(0), stop)})
    resumed = fresh(1)
    cs.restore(tmp_path / "run.h5", {"optimizer": resumed})
    assert bits(train(resumed, 12)) == bits(train(fresh(0), 12))


def test_state_and_norms_go_by_name_whatever_the_order(tmp_path):
    params, clip = arrays(0, dtype=np.float32), cs.ClipGlobalNorm(1)
    original = train(cs.Optimizer(params, gradient_normalization=clip), 3)
    original.step(arrays(5), skip=["a/bias"])
    cs.save(tmp_path / "run.h5", {"optimizer": original})
    reordered = cs.Optimizer(dict(reversed(params.items())), gradient_normalization=clip)
    cs.restore(tmp_path / "run.h5", {"optimizer": reordered})
    for optimizer in (original, reordered):
        optimizer.step(arrays(6))
    assert bits(reordered) == bits(original)


def test_views_saved_beside_their_optimizer_still_train(tmp_path):
    optimizer = train(cs.Optimizer(arrays(0)), 2)
    cs.save(tmp_path / "run.h5", {"model": dict(optimizer.params), "optimizer": optimizer})
    run = cs.load(tmp_path / "run.h5")
    train(run["optimizer"], 4)
    np.testing.assert_array_equal(run["model"]["a/bias"], train(optimizer, 4).params["a/bias"])


def test_plain_h5py_shows_each_slot_in_its_shape(tmp_path):
    optimizer = train(cs.Optimizer(arrays(0)), 2)
    cs.save(tmp_path / "run.h5", {"optimizer": optimizer})
    with h5py.File(tmp_path / "run.h5") as file:
        np.testing.assert_array_equal(
            file["optimizer/state/a/weight/m"][...], optimizer.state["a/weight"]["m"]
        )


def first_version(tag):
    @cs.register(tag)
    class Heavy(cs.Updater):
        def rule(self, g, v):
            v = 0.5 * v + g
            return 0.25 * v, v

    return Heavy()


def second_version(tag, migrate):
    class Heavy(cs.Updater):
        def rule(self, g, step):
            step = 0.5 * step + 0.25 * g
            return step, step

        @cs.state_migration(from_version=1)
        def _fold_in_the_rate(state):
            return migrate(state)

    Heavy.__qualname__ = "first_version.<locals>.Heavy"
    return cs.register(tag, version=2)(Heavy)()


def biases_by(updater):
    return cs.Optimizer(arrays(0), rules=[cs.Rule(cs.Role("bias"), updater=updater)])


def test_a_state_migration_lets_an_old_checkpoint_resume_exactly(tmp_path):
    old = train(biases_by(first_version("tests.Heavy")), 3)
    cs.save(tmp_path / "run.h5", {"optimizer": old})
    expected = bits(train(old, 6))[0]
    restored = biases_by(second_version("tests.Heavy", lambda state: {"step": 0.25 * state["v"]}))
    cs.restore(tmp_path / "run.h5", {"optimizer": restored})
    assert bits(train(restored, 6))[0] == expected
    assert bits(train(cs.load(tmp_path / "run.h5")["optimizer"], 6))[0] == expected


def test_slots_that_no_longer_fit_are_refused_at_load(tmp_path):
    cs.save(tmp_path / "run.h5", {"optimizer": biases_by(first_version("tests.Unmigrated"))})
    second_version("tests.Unmigrated", lambda state: state)
    with pytest.raises(cs.CheckpointError, match=r"lacks 'a/bias/step"):
        cs.load(tmp_path / "run.h5")
