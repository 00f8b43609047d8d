"""Long short-term memory."""

from dataclasses import KW_ONLY

import numpy as np

from confser.nn.core.call import Array, Call
from confser.nn.core.layer import ParameterSpec
from confser.nn.functions.activations import Activation, Sigmoid
from confser.nn.functions.initializers import Initializer
from confser.nn.layers.recurrent import Cell, RecurrentLayer
from confser.preprocessors import InputType
from confser.serial import register

__all__ = ["LSTM"]

_INPUT, _FORGET, _OUTPUT, _CANDIDATE = range(4)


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
    """c ← forget·c + input·candidate, and h ← output·activation(c).

    The columns are the input, forget and output gates, then the candidate. With `peepholes`, the rows
    of `peephole_weight` (3, units) show the old c to the first two gates and the new c to the third.
    `forget_bias` is the forget gate's initial bias.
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

    def cell(self, sums: Array, states: Array, call: Call) -> Cell:
        return _LSTMCell(self, sums, states, call)


class _LSTMCell(Cell):
    def __init__(self, layer: LSTM, sums: Array, states: Array, call: Call) -> None:
        self.call = call
        self.gate, self.squash = layer.gate_activation, layer.activation
        self.sums = sums
        keeps_sums = self.gate.needs_input or self.squash.needs_input
        self.gates = call.empty("gates", sums.shape) if keeps_sums else sums
        self.hidden, self.cell = states
        self.squashed = call.empty("squashed", self.cell[1:].shape)
        self.d_gates = call.empty("gate gradients", sums.shape[1:])
        self.scratch = call.empty("scratch", sums.shape[2:])
        self.peepholes = call.params["peephole_weight"][:, None] if layer.peepholes else None
        # The gates that are known before the new cell state, and so take one call together.
        self.early = slice(_OUTPUT if layer.peepholes else _CANDIDATE)

    def step(self, t: int) -> None:
        sums, gates, old, new = self.sums[t], self.gates[t], self.cell[t], self.cell[t + 1]
        if self.peepholes is not None:
            sums[self.early] += self.peepholes[self.early] * old
        self.gate.forward(sums[self.early], out=gates[self.early])
        self.squash.forward(sums[_CANDIDATE], out=gates[_CANDIDATE])
        np.multiply(gates[_FORGET], old, out=new)
        new += np.multiply(gates[_INPUT], gates[_CANDIDATE], out=self.scratch)
        if self.peepholes is not None:
            sums[_OUTPUT] += self.peepholes[_OUTPUT] * new
            self.gate.forward(sums[_OUTPUT], out=gates[_OUTPUT])
        np.multiply(gates[_OUTPUT], self.squash.forward(new, out=self.squashed[t]), out=self.hidden[t + 1])

    def step_back(self, t: int, d_states: Array, d_sums: Array) -> None:
        sums, gates, d_gates, early = self.sums[t], self.gates[t], self.d_gates, self.early
        d_hidden, d_cell = d_states
        np.multiply(d_hidden, self.squashed[t], out=d_gates[_OUTPUT])
        d_hidden *= gates[_OUTPUT]
        d_cell += self.squash.backward(self.cell[t + 1], self.squashed[t], d_hidden, out=self.scratch)
        if self.peepholes is not None:
            self.gate.backward(sums[_OUTPUT], gates[_OUTPUT], d_gates[_OUTPUT], out=d_sums[_OUTPUT])
            d_cell += self.peepholes[_OUTPUT] * d_sums[_OUTPUT]
        np.multiply(d_cell, gates[_CANDIDATE], out=d_gates[_INPUT])
        np.multiply(d_cell, self.cell[t], out=d_gates[_FORGET])
        np.multiply(d_cell, gates[_INPUT], out=d_gates[_CANDIDATE])
        self.gate.backward(sums[early], gates[early], d_gates[early], out=d_sums[early])
        self.squash.backward(sums[_CANDIDATE], gates[_CANDIDATE], d_gates[_CANDIDATE], out=d_sums[_CANDIDATE])
        d_cell *= gates[_FORGET]
        if self.peepholes is not None:
            d_cell += (self.peepholes[early] * d_sums[early]).sum(axis=0)

    def finish(self, d_sums: Array) -> None:
        if self.peepholes is not None:
            for gate, seen in enumerate((self.cell[:-1], self.cell[:-1], self.cell[1:])):
                np.einsum("tbu,tbu->u", d_sums[:, gate], seen, out=self.call.grads["peephole_weight"][gate])
