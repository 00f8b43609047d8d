"""Penalties on the parameters p, with a coefficient c that may be scheduled."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from confser.optim.engine import Elementwise
from confser.optim.engine.norms import chunk_sums, chunks_of, sum_of_magnitudes, sum_of_squares
from confser.optim.scalars import NotNegative
from confser.optim.schedules import Schedule
from confser.serial import Config, register


class Regularization(Config):
    """The base of penalties on a parameter's size.

    A subclass defines `score`, and `before_updater` or `after_updater`. Those two must be elementwise, like
    the rule of an [`Updater`][confser.optim.Updater].

    Args:
        coefficient: The strength c of the penalty, or a schedule for it.
    """

    coefficient: NotNegative | Schedule

    def before_updater(self, g: Elementwise, p: Elementwise, c: float) -> Elementwise:
        """What the updater gets in place of the gradient `g`, for the parameter `p`."""
        return g

    def after_updater(self, update: Elementwise, p: Elementwise, c: float, rate: float) -> Elementwise:
        """What is subtracted from the parameter `p`, given the updater's `update` and its learning rate."""
        return update

    def score(self, p: NDArray[Any], c: float) -> float:
        """What the flat values `p` add to the loss."""
        raise NotImplementedError

    def terms(self, p: NDArray[Any], sizes: tuple[int, ...], c: float) -> Sequence[float]:
        """Terms of the score of parameters that lie end to end in `p`. None spans two parameters."""
        return [self.score(p[start:stop], c) for start, stop in pairwise(accumulate(sizes, initial=0))]


_known_chunks = lru_cache(maxsize=1024)(chunks_of)


class _OnMagnitudes(Regularization):
    def score(self, p: NDArray[Any], c: float) -> float:
        return c * sum_of_magnitudes(p)


class _OnSquares(Regularization):
    def score(self, p: NDArray[Any], c: float) -> float:
        return 0.5 * c * sum_of_squares(p)

    def terms(self, p: NDArray[Any], sizes: tuple[int, ...], c: float) -> Sequence[float]:
        if type(self).score is not _OnSquares.score:
            return super().terms(p, sizes, c)
        return [0.5 * c * squares for squares in chunk_sums(p, _known_chunks(sizes))]


@register("confser.L1")
class L1(_OnMagnitudes):
    """Adds the gradient of an L1 penalty to the gradient, before the updater.

        g ← g + c · sign(p)

    The reported loss grows by c · Σ|p|.

    Args:
        coefficient: The strength c of the penalty, or a schedule for it.

    Examples:
        >>> params = {"w": np.array([2.0, -4.0])}
        >>> opt = cs.Optimizer(params, cs.Sgd(0.1), regularization=[cs.L1(0.5)])
        >>> opt.penalty()
        3.0
        >>> opt.step({"w": np.zeros(2)})
        >>> opt.params["w"]
        array([ 1.95, -3.95])
    """

    def before_updater(self, g: Elementwise, p: Elementwise, c: float) -> Elementwise:
        return g + c * np.sign(p)


@register("confser.L2")
class L2(_OnSquares):
    """Adds the gradient of an L2 penalty to the gradient, before the updater.

        g ← g + c · p

    This is what `weight_decay` does in torch's Adam and SGD. The reported loss grows by ½ · c · Σp².

    Args:
        coefficient: The strength c of the penalty, or a schedule for it.

    Examples:
        >>> params = {"w": np.array([2.0, -4.0])}
        >>> opt = cs.Optimizer(params, cs.Sgd(0.1), regularization=[cs.L2(0.5)])
        >>> opt.penalty()
        5.0
        >>> opt.step({"w": np.zeros(2)})
        >>> opt.params["w"]
        array([ 1.9, -3.8])
    """

    def before_updater(self, g: Elementwise, p: Elementwise, c: float) -> Elementwise:
        return g + c * p


@register("confser.DecoupledL1")
class DecoupledL1(_OnMagnitudes):
    """Moves each value toward 0 by a fixed amount, after the updater, whose state never sees it.

        update ← update + rate · c · sign(p)

    The reported loss grows by c · Σ|p|.

    Args:
        coefficient: The strength c of the penalty, or a schedule for it.
        scale_by_rate: Whether to multiply by the updater's learning rate.

    Examples:
        >>> params = {"w": np.array([2.0, -4.0])}
        >>> opt = cs.Optimizer(params, cs.Sgd(0.1), regularization=[cs.DecoupledL1(0.5)])
        >>> opt.penalty()
        3.0
        >>> opt.step({"w": np.zeros(2)})
        >>> opt.params["w"]
        array([ 1.95, -3.95])
    """

    scale_by_rate: bool = True

    def after_updater(self, update: Elementwise, p: Elementwise, c: float, rate: float) -> Elementwise:
        return update + (c * rate if self.scale_by_rate else c) * np.sign(p)


@register("confser.WeightDecay")
class WeightDecay(_OnSquares):
    """Shrinks each value by a fraction, after the updater, whose state never sees it.

        update ← update + rate · c · p

    This is what AdamW does. The reported loss grows by ½ · c · Σp².

    Args:
        coefficient: The strength c of the penalty, or a schedule for it.
        scale_by_rate: Whether to multiply by the updater's learning rate.

    Examples:
        >>> params = {"w": np.array([2.0, -4.0])}
        >>> opt = cs.Optimizer(params, cs.Sgd(0.1), regularization=[cs.WeightDecay(0.5)])
        >>> opt.penalty()
        5.0
        >>> opt.step({"w": np.zeros(2)})
        >>> opt.params["w"]
        array([ 1.9, -3.8])
    """

    scale_by_rate: bool = True

    def after_updater(self, update: Elementwise, p: Elementwise, c: float, rate: float) -> Elementwise:
        return update + (c * rate if self.scale_by_rate else c) * p
