"""Schedules whose settings lie in a function, or behind a wrapper."""

from functools import partial
from types import SimpleNamespace

import pytest

import confser as cs
from tests.interop.restoring import restored, saved, started

torch = pytest.importorskip("torch")
from torch import nn, optim
from torch.optim import lr_scheduler as lr


def script(schedule, *arguments):
    optimizer = optim.SGD(nn.Linear(1, 1).parameters(), 1.0)
    return {"optimizer": optimizer, "schedule": schedule(optimizer, *arguments)}


def rates(state, steps):
    used = []
    for _ in range(steps):
        used.append(state["optimizer"].param_groups[0]["lr"])
        state["optimizer"].step()
        state["schedule"].step()
    return used


def after(steps, state):
    rates(state, steps)
    return state


def falling(count, length):
    return 1 - count / length


def in_options(optimizer, length):
    options = SimpleNamespace(sizes={"length": length})
    return lr.LambdaLR(optimizer, lambda count: falling(count, options.sizes["length"]))


def of_transformers(optimizer, length):
    return pytest.importorskip("transformers").get_linear_schedule_with_warmup(optimizer, 2, length)


def accelerated(optimizer, length):
    accelerate = pytest.importorskip("accelerate")
    return accelerate.Accelerator(cpu=True).prepare(lr.CosineAnnealingLR(optimizer, length))


class Foreign:
    """Like timm's, it is no subclass of torch's schedulers."""

    def __init__(self, optimizer, length):
        self.optimizer, self.length, self.count = optimizer, length, 0

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = falling(self.count, self.length)

    def state_dict(self):
        return {"length": self.length, "count": self.count}

    def load_state_dict(self, state):
        vars(self).update(state)


SCHEDULES = {
    "closure": lambda o, length: lr.LambdaLR(o, lambda count: 1 - count / length),
    "partial": lambda o, length: lr.LambdaLR(o, partial(falling, length=length)),
    "options": in_options,
    "multiplied": lambda o, length: lr.MultiplicativeLR(o, lambda count: falling(1, length)),
    "chained": lambda o, length: lr.SequentialLR(o, [lr.LinearLR(o), in_options(o, length)], [2]),
    "transformers": of_transformers,
    "accelerate": accelerated,
}


@pytest.mark.parametrize("begin", [started, lambda tree: tree], ids=["noted", "bare"])
@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_a_changed_length_needs_a_choice(begin, schedule):
    file = saved(run := after(4, begin(script(schedule, 10))))
    assert rates(restored(file, script(schedule, 10)), 2) == rates(run, 2)
    with pytest.raises(cs.CheckpointMismatchError, match=r'\b10\b.*\b20\b.*settings="new"'):
        restored(file, longer := script(schedule, 20))
    straight = rates(script(schedule, 20), 7)
    assert rates(longer, 2) == straight[:2]
    assert rates(restored(file, longer := script(schedule, 20), settings="new"), 3) == straight[4:]
    # Back again, from a later place.
    assert rates(restored(file, longer, settings="new"), 3) == straight[4:]
    assert rates(restored(longer, script(schedule, 20)), 1) == rates(longer, 1)


def test_a_changed_function_cannot_be_put_back():
    with pytest.raises(cs.CheckpointMismatchError, match="function"):
        restored(after(4, started(script(in_options, 10))), script(in_options, 20), settings="saved")


def test_a_function_that_reads_the_runs_own_state_is_no_changed_setting():
    def build():
        state = {"scale": 1.0}
        state |= script(lr.LambdaLR, lambda count: state["scale"])
        return state

    (run := started(build()))["scale"] = 0.5
    assert rates(restored(after(2, run), build()), 2) == [0.5, 0.5]


def test_a_scheduler_of_another_library():
    file = saved(after(4, started(script(Foreign, 10))))
    assert rates(restored(file, script(Foreign, 10)), 2) == [0.6, 0.5]
    with pytest.raises(cs.CheckpointMismatchError, match=r"'length' is 10.*sets 20"):
        restored(file, script(Foreign, 20))
    assert rates(restored(file, script(Foreign, 20), settings="new"), 2)[1] == 0.75


def test_a_new_rate_under_a_plateau_is_taken_as_it_is():
    def build(rate):
        optimizer = optim.SGD(nn.Linear(1, 1).parameters(), rate)
        return {"optimizer": optimizer, "schedule": lr.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)}

    run = started(build(1.0))
    run["schedule"].step(1), run["schedule"].step(2)
    with pytest.raises(cs.CheckpointMismatchError, match=r"0\.5.*began as 1\.0.*sets 3\.0"):
        restored(run, build(3.0))
    new = restored(run, build(3.0), settings="new")
    assert (new["optimizer"].param_groups[0]["lr"], new["schedule"].best) == (3, 1)
