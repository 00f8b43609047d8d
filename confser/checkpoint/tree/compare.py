"""Compares two trees bit for bit."""

import reprlib
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from confser.checkpoint.arrays.copying import differing_values, load_arrays, same_bits
from confser.checkpoint.arrays.sources import ArraySource
from confser.checkpoint.storage.packing import unpack
from confser.checkpoint.tree.describing import describe
from confser.checkpoint.tree.nodes import (
    ATTRIBUTES,
    NOTES,
    ConfigNode,
    Flat,
    Leaf,
    Node,
    ObjectNode,
    Values,
    children_of,
    join,
    noun,
    place,
    unwrap,
)
from confser.dtypes import dtype_name
from confser.serial import diff
from confser.serial.layouts import SECRET_NAMES

_SMALL_BYTES = 256 << 10
_BATCH_BYTES = 4 << 20


@dataclass(frozen=True)
class Difference:
    """One place where two trees differ, as `differences` gives it. It prints as a line of text."""

    path: str
    """Where it is in the trees, such as `"model/head.weight"`."""
    description: str
    """How they differ there, in words."""
    count: int | None = None
    """How many elements differ, for lists, and for arrays of one shape and dtype."""
    largest: float | None = None
    """For numbers, the largest absolute difference: 0 between zeros of two signs, NaN beside a NaN."""

    def __str__(self) -> str:
        return f"{place(self.path)}: {self.description}"


def differences(a: Any, b: Any) -> list[Difference]:
    """List the places where two trees differ in any bit.

    How an array is laid out in memory does not count.

    Args:
        a: Anything that [`save`][confser.checkpoint.save] takes.
        b: The tree to compare it with.

    Returns:
        One entry for each path that differs. The list is empty if the trees are equal.

    Raises:
        CheckpointError: A tree holds a value that cannot be saved.

    Examples:
        >>> for difference in cs.differences({"w": np.zeros(2)}, {"w": np.array([0, 0.5])}):
        ...     print(difference)
        'w': 1 of 2 values differ, by up to 0.5
    """
    return list(compare(describe(a), describe(b)))


def compare(a: Node, b: Node, *, configs: bool = True) -> Iterator[Difference]:
    """Without `configs`, what differs within configs and blueprints is left out."""
    waiting: list[Difference | _Arrays] = []
    size = 0
    for found in _compare(a, b, "", configs):
        waiting.append(found)
        size += 0 if isinstance(found, Difference) else found.a.nbytes
        if size > _BATCH_BYTES:
            yield from _settle(waiting)
            waiting, size = [], 0
    yield from _settle(waiting)


class _Arrays(NamedTuple):
    """Of one shape and dtype, and yet to be compared."""

    path: str
    a: ArraySource
    b: ArraySource


def _settle(waiting: Sequence[Difference | _Arrays]) -> Iterator[Difference]:
    """Small arrays are read together, since thousands may share a few chunks of a file."""
    small = [
        array
        for each in waiting
        if isinstance(each, _Arrays) and each.a.nbytes < _SMALL_BYTES
        for array in each[1:]
    ]
    values = dict(zip(small, load_arrays(small), strict=True))
    for each in waiting:
        if isinstance(each, Difference):
            yield each
        elif each.a not in values or values[each.a].tobytes() != values[each.b].tobytes():
            yield from _compare_arrays(*each)


def _compare(a: Node, b: Node, path: str, configs: bool) -> Iterator[Difference | _Arrays]:
    a, b = unwrap(a), unwrap(b)
    if noun(a) != noun(b):
        yield Difference(path, f"{_show(a)} against {_show(b)}")
    elif isinstance(a, ArraySource) and isinstance(b, ArraySource):
        if same_type(a, b):
            yield _Arrays(path, a, b)
        else:
            yield Difference(path, f"{a.dtype} of shape {a.shape} against {b.dtype} of shape {b.shape}")
    elif isinstance(a, Leaf) and isinstance(b, Leaf):
        if _bits(a.value) != _bits(b.value):
            yield _differing_leaves(a, b, path)
    elif isinstance(a, Values) and isinstance(b, Values):
        yield from _compare_lists(a.items, b.items, path)
    elif not _equal_buffers(a, b):
        packed = [each.packed for each in (a, b) if configs and isinstance(each, ConfigNode | ObjectNode)]
        if len(set(packed)) == 2:
            for change in diff(unpack(packed[0], lists=True), unpack(packed[1], lists=True)):
                yield Difference(path, f"config {change}")
        first, second = children_of(a), children_of(b)
        for key in {**first, **second}:
            if key == NOTES or (key == ATTRIBUTES and (key in first) != (key in second)):
                continue
            if key in first and key in second:
                if key in SECRET_NAMES and _may_be_token(first[key]) and _may_be_token(second[key]):
                    continue
                yield from _compare(first[key], second[key], join(path, key), configs)
            else:
                yield Difference(join(path, key), f"only in the {'first' if key in first else 'second'}")


def _may_be_token(node: Node) -> bool:
    """A format 1 file has a token's text, where a later one has None."""
    return isinstance(node, Leaf) and isinstance(node.value, str | None)


def _differing_leaves(a: Leaf, b: Leaf, path: str) -> Difference:
    return Difference(path, f"{_show(a)} against {_show(b)}", largest=_distance(a.value, b.value))


def _compare_lists(a: Sequence[Any], b: Sequence[Any], path: str) -> Iterator[Difference]:
    """A history that diverged is one difference, at the place where it first did."""
    differing = [index for index, (x, y) in enumerate(zip(a, b, strict=False)) if _bits(x) != _bits(y)]
    if differing:
        index = differing[0]
        first = _differing_leaves(Leaf(a[index]), Leaf(b[index]), join(path, index))
        more = f", and {len(differing) - 1:,} later items differ" if len(differing) > 1 else ""
        yield Difference(first.path, first.description + more, len(differing), first.largest)
    if len(a) != len(b):
        yield Difference(path, f"{len(a):,} items against {len(b):,}")


def _equal_buffers(a: Node, b: Node) -> bool:
    """A quick answer for thousands of slices."""
    if not (isinstance(a, Flat) and isinstance(b, Flat) and a.table.packed == b.table.packed):
        return False
    pairs = ((a.buffers[name], b.buffers[name]) for name in a.table.lengths)
    return all(same_type(*pair) and same_bits(*pair) for pair in pairs)


def same_type(a: ArraySource, b: ArraySource) -> bool:
    return a.shape == b.shape and (a.dtype is b.dtype or dtype_name(a.dtype) == dtype_name(b.dtype))


def _compare_arrays(path: str, a: ArraySource, b: ArraySource) -> Iterator[Difference]:
    count = 0
    distances = []
    for first, second in differing_values(a, b):
        count += len(first)
        distances.append(_distance(first, second))
    if count:
        known = [distance for distance in distances if distance is not None]
        largest = float(np.max(known)) if known else None
        size = "" if largest is None else f", by up to {largest:.3g}"
        yield Difference(path, f"{count:,} of {prod(a.shape):,} values differ{size}", count, largest)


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
        return value.dtype.name, np.asarray(value).tobytes()
    if isinstance(value, float | complex):
        return type(value), struct.pack("dd", value.real, value.imag)
    return type(value), value


def _show(node: Node) -> str:
    if not isinstance(node, Leaf):
        return noun(node)
    return repr(node.value) if isinstance(node.value, float | np.number) else reprlib.repr(node.value)
