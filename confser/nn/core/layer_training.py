"""How one layer is trained, where that differs from the run."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from confser.optim.plan import Overrides, Rule
from confser.serial import register

__all__ = ["LayerTraining"]


@register("confser.LayerTraining")
class LayerTraining(Overrides):
    """One layer's updater, regularization, gradient normalization and constraints.

    `rules` choose them by parameter, within the layer. `pretrain_only` names parameters, such as "bias",
    that only layerwise pretraining moves. `dtype` is that of the layer's parameters and arithmetic.
    """

    _: KW_ONLY
    rules: Sequence[Rule] = ()
    pretrain_only: Sequence[str] = ()
    dtype: np.dtype[Any] | None = None
