"""Numbers that change over a run. In the equations, k is the iteration or the epoch, counted from 0."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from itertools import pairwise
from typing import Annotated, Literal

from marshmallow.validate import Range

from confser.errors import ConfigError
from confser.optim.engine.numbers import each_step
from confser.optim.scalars import ANY_FINITE, Bounds, Count, Finite, NotNegative, Positive, bounds_of, power
from confser.serial import Config, register


class Schedule(Config):
    """The base of numbers that change over a run, such as a learning rate.

    A schedule is a pure function of the counters, so a resumed run cannot lose its place. Call it as
    `schedule(iteration, epoch=0)`. In the formulas of the built-in schedules, k is the iteration or, with
    `by="epoch"`, the epoch. Both count from 0. A subclass defines `__call__`.

    Examples:
        >>> @cs.register("acme.Harmonic")
        ... class Harmonic(cs.Schedule):
        ...     def __call__(self, iteration, epoch=0):
        ...         return 1 / (iteration + 1)
        >>> cs.Sgd(Harmonic()).rate(iteration=3)
        0.25
    """

    def __call__(self, iteration: int, epoch: int = 0) -> float:
        raise NotImplementedError


def value_at(setting: float | Schedule, iteration: int, epoch: int) -> float:
    """The current value of a setting that may be scheduled."""
    if not isinstance(setting, Schedule):
        return setting
    return _evaluate(setting, iteration, epoch, ANY_FINITE, "a schedule")


def field_at(config: Config, name: str, iteration: int, epoch: int) -> float:
    """The current value of a field, whose range holds for a schedule as it does for a number."""
    setting: float | Schedule = getattr(config, name)
    if isinstance(setting, float) or not isinstance(setting, Schedule):
        return setting
    owner: type = type(config)
    return _evaluate(setting, iteration, epoch, bounds_of(owner, name), name)


@each_step
def _evaluate(schedule: Schedule, iteration: int, epoch: int, bounds: Bounds, name: str) -> float:
    try:
        value = float(schedule(iteration, epoch))
    except (OverflowError, ZeroDivisionError) as error:
        raise ConfigError(f"{schedule!r} fails at iteration {iteration}, epoch {epoch}: {error}") from error
    if not bounds[0] <= value <= bounds[1]:
        raise ConfigError(
            f"{schedule!r} gives {value} at iteration {iteration}, epoch {epoch}, "
            f"which is out of range for {name}"
        )
    return value


class _Counted(Schedule):
    _: KW_ONLY
    by: Literal["iteration", "epoch"] = "iteration"

    def _count(self, iteration: int, epoch: int) -> int:
        return iteration if self.by == "iteration" else epoch

    def _restarted(self, schedule: float | Schedule, start: int, iteration: int, epoch: int) -> float:
        """The value of a schedule whose k is 0 where this one's is `start`."""
        if self.by == "iteration":
            return value_at(schedule, iteration - start, epoch)
        return value_at(schedule, iteration, epoch - start)


class _Curve(_Counted):
    def __call__(self, iteration: int, epoch: int = 0) -> float:
        return self._at(self._count(iteration, epoch))

    def _at(self, k: int) -> float:
        raise NotImplementedError


@register("confser.FixedSchedule")
class FixedSchedule(Schedule):
    """A value that never changes. A plain number does the same.

    Args:
        value: The value.

    Examples:
        >>> schedule = cs.FixedSchedule(0.1)
        >>> [round(schedule(k), 4) for k in range(3)]
        [0.1, 0.1, 0.1]
    """

    value: Finite

    def __call__(self, iteration: int, epoch: int = 0) -> float:
        return self.value


@register("confser.ExponentialSchedule")
class ExponentialSchedule(_Curve):
    """Multiplies the value by a factor at regular intervals.

        initial · factor^⌊k / every⌋

    Args:
        initial: The value at k = 0.
        factor: What each interval multiplies the value by.
        every: The length of an interval.
        steps: The k from which the value stays, if any.
        by: Whether k counts iterations or epochs.

    Examples:
        >>> schedule = cs.ExponentialSchedule(1.0, 0.5, every=2)
        >>> [round(schedule(k), 4) for k in range(5)]
        [1.0, 1.0, 0.5, 0.5, 0.25]
    """

    initial: Finite
    factor: NotNegative
    every: Positive = 1.0
    steps: Count | None = None

    def _at(self, k: int) -> float:
        k = k if self.steps is None else min(k, self.steps)
        return self.initial * power(self.factor, math.floor(k / self.every))


