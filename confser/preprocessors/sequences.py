"""Preprocessors that fold time into rows and back. Row `step·N + example` holds one step of one example."""

from dataclasses import KW_ONLY
from functools import cached_property

from confser.errors import ConfigError, DataError
from confser.optim.scalars import Count
from confser.preprocessors.base import Composable, InputPreProcessor
from confser.preprocessors.input_types import FeedForward, InputType, Recurrent
from confser.preprocessors.reshaping import CnnToFeedForward, FeedForwardToCnn
from confser.preprocessors.workspace import Array, Shape, Workspace, reshaped
from confser.serial import register


class _TimeFolding(InputPreProcessor):
    _: KW_ONLY
    channels_last: bool = False

    def _fold(self, x: Array, workspace: Workspace | None) -> Array:
        if x.ndim != 3:
            raise DataError(f"{self!r} needs a batch of sequences, with 3 axes, not the shape {x.shape}")
        by_step = x.transpose(1, 0, 2) if self.channels_last else x.transpose(2, 0, 1)
        length, examples, size = by_step.shape
        return reshaped(by_step, (length * examples, size), workspace, "rows")

    def _unfold(self, rows: Array, batch_size: int) -> Array:
        if rows.ndim != 2 or batch_size < 1 or len(rows) % batch_size:
            raise DataError(f"{self!r} cannot split the shape {rows.shape} into {batch_size} sequences")
        by_step = rows.reshape(len(rows) // batch_size, batch_size, rows.shape[1])
        return by_step.transpose(1, 0, 2) if self.channels_last else by_step.transpose(1, 2, 0)


@register("confser.RnnToFeedForward")
class RnnToFeedForward(_TimeFolding):
    """Folds time into rows, so that each step of each sequence is one vector.

    With N sequences, a step is at row `step·N + example`. The mask is folded likewise. A batch of vectors
    passes unchanged.

    Args:
        channels_last: Whether the sequences are (N, steps, features), rather than (N, features, steps).

    Examples:
        >>> sequences = np.array([[[1, 2, 3]], [[4, 5, 6]]])
        >>> cs.RnnToFeedForward().pre_process(sequences, batch_size=2).tolist()
        [[1], [4], [2], [5], [3], [6]]
    """

    def pre_process(self, x: Array, batch_size: int, workspace: Workspace | None = None) -> Array:
        return x if x.ndim == 2 else self._fold(x, workspace)

    def backprop(
        self, gradient: Array, input_shape: Shape, batch_size: int, workspace: Workspace | None = None
    ) -> Array:
        return gradient if len(input_shape) == 2 else self._unfold(gradient, input_shape[0])

    def output_type(self, input_type: InputType) -> InputType:
        if isinstance(input_type, FeedForward):
            return input_type
        if not isinstance(input_type, Recurrent) or input_type.channels_last != self.channels_last:
            raise ConfigError(f"{self!r} takes a sequence with the same channels_last, not {input_type!r}")
        return FeedForward(input_type.size)

    def convert_mask(self, mask: Array, batch_size: int) -> Array:
        if mask.ndim > 2:
            raise DataError(f"{self!r} takes a mask of shape (examples, steps), not {mask.shape}")
        return mask.T.reshape(-1, 1)


@register("confser.FeedForwardToRnn")
class FeedForwardToRnn(_TimeFolding):
    """Gathers rows into sequences, which undoes `RnnToFeedForward`.

    Args:
        channels_last: Whether the sequences are (N, steps, features), rather than (N, features, steps).

    Examples:
        >>> rows = np.array([[1], [4], [2], [5], [3], [6]])
        >>> cs.FeedForwardToRnn().pre_process(rows, batch_size=2).tolist()
        [[[1, 2, 3]], [[4, 5, 6]]]
    """

    def pre_process(self, x: Array, batch_size: int, workspace: Workspace | None = None) -> Array:
        return self._unfold(x, batch_size)

    def backprop(
        self, gradient: Array, input_shape: Shape, batch_size: int, workspace: Workspace | None = None
    ) -> Array:
        return self._fold(gradient, workspace)

    def output_type(self, input_type: InputType) -> InputType:
        size, *others = input_type.shape
        if size is None or others:
            raise ConfigError(f"{self!r} takes vectors, not {input_type!r}")
        return Recurrent(size, channels_last=self.channels_last)

    def convert_mask(self, mask: Array, batch_size: int) -> Array:
        if mask.size != len(mask) or len(mask) % batch_size:
            raise DataError(
                f"{self!r} takes a mask with one value per row of {batch_size} sequences, not {mask.shape}"
            )
        return mask.reshape(-1, batch_size).T


class _Frames(InputPreProcessor):
    """Converts between sequences and images, one image per step, by way of vectors.

    `channels_last` is the layout of the sequences, and `image_channels_last` that of the images.
    """

    channels: Count | None = None
    height: Count | None = None
    width: Count | None = None
    _: KW_ONLY
    channels_last: bool = False
    image_channels_last: bool = False

    def _parts(self) -> list[InputPreProcessor]:
        raise NotImplementedError

    @cached_property
    def _chain(self) -> Composable:
        return Composable(self._parts())

    def validate(self) -> None:
        self._parts()

    def pre_process(self, x: Array, batch_size: int, workspace: Workspace | None = None) -> Array:
        return self._chain.pre_process(x, batch_size, workspace)

    def backprop(
        self, gradient: Array, input_shape: Shape, batch_size: int, workspace: Workspace | None = None
    ) -> Array:
        return self._chain.backprop(gradient, input_shape, batch_size, workspace)

    def output_type(self, input_type: InputType) -> InputType:
        return self._chain.output_type(input_type)


@register("confser.RnnToCnn")
class RnnToCnn(_Frames):
    """Reads each step of each sequence as an image.

    With N sequences, a step is image number `step·N + example`. One size may be left out, and is then
    inferred.

    Args:
        channels: The number of channels.
        height: The height.
        width: The width.
        channels_last: Whether the sequences are (N, steps, features), rather than (N, features, steps).
        image_channels_last: Whether the images are (H, W, C), rather than (C, H, W).

    Examples:
        >>> cs.RnnToCnn(1, 3, 4).pre_process(np.zeros((2, 12, 5)), batch_size=2).shape
        (10, 1, 3, 4)
    """

    def _parts(self) -> list[InputPreProcessor]:
        return [
            RnnToFeedForward(channels_last=self.channels_last),
            FeedForwardToCnn(self.channels, self.height, self.width, channels_last=self.image_channels_last),
        ]

    def convert_mask(self, mask: Array, batch_size: int) -> Array:
        return self._chain.preprocessors[0].convert_mask(mask, batch_size).reshape(-1, 1, 1, 1)


@register("confser.CnnToRnn")
class CnnToRnn(_Frames):
    """Flattens images and gathers them into sequences, which undoes `RnnToCnn`.

    The sizes are optional, and those that you give are checked.

    Args:
        channels: The number of channels.
        height: The height.
        width: The width.
        channels_last: Whether the sequences are (N, steps, features), rather than (N, features, steps).
        image_channels_last: Whether the images are (H, W, C), rather than (C, H, W).

    Examples:
        >>> cs.CnnToRnn().pre_process(np.zeros((10, 1, 3, 4)), batch_size=2).shape
        (2, 12, 5)
    """

    def _parts(self) -> list[InputPreProcessor]:
        return [
            CnnToFeedForward(self.channels, self.height, self.width, channels_last=self.image_channels_last),
            FeedForwardToRnn(channels_last=self.channels_last),
        ]

    def convert_mask(self, mask: Array, batch_size: int) -> Array:
        return self._chain.preprocessors[1].convert_mask(mask, batch_size)
