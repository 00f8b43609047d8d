"""How objects of other libraries take part in a checkpoint."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any, ClassVar

Peers = Iterable[tuple[str, Any]]
"""The adapted objects in the tree that is being saved or restored, each with its path."""


def memo_of(peers: Peers) -> dict[Any, Any]:
    """For what several adapters work out alike. It lasts for one save or restore."""
    return getattr(peers, "memo", {})


run_notes: ContextVar[dict[Any, Any] | None] = ContextVar("run_notes", default=None)
"""For what adapters note of objects that each step builds anew. A folder sets it."""


@contextmanager
def noting_in(notes: dict[Any, Any]) -> Iterator[None]:
    token = run_notes.set(notes)
    try:
        yield
    finally:
        run_notes.reset(token)


class Adapter(ABC):
    """Makes the objects of a class that you cannot change savable.

    A subclass needs a `name`, its `types`, `get_state` and `set_state`. All else is optional. Pass an
    instance to [`register_adapter`][confser.checkpoint.register_adapter]. The methods' `peers` are the path
    and the object of everything in the same tree that has an adapter.
    """

    name: ClassVar[str]
    """Stored in the file, as "package.Kind". `load` looks for the adapter under that package."""

    types: ClassVar[tuple[type, ...] | None] = None
    """If given, `handles` is asked only about their instances, which makes large trees faster."""

    divides_work: ClassVar[bool] = False
    """Whether one rank's state is of no use to a lone process, which then needs `regroup` as any other."""

    is_container: ClassVar[bool] = False
    """Whether its state is just its `children` by name, so that an edit can reach the weights among them."""

    is_state_dict: ClassVar[bool] = False
    """Whether its state is what the object's own `state_dict` gives, which may be, or hold, a module's."""

    def handles(self, value: Any) -> bool:
        """Whether this adapter is for the value. By default, that is any instance of its `types`."""
        return isinstance(value, self.types or ())

    @abstractmethod
    def get_state(self, value: Any, peers: Peers) -> Any:
        """What to save: an array, an `ArraySource` or a tree. Give views of its memory if possible."""

    def restore_target(self, value: Any, saved: Any, peers: Peers) -> Any:
        """The tree for `restore` to match and fill, without changing `value`.

        `saved` is the saved state, with only the `dtype` and `shape` of each array. Override this to make
        room for state that the object does not have yet, or to refuse by raising a `ConfserError`.
        """
        return self.get_state(value, peers)

    @abstractmethod
    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        """Take the filled `restore_target`. Return `value`, or the object that replaces it in its parent."""

    def note(self, value: Any, peers: Peers) -> None:  # noqa: B027
        """Called in place of a restore when a run starts afresh, while all is as the script built it."""

    def regroup(self, states: list[Any], rank: int, size: int) -> Any:
        """The state for `rank` of `size` ranks, given those of the other number of ranks that saved it.

        States are plain data, as `load(raw=True)` gives them. Raise a `ConfserError` to refuse. Unless this
        is overridden, state that differed between the ranks is an error until `rank=` picks one's.
        """
        raise NotImplementedError

    def takes_other_work(self, value: Any, saved: Any) -> bool:
        """With `divides_work`: whether it needs `regroup` on as many ranks too, given its rank's state."""
        return False

    def children(self, value: Any, peers: Peers) -> Mapping[Any, Any] | None:
        """The live parts of a container."""
        return None

    def revived(self, state: Any, restore: Callable[[Any, Any], None]) -> Any:
        """What `load` gives for what `build` made, if the object itself can be built and restored."""
        return state

    def sharded_like(self, value: Any, saved: Any, peers: Peers) -> Any:
        """If `value` is spread over ranks: a new one like it, with this rank's part of a saved node.

        `value` is None for one that was saved from several ranks, and that the target does not have yet.
        """
        return None

    def on_versioned(self, cls: type) -> None:  # noqa: B027
        """Called when a class of its `types` is given a version."""

    def moved(self, value: Any, device: str) -> Any:
        """An array that `build` made, on the device that it was saved from, if there is such a device."""
        return value

    def replaces(self, value: Any) -> bool:
        """Whether `set_state` returns a new object, because `value` cannot change."""
        return False

    def build(self, state: Any) -> Any:
        """What `load` gives, having no object to fill."""
        return state


_registered: dict[str, Adapter] = {}


def register_adapter(adapter: Adapter) -> None:
    """Let checkpoints hold the objects that an adapter handles.

    Args:
        adapter: It replaces any other of the same name.

    Examples:
        >>> class Tally:
        ...     def __init__(self, counts):
        ...         self.counts = counts
        >>> class TallyAdapter(cs.Adapter):
        ...     name, types = "acme.Tally", (Tally,)
        ...
        ...     def get_state(self, value, peers):
        ...         return {"counts": value.counts}
        ...
        ...     def set_state(self, value, state, peers):
        ...         return value  # The restore has filled its array.
        >>> cs.register_adapter(TallyAdapter())
        >>> cs.save("tally.h5", Tally(np.array([4, 2])))
        >>> cs.restore("tally.h5", tally := Tally(np.array([0, 0])))
        >>> tally.counts
        array([4, 2])
    """
    _registered[adapter.name] = adapter
    _candidates.cache_clear()


def adapter_for(value: Any) -> Adapter | None:
    for adapter in _candidates(type(value)):  # type: ignore[arg-type]
        if adapter.handles(value):
            return adapter
    return next((adapter for adapter in _adapters_in_use() if adapter.handles(value)), None)


def adapters_of(cls: type) -> tuple[Adapter, ...]:
    """Those that may handle its instances."""
    return _candidates(cls)


def adapter_named(name: str) -> Adapter | None:
    """None if the adapter, or the library that it adapts, is not installed."""
    if name in _registered:
        return _registered[name]
    return next((each for each in _installed_adapters(name.partition(".")[0]) if each.name == name), None)


def _adapters_in_use() -> Iterator[Adapter]:
    """Those of every imported package: a class such as a pytree belongs to one without deriving from it."""
    for entry in _entry_points():
        if sys.modules.get(entry.name):
            yield from _installed_adapters(entry.name)


@lru_cache(maxsize=1024)
def _candidates(cls: type) -> tuple[Adapter, ...]:
    packages = dict.fromkeys(base.__module__.partition(".")[0] for base in cls.__mro__[:-1])
    own = [adapter for package in packages for adapter in _adapters_of_package(package)]
    return tuple(
        each for each in (*_registered.values(), *own) if each.types is None or issubclass(cls, each.types)
    )


@cache
def _installed_adapters(package: str) -> tuple[Adapter, ...]:
    try:
        return _adapters_of_package(package)
    except ImportError:
        return ()


@cache
def _adapters_of_package(package: str) -> tuple[Adapter, ...]:
    modules = [entry.load() for entry in _entry_points() if entry.name == package]
    return tuple(adapter for module in modules for adapter in module.ADAPTERS)


@cache
def _entry_points() -> tuple[Any, ...]:
    from importlib.metadata import entry_points

    return tuple(entry_points(group="confser.adapters"))
