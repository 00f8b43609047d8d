"""Batches of a dataset with an index. Each depends only on a seed and its place, whoever makes it."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import count, islice, tee
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, get_worker_info

from confser.errors import CheckpointError, DataError
from confser.interop.torch.data import samplers
from confser.interop.torch.data.workers import Workers
from confser.interop.torch.state.seeding import Generators, Pass, put_back

T = TypeVar("T")

# Seeding costs more than sampling, so a sampler runs this many batches ahead.
_BATCHES_PER_SEED = 64
_OTHER_ORDER = (
    "the sampler does not repeat the order of epoch {}; "
    "build it as the run did, or skip the rest of the epoch with set_epoch"
)


class Mark(NamedTuple):
    """A place in a pass."""

    batches: int = 0
    samples: int = 0
    order: str = ""
    """A digest of the indices so far."""
    head: str = ""
    """The first of them."""
    skipped: int = 0
    """How many samples another number of ranks had used of this pass, before these batches."""
    shuffle: int | None = None
    """The seed of their order, if it is known."""
    past: tuple[tuple[int, int, int], ...] = ()
    """For a sampler that may remember them: each earlier pass's epoch, turn and number of batches."""
    by_sample: bool = False
    """A run that release 0.1 began goes on with its seeds, one for each sample."""


class _Ticket(NamedTuple):
    of: Pass
    number: int
    order: str
    indices: Any
    by_sample: bool


class Indexed:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader, self._sampler = loader, samplers.sampler_of(loader)
        self._is_batched = loader.batch_sampler is not None
        self._workers = Workers(loader, _Maker(loader))
        self._sampled = 0  # how many passes this process's sampler has been through
        self.start = Mark()

    def batches(self, of: Pass, mark: Mark) -> Iterator[tuple[Any, Mark]]:
        sent, received = tee(self._remaining(of, mark))
        for batch in self._workers.run((ticket for ticket, _ in sent), of.key):
            yield batch, next(received)[1]

    def ahead(self, of: Pass, mark: Mark, batches: int) -> Mark:
        last = deque(islice(self._remaining(of, mark), batches), maxlen=1)
        return last[0][1] if last else mark

    def after(self, of: Pass, mark: Mark) -> Mark:
        """Where the next pass starts, if this one ends here."""
        is_remembered = mark.batches and samplers.may_remember(self._sampler)
        past = (*mark.past, (of.epoch, of.turn, mark.batches)) if is_remembered else mark.past
        return Mark(past=past, by_sample=mark.by_sample)

    def state(self, of: Pass, mark: Mark) -> dict[str, Any]:
        sizes = [samplers.length(self._loader.dataset), samplers.length(self._sampler)]
        shuffle = None
        if mark.batches and not samplers.may_remember(self._sampler):
            find = partial(samplers.shuffle_seed, self._sampler, sizes[0])
            shuffle = self._sampled_with(Generators(self._sampler), of, mark, 0, find)
        share = list(samplers.share_of(self._sampler))
        return {"mark": mark._asdict(), "sizes": sizes, "share": share, "shuffle": shuffle}

    def plan(self, of: Pass, position: int, states: list[dict[str, Any]]) -> tuple[int, Mark]:
        """The position and the mark that go on from the states of all ranks, or from this rank's own."""
        ours, first = self.state(of, self.start), states[0]
        marks = {each["share"][0]: Mark(**each["mark"]) for each in reversed(states)}
        if any(each["share"][1] == 1 and each["mark"] != first["mark"] for each in states) and position:
            raise CheckpointError(
                "the ranks stopped in mid-epoch with data of their own, which cannot be dealt out anew; "
                "use a DistributedSampler, or resume from the end of an epoch"
            )
        mark = marks.get(ours["share"][0], Mark(**first["mark"]))
        if not (position or mark.skipped):
            return 0, mark
        if first["sizes"] == ours["sizes"] and first["share"][1] in (0, ours["share"][1]):
            return position, mark
        if first["sizes"][0] != ours["sizes"][0] or first["share"][1] in (0, ours["share"][1]):
            raise CheckpointError(
                "the run stopped in an epoch of {} samples in {} batches, ".format(*first["sizes"])
                + "but this loader has {} in {}".format(*ours["sizes"])
            )
        if len(marks) != first["share"][1]:
            raise CheckpointError(f"the checkpoint lacks the place of some of its {first['share'][1]} ranks")
        used = mark.skipped + sum(each.samples for each in marks.values())
        mark = marks[0]._replace(batches=0, samples=0, order="", skipped=used)
        mark = mark if marks[0].skipped else mark._replace(shuffle=first["shuffle"])
        if samplers.may_remember(self._sampler):  # It may not be asked twice.
            return position, mark
        try:
            left = sum(1 for _ in self._indices(of, mark))
        except DataError as error:
            raise CheckpointError(str(error)) from None
        return max((ours["sizes"][1] or 0) - left, 0), mark

    def loaded(self, states: list[dict[str, Any]]) -> None:
        """The marks say all."""

    def _remaining(self, of: Pass, mark: Mark) -> Iterator[tuple[_Ticket, Mark]]:
        if samplers.may_remember(self._sampler):
            for epoch, turn, batches in mark.past[self._sampled :]:
                earlier = self._indices(Pass(of.seed, epoch, turn), mark._replace(skipped=0))
                deque(islice(earlier, batches + 1), maxlen=0)
        self._sampled = len(mark.past) + 1
        upcoming, order = self._indices(of, mark), ""
        for indices in islice(upcoming, mark.batches):
            order = _extended(order, indices)
        if order != mark.order:
            raise DataError(_OTHER_ORDER.format(of.epoch))
        return self._tickets(of, mark, upcoming)

    def _tickets(self, of: Pass, mark: Mark, upcoming: Iterator[Any]) -> Iterator[tuple[_Ticket, Mark]]:
        batches, samples, order, head, *rest = mark
        for indices in upcoming:
            order = _extended(order, indices)
            ticket = _Ticket(of, batches, order, indices, mark.by_sample)
            batches, samples = batches + 1, samples + (len(indices) if self._is_batched else 1)
            head = head or _spelled(indices[:1] if self._is_batched else indices)
            yield ticket, Mark(batches, samples, order, head, *rest)  # type: ignore[arg-type]

    def _sampled_with(
        self, generators: Generators, of: Pass, mark: Mark, start: int, sample: Callable[[], T]
    ) -> T:
        # torch's samplers draw on the default device, with their own generator or else one of the CPU.
        held = (each.device for each in generators.held.values() if isinstance(each, torch.Generator))
        device, states = next(held, torch.device("cpu")), generators.states()
        try:
            generators.seed(f"{of.key}/order/{start}", mark.by_sample)
            if start == 0:
                samplers.announce(of.epoch, *samplers.chain_of(self._sampler))
            with nullcontext() if torch.get_default_device() == device else device:
                return sample()
        finally:
            put_back(states)

    def _indices(self, of: Pass, mark: Mark) -> Iterator[Any]:
        generators = Generators(self._sampler)

        sampled: Any = partial(self._sampled_with, generators, of, mark)
        if mark.skipped:
            order, size = sampled(0, partial(samplers.whole_order, self._sampler, self._is_batched))
            if mark.shuffle is not None:
                order = samplers.shuffled(mark.shuffle, samplers.length(self._loader.dataset) or 0)
            if _spelled(order[:1]) != mark.head:
                raise DataError(_OTHER_ORDER.format(of.epoch))
            share, drop_last = samplers.share_of(self._sampler), getattr(self._sampler, "drop_last", False)
            for batch in samplers.dealt(order[mark.skipped :], size, share, drop_last and self._is_batched):
                yield batch if self._is_batched else batch[0]
            return
        # A sampler may hand out one list again and again.
        batches = (each.copy() if isinstance(each, list) else each for each in _lazily(self._sampler))
        for start in count(0, _BATCHES_PER_SEED):
            yield from (ahead := sampled(start, lambda: list(islice(batches, _BATCHES_PER_SEED))))
            if len(ahead) < _BATCHES_PER_SEED:
                return


