"""The options of an optimizer's groups, which the run and the script may both change."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from confser.checkpoint import Judge, Matcher, Restoration, mark, same

NO_OPTIONS = ("params", "param_names")
_SET_BY_SCHEDULERS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr")


def options_of(optimizer: Optimizer) -> dict[str, Any]:
    groups = enumerate(optimizer.param_groups)
    return {
        f"param_groups/{at}/{key}": group[key]
        for at, group in groups
        for key in group
        if key not in NO_OPTIONS
    }


def set_options(
    optimizer: Optimizer, groups: Sequence[Mapping[str, Any]], dropped: Collection[tuple[int, str]] = ()
) -> None:
    written = set()
    for ours, saved in zip(optimizer.param_groups, groups, strict=False):
        for key in [key for key in saved if key not in NO_OPTIONS]:
            old: Any = ours.get(key)
            new = saved[key]
            is_tensor = isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)
            if not is_tensor or (old.shape, old.dtype) != (new.shape, new.dtype):
                ours[key] = new
            elif id(old) not in written:
                written.add(id(old))
                old.copy_(new)  # A compiled step holds on to it.
            elif not torch.equal(old, new.to(old.device)):  # The groups began with one tensor.
                ours[key] = new
    for number, key in dropped:
        optimizer.param_groups[number].pop(key, None)


@dataclass(eq=False)
class SetOptions(Restoration):
    optimizer: Optimizer
    groups: list[dict[str, Any]]
    dropped: Collection[tuple[int, str]]

    def finish(self) -> None:
        set_options(self.optimizer, self.groups, self.dropped)


class OptionJudge:
    """Chooses between each group's saved options and the script's."""

    def __init__(self, optimizer: Optimizer, judge: Judge, matcher: Matcher) -> None:
        self._optimizer, self._judge, self._defaults = optimizer, judge, judge.notes.get("defaults")
        schedulers = [peer for _, peer in matcher.peers if isinstance(peer, LRScheduler)]
        self._is_scheduled = any(each.optimizer.param_groups is optimizer.param_groups for each in schedulers)
        self.kept: set[tuple[int, str]] = matcher.peers.memo.setdefault(kept_options_key(optimizer), set())
        self.dropped: list[tuple[int, str]] = []
        """Those that the run made after this checkpoint, or had deleted by then."""

    def chosen(self, number: int, saved: dict[str, Any]) -> dict[str, Any]:
        ours, chosen = self._optimizer.param_groups[number], dict(saved)
        built = self._judge.built
        for key in [key for key in ours if key not in NO_OPTIONS and key not in saved]:
            name = f"param_groups/{number}/{key}"
            if name in self._judge.changed or (name not in built.marks and built.is_exact):
                self.dropped.append((number, key))
        for key in [key for key in ours if key not in NO_OPTIONS and key in saved]:
            name, theirs, now = (
                f"param_groups/{number}/{key}",
                _option_mark(saved[key]),
                _option_mark(ours[key]),
            )
            if same(theirs, now):
                continue
            is_argument = self._is_argument(key, saved, ours)
            verdict = self._judge.verdict(
                name, mark(saved[key]), mark(ours[key]), is_argument=is_argument, in_state_dict=True
            )
            if not self._judge.restores(verdict, name, theirs, now):
                chosen[key] = ours[key]
                self.kept.add((number, key))
        return chosen

    def _is_argument(self, key: str, saved: Mapping[str, Any], ours: Mapping[str, Any]) -> bool:
        """With no record: whether the difference is the script's, as far as the checkpoint tells."""
        if key == "lr" and "initial_lr" in saved and "initial_lr" in ours:
            return not same(mark(saved["initial_lr"]), mark(ours["initial_lr"]))
        if key in ("momentum", "betas") and "max_momentum" in saved:  # A cyclic schedule sets them.
            return False
        default = self._judge.built.extras["defaults"].get(key)
        if self._defaults is not None and same(default, mark(ours[key])):
            return not same(default, self._defaults.get(key))
        if key == "lr" and self._is_scheduled:
            return False
        return key in self._judge.built.extras["defaults"] or key in _SET_BY_SCHEDULERS


def kept_options_key(optimizer: Optimizer) -> Any:
    """Under which a restore's memo has the groups and options for which the script's values stay."""
    return OptionJudge, id(optimizer.param_groups)


def _option_mark(value: Any) -> Any:
    """A rate may be a tensor, and is shown as a number."""
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else mark(value)
