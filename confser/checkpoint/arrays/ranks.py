"""A group of processes that save one checkpoint together, whatever carries their messages."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, TypeVar

from confser.errors import ConfserError, from_rank, portable

T = TypeVar("T")


class Ranks(ABC):
    """A group of processes that save and restore together, as one of them sees it.

    `TorchRanks` and `JaxRanks` are the usual ones. For another way of passing messages, a subclass sets
    `rank` and `size` and defines `exchange`. All ranks must make the same calls in the same order.
    """

    rank: int
    """The number of this process, from 0."""
    size: int
    """How many processes the group has."""
    private: frozenset[str] = frozenset()
    """The names of the adapters whose objects belong to one rank, even while all ranks' are equal."""

    @abstractmethod
    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value, in order of rank. Values are plain data, and lists may come back as tuples."""

    def share(self, doing: str, value: Any = None) -> list[Any]:
        """Like `exchange`, but an error if the ranks are not all `doing` the same."""
        topics, values = zip(*self.exchange((doing, value)), strict=True)
        require_same_topic(topics, self.rank)
        return list(values)

    def relay(self, doing: str, value: Any, answer: Callable[[list[Any]], Sequence[Any]]) -> Any:
        """Rank 0 calls `answer` with every rank's value, and each rank gets its item of the result."""
        values = self.share(doing, value)
        return self.share(doing, answer(values) if self.rank == 0 else None)[0][self.rank]

    def consult(
        self, doing: str, work: Callable[[], Any], answer: Callable[[list[Any]], Sequence[Any]]
    ) -> Any:
        """Like `relay`, for the results of `work`. If that or `answer` fails on any rank, all raise."""
        errors_here: list[Exception] = []

        def attempt(function: Callable[[], Any]) -> tuple[Any, Any]:
            try:
                return None, function()
            except Exception as error:
                errors_here.append(error)
                return (self.rank, *portable(error)), None

        def answer_all(attempts: list[Any]) -> list[Any]:
            failure = next((failure for failure, _ in attempts if failure), None)
            if not failure:
                failure, replies = attempt(lambda: answer([result for _, result in attempts]))
            return [(failure, None)] * self.size if failure else [(None, reply) for reply in replies]

        failure, reply = self.relay(doing, attempt(work), answer_all)
        if errors_here:
            raise errors_here.pop()
        if failure:
            raise from_rank(*failure)
        return reply

    def together(self, doing: str, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`. If it fails on any rank, all raise."""
        return list(self.consult(doing, work, lambda results: [results] * self.size))

    def aside(self) -> "Ranks | None":
        """The same group for another thread to talk in, if that can be. All ranks must ask for it."""
        return None

    def spans(self, value: Any) -> bool:
        """Whether other ranks hold parts of this object of a library, so that all must take part."""
        return False

    def first_claim(self, name: str, content: Callable[[], bytes]) -> int | None:
        """For a rank that saves by itself: the rank, if any, that has saved other content under this name.

        Each rank's first save to a name is held against the others' first, and so on. It waits for none.
        """
        return None


class Alone(Ranks):
    """A group of one. Pass `ranks=cs.Alone()` to save or restore in one process of a job that has several."""

    rank = 0
    size = 1

    def exchange(self, value: Any) -> list[Any]:
        return [value]


def require_same_topic(topics: Sequence[str], own: int) -> None:
    for rank, topic in enumerate(topics):
        if topic != topics[own]:
            raise ConfserError(
                f"rank {own} is {topics[own]}, but rank {rank} is {topic}; "
                "every rank must make the same calls"
            )


_finders: list[Callable[[], Ranks | None]] = []


def register_ranks(find: Callable[[], Ranks | None]) -> None:
    """Add a way to find the group that this process belongs to, for calls that name none."""
    _finders.append(find)


def current_ranks() -> Ranks:
    for library in "torch", "jax":
        # A tree of numpy arrays alone would not have loaded its adapters.
        if getattr(sys.modules.get(f"{library}.distributed"), "is_initialized", bool)():
            import_module(f"confser.interop.{library}")
    return next(filter(None, (find() for find in _finders)), None) or Alone()
