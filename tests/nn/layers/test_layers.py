"""What must hold for every layer, on every kind of input that it takes."""

import numpy as np
import pytest

import confser as cs
from confser.preprocessors.input_types import shape_fits
from tests.nn.support import (
    BATCH,
    STEPS,
    Probe,
    apply,
    batch_shape,
    build,
    check_gradients,
    generators,
    gradients,
    normal,
)

VECTORS = [cs.FeedForward(4)]
SEQUENCES = [cs.Recurrent(4), cs.Recurrent(4, channels_last=True)]
GRIDS = [
    cs.Convolutional(4, 6, 5),
    cs.Convolutional(4, 6, 5, channels_last=True),
    cs.ConvolutionalFlat(4, 5, 6),
    cs.Convolutional3D(4, 4, 5, 4),
    cs.Convolutional3D(4, 4, 5, 4, channels_last=True),
]
KINDS = ["max", "average", "sum", "norm"]

RANDOM = [
    cs.Dropout(0.4),
    cs.Dropout(0.4, whole_channels=True),
    cs.AlphaDropout(0.3),
    cs.GaussianDropout(0.3),
    cs.GaussianNoise(0.5),
    cs.Dense(3, cs.RReLU()),
]
ANYWHERE = [
    cs.Dense(3),
    cs.Dense(3, cs.Softmax(), bias=False),
    cs.Dense(3, cs.Swish(), layer_norm=True, epsilon=0),
    cs.AutoEncoder(3, cs.Sigmoid()),
    cs.ActivationLayer(cs.Tanh()),
    cs.ActivationLayer(cs.Softmax()),
    cs.BatchNorm(),
    cs.BatchNorm(affine=False),
    cs.BatchNorm(inference_mode=True),
    cs.LayerNorm(),
    cs.LocalResponseNorm(2, alpha=0.3),
    cs.LocalResponseNorm(11, alpha=0.3),
    cs.Subset(1, 3),
    cs.Scale(1.7, 0.2),
    cs.PReLU(),
    cs.ElementWiseAffine(cs.Softmax()),
    cs.ElementWiseAffine(bias=False),
    cs.L2Normalize(),
    cs.L2Normalize(epsilon=100),
    *RANDOM,
]
SPATIAL = [
    cs.Convolution(3, 2, activation=cs.Softmax()),
    cs.Convolution(3, 3, stride=2, padding=1, bias=False),
    cs.Convolution(2, 2, dilation=3, padding="same", groups=2, activation=cs.GELU()),
    cs.Convolution(2, 1, stride=2, padding=1),
    cs.DepthwiseConvolution(2, multiplier=2, padding="same"),
    cs.SeparableConvolution(3, 2, multiplier=2, activation=cs.Tanh()),
    cs.TransposedConvolution(3, 3, stride=2, padding=1, activation=cs.Tanh()),
    cs.TransposedConvolution(3, 2, stride=3, padding="same"),
    cs.TransposedConvolution(3, 2, dilation=2),
    *(cs.Pooling(2, kind) for kind in KINDS),
    *(cs.Pooling(3, kind, stride=1, padding="same", p=3) for kind in KINDS),
    cs.Pooling(2, "average", dilation=2, padding=1, count_padding=True),
    cs.Pooling(2, padding=2),
    *(cs.GlobalPooling(kind) for kind in KINDS),
    cs.ZeroPadding(1, 2),
    cs.Cropping(1),
    cs.Cropping(2, 0),
    cs.Upsampling(2),
]
TEMPORAL = [
    cs.Convolution(3, 3, padding="causal", dilation=2, stride=2),
    cs.SimpleRNN(3),
    cs.SimpleRNN(3, cs.Softsign(), bias=False),
    cs.LSTM(3),
    cs.LSTM(3, peepholes=True),
    cs.LSTM(3, cs.Softsign(), gate_activation=cs.HardSigmoid(), peepholes=True, bias=False),
    *(cs.Bidirectional(cs.LSTM(2), mode) for mode in ("concatenate", "sum", "average", "product")),
    *(cs.Bidirectional(cs.LSTM(2), mode, last_step=True) for mode in ("concatenate", "product")),
    cs.LastTimeStep(),
    cs.ReverseSteps(),
]
ON_SEQUENCES = [(layer, input) for layer in ANYWHERE + SPATIAL + TEMPORAL for input in SEQUENCES]
CASES = [
    (cs.Preprocessing(cs.Reshape([2, -1])), VECTORS[0]),
    (cs.PReLU([4, 1, 5]), GRIDS[0]),
    *ON_SEQUENCES,
    *((layer, input) for layer in ANYWHERE for input in VECTORS + GRIDS),
    *((layer, input) for layer in SPATIAL for input in GRIDS),
]


