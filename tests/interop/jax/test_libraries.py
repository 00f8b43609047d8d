import dataclasses
import enum
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import confser as cs
from confser.testing import assert_resumes
from tests.frozen_runs import FOLDER

nnx = pytest.importorskip("flax.nnx")
eqx = pytest.importorskip("equinox")

import jax
import jax.numpy as jnp
from flax import struct

from tests.interop.jax import jax_runs
from tests.interop.jax.jax_runs import (
    RUNS,
    STEPS,
    STOP,
    advanced,
    nnx_start,
    plain_values,
)
from tests.interop.jax.test_arrays import saved


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_at_every_step(name):
    assert_resumes(*RUNS[name], steps=3)


def test_runs_resume_in_a_new_process_from_targets_with_no_memory(tmp_path):
    for name in RUNS:
        cs.Checkpoints(tmp_path / name).save(STOP, advanced(name, STOP))
    subprocess.run(
        [sys.executable, "-m", jax_runs.__name__, tmp_path], cwd=Path(__file__).parents[3], check=True
    )
    for name in RUNS:
        resumed = pickle.loads((tmp_path / f"{name}.pickle").read_bytes())
        assert resumed == plain_values(advanced(name, STEPS)) != plain_values(advanced(name, STOP))


def test_what_release_0_1_wrote_restores():
    target = jax_runs.released_tree(1)
    model = target["model"]
    cs.restore(FOLDER / "jax-libraries.h5", target)
    assert plain_values(target) == plain_values(jax_runs.released_tree(2))
    assert (target["model"], target["run"].step, target["weak"].weak_type) == (model, 2, True)


def test_an_average_that_starts_as_the_parameters_gets_its_own_values():
    trained, target = advanced("linen", 2), jax_runs.linen_start()
    cs.restore(saved(trained), target)
    assert plain_values(target) == plain_values(trained)
    assert plain_values(target["run"].ema) != plain_values(target["run"].params)


def test_nnx_objects_and_variables_keep_their_identity():
    trained, state = advanced("nnx", 2), nnx_start()
    held, kernel = dict(state), state["model"].body.layers[0].kernel
    cs.restore(saved(trained), state)
    assert all(state[name] is held[name] for name in held)
    assert kernel is held["model"].heads["tied"].kernel
    assert plain_values(held) == plain_values(trained)
    assert held["metrics"].compute()["loss"] == trained["metrics"].compute()["loss"]


def test_a_module_its_state_or_a_part_of_it_can_be_the_target():
    trained = advanced("nnx", 2)["model"]
    whole, through_state, part = (nnx_start()["model"] for _ in range(3))
    cs.restore(saved(trained), whole)
    cs.restore(saved(nnx.state(trained)), nnx.state(through_state))
    assert plain_values(whole) == plain_values(through_state) == plain_values(trained)
    cs.restore(saved(trained), part, only="*/mean")
    assert plain_values(part.body.layers[1].mean) == plain_values(trained.body.layers[1].mean)
    assert (part.body.layers[1].var[...] == 1).all()


@pytest.mark.parametrize(("tied", "message"), [(0, "one variable with"), (1, "the same object as")])
def test_a_tie_on_one_side_only_is_refused_and_nothing_changes(tied, message):
    models = [advanced("nnx", 1)["model"], nnx_start()["model"]]
    models[1 - tied].heads["tied"].kernel = nnx.Param(jnp.ones((3, 3)))
    before = plain_values(models[1])
    with pytest.raises(cs.CheckpointMismatchError, match=message):
        cs.restore(saved(models[0]), models[1])
    assert plain_values(models[1]) == before


def test_a_damaged_file_changes_no_variable():
    data = saved(nnx.Param(jnp.full(99, 7.0))).getvalue().replace(np.float32(7).tobytes() * 9, bytes(36), 1)
    (file := saved({})).seek(0)
    file.write(data)
    with pytest.raises(cs.CorruptCheckpointError):
        cs.restore(file, target := nnx.Param(jnp.zeros(99)))
    assert not target[...].any()


