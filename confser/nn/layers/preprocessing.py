"""Preprocessors as nodes of a network."""

import numpy as np

from confser.errors import DataError
from confser.nn.core.call import Array, Call
from confser.nn.core.layer import Layer
from confser.nn.core.shapes import sizes_of
from confser.preprocessors import InputPreProcessor, InputType, MaskState, Recurrent
from confser.serial import register

__all__ = ["Preprocessing"]


@register("confser.Preprocessing")
class Preprocessing(Layer):
    """Runs a preprocessor as a layer, so that it can have a name in a `Sequential`.

    Args:
        step: The preprocessor.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> fold = cs.Preprocessing(cs.Reshape([2, 3]), name="fold")
        >>> net = cs.Network(cs.Sequential([fold], cs.FeedForward(6)))
        >>> net.forward({}, np.zeros((1, 6))).values["fold"].shape
        (1, 2, 3)
    """

    step: InputPreProcessor

    casts_input = False

    def output_type(self, input: InputType) -> InputType:
        return self.step.output_type(input)

    def forward(self, x: Array, call: Call) -> Array:
        y = self.step.pre_process(x, call.batch_size, call.workspace.scope(call.name))
        call.saved = x.shape, y
        return y

    def backward(self, gradient: Array, call: Call) -> Array:
        return self.step.backprop(gradient, call.saved[0], call.batch_size, call.workspace.scope(call.name))

    def output_mask(self, mask: Array, call: Call) -> Array | None:
        converted, _ = self.step.feed_forward_mask(mask, MaskState.ACTIVE, call.batch_size)
        if converted is None:
            return None
        y, output_type = call.saved[1], self.output_type(call.input_type)
        length = sizes_of(y, output_type)[0] if isinstance(output_type, Recurrent) else 1
        if converted.size == len(y):
            return np.broadcast_to(converted.reshape(-1, 1), (len(y), length))
        if not isinstance(output_type, Recurrent):
            return None  # The steps have become features or positions, which have no mask.
        if converted.shape != (len(y), length):
            raise DataError(f"the mask of shape {mask.shape} does not fit its output, of {length} steps")
        return converted
