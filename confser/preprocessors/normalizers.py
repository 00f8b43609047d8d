"""Normalizers: configs that carry the statistics they were fitted to, and so are saved with a run."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from functools import reduce
from typing import Annotated, Any, Self

import numpy as np
from marshmallow.validate import Range
from numpy.typing import ArrayLike, NDArray

from confser.errors import ConfigError, DataError
from confser.preprocessors.columns import by_name
from confser.preprocessors.masks import align_mask
from confser.preprocessors.rows import feature_count, numbers
from confser.preprocessors.statistics import Moments, read_rows
from confser.preprocessors.workspace import Array
from confser.serial import Config, migration, register, replace


class Normalizer(Config):
    """The base of maps from raw values to ones that suit a network, and back.

    A normalizer is a config that carries the statistics that it was fitted to, so it is saved with a run. A
    subclass defines `normalize` and `denormalize`, and also `fit` and `fitted` if it needs statistics.

    Examples:
        >>> normalizer = cs.Standardize().fit(np.array([[1.0], [5.0]]))
        >>> normalizer.transform([[7.0]])
        array([[2.]])
        >>> normalizer.revert([[2.0]])
        array([[7.]])
    """

    @property
    def fitted(self) -> bool:
        """Whether it is ready to transform. One that needs no statistics always is."""
        return True

    @property
    def fitted_columns(self) -> Sequence[str] | None:
        """The field `columns`, if it has one: the names by which it takes a data frame's columns."""
        return getattr(self, "columns", None)

    def fit(self, batches: Any, axis: int = 1) -> Self:
        """Take the statistics of some data.

        Memory maps and h5py datasets are read a piece at a time, and sums are in float64.

        Args:
            batches: One array or data frame, or an iterable of them or of (array, mask) pairs.
            axis: The feature axis of a batch.

        Returns:
            A fitted copy. This normalizer stays as it is.

        Raises:
            DataError: If a value that is not masked is NaN or infinite, a feature has no value, or the
                batches differ in their features.
        """
        return self

    def transform(self, x: ArrayLike, mask: ArrayLike | None = None, axis: int = 1) -> Array:
        """Normalize a batch.

        Args:
            x: The raw values. If it was fitted to a data frame, the columns of a frame go by name.
            mask: 1 for each real example, step or entry, and 0 for padding, which becomes 0.
            axis: The feature axis.

        Returns:
            A new array of float32, or of float64 where float32 cannot hold the input's dtype.

        Raises:
            ConfigError: If it is not fitted.
            DataError: If the features are not those that it was fitted to, or the mask does not fit.
        """
        x, mask = by_name(x, mask, self.fitted_columns, "the data to normalize")
        result = self.normalize(self._copy(x), axis)
        if mask is not None:
            np.copyto(result, 0, where=align_mask(mask, result.shape, axis) == 0)
        return result

    def revert(self, x: ArrayLike, axis: int = 1) -> Array:
        """Bring a normalized batch back to raw units.

        Args:
            x: The normalized values.
            axis: The feature axis.

        Returns:
            A new array, whose dtype is chosen as in `transform`.

        Raises:
            ConfigError: If it is not fitted.
            DataError: If the features are not those that it was fitted to.
        """
        x, _ = by_name(x, None, self.fitted_columns, "the data to revert")
        return self.denormalize(self._copy(x), axis)

    def normalize(self, x: Array, axis: int) -> Array:
        """The map itself. `x` is a float copy of the batch, which may be overwritten."""
        raise NotImplementedError

    def denormalize(self, x: Array, axis: int) -> Array:
        """The inverse of `normalize`, on the same terms."""
        raise NotImplementedError

    def _copy(self, x: ArrayLike) -> Array:
        if not self.fitted:
            raise ConfigError(
                f"{type(self).__name__} is not fitted; use the normalizer that its fit() returns"
            )
        array = numbers(x, "the data to normalize")
        return array.astype(np.result_type(array.dtype, np.float32))


class _Affine(Normalizer):
    """`(x − origin) / unit + offset`."""

    def _coefficients(self) -> tuple[Array, Array, float]:
        """Origin, unit and offset. The first two are per feature, or 0-d."""
        raise NotImplementedError

    def normalize(self, x: Array, axis: int) -> Array:
        origin, unit, offset = self._coefficients()
        x -= self._along(origin, x, axis)
        x /= self._along(unit, x, axis)
        if offset:
            x += offset
        return x

    def denormalize(self, x: Array, axis: int) -> Array:
        origin, unit, offset = self._coefficients()
        x -= offset
        x *= self._along(unit, x, axis)
        x += self._along(origin, x, axis)
        return x

    def _along(self, values: Array, x: Array, axis: int) -> Array:
        if values.ndim == 0:
            return values.astype(x.dtype)
        features = feature_count(x.shape, axis)
        if features != values.size:
            raise DataError(
                f"{type(self).__name__} was fitted to {values.size} features, "
                f"but a batch of shape {x.shape} has {features} on axis {axis}"
            )
        trailing = 0 if x.ndim == 1 else x.ndim - 1 - axis % x.ndim
        return values.astype(x.dtype).reshape((features,) + (1,) * trailing)


def _check_statistics(columns: Sequence[str] | None, **pair: Array | None) -> None:
    names = " and ".join(pair)
    given = [values for values in pair.values() if values is not None]
    if len(given) == 1:
        raise ConfigError(f"{names} must be given together")
    if any(values.ndim != 1 or values.shape != given[0].shape for values in given):
        raise ConfigError(f"{names} must be vectors of one length, not {given[0].shape} and {given[1].shape}")
    if not all(values.dtype.kind in "iuf" and np.isfinite(values).all() for values in given):
        raise ConfigError(f"{names} must be finite numbers")
    if columns is not None and given and len(columns) != len(given[0]):
        raise ConfigError(f"columns: there are {len(columns)} names, but {names} have {len(given[0])} values")