class Annealed(nnx.Module):
    def __init__(self, temperature=1.0, rate=0.1):
        self.temperature, self.keep, self.calls, self.history = temperature, 1 - rate, 0, []
        self.dropout = nnx.Dropout(rate, rngs=nnx.Rngs(0))
        self.generator = np.random.default_rng(0)
        self.cache = nnx.data(None)

    def run(self):
        self.calls += 1
        self.temperature /= 2
        self.history.append(self.generator.random())
        self.best = "first"
        self.eval()


def after_a_run(folder):
    store, state = cs.Checkpoints(folder), {"model": Annealed()}
    store.restore(state)
    state["model"].run()
    store.save(1, state)
    return store, state["model"]


def test_what_the_run_changed_comes_back_and_what_the_script_changed_stays(tmp_path):
    store, ran = after_a_run(tmp_path)
    for step in 2, 3:
        model = Annealed(rate=0.5)
        history = model.history
        store.restore({"model": model})
        assert (model.calls, model.temperature, model.best) == (ran.calls, ran.temperature, "first")
        assert (model.dropout.deterministic, model.dropout.rate, model.keep) == (True, 0.5, 0.5)
        assert history == ran.history
        ran.run(), model.run()
        assert model.history == ran.history
        store.save(step, {"model": model})
    assert nnx.clone(model).best == "first"


def test_what_both_changed_is_an_error_until_settings_chooses(tmp_path):
    path = after_a_run(tmp_path)[0].latest()
    with pytest.raises(
        cs.CheckpointMismatchError, match=r"'temperature' is 0\.5 in the checkpoint.* sets 3\.0"
    ):
        cs.restore(path, {"model": (model := Annealed(3.0))})
    assert model.calls == 0
    for settings, temperature in ("saved", 0.5), ("new", 3.0):
        cs.restore(path, {"model": (model := Annealed(3.0))}, settings=settings)
        assert (model.temperature, model.calls) == (temperature, 1)


def test_after_a_bare_save_what_the_constructor_takes_is_a_setting():
    (ran := Annealed()).run()
    cs.restore(saved(ran), model := Annealed(3.0))
    assert (model.temperature, model.calls, model.dropout.deterministic) == (3.0, 1, True)
    with pytest.raises(cs.CheckpointMismatchError, match=r"'keep' is 0\.9 in the checkpoint.* sets 0\.5"):
        cs.restore(saved(ran), Annealed(rate=0.5))
    cs.restore(saved(nnx_start()), state := nnx_start(rate=0.5))
    assert state["model"].dropout.rate == 0.5


def test_a_weight_that_only_one_side_has_is_refused():
    def make(extra):
        model = Annealed()
        model.layer = nnx.Linear(2, 2, use_bias=extra != "no bias", rngs=nnx.Rngs(0))
        if extra == "gain":
            model.gain = nnx.Param(jnp.ones(1))
        return model

    for extra, name in ("no bias", "bias"), ("gain", "gain"):
        for first, second in (extra, None), (None, extra):
            with pytest.raises(cs.CheckpointMismatchError, match=name):
                cs.restore(saved(make(first)), make(second))


def test_a_decoding_cache_comes_back_and_decoding_goes_on():
    def make():
        return nnx.MultiHeadAttention(1, 3, decode=True, rngs=nnx.Rngs(0))

    (ran := make()).init_cache((1, 4, 3))
    ran(jax_runs.X[None, :1])
    cs.restore(saved(ran), model := make())
    assert jax.tree.structure(nnx.state(model)) == jax.tree.structure(nnx.state(ran))
    decode = nnx.jit(lambda model: model(jax_runs.X[None, 1:2]))
    assert (decode(model) == decode(ran)).all()


class Tally(nnx.Variable):
    pass


class Phase(enum.Enum):
    WARM = 1
    MAIN = 2


