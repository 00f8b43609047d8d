"""Clipping and rescaling of the gradient g, before penalties are added to it."""

import sys
from collections.abc import Hashable
from fractions import Fraction
from typing import Literal

import numpy as np

from confser.optim.engine import Elementwise
from confser.optim.scalars import Positive
from confser.optim.selectors import Parameter
from confser.serial import Config, register


class GradientNormalization(Config):
    """Scales groups of gradients by a function of their L2 norm, changes them elementwise, or both."""

    def group(self, parameter: Parameter) -> Hashable | None:
        """Parameters with this same setting and an equal group share one norm. None needs no norm."""
        return None

    def factor(self, norm: float) -> float:
        return 1.0

    def wide_factor(self, norm: Fraction) -> Fraction:
        """`factor` for a norm so large or so small that it, or the factor, may not fit a float."""
        return Fraction(self.factor(float(min(norm, Fraction(sys.float_info.max)))))

    def rule(self, g: Elementwise) -> Elementwise:
        return g


@register("confser.ClipValue")
class ClipValue(GradientNormalization):
    """clip(g, −threshold, threshold)"""

    threshold: Positive

    def rule(self, g: Elementwise) -> Elementwise:
        return np.clip(g, -self.threshold, self.threshold)


class _ClipsNorm(GradientNormalization):
    threshold: Positive

    def factor(self, norm: float) -> float:
        return 1.0 if norm <= self.threshold else self.threshold / norm

    def wide_factor(self, norm: Fraction) -> Fraction:
        return Fraction(1) if norm <= self.threshold else Fraction(self.threshold) / norm


@register("confser.ClipGlobalNorm")
class ClipGlobalNorm(_ClipsNorm):
    """g · min(1, threshold / ‖g‖), with one norm over all the parameters that have this setting."""

    def group(self, parameter: Parameter) -> Hashable:
        return ""


class _PerLayerOrParameter(GradientNormalization):
    per: Literal["layer", "parameter"] = "layer"

    def group(self, parameter: Parameter) -> Hashable:
        return parameter.layer if self.per == "layer" else parameter.name


@register("confser.ClipNorm")
class ClipNorm(_PerLayerOrParameter, _ClipsNorm):
    """g · min(1, threshold / ‖g‖), with one norm for each layer or for each parameter."""


@register("confser.Renormalize")
class Renormalize(_PerLayerOrParameter):
    """g / ‖g‖, with one norm for each layer or for each parameter. A gradient of zeros stays as it is."""

    def factor(self, norm: float) -> float:
        return 1 / norm if norm else 1.0

    def wide_factor(self, norm: Fraction) -> Fraction:
        return 1 / norm
