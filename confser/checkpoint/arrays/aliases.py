"""Which arrays are views of others."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from confser.checkpoint.arrays.sources import ArraySource
from confser.checkpoint.arrays.strided import Strided, by_space, spans


def find_views(sources: Sequence[ArraySource]) -> dict[int, int]:
    """For the index of each array that lies within another, that of its owner, which is no view itself.

    An owner is dense, or else all its views are the very same array. Of equals the first is the owner, so
    addresses leave no trace in the result.
    """
    firsts: dict[ArraySource, int] = {}
    views = {
        index: first
        for index, source in enumerate(sources)
        if type(source) is not Strided and (first := firsts.setdefault(source, index)) != index
    }
    for indices, arrays in by_space(sources).values():
        touching = overlapping(arrays)
        views |= _owners([indices[at] for at in touching], [arrays[at] for at in touching])
    return views


def overlapping(arrays: Sequence[Strided]) -> list[int]:
    """The indices of the arrays of one space whose bounds meet another's."""
    starts, sizes = spans(arrays)
    order = starts.argsort()
    starts, ends = starts[order], (starts + sizes)[order]
    meets = np.zeros(len(arrays), bool)
    meets[1:] = starts[1:] < np.maximum.accumulate(ends)[:-1]
    meets[:-1] |= starts[1:] < ends[:-1]
    return order[meets].tolist()  # type: ignore[no-any-return]


def _owners(indices: Sequence[int], arrays: Sequence[Strided]) -> dict[int, int]:
    views = {}
    with_gaps: dict[Any, int] = {}
    widest = end = 0
    rows = [
        (*array.bounds, not array.dense, index, array) for index, array in zip(indices, arrays, strict=True)
    ]
    for _, high, has_gaps, index, array in sorted(rows, key=lambda row: (row[0], -row[1], *row[2:4])):
        if high <= end:
            views[index] = widest
        elif not has_gaps:
            widest, end = index, high
        elif (
            first := with_gaps.setdefault((array.address, array.dtype, array.shape, array.strides), index)
        ) != index:
            views[index] = first
    return views
