"""A GPU's memory as a space with addresses. Its bytes stream through a few pinned buffers."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count
from queue import LifoQueue
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch

from confser.checkpoint import HOST, Bytes, Column, Space

BUFFER_BYTES = 8 << 20
LANES = 4
"""So many threads copy at once. Each has two buffers, and fills one while the other is on its way."""

_OFFSET_BITS = 42  # Above them, an address has the number of a storage.
_NUMBERS = 1 << (62 - _OFFSET_BITS)


class Link:
    """All that is asked of the device itself. Copies run on a stream of their own, in order."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._library = device, torch.get_device_module(device)
        self._stream = self._library.Stream(device)

    def settle(self) -> None:
        """Wait for the work that the calling thread has given the device."""
        self._library.current_stream(self._device).synchronize()

    def pinned(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def start(self, copies: list[tuple[torch.Tensor, torch.Tensor]]) -> Any:
        """Start copying to each first tensor from its second. Returns an event to `synchronize` with."""
        with self._library.stream(self._stream):
            for target, source in copies:
                target.copy_(source, non_blocking=True)
            return self._stream.record_event()


class DeviceSpace(Space):
    is_memory = True

    def __init__(self, link: Link) -> None:
        self._link, self._lock, self._counter = link, threading.RLock(), count()
        self._numbers = WeakKeyDictionary[torch.UntypedStorage, int]()
        self._storages = WeakValueDictionary[int, torch.UntypedStorage]()
        self._kept = WeakValueDictionary[int, torch.UntypedStorage]()
        self._lanes: LifoQueue[list[torch.Tensor]] = LifoQueue()
        for _ in range(LANES):
            self._lanes.put([])

    def address_of(self, tensor: torch.Tensor) -> int:
        """It holds for as long as the tensor's storage lives. Any thread may then copy the values."""
        self._link.settle()
        storage = tensor.untyped_storage()
        with self._lock:
            while storage not in self._numbers:
                if (number := next(self._counter) % _NUMBERS) not in self._storages:
                    self._numbers[storage], self._storages[number] = number, storage
        return self._numbers[storage] << _OFFSET_BITS | int(tensor.storage_offset()) * tensor.itemsize

    def room(self, size: int) -> Bytes:
        memory = self._link.pinned(size)
        self._kept[memory.data_ptr()] = memory.untyped_storage()
        return memory.numpy()

    def copy(self, starts: Column, sizes: Column, targets: Column) -> None:
        for base, storage in list(self._kept.items()):
            if base <= targets.min() and (targets + sizes).max() <= base + storage.nbytes():
                self._link.start(self._pairs(_bytes_of(storage), starts, sizes, targets - base)).synchronize()
                return
        with self._lane() as buffers:
            arriving = None
            for turn, (ranges, inside, places, lengths) in enumerate(_batches(sizes)):
                buffer = buffers[turn % 2]
                event = self._link.start(self._pairs(buffer, starts[ranges] + inside, lengths, places))
                if arriving:
                    _take(*arriving)
                arriving = event, places + buffer.data_ptr(), lengths, targets[ranges] + inside
            if arriving:
                _take(*arriving)

    def fill(self, addresses: Column, source: Space, starts: Column, sizes: Column) -> None:
        self._link.settle()
        with self._lane() as buffers:
            leaving: list[Any] = [None, None]
            try:
                for turn, (ranges, inside, places, lengths) in enumerate(_batches(sizes)):
                    buffer = buffers[turn % 2]
                    if leaving[turn % 2]:
                        leaving[turn % 2].synchronize()
                    source.copy(starts[ranges] + inside, lengths, places + buffer.data_ptr())
                    pairs = self._pairs(buffer, addresses[ranges] + inside, lengths, places)
                    leaving[turn % 2] = self._link.start([(there, here) for here, there in pairs])
            finally:
                for event in filter(None, leaving):
                    event.synchronize()

    def _pairs(
        self, host: torch.Tensor, addresses: Column, sizes: Column, places: Column
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        pairs = []
        for address, size, at in zip(addresses.tolist(), sizes.tolist(), places.tolist(), strict=True):
            number, offset = divmod(address, 1 << _OFFSET_BITS)
            pairs.append((host[at : at + size], _bytes_of(self._storages[number])[offset : offset + size]))
        return pairs

    @contextmanager
    def _lane(self) -> Iterator[list[torch.Tensor]]:
        buffers = self._lanes.get()
        try:
            # Outside inference mode, so that they can be written in any.
            with torch.inference_mode(False):
                buffers += [self._link.pinned(BUFFER_BYTES) for _ in range(2 - len(buffers))]
            yield buffers
        finally:
            self._lanes.put(buffers)


def space_of(tensor: torch.Tensor) -> DeviceSpace | None:
    """None for a device that has no streams, or no pinned memory."""
    return _space_on(tensor.device) if tensor.is_cuda or tensor.is_xpu else None


@cache
def _space_on(device: torch.device) -> DeviceSpace:
    return DeviceSpace(Link(device))


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _take(event: Any, starts: Column, sizes: Column, targets: Column) -> None:
    event.synchronize()
    HOST.copy(starts, sizes, targets)


def _batches(sizes: Column) -> Iterator[tuple[Column, Column, Column, Column]]:
    """For each buffer's worth of ranges: which, from where in each, where in the buffer, and how much."""
    ends = sizes.cumsum()
    begins = ends - sizes
    for low in range(0, int(sizes.sum()), BUFFER_BYTES):
        high = low + BUFFER_BYTES
        ranges = np.arange(ends.searchsorted(low, "right"), begins.searchsorted(high))
        first, stop = np.maximum(begins[ranges], low), np.minimum(ends[ranges], high)
        yield ranges, first - begins[ranges], first - low, stop - first
