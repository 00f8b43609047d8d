"""Telling DL4J's files apart by their content, and reading them within limits."""

import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, Literal

from confser.errors import CheckpointError, ConfigError, CorruptCheckpointError, Remedy
from confser.interop.dl4j.streams import JAVA_OBJECTS, MODES, NORMALIZER, Header, Normalizers, Stream
from confser.preprocessors.workspace import Array
from confser.remote import as_path

File = str | os.PathLike[str] | IO[bytes]
Kind = Literal["model", "configuration", "array", "normalizer"]

CONFIGURATION = "configuration.json"
COEFFICIENTS = "coefficients.bin"
STATE = "updaterState.bin"
NORMALIZERS = "normalizer.bin"
NO_PARAMETERS = "noParams.marker"

_MOST_BYTES = {CONFIGURATION: 64 << 20, NORMALIZERS: 256 << 20}
_MOST_DEFLATION = 1100  # The format cannot exceed 1032 to 1.
_ZIP_FAULTS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    NotImplementedError,
    RuntimeError,
    OSError,
    ValueError,
)
_HEAD_BYTES = 1 << 16
_EARLY_ARRAY = re.compile(rb"\0\0\0.(.{8}){,32}\0(\x05float|\x06double)\0(\x04real|\x07complex)", re.DOTALL)
_NETWORK_KEYS = re.compile(rb'"(backpropType|confs|networkInputs)"\s*:')


@contextmanager
def _opened(file: File) -> Iterator[tuple[IO[bytes], int, str]]:
    """The file at its start, its size and its name."""
    if isinstance(file, str | os.PathLike):
        if os.path.isdir(file):
            raise CheckpointError(
                f"{os.fspath(file)} is a folder; name a file in it, or for an unzipped model, "
                "the zip that it came from"
            )
        path = as_path(file)
        with path.open("rb") as opened:
            yield opened, path.stat().st_size, os.fspath(file)
    else:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        yield file, size, str(getattr(file, "name", "the file"))


def kind_of(file: File) -> Kind | None:
    """Tell what kind of DL4J file this is. It reads only the file's start, and a zip's directory.

    Args:
        file: A path, a URL or a file opened with `"rb"`.

    Returns:
        `"model"`, `"configuration"`, `"array"` or `"normalizer"`, or None for any other file.

    Raises:
        CheckpointError: It is a folder.
        OSError: The file cannot be opened.

    Examples:
        >>> from io import BytesIO
        >>> from confser.interop import dl4j
        >>> dl4j.kind_of(BytesIO(b'{"confs": []}'))
        'configuration'
    """
    with _opened(file) as (opened, _, _):
        head = opened.read(_HEAD_BYTES)
        if head.startswith(b"PK"):
            try:
                with zipfile.ZipFile(opened) as archive:
                    return "model" if CONFIGURATION in archive.namelist() else None
            except _ZIP_FAULTS:
                # A zip that is cut short has lost its directory, but still names its first entry.
                return "model" if CONFIGURATION.encode() in head else None
    first_text = head[2 : 2 + int.from_bytes(head[:2])].decode("ascii", "replace")
    if first_text in MODES or _EARLY_ARRAY.match(head):
        return "array"
    if first_text == NORMALIZER:
        return "normalizer"
    # Without its zeros, the ASCII in UTF-16 reads as in UTF-8.
    text = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    return "configuration" if text.startswith(b"{") and _NETWORK_KEYS.search(text) else None


def read_array(file: File) -> Array:
    """Read the array in a file that `Nd4j.saveBinary` or `Nd4j.write` wrote.

    Args:
        file: A path, a URL or a file opened with `"rb"`.

    Returns:
        A numpy array.

    Raises:
        CheckpointError: The file is damaged, or holds no array.
        OSError: The file cannot be opened.
    """
    with _opened(file) as opened:
        stream = Stream(*opened)
        array = stream.array()
        stream.finish()
        return array


def read_normalizer(file: File) -> Normalizers:
    """Read the normalizers of a `NormalizerSerializer` file or of a model's zip.

    Args:
        file: A path, a URL or a file opened with `"rb"`.

    Returns:
        A named pair of the normalizers for the `features` and for the `labels`.

    Raises:
        CheckpointError: The file is damaged, or is a Java object stream, which confser never decodes.
        OSError: The file cannot be opened.
    """
    if kind_of(file) == "model":
        with open_model(file) as model:
            return model.normalizers()
    with _opened(file) as (opened, size, name):
        return _normalizers(opened, size, name)


