"""Masks say which examples, steps or entries of a batch are real (1) and which are padding (0)."""

from enum import Enum

import numpy as np
from numpy.typing import ArrayLike

from confser.errors import DataError
from confser.preprocessors.input_types import shape_fits
from confser.preprocessors.workspace import Array, Shape


class MaskState(Enum):
    """Whether a layer should apply the mask that it receives, or only hand it on.

    Attributes:
        ACTIVE: Apply it. A network always passes this to its preprocessors.
        PASSTHROUGH: Only hand it on.
    """

    ACTIVE = "active"
    PASSTHROUGH = "passthrough"


def align_mask(mask: ArrayLike, shape: Shape, axis: int) -> Array:
    """Give a mask per example, per step or per entry the axes to broadcast over a batch of `shape`.

    `axis` is the batch's feature axis, which a mask per step or pixel leaves out.
    """
    given = np.asarray(mask)
    aligned = given
    if given.shape[:1] == shape[:1] and given.size == shape[0]:
        return given.reshape(shape[:1] + (1,) * (len(shape) - 1))
    if given.ndim == len(shape) - 1:
        aligned = np.expand_dims(given, axis)
    pattern = [None if size == 1 else size for size in aligned.shape]
    if aligned.shape[:1] != shape[:1] or not shape_fits(shape, pattern):
        raise DataError(
            f"a mask of shape {given.shape} does not fit data of shape {shape} with features on axis {axis}; "
            "give one value per example, per step or per entry"
        )
    return aligned
