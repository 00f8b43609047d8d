"""Outputs and gradients against torch's, in float64."""

import numpy as np
import pytest

import confser as cs
from confser.nn.core import bands
from tests.nn.support import Probe, SoiledWorkspace, batch_shape, build, gradients, normal

torch = pytest.importorskip("torch")
F = torch.nn.functional

SEQUENCE, IMAGE, VOLUME = cs.Recurrent(4, 9), cs.Convolutional(4, 7, 6), cs.Convolutional3D(4, 4, 5, 6)


def compare(layer, input, reference):
    """`reference` takes a channels-first batch and the layer's parameters by name."""
    network, params = build(cs.Sequential([Probe(name="probe"), cs.replace(layer, name="it")], input))
    x = normal(batch_shape(input))
    trace = network.forward(params, x, training=True, workspace=SoiledWorkspace())
    weights = normal(trace.outputs[0].shape, 5)
    grads = gradients(network, params, trace, weights)

    tensors = {name: torch.tensor(values, requires_grad=True) for name, values in params.items()}
    own = {name.removeprefix("it/"): tensor for name, tensor in tensors.items() if name.startswith("it/")}
    given = (torch.tensor(x) + tensors["probe/offset"]).movedim(input.feature_axis, 1)
    expected = reference(given, **own).movedim(1, network.output_types[0].feature_axis)
    expected.backward(torch.tensor(weights))
    np.testing.assert_allclose(trace.outputs[0], expected.detach(), atol=1e-12)
    for spec in network.parameters:
        if spec.role != "statistic":
            np.testing.assert_allclose(
                grads[spec.name], tensors[spec.name].grad, atol=1e-11, err_msg=spec.name
            )


def lstm(x, weight, recurrent_weight, bias):
    def torch_order(columns):
        input, forget, output, candidate = columns.chunk(4, dim=-1)
        return torch.cat([input, forget, candidate, output], dim=-1)

    module = torch.nn.LSTM(len(weight), len(recurrent_weight), dtype=torch.float64)
    return recur(module, x, *map(torch_order, (weight, recurrent_weight, bias)))


def recur(module, x, weight, recurrent_weight, bias):
    values = {
        "weight_ih_l0": weight.T,
        "weight_hh_l0": recurrent_weight.T,
        "bias_ih_l0": bias,
        "bias_hh_l0": torch.zeros_like(bias),
    }
    return torch.func.functional_call(module, values, x.permute(2, 0, 1))[0].permute(1, 2, 0)


def bidirectional(x, **params):
    ahead, back = (
        [params[f"{direction}_{name}"] for name in ("weight", "recurrent_weight", "bias")]
        for direction in ("forward", "backward")
    )
    return torch.cat([lstm(x, *ahead), lstm(x.flip(2), *back).flip(2)], dim=1)


def separable(x, weight, pointwise_weight, bias):
    return F.conv2d(F.conv2d(x, weight, groups=4), pointwise_weight[..., None, None], bias)


CASES = [
    (cs.Dense(3, cs.ReLU()), SEQUENCE, lambda x, weight, bias: (x.mT @ weight + bias).relu().mT),
    (
        cs.Dense(3, layer_norm=True),
        SEQUENCE,
        lambda x, weight, bias, gain: F.layer_norm(x.mT @ weight, [3], gain, bias).mT,
    ),
    (
        cs.Convolution(3, 3, dilation=2, padding="causal"),
        SEQUENCE,
        lambda x, **params: F.conv1d(F.pad(x, [4, 0]), **params, dilation=2),
    ),
    (
        cs.Convolution(6, (3, 2), stride=(2, 1), dilation=(1, 2), padding=(1, 2), groups=2),
        IMAGE,
        lambda x, **params: F.conv2d(x, **params, stride=(2, 1), dilation=(1, 2), padding=(1, 2), groups=2),
    ),
    (
        cs.Convolution(3, (4, 3), stride=2, padding="same"),
        IMAGE,
        lambda x, **params: F.conv2d(F.pad(x, [0, 1, 1, 2]), **params, stride=2),
    ),
    (cs.Convolution(3, (2, 3, 1)), VOLUME, F.conv3d),
    (cs.DepthwiseConvolution(3, multiplier=2), IMAGE, lambda x, **params: F.conv2d(x, **params, groups=4)),
    (cs.SeparableConvolution(3, (2, 3), multiplier=2), IMAGE, separable),
    (
        cs.TransposedConvolution(3, (3, 2), stride=(2, 3), padding=(1, 0), dilation=(2, 1)),
        IMAGE,
        lambda x, **params: F.conv_transpose2d(x, **params, stride=(2, 3), padding=(1, 0), dilation=(2, 1)),
    ),
    (cs.Pooling(3, stride=2, padding=1), IMAGE, lambda x: F.max_pool2d(x, 3, 2, 1)),
    (cs.Pooling(2, dilation=2), VOLUME, lambda x: F.max_pool3d(x, 2, dilation=2)),
    (cs.Pooling(3, "average", padding=1), IMAGE, lambda x: F.avg_pool2d(x, 3, 3, 1, count_include_pad=False)),
    (cs.Pooling(3, "average", padding=1, count_padding=True), IMAGE, lambda x: F.avg_pool2d(x, 3, 3, 1)),
    (cs.Pooling(2, "sum"), IMAGE, lambda x: F.avg_pool2d(x, 2, divisor_override=1)),
    (cs.Pooling(2, "norm", p=3), SEQUENCE, lambda x: F.lp_pool1d(x.abs(), 3, 2)),
    (cs.GlobalPooling(), VOLUME, lambda x: x.mean((2, 3, 4))),
    (cs.GlobalPooling("max"), IMAGE, lambda x: x.amax((2, 3))),
    (cs.GlobalPooling("sum"), IMAGE, lambda x: x.sum((2, 3))),
    (cs.GlobalPooling("norm", p=3), SEQUENCE, lambda x: torch.linalg.vector_norm(x, 3, 2)),
    (cs.ZeroPadding((1, 0), (2, 3)), IMAGE, lambda x: F.pad(x, [0, 3, 1, 2])),
    (cs.Cropping((1, 2), (0, 3)), IMAGE, lambda x: x[:, :, 1:, 2:3]),
    (cs.Upsampling((2, 3)), IMAGE, lambda x: F.interpolate(x, scale_factor=(2, 3))),
    (cs.BatchNorm(), IMAGE, lambda x, gain, shift, **_: F.batch_norm(x, None, None, gain, shift, True)),
    (
        cs.BatchNorm(epsilon=0.1, inference_mode=True),
        SEQUENCE,
        lambda x, gain, shift, mean, variance: F.batch_norm(
            x, mean.data, variance.data, gain, shift, eps=0.1
        ),
    ),
    (cs.LayerNorm(), SEQUENCE, lambda x, gain, shift: F.layer_norm(x.mT, [4], gain, shift).mT),
    (cs.LocalResponseNorm(2, alpha=0.1), IMAGE, lambda x: F.local_response_norm(x, 2, 0.2, 0.75, 2)),
    (cs.LocalResponseNorm(3, alpha=0.1), IMAGE, lambda x: F.local_response_norm(x, 3, 0.3, 0.75, 2)),
    (cs.SimpleRNN(3), SEQUENCE, lambda x, **params: recur(torch.nn.RNN(4, 3).double(), x, **params)),
    (cs.LSTM(3), SEQUENCE, lstm),
    (cs.Bidirectional(cs.LSTM(3)), SEQUENCE, bidirectional),
]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("layer", "input", "reference"), CASES, ids=[type(case[0]).__name__ for case in CASES]
)
def test_layer(layer, input, reference, channels_last):
    compare(layer, cs.replace(input, channels_last=channels_last), reference)


