"""The manifest: all of a checkpoint but the bytes of its arrays. See docs/format.md.

It is decoded only as far as it is asked for, and raises ValueError, or another built-in error, at what is
malformed.
"""

import platform
import reprlib
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from confser.checkpoint.arrays.aliases import overlapping
from confser.checkpoint.arrays.boxed import Boxed, Division, InShards
from confser.checkpoint.arrays.boxes import Box, Shape, cover_exactly, is_shape
from confser.checkpoint.arrays.memory import HOST, Column, Space
from confser.checkpoint.arrays.sources import ArraySource
from confser.checkpoint.arrays.strided import Strided, by_space
from confser.checkpoint.format.blocks import MAX_BLOCK_BYTES, MAX_BLOCKS, OFFSET_BITS
from confser.checkpoint.format.encoding import Decoder
from confser.checkpoint.format.header import DIGEST_BYTES
from confser.checkpoint.storage.packing import pack, unpack
from confser.dtypes import dtype_name, dtype_named

SHARDS_SUFFIX = ".shards"
PACKS_FOLDER = "blocks" + SHARDS_SUFFIX
IN_BOXES = -1
"""In place of a file's number: the row's offset is then the number of an entry of `boxes`."""
IN_SHARDS = -2
"""Likewise: its block is then the number of an entry of `divisions`, and its offset the array's number."""

_SEPARATOR = b"\xff"  # No UTF-8 text has it.

SpecKey = tuple[np.dtype[Any], Shape, Shape | None, str | None, str, bool]
"""An array's dtype, shape, strides, adapter and device, and whether it is varying."""


def shard_name(rank: int, identity: bytes) -> str:
    return f"rank-{rank}-{identity.hex()}.h5"


def pack_name(identity: bytes) -> str:
    return f"{identity.hex()}.h5"


def pack_rows(rows: Any) -> bytes:
    """A row is the number of an array's spec, of its file and of its block, and its offset there."""
    return np.asarray(rows, "<i8").tobytes()


def pack_manifest(
    tree: Any,
    specs: Sequence[SpecKey],
    rows: Column,
    paths: Sequence[str | None],
    boxes: Sequence[tuple[Sequence[Shape], bytes]],
    divisions: Sequence[Division],
    shards: Sequence[bytes],
    packs: Sequence[bytes],
    metrics: Mapping[str, float],
    modes: Mapping[str, str],
) -> bytes:
    names = [(path or "").encode(errors="surrogatepass") for path in paths]
    return pack(
        {
            "metrics": metrics,
            "modes": modes,
            "environment": _environment(),
            "shards": shards,
            **({"packs": packs} if packs else {}),
            "specs": pack([(dtype_name(dtype), *others) for dtype, *others in specs]),
            "arrays": pack_rows(rows),
            "boxes": pack(boxes),
            **(
                {"divisions": pack([pack_rows(np.column_stack(each)) for each in divisions])}
                if divisions
                else {}
            ),
            "paths": _SEPARATOR.join([b"", *names, b""]),
            "tree": pack(tree),
        }
    )


def _environment() -> dict[str, str]:
    return {
        "confser": sys.modules["confser"].__version__,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "system": sys.platform,
        "machine": platform.machine(),
    }


