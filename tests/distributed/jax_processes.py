"""One of two JAX processes with two devices each. Its arguments are a folder, a port and its rank."""

import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jaxlib import _jax

import confser as cs

SPECS = [P(), P("hosts"), P(("own", "hosts")), P(None, "own"), P("own", "hosts")]
VALUES = np.arange(64 * 48, dtype=np.float32).reshape(64, 48)


def on(spec):
    return jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("hosts", "own")), spec)


def spread(values, spec):
    return jax.make_array_from_callback(values.shape, on(spec), lambda index: values[index])


def shards(tree):
    plain = jax.tree.map(lambda a: jax.random.key_data(a) if a.dtype.name.startswith("key") else a, tree)
    return jax.tree.map(lambda array: [np.asarray(each.data) for each in array.addressable_shards], plain)


def any_sharding_restores_into_any_other(folder, rank):
    import orbax.checkpoint as ocp

    state = {str(number): spread(VALUES + number, spec) for number, spec in enumerate(SPECS)}
    cs.save(folder / "all.h5", {"state": state, "own": jnp.full(3, rank), "rank": rank})
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(folder / "orbax", state)
        orbax.wait_until_finished()
        for spec in SPECS:
            abstract = dict.fromkeys(
                state, jax.ShapeDtypeStruct(VALUES.shape, VALUES.dtype, sharding=on(spec))
            )
            expected = shards(orbax.restore(folder / "orbax", abstract))
            for like in abstract, dict.fromkeys(state, spread(0 * VALUES, spec)):
                cs.restore(
                    folder / "all.h5", target := {"state": dict(like), "own": jnp.zeros(3, int), "rank": 9}
                )
                assert {each.sharding for each in target["state"].values()} == {on(spec)}
                assert cs.differences(shards(target["state"]), expected) == []
                assert [*target["own"], target["rank"]] == [rank] * 4

    cs.save(folder / "own.h5", {"own": jnp.full(4, float(rank)), "global": state["0"]})
    target = {"own": spread(np.full(4, 9.0, "f4"), P("hosts")), "global": state["1"]}
    with pytest.raises(cs.CheckpointMismatchError, match="each had its own 'own'"):
        cs.restore(folder / "own.h5", target)
    cs.restore(folder / "own.h5", target, rank=1)
    assert {value for shard in shards(target["own"]) for value in shard} == {1}


def a_run_goes_on_exactly(folder):
    adam = optax.adam(0.1)

    def make(seed):
        key = jax.random.key(seed)
        params = {"w": jax.random.normal(key, (8, 4))}
        return {
            "params": params,
            "adam": adam.init(params),
            "keys": jax.random.split(key, 4),
            "weak": jnp.full(4, 0.5),
        }

    @jax.jit
    def step(state):
        keys = jax.vmap(lambda key: jax.random.fold_in(key, 1))(state["keys"])
        grads = {"w": state["params"]["w"] * jax.vmap(jax.random.normal)(keys) * state["weak"]}
        updates, moments = adam.update(grads, state["adam"])
        return state | {
            "params": optax.apply_updates(state["params"], updates),
            "adam": moments,
            "keys": keys,
        }

    placed = jax.tree.map(lambda each: on(P("hosts") if each.ndim else P()), jax.eval_shape(make, 0))
    make, step = jax.jit(make, out_shardings=placed), jax.jit(step, out_shardings=placed)
    with cs.Checkpoints(folder / "run", background=True) as store:
        store.save(1, state := step(make(0)))
    for target in make(1), jax.eval_shape(make, 1):
        assert cs.Checkpoints(folder / "run").restore(target) == 1
        assert jax.tree.map(jax.typeof, target) == jax.tree.map(jax.typeof, state)
        assert cs.differences(shards(step(target)), shards(step(state))) == []


def an_nnx_model_is_filled(folder):
    from flax import nnx

    def make(seed):
        model = nnx.Linear(
            4, 4, rngs=nnx.Rngs(jax.random.key(seed)), kernel_metadata={"out_sharding": ("hosts", "own")}
        )
        return {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)}

    with jax.set_mesh(on(P()).mesh):
        cs.Checkpoints(folder / "nnx").save(1, state := nnx.jit(make)(0))
        for target in nnx.jit(make)(1), nnx.eval_shape(make, 1):
            cs.Checkpoints(folder / "nnx").restore(target)
            assert cs.differences(*(shards(jax.tree.leaves(each)) for each in (state, target))) == []


def nobody_is_overwritten(folder, rank):
    from jax.experimental.multihost_utils import sync_global_devices

    cs.save(folder / "equal.h5", np.ones(3))
    if rank == 0:
        cs.save(folder / "rival.h5", np.zeros(3))
        cs.save(folder / "alone.h5", spread(VALUES, P()), ranks=cs.Alone())
    sync_global_devices("saved")
    if rank == 1:
        with pytest.raises(cs.CheckpointError, match=r"rank 0 saves other values.*JaxRanks"):
            cs.save(folder / "rival.h5", np.ones(3))
    assert not cs.load(folder / "rival.h5").any()


if __name__ == "__main__":
    folder, address, rank = Path(sys.argv[1]), f"127.0.0.1:{sys.argv[2]}", int(sys.argv[3])
    # It would otherwise listen on the address of the machine's name.
    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    any_sharding_restores_into_any_other(folder, rank)
    a_run_goes_on_exactly(folder)
    an_nnx_model_is_filled(folder)
    nobody_is_overwritten(folder, rank)