def test_peepholes():
    def reference(x, weight, recurrent_weight, bias, peephole_weight):
        hidden = cell = torch.zeros(len(x), 3, dtype=x.dtype)
        outputs = []
        for step in x.unbind(2):
            input, forget, output, candidate = (step @ weight + hidden @ recurrent_weight + bias).chunk(4, 1)
            kept = (forget + peephole_weight[1] * cell).sigmoid() * cell
            cell = kept + (input + peephole_weight[0] * cell).sigmoid() * candidate.tanh()
            hidden = (output + peephole_weight[2] * cell).sigmoid() * cell.tanh()
            outputs.append(hidden)
        return torch.stack(outputs, 2)

    compare(cs.LSTM(3, peepholes=True), SEQUENCE, reference)


def test_max_pooling_breaks_ties_as_torch_does():
    network, params = build(cs.Sequential([Probe(), cs.Pooling(3, stride=2)], IMAGE))
    params["layer0/offset"] = normal(batch_shape(IMAGE)).round()
    trace = network.forward(params, np.zeros(batch_shape(IMAGE)))
    weights = normal(trace.outputs[0].shape)
    x = torch.tensor(params["layer0/offset"], requires_grad=True)
    F.max_pool2d(x, 3, 2).backward(torch.tensor(weights))
    np.testing.assert_allclose(gradients(network, params, trace, weights)["layer0/offset"], x.grad)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("input", "kernel", "options"),
    [
        (IMAGE, 3, {"padding": "same"}),
        (IMAGE, (4, 2), {"padding": "same"}),
        (IMAGE, (7, 1), {}),
        (IMAGE, 2, {"padding": 4}),
        (IMAGE, (9, 3), {"padding": (1, 2), "stride": (1, 2), "dilation": (1, 2)}),
        (cs.Convolutional(4, 7, 6, channels_last=True), 3, {"padding": 1}),
        (VOLUME, (3, 2, 3), {"padding": 1, "stride": (1, 2, 1)}),
    ],
)
def test_a_convolution_in_bands(input, kernel, options, monkeypatch):
    monkeypatch.setattr(bands, "_LEAST_CHANNELS", 0)
    monkeypatch.setattr(bands, "_LEAST_ROW", 0)
    monkeypatch.setattr("confser.nn.core.windows._WORTH_MARGINS", 0)
    monkeypatch.delattr("confser.nn.layers.convolution._multiply")
    convolve = F.conv3d if input is VOLUME else F.conv2d
    compare(cs.Convolution(5, kernel, **options), input, lambda x, **params: convolve(x, **params, **options))


@pytest.mark.parametrize("options", [{"kernel_size": 4}, {"kernel_size": 5, "stride": 1, "padding": 2}])
def test_pooling_over_more_cells_than_one_formula_takes(options):
    layer = cs.Pooling(
        options["kernel_size"], stride=options.get("stride"), padding=options.get("padding", 0)
    )
    compare(layer, IMAGE, lambda x: F.max_pool2d(x, **options))
