"""One open file, whose bytes are verified as they are read. It follows offsets, and parses no HDF5."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np

from confser.checkpoint.arrays.memory import (
    THREADED_BYTES,
    Column,
    Scratch,
    Space,
    column,
    move,
    spread,
    window,
)
from confser.checkpoint.arrays.strided import Strided, spans
from confser.checkpoint.format.blocks import MAX_BLOCK_BYTES, Blocks, Request
from confser.checkpoint.format.header import (
    DIGEST_BYTES,
    HEADER_BYTES,
    DamageError,
    EditedError,
    digest,
    unpack_header,
)
from confser.checkpoint.storage.locating import File, Location, locate
from confser.errors import CheckpointError, ConfserError
from confser.threads import run_tasks

_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)

_scratch = Scratch()


class AbsentError(CheckpointError):
    """There is no such file."""


class VerifiedFile(Space):
    """A file whose header and index are verified. It knows its blocks, and nothing of what they hold."""

    def __init__(self, file: File | Location) -> None:
        self._location = location = locate(file)
        self.name = str(location)
        self._closed = False
        with self._reading():
            self._download = location.store.open(location.name)
        try:
            self._take_manifest(self._read_index())
        except BaseException as error:
            self.__exit__(None, error, None)
            raise

    def close(self) -> None:
        self._closed = True
        self._download.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close()
        if isinstance(error, ConfserError):
            error.file = error.file or self.name

    def extents(self) -> tuple[Column, Column]:
        """The address and the size of each block."""
        return self._blocks.all()

    def block_digests(self) -> list[bytes]:
        return self._blocks.split(self._digests)

    def scan(self, starts: Column, sizes: Column) -> None:
        """Like `verify`, for bytes that will not be copied next."""
        self._read_chunks(starts, sizes, None)

    def require(self, starts: Column, sizes: Column) -> None:
        if not self._blocks.hold(starts, sizes):
            raise self._damaged("its index is malformed: an array is larger than the bytes that it has")
        if self.file_bytes < self.header.file_bytes:
            missing = self._blocks.in_file(starts) + sizes > self.file_bytes
            if missing.any():
                raise self._damaged(self._wrong_size(), self._cut_chunks())

    def verify(self, starts: Column, sizes: Column) -> None:
        self._read_chunks(starts, sizes, None, again=True)

    def copy(self, starts: Column, sizes: Column, targets: Column) -> None:
        self._read_chunks(starts, sizes, targets)

    def copy_to_new(self, starts: Column, sizes: Column, targets: Column) -> None:
        self._read_chunks(starts, sizes, targets, are_new=True)

    def verify_structure(self) -> None:
        """Check the bytes that only HDF5 tools read."""
        if self.file_bytes < self.header.file_bytes:
            change = self._wrong_size()
        elif (
            self.file_bytes > self.header.file_bytes
            or self._structure_digest() != self.header.structure_digest
        ):
            change = "its HDF5 structure was changed after it was saved, as adding an attribute does"
        else:
            return
        raise EditedError(
            f"{self.name} is not as it was saved: {change}. Its index and arrays are sound, so it loads"
        )

    def hits(self, chunks: Column, array: Strided) -> bool:
        """Whether any of these chunks, which are in order, holds a part of the array."""
        starts, sizes = spans([array])
        if not self._blocks.hold(starts, sizes):
            return True
        first, last = self._blocks.chunk_at(column([starts[0], starts[0] + sizes[0] - 1]))
        return bool(chunks.searchsorted(first) < chunks.searchsorted(last, "right"))

    def _read_index(self) -> memoryview:
        """Returns the manifest."""
        self.file_bytes = self._download.size
        start = bytes(self._read(0, min(HEADER_BYTES, self.file_bytes)))
        self.header = header = unpack_header(start, self.name)
        self.identity = start[-DIGEST_BYTES:]
        if header.index_offset + header.index_bytes > self.file_bytes:
            raise self._damaged(self._wrong_size())
        index = self._read(header.index_offset, header.index_bytes)
        if digest([index]) != header.index_digest:
            raise self._damaged("its index does not match its digest, so no array can be found")
        with self._decoding():
            extents = np.frombuffer(index, "<u8", 2 * header.block_count, header.manifest_bytes)
            if extents[1::2].max(initial=0) >= MAX_BLOCK_BYTES or extents.max(initial=0) >> 62:
                raise ValueError("its blocks are larger than any file")
            self._blocks = Blocks(*extents.astype(np.int64).reshape(-1, 2).T)
            self._digests = bytes(index[header.manifest_bytes + extents.nbytes :])
            if self._blocks.chunk_count * DIGEST_BYTES != len(self._digests):
                raise ValueError("its blocks are not of the size that their digests cover")
            if not self._blocks.lie_in_order(header.index_offset + header.index_bytes, header.file_bytes):
                self._structure_ranges()  # Refuses blocks that overlap.
        return index[: header.manifest_bytes]

    def _take_manifest(self, packed: memoryview) -> None:
        """For a subclass that needs the tree."""

    def _read_chunks(
        self,
        starts: Column,
        sizes: Column,
        targets: Column | None,
        are_new: bool = False,
        again: bool = False,
    ) -> None:
        """Each request is read into a small buffer, verified there, and only then copied out. New
        memory that wants all of a request is read into directly."""
        self.require(starts, sizes)
        store, damage = self._location.store, []

        def serve(request: Request, scratch: Scratch) -> None:
            if request.offset + request.size > self.file_bytes:
                damage.extend(self._cut_chunks())
                return
            ranges, in_range, in_request, lengths = request.parts.T
            places = None if targets is None else targets[ranges] + in_range
            if places is not None and are_new and lengths.sum() == request.size:
                buffers = list(map(window, places.tolist(), lengths.tolist()))
                self._download.read(zip((in_request + request.offset).tolist(), buffers, strict=True))
                places = None
            else:
                data, address = scratch.for_request(request.offset, request.size)
                self._download.read([(request.offset, data)], again=again)
                buffers = [data]
            for number, found in request.digests(buffers):
                if not self._digests.startswith(found, number * DIGEST_BYTES):
                    damage.append(number)
            if places is not None and not damage:
                move(places, in_request + address, lengths)

        tasks = [
            (_scratch.lent, (serve, request))
            for request in self._blocks.requests(starts, sizes, store.read_bytes)
        ]
        with self._reading():
            threaded = store.is_remote or sizes.sum() > THREADED_BYTES
            run_tasks(tasks, store.parallelism if threaded else 1, in_order=True)
        if damage:
            cut = self.file_bytes < self.header.file_bytes
            raise self._damaged(self._wrong_size() if cut else "its data does not match its digests", damage)

    def _cut_chunks(self) -> list[int]:
        starts, sizes = self._blocks.all()
        present = np.clip(self.file_bytes - self._blocks.in_file(starts), 0, sizes)
        firsts, lasts = (self._blocks.chunk_at(starts + at)[present < sizes] for at in (present, sizes - 1))
        return spread(firsts, lasts)[1].tolist()  # type: ignore[no-any-return]

    def _structure_ranges(self) -> list[tuple[int, int]]:
        index = self.header.index_offset, self.header.index_offset + self.header.index_bytes
        with self._decoding():
            return self._blocks.gaps(HEADER_BYTES, self.header.file_bytes, index)

    def _structure_digest(self) -> bytes:
        step = self._location.store.read_bytes
        starts = ((at, stop) for start, stop in self._structure_ranges() for at in range(start, stop, step))
        return digest(self._read(at, min(step, stop - at)) for at, stop in starts)

    def _read(self, offset: int, size: int) -> memoryview:
        data = np.empty(size, np.uint8).data
        with self._reading():
            self._download.read([(offset, data)])
        return data

    @contextmanager
    def _reading(self) -> Iterator[None]:
        if self._closed:
            raise CheckpointError(f"{self.name} is closed; read it inside the `with` block")
        try:
            yield
        except EOFError as error:
            raise DamageError(f"{self.name} was cut short while it was read: {error}") from None
        except OSError as error:
            kind = AbsentError if isinstance(error, FileNotFoundError) else CheckpointError
            raise kind(f"cannot read {self.name}: {error.strerror or error}") from error

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except _MALFORMED as error:
            raise self._damaged(f"its index is malformed: {error}") from error

    def _wrong_size(self) -> str:
        return f"it is cut short, with {self.file_bytes:,} bytes instead of {self.header.file_bytes:,}"

    def _damaged(self, cause: str, chunks: list[int] | None = None) -> DamageError:
        return DamageError(f"{self.name} is damaged: {cause}", chunks=chunks)