def _without_columns(old: dict[str, Any]) -> dict[str, Any]:
    return {"columns": None, **old}


def _check_range(low: float, high: float) -> None:
    if not low < high:
        raise ConfigError(f"low: {low} is not below high, {high}")


def _divisor(spread: Array, floor: float) -> Array:
    # Dividing a constant feature by something tiny would blow up the first value that differs.
    floored = np.maximum(spread, floor)
    return np.where(floored == 0, 1.0, floored)


@register("confser.Standardize", version=2)
class Standardize(_Affine):
    """Gives each feature a mean of 0 and a standard deviation of 1.

        (x − mean) / max(std, min_spread)

    Where that divisor is 0, the feature is only shifted.

    Args:
        mean: Each feature's mean, which `fit` sets.
        std: Each feature's standard deviation, which `fit` sets. It is that of the population.
        min_spread: The least divisor.
        columns: The features' names, which `fit` takes from a data frame.

    Examples:
        >>> x = np.array([[1.0, 7.0], [5.0, 7.0]])
        >>> cs.Standardize().fit(x).transform(x).tolist()
        [[-1.0, 0.0], [1.0, 0.0]]
    """

    mean: NDArray[Any] | None = None
    std: NDArray[Any] | None = None
    _: KW_ONLY
    min_spread: Annotated[float, Range(min=0)] = 0.0
    columns: Sequence[str] | None = None

    _add_columns = migration(from_version=1)(_without_columns)

    def validate(self) -> None:
        _check_statistics(self.columns, mean=self.mean, std=self.std)
        if self.std is not None and (self.std < 0).any():
            raise ConfigError(f"std: {self.std.min()} is negative")

    @property
    def fitted(self) -> bool:
        return self.mean is not None

    def fit(self, batches: Any, axis: int = 1) -> Self:
        columns: list[str] = []
        total = reduce(Moments.merge, (Moments.of(*piece) for piece in read_rows(batches, axis, columns)))
        std = np.sqrt(total.deviations / total.count)
        return replace(self, mean=total.mean, std=std, columns=columns or None)

    def _coefficients(self) -> tuple[Array, Array, float]:
        assert self.mean is not None and self.std is not None
        return self.mean, _divisor(self.std, self.min_spread), 0.0


@register("confser.MinMax", version=2)
class MinMax(_Affine):
    """Maps the range of each feature onto a given range. Nothing is clipped.

        low + (high − low) · (x − minimum) / max(maximum − minimum, min_spread)

    Where that divisor is 0, it counts as 1.

    Args:
        low: What a feature's minimum becomes.
        high: What its maximum becomes.
        minimum: Each feature's least value, which `fit` sets.
        maximum: Each feature's greatest value, which `fit` sets.
        min_spread: The least divisor.
        columns: The features' names, which `fit` takes from a data frame.

    Examples:
        >>> cs.MinMax().fit(np.array([[2.0], [6.0]])).transform([[3.0], [10.0]]).tolist()
        [[0.25], [2.0]]
    """

    low: float = 0.0
    high: float = 1.0
    _: KW_ONLY
    minimum: NDArray[Any] | None = None
    maximum: NDArray[Any] | None = None
    min_spread: Annotated[float, Range(min=0)] = 0.0
    columns: Sequence[str] | None = None

    _add_columns = migration(from_version=1)(_without_columns)

    def validate(self) -> None:
        _check_range(self.low, self.high)
        _check_statistics(self.columns, minimum=self.minimum, maximum=self.maximum)
        if self.minimum is not None and self.maximum is not None and (self.minimum > self.maximum).any():
            raise ConfigError(f"minimum: above maximum for feature {(self.minimum > self.maximum).argmax()}")

    @property
    def fitted(self) -> bool:
        return self.minimum is not None

    def fit(self, batches: Any, axis: int = 1) -> Self:
        minimum, maximum = np.array(np.inf), np.array(-np.inf)
        columns: list[str] = []
        for rows, valid in read_rows(batches, axis, columns):
            minimum = np.minimum(minimum, rows.min(axis=0, where=valid, initial=np.inf))
            maximum = np.maximum(maximum, rows.max(axis=0, where=valid, initial=-np.inf))
        return replace(self, minimum=minimum, maximum=maximum, columns=columns or None)

    def _coefficients(self) -> tuple[Array, Array, float]:
        assert self.minimum is not None and self.maximum is not None
        spread = _divisor(np.subtract(self.maximum, self.minimum, dtype=np.float64), self.min_spread)
        return self.minimum, spread / (self.high - self.low), self.low


@register("confser.ImageScaling")
class ImageScaling(_Affine):
    """Maps pixel values onto a given range. It needs no fitting.

        low + (high − low) · x / max_pixel

    Args:
        low: What 0 becomes.
        high: What `max_pixel` becomes.
        max_pixel: The brightest value.

    Examples:
        >>> cs.ImageScaling(-1, 1).transform(np.array([[0, 255]], np.uint8))
        array([[-1., 1.]], dtype=float32)
    """

    low: float = 0.0
    high: float = 1.0
    max_pixel: Annotated[float, Range(min=0, min_inclusive=False)] = 255.0

    def validate(self) -> None:
        _check_range(self.low, self.high)

    def _coefficients(self) -> tuple[Array, Array, float]:
        return np.array(0.0), np.array(self.max_pixel / (self.high - self.low)), self.low
