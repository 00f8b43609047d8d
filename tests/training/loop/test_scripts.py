"""Whole scripts that are interrupted and run again, and listeners that act on their run."""

import signal
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import confser as cs
from tests.training.cases import assert_same_run, dense, trained
from tests.training.loop.test_resume import Signal

ONE = cs.Checkpointing(steps=1, keep=[cs.Latest(1)])


def halve(run, data):
    run.params["layer2/weight"] = run.params["layer2/weight"] / 2
    return data


def slow_down(run, data):
    run.reconfigure(updater=cs.Adam(1e-3))
    return data


def other_data(run, data):
    return data | {"x": data["x"] * 2, "new_data": True}


@pytest.mark.parametrize("between", [halve, slow_down, other_data])
@pytest.mark.parametrize("stopping", [[], [cs.EarlyStopping(patience=1, min_delta=9)]])
def test_a_script_of_two_stages_can_be_run_again(tmp_path, between, stopping):
    def script(folder, listeners=()):
        model, config, data = dense(listeners=[ONE, *stopping], accumulate=2)
        options = {"checkpoints": folder, "listeners": listeners}
        run = cs.Trainer(model, config).fit(**data, epochs=9 if stopping else 2, **options)
        assert run.epoch == 2
        if stopping:
            run.reconfigure(listeners=[ONE])
        return run.fit(**between(run, data), epochs=4, **options)

    unbroken = script(tmp_path / "unbroken")
    with pytest.raises(SystemExit):
        script(tmp_path / "run", [Signal(1)])
    for _ in range(30):
        try:
            script(tmp_path / "run", [Signal(3)])
            break
        except SystemExit:
            pass
    assert_same_run(script(tmp_path / "run"), unbroken)
    assert cs.Checkpoints(tmp_path / "run").steps() == [6, 12]


def test_a_loop_of_fits_keeps_no_more_files_and_skips_ahead_aloud(tmp_path):
    model, config, data = dense(listeners=[ONE])
    run = cs.Trainer(model, config)
    for epochs in (1, 2, 3):
        run.fit(**data, epochs=epochs, checkpoints=tmp_path)
    assert cs.Checkpoints(tmp_path).steps() == [18]
    with pytest.warns(cs.ConfserWarning, match="already past"):
        assert_same_run(cs.Trainer(model, config).fit(**data, epochs=1, checkpoints=tmp_path), run)


def test_a_run_that_is_ahead_leaves_another_runs_folder_alone(tmp_path):
    trained(dense(seed=1), epochs=1, checkpoints=tmp_path)
    with pytest.raises(cs.CheckpointMismatchError, match="use another folder"):
        trained(dense(seed=2), epochs=2).fit(**dense()[2], epochs=9, checkpoints=tmp_path)
    trained(dense(seed=1), epochs=2).fit(**dense()[2], epochs=3, checkpoints=tmp_path)
    assert cs.Checkpoints(tmp_path).steps() == [6, 18]


def test_a_stop_within_an_update_keeps_the_metrics_of_its_step(tmp_path):
    with pytest.raises(SystemExit):
        trained(dense(accumulate=2), epochs=2, checkpoints=tmp_path, listeners=[Signal(7)])
    assert "validation_loss" in cs.read_index(cs.Checkpoints(tmp_path).path(3)).metrics


def test_early_stopping_starts_afresh_on_new_data_and_outlives_a_new_patience():
    run, data = trained(dense(listeners=[cs.EarlyStopping(patience=2)]), epochs=3), dense()[2]
    best = run.listener_state(cs.EarlyStopping)["best"]
    run.reconfigure(listeners=[cs.Logging(), cs.EarlyStopping(patience=3)], updater=cs.Adam(0.01))
    assert run.listener_state(cs.EarlyStopping)["best"] == best
    x, y = data["x"], 2 - data["y"]
    run.fit(x, y, validation=(x, y), epochs=9, new_data=True)
    assert run.listener_state(cs.EarlyStopping)["epoch"] == 9


