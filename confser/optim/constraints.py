"""Limits that are put on a parameter p after each step. n is its L2 norm over `axes`."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any

import numpy as np
from marshmallow.validate import Range
from numpy.typing import NDArray

from confser.errors import ConfigError
from confser.optim.engine.norms import norms_over
from confser.optim.scalars import NotNegative, Positive
from confser.optim.selectors import Parameter
from confser.serial import Config, register


class Constraint(Config):
    """The base of limits that are put on a parameter after each step.

    Pass constraints to an optimizer, a training config or a rule. A subclass defines `apply`.
    """

    def check(self, parameter: Parameter) -> None:
        """Raise ConfigError if this cannot apply to the parameter."""

    def apply(self, p: NDArray[Any]) -> None:
        """Change the parameter `p` in place, so that it keeps the limit."""
        raise NotImplementedError


@register("confser.NonNegative")
class NonNegative(Constraint):
    """Sets a parameter's negative values to 0 after each step.

    Examples:
        >>> opt = cs.Optimizer({"w": np.ones(2)}, cs.Sgd(1.0), constraints=[cs.NonNegative()])
        >>> opt.step({"w": [0.5, 3.0]})
        >>> opt.params["w"].tolist()
        [0.5, 0.0]
    """

    def apply(self, p: NDArray[Any]) -> None:
        np.maximum(p, 0, out=p)


class _OnNorms(Constraint):
    _: KW_ONLY
    axes: Sequence[int] = (0,)
    epsilon: NotNegative = 0.0

    def check(self, parameter: Parameter) -> None:
        rank = len(parameter.shape)
        distinct = {axis % rank for axis in self.axes if -rank <= axis < rank}
        if not distinct or len(distinct) != len(self.axes):
            raise ConfigError(
                f"{self!r}: these axes do not fit {parameter.name!r}, of shape {parameter.shape}"
            )

    def apply(self, p: NDArray[Any]) -> None:
        axes, limits = tuple(axis % p.ndim for axis in self.axes), np.finfo(p.dtype)
        with np.errstate(all="ignore"):
            norms = norms_over(p, axes)
            usual = (norms >= math.sqrt(p.size / norms.size * limits.smallest_normal)) & (norms < np.inf)
            p *= np.divide(self._wanted(norms), norms + self.epsilon, out=np.ones_like(norms), where=usual)
            if not usual.all():
                self._apply_at_extremes(p, axes, ~usual)

    def _apply_at_extremes(self, p: NDArray[Any], axes: tuple[int, ...], where: NDArray[Any]) -> None:
        """Where squares underflow or overflow, measure in units of the largest value."""
        peaks = np.maximum(p.max(axes, keepdims=True), -p.min(axes, keepdims=True))
        # Zeros have no direction in which to grow.
        where = where & (peaks > 0) & (peaks < np.inf)
        if where.any():
            scaled, units = p / peaks, peaks.astype(np.float64)
            lengths = norms_over(scaled, axes)
            wanted = self._wanted(np.minimum(lengths * units, np.finfo(np.float64).max))
            np.multiply(scaled, wanted / (lengths + self.epsilon / units), out=p, where=where)

    def _wanted(self, norms: NDArray[Any]) -> Any:
        raise NotImplementedError


@register("confser.MaxNorm")
class MaxNorm(_OnNorms):
    """Shrinks the slices of a parameter whose L2 norm n is above a maximum.

        p ← p · min(n, maximum) / (n + epsilon)

    Args:
        maximum: The largest norm that is allowed.
        axes: The axes over which each norm is taken. The default gives one norm for each unit of a dense
            layer.
        epsilon: Added to the norm before dividing by it.

    Examples:
        >>> p = np.array([[3.0, 0.3], [4.0, 0.4]])  # The columns have norms of 5 and 0.5.
        >>> cs.MaxNorm(1.0).apply(p)
        >>> p.round(4).tolist()
        [[0.6, 0.3], [0.8, 0.4]]
    """

    maximum: Positive

    def _wanted(self, norms: NDArray[Any]) -> Any:
        return norms.clip(None, self.maximum)


@register("confser.MinMaxNorm")
class MinMaxNorm(_OnNorms):
    """Moves the L2 norm n of each slice of a parameter into a range. A slice of zeros stays.

        p ← p · (rate · clip(n, minimum, maximum) + (1 − rate) · n) / (n + epsilon)

    Args:
        minimum: The smallest norm that is allowed.
        maximum: The largest.
        rate: The fraction of the way to that range that one step goes.
        axes: The axes over which each norm is taken. The default gives one norm for each unit of a dense
            layer.
        epsilon: Added to the norm before dividing by it.

    Examples:
        >>> p = np.array([[3.0, 0.3], [4.0, 0.4]])  # The columns have norms of 5 and 0.5.
        >>> cs.MinMaxNorm(1.0, 2.5).apply(p)
        >>> p.round(4).tolist()
        [[1.5, 0.6], [2.0, 0.8]]
    """

    minimum: NotNegative
    maximum: Positive
    rate: Annotated[Positive, Range(max=1)] = 1.0

    def validate(self) -> None:
        if self.minimum > self.maximum:
            raise ConfigError(f"minimum: {self.minimum} is above the maximum, {self.maximum}")

    def _wanted(self, norms: NDArray[Any]) -> Any:
        return self.rate * norms.clip(self.minimum, self.maximum) + (1 - self.rate) * norms


@register("confser.UnitNorm")
class UnitNorm(_OnNorms):
    """Scales each slice of a parameter to an L2 norm n of 1. A slice of zeros stays.

        p ← p / (n + epsilon)

    Args:
        axes: The axes over which each norm is taken. The default gives one norm for each unit of a dense
            layer.
        epsilon: Added to the norm before dividing by it.

    Examples:
        >>> p = np.array([[3.0, 0.3], [4.0, 0.4]])  # The columns have norms of 5 and 0.5.
        >>> cs.UnitNorm().apply(p)
        >>> p.round(4).tolist()
        [[0.6, 0.6], [0.8, 0.8]]
    """

    def _wanted(self, norms: NDArray[Any]) -> Any:
        return np.ones_like(norms)
