import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from confser.errors import ConfigError
from confser.nn.functions import activations as act
from confser.serial import from_json, to_json
from tests.preprocessors.helpers import numeric_gradient

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ALL = [getattr(act, name)() for name in act.__all__ if name != "Activation"] + [
    act.ReLU(0.3, 0.1, 2.0),
    act.ReLU(threshold=0.5),
    act.ELU(0.5),
    act.GELU("tanh"),
    act.GELU("sigmoid"),
]
every_activation = pytest.mark.parametrize("activation", ALL, ids=repr)


@pytest.fixture
def z():
    return np.random.default_rng(0).normal(0, 3, (3, 4, 5))


@pytest.fixture
def gradient():
    return np.random.default_rng(1).normal(size=(3, 4, 5))


@every_activation
def test_backward_is_the_derivative(activation, z, gradient):
    activation = activation.in_training(np.random.default_rng(2), z)
    expected = numeric_gradient(lambda x: (activation.forward(x, 1) * gradient).sum(), z)
    assert_allclose(activation.backward(z, activation.forward(z, 1), gradient, 1), expected, atol=1e-6)


@every_activation
def test_works_in_place_and_otherwise_leaves_its_arguments(activation, z, gradient):
    z.flags.writeable = gradient.flags.writeable = False
    a = activation.forward(z)
    expected = activation.backward(z, a, gradient)
    buffer = z.copy()
    assert activation.forward(buffer, out=buffer) is buffer
    assert_array_equal(buffer, a)
    buffer = gradient.copy()
    assert activation.backward(z, a, buffer, out=buffer) is buffer
    assert_array_equal(buffer, expected)
    buffer = (z if activation.needs_input else a).copy()
    activation.backward(buffer, a if activation.needs_input else buffer, gradient, out=buffer)
    assert_array_equal(buffer, expected)


@every_activation
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_keeps_the_dtype_and_stays_finite(activation, dtype):
    limit = 30 if isinstance(activation, act.Cube) else np.finfo(dtype).max / 1.1
    z = np.array([[-limit, -30, -1e-4, 0, 1e-4, 30, limit]], dtype)
    a = activation.forward(z)
    for result in (a, activation.backward(z, a, np.ones_like(z))):
        assert result.dtype == dtype
        assert np.isfinite(result).all()


@every_activation
def test_does_not_hide_a_nan(activation):
    assert np.isnan(activation.forward(np.array([[np.nan]]))).all()


@every_activation
def test_survives_saving(activation):
    assert from_json(to_json(activation)) == activation


@pytest.mark.parametrize(
    ("activation", "name", "options"),
    [
        (act.ReLU(), "relu", {}),
        (act.ReLU6(), "relu6", {}),
        (act.LeakyReLU(), "leaky_relu", {}),
        (act.RReLU(), "rrelu", {}),
        (act.ThresholdedReLU(), "threshold", {"threshold": 1, "value": 0}),
        (act.ELU(0.5), "elu", {"alpha": 0.5}),
        (act.SELU(), "selu", {}),
        (act.GELU(), "gelu", {}),
        (act.GELU("tanh"), "gelu", {"approximate": "tanh"}),
        (act.Sigmoid(), "sigmoid", {}),
        (act.Tanh(), "tanh", {}),
        (act.Softmax(), "softmax", {"dim": -1}),
        (act.Softplus(), "softplus", {}),
        (act.Softsign(), "softsign", {}),
        (act.Swish(), "silu", {}),
        (act.Mish(), "mish", {}),
        (act.HardTanh(), "hardtanh", {}),
        (act.HardSigmoid(), "hardsigmoid", {}),
    ],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-13), (np.float32, 2e-6)])
def test_matches_torch_corners_included(activation, name, options, dtype, tolerance):
    torch = pytest.importorskip("torch")
    z = np.arange(-8, 8, 1 / 64, dtype)
    gradient = np.cos(z)
    tensor = torch.tensor(z, dtype=torch.float64, requires_grad=True)
    expected = getattr(torch.nn.functional, name)(tensor, **options)
    expected.backward(torch.tensor(gradient, dtype=torch.float64))
    if name == "hardsigmoid":
        # torch's backward pass rounds the slope 1/6 to float32.
        tensor.grad /= 6 * float(np.float32(1 / 6))
    a = activation.forward(z)
    assert_allclose(a, expected.detach(), rtol=0, atol=tolerance)
    assert_allclose(activation.backward(z, a, gradient), tensor.grad, rtol=0, atol=tolerance)


def test_sigmoid_keeps_small_values():
    assert_allclose(act.Sigmoid().forward(np.float32([-60])), np.exp(-60), rtol=1e-6)


def test_rrelu_draws_its_slopes_from_the_generator():
    z = -np.ones(1000, np.float32)
    first, second = (
        act.RReLU(0.1, 0.3).in_training(np.random.default_rng(0), z).forward(z) for _ in range(2)
    )
    assert_array_equal(first, second, strict=True)
    assert_allclose([first.min(), first.max()], [-0.3, -0.1], atol=0.005)


@pytest.mark.parametrize(
    "build", [lambda: act.RReLU(0.5, 0.1), lambda: act.ReLU(2, 0, 1), lambda: act.ELU(-1)]
)
def test_bad_settings_are_refused(build):
    with pytest.raises(ConfigError):
        build()
