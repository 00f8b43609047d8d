"""Long short-term memory."""

from dataclasses import KW_ONLY
from functools import lru_cache

import numpy as np

from confser.nn.core.call import Array, Call
from confser.nn.core.layer import ParameterSpec
from confser.nn.functions.activations import Activation, Sigmoid
from confser.nn.functions.initializers import Initializer
from confser.nn.functions.recorded import activated, gradient_through
from confser.nn.layers.recurrent import Cell, RecurrentLayer, Step
from confser.optim.engine import Elementwise, Formula
from confser.preprocessors import InputType
from confser.serial import register

__all__ = ["LSTM"]

_FORGET = 1  # its place among the gates


class _GateBiasInit(Initializer):
    forget_bias: float

    def sample(
        self, shape: tuple[int, ...], fan_in: float, fan_out: float, rng: np.random.Generator
    ) -> Array:
        bias = np.zeros(shape)
        bias.reshape(4, -1)[_FORGET] = self.forget_bias
        return bias


@register("confser.LSTM")
class LSTM(RecurrentLayer):
    """Long short-term memory, which gives its hidden state h at every step.

        zi, zf, zo, zg = x · weight + h · recurrent_weight + bias
        c ← gate_activation(zf) · c + gate_activation(zi) · activation(zg)
        h ← gate_activation(zo) · activation(c)

    So the parameters' columns are the input, forget and output gates, and then the candidate. At a masked
    step the state stays, and the output is 0.

    Args:
        units: The size of the hidden state.
        activation: The activation in the formula.
        bias: Whether to add a learnt bias.
        gate_activation: That of the three gates.
        peepholes: Whether the gates also see c. The rows of `peephole_weight` (3, units) show the old c to
            the first two gates, and the new c to the third.
        forget_bias: The first value of the forget gate's bias.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.LSTM(8)], cs.Recurrent(3, steps=10)))
        >>> net.output_types[0].shape
        (8, 10)
        >>> {p.name: p.shape for p in net.parameters}
        {'layer0/weight': (3, 32), 'layer0/recurrent_weight': (8, 32), 'layer0/bias': (32,)}
    """

    _: KW_ONLY
    gate_activation: Activation = Sigmoid()
    peepholes: bool = False
    forget_bias: float = 1.0

    gates = 4
    state_names = ("hidden", "cell")

    def parameters(self, input: InputType) -> list[ParameterSpec]:
        specs = [
            spec._replace(initializer=_GateBiasInit(self.forget_bias)) if spec.name == "bias" else spec
            for spec in super().parameters(input)
        ]
        if self.peepholes:
            specs.append(
                ParameterSpec(
                    "peephole_weight", (3, self.units), "weight", fan_in=self.units, fan_out=self.units
                )
            )
        return specs

    def cell(self, states: Array, call: Call) -> Cell:
        return _LSTMCell(self, states, call)


@lru_cache(maxsize=64)
def _formulas(gate: Activation, squash: Activation) -> tuple[Formula, Formula]:
    """Of one step. The z's are the weighted sums of the gates i, f and o, and of the candidate g."""

    def forward(old: Elementwise, *terms: Elementwise) -> Elementwise:
        zi, zf, zo, zg = (a + b for a, b in zip(terms[:4], terms[4:8], strict=True))
        if peepholes := terms[8:]:
            zi, zf = zi + peepholes[0] * old, zf + peepholes[1] * old
        i, f, g = activated(gate, zi), activated(gate, zf), activated(squash, zg)
        new = f * old + i * g
        if peepholes:
            zo = zo + peepholes[2] * new
        o, squashed = activated(gate, zo), activated(squash, new)
        return (
            o * squashed,
            new,
            squashed,
            i,
            f,
            o,
            g,
            *([zi, zf, zo, zg] if _keeps_sums(gate, squash) else []),
        )

    def backward(
        d_hidden: Elementwise, d_cell: Elementwise, dy: Elementwise, *saved: Elementwise
    ) -> Elementwise:
        old, new, squashed, i, f, o, g, zi, zf, zo, zg, *peepholes = saved
        d_hidden = d_hidden + dy
        dzo = gradient_through(gate, zo, o, d_hidden * squashed)
        d_cell = d_cell + gradient_through(squash, new, squashed, d_hidden * o)
        if peepholes:
            d_cell = d_cell + peepholes[2] * dzo
        dzi, dzf = gradient_through(gate, zi, i, d_cell * g), gradient_through(gate, zf, f, d_cell * old)
        dzg = gradient_through(squash, zg, g, d_cell * i)
        d_cell = d_cell * f
        if peepholes:
            d_cell = d_cell + (peepholes[0] * dzi + peepholes[1] * dzf)
        return d_cell, dzi, dzf, dzo, dzg

    return Formula(forward), Formula(backward)


def _keeps_sums(gate: Activation, squash: Activation) -> bool:
    return gate.needs_input or squash.needs_input


class _LSTMCell(Cell):
    def __init__(self, layer: LSTM, states: Array, call: Call) -> None:
        activations = layer.gate_activation, layer.activation
        self._call = call
        self._forward, self._backward = _formulas(*activations)
        self._hidden, self._old, self._new = states[0, 1:], states[1, :-1], states[1, 1:]
        # The squashed cell state and the four gates; then, if the activations need them, the four sums.
        self._saved = list(call.empty("gates", (9 if _keeps_sums(*activations) else 5, *self._new.shape)))
        self._peepholes = list(call.params["peephole_weight"][:, None, None]) if layer.peepholes else []

    def forward(self, from_input: Array, from_hidden: Array) -> Step:
        inputs = self._old, *from_input, *from_hidden, *self._peepholes
        return self._forward.by_step(*inputs, out=(self._hidden, self._new, *self._saved))

    def backward(self, dy: Array, d_states: Array, d_sums: Array) -> Step:
        d_hidden, d_cell = d_states
        saved = self._old, self._new, *self._saved[:5], *self._saved[-4:], *self._peepholes
        return self._backward.by_step(d_hidden, d_cell, dy, *saved, out=(d_cell, *d_sums))

    def finish(self, d_sums: Array) -> None:
        if self._peepholes:
            for gate, seen in enumerate((self._old, self._old, self._new)):
                np.einsum("tbu,tbu->u", d_sums[gate], seen, out=self._call.grads["peephole_weight"][gate])
