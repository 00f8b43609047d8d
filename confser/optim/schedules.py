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
    """A pure function of the counters. It has no state, so a resumed run cannot lose its place."""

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
    """`value`, always."""

    value: Finite

    def __call__(self, iteration: int, epoch: int = 0) -> float:
        return self.value


@register("confser.ExponentialSchedule")
class ExponentialSchedule(_Curve):
    """initial · factor^⌊k / every⌋, held from k = `steps` on if that is given."""

    initial: Finite
    factor: NotNegative
    every: Positive = 1.0
    steps: Count | None = None

    def _at(self, k: int) -> float:
        k = k if self.steps is None else min(k, self.steps)
        return self.initial * power(self.factor, math.floor(k / self.every))


@register("confser.InverseSchedule")
class InverseSchedule(_Curve):
    """initial / (1 + gamma · k)^power"""

    initial: Finite
    gamma: NotNegative
    power: Finite = 1.0

    def _at(self, k: int) -> float:
        return self.initial / power(1 + self.gamma * k, self.power)


@register("confser.PolynomialSchedule")
class PolynomialSchedule(_Curve):
    """final + (initial − final) · (1 − k / steps)^power, then `final`. The default is a straight line."""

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
    """final + (initial − final) · (1 + cos(π · k / steps)) / 2, then `final`."""

    initial: Finite
    steps: Count
    final: Finite = 0.0

    def _at(self, k: int) -> float:
        if k >= self.steps:
            return self.final
        return self.final + (self.initial - self.final) * (1 + math.cos(math.pi * k / self.steps)) / 2


@register("confser.SigmoidSchedule")
class SigmoidSchedule(_Curve):
    """peak / (1 + exp(−gamma · (k − middle))), which falls if gamma is negative."""

    peak: Finite
    gamma: Finite
    middle: Finite

    def _at(self, k: int) -> float:
        # math.exp raises above about 709, where the curve is 0 for every purpose.
        return self.peak / (1 + math.exp(min(-self.gamma * (k - self.middle), 700)))


@register("confser.PiecewiseSchedule")
class PiecewiseSchedule(_Curve):
    """The entry of `values` with the largest key that is at most k."""

    values: Mapping[int, Finite]

    def validate(self) -> None:
        if min(self.values, default=None) != 0:
            raise ConfigError(f"values: the keys must start at 0, but they are {sorted(self.values)}")

    def _at(self, k: int) -> float:
        return self.values[max(start for start in self.values if start <= k)]


@register("confser.CyclicalSchedule")
class CyclicalSchedule(_Curve):
    """Triangles from `low` to `high` in `up` steps and back in `down` (by default as many).

    The height is multiplied by cycle_decay^(cycles finished) · step_decay^k.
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
    """Every `steps`: a triangle from `low` to `high` and back, then low · factor^j for `annealing` steps."""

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
    """base · min(1, (k + 1) / steps): `base` runs from the start, and fades in."""

    base: Finite | Schedule
    steps: Count

    def __call__(self, iteration: int, epoch: int = 0) -> float:
        fraction = min(1.0, (self._count(iteration, epoch) + 1) / self.steps)
        return value_at(self.base, iteration, epoch) * fraction


@register("confser.WarmupSchedule")
class WarmupSchedule(_Counted):
    """A straight line from `initial` to the first value of `base`, which starts after those `steps`."""

    base: Finite | Schedule
    steps: Count
    initial: Finite = 0.0

    def __call__(self, iteration: int, epoch: int = 0) -> float:
        k = self._count(iteration, epoch)
        target = self._restarted(self.base, min(k, self.steps), iteration, epoch)
        return target if k >= self.steps else self.initial + (target - self.initial) * k / self.steps


@register("confser.JoinSchedule")
class JoinSchedule(_Counted):
    """`schedules` in turn. At each of the `boundaries` the next one starts, from its own k = 0."""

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
