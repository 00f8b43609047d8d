import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from confser.errors import ConfigError
from confser.nn.functions import initializers as init
from confser.serial import from_json, to_json

# The standard deviation of a unit normal that is cut at ±2.
TRUNCATED = 0.8796256610342398


def draw(initializer, shape=(200, 600), seed=0):
    return initializer.sample(shape, 200, 600, np.random.default_rng(seed))


@pytest.mark.parametrize("name", [name for name in init.__all__ if name != "Initializer"])
def test_a_saved_initializer_draws_the_same_values(name):
    initializer = getattr(init, name)()
    values = draw(initializer, (4, 4, 3))
    assert (values.shape, values.dtype) == ((4, 4, 3), np.float64)
    assert_array_equal(values, draw(from_json(to_json(initializer)), (4, 4, 3)))


@pytest.mark.parametrize(
    ("initializer", "mean", "std", "reach"),
    [
        (init.ConstantInit(2), 2, 0, 0),
        (init.UniformInit(1, 3), 2, 3**-0.5, 1),
        (init.NormalInit(2, mean=1), 1, 2, None),
        (init.TruncatedNormalInit(2, mean=1), 1, 2 * TRUNCATED, 4),
        (init.LogNormalInit(0.5), np.exp(0.125), np.sqrt(np.expm1(0.25) * np.exp(0.25)), None),
        (init.BinomialInit(4, 0.25), 1, 0.75**0.5, 3),
        (init.HeInit(), 0, 0.1, None),
        (init.HeInit("uniform"), 0, 0.1, (6 / 200) ** 0.5),
        (init.XavierInit(), 0, 0.05, (6 / 800) ** 0.5),
        (init.XavierInit("normal"), 0, 0.05, None),
        (init.LeCunInit(), 0, 200**-0.5, None),
        (init.VarianceScalingInit("truncated_normal", 6, "out"), 0, 0.1 * TRUNCATED, 0.2),
    ],
    ids=repr,
)
def test_has_the_stated_distribution(initializer, mean, std, reach):
    values = draw(initializer)
    assert_allclose([values.mean(), values.std()], [mean, std], 0, 0.01 * std)
    distance = np.abs(values - mean).max()
    assert distance > 3.5 * std if reach is None else 0.999 * reach <= distance <= reach


@pytest.mark.parametrize("shape", [(5, 9), (9, 5), (4, 2, 3, 3)])
def test_orthogonal_vectors(shape):
    matrix = draw(init.OrthogonalInit(2), shape).reshape(shape[0], -1)
    assert_allclose(np.linalg.svd(matrix, compute_uv=False), 2)


def test_orthogonal_signs_are_unbiased():
    assert {np.sign(draw(init.OrthogonalInit(), (3, 3), seed)[0, 0]) for seed in range(8)} == {-1, 1}


def test_identity_matches_torch():
    torch = pytest.importorskip("torch")
    assert_array_equal(draw(init.IdentityInit(2), (3, 3)), 2 * np.eye(3))
    assert_array_equal(draw(init.IdentityInit(), (2, 2, 3, 5)), torch.nn.init.dirac_(torch.empty(2, 2, 3, 5)))


@pytest.mark.parametrize("shape", [(3,), (3, 4), (2, 2, 2)])
def test_identity_refuses_other_shapes(shape):
    with pytest.raises(ConfigError, match="shape"):
        draw(init.IdentityInit(), shape)
