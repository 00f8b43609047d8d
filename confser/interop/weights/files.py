"""The safetensors and npz formats."""

import json
import math
import os
import tokenize
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from confser.checkpoint import dtype_name, dtype_named, replacing
from confser.errors import CheckpointError, CorruptCheckpointError, listing, needing_extra
from confser.interop.weights import values
from confser.interop.weights.values import FLOAT4, FLOAT4_PAIRS, Sliceable, pieces, value_shape
from confser.remote import FilePath, as_path

Weights = dict[str, NDArray[Any]]
Notes = dict[str, Any]

SUFFIXES = (".safetensors", ".npz")
_SAFETENSORS_DTYPES = {
    "BOOL": "|b1",
    "BF16": "bfloat16",
    "F4": FLOAT4,
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "C64": "<c8",
    "I8": "|i1",
    "U8": "|u1",
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (2, 4, 8)},
}
_SAFETENSORS_CODES = {FLOAT4_PAIRS: "F4", **{name: code for code, name in _SAFETENSORS_DTYPES.items()}}
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
_METADATA = "__metadata__"
_TIED = "confser.tied"
_NOTES = "confser.versions"
_MOST_HEADER_BYTES = 100_000_000  # safetensors reads no more.
_MOST_ZIP_NAME_BYTES = 0xFFFF
_NPZ_FAULTS = (
    *(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, MemoryError),
    *(ValueError, TypeError, OverflowError, SyntaxError, tokenize.TokenError),  # From an array's header.
)


def write_weights(path: FilePath, weights: Mapping[str, Sliceable], notes: Notes | None = None) -> None:
    """Write atomically, taking at most 8 MiB of one array at a time.

    Names whose array is one and the same object are tied: safetensors holds it once, under the first.
    The `notes` say which versions the modules have.
    """
    write = _write_npz if _suffix(path) == ".npz" else _write_safetensors
    try:
        with replacing(path) as file:
            write(file, dict(weights), json.dumps(notes, separators=(",", ":")) if notes else "")
    except UnicodeEncodeError as error:
        raise CheckpointError(f"cannot save {os.fspath(path)}: a name is not Unicode: {error}") from error


def read_weights(path: FilePath) -> Weights:
    """Read every array of a safetensors or npz file as it is, with no migration.

    Args:
        path: A path or URL that ends in `.safetensors` or `.npz`.

    Returns:
        A dict of numpy arrays, by name.

    Raises:
        CheckpointError: The file is missing or damaged, or has another extension.
        MissingExtraError: It is a safetensors file, and the extra `safetensors` is not installed.

    Examples:
        >>> from confser.interop.weights import read_weights
        >>> np.savez("model.npz", w=np.ones(2))
        >>> read_weights("model.npz")
        {'w': array([1., 1.])}
    """
    return read_weights_and_notes(path)[0]


def read_weights_and_notes(path: FilePath) -> tuple[Weights, Notes]:
    read = _read_npz if _suffix(path) == ".npz" else _read_safetensors
    try:
        with as_path(path).open("rb") as file:
            return read(file)
    except OSError as error:
        raise CheckpointError(f"cannot read {os.fspath(path)}: {error.strerror or error}") from error


def _suffix(path: FilePath) -> str:
    if os.path.isdir(path):
        raise CheckpointError(f"{os.fspath(path)} is a folder; name a {' or '.join(SUFFIXES)} file in it")
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise CheckpointError(f"{os.fspath(path)} must end in {' or '.join(SUFFIXES)}")
    return suffix


