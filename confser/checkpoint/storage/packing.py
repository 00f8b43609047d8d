"""msgpack as a checkpoint uses it: integers of any size, any Python text, and arrays read as tuples."""

from typing import Any

import msgpack
import numpy as np

_BIG_INTEGER = 1


def pack(value: Any) -> bytes:
    return bytes(msgpack.packb(value, default=_pack_other, unicode_errors="surrogatepass"))


def unpack(data: bytes | memoryview, *, lists: bool = False) -> Any:
    return msgpack.unpackb(data, use_list=lists, ext_hook=_unpack_extension, unicode_errors="surrogatepass")


def _pack_other(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, int):
        return msgpack.ExtType(_BIG_INTEGER, value.to_bytes(value.bit_length() // 8 + 1, "big", signed=True))
    raise TypeError(f"{type(value).__name__} is not plain data")


def _unpack_extension(code: int, data: bytes) -> int:
    if code != _BIG_INTEGER:
        raise ValueError(f"unknown msgpack extension {code}")
    return int.from_bytes(data, "big", signed=True)
