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
    """The base of ways to clip or rescale gradients, before penalties are added to them.

    A subclass that scales by an L2 norm defines `group` and `factor`. One that changes each value on its own
    defines `rule`. Norms are right over the dtype's whole range, even where the squares would underflow or
    overflow.
    """

    def group(self, parameter: Parameter) -> Hashable | None:
        """Parameters with an equal setting and an equal group have one norm together. None needs no norm."""
        return None

    def factor(self, norm: float) -> float:
        """What to multiply a group's gradients by, given their L2 norm."""
        return 1.0

    def wide_factor(self, norm: Fraction) -> Fraction:
        """`factor` for a norm so large or so small that it, or the factor, may not fit a float."""
        return Fraction(self.factor(float(min(norm, Fraction(sys.float_info.max)))))

    def rule(self, g: Elementwise) -> Elementwise:
        """The gradient after an elementwise change, which follows the scaling."""
        return g


@register("confser.ClipValue")
class ClipValue(GradientNormalization):
    """Clips each value of the gradient.

        g ← clip(g, −threshold, threshold)

    Args:
        threshold: The largest magnitude that is allowed.

    Examples:
        >>> params = {"a/weight": np.zeros(1), "b/weight": np.zeros(1)}
        >>> opt = cs.Optimizer(params, cs.Sgd(1.0), gradient_normalization=cs.ClipValue(3.5))
        >>> opt.step({"a/weight": [3.0], "b/weight": [-4.0]})
        >>> [p.round(4).item() for p in opt.params.values()]
        [-3.0, 3.5]
    """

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
    """Scales all gradients by one factor, so that their joint L2 norm stays within a limit.

        g ← g · min(1, threshold / ‖g‖)

    The norm is over all the parameters that have this setting.

    Args:
        threshold: The largest norm that is allowed.

    Examples:
        >>> params = {"a/weight": np.zeros(1), "b/weight": np.zeros(1)}
        >>> opt = cs.Optimizer(params, cs.Sgd(1.0), gradient_normalization=cs.ClipGlobalNorm(1.0))
        >>> opt.step({"a/weight": [3.0], "b/weight": [-4.0]})
        >>> [p.round(4).item() for p in opt.params.values()]
        [-0.6, 0.8]
    """

    def group(self, parameter: Parameter) -> Hashable:
        return ""


class _PerLayerOrParameter(GradientNormalization):
    per: Literal["layer", "parameter"] = "layer"

    def group(self, parameter: Parameter) -> Hashable:
        return parameter.layer if self.per == "layer" else parameter.name


@register("confser.ClipNorm")
class ClipNorm(_PerLayerOrParameter, _ClipsNorm):
    """Scales the gradient of each layer or parameter, so that its L2 norm stays within a limit.

        g ← g · min(1, threshold / ‖g‖)

    Args:
        threshold: The largest norm that is allowed.
        per: Whether there is one norm for each layer or for each parameter.

    Examples:
        >>> params = {"a/weight": np.zeros(1), "b/weight": np.zeros(1)}
        >>> opt = cs.Optimizer(params, cs.Sgd(1.0), gradient_normalization=cs.ClipNorm(3.5))
        >>> opt.step({"a/weight": [3.0], "b/weight": [-4.0]})
        >>> [p.round(4).item() for p in opt.params.values()]
        [-3.0, 3.5]
    """


@register("confser.Renormalize")
class Renormalize(_PerLayerOrParameter):
    """Scales the gradient of each layer or parameter to an L2 norm of 1.

        g ← g / ‖g‖

    A gradient of zeros stays as it is.

    Args:
        per: Whether there is one norm for each layer or for each parameter.

    Examples:
        >>> params = {"a/weight": np.zeros(1), "b/weight": np.zeros(1)}
        >>> opt = cs.Optimizer(params, cs.Sgd(1.0), gradient_normalization=cs.Renormalize())
        >>> opt.step({"a/weight": [3.0], "b/weight": [-4.0]})
        >>> [p.round(4).item() for p in opt.params.values()]
        [-1.0, 1.0]
    """

    def factor(self, norm: float) -> float:
        return 1 / norm if norm else 1.0

    def wide_factor(self, norm: Fraction) -> Fraction:
        return 1 / norm