def _require_distinct(names: Iterable[str], file: IO[bytes]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise CorruptCheckpointError(f"{file.name} has several arrays named {listing(repeated)}")


def _write_npz(file: IO[bytes], weights: Mapping[str, Sliceable], notes: str) -> None:
    for name, array in weights.items():
        member = f"{name}.npy"
        storable = zipfile.ZipInfo(member).filename == member and len(member.encode()) <= _MOST_ZIP_NAME_BYTES
        if not storable or dtype_name(array.dtype) is None:
            raise CheckpointError(f"an npz file cannot hold {name[:200]!r} of dtype {array.dtype}")
        if member in weights:
            raise CheckpointError(
                f"an npz file cannot hold both {name!r} and {member!r}: np.load gives the first for either"
            )
    comment = _NOTES.encode() + zlib.compress(notes.encode()) if notes else b""
    if len(comment) > _MOST_ZIP_NAME_BYTES:
        raise CheckpointError("an npz file cannot note the versions of so many modules; use safetensors")
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = comment
        for name, array in weights.items():
            dtype = np.dtype(np.float32) if values.is_extension(array.dtype) else array.dtype
            header = {"descr": dtype.str, "fortran_order": False, "shape": value_shape(array)}
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as stream:
                np.lib.format.write_array_header_1_0(stream, header)
                for piece in pieces(array):
                    stream.write(values.widened(piece).view(np.uint8).data)


def _read_npz(file: IO[bytes]) -> tuple[Weights, Notes]:
    # Not np.load, which takes the name "x.npy" for the member that holds "x".
    weights, name = {}, None
    try:
        with zipfile.ZipFile(file) as archive:
            packed = archive.comment.partition(_NOTES.encode())[2]
            notes = _parsed(packed and zlib.decompressobj().decompress(packed, _MOST_HEADER_BYTES))
            members = [member for member in archive.infolist() if not member.filename.endswith("/")]
            names = [member.filename.removesuffix(".npy") for member in members]
            _require_distinct(names, file)
            for name, member in zip(names, members, strict=True):
                with archive.open(member) as stream:
                    weights[name] = np.lib.format.read_array(stream, allow_pickle=False)
                    # A member's checksum is compared only at its end.
                    if stream.read(1):
                        raise ValueError("it has more data than its shape takes")
    except _NPZ_FAULTS as error:
        place = "" if name is None else f" at {name!r}"
        raise CorruptCheckpointError(
            f"{file.name} is no sound npz file of plain arrays{place}: {error}"
        ) from error
    return weights, notes


def _parsed(text: str | bytes) -> Notes:
    notes = json.loads(text or "{}")
    try:
        versions = {
            tag: {int(version): list(map(str, paths)) for version, paths in own.items()}
            for tag, own in notes.get("classes", {}).items()
        }
        return {"classes": versions, "added": list(map(str, notes.get("added", ())))} if notes else {}
    except AttributeError:
        raise ValueError("its versions are malformed") from None


def _write_safetensors(file: IO[bytes], weights: Mapping[str, Sliceable], notes: str) -> None:
    # The library's own writer needs every array in memory.
    codes = {name: _safetensors_code(name, array) for name, array in weights.items()}
    first: dict[int, str] = {}
    tied = {
        name: first[id(array)]
        for name, array in weights.items()
        if all(array.shape) and first.setdefault(id(array), name) != name
    }
    # With the widest first, every array is aligned.
    names = sorted(weights.keys() - tied.keys(), key=lambda name: (-weights[name].dtype.itemsize, name))
    # Hugging Face's loaders ask for the format.
    header: dict[str, Any] = {_METADATA: {"format": "pt"} | ({_TIED: json.dumps(tied)} if tied else {})}
    header[_METADATA] |= {_NOTES: notes} if notes else {}
    end = 0
    for name in names:
        shape = value_shape(weights[name])
        size, spare_bits = divmod(
            math.prod(shape) * _PACKED_BITS.get(codes[name], 8 * weights[name].dtype.itemsize), 8
        )
        if spare_bits:
            raise CheckpointError(
                f"a safetensors file cannot hold {name!r}: {math.prod(shape)} values of "
                f"{weights[name].dtype} do not fill whole bytes"
            )
        header[name] = {"dtype": codes[name], "shape": shape, "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MOST_HEADER_BYTES:
        raise CheckpointError("a safetensors file cannot hold over 100 MB of names and shapes")
    file.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        for data in _safetensors_bytes(weights[name], codes[name]):
            file.write(data.data)


def _safetensors_code(name: str, array: Sliceable) -> str:
    code = _SAFETENSORS_CODES.get((dtype_name(array.dtype) or "").replace(">", "<"))
    if code is None or name == _METADATA:
        raise CheckpointError(f"a safetensors file cannot hold {name!r} of dtype {array.dtype}")
    return code


def _safetensors_bytes(array: Sliceable, code: str) -> Iterator[NDArray[np.uint8]]:
    bits = None if dtype_name(array.dtype) == FLOAT4_PAIRS else _PACKED_BITS.get(code)
    rest = np.empty(0, np.uint8)
    for piece in pieces(array):
        data = (piece.byteswap() if piece.dtype.str.startswith(">") else piece).view(np.uint8)
        if bits:
            # A piece may end within a byte.
            data = np.concatenate([rest, data])
            whole, rest = np.split(data, [data.size - data.size % values.values_per_group(bits)])
            data = values.pack(whole, bits)
        yield data


def _read_safetensors(file: IO[bytes]) -> tuple[Weights, Notes]:
    with needing_extra("safetensors", f"reading {file.name}"):
        import safetensors
    try:
        entries = safetensors.deserialize(file.read())  # type: ignore[no-untyped-call]
        weights = {name: _safetensors_array(name, entry, file) for name, entry in entries}
        file.seek(0)
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")), object_pairs_hook=list)
        metadata = dict(dict(header).get(_METADATA) or ())
        tied, notes = json.loads(metadata.get(_TIED, "{}")), _parsed(metadata.get(_NOTES, ""))
        _require_distinct([*(name for name, _ in header), *tied], file)
        weights |= {name: weights[kept] for name, kept in dict(tied).items()}
    except (safetensors.SafetensorError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise CorruptCheckpointError(f"{file.name} is no sound safetensors file: {error}") from error
    return dict(sorted(weights.items())), notes


def _safetensors_array(name: str, entry: Mapping[str, Any], file: IO[bytes]) -> NDArray[Any]:
    code, data = entry["dtype"], np.frombuffer(entry["data"], np.uint8)
    if code not in _SAFETENSORS_DTYPES:
        raise CheckpointError(f"{file.name}: {name!r} has the unsupported dtype {code}")
    if code in _PACKED_BITS:
        data = values.unpack(data, _PACKED_BITS[code])
    return data.view(dtype_named(_SAFETENSORS_DTYPES[code])).reshape(entry["shape"])
