"""Runs in linen, nnx and equinox. `python -m tests.interop.jax.jax_runs FOLDER` resumes each from there."""

import sys
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx
from flax.training.train_state import TrainState

import confser as cs

STOP, STEPS = 2, 4
X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(0.1, 6)))


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.BatchNorm(use_running_average=False)(linen.Dense(4)(x))
        return linen.Dense(1)(linen.Dropout(0.3, deterministic=False)(x))


class Averaged(TrainState):
    ema: Any
    stats: Any


def linen_start():
    variables = LinenNet().init(jax.random.key(0), X)
    params, stats = variables["params"], linen.FrozenDict(variables["batch_stats"])
    run = Averaged.create(apply_fn=None, params=params, ema=params, stats=stats, tx=OPTIMIZER)
    return {"run": run, "key": jax.random.key(1)}


@jax.jit
def linen_step(state):
    run, (key, dropout) = state["run"], jax.random.split(state["key"])

    def loss(params):
        variables = {"params": params, "batch_stats": run.stats}
        y, changed = LinenNet().apply(variables, X, rngs={"dropout": dropout}, mutable="batch_stats")
        return jnp.mean((y - 1) ** 2), linen.FrozenDict(changed["batch_stats"])

    grads, stats = jax.grad(loss, has_aux=True)(run.params)
    run = run.apply_gradients(grads=grads, stats=stats)
    return {"run": run.replace(ema=optax.incremental_update(run.params, run.ema, 0.1)), "key": key}


class NnxNet(nnx.Module):
    def __init__(self, rngs, rate=0.3):
        self.body = nnx.Sequential(nnx.Linear(3, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs))
        self.dropout = nnx.Dropout(rate, rngs=rngs)
        self.heads = nnx.Dict(tied=nnx.Linear(3, 3, use_bias=False, rngs=rngs))
        self.heads["tied"].kernel = self.body.layers[0].kernel
        self.activation = nnx.tanh

    def __call__(self, x):
        return self.heads["tied"](self.dropout(self.activation(self.body(x))))


def nnx_start(**settings):
    model = NnxNet(rngs := nnx.Rngs(0, noise=1), **settings)
    metrics = nnx.MultiMetric(loss=nnx.metrics.Average("loss"), spread=nnx.metrics.Welford("loss"))
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
    return {"model": model, "optimizer": optimizer, "rngs": rngs, "metrics": metrics}


@nnx.jit
def _nnx_step(model, optimizer, rngs, metrics):
    x = X + 0.1 * rngs.noise.normal(X.shape)
    loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - 1) ** 2))(model)
    optimizer.update(model, grads)
    metrics.update(loss=loss)


def nnx_step(state):
    _nnx_step(**state)
    return state


class EquinoxNet(eqx.Module):
    layers: list
    dropout: eqx.nn.Dropout

    def __init__(self, rate, activation):
        first, second = jax.random.split(jax.random.key(0))
        inner = eqx.nn.MLP(4, 1, 4, 1, activation, key=second)
        self.layers = [eqx.nn.Linear(3, 4, use_bias=False, key=first), activation, inner]
        self.dropout = eqx.nn.Dropout(rate)

    def __call__(self, x, key):
        return self.layers[2](self.dropout(self.layers[1](self.layers[0](x)), key=key))


def equinox_start(rate=0.3, activation=jnp.tanh):
    model = EquinoxNet(rate, activation)
    return {
        "model": model,
        "slots": OPTIMIZER.init(eqx.filter(model, eqx.is_array)),
        "key": jax.random.key(1),
    }


@eqx.filter_jit
def equinox_step(state):
    model, keys = state["model"], jax.random.split(state["key"], 9)
    grads = eqx.filter_grad(lambda model: jnp.mean((jax.vmap(model)(X, keys[1:]) - 1) ** 2))(model)
    updates, slots = OPTIMIZER.update(grads, state["slots"], eqx.filter(model, eqx.is_array))
    return {"model": eqx.apply_updates(model, updates), "slots": slots, "key": keys[0]}


RUNS = {
    "linen": (linen_start, linen_step),
    "nnx": (nnx_start, nnx_step),
    "equinox": (equinox_start, equinox_step),
}


def advanced(name, steps, state=None):
    start, step = RUNS[name]
    state = state or start()
    for _ in range(steps):
        state = step(state)
    return state


def plain_values(tree):
    """The bits of each array by its path, as JAX alone finds them."""
    leaves = jax.tree.leaves_with_path(tree)
    arrays = {jax.tree_util.keystr(path): leaf for path, leaf in leaves if isinstance(leaf, jax.Array)}
    is_key = {path: jnp.issubdtype(array.dtype, jax.dtypes.prng_key) for path, array in arrays.items()}
    return {
        path: np.asarray(jax.random.key_data(array) if is_key[path] else array).tobytes()
        for path, array in arrays.items()
    }


def released_tree(number):
    """What release 0.1 could save. It wrote `released_tree(2)` into the fixtures."""
    rngs = nnx.Rngs(number)
    model = NnxNet(rngs)
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
    layers = eqx.nn.Sequential([eqx.nn.Linear(2, 2, key=rngs()), eqx.nn.Dropout(number / 10)])
    run = TrainState.create(apply_fn=None, params={"w": jnp.zeros(2)}, tx=OPTIMIZER).replace(step=number)
    tree = {"model": model, "optimizer": optimizer, "rngs": rngs, "layers": layers, "run": run}
    for variable in (
        each for _, each in nnx.to_flat_state(nnx.state((model, optimizer), nnx.Not(nnx.RngState)))
    ):
        variable[...] = jnp.full_like(variable[...], number)
    tree["layers"] = jax.tree.map(lambda x: jnp.full_like(x, number) if eqx.is_array(x) else x, layers)
    return tree | {"weak": jnp.full(2, number / 4)}


if __name__ == "__main__":
    import pickle

    for name, (start, _) in RUNS.items():
        # The process builds no weights of its own.
        state = {"linen": jax.eval_shape, "nnx": nnx.eval_shape, "equinox": eqx.filter_eval_shape}[name](
            start
        )
        cs.Checkpoints(Path(sys.argv[1], name)).restore(state)
        values = plain_values(advanced(name, STEPS - STOP, state))
        Path(sys.argv[1], f"{name}.pickle").write_bytes(pickle.dumps(values))
