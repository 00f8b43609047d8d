"""The names under which dtypes are stored."""

import re
from functools import lru_cache
from typing import Any

import numpy as np

# The dtypes of the ml_dtypes package, with their sizes in bytes.
EXTENSION_SIZES = {
    "bfloat16": 2,
    "float4_e2m1fn": 1,
    "float4_e2m1fn_x2": 1,  # Only torch has it, so numpy always holds its bits.
    "float6_e2m3fn": 1,
    "float6_e3m2fn": 1,
    "float8_e3m4": 1,
    "float8_e4m3": 1,
    "float8_e4m3b11fnuz": 1,
    "float8_e4m3fn": 1,
    "float8_e4m3fnuz": 1,
    "float8_e5m2": 1,
    "float8_e5m2fnuz": 1,
    "float8_e8m0fnu": 1,
    "int4": 1,
    "uint4": 1,
}
_TYPE_STRING = re.compile(r"[<>|][biufcSUMm][1-9]\d*(\[\w+\])?")


@lru_cache(maxsize=256)
def dtype_name(dtype: np.dtype[Any]) -> str | None:
    """numpy's type string, such as "<f4", or a name such as "bfloat16". None if it cannot be saved."""
    name = dtype.names[0] if dtype.names else dtype.name
    if name in EXTENSION_SIZES:
        return name if dtype in (dtype_named(name), _stand_in(name)) else None
    return dtype.str if dtype.isbuiltin != 2 and _TYPE_STRING.fullmatch(dtype.str) else None


@lru_cache(maxsize=256)
def dtype_named(name: str) -> np.dtype[Any]:
    """The inverse of `dtype_name`.

    Without ml_dtypes, "bfloat16" and its kin give a record of one field with that name, which holds the bits.
    """
    if name in EXTENSION_SIZES:
        try:
            import ml_dtypes

            extension: type[np.generic] = getattr(ml_dtypes, name)
            return np.dtype(extension)
        except (ImportError, AttributeError):
            return _stand_in(name)
    if not _TYPE_STRING.fullmatch(name):
        raise ValueError(f"{name!r} is no dtype that a checkpoint can hold")
    return np.dtype(name)


def _stand_in(name: str) -> np.dtype[Any]:
    return np.dtype([(name, f"<u{EXTENSION_SIZES[name]}")])
