"""Layers that add noise in training and pass their input on in prediction."""

import math
from dataclasses import KW_ONLY
from typing import Annotated, TypeAlias

import numpy as np
from marshmallow.validate import Range

from confser.nn.core.call import Array, Call
from confser.nn.core.layer import Layer
from confser.nn.core.shapes import spatial_axes
from confser.nn.functions.activations import SELU_ALPHA, SELU_SCALE
from confser.serial import register

__all__ = ["AlphaDropout", "Dropout", "GaussianDropout", "GaussianNoise"]

Rate: TypeAlias = Annotated[float, Range(min=0, max=1, max_inclusive=False)]

_SELU_FLOOR = -SELU_SCALE * SELU_ALPHA


def draw_kept(rate: float, shape: tuple[int, ...], call: Call) -> Array:
    """False with probability `rate`. Drawn in float32, so that every dtype drops the same values."""
    uniform = call.rng().random(dtype=np.float32, out=call.empty("uniform", shape, np.float32))
    return np.greater_equal(uniform, rate, out=call.empty("kept", shape, np.bool_))


def _draw_normal(std: float, shape: tuple[int, ...], call: Call) -> Array:
    normal = call.rng().standard_normal(dtype=np.float32, out=call.empty("normal", shape, np.float32))
    return np.multiply(normal, std, out=call.empty("noise", shape), dtype=call.dtype)


class Noise(Layer):
    """x·factor + offset, with a random factor or offset."""

    def draw(self, shape: tuple[int, ...], call: Call) -> tuple[Array | None, Array | None]:
        """The factor and the offset, where there is one."""
        raise NotImplementedError

    def forward(self, x: Array, call: Call) -> Array:
        if not call.training:
            return x
        factor, offset = self.draw(x.shape, call)
        call.saved = factor
        y = call.empty_like("y", x)
        if factor is not None:
            x = np.multiply(x, factor, out=y)
        if offset is not None:
            x = np.add(x, offset, out=y)
        return x

    def backward(self, gradient: Array, call: Call) -> Array:
        if call.saved is None:
            return gradient
        dx: Array = np.multiply(gradient, call.saved, out=call.empty_like("dx", gradient))
        return dx


@register("confser.Dropout")
class Dropout(Noise):
    """In training, sets random values to 0 and divides the others by 1 − rate.

    In prediction it passes its input on.

    Args:
        rate: The probability that a value is dropped.
        whole_channels: Whether one draw decides for all steps or positions of a channel.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.Dropout(0.75)], cs.FeedForward(100)))
        >>> x = np.ones((1, 100))
        >>> (y,) = net.forward({}, x, training=True, rng=lambda name: np.random.default_rng(0)).outputs
        >>> np.unique(y).tolist()
        [0.0, 4.0]
    """

    rate: Rate
    _: KW_ONLY
    whole_channels: bool = False

    def draw(self, shape: tuple[int, ...], call: Call) -> tuple[Array, None]:
        if self.whole_channels:
            spatial = spatial_axes(call.input_type)
            shape = tuple(1 if axis in spatial else size for axis, size in enumerate(shape))
        scale = call.dtype.type(1 / (1 - self.rate))
        return np.multiply(draw_kept(self.rate, shape, call), scale, out=call.empty("factor", shape)), None


@register("confser.AlphaDropout")
class AlphaDropout(Noise):
    """Dropout for SELU networks, which keeps a mean of 0 and a variance of 1.

    In training it sets random values to the least that SELU gives, and then scales and shifts all (Klambauer
    et al., 2017). In prediction it passes its input on.

    Args:
        rate: The probability that a value is dropped.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.AlphaDropout(0.2)], cs.FeedForward(100)))
        >>> x = np.random.default_rng(1).standard_normal((100, 100))
        >>> (y,) = net.forward({}, x, training=True, rng=lambda name: np.random.default_rng(0)).outputs
        >>> print(f"{abs(y.mean()):.1f} {y.std():.1f}")
        0.0 1.0
    """

    rate: Rate

    def draw(self, shape: tuple[int, ...], call: Call) -> tuple[Array, Array]:
        scale = 1 / math.sqrt((1 - self.rate) * (1 + self.rate * _SELU_FLOOR**2))
        kept = draw_kept(self.rate, shape, call).astype(call.dtype)
        return kept * scale, (1 - self.rate - kept) * (scale * _SELU_FLOOR)


@register("confser.GaussianDropout")
class GaussianDropout(Noise):
    """In training, multiplies by normal noise with a mean of 1.

    In prediction it passes its input on.

    Args:
        rate: Gives the noise a variance of rate / (1 − rate), which is that of `Dropout` at this rate.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.GaussianDropout(0.2)], cs.FeedForward(100)))
        >>> x = np.ones((100, 100))
        >>> (y,) = net.forward({}, x, training=True, rng=lambda name: np.random.default_rng(0)).outputs
        >>> print(f"{y.mean():.1f} {y.std():.1f}")
        1.0 0.5
    """

    rate: Rate

    def draw(self, shape: tuple[int, ...], call: Call) -> tuple[Array, None]:
        factor = _draw_normal(math.sqrt(self.rate / (1 - self.rate)), shape, call)
        factor += 1
        return factor, None


@register("confser.GaussianNoise")
class GaussianNoise(Noise):
    """In training, adds normal noise with a mean of 0.

    In prediction it passes its input on.

    Args:
        std: The noise's standard deviation.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.GaussianNoise(0.3)], cs.FeedForward(100)))
        >>> x = np.ones((100, 100))
        >>> (y,) = net.forward({}, x, training=True, rng=lambda name: np.random.default_rng(0)).outputs
        >>> print(f"{y.mean():.1f} {y.std():.1f}")
        1.0 0.3
    """

    std: Annotated[float, Range(min=0)]

    def draw(self, shape: tuple[int, ...], call: Call) -> tuple[None, Array]:
        return None, _draw_normal(self.std, shape, call)
