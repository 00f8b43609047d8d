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
    """Changes the gradient before the updater, or the update after it. Both are elementwise, like a rule."""

    coefficient: NotNegative | Schedule

    def before_updater(self, g: Elementwise, p: Elementwise, c: float) -> Elementwise:
        return g

    def after_updater(self, update: Elementwise, p: Elementwise, c: float, rate: float) -> Elementwise:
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
    """g += c · sign(p), before the updater. The score is c · Σ|p|."""

    def before_updater(self, g: Elementwise, p: Elementwise, c: float) -> Elementwise:
        return g + c * np.sign(p)


@register("confser.L2")
class L2(_OnSquares):
    """g += c · p, before the updater, as `weight_decay` in torch's Adam and SGD. The score is ½ · c · Σp²."""

    def before_updater(self, g: Elementwise, p: Elementwise, c: float) -> Elementwise:
        return g + c * p


@register("confser.DecoupledL1")
class DecoupledL1(_OnMagnitudes):
    """update += rate · c · sign(p), after the updater. The score is c · Σ|p|."""

    scale_by_rate: bool = True

    def after_updater(self, update: Elementwise, p: Elementwise, c: float, rate: float) -> Elementwise:
        return update + (c * rate if self.scale_by_rate else c) * np.sign(p)


@register("confser.WeightDecay")
class WeightDecay(_OnSquares):
    """update += rate · c · p, after the updater, as in AdamW. The score is ½ · c · Σp²."""

    scale_by_rate: bool = True

    def after_updater(self, update: Elementwise, p: Elementwise, c: float, rate: float) -> Elementwise:
        return update + (c * rate if self.scale_by_rate else c) * p
