import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import confser as cs
from tests.nn.support import build, check_gradients, generators, gradients, normal

VECTOR, IMAGE = cs.FeedForward(4), cs.Convolutional(2, 5, 5)
MLP = cs.Sequential([cs.Dense(3, cs.Tanh()), cs.Dropout(0.2), cs.Dense(2, name="head")], VECTOR)
TWO_HEADS = cs.Graph(
    inputs=[cs.Input("text", cs.Recurrent(3)), cs.Input("image", IMAGE)],
    nodes=[
        cs.Node("first", cs.Dense(2), ["joined"]),
        cs.Node("joined", cs.Merge(), ["last", "seen", "last"]),
        cs.Node("read", cs.LSTM(2), ["text"]),
        cs.Node("last", cs.LastTimeStep(), ["read"]),
        cs.Node("tower/convolution", cs.Convolution(2, 3), ["image"]),
        cs.Node("seen", cs.Dense(3, cs.Tanh()), ["tower/convolution"]),
        cs.Node("second", cs.Dense(1), ["read"]),
    ],
    outputs=["second", "first", "seen"],
)
TEXT_AND_IMAGE = [normal((3, 3, 4)), normal((3, 2, 5, 5))]


def test_parameters_and_types_are_inferred():
    layers = [cs.Convolution(3, 2, activation=cs.ReLU()), cs.BatchNorm(affine=False), cs.Dense(5, name="top")]
    network = cs.Network(cs.Sequential(layers, cs.ConvolutionalFlat(2, 5, 4)))
    assert [node.name for node in network.nodes] == ["layer0/input", "layer0", "layer1", "top/input", "top"]
    assert [(spec.name, spec.shape, spec.role) for spec in network.parameters] == [
        ("layer0/weight", (3, 2, 2, 2), "weight"),
        ("layer0/bias", (3,), "bias"),
        ("layer1/mean", (3,), "statistic"),
        ("layer1/variance", (3,), "statistic"),
        ("top/weight", (36, 5), "weight"),
        ("top/bias", (5,), "bias"),
    ]
    first = network.parameters[0]
    assert (first.initializer, first.fan_in, first.fan_out, first.layer) == (cs.HeInit(), 8, 12, "layer0")
    assert network.output_types == (cs.FeedForward(5),)


def test_a_graph_with_several_inputs_and_outputs():
    assert cs.from_json(cs.to_json(TWO_HEADS)) == TWO_HEADS
    masks = [np.tri(3, 4), None]
    check_gradients(TWO_HEADS, TEXT_AND_IMAGE, masks)
    network, params = build(TWO_HEADS)
    trace = network.forward(params, TEXT_AND_IMAGE, masks)
    assert np.array_equal(trace.masks[0], masks[0])
    assert trace.masks[1:] == [None, None]
    assert np.array_equal(trace.values["joined"][:, 2:5], trace.outputs[2])


def test_an_output_without_a_gradient_does_not_count():
    network, params = build(TWO_HEADS)
    trace = network.forward(params, TEXT_AND_IMAGE)
    second, first, seen = trace.outputs
    expected = gradients(network, params, trace, [second, 0 * first, 0 * seen])
    np.testing.assert_equal(gradients(network, params, trace, [second, None, None]), expected)


def test_masks_follow_time_that_is_folded_into_rows():
    layers = [cs.RnnToCnn(1, 3, 3), cs.Convolution(2, 2), cs.BatchNorm(), cs.LSTM(2), cs.LastTimeStep()]
    model = cs.Sequential(layers, cs.Recurrent(9))
    x, mask = normal((3, 9, 4)), np.tri(3, 4)
    check_gradients(model, x, mask)
    network, params = build(model)
    np.testing.assert_allclose(
        network.forward(params, x, mask).outputs[0][1:2], network.forward(params, x[1:2, :, :2]).outputs[0]
    )


