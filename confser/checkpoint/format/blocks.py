"""Where blocks lie in a file, their chunks, and the requests that move them."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from confser.checkpoint.arrays.memory import Column, split_by, spread
from confser.checkpoint.format.header import DIGEST_BYTES, digest

CHUNK_BYTES = 256 << 10
# The address of a byte is its block's number above these bits, and its offset in the block within them.
OFFSET_BITS = 42
MAX_BLOCK_BYTES = 1 << OFFSET_BITS
MAX_BLOCKS = 1 << (63 - OFFSET_BITS)

# Format 1 has small gaps between small arrays. Reading across one is cheaper than another request.
_GAP_BYTES = 4096


class Request(NamedTuple):
    """Bytes of the file that consist of whole chunks."""

    offset: int
    size: int
    chunks: Column
    """A row for each: its number, where it starts in the request, and its size."""
    parts: Column
    """A row for each range that it serves: the range's index, where the part starts in the range and in the
    request, and its size."""

    def digests(self, buffers: Sequence[memoryview]) -> Iterator[tuple[int, bytes]]:
        """Of each chunk, given the request's bytes in buffers that each end where a chunk does."""
        remaining = iter(buffers)
        data, base = next(remaining), 0
        for number, start, size in self.chunks.tolist():
            if start == base + len(data):
                data, base = next(remaining), start
            yield number, digest([data[start - base : start - base + size]])


class Blocks:
    def __init__(self, offsets: Column, sizes: Column) -> None:
        self.offsets, self.sizes = offsets, sizes
        self._first_chunks: Column = np.concatenate([[0], (-(-sizes // CHUNK_BYTES)).cumsum()])
        self.chunk_count = int(self._first_chunks[-1])

    def all(self) -> tuple[Column, Column]:
        """The address and the size of each block that is not empty."""
        numbers = np.flatnonzero(self.sizes)
        return numbers << OFFSET_BITS, self.sizes[numbers]

    def split(self, digests: bytes) -> list[bytes]:
        """Those of all chunks, as those of each block."""
        return [digests[start:stop] for start, stop in pairwise((self._first_chunks * DIGEST_BYTES).tolist())]

    def hold(self, starts: Column, sizes: Column) -> bool:
        """Whether each range lies within one block."""
        if len(starts) == 1:
            block, offset = divmod(int(starts[0]), MAX_BLOCK_BYTES)
            return 0 <= block < len(self.sizes) and offset + int(sizes[0]) <= int(self.sizes[block])
        blocks = starts >> OFFSET_BITS
        if len(starts) and not 0 <= blocks.min() <= blocks.max() < len(self.sizes):
            return False
        return bool((starts % MAX_BLOCK_BYTES + sizes <= self.sizes[blocks]).all())

    def in_file(self, starts: Column) -> Column:
        return self.offsets.take(starts >> OFFSET_BITS) + starts % MAX_BLOCK_BYTES

    def chunk_at(self, starts: Column) -> Column:
        return self._first_chunks.take(starts >> OFFSET_BITS) + starts % MAX_BLOCK_BYTES // CHUNK_BYTES

    def requests(self, starts: Column, sizes: Column, request_bytes: int) -> list[Request]:
        """For the chunks that hold these ranges. Each is of about `request_bytes` at most."""
        if not len(starts):
            return []
        if len(starts) == 1 and sizes[0] <= request_bytes:
            return [self._small_request(int(starts[0]), int(sizes[0]))]
        firsts, lasts = self.chunk_at(starts), self.chunk_at(starts + sizes - 1)
        numbers = _covered(firsts, lasts)
        blocks = self._first_chunks.searchsorted(numbers, "right") - 1
        inside = (numbers - self._first_chunks[blocks]) * CHUNK_BYTES
        lows = self.offsets[blocks] + inside
        highs = lows + np.minimum(self.sizes[blocks] - inside, CHUNK_BYTES)
        gaps, windows = lows[1:] - highs[:-1], lows // request_bytes
        breaks = (gaps < 0) | (gaps > _GAP_BYTES) | (windows[1:] != windows[:-1])
        begins, ends = np.concatenate([[True], breaks]), np.concatenate([breaks, [True]])
        request_of = begins.cumsum() - 1
        offsets, stops = lows[begins], highs[ends]
        chunks = np.array([numbers, lows - offsets[request_of], highs - lows]).T

        ranges, served = spread(
            request_of[numbers.searchsorted(firsts)], request_of[numbers.searchsorted(lasts)]
        )
        order = served.argsort(kind="stable")
        ranges, served = ranges[order], served[order]
        begin = self.in_file(starts)[ranges]
        low, high = np.maximum(begin, offsets[served]), np.minimum(begin + sizes[ranges], stops[served])
        parts = np.array([ranges, low - begin, low - offsets[served], high - low]).T
        columns = (
            offsets.tolist(),
            (stops - offsets).tolist(),
            split_by(chunks, request_of),
            split_by(parts, served),
        )
        return list(map(Request, *columns))

    def _small_request(self, start: int, size: int) -> Request:
        """Columns of one row would take longer than reading it."""
        block, offset = divmod(start, MAX_BLOCK_BYTES)
        low, end = offset - offset % CHUNK_BYTES, int(self.sizes[block])
        first = int(self._first_chunks[block])
        chunks = [
            (first + at // CHUNK_BYTES, at - low, min(CHUNK_BYTES, end - at))
            for at in range(low, offset + size, CHUNK_BYTES)
        ]
        parts = np.array([(0, 0, offset - low, size)])
        return Request(int(self.offsets[block]) + low, sum(chunks[-1][1:]), np.array(chunks), parts)

    def lie_in_order(self, start: int, stop: int) -> bool:
        """Whether they follow each other between `start` and `stop`, as confser writes them."""
        ends = self.offsets + self.sizes
        return not len(ends) or bool(
            start <= self.offsets[0] and ends[-1] <= stop and (ends[:-1] <= self.offsets[1:]).all()
        )

    def gaps(self, start: int, stop: int, also: tuple[int, int]) -> list[tuple[int, int]]:
        """The ranges between `start` and `stop` that the blocks, and `also` one more range, leave free."""
        filled = self.sizes > 0
        lows = np.append(self.offsets[filled], also[0])
        highs = np.append((self.offsets + self.sizes)[filled], also[1])
        order = lows.argsort()
        free = np.array([np.append(start, highs[order]), np.append(lows[order], stop)]).T
        if (free[:, 0] > free[:, 1]).any():
            raise ValueError("its blocks overlap, or are larger than the file")
        return free[free[:, 0] < free[:, 1]].tolist()  # type: ignore[no-any-return]


def _covered(firsts: Column, lasts: Column) -> Column:
    """The numbers that lie between any first and its last, in order."""
    order = firsts.argsort(kind="stable")
    lasts = np.maximum.accumulate(lasts[order])
    firsts = np.maximum(firsts[order], np.concatenate([[0], lasts[:-1] + 1]))
    return spread(firsts, lasts)[1]
