"""Convolutions over sequences, images and volumes. The input's type says which it is."""

import math
from dataclasses import KW_ONLY

import numpy as np

from confser.errors import ConfigError
from confser.nn.core.bands import Banded, suits_bands
from confser.nn.core.call import Array, Call
from confser.nn.core.layer import Layer, ParameterSpec, weight_spec
from confser.nn.core.shapes import (
    Sizes,
    feature_count,
    from_planes,
    masked,
    resized,
    spatial_sizes,
    to_planes,
    unflattening,
)
from confser.nn.core.sums import sum_rows
from confser.nn.core.windows import Padding, Placement, Window, output_sizes, place, window_mask, window_on
from confser.nn.functions.activations import Activation, Identity
from confser.optim.scalars import Count
from confser.preprocessors import InputPreProcessor, InputType
from confser.serial import register

__all__ = ["Convolution", "DepthwiseConvolution", "SeparableConvolution", "TransposedConvolution"]


class Filtering(Layer):
    """activation(filtered input + bias). Subclasses do the filtering, on planes. Kernels are not flipped."""

    _: KW_ONLY
    stride: Sizes = 1
    dilation: Sizes = 1
    padding: Padding = "valid"
    activation: Activation = Identity()
    bias: bool = True

    def window(self, input: InputType) -> Window:
        # Each subclass declares `kernel`, so that it comes in its place among their arguments.
        kernel: Sizes = self.kernel  # type: ignore[attr-defined]
        return window_on(input, kernel, self.stride, self.dilation, self.padding)

    def output_channels(self, channels: int) -> int:
        """How many channels the output has, given those of the input."""
        raise NotImplementedError

    def weights(self, channels: int, kernel: tuple[int, ...]) -> list[ParameterSpec]:
        """The parameters apart from the bias."""
        raise NotImplementedError

    def filter(self, planes: Array, call: Call) -> Array:
        """New, C-contiguous planes. By default `weight` is (filters, channels of a group, kernel...)."""
        placement = place(self.window(call.input_type), planes.shape[1:-1])
        columns = placement.gather("columns", planes, call)
        call.saved = placement, columns
        return _multiply("weight", columns, placement, call)

    def filter_backward(self, gradient: Array, call: Call) -> Array | None:
        """Write the weights' gradients, and return that of the planes if it is needed."""
        placement: Placement = call.saved[0]
        columns = _multiply_backward("weight", call.saved[1], gradient, call, call.needs_input_gradient)
        return None if columns is None else placement.scatter("dx", columns, call)

    def preprocessor(self, input: InputType) -> InputPreProcessor | None:
        return unflattening(input)

    def output_type(self, input: InputType) -> InputType:
        sizes = output_sizes(self.window(input), input)
        return resized(input, self.output_channels(feature_count(input)), sizes)

    def output_mask(self, mask: Array, call: Call) -> Array:
        return window_mask(self.window(call.input_type), mask, call.input_type)

    def parameters(self, input: InputType) -> list[ParameterSpec]:
        channels = feature_count(input)
        specs = self.weights(channels, tuple(axis.kernel for axis in self.window(input)))
        if self.bias:
            specs.append(ParameterSpec("bias", (self.output_channels(channels),), "bias"))
        return specs

    def forward(self, x: Array, call: Call) -> Array:
        input = call.input_type
        z = self.filter(to_planes(masked(x, call.mask, input), input), call)
        if self.bias:
            z += call.params["bias"].reshape(-1, *(1,) * (z.ndim - 1))
        return from_planes(call.activate(self.activation, z, axis=0), input)

    def backward(self, gradient: Array, call: Call) -> Array | None:
        input = call.input_type
        dz = call.activation_gradient(call.contiguous("gradient", to_planes(gradient, input)))
        if self.bias:
            sum_rows(dz.reshape(len(dz), -1).T, call.grads["bias"])
        dx = self.filter_backward(dz, call)
        return None if dx is None else masked(from_planes(dx, input), call.mask, input)


