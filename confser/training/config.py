"""The settings of a training run."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal

import numpy as np
from marshmallow.validate import Length, Range

from confser.errors import ConfigError
from confser.nn.functions.initializers import Initializer
from confser.nn.functions.losses import Loss
from confser.optim import Adam, Constraint, GradientNormalization, Regularization, Rule, Selector, Updater
from confser.optim.scalars import Count
from confser.preprocessors import Normalizer
from confser.serial import Config, register
from confser.training.evaluation.evaluators import Evaluator
from confser.training.listeners.base import Listener
from confser.training.listeners.built_in import History, ProgressBar

MOST_DEVICES = 4096

# One for every input or output, or a list with one for each.
Normalizers = Normalizer | Sequence[Normalizer | None] | None


@register("confser.Device")
class Device(Config):
    """Computes one part of each batch. How many there are decides the bits; who runs them does not."""

    kind: str = "cpu"

    def validate(self) -> None:
        if self.kind != "cpu":
            raise ConfigError(
                f"kind: the trainer runs on numpy, so it has no {self.kind!r} device, only 'cpu'; "
                "to train on a GPU, keep your PyTorch or JAX loop and save it with confser"
            )


def cpus(count: int) -> tuple[Device, ...]:
    """Devices that split each batch into `count` parts."""
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or not 1 <= count <= MOST_DEVICES:
        raise ConfigError(
            f"the number of devices must be a whole number from 1 to {MOST_DEVICES}, not {count!r}"
        )
    return (Device(),) * count


@register("confser.Initialize")
class Initialize(Config):
    """Another initializer for the parameters that `selector` picks. The last match wins."""

    selector: Selector
    initializer: Initializer


@register("confser.TrainingConfig")
class TrainingConfig(Config):
    """All that decides how a model is trained, apart from the data."""

    loss: Loss | Sequence[Loss]
    """One for every output, or a list with one for each. Their sum is what is minimized."""
    updater: Updater = Adam()
    _: KW_ONLY
    batch_size: Count = 32
    seed: Annotated[int, Range(min=0)] = 0
    shuffle: bool = True
    regularization: Sequence[Regularization] = ()
    gradient_normalization: GradientNormalization | None = None
    constraints: Sequence[Constraint] = ()
    rules: Sequence[Rule] = ()
    initializers: Sequence[Initialize] = ()
    normalizer: Normalizers = None
    """For the features. One that is not yet fitted is fitted to the data of the first `fit`."""
    label_normalizer: Normalizers = None
    evaluators: Sequence[Evaluator] = ()
    listeners: Sequence[Listener] = (ProgressBar(), History())
    devices: Annotated[Sequence[Device], Length(min=1, max=MOST_DEVICES)] = cpus(1)
    accumulate: Count = 1
    """How many batches make one update. An epoch's last update may have fewer."""
    truncate: Count | None = None
    """Trains on sequences in pieces of this many steps. State carries over; gradients do not."""
    reduction: Literal["mean", "sum"] = "mean"
    """Over the examples of a batch. Steps and pixels are always summed."""
    dtype: np.dtype[Any] = np.dtype(np.float32)
