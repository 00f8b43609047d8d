"""Edits of JAX's trees, nnx's modules and confser's own optimizer, against the runs of the old code."""

import io

import numpy as np
import pytest

import confser as cs


def saved(tree):
    cs.save(file := io.BytesIO(), tree)
    return file


def old_params(seed):
    rng = np.random.default_rng(seed)
    layers = {name: {"w": rng.normal(size=(3, 3)), "b": rng.normal(size=3)} for name in ("q", "k", "fc")}
    return {name: {key: each.astype("f4") for key, each in layer.items()} for name, layer in layers.items()}


def as_new(old):
    joined = {key: np.concatenate([old["q"][key], old["k"][key]], -1) for key in "wb"}
    return {"qk": joined, "out": {"mlp": {"w": np.array(old["fc"]["w"]).T.copy(), "b": old["fc"]["b"]}}}


def edit(weights):
    weights.join(["q", "k"], "qk")
    weights.rename("fc", "out/mlp")
    weights.rearrange("out/mlp/w", lambda w: w.T)
    weights.add("gain")


def with_gain(params):
    return params | {"gain": np.full(3, 7, "f4")}


def assert_close(actual, expected):
    actual = dict(cs.walk_arrays(actual))
    for path, array in cs.walk_arrays(expected):
        np.testing.assert_allclose(actual[path], array, rtol=2e-5, atol=1e-6, err_msg=path)


@pytest.fixture
def optax():
    return pytest.importorskip("optax")


def jax_run(params, rule):
    import jax

    params = jax.tree.map(jax.numpy.asarray, params)
    return {"params": params, "opt_state": rule.init(params), "step": 0}


def advance(run, rule, convert=lambda tree: tree, count=3):
    import optax

    for _ in range(count):
        run["step"] += 1
        updates, run["opt_state"] = rule.update(
            convert(old_params(run["step"])), run["opt_state"], run["params"]
        )
        run["params"] = optax.apply_updates(run["params"], updates)
    return run


RULES = {
    "adamw": lambda optax: optax.chain(optax.clip(1.0), optax.adamw(optax.linear_schedule(0.1, 0.01, 9))),
    "injected": lambda optax: optax.inject_hyperparams(optax.sgd)(0.1, momentum=0.9),
    "accumulating": lambda optax: optax.MultiSteps(optax.adam(0.1), 2),
    "masked": lambda optax: optax.masked(
        optax.adam(0.1), lambda tree: pytest.importorskip("jax").tree.map(lambda x: x.ndim > 1, tree)
    ),
}


@pytest.mark.parametrize("rule", RULES)
def test_optax_state_follows(optax, rule):
    rule = RULES[rule](optax)
    old, new = advance(jax_run(old_params(0), rule), rule), jax_run(with_gain(as_new(old_params(1))), rule)
    cs.restore(saved(old), new, edit={"params": edit})
    assert (new["params"]["gain"] == 7).all()
    advance(new, rule, lambda tree: with_gain(as_new(tree)))
    assert_close(new["params"], as_new(advance(old, rule)["params"]))


def test_a_flax_train_state_follows(optax):
    state_of = pytest.importorskip("flax.training.train_state").TrainState.create
    old = state_of(apply_fn=None, params=old_params(0), tx=optax.adam(0.1)).apply_gradients(
        grads=old_params(1)
    )
    run = {"state": state_of(apply_fn=None, params=with_gain(as_new(old_params(2))), tx=optax.adam(0.1))}
    cs.restore(saved({"state": old}), run, edit={"state/params": edit})
    new = run["state"].apply_gradients(grads=with_gain(as_new(old_params(3))))
    assert_close(new.params, as_new(old.apply_gradients(grads=old_params(3)).params))


def test_factored_optax_state_is_named(optax):
    rule = optax.adafactor(0.1, min_dim_size_to_factor=2)
    old, new = advance(jax_run(old_params(0), rule), rule), jax_run(with_gain(as_new(old_params(1))), rule)
    with pytest.raises(
        cs.CheckpointMismatchError, match=r"the 'v_row' of 'params/(qk|out/mlp)/\w' cannot follow"
    ):
        cs.restore(saved(old), new, edit={"params": edit})


