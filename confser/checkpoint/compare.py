"""Compares two trees bit for bit."""

import reprlib
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from confser.checkpoint.dtypes import dtype_name
from confser.checkpoint.memory import Array, as_bytes, gather
from confser.checkpoint.nodes import Node, children_of, describe, join, place, unwrap
from confser.checkpoint.packing import unpack
from confser.serial import diff

_ELEMENTS_AT_ONCE = 1 << 18
_FAMILIES = {"views": "dict", "values": "list"}


@dataclass(frozen=True)
class Difference:
    path: str
    description: str
    count: int | None = None
    """How many elements differ, for lists, and for arrays of one shape and dtype."""
    largest: float | None = None
    """For numbers, the largest absolute difference: 0 between zeros of two signs, NaN beside a NaN."""

    def __str__(self) -> str:
        return f"{place(self.path)}: {self.description}"


def differences(a: Any, b: Any) -> list[Difference]:
    """Where two trees that could be saved differ, in any bit. Memory layout does not count."""
    return list(_compare(describe(a), describe(b), ""))


def _compare(a: Node, b: Node, path: str) -> Iterator[Difference]:
    a, b = unwrap(a), unwrap(b)
    kind = _FAMILIES.get(a.kind, a.kind)
    if kind != _FAMILIES.get(b.kind, b.kind):
        yield Difference(path, f"{_show(a)} against {_show(b)}")
    elif kind == "array":
        yield from _compare_arrays(a.value, b.value, path)
    elif kind in ("value", "complex", "scalar"):
        if _bits(a.value) != _bits(b.value):
            yield Difference(path, f"{_show(a)} against {_show(b)}", largest=_distance(a.value, b.value))
    elif a.kind == b.kind == "values":
        yield from _compare_lists(a.value, b.value, path)
    elif not _equal_buffers(a, b):
        if kind in ("config", "object") and a.value != b.value:
            for change in diff(unpack(a.value, lists=True), unpack(b.value, lists=True)):
                yield Difference(path, f"config {change}")
        first, second = children_of(a), children_of(b)
        for key in {**first, **second}:
            if key in first and key in second:
                yield from _compare(first[key], second[key], join(path, key))
            else:
                yield Difference(join(path, key), f"only in the {'first' if key in first else 'second'}")


def _compare_lists(a: list[Any], b: list[Any], path: str) -> Iterator[Difference]:
    """A history that diverged is one difference, at the place where it first did."""
    differing = [index for index, (x, y) in enumerate(zip(a, b, strict=False)) if _bits(x) != _bits(y)]
    if differing:
        index = differing[0]
        first = next(_compare(describe(a[index]), describe(b[index]), join(path, index)))
        more = f", and {len(differing) - 1:,} later items differ" if len(differing) > 1 else ""
        yield Difference(first.path, first.description + more, len(differing), first.largest)
    if len(a) != len(b):
        yield Difference(path, f"{len(a):,} items against {len(b):,}")


def _equal_buffers(a: Node, b: Node) -> bool:
    """A quick answer for thousands of slices."""
    if a.kind == b.kind == "views" and a.value[0].packed == b.value[0].packed:
        return not any(
            any(_compare_arrays(a.value[1][name], b.value[1][name], "")) for name in a.value[0].lengths
        )
    return False


def _compare_arrays(a: Array, b: Array, path: str) -> Iterator[Difference]:
    if a.shape != b.shape or dtype_name(a.dtype) != dtype_name(b.dtype):
        yield Difference(path, f"{a.dtype} of shape {a.shape} against {b.dtype} of shape {b.shape}")
        return
    count = 0
    distances = []
    step = _ELEMENTS_AT_ONCE * a.itemsize
    for start in range(0, a.nbytes, step):
        first, second = (gather(array, start, min(start + step, a.nbytes)) for array in (a, b))
        if not np.array_equal(first, second):
            differing = (first != second).reshape(-1, a.itemsize).any(axis=1)
            count += int(differing.sum())
            distances.append(_distance(first.view(a.dtype)[differing], second.view(a.dtype)[differing]))
    if count:
        known = [distance for distance in distances if distance is not None]
        largest = float(np.max(known)) if known else None
        size = "" if largest is None else f", by up to {largest:.3g}"
        yield Difference(path, f"{count:,} of {a.size:,} values differ{size}", count, largest)


def _distance(a: Any, b: Any) -> float | None:
    a, b = np.atleast_1d(a), np.atleast_1d(b)
    if a.dtype.kind in "iu" and a.dtype == b.dtype:
        # Exact where floats are not; a signed difference that overflows is right when read as unsigned.
        return float((np.maximum(a, b) - np.minimum(a, b)).view(f"u{a.itemsize}").max())
    if not (np.can_cast(a.dtype, np.clongdouble) and np.can_cast(b.dtype, np.clongdouble)):
        return None
    wide = np.result_type(a.dtype, b.dtype, np.float64)
    with np.errstate(all="ignore"):
        return float(np.abs(a.astype(wide) - b.astype(wide)).max())


def _bits(value: Any) -> tuple[Any, Any]:
    if isinstance(value, np.generic):
        return value.dtype.name, as_bytes(np.asarray(value)).tobytes()
    if isinstance(value, float | complex):
        return type(value), struct.pack("dd", value.real, value.imag)
    return type(value), value


def _show(node: Node) -> str:
    if node.kind in ("value", "complex", "scalar"):
        return repr(node.value) if isinstance(node.value, float | np.number) else reprlib.repr(node.value)
    return f"a value of type {type(node.source).__name__}"
