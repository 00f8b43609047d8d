"""The loop over time of all recurrent layers, and the simplest of them."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from functools import lru_cache
from typing import ClassVar

import numpy as np

from confser.errors import DataError
from confser.nn.core.call import Array, Call
from confser.nn.core.layer import Layer, ParameterSpec
from confser.nn.core.shapes import (
    feature_count,
    from_time_major,
    require_sequence,
    resized,
    sequencing,
    to_time_major,
)
from confser.nn.core.sums import sum_rows
from confser.nn.functions.activations import Activation, Tanh
from confser.nn.functions.initializers import XavierInit
from confser.nn.functions.recorded import activated, gradient_through
from confser.optim.engine import Elementwise, Formula
from confser.optim.scalars import Count
from confser.preprocessors import InputPreProcessor, InputType
from confser.serial import register

__all__ = ["RecurrentLayer", "SimpleRNN"]


Step = Callable[[int], None]

# BLAS multiplies a little faster by a matrix that is not transposed. This many steps pay for the copy.
_WORTH_TRANSPOSING = 32


class Cell:
    """The elementwise part of a recurrent layer, for one pass. Its arrays end in (steps, batch, units).

    One that has a single step in place of all is overwritten at each. `states` starts with the hidden state,
    and holds the values from before the first step too.
    """

    def forward(self, from_input: Array, from_hidden: Array) -> Step:
        """What computes the states after a step, given the two terms of each gate's weighted sum."""
        raise NotImplementedError

    def backward(self, dy: Array, d_states: Array, d_sums: Array) -> Step:
        """What writes a step's `d_sums`, and takes the gradients in `d_states[1:]` back to before it."""
        raise NotImplementedError

    def finish(self, d_sums: Array) -> None:
        """Write the gradients of the cell's own parameters."""


class RecurrentLayer(Layer):
    """The base of layers that read a sequence step by step, and give their hidden state at each.

    At a masked step the state stays, and the output is 0. Gradients stop at a state that was carried in from
    an earlier piece of the sequence. A random activation behaves as it does in prediction.

    The gates lie side by side in the columns of `weight` (features, gates·units), `recurrent_weight` (units,
    gates·units) and `bias`.

    Args:
        units: The size of the hidden state.
        activation: The activation in the formula.
        bias: Whether to add a learnt bias.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Attributes:
        gates: How many weighted sums a step has for each unit.
        state_names: The names of the states that pass from step to step.
    """

    units: Count
    activation: Activation = Tanh()
    _: KW_ONLY
    bias: bool = True

    gates: ClassVar[int] = 1
    state_names: ClassVar[tuple[str, ...]] = ("hidden",)

    def cell(self, states: Array, call: Call) -> Cell:
        """The elementwise part of one pass, which writes each step's `states`."""
        raise NotImplementedError

    def preprocessor(self, input: InputType) -> InputPreProcessor | None:
        return sequencing(input)

    def output_type(self, input: InputType) -> InputType:
        require_sequence(input)
        return resized(input, self.units)

    def parameters(self, input: InputType) -> list[ParameterSpec]:
        size, units, width = feature_count(input), self.units, self.gates * self.units
        specs = [
            ParameterSpec("weight", (size, width), "weight", XavierInit(), size, units),
            ParameterSpec("recurrent_weight", (units, width), "weight", XavierInit(), units, units),
        ]
        return [*specs, ParameterSpec("bias", (width,), "bias")] if self.bias else specs

    def _by_gate(self, columns: Array) -> Array:
        """View (steps, batch, gates·units) as (gates, steps, batch, units)."""
        return columns.reshape(*columns.shape[:2], self.gates, self.units).transpose(2, 0, 1, 3)

    def _start(self, states: Array, call: Call) -> None:
        for name, state in zip(self.state_names, states, strict=True):
            if call.carry is not None and call.carry[name].shape != state.shape:
                raise DataError(
                    f"its carried {name} state has shape {call.carry[name].shape}, not {state.shape}"
                )
            state[...] = 0 if call.carry is None else call.carry[name]

    def forward(self, x: Array, call: Call) -> Array:
        inputs = call.contiguous("inputs", to_time_major(x, call.input_type))
        length, batch, size = inputs.shape
        width = self.gates * self.units
        rows = inputs.reshape(-1, size)
        projected = np.matmul(rows, call.params["weight"], out=call.empty("wide", (len(rows), width)))
        if self.bias:
            projected += call.params["bias"]
        recurrent = call.empty("recurrent", (batch, width))
        states = call.empty("states", (len(self.state_names), length + 1, batch, self.units))
        self._start(states[:, 0], call)
        cell = self.cell(states, call)
        step = cell.forward(
            self._by_gate(projected.reshape(length, batch, width)), self._by_gate(recurrent[None])
        )
        hidden, weight = states[0], call.params["recurrent_weight"]
        skipped = _skipped_rows(call.mask, length)
        with np.errstate(all="ignore"):
            for t, rest in enumerate(skipped):
                hidden[t].dot(weight, recurrent)
                step(t)
                if rest is not None:
                    states[:, t + 1, rest] = states[:, t, rest]
        call.saved = rows, hidden, cell, skipped
        call.next_carry = {
            name: state[-1].copy() for name, state in zip(self.state_names, states, strict=True)
        }
        y = hidden[1:]
        if call.mask is not None:
            y = np.multiply(y, call.mask.T[..., None], out=call.empty("y", y.shape))
        return from_time_major(y, call.input_type)

    def backward(self, gradient: Array, call: Call) -> Array | None:
        rows, hidden, cell, skipped = call.saved
        dy = to_time_major(gradient, call.input_type)
        if call.mask is not None:
            dy = np.multiply(dy, call.mask.T[..., None], out=call.empty("dy", dy.shape))
        dy = call.contiguous("dy", dy)
        length, batch, units = dy.shape
        # The projected inputs are no longer needed, so their buffer takes the gradients.
        dz = call.empty("wide", (len(rows), self.gates * units))
        dz_by_step = dz.reshape(length, batch, -1)
        d_sums = self._by_gate(dz_by_step)
        d_states = call.zeros("state gradients", (len(self.state_names), batch, units))
        step_back = cell.backward(dy, d_states[:, None], d_sums)
        d_hidden, weight = d_states[0], call.params["recurrent_weight"].T
        if length >= _WORTH_TRANSPOSING:
            weight = call.contiguous("transposed weight", weight)
        with np.errstate(all="ignore"):
            for t in reversed(range(length)):
                if (rest := skipped[t]) is not None:
                    passing = d_states[:, rest]
                    d_states[:, rest] = 0
                step_back(t)
                if t:
                    dz_by_step[t].dot(weight, d_hidden)
                if rest is not None:
                    d_states[:, rest] = passing
        cell.finish(d_sums)
        np.matmul(rows.T, dz, out=call.grads["weight"])
        np.matmul(hidden[:-1].reshape(-1, units).T, dz, out=call.grads["recurrent_weight"])
        if self.bias:
            sum_rows(dz, call.grads["bias"])
        if not call.needs_input_gradient:
            return None
        dx = np.matmul(dz, call.params["weight"].T, out=call.empty("dx", rows.shape))
        return from_time_major(dx.reshape(length, batch, -1), call.input_type)