def _kernel_spec(name: str, shape: tuple[int, ...], groups: int, activation: Activation) -> ParameterSpec:
    cells = math.prod(shape[2:])
    return weight_spec(name, shape, shape[1] * cells, shape[0] // groups * cells, activation)


def _by_group(weight: Array, columns: Array) -> tuple[Array, Array]:
    """Both as stacks of matrices, one for each group of channels."""
    groups = len(columns) // weight.shape[1]
    matrices = weight.reshape(groups, len(weight) // groups, -1)
    return matrices, columns.reshape(groups, matrices.shape[2], -1)


def _multiply(name: str, columns: Array, placement: Placement, call: Call) -> Array:
    z = call.empty(f"{name} product", (len(call.params[name]), *placement.output_sizes, columns.shape[-1]))
    weight, stacked = _by_group(call.params[name], columns)
    np.matmul(weight, stacked, out=z.reshape(*weight.shape[:2], -1))
    return z


def _multiply_backward(name: str, columns: Array, gradient: Array, call: Call, further: bool) -> Array | None:
    weight, stacked = _by_group(call.params[name], columns)
    dz = gradient.reshape(*weight.shape[:2], -1)
    np.matmul(dz, stacked.swapaxes(1, 2), out=call.grads[name].reshape(weight.shape))
    if not further:
        return None
    d_columns = call.empty(f"{name} column gradient", columns.shape)
    np.matmul(weight.swapaxes(1, 2), dz, out=d_columns.reshape(stacked.shape))
    return d_columns


@register("confser.Convolution")
class Convolution(Filtering):
    """Slides learnt filters over a sequence, an image or a volume.

    The input's type says which of those it is. `weight` is (filters, channels / groups, kernel...). As in
    torch, kernels are not flipped. Masked steps count as zeros.

    Args:
        filters: The number of output channels.
        kernel: The window's size: one number, or one for each spatial axis.
        stride: How far the window moves at a time.
        dilation: The distance between the window's cells.
        padding: "valid" adds none. "same" adds enough for ⌈size / stride⌉ outputs, with any odd cell at the
            end. "causal" puts it all in front of a sequence. A number adds that many cells on each side.
        activation: What is applied to the result.
        bias: Whether to add a learnt bias.
        groups: Divides the channels and the filters into this many groups, which do not mix.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.Convolution(1, 2, bias=False)], cs.Recurrent(1)))
        >>> params = {"layer0/weight": np.array([[[-1, 1]]])}
        >>> net.forward(params, np.array([[[1, 4, 9]]])).outputs[0].tolist()
        [[[3.0, 5.0]]]
    """

    filters: Count
    kernel: Sizes
    _: KW_ONLY
    groups: Count = 1

    def validate(self) -> None:
        if self.filters % self.groups:
            raise ConfigError(f"{self.filters} filters do not divide into {self.groups} groups")

    def output_channels(self, channels: int) -> int:
        if channels % self.groups:
            raise ConfigError(f"{channels} channels do not divide into {self.groups} groups")
        return self.filters

    def weights(self, channels: int, kernel: tuple[int, ...]) -> list[ParameterSpec]:
        shape = (self.filters, channels // self.groups, *kernel)
        return [_kernel_spec("weight", shape, self.groups, self.activation)]

    def filter(self, planes: Array, call: Call) -> Array:
        window = self.window(call.input_type)
        if self.groups > 1 or not suits_bands(window, planes):
            return super().filter(planes, call)
        banded = call.saved = Banded(planes, call.params["weight"], window, call)
        return banded.output

    def filter_backward(self, gradient: Array, call: Call) -> Array | None:
        if not isinstance(banded := call.saved, Banded):
            return super().filter_backward(gradient, call)
        return banded.backward(gradient, call.grads["weight"], call.needs_input_gradient)


@register("confser.DepthwiseConvolution")
class DepthwiseConvolution(Filtering):
    """A convolution that filters each channel on its own.

    `weight` is (channels · multiplier, 1, kernel...), with the filters of each channel together.

    Args:
        kernel: The window's size: one number, or one for each spatial axis.
        stride: How far the window moves at a time.
        dilation: The distance between the window's cells.
        padding: "valid" adds none. "same" adds enough for ⌈size / stride⌉ outputs, with any odd cell at the
            end. "causal" puts it all in front of a sequence. A number adds that many cells on each side.
        activation: What is applied to the result.
        bias: Whether to add a learnt bias.
        multiplier: How many filters each input channel has.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> model = cs.Sequential([cs.DepthwiseConvolution(3, multiplier=2)], cs.Convolutional(4, 8, 8))
        >>> net = cs.Network(model)
        >>> net.output_types[0].shape
        (8, 6, 6)
        >>> {p.name: p.shape for p in net.parameters}
        {'layer0/weight': (8, 1, 3, 3), 'layer0/bias': (8,)}
    """

    kernel: Sizes
    _: KW_ONLY
    multiplier: Count = 1

    def output_channels(self, channels: int) -> int:
        return channels * self.multiplier

    def weights(self, channels: int, kernel: tuple[int, ...]) -> list[ParameterSpec]:
        return [_kernel_spec("weight", (channels * self.multiplier, 1, *kernel), channels, self.activation)]


@register("confser.SeparableConvolution")
class SeparableConvolution(Filtering):
    """A depthwise convolution, and then one with a kernel of 1 that mixes the channels.

    `weight` is (channels · multiplier, 1, kernel...), and `pointwise_weight` is (filters, channels ·
    multiplier).

    Args:
        filters: The number of output channels.
        kernel: The window's size: one number, or one for each spatial axis.
        stride: How far the window moves at a time.
        dilation: The distance between the window's cells.
        padding: "valid" adds none. "same" adds enough for ⌈size / stride⌉ outputs, with any odd cell at the
            end. "causal" puts it all in front of a sequence. A number adds that many cells on each side.
        activation: What is applied to the result.
        bias: Whether to add a learnt bias.
        multiplier: How many filters each input channel has.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.SeparableConvolution(16, 3)], cs.Convolutional(4, 8, 8)))
        >>> net.output_types[0].shape
        (16, 6, 6)
        >>> {p.name: p.shape for p in net.parameters}
        {'layer0/weight': (4, 1, 3, 3), 'layer0/pointwise_weight': (16, 4), 'layer0/bias': (16,)}
    """

    filters: Count
    kernel: Sizes
    _: KW_ONLY
    multiplier: Count = 1

    def output_channels(self, channels: int) -> int:
        return self.filters

    def weights(self, channels: int, kernel: tuple[int, ...]) -> list[ParameterSpec]:
        middle = channels * self.multiplier
        return [
            _kernel_spec("weight", (middle, 1, *kernel), channels, Identity()),
            _kernel_spec("pointwise_weight", (self.filters, middle), 1, self.activation),
        ]

    def filter(self, planes: Array, call: Call) -> Array:
        middle = super().filter(planes, call)
        call.saved += (middle,)
        return _multiply("pointwise_weight", middle, call.saved[0], call)

    def filter_backward(self, gradient: Array, call: Call) -> Array | None:
        d_middle = _multiply_backward("pointwise_weight", call.saved[2], gradient, call, further=True)
        assert d_middle is not None
        return super().filter_backward(d_middle, call)


@register("confser.TransposedConvolution")
class TransposedConvolution(Filtering):
    """The transpose of a convolution, which enlarges its input.

    `weight` is (channels, filters, kernel...).

    Args:
        filters: The number of output channels.
        kernel: The window's size: one number, or one for each spatial axis.
        stride: How far apart neighbouring inputs land in the output.
        dilation: The distance between the window's cells.
        padding: "valid" keeps the whole output. "same" cuts it to size · stride. A number cuts that many
            cells off each side.
        activation: What is applied to the result.
        bias: Whether to add a learnt bias.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> model = cs.Sequential([cs.TransposedConvolution(1, 2, stride=2, bias=False)], cs.Recurrent(1))
        >>> net = cs.Network(model)
        >>> params = {"layer0/weight": np.array([[[1, 10]]])}
        >>> net.forward(params, np.array([[[1, 2]]])).outputs[0].tolist()
        [[[1.0, 10.0, 2.0, 20.0]]]
    """

    filters: Count
    kernel: Sizes

    def validate(self) -> None:
        if self.padding == "causal":
            raise ConfigError("padding: a transposed convolution has no causal padding")

    def output_channels(self, channels: int) -> int:
        return self.filters

    def output_type(self, input: InputType) -> InputType:
        axes = zip(self.window(input), spatial_sizes(input), strict=True)
        sizes = [None if size is None else axis.transposed_size(size) for axis, size in axes]
        if any(size is not None and size < 1 for size in sizes):
            raise ConfigError(f"padding {self.padding} leaves nothing of the output")
        return resized(input, self.filters, sizes)

    def output_mask(self, mask: Array, call: Call) -> Array:
        return window_mask(self.window(call.input_type), mask, call.input_type, transposed=True)

    def weights(self, channels: int, kernel: tuple[int, ...]) -> list[ParameterSpec]:
        cells = math.prod(kernel)
        shape = (channels, self.filters, *kernel)
        return [weight_spec("weight", shape, channels * cells, self.filters * cells, self.activation)]

    def filter(self, planes: Array, call: Call) -> Array:
        window = self.window(call.input_type)
        sizes = tuple(
            axis.transposed_size(size) for axis, size in zip(window, planes.shape[1:-1], strict=True)
        )
        placement = place(window, sizes)
        x = call.contiguous("x", planes).reshape(len(planes), -1)
        call.saved = placement, x
        columns = call.empty("columns", (self.filters, len(placement.taps), *planes.shape[1:]))
        np.matmul(call.params["weight"].reshape(len(x), -1).T, x, out=columns.reshape(-1, x.shape[1]))
        return placement.scatter("z", columns, call)

    def filter_backward(self, gradient: Array, call: Call) -> Array | None:
        placement, x = call.saved
        columns = placement.gather("columns", gradient, call)
        np.matmul(x, columns.reshape(-1, x.shape[1]).T, out=call.grads["weight"].reshape(len(x), -1))
        return _multiply("weight", columns, placement, call) if call.needs_input_gradient else None
