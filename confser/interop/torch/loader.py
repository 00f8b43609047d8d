"""A DataLoader that knows its place, and whose batches depend on nothing but a seed and that place."""

import operator
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain, count, islice, tee
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from confser.checkpoint import Adapter, Peers, Varying
from confser.errors import CheckpointError, DataError
from confser.interop.torch.seeding import Generators

# Seeding costs more than sampling, so a sampler runs this many batches ahead.
_BATCHES_PER_SEED = 64
_WORKER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


class _Ticket(NamedTuple):
    """All that a worker needs to make one batch, whichever batches it has made before."""

    seed: int
    epoch: int
    number: int
    indices: Any


class _Batches(Dataset[Any]):
    """The dataset of the inner loader, which gives a whole batch for a ticket."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset, self._collate = loader.dataset, loader.collate_fn
        self._worker_init = loader.worker_init_fn
        self._batched = loader.batch_sampler is not None
        self._prepared: tuple[int, Generators] | None = None

    def start_worker(self, worker: int) -> None:
        # Users' code expects to find its own dataset there.
        object.__setattr__(get_worker_info(), "dataset", self._dataset)
        if self._worker_init:
            self._worker_init(worker)

    def __getitem__(self, ticket: _Ticket) -> Any:
        if self._prepared is None or self._prepared[0] != ticket.epoch:
            # Done here because a persistent worker's copy of the dataset hears of no epoch otherwise.
            _announce(ticket.epoch, self._dataset)
            self._prepared = ticket.epoch, Generators(self._dataset, self._collate)
        generators = self._prepared[1]
        with nullcontext() if get_worker_info() else generators.borrowed():
            return self._collate(self._samples(ticket, generators))

    def _samples(self, ticket: _Ticket, generators: Generators) -> Any:
        # The place is part of the key, so that a sample which is drawn twice is augmented in two ways.
        key = f"{ticket.seed}/{ticket.epoch}/{ticket.number}"
        fetch_all = (
            getattr(self._dataset, "__getitems__", None) if self._batched else self._dataset.__getitem__
        )
        if fetch_all:
            generators.seed(f"{key}/{_spelled(ticket.indices)}")
            return fetch_all(ticket.indices)
        samples = []
        for at, index in enumerate(ticket.indices):
            generators.seed(f"{key}/{at}/{_spelled(index)}")
            samples.append(self._dataset[index])
        return samples


class _Feed:
    """The sampler of the inner loader, which reads ahead of the batches that were consumed."""

    tickets: Iterator[_Ticket]

    def __iter__(self) -> Iterator[_Ticket]:
        return self.tickets


class ResumableLoader:
    """Wraps a `DataLoader`, so that a checkpoint holds its exact place.

    Iterating gives the batches that remain of the current epoch, and then moves on to the next epoch.
    The order and every random draw in the dataset follow from `seed`, which by default is drawn once from
    the sampler's generator or else from torch's.
    """

    _order: str  # a digest of the indices that were consumed in this epoch
    _upcoming: Iterator[_Ticket] | None

    def __init__(self, loader: DataLoader[Any], seed: int | None = None) -> None:
        _require_plain(loader)
        self.loader = loader
        self._sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        if seed is None:
            seed = _draw_seed(getattr(loader.sampler, "generator", None) or loader.generator)
        self._feed = _Feed()
        batches = _Batches(loader)
        self._inner: DataLoader[Any] = DataLoader(
            batches,
            batch_size=None,
            sampler=self._feed,
            collate_fn=_unchanged,
            worker_init_fn=batches.start_worker,
            generator=torch.Generator(),  # Each pass draws from it, and would otherwise from the global one.
            **{name: getattr(loader, name) for name in _WORKER_OPTIONS},
        )
        self._seed = operator.index(seed)
        self._past: list[tuple[int, int]] = []  # each earlier epoch, and the batches that it had
        self._sampled = 0  # how many of those this process's sampler has been through
        self._reader: object = None
        self._move_to(0)

    @property
    def epoch(self) -> int:
        """Counts from 0, and goes up when a loop over this loader ends without a `break`."""
        return self._epoch

    @property
    def position(self) -> int:
        """How many batches of this epoch the loop has received."""
        return self._position

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`, unless it is the current one."""
        if operator.index(epoch) != self._epoch:
            self._leave_for(operator.index(epoch))

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __iter__(self) -> Iterator[Any]:
        reader = self._reader = object()
        while True:
            upcoming, self._feed.tickets = tee(self._upcoming or self._remaining_tickets())
            self._upcoming = upcoming
            for batch in self._inner:
                self._order = _extended(self._order, next(upcoming))
                self._position += 1
                yield batch
                if self._reader is not reader:
                    raise DataError("two loops cannot share one ResumableLoader; make one for each")
                if self._upcoming is not upcoming:  # The loop's body has restored a checkpoint.
                    break
            else:
                break
        self._leave_for(self._epoch + 1)

    def state_dict(self) -> dict[str, Any]:
        return {
            "seed": self._seed,
            "epoch": self._epoch,
            "position": self._position,
            "order": self._order,
            "past": list(chain.from_iterable(self._past)),
            "samples": _length(self.loader.dataset),
            "batches": _length(self._sampler),
        }

    def check_state_dict(self, state: Any) -> None:
        ours = self.state_dict()
        if not isinstance(state, dict) or state.keys() != ours.keys():
            raise CheckpointError("the checkpoint has no ResumableLoader here")
        if state["position"] and (state["samples"], state["batches"]) != (ours["samples"], ours["batches"]):
            raise CheckpointError(
                f"the run stopped in an epoch of {state['samples']} samples in {state['batches']} batches, "
                f"but this loader has {ours['samples']} in {ours['batches']}"
            )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.check_state_dict(state)
        self._seed = state["seed"]
        self._past = list(zip(state["past"][::2], state["past"][1::2], strict=True))
        self._move_to(state["epoch"], state["position"], state["order"])

    def _move_to(self, epoch: int, position: int = 0, order: str = "") -> None:
        self._epoch, self._position, self._order, self._upcoming = epoch, position, order, None

    def _leave_for(self, epoch: int) -> None:
        if self._position:
            self._past.append((self._epoch, self._position))
        if self._upcoming is not None:
            self._sampled = len(self._past)
        self._move_to(epoch)

    def _remaining_tickets(self) -> Iterator[_Ticket]:
        if any(type(each).__module__.partition(".")[0] != "torch" for each in _chain_of(self._sampler)):
            # Other samplers may remember, as one does that shuffles its own list or counts its passes.
            for epoch, batches in self._past[self._sampled :]:
                deque(islice(self._tickets(epoch), batches + 1), maxlen=0)
        self._sampled = len(self._past)
        tickets, order = self._tickets(self._epoch), ""
        for ticket in islice(tickets, self._position):
            order = _extended(order, ticket)
        if order != self._order:
            raise DataError(
                f"the sampler does not repeat the first {self._position} batches of epoch {self._epoch}; "
                "build it as the run did, or skip the rest of the epoch with set_epoch"
            )
        return tickets

    def _tickets(self, epoch: int) -> Iterator[_Ticket]:
        seed, generators = self._seed, Generators(self._sampler)
        for start in count(0, _BATCHES_PER_SEED):
            with generators.borrowed():
                generators.seed(f"{seed}/{epoch}/order/{start}")
                if start == 0:
                    _announce(epoch, *_chain_of(self._sampler))
                    batches = iter(self._sampler)
                # A sampler may hand out one list again and again.
                ahead = [b.copy() if isinstance(b, list) else b for b in islice(batches, _BATCHES_PER_SEED)]
            yield from (_Ticket(seed, epoch, number, batch) for number, batch in enumerate(ahead, start))
            if len(ahead) < _BATCHES_PER_SEED:
                return


