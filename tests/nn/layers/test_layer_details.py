"""What is particular to single layers."""

import numpy as np
import pytest

import confser as cs
from tests.nn.support import (
    Probe,
    apply,
    assert_matches_finite_differences,
    build,
    check_gradients,
    generators,
    normal,
)


@pytest.mark.parametrize(
    ("layer", "mean", "variance"),
    [
        (cs.Dropout(0.2), 2, 1),
        (cs.GaussianDropout(0.2), 2, 1),
        (cs.GaussianNoise(0.5), 2, 0.25),
    ],
)
def test_noise_has_the_stated_moments(layer, mean, variance):
    (y,) = apply(layer, cs.FeedForward(400), np.full((400, 400), 2), training=True).outputs
    assert (y.mean(), y.var()) == pytest.approx((mean, variance), abs=0.015)


def test_alpha_dropout_keeps_standard_moments():
    (y,) = apply(cs.AlphaDropout(0.3), cs.FeedForward(400), normal((400, 400)), training=True).outputs
    assert (y.mean(), y.var()) == pytest.approx((0, 1), abs=0.015)
    assert np.unique(y, return_counts=True)[1].max() / y.size == pytest.approx(0.3, abs=0.01)


def test_dropout_of_whole_channels():
    layer, input = cs.Dropout(0.5, whole_channels=True), cs.Recurrent(8, channels_last=True)
    (y,) = apply(layer, input, np.ones((4, 5, 8)), training=True).outputs
    assert set(y.flat) == {0, 2}
    assert (y == y[:, :1]).all()


def test_running_statistics_leave_out_masked_steps():
    network, params = build(cs.Sequential([cs.BatchNorm(decay=0.7, name="norm")], cs.Recurrent(2)))
    x, mask = normal((2, 2, 3)), np.array([[1, 1, 1], [1, 0, 0]])
    real = np.concatenate([x[0], x[1, :, :1]], axis=1)
    new = network.forward(params, x, mask, training=True).statistics
    np.testing.assert_allclose(new["norm/mean"], 0.7 * params["norm/mean"] + 0.3 * real.mean(axis=1))
    np.testing.assert_allclose(new["norm/variance"], 0.7 * params["norm/variance"] + 0.3 * real.var(axis=1))
    assert not network.forward(params, x, mask).statistics
    assert not network.forward(params, x, 0 * mask, training=True).statistics


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, np.float32])
def test_embedding_looks_rows_up(dtype):
    indices = np.array([[3, 0, 3], [1, 4, 4]], dtype)
    network, params = build(cs.Sequential([cs.Embedding(5, 2)], cs.Recurrent(1)))
    expected = params["layer0/weight"][indices.astype(int)].transpose(0, 2, 1)
    assert np.array_equal(network.forward(params, indices).outputs[0], expected)
    assert np.array_equal(network.forward(params, indices[:, None]).outputs[0], expected)
    layer = cs.Embedding(5, 2, cs.Tanh(), bias=True)
    check_gradients(cs.Sequential([layer], cs.Recurrent(1, channels_last=True)), indices)
    check_gradients(cs.Sequential([layer], cs.FeedForward(1)), indices.ravel())


@pytest.mark.parametrize("index", [-1, 5, 1.5, np.nan, np.inf])
def test_embedding_refuses_a_bad_index_unless_it_is_masked(index):
    x = np.array([[2, index]])
    with pytest.raises(cs.DataError, match=f"layer 'layer0': {index} is no whole number from 0 to 4"):
        apply(cs.Embedding(5, 2), cs.Recurrent(1), x)
    assert np.isfinite(apply(cs.Embedding(5, 2), cs.Recurrent(1), x, np.array([[1, 0]])).outputs[0]).all()


def test_pieces_with_a_carry_equal_the_whole_sequence():
    model = cs.Sequential([cs.LSTM(3, peepholes=True), cs.SimpleRNN(2)], cs.Recurrent(4, steps=7))
    network, params = build(model)
    x, mask = normal((3, 4, 7)), np.arange(7) < np.array([[7], [4], [2]])
    carry, pieces, workspace = {}, [], cs.Workspace()
    for piece in (slice(0, 3), slice(3, 6), slice(6, 7)):
        check_gradients(model, x[..., piece], mask[:, piece], carry=carry)
        trace = network.forward(params, x[..., piece], mask[:, piece], carry=carry, workspace=workspace)
        carry = trace.carry
        pieces.append(trace.outputs[0].copy())
    np.testing.assert_allclose(np.concatenate(pieces, axis=2), network.forward(params, x, mask).outputs[0])
    with pytest.raises(cs.DataError, match=r"'layer0': its carried hidden state has shape \(3, 3\)"):
        network.forward(params, x[:2], carry=carry)


