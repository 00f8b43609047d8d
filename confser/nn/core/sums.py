"""Sums over some axes, in one pass and with no array of products."""

from functools import lru_cache
from typing import Any

import numpy as np

from confser.preprocessors.workspace import Array


@lru_cache(maxsize=16)
def _ones(size: int, dtype: np.dtype[Any]) -> Array:
    return np.ones(size, dtype)


def sum_rows(matrix: Array, out: Array) -> None:
    """BLAS does this several times as fast as numpy's reduction."""
    _ones(len(matrix), matrix.dtype).dot(matrix, out)


def summed(axes: tuple[int, ...], x: Array, factor: Array | None = None) -> Array:
    """The sum of `x`, or of `x·factor`, over axes that are kept with length 1."""
    every = list(range(x.ndim))
    operands = (x, every) if factor is None else (x, every, factor, every)
    # einsum does not add pairwise. Leaving one axis for later keeps its runs, and so its rounding, small.
    later = max(axes, key=lambda axis: abs(x.strides[axis]) * (x.shape[axis] > 1)) if len(axes) > 1 else None
    kept = [axis for axis in every if axis not in axes or axis == later]
    sums: Array = np.einsum(*operands, kept).reshape([x.shape[axis] if axis in kept else 1 for axis in every])
    return sums if later is None else np.add.reduce(sums, later, keepdims=True)
