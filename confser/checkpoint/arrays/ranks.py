"""A group of processes that save one checkpoint together, whatever carries their messages."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from confser import errors
from confser.errors import ConfserError

T = TypeVar("T")


class Ranks(ABC):
    """One process's view of its group. All ranks must make the same calls in the same order."""

    rank: int
    size: int
    private: frozenset[str] = frozenset()
    """The names of the adapters whose objects belong to one rank, even while all ranks' are equal."""

    @abstractmethod
    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value, in order of rank. Values are plain data, and lists may come back as tuples."""

    def share(self, doing: str, value: Any = None) -> list[Any]:
        """Like `exchange`, but an error if the ranks are not all `doing` the same."""
        topics, values = zip(*self.exchange((doing, value)), strict=True)
        for rank, topic in enumerate(topics):
            if topic != doing:
                raise ConfserError(
                    f"rank {self.rank} is {doing}, but rank {rank} is {topic}; "
                    "every rank must make the same calls"
                )
        return list(values)

    def together(self, doing: str, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`. If it fails on any rank, all raise."""
        try:
            result = work()
        except Exception as error:
            self.share(doing, (_portable(error), None))
            raise
        failures, results = zip(*self.share(doing, (None, result)), strict=True)
        for rank, failure in enumerate(failures):
            if failure:
                kind, message = failure
                raise getattr(errors, kind)(f"on rank {rank}: {message}")
        return list(results)


class Alone(Ranks):
    """A group of one, for a process that saves by itself although it has peers."""

    rank = 0
    size = 1

    def exchange(self, value: Any) -> list[Any]:
        return [value]


def _portable(error: Exception) -> tuple[str, str]:
    if not isinstance(error, ConfserError):
        return ConfserError.__name__, f"{type(error).__name__}: {error}"
    return next(base.__name__ for base in type(error).__mro__ if base.__module__ == errors.__name__), str(
        error
    )


_finders: list[Callable[[], Ranks | None]] = []


def register_ranks(find: Callable[[], Ranks | None]) -> None:
    """Add a way to find the group that this process belongs to, for calls that name none."""
    _finders.append(find)


def current_ranks() -> Ranks:
    return next(filter(None, (find() for find in _finders)), None) or Alone()
