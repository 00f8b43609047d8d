"""ND4J's binary streams: arrays and normalizers. Everything in them is big-endian."""

import math
import struct
from typing import IO, Any, NamedTuple

import numpy as np

from confser.errors import CheckpointError, CorruptCheckpointError
from confser.preprocessors import ImageScaling, MinMax, Normalizer, Standardize
from confser.preprocessors.workspace import Array

JAVA_OBJECTS = b"\xac\xed"
_EARLY_START = b"\0\0"  # Before 0.4.0 an array began with its rank, in four bytes.
NORMALIZER = "NORMALIZER"
OLD_MODES = ("JAVACPP", "HEAP", "DIRECT")
MODES = (*OLD_MODES, "LONG_SHAPE", "MIXED_DATA_TYPES")

_STORED = {
    "HALF": ">f2",
    "FLOAT": ">f4",
    "DOUBLE": ">f8",
    "BFLOAT16": ">u2",
    "BYTE": "i1",
    "SHORT": ">i2",
    "INT": ">i4",
    "LONG": ">i8",
    "UBYTE": "u1",
    "UINT16": ">u2",
    "UINT32": ">u4",
    "UINT64": ">u8",
    "BOOL": "?",
}
_VALUES_AT_ONCE = 1 << 16
_MOST_AXES = 32
_MIN_SPREAD = 1e-5


class Header(NamedTuple):
    """All that comes before an array's values."""

    mode: str
    type_name: str
    length: int
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    early: bool = False
    """Whether it is in the layout from before 0.4.0."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of the values once they are read."""
        name = "FLOAT" if self.type_name == "BFLOAT16" else self.type_name
        return np.dtype(np.dtype(_STORED[name]).name)


class Normalizers(NamedTuple):
    """One for all inputs or labels, a list with one for each, or None."""

    features: Normalizer | list[Normalizer] | None = None
    labels: Normalizer | list[Normalizer] | None = None


