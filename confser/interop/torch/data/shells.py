"""The loaders of accelerate and Fabric, which are shells around a DataLoader. Neither library is imported."""

import sys
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from confser.interop.torch.data.streams import NO_BATCH, is_batch

Marked = Iterator[tuple[Any, Any]]
Delivered = Iterator[tuple[Any, Any, Any]]


def is_accelerates(loader: Any) -> bool:
    module = sys.modules.get("accelerate.data_loader")
    return module is not None and issubclass(
        type(loader), module.DataLoaderShard | module.DataLoaderDispatcher
    )


def is_fabrics(loader: Any) -> bool:
    return any(cls.__name__ == "_FabricDataLoader" for cls in type(loader).__mro__)


def twin_of(shell: Any) -> Any:
    """`copy` goes wrong on accelerate's loaders, which pass themselves off as another class."""
    twin = object.__new__(type(shell))
    vars(twin).update(vars(shell))
    return twin


class Shell:
    """No shell: the batches go to the loop as they are."""

    dispatches = False
    """Whether rank 0 reads for all ranks."""

    def __init__(self, loader: Any) -> None:
        self.inner = loader

    def agreed(self, seed: int) -> int:
        return seed

    def around(self, batches: Marked, epoch: int, notes: Any) -> Delivered:
        """The batches as the loop gets them, each with its mark and with the notes that resume after it."""
        return ((batch, mark, None) for batch, mark in batches)

    def regrouped(self, states: list[Any], ranks: int) -> tuple[list[Any], Any]:
        """The states that hold a place, and the notes to go on with."""
        return states, states[0]["notes"] if len(states) == 1 else None


class FabricShell(Shell):
    def __init__(self, shell: Any) -> None:
        self.inner, self._device = shell._dataloader, shell.device
        package = next(cls for cls in type(shell).__mro__ if cls.__name__ == "_FabricDataLoader").__module__
        self._move = sys.modules[package].move_data_to_device

    def around(self, batches: Marked, epoch: int, notes: Any) -> Delivered:
        for batch, mark in batches:
            yield batch if self._device is None else self._move(batch, self._device), mark, None


class AccelerateShell(Shell):
    """It reads ahead, to tell `accumulate` and `gather_for_metrics` which batch is the last."""

    def __init__(self, shell: Any) -> None:
        self._shell, self.inner = shell, shell.base_dataloader
        self.dispatches = hasattr(shell, "slice_fn")

    def agreed(self, seed: int) -> int:
        """Ranks take their batches from one order."""
        return int(sys.modules["accelerate.utils"].broadcast_object_list([seed])[0])

    def around(self, batches: Marked, epoch: int, notes: Any) -> Delivered:
        notes = dict(notes or {})
        if notes.get("ended"):
            # Only rank 0 reads for a dispatcher.
            reads = not self.dispatches or self._shell.state.process_index == 0
            yield from ((NO_BATCH, mark, notes) for _, mark in (batches if reads else ()))
            return
        twin, feed = twin_of(self._shell), _Feed(self.inner, batches)
        vars(twin).update(base_dataloader=feed, iteration=epoch, rng_types=None)
        taken = 1
        if self.dispatches:
            taken = 1 if twin.split_batches or twin.submesh_tp else twin.state.num_processes
            if not twin._drop_last and twin.state.num_processes > 1:
                twin.slice_fn = partial(_slice, twin.slice_fn, notes, [])
        mark = None
        try:
            for batch in twin:
                for _ in range(min(taken, len(feed.marks))):
                    mark = feed.marks.popleft()
                self._shell.end_of_dataloader, self._shell.remainder = twin.end_of_dataloader, twin.remainder
                yield batch, mark, notes | {"ended": twin.end_of_dataloader}
            yield NO_BATCH, feed.final, None
        finally:
            while twin in twin.gradient_state.dataloader_references:
                twin.end()

    def regrouped(self, states: list[Any], ranks: int) -> tuple[list[Any], Any]:
        notes = states[0]["notes"]
        if len(states) == 1 and states[0]["ranks"] == ranks:
            return states, notes
        return states[:1] if self.dispatches else states, notes and {"ended": notes["ended"]}


def _slice(function: Any, notes: dict[str, Any], calls: list[bool], *args: Any, **options: Any) -> Any:
    """A dispatcher's first slice is the samples that fill up the last batch, so a resumed pass needs it."""
    part = function(*args, **options)
    if calls:
        return part
    calls.append(True)
    return notes.setdefault("filler", dict(part) if isinstance(part, Mapping) else part)


class _Feed:
    """Stands for the DataLoader inside a shell."""

    def __init__(self, loader: Any, batches: Marked) -> None:
        self._loader, self._batches = loader, batches
        self.marks: deque[Any] = deque()
        self.final = None

    def __iter__(self) -> Iterator[Any]:
        for batch, mark in self._batches:
            self.final = mark
            if is_batch(batch):
                self.marks.append(mark)
                yield batch

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name == "state_dict":
            raise AttributeError(name)
        return getattr(self._loader, name)


def shell_of(loader: Any) -> Shell:
    if is_accelerates(loader):
        return AccelerateShell(loader)
    return FabricShell(loader) if is_fabrics(loader) else Shell(loader)