def test_a_mask_ends_where_steps_become_features():
    network, params = build(cs.Sequential([cs.Reshape([8]), cs.BatchNorm()], cs.Recurrent(2, 4)))
    assert network.forward(params, normal((3, 2, 4)), np.tri(3, 4), training=True).masks == [None]


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_layer_may_have_its_own_dtype(dtype):
    first = cs.Dense(3, cs.Tanh(), training=cs.LayerTraining(dtype=np.dtype(dtype)))
    network, params = build(cs.Sequential([first, cs.Dense(2)], VECTOR))
    x, weights = normal((5, 4)), normal((5, 2))
    trace = network.forward(params, x)
    assert [values.dtype for values in params.values()] == [dtype, dtype, np.float64, np.float64]
    assert (trace.values["layer0"].dtype, trace.outputs[0].dtype) == (np.float32, np.float64)
    exact = cs.Network(cs.Sequential([cs.Dense(3, cs.Tanh()), cs.Dense(2)], VECTOR), np.float64)
    wide = {name: values.astype(np.float64) for name, values in params.items()}
    expected = gradients(exact, wide, exact.forward(wide, x), weights)
    for name, gradient in gradients(network, params, trace, weights).items():
        np.testing.assert_allclose(gradient, expected[name], atol=8 * np.finfo(dtype).eps)


def test_parameters_and_gradients_may_be_in_column_order():
    network, params = build(TWO_HEADS)
    by_column = {name: np.asfortranarray(values) for name, values in params.items()}
    traces = [network.forward(values, TEXT_AND_IMAGE) for values in (params, by_column)]
    np.testing.assert_equal(
        gradients(network, by_column, traces[1], traces[1].outputs),
        gradients(network, params, traces[0], traces[0].outputs),
    )


def test_threads_share_a_network():
    network, params = build(TWO_HEADS)

    def run(seed):
        trace = network.forward(params, [normal(x.shape, seed) for x in TEXT_AND_IMAGE], training=True)
        return gradients(network, params, trace, trace.outputs)

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(run, range(40))), list(map(run, range(40))))


def test_only_layers_that_draw_ask_for_a_generator():
    network, params = build(MLP)
    asked = []
    network.forward(
        params, normal((2, 4)), training=True, rng=lambda name: asked.append(name) or generators(name)
    )
    assert asked == ["layer1"]
    with pytest.raises(cs.ConfigError, match="'layer1' draws random numbers"):
        network.forward(params, normal((2, 4)), training=True)


@pytest.mark.parametrize(
    ("layer", "input", "message"),
    [
        (
            cs.Convolution(2, 3),
            VECTOR,
            "(Convolution) cannot take FeedForward (batch, 4): it needs a sequence",
        ),
        (
            cs.Convolution(2, 6),
            IMAGE,
            "(batch, 2, 5, 5): a window that spans (6, 6) does not fit into (5, 5)",
        ),
        (cs.Convolution(2, (1, 2, 3)), IMAGE, "kernel (1, 2, 3) is for 3 spatial axes, not 2"),
        (cs.Convolution(3, 2, groups=3), IMAGE, "2 channels do not divide into 3 groups"),
        (cs.Convolution(2, 2, padding="causal"), IMAGE, "causal padding needs a Recurrent input"),
        (cs.Dense(2), cs.Convolutional(2), "Convolutional (batch, 2, any, any): the number of features"),
        (cs.Embedding(5, 2), VECTOR, "it needs indices"),
        (cs.LastTimeStep(), VECTOR, "it needs a Recurrent input"),
        (cs.Cropping(3), IMAGE, "leaves nothing"),
        (cs.Subset(2, 5), VECTOR, "at least 5 features"),
        (cs.FeedForwardToCnn(1, 3, 3), VECTOR, "(FeedForwardToCnn) cannot take FeedForward (batch, 4)"),
        (cs.Dense(2, training=cs.LayerTraining(dtype=np.dtype(int))), VECTOR, "int64 is not float16"),
    ],
)
def test_a_mismatch_names_the_layer_and_the_shapes(layer, input, message):
    with pytest.raises(cs.ConfigError, match=f"^layer 'layer0' .*{re.escape(message)}"):
        cs.Network(cs.Sequential([layer], input))


@pytest.mark.parametrize(
    ("layer", "other", "message"),
    [
        (cs.Merge(), cs.Convolutional(2, 5, 4), "(batch, 2, 5, 5) and Convolutional (batch, 2, 5, 4)"),
        (cs.Merge(), cs.Convolutional(5, 5, 5, channels_last=True), "their axes differ"),
        (cs.ElementWise(), cs.Convolutional(1, 5, 5), "their numbers of features differ"),
        (cs.Dense(2), IMAGE, "join them with a Merge"),
    ],
)
def test_branches_must_fit(layer, other, message):
    graph = cs.Graph([cs.Input("a", IMAGE), cs.Input("b", other)], [cs.Node("y", layer, ["a", "b"])], ["y"])
    with pytest.raises(cs.ConfigError, match=re.escape(message)):
        cs.Network(graph)


