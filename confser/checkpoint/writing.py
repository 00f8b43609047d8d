"""Writes the bytes of one file."""

import io
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

from confser.checkpoint.atomic import replacing
from confser.checkpoint.header import CHUNK_BYTES, DIGEST_BYTES, EXTENT, Header, digest
from confser.checkpoint.layout import Content
from confser.checkpoint.memory import Array, as_bytes, gather
from confser.checkpoint.reader import File
from confser.checkpoint.shards import clear_shards
from confser.checkpoint.transfer import Piece, batch, direct_access, run_on_threads, write_all
from confser.errors import CheckpointError


def write(file: File, content: Content) -> None:
    """Write a checkpoint that is one file."""
    if isinstance(file, str | os.PathLike):
        write_path(file, content)
        clear_shards(file)
    else:
        _write_stream(file, _Writer(content))


def write_path(path: str | os.PathLike[str], content: Content) -> bytes:
    """Returns the digest that ends the file's header."""
    try:
        with replacing(Path(path)) as temporary:
            access, writer = direct_access(temporary), _Writer(content)
            access.reserve(writer.file_bytes)
            index, header = writer.hash_data(access.write)
            for piece in index, header:
                access.write(piece.offset, [piece.memory])
    except OSError as error:
        raise cannot_save(path, error) from error
    return bytes(header.memory[-DIGEST_BYTES:])


def cannot_save(path: str | os.PathLike[str], error: OSError) -> CheckpointError:
    return CheckpointError(f"cannot save {os.fspath(path)}: {error.strerror or error}")


def _write_stream(file: IO[bytes], writer: "_Writer") -> None:
    if isinstance(file, io.TextIOBase) or not hasattr(file, "write"):
        raise CheckpointError(
            f"save needs a path or a file opened with 'wb' first, not {type(file).__name__}"
        )
    if isinstance(file, io.IOBase) and (file.closed or not file.writable()):
        raise CheckpointError(
            "save needs a file opened with 'wb', but this one is closed or only for reading"
        )
    # The header holds digests and comes first, so a stream takes one pass to hash and one to write.
    for pieces in batch([*writer.hash_data(), *writer.pieces]):
        write_all(file, _buffers(pieces))
    with suppress(AttributeError, OSError):
        file.truncate()


class _Writer:
    def __init__(self, content: Content) -> None:
        from confser.checkpoint.skeleton import build_skeleton  # Only saving needs h5py.

        self._content = content
        self._skeleton = skeleton = build_skeleton(content.layout)
        self.file_bytes = skeleton.file_bytes
        self._extents = []
        self.pieces: list[Piece] = []
        varying_end = skeleton.varying_offset
        for number, block in enumerate(content.blocks):
            if number in content.layout_numbers:
                offset = skeleton.block_offsets[content.layout_numbers[number]]
            else:
                offset, varying_end = varying_end, varying_end + block.nbytes
            self._extents.append(EXTENT.pack(offset, block.nbytes))
            self._add_chunks(block, offset)

        self._digests = [b""] * len(self.pieces)
        index_bytes = (
            len(content.manifest) + len(self._extents) * EXTENT.size + len(self.pieces) * DIGEST_BYTES
        )
        structure = [
            *skeleton.pieces,
            _padding(skeleton.index_offset + index_bytes, skeleton.index_offset + content.layout.index_room),
            _padding(varying_end, skeleton.varying_offset + content.layout.varying_room),
        ]
        self._structure = sorted((piece for piece in structure if piece.size), key=lambda piece: piece.offset)
        self.pieces += self._structure

    def _add_chunks(self, block: Array, offset: int) -> None:
        whole = as_bytes(block).data if block.flags.c_contiguous else None
        for start in range(0, block.nbytes, CHUNK_BYTES):
            stop = min(start + CHUNK_BYTES, block.nbytes)
            memory = partial(gather, block, start, stop) if whole is None else whole[start:stop]
            self.pieces.append(Piece(offset + start, stop - start, memory, len(self.pieces)))

    def hash_data(self, write: Callable[[int, Sequence[memoryview]], None] | None = None) -> list[Piece]:
        """Hash `pieces`, writing them on the way, and return what remains: the index and the header."""

        def work(pieces: list[Piece]) -> None:
            buffers = _buffers(pieces)
            for piece, buffer in zip(pieces, buffers, strict=True):
                if piece.chunk is not None:
                    self._digests[piece.chunk] = digest([buffer])
            if write:
                write(pieces[0].offset, buffers)

        run_on_threads(work, batch(self.pieces), self.file_bytes)
        index = b"".join([self._content.manifest, *self._extents, *self._digests])
        header = Header(
            file_bytes=self.file_bytes,
            index_offset=self._skeleton.index_offset,
            index_bytes=len(index),
            manifest_bytes=len(self._content.manifest),
            block_count=len(self._extents),
            index_digest=digest([index]),
            structure_digest=digest(piece.memory for piece in self._structure),
        ).pack()
        return [
            Piece(self._skeleton.index_offset, len(index), memoryview(index)),
            Piece(0, len(header), memoryview(header)),
        ]


def _padding(start: int, stop: int) -> Piece:
    return Piece(start, stop - start, memoryview(bytes(stop - start)))


def _buffers(pieces: Sequence[Piece]) -> list[memoryview]:
    # An array with gaps is copied only now, a batch at a time.
    return [piece.memory().data if callable(piece.memory) else piece.memory for piece in pieces]
