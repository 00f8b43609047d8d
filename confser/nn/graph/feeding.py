"""Checks on the arrays that enter a network."""

import numpy as np
from numpy.typing import ArrayLike

from confser.errors import DataError
from confser.nn.core.call import Array
from confser.nn.core.shapes import broadcast_mask, sizes_of, type_in_words
from confser.nn.graph.model import Input
from confser.preprocessors import ConvolutionalFlat, Recurrent
from confser.preprocessors.input_types import lay_out, shape_fits
from confser.preprocessors.rows import refuse_masked


def checked_input(input: Input, values: ArrayLike, any_length: bool) -> Array:
    """The input in C order, so that no result depends on how the caller's array lies in memory."""
    if type(values) is not np.ndarray:
        refuse_masked(values, f"input {input.name!r}")
    x = np.asarray(values, order="C")
    if x.dtype.kind not in "fiub":
        raise DataError(f"input {input.name!r} must hold real numbers, not {x.dtype}")
    kind = input.type
    shape = kind.shape
    if x.shape[1:] != shape:
        given = x.shape
        if x.ndim == len(shape) and shape[kind.feature_axis - 1] == 1:
            x = np.expand_dims(x, kind.feature_axis)
        if isinstance(kind, ConvolutionalFlat):
            image = lay_out(kind.channels, (kind.height, kind.width), kind.channels_last)
            x = x.reshape(len(x), kind.size) if given[1:] == image else x
        if any_length and isinstance(kind, Recurrent):
            shape = lay_out(kind.size, (None,), kind.channels_last)
        if not shape_fits(x.shape[1:], shape):
            raise DataError(
                f"input {input.name!r} has shape {given}, but the model takes {type_in_words(kind)}"
            )
    if not x.size:
        raise DataError(f"input {input.name!r} is empty: its shape is {x.shape}")
    return x


def masked_input(input: Input, x: Array, values: ArrayLike) -> tuple[Array, Array]:
    """The input with its padding set to zero, so that not even a NaN there matters, and its boolean mask."""
    mask = np.asarray(values)
    if isinstance(input.type, Recurrent):
        shape = (len(x), *sizes_of(x, input.type))
    else:
        shape = (len(x), 1)
        mask = mask[:, None] if mask.ndim == 1 else mask
    if mask.shape != shape:
        raise DataError(f"the mask of input {input.name!r} has shape {np.shape(values)}, not {shape}")
    real = np.ascontiguousarray(mask == 1)
    if not (real | (mask == 0)).all():
        raise DataError(f"the mask of input {input.name!r} holds values other than 0 and 1")
    return np.where(broadcast_mask(real, input.type), x, x.dtype.type(0)), real
