"""Layers that multiply each value by a learnt number."""

from collections.abc import Sequence
from dataclasses import KW_ONLY

import numpy as np

from confser.errors import ConfigError, DataError
from confser.nn.core.call import Array, Call
from confser.nn.core.layer import Layer, ParameterSpec
from confser.nn.core.shapes import feature_count, other_axes, per_feature
from confser.nn.functions.activations import Activation, Identity
from confser.nn.functions.initializers import ConstantInit
from confser.optim.scalars import Count
from confser.preprocessors import InputType
from confser.serial import register

__all__ = ["ElementWiseAffine", "PReLU"]


def _spreads_over(shape: Sequence[int], sizes: Sequence[int | None]) -> bool:
    pairs = zip(shape, sizes, strict=False)
    return len(shape) == len(sizes) and all(size is None or own in (1, size) for own, size in pairs)


@register("confser.PReLU")
class PReLU(Layer):
    """A leaky ReLU whose `slope` below 0 is learnt (He et al., 2015).

    Args:
        shape: That of the slopes: the shape of one example, with 1 for each axis along which the slope is the
            same. By default each feature or channel has one.
        initial_slope: Their first value.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.PReLU()], cs.FeedForward(2)))
        >>> params = {"layer0/slope": np.array([0.25, 0.25])}
        >>> net.forward(params, np.array([[-4, 4]])).outputs[0].tolist()
        [[-1.0, 4.0]]
    """

    shape: Sequence[Count] | None = None
    initial_slope: float = 0.25

    def output_type(self, input: InputType) -> InputType:
        if self.shape is not None and not _spreads_over(self.shape, input.shape):
            raise ConfigError(f"its slopes have shape {self.shape}")
        return input

    def parameters(self, input: InputType) -> list[ParameterSpec]:
        axes = range(1, len(input.shape) + 1)
        shape = self.shape or [feature_count(input) if axis == input.feature_axis else 1 for axis in axes]
        return [ParameterSpec("slope", tuple(shape), "gain", ConstantInit(self.initial_slope))]

    def forward(self, x: Array, call: Call) -> Array:
        slope = call.params["slope"]
        if not _spreads_over(slope.shape, x.shape[1:]):
            raise DataError(f"slopes of shape {slope.shape} do not fit examples of shape {x.shape[1:]}")
        call.saved = x
        return np.where(x < 0, x * slope, x)

    def backward(self, gradient: Array, call: Call) -> Array:
        x, slope = call.saved, call.params["slope"]
        axes = (0, *(axis for axis, size in enumerate(slope.shape, 1) if size == 1))
        call.grads["slope"][...] = (gradient * np.minimum(x, 0)).sum(axes).reshape(slope.shape)
        return np.where(x < 0, gradient * slope, gradient)


@register("confser.ElementWiseAffine")
class ElementWiseAffine(Layer):
    """Gives each feature or channel a learnt gain and bias of its own.

        activation(x · gain + bias)

    Args:
        activation: What is applied to the result.
        bias: Whether to add a learnt bias.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.ElementWiseAffine()], cs.FeedForward(2)))
        >>> params = {"layer0/gain": np.array([2, 3]), "layer0/bias": np.array([0, 1])}
        >>> net.forward(params, np.array([[5, 5]])).outputs[0].tolist()
        [[10.0, 16.0]]
    """

    activation: Activation = Identity()
    _: KW_ONLY
    bias: bool = True

    def parameters(self, input: InputType) -> list[ParameterSpec]:
        shape = (feature_count(input),)
        gain = ParameterSpec("gain", shape, "gain", ConstantInit(1.0))
        return [gain, ParameterSpec("bias", shape, "bias")] if self.bias else [gain]

    def forward(self, x: Array, call: Call) -> Array:
        call.saved = x
        z = x * per_feature("gain", call)
        if self.bias:
            z += per_feature("bias", call)
        return call.activate(self.activation, z, call.input_type.feature_axis)

    def backward(self, gradient: Array, call: Call) -> Array:
        dz, axes = call.activation_gradient(gradient), other_axes(call.input_type)
        np.add.reduce(dz * call.saved, axis=axes, out=call.grads["gain"])
        if self.bias:
            np.add.reduce(dz, axis=axes, out=call.grads["bias"])
        dx: Array = dz * per_feature("gain", call)
        return dx
