"""The kind and shape of one example, from which a network infers the size of every layer."""

from collections.abc import Sequence

from confser.errors import ConfigError
from confser.optim.scalars import Count
from confser.serial import Config, register

# None stands for a size that is unknown until data comes.
PartialShape = tuple[int | None, ...]


class InputType(Config):
    """The base of the kinds of example, from which a network infers the size of every layer."""

    @property
    def shape(self) -> PartialShape:
        """The shape without the batch axis. None stands for a size that may vary."""
        raise NotImplementedError

    @property
    def feature_axis(self) -> int:
        """The axis of a batch along which features or channels run."""
        return 1


@register("confser.FeedForward")
class FeedForward(InputType):
    """Each example is a vector. A batch is (N, size).

    Args:
        size: The number of features.

    Examples:
        >>> cs.FeedForward(4).shape
        (4,)
    """

    size: Count

    @property
    def shape(self) -> PartialShape:
        return (self.size,)


@register("confser.Recurrent")
class Recurrent(InputType):
    """Each example is a sequence. A batch is (N, size, steps), or (N, steps, size).

    Args:
        size: The number of features at each step.
        steps: The length, or None if it may vary.
        channels_last: Whether the features come after the steps.

    Examples:
        >>> cs.Recurrent(4).shape, cs.Recurrent(4, 10, channels_last=True).shape
        ((4, None), (10, 4))
    """

    size: Count
    steps: Count | None = None
    channels_last: bool = False

    @property
    def shape(self) -> PartialShape:
        return lay_out(self.size, (self.steps,), self.channels_last)

    @property
    def feature_axis(self) -> int:
        return 2 if self.channels_last else 1


@register("confser.Convolutional")
class Convolutional(InputType):
    """Each example is an image. A batch is (N, C, H, W), or (N, H, W, C).

    Args:
        channels: The number of channels, C.
        height: The height H, or None if it may vary.
        width: The width W, or None if it may vary.
        channels_last: Whether the channels are the last axis, rather than the first after the batch.

    Examples:
        >>> cs.Convolutional(3, 32, 64, channels_last=True).shape
        (32, 64, 3)
    """

    channels: Count
    height: Count | None = None
    width: Count | None = None
    channels_last: bool = False

    @property
    def shape(self) -> PartialShape:
        return lay_out(self.channels, (self.height, self.width), self.channels_last)

    @property
    def feature_axis(self) -> int:
        return 3 if self.channels_last else 1


@register("confser.ConvolutionalFlat")
class ConvolutionalFlat(InputType):
    """Each example is an image that comes flattened. A batch is (N, C·H·W).

    A network gives it its shape back in front of a layer that needs an image. It also takes such images
    unflattened.

    Args:
        channels: The number of channels, C.
        height: The height H.
        width: The width W.
        channels_last: Whether the image was (H, W, C), rather than (C, H, W), before it was flattened.

    Examples:
        >>> cs.ConvolutionalFlat(1, 28, 28).shape
        (784,)
    """

    channels: Count
    height: Count
    width: Count
    channels_last: bool = False

    @property
    def size(self) -> int:
        """The number of values in one image."""
        return self.channels * self.height * self.width

    @property
    def shape(self) -> PartialShape:
        return (self.size,)


@register("confser.Convolutional3D")
class Convolutional3D(InputType):
    """Each example is a volume. A batch is (N, C, D, H, W), or (N, D, H, W, C).

    Args:
        channels: The number of channels, C.
        depth: The depth D, or None if it may vary.
        height: The height H, or None if it may vary.
        width: The width W, or None if it may vary.
        channels_last: Whether the channels are the last axis, rather than the first after the batch.

    Examples:
        >>> cs.Convolutional3D(1, 8, 32, 32).shape
        (1, 8, 32, 32)
    """

    channels: Count
    depth: Count | None = None
    height: Count | None = None
    width: Count | None = None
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
