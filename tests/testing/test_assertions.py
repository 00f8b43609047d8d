import itertools

import numpy as np
import pytest

from confser.checkpoint import Blueprint, Stateful
from confser.serial import register
from confser.testing import assert_resumes, assert_round_trips


@register("tests.CounterConfig")
class CounterConfig(Blueprint):
    def build(self, state):
        return Counter()


class Counter(Stateful):
    """Forgets its count when it is loaded."""

    count = 0

    def blueprint(self):
        return CounterConfig()

    def get_state(self):
        return {"count": self.count}

    def set_state(self, state):
        pass


def test_a_round_trip_names_what_was_lost():
    counter = Counter()
    assert_round_trips({"counter": counter, "rng": np.random.default_rng(0)})
    counter.count = 3
    with pytest.raises(AssertionError, match="counter/count"):
        assert_round_trips({"counter": counter})


def make():
    return {"w": np.zeros(3), "rng": np.random.default_rng(0), "step": 0}


def step(state):
    state["w"] += state["rng"].normal(size=3)
    state["step"] += 1
    return {"loss": state["w"].sum()}


def test_a_loop_that_saves_everything_resumes():
    assert_resumes(make, step, steps=4)


def test_state_outside_the_checkpoint_is_found_at_its_first_effect():
    hidden = {}

    def make_with_hidden():
        hidden["seen"] = 0
        return make()

    def step_with_hidden(state):
        step(state)
        hidden["seen"] += 1
        state["w"][1] += hidden["seen"] == 3

    with pytest.raises(AssertionError, match=r"resumed after step 1 first differs .* after step 3:\n  'w'"):
        assert_resumes(make_with_hidden, step_with_hidden, steps=5)


def test_a_loop_that_never_repeats_is_not_blamed_on_resuming():
    seeds = itertools.count()
    with pytest.raises(AssertionError, match="does not repeat even with no interruption"):
        assert_resumes(lambda: make() | {"rng": np.random.default_rng(next(seeds))}, step, steps=2)


def test_a_check_that_would_prove_nothing_fails():
    with pytest.raises(AssertionError, match="proves nothing"):
        assert_resumes(make, lambda state: None, steps=2)
    with pytest.raises(ValueError, match="stop_at"):
        assert_resumes(make, step, steps=2, stop_at=[2])


def test_a_torch_loop_resumes_only_with_its_generator():
    torch = pytest.importorskip("torch")

    def make_torch(with_generator):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.5))
        state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
        return state | {"rng": torch.default_generator} if with_generator else state

    def step_torch(state):
        state["optimizer"].zero_grad()
        state["model"](torch.ones(8, 4)).square().sum().backward()
        state["optimizer"].step()

    assert_resumes(lambda: make_torch(True), step_torch, steps=3)
    with pytest.raises(AssertionError, match=r"(?s)resumed after step 1 .* after step 2.*model/0\.weight"):
        assert_resumes(lambda: make_torch(False), step_torch, steps=3)


def test_a_functional_jax_loop_resumes():
    jax = pytest.importorskip("jax")

    def step_jax(state):
        key, used = jax.random.split(state["key"])
        return {"key": key, "w": state["w"] + jax.random.normal(used, (3,))}

    assert_resumes(lambda: {"key": jax.random.key(0), "w": jax.numpy.zeros(3)}, step_jax, steps=3)
