"""Reading a sequence backward or in both directions, and turning sequences into vectors and back."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Literal

import numpy as np

from confser.errors import ConfigError
from confser.nn.core.call import Array, Call, without_prefix
from confser.nn.core.layer import Layer, ParameterSpec, Vertex
from confser.nn.core.shapes import (
    feature_count,
    from_time_major,
    require_sequence,
    resized,
    spatial_axes,
    to_time_major,
)
from confser.nn.layers.recurrent import RecurrentLayer
from confser.nn.layers.vertices import ElementWise, Merge
from confser.preprocessors import FeedForward, InputPreProcessor, InputType
from confser.serial import register

__all__ = ["Bidirectional", "LastTimeStep", "RepeatSteps", "ReverseSteps"]

_FORWARD, _BACKWARD = "forward_", "backward_"
_JOINS: dict[str, Vertex] = {
    "concatenate": Merge(),
    "sum": ElementWise("sum"),
    "average": ElementWise("average"),
    "product": ElementWise("product"),
}


def _reversed(x: Array, input: InputType) -> Array:
    return from_time_major(to_time_major(x, input)[::-1], input)


@register("confser.Bidirectional")
class Bidirectional(Layer):
    """Runs a recurrent layer both forward and backward in time, and joins the two outputs.

    Each direction has its own parameters, whose names start with "forward_" and "backward_". Only the forward
    direction carries its state to the next piece of a sequence.

    Args:
        layer: The recurrent layer, without a `name` or `training` of its own.
        mode: How the outputs are joined.
        last_step: Whether to give one vector, joined from what each direction gives once it has read the
            whole sequence.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.Bidirectional(cs.LSTM(8))], cs.Recurrent(3, steps=10)))
        >>> net.output_types[0].shape, net.parameters[0].name
        ((16, 10), 'layer0/forward_weight')
    """

    layer: RecurrentLayer
    mode: Literal["concatenate", "sum", "average", "product"] = "concatenate"
    _: KW_ONLY
    last_step: bool = False

    def validate(self) -> None:
        if self.layer.name is not None or self.layer.training is not None:
            raise ConfigError("give name and training to the Bidirectional, not to the layer inside it")

    def preprocessor(self, input: InputType) -> InputPreProcessor | None:
        return self.layer.preprocessor(input)

    def output_type(self, input: InputType) -> InputType:
        joined = _JOINS[self.mode].combined_type([self.layer.output_type(input)] * 2)
        return _LAST.output_type(joined) if self.last_step else joined

    def parameters(self, input: InputType) -> list[ParameterSpec]:
        specs = self.layer.parameters(input)
        return [spec._replace(name=prefix + spec.name) for prefix in (_FORWARD, _BACKWARD) for spec in specs]

    def output_mask(self, mask: Array, call: Call) -> Array | None:
        return None if self.last_step else mask

    def forward(self, x: Array, call: Call) -> Array:
        input = call.input_type
        ahead, back, join = call.inner(_FORWARD), call.inner(_BACKWARD), call.inner("join")
        ahead.carry, ahead.mask = call.carry, call.mask
        back.mask = None if call.mask is None else call.mask[:, ::-1]
        y_ahead, y_back = self.layer.forward(x, ahead), self.layer.forward(_reversed(x, input), back)
        call.next_carry = ahead.next_carry
        ends = (call.inner("forward end"), call.inner("backward end")) if self.last_step else ()
        if ends:
            ends[0].mask, ends[1].mask, join.input_type = ahead.mask, back.mask, FeedForward(self.layer.units)
            y_ahead, y_back = map(_LAST.forward, (y_ahead, y_back), ends)
        else:
            y_back = _reversed(y_back, input)
        call.saved = ahead, back, join, ends
        return _JOINS[self.mode].combine((y_ahead, y_back), join)

    def backward(self, gradient: Array, call: Call) -> Array | None:
        ahead, back, join, ends = call.saved
        ahead.grads, back.grads = without_prefix(call.grads, _FORWARD), without_prefix(call.grads, _BACKWARD)
        dy_ahead, dy_back = _JOINS[self.mode].distribute(gradient, join)
        assert dy_ahead is not None and dy_back is not None
        if ends:
            dy_ahead, dy_back = map(_LAST.backward, (dy_ahead, dy_back), ends)
        else:
            dy_back = _reversed(dy_back, call.input_type)
        dx_ahead, dx_back = self.layer.backward(dy_ahead, ahead), self.layer.backward(dy_back, back)
        if dx_ahead is None or dx_back is None:
            return None
        dx: Array = dx_ahead + _reversed(dx_back, call.input_type)
        return dx


@register("confser.LastTimeStep")
class LastTimeStep(Layer):
    """Takes the last unmasked step of each sequence, which gives (batch, features).

    An example with no such step gives 0.

    Args:
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.LastTimeStep()], cs.Recurrent(1)))
        >>> net.forward({}, np.array([[[5, 6, 7]]]), masks=np.array([[1, 1, 0]])).outputs[0].tolist()
        [[6.0]]
    """

    def output_type(self, input: InputType) -> InputType:
        require_sequence(input)
        return FeedForward(feature_count(input))

    def output_mask(self, mask: Array, call: Call) -> None:
        return None

    def forward(self, x: Array, call: Call) -> Array:
        time_major = to_time_major(x, call.input_type)
        mask = np.ones((len(x), 1), np.bool_) if call.mask is None else call.mask
        rows = np.flatnonzero(mask.any(axis=1))
        last = len(time_major) - 1 - mask[rows, ::-1].argmax(axis=1)
        call.saved = time_major.shape, last, rows
        y = call.zeros("y", time_major.shape[1:])
        y[rows] = time_major[last, rows]
        return y

    def backward(self, gradient: Array, call: Call) -> Array:
        shape, last, rows = call.saved
        dx = call.zeros("dx", shape)
        dx[last, rows] = gradient[rows]
        return from_time_major(dx, call.input_type)


_LAST = LastTimeStep()


@register("confser.ReverseSteps")
class ReverseSteps(Layer):
    """Reverses the order of each sequence's real steps. Masked steps stay where they are.

    Args:
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.ReverseSteps()], cs.Recurrent(1)))
        >>> net.forward({}, np.array([[[5, 6, 0]]]), masks=np.array([[1, 1, 0]])).outputs[0].tolist()
        [[[6.0, 5.0, 0.0]]]
    """

    def output_type(self, input: InputType) -> InputType:
        require_sequence(input)
        return input

    def forward(self, x: Array, call: Call) -> Array:
        if call.mask is None:
            return _reversed(x, call.input_type)
        time_major = to_time_major(x, call.input_type)
        rows, real = np.nonzero(call.mask)
        from_the_end = np.nonzero(call.mask[:, ::-1])[1]
        y = time_major.copy()
        y[real, rows] = time_major[-1 - from_the_end, rows]
        return from_time_major(y, call.input_type)

    def backward(self, gradient: Array, call: Call) -> Array:
        return self.forward(gradient, call)


@register("confser.RepeatSteps")
class RepeatSteps(Vertex):
    """Repeats its first input, a vector, at every step of its second, a sequence.

    The result has the layout and the mask of that sequence.

    Args:
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> inputs = [cs.Input("a", cs.FeedForward(2)), cs.Input("b", cs.Recurrent(1))]
        >>> net = cs.Network(cs.Graph(inputs, [cs.Node("both", cs.RepeatSteps(), ["a", "b"])], ["both"]))
        >>> net.forward({}, [np.array([[1, 2]]), np.zeros((1, 1, 3))]).outputs[0].tolist()
        [[[1.0, 1.0, 1.0], [2.0, 2.0, 2.0]]]
    """

    def combined_type(self, inputs: Sequence[InputType]) -> InputType:
        if len(inputs) != 2 or spatial_axes(inputs[0]):
            raise ConfigError("it takes vectors, and then the sequence that says how often to repeat them")
        require_sequence(inputs[1])
        return resized(inputs[1], feature_count(inputs[0]))

    def combine(self, inputs: Sequence[Array], call: Call) -> Array:
        vectors, sequence = inputs
        length = call.saved = len(to_time_major(sequence, call.input_types[1]))
        return from_time_major(np.repeat(vectors[None], length, axis=0), call.input_types[1])

    def distribute(self, gradient: Array, call: Call) -> Sequence[Array | None]:
        return to_time_major(gradient, call.input_types[1]).sum(axis=0), None

    def output_mask(self, mask: Array, call: Call) -> Array:
        return np.broadcast_to(mask, (len(mask), call.saved))