@register("confser.InverseSchedule")
class InverseSchedule(_Curve):
    """Falls as a power of time.

        initial / (1 + gamma · k)^power

    Args:
        initial: The value at k = 0.
        gamma: How fast it falls.
        power: The exponent.
        by: Whether k counts iterations or epochs.

    Examples:
        >>> schedule = cs.InverseSchedule(1.0, gamma=1.0)
        >>> [round(schedule(k), 4) for k in range(4)]
        [1.0, 0.5, 0.3333, 0.25]
    """

    initial: Finite
    gamma: NotNegative
    power: Finite = 1.0

    def _at(self, k: int) -> float:
        return self.initial / power(1 + self.gamma * k, self.power)


@register("confser.PolynomialSchedule")
class PolynomialSchedule(_Curve):
    """Goes from one value to another along a polynomial, by default a straight line.

        final + (initial − final) · (1 − k / steps)^power

    Args:
        initial: The value at k = 0.
        steps: How long it takes to reach `final`.
        final: The value from k = `steps` on.
        power: The exponent.
        by: Whether k counts iterations or epochs.

    Examples:
        >>> schedule = cs.PolynomialSchedule(1.0, steps=4)
        >>> [round(schedule(k), 4) for k in range(6)]
        [1.0, 0.75, 0.5, 0.25, 0.0, 0.0]
    """

    initial: Finite
    steps: Count
    final: Finite = 0.0
    power: NotNegative = 1.0

    def _at(self, k: int) -> float:
        if k >= self.steps:
            return self.final
        return self.final + (self.initial - self.final) * power(1 - k / self.steps, self.power)


@register("confser.CosineSchedule")
class CosineSchedule(_Curve):
    """Goes from one value to another along half a cosine wave.

        final + (initial − final) · (1 + cos(π · k / steps)) / 2

    Args:
        initial: The value at k = 0.
        steps: How long it takes to reach `final`.
        final: The value from k = `steps` on.
        by: Whether k counts iterations or epochs.

    Examples:
        >>> schedule = cs.CosineSchedule(1.0, steps=3)
        >>> [round(schedule(k), 4) for k in range(5)]
        [1.0, 0.75, 0.25, 0.0, 0.0]
    """

    initial: Finite
    steps: Count
    final: Finite = 0.0

    def _at(self, k: int) -> float:
        if k >= self.steps:
            return self.final
        return self.final + (self.initial - self.final) * (1 + math.cos(math.pi * k / self.steps)) / 2


@register("confser.SigmoidSchedule")
class SigmoidSchedule(_Curve):
    """Rises from 0 to a peak, or falls from it, along a logistic curve.

        peak / (1 + exp(−gamma · (k − middle)))

    Args:
        peak: The value that the curve approaches at its high end.
        gamma: The steepness. The curve falls if it is negative.
        middle: The k at which the value is half the peak.
        by: Whether k counts iterations or epochs.

    Examples:
        >>> schedule = cs.SigmoidSchedule(1.0, gamma=-1.0, middle=1)
        >>> [round(schedule(k), 4) for k in range(3)]
        [0.7311, 0.5, 0.2689]
    """

    peak: Finite
    gamma: Finite
    middle: Finite

    def _at(self, k: int) -> float:
        # math.exp raises above about 709, where the curve is 0 for every purpose.
        return self.peak / (1 + math.exp(min(-self.gamma * (k - self.middle), 700)))


@register("confser.PiecewiseSchedule")
class PiecewiseSchedule(_Curve):
    """Jumps from one constant value to the next.

    Args:
        values: Each value, under the k from which it holds. The first key must be 0.
        by: Whether k counts iterations or epochs.

    Examples:
        >>> schedule = cs.PiecewiseSchedule({0: 0.1, 2: 0.01})
        >>> [round(schedule(k), 4) for k in range(4)]
        [0.1, 0.1, 0.01, 0.01]
    """

    values: Mapping[int, Finite]

    def validate(self) -> None:
        if min(self.values, default=None) != 0:
            raise ConfigError(f"values: the keys must start at 0, but they are {sorted(self.values)}")

    def _at(self, k: int) -> float:
        return self.values[max(start for start in self.values if start <= k)]


@register("confser.CyclicalSchedule")
class CyclicalSchedule(_Curve):
    """Rises and falls in straight lines, again and again.

    The height above `low` is multiplied by cycle_decay^(cycles finished) · step_decay^k.

    Args:
        low: The value at which each cycle starts.
        high: The value at the peak.
        up: How long the rise takes.
        down: How long the fall takes. By default it is as long as the rise.
        cycle_decay: What each cycle multiplies the height by.
        step_decay: What each step multiplies the height by.
        by: Whether k counts iterations or epochs.

    Examples:
        >>> schedule = cs.CyclicalSchedule(0.0, 1.0, up=2, cycle_decay=0.5)
        >>> [round(schedule(k), 4) for k in range(8)]
        [0.0, 0.5, 1.0, 0.5, 0.0, 0.25, 0.5, 0.25]
    """

    low: Finite
    high: Finite
    up: Count
    down: Count | None = None
    cycle_decay: NotNegative = 1.0
    step_decay: NotNegative = 1.0

    def _at(self, k: int) -> float:
        down = self.down or self.up
        cycle, position = divmod(k, self.up + down)
        height = position / self.up if position <= self.up else 1 - (position - self.up) / down
        decay = power(self.cycle_decay, cycle) * power(self.step_decay, k)
        return self.low + (self.high - self.low) * height * decay


