"""The kind and shape of one example, from which a network infers the size of every layer."""

from collections.abc import Sequence
from typing import Annotated

from marshmallow.validate import Range

from confser.errors import ConfigError
from confser.serial import Config, register

Size = Annotated[int, Range(min=1)]
# None stands for a size that is unknown until data comes.
PartialShape = tuple[int | None, ...]


class InputType(Config):
    """What one example looks like."""

    @property
    def shape(self) -> PartialShape:
        """The shape without the batch axis."""
        raise NotImplementedError

    @property
    def feature_axis(self) -> int:
        """The axis of a batch along which features or channels run."""
        return 1


@register("confser.FeedForward")
class FeedForward(InputType):
    """A vector. A batch is (N, size)."""

    size: Size

    @property
    def shape(self) -> PartialShape:
        return (self.size,)


@register("confser.Recurrent")
class Recurrent(InputType):
    """A sequence. A batch is (N, size, steps), or (N, steps, size) with `channels_last`."""

    size: Size
    steps: Size | None = None
    channels_last: bool = False

    @property
    def shape(self) -> PartialShape:
        return lay_out(self.size, (self.steps,), self.channels_last)

    @property
    def feature_axis(self) -> int:
        return 2 if self.channels_last else 1


@register("confser.Convolutional")
class Convolutional(InputType):
    """An image. A batch is (N, C, H, W), or (N, H, W, C) with `channels_last`."""

    channels: Size
    height: Size | None = None
    width: Size | None = None
    channels_last: bool = False

    @property
    def shape(self) -> PartialShape:
        return lay_out(self.channels, (self.height, self.width), self.channels_last)

    @property
    def feature_axis(self) -> int:
        return 3 if self.channels_last else 1


@register("confser.ConvolutionalFlat")
class ConvolutionalFlat(InputType):
    """An image that comes flattened. A batch is (N, C·H·W)."""

    channels: Size
    height: Size
    width: Size
    channels_last: bool = False

    @property
    def size(self) -> int:
        return self.channels * self.height * self.width

    @property
    def shape(self) -> PartialShape:
        return (self.size,)


@register("confser.Convolutional3D")
class Convolutional3D(InputType):
    """A volume. A batch is (N, C, D, H, W), or (N, D, H, W, C) with `channels_last`."""

    channels: Size
    depth: Size | None = None
    height: Size | None = None
    width: Size | None = None
    channels_last: bool = False

    @property
    def shape(self) -> PartialShape:
        return lay_out(self.channels, (self.depth, self.height, self.width), self.channels_last)

    @property
    def feature_axis(self) -> int:
        return 4 if self.channels_last else 1


def lay_out(channels: int | None, extents: PartialShape, channels_last: bool) -> PartialShape:
    return (*extents, channels) if channels_last else (channels, *extents)


def shape_fits(shape: Sequence[int | None], pattern: Sequence[int | None]) -> bool:
    """Whether the ranks are equal, and so is every size that both sides know."""
    if len(shape) != len(pattern):
        return False
    return all(a is None or b is None or a == b for a, b in zip(shape, pattern, strict=True))


def type_of_shape(shape: Sequence[int | None], channels_last: bool = False) -> InputType:
    """The vector, sequence, image or volume that has this shape, given without the batch axis."""
    if not 1 <= len(shape) <= 4:
        raise ConfigError(f"an example has 1 to 4 axes, but the shape {tuple(shape)} has {len(shape)}")
    channels, extents = (shape[-1], shape[:-1]) if channels_last else (shape[0], shape[1:])
    if channels is None:
        raise ConfigError(
            f"the number of features in the shape {tuple(shape)} is unknown; give the input type its sizes"
        )
    if len(extents) == 0:
        return FeedForward(channels)
    if len(extents) == 1:
        return Recurrent(channels, extents[0], channels_last)
    if len(extents) == 2:
        return Convolutional(channels, extents[0], extents[1], channels_last)
    return Convolutional3D(channels, extents[0], extents[1], extents[2], channels_last)