class Stream:
    """Reads `size` bytes, and never allocates for more than are left."""

    def __init__(self, file: IO[bytes], size: int, name: str) -> None:
        self._file, self._left, self.name = file, size, name

    def damaged(self, cause: str) -> CorruptCheckpointError:
        return CorruptCheckpointError(f"{self.name} is damaged: {cause}")

    def take(self, size: int) -> bytes:
        data = self._file.read(size)
        if len(data) < size:
            raise self.damaged("it ends too early")
        self._left -= size
        return data

    def unpack(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(">" + codes, self.take(struct.calcsize(">" + codes)))

    def text(self) -> str:
        return self.take(*self.unpack("H")).decode("ascii", "replace")

    def finish(self) -> None:
        if self._file.read(1):
            raise self.damaged("more data follows where it should end")

    def header(self) -> Header:
        start = self.take(2)
        if start == JAVA_OBJECTS:
            raise CheckpointError(f"{self.name} is a Java object stream, which confser never decodes")
        if start == _EARLY_START:
            header = self._early_header()
        else:
            header = self._shaped_header(self.take(int.from_bytes(start)).decode("ascii", "replace"))
        shape, strides = header.shape, header.strides
        if min(shape + strides, default=0) < 0:
            raise self.damaged(f"{shape} with strides {strides} describes no shape")
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if math.prod(shape) > header.length or (all(shape) and last >= header.length):
            raise self.damaged(f"{header.length} values do not fill the shape {shape} with strides {strides}")
        return header

    def values(self, header: Header) -> Array:
        """Flat, as they are stored. Bytes are swapped piece by piece, while they are in the cache."""
        stored = np.dtype(_STORED[header.type_name])
        values = np.empty(header.length, header.dtype)
        for start in range(0, header.length, _VALUES_AT_ONCE):
            target = values[start : start + _VALUES_AT_ONCE]
            piece = np.frombuffer(self.take(target.size * stored.itemsize), stored)
            if header.type_name == "BFLOAT16":
                piece = (piece.astype(np.uint32) << 16).view(np.float32)
            target[...] = piece
        return values

    def array(self) -> Array:
        header = self.header()
        values = self.values(header)
        # The order flag can be wrong; the strides are not.
        axes = zip(header.shape, header.strides, strict=True)
        strides = [stride * values.itemsize if size > 1 else 0 for size, stride in axes]
        return np.asarray(np.lib.stride_tricks.as_strided(values, header.shape, strides), order="C")

    def normalizers(self) -> Normalizers:
        if self.text() != NORMALIZER or self.unpack("i") != (1,):
            raise self.damaged("it does not start as a normalizer does")
        kind = self.text()
        if kind == "IMAGE_MIN_MAX":
            return Normalizers(ImageScaling(*self.unpack("ddd")))
        single = kind.removeprefix("MULTI_")
        if single not in ("STANDARDIZE", "MIN_MAX"):
            raise CheckpointError(f"{self.name} holds a {kind!r} normalizer, which confser cannot read")
        (fits_labels,) = self.unpack("?")
        inputs, outputs = (1, 1) if single == kind else self.unpack("ii")
        target = self.unpack("dd") if single == "MIN_MAX" else None

        def one() -> Normalizer:
            first, second = self.array().ravel(), self.array().ravel()
            if target is None:
                return Standardize(first, second, min_spread=_MIN_SPREAD)
            return MinMax(*target, minimum=first, maximum=second, min_spread=_MIN_SPREAD)

        def some(count: int) -> Normalizer | list[Normalizer]:
            return one() if single == kind else [one() for _ in range(count)]

        return Normalizers(some(inputs), some(outputs) if fits_labels else None)

    def _shaped_header(self, mode: str) -> Header:
        """A buffer with the shape, then one with the values."""
        info = self._buffer_header(mode)
        if info.dtype.kind != "i" or not 4 <= info.length <= 2 * _MOST_AXES + 6:
            raise self.damaged("it does not start with an array's shape")
        rank, *numbers = self.values(info).tolist()
        if not 0 <= 2 * rank <= len(numbers) - 3:
            raise self.damaged(f"{[rank, *numbers]} describes no shape")
        shape, strides = tuple(numbers[:rank]), tuple(numbers[rank : 2 * rank])
        return self._buffer_header(self.text())._replace(shape=shape, strides=strides)

    def _early_header(self) -> Header:
        """The low half of the rank, the shape, the strides, two words for the type, then one buffer."""
        (rank,) = self.unpack("H")
        if rank > _MOST_AXES:
            raise self.damaged("it holds no ND4J array")
        shape, strides = self.unpack(f"{rank}i"), self.unpack(f"{rank}i")
        if self.text() not in ("float", "double") or (field := self.text()) not in ("real", "complex"):
            raise self.damaged("it holds no ND4J array")
        too_old = CheckpointError(f"{self.name} is too old: it is from before ND4J 0.4.0, in another layout")
        # Still earlier releases wrote bare values, whose width the type's name does not reliably give.
        (size,) = self.unpack("H")
        mode = self.take(min(size, self._left)).decode("ascii", "replace")
        if field == "complex" or mode not in OLD_MODES:
            raise too_old
        header = self._buffer_header(mode)
        if header.length > math.prod(shape):  # A view of a larger buffer, whose offset was not written.
            raise too_old
        return header._replace(shape=shape, strides=strides, early=True)

    def _buffer_header(self, mode: str) -> Header:
        if mode not in MODES:
            raise self.damaged("it holds no ND4J array")
        (length,) = self.unpack("i" if mode in OLD_MODES else "q")
        type_name = self.text()
        if type_name not in _STORED:
            raise CheckpointError(f"{self.name} holds {type_name[:40]!r} values, which confser cannot read")
        if not 0 <= length * np.dtype(_STORED[type_name]).itemsize <= self._left:
            raise self.damaged(f"it announces {length} {type_name} values, but {self._left} bytes follow")
        return Header(mode, type_name, length)
