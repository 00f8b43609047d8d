"""The safetensors and npz formats."""

import os
import zipfile
import zlib
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from confser.checkpoint.atomic import replacing
from confser.checkpoint.dtypes import dtype_name, dtype_named
from confser.errors import CheckpointError, CorruptCheckpointError
from confser.optim.plan import listing

Weights = dict[str, NDArray[Any]]
FilePath = str | os.PathLike[str]

SUFFIXES = (".safetensors", ".npz")
_SAFETENSORS_DTYPES = {
    "BOOL": "|b1",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "C64": "<c8",
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
}


def write_weights(path: FilePath, weights: Weights) -> None:
    write = _write_npz if _suffix(path) == ".npz" else _write_safetensors
    try:
        with replacing(Path(path)) as temporary, open(temporary.fileno(), "wb", closefd=False) as file:
            write(file, weights)
    except OSError as error:
        raise CheckpointError(f"cannot save {os.fspath(path)}: {error.strerror or error}") from error


def read_weights(path: FilePath) -> Weights:
    """Every array of a safetensors or npz file."""
    read = _read_npz if _suffix(path) == ".npz" else _read_safetensors
    try:
        with open(path, "rb") as file:
            return read(file)
    except OSError as error:
        raise CheckpointError(f"cannot read {os.fspath(path)}: {error.strerror or error}") from error


def _suffix(path: FilePath) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise CheckpointError(f"{os.fspath(path)} must end in {' or '.join(SUFFIXES)}")
    return suffix


def _write_npz(file: IO[bytes], weights: Weights) -> None:
    # np.savez takes names as keywords, so it cannot write one such as "file".
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in weights.items():
            if "\0" in name:
                raise CheckpointError(f"an npz file cannot hold the name {name!r}")
            if dtype_name(array.dtype) != array.dtype.str:
                array = array.astype(np.float32)  # npy has no bfloat16 or float8; every value fits.
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _read_npz(file: IO[bytes]) -> Weights:
    try:
        with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            weights = dict(archive)
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, MemoryError, NotImplementedError) as error:
        raise CorruptCheckpointError(f"{file.name} is no sound npz file of plain arrays: {error}") from error
    if others := [name for name, value in weights.items() if not isinstance(value, np.ndarray)]:
        raise CorruptCheckpointError(f"{file.name} holds {listing(others)}, which are no arrays")
    return weights


def _safetensors() -> ModuleType:
    try:
        import safetensors.numpy
    except ImportError as error:
        raise CheckpointError(
            "this format needs one more package: pip install safetensors ml_dtypes"
        ) from error
    return safetensors


def _write_safetensors(file: IO[bytes], weights: Weights) -> None:
    known = {dtype_named(name) for name in _SAFETENSORS_DTYPES.values()}
    arrays = {}
    for name, array in weights.items():
        dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
        if dtype not in known or name == "__metadata__":
            raise CheckpointError(f"a safetensors file cannot hold {name!r} of dtype {array.dtype}")
        # The library writes memory as it lies, whatever the strides.
        arrays[name] = np.asarray(array, dtype, order="C")
    # Hugging Face's loaders ask for this mark.
    file.write(_safetensors().numpy.save(arrays, metadata={"format": "pt"}))


def _read_safetensors(file: IO[bytes]) -> Weights:
    library = _safetensors()
    try:
        entries = library.deserialize(file.read())
    except library.SafetensorError as error:
        raise CorruptCheckpointError(f"{file.name} is no sound safetensors file: {error}") from error
    weights = {}
    for name, entry in sorted(entries, key=lambda pair: pair[0]):
        if entry["dtype"] not in _SAFETENSORS_DTYPES:
            raise CheckpointError(f"{file.name}: {name!r} has the unsupported dtype {entry['dtype']}")
        dtype = dtype_named(_SAFETENSORS_DTYPES[entry["dtype"]])
        weights[name] = np.frombuffer(entry["data"], dtype).reshape(entry["shape"])
    return weights
