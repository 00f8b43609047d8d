import copy
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import confser as cs
from confser.training.compute import learner
from tests.training import cases
from tests.training.cases import assert_same_run, dense, trained

CASES = [cases.dense, cases.convolutional, cases.recurrent, cases.graph]


def finish_elsewhere(path, case, preamble=""):
    script = f"""{preamble}
import confser as cs
from tests.training import cases
cs.Trainer.load({str(path)!r}).fit(**cases.{case.__name__}()[2], epochs=3).save({str(path)!r})"""
    subprocess.run([sys.executable, "-W", "error", "-c", script], check=True)
    return cs.Trainer.load(path)


@pytest.mark.parametrize("case", CASES)
def test_stopping_at_any_step_changes_nothing(case, tmp_path):
    unbroken = trained(case(), epochs=3)
    unbroken.save(tmp_path / "unbroken.h5")
    assert unbroken.step >= 9
    path = tmp_path / "run.h5"
    for step in range(unbroken.step + 1):
        trained(case(), until_step=step).save(path)
        if step in (2, unbroken.step - 2):
            resumed = finish_elsewhere(path, case)
            assert path.read_bytes() == (tmp_path / "unbroken.h5").read_bytes()
        else:
            resumed = cs.Trainer.load(path).fit(**case()[2], epochs=3)
        assert_same_run(resumed, unbroken)


class Signal(cs.Listener):
    batch: int
    number: int = signal.SIGTERM.value

    def on_batch(self, event, state):
        state["_heard"] = state.get("_heard", 0) + 1
        if state["_heard"] == self.batch:
            signal.raise_signal(self.number)


@pytest.mark.parametrize("case", CASES)
def test_a_script_that_is_stopped_after_every_batch_finishes_the_same_run(case, tmp_path):
    """This also stops with half an update accumulated, and in the middle of a sequence."""
    unbroken, stops = trained(case(), epochs=3), 0
    while True:
        try:
            run = trained(case(), epochs=3, checkpoints=tmp_path, listeners=[Signal(1)])
            break
        except SystemExit as stop:
            assert stop.code == 143
            stops += 1
            assert stops < 100
    assert stops >= unbroken.step
    assert_same_run(run, unbroken)


def test_ctrl_c_leaves_a_run_that_can_go_on():
    model, config, data = dense()
    run = cs.Trainer(model, config)
    with pytest.raises(KeyboardInterrupt):
        run.fit(**data, epochs=3, listeners=[Signal(4, signal.SIGINT.value)])
    assert run.step == 4
    assert_same_run(run.fit(**data, epochs=3), trained(dense(), epochs=3))


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_a_wide_model_resumes_on_one_core(tmp_path):
    with threadpool_limits(2):
        unbroken = trained(cases.wide(), epochs=3)
        trained(cases.wide(), until_step=1).save(tmp_path / "run.h5")
    one_core = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert_same_run(finish_elsewhere(tmp_path / "run.h5", cases.wide, one_core), unbroken)


class Seen:
    """Rows that note when they are read."""

    def __init__(self, rows):
        self.rows, self.log = rows, []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.log.append(index)
        return self.rows[index]


class Note(cs.Listener):
    def on_start(self, event, state):
        SEEN.log.clear()


SEEN = Seen(dense()[2]["x"])


@pytest.mark.parametrize("stop", [1, 5])
def test_no_example_is_lost_or_repeated(stop):
    model, config, data = dense(listeners=[])
    run = cs.Trainer(model, config).fit(SEEN, data["y"], until_step=stop, listeners=[Note()])
    before = list(SEEN.log)
    copy.deepcopy(run).fit(SEEN, data["y"], epochs=1, listeners=[Note()])
    assert sorted(before + SEEN.log) == list(range(44)) != before + SEEN.log


def test_early_stopping_keeps_its_patience_and_its_best_model(tmp_path):
    keep = [cs.Best("validation_loss"), cs.Latest(1)]
    listeners = [cs.EarlyStopping(patience=3), cs.History(), cs.Checkpointing(epochs=1, keep=keep)]
    model, config, data = dense(listeners=listeners, updater=cs.Adam(0.05))
    data["validation"] = data["x"][:20], np.roll(data["y"][:20], 1)
    unbroken = trained((model, config, data), epochs=50, checkpoints=tmp_path / "a")
    losses = unbroken.history["epochs"]["validation_loss"]
    assert unbroken.epoch == np.argmin(losses) + 4
    assert unbroken.evaluate(*data["validation"])["loss"] == min(losses)

    paused = trained((model, config, data), epochs=unbroken.epoch - 1, checkpoints=tmp_path / "b")
    assert paused.listener_state(cs.EarlyStopping)["waited"] == 2
    assert cs.differences(paused.best().params, unbroken.params) == []
    for _ in range(2):
        assert_same_run(trained((model, config, data), epochs=50, checkpoints=tmp_path / "b"), unbroken)
    best = cs.Trainer.load(cs.Checkpoints(tmp_path / "b").best("validation_loss"))
    np.testing.assert_array_equal(best.predict(data["x"]), unbroken.predict(data["x"]))


