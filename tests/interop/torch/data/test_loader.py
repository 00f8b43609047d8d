import io
import random
from itertools import islice

import numpy as np
import pytest

import confser as cs
from tests.interop.loops import Augmented

torch = pytest.importorskip("torch")
from torch.utils import data

from confser.interop.torch import GlobalRandomState, ResumableLoader


class ShufflesItsList:
    def __init__(self):
        self.indices = list(range(10))

    def __len__(self):
        return 10

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


class CountsItsPasses:
    passes = 0

    def __iter__(self):
        self.passes += 1
        yield from ([(self.passes + at) % 10] * (1 + at % 2) for at in range(4))


class HearsOfEpochs(Augmented):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return super().__getitem__(index)[0], self.epoch


class MakesItsGenerators:
    """One at once, one only for a rare sample, and one anew each time."""

    first = None

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.first = self.first or random.Random()
        if index == 7 and not hasattr(self, "rare"):
            self.rare = {"deep": np.random.default_rng()}
        self.each_time = random.Random(index)
        return self.first.random(), self.rare["deep"].random() if index == 7 else self.each_time.random()


class MasksAtRandom:
    generator = None

    def __call__(self, samples):
        if self.generator is None:
            self.generator = torch.Generator().manual_seed(1)
        return torch.rand(2, generator=self.generator), len(samples)


def loader_of(dataset=None, batch_size=4, **options):
    return data.DataLoader(dataset or Augmented(10), batch_size, **options)


LOADERS = {
    "shuffled": lambda: loader_of(shuffle=True),
    "drop_last": lambda: loader_of(shuffle=True, drop_last=True),
    "own generator": lambda: loader_of(shuffle=True, generator=torch.Generator().manual_seed(3)),
    "unbatched": lambda: loader_of(Augmented(3), None, shuffle=True),
    "getitems": lambda: loader_of(data.Subset(Augmented(), range(10)), shuffle=True),
    "weighted": lambda: loader_of(sampler=data.WeightedRandomSampler([1, 2, 3], 10)),
    "distributed": lambda: loader_of(sampler=data.DistributedSampler(range(10), 2, 1), batch_size=2),
    "shuffles its list": lambda: loader_of(sampler=ShufflesItsList()),
    "counts its passes": lambda: loader_of(batch_size=1, batch_sampler=CountsItsPasses()),
    "generators made on first use": lambda: loader_of(MakesItsGenerators(), shuffle=True),
    "a collator's, made on first use": lambda: loader_of(collate_fn=MasksAtRandom()),
    "random collate": lambda: loader_of(collate_fn=lambda samples: (torch.rand(2), len(samples))),
}