class Growing(nnx.Module):
    def __init__(self, folder="a"):
        self.log_path, self.phase, self.scratch, self.best = f"{folder}/log", Phase.WARM, 1, None
        self.cache, self.drop_path, self.hook = nnx.data(None), 0.0, None

    def run(self):
        self.drop_path, self.hook = 0.25, print
        self.phase, self.seen, self.total = Phase.MAIN, 3, jnp.ones(1)
        self.tally, self.cache = Tally(jnp.arange(2), unit="cm"), nnx.Cache(jnp.ones(2))
        self.best = nnx.data(nnx.Param(jnp.ones(3)))
        del self.scratch


def test_what_the_run_added_or_deleted_follows_a_restore_and_a_rollback(tmp_path):
    store = cs.Checkpoints(tmp_path)
    store.restore(ran := Growing())
    early = saved(ran)
    ran.run()
    store.save(1, ran)
    store.restore(model := Growing("b"))
    assert (model.phase, model.seen, model.log_path) == (Phase.MAIN, 3, "b/log")
    assert (model.drop_path, model.hook) == (0.25, None)
    assert (type(model.tally), model.tally.unit, hasattr(model, "scratch")) == (Tally, "cm", False)
    assert plain_values(model) == plain_values(ran)
    cs.restore(early, model)
    assert vars(model).keys() == vars(Growing()).keys()
    assert (model.phase, model.cache, model.best, model.scratch) == (Phase.WARM, None, None, 1)


def test_a_module_that_is_no_pytree_keeps_its_variables():
    class Loose(nnx.Module, pytree=False):
        def __init__(self, number):
            self.weight, self.more = nnx.Param(jnp.full(1, number)), [nnx.Param(jnp.full(1, number))]

    cs.restore(saved(Loose(1)), model := Loose(2))
    assert (model.weight[0], model.more[0][0]) == (1, 1)


def test_a_pure_dict_fills_a_module():
    trained, model = (nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in (1, 2))
    cs.restore(saved(nnx.to_pure_dict(nnx.state(trained))), model)
    assert plain_values(model) == plain_values(trained)


def test_a_module_may_refer_to_its_holder_and_keep_values_in_refs():
    def make(number):
        model = Annealed()
        model.dropout.holder = model
        model.weight = nnx.Param(jnp.full(2, number), ref=True)
        return model

    ref = (model := make(1)).weight.get_raw_value()
    cs.restore(saved(make(2)), model)
    assert (model.dropout.holder, ref[...].tolist()) == (model, [2, 2])


def test_equinox_keeps_the_targets_functions_and_settings():
    trained = advanced("equinox", 2)
    trained["model"] = eqx.nn.inference_mode(trained["model"])
    state = jax_runs.equinox_start(0.5, jax.nn.relu)
    before = state["model"]
    cs.restore(saved(trained), state)
    model = state["model"]
    assert plain_values(state) == plain_values(trained)
    assert model.layers[1] is model.layers[2].activation is jax.nn.relu
    assert (model.dropout.p, model.dropout.inference, before.dropout.inference) == (0.5, True, False)
    cs.restore(saved(trained), state, settings="saved")
    assert state["model"].dropout.p == 0.3


class Counting(eqx.Module):
    norm: eqx.nn.BatchNorm
    extra: object
    step: int = 0
    scale: float = 1.0


def test_equinox_counters_and_state_come_back():
    def make(extra, **fields):
        norm = eqx.nn.BatchNorm(3, "batch", mode="batch")
        model, state = eqx.nn.make_with_state(Counting)(norm, extra, **fields)
        return {"model": model, "state": state}

    ran, target = make(object(), step=7), make(extra := object(), scale=2.0)
    apply = jax.vmap(ran["model"].norm, (0, None), (0, None), axis_name="batch")
    ran["state"] = apply(jax_runs.X, ran["state"])[1]
    cs.restore(saved(ran), target)
    assert plain_values(target) == plain_values(ran)
    assert (target["model"].step, target["model"].scale, target["model"].extra) == (7, 2.0, extra)


