"""Batches of a stream, which has no index: each worker returns to its place, and checks that it is there."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import dataclass, field, is_dataclass, replace
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, get_worker_info

from confser.errors import CheckpointError, DataError
from confser.interop.torch.data import samplers
from confser.interop.torch.data.workers import Workers
from confser.interop.torch.state import seeding
from confser.interop.torch.state.seeding import GLOBALS, Generators, Pass

NO_BATCH = "confser: no batch"
"""Stands in for one where only the mark has moved. It is text, so that it survives a worker's queue."""


@dataclass(frozen=True)
class Track:
    """How far one worker has got in one pass.

    A stream's *values* are the generators that it holds and the numbers among its attributes.
    """

    of: tuple[int, int, int]
    start: dict[str, Any]
    """Its values when the pass began."""
    now: dict[str, Any]
    moved: tuple[str, ...]
    """The names of the numbers that it has been seen to change."""
    batches: int = 0
    digest: str = ""
    """Of all those batches."""
    ended: bool = False
    last: dict[str, Any] | None = field(default=None, repr=False)
    """For a stream with a state dict: all that it takes to make the last batch again."""
    has_iterator: bool = False
    """Whether it reads from an iterator that is older than the pass."""


class Mark(NamedTuple):
    tracks: tuple[Track | None, ...]
    before: tuple[Track | None, ...]
    """Of the pass before, where one copy of the stream serves both."""
    next_worker: int = 0


class _Ticket(NamedTuple):
    of: Pass
    opening: tuple[Track | None, Track | None] | None
    """In a worker's first ticket: its tracks of this pass and of the one before."""
    is_wanted: bool


class Streamed:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader, self._reader = loader, _Reader(loader)
        self._workers = Workers(loader, self._reader)
        nothing = (None,) * max(loader.num_workers, 1)
        self.start = Mark(nothing, nothing)

    def batches(self, of: Pass, mark: Mark) -> Iterator[tuple[Any, Mark]]:
        tracks, workers = list(mark.tracks), len(mark.tracks)
        tickets = (
            _Ticket(of, (mark.tracks[at], mark.before[at]) if at < workers else None, at >= mark.next_worker)
            for at in count()
        )
        results = self._workers.run(tickets, str(of.seed) if self._loader.persistent_workers else of.key)
        for at, (batch, track) in enumerate(results):
            tracks[at % workers] = track
            is_over = at >= workers - 1 and all(each and each.ended for each in tracks)
            if is_over or is_batch(batch):
                yield batch, Mark(tuple(tracks), mark.before, (at + 1) % workers)
            if is_over:
                return

    def after(self, of: Pass, mark: Mark) -> Mark:
        """Where the next pass starts, if this one ends here."""
        if self._loader.num_workers and not self._loader.persistent_workers:
            return self.start
        pairs = zip(mark.tracks, mark.before, strict=True)
        return self.start._replace(before=tuple(track or before for track, before in pairs))

    def state(self, of: Pass, mark: Mark) -> dict[str, Any]:
        tracks, before = ([each and dict(vars(each)) for each in part] for part in mark[:2])
        # Workers start from a copy of this process's stream.
        held = Generators(self._loader.dataset).plain_states() if self._loader.num_workers else {}
        layout = [self._loader.num_workers, self._loader.batch_size]
        return {"tracks": tracks, "before": before, "next": mark.next_worker, "layout": layout, "held": held}

    def plan(self, of: Pass, position: int, states: list[dict[str, Any]]) -> tuple[int, Mark]:
        """The position and the mark that go on from the states of all ranks, or from this rank's own."""
        state, layout = states[0], [self._loader.num_workers, self._loader.batch_size]
        tracks, before = (
            tuple(each and Track(**each) for each in state[key]) for key in ("tracks", "before")
        )
        is_kept = any(each and (each.last or each.moved) for each in before) and not _is_of_datasets(
            self._loader.dataset
        )
        if len(states) > 1 and (position or is_kept):
            raise CheckpointError(
                "what is left of a stream cannot be dealt out to another number of ranks; "
                "resume on as many as the run had, or leave the loader out of the restore"
            )
        if state["layout"] != layout and (position or (is_kept and state["layout"][0] != layout[0])):
            raise CheckpointError(
                "the run read its stream with {} workers in batches of {}, ".format(*state["layout"])
                + "but this loader has {} and {}".format(*layout)
            )
        if len(states) > 1 or state["layout"][0] != layout[0]:
            return 0, self.start
        return position, Mark(tracks, before, state["next"])

    def loaded(self, states: list[dict[str, Any]]) -> None:
        self._workers.dismiss()
        self._reader.track = None
        if len(states) == 1:
            Generators(self._loader.dataset).load(states[0]["held"])


