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
    """Stands for one of the parts into which each batch is split. `cpus` makes them.

    The number of devices decides the order of the sums, and so the last bits of a run. Which threads or
    processes compute the parts does not.

    Args:
        kind: Only "cpu", since the trainer runs on numpy.
    """

    kind: str = "cpu"

    def validate(self) -> None:
        if self.kind != "cpu":
            raise ConfigError(
                f"kind: the trainer runs on numpy, so it has no {self.kind!r} device, only 'cpu'; "
                "to train on a GPU, keep your PyTorch or JAX loop and save it with confser"
            )


def cpus(count: int) -> tuple[Device, ...]:
    """The `devices` of a training config that splits each batch into parts.

    Args:
        count: The number of parts.

    Returns:
        That many devices.

    Raises:
        ConfigError: If the count is not a whole number from 1 to 4096.

    Examples:
        >>> config = cs.TrainingConfig(cs.MSE(), devices=cs.cpus(4))
        >>> len(config.devices)
        4
    """
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or not 1 <= count <= MOST_DEVICES:
        raise ConfigError(
            f"the number of devices must be a whole number from 1 to {MOST_DEVICES}, not {count!r}"
        )
    return (Device(),) * count


@register("confser.Initialize")
class Initialize(Config):
    """Gives another initializer to the parameters that a selector picks.

    If several in a training config match a parameter, the last one wins.

    Args:
        selector: Picks the parameters. A trainer refuses one that matches none.
        initializer: What draws their first values.

    Examples:
        >>> ones = cs.Initialize(cs.Role("bias"), cs.ConstantInit(1.0))
        >>> model = cs.Sequential([cs.Dense(2)], cs.FeedForward(3))
        >>> cs.Trainer(model, cs.TrainingConfig(cs.MSE(), initializers=[ones])).params["layer0/bias"].tolist()
        [1.0, 1.0]
    """

    selector: Selector
    initializer: Initializer


@register("confser.TrainingConfig")
class TrainingConfig(Config):
    """All that decides how a model is trained, apart from the data.

    Args:
        loss: One loss for every output, or a list with one for each. Their sum is minimized.
        updater: The update rule.
        batch_size: How many examples make a batch. An epoch's last batch may have fewer.
        seed: Decides the first parameters, the order of the examples and all noise, such as dropout.
        shuffle: Whether each epoch takes the examples in a new random order.
        regularization: Penalties on the parameters.
        gradient_normalization: How gradients are clipped or rescaled, if at all.
        constraints: Limits that are put on the parameters after each step.
        rules: Other settings for some parameters. See [`Rule`][confser.optim.Rule].
        initializers: Other initializers for some parameters.
        normalizer: One for every input, or a list with one or None for each. One that is not yet fitted is
            fitted to the first data that the run trains on with `fit` or `pretrain`.
        label_normalizer: Likewise for the labels. Predictions are brought back to the labels' own units.
        evaluators: The metrics of each epoch, besides the loss.
        listeners: What is told of the run's progress. A list of your own replaces the default ones.
        devices: The parts into which each batch is split, such as `cs.cpus(4)`.
        accumulate: How many batches make one update. An epoch's last update may have fewer.
        truncate: Trains on sequences in pieces of this many steps. State carries over, but gradients do not.
        reduction: Whether the loss is the mean or the sum over a batch's examples. Steps and pixels are
            always summed.
        dtype: That of the parameters: float16, float32 or float64.

    Examples:
        >>> config = cs.TrainingConfig(cs.CrossEntropy(), cs.Adam(1e-2), evaluators=[cs.Accuracy()])
        >>> cs.from_json(cs.to_json(config)) == config
        True
    """

    loss: Loss | Sequence[Loss]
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
    label_normalizer: Normalizers = None
    evaluators: Sequence[Evaluator] = ()
    listeners: Sequence[Listener] = (ProgressBar(), History())
    devices: Annotated[Sequence[Device], Length(min=1, max=MOST_DEVICES)] = cpus(1)
    accumulate: Count = 1
    truncate: Count | None = None
    reduction: Literal["mean", "sum"] = "mean"
    dtype: np.dtype[Any] = np.dtype(np.float32)
