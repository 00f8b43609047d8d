"""Layers that change the sizes of a sequence, an image or a volume."""

import numpy as np

from confser.errors import ConfigError, DataError
from confser.nn.core.call import Array, Call
from confser.nn.core.layer import Layer
from confser.nn.core.shapes import (
    Margins,
    Sizes,
    from_planes,
    masked,
    per_axis,
    real_range,
    resized,
    spatial_sizes,
    to_planes,
    unflattening,
)
from confser.preprocessors import InputPreProcessor, InputType, Recurrent
from confser.serial import register

__all__ = ["Cropping", "Upsampling", "ZeroPadding"]


class Bordering(Layer):
    """Works on `before` cells at the start of each axis, and on `after` (by default as many) at its end."""

    before: Margins
    after: Margins | None = None

    def preprocessor(self, input: InputType) -> InputPreProcessor | None:
        return unflattening(input)

    def _margins(self, input: InputType) -> list[tuple[int, int]]:
        rank = len(spatial_sizes(input))
        after = self.before if self.after is None else self.after
        return list(zip(per_axis("before", self.before, rank), per_axis("after", after, rank), strict=True))

    def _sizes(self, input: InputType, sign: int) -> list[int | None]:
        axes = zip(spatial_sizes(input), self._margins(input), strict=True)
        return [None if size is None else size + sign * sum(margins) for size, margins in axes]

    def _pad(self, x: Array, call: Call) -> Array:
        input = call.input_type
        planes = to_planes(x, input)
        axes = zip(planes.shape[1:-1], self._margins(input), strict=True)
        shape = (len(planes), *(size + sum(margins) for size, margins in axes), len(x))
        padded = from_planes(call.zeros("padded", shape), input)
        self._crop(padded, call)[...] = x
        return padded

    def _crop(self, x: Array, call: Call) -> Array:
        interior = (slice(before, -after or None) for before, after in self._margins(call.input_type))
        return from_planes(to_planes(x, call.input_type)[:, *interior], call.input_type)


@register("confser.ZeroPadding")
class ZeroPadding(Bordering):
    """Adds zeros around a sequence, an image or a volume.

    In a masked sequence they go around the real steps.

    Args:
        before: How many cells at the start: one number, or one for each spatial axis.
        after: How many at the end. By default as many.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.ZeroPadding(1, 2)], cs.Recurrent(1)))
        >>> net.forward({}, np.array([[[5, 6]]])).outputs[0].tolist()
        [[[0.0, 5.0, 6.0, 0.0, 0.0]]]
    """

    def output_type(self, input: InputType) -> InputType:
        return resized(input, sizes=self._sizes(input, 1))

    def output_mask(self, mask: Array, call: Call) -> Array:
        if not isinstance(call.input_type, Recurrent):
            return mask
        ((before, after),) = self._margins(call.input_type)
        start, stop = real_range(mask)
        times = np.arange(before + mask.shape[1] + after) - before
        added = ((start - before <= times) & (times < start)) | ((stop <= times) & (times < stop + after))
        real: Array = np.pad(mask, [(0, 0), (before, after)]) | (added & mask.any(axis=1, keepdims=True))
        return real

    def forward(self, x: Array, call: Call) -> Array:
        return self._pad(masked(x, call.mask, call.input_type), call)

    def backward(self, gradient: Array, call: Call) -> Array:
        return masked(self._crop(gradient, call), call.mask, call.input_type)


@register("confser.Cropping")
class Cropping(Bordering):
    """Cuts cells off the edges of a sequence, an image or a volume.

    In a masked sequence they come off the real steps.

    Args:
        before: How many cells at the start: one number, or one for each spatial axis.
        after: How many at the end. By default as many.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.Cropping(1)], cs.Recurrent(1)))
        >>> net.forward({}, np.array([[[5, 6, 7, 8]]])).outputs[0].tolist()
        [[[6.0, 7.0]]]
    """

    def output_type(self, input: InputType) -> InputType:
        sizes = self._sizes(input, -1)
        if any(size is not None and size < 1 for size in sizes):
            raise ConfigError(f"cropping {self._margins(input)} leaves nothing")
        return resized(input, sizes=sizes)

    def output_mask(self, mask: Array, call: Call) -> Array:
        if not isinstance(call.input_type, Recurrent):
            return mask
        ((before, after),) = self._margins(call.input_type)
        start, stop = real_range(mask)
        times = np.arange(before, mask.shape[1] - after)
        real: Array = mask[:, times] & (start + before <= times) & (times < stop - after)
        return real

    def forward(self, x: Array, call: Call) -> Array:
        y = self._crop(x, call)
        if not y.size:
            raise DataError(f"cropping {self._margins(call.input_type)} leaves nothing of shape {x.shape}")
        return y

    def backward(self, gradient: Array, call: Call) -> Array:
        return self._pad(gradient, call)


@register("confser.Upsampling")
class Upsampling(Layer):
    """Enlarges a sequence, an image or a volume by repeating each cell.

    Args:
        factor: How many times: one number, or one for each spatial axis.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.Upsampling(2)], cs.Recurrent(1)))
        >>> net.forward({}, np.array([[[5, 6]]])).outputs[0].tolist()
        [[[5.0, 5.0, 6.0, 6.0]]]
    """

    factor: Sizes = 2

    def _factors(self, input: InputType) -> tuple[int, ...]:
        return per_axis("factor", self.factor, len(spatial_sizes(input)))

    def preprocessor(self, input: InputType) -> InputPreProcessor | None:
        return unflattening(input)

    def output_type(self, input: InputType) -> InputType:
        axes = zip(spatial_sizes(input), self._factors(input), strict=True)
        return resized(input, sizes=[None if size is None else size * factor for size, factor in axes])

    def output_mask(self, mask: Array, call: Call) -> Array:
        if not isinstance(call.input_type, Recurrent):
            return mask
        return mask.repeat(self._factors(call.input_type)[0], axis=1)

    def forward(self, x: Array, call: Call) -> Array:
        planes = to_planes(x, call.input_type)
        axes = list(zip(planes.shape[1:-1], self._factors(call.input_type), strict=True))
        # Each axis is followed by one that counts the repeats.
        repeated = call.empty("y", (len(planes), *(size for axis in axes for size in axis), len(x)))
        repeats = tuple(range(2, repeated.ndim - 1, 2))
        repeated[...] = np.expand_dims(planes, repeats)
        call.saved = repeated.shape, repeats
        y = repeated.reshape(len(planes), *(size * factor for size, factor in axes), len(x))
        return from_planes(y, call.input_type)

    def backward(self, gradient: Array, call: Call) -> Array:
        shape, repeats = call.saved
        planes = call.contiguous("gradient", to_planes(gradient, call.input_type))
        return from_planes(planes.reshape(shape).sum(axis=repeats), call.input_type)
