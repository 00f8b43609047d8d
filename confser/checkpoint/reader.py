"""Reads and verifies the bytes of a checkpoint. It follows offsets, and parses no HDF5."""

import io
import os
import struct
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import IO, Any

import numpy as np

from confser.checkpoint.header import (
    CHUNK_BYTES,
    DIGEST_BYTES,
    EXTENT,
    HEADER_BYTES,
    DamageError,
    count_chunks,
    digest,
    gaps,
    unpack_header,
)
from confser.checkpoint.manifest import decode
from confser.checkpoint.memory import Array, Bytes, Placement, allocate, as_bytes, in_memory_order, strides_of
from confser.checkpoint.nodes import place, walk
from confser.checkpoint.shard_reading import Opener, ShardReader
from confser.checkpoint.shards import Shards
from confser.checkpoint.transfer import BATCH_BYTES, Piece, RandomAccess, batch, direct_access, run_on_threads
from confser.errors import CheckpointError

File = str | os.PathLike[str] | IO[bytes]

_MAX_NAMED = 20
# HDF5 leaves small gaps between small arrays. Reading across one is cheaper than another system call.
_GAP_BYTES = 4096


@contextmanager
def open_reader(file: File) -> Iterator["Reader"]:
    is_path = isinstance(file, str | os.PathLike)
    name = os.fspath(file) if is_path else str(getattr(file, "name", "the file object"))  # type: ignore[arg-type]
    try:
        if isinstance(file, str | os.PathLike):
            if os.path.isdir(file):
                raise CheckpointError(f"{name} is a folder; confser.Checkpoints finds the latest file in one")
            with open(file, "rb", buffering=0) as opened, ExitStack() as shards:
                yield Reader(
                    direct_access(opened), name, lambda path: shards.enter_context(open_reader(path))
                )
        elif isinstance(file, io.TextIOBase) or not hasattr(file, "read"):
            raise CheckpointError(f"expected a path or a file opened with 'rb', not {type(file).__name__}")
        elif getattr(file, "closed", False):
            raise CheckpointError(f"cannot read {name}: it is closed")
        else:
            yield Reader(RandomAccess(file if file.seekable() else io.BytesIO(file.read())), name)
    except EOFError as error:
        raise DamageError(f"{name} was cut short while it was read: {error}") from None
    except OSError as error:
        raise CheckpointError(f"cannot read {name}: {error.strerror or error}") from error


