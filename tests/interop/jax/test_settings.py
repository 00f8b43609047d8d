import pytest

import confser as cs
from confser.testing import assert_resumes

nnx = pytest.importorskip("flax.nnx")
eqx = pytest.importorskip("equinox")

import jax
import jax.numpy as jnp
import optax
from flax import struct


class Sampler(eqx.Module):
    weight: jax.Array
    temperature: float


class Agent(eqx.Module):
    samplers: list


@struct.dataclass
class Average:
    value: jax.Array
    decay: float
    steps: int = 0


class Head(nnx.Module):
    def __init__(self):
        self.weight, self.width = nnx.Param(jnp.ones(1)), 8


def start(temperature=1.0, rate=0.5, decay=0.9):
    params = {"w": jnp.ones(2)}
    return {
        "agent": Agent([Sampler(jnp.ones(1), temperature)]),
        "slots": optax.chain(optax.inject_hyperparams(optax.sgd)(rate)).init(params),
        "average": Average(jnp.ones(1), decay),
    }


def step(state):
    where = lambda agent: agent.samplers[0].temperature  # noqa: E731
    state["agent"] = eqx.tree_at(where, state["agent"], replace_fn=lambda old: old / 2)
    state["slots"][0].hyperparams["learning_rate"] /= 2
    state["average"] = jax.jit(lambda old: old.replace(steps=old.steps + 1))(state["average"])


def values(state):
    rate = state["slots"][0].hyperparams["learning_rate"]
    return state["agent"].samplers[0].temperature, rate, state["average"].steps


def run_one_step(folder, state, **options):
    store = cs.Checkpoints(folder)
    done = store.restore(state, **options) or 0
    step(state)
    store.save(done + 1, state)
    return store


def test_what_a_run_anneals_in_objects_that_it_replaces_comes_back(tmp_path):
    for _ in range(3):
        store = run_one_step(tmp_path, state := start())
    assert values(state) == (1 / 8, 1 / 16, 3)
    assert "@notes" not in {**(tree := cs.load(store.latest()))["average"], **tree["slots"][0].hyperparams}
    assert_resumes(start, step, steps=2)


@pytest.mark.parametrize(
    ("change", "message", "new"),
    [
        ({"temperature": 3.0}, r"'temperature' is 0\.5 .* sets 3\.0", (1.5, 0.125, 2)),
        ({"rate": 2.0}, r"'learning_rate' is 0\.25 .* sets 2\.0", (0.25, 1.0, 2)),
        ({"decay": 0.5}, r"'decay' is 0\.9 .* sets 0\.5", (0.25, 0.125, 2)),
    ],
)
def test_a_changed_setting_is_an_error_until_settings_chooses(tmp_path, change, message, new):
    store = run_one_step(tmp_path, start())
    with pytest.raises(cs.CheckpointMismatchError, match=message):
        store.restore(start(**change))
    store.restore(state := start(**change), settings="saved")
    assert (values(state), state["average"].decay) == ((0.5, 0.25, 1), jnp.float32(0.9))
    run_one_step(tmp_path, state := start(**change), settings="new")
    assert (values(state), state["average"].decay) == (new, jnp.float32(change.get("decay", 0.9)))
    cs.Checkpoints(tmp_path).restore(state := start(**change))
    assert values(state) == new


def test_a_rollback_to_saved_settings_leaves_the_script_unchanged(tmp_path):
    store = run_one_step(tmp_path, state := start())
    step(state)
    store.restore(state, settings="saved")
    step(state)
    store.save(2, state)
    cs.Checkpoints(tmp_path).restore(state := start())
    assert values(state) == (0.25, 0.125, 2)


def test_nnx_objects_that_a_step_merges_anew_keep_their_record(tmp_path):
    def make(rate):
        model = nnx.Sequential(Head(), nnx.Dropout(0.5))
        return [model, nnx.Optimizer(model, optax.inject_hyperparams(optax.sgd)(rate), wrt=nnx.Param)]

    store = cs.Checkpoints(tmp_path)
    store.restore(state := make(0.1))
    state[0].layers[1].rate = 0.25
    store.save(1, nnx.merge(*nnx.split(state)))
    with pytest.raises(cs.CheckpointMismatchError, match=r"'learning_rate' is 0\.1 .* sets 0\.2"):
        store.restore(make(0.2))
    store.restore(state := make(0.1))
    assert state[0].layers[1].rate == 0.25