class Manifest:
    def __init__(self, content: Mapping[str, Any]) -> None:
        self._content = content
        self._divisions: dict[tuple[int, Shape], Division] = {}
        self.metrics = {name: float(value) for name, value in content["metrics"].items()}
        self.modes: dict[str, str] = dict(content.get("modes", {}))
        """For each metric that the file's folder keeps the best of, whether that is its "min" or "max"."""
        self.environment: dict[str, str] = dict(content["environment"])
        self.shards: tuple[bytes, ...] = content["shards"]
        """For each rank, the digest that ends its shard's header, and so covers all of it."""
        self.packs: tuple[bytes, ...] = content.get("packs", ())
        """Likewise for the files whose blocks it shares with others in its folder."""
        if not all(type(each) is bytes and len(each) == DIGEST_BYTES for each in (*self.shards, *self.packs)):
            raise ValueError("its list of shards or of packs is malformed")
        if not all(
            type(text) is str for text in (*self.metrics, *self.environment, *self.environment.values())
        ):
            raise ValueError("its metrics or its environment are malformed")
        if not all(type(name) is str and mode in ("min", "max") for name, mode in self.modes.items()):
            raise ValueError("the modes of its metrics are malformed")

    def packed_tree(self) -> list[bytes]:
        """All that says what the tree is, and nothing that only describes the save."""
        keys = "specs", "arrays", "boxes", "divisions", "tree"
        return [*self.shards, *self.packs, *(self._content.get(key, b"") for key in keys)]

    def decode(self, spaces: Sequence[Space]) -> Decoder:
        """The tree. `spaces` has the bytes of the file itself, and then those of each shard and each pack."""
        return Decoder(unpack(self._content["tree"]), self._arrays(_rows(self._content["arrays"]), spaces))

    def array_at(self, path: str, spaces: Sequence[Space]) -> ArraySource | None:
        """Finds most arrays without the tree: not slices of flat buffers, and none in format 1."""
        paths = self._content["paths"]
        at = paths.find(_SEPARATOR + path.encode(errors="surrogatepass") + _SEPARATOR) if path else -1
        if at < 0:
            return None
        return self._arrays(_rows(self._content["arrays"])[[paths.count(_SEPARATOR, 0, at)]], spaces)[0]

    @cached_property
    def _specs(self) -> Any:
        return unpack(self._content["specs"])

    @cached_property
    def _boxes(self) -> Any:
        return unpack(self._content["boxes"])

    def _arrays(self, rows: Column, spaces: Sequence[Space]) -> list[ArraySource]:
        """Equal rows give the same object."""
        if not len(rows):
            return []
        if (
            (rows < (0, IN_SHARDS, 0, 0))
            | (rows >= (len(self._specs), len(spaces), MAX_BLOCKS, MAX_BLOCK_BYTES))
        ).any():
            raise ValueError("an array lies in no block")
        numbers, files, blocks, offsets = rows.T
        addresses = blocks << OFFSET_BITS | offsets
        specs = {number: _spec(*self._specs[number]) for number in set(numbers.tolist())}
        arrays: list[Any] = [
            Strided(spaces[file], address, dtype, shape, strides, nbytes)
            for file, address, (dtype, shape, strides, nbytes, _) in zip(
                files.clip(0).tolist(),
                addresses.tolist(),
                map(specs.__getitem__, numbers.tolist()),
                strict=True,
            )
        ]
        shards = spaces[1:]
        boxed = np.flatnonzero(files == IN_BOXES).tolist()
        if len(set(addresses[boxed].tolist())) < len(boxed):
            raise ValueError("two arrays have the same entry of boxes")
        for row in boxed:
            arrays[row] = self._boxed(arrays[row].address, arrays[row].dtype, arrays[row].shape, spaces)
        divided = np.flatnonzero(files == IN_SHARDS).tolist()
        if divided and len(np.unique(rows[divided], axis=0)) > len(np.unique(offsets[divided])):
            raise ValueError("two arrays have the same number")
        for row, (*_, entry, number) in zip(divided, rows[divided].tolist(), strict=True):
            dtype, shape = arrays[row].dtype, arrays[row].shape
            pieces = InShards(self._division(entry, shape), number, dtype, shards)
            arrays[row] = Boxed(dtype, shape, pieces)
        if any(spec.tags for spec in specs.values()):
            for array, number in zip(arrays, numbers.tolist(), strict=True):
                if tags := specs[number].tags:
                    array.adapter, array.device, array.varying = tags
        if len(rows) > 1:
            order = np.lexsort((numbers, files, addresses))
            for at in np.flatnonzero((rows[order[1:]] == rows[order[:-1]]).all(axis=1)).tolist():
                arrays[order[at + 1]] = arrays[order[at]]
        return arrays

    @cached_property
    def _packed_divisions(self) -> Any:
        return unpack(self._content["divisions"])

    def _division(self, entry: int, shape: Shape) -> Division:
        if (entry, shape) not in self._divisions:
            table = np.frombuffer(self._packed_divisions[entry], "<i8").reshape(-1, 2 * len(shape) + 1)
            division = Division(table[:, : len(shape)], table[:, len(shape) : -1], table[:, -1])
            fits = (table >= 0).all() and (division.starts < division.stops).all()
            if not (fits and (division.ranks < len(self.shards)).all()) or not cover_exactly(
                list(map(division.box, range(len(table)))), shape
            ):
                raise ValueError(f"the boxes of an array of shape {shape} do not make it up")
            self._divisions[entry, shape] = division
        return self._divisions[entry, shape]

    def _boxed(self, number: int, dtype: np.dtype[Any], shape: Shape, spaces: Sequence[Space]) -> Boxed:
        starts, packed = self._boxes[number]
        rows = _rows(packed)
        if (rows[:, 1] < 0).any() or not all(map(is_shape, starts)):
            raise ValueError("an array's boxes are malformed")
        arrays = self._arrays(rows, spaces)
        pieces = [(Box(start, array.shape), array) for start, array in zip(starts, arrays, strict=True)]
        if not cover_exactly([box for box, _ in pieces], shape) or any(
            each.dtype != dtype for each in arrays
        ):
            raise ValueError(f"the boxes of an array of shape {shape} do not make it up")
        # So that a small file cannot stand for more bytes than its shards have.
        for _, stored in by_space(arrays).values():
            if overlapping(stored) or not all(array.dense for array in stored):
                raise ValueError("the boxes of an array use the same bytes twice")
        return Boxed(dtype, shape, pieces)


def _rows(packed: bytes) -> Column:
    return np.frombuffer(packed, "<i8").reshape(-1, 4)


class _Spec(NamedTuple):
    dtype: np.dtype[Any]
    shape: Shape
    strides: Shape | None
    nbytes: int
    tags: tuple[str | None, str, bool] | None


def _spec(
    name: str, shape: Shape, strides: Shape | None, adapter: str | None, device: str, varying: bool
) -> _Spec:
    dtype = dtype_named(name)
    if not is_shape(shape) or prod(shape) * dtype.itemsize >> 62:
        raise ValueError(f"an array has the shape {reprlib.repr(shape)}")
    nbytes = prod(shape) * dtype.itemsize
    if not nbytes:
        strides = None
    if strides is not None:
        if type(strides) is not tuple or not all(
            type(n) is int and abs(n) < MAX_BLOCK_BYTES for n in strides
        ):
            raise ValueError(f"an array has the strides {reprlib.repr(strides)}")
        low, high = Strided(HOST, 0, dtype, shape, strides, nbytes).bounds
        if high - low > MAX_BLOCK_BYTES:
            raise ValueError(f"an array of shape {shape} is larger than any block")
    if not (isinstance(adapter, str | None) and isinstance(device, str) and isinstance(varying, bool)):
        raise ValueError("an array's adapter or device is no text")
    tags = adapter, device, varying
    return _Spec(dtype, shape, strides or None, nbytes, None if tags == (None, "cpu", False) else tags)
