"""Initializers draw a parameter's first values."""

import math
from typing import Annotated, Literal

import numpy as np
from marshmallow.validate import Range
from threadpoolctl import threadpool_limits

from confser.errors import ConfigError
from confser.optim.scalars import Count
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
    """The base of ways to draw a parameter's first values.

    By default a dense or convolutional weight gets `HeInit` before ReLU and its kin, `LeCunInit` before SELU,
    and otherwise `XavierInit`. To choose another, put an [`Initialize`][confser.training.Initialize] in the
    training config. A subclass defines `sample`.
    """

    def sample(self, shape: Shape, fan_in: float, fan_out: float, rng: np.random.Generator) -> Array:
        """Draw values.

        Args:
            shape: The parameter's shape.
            fan_in: How many inputs feed one output.
            fan_out: How many outputs one input feeds.
            rng: The source of all its randomness.

        Returns:
            A new float64 array.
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
    """Gives every entry the same value.

    Args:
        value: The value.

    Examples:
        >>> cs.ConstantInit(0.5).sample((3,), fan_in=1, fan_out=1, rng=np.random.default_rng(0))
        array([0.5, 0.5, 0.5])
    """

    value: float = 0.0

    def sample(self, shape: Shape, fan_in: float, fan_out: float, rng: np.random.Generator) -> Array:
        return np.full(shape, self.value, np.float64)


@register("confser.UniformInit")
class UniformInit(Initializer):
    """Draws evenly from a range.

    Args:
        low: The start of the range.
        high: Its end.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> values = cs.UniformInit(-1, 3).sample((200, 600), fan_in=200, fan_out=600, rng=rng)
        >>> print(f"{values.min():.2f} {values.max():.2f}")
        -1.00 3.00
    """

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
    """Draws from a normal distribution.

    Args:
        std: The standard deviation of the normal distribution.
        mean: Its mean.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> values = cs.NormalInit(std=0.5, mean=2).sample((200, 600), fan_in=200, fan_out=600, rng=rng)
        >>> print(f"{values.std():.1f} {values.mean():.1f}")
        0.5 2.0
    """

    def sample(self, shape: Shape, fan_in: float, fan_out: float, rng: np.random.Generator) -> Array:
        return rng.normal(self.mean, self.std, shape)


@register("confser.TruncatedNormalInit")
class TruncatedNormalInit(_Gaussian):
    """Draws from a normal distribution, and again wherever a value is over 2·std from the mean.

    Args:
        std: The standard deviation of the normal distribution.
        mean: Its mean.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> values = cs.TruncatedNormalInit(std=0.5).sample((200, 600), fan_in=200, fan_out=600, rng=rng)
        >>> print(f"{values.min():.2f} {values.max():.2f}")
        -1.00 1.00
    """

    def sample(self, shape: Shape, fan_in: float, fan_out: float, rng: np.random.Generator) -> Array:
        return self.mean + self.std * _truncated_normal(shape, rng)


@register("confser.LogNormalInit")
class LogNormalInit(_Gaussian):
    """Draws positive values whose logarithms have a normal distribution.

    Args:
        std: The standard deviation of the normal distribution.
        mean: Its mean.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> values = cs.LogNormalInit(std=0.5).sample((200, 600), fan_in=200, fan_out=600, rng=rng)
        >>> print(f"{np.log(values).std():.1f}")
        0.5
    """

    def sample(self, shape: Shape, fan_in: float, fan_out: float, rng: np.random.Generator) -> Array:
        return rng.lognormal(self.mean, self.std, shape)


@register("confser.BinomialInit")
class BinomialInit(Initializer):
    """Draws the number of successes in some trials.

    Args:
        trials: How many trials there are for each entry.
        probability: That of a success.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> values = cs.BinomialInit(trials=2).sample((200, 600), fan_in=200, fan_out=600, rng=rng)
        >>> np.unique(values).tolist()
        [0.0, 1.0, 2.0]
    """

    trials: Count = 1
    probability: Annotated[float, Range(min=0, max=1)] = 0.5

    def sample(self, shape: Shape, fan_in: float, fan_out: float, rng: np.random.Generator) -> Array:
        return rng.binomial(self.trials, self.probability, shape).astype(np.float64)


@register("confser.VarianceScalingInit")
class VarianceScalingInit(Initializer):
    """Draws values with a mean of 0 and a variance of scale / fan.

    Args:
        distribution: What to draw from. A truncated normal has the variance before it is cut at 2σ.
        scale: The variance times the fan.
        fan: Whether the fan is `fan_in`, `fan_out` or their average.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> values = cs.VarianceScalingInit(scale=4).sample((200, 600), fan_in=200, fan_out=600, rng=rng)
        >>> print(f"{values.var():.3f}")
        0.020
    """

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
    """Draws values with a variance of 2 / fan_in, which suits ReLU.

    Args:
        distribution: What to draw from. A truncated normal has the variance before it is cut at 2σ.
        scale: The variance times the fan.
        fan: Whether the fan is `fan_in`, `fan_out` or their average.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> values = cs.HeInit().sample((200, 600), fan_in=200, fan_out=600, rng=rng)
        >>> print(f"{values.var():.4f}")
        0.0100
    """

    scale: Positive = 2.0


@register("confser.XavierInit")
class XavierInit(VarianceScalingInit):
    """Draws values with a variance of 2 / (fan_in + fan_out), which suits tanh.

    It is also known as Glorot's initializer.

    Args:
        distribution: What to draw from. A truncated normal has the variance before it is cut at 2σ.
        scale: The variance times the fan.
        fan: Whether the fan is `fan_in`, `fan_out` or their average.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> values = cs.XavierInit().sample((200, 600), fan_in=200, fan_out=600, rng=rng)
        >>> print(f"{values.var():.4f}")
        0.0025
    """

    distribution: Distribution = "uniform"
    fan: Fan = "average"


@register("confser.LeCunInit")
class LeCunInit(VarianceScalingInit):
    """Draws values with a variance of 1 / fan_in, which suits SELU.

    Args:
        distribution: What to draw from. A truncated normal has the variance before it is cut at 2σ.
        scale: The variance times the fan.
        fan: Whether the fan is `fan_in`, `fan_out` or their average.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> values = cs.LeCunInit().sample((200, 600), fan_in=200, fan_out=600, rng=rng)
        >>> print(f"{values.var():.4f}")
        0.0050
    """


@register("confser.OrthogonalInit")
class OrthogonalInit(Initializer):
    """Draws a matrix with orthonormal rows or columns, whichever are fewer.

    A convolution's kernel counts as a matrix with one row for each filter.

    Args:
        gain: What the matrix is multiplied by.

    Examples:
        >>> values = cs.OrthogonalInit().sample((2, 5), fan_in=2, fan_out=5, rng=np.random.default_rng(0))
        >>> np.allclose(values @ values.T, np.eye(2))
        True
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
    """Gives the identity matrix, or the kernel that copies each channel.

    The parameter must have as many inputs as outputs, and a kernel must have odd sizes.

    Args:
        gain: What the values are multiplied by.

    Examples:
        >>> cs.IdentityInit().sample((2, 2), fan_in=2, fan_out=2, rng=np.random.default_rng(0)).tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """

    gain: float = 1.0

    def sample(self, shape: Shape, fan_in: float, fan_out: float, rng: np.random.Generator) -> Array:
        if len(shape) < 2 or shape[0] != shape[1] or any(size % 2 == 0 for size in shape[2:]):
            raise ConfigError(
                f"IdentityInit needs as many inputs as outputs and odd kernel sizes, not the shape {shape}"
            )
        kernel = np.zeros(shape[2:])
        kernel.flat[kernel.size // 2] = self.gain
        return np.multiply.outer(np.eye(shape[0]), kernel)