def test_sizes_left_open_are_checked_on_the_data():
    inputs = [cs.Input(name, cs.Recurrent(2)) for name in "ab"]
    nodes = [cs.Node("sum", cs.ElementWise(), ["a", "b"]), cs.Node("pool", cs.Pooling(3), ["sum"])]
    network = cs.Network(cs.Graph(inputs, nodes, ["pool"]))
    with pytest.raises(cs.DataError, match=r"'sum': inputs of shapes \(1, 2, 4\) and \(1, 2, 1\)"):
        network.forward({}, [np.ones((1, 2, 4)), np.ones((1, 2, 1))])
    with pytest.raises(cs.DataError, match=r"'pool': a window that spans \(3,\) does not fit into \(2,\)"):
        network.forward({}, [np.ones((1, 2, 2))] * 2)


@pytest.mark.parametrize(
    ("edges", "outputs", "message"),
    [
        ([("a", "x"), ("a", "x")], ["a"], "'a' is used 2 times"),
        ([("x", "x")], ["x"], "'x' is used 2 times"),
        ([("a", "y")], ["a"], "'a' reads 'y'"),
        ([("a", "x")], ["b"], "output 'b'"),
        ([("a", "b"), ("b", "a")], ["a"], "cycle"),
        ([("a", "x"), ("b", "x")], ["a"], "'b' is no output and feeds no other node"),
        ([("a/", "x")], ["a/"], "cannot name a layer"),
    ],
)
def test_bad_wiring_is_refused(edges, outputs, message):
    with pytest.raises(cs.ConfigError, match=message):
        cs.Graph([cs.Input("x", VECTOR)], [cs.Node(name, cs.Dense(1), [by]) for name, by in edges], outputs)


def test_names_that_the_network_adds_avoid_those_in_use():
    layers = [cs.Scale(2, name="input"), cs.Scale(3, name="top/input"), cs.Dense(1, name="top")]
    network, params = build(cs.Sequential(layers, IMAGE))
    assert list(network.forward(params, normal((1, 2, 5, 5))).values) == [
        "input_",
        "input",
        "top/input",
        "top/input_",
        "top",
    ]


@pytest.mark.parametrize(
    ("inputs", "masks", "message"),
    [
        (TEXT_AND_IMAGE[0], None, "takes 2 inputs, not 1"),
        ([TEXT_AND_IMAGE[0], None], None, "input 'image' is missing"),
        (
            TEXT_AND_IMAGE[::-1],
            None,
            "'text' has shape (3, 2, 5, 5), but the model takes Recurrent (batch, 3, any)",
        ),
        ([TEXT_AND_IMAGE[0][:2], TEXT_AND_IMAGE[1]], None, "'text' has 2, 'image' has 3"),
        ([x[:0] for x in TEXT_AND_IMAGE], None, "'text' is empty"),
        ([x.astype(str) for x in TEXT_AND_IMAGE], None, "must hold real numbers"),
        (TEXT_AND_IMAGE, [np.ones((3, 3)), None], "has shape (3, 3), not (3, 4)"),
        (TEXT_AND_IMAGE, [np.full((3, 4), 0.5), None], "other than 0 and 1"),
    ],
)
def test_bad_inputs_are_refused(inputs, masks, message):
    network, params = build(TWO_HEADS)
    with pytest.raises(cs.DataError, match=re.escape(message)):
        network.forward(params, inputs, masks)


def test_parameters_and_gradients_of_other_shapes_are_not_broadcast():
    network, params = build(MLP)
    with pytest.raises(cs.DataError, match=r"'head/bias' has shape \(1,\), not \(2,\)"):
        network.forward(params | {"head/bias": np.zeros(1)}, normal((3, 4)))
    with pytest.raises(cs.DataError, match=r"output 'head' has shape \(1, 2\), not \(3, 2\)"):
        gradients(network, params, network.forward(params, normal((3, 4))), np.ones((1, 2)))


def test_a_layer_whose_class_is_missing_is_named():
    model = cs.from_json(cs.to_json(MLP).replace("confser.Dropout", "acme.Gone"), opaque=True)
    with pytest.raises(cs.ConfigError, match=r"layers\[1\]: cannot run 'acme.Gone'"):
        cs.Network(model)
