"""Batch, layer and local response normalization."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated

import numpy as np
from marshmallow.validate import Range

from confser.nn.core.call import Array, Call, Sample
from confser.nn.core.layer import Layer, ParameterSpec
from confser.nn.core.shapes import broadcast_mask, feature_count, other_axes, per_feature, unflattening
from confser.nn.core.sums import summed
from confser.nn.functions.initializers import ConstantInit
from confser.optim.engine import Elementwise, Formula
from confser.optim.scalars import Count
from confser.preprocessors import InputPreProcessor, InputType
from confser.serial import register

__all__ = ["BatchNorm", "LayerNorm", "LocalResponseNorm"]


_difference = Formula(np.subtract)
_product = Formula(np.multiply)
_affine = Formula(lambda x, factor, shift: x * factor + shift)


@Formula
def _through_moments(gradient: Elementwise, centered: Elementwise, *numbers: Elementwise) -> Elementwise:
    slope, mean, factor, *real = numbers
    correction = centered * slope + mean
    return (gradient - (correction * real[0] if real else correction)) * factor


class Standardized:
    """(x − mean) / √(variance + epsilon) over some axes, and the gradient through all of that.

    Only positions where `real` is 1 count towards the moments. Given `moments` are constants.
    """

    def __init__(
        self,
        x: Array,
        axes: tuple[int, ...],
        epsilon: float,
        call: Call,
        real: Array | None = None,
        moments: tuple[Array, Array] | None = None,
    ) -> None:
        self._axes, self._call = axes, call
        self._real = [] if real is None else [real]
        self._constant = moments is not None
        self.count = (
            math.prod(x.shape[axis] for axis in axes) if real is None else int(np.count_nonzero(real))
        )
        self.mean = summed(axes, x, real) / self.count if moments is None else moments[0]
        counted = self._centered = _difference(x, self.mean, out=call.empty_like("centered", x))
        if real is not None:
            counted = _product(self._centered, real, out=call.empty_like("counted", x))
        self.variance = summed(axes, counted, self._centered) / self.count if moments is None else moments[1]
        std = np.sqrt(self.variance + epsilon)
        # Without an epsilon, a constant row (padding, for one) must give zeros, not NaN.
        self._inverse_std = np.divide(1, std, out=np.zeros_like(std), where=std != 0)

    def values(self) -> Array:
        return _product(
            self._centered, self._inverse_std, out=self._call.empty_like("standardized", self._centered)
        )

    def transformed(self, gain: Array, shift: Array) -> Array:
        """values·gain + shift in one pass, for a gain that is constant along the axes."""
        y = self._call.empty_like("y", self._centered)
        return _affine(self._centered, self._inverse_std * gain, shift, out=y)

    def sums(self, gradient: Array) -> tuple[Array, Array]:
        """Over the axes: that of the gradient, and that of its product with the values."""
        return summed(self._axes, gradient), summed(self._axes, gradient, self._centered) * self._inverse_std

    def backward(
        self, gradient: Array, sums: tuple[Array, Array] | None = None, gain: Array | None = None
    ) -> Array:
        """The gradient of x, given that of the values or, with a `gain`, that of `transformed`."""
        dx = self._call.empty_like("standardized gradient", self._centered)
        factor = self._inverse_std if gain is None else self._inverse_std * gain
        if self._constant:
            return _product(gradient, factor, out=dx)
        total, along_values = sums or self.sums(gradient)
        slope = along_values / self.count * self._inverse_std
        return _through_moments(
            gradient, self._centered, slope, total / self.count, factor, *self._real, out=dx
        )


class Normalization(Layer):
    """Standardizes; then, if `affine`, multiplies each feature or channel by `gain` and adds `shift`."""

    _: KW_ONLY
    epsilon: Annotated[float, Range(min=0)] = 1e-5
    affine: bool = True

    def parameters(self, input: InputType) -> list[ParameterSpec]:
        shape = (feature_count(input),)
        gain = ParameterSpec("gain", shape, "gain", ConstantInit(1.0))
        return [gain, ParameterSpec("shift", shape, "shift")] if self.affine else []


@register("confser.BatchNorm")
class BatchNorm(Normalization):
    """Standardizes each feature or channel over the batch and all unmasked positions.

        (x − mean) / √(variance + epsilon) · gain + shift

    Training uses the batch's own mean and variance. Prediction uses the parameters `mean` and `variance`,
    which training moves:

        running ← decay · running + (1 − decay) · batch

    Every variance is that of the population. torch keeps a running sample variance instead.

    Args:
        epsilon: What is added to the variance.
        affine: Whether each feature or channel has a learnt `gain` and `shift`.
        decay: How much of the running statistics each batch keeps. It is 1 minus torch's `momentum`.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.BatchNorm(epsilon=0, decay=0.5)], cs.FeedForward(1)))
        >>> params = net.initial_parameters(np.random.default_rng(0))
        >>> trace = net.forward(params, np.array([[1], [5]]), training=True)
        >>> trace.outputs[0].tolist(), trace.statistics["layer0/mean"].tolist()
        ([[-1.0], [1.0]], [1.5])
    """

    _: KW_ONLY
    decay: Annotated[float, Range(min=0, max=1)] = 0.9

    def preprocessor(self, input: InputType) -> InputPreProcessor | None:
        return unflattening(input)

    def parameters(self, input: InputType) -> list[ParameterSpec]:
        shape = (feature_count(input),)
        return [
            *super().parameters(input),
            ParameterSpec("mean", shape, "statistic"),
            ParameterSpec("variance", shape, "statistic", ConstantInit(1.0)),
        ]

    def forward(self, x: Array, call: Call) -> Array:
        standardized = call.saved = self._standardize(x, call)
        if not self.affine:
            return standardized.values()
        return standardized.transformed(per_feature("gain", call), per_feature("shift", call))

    def backward(self, gradient: Array, call: Call) -> Array | None:
        standardized: Standardized = call.saved
        sums, gain = None, None
        if self.affine:
            sums, gain = standardized.sums(gradient), per_feature("gain", call)
            call.grads["shift"][...], call.grads["gain"][...] = sums[0].ravel(), sums[1].ravel()
        return standardized.backward(gradient, sums, gain) if call.needs_input_gradient else None

    def _standardize(self, x: Array, call: Call) -> Standardized:
        axes = other_axes(call.input_type)
        if not call.training or (call.mask is not None and not call.mask.any()):
            running = per_feature("mean", call), per_feature("variance", call)
            return Standardized(x, axes, self.epsilon, call, moments=running)
        real = None
        if call.mask is not None:
            positions = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
            real = np.broadcast_to(broadcast_mask(call.mask, call.input_type).astype(x.dtype), positions)
        batch = Standardized(x, axes, self.epsilon, call, real)
        call.statistics = {
            name: self.decay * call.params[name] + (1 - self.decay) * values.ravel()
            for name, values in (("mean", batch.mean), ("variance", batch.variance))
        }
        call.sample = Sample(batch.count, batch.mean.ravel())
        return batch

    def between_parts(self, samples: Sequence[Sample]) -> dict[str, Array]:
        sizes, means = [sample.size for sample in samples], np.array([s.mean for s in samples], np.float64)
        spread = np.average(np.square(means - np.average(means, 0, sizes)), 0, sizes)
        return {"variance": (1 - self.decay) * spread}


@register("confser.LayerNorm")
class LayerNorm(Normalization):
    """Standardizes over the features or channels, at each step or position of each example.

        (x − mean) / √(variance + epsilon) · gain + shift

    Args:
        epsilon: What is added to the variance.
        affine: Whether each feature or channel has a learnt `gain` and `shift`.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.LayerNorm(epsilon=0, affine=False)], cs.FeedForward(2)))
        >>> net.forward({}, np.array([[1, 5]])).outputs[0].tolist()
        [[-1.0, 1.0]]
    """

    def forward(self, x: Array, call: Call) -> Array:
        standardized = Standardized(x, (call.input_type.feature_axis,), self.epsilon, call)
        values = standardized.values()
        call.saved = standardized, values
        if not self.affine:
            return values
        return _affine(
            values, per_feature("gain", call), per_feature("shift", call), out=call.empty_like("y", x)
        )

    def backward(self, gradient: Array, call: Call) -> Array | None:
        standardized, values = call.saved
        if self.affine:
            axes = other_axes(call.input_type)
            call.grads["shift"][...] = summed(axes, gradient).ravel()
            call.grads["gain"][...] = summed(axes, gradient, values).ravel()
            gradient = _product(gradient, per_feature("gain", call), out=call.empty_like("product", values))
        return standardized.backward(gradient) if call.needs_input_gradient else None


def _sum_neighbours(x: Array, axis: int, before: int, after: int) -> Array:
    total = x.copy(order="K")
    source, target = np.moveaxis(x, axis, 0), np.moveaxis(total, axis, 0)
    for distance in range(1, min(before + 1, len(source))):
        target[distance:] += source[:-distance]
    for distance in range(1, min(after + 1, len(source))):
        target[:-distance] += source[distance:]
    return total


@register("confser.LocalResponseNorm")
class LocalResponseNorm(Layer):
    """Damps each value by the size of its neighbouring channels (Krizhevsky et al., 2012).

        x / (k + alpha · Σx²)^beta

    Args:
        size: How many channels are summed, with the value's own in the middle.
        alpha: The weight of the sum. torch divides its alpha by `size`, but this one is used as it is.
        beta: The exponent.
        k: What is added to the sum.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.LocalResponseNorm(alpha=1, beta=1, k=3)], cs.FeedForward(2)))
        >>> net.forward({}, np.array([[1, 2]])).outputs[0].tolist()
        [[0.125, 0.25]]
    """

    size: Count = 5
    _: KW_ONLY
    alpha: Annotated[float, Range(min=0)] = 1e-4
    beta: float = 0.75
    k: Annotated[float, Range(min=0, min_inclusive=False)] = 2.0

    def preprocessor(self, input: InputType) -> InputPreProcessor | None:
        return unflattening(input)

    def forward(self, x: Array, call: Call) -> Array:
        squares = _sum_neighbours(x * x, call.input_type.feature_axis, self.size // 2, (self.size - 1) // 2)
        base = self.k + self.alpha * squares
        factor = base**-self.beta
        call.saved = x, base, factor
        y: Array = x * factor
        return y

    def backward(self, gradient: Array, call: Call) -> Array:
        x, base, factor = call.saved
        direct = gradient * factor
        axis = call.input_type.feature_axis
        through_sums = _sum_neighbours(direct * x / base, axis, (self.size - 1) // 2, self.size // 2)
        dx: Array = direct - 2 * self.alpha * self.beta * x * through_sums
        return dx
