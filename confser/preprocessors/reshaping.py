"""Preprocessors that rearrange each example on its own. Values are read in row-major order."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY

from confser.errors import ConfigError, DataError
from confser.optim.scalars import Count
from confser.preprocessors.base import InputPreProcessor
from confser.preprocessors.input_types import (
    InputType,
    PartialShape,
    lay_out,
    shape_fits,
    type_of_shape,
)
from confser.preprocessors.workspace import Array, Shape, Workspace, reshaped
from confser.serial import register


def _count(shape: PartialShape) -> int | None:
    known = [size for size in shape if size is not None]
    return math.prod(known) if len(known) == len(shape) else None


def _completed(target: PartialShape, count: int | None) -> PartialShape | None:
    """`target` with its one unknown size chosen so that it holds `count` values. None if it cannot."""
    if count is None:
        return target
    known = math.prod(size for size in target if size is not None)
    missing, remainder = divmod(count, known)
    if remainder or (missing != 1 and None not in target):
        return None
    return tuple(missing if size is None else size for size in target)


class _Reshaper(InputPreProcessor):
    """Gives each example another shape and keeps the order of its values."""

    _: KW_ONLY
    channels_last: bool = False

    def _example_shape(self, shape: PartialShape) -> PartialShape | None:
        """What an example of this shape becomes, or None if it does not fit."""
        raise NotImplementedError

    def pre_process(self, x: Array, batch_size: int, workspace: Workspace | None = None) -> Array:
        example = self._example_shape(x.shape[1:])
        if example is None:
            raise DataError(f"{self!r} cannot take a batch of shape {x.shape}")
        return reshaped(x, (len(x), *(size or 0 for size in example)), workspace, "output")

    def backprop(
        self, gradient: Array, input_shape: Shape, batch_size: int, workspace: Workspace | None = None
    ) -> Array:
        return reshaped(gradient, input_shape, workspace, "gradient")

    def output_type(self, input_type: InputType) -> InputType:
        example = self._example_shape(input_type.shape)
        if example is None:
            raise ConfigError(f"{self!r} cannot take {input_type!r}, whose shape is {input_type.shape}")
        return type_of_shape(example, self.channels_last)


class _Grid(_Reshaper):
    """A reshaper with an image or a volume on one side."""

    @property
    def _grid(self) -> PartialShape:
        raise NotImplementedError


class _Image(_Grid):
    channels: Count | None = None
    height: Count | None = None
    width: Count | None = None

    @property
    def _grid(self) -> PartialShape:
        return lay_out(self.channels, (self.height, self.width), self.channels_last)


class _Volume(_Grid):
    channels: Count | None = None
    depth: Count | None = None
    height: Count | None = None
    width: Count | None = None

    @property
    def _grid(self) -> PartialShape:
        return lay_out(self.channels, (self.depth, self.height, self.width), self.channels_last)


class _Flatten(_Grid):
    def _example_shape(self, shape: PartialShape) -> PartialShape | None:
        if len(shape) == 1:
            return shape
        if not shape_fits(shape, self._grid):
            return None
        return (_count(tuple(size or own for size, own in zip(shape, self._grid, strict=True))),)

    def convert_mask(self, mask: Array, batch_size: int) -> Array:
        if mask.ndim <= 2:
            return mask
        channels = mask.shape[-1 if self.channels_last else 1]
        if math.prod(mask.shape[1:]) != channels:
            raise DataError(f"{self!r} takes a mask per example or channel, not one of shape {mask.shape}")
        return mask.reshape(len(mask), channels)


class _Unflatten(_Grid):
    def validate(self) -> None:
        if self._grid.count(None) > 1:
            raise ConfigError(f"{type(self).__name__} can infer one size only; give it the others")

    def _example_shape(self, shape: PartialShape) -> PartialShape | None:
        # An input that is a grid already must be this one: anything else would scramble its pixels.
        if len(shape) == len(self._grid) and not shape_fits(shape, self._grid):
            return None
        return _completed(self._grid, _count(shape))


@register("confser.CnnToFeedForward")
class CnnToFeedForward(_Image, _Flatten):
    """Flattens images into vectors, in row-major order.

    The sizes are optional, and those that you give are checked. A batch of vectors passes unchanged.

    Args:
        channels: The number of channels.
        height: The height.
        width: The width.
        channels_last: Whether the channels are the last axis, rather than the first after the batch.

    Examples:
        >>> cs.CnnToFeedForward().pre_process(np.zeros((2, 3, 4, 5)), batch_size=2).shape
        (2, 60)
    """


@register("confser.Cnn3DToFeedForward")
class Cnn3DToFeedForward(_Volume, _Flatten):
    """Flattens volumes into vectors, in row-major order.

    The sizes are optional, and those that you give are checked. A batch of vectors passes unchanged.

    Args:
        channels: The number of channels.
        depth: The depth.
        height: The height.
        width: The width.
        channels_last: Whether the channels are the last axis, rather than the first after the batch.

    Examples:
        >>> cs.Cnn3DToFeedForward().pre_process(np.zeros((2, 1, 3, 4, 5)), batch_size=2).shape
        (2, 60)
    """


@register("confser.FeedForwardToCnn")
class FeedForwardToCnn(_Image, _Unflatten):
    """Reads vectors as images, in row-major order.

    One size may be left out, and is then inferred.

    Args:
        channels: The number of channels.
        height: The height.
        width: The width.
        channels_last: Whether the channels are the last axis, rather than the first after the batch.

    Examples:
        >>> cs.FeedForwardToCnn(height=4, width=5).pre_process(np.zeros((2, 60)), batch_size=2).shape
        (2, 3, 4, 5)
    """


@register("confser.FeedForwardToCnn3D")
class FeedForwardToCnn3D(_Volume, _Unflatten):
    """Reads vectors as volumes, in row-major order.

    One size may be left out, and is then inferred.

    Args:
        channels: The number of channels.
        depth: The depth.
        height: The height.
        width: The width.
        channels_last: Whether the channels are the last axis, rather than the first after the batch.

    Examples:
        >>> cs.FeedForwardToCnn3D(1, 3, 4).pre_process(np.zeros((2, 60)), batch_size=2).shape
        (2, 1, 3, 4, 5)
    """


@register("confser.Reshape")
class Reshape(_Reshaper):
    """Gives each example another shape, and keeps the row-major order of its values.

    Args:
        shape: The shape without the batch axis, in which one size may be -1. One to four axes make a vector,
            a sequence, an image or a volume.
        channels_last: Whether the result has its features on the last axis, rather than the first.

    Examples:
        >>> cs.Reshape([3, -1]).pre_process(np.zeros((2, 12)), batch_size=2).shape
        (2, 3, 4)
    """

    shape: Sequence[int]

    def validate(self) -> None:
        unknown = [size for size in self.shape if size < 1]
        if not 1 <= len(self.shape) <= 4 or unknown not in ([], [-1]):
            raise ConfigError(f"shape: {self.shape} is not 1 to 4 positive sizes, of which one may be -1")

    def _example_shape(self, shape: PartialShape) -> PartialShape | None:
        return _completed(tuple(None if size == -1 else size for size in self.shape), _count(shape))


@register("confser.Permute")
class Permute(InputPreProcessor):
    """Reorders the axes of each example.

    Args:
        axes: The input's axes in their new order. They count from 1, since the batch axis stays first.
        channels_last: Whether the result has its features on the last axis. By default it does if the input
            does.

    Examples:
        >>> cs.Permute([2, 3, 1]).pre_process(np.zeros((2, 3, 4, 5)), batch_size=2).shape
        (2, 4, 5, 3)
    """

    axes: Sequence[int]
    _: KW_ONLY
    channels_last: bool | None = None

    def validate(self) -> None:
        if sorted(self.axes) != list(range(1, len(self.axes) + 1)):
            raise ConfigError(f"axes: {self.axes} must hold each number from 1 to {len(self.axes)} once")

    def pre_process(self, x: Array, batch_size: int, workspace: Workspace | None = None) -> Array:
        if x.ndim != len(self.axes) + 1:
            raise DataError(f"{self!r} cannot take a batch of shape {x.shape}")
        return x.transpose(0, *self.axes)

    def backprop(
        self, gradient: Array, input_shape: Shape, batch_size: int, workspace: Workspace | None = None
    ) -> Array:
        order = (0, *self.axes)
        return gradient.transpose([order.index(axis) for axis in range(len(order))])

    def output_type(self, input_type: InputType) -> InputType:
        shape = input_type.shape
        if len(shape) != len(self.axes):
            raise ConfigError(f"{self!r} cannot take {input_type!r}, whose shape is {shape}")
        channels_last = input_type.feature_axis != 1 if self.channels_last is None else self.channels_last
        return type_of_shape([shape[axis - 1] for axis in self.axes], channels_last)
