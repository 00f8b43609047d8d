"""A file in memory for h5py to build a skeleton in."""

import io
import os
from collections.abc import Iterator
from typing import Any

from confser.checkpoint.transfer import Piece

_PAGE = 16 << 10


class SparseFile(io.RawIOBase):
    """Keeps only the pages that were written, so that a skeleton for gigabytes stays small."""

    def __init__(self) -> None:
        self._pages: dict[int, bytearray] = {}
        self._position = self._size = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self._size = self._position if size is None else size
        return self._size

    def write(self, data: Any) -> int:
        source = memoryview(data).cast("B")
        for window, done in self._windows(len(source)):
            window[:] = source[done : done + len(window)]
        self._size = max(self._size, self._position)
        return len(source)

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        for window, done in self._windows(len(target)):
            target[done : done + len(window)] = window
        return len(target)

    def pieces(self, start: int, stop: int) -> list[Piece]:
        self.seek(start)
        return [Piece(start + done, len(window), window) for window, done in self._windows(stop - start)]

    def _windows(self, count: int) -> Iterator[tuple[memoryview, int]]:
        """The next `count` bytes, page by page, each with the number of bytes before it."""
        done = 0
        while done < count:
            number, start = divmod(self._position, _PAGE)
            if number not in self._pages:
                self._pages[number] = bytearray(_PAGE)
            window = memoryview(self._pages[number])[start : start + count - done]
            yield window, done
            done += len(window)
            self._position += len(window)
