"""The ranks of an MPI job, as the executor of a run."""

import atexit
import multiprocessing
import os
import pickle
import sys
import time
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from confser.checkpoint import register_ranks
from confser.errors import ConfigError, installing, needing_extra
from confser.optim.sharding import ArrayRanks
from confser.preprocessors.workspace import Array

# In which MPICH, Intel MPI, Slurm and Open MPI tell a process how many there are.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_EXITING = "exiting"
_EAGER_SECONDS = 0.005


class Mpi(ArrayRanks):
    """All the ranks that `mpiexec` has started, or this process alone if it was started without.

    Pass it as the `executor` of a `Trainer`, or to `Optimizer.shard`. Once one is made, an uncaught exception
    on any rank ends the whole job. It needs the extra `mpi`.

    Attributes:
        rank: The number of this process, from 0.
        size: How many ranks there are.
    """

    def __init__(self) -> None:
        self._world = _world()
        self.rank, self.size = self._world.rank, self._world.size

    def exchange(self, value: Any) -> list[Any]:
        # Only this job's own processes can send, so unlike a file a message may hold any object.
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        own, sizes = np.array([len(data)], np.int64), np.empty(self.size, np.int64)
        _wait(self._world.Iallgather(own, sizes), patiently=True)
        received = np.empty(sizes.sum(), np.uint8)
        _wait(self._world.Iallgatherv(np.frombuffer(data, np.uint8), [received, sizes.tolist()]))
        return [pickle.loads(received[a:b].data) for a, b in pairwise(accumulate(sizes, initial=0))]

    def complete(self, flat: Array, bounds: Sequence[int]) -> None:
        _wait(self._world.Iallgatherv(_library().IN_PLACE, [flat, _counts_and_starts(bounds)]))

    def send_ranges(self, flat: Array, bounds: Sequence[int], senders: int, received: Array) -> None:
        """The first `senders` ranks send each rank its range of `flat`, which arrive end to end."""
        counts, starts = _counts_and_starts(bounds)
        arriving = [counts[self.rank] if rank < senders else 0 for rank in range(self.size)]
        leaving = counts if self.rank < senders else [0] * self.size
        _wait(self._world.Ialltoallv([flat, (leaving, starts)], [received, arriving]))

    def __repr__(self) -> str:
        return f"<Mpi rank {self.rank} of {self.size}>"


def launched() -> Mpi | None:
    """The job's ranks, if this process is one of several that `mpiexec` has started."""
    # A rank's own workers inherit its variables.
    return Mpi() if _launched_size() > 1 and multiprocessing.parent_process() is None else None


@cache
def _launched_size() -> int:
    sizes = [int(size) for name in _SIZE_VARIABLES if (size := os.environ.get(name, "")).isdecimal()]
    return max(sizes, default=1)


@cache
def _library() -> Any:
    purpose = "training with MPI (for separate runs under mpiexec, pass executor=ThreadPoolExecutor())"
    try:
        with needing_extra("mpi", purpose):
            from mpi4py import MPI
    except RuntimeError as error:
        raise ConfigError(f"mpi4py finds no MPI library: {error}", remedy=installing("mpich")) from error
    return MPI


@cache
def _world() -> Any:
    world = _library().COMM_WORLD
    if world.size < _launched_size():
        raise ConfigError(
            f"mpiexec has started {_launched_size()} ranks, but mpi4py sees {world.size}; "
            "use the mpiexec of the MPI library that mpi4py loads"
        )
    if world.size > 1:
        _end_job_on_failure()
        register_ranks(Mpi)
    # A communicator of its own keeps these messages apart from the program's.
    return world.Dup()


def _end_job_on_failure() -> None:
    """A rank that merely exited would leave the others waiting for it for ever."""
    report, process = sys.excepthook, os.getpid()

    def on_exception(*exception: Any) -> None:
        report(*exception)
        if os.getpid() == process:
            _abort()

    def on_exit() -> None:
        if os.getpid() == process and not _library().Is_finalized():
            mpi = Mpi()
            if busy := {doing for doing, _ in mpi.exchange((_EXITING, None))} - {_EXITING}:
                print(f"confser: rank {mpi.rank} has exited while others are {min(busy)}", file=sys.stderr)
                _abort()

    sys.excepthook = on_exception
    atexit.register(on_exit)


def _abort() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(0.2)  # For mpiexec to pass the message on.
    _library().COMM_WORLD.Abort(1)


def _counts_and_starts(bounds: Sequence[int]) -> tuple[list[int], list[int]]:
    return [stop - start for start, stop in pairwise(bounds)], list(bounds[:-1])


def _wait(request: Any, patiently: bool = False) -> None:
    """MPI's own wait spins, which starves the rank that it waits for if they are on one core."""
    start = time.monotonic()
    while not request.Test():
        waited = time.monotonic() - start
        if patiently and waited > _EAGER_SECONDS:
            time.sleep(min(waited / 50, 0.01))
        elif sys.platform != "win32":
            os.sched_yield()
