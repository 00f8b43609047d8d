"""Batches of any layout, with their labels and masks, as matrices with a row per example, step or pixel."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from confser.errors import DataError
from confser.preprocessors.masks import align_mask
from confser.preprocessors.workspace import Array, Shape


def refuse_masked(values: Any, what: str) -> None:
    """`np.asarray` would drop a masked array's mask, and so bring back what it hides."""
    if isinstance(values, np.ndarray) and type(values) is not np.ndarray and np.ma.is_masked(values):
        raise DataError(f"{what} has masked entries; fill them, and pass the mask as an argument of its own")


def numbers(values: Any, what: str) -> Array:
    """`values` as an array of booleans, integers or floats."""
    if type(values) is not np.ndarray:
        refuse_masked(values, what)
    array = np.asarray(values)
    if array.dtype.kind in "biuf":
        return array
    # Data frames with columns of mixed types give objects.
    if array.dtype.kind == "O":
        try:
            return array.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise DataError(f"{what} must be real numbers: {error}") from None
    raise DataError(f"{what} must be real numbers, not {array.dtype}")


def feature_count(shape: Shape, axis: int) -> int:
    """The size of a batch's feature axis. A batch of shape (N,) is one column."""
    if len(shape) == 1:
        return 1
    if not -len(shape) < axis < len(shape) or axis == 0:
        raise DataError(f"a batch of shape {shape} cannot have its features on axis {axis}")
    return shape[axis]


def as_rows(x: Array, axis: int) -> Array:
    """A batch as (rows, features)."""
    features = feature_count(x.shape, axis)
    if x.ndim <= 2:
        return x if x.ndim == 2 else x[:, None]
    by_row = np.moveaxis(x, axis, -1)
    return by_row.reshape(math.prod(by_row.shape[:-1]), features)


def from_rows(rows: Array, shape: Shape, axis: int) -> Array:
    """The inverse of `as_rows` for a batch of `shape`."""
    if len(shape) <= 2:
        return rows.reshape(shape)
    return np.moveaxis(rows.reshape(*_without(shape, axis), shape[axis]), -1, axis)


def mask_rows(mask: ArrayLike, shape: Shape, axis: int) -> Array:
    """The mask of a batch of `shape` as (rows, 1), or as (rows, features) if it masks single entries."""
    aligned = align_mask(numbers(mask, "a mask"), shape, axis)
    spread = list(shape)
    if len(shape) > 1:
        spread[axis] = aligned.shape[axis]
    return as_rows(np.broadcast_to(aligned, spread), axis)


def label_rows(labels: ArrayLike, shape: Shape, axis: int, mask: Array | None, indices: bool) -> Array:
    """The labels of an output of `shape` as (rows, features), or as class indices of shape (rows,).

    `indices` says whether the latter are allowed. `mask` comes from `mask_rows`. Masked labels become 0,
    so padding may hold anything.
    """
    given = numbers(labels, "labels")
    if indices and mask is None and len(shape) == 2 and given.shape == shape[:1] and shape[1] > 1:
        # The usual case. For a small model, the general one takes a twentieth of the step.
        return _class_indices(given, shape[1])
    features = feature_count(shape, axis)
    index_shape = _without(shape, axis) if len(shape) > 1 else shape
    if given.shape == shape:
        rows = as_rows(given, axis)
    elif (indices or features == 1) and _is_one_column(given.shape, index_shape, axis):
        rows = given.reshape(-1, 1)
    else:
        other = f", or {index_shape} for class indices" if indices and features > 1 else ""
        raise DataError(f"labels of shape {given.shape} do not fit the output; expected {shape}{other}")
    if rows.shape[1] == features:
        return rows if mask is None else np.where(mask != 0, rows, 0)
    return _class_indices(rows[:, 0] if mask is None else np.where(mask.any(axis=1), rows[:, 0], 0), features)


def one_hot(indices: Array, classes: int, dtype: np.dtype[Any]) -> Array:
    rows = np.zeros((len(indices), classes), dtype)
    rows[np.arange(len(indices)), indices] = 1
    return rows


def _without(shape: Shape, axis: int) -> Shape:
    axis %= len(shape)
    return shape[:axis] + shape[axis + 1 :]


def _is_one_column(shape: Shape, index_shape: Shape, axis: int) -> bool:
    if len(shape) != len(index_shape) + 1:
        return shape == index_shape
    return shape[axis] == 1 and _without(shape, axis) == index_shape


def _class_indices(values: Array, classes: int) -> Array:
    if values.dtype.kind == "i":
        indices = values.astype(np.intp, copy=False)
        # Read as unsigned, a negative index is huge, so one pass checks both ends.
        if np.maximum.reduce(indices.view(np.uintp), initial=0) < classes:
            return indices
    valid = (values >= 0) & (values < classes) & (values == np.floor(values))
    if not valid.all():
        row = valid.argmin()
        raise DataError(f"the label {values[row]} in row {row} is not a class index from 0 to {classes - 1}")
    return values.astype(np.intp)
