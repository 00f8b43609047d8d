"""Reading and changing input types, and the memory layouts that layers work in."""

from collections.abc import Sequence
from typing import Annotated, TypeAlias

import numpy as np
from marshmallow.validate import Range

from confser.errors import ConfigError
from confser.nn.core.call import Array, Call
from confser.optim.scalars import Count
from confser.preprocessors import (
    Cnn3DToFeedForward,
    CnnToFeedForward,
    CnnToRnn,
    Convolutional,
    Convolutional3D,
    ConvolutionalFlat,
    FeedForwardToCnn,
    FeedForwardToRnn,
    InputPreProcessor,
    InputType,
    Recurrent,
)
from confser.preprocessors.input_types import lay_out, type_of_shape

Sizes: TypeAlias = Count | Sequence[Count]
"""One number for all spatial axes, or one for each."""
Margins: TypeAlias = Annotated[int, Range(min=0)] | Sequence[Annotated[int, Range(min=0)]]


def type_in_words(input: InputType) -> str:
    shape = ", ".join("any" if size is None else str(size) for size in input.shape)
    return f"{type(input).__name__} (batch, {shape})"


def feature_count(input: InputType) -> int:
    count = input.shape[input.feature_axis - 1]
    if count is None:
        raise ConfigError("its number of features is not known; give the input's sizes")
    return count


def spatial_axes(input: InputType) -> tuple[int, ...]:
    """The axes of time or space, counting the batch axis as 0."""
    return tuple(axis for axis in range(1, len(input.shape) + 1) if axis != input.feature_axis)


def other_axes(input: InputType) -> tuple[int, ...]:
    """All but that of the features."""
    return (0, *spatial_axes(input))


def per_feature(name: str, call: Call) -> Array:
    """A parameter with one value for each feature, shaped to broadcast against the input."""
    shape = [1] * (len(call.input_type.shape) + 1)
    shape[call.input_type.feature_axis] = -1
    return call.params[name].reshape(shape)


def spatial_sizes(input: InputType) -> tuple[int | None, ...]:
    axes = spatial_axes(input)
    if not axes:
        raise ConfigError("it needs a sequence, an image or a volume, of shape (batch, channels, sizes...)")
    return tuple(input.shape[axis - 1] for axis in axes)


def sizes_of(x: Array, input: InputType) -> tuple[int, ...]:
    return tuple(x.shape[axis] for axis in spatial_axes(input))


def resized(
    input: InputType, features: int | None = None, sizes: Sequence[int | None] | None = None
) -> InputType:
    """A type of the same layout with another number of features, or other spatial sizes."""
    features = feature_count(input) if features is None else features
    if sizes is None:
        sizes = spatial_sizes(input) if spatial_axes(input) else ()
    channels_last = input.feature_axis != 1
    return type_of_shape(lay_out(features, tuple(sizes), channels_last), channels_last)


def require_sequence(input: InputType) -> None:
    if not isinstance(input, Recurrent):
        raise ConfigError("it needs a Recurrent input, of shape (batch, features, steps)")


def flattening(input: InputType) -> InputPreProcessor | None:
    """The preprocessor that makes vectors of images or volumes."""
    if isinstance(input, Convolutional):
        return CnnToFeedForward(channels_last=input.channels_last)
    if isinstance(input, Convolutional3D):
        return Cnn3DToFeedForward(channels_last=input.channels_last)
    return None


def sequencing(input: InputType) -> InputPreProcessor | None:
    """The preprocessor that gathers rows, each one step of one example, into sequences."""
    if isinstance(input, Convolutional):
        return CnnToRnn(image_channels_last=input.channels_last)
    return None if spatial_axes(input) else FeedForwardToRnn()


def unflattening(input: InputType) -> InputPreProcessor | None:
    """The preprocessor that gives flattened images their shape back."""
    if isinstance(input, ConvolutionalFlat):
        return FeedForwardToCnn(input.channels, input.height, input.width, channels_last=input.channels_last)
    return None


def per_axis(field: str, sizes: Sizes, rank: int) -> tuple[int, ...]:
    if isinstance(sizes, int):
        return (sizes,) * rank
    if len(sizes) != rank:
        raise ConfigError(f"{field} {tuple(sizes)} is for {len(sizes)} spatial axes, not {rank}")
    return tuple(sizes)


def broadcast_mask(mask: Array, input: InputType) -> Array:
    """The mask, shaped so that it broadcasts against an array of this type."""
    if isinstance(input, Recurrent):
        return np.expand_dims(mask, input.feature_axis)
    return mask.reshape(-1, *(1,) * len(input.shape))


def masked(x: Array, mask: Array | None, input: InputType, fill: float = 0) -> Array:
    return x if mask is None else np.where(broadcast_mask(mask, input), x, x.dtype.type(fill))


def real_range(mask: Array) -> tuple[Array, Array]:
    """For each row, its first real step and the one after its last."""
    return mask.argmax(axis=1, keepdims=True), mask.shape[1] - mask[:, ::-1].argmax(axis=1, keepdims=True)


def to_time_major(x: Array, input: InputType) -> Array:
    """View a sequence as (steps, batch, features), in which each step is one matrix."""
    return x.transpose(2, 0, 1) if input.feature_axis == 1 else x.transpose(1, 0, 2)


def from_time_major(time_major: Array, input: InputType) -> Array:
    return time_major.transpose(1, 2, 0) if input.feature_axis == 1 else time_major.transpose(1, 0, 2)


def to_planes(x: Array, input: InputType) -> Array:
    """View an array as (channels, sizes..., batch).

    With the batch innermost in memory, any window of the planes consists of long contiguous runs.
    """
    return x.transpose(input.feature_axis, *spatial_axes(input), 0)


def from_planes(planes: Array, input: InputType) -> Array:
    last = planes.ndim - 1
    order = range(last) if input.feature_axis == 1 else (*range(1, last), 0)
    return planes.transpose(last, *order)
