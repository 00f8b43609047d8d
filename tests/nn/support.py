"""Running small float64 networks in tests."""

import zlib

import numpy as np

import confser as cs

BATCH = 3
STEPS = 7


@cs.register("tests.nn.Probe")
class Probe(cs.Layer):
    """Adds a parameter as large as the batch, whose gradient is therefore that of the input."""

    def parameters(self, input):
        return [cs.ParameterSpec("offset", batch_shape(input), "bias")]

    def forward(self, x, call):
        return x + call.params["offset"]

    def backward(self, gradient, call):
        call.grads["offset"][...] = gradient
        return gradient


class SoiledWorkspace(cs.Workspace):
    """Hands out buffers full of what no result may depend on."""

    def empty(self, key, shape, dtype):
        buffer = super().empty(key, shape, dtype)
        buffer.fill(np.nan if buffer.dtype.kind == "f" else 99)
        return buffer


def batch_shape(input):
    return (BATCH, *(STEPS if size is None else size for size in input.shape))


def generators(name):
    return np.random.default_rng(zlib.crc32(name.encode()))


def normal(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def build(model, dtype=np.float64):
    """The network, and parameters of which none has a special value."""
    network = cs.Network(model, dtype)
    rng = np.random.default_rng(1)
    params = {}
    for spec in network.parameters:
        low, high = (0.5, 1.5) if spec.role in ("gain", "statistic") else (-0.7, 0.7)
        params[spec.name] = rng.uniform(low, high, spec.shape).astype(spec.dtype)
    return network, params


def gradients(network, params, trace, output_gradients):
    grads = {name: np.full_like(values, np.nan) for name, values in params.items()}
    network.backward(trace, output_gradients, grads)
    return grads


def apply(layer, input, x, mask=None, training=False):
    """The trace of a single layer."""
    network, params = build(cs.Sequential([layer], input))
    return network.forward(params, x, mask, training, generators)


def assert_matches_finite_differences(loss, params, grads):
    for name, gradient in grads.items():
        for seed in (2, 3):
            direction = normal(gradient.shape, seed)
            ahead, behind = (loss(params | {name: params[name] + step * direction}) for step in (1e-6, -1e-6))
            np.testing.assert_allclose(
                np.vdot(gradient, direction), (ahead - behind) / 2e-6, rtol=1e-6, atol=1e-7, err_msg=name
            )


def check_gradients(model, inputs, masks=None, training=True, carry=None):
    network, params = build(model)
    trace = network.forward(params, inputs, masks, training, generators, carry, SoiledWorkspace())
    weights = [normal(output.shape, seed) for seed, output in enumerate(trace.outputs, start=10)]
    # No layer may write to what it is given.
    for array in (*weights, *params.values(), *trace.values.values()):
        array.flags.writeable = False
    grads = gradients(network, params, trace, weights)
    for spec in network.parameters:
        if spec.role == "statistic" or spec.pretrain_only:
            assert np.isnan(grads.pop(spec.name)).all()
    assert all(np.isfinite(gradient).all() for gradient in grads.values())

    def loss(values):
        outputs = network.forward(values, inputs, masks, training, generators, carry).outputs
        return sum(np.vdot(output, weight) for output, weight in zip(outputs, weights, strict=True))

    assert_matches_finite_differences(loss, params, grads)