def _skipped_rows(mask: Array | None, length: int) -> list[Array | None]:
    """For each step, the examples in which it is masked, if any."""
    if mask is None:
        return [None] * length
    return [None if real.all() else np.flatnonzero(~real) for real in mask.T]


@lru_cache(maxsize=64)
def _simple_formulas(activation: Activation) -> tuple[Formula, Formula]:
    def forward(from_input: Elementwise, from_hidden: Elementwise) -> Elementwise:
        z = from_input + from_hidden
        return z, activated(activation, z)

    def backward(z: Elementwise, hidden: Elementwise, d_hidden: Elementwise, dy: Elementwise) -> Elementwise:
        return gradient_through(activation, z, hidden, d_hidden + dy)

    return Formula(forward), Formula(backward)


class _SimpleCell(Cell):
    def __init__(self, activation: Activation, states: Array, call: Call) -> None:
        self._forward, self._backward = _simple_formulas(activation)
        self._hidden = states[0, 1:]
        self._sums = call.empty("sums", self._hidden.shape)

    def forward(self, from_input: Array, from_hidden: Array) -> Step:
        return self._forward.by_step(*from_input, *from_hidden, out=(self._sums, self._hidden))

    def backward(self, dy: Array, d_states: Array, d_sums: Array) -> Step:
        return self._backward.by_step(self._sums, self._hidden, *d_states, dy, out=d_sums[0])


@register("confser.SimpleRNN")
class SimpleRNN(RecurrentLayer):
    """The plain recurrent layer, which gives its hidden state h at every step.

        h ← activation(x · weight + h · recurrent_weight + bias)

    At a masked step the state stays, and the output is 0.

    Args:
        units: The size of the hidden state.
        activation: The activation in the formula.
        bias: Whether to add a learnt bias.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.SimpleRNN(1, cs.Identity(), bias=False)], cs.Recurrent(1)))
        >>> params = {"layer0/weight": np.ones((1, 1)), "layer0/recurrent_weight": np.ones((1, 1))}
        >>> net.forward(params, np.array([[[1, 2, 3]]])).outputs[0].tolist()
        [[[1.0, 3.0, 6.0]]]
    """

    def cell(self, states: Array, call: Call) -> Cell:
        return _SimpleCell(self.activation, states, call)
