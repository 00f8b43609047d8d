"""Numpy dtypes and arrays as parts of a config."""

import base64
import math
from contextlib import suppress
from typing import Any

import numpy as np
from marshmallow import ValidationError

from confser.dtypes import EXTENSION_SIZES, dtype_named
from confser.errors import installing
from confser.serial.problems import advised, mismatch

# Up to this many finite values are written as numbers that a person can read, and others as base64.
MAX_READABLE = 64

_NUMPY_DTYPES = {np.dtype(code).name: np.dtype(code) for code in "?bBhHiIqQefdFD"}


def read_dtype(value: Any) -> np.dtype[Any]:
    """The numeric dtype, in native byte order, that a name, a scalar type or a dtype stands for."""
    name = value
    if isinstance(value, np.dtype | type):
        with suppress(TypeError):
            name = np.dtype(value).name
    if isinstance(name, str):
        if name in _NUMPY_DTYPES:
            return _NUMPY_DTYPES[name]
        if name in EXTENSION_SIZES:
            if dtype_named(name).names:  # It would only hold the bits.
                raise advised(
                    f"{name} needs ml_dtypes, which is not installed", installing("confser[safetensors]")
                )
            return dtype_named(name)
    raise mismatch(value, "a numeric dtype, such as 'float32'")


def read_array(value: Any, dtype: np.dtype[Any] | None = None) -> np.ndarray[Any, Any]:
    """A read-only copy of an array or of nested lists. A cast may round floats, but changes nothing else."""
    if not isinstance(value, np.ndarray | np.generic | list | tuple) or isinstance(value, np.ma.MaskedArray):
        raise mismatch(value, "an array")
    try:
        source = np.asarray(value)
        own_dtype = read_dtype(source.dtype)
    except (ValueError, TypeError, ValidationError):
        raise mismatch(value, "a rectangular array of numbers") from None
    if dtype is None:
        dtype = own_dtype
    if source.dtype.kind == "c" and dtype.kind != "c":
        raise mismatch(value, f"within the range of {dtype.name}")
    with np.errstate(all="ignore"):
        array = source.astype(dtype, order="C")
        if dtype.kind in "biu":
            kept = np.array_equal(array, source)
        else:
            kept = np.array_equal(np.isfinite(array), np.isfinite(source))
    if not kept:
        raise mismatch(value, f"within the range of {dtype.name}")
    array.flags.writeable = False
    return array


def array_to_tree(array: np.ndarray[Any, Any]) -> dict[str, Any]:
    data: Any
    if array.size <= MAX_READABLE and array.dtype.char in "?bBhHiIlqefd" and np.isfinite(array).all():
        data = array.ravel().tolist()
    else:
        data = base64.b64encode(array.astype(_little_endian(array.dtype)).tobytes()).decode()
    return {"dtype": array.dtype.name, "shape": list(array.shape), "data": data}


def array_from_tree(tree: Any) -> np.ndarray[Any, Any]:
    if not isinstance(tree, dict) or tree.keys() != {"dtype", "shape", "data"}:
        raise ValueError("it needs the keys dtype, shape and data")
    dtype, shape, data = read_dtype(tree["dtype"]), tree["shape"], tree["data"]
    if not isinstance(shape, list) or len(shape) > 64 or any(type(n) is not int or n < 0 for n in shape):
        raise mismatch(shape, "a shape")
    if isinstance(data, str):
        data = np.frombuffer(base64.b64decode(data, validate=True), _little_endian(dtype))
    flat = read_array(data, dtype)
    if flat.size != math.prod(shape):
        raise mismatch(shape, f"the shape of {flat.size} values")
    return flat.reshape(shape)


def _little_endian(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if np.little_endian else dtype.newbyteorder("<")
