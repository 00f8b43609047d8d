"""`ResumableLoader` over streams, against the same loader that was never stopped and against torch's own."""

import io
import random
import time
from itertools import count, islice

import numpy as np
import pytest

import confser as cs

torch = pytest.importorskip("torch")
datasets = pytest.importorskip("datasets")
stateful = pytest.importorskip("torchdata.stateful_dataloader")
from torch.utils import data

from confser.interop.torch import ResumableLoader
from tests.interop.torch.data.test_loader import (
    MasksAtRandom,
    run,
)


def mine(items):
    """The first worker gets the larger part."""
    worker = data.get_worker_info()
    return items if not worker else items[:7] if worker.id == 0 else items[7:]


class Shuffles(data.IterableDataset):
    reads = 0

    def __iter__(self):
        for index in random.sample(items := mine(list(range(10))), len(items)):
            Shuffles.reads += 1
            yield index, np.random.rand() + torch.rand(())  # noqa: NPY002


class HoldsItsGenerator(data.IterableDataset):
    """Its workers must agree on the order."""

    rng = None

    def __iter__(self):
        self.rng = self.rng or np.random.default_rng(3)
        return ((index, 0) for index in mine(self.rng.permutation(10).tolist()))


class CountsItsPasses(data.IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return ((index, self.passes) for index in mine(list(range(10))))


class KnowsItsPlace(data.IterableDataset):
    def __init__(self):
        self.place = [0, 0]

    def __iter__(self):
        items = mine(list(range(10)))
        while self.place[1] < len(items):
            self.place[1] += 1
            Shuffles.reads += 1
            yield items[self.place[1] - 1], self.place[0] + random.random()
        self.place = [self.place[0] + 1, 0]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class StartsWhereItIsTold(data.IterableDataset):
    def __init__(self):
        self.marks = {"next": 0, "done": 0}

    def __iter__(self):
        start, self.marks["next"] = self.marks["next"], 0
        for self.marks["done"], item in enumerate(mine(list(range(10)))[start:], start + 1):
            yield item, 0

    def state_dict(self):
        return {"done": self.marks["done"]}

    def load_state_dict(self, state):
        self.marks = {"next": state["done"], "done": state["done"]}


class ForgetsItsBuffer(KnowsItsPlace):
    def __iter__(self):
        inner = super().__iter__()
        while buffer := list(islice(inner, 4)):
            yield from reversed(buffer)


def of_datasets(shuffled):
    stream = datasets.Dataset.from_dict({"x": list(range(10))}).to_iterable_dataset(num_shards=4)
    return stream.shuffle(seed=1, buffer_size=4) if shuffled else stream


def columns(rows):
    return [row["x"] for row in rows], 0


STREAMS = {
    "no state": (Shuffles, None),
    "a generator": (HoldsItsGenerator, None),
    "a counter": (CountsItsPasses, None),
    "exact state": (KnowsItsPlace, None),
    "an offset": (StartsWhereItIsTold, None),
    "state without its buffer": (ForgetsItsBuffer, None),
    "datasets": (lambda: of_datasets(False), columns),
    "datasets, shuffled": (lambda: of_datasets(True), columns),
}
WORKERS = {
    "alone": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


@pytest.mark.parametrize("workers", WORKERS.values(), ids=WORKERS)
@pytest.mark.parametrize(("stream", "collate"), STREAMS.values(), ids=STREAMS)
def test_no_sample_is_lost_or_seen_twice(stream, collate, workers):
    def make():
        return ResumableLoader(data.DataLoader(stream(), 3, collate_fn=collate, **workers))

    seen, saved = run(make(), epochs=2)
    batches = [event for event, *_ in seen if event != "end of epoch"]
    assert sorted(index for batch in batches for index in batch[0]) == sorted(2 * [*range(10)])
    stops = [1, len(seen) // 2, len(seen) - 2] if workers else range(1, len(seen))
    for stop in stops:
        assert run(make(), saved[stop - 1], epochs=2)[0] == seen[stop:]


@pytest.mark.parametrize("workers", WORKERS.values(), ids=WORKERS)
@pytest.mark.parametrize("stream", [HoldsItsGenerator, CountsItsPasses])
def test_the_batches_are_those_of_the_bare_loader(stream, workers):
    bare, wrapped = (
        data.DataLoader(stream(), 3, **workers),
        ResumableLoader(data.DataLoader(stream(), 3, **workers)),
    )
    for _ in range(2):
        assert [torch.stack(each).tolist() for each in wrapped] == [
            torch.stack(each).tolist() for each in bare
        ]


class AddsToASharedEpoch(data.IterableDataset):
    """As a stream of `datasets` does, but slowly enough for two workers to meet."""

    def __init__(self):
        self.epoch = torch.zeros((), dtype=torch.int64).share_memory_()

    def set_epoch(self, epoch):
        change = epoch - self.epoch
        time.sleep(0.2)
        self.epoch += change

    def __iter__(self):
        time.sleep(0.1)
        yield int(self.epoch)


def test_workers_do_not_both_advance_an_epoch_in_shared_memory():
    loader = ResumableLoader(data.DataLoader(AddsToASharedEpoch(), None, **WORKERS["persistent"]))
    assert [list(loader) for _ in range(2)] == [[0, 0], [1, 1]]


@pytest.mark.parametrize(("stream", "reads"), [(KnowsItsPlace, 4), (Shuffles, 10)])
def test_exact_state_spares_the_replay(stream, reads):
    saved = run(ResumableLoader(data.DataLoader(stream(), 2)), epochs=1)[1]
    Shuffles.reads = 0
    run(ResumableLoader(data.DataLoader(stream(), 2)), saved[3], epochs=1)
    assert Shuffles.reads == reads


class Endless(data.IterableDataset):
    at = 0

    def __iter__(self):
        while True:
            self.at += 1
            yield self.at


@pytest.mark.parametrize("workers", [WORKERS["alone"], WORKERS["persistent"]])
@pytest.mark.parametrize("stream", [Endless, KnowsItsPlace, StartsWhereItIsTold])
def test_epochs_that_are_cut_short(stream, workers):
    def epochs(loader, first):
        for epoch in range(first, 3):
            loader.set_epoch(epoch)
            yield str(list(islice(loader, 2))), loader.state_dict()

    def make():
        return ResumableLoader(data.DataLoader(stream(), 1, **workers), seed=0)

    unbroken, resumed = list(epochs(make(), 0)), make()
    resumed.load_state_dict(unbroken[0][1])
    assert [each for each, _ in epochs(resumed, 1)] == [each for each, _ in unbroken[1:]]


class Doubles(data.DataLoader):
    def __iter__(self):
        return ((2 * batch, torch.rand(1)) for batch in super().__iter__())


OTHERS = {
    "stateful, indexed": lambda: stateful.StatefulDataLoader(
        list(zip(range(9), range(9), strict=True)), 4, True
    ),
    "stateful, stream": lambda: stateful.StatefulDataLoader(KnowsItsPlace(), 4),
    "a subclass": lambda: Doubles(range(10), 4, shuffle=True),
    "a collator's generator": lambda: data.DataLoader(Shuffles(), 4, collate_fn=MasksAtRandom()),
    "drop_last": lambda: data.DataLoader(Shuffles(), 4, drop_last=True),
    "unbatched": lambda: data.DataLoader(CountsItsPasses(), None),
}


@pytest.mark.parametrize("make", OTHERS.values(), ids=OTHERS)
def test_other_loaders(make):
    seen, saved = run(ResumableLoader(make()), epochs=2)
    assert len(seen) == 2 * (1 + len(list(make())))
    for stop, start in enumerate(saved, 1):
        assert run(ResumableLoader(make()), start, epochs=2)[0] == seen[stop:]


class Live(data.IterableDataset):
    clock = count()

    def __iter__(self):
        return ((next(Live.clock), 0) for _ in range(9))


class KeepsAnIterator(data.IterableDataset):
    def __init__(self):
        self.lines = count()

    def __iter__(self):
        return ((line, 0) for line in islice(self.lines, 2))


def test_what_cannot_be_found_again_is_refused():
    def make(stream, **options):
        return ResumableLoader(data.DataLoader(stream(), 2, **options))

    start = run(make(Live))[1][1]
    with pytest.raises(cs.DataError, match="Live does not repeat"):
        run(make(Live), start)
    with pytest.raises(cs.CheckpointMismatchError, match="0 workers"):
        cs.restore(io.BytesIO(start), {"loader": make(Live, num_workers=1)}, only="loader")
    with pytest.raises(cs.DataError, match="keeps an iterator"):
        run(make(KeepsAnIterator), run(make(KeepsAnIterator))[1][1])
