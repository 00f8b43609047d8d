"""The interface of a preprocessor, and chains of them."""

from collections.abc import Sequence

import numpy as np

from confser.preprocessors.input_types import InputType
from confser.preprocessors.masks import MaskState
from confser.preprocessors.workspace import Array, Shape, Workspace
from confser.serial import Config, register


class InputPreProcessor(Config):
    """The base of conversions from what one layer gives into what the next one takes.

    A preprocessor has no parameters and no state. Put one among a model's layers, unless the network inserts
    it by itself. A subclass defines `pre_process`, `backprop` and `output_type`.

    No method changes its arguments. A result may be a view of one, or lie in the workspace, so each use of a
    preprocessor needs a scope of its own: `workspace.scope(name)`.
    """

    def pre_process(self, x: Array, batch_size: int, workspace: Workspace | None = None) -> Array:
        """Convert a batch.

        Args:
            x: The batch.
            batch_size: The network's batch size, which differs from `len(x)` while time is folded into rows.
            workspace: Where to put a copy, if one is needed. By default it is a new array.

        Returns:
            The converted batch.

        Raises:
            DataError: If the shape of `x` does not fit.
        """
        raise NotImplementedError

    def backprop(
        self, gradient: Array, input_shape: Shape, batch_size: int, workspace: Workspace | None = None
    ) -> Array:
        """Turn the gradient of the output into that of an input whose shape was `input_shape`."""
        raise NotImplementedError

    def output_type(self, input_type: InputType) -> InputType:
        """The type of the result. Raises ConfigError if `input_type` does not fit."""
        raise NotImplementedError

    def feed_forward_mask(
        self, mask: Array | None, state: MaskState, batch_size: int
    ) -> tuple[Array | None, MaskState]:
        """The mask of the output, and its state."""
        return (None if mask is None else self.convert_mask(mask, batch_size)), state

    def convert_mask(self, mask: Array, batch_size: int) -> Array:
        """Override this where the output needs a mask of another shape."""
        return mask


@register("confser.Composable")
class Composable(InputPreProcessor):
    """Applies several preprocessors in order.

    Args:
        preprocessors: The preprocessors.

    Examples:
        >>> both = cs.Composable([cs.Reshape([2, 3]), cs.Permute([2, 1])])
        >>> both.pre_process(np.arange(6).reshape(1, 6), batch_size=1).tolist()
        [[[0, 3], [1, 4], [2, 5]]]
    """

    preprocessors: Sequence[InputPreProcessor]

    def pre_process(self, x: Array, batch_size: int, workspace: Workspace | None = None) -> Array:
        for index, part in enumerate(self.preprocessors):
            x = part.pre_process(x, batch_size, workspace and workspace.scope(index))
        return x

    def backprop(
        self, gradient: Array, input_shape: Shape, batch_size: int, workspace: Workspace | None = None
    ) -> Array:
        # A broadcast scalar shows the shapes in between, and can be reshaped without copying.
        shapes = [input_shape]
        for part in self.preprocessors[:-1]:
            probe = np.broadcast_to(gradient.dtype.type(1), shapes[-1])
            shapes.append(part.pre_process(probe, batch_size).shape)
        for index, part in reversed(list(enumerate(self.preprocessors))):
            gradient = part.backprop(
                gradient, shapes[index], batch_size, workspace and workspace.scope(index)
            )
        return gradient

    def output_type(self, input_type: InputType) -> InputType:
        for part in self.preprocessors:
            input_type = part.output_type(input_type)
        return input_type

    def feed_forward_mask(
        self, mask: Array | None, state: MaskState, batch_size: int
    ) -> tuple[Array | None, MaskState]:
        for part in self.preprocessors:
            mask, state = part.feed_forward_mask(mask, state, batch_size)
        return mask, state
