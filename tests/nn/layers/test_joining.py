"""Nodes that stack, compare and repeat."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import confser as cs
from tests.nn.support import BATCH, STEPS, Probe, apply, batch_shape, build, check_gradients, normal

MASK = np.array([[1, 1, 1, 1, 1, 0, 0], [0, 1, 1, 0, 1, 1, 1], [1] * STEPS])
SEQUENCES = [cs.Recurrent(4), cs.Recurrent(4, channels_last=True)]


def graph(kinds, *nodes):
    """The nodes read "a" and "b", whose gradients are those of parameters."""
    inputs = [cs.Input(f"raw {name}", kind) for name, kind in zip("ab", kinds, strict=True)]
    probes = [cs.Node(name, Probe(), [f"raw {name}"]) for name in "ab"]
    return cs.Graph(inputs, [*probes, *(cs.Node(*node) for node in nodes)], [nodes[-1][0]])


def twins(kind, layer):
    halves = [(name, cs.Unstack(index, 2), ["shared"]) for index, name in enumerate(["left", "right"])]
    stacked = [("both", cs.Stack(), ["a", "b"]), ("shared", layer, ["both"])]
    return graph([kind] * 2, *stacked, *halves, ("out", cs.Distance(), ["left", "right"]))


@pytest.mark.parametrize(
    ("kind", "layer", "masks"),
    [
        (cs.FeedForward(4), cs.Dense(3), None),
        (cs.ConvolutionalFlat(1, 3, 3), cs.Convolution(2, 2), None),
        *((kind, cs.LSTM(3), masks) for kind in SEQUENCES for masks in ([MASK, MASK[::-1]], [None, MASK])),
    ],
)
def test_a_stack_shares_a_layer_between_inputs(kind, layer, masks):
    model, xs = twins(kind, layer), [normal(batch_shape(kind), seed) for seed in (4, 5)]
    check_gradients(model, xs, masks)
    network, params = build(model)
    params |= {name: 0 * params[name] for name in ("a/offset", "b/offset")}
    single = cs.Network(cs.Sequential([cs.replace(layer, name="shared")], kind), np.float64)
    left, right = (
        single.forward(params, *pair).outputs[0] for pair in zip(xs, masks or [None] * 2, strict=True)
    )
    expected = np.linalg.norm((left - right).reshape(BATCH, -1), axis=1, keepdims=True)
    assert_allclose(network.forward(params, xs, masks).outputs[0], expected)


def test_equal_inputs_and_zero_vectors_have_finite_gradients():
    model = graph([cs.FeedForward(2)] * 2, ("d", cs.Distance(), ["a", "b"]), ("n", cs.L2Normalize(), ["d"]))
    network, params = build(model)
    grads = {name: np.empty_like(values) for name, values in params.items()}
    trace = network.forward({name: 0 * values for name, values in params.items()}, [np.ones((BATCH, 2))] * 2)
    network.backward(trace, np.ones((BATCH, 1)), grads)
    assert not any(array.any() for array in (*trace.outputs, *grads.values()))


def test_rows_that_are_no_stack_are_refused():
    with pytest.raises(cs.DataError, match="3 rows are no stack of 2"):
        apply(cs.Unstack(0, 2), cs.FeedForward(1), np.ones((3, 1)))


@pytest.mark.parametrize("kind", SEQUENCES)
def test_a_vector_is_repeated_along_a_sequence(kind):
    model = graph([cs.FeedForward(2), kind], ("out", cs.RepeatSteps(), ["a", "b"]))
    xs = [normal((BATCH, 2)), normal(batch_shape(kind))]
    check_gradients(model, xs, [None, MASK])
    network, params = build(model)
    trace = network.forward(params, xs, [None, MASK])
    steps = np.moveaxis(trace.outputs[0], 3 - kind.feature_axis, 0)
    assert_array_equal(steps, [trace.values["a"]] * STEPS)
    assert_array_equal(trace.masks[0], MASK)


def test_only_real_steps_are_reversed():
    x = np.broadcast_to(np.arange(1.0, STEPS + 1), (BATCH, 1, STEPS))
    (y,) = apply(cs.ReverseSteps(), cs.Recurrent(1), x, MASK).outputs
    assert_array_equal(y[:, 0], [[5, 4, 3, 2, 1, 0, 0], [0, 7, 6, 0, 5, 3, 2], [7, 6, 5, 4, 3, 2, 1]])


def test_slopes_that_do_not_fit_are_refused():
    with pytest.raises(cs.ConfigError, match=r"slopes have shape \(3,\)"):
        cs.Network(cs.Sequential([cs.PReLU([3])], cs.FeedForward(4)))
    with pytest.raises(cs.DataError, match=r"do not fit examples of shape \(2, 1\)"):
        apply(cs.PReLU([2, 3]), cs.Recurrent(2), np.ones((1, 2, 1)))