def class_name(config):
    return type(config).__name__


def test_every_built_in_layer_is_covered():
    exported = [getattr(cs.nn, name) for name in cs.nn.__all__]
    layers = {cls for cls in exported if issubclass(cls, cs.Layer)} - {cs.Layer, cs.RecurrentLayer}
    assert layers - {type(layer) for layer, _ in CASES} == {cs.Embedding, cs.Unstack}


@pytest.mark.parametrize(("layer", "input"), CASES, ids=class_name)
def test_gradients_match_finite_differences(layer, input):
    model = cs.Sequential([Probe(), layer], input)
    x = normal(batch_shape(input))
    check_gradients(model, x)
    holes = [[1, 1, 1, 1, 1, 0, 0], [0, 1, 1, 0, 1, 1, 1], [0] * STEPS]
    check_gradients(model, x, np.array(holes if input in SEQUENCES else [1, 1, 0]))


@pytest.mark.parametrize(("layer", "input"), CASES, ids=class_name)
def test_float32_runs_as_inferred_whatever_the_workspace_held(layer, input):
    model = cs.Sequential([layer], input)
    network, params = build(cs.from_json(cs.to_json(model)), np.float32)
    assert network.model == model
    x = normal(batch_shape(input)).astype(np.float32)
    x.flags.writeable = False

    def run(x, workspace):
        trace = network.forward(params, x, None, True, generators, None, workspace)
        output = trace.values["layer0"]
        assert output.dtype == np.float32
        assert shape_fits(output.shape[1:], network.output_types[0].shape)
        grads = gradients(network, params, trace, normal(output.shape))
        return [array.tobytes() for array in (output, *grads.values(), *trace.statistics.values())]

    used = cs.Workspace()
    run(np.concatenate([x, x]), used)
    run(x[:1], used)
    assert run(np.asfortranarray(x), used) == run(x, None)


@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize(("layer", "input"), ON_SEQUENCES, ids=class_name)
def test_a_masked_sequence_gives_what_it_does_without_padding(layer, input, at_end):
    time_axis = 3 - input.feature_axis
    # Padding in front moves strided windows, unless it is a whole number of strides.
    steps, lengths = (9, [9, 6, 5]) if at_end else (11, [11, 5, 5])
    mask = np.arange(steps) < np.array(lengths)[:, None]
    mask = mask if at_end else mask[:, ::-1]
    x = np.moveaxis(np.where(mask[:, None], normal((BATCH, 4, steps)), np.nan), 2, time_axis)
    # The first layer fills the masked steps with values that must not count.
    network, params = build(cs.Sequential([cs.Scale(1, 5), layer], input))
    trace = network.forward(params, x, mask)
    for row, output in enumerate(trace.outputs[0]):
        (alone,) = network.forward(params, x[row : row + 1].compress(mask[row], time_axis)).outputs[0]
        if output.ndim == 2:
            output = output.compress(trace.masks[0][row], time_axis - 1)
        np.testing.assert_allclose(output, alone, atol=1e-12)


@pytest.mark.parametrize("layer", RANDOM, ids=class_name)
def test_inference_mode_turns_randomness_off(layer):
    x = normal((5, 4))
    predicted = apply(layer, cs.FeedForward(4), x).outputs[0]
    frozen = cs.replace(layer, inference_mode=True)
    assert np.array_equal(apply(frozen, cs.FeedForward(4), x, training=True).outputs[0], predicted)
    assert not np.array_equal(apply(layer, cs.FeedForward(4), x, training=True).outputs[0], predicted)