def test_the_state_of_twins_is_not_guessed(optax):
    def twins(seed):
        runs = [advance(jax_run(old_params(seed + at), rule), rule, count=2 + at) for at in range(2)]
        return {f"{key}{at}": run[key] for at, run in enumerate(runs) for key in ("params", "opt_state")}

    rule, turn = optax.adam(0.1), {"params0": lambda weights: weights.rearrange("q/w", lambda w: w.T)}
    old, new = twins(0), twins(5)
    with pytest.raises(cs.CheckpointMismatchError, match="may be for 'params0' or 'params1'"):
        cs.restore(saved(old), new, edit=turn)
    cs.restore(saved(old), new, edit=turn, only=["params0", "opt_state0"])
    assert (new["opt_state0"][0].mu["q"]["w"] == old["opt_state0"][0].mu["q"]["w"].T).all()


@pytest.mark.parametrize("route", ["restore", "load", "migrate"])
def test_nnx_modules_are_migrated(optax, route, tmp_path):
    nnx = pytest.importorskip("flax.nnx")

    def run(block, seed):
        rngs = nnx.Rngs(seed)
        model = nnx.Sequential(block(rngs), block(rngs))
        return {"model": model, "optimizer": nnx.Optimizer(model, optax.adamw(0.01), wrt=nnx.Param)}

    def losses(state):
        x = np.random.default_rng(0).normal(size=(5, 3)).astype("f4")
        for _ in range(3):
            loss, gradients = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(state["model"])
            state["optimizer"].update(state["model"], gradients)
            yield float(loss)

    class Block(nnx.Module):
        def __init__(self, rngs):
            self.both, self.fc = nnx.Linear(3, 6, rngs=rngs), nnx.Linear(3, 3, use_bias=False, rngs=rngs)

        def __call__(self, x):
            return self.fc(self.both(x)[:, :3] * self.both(x)[:, 3:])

    list(losses(old := run(Block, 0)))
    cs.save(path := tmp_path / "run.h5", old | {"ema": nnx.state(nnx.clone(old["model"]))})

    @cs.versioned("acme.Block", version=2)
    class Block(nnx.Module):
        def __init__(self, rngs):
            self.a, self.b = nnx.Linear(3, 3, rngs=rngs), nnx.Linear(3, 3, rngs=rngs)
            self.mix, self.gain = nnx.Param(np.zeros((3, 3), "f4")), nnx.Variable(np.ones(3, "f4"))

        def __call__(self, x):
            return (self.a(x) * self.b(x)) @ self.mix[...].T * self.gain[...]

        @cs.weights_migration(from_version=1)
        def _split(weights):
            weights.split("both", ["a", "b"])
            weights.rearrange("fc.kernel", lambda w: w.T)
            weights.rename("fc.kernel", "mix")
            weights.drop("fc")
            weights.add("gain")

    new = run(Block, 1)
    new["ema"] = nnx.state(run(Block, 2)["model"])
    if route == "migrate":
        cs.checkpoint.migrate(path)
    cs.restore(cs.load(path) if route == "load" else path, new)
    assert (new["ema"]["layers"][1]["mix"][...] == old["model"].layers[1].fc.kernel[...].T).all()
    again = run(Block, 3) | {"ema": new["ema"]}
    cs.restore(cs.load(saved(new)), again)
    assert list(losses(again)) == pytest.approx(list(losses(old)), rel=1e-5)


def test_an_nnx_module_comes_back_from_its_config():
    nnx = pytest.importorskip("flax.nnx")

    @cs.register("acme.Sizes")
    class Sizes(cs.Config):
        width: int

    @cs.versioned("acme.Net")
    class Net(nnx.Module):
        def __init__(self, config, *, rngs):
            self.fc = nnx.Linear(config.width, 2, rngs=rngs)

    old = Net(Sizes(3), rngs=nnx.Rngs(4))
    new = cs.load(saved({"model": old}))["model"]
    assert type(new) is Net
    assert (new.fc.kernel[...] == old.fc.kernel[...]).all()