def test_a_stopped_runs_metrics_are_those_of_its_parameters():
    case = dense(listeners=[cs.EarlyStopping(patience=1, min_delta=9)])
    run = trained(case, epochs=9)
    assert run.metrics["validation_loss"] == run.evaluate(*case[2]["validation"])["loss"]


def test_a_listener_may_stop_the_run_from_its_validation():
    stopping = cs.EarlyStopping("loss", 1, min_delta=9, operations=[cs.Operation.TRAINING_VALIDATION])
    assert trained(dense(listeners=[stopping]), epochs=9).epoch == 2


def test_nan_in_the_validation_data_is_not_taken_for_convergence():
    model, config, data = dense(listeners=[cs.EarlyStopping()], evaluators=[cs.Accuracy()])
    data["validation"][0][:] = np.nan
    run = cs.Trainer(model, config)
    with pytest.raises(cs.DivergenceError, match="validation_loss is nan"):
        run.fit(**data, epochs=9)
    assert run.metrics["validation_accuracy"] == 0


def test_data_that_failed_at_once_may_be_mended():
    model, config, data = dense(normalizer=None, shuffle=False)
    run, x = cs.Trainer(model, config), data["x"].copy()
    x[3] = np.nan
    with pytest.raises(cs.DivergenceError):
        run.fit(x, data["y"], epochs=1)
    assert_same_run(run.fit(**data, epochs=1), trained((model, config, data), epochs=1))


class Snapshot(cs.Listener):
    folder: str

    def on_batch(self, event, state):
        event.run.save(f"{self.folder}/{event.run.step}.h5")


def test_a_file_that_a_listener_saves_after_an_epochs_last_batch_resumes(tmp_path):
    unbroken = trained(dense(), epochs=2, listeners=[Snapshot(str(tmp_path))])
    for step in (6, 12):
        assert_same_run(cs.Trainer.load(tmp_path / f"{step}.h5").fit(**dense()[2], epochs=2), unbroken)


class FailingValidation(cs.Listener):
    def on_batch(self, event, state):
        raise OSError("the disk is away")


def test_an_epoch_whose_validation_failed_is_closed_by_the_next_fit():
    model, config, data = dense()
    run = cs.Trainer(model, config)
    with pytest.raises(OSError, match="away"):
        run.fit(
            **data, epochs=2, listeners=[FailingValidation(operations=[cs.Operation.TRAINING_VALIDATION])]
        )
    assert_same_run(run.fit(**data, epochs=2), trained(dense(), epochs=2))


@cs.register("tests.Plateau")
class Plateau(cs.Listener):
    def on_epoch(self, event, state):
        state["cuts"] = state.get("cuts", 0) + 1
        event.run.reconfigure(updater=cs.Adam(0.1 / state["cuts"]), batch_size=8 + 3 * state["cuts"])


def test_a_listener_may_reconfigure_its_run(tmp_path):
    case = dense(listeners=[Plateau()], accumulate=3)
    unbroken = trained(case, epochs=3)
    assert (unbroken.step, unbroken.listener_state(Plateau)) == (2 + 2 + 2, {"cuts": 3})
    run = cs.Trainer(*case[:2])
    for _ in range(6 + 4 + 4):
        with pytest.raises(SystemExit):
            run.fit(**case[2], epochs=3, checkpoints=tmp_path, listeners=[Signal(1)])
        run = cs.Trainer.load(tmp_path)
    assert_same_run(run, unbroken)


def test_a_change_to_the_optimizer_itself_outlives_one_to_the_run():
    run = trained(dense(), epochs=1)
    run.optimizer.reconfigure(cs.Adam(1e-4))
    run.reconfigure(batch_size=4)
    assert run.optimizer.config.updater == cs.Adam(1e-4)


