"""Per-feature statistics of data that is read a piece at a time."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from confser.errors import DataError
from confser.preprocessors.columns import by_name, column_names
from confser.preprocessors.masks import align_mask
from confser.preprocessors.rows import as_rows, feature_count, numbers
from confser.preprocessors.workspace import Array, Shape

# Values converted to float64 at once, which bounds the memory of fitting a memory map or an HDF5 dataset.
_PIECE_SIZE = 1 << 20


@dataclass(frozen=True)
class Moments:
    """Each feature's count, mean and sum of squared deviations, in float64."""

    count: Array
    mean: Array
    deviations: Array

    @classmethod
    def of(cls, rows: Array, valid: Array) -> "Moments":
        """Summarize the valid entries of a (rows, features) array, which has at least one row."""
        count = valid.sum(axis=0).astype(np.float64)
        # Measured from one of its own values, a constant feature has no deviation at all, not a tiny one.
        origin = np.where(count > 0, rows[valid.argmax(axis=0), np.arange(rows.shape[1])], 0.0)
        shifted = np.where(valid, rows - origin, 0.0)
        mean = shifted.sum(axis=0) / np.maximum(count, 1)
        return cls(count, origin + mean, np.square(shifted - mean).sum(axis=0, where=valid))

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of rows together, by the pairwise update of Chan, Golub and LeVeque."""
        count = self.count + other.count
        weight = other.count / np.maximum(count, 1)
        gap = other.mean - self.mean
        deviations = self.deviations + other.deviations + self.count * weight * gap * gap
        return Moments(count, self.mean + weight * gap, deviations)


def read_rows(batches: Any, axis: int, columns: list[str]) -> Iterator[tuple[Array, Array]]:
    """Yield finite float64 pieces of shape (rows, features), each with which of its entries are unmasked.

    The first data frame's names are put into `columns`, and all frames are read in that order.
    """
    first: Shape | None = None
    seen = np.array(False)
    for index, (given, given_mask) in enumerate(_pairs([batches] if hasattr(batches, "shape") else batches)):
        columns[:] = columns or column_names(given) or ()
        data, mask = by_name(given, given_mask, columns, f"batch {index}")
        shape = tuple(data.shape)
        first = first or shape
        if (len(shape), feature_count(shape, axis)) != (len(first), feature_count(first, axis)):
            raise DataError(f"batch {index} has the shape {shape}, which does not go with the first, {first}")
        for rows, valid in _pieces(data, mask, axis):
            broken = (valid & ~np.isfinite(rows)).any(axis=0)
            if broken.any():
                raise DataError(f"feature {broken.argmax()} of batch {index} holds NaN or infinity")
            seen = seen | valid.any(axis=0)
            yield rows, valid
    if not seen.all():
        raise DataError(f"there is nothing to fit: feature {seen.argmin()} has no unmasked value")


def _pairs(batches: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    for index, batch in enumerate(batches):
        data, mask = batch if isinstance(batch, tuple) and len(batch) == 2 else (batch, None)
        if not getattr(data, "shape", None):
            raise DataError(
                f"batch {index} is a {type(data).__name__}, not an array or an (array, mask) pair"
            )
        yield data, mask


def _pieces(data: Any, mask: Any, axis: int) -> Iterator[tuple[Array, Array]]:
    shape = tuple(data.shape)
    if 0 in shape:
        return
    valid = np.broadcast_to(True if mask is None else align_mask(mask, shape, axis) != 0, shape)
    step = max(1, _PIECE_SIZE // math.prod(shape[1:]))
    for start in range(0, shape[0], step):
        piece = numbers(data[start : start + step], "the data to fit").astype(np.float64, order="C")
        yield as_rows(piece, axis), as_rows(valid[start : start + step], axis)
