"""Layers give the same bits whether numpy or numba runs their formulas."""

import numpy as np
import pytest

import confser as cs
from confser.optim.engine import compiled
from tests.nn.support import Probe, SoiledWorkspace, batch_shape, build, gradients, normal

pytest.importorskip("numba")

SEQUENCE, IMAGE = cs.Recurrent(5, 30), cs.Convolutional(7, 62, 58)
stress = pytest.mark.stress


@pytest.mark.parametrize(
    ("layers", "input", "dtype"),
    [
        ([cs.LSTM(11)], SEQUENCE, np.float32),
        ([cs.BatchNorm(), cs.ActivationLayer(cs.ReLU()), cs.Pooling(2)], IMAGE, np.float32),
        *(
            pytest.param([layer], input, dtype, marks=stress)
            for dtype in (np.float32, np.float64)
            for layer, input in [
                (cs.Bidirectional(cs.LSTM(9, peepholes=True)), SEQUENCE),
                (cs.LSTM(9, cs.Softsign(), gate_activation=cs.HardSigmoid(), peepholes=True), SEQUENCE),
                (cs.SimpleRNN(9, cs.ReLU(negative_slope=0.1, max_value=2)), SEQUENCE),
                (cs.SimpleRNN(9, cs.Softmax()), SEQUENCE),
                (cs.BatchNorm(inference_mode=True), IMAGE),
                (cs.LayerNorm(), IMAGE),
                (cs.ActivationLayer(cs.Tanh()), IMAGE),
                (cs.Pooling(4, stride=1, padding=1), IMAGE),
                (cs.Pooling(2, "average"), IMAGE),
            ]
        ),
    ],
)
def test_both_engines_give_the_same_bits(layers, input, dtype, monkeypatch):
    network, params = build(cs.Sequential([Probe(), *layers], input), dtype)
    x, choose, is_compiled = normal(batch_shape(input)), compiled.Upgradable.choose, []
    holes = normal((len(x), 30), 1) > -1 if input is SEQUENCE else np.array([1, 0, 1])

    def noting(self, size):
        kernel = choose(self, size)
        is_compiled.append(kernel is not self.plain)
        return kernel

    def bits(engine, mask):
        monkeypatch.setenv("CONFSER_ENGINE", engine)
        is_compiled.clear()
        trace = network.forward(params, x, mask, True, workspace=SoiledWorkspace())
        grads = gradients(network, params, trace, normal(trace.outputs[0].shape))
        assert set(is_compiled) == ({True} if engine == "numba" else set())
        return [each.tobytes() for each in (*trace.outputs, *grads.values(), *trace.statistics.values())]

    monkeypatch.setattr(compiled.Upgradable, "choose", noting)
    for mask in (None, holes):
        assert bits("numpy", mask) == bits("numba", mask)
