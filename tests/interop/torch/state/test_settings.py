"""What the run changed comes back, and what the script changed is never put back in silence."""

import io

import pytest

import confser as cs

torch = pytest.importorskip("torch")
from torch import nn, optim
from torch.optim import lr_scheduler as lr


class Net(nn.Module):
    def __init__(self, temperature=1.0, base=10.0, dropout=0.0):
        super().__init__()
        self.linear, self.dropout = nn.Linear(2, 2), nn.Dropout(dropout)
        self.temperature, self.calls = temperature, 0
        self.register_buffer("frequencies", base ** -torch.arange(2.0), persistent=False)

    def forward(self, x):
        self.calls += 1
        self.temperature *= 0.5
        return self.linear(x * self.frequencies) / self.temperature


def script(rate=0.1, decay=0.01, schedule=lambda o: lr.CosineAnnealingLR(o, 10), **model):
    torch.manual_seed(0)
    net = Net(**model)
    optimizer = optim.AdamW(net.parameters(), rate, weight_decay=decay)
    return {"model": net, "schedule": schedule(optimizer), "optimizer": optimizer}


def train(state, steps):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["model"](torch.ones(2)).sum().backward()
        state["optimizer"].step()
        if state["schedule"]:
            state["schedule"].step()
        else:
            state["optimizer"].param_groups[0]["lr"] *= 0.9
    return state


def first_run(folder, state):
    store = cs.Checkpoints(folder)
    assert store.restore(state) is None
    store.save(4, train(state, 4))
    return store


def bare(state):
    cs.save(file := io.BytesIO(), train(state, 4))
    return file


def group(state):
    return state["optimizer"].param_groups[0]


@pytest.mark.parametrize("options", [{}, {"schedule": lambda optimizer: None}])
def test_an_unchanged_script_gets_back_what_its_run_annealed(tmp_path, options):
    store = first_run(tmp_path, run := script(**options))
    store.restore(resumed := script(**options))
    assert (resumed["model"].temperature, resumed["model"].calls) == (1 / 16, 4)
    assert group(resumed)["lr"] == group(run)["lr"] < 0.1
    store.save(6, train(resumed, 2))
    store.restore(train(resumed, 3))  # A rollback, into objects that the run has changed.
    store.restore(third := script(**options))
    assert cs.differences([resumed, third], [train(script(**options), 6)] * 2) == []


def test_a_setting_outside_the_state_dict_stays_the_scripts(tmp_path):
    store = first_run(tmp_path, script())
    edited = script(dropout=0.5, base=100.0)
    edited["model"].linear.bias.requires_grad_(False)
    store.restore(edited)
    model = edited["model"]
    assert (model.dropout.p, model.calls, model.linear.bias.requires_grad) == (0.5, 4, False)
    assert model.frequencies[1].item() == pytest.approx(0.01)
    store.restore(edited, settings="saved")
    assert cs.differences(edited, train(script(), 4)) == []


def test_an_argument_that_both_changed_is_a_clash(tmp_path):
    store = first_run(tmp_path, script())
    with pytest.raises(
        cs.CheckpointMismatchError, match=r"'temperature' is 0\.0625.*began as 1\.0.*sets 2\.0"
    ):
        store.restore(edited := script(temperature=2.0))
    assert cs.differences(edited, script(temperature=2.0)) == []
    store.restore(edited, settings="new")
    assert (edited["model"].temperature, edited["model"].calls) == (2, 4)


SCHEDULES = {
    "cosine": lambda n: lambda o: lr.CosineAnnealingLR(o, n),
    "one cycle": lambda n: lambda o: lr.OneCycleLR(o, o.defaults["lr"], total_steps=n),
    "step": lambda n: lambda o: lr.StepLR(o, n // 5),
    "sequence": lambda n: lambda o: lr.SequentialLR(o, [lr.LinearLR(o), lr.CosineAnnealingLR(o, n)], [2]),
}


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
@pytest.mark.parametrize(("rate", "decay", "length"), [(0.3, 0.01, 10), (0.1, 0.2, 10), (0.1, 0.01, 25)])
def test_a_setting_in_the_state_dict_needs_a_choice(tmp_path, has_record, schedule, rate, decay, length):
    run = script(schedule=schedule(10))
    file = first_run(tmp_path, run).latest() if has_record else bare(run)

    def edited():
        return script(rate, decay, schedule(length))

    with pytest.raises(cs.CheckpointMismatchError, match=r'the script sets.*settings="new"'):
        cs.restore(file, edited())
    cs.restore(file, old := edited(), settings="saved")
    assert cs.differences(old, run) == []

    cs.restore(file, new := edited(), settings="new")
    assert not cs.differences(*(list(each["optimizer"].state.values()) for each in (new, run)))
    # The options are those of a run that had the new settings from its start.
    straight = train(edited(), 4)
    for _ in range(3):
        assert {**group(new), "params": None} == {**group(straight), "params": None}
        train(new, 1), train(straight, 1)


def test_a_choice_is_needed_only_once(tmp_path):
    store = first_run(tmp_path, script())
    for step, choice in (5, "saved"), (6, "new"):
        store.restore(state := script(rate=step), settings=choice)
        store.save(step, train(state, 1))
        store.restore(again := script(rate=step))
        assert cs.differences(again, state) == []


def test_with_no_record_a_constructors_argument_is_a_setting():
    cs.restore(bare(script()), edited := script(dropout=0.5))
    assert (edited["model"].dropout.p, edited["model"].calls) == (0.5, 4)
    with pytest.raises(cs.CheckpointError, match='"saved" or "new"'):
        cs.restore({}, {}, settings="old")


def test_a_random_buffer_of_an_unseeded_script_is_part_of_the_run(tmp_path):
    def build():
        model = nn.Linear(2, 2)
        model.register_buffer("features", torch.randn(3), persistent=False)
        return model

    store = cs.Checkpoints(tmp_path)
    store.restore(first := build())
    store.save(1, first)
    store.restore(second := build())
    assert torch.equal(first.features, second.features)
