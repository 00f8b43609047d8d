"""Which parameters a run had from its caller, so that a rerun can be told from a changed script."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from confser.checkpoint import FlatViews
from confser.training.compute.ranked import digest_of

Edit = tuple[int, str]  # a step, and the digest of the parameters with which training went on from it


def digest_by_name(params: FlatViews) -> str:
    return digest_of(params[name] for name in sorted(params)).hex()


class Edits(NamedTuple):
    """Every time that `fit` or `pretrain` began with other parameters than the run had left."""

    made: tuple[Edit, ...] = ()
    left: str = ""  # the digest of the parameters as the run left them
    known_from: float = 0  # the step from which `made` is complete; release 0.1 kept no record

    @classmethod
    def saved_in(cls, progress: Mapping[str, Any]) -> "Edits":
        return cls(**progress.get("edits", {"known_from": math.inf}))

    def with_any_edit(self, step: int, params: FlatViews) -> "Edits":
        """With the present parameters as an edit, if they are one."""
        now = digest_by_name(params)
        return self if now == self.left else self._replace(made=(*self.made, (step, now)), left=now)

    def left_with(self, params: FlatViews) -> "Edits":
        return self._replace(left=digest_by_name(params))

    def first_departure(self, later: "Edits", step: int) -> int | None:
        """The step at which a `later` state of the run went on with other parameters than this, at `step`."""
        ours, theirs = set(self.made), set(later.made)
        # A script may yet make those that the later state has from this step on.
        steps = [at for at, _ in ours - theirs] + [at for at, _ in theirs - ours if at < step]
        return min((at for at in steps if at >= max(self.known_from, later.known_from)), default=None)