def test_only_the_forget_gate_starts_with_a_bias():
    network = cs.Network(cs.Sequential([cs.LSTM(2, forget_bias=3)], cs.Recurrent(4)))
    assert network.initial_parameters(generators(""))["layer0/bias"].tolist() == [0, 0, 3, 3, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("operation", "expected"),
    [("sum", [5, 3]), ("average", [2.5, 1.5]), ("difference", [-3, 1]), ("product", [4, 2]), ("max", [4, 2])],
)
def test_element_wise(operation, expected):
    inputs = [cs.Input(name, cs.FeedForward(2)) for name in "ab"]
    network = cs.Network(cs.Graph(inputs, [cs.Node("y", cs.ElementWise(operation), ["a", "b"])], ["y"]))
    assert network.forward({}, [[[1, 2]], [[4, 1]]]).outputs[0].tolist() == [expected]
    sources = ["p", "q"] if operation == "difference" else ["p", "q", "p"]
    nodes = [cs.Node("p", Probe(), ["a"]), cs.Node("q", Probe(), ["b"])]
    graph = cs.Graph(inputs, [*nodes, cs.Node("y", cs.ElementWise(operation), sources)], ["y"])
    check_gradients(graph, [normal((3, 2), 0), normal((3, 2), 1)])


@pytest.mark.parametrize("input", [cs.FeedForward(4), cs.Recurrent(4, 5)])
def test_pretraining_differentiates_one_layer(input):
    coder = cs.AutoEncoder(2, cs.Tanh(), name="coder", loss=cs.MSE(activation=cs.Sigmoid()))
    network, params = build(cs.Sequential([cs.Dense(3), cs.Dropout(0.5), coder, cs.Dense(1)], input))
    x, mask = normal((3, *input.shape)), np.tri(3, 5) if isinstance(input, cs.Recurrent) else None

    def pretrain(values):
        grads = {name: np.empty_like(array) for name, array in params.items() if name.startswith("coder/")}
        return network.pretrain("coder", values, x, grads, mask, generators), grads

    assert_matches_finite_differences(lambda values: pretrain(values)[0], params, pretrain(params)[1])
    with pytest.raises(cs.ConfigError, match=r"'layer0' is not among .*\['coder'\]"):
        network.pretrain("layer0", params, x, {})


def test_the_pretraining_loss_is_that_of_the_reconstruction():
    network, params = build(cs.Sequential([cs.AutoEncoder(2, corruption=0)], cs.FeedForward(4)))
    weight, bias, visible_bias = params.values()
    x = normal((3, 4))
    loss = network.pretrain("layer0", params, x, {name: values.copy() for name, values in params.items()})
    assert loss == pytest.approx(np.mean(((x @ weight + bias) @ weight.T + visible_bias - x) ** 2))


@pytest.mark.parametrize(
    ("layer", "shape"), [(cs.LayerNorm(), (2, 500_000)), (cs.BatchNorm(), (4_000_000, 1))]
)
def test_float32_moments_of_a_long_axis_stay_accurate(layer, shape):
    x, axis = (normal(shape) + 100).astype(np.float32), np.argmax(shape)
    network = cs.Network(cs.Sequential([layer], cs.FeedForward(shape[1])))
    (y,) = network.forward(network.initial_parameters(generators("")), x, training=True).outputs
    wide = x.astype(np.float64)
    expected = (wide - wide.mean(axis, keepdims=True)) / np.sqrt(wide.var(axis, keepdims=True) + 1e-5)
    np.testing.assert_allclose(y, expected, rtol=0, atol=1.5e-5)


def test_an_activation_may_return_a_gradient_of_a_wider_dtype():
    @cs.register("tests.nn.Halving")
    class Halving(cs.Activation):
        def value(self, z):
            return z / 2

        def backward(self, z, a, gradient, axis=-1, out=None):
            return gradient * np.float64(0.5)

    network, params = build(cs.Sequential([cs.Dense(2, Halving())], cs.FeedForward(3)), np.float32)
    grads = {name: np.zeros_like(values) for name, values in params.items()}
    network.backward(network.forward(params, normal((4, 3))), np.ones((4, 2)), grads)
    assert [each.tolist() for each in grads.values() if each.ndim == 1] == [[2, 2]]
