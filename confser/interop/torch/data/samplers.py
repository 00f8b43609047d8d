"""What the loader needs to know of samplers: how they nest, and how they share an epoch among ranks."""

from collections.abc import Iterator
from copy import copy
from itertools import accumulate, chain, cycle, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from confser.interop.torch.data.workers import one_worker_at_a_time


def sampler_of(loader: DataLoader[Any]) -> Any:
    """The one that gives what each batch is made from."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def chain_of(sampler: Any) -> list[Any]:
    """A sampler and those that it draws from."""
    inner = getattr(sampler, "batch_sampler", None)
    inner = getattr(sampler, "sampler", None) if inner is None else inner
    return [sampler] if inner is None else [sampler, *chain_of(inner)]


def may_remember(sampler: Any) -> bool:
    """As one does that shuffles its own list or counts its passes."""
    packages = {type(each).__module__.partition(".")[0] for each in chain_of(sampler)}
    return not packages <= {"torch", "accelerate"}


def announce(epoch: int, *listeners: Any) -> None:
    for listener in listeners:
        if hasattr(listener, "set_epoch"):
            with one_worker_at_a_time():
                listener.set_epoch(epoch)


def length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


class Share(NamedTuple):
    """A rank's part of an order of samples that does not depend on the number of ranks."""

    number: int
    of: int


def share_of(sampler: Any) -> Share:
    for each in chain_of(sampler):
        if isinstance(each, DistributedSampler):
            return Share(each.rank, each.num_replicas)
        if _is_accelerates_shard(each):
            return Share(each.process_index, each.num_processes)
    return Share(0, 1)


def _is_accelerates_shard(sampler: Any) -> bool:
    return type(sampler).__name__ == "BatchSamplerShard"


UNSHUFFLED = -1


def shuffle_seed(sampler: Any, count: int | None) -> int | None:
    """For the usual samplers, the seed of the `randperm` that the next pass is, or `UNSHUFFLED`.

    Frameworks use one sampler in one process and another in several, so the order must outlive the sampler.
    """
    last = chain_of(sampler)[-1]
    if length(getattr(last, "data_source", getattr(last, "dataset", None))) != count:
        return None
    if type(last) is DistributedSampler:
        return last.seed + last.epoch if last.shuffle else UNSHUFFLED
    if type(last) is SequentialSampler:
        return UNSHUFFLED
    if not isinstance(last, RandomSampler) or last.replacement or last.num_samples != count:
        return None
    if type(last).__name__ == "SeedableRandomSampler":
        return int(vars(last)["initial_seed"] + vars(last)["epoch"])
    if type(last) is not RandomSampler:
        return None
    return int(
        last.generator.initial_seed() if last.generator else torch.empty((), dtype=torch.int64).random_()
    )


def shuffled(seed: int, count: int) -> list[int]:
    if seed == UNSHUFFLED:
        return list(range(count))
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed), device="cpu").tolist()


def whole_order(sampler: Any, is_batched: bool) -> tuple[list[Any], int]:
    """The indices of the epoch on all ranks, as they are used, and the size of one rank's batch."""
    shares, unshared = share_of(sampler).of, _unshared(sampler)
    batches = [list(batch) if is_batched else [batch] for batch in unshared]
    size = getattr(unshared, "batch_size", None) or max(map(len, batches), default=1)
    return list(chain.from_iterable(batches)), size // shares if getattr(
        sampler, "split_batches", 0
    ) else size


def _unshared(sampler: Any) -> Any:
    if _is_accelerates_shard(sampler):
        return sampler.batch_sampler
    if share_of(sampler).of == 1:
        return sampler
    alone = copy(sampler)
    if isinstance(alone, DistributedSampler):
        alone.rank, alone.num_replicas = 0, 1
        alone.num_samples = alone.total_size = len(alone.dataset)  # type: ignore[arg-type]
    else:
        alone.sampler = _unshared(sampler.sampler)
    return alone


def dealt(indices: list[Any], size: int, share: Share, drop_last: bool) -> Iterator[list[Any]]:
    """One rank's batches. All ranks get equally many, so the last ones are smaller where that takes it."""
    step = size * share.of
    steps = len(indices) // step if drop_last else -(-len(indices) // step)
    full = max(steps - 2, 0) * share.of
    tail = steps * share.of - full
    # A sample is used twice only if there are too few for each of the last batches to have one.
    left = max(min(len(indices), steps * step) - full * size, tail)
    sizes = [size] * full + [left // tail + (at < left % tail) for at in range(tail)]
    starts = [0, *accumulate(sizes)]
    indices = list(islice(cycle(indices), starts[-1]))
    return (indices[starts[at] : starts[at + 1]] for at in range(share.number, len(sizes), share.of))
