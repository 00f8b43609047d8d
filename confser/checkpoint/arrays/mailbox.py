"""Ranks that pass their messages through a key-value store, such as torch's or JAX's."""

import atexit
import os
import threading
import time
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from itertools import count
from secrets import token_hex
from typing import Any

from xxhash import xxh3_128_hexdigest

from confser.checkpoint.arrays.ranks import Ranks, require_same_topic
from confser.checkpoint.storage.packing import pack, unpack
from confser.errors import CheckpointError, ConfserWarning

BEAT_SECONDS = 1.0
SILENCE_SECONDS = 30.0
"""A rank whose heart has not beaten for so long counts as dead."""
PATIENCE_SECONDS = 60.0

_PIECE_BYTES = 1 << 20  # TCPStore takes values of up to 8 MiB, and gRPC of up to 4.
_REMEDY = (
    "all ranks must save and restore a tree with sharded arrays, and save one with generators or a loader; "
    "to save those on one rank, pass ranks=confser.Alone()"
)


class Board(ABC):
    """The store of one group, as one process sees it. Any thread may use it. It fails with `RuntimeError`."""

    attempt = ""
    """Tells this group from earlier ones in the same store, as far as one rank can by itself."""
    meeting: str | None = None
    """What the keys of this group begin with, once its ranks have met."""
    _heart: threading.Thread | None = None

    @property
    @abstractmethod
    def timeout(self) -> float:
        """How many seconds to wait for a rank that is alive."""

    @abstractmethod
    def put(self, key: str, value: bytes) -> None: ...

    @abstractmethod
    def put_first(self, key: str, value: bytes) -> bytes:
        """Unless the key has a value. Returns the one that it has then."""

    @abstractmethod
    def get(self, key: str) -> bytes | None: ...

    @abstractmethod
    def delete(self, key: str) -> None: ...

    @abstractmethod
    def count(self, key: str) -> int:
        """How often this has been asked of the key, which no other process uses."""

    def keep_beating(self, key: str) -> None:
        """Change the key's value every second, for as long as anything else refers to this board."""
        if self._heart is None:
            stop = threading.Event()
            self._heart = threading.Thread(
                target=_beat, args=(weakref.ref(self), key, stop), name="confser-alive", daemon=True
            )
            self._heart.start()
            # A thread that is within a library's C++ when the interpreter ends aborts the process.
            atexit.register(_stop, stop, self._heart, os.getpid())


def _beat(reference: "weakref.ref[Board]", key: str, stop: threading.Event) -> None:
    with suppress(RuntimeError):
        while not stop.wait(BEAT_SECONDS) and (board := reference()):
            board.put(key, pack(time.monotonic()))
            del board


def _stop(stop: threading.Event, thread: threading.Thread, process: int) -> None:
    if os.getpid() == process:
        stop.set()
        thread.join(BEAT_SECONDS)


