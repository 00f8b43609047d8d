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
    """A checkpoint stays if any of a folder's policies selects it."""

    def select(self, saved: Sequence[SavedStep], is_sound: IsSound) -> Iterable[SavedStep]:
        """`saved` is in order of step. `is_sound` may read a whole file, so ask only where it matters."""
        raise NotImplementedError


@register("confser.Latest")
class Latest(Retention):
    """The `count` sound checkpoints with the highest steps."""

    count: Annotated[int, Range(min=1)] = 1

    def select(self, saved: Sequence[SavedStep], is_sound: IsSound) -> Iterable[SavedStep]:
        return islice(
            (each for each in reversed(saved) if not each.superseded and is_sound(each)), self.count
        )


@register("confser.Best")
class Best(Retention):
    """The `count` sound checkpoints that are best by a metric. NaN is never best; the earlier wins a tie."""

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
    """The checkpoints whose step is a multiple of `steps`."""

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
