"""One open checkpoint: its tree, whose arrays lie in its own file, in its shards or in its packs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from confser.checkpoint.arrays.boxed import is_in_shards, pieces_of
from confser.checkpoint.arrays.boxes import Box
from confser.checkpoint.arrays.copying import require_stored
from confser.checkpoint.arrays.memory import (
    Space,
)
from confser.checkpoint.arrays.sources import ArraySource
from confser.checkpoint.arrays.strided import Strided, by_space, spans
from confser.checkpoint.format import format1
from confser.checkpoint.format.encoding import Decoder
from confser.checkpoint.format.header import (
    DamageError,
    digest,
)
from confser.checkpoint.format.manifest import SHARDS_SUFFIX, Manifest, shard_name
from confser.checkpoint.read.companions import Companion, Pack
from confser.checkpoint.read.verifying import VerifiedFile
from confser.checkpoint.storage.limits import allow_open_files
from confser.checkpoint.storage.locating import File, Location, locate
from confser.checkpoint.storage.packing import unpack
from confser.checkpoint.storage.store import FolderStore
from confser.checkpoint.tree.nodes import Leaf, Node, arrays_in, by_path, children_of, places
from confser.errors import Remedy

_MAX_NAMED = 20


class Reader(VerifiedFile):
    """A checkpoint whose header and index are verified. A shard or a pack is opened when first needed."""

    def __init__(self, file: File | Location, main: Location | None = None) -> None:
        """A shard's packs lie beside its `main` file."""
        location = locate(file)
        self._main = main or location
        self._shards: list[Shard] = []
        self._packs: list[Pack] = []
        super().__init__(location)

    def close(self) -> None:
        super().close()
        for other in self._companions():
            other.close()
        # The arrays refer to this reader, so only the collector would free them otherwise.
        vars(self).pop("_decoded", None)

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
            return self.manifest.array_at(path, [self, *self._companions()])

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

    def verify_contents(
        self, first_shard: int = 0, shard_step: int = 1, *, trusted_packs: Collection[bytes] = ()
    ) -> None:
        """Check all that a load would read; or, as one of several ranks, a share of the shards."""
        if first_shard == 0:
            self.scan(*self._blocks.all())
            # Of a pack only what this file names, since the rest may be another's and damaged.
            stored = [each for each in arrays_in(self.root) if not is_in_shards(each)] if self._packs else []
            for space, (_, arrays) in by_space(pieces_of(stored)).items():
                if isinstance(space, Pack) and space.identity not in trusted_packs:
                    with space.reading() as pack:
                        pack.scan(*spans(arrays))
        for shard in self._shards[first_shard::shard_step]:
            shard.reader().verify_contents()
        self.require_contents(with_shards=shard_step == 1)

    def require_contents(self, with_shards: bool = True) -> None:
        """Check that the bytes of all arrays are there, and read none of them."""
        pieces = pieces_of(each for each in arrays_in(self.root) if with_shards or not is_in_shards(each))
        require_stored([each for each in pieces if with_shards or getattr(each, "space", None) is self])

    def verify_structure(self) -> None:
        super().verify_structure()
        for other in self._companions():
            other.reader().verify_structure()

    def _companions(self) -> list[Companion[Any]]:
        return [*self._shards, *self._packs]

    def _take_manifest(self, packed: memoryview) -> None:
        with self._decoding():
            content = unpack(packed)
            if self.header.version == 1:
                content = format1.converted(content, self.header.block_count)
            self.manifest = Manifest(content)
        shards, packs = self.manifest.shards, self.manifest.packs
        self._shards = [Shard(self._location, rank, shards) for rank in range(len(shards))]
        self._packs = [Pack(self._main, identity, len(packs), self._naming_arrays) for identity in packs]

    @cached_property
    def _decoded(self) -> Decoder:
        with self._decoding():
            return self.manifest.decode([self, *self._companions()])

    def _damaged(self, cause: str, chunks: list[int] | None = None) -> DamageError:
        error = super()._damaged(cause)
        if chunks is not None:
            hit = np.unique(chunks)
            error = self._naming_arrays(
                str(error), lambda piece: piece.space is self and self.hits(hit, piece)
            )
            error.chunks = chunks
        return error

    def _naming_arrays(self, message: str, is_hit: Callable[[Strided], bool]) -> DamageError:
        paths = [
            path
            for path, array in by_path(self.root, ArraySource).items()
            if not is_in_shards(array)
            and any(isinstance(each, Strided) and each.nbytes and is_hit(each) for each in pieces_of([array]))
        ]
        remedy = Remedy("only", "sound arrays can still be read with load(..., only=...)")
        text = f"{message}. Arrays hit: {places(paths, _MAX_NAMED) or 'none'}"
        return DamageError(text, cause=message, arrays=tuple(paths), remedy=remedy)


class Shard(Companion[Reader]):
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

    def _new_reader(self) -> Reader:
        reader = Reader(self.location(), self._main)
        allow_open_files(self._count * (1 + len(reader.manifest.packs)))
        return reader

    def _unusable(self, problem: str | None) -> DamageError:
        return DamageError(
            f"{self._main} is damaged: the shard of rank {self._rank} of {self._count}, {self.location()}, "
            f"{problem or 'is missing; keep that folder beside the file'}"
        )
