"""Ctrl-C, and other exceptions, at every line of a step."""

import copy
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import numpy as np
import pytest

import confser as cs
from confser.signals import Uninterrupted
from tests.training.cases import dense

G = np.arange(6, dtype=np.float32)


@pytest.fixture(autouse=True)
def usual_handler():
    former = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, former)


def optimizer():
    params = {"a": np.ones(6, np.float16), "b": np.ones(6, np.float32)}
    made = cs.Optimizer(params, cs.Adam(0.1), constraints=[cs.MaxNorm(1)])
    return made, lambda: made.step({"a": G, "b": G})


def bound_updater():
    state = {"slots": np.zeros(12, np.float32), "gradient": G.copy()}
    adam = cs.Adam().instantiate(state["slots"])
    return state, lambda: adam.apply(state["gradient"], 0)


def trainer(**changes):
    _, config, data = dense(normalizer=None, evaluators=[], listeners=[cs.History()], **changes)
    run = cs.Trainer(cs.Sequential([cs.BatchNorm(), cs.Dense(3)], input=cs.FeedForward(6)), config)
    return run, lambda: run.train_batch(data["x"], data["y"])


def flat_optimizer():
    torch = pytest.importorskip("torch")

    from confser.interop.torch import FlatOptimizer

    params = [torch.nn.Parameter(torch.ones(6)) for _ in range(2)]
    for parameter in params:
        parameter.grad = torch.tensor(G)
    made = FlatOptimizer([{"params": [parameter]} for parameter in params], cs.Adam(0.1))
    return made, made.step


def snapshot(thing):
    if hasattr(thing, "state_dict"):
        return copy.deepcopy([thing.state_dict(), [group["params"][0].data for group in thing.param_groups]])
    return copy.deepcopy(thing)


def at_line(number, action, step):
    """Step, with `action` before that line of confser's is run. False if the step has fewer."""
    lines = count()

    def trace(frame, event, argument):
        if event == "line" and next(lines) == number:
            action()
        return trace if frame.f_globals["__name__"].startswith("confser.") else None

    former = sys.gettrace()
    sys.settrace(trace)
    try:
        step()
    finally:
        sys.settrace(former)
    return next(lines) > number


def states_of(make):
    thing, step = make()
    before = snapshot(thing)
    step()
    return before, snapshot(thing)


def press_twice():
    signal.raise_signal(signal.SIGINT)
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("make", [optimizer, bound_updater, trainer, flat_optimizer])
def test_ctrl_c_comes_before_or_after_a_step(make, monkeypatch):
    monkeypatch.setenv("CONFSER_ENGINE", "numpy")
    states, seen = states_of(make), set()
    for line in count(0, 2 if make is bound_updater else 11):
        thing, step = make()
        try:
            assert not at_line(line, press_twice, step), "the signal was lost"
            break
        except KeyboardInterrupt:
            (which,) = [at for at, state in enumerate(states) if not cs.differences(snapshot(thing), state)]
            seen.add(which)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert seen == {0, 1}


class Cut(BaseException):
    pass


def cut():
    raise Cut


@pytest.mark.parametrize("make", [optimizer, flat_optimizer])
def test_any_other_exception_leaves_a_whole_state_or_one_that_is_refused(make, monkeypatch):
    monkeypatch.setenv("CONFSER_ENGINE", "numpy")
    states, refused = states_of(make), 0
    for line in count(0, 5):
        thing, step = make()
        try:
            at_line(line, cut, step)
            break
        except Cut:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            assert any(not cs.differences(snapshot(thing), state) for state in states)
        except cs.CheckpointError:
            refused += 1
    assert refused


@cs.register("tests.Failing")
class Failing(cs.Constraint):
    def apply(self, p):
        raise MemoryError


def test_half_a_step_is_neither_saved_nor_trained_but_can_be_restored(tmp_path):
    run, step = trainer(constraints=[Failing()])
    run.save(tmp_path / "run.h5")
    with pytest.raises(MemoryError):
        step()
    cs.restore(tmp_path / "run.h5", run, only="optimizer/params")
    for refused in (step, lambda: run.save(tmp_path / "run.h5"), lambda: copy.deepcopy(run)):
        with pytest.raises(cs.CheckpointError, match="half applied"):
            refused()
    cs.restore(tmp_path / "run.h5", run)
    assert cs.differences(run, cs.load(tmp_path / "run.h5")) == []


def test_a_group_whose_schedule_fails_keeps_the_others_from_stepping():
    made, step = flat_optimizer()
    late = copy.deepcopy(made.param_groups[0]["params"][0])
    made.add_param_group({"params": [late], "updater": cs.Sgd(0.1, cs.PiecewiseSchedule({0: -1.0}))})
    late.grad = late.detach().clone()
    before = snapshot(made)
    with pytest.raises(cs.ConfigError, match="out of range"):
        step()
    assert cs.differences(snapshot(made), before) == []


def test_a_sigterm_handler_that_saves_sees_a_whole_step():
    (made, step), seen = optimizer(), []
    former = signal.signal(signal.SIGTERM, lambda *_: seen.append(copy.deepcopy(made)))
    try:
        at_line(50, lambda: signal.raise_signal(signal.SIGTERM), step)
    finally:
        signal.signal(signal.SIGTERM, former)
    assert [each.iteration for each in seen] == [1]


def test_a_block_that_hangs_can_be_left():
    reached = []
    with suppress(KeyboardInterrupt), Uninterrupted(patience=0.001):
        signal.raise_signal(signal.SIGINT)
        reached.append("first")
        time.sleep(0.01)
        signal.raise_signal(signal.SIGINT)
        reached.append("second")
    assert reached == ["first"]


def test_a_step_works_off_the_main_thread():
    made, step = optimizer()
    with ThreadPoolExecutor() as pool:
        pool.submit(step).result()
    assert made.iteration == 1


IMPORTING = """
import os, signal, sys
import numpy as np, confser as cs

class Press:
    def find_spec(self, name, path, target=None):
        if name == "numba.core.typing":
            signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Press())
optimizer = cs.Optimizer({"w": np.ones(4)}, cs.Sgd(0.5), regularization=[cs.L2(1.0)])
os.environ["CONFSER_ENGINE"] = "numba"
try:
    optimizer.penalty()
    sys.exit("the signal was lost")
except KeyboardInterrupt:
    assert "numba" in sys.modules
optimizer.step()
assert optimizer.params["w"].tolist() == [0.5] * 4
"""


def test_ctrl_c_waits_for_the_import_of_numba():
    subprocess.run([sys.executable, "-c", IMPORTING], check=True)