def _require_plain(loader: Any) -> None:
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        raise DataError(f"expected a DataLoader that iterates as torch's does, not a {type(loader).__name__}")
    if isinstance(loader.dataset, IterableDataset):
        raise DataError(
            f"{type(loader.dataset).__name__} is an IterableDataset, which has no index to return to; "
            "give it __getitem__ and __len__ instead, or keep its place in your state yourself"
        )


def _draw_seed(generator: Any) -> int:
    own = generator if isinstance(generator, torch.Generator) else None
    return int(torch.randint(1 << 62, (), generator=own, device=own.device if own else "cpu"))


def _chain_of(sampler: Any) -> list[Any]:
    """A sampler and those that it draws from."""
    inner = getattr(sampler, "sampler", None)
    return [sampler] if inner is None else [sampler, *_chain_of(inner)]


def _announce(epoch: int, *listeners: Any) -> None:
    for listener in listeners:
        if hasattr(listener, "set_epoch"):
            listener.set_epoch(epoch)


def _spelled(index: Any) -> str:
    """Text for an index that is the same in every process, as the `repr` of an object is not."""
    if isinstance(index, torch.Tensor | np.ndarray | np.generic):
        index = index.tolist()
    if isinstance(index, list | tuple):
        return ",".join(map(_spelled, index))
    return str(index) if isinstance(index, int | str | slice) else "?"


def _extended(order: str, ticket: _Ticket) -> str:
    return xxhash.xxh3_64_hexdigest(f"{order}/{_spelled(ticket.indices)}".encode())


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def _unchanged(batch: Any) -> Any:
    return batch


class LoaderAdapter(Adapter):
    name = "torch.ResumableLoader"
    types: ClassVar[tuple[type, ...]] = (ResumableLoader,)

    def get_state(self, value: Any, peers: Peers) -> Any:
        return value.state_dict()

    def restore_target(self, value: Any, saved: Any, peers: Peers) -> Any:
        value.check_state_dict(saved)
        return Varying(None)

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        value.load_state_dict(state)
        return value


class PlainLoaderAdapter(LoaderAdapter):
    """Only there to say what to do."""

    name = "torch.DataLoader"
    types = (DataLoader,)

    def handles(self, value: Any) -> bool:
        return isinstance(value, DataLoader) and not hasattr(value, "load_state_dict")

    def get_state(self, value: Any, peers: Peers) -> Any:
        raise CheckpointError(
            "a DataLoader does not know its place; wrap it in confser.interop.torch.ResumableLoader"
        )

    def restore_target(self, value: Any, saved: Any, peers: Peers) -> Any:
        return self.get_state(value, peers)
