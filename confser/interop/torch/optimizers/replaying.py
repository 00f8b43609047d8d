"""Under new settings, finds the rates of the place in the schedule by stepping to it from the start.

Most of torch's schedulers compute each rate from the last one, so the saved rate would lead them astray.
"""

import warnings
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.optim import Optimizer

from confser.checkpoint import Fill, Restoration, Snapshot
from confser.errors import CheckpointMismatchError
from confser.interop.torch import internals
from confser.interop.torch.optimizers.options import set_options


class Place(NamedTuple):
    """A scheduler's state dict, and the options that it drives in each group."""

    state: dict[str, Any]
    options: list[dict[str, Any]]


class Schedule(NamedTuple):
    scheduler: Any
    start: Place
    state: dict[str, Any]
    """The state dict that it will load."""
    path: str


def driven_options(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [
        {
            key: deepcopy(group[key])
            for key in (("lr", "momentum", "betas") if "max_momentum" in group else ("lr",))
            if key in group
        }
        for group in optimizer.param_groups
    ]


def entries(
    state: dict[str, Any], owner: Any, prefix: str = ""
) -> Iterator[tuple[str, dict[str, Any], str, Any]]:
    """Each value's name, dict, key and owner, also within the schedulers that it chains."""
    inner = list(internals.chained(owner))
    for key, value in state.items():
        if isinstance(value, list) and inner and len(value) == len(inner) and {dict} == set(map(type, value)):
            for number, (each, scheduler) in enumerate(zip(value, inner, strict=True)):
                yield from entries(each, scheduler, f"{prefix}{key}/{number}/")
        else:
            yield f"{prefix}{key}", state, key, owner


def replayed(optimizer: Optimizer, schedules: Sequence[Schedule]) -> list[Place]:
    """Where each has the counters of torch's that go with its saved place. It changes nothing."""
    rates = [group["lr"] for group in optimizer.param_groups]
    snapshot = Snapshot([each.scheduler for each in schedules], rates)
    try:
        for scheduler, start, state, _ in schedules:
            scheduler.load_state_dict(deepcopy(start.state))
            internals.skip_towards(scheduler, int(state["last_epoch"]))
            for group, options in zip(optimizer.param_groups, deepcopy(start.options), strict=False):
                group.update(options)
        with warnings.catch_warnings(action="ignore"):  # That the optimizer has not stepped.
            left = [int(each.state["last_epoch"]) - int(each.scheduler.last_epoch) for each in schedules]
            for done in range(max(left)):
                for schedule, count in zip(schedules, left, strict=True):
                    if done < count:
                        _step(schedule)
        return [Place(_counters(each.scheduler), driven_options(optimizer)) for each in schedules]
    finally:
        snapshot.put_back()


def _step(schedule: Schedule) -> None:
    try:
        schedule.scheduler.step()
    except (ValueError, LookupError, ArithmeticError) as error:
        raise CheckpointMismatchError(
            f"the script's schedule {schedule.path!r} cannot reach the checkpoint's step "
            f"{schedule.state['last_epoch']}: {error}"
        ) from error


def _counters(scheduler: Any) -> dict[str, Any]:
    found = entries(scheduler.state_dict(), scheduler)
    return {name: deepcopy(place[key]) for name, place, key, _ in found if key in internals.SCHEDULER_STATE}


@dataclass(eq=False)
class Replay(Restoration):
    optimizer: Optimizer
    kept: set[tuple[int, str]]
    """The groups and options for which the script's values stay."""
    schedules: list[Schedule] = field(default_factory=list)
    has_new: bool = False
    """Whether any of them has new settings."""
    _options: list[dict[str, Any]] = field(default_factory=list)

    def begin(self) -> Iterator[Fill]:
        if self.has_new or any("lr" in key for _, key in self.kept):
            for schedule, reached in zip(
                self.schedules, replayed(self.optimizer, self.schedules), strict=True
            ):
                self._options = reached.options
                for name, place, key, _ in entries(schedule.state, schedule.scheduler):
                    place[key] = reached.state.get(name, place[key])
        return iter(())

    def finish(self) -> None:
        set_options(self.optimizer, self._options)
