"""Runs a function over tickets, in order, in the worker processes that a DataLoader asks for."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import xxhash
from torch.utils.data import DataLoader, Dataset, get_worker_info

_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


_among_workers: AbstractContextManager[Any] = nullcontext()


def one_worker_at_a_time() -> AbstractContextManager[Any]:
    """For `set_epoch`: a stream of `datasets` adds to an epoch in shared memory, which two would do twice."""
    return _among_workers


class Workers:
    """Ticket number n of a pass goes to worker n modulo their count, which has its own copy of `make`."""

    def __init__(self, loader: DataLoader[Any], make: Callable[[Any], Any]) -> None:
        self._loader, self._job, self._feed = loader, _Job(loader.dataset, make), _Feed()
        self._inner: DataLoader[Any] | None = None

    def run(self, tickets: Iterator[Any], key: str) -> Iterator[Any]:
        """Workers that start now get their seeds from `key`."""
        if not (self._loader.num_workers or self._loader.pin_memory):
            return (self._job.make(ticket) for ticket in tickets)
        if self._inner is None:
            self._inner = DataLoader(
                self._job,
                batch_size=None,
                sampler=self._feed,
                collate_fn=unchanged,
                worker_init_fn=self._job.start,
                generator=torch.Generator(),  # Else each pass draws from the global one.
                **{name: getattr(self._loader, name) for name in _OPTIONS},
            )
            self._job.lock = (self._inner.multiprocessing_context or multiprocessing).Lock()
        self._feed.tickets = tickets
        self._job.init = self._loader.worker_init_fn
        self._job.parent_handles_sigterm = callable(signal.getsignal(signal.SIGTERM))
        self._inner.generator.manual_seed(xxhash.xxh3_64_intdigest(key.encode()))
        with torch.device("cpu"):  # That draw is made on the default device, which must be the generator's.
            return iter(self._inner)

    def dismiss(self) -> None:
        """The next pass gets new workers, even if they are persistent."""
        self._inner = None


class _Job(Dataset[Any]):
    init: Callable[[int], None] | None
    parent_handles_sigterm: bool
    lock: AbstractContextManager[Any]

    def __init__(self, dataset: Any, make: Callable[[Any], Any]) -> None:
        self.dataset, self.make = dataset, make

    def start(self, worker: int) -> None:
        global _among_workers
        _among_workers = self.lock
        if self.parent_handles_sigterm and hasattr(signal, "sigwaitinfo"):
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            threading.Thread(target=_end_on_sigterm_from, args=[os.getppid()], daemon=True).start()
        # Users' code expects to find its own dataset there.
        object.__setattr__(get_worker_info(), "dataset", self.dataset)
        if self.init:
            self.init(worker)

    def __getitem__(self, ticket: Any) -> Any:
        return self.make(ticket)


def _end_on_sigterm_from(parent: int) -> None:
    """A scheduler signals every process of a job, and a dead worker would fail the step before its save."""
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    os._exit(0)


class _Feed:
    tickets: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.tickets


def unchanged(batch: Any) -> Any:
    return batch
