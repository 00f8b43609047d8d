"""Which checkpoints of a folder to keep."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from math import isnan
from pathlib import Path
from typing import Annotated, Literal

from marshmallow.validate import Range

from confser.serial import Config, register


@dataclass(frozen=True)
class SavedStep:
    step: int
    path: Path
    metrics: Mapping[str, float]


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
        return islice(filter(is_sound, reversed(saved)), self.count)


@register("confser.Best")
class Best(Retention):
    """The `count` sound checkpoints that are best by a metric. NaN is never best; the earlier wins a tie."""

    metric: str
    count: Annotated[int, Range(min=1)] = 1
    mode: Literal["min", "max"] = "min"

    def select(self, saved: Sequence[SavedStep], is_sound: IsSound) -> Iterable[SavedStep]:
        if not any(self.metric in each.metrics for each in saved):
            # The name may be misspelt, and then any of these could be the one that was meant.
            return [each for each in saved if each.metrics]
        rated = [
            each for each in saved if self.metric in each.metrics and not isnan(each.metrics[self.metric])
        ]
        rated.sort(key=lambda each: each.metrics[self.metric], reverse=self.mode == "max")
        return islice(filter(is_sound, rated), self.count)


@register("confser.Every")
class Every(Retention):
    """The checkpoints whose step is a multiple of `steps`."""

    steps: Annotated[int, Range(min=1)]

    def select(self, saved: Sequence[SavedStep], is_sound: IsSound) -> Iterable[SavedStep]:
        return [each for each in saved if each.step % self.steps == 0]