def _normalizers(file: IO[bytes], size: int, name: str) -> Normalizers:
    if file.read(2) == JAVA_OBJECTS:
        raise CheckpointError(f"{name} is a Java object stream, which confser never decodes")
    file.seek(0)
    return Stream(file, size, name).normalizers()


def _parsed(file: IO[bytes], size: int, name: str, encoding: str | None) -> dict[str, Any]:
    if size > _MOST_BYTES[CONFIGURATION]:
        raise ConfigError(f"{name} has {size} bytes, but a configuration is limited to 64 MiB")
    data = file.read(size + 1)
    try:
        config = json.loads(data if encoding is None else data.decode(encoding))
    except (UnicodeError, LookupError) as error:
        raise ConfigError(
            f"{name} cannot be decoded: {error}; DL4J writes names in the character set of the machine "
            "that it runs on",
            remedy=Remedy("encoding", 'pass that one, as in encoding="cp1252" or encoding="gbk"'),
        ) from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{name} is not JSON: {error}") from None
    if not isinstance(config, dict) or not ("confs" in config or "vertices" in config):
        raise ConfigError(f'{name} is no DL4J network: it has neither "confs" nor "vertices"')
    return config


class ModelFile:
    """A model zip, or a bare configuration, which has no entries."""

    def __init__(self, file: IO[bytes], size: int, name: str, zipped: bool) -> None:
        self.name, self._file, self._size, self._zipped = name, file, size, zipped
        self.entries: dict[str, zipfile.ZipInfo] = {}
        if zipped:
            with self._watching():
                self._zip = zipfile.ZipFile(file)
            self.entries = {info.filename: info for info in self._zip.infolist() if not info.is_dir()}

    def config(self, encoding: str | None) -> dict[str, Any]:
        if not self._zipped:
            return _parsed(self._file, self._size, self.name, encoding)
        with self._entry(CONFIGURATION) as entry:
            return _parsed(*entry, encoding)

    def has(self, entry: str) -> bool:
        return entry in self.entries and self.entries[entry].file_size > 0

    def header(self, entry: str) -> Header:
        with self._entry(entry) as opened:
            return Stream(*opened).header()

    def require_length(self, entry: str, length: int) -> None:
        if (found := self.header(entry).length) != length:
            raise CorruptCheckpointError(
                f"{entry} in {self.name} holds {found} values, but the configuration needs {length}"
            )

    def values(self, entry: str) -> Array:
        with self._entry(entry) as opened:
            stream = Stream(*opened)
            values = stream.values(stream.header())
            stream.finish()
            return values

    def normalizers(self) -> Normalizers:
        if not self.has(NORMALIZERS):
            return Normalizers()
        with self._entry(NORMALIZERS) as entry:
            normalizers = _normalizers(*entry)
            Stream(*entry).finish()
            return normalizers

    @contextmanager
    def _entry(self, entry: str) -> Iterator[tuple[IO[bytes], int, str]]:
        if entry not in self.entries:
            raise CorruptCheckpointError(f"{self.name} has no {entry}")
        info, name = self.entries[entry], f"{entry} in {self.name}"
        most = _MOST_BYTES.get(entry, min(info.compress_size, self._size) * _MOST_DEFLATION)
        if info.file_size > most:
            raise CorruptCheckpointError(f"{name} inflates to {info.file_size} bytes; the limit is {most}")
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise CorruptCheckpointError(f"{name} is neither stored nor deflated, as DL4J requires")
        with self._watching(), self._zip.open(info) as opened:
            yield opened, info.file_size, name

    @contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except ConfigError:
            raise
        except _ZIP_FAULTS as error:
            raise CorruptCheckpointError(f"{self.name} is a damaged or incomplete zip: {error}") from None


@contextmanager
def open_model(file: File) -> Iterator[ModelFile]:
    kind = kind_of(file)
    with _opened(file) as (opened, size, name):
        if kind in ("array", "normalizer"):
            remedy = Remedy("reader", f"open it with read_{kind}", f"confser.interop.dl4j.read_{kind}")
            raise CheckpointError(f"{name} holds an ND4J {kind}, not a model", remedy=remedy)
        if kind is None:
            raise CheckpointError(
                f"{name} is no DL4J model: it is neither a zip with a {CONFIGURATION} nor such a file itself"
            )
        yield ModelFile(opened, size, name, zipped=kind == "model")