def run(loader, start=None, epochs=3):
    """What a loop sees, and a checkpoint after each of those events."""
    state = {"loader": loader, "random": GlobalRandomState(), "epoch": 0}
    if start:
        cs.restore(io.BytesIO(start), state)
    seen, saved = [], []

    def note(event):
        seen.append((event, torch.rand(1).item(), random.random()))
        cs.save(file := io.BytesIO(), state)
        saved.append(file.getvalue())

    for epoch in range(state["epoch"], epochs):
        for batch in loader:
            note([torch.as_tensor(part).tolist() for part in batch])
        state["epoch"] = epoch + 1
        note("end of epoch")
    return seen, saved


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_it_resumes_after_any_batch_and_between_epochs(make):
    seen, saved = run(ResumableLoader(make()))
    assert len(seen) == 3 * (1 + len(list(make())))
    assert seen[0][0] != seen[len(seen) // 3][0]
    for stop, start in enumerate(saved, 1):
        assert run(ResumableLoader(make()), start)[0] == seen[stop:]


def test_the_workers_do_not_matter():
    def make(**options):
        return ResumableLoader(loader_of(HearsOfEpochs(10), shuffle=True, **options))

    seen, saved = run(make(num_workers=2, persistent_workers=True, in_order=False))
    assert seen[4][0][1] == [1] * 4
    for options in {}, {"num_workers": 1, "prefetch_factor": 4}:
        assert run(make(**options), saved[4])[0] == seen[5:]


def test_a_worker_finds_its_own_dataset():
    def start(worker):
        data.get_worker_info().dataset[0] = 7

    loader = loader_of([0], num_workers=1, worker_init_fn=start, multiprocessing_context="fork")
    assert [batch.tolist() for batch in ResumableLoader(loader)] == [[7]]


@pytest.mark.parametrize("normals", [0, 1, 2, 311, 312])
def test_it_leaves_the_global_generators_alone(normals):
    np.random.seed(0), np.random.standard_normal(normals)  # noqa: NPY002
    loader = ResumableLoader(loader_of(shuffle=True))
    cs.save(before := io.BytesIO(), GlobalRandomState())
    list(loader)
    assert not cs.differences(cs.load(before), GlobalRandomState())


def test_each_epoch_has_every_sample_once_even_with_breaks():
    loader = ResumableLoader(loader_of(range(300), 2, shuffle=True))
    first = torch.cat([*islice(loader, 70), *islice(loader, 1), *loader]).tolist()
    second = torch.cat(list(loader)).tolist()
    assert sorted(first) == sorted(second) == list(range(300))
    assert first != second
    assert (loader.epoch, loader.position, len(loader), loader.batch_size) == (2, 0, 150, 2)


def test_a_sampler_remembers_epochs_that_were_cut_short():
    loader, other = (ResumableLoader(loader_of(range(10), sampler=ShufflesItsList())) for _ in range(2))
    for epoch in range(1, 3):
        next(iter(loader))
        loader.set_epoch(epoch)
    other.load_state_dict(loader.state_dict())
    assert torch.equal(torch.cat(list(other)), torch.cat(list(loader)))


def test_the_distributed_sampler_keeps_its_own_order():
    sampler = data.DistributedSampler(range(10), 2, 0)
    loader = ResumableLoader(loader_of(range(10), 5, sampler=sampler))
    loader.set_epoch(4)
    batch = next(iter(loader))
    sampler.set_epoch(4)
    assert batch.tolist() == list(sampler)


def test_two_loaders_and_two_draws_of_a_sample_differ():
    one, other = (next(iter(ResumableLoader(loader_of(range(99), 9, shuffle=True)))) for _ in range(2))
    assert one.tolist() != other.tolist()
    images, _ = next(iter(ResumableLoader(loader_of(sampler=[0, 0]))))
    assert not torch.equal(*images)


def test_a_restore_inside_the_loop_goes_back():
    loader, seen = ResumableLoader(loader_of(range(4), None)), []
    for batch in loader:
        seen.append(batch)
        if len(seen) == 1:
            cs.save(file := io.BytesIO(), loader)
        if len(seen) == 3:
            cs.restore(file, loader)
    assert seen == [0, 1, 2, 1, 2, 3]


def test_what_cannot_resume_is_refused():
    start = run(ResumableLoader(loader_of(shuffle=True), seed=0))[1][0]
    with pytest.raises(cs.CheckpointMismatchError, match="10 samples in 3 batches"):
        run(ResumableLoader(loader_of(batch_size=2)), start)
    with pytest.raises(cs.DataError, match="does not repeat"):
        run(ResumableLoader(loader_of()), start)
    with pytest.raises(cs.CheckpointMismatchError, match="no ResumableLoader over a stream"):
        run(ResumableLoader(data.DataLoader(data.ChainDataset([]))), start)
    with pytest.raises(cs.CheckpointError, match="wrap it"):
        cs.save(io.BytesIO(), {"loader": loader_of()})
    loader = ResumableLoader(loader_of())
    with pytest.raises(cs.DataError, match="two loops"):
        list(zip(loader, loader, strict=True))


@pytest.mark.parametrize("keeps_iterators", [False, True])
def test_the_epoch_advances_for_a_caller_that_takes_just_its_length(keeps_iterators):
    whole, cut = (ResumableLoader(loader_of(range(10), shuffle=True), seed=0) for _ in range(2))
    kept = []
    for epoch in range(3):
        kept = [*kept, iter(cut)] if keeps_iterators else [iter(cut)]
        assert [next(kept[-1]).tolist() for _ in range(3)] == [batch.tolist() for batch in whole]
        if not keeps_iterators:
            kept.clear()
            assert (cut.epoch, cut.position) == (epoch + 1, 0)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_default_device_need_not_be_the_cpu(workers):
    def make():
        return ResumableLoader(
            loader_of(range(10), shuffle=True, num_workers=workers, collate_fn=list), seed=0
        )

    expected = list(make())
    with torch.device("meta"):
        assert list(make()) == expected


def on_share(rank, ranks, count, size, drop_last=False):
    sampler = data.DistributedSampler(range(count), ranks, rank, seed=5)
    return ResumableLoader(loader_of(range(count), size, sampler=sampler, drop_last=drop_last), seed=rank)


@pytest.mark.parametrize("worlds", [(2, 3), (4, 1), (1, 4), (3, 2, 5)])
@pytest.mark.parametrize(("count", "size"), [(61, 4), (97, 3), (64, 2)])
def test_another_number_of_ranks_goes_on_with_what_is_left(worlds, count, size):
    seen, states = [], None
    for at, ranks in enumerate(worlds, 1):
        loaders = [on_share(rank, ranks, count, size) for rank in range(ranks)]
        for loader in loaders if states else ():
            loader.load_state_dict({"regrouped": states})
        taken = [list(islice(loader, None if at == len(worlds) else 2)) for loader in loaders]
        assert len(set(map(len, taken))) == 1
        assert max(len(batch) for each in taken for batch in each) <= size
        seen += [index for each in taken for batch in each for index in batch.tolist()]
        states = [loader.state_dict() for loader in loaders]
    assert sorted(seen) == list(range(count))
    assert torch.equal(
        *(torch.cat(list(each)) for each in (loaders[0], set_to(on_share(0, ranks, count, size), 1)))
    )


def set_to(loader, epoch):
    loader.set_epoch(epoch)
    return loader


def test_ranks_with_data_of_their_own_are_not_regrouped_in_mid_epoch():
    loaders = [ResumableLoader(loader_of(range(10), shuffle=True), seed=rank) for rank in range(2)]
    for loader in loaders:
        next(iter(loader))
    with pytest.raises(cs.CheckpointError, match="data of their own"):
        loaders[0].load_state_dict({"regrouped": [each.state_dict() for each in loaders]})
