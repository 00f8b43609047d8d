"""One open file, whose bytes are verified as they are read. It follows offsets, and parses no HDF5."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from typing import Any, Self

import numpy as np

from confser.checkpoint.arrays.boxed import is_in_shards, pieces_of
from confser.checkpoint.arrays.boxes import Box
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
from confser.checkpoint.arrays.sources import ArraySource
from confser.checkpoint.arrays.strided import Strided, by_space, spans
from confser.checkpoint.format import format1
from confser.checkpoint.format.blocks import MAX_BLOCK_BYTES, Blocks, Request
from confser.checkpoint.format.encoding import Decoder
from confser.checkpoint.format.header import (
    DIGEST_BYTES,
    HEADER_BYTES,
    DamageError,
    EditedError,
    ForeignFileError,
    digest,
    unpack_header,
)
from confser.checkpoint.format.manifest import PACKS_FOLDER, SHARDS_SUFFIX, Manifest, pack_name, shard_name
from confser.checkpoint.storage.limits import allow_open_files
from confser.checkpoint.storage.locating import File, Location, locate
from confser.checkpoint.storage.packing import unpack
from confser.checkpoint.storage.store import FolderStore
from confser.checkpoint.tree.nodes import Leaf, Node, arrays_in, by_path, children_of, place
from confser.errors import CheckpointError, ConfserError, Remedy
from confser.threads import run_tasks

_MAX_NAMED = 20
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)

_scratch = Scratch()


class AbsentError(CheckpointError):
    """There is no such file."""


class Reader(Space):
    """A checkpoint whose header and index are verified. A shard or a pack is opened when first needed."""

    trusted_packs: Collection[bytes] = ()
    """Those that `verify_contents` need not read."""

    def __init__(self, file: File | Location, main: Location | None = None) -> None:
        """A shard's packs lie beside its `main` file."""
        self._location = location = locate(file)
        self._main = main or location
        self._packs: list[Pack] = []
        self.name = str(location)
        self._closed = False
        self._shards: list[Shard] = []
        with self._reading():
            self._download = location.store.open(location.name)
        try:
            self._read_index()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise

    def close(self) -> None:
        self._closed = True
        self._download.close()
        for other in (*self._shards, *self._packs):
            other.close()
        # The arrays refer to this reader, so only the collector would free them otherwise.
        vars(self).pop("_decoded", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close()
        if isinstance(error, ConfserError):
            error.file = error.file or self.name

    @property
    def root(self) -> Node:
        """The tree, with the values of all ranks side by side."""
        return self._decoded.root

    @property
    def ranks(self) -> int:
        """How many ranks have values of their own in the tree; 0 if it has no such values."""
        return self._decoded.ranks

    def array_at(self, path: str) -> ArraySource | None:
        """A quick way to most arrays."""
        with self._decoding():
            return self.manifest.array_at(path, [self, *self._shards, *self._packs])

    def fingerprint(self) -> bytes:
        """A digest of the tree and its arrays, which is the same whatever the file's metrics."""
        with self._decoding():
            return digest([*self.manifest.packed_tree(), self._digests])

    def shard_locations(self) -> list[Location]:
        return [shard.location() for shard in self._shards if isinstance(self._location.store, FolderStore)]

    def pack_locations(self) -> list[Location]:
        return [pack.location() for pack in self._packs if isinstance(self._location.store, FolderStore)]

    def pack_spaces(self) -> dict[Space, bytes]:
        return {pack: pack.identity for pack in self._packs}

    def packs_of_shard(self, rank: int) -> Sequence[bytes]:
        """None for a shard that is missing or damaged."""
        with suppress(DamageError):
            for shard in self._shards[rank : rank + 1]:
                return shard.reader().manifest.packs
        return ()

    def all_packs(self) -> set[bytes]:
        return set(self.manifest.packs).union(*map(self.packs_of_shard, range(len(self._shards))))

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

    def verify_contents(self, first_shard: int = 0, shard_step: int = 1) -> None:
        """Check all that a load would read; or, as one of several ranks, a share of the shards."""
        if first_shard == 0:
            self.scan(*self._blocks.all())
            # Of a pack only what this file names, since the rest may be another's and damaged.
            stored = [each for each in arrays_in(self.root) if not is_in_shards(each)] if self._packs else []
            for space, (_, arrays) in by_space(pieces_of(stored)).items():
                if isinstance(space, Pack) and space.identity not in self.trusted_packs:
                    with space.reading() as pack:
                        pack.scan(*spans(arrays))
        for shard in self._shards[first_shard::shard_step]:
            shard.reader().verify_contents()
        self.require_contents(with_shards=shard_step == 1)

    def require_contents(self, with_shards: bool = True) -> None:
        """Check that the bytes of all arrays are there, and read none of them."""
        wanted = [each for each in arrays_in(self.root) if with_shards or not is_in_shards(each)]
        for space, (_, arrays) in by_space(pieces_of(wanted)).items():
            if space is self or with_shards:
                space.require(*spans(arrays))

    def verify_structure(self) -> None:
        """Check the bytes that only HDF5 tools read, in the shards too."""
        if self.file_bytes < self.header.file_bytes:
            change = self._wrong_size()
        elif (
            self.file_bytes > self.header.file_bytes
            or self._structure_digest() != self.header.structure_digest
        ):
            change = "its HDF5 structure was changed after it was saved, as adding an attribute does"
        else:
            for other in (*self._shards, *self._packs):
                other.reader().verify_structure()
            return
        raise EditedError(
            f"{self.name} is not as it was saved: {change}. Its index and arrays are sound, so it loads"
        )

    def _read_index(self) -> None:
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
            content = unpack(index[: header.manifest_bytes])
            self.manifest = Manifest(
                format1.converted(content, header.block_count) if header.version == 1 else content
            )
        self._shards = [
            Shard(self._location, rank, self.manifest.shards) for rank in range(len(self.manifest.shards))
        ]
        self._packs = [Pack(self._main, identity, self) for identity in self.manifest.packs]

    @cached_property
    def _decoded(self) -> Decoder:
        with self._decoding():
            return self.manifest.decode([self, *self._shards, *self._packs])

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
        message = f"{self.name} is damaged: {cause}"
        if chunks is None:
            return DamageError(message)
        damaged = np.unique(chunks)
        error = self.naming_arrays(message, lambda piece: piece.space is self and self.hits(damaged, piece))
        error.chunks = chunks
        return error

    def naming_arrays(self, message: str, is_hit: Callable[[Strided], bool]) -> DamageError:
        paths = [
            path
            for path, array in by_path(self.root, ArraySource).items()
            if not is_in_shards(array)
            and any(isinstance(each, Strided) and each.nbytes and is_hit(each) for each in pieces_of([array]))
        ]
        hit = ", ".join(map(place, paths[:_MAX_NAMED])) or "none"
        more = f" and {len(paths) - _MAX_NAMED:,} more" if len(paths) > _MAX_NAMED else ""
        remedy = Remedy("only", "sound arrays can still be read with load(..., only=...)")
        text = f"{message}. Arrays hit: {hit}{more}"
        return DamageError(text, cause=message, arrays=tuple(paths), remedy=remedy)

    def hits(self, chunks: Column, array: Strided) -> bool:
        starts, sizes = spans([array])
        if not self._blocks.hold(starts, sizes):
            return True
        first, last = self._blocks.chunk_at(column([starts[0], starts[0] + sizes[0] - 1]))
        return bool(chunks.searchsorted(first) < chunks.searchsorted(last, "right"))


class _OtherFile(Space):
    """A file that has blocks of a checkpoint. It is opened when it is first needed."""

    def __init__(self, main: Location, identity: bytes, count: int) -> None:
        """It is one of `count` such files."""
        self._main, self.identity, self._count = main, identity, count
        self._reader: Reader | None = None
        self._lock = threading.Lock()
        self._closed = False

    @abstractmethod
    def location(self) -> Location: ...

    @abstractmethod
    def _unusable(self, problem: str | None) -> DamageError:
        """With no `problem`, it is missing."""

    def require(self, starts: Column, sizes: Column) -> None:
        with self.reading() as reader:
            reader.require(starts, sizes)

    def verify(self, starts: Column, sizes: Column) -> None:
        with self.reading() as reader:
            reader.verify(starts, sizes)

    def copy(self, starts: Column, sizes: Column, targets: Column) -> None:
        with self.reading() as reader:
            reader.copy(starts, sizes, targets)

    def copy_to_new(self, starts: Column, sizes: Column, targets: Column) -> None:
        with self.reading() as reader:
            reader.copy_to_new(starts, sizes, targets)

    def close(self) -> None:
        self._closed = True
        if self._reader:
            self._reader.close()

    def reading(self) -> AbstractContextManager[Reader]:
        return nullcontext(self.reader())

    def reader(self) -> Reader:
        with self._lock:
            if self._reader is None:
                self._reader = self._open()
            return self._reader

    def _folder(self, kind: str) -> FolderStore:
        if not isinstance(self._main.store, FolderStore):
            raise CheckpointError(
                f"{self._main} has {kind}, which are found from its path; pass that instead of a file object"
            )
        return self._main.store

    def _open(self) -> Reader:
        if self._closed:
            raise CheckpointError(f"{self._main} is closed; read it inside the `with` block")
        allow_open_files(self._count)
        try:
            reader = Reader(self.location(), self._main)
        except AbsentError:
            raise self._unusable(None) from None
        except ForeignFileError:
            raise self._unusable("is no checkpoint") from None
        if reader.identity != self.identity:
            reader.close()
            raise self._unusable("is of another rank or another checkpoint")
        allow_open_files(self._count * (1 + len(reader.manifest.packs)))
        return reader


class Pack(_OtherFile):
    """Its blocks have no names, so its damage is told as that of the checkpoint that is read."""

    def __init__(self, main: Location, identity: bytes, owner: Reader | None = None) -> None:
        super().__init__(main, identity, len(owner.manifest.packs) if owner else 1)
        self._owner = owner

    def location(self) -> Location:
        return Location(
            self._folder("packs").neighbour(self._main.name, PACKS_FOLDER), pack_name(self.identity)
        )

    @contextmanager
    def reading(self) -> Iterator[Reader]:
        try:
            yield self.reader()
        except DamageError as error:
            if self._owner is None:
                raise
            pack, chunks = self._reader, None if error.chunks is None else np.unique(error.chunks)
            raise self._owner.naming_arrays(
                f"{self._main} is damaged: {error.cause or error}",
                lambda piece: (
                    piece.space is self and (not pack or chunks is None or pack.hits(chunks, piece))
                ),
            ) from None

    def _unusable(self, problem: str | None) -> DamageError:
        advice = (
            "is missing; copy its whole folder, or make it one file there, with confser.consolidate or "
            "`confser convert`"
        )
        return DamageError(f"it was saved incrementally, and its pack {self.location()} {problem or advice}")


class Shard(_OtherFile):
    """One rank's file."""

    def __init__(self, main: Location, rank: int, identities: tuple[bytes, ...]) -> None:
        super().__init__(main, identities[rank], len(identities))
        self._rank = rank

    def piece(self, number: int, box: Box, dtype: np.dtype[Any]) -> ArraySource:
        """A box of the array with this number."""
        piece = self._boxes.get((number, box.start))
        if type(piece) is not Strided or (piece.dtype, piece.shape) != (dtype, box.shape) or not piece.dense:
            raise DamageError(
                f"{self._main} is damaged: the shard of rank {self._rank} lacks a part of an array"
            )
        return piece

    @cached_property
    def _boxes(self) -> Mapping[Any, Node]:
        return children_of(children_of(self.reader().root).get("boxes", Leaf(None)))

    def location(self) -> Location:
        folder = self._folder("shards").beside(self._main.name, SHARDS_SUFFIX)
        return Location(folder, shard_name(self._rank, self.identity))

    def _unusable(self, problem: str | None) -> DamageError:
        return DamageError(
            f"{self._main} is damaged: the shard of rank {self._rank} of {self._count}, {self.location()}, "
            f"{problem or 'is missing; keep that folder beside the file'}"
        )
