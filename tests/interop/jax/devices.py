"""Tests that need four devices, and so a process of their own. test_arrays.py starts it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P

import confser as cs
from tests.interop.jax.test_arrays import saved

MESH = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b"))
SPECS = [P(), P("a"), P(("b", "a")), P(None, "b"), P("a", "b")]
# Larger than a tile of a copy and than a chunk of a file.
VALUES = np.arange(1024 * 600, dtype=np.float32).reshape(1024, 600)


def on(spec):
    return jax.NamedSharding(MESH, spec)


@pytest.mark.parametrize("before", SPECS, ids=str)
def test_any_sharding_restores_into_any_other(before):
    file = saved([jax.device_put(VALUES, on(before))])
    assert np.array_equal(cs.load(file, raw=True)[0], VALUES)
    for spec in SPECS:
        abstract = jax.ShapeDtypeStruct(VALUES.shape, VALUES.dtype, sharding=on(spec))
        for target in [abstract], [jnp.zeros(VALUES.shape, device=on(spec))]:
            cs.restore(file, target)
            assert target[0].sharding == on(spec)
            assert all(np.array_equal(each.data, VALUES[each.index]) for each in target[0].addressable_shards)


def test_keys_weak_and_empty_arrays_take_the_shardings_of_eval_shape():
    def make():
        return [jax.random.split(jax.random.key(3), (2, 2)), jnp.full((2, 2), 0.5), jnp.zeros((0, 2))]

    sharded = jax.jit(make, out_shardings=on(P(None, "b")))
    cs.restore(saved(sharded()), target := jax.eval_shape(sharded))
    for ours, theirs in zip(target, sharded(), strict=True):
        assert jax.typeof(ours) == jax.typeof(theirs)
        assert ours.sharding.is_equivalent_to(theirs.sharding, 2)
        assert (ours == theirs).all()


def test_an_abstract_nnx_module_takes_the_current_mesh():
    def make():
        return nnx.Linear(4, 4, rngs=nnx.Rngs(0), kernel_metadata={"out_sharding": ("a", "b")})

    with jax.set_mesh(MESH):
        file, model, later = saved(make()), nnx.eval_shape(make), nnx.eval_shape(make)
        cs.restore(file, model)
        assert model.kernel[...].sharding == on(P("a", "b"))
        assert np.array_equal(model.kernel[...], make().kernel[...])
    with pytest.raises(cs.CheckpointMismatchError, match="set_mesh"):
        cs.restore(file, later)


def test_an_array_returns_to_its_device_where_the_target_has_none():
    device = jax.devices()[2]
    cs.restore(saved({"x": jnp.ones(2, device=device), "y": jnp.ones(2)}), target := {"x": None, "y": None})
    assert (target["x"].devices(), target["y"].committed) == ({device}, False)


def test_restored_arrays_can_be_donated():
    array = jax.device_put(VALUES, on(P()))
    target = [jnp.zeros(VALUES.shape, device=on(spec)) for spec in (P(), P(), P("a"))]
    cs.restore(saved([array] * 3), target)
    results = [jax.jit(lambda x: x + 1, donate_argnums=0)(each) for each in target]
    assert all(np.array_equal(each, VALUES + 1) for each in results)
