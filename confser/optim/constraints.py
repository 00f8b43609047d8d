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
    """Changes a parameter in place after its update."""

    def check(self, parameter: Parameter) -> None:
        """Raise ConfigError if this cannot apply to the parameter."""

    def apply(self, p: NDArray[Any]) -> None:
        raise NotImplementedError


@register("confser.NonNegative")
class NonNegative(Constraint):
    """max(p, 0)"""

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
    """p · min(n, maximum) / (n + epsilon)"""

    maximum: Positive

    def _wanted(self, norms: NDArray[Any]) -> Any:
        return norms.clip(None, self.maximum)


@register("confser.MinMaxNorm")
class MinMaxNorm(_OnNorms):
    """p · (rate · clip(n, minimum, maximum) + (1 − rate) · n) / (n + epsilon)"""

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
    """p / (n + epsilon)"""

    def _wanted(self, norms: NDArray[Any]) -> Any:
        return np.ones_like(norms)
