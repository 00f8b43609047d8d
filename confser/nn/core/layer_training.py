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
    """How one layer is trained, where that differs from the run.

    A setting that is left at "inherit" is the run's. The run's own `rules` come after these, and so win.

    Args:
        updater: The layer's updater.
        regularization: Its penalties, in place of the run's.
        gradient_normalization: How its gradients are clipped or rescaled. None turns that off.
        constraints: Its limits, in place of the run's.
        rules: Other settings for some of the layer's parameters.
        pretrain_only: The short names of parameters, such as "bias", that only pretraining moves.
        dtype: That of the layer's parameters and arithmetic, if it is not the run's.

    Examples:
        >>> body = cs.Dense(2, name="body", training=cs.LayerTraining(updater=cs.Frozen()))
        >>> model = cs.Sequential([body, cs.Dense(1, name="head")], cs.FeedForward(2))
        >>> plan = cs.Trainer(model, cs.TrainingConfig(cs.MSE())).optimizer.plan
        >>> [name for name, settings in plan.items() if settings.frozen]
        ['body/weight', 'body/bias']
    """

    _: KW_ONLY
    rules: Sequence[Rule] = ()
    pretrain_only: Sequence[str] = ()
    dtype: np.dtype[Any] | None = None
