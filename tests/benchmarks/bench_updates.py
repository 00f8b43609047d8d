"""One update step in float32, beside torch and optax."""

import os
import tracemalloc
from functools import lru_cache, partial

import jax
import numba
import numpy as np
import optax
import torch

import confser as cs
from confser.threads import run_tasks
from tests.benchmarks.harness import race, report

CLIPPED = {"gradient_normalization": cs.ClipGlobalNorm(1.0), "regularization": [cs.WeightDecay(0.01)]}
UNFUSED = {
    "RMSprop": cs.RmsProp(),
    "Adadelta": cs.AdaDelta(),
    "Adamax": cs.AdaMax(),
    "NAdam": cs.Nadam(),
}


@lru_cache(maxsize=2)
def arrays(values, count, seed=0):
    rng = np.random.default_rng(seed)
    names = [f"layer{index // 2}/{'bias' if index % 2 else 'weight'}" for index in range(count)]
    return {name: rng.standard_normal(values // count, np.float32) for name in names}


def ours(size, updater, engine="numba", given=False, **settings):
    optimizer, grads = cs.Optimizer(arrays(*size), updater, **settings), arrays(*size, seed=1)
    for name, gradient in grads.items():
        optimizer.grads[name] = gradient
    os.environ["CONFSER_ENGINE"] = engine
    return (lambda: optimizer.step(grads)) if given else optimizer.step


def with_torch(size, name, clip=False, **options):
    params = [torch.tensor(p, requires_grad=True) for p in arrays(*size).values()]
    for p, gradient in zip(params, arrays(*size, seed=1).values(), strict=True):
        p.grad = torch.tensor(gradient)
    optimizer = getattr(torch.optim, name)(params, **options)

    def step():
        if clip:
            torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()

    return step


def with_optax(size, method):
    grads, params = jax.tree.map(jax.numpy.array, [arrays(*size, seed=1), arrays(*size)])
    carried = [params, method.init(params)]

    def update(params, state, grads):
        updates, state = method.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    compiled = jax.jit(update, donate_argnums=(0, 1))

    def step():
        carried[:] = jax.block_until_ready(compiled(*carried, grads))

    return step


@numba.njit(nogil=True)
def _stream(p, m, v, g):
    for i in range(len(p)):
        p[i], m[i], v[i] = p[i] + g[i], m[i] + g[i], v[i] + g[i]


def streaming(values):
    """Reads four arrays and writes three, as Adam must, with next to no arithmetic."""
    threads = torch.get_num_threads()
    parts = zip(*(np.array_split(np.ones(values, np.float32), threads) for _ in range(4)), strict=True)
    return partial(run_tasks, [(_stream, part) for part in parts], threads)


def compare(work, size, confser, peers, targets=None):
    calls = max(2, min(500, 50_000_000 // (size[0] + 3000 * size[1])))
    times = race({"confser": confser, **peers}, rounds=5, calls=calls)
    report(f"{work}, {size[0]:,} values in {size[1]:,} arrays", times, targets)


def main():
    large, medium, many, tiny = (25_000_000, 160), (1_000_000, 20), (500_000, 1000), (10_000, 6)
    fused = "torch fused"

    peers = {
        fused: with_torch(large, "Adam", fused=True),
        "optax": with_optax(large, optax.adam(1e-3)),
        "streaming": streaming(large[0]),
    }
    compare("Adam", large, ours(large, cs.Adam()), peers, {fused: 1.1, "streaming": 0.87})
    peers = {"torch default": with_torch(large, "Adam")}
    compare("Adam, numpy", large, ours(large, cs.Adam(), "numpy"), peers, {"torch default": 1})
    for size, target in [(large, 1.5), (medium, 2.5)]:
        peers = {fused: with_torch(size, "AdamW", clip=True, fused=True)}
        compare("Adam, clipping, decay", size, ours(size, cs.Adam(), **CLIPPED), peers, {fused: target})
    for size, engine, target in [
        (medium, "numba", 2),
        (many, "numba", 30),
        (many, "numpy", 5),
        (tiny, "numba", 2.5),
        (tiny, "numpy", 2.5),
    ]:
        peers = {fused: with_torch(size, "Adam", fused=True)}
        peers |= {"streaming": streaming(size[0])} if size is medium else {}
        work = "Adam, numpy" if engine == "numpy" else "Adam"
        compare(work, size, ours(size, cs.Adam(), engine), peers, {fused: target})
    for name, updater in UNFUSED.items():
        peers = {
            "torch default": with_torch(large, name),
            "torch foreach": with_torch(large, name, foreach=True),
        }
        compare(type(updater).__name__, large, ours(large, updater), peers, dict.fromkeys(peers, 2))
    for updater, method in [(cs.AdaBelief(), optax.adabelief(1e-3)), (cs.Lion(), optax.lion(1e-4))]:
        compare(type(updater).__name__, large, ours(large, updater), {"optax": with_optax(large, method)})

    # Sizes and mixes with no target of their own.
    mixed = {**CLIPPED, "rules": [cs.Rule(cs.Role("bias"), regularization=[], updater=cs.AMSGrad())]}
    for size in [(130_000, 14), (3_300_000, 2200), (60_000_000, 200)]:
        peers = {fused: with_torch(size, "AdamW", clip=True, fused=True)}
        compare("mixed rules, step(grads)", size, ours(size, cs.Adam(), given=True, **mixed), peers)

    for engine in ("numba", "numpy"):
        step = ours(large, cs.Adam(), engine, **CLIPPED)
        step()
        tracemalloc.start()
        step()
        print(f"A step of 25M on {engine} allocates {tracemalloc.get_traced_memory()[1] / 1e3:.0f} kB")
        tracemalloc.stop()


if __name__ == "__main__":
    main()
