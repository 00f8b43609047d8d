"""Ranges of bytes, many at a time: in this process's memory, or anywhere else that has addresses."""

import ctypes
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from confser.threads import run_tasks, usable_cores

Bytes = NDArray[np.uint8]
Column = NDArray[np.int64]

ALIGNMENT = 64
THREADED_BYTES = 4 << 20
"""Below this, waking a thread costs more than it saves."""

_PAGE = 4096
_HUGE_PAGE = 2 << 20
# Arrays share allocations of about this size: one array that is kept alive holds on to no more, and
# the C library reuses their pages from one load to the next.
_ARENA_BYTES = 16 << 20
_MAX_THREADS = 4
# Over shorter copies, handing the GIL to another thread takes longer than the copy.
_SHORT_BYTES = 32 << 10
_ANY_LENGTH = ctypes.c_char * (1 << 30)  # ctypes would keep a class for each length.
_memmove_holding_gil = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)


class Space(ABC):
    """Bytes that have addresses. No range that it is given is empty."""

    is_memory = False
    """Whether it is the host's or a device's, and so can be filled."""

    @abstractmethod
    def copy(self, starts: Column, sizes: Column, targets: Column) -> None:
        """Copy ranges to these addresses of the host. From a file, no byte lands before it is verified."""

    def copy_to_new(self, starts: Column, sizes: Column, targets: Column) -> None:
        """Like `copy`, for ranges in order that do not touch, into memory that is dropped on an error."""
        self.copy(starts, sizes, targets)

    def fill(self, addresses: Column, source: "Space", starts: Column, sizes: Column) -> None:
        """Copy ranges of another space to these addresses of this one, which `is_memory`."""
        source.copy(starts, sizes, addresses)

    def room(self, size: int) -> Bytes:
        """Aligned host memory to keep for copies of its bytes. A device's is pinned."""
        return allocate(column([size]))[0][0]

    def require(self, starts: Column, sizes: Column) -> None:  # noqa: B027
        """Raise unless the ranges exist, so that no memory is allocated on a file's word alone."""

    def verify(self, starts: Column, sizes: Column) -> None:  # noqa: B027
        """Raise whatever `copy` would."""


class _Host(Space):
    is_memory = True

    def copy(self, starts: Column, sizes: Column, targets: Column) -> None:
        total = int(sizes.sum())
        if total <= THREADED_BYTES:
            move(targets, starts, sizes)
            return
        threads = min(usable_cores(), _MAX_THREADS)
        # Long copies let the C library write past the processor's caches.
        task_bytes = -(-total // (4 * threads))
        ends = np.cumsum(sizes)
        ranges, tasks = spread((ends - sizes) // task_bytes, (ends - 1) // task_bytes)
        begins = (ends - sizes)[ranges]
        low, high = np.maximum(begins, tasks * task_bytes), np.minimum(ends[ranges], (tasks + 1) * task_bytes)
        columns = np.stack([targets[ranges] + low - begins, starts[ranges] + low - begins, high - low], 1)
        run_tasks([(move, tuple(part.T)) for part in split_by(columns, tasks)], threads, in_order=True)


HOST: Space = _Host()


def move(targets: Column, sources: Column, sizes: Column) -> None:
    """Copy within the host, on this thread."""
    for target, source, size in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
        (_memmove_holding_gil if size < _SHORT_BYTES else ctypes.memmove)(target, source, size)


class Scratch(threading.local):
    """A buffer for each thread. Keeping it spares each use the faults of fresh pages."""

    _memory = memoryview(b"")
    _address = 0
    _busy = False

    def for_request(self, offset: int, size: int) -> tuple[memoryview, int]:
        """Room for bytes of a file, and its address.

        It lies half a page from where they do: AMD's processors copy five times as slowly to a few bytes
        past the source's place in its page, and numpy's large arrays start 16 bytes into theirs.
        """
        if len(self._memory) < size + _PAGE:
            memory = np.empty(size + size // 4 + _PAGE, np.uint8)
            self._memory, self._address = memory.data, address_of(memory)
        start = (offset + _PAGE // 2 - self._address) % _PAGE
        return self._memory[start : start + size], self._address + start

    def lent(self, serve: Callable[[Any, "Scratch"], None], request: Any) -> None:
        """Serve a request with a buffer that nothing else uses meanwhile, not even a signal handler."""
        if self._busy:
            serve(request, Scratch())
            return
        try:
            self._busy = True
            serve(request, self)
        finally:
            self._busy = False


def window(address: int, size: int) -> memoryview:
    """Host memory that the caller keeps alive."""
    return memoryview(_ANY_LENGTH.from_address(address)).cast("B")[:size]


def column(values: Sequence[int]) -> Column:
    return np.array(values, np.int64)


def spread(firsts: Column, lasts: Column) -> tuple[Column, Column]:
    """Each number from each first to its last: the index of its pair, and the number."""
    counts = lasts - firsts + 1
    pairs = np.arange(len(counts)).repeat(counts)
    return pairs, np.arange(len(pairs)) + (firsts + counts - counts.cumsum())[pairs]


def split_by(rows: Column, groups: Column) -> list[Column]:
    """The runs of rows that have the same number in `groups`."""
    bounds = [0, *(np.flatnonzero(groups[1:] != groups[:-1]) + 1).tolist(), len(rows)]
    return [rows[start:stop] for start, stop in pairwise(bounds) if start < stop]


def address_of(array: NDArray[Any]) -> int:
    if array.flags.carray and array.size and array.dtype.isbuiltin == 1 and array.dtype.kind in "biufc":
        # In a third of the time of the last line.
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    return array.ctypes.data


def allocate(sizes: Column) -> tuple[list[Bytes], Column, Column]:
    """Aligned room of each size, cut from large arenas, which get huge pages and so few page faults.

    Returns the arenas, and for each size the number of its arena and its offset there.
    """
    padded = sizes + -sizes % ALIGNMENT
    ends = padded.cumsum()
    arenas: list[Bytes] = []
    numbers, offsets = np.empty_like(sizes), ends - padded
    first = 0
    while first < len(sizes):
        base = int(offsets[first])
        stop = max(int(ends.searchsorted(base + _ARENA_BYTES, "right")), first + 1)
        used = int(ends[stop - 1]) - base
        # numpy asks for huge pages from 4 MiB on, and gets them only between aligned addresses.
        alignment = _HUGE_PAGE if used >= _HUGE_PAGE else ALIGNMENT
        arena = np.empty(used + -used % alignment + alignment, np.uint8)
        numbers[first:stop] = len(arenas)
        offsets[first:stop] -= base
        arenas.append(arena[-address_of(arena) % alignment :])
        first = stop
    return arenas, numbers, offsets
