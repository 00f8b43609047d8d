"""Sums over some axes, where it can be in one pass and with no array of products."""

from functools import lru_cache
from typing import Any

import numpy as np

from confser.preprocessors.workspace import Array

# Below this, einsum takes longer to start than an array of products takes.
_WORTH_EINSUM = 1 << 11
# einsum does not add pairwise, so its rounding grows with the length of a run.
_LONGEST_RUN = 1 << 13


@lru_cache(maxsize=16)
def _ones(size: int, dtype: np.dtype[Any]) -> Array:
    return np.ones(size, dtype)


def sum_rows(matrix: Array, out: Array) -> None:
    """BLAS does this several times as fast as numpy's reduction."""
    out[...] = _ones(len(matrix), matrix.dtype).dot(matrix)


def summed(axes: tuple[int, ...], x: Array, factor: Array | None = None) -> Array:
    """The sum of `x`, or of `x·factor`, over axes that are kept with length 1."""
    if x.size < _WORTH_EINSUM or (plan := _plan(axes, x.shape, x.strides, x.itemsize)) is None:
        pairwise: Array = np.add.reduce(x if factor is None else x * factor, axes, keepdims=True)
        return pairwise
    every, kept, shape, later = plan
    operands = (x, every) if factor is None else (x, every, factor, every)
    sums: Array = np.einsum(*operands, kept).reshape(shape)
    return sums if later is None else np.add.reduce(sums, later, keepdims=True)


@lru_cache(maxsize=256)
def _plan(
    axes: tuple[int, ...], shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int
) -> tuple[list[int], list[int], list[int], int | None] | None:
    """All axes, those that einsum keeps, the shape of its sums, and the axis that is summed after it."""
    if any(shape[axis] > _LONGEST_RUN and strides[axis] == itemsize for axis in axes):
        return None
    every = list(range(len(shape)))
    # Leaving one axis for later keeps the runs short.
    later = max(axes, key=lambda axis: abs(strides[axis]) * (shape[axis] > 1)) if len(axes) > 1 else None
    kept = [axis for axis in every if axis not in axes or axis == later]
    return every, kept, [shape[axis] if axis in kept else 1 for axis in every], later