@register("confser.OneCycleSchedule")
class OneCycleSchedule(_Curve):
    """Rises and falls in straight lines, and then decays below its starting value.

    The decay is low · factor^j, where j counts from 0. After `steps`, the whole cycle starts again.

    Args:
        low: The value at which each cycle starts.
        high: The value at the peak.
        steps: The length of the cycle, with its decay.
        annealing: How many of those steps the decay takes.
        factor: What each step of the decay multiplies the value by.
        by: Whether k counts iterations or epochs.

    Examples:
        >>> schedule = cs.OneCycleSchedule(1.0, 3.0, steps=7, annealing=3)
        >>> [round(schedule(k), 4) for k in range(8)]
        [1.0, 2.0, 3.0, 2.0, 1.0, 0.1, 0.01, 1.0]
    """

    low: Finite
    high: Finite
    steps: Count
    annealing: Annotated[int, Range(min=0)] = 0
    factor: NotNegative = 0.1

    def validate(self) -> None:
        if self.steps - self.annealing < 2:
            raise ConfigError(
                f"annealing: {self.annealing} of {self.steps} steps leaves none to rise and fall"
            )

    def _at(self, k: int) -> float:
        position = k % self.steps
        half = (self.steps - self.annealing) // 2
        if position < 2 * half:
            return self.high - (self.high - self.low) * abs(position - half) / half
        return self.low * power(self.factor, max(0, position - self.steps + self.annealing))


@register("confser.RampSchedule")
class RampSchedule(_Counted):
    """Fades in a value or a schedule, which itself runs from the start.

        base · min(1, (k + 1) / steps)

    Args:
        base: The value or schedule.
        steps: How long the fading takes.
        by: Whether k counts iterations or epochs.

    Examples:
        >>> schedule = cs.RampSchedule(1.0, steps=4)
        >>> [round(schedule(k), 4) for k in range(5)]
        [0.25, 0.5, 0.75, 1.0, 1.0]
    """

    base: Finite | Schedule
    steps: Count

    def __call__(self, iteration: int, epoch: int = 0) -> float:
        fraction = min(1.0, (self._count(iteration, epoch) + 1) / self.steps)
        return value_at(self.base, iteration, epoch) * fraction


@register("confser.WarmupSchedule")
class WarmupSchedule(_Counted):
    """Goes in a straight line to the first value of a schedule, which starts only then.

    Args:
        base: The value or schedule that follows. Its own k is 0 when the warm-up ends.
        steps: How long the warm-up takes.
        initial: The value at k = 0.
        by: Whether k counts iterations or epochs.

    Examples:
        >>> schedule = cs.WarmupSchedule(cs.ExponentialSchedule(1.0, 0.5), steps=2)
        >>> [round(schedule(k), 4) for k in range(5)]
        [0.0, 0.5, 1.0, 0.5, 0.25]
    """

    base: Finite | Schedule
    steps: Count
    initial: Finite = 0.0

    def __call__(self, iteration: int, epoch: int = 0) -> float:
        k = self._count(iteration, epoch)
        target = self._restarted(self.base, min(k, self.steps), iteration, epoch)
        return target if k >= self.steps else self.initial + (target - self.initial) * k / self.steps


@register("confser.JoinSchedule")
class JoinSchedule(_Counted):
    """Runs several schedules in turn, each from its own k = 0.

    Args:
        schedules: The values or schedules.
        boundaries: The k at which each one after the first starts, in rising order.
        by: Whether k counts iterations or epochs.

    Examples:
        >>> schedule = cs.JoinSchedule([2.0, cs.ExponentialSchedule(1.0, 0.5)], boundaries=[2])
        >>> [round(schedule(k), 4) for k in range(4)]
        [2.0, 2.0, 1.0, 0.5]
    """

    schedules: Sequence[Finite | Schedule]
    boundaries: Sequence[Count]

    def validate(self) -> None:
        if len(self.boundaries) != len(self.schedules) - 1:
            raise ConfigError(
                f"boundaries: there must be one between each two of the {len(self.schedules)} schedules, "
                f"but there are {len(self.boundaries)}"
            )
        if any(later <= earlier for earlier, later in pairwise(self.boundaries)):
            raise ConfigError(f"boundaries: {list(self.boundaries)} do not rise")

    def __call__(self, iteration: int, epoch: int = 0) -> float:
        index = bisect_right(self.boundaries, self._count(iteration, epoch))
        start = self.boundaries[index - 1] if index else 0
        return self._restarted(self.schedules[index], start, iteration, epoch)