def _lazily(iterable: Any) -> Iterator[Any]:
    """A sampler may draw as soon as it is asked for an iterator."""
    yield from iterable


class _Maker:
    """Makes the batch of a ticket, whichever batches it has made before."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset, self._collate = loader.dataset, loader.collate_fn
        self._is_batched = loader.batch_sampler is not None
        self._prepared: tuple[Pass, Generators] | None = None

    def __call__(self, ticket: _Ticket) -> Any:
        if self._prepared is None or self._prepared[0] != ticket.of:
            # Done here because a persistent worker's copy of the dataset hears of no epoch otherwise.
            samplers.announce(ticket.of.epoch, self._dataset)
            self._prepared = ticket.of, Generators(self._dataset, self._collate)
        generators = self._prepared[1]
        states = [] if get_worker_info() else generators.states()
        try:
            if ticket.by_sample:
                return self._collate(self._seeded_samples(ticket, generators))
            key = f"{ticket.of.key}/{ticket.order}"
            return generators.seeded(key, lambda: self._collate(self._samples(ticket.indices)))
        finally:
            put_back(states)

    def _samples(self, indices: Any) -> Any:
        dataset = self._dataset
        if not self._is_batched:
            return dataset[indices]
        fetch_all = getattr(dataset, "__getitems__", None)
        return fetch_all(indices) if fetch_all else [dataset[index] for index in indices]

    def _seeded_samples(self, ticket: _Ticket, generators: Generators) -> Any:
        key = f"{ticket.of.key}/{ticket.number}"
        if not self._is_batched or getattr(self._dataset, "__getitems__", None):
            generators.seed(f"{key}/{_spelled(ticket.indices)}", by_order=True)
            return self._samples(ticket.indices)
        samples = []
        for at, index in enumerate(ticket.indices):
            generators.seed(f"{key}/{at}/{_spelled(index)}", by_order=True)
            samples.append(self._dataset[index])
        return samples

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_prepared": None}


def _spelled(index: Any) -> str:
    """Text for an index that is the same in every process, as the `repr` of an object is not."""
    if type(index) is list and set(map(type, index)) == {int}:
        return repr(index)[1:-1].replace(" ", "")
    if isinstance(index, torch.Tensor | np.ndarray | np.generic):
        index = index.tolist()
    if isinstance(index, list | tuple):
        return ",".join(map(_spelled, index))
    return str(index) if isinstance(index, int | str | slice) else "?"


def _extended(order: str, indices: Any) -> str:
    return xxhash.xxh3_64_hexdigest(f"{order}/{_spelled(indices)}".encode())