@pytest.mark.parametrize("updater", [cs.Adam(0.1), cs.AdaGrad(0.1), cs.Nesterovs(0.1)])
def test_confsers_optimizer_follows(updater):
    old = cs.Optimizer(old_params(0), updater, roles={"fc/b": "bias"})
    for seed in range(3):
        old.step(old_params(seed), skip=["fc/b"] * seed)
    new = cs.Optimizer(with_gain(as_new(old_params(1))), updater, roles={"out/mlp/b": "bias"})
    cs.restore(saved({"optimizer": old}), {"optimizer": new}, edit={"optimizer": edit})
    alone = cs.Optimizer(with_gain({}), updater)
    for seed in range(3):
        old.step(old_params(seed))
        new.step(with_gain(as_new(old_params(seed))))
        alone.step(with_gain({}))
    nested = {name: {key: old.params[f"{name}/{key}"] for key in "wb"} for name in ("q", "k", "fc")}
    assert_close(new.params, as_new(nested) | dict(alone.params))


def test_a_rule_that_no_longer_fits_is_refused():
    rules = [cs.Rule(cs.Named("fc/*"), updater=cs.Sgd(0.5))]
    old = cs.Optimizer(old_params(0), cs.Sgd(0.1), rules=rules)
    new = cs.Optimizer(
        with_gain(as_new(old_params(1))), cs.Sgd(0.1), rules=[cs.Rule(cs.Named("qk/*"), updater=cs.Sgd(0.5))]
    )
    with pytest.raises(cs.CheckpointMismatchError, match="give the target's rules the new names"):
        cs.restore(saved(old), new, edit={"": edit})


def test_lists_and_flat_keys_keep_their_forms():
    def change(weights):
        weights.rename("layers/1", "layers/2")
        weights.add("layers/1")
        weights.rename("flat/a/w", "flat/b/w")

    one, two = np.ones(2), np.full(2, 2.0)
    new = {"layers": [np.zeros(2) for _ in range(3)], "flat": {"b/w": np.zeros(2)}, "log": {}}
    cs.restore(
        {"layers": [one, two], "flat": {"a/w": two}, "log": {"a.b": 1, "a/b": 2}}, new, edit={"": change}
    )
    assert not cs.differences(
        new, {"layers": [one, 0 * one, two], "flat": {"b/w": two}, "log": {"a.b": 1, "a/b": 2}}
    )


def test_a_mismatch_of_trees_prints_an_edit():
    with pytest.raises(cs.CheckpointMismatchError) as caught:
        cs.restore(
            {"params": old_params(0)},
            {"params": {"mlp" if k == "fc" else k: v for k, v in old_params(0).items()}},
        )
    assert str(caught.value).endswith(
        "edit={'params': edit}:\n    def edit(weights):\n        weights.rename('fc', 'mlp')"
    )


def turn(weights):
    weights.rearrange("q/w", lambda w: w.T)


def updated(rule, seed):
    params = old_params(seed)
    return {"params": params, "opt_state": rule.update(old_params(seed + 9), rule.init(params), params)[1]}


def test_the_state_of_a_schedule_free_optimizer_follows(optax):
    old, new = (updated(optax.contrib.schedule_free_adamw(0.1), seed) for seed in range(2))
    cs.restore(saved(old), new, edit={"params": turn})
    assert (new["opt_state"].z["q"]["w"] == old["opt_state"].z["q"]["w"].T).all()


def test_state_that_leaves_out_whole_layers_follows(optax):
    rule = optax.masked(optax.adam(0.1), {"q": True, "k": False, "fc": False})
    old, new = updated(rule, 0), updated(rule, 1)
    cs.restore(saved(old), new, edit={"params": turn})
    was, now = (each["opt_state"].inner_state[0].mu["q"]["w"] for each in (old, new))
    assert (now == was.T).all()


@pytest.mark.parametrize("kind", ["flatten", "sm3"])
def test_state_in_another_layout_is_refused(optax, kind):
    rule = optax.sm3(0.1) if kind == "sm3" else optax.flatten(optax.adam(0.1))
    with pytest.raises(cs.CheckpointMismatchError, match="has not one array for each weight of 'params'"):
        cs.restore(saved(updated(rule, 0)), updated(rule, 1), edit={"params": turn})


