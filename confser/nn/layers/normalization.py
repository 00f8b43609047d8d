"""Batch, layer and local response normalization."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated

import numpy as np
from marshmallow.validate import Range

from confser.nn.core.call import Array, Call, Sample
from confser.nn.core.layer import Count, Layer, ParameterSpec
from confser.nn.core.shapes import broadcast_mask, feature_count, other_axes, per_feature, unflattening
from confser.nn.functions.initializers import ConstantInit
from confser.preprocessors import InputPreProcessor, InputType
from confser.serial import register

__all__ = ["BatchNorm", "LayerNorm", "LocalResponseNorm"]


class Standardized:
    """(x − mean) / √(variance + epsilon) over some axes, and the gradient through all of that.

    Only positions where `real` is true count towards the moments. Given `moments` are constants.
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
        self._axes = axes
        self._real = real
        self._constant = moments is not None
        self.count = math.prod(x.shape[axis] for axis in axes) if real is None else int(real.sum())
        self._scratch = call.empty_like("scratch", x)
        self.mean = self._average(x) if moments is None else moments[0]
        self.values = np.subtract(x, self.mean, out=call.empty_like("standardized", x))
        if moments is None:
            self.variance = self._average(np.square(self.values, out=self._scratch))
        else:
            self.variance = moments[1]
        std = np.sqrt(self.variance + epsilon)
        # Without an epsilon, a constant row (padding, for one) must give zeros, not NaN.
        self._inverse_std = np.divide(1, std, out=np.zeros_like(std), where=std != 0)
        self.values *= self._inverse_std

    def _average(self, x: Array) -> Array:
        counted = x if self._real is None else np.multiply(x, self._real, out=self._scratch)
        average: Array = counted.sum(axis=self._axes, keepdims=True) / self.count
        return average

    def backward(self, gradient: Array, call: Call) -> Array:
        dx = call.empty_like("standardized gradient", self.values)
        if not self._constant:
            along_values = np.multiply(gradient, self.values, out=dx).sum(axis=self._axes, keepdims=True)
            np.multiply(self.values, along_values / self.count, out=dx)
            dx += gradient.sum(axis=self._axes, keepdims=True) / self.count
            if self._real is not None:
                dx *= self._real
            gradient = np.subtract(gradient, dx, out=dx)
        np.multiply(gradient, self._inverse_std, out=dx)
        return dx


class Normalization(Layer):
    """Standardizes; then, if `affine`, multiplies each feature or channel by `gain` and adds `shift`."""

    _: KW_ONLY
    epsilon: Annotated[float, Range(min=0)] = 1e-5
    affine: bool = True

    def standardize(self, x: Array, call: Call) -> Standardized:
        raise NotImplementedError

    def parameters(self, input: InputType) -> list[ParameterSpec]:
        shape = (feature_count(input),)
        gain = ParameterSpec("gain", shape, "gain", ConstantInit(1.0))
        return [gain, ParameterSpec("shift", shape, "shift")] if self.affine else []

    def forward(self, x: Array, call: Call) -> Array:
        standardized = call.saved = self.standardize(x, call)
        y: Array = standardized.values
        if self.affine:
            y = np.multiply(y, per_feature("gain", call), out=call.empty_like("y", x))
            y += per_feature("shift", call)
        return y

    def backward(self, gradient: Array, call: Call) -> Array | None:
        standardized: Standardized = call.saved
        if self.affine:
            axes = other_axes(call.input_type)
            product = call.empty_like("product", standardized.values)
            gradient.sum(axis=axes, out=call.grads["shift"])
            np.multiply(gradient, standardized.values, out=product).sum(axis=axes, out=call.grads["gain"])
            gradient = np.multiply(gradient, per_feature("gain", call), out=product)
        return standardized.backward(gradient, call) if call.needs_input_gradient else None


@register("confser.BatchNorm")
class BatchNorm(Normalization):
    """Standardizes each feature or channel over the batch and all unmasked positions.

    Prediction uses the running `mean` and `variance`: running ← decay·running + (1 − decay)·batch.
    Every variance is that of the population; torch keeps a running sample variance instead.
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

    def standardize(self, x: Array, call: Call) -> Standardized:
        axes = other_axes(call.input_type)
        if not call.training or (call.mask is not None and not call.mask.any()):
            running = per_feature("mean", call), per_feature("variance", call)
            return Standardized(x, axes, self.epsilon, call, moments=running)
        real = None
        if call.mask is not None:
            positions = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
            real = np.broadcast_to(broadcast_mask(call.mask, call.input_type), positions)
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
    """Standardizes over the features or channels, at each step or position of each example."""

    def standardize(self, x: Array, call: Call) -> Standardized:
        return Standardized(x, (call.input_type.feature_axis,), self.epsilon, call)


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
    """x / (k + alpha·Σx²)^beta, summed over `size` neighbouring channels (Krizhevsky et al., 2012).

    torch divides its alpha by `size`; this one is used as it is.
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
