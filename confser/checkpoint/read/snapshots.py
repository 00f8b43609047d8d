"""Takes back what other people's code has done to their objects."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from confser.checkpoint.arrays.boxed import pieces_of
from confser.checkpoint.arrays.copying import Transfer, load_arrays
from confser.checkpoint.arrays.sources import ArraySink
from confser.checkpoint.arrays.strided import in_host
from confser.checkpoint.read.actions import Fill, Restoration
from confser.checkpoint.tree.describing import Description
from confser.checkpoint.tree.nodes import PRIMITIVES, arrays_in
from confser.errors import CheckpointError

_MUTABLE = (dict, list, set, deque)


class Snapshot:
    """The attributes of an object, the containers in them, and so on for the objects with a state dict that
    it holds; of any other object, just its attributes. Only the arrays of the tree `values` are copied."""

    def __init__(self, root: Any, values: Any = None) -> None:
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._classes: dict[int, tuple[Any, type]] = {}
        waiting, others = [root], []
        while waiting:
            value = waiting.pop()
            if id(value) in self._containers or id(value) in self._classes:
                continue
            if isinstance(value, (*_MUTABLE, tuple)):
                items = list(value.values() if isinstance(value, dict) else value)
                self._containers[id(value)] = value, dict(value) if isinstance(value, dict) else items
                waiting += [item for item in items if type(item) not in PRIMITIVES]
            elif hasattr(type(value), "state_dict") and hasattr(value, "__dict__"):
                self._classes[id(value)] = value, type(value)
                waiting.append(vars(value))
            elif type(own := getattr(value, "__dict__", None)) is dict and not isinstance(value, ModuleType):
                others.append(own)
        for own in others:
            self._containers.setdefault(id(own), (own, dict(own)))
        self._sinks: list[ArraySink] = []
        with suppress(CheckpointError):  # What cannot be saved cannot be copied either.
            arrays = pieces_of(arrays_in(Description(values).root))
            self._sinks = [array for array in arrays if isinstance(array, ArraySink) and array.writeable]
        self._values = load_arrays(self._sinks)

    def put_back(self) -> None:
        Transfer(zip(map(in_host, self._values), self._sinks, strict=True)).run()
        for value, cls in self._classes.values():
            if type(value) is not cls:
                value.__class__ = cls
        for container, items in self._containers.values():
            if isinstance(container, _MUTABLE) and not _holds(container, items):
                container.clear()
                if isinstance(container, dict):
                    for key, item in items.items():
                        container[key] = item
                else:
                    (container.update if isinstance(container, set) else container.extend)(items)


def _holds(container: Any, items: Any) -> bool:
    if isinstance(container, dict):
        return _holds(list(container), list(items)) and _holds(list(container.values()), items.values())
    return list(map(id, container)) == list(map(id, items))


@dataclass(eq=False)
class LoadStateDict(Restoration):
    """Calls the object's own method."""

    target: Any
    state: Any
    own: Any
    """What its `state_dict` gives now."""
    _snapshot: Snapshot | None = None

    def begin(self) -> Iterator[Fill]:
        self._snapshot = Snapshot(self.target, self.own)
        self.load()
        return iter(())

    def load(self) -> None:
        self.target.load_state_dict(self.state)

    def undo(self) -> None:
        if self._snapshot:
            self._snapshot.put_back()
