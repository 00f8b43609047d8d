"""Finds features, labels and masks in data files."""

import io
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from confser.cli.inputs.csv_data import CsvData
from confser.cli.inputs.csv_files import is_csv
from confser.errors import ConfserError, DataError, listing
from confser.nn.graph.network import Network
from confser.remote import Url
from confser.training import Trainer

_VALIDATION = "validation_"
_TELLING_WORD = re.compile(r"mask|(?<![a-z])val(id|idation)?(?![a-z])", re.IGNORECASE)
# A smaller HDF5 dataset is read whole, which is much faster than by shuffled rows.
_IN_MEMORY_BYTES = 512 << 20


class DataOptions(NamedTuple):
    """What the command line says about its data files."""

    roles: Mapping[str, str]
    ignored: Sequence[str]
    labels: Sequence[str]
    decimal_comma: bool

    def reader(
        self, run: Trainer, path: Path, validation: Path | None = None
    ) -> "AbstractContextManager[CsvData | DataFiles]":
        if validation is not None and is_csv(validation) != is_csv(path):
            raise DataError(f"{path} and {validation} must both be CSV files, or neither")
        if is_csv(path):
            if self.roles:
                raise DataError(f"{path} has columns, not arrays; use --label and --ignore, not --array")
            return nullcontext(CsvData(run, self.labels, self.ignored, self.decimal_comma))
        if self.labels or self.decimal_comma:
            raise DataError(f"--label and --decimal-comma need a .csv, .tsv or .txt file, not {path}")
        return DataFiles(run.network, self.roles, self.ignored)


class DataFiles(ExitStack):
    """Reads the arrays that a network needs. Large ones stay in their files, which are open until exit.

    A role is `x`, `y`, `features_mask` or `labels_mask`; with several inputs or outputs, it ends in the name
    or the position of one. An array plays the role of its own name, unless `names` gives it another.
    """

    def __init__(self, network: Network, names: Mapping[str, str], ignored: Collection[str]) -> None:
        super().__init__()
        inputs, outputs = network.input_names, network.output_names
        self._parts = {"x": inputs, "y": outputs, "features_mask": inputs, "labels_mask": outputs}
        self._names, self._ignored = names, ignored
        roles = [role for field in self._parts for each in self._spellings(field) for role in each]
        self._roles = [*roles, *(_VALIDATION + role for role in roles)]
        if unknown := [role for role in names if role not in self._roles]:
            raise DataError(f"--array: {listing(unknown)} is no role; they are {listing(self._roles)}")

    def for_training(self, path: Path, validation: Path | None) -> dict[str, Any]:
        """The arguments of `fit`."""
        arrays = self._open(path)
        examples = {field: self._read(path, arrays, field) for field in self._parts}
        if validation is not None:
            path, arrays = validation, self._open(validation)
        held_out = [role for role in self._roles if role.startswith(_VALIDATION)]
        prefix = _VALIDATION if any(role in arrays or role in self._names for role in held_out) else ""
        if prefix or validation is not None:
            examples["validation"] = tuple(self._read(path, arrays, field, prefix) for field in self._parts)
        return examples

    def for_prediction(self, path: Path) -> dict[str, Any]:
        """The arguments of `predict`."""
        arrays = self._open(path)
        return {field: self._read(path, arrays, field) for field in ("x", "features_mask")}

    def _spellings(self, field: str) -> list[list[str]]:
        """For each input or output, the ways to write its role."""
        names = self._parts[field]
        if len(names) == 1:
            return [[field]]
        return [[f"{field}_{name}", f"{field}_{index}"] for index, name in enumerate(names)]

    def _open(self, path: Path) -> Mapping[str, Any]:
        with path.open("rb") as file:
            start = file.read(6)
        # Training reads its rows in any order, so a bucket's data is held in memory.
        source = io.BytesIO(path.read_bytes()) if isinstance(path, Url) else path
        with _reading(path):
            if start == b"\x93NUMPY":
                return {"x": np.load(source, mmap_mode="r" if source is path else None, allow_pickle=False)}
            if start.startswith(b"PK"):
                arrays: Mapping[str, Any] = self.enter_context(np.load(source, allow_pickle=False))
            else:
                arrays = self._open_hdf5(path, source)
        self._refuse_misspelt(path, arrays)
        return arrays

    def _open_hdf5(self, path: Path, source: Path | io.BytesIO) -> dict[str, Any]:
        import h5py

        if source is path and not h5py.is_hdf5(path):
            raise DataError(f"{path} is not an npy, npz or HDF5 file, nor is it named .csv, .tsv or .txt")
        file = self.enter_context(h5py.File(source, "r"))
        names: list[str] = []
        file.visit_links(names.append)
        return {name: item for name in names if isinstance(item := file.get(name), h5py.Dataset)}

    def _refuse_misspelt(self, path: Path, arrays: Collection[str]) -> None:
        """Without this, a mask or validation data under a slightly wrong name would silently go unused."""
        known = {*self._roles, *self._names.values(), *self._ignored}
        vacant = [role for role in self._roles if role not in arrays and role not in self._names]
        for name in arrays:
            near = get_close_matches(name.lower(), vacant, n=1, cutoff=0.8)
            if name not in known and (near or _TELLING_WORD.search(name)):
                raise DataError(
                    f"{path}: the array {name!r} would go unused; add --ignore {name}, or give it a role "
                    f"with --array {near[0] if near else 'ROLE'}={name}"
                    + ("" if near else f"\nThe free roles are {', '.join(vacant)}.")
                )

    def _read(self, path: Path, arrays: Mapping[str, Any], field: str, prefix: str = "") -> Any:
        found = []
        for spellings in self._spellings(field):
            roles = [prefix + role for role in spellings]
            chosen = [self._names[role] for role in roles if role in self._names]
            present = [name for name in chosen or roles if name in arrays and name not in self._ignored]
            if not present and (chosen or field in ("x", "y")):
                remedy = "" if chosen else f"; say which to use with --array {roles[0]}=NAME"
                raise DataError(
                    f"{path} has no array {(chosen or roles)[0]!r}, only {listing(arrays) or 'none'}{remedy}"
                )
            with _reading(path):
                found.append(_rows(arrays[present[0]]) if present else None)
        if all(array is None for array in found):
            return None
        return found[0] if len(found) == 1 else found


def _rows(array: Any) -> Any:
    return np.asarray(array) if array.nbytes <= _IN_MEMORY_BYTES else array


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except ConfserError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"cannot read {path}: {error}") from error
