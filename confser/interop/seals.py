"""Digests for the checkpoints that Lightning and Transformers write, and their check. It needs no torch.

A *seal* is a few facts about a checkpoint, with the digests of its bytes. A folder has its seal in a file of
its own. A file of `torch.save` is a zip archive, and has its seal in the archive's comment.
"""

import json
import os
import re
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import xxhash

from confser import checkpoint
from confser.checkpoint import Alone, DamageError

SEAL_NAME = "confser.h5"
TRAINER_STATE = "trainer_state.json"
STEP_FOLDER = re.compile(r"checkpoint-(\d+)")

_MAGIC = b"confser "
_DIGEST_LENGTH = 32
_CHUNK = 1 << 20


class UnfinishedError(DamageError):
    """A folder whose writing was never completed."""


class _Hashing:
    """Holds back the last two bytes, which in a zip archive are the length of its comment."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._held, self.digest = file, b"", xxhash.xxh3_128()

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        if len(view) < 2:
            passed, self._held = [(self._held + view)[:-2]], (self._held + view)[-2:]
        else:
            passed, self._held = [self._held, view[:-2]], bytes(view[-2:])  # type: ignore[list-item]
        for part in passed:
            self._pass_on(part)
        return len(view)

    def flush(self) -> None:
        self._file.flush()

    def end_with(self, comment: bytes) -> None:
        self._pass_on((len(comment) + _DIGEST_LENGTH).to_bytes(2, "little") + comment)
        self._file.write(self.digest.hexdigest().encode())

    def _pass_on(self, data: Any) -> None:
        self.digest.update(data)
        self._file.write(data)


def write_sealed(file: IO[bytes], facts: dict[str, Any], write: Callable[[Any], None]) -> None:
    """`write` writes a zip archive with no comment."""
    write(hashing := _Hashing(file))
    hashing.end_with(_MAGIC + json.dumps(facts).encode())


def facts_of_file(file: IO[bytes], name: object) -> dict[str, Any] | None:
    """What its seal says, unchecked, or None if it has none."""
    file.seek(0)
    if file.read(1) == b"\x80" and not zipfile.is_zipfile(file):
        return None  # The format from before torch 1.6, which has nothing to check.
    with _archive(file, name) as archive:
        comment = archive.comment
    file.seek(-2, os.SEEK_END)
    if not comment and file.read(2) == b"\0\0":
        return None
    try:
        facts = json.loads(comment[len(_MAGIC) : -_DIGEST_LENGTH])
    except (ValueError, RecursionError):
        facts = None
    if not (comment.startswith(_MAGIC) and isinstance(facts, dict)):
        raise DamageError(f"{name} is damaged: its seal cannot be read")
    return facts


def check_file(file: IO[bytes], name: object) -> dict[str, Any] | None:
    """Read all of it, and give its seal's facts. One with no seal is checked against the archive's CRCs."""
    facts = facts_of_file(file, name)
    if facts is not None:
        size = file.seek(0, os.SEEK_END) - _DIGEST_LENGTH
        file.seek(0)
        if _digest(file, size).encode() != file.read():
            raise DamageError(f"{name} is damaged: its bytes do not match their digest")
    elif zipfile.is_zipfile(file):
        with _archive(file, name) as archive:
            # torch leaves the CRCs out on request.
            entries = [entry for entry in archive.infolist() if entry.CRC]
            try:
                for entry in entries:
                    with archive.open(entry) as part:
                        _digest(part, entry.file_size)
            except _ZIP_ERRORS as error:
                raise DamageError(f"{name} is damaged: {error}") from error
    return facts


_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError)


def _archive(file: IO[bytes], name: object) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(file)
    except _ZIP_ERRORS as error:
        raise DamageError(f"{name} is damaged or half-written: {error}") from error


def _digest(file: IO[bytes], size: int) -> str:
    digest = xxhash.xxh3_128()
    while size > 0 and (chunk := file.read(min(size, _CHUNK))):
        digest.update(chunk)
        size -= len(chunk)
    return digest.hexdigest()


def files_in(folder: Path) -> dict[str, Path]:
    found = {
        path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()
    }
    return {name: path for name, path in found.items() if SEAL_NAME not in name}


def seal_folder(folder: Path, facts: dict[str, Any], state: Any = None) -> None:
    """Make its files durable, and then record them. `state` is stored along with them."""
    files = {}
    for name, path in files_in(folder).items():
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            files[name] = {"bytes": size, "digest": _digest(file, size)}
            os.fsync(file.fileno())
    checkpoint.save(folder / SEAL_NAME, {"facts": facts, "files": files, "state": state}, ranks=Alone())


def facts_of_folder(folder: Path) -> dict[str, Any] | None:
    """What its seal says, or None if it has none. The other files are not read."""
    if not (folder / SEAL_NAME).exists():
        return None
    return checkpoint.load(folder / SEAL_NAME, only="facts")["facts"]  # type: ignore[no-any-return]


def check_folder(folder: Path) -> dict[str, Any] | None:
    """Read all of it, and give its seal's facts. One with no seal is checked as far as its formats allow."""
    if not (folder / SEAL_NAME).exists():
        _check_unsealed(folder)
        return None
    seal, present = checkpoint.load(folder / SEAL_NAME), files_in(folder)
    for name, expected in seal["files"].items():
        if name not in present:
            raise DamageError(f"{folder} is damaged: {name!r} is missing")
        with present[name].open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size != expected["bytes"] or _digest(file, size) != expected["digest"]:
                raise DamageError(f"{folder} is damaged: {name!r} does not match its digest")
    return seal["facts"]  # type: ignore[no-any-return]


def _check_unsealed(folder: Path) -> None:
    files = files_in(folder)
    if folder.suffix != ".ckpt":
        # Transformers writes this file last, and confser's trainer notes in it that a seal is to follow.
        try:
            state = json.loads(files[TRAINER_STATE].read_bytes())
            sealed = (state.get("stateful_callbacks") or {}).get("confser", {}).get("attributes", {})
            if sealed.get("step", -1) == state["global_step"]:
                raise UnfinishedError(f"{folder} is half-written: it has no {SEAL_NAME}")
        except (KeyError, ValueError, AttributeError, RecursionError):
            raise UnfinishedError(f"{folder} is half-written: it has no whole {TRAINER_STATE}") from None
    elif not any(
        name == "meta.pt" or name == "latest" for name in files
    ):  # Of torch's shards, or DeepSpeed's.
        raise UnfinishedError(f"{folder} is half-written: it has no meta.pt")
    for path in files.values():
        with path.open("rb") as file:
            if path.suffix in (".pt", ".pth") or path.name.startswith(("pytorch_model", "adapter_model.bin")):
                if path.suffix != ".json":
                    check_file(file, path)
            elif path.suffix == ".safetensors":
                _check_length_of_safetensors(file, path)


def _check_length_of_safetensors(file: IO[bytes], path: Path) -> None:
    size, length = path.stat().st_size, int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(min(length, size)))
        ends = [each["data_offsets"][1] for name, each in header.items() if name != "__metadata__"]
        is_whole = 8 + length + max(ends, default=0) == size
    except (LookupError, ValueError, TypeError, AttributeError, RecursionError):
        is_whole = False
    if not is_whole:
        raise DamageError(f"{path} is damaged or half-written: it is not as long as its header says")