class Reader:
    """An open checkpoint whose header and index are verified."""

    def __init__(self, access: RandomAccess, name: str, opener: Opener | None = None) -> None:
        self.name = name
        self._access = access
        self.file_bytes = access.size()
        self._scratch = threading.local()
        start = bytes(self._read(0, min(HEADER_BYTES, self.file_bytes)))
        self._header = header = unpack_header(start, name)
        self.identity = start[-DIGEST_BYTES:]
        index_end = header.index_offset + header.index_bytes
        if index_end > self.file_bytes:
            raise self._damaged(self._wrong_size())
        index = self._read(header.index_offset, header.index_bytes)
        if digest([index]) != header.index_digest:
            raise self._damaged("its index does not match its digest, so no array can be found")
        try:
            digests_start = header.manifest_bytes + header.block_count * EXTENT.size
            self._blocks = list(EXTENT.iter_unpack(index[header.manifest_bytes : digests_start]))
            self._digests = bytes(index[digests_start:])
            self.block_sizes = sizes = [size for _, size in self._blocks]
            self._first_chunks = list(accumulate(map(count_chunks, sizes), initial=0))
            if self._first_chunks[-1] * DIGEST_BYTES != len(self._digests):
                raise ValueError("its blocks are not of the size that their digests cover")
            extents = [(header.index_offset, index_end), *((at, at + size) for at, size in self._blocks)]
            self._structure = gaps(extents, header.file_bytes)
            self.manifest = decode(index[: header.manifest_bytes], sizes)
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, struct.error) as error:
            raise self._damaged(f"its index is malformed: {error}") from error
        self._shards = ShardReader(self.manifest.shards or Shards((), (), ()), name, opener)

    def verify_structure(self) -> None:
        """Check the bytes that only HDF5 tools read, so that no edited file passes for a sound one."""
        if self.file_bytes != self._header.file_bytes:
            raise self._damaged(self._wrong_size(), self._find_damage(self._all_chunks()))
        pieces = [
            Piece(offset, min(BATCH_BYTES, stop - offset), None)
            for start, stop in self._structure
            for offset in range(start, stop, BATCH_BYTES)
        ]
        parts = (part for group in batch(pieces, _GAP_BYTES) for part in self._read_group(group))
        if digest(parts) != self._header.structure_digest:
            cause = "its HDF5 structure was changed after it was saved"
            raise self._damaged(cause, self._find_damage(self._all_chunks()))

    def verify(self, placements: Iterable[Placement] | None = None) -> None:
        """Check the chunks that hold these arrays, or all of this file, keeping none of their bytes."""
        if placements is None:
            self._check(self._all_chunks())
        else:
            here, elsewhere = self._divide(placements)
            needed = _chunks_of(here).items()
            self._check([self._piece(block, chunk) for block, chunks in needed for chunk in chunks])
            self._shards.verify(elsewhere)

    def verify_shards(self, first: int = 0, step: int = 1) -> None:
        """Check every byte of the shards, or of each `step`-th one."""
        for rank in range(first, len(self.manifest.shards.digests) if self.manifest.shards else 0, step):
            self._shards.shard(rank).verify()

    def load(self, placements: Iterable[Placement]) -> dict[int, tuple[Bytes, int]]:
        """Read and verify the chunks that hold these arrays: for each block, memory and where it starts."""
        here, elsewhere = self._divide(placements)
        needed = _chunks_of(here)
        hulls = []
        for block, chunks in needed.items():
            offset, size = self._blocks[block]
            start, stop = min(chunks) * CHUNK_BYTES, min((max(chunks) + 1) * CHUNK_BYTES, size)
            if offset + stop > self.file_bytes:  # Before allocating what the file only claims to hold.
                self._check([self._piece(block, chunk) for chunk in chunks])
            hulls.append((start, stop))
        loaded = {}
        pieces = []
        memories = allocate([stop - start for start, stop in hulls])
        for (block, chunks), (start, _), memory in zip(needed.items(), hulls, memories, strict=True):
            loaded[block] = memory, start
            window = memory.data
            pieces += [self._piece(block, chunk, window[chunk * CHUNK_BYTES - start :]) for chunk in chunks]
        self._check(pieces)
        return loaded | self._load_from_shards(elsewhere)

    def fill(self, pairs: Iterable[tuple[Placement, Array]]) -> None:
        """Copy arrays that `verify` has passed into targets of their dtype and shape."""
        pieces = []
        for placement, target in pairs:
            dense = in_memory_order(target)
            if not dense.flags.c_contiguous or placement.strides != strides_of(target):
                self._rearrange(placement, target)
            elif placement.block >= len(self._blocks):
                self._shards.read(placement.block - len(self._blocks), placement.offset, as_bytes(dense))
            else:
                offset = self._blocks[placement.block][0] + placement.offset
                memory = as_bytes(dense).data
                for start in range(0, len(memory), BATCH_BYTES):
                    part = memory[start : start + BATCH_BYTES]
                    pieces.append(Piece(offset + start, len(part), part))

        run_on_threads(self._read_group, batch(pieces, _GAP_BYTES), sum(piece.size for piece in pieces))

    def _divide(
        self, placements: Iterable[Placement]
    ) -> tuple[Iterable[Placement], list[tuple[int, int, int]]]:
        """Those that lie in this file; and for the others, their block among the shards' and their bounds."""
        if self.manifest.shards is None:
            return placements, []
        placements, count = list(placements), len(self._blocks)
        elsewhere = [(at.block - count, *at.bounds) for at in placements if at.block >= count and at.nbytes]
        return [at for at in placements if at.block < count], elsewhere

    def _load_from_shards(self, ranges: Sequence[tuple[int, int, int]]) -> dict[int, tuple[Bytes, int]]:
        self._shards.verify(ranges)
        bounds: dict[int, list[int]] = defaultdict(list)
        for block, low, high in ranges:
            bounds[block] += [low, high]
        memories = dict(
            zip(bounds, allocate([max(ends) - min(ends) for ends in bounds.values()]), strict=True)
        )
        starts = {block: min(ends) for block, ends in bounds.items()}
        for block, low, high in ranges:
            self._shards.read(block, low, memories[block][low - starts[block] : high - starts[block]])
        return {len(self._blocks) + block: (memory, starts[block]) for block, memory in memories.items()}

    def _rearrange(self, placement: Placement, target: Array) -> None:
        """Fill a target that lies differently in memory, halving it until a part is small."""
        low, high = placement.bounds
        if high - low <= BATCH_BYTES or target.size == 1:
            data = np.empty(high - low, np.uint8)
            self.fill([(Placement(placement.block, low, data.dtype, data.shape, None), data)])
            target[...] = placement.view(data, low)
            return
        steps = placement.steps
        axis = max(range(target.ndim), key=lambda axis: abs(steps[axis]) * (target.shape[axis] > 1))
        first, second = np.array_split(target, 2, axis)
        for part, offset in (first, 0), (second, first.shape[axis] * steps[axis]):
            self._rearrange(
                placement._replace(offset=placement.offset + offset, shape=part.shape, strides=steps), part
            )

    def _read(self, offset: int, size: int) -> memoryview:
        memory = np.empty(size, np.uint8).data
        self._access.read(offset, [memory])
        return memory

    def _piece(self, block: int, chunk: int, window: memoryview | None = None) -> Piece:
        offset, block_size = self._blocks[block]
        size = min(CHUNK_BYTES, block_size - chunk * CHUNK_BYTES)
        memory = None if window is None else window[:size]
        return Piece(offset + chunk * CHUNK_BYTES, size, memory, self._first_chunks[block] + chunk)

    def _all_chunks(self) -> list[Piece]:
        blocks = enumerate(self._blocks)
        return [
            self._piece(block, chunk) for block, (_, size) in blocks for chunk in range(count_chunks(size))
        ]

    def _check(self, pieces: Sequence[Piece]) -> None:
        if damage := self._find_damage(pieces):
            cut = self.file_bytes < self._header.file_bytes
            raise self._damaged(self._wrong_size() if cut else "its data does not match its digests", damage)

    def _find_damage(self, pieces: Sequence[Piece]) -> set[Any]:
        """Read the pieces, into their memory or else into scratch space, and return the unsound chunks."""
        damage = {piece.chunk for piece in pieces if piece.offset + piece.size > self.file_bytes}

        def work(group: list[Any]) -> None:
            for piece, buffer in zip(group, self._read_group(group), strict=True):
                if not self._digests.startswith(digest([buffer]), piece.chunk * DIGEST_BYTES):
                    damage.add(piece.chunk)

        present = [piece for piece in pieces if piece.chunk not in damage]
        run_on_threads(work, batch(present, _GAP_BYTES), sum(piece.size for piece in present))
        return damage

    def _read_group(self, group: Sequence[Piece]) -> list[memoryview]:
        """Read the pieces into their memory, or else into scratch space that lasts until the next call."""
        if not hasattr(self._scratch, "memory"):
            self._scratch.memory = np.empty(min(BATCH_BYTES, self.file_bytes), np.uint8).data
        scratch, start = self._scratch.memory, group[0].offset
        if group[0].memory is None:
            self._access.read(start, [scratch[: group[-1].offset + group[-1].size - start]])
            return [scratch[offset - start : offset - start + size] for offset, size, _, _ in group]
        buffers, end = [], start
        for offset, size, memory, _ in group:
            if offset > end:
                buffers.append(scratch[: offset - end])
            buffers.append(memory)
            end = offset + size
        self._access.read(start, buffers)
        return [piece.memory for piece in group]

    def _wrong_size(self) -> str:
        change = "cut short" if self.file_bytes < self._header.file_bytes else "longer than it was saved"
        return f"it is {change}, with {self.file_bytes:,} bytes instead of {self._header.file_bytes:,}"

    def _damaged(self, cause: str, damage: set[int] | None = None) -> DamageError:
        message = f"{self.name} is damaged: {cause}"
        paths = []
        if damage is not None:
            for path, node in walk(self.manifest.seen_by(None)):
                if node.kind == "array" and node.value.block < len(self._blocks):
                    first = self._first_chunks[node.value.block]
                    if any(first + chunk in damage for chunk in _chunk_range(node.value)):
                        paths.append(path)
            hit = ", ".join(map(place, paths[:_MAX_NAMED])) or "none"
            more = f" and {len(paths) - _MAX_NAMED:,} more" if len(paths) > _MAX_NAMED else ""
            message += f". Arrays hit: {hit}{more}. Sound arrays can still be read with load(..., only=...)"
        return DamageError(message, tuple(paths))


def _chunk_range(placement: Placement) -> range:
    low, high = placement.bounds
    return range(low // CHUNK_BYTES, count_chunks(high)) if high > low else range(0)


def _chunks_of(placements: Iterable[Placement]) -> dict[int, set[int]]:
    needed: dict[int, set[int]] = defaultdict(set)
    for placement in placements:
        if chunks := _chunk_range(placement):
            needed[placement.block].update(chunks)
    return needed