def test_twins_with_other_functions_are_not_edited_alike(optax):
    twins = {f"{key}{at}": each for at in range(2) for key, each in updated(optax.adam(0.1), at).items()}
    edit = {"params0": turn, "params1": lambda weights: weights.rearrange("q/w", lambda w: w[::-1])}
    with pytest.raises(cs.CheckpointMismatchError, match="may be for 'params0' or 'params1'"):
        cs.restore(saved(twins), twins, edit=edit)


def test_a_plain_copy_of_an_nnx_module_follows():
    nnx = pytest.importorskip("flax.nnx")

    def tree(version):
        class Pair(nnx.Module):
            def __init__(self, rngs):
                self.a, self.b = nnx.Linear(3, 3, rngs=rngs), nnx.Linear(3, 3, rngs=rngs)

            if version == 2:
                _turn = cs.weights_migration(from_version=1)(lambda w: w.rearrange("a/kernel", np.transpose))

        pair, rngs = cs.versioned("acme.Pair", version=version)(Pair), nnx.Rngs(version)
        state = nnx.state(pair(rngs))
        return {"model": pair(rngs), "state": state, "pure": nnx.to_pure_dict(nnx.state(pair(rngs)))}

    file = saved(old := tree(1))
    cs.restore(file, new := tree(2))
    for key in ("state", "pure"):
        assert (new[key]["a"]["kernel"][...] == old[key]["a"]["kernel"][...].T).all()
        assert (new[key]["b"]["kernel"][...] == old[key]["b"]["kernel"][...]).all()


def test_gradients_that_wait_in_apply_every_follow(optax):
    old, new = (updated(optax.apply_every(2), seed) for seed in range(2))
    cs.restore(saved(old), new, edit={"params": turn})
    assert (new["opt_state"].grad_acc["q"]["w"] == old["opt_state"].grad_acc["q"]["w"].T).all()


@pytest.mark.parametrize("first", [1, 2])
def test_an_nnx_state_alone_is_migrated_into_its_module_and_never_taken_as_it_is(first):
    nnx = pytest.importorskip("flax.nnx")

    def declared(version):
        class Gain(nnx.Module):
            def __init__(self, value):
                self.gain = nnx.Param(np.full(2, value, "f4"))

            for start in range(1, version):
                vars()[f"_double_{start}"] = cs.weights_migration(from_version=start)(
                    lambda weights: weights.change("gain", lambda gain: 2 * gain)
                )

        return cs.versioned("acme.Gain", version=version)(Gain)

    old = declared(first)
    file = saved({"params": nnx.state(nnx.List([old(3)]))})
    cs.restore(file, same := {"params": nnx.state(nnx.List([old(0)]))})
    assert same["params"][0]["gain"][...].tolist() == [3, 3] and list(cs.load(file)["params"]) == [0]

    new = declared(first + 1)
    state = {"params": nnx.state(nnx.List([new(0)]))}
    with pytest.raises(cs.CheckpointMismatchError, match="'params' name no class") as caught:
        cs.restore(file, state)
    assert state["params"][0]["gain"][...].tolist() == [0, 0]

    # A file from before any migration notes nothing, and the names alone fit both versions.
    model = nnx.List([new(0)])
    cs.restore(file, {"params": model}, versions={"acme.Gain": 1} if first == 1 else None)
    assert model[0].gain[...].tolist() == [6, 6]
    cs.restore(file, state, versions=caught.value.remedy.value)
    assert state["params"][0]["gain"][...].tolist() == [3, 3]


def test_an_nnx_state_is_restored_by_a_program_that_lacks_the_versioned_classes(monkeypatch):
    nnx = pytest.importorskip("flax.nnx")

    @cs.versioned("acme.Unrelated", version=2)
    class Unrelated(nnx.Module):
        _nothing = cs.weights_migration(from_version=1)(lambda weights: None)

    def state(value):
        return {"params": nnx.State({"gain": nnx.Param(np.full(2, value, "f4"))})}

    file = saved(state(3))
    monkeypatch.setattr("confser.interop.jax.nnx.versioned_classes", dict)
    for only in None, "params/*":
        cs.restore(file, target := state(0), only=only)
        assert target["params"]["gain"][...].tolist() == [3, 3] and list(target["params"]) == ["gain"]
