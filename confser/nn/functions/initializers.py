"""Initializers draw a parameter's first values."""

import math
from typing import Annotated, Literal

import numpy as np
from marshmallow.validate import Range
from threadpoolctl import threadpool_limits

from confser.errors import ConfigError
from confser.preprocessors.workspace import Array, Shape
from confser.serial import Config, register

__all__ = [
    "BinomialInit",
    "ConstantInit",
    "HeInit",
    "IdentityInit",
    "Initializer",
    "LeCunInit",
    "LogNormalInit",
    "NormalInit",
    "OrthogonalInit",
    "TruncatedNormalInit",
    "UniformInit",
    "VarianceScalingInit",
    "XavierInit",
]

Positive = Annotated[float, Range(min=0, min_inclusive=False)]
Distribution = Literal["normal", "truncated_normal", "uniform"]
Fan = Literal["in", "out", "average"]


class Initializer(Config):
    """A way to draw a parameter."""

    def sample(self, shape: Shape, fan_in: float, fan_out: float, rng: np.random.Generator) -> Array:
        """A new float64 array, with all its randomness from `rng`.

        `fan_in` counts the inputs that feed one output, and `fan_out` the outputs that one input feeds.
        """
        raise NotImplementedError


def _truncated_normal(shape: Shape, rng: np.random.Generator) -> Array:
    values = rng.standard_normal(math.prod(shape))
    outside = np.flatnonzero(np.abs(values) > 2)
    while outside.size:
        values[outside] = rng.standard_normal(outside.size)
        outside = outside[np.abs(values[outside]) > 2]
    return values.reshape(shape)


@register("confser.ConstantInit")
class ConstantInit(Initializer):
    """The same value everywhere."""

    value: float = 0.0

    def sample(self, shape: Shape, fan_in: float, fan_out: float, rng: np.random.Generator) -> Array:
        return np.full(shape, self.value, np.float64)


@register("confser.UniformInit")
class UniformInit(Initializer):
    """Uniform from `low` to `high`."""

    low: float = -0.07
    high: float = 0.07

    def validate(self) -> None:
        if self.low > self.high:
            raise ConfigError(f"low: {self.low} is above high, {self.high}")

    def sample(self, shape: Shape, fan_in: float, fan_out: float, rng: np.random.Generator) -> Array:
        return rng.uniform(self.low, self.high, shape)


class _Gaussian(Initializer):
    std: Annotated[float, Range(min=0)] = 0.01
    mean: float = 0.0


@register("confser.NormalInit")
class NormalInit(_Gaussian):
    """A normal distribution."""

    def sample(self, shape: Shape, fan_in: float, fan_out: float, rng: np.random.Generator) -> Array:
        return rng.normal(self.mean, self.std, shape)


@register("confser.TruncatedNormalInit")
class TruncatedNormalInit(_Gaussian):
    """A normal distribution, drawn again wherever it falls more than `2·std` from the mean."""

    def sample(self, shape: Shape, fan_in: float, fan_out: float, rng: np.random.Generator) -> Array:
        return self.mean + self.std * _truncated_normal(shape, rng)


@register("confser.LogNormalInit")
class LogNormalInit(_Gaussian):
    """Values whose logarithms are normal with this `std` and `mean`."""

    def sample(self, shape: Shape, fan_in: float, fan_out: float, rng: np.random.Generator) -> Array:
        return rng.lognormal(self.mean, self.std, shape)


@register("confser.BinomialInit")
class BinomialInit(Initializer):
    """The number of successes in `trials` tries."""

    trials: Annotated[int, Range(min=1)] = 1
    probability: Annotated[float, Range(min=0, max=1)] = 0.5

    def sample(self, shape: Shape, fan_in: float, fan_out: float, rng: np.random.Generator) -> Array:
        return rng.binomial(self.trials, self.probability, shape).astype(np.float64)


@register("confser.VarianceScalingInit")
class VarianceScalingInit(Initializer):
    """Mean 0 and variance `scale / fan`. A truncated normal has that variance before it is cut at 2σ."""

    distribution: Distribution = "normal"
    scale: Positive = 1.0
    fan: Fan = "in"

    def sample(self, shape: Shape, fan_in: float, fan_out: float, rng: np.random.Generator) -> Array:
        fan = {"in": fan_in, "out": fan_out, "average": (fan_in + fan_out) / 2}[self.fan]
        std = math.sqrt(self.scale / fan)
        if self.distribution == "uniform":
            return rng.uniform(-math.sqrt(3) * std, math.sqrt(3) * std, shape)
        if self.distribution == "truncated_normal":
            return std * _truncated_normal(shape, rng)
        return rng.normal(0, std, shape)


@register("confser.HeInit")
class HeInit(VarianceScalingInit):
    """Variance `2 / fan_in`, which suits ReLU."""

    scale: Positive = 2.0


@register("confser.XavierInit")
class XavierInit(VarianceScalingInit):
    """Variance `2 / (fan_in + fan_out)`, which suits tanh. Also known as Glorot's."""

    distribution: Distribution = "uniform"
    fan: Fan = "average"


@register("confser.LeCunInit")
class LeCunInit(VarianceScalingInit):
    """Variance `1 / fan_in`, which suits SELU."""


@register("confser.OrthogonalInit")
class OrthogonalInit(Initializer):
    """`gain` times a random matrix with orthonormal rows or columns, whichever are fewer.

    A convolution kernel counts as a matrix with one row per filter.
    """

    gain: float = 1.0

    def sample(self, shape: Shape, fan_in: float, fan_out: float, rng: np.random.Generator) -> Array:
        rows, columns = shape[0], math.prod(shape[1:])
        # The number of BLAS threads would change the last bits, and a seed should give one result.
        with threadpool_limits(1, user_api="blas"):
            q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
        # QR's sign convention would bias the result.
        q *= self.gain * np.sign(np.diagonal(r))
        return (q if rows >= columns else q.T).reshape(shape)


@register("confser.IdentityInit")
class IdentityInit(Initializer):
    """`gain` times the identity matrix, or the kernel that copies each channel."""

    gain: float = 1.0

    def sample(self, shape: Shape, fan_in: float, fan_out: float, rng: np.random.Generator) -> Array:
        if len(shape) < 2 or shape[0] != shape[1] or any(size % 2 == 0 for size in shape[2:]):
            raise ConfigError(
                f"IdentityInit needs as many inputs as outputs and odd kernel sizes, not the shape {shape}"
            )
        kernel = np.zeros(shape[2:])
        kernel.flat[kernel.size // 2] = self.gain
        return np.multiply.outer(np.eye(shape[0]), kernel)
