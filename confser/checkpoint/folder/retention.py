"""Which checkpoints of a folder to keep."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import filterfalse, islice
from math import nan
from pathlib import Path
from typing import Annotated, Literal

from marshmallow.validate import Range

from confser.serial import Config, register


@dataclass(frozen=True, slots=True, eq=False)
class SavedStep:
    step: int
    path: Path
    metrics: Mapping[str, float]
    superseded: bool = False
    """Its step was saved again with other content. It is still here only because of its metrics."""


IsSound = Callable[[SavedStep], bool]


class Retention(Config):
    """The base of the policies that choose which checkpoints of a folder stay.

    A checkpoint stays if any of the store's policies selects it. The one that was just saved always stays.

    Examples:
        >>> @cs.register("acme.First")
        ... class First(cs.Retention):
        ...     def select(self, saved, is_sound):
        ...         return saved[:1]
        >>> store = cs.Checkpoints("runs/a", keep=[First(), cs.Latest()])
        >>> paths = [store.save(step, {"step": step}) for step in range(5)]
        >>> store.steps()
        [0, 4]
    """

    def select(self, saved: Sequence[SavedStep], is_sound: IsSound) -> Iterable[SavedStep]:
        """Choose the checkpoints to keep.

        Args:
            saved: The folder's checkpoints in order of step. Each has a `step`, a `path` and `metrics`. It is
                `superseded` if its step was saved again, and it stays only for its metrics.
            is_sound: Tells whether one of them is undamaged. It may read a whole file, so ask only where that
                matters.

        Returns:
            Those of `saved` that stay.
        """
        raise NotImplementedError


@register("confser.Latest")
class Latest(Retention):
    """Keeps the sound checkpoints with the highest steps.

    Args:
        count: How many.
    """

    count: Annotated[int, Range(min=1)] = 1

    def select(self, saved: Sequence[SavedStep], is_sound: IsSound) -> Iterable[SavedStep]:
        return islice(
            (each for each in reversed(saved) if not each.superseded and is_sound(each)), self.count
        )


@register("confser.Best")
class Best(Retention):
    """Keeps the sound checkpoints with the best values of a metric.

    NaN is never best, and the earlier step wins a tie. While no sound checkpoint has the metric, all stay,
    and a save with only other metrics warns.

    Args:
        metric: A name in the `metrics` that you pass to `save`.
        count: How many.
        mode: Whether the lowest or the highest value is best.

    Examples:
        >>> store = cs.Checkpoints("runs/a", keep=[cs.Latest(), cs.Best("accuracy", mode="max")])
        >>> for step, accuracy in enumerate([0.5, 0.9, 0.7, 0.8]):
        ...     path = store.save(step, {"step": step}, metrics={"accuracy": accuracy})
        >>> store.steps()
        [1, 3]
    """

    metric: str
    count: Annotated[int, Range(min=1)] = 1
    mode: Literal["min", "max"] = "min"

    def select(self, saved: Sequence[SavedStep], is_sound: IsSound) -> Iterable[SavedStep]:
        # With none to go by, as when the name is misspelt, any of them could be the one that was meant.
        return list(islice(filter(is_sound, self.ranked(saved)), self.count)) or saved

    def ranked(self, saved: Sequence[SavedStep]) -> list[SavedStep]:
        """Those that have the metric, the best first."""
        metric = self.metric
        values = [each.metrics.get(metric, nan) for each in saved]
        rated = [at for at, value in enumerate(values) if value == value]
        return list(map(saved.__getitem__, sorted(rated, key=values.__getitem__, reverse=self.mode == "max")))


@register("confser.Every")
class Every(Retention):
    """Keeps the checkpoints at regular steps.

    Args:
        steps: A checkpoint stays if its step is a multiple of this.
    """

    steps: Annotated[int, Range(min=1)]

    def select(self, saved: Sequence[SavedStep], is_sound: IsSound) -> Iterable[SavedStep]:
        steps = self.steps
        return [each for each in saved if each.step % steps == 0 and not each.superseded]


def modes_of(policies: Sequence[Retention]) -> dict[str, str]:
    """For each metric, the mode of the first `Best` that goes by it."""
    return {policy.metric: policy.mode for policy in reversed(policies) if isinstance(policy, Best)}


def unwanted(policies: Sequence[Retention], saved: Sequence[SavedStep], is_sound: IsSound) -> list[SavedStep]:
    """Those that no policy keeps, nor would keep if they were sound."""
    kept: list[SavedStep] = []

    def keeping_unsound(each: SavedStep) -> bool:
        if not (sound := is_sound(each)):
            kept.append(each)
        return sound

    for policy in policies:
        kept += list(policy.select(saved, keeping_unsound))
    selected = set(kept)
    others = list(filterfalse(selected.__contains__, saved))
    if len(selected) + len(others) == len(saved):
        return others
    paths = {each.path for each in kept}  # A policy has given copies. Paths are slower to compare.
    return [each for each in others if each.path not in paths]