def test_a_finished_run_takes_no_step_and_writes_nothing(tmp_path):
    trained(dense(), epochs=2, checkpoints=tmp_path)
    files = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*.h5")}
    assert trained(dense(), epochs=2, checkpoints=tmp_path).step == 12
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("*.h5")} == files


def test_a_changed_config_is_shown_and_can_be_taken_on_purpose(tmp_path):
    trained(dense(), epochs=1, checkpoints=tmp_path)
    with pytest.raises(cs.CheckpointMismatchError, match=r"training\.batch_size: 8 -> 16"):
        trained(dense(batch_size=16), epochs=2, checkpoints=tmp_path)
    run = cs.Trainer.load(tmp_path)
    run.reconfigure(batch_size=16)
    assert run.fit(**dense()[2], epochs=2, checkpoints=tmp_path).step == 9
    assert_same_run(trained(dense(batch_size=16), epochs=2, checkpoints=tmp_path), run)


def test_a_damaged_later_file_does_not_undo_a_reconfigured_run(tmp_path):
    trained(dense(), epochs=2, checkpoints=tmp_path)
    cs.Checkpoints(tmp_path).path(12).write_bytes(b"")
    with pytest.warns(cs.ConfserWarning, match="step-00000006"):
        run = cs.Trainer.load(tmp_path)
        run.reconfigure(batch_size=16)
        assert run.fit(**dense()[2], epochs=2, checkpoints=tmp_path).step == 9


def test_one_changed_label_is_shown_and_can_be_taken_on_purpose():
    run, data = trained(dense(), until_step=2), dense()[2]
    data["y"][17] = 2 - data["y"][17] // 2
    with pytest.raises(cs.DataError, match=r"(?s)training labels was int64\(44,\).*new_data=True"):
        run.fit(**data, epochs=1)
    assert run.fit(**data, epochs=1, new_data=True).step == 2 + 6


def test_resuming_on_another_machine_says_so_once(monkeypatch, recwarn):
    run = trained(dense(), until_step=1)
    elsewhere = learner.environment() | {"numpy": "9.0"}
    monkeypatch.setattr(learner, "environment", lambda: elsewhere)
    copy.deepcopy(run.fit(**dense()[2], until_step=3)).fit(**dense()[2], until_step=5)
    assert ["is '9.0'" in str(warning.message) for warning in recwarn] == [True]


@pytest.mark.parametrize(
    "updater",
    [cs.Sgd(cs.PiecewiseSchedule({0: 0.1, 3: 1e300})), cs.Sgd(cs.PiecewiseSchedule({0: 0.1, 2: 1e30}))],
)
def test_a_diverged_run_does_not_replace_its_last_good_checkpoint(tmp_path, updater):
    case = dense(updater=updater, listeners=[cs.Checkpointing(steps=1, keep=[cs.Latest(1)])])
    with pytest.raises(cs.DivergenceError):
        trained(case, epochs=1, checkpoints=tmp_path)
    run = cs.Trainer.load(tmp_path)
    assert run.step == 3
    assert all(np.isfinite(p).all() for p in run.params.values())


def test_pretraining_resumes_and_moves_only_its_layers(tmp_path):
    _, config, data = dense()
    model = cs.Sequential([cs.AutoEncoder(5), cs.AutoEncoder(4), cs.Dense(3)], input=cs.FeedForward(6))
    start, unbroken = cs.Trainer(model, config), cs.Trainer(model, config).pretrain(data["x"], epochs=2)
    moved = {name.split("/")[0] for name, p in unbroken.params.items() if (p != start.params[name]).any()}
    assert moved == {"layer0", "layer1"}
    for stop in (3, 12, 17):
        cs.Trainer(model, config).pretrain(data["x"], epochs=2, until_step=stop).save(tmp_path / "run.h5")
        assert_same_run(cs.Trainer.load(tmp_path / "run.h5").pretrain(data["x"], epochs=2), unbroken)
    frozen = [spec.name for spec in unbroken.network.parameters if spec.pretrain_only]
    before = [unbroken.params[name].copy() for name in frozen]
    assert frozen
    np.testing.assert_equal([unbroken.fit(**data, epochs=1).params[name] for name in frozen], before)


def counting(version):
    """A listener and an updater whose second versions keep their state under other names."""
    name = {1: "old", 2: "new"}[version]

    class Count(cs.Listener):
        def on_batch(self, event, state):
            state[name] = state.get(name, 0) + 1

    class Drift(cs.Updater):
        def initial_state(self):
            return {name: 0.0}

        def rule(self, g, **slots):
            return 0.01 * slots[name], 0.5 * slots[name] + g

    for cls in (Count, Drift):
        if version == 2:
            cls._rename = cs.state_migration(from_version=1)(lambda state: {"new": state["old"]})
        cs.register(f"tests.{cls.__name__}", version=version)(cls)
    return dense(listeners=[Count()], updater=Drift())


def test_an_old_folder_resumes_through_state_migrations(tmp_path):
    trained(counting(1), until_step=4, checkpoints=tmp_path)
    case = counting(2)
    unbroken = trained(case, epochs=2)
    assert_same_run(cs.Trainer.load(tmp_path).fit(**case[2], epochs=2), unbroken)
    assert_same_run(trained(case, epochs=2, checkpoints=tmp_path), unbroken)
