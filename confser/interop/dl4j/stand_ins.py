"""Configs that only an imported run needs. They are registered, so they are saved with it."""

from functools import cached_property
from typing import Annotated, Any, Self

from marshmallow.validate import Range

from confser.errors import ConfigError, Remedy
from confser.nn import Loss
from confser.optim import Schedule
from confser.optim.scalars import Finite
from confser.preprocessors import Normalizer
from confser.preprocessors.workspace import Array
from confser.serial import register, replace


@register("confser.UnknownSchedule")
class UnknownSchedule(Schedule):
    """Stands for a number that the file does not settle. Training with it is an error.

    Args:
        reason: What is missing, for the error's message.
    """

    reason: str

    def __call__(self, iteration: int, epoch: int = 0) -> float:
        remedy = Remedy("reconfigure", "or replace the setting with run.reconfigure(...)")
        raise ConfigError(f"this run cannot be trained yet: {self.reason}", remedy=remedy)


@register("confser.UnknownLoss")
class UnknownLoss(Loss):
    """Stands for a loss that has no translation. The run predicts, but cannot train or evaluate.

    Attributes:
        reason: Why there is none, for the error's message.
    """

    reason: str

    _takes_indices = True

    def measure(self, a: Array, y: Array) -> tuple[Array, Array]:
        remedy = Remedy("loss", "set one with run.reconfigure(loss=...)")
        raise ConfigError(f"this run has no loss yet: {self.reason}", remedy=remedy)


@register("confser.AlongFirstAxis")
class AlongFirstAxis(Normalizer):
    """Runs `base` along axis 1 of a batch, as DL4J does even where the channels come last.

    Args:
        base: The normalizer.
    """

    base: Normalizer

    @property
    def fitted(self) -> bool:
        return self.base.fitted

    def fit(self, batches: Any, axis: int = 1) -> Self:
        return replace(self, base=self.base.fit(batches, 1))

    def normalize(self, x: Array, axis: int) -> Array:
        return self.base.normalize(x, 1)

    def denormalize(self, x: Array, axis: int) -> Array:
        return self.base.denormalize(x, 1)


@register("confser.ScaledSchedule")
class ScaledSchedule(Schedule):
    """Another schedule, multiplied by a number.

    Args:
        base: The schedule.
        factor: The number.
    """

    base: Schedule
    factor: Finite

    def __call__(self, iteration: int, epoch: int = 0) -> float:
        return self.base(iteration, epoch) * self.factor


@register("confser.CompoundSchedule")
class CompoundSchedule(Schedule):
    """A rate that each step multiplies by a factor, as old releases of DL4J decay theirs.

    Args:
        initial: The value before `start`.
        factor: What each step multiplies the value of the step before by.
        start: The first step that does so.
    """

    initial: Finite
    factor: Schedule
    start: Annotated[int, Range(min=0)] = 0

    def __call__(self, iteration: int, epoch: int = 0) -> float:
        reached, value = self._latest[0]
        if reached > iteration:
            reached, value = self.start - 1, self.initial
        for step in range(reached + 1, iteration + 1):
            value *= self.factor(step)
        self._latest[0] = max(reached, iteration), value
        return value

    @cached_property
    def _latest(self) -> list[tuple[int, float]]:
        """Spares a run the whole product at every step."""
        return [(self.start - 1, self.initial)]
