"""Layers that act on each example's, or each time step's, features."""

from dataclasses import KW_ONLY
from typing import Annotated

import numpy as np
from marshmallow.validate import Range

from confser.errors import ConfigError, DataError
from confser.nn.core.call import Array, Call
from confser.nn.core.layer import Layer, ParameterSpec, weight_spec
from confser.nn.core.shapes import feature_count, flattening, from_time_major, resized, to_time_major
from confser.nn.core.sums import sum_rows
from confser.nn.functions.activations import Activation, Identity
from confser.nn.functions.initializers import ConstantInit, NormalInit
from confser.nn.layers.normalization import Standardized
from confser.optim.scalars import Count
from confser.preprocessors import FeedForward, InputPreProcessor, InputType, Recurrent
from confser.serial import register

__all__ = ["ActivationLayer", "Dense", "Embedding"]


def steps_as_rows(key: str, x: Array, call: Call) -> Array:
    """A matrix with one row for each example, or for each step of each example."""
    if x.ndim == 2:
        return x
    time_major = call.contiguous(key, to_time_major(x, call.input_type))
    return time_major.reshape(-1, time_major.shape[-1])


def rows_as_steps(rows: Array, like: Array, call: Call) -> Array:
    if like.ndim == 2:
        return rows
    return from_time_major(rows.reshape(-1, len(like), rows.shape[1]), call.input_type)


@register("confser.Dense")
class Dense(Layer):
    """A fully connected layer.

        activation(x · weight + bias)

    `weight` is (features, units). On a sequence it acts at each step. Images and volumes are flattened first.

    Args:
        units: The number of output features.
        activation: What is applied to the result.
        bias: Whether to add a learnt bias.
        layer_norm: Whether to standardize x · weight over its units and multiply it by a learnt `gain`,
            before the bias is added.
        epsilon: What `layer_norm` adds to the variance.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.Dense(1, cs.ReLU())], cs.FeedForward(2)))
        >>> params = {"layer0/weight": np.array([[1], [-1]]), "layer0/bias": np.array([0.5])}
        >>> net.forward(params, np.array([[5, 1], [1, 5]])).outputs[0].tolist()
        [[4.5], [0.0]]
    """

    units: Count
    activation: Activation = Identity()
    _: KW_ONLY
    bias: bool = True
    layer_norm: bool = False
    epsilon: Annotated[float, Range(min=0)] = 1e-5

    def preprocessor(self, input: InputType) -> InputPreProcessor | None:
        return flattening(input)

    def output_type(self, input: InputType) -> InputType:
        return resized(input, self.units)

    def parameters(self, input: InputType) -> list[ParameterSpec]:
        size = feature_count(input)
        specs = [weight_spec("weight", (size, self.units), size, self.units, self.activation)]
        if self.bias:
            specs.append(ParameterSpec("bias", (self.units,), "bias"))
        if self.layer_norm:
            specs.append(ParameterSpec("gain", (self.units,), "gain", ConstantInit(1.0)))
        return specs

    def forward(self, x: Array, call: Call) -> Array:
        rows = steps_as_rows("rows", x, call)
        z = np.matmul(rows, call.params["weight"], out=call.empty("z", (len(rows), self.units)))
        standardized = values = None
        if self.layer_norm:
            standardized = Standardized(z, (1,), self.epsilon, call)
            values = standardized.values()
            np.multiply(values, call.params["gain"], out=z)
        if self.bias:
            z += call.params["bias"]
        call.saved = rows, standardized, values
        return rows_as_steps(call.activate(self.activation, z), x, call)

    def backward(self, gradient: Array, call: Call) -> Array | None:
        rows, standardized, values = call.saved
        dz = call.activation_gradient(steps_as_rows("gradient rows", gradient, call))
        if self.bias:
            sum_rows(dz, call.grads["bias"])
        if self.layer_norm:
            np.add.reduce(dz * values, axis=0, out=call.grads["gain"])
            dz = standardized.backward(dz * call.params["gain"])
        np.matmul(rows.T, dz, out=call.grads["weight"])
        if not call.needs_input_gradient:
            return None
        dx = np.matmul(dz, call.params["weight"].T, out=call.empty("dx", rows.shape))
        return rows_as_steps(dx, gradient, call)


@register("confser.ActivationLayer")
class ActivationLayer(Layer):
    """Applies an activation on its own.

    Args:
        activation: The activation. Softmax runs over the features or channels.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.ActivationLayer(cs.ReLU())], cs.FeedForward(2)))
        >>> net.forward({}, np.array([[-1, 2]])).outputs[0].tolist()
        [[0.0, 2.0]]
    """

    activation: Activation

    def forward(self, x: Array, call: Call) -> Array:
        return call.activate(self.activation, x, call.input_type.feature_axis, overwrite=False)

    def backward(self, gradient: Array, call: Call) -> Array:
        return call.activation_gradient(gradient)


@register("confser.Embedding")
class Embedding(Layer):
    """Looks up a row of `weight` (vocabulary, units) for each index.

    Its input is `FeedForward(1)` or `Recurrent(1)`, and the data may leave out the axis of size 1. Indices
    are integers, or floats with whole values. One that is out of range raises a `DataError`.

    Args:
        vocabulary: The number of rows.
        units: The number of output features.
        activation: What is applied to the result.
        bias: Whether to add a learnt bias.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.Embedding(3, 2)], cs.FeedForward(1)))
        >>> params = {"layer0/weight": np.array([[1, 2], [3, 4], [5, 6]])}
        >>> net.forward(params, np.array([2, 0])).outputs[0].tolist()
        [[5.0, 6.0], [1.0, 2.0]]
    """

    vocabulary: Count
    units: Count
    activation: Activation = Identity()
    _: KW_ONLY
    bias: bool = False

    casts_input = False

    def output_type(self, input: InputType) -> InputType:
        if not isinstance(input, (FeedForward, Recurrent)) or input.size != 1:
            raise ConfigError("it needs indices, as FeedForward(1) or, for a sequence, as Recurrent(1)")
        return resized(input, self.units)

    def parameters(self, input: InputType) -> list[ParameterSpec]:
        shape = (self.vocabulary, self.units)
        weight = ParameterSpec("weight", shape, "weight", NormalInit(std=1.0), *shape)
        return [weight, ParameterSpec("bias", (self.units,), "bias")] if self.bias else [weight]

    def forward(self, x: Array, call: Call) -> Array:
        given = steps_as_rows("rows", x, call)[:, 0]
        valid = (given >= 0) & (given < self.vocabulary) & (given == np.floor(given))
        if not valid.all():
            raise DataError(f"{given[~valid][0]} is no whole number from 0 to {self.vocabulary - 1}")
        indices = call.saved = given.astype(np.intp)
        z = call.empty("z", (len(indices), self.units))
        # The indices are checked, and the default mode would copy through a buffer.
        np.take(call.params["weight"], indices, axis=0, out=z, mode="clip")
        if self.bias:
            z += call.params["bias"]
        return rows_as_steps(call.activate(self.activation, z), x, call)

    def backward(self, gradient: Array, call: Call) -> None:
        dz = call.activation_gradient(steps_as_rows("gradient rows", gradient, call))
        if self.bias:
            sum_rows(dz, call.grads["bias"])
        # ufunc.at is fast only in one dimension.
        positions = call.saved[:, None] * self.units + np.arange(self.units)
        call.grads["weight"].fill(0)
        np.add.at(call.grads["weight"].reshape(-1), positions.ravel(), dz.ravel())