class DyingPool(ThreadPoolExecutor):
    """Its workers get the signal too, as those of a process pool do."""

    submitted = 0

    def submit(self, *arguments):
        self.submitted += 1
        if self.submitted == 7:
            signal.raise_signal(signal.SIGTERM)
            raise BrokenExecutor
        return super().submit(*arguments)


def test_a_signal_that_also_kills_the_workers_still_saves(tmp_path):
    model, config, data = dense(devices=cs.cpus(2))
    with DyingPool() as pool, pytest.raises(SystemExit):
        cs.Trainer(model, config, executor=pool).fit(**data, epochs=1, checkpoints=tmp_path)
    assert_same_run(cs.Trainer.load(tmp_path), trained((model, config, data), until_step=3))


def test_batch_norm_on_devices_passes_over_a_part_that_is_all_padding():
    model = cs.Sequential([cs.BatchNorm(decay=0), cs.Dense(1)], input=cs.Recurrent(3, channels_last=True))
    x, mask = np.random.default_rng(0).normal(size=(2, 6, 3)), np.arange(6) < np.array([[2], [6]])
    run = cs.Trainer(model, cs.TrainingConfig(cs.MSE(), truncate=3, devices=cs.cpus(2)))
    run.train_batch(x, x[..., :1], mask)
    np.testing.assert_allclose(run.params["layer0/mean"], x[1, 3:].mean(0), rtol=1e-5)
    with pytest.raises(cs.ConfigError, match="no variance"):
        cs.Trainer(cs.replace(model, input=cs.FeedForward(3)), cs.replace(run.config, batch_size=3))


def test_a_sparse_matrix_is_read_a_batch_at_a_time():
    sparse = pytest.importorskip("scipy.sparse")
    model, config, data = dense()
    assert_same_run(
        trained((model, config, data | {"x": sparse.csr_matrix(data["x"])}), epochs=1),
        trained(dense(), epochs=1),
    )


@pytest.mark.parametrize(
    "wrong",
    [
        {"listeners": cs.Logging()},
        {"listeners": [print]},
        {"checkpoints": True},
        {"x": {"x": np.ones(3)}, "y": None},
        {"x": np.ma.masked_greater(dense()[2]["x"], 3)},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_an_argument_of_the_wrong_kind_is_named(wrong):
    model, config, data = dense()
    with pytest.raises((cs.ConfigError, cs.DataError), match=r"listeners|checkpoints|labels|masked"):
        trained((model, config, data | wrong), epochs=1)


@pytest.mark.parametrize("devices", [1, 3, 7])
@pytest.mark.parametrize("masked", [False, True])
def test_running_statistics_are_those_of_the_whole_batch(devices, masked):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(8, 5, 3)) + 10 * rng.normal(size=(8, 1, 3))
    mask = np.arange(5) < (rng.integers(0, 6, (8, 1)) if masked else np.full((8, 1), 5))
    model = cs.Sequential([cs.BatchNorm(decay=0.75), cs.Dense(1)], input=cs.Recurrent(3, channels_last=True))
    run = cs.Trainer(model, cs.TrainingConfig(cs.MSE(), devices=cs.cpus(devices), dtype="float64"))
    run.train_batch(x, x[..., :1], mask if masked else None)
    np.testing.assert_allclose(run.params["layer0/mean"], x[mask].mean(0) / 4, rtol=1e-12)
    np.testing.assert_allclose(run.params["layer0/variance"], 0.75 + x[mask].var(0) / 4, rtol=1e-12)


def test_early_stopping_wants_more_of_a_numbered_accuracy():
    stopping = cs.EarlyStopping("accuracy_1", patience=9)
    run = trained(
        dense(evaluators=[cs.Accuracy(), cs.Accuracy()], listeners=[stopping, cs.History()]), epochs=4
    )
    seen = run.history["epochs"]["accuracy_1"]
    assert run.listener_state(cs.EarlyStopping)["best"] == max(seen) > min(seen)
