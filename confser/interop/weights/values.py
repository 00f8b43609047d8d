"""The values of weights: taken in pieces, packed into bits, and converted without loss."""

import math
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from confser.checkpoint import StoredArray, dtype_name, dtype_named, in_c_order
from confser.errors import CheckpointMismatchError, Remedy, missing_extra

FLOAT4 = "float4_e2m1fn"
FLOAT4_PAIRS = "float4_e2m1fn_x2"
"""torch's dtype, each element of which is two neighbours along the last axis."""

_PIECE_BYTES = 8 << 20


class Sliceable(Protocol):
    """An array that need not be in memory. Indexing it with integers, slices or `...` gives an ndarray."""

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, index: Any, /) -> Any: ...


def pieces(array: Sliceable) -> Iterator[NDArray[Any]]:
    """The values in C order, in flat pieces of at most 8 MiB, also once they are widened to float32."""
    shape, most = array.shape, max(_PIECE_BYTES // max(array.dtype.itemsize, 4), 1)
    if math.prod(shape) <= most:
        yield np.ravel(array[...])
        return
    if isinstance(array, StoredArray):
        array = StoredArray(in_c_order(array))
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    step = most // math.prod(shape[axis + 1 :])
    for outer in np.ndindex(*shape[:axis]):
        for start in range(0, shape[axis], step):
            yield np.ravel(array[(*outer, slice(start, min(start + step, shape[axis])))])


def values_per_group(bits: int) -> int:
    """The fewest values of this width that fill whole bytes."""
    return 8 // math.gcd(8, bits)


def pack(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Flat values of under a byte, end to end. The first lies in the lowest bits."""
    count = values_per_group(bits)
    packed = np.zeros((codes.size // count, count * bits // 8), np.uint8)
    for index in range(count):
        byte, shift = divmod(index * bits, 8)
        column = codes[index::count] & ((1 << bits) - 1)
        packed[:, byte] |= column << shift
        if shift + bits > 8:
            packed[:, byte + 1] |= column >> (8 - shift)
    return packed.ravel()


def unpack(packed: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """The inverse of `pack`."""
    count = values_per_group(bits)
    groups = packed.reshape(-1, count * bits // 8)
    codes = np.empty((len(groups), count), np.uint8)
    for index in range(count):
        byte, shift = divmod(index * bits, 8)
        codes[:, index] = groups[:, byte] >> shift
        if shift + bits > 8:
            codes[:, index] |= groups[:, byte + 1] << (8 - shift)
    codes &= (1 << bits) - 1
    return codes.ravel()


def value_shape(array: Sliceable) -> tuple[int, ...]:
    """The shape in single values, of which an element may hold two."""
    shape = tuple(map(int, array.shape))
    if dtype_name(array.dtype) != FLOAT4_PAIRS:
        return shape
    return (*shape[:-1], 2 * math.prod(shape[-1:]))


def is_extension(dtype: np.dtype[Any]) -> bool:
    """Whether this is bfloat16, or another dtype that numpy itself lacks."""
    return dtype_name(dtype) not in (None, dtype.str)


def widened(array: NDArray[Any]) -> NDArray[Any]:
    """The values in a dtype of numpy's own. float32 holds every value of every extension."""
    if not is_extension(array.dtype):
        return array
    if dtype_name(array.dtype) == FLOAT4_PAIRS:
        codes = unpack(np.ravel(array).view(np.uint8), 4)
        array = codes.view(dtype_named(FLOAT4)).reshape(value_shape(array))
    return array.view(_numeric(array.dtype)).astype(np.float32)


def require_numbers(name: str, array: NDArray[Any]) -> None:
    if dtype_name(array.dtype) is None:
        raise CheckpointMismatchError(
            f"{name!r} has the dtype {array.dtype}, which names no numbers; np.savez writes bfloat16 and "
            "float8 like that. After read_weights, give it its own, as in array.view(ml_dtypes.bfloat16)"
        )


def converted(
    name: str, array: NDArray[Any], dtype: np.dtype[Any], *, rounding: bool = False
) -> NDArray[Any]:
    """The same values in another dtype, or with `rounding` the nearest ones; or an error."""
    if array.dtype == dtype:
        return array
    if dtype_name(dtype) == FLOAT4_PAIRS:
        single = converted(name, array, dtype_named(FLOAT4), rounding=rounding)
        if not single.ndim or single.shape[-1] % 2:
            raise CheckpointMismatchError(f"{name!r} has the shape {single.shape}, whose rows are not pairs")
        packed = pack(np.ravel(single).view(np.uint8), 4)
        return packed.view(dtype).reshape(*single.shape[:-1], single.shape[-1] // 2)
    values, numeric = widened(array), _numeric(dtype)
    if values.dtype.kind in "biufc" and (dtype.kind in "biufc" or is_extension(dtype)):
        with np.errstate(all="ignore"):
            result = _cast(values, numeric)
            if all(_survives(piece, numeric) for piece in pieces(values)):
                return result.view(dtype)
            if rounding and "float" in numeric.name and values.dtype.kind != "c":
                if (np.isfinite(values) & ~np.isfinite(widened(result))).any():
                    raise CheckpointMismatchError(f"{name!r} has values that are too large for {dtype}")
                return result.view(dtype)
    elif np.can_cast(values.dtype, dtype, "equiv"):
        return values.astype(dtype)
    remedy = Remedy("cast", "to round it to a float dtype, pass cast=True", True)
    raise CheckpointMismatchError(
        f"{name!r} is {array.dtype}, and would lose precision as {dtype}",
        remedy=Remedy("read_weights", "convert it after read_weights") if rounding else remedy,
    )


def _numeric(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Without ml_dtypes an extension is a record of its bits, which numpy would convert as an integer."""
    if dtype.names and (dtype := dtype_named(dtype.names[0])).names:
        raise missing_extra("safetensors", "ml_dtypes", f"converting {dtype.names[0]}")
    return dtype


def _cast(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    return (values if dtype.kind == "c" else values.real).astype(dtype)


def _survives(values: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    result = widened(_cast(values, dtype))
    # The way back alone would pass -1 as uint8, and a comparison alone rounds large integers.
    return all(np.array_equal(one, values, equal_nan=True) for one in (result, _cast(result, values.dtype)))