def is_batch(batch: Any) -> bool:
    return not (isinstance(batch, str) and batch == NO_BATCH)


def _is_of_datasets(stream: Any) -> bool:
    """A stream of `datasets` starts each pass afresh, or else from a state that it was once given."""
    return type(stream).__module__.startswith("datasets.")


class _Reader:
    """One worker's stream, with global generators of its own."""

    _samples: Iterator[Any]
    _generators: Generators
    _collating: Generators
    _globals: list[Any]

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._stream: Any = loader.dataset
        self._collate, self._size, self._drop_last = loader.collate_fn, loader.batch_size, loader.drop_last
        self._has_state = all(hasattr(self._stream, name) for name in ("state_dict", "load_state_dict"))
        self._salt: int | None = None
        self.track: Track | None = None

    def __call__(self, ticket: _Ticket) -> tuple[Any, Track | None]:
        if self._salt is None:  # It tells the workers apart, and the ranks if `worker_init_fn` does.
            self._salt = torch.initial_seed() if get_worker_info() else 0
        loops = [] if get_worker_info() else [(each, seeding.get_state(each)) for each in GLOBALS]
        try:
            if ticket.opening:
                self._open(ticket.of, *ticket.opening)
            return self._next() if ticket.is_wanted else NO_BATCH, self.track
        finally:
            seeding.put_back(loops)

    def _open(self, of: Pass, track: Track | None, before: Track | None) -> None:
        self._generators, self._collating = Generators(self._stream), Generators(self._collate)
        if track and track.last and track.batches > 1:
            untried = {} if _is_of_datasets(self._stream) else deepcopy(self._stream.state_dict())
            if self._returns_to(track):
                return
            self.track = None
            self._stream.load_state_dict(untried)
        if before and not _same_place(self.track, before) and not _is_of_datasets(self._stream):
            self._end_as(before)
        if track:
            self._replay(track)
        else:
            self._begin(of, before.moved if before else ())

    def _replay(self, track: Track, attempts: int = 1) -> None:
        for _ in range(attempts):
            self._set_values(track.start, track.moved)
            self._begin(of := Pass(*track.of), track.moved)
            while self.track and self.track.batches < track.batches and not self.track.ended:
                self._next()
            if self._is_at(track):
                return
        raise DataError(
            f"the stream {type(self._stream).__name__} does not repeat the batches that epoch "
            f"{of.epoch} began with; build it as the run did, give it state_dict and "
            "load_state_dict, or skip the rest of the epoch with set_epoch"
        )

    def _begin(self, of: Pass, moved: tuple[str, ...]) -> None:
        values = self._values() | self._own_state()
        self._iterators = self._held_iterators()
        self.track = Track(tuple(of), values, values, moved)  # type: ignore[arg-type]
        Generators().seed(f"{of.key}/{self._salt}")
        self._announce(of.epoch)
        self._samples = iter(self._stream)
        self._globals = [seeding.plain_state(each) for each in GLOBALS]

    def _returns_to(self, track: Track) -> bool:
        """Through the stream's own state, which is trusted only if the last batch then comes again."""
        assert track.last
        self._announce(track.of[1])
        self._set_values(track.last["values"], track.moved)
        self._iterators, self._globals = [], track.last["globals"]
        self.track = replace(track, batches=track.batches - 1, digest=track.last["digest"], ended=False)
        with suppress(Exception):  # A state that the stream cannot take is one more that is not exact.
            self._stream.load_state_dict(deepcopy(track.last["state"]))
            self._samples = iter(self._stream)
            self._next()
        if _is_of_datasets(self._stream):
            self._stream.load_state_dict({})
        return self._is_at(track)

    def _is_at(self, track: Track) -> bool:
        assert self.track
        if (self.track.batches, self.track.digest) != (track.batches, track.digest):
            return False
        is_there = not (track.ended and is_batch(self._next()))
        self.track = track
        return is_there

    def _end_as(self, before: Track) -> None:
        """Leave the stream as that pass did."""
        if self._has_state and before.ended:
            # A stream that is given the state of its end may have an empty pass first.
            self._stream.load_state_dict(deepcopy(before.now["state"]))
            if list(islice(self._stream, 1)):
                self._stream.load_state_dict(deepcopy(before.now["state"]))
        elif before.last:
            if not self._returns_to(before):
                self._stream.load_state_dict(deepcopy(before.start["state"]))
                # A stream that takes a state as the place to start from once has now used that one up.
                self._replay(before, attempts=2)
            self._samples = iter(())
        elif before.has_iterator and self.track is None:
            raise DataError(
                f"the stream {type(self._stream).__name__} keeps an iterator from one epoch to the next, "
                "whose place is unknown; give it state_dict and load_state_dict"
            )
        self._set_values(before.now, before.moved)

    def _next(self) -> Any:
        track = self.track
        assert track
        if track.ended:
            return NO_BATCH
        last = self._own_state() or None
        if last:
            last |= {"globals": self._globals, "values": self._values(), "digest": track.digest}
        for generator, state in zip(GLOBALS, self._globals, strict=True):
            seeding.load_plain_state(generator, state)
        wanted = self._size or 1
        samples = list(islice(self._samples, wanted))
        self._globals = [seeding.plain_state(each) for each in GLOBALS]
        now = self._values() | (self._own_state() if len(samples) < wanted else {})
        changed = [
            name for name, value in now["numbers"].items() if track.start["numbers"].get(name) != value
        ]
        track = replace(
            track,
            now=now,
            moved=tuple(dict.fromkeys([*track.moved, *changed])),
            ended=len(samples) < wanted,
            has_iterator=any(old is each for old in self._iterators for each in self._held_iterators()),
        )
        if not samples or (track.ended and self._drop_last):
            self.track = track
            return NO_BATCH
        batch = self._collating.seeded(
            f"{Pass(*track.of).key}/{self._salt}/{track.batches}",
            # A collator may take its samples apart, and be given them twice.
            lambda: self._collate(list(map(_shallow, samples)) if self._size else _shallow(samples[0])),
        )
        digest = xxhash.xxh3_64(track.digest.encode())
        _update(digest, batch)
        self.track = replace(track, batches=track.batches + 1, digest=digest.hexdigest(), last=last)
        return batch

    def _announce(self, epoch: int) -> None:
        listeners = [self._stream]
        if isinstance(self._stream, Opaque) and isinstance(loader := self._stream.iterable, DataLoader):
            listeners += [loader.dataset, *samplers.chain_of(samplers.sampler_of(loader))]
        samplers.announce(epoch, *listeners)

    def _own(self) -> dict[str, Any]:
        owner = self._stream.iterable if isinstance(self._stream, Opaque) else self._stream
        return getattr(owner, "__dict__", {})

    def _held_iterators(self) -> list[Any]:
        return [each for each in self._own().values() if hasattr(type(each), "__next__")]

    def _own_state(self) -> dict[str, Any]:
        return {"state": deepcopy(self._stream.state_dict())} if self._has_state else {}

    def _values(self) -> dict[str, Any]:
        self._generators.refresh()
        numbers = {name: each for name, each in self._own().items() if type(each) in (int, float, bool)}
        return {"generators": self._generators.plain_states(), "numbers": numbers}

    def _set_values(self, values: dict[str, Any], moved: tuple[str, ...]) -> None:
        self._generators.load(values["generators"])
        self._own().update({name: each for name, each in values["numbers"].items() if name in moved})

    def __getstate__(self) -> dict[str, Any]:
        return {name: each for name, each in vars(self).items() if name != "_samples"}