class Mailbox(Ranks):
    """Each rank writes to rank 0, and reads its answer. So the store's work grows only with their number."""

    def __init__(self, board: Board, rank: int, size: int) -> None:
        self._board, self.rank, self.size = board, rank, size
        self._calls: Callable[[], object] = self._next_call
        self._is_aside = False

    def _next_call(self) -> str:
        calls = f"{self._board.meeting}/calls"
        return f"{calls}/{self._board.count(f'{calls}/by/{self.rank}')}"

    def exchange(self, value: Any) -> list[Any]:
        return self.share("exchanging values", value)

    def share(self, doing: str, value: Any = None) -> list[Any]:
        return list(self.relay(doing, value, lambda values: [values] * self.size))

    def aside(self) -> Ranks:
        self._board.meeting = self._board.meeting or self._meet()
        other, name, numbers = copy(self), self._calls(), count()
        other._calls, other._is_aside = lambda: f"{name}.{next(numbers)}", True
        return other

    def first_claim(self, name: str, content: Callable[[], bytes]) -> int | None:
        name = xxh3_128_hexdigest(pack(name))
        mine = pack([self.rank, own := content()])
        try:
            claims = f"{self._board.meeting or self._board.attempt}/claims/{name}"
            turn = self._board.count(f"{claims}/by/{self.rank}")
            rank, theirs = unpack(self._board.put_first(f"{claims}/{turn}", mine))
        except RuntimeError:
            return None  # The store's host has gone, and a last save is then worth more than this check.
        return None if theirs == own else rank

    def relay(self, doing: str, value: Any, answer: Callable[[list[Any]], Sequence[Any]]) -> Any:
        try:
            self._board.meeting = self._board.meeting or self._meet()
            self._board.keep_beating(f"{self._board.meeting}/alive/{self.rank}")
            call = self._calls()
            if self.rank == 0:
                return self._lead(call, doing, value, answer)
            self._send(f"{call}/from/{self.rank}", (doing, value))
            failure, reply = self._receive(f"{call}/to/{self.rank}", 0)
            self._send(f"{call}/read/{self.rank}", None)
        except RuntimeError as error:
            raise CheckpointError(f"rank {self.rank} has lost touch with the others: {error}") from error
        if failure:
            raise CheckpointError(failure)
        return reply

    def _meet(self) -> str:
        """A new name for the group. The store may still have all that the ranks of a restarted job left."""
        board, own = self._board, token_hex(8)
        if self.rank == 0:
            board.put(f"{own}/alive/0", b"")
            board.put("meeting", own.encode())
            guests = [self._poll(partial(board.get, f"{own}/alive/{r}"), r) for r in range(1, self.size)]
            for guest in guests:
                board.put(f"welcome/{guest.decode()}", own.encode())
            return own

        def knock() -> bytes | None:
            if not (welcome := board.get(f"welcome/{own}")) and (latest := board.get("meeting")):
                board.put(f"{latest.decode()}/alive/{self.rank}", own.encode())
            return welcome

        return self._poll(knock, 0).decode()

    def _lead(
        self, call: object, doing: str, value: Any, answer: Callable[[list[Any]], Sequence[Any]]
    ) -> Any:
        others = range(1, self.size)
        try:
            messages = [unpack(pack((doing, value))), *(self._receive(f"{call}/from/{r}", r) for r in others)]
            require_same_topic([topic for topic, _ in messages], 0)
            replies = answer([each for _, each in messages])
        except BaseException as error:
            for rank in others:
                self._send(f"{call}/to/{rank}", (str(error) or f"rank 0 got {error!r}", None))
            raise
        for rank in others:
            self._send(f"{call}/to/{rank}", (None, replies[rank]))
        # It may be the store's host, and so must not exit while others still read.
        for rank in others:
            self._receive(f"{call}/read/{rank}", rank)
        return unpack(pack(replies[0]))

    def _send(self, key: str, value: Any) -> None:
        data = pack(value)
        starts = range(_PIECE_BYTES, len(data), _PIECE_BYTES)
        for number, start in enumerate(starts):
            self._board.put(f"{key}+{number}", data[start : start + _PIECE_BYTES])
        self._board.put(f"{key}+", pack((len(starts), data[:_PIECE_BYTES])))

    def _receive(self, key: str, sender: int) -> Any:
        more, first = unpack(self._wait_for(f"{key}+", sender))
        keys = [f"{key}+{number}" for number in range(more)]
        data = b"".join([first, *(self._wait_for(each, sender) for each in keys)])
        for each in f"{key}+", *keys:
            self._board.delete(each)
        return unpack(data)

    def _wait_for(self, key: str, sender: int) -> bytes:
        return self._poll(partial(self._board.get, key), sender)

    def _poll(self, look: Callable[[], bytes | None], sender: int) -> bytes:
        start = looked = heard = time.monotonic()
        # Once all have met, a long wait is for the disk.
        beat, warned = None, self._is_aside
        while (value := look()) is None:
            now = time.monotonic()
            if now - looked > BEAT_SECONDS:
                # Time in which this process itself stood still says nothing of the other.
                was_stopped, looked = now - looked > SILENCE_SECONDS / 2, now
                last, beat = beat, self._board.get(f"{self._board.meeting}/alive/{sender}")
                if beat is None or beat != last or was_stopped:
                    heard = now
                elif now - heard > SILENCE_SECONDS:
                    raise CheckpointError(f"rank {sender} has given no sign of life for {now - heard:.0f} s")
            waited = now - start
            if waited > self._board.timeout or (waited > PATIENCE_SECONDS and not warned):
                message = f"rank {self.rank} has waited {waited:.0f} s for rank {sender}; {_REMEDY}"
                if waited > self._board.timeout:
                    raise CheckpointError(message)
                warnings.warn(message, ConfserWarning, stacklevel=2)
                warned = True
            time.sleep(min(0.0002 + waited / 50, 0.1))
        return value
