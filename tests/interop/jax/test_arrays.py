import dataclasses
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import confser as cs
from confser.testing import assert_resumes, assert_round_trips

jax = pytest.importorskip("jax")
jnp = jax.numpy


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    weight: object
    bias: object
    activation: object = dataclasses.field(default=jnp.tanh, metadata={"static": True})


def saved(tree):
    cs.save(file := io.BytesIO(), tree)
    return file


def tree_of(number):
    return {
        "layers": [Layer(jnp.arange(6, dtype=jnp.bfloat16).reshape(2, 3) * number, None)],
        "nested": Layer(Layer(jnp.int8(number), jnp.zeros((0, 2))), (jnp.array(number > 1), number)),
        "weak": (jnp.full((2, 2), number / 3), jnp.asarray(number)),
        "keys": jax.random.split(jax.random.key(number, impl="rbg")),
        "raw key": jax.random.PRNGKey(number),
    }


def test_a_restore_gives_the_same_classes_dtypes_and_values():
    tree, target = tree_of(2), tree_of(1)
    cs.restore(saved(tree), target)
    assert jax.tree.structure(target) == jax.tree.structure(tree)
    for ours, theirs in zip(jax.tree.leaves(target), jax.tree.leaves(tree), strict=True):
        assert (type(ours), jax.typeof(ours)) == (type(theirs), jax.typeof(theirs))
        assert jnp.all(ours == theirs)


def test_load_needs_no_template():
    loaded = cs.load(saved(tree_of(2)))
    assert loaded["layers"][0]["weight"].dtype == jnp.bfloat16
    assert (loaded["keys"] == tree_of(2)["keys"]).all()
    assert loaded["weak"][0].weak_type
    assert_round_trips(tree_of(2))


def test_64_bits_are_not_rounded():
    with jax.enable_x64(True):
        file = saved({"x": jnp.array([0.1], jnp.float64)})
    assert cs.load(file)["x"].tolist() == [0.1]
    with pytest.raises(cs.CheckpointMismatchError, match="float64"):
        cs.restore(file, {"x": jnp.zeros(1)})


def test_the_targets_sharding_stays():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), "x")
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
    target = {"placed": jax.device_put(jnp.zeros(2), sharding), "free": jnp.zeros(2)}
    cs.restore(saved({"placed": jnp.ones(2), "free": jnp.ones(2)}), target)
    assert (target["placed"].sharding, target["free"].committed) == (sharding, False)


def test_nested_optax_states_resume():
    optax = pytest.importorskip("optax")
    optimizer = optax.MultiSteps(optax.inject_hyperparams(optax.adam)(optax.linear_schedule(1.0, 0.1, 4)), 2)

    def start():
        params = Layer(jnp.ones(2), jnp.full(2, 0.5))
        return {"params": params, "slots": optimizer.init(params)}

    @jax.jit
    def step(state):
        updates, slots = optimizer.update(state["params"], state["slots"])
        return {"params": optax.apply_updates(state["params"], updates), "slots": slots}

    assert_resumes(start, step, steps=4)


def test_refusals():
    with pytest.raises(cs.CheckpointMismatchError, match="no threefry2x32 key"):
        cs.restore(saved({"k": jax.random.key(0, impl="rbg")}), {"k": jax.random.key(0)})
    with pytest.raises(cs.CheckpointError, match="outside jit"):
        jax.jit(saved)(jnp.ones(1))
    (gone := jnp.ones(1)).delete()
    with pytest.raises(cs.CheckpointError, match="donated"):
        saved(gone)
    with pytest.raises(cs.CheckpointError, match="cannot be changed in place"):
        cs.restore(saved(jnp.ones(1)), jnp.zeros(1))
    with pytest.raises(cs.CheckpointError, match="has no values"):
        saved(jax.ShapeDtypeStruct((2,), jnp.float32))
    with pytest.raises(cs.CheckpointMismatchError, match="jax_enable_x64"):
        cs.restore(saved([np.ones(1)]), [jax.ShapeDtypeStruct((1,), np.float64)])


def test_a_target_needs_no_memory():
    tree, target = tree_of(2), jax.eval_shape(lambda: tree_of(1))
    file = saved(tree)
    cs.restore(file, target, only="*/weight")
    assert isinstance(target["layers"][0].weight, jax.Array)
    assert isinstance(target["keys"], jax.ShapeDtypeStruct)
    cs.restore(file, target)
    assert cs.differences(target, tree) == []


def test_a_source_in_memory_is_copied():
    source, target = [np.ones(64, np.float32)], [jnp.zeros(64)]
    cs.restore(source, target)
    source[0][:] = 2
    assert (target[0] == 1).all()


def test_on_four_devices():
    pytest.importorskip("flax")
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("devices.py")]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