class Opaque(torch.utils.data.IterableDataset[Any]):
    """Something that gives whole batches in a way of its own, as a stream."""

    def __init__(self, iterable: Any) -> None:
        if getattr(iterable, "persistent_workers", False):
            # Their generators would depend on how many epochs this process has seen.
            vars(iterable := copy(iterable))["persistent_workers"] = False
        self.iterable = iterable

    def __iter__(self) -> Iterator[Any]:
        return iter(self.iterable)  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        if name in ("state_dict", "load_state_dict", "set_epoch"):
            return getattr(self.iterable, name)
        raise AttributeError(name)


def _shallow(sample: Any) -> Any:
    return sample.copy() if type(sample) in (dict, list) else sample


def _update(digest: Any, value: Any) -> None:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        digest.update(value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    elif isinstance(value, np.ndarray):
        _update(digest, value.tolist() if value.dtype.hasobject else value.tobytes())
    elif isinstance(value, bytes):
        digest.update(value)
    elif isinstance(value, str | int | float | np.generic):
        digest.update(f"{value}/".encode(errors="surrogatepass"))
    elif isinstance(value, Mapping):
        # The order of a set of keys may differ from one process to the next.
        _update(digest, [value[key] for key in sorted(value, key=str)])
    elif isinstance(value, list | tuple):
        for item in value:
            _update(digest, item)
    elif is_dataclass(value):
        _update(digest, getattr(value, "__dict__", None))


def _same_place(track: Track | None, other: Track) -> bool:
    return track is not None and all(
        getattr(track, name) == getattr(other, name) for name in ("of", "batches", "digest", "ended")
    )
