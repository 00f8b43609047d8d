"""Ranks that restore together each read their own part, and then all change their targets, or none does."""

from collections.abc import Iterable
from types import TracebackType
from typing import Any, Self

from confser.checkpoint.arrays.ranks import Alone, Ranks, current_ranks
from confser.checkpoint.format.header import ForeignFileError
from confser.checkpoint.read.views import names_in
from confser.checkpoint.tree.kinds import is_spanned
from confser.checkpoint.tree.nodes import places
from confser.errors import CheckpointMismatchError, CorruptCheckpointError, from_rank, portable

_RESTORING = "restoring"


def restoring_ranks(given: Ranks | None, target: Any) -> Ranks:
    """Those that restore the target between them."""
    current = given or current_ranks()
    return current if given or is_spanned(current, target) else Alone()


class Agreement:
    """Within its block, an error before `reach` is every rank's."""

    def __init__(self, ranks: Ranks, target: Any) -> None:
        self._ranks, self._is_open = ranks, ranks.size > 1
        self.divides: bool = self._is_open and ranks.consult(
            _RESTORING, lambda: names_in(target), lambda names: [len(set(names)) > 1] * ranks.size
        )
        """Whether their targets have different names, as the stages of a pipeline do."""

    def include(self, ranks: Ranks) -> None:
        """For ranks that find only in the checkpoint that they restore together."""
        self._ranks, self._is_open = ranks, ranks.size > 1

    def reach(self, left: Iterable[str]) -> None:
        """Say that all is verified, apart from the arrays that are `left` to other ranks."""
        if self._is_open:
            self._is_open = False
            self._ranks.consult(_RESTORING, lambda: (None, sorted(left)), self._answer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if not (self._is_open and isinstance(error, Exception)):
            return

        def report() -> tuple[Any, tuple[str, ...]]:
            # Damage makes a folder go back a step, which ranks may do only if none has another error.
            if isinstance(error, CorruptCheckpointError | ForeignFileError):
                return portable(error.as_a(CorruptCheckpointError)), ()
            raise error

        try:
            self._ranks.consult(_RESTORING, report, self._answer)
        except CorruptCheckpointError:
            return  # Its own error says more.

    def _answer(self, reports: list[Any]) -> list[None]:
        for rank, (damage, _) in enumerate(reports):
            if damage:
                raise from_rank(rank, *damage)
        if unwanted := sorted(set(reports[0][1]).intersection(*(left for _, left in reports[1:]))):
            raise CheckpointMismatchError(
                "the checkpoint does not fit the targets, which are unchanged: "
                f"no rank has {places(unwanted)}"
            )
        return [None] * len(reports)
