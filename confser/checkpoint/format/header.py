"""The HDF5 user block, from which everything else in a checkpoint is found and verified."""

import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import xxhash

from confser.errors import CheckpointError, CorruptCheckpointError, Remedy

FORMAT_VERSION = 2
HEADER_BYTES = 4096
DIGEST_BYTES = 16

_MAGIC = b"\x89CONFSER"
_FIELDS = struct.Struct("<8s6Q16s16s")
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_TORCH, _DL4J, _JSON = "it is a torch file", "it is a DL4J zip", "it looks like a JSON config"
_READERS = {
    _TORCH: "confser.interop.torch.read_checkpoint",
    _DL4J: "confser.interop.dl4j.load",
    _JSON: "confser.read_config",
}


class DamageError(CorruptCheckpointError):
    """A file does not match its digests, is cut short, or lacks a shard or a pack."""

    chunks: Sequence[int] | None = None
    """The numbers of the file's damaged chunks, which are pieces of up to 256 KiB, where they are known."""
    cause: str = ""
    """The message without the arrays that are hit, where it names some."""


class EditedError(DamageError):
    """The bytes that only HDF5 tools read have changed. The index and the arrays are sound, so it loads."""


class ForeignFileError(CheckpointError):
    """A file that does not start as a checkpoint does."""


def digest(parts: Iterable[Any]) -> bytes:
    # Unlike the one-call functions of older xxhash releases, `update` lets other threads run.
    hasher = xxhash.xxh3_128()
    for part in parts:
        hasher.update(part)
    return hasher.digest()


class Header(NamedTuple):
    """The index is the manifest, then each block's offset and size, then each chunk's digest."""

    version: int
    file_bytes: int
    index_offset: int
    index_bytes: int
    manifest_bytes: int
    block_count: int
    index_digest: bytes
    structure_digest: bytes

    def pack(self) -> bytes:
        body = _FIELDS.pack(_MAGIC, *self).ljust(HEADER_BYTES - DIGEST_BYTES, b"\0")
        return body + digest([body])


def unpack_header(data: bytes, name: str) -> Header:
    body, stored_digest = data[:-DIGEST_BYTES], data[-DIGEST_BYTES:]
    sound_after_magic = digest([_MAGIC, body[len(_MAGIC) :]]) == stored_digest
    if not (_MAGIC.startswith(data[: len(_MAGIC)]) or sound_after_magic):
        kind = _identify(data)
        remedy = (
            Remedy("reader", f"read it with {reader}", reader) if (reader := _READERS.get(kind)) else None
        )
        raise ForeignFileError(f"{name} is not a confser checkpoint: {kind}", remedy=remedy)
    if len(data) < HEADER_BYTES:
        raise DamageError(f"{name} is damaged: it is cut short, to {len(data)} bytes")
    if not (data.startswith(_MAGIC) and sound_after_magic):
        raise DamageError(f"{name} is damaged: its header does not match its digest")
    header = Header(*_FIELDS.unpack_from(data)[1:])
    if not 1 <= header.version <= FORMAT_VERSION:
        raise CheckpointError(
            f"{name} has format {header.version}, but this confser reads formats up to {FORMAT_VERSION}; "
            "install a newer release"
        )
    return header


def _identify(start: bytes) -> str:
    if start.startswith(b"PK"):
        if b"data.pkl" in start:
            return _TORCH
        if b"configuration.json" in start or b"coefficients.bin" in start:
            return _DL4J
        return "it is a numpy .npz file" if b".npy" in start[:300] else "it is a zip file"
    if any(start.startswith(_HDF5_SIGNATURE, offset) for offset in (0, 512, 1024, 2048)):
        return "it is an HDF5 file that another program wrote"
    if start.startswith(b"\x93NUMPY"):
        return "it is a numpy .npy file"
    if start[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        return "it is a pickle or an old torch file, which confser never opens"
    if start[4:9] == b"\0\0\0\0{":
        return "it is a safetensors file"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; fetch the file with `git lfs pull`"
    if b'"@class"' in start:
        return _JSON
    return "it is a file of another kind, or its first bytes were overwritten"