def test_equinox_weights_are_never_dropped_or_added_in_silence():
    key = jax.random.key(0)
    pairs = [
        (eqx.nn.Linear(2, 2, key=key), eqx.nn.Linear(2, 2, use_bias=False, key=key)),
        (eqx.nn.Lambda(eqx.nn.PReLU()), eqx.nn.Lambda(jax.nn.relu)),
    ]
    for first, second in pairs:
        for source, target in (first, second), (second, first):
            with pytest.raises(cs.CheckpointMismatchError):
                cs.restore(saved([source]), [target])


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Run:
    weights: dict
    loss: object = jnp.square
    epoch: int = dataclasses.field(default=0, metadata={"static": True})
    width: int = dataclasses.field(default=2, metadata={"static": True})


def test_a_mutable_dataclass_keeps_its_identity():
    cs.restore(saved(Run({"w": jnp.ones(2)}, epoch=3)), run := Run({"w": jnp.zeros(2)}, jnp.abs, width=5))
    assert (run.weights["w"].tolist(), run.loss, run.epoch, run.width) == ([1, 1], jnp.abs, 3, 5)


def test_a_dataclass_under_two_names_gets_both_values():
    run = Run({"w": jnp.zeros(1)})
    state = {"params": run, "ema": run}
    cs.restore(saved({"params": Run({"w": jnp.ones(1)}), "ema": Run({"w": jnp.ones(1) / 2})}), state)
    assert state["params"] is run
    assert (run.weights["w"].item(), state["ema"].weights["w"].item()) == (1, 0.5)


@jax.tree_util.register_pytree_node_class
class Scaled:
    def __init__(self, weight, scale=1.0):
        self.weight, self.scale, self.calls, self.log = weight, scale, 0, []

    def tree_flatten(self):
        return (self.weight,), self.scale

    @classmethod
    def tree_unflatten(cls, scale, children):
        return cls(*children, scale)


def test_a_mutable_pytree_class_is_filled():
    ran = Scaled(jnp.ones(1))
    ran.calls, ran.log = 2, [0.5]
    state = {"params": (held := Scaled(jnp.zeros(1), 3.0)), "ema": held}
    log = held.log
    cs.restore(saved({"params": ran, "ema": Scaled(jnp.full(1, 0.5))}), state)
    assert (held.weight[0], held.scale, held.calls, log) == (1, 3.0, 2, [0.5])
    assert (state["params"], state["ema"].weight[0], state["ema"].calls) == (held, 0.5, 0)


@struct.dataclass
class Frozen:
    weight: object
    epoch: int = struct.field(pytree_node=False, default=0)
    width: int = struct.field(pytree_node=False, default=2)


class Static(eqx.Module):
    weight: object
    epoch: int = eqx.field(static=True, default=0)
    width: int = eqx.field(static=True, default=2)


@pytest.mark.parametrize("cls", [Frozen, Static])
def test_a_static_counter_comes_back_and_a_static_setting_stays(cls):
    cs.restore(saved([cls(jnp.ones(1), 4)]), state := [before := cls(jnp.zeros(1), width=5)])
    assert (state[0].weight[0], state[0].epoch, state[0].width, before.epoch) == (1, 4, 5, 0)


def test_a_number_that_the_run_put_in_an_arrays_place_comes_back():
    cs.restore(saved({"loss": 0.25}), state := {"loss": jnp.zeros(())})
    assert (type(state["loss"]), state["loss"]) == (float, 0.25)


def test_a_class_that_refuses_its_saved_values_leaves_the_target_as_it_was():
    @struct.dataclass
    class Bounded:
        weight: object

        def __post_init__(self):
            if self.weight > 1:
                raise ValueError("too large")

    state = [nnx.Param(jnp.zeros(())), Bounded(jnp.zeros(()))]
    with pytest.raises(cs.CheckpointMismatchError, match=r"Bounded refuses.*too large"):
        cs.restore(saved([nnx.Param(jnp.ones(())), {"weight": jnp.ones(()) * 2}]), state)
    assert state[0][...] == 0
