"""Whether a run follows a recorded one, as nearly as another machine or rearranged arithmetic allows."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from confser.checkpoint import ArraySource, load_arrays, nodes

Values = dict[str, Any]

_ROUNDINGS = 8
# A step moves these much further than it moves weights.
_STATISTICS = re.compile(r"(?:^|[./_])(?:mean|var|batch_stats)(?:/|$)")


def values_in(root: nodes.Node) -> Values:
    """A copy of each array and plain value, by path."""
    found = nodes.by_path(root, ArraySource | nodes.Leaf | nodes.Values)
    found = {path: node for path, node in found.items() if nodes.NOTES not in path.split("/")}
    arrays = {path: node for path, node in found.items() if isinstance(node, ArraySource)}
    values: Values = dict(zip(arrays, load_arrays(list(arrays.values())), strict=True))
    for path, node in found.items():
        if isinstance(node, nodes.Values):
            values |= {nodes.join(path, at): item for at, item in enumerate(node.items)}
        elif isinstance(node, nodes.Leaf):
            values[path] = node.value
    return values


def departures(before: Values, actual: Values, recorded: Values, tolerance: float) -> Iterator[str]:
    """An array may be off by the `tolerance` of how far the recorded step moved the arrays of its kind.

    Its own movement is no measure: where a gradient is zero but for rounding, Adam's step is noise.
    """
    moved: dict[str, float] = defaultdict(float)
    for path, expected in recorded.items():
        if _is_inexact(expected) and isinstance(expected, np.ndarray):
            start = before.get(path, 0)
            start = start if np.shape(start) == expected.shape else 0
            moved[_kind_of(path)] += _distance(_finite(expected), _finite(start)) ** 2
    for path, expected in recorded.items():
        got = actual.get(path, ...)
        if got is ...:
            yield f"{nodes.place(path)}: only in the recording"
        elif np.shape(got) != np.shape(expected) or not (_is_inexact(expected) and _is_inexact(got)):
            if not np.array_equal(got, expected):
                yield f"{nodes.place(path)}: {_shown(got)} against {_shown(expected)}"
        else:
            size = _distance(_finite(expected), 0)
            scale = math.sqrt(moved[_kind_of(path)]) if np.ndim(expected) else size
            precision = 2.0 ** -{1: 3, 2: 8, 4: 24}.get(np.asarray(expected).real.itemsize, 53)
            off, allowed = (
                _distance(got, expected),
                tolerance * scale + _ROUNDINGS * precision * size * bool(tolerance),
            )
            if not off <= allowed:
                yield f"{nodes.place(path)}: off by {off:.3g}, where {allowed:.3g} is allowed"


def _kind_of(path: str) -> str:
    """Such as the weights of a model, or an optimizer's first moments."""
    parts = path.split("/")
    slots = [part for part in parts[1:] if part in ("mu", "nu", "trace")]
    slots += ["statistics"] if _STATISTICS.search(path) else []
    return "/".join([parts[0], *slots, *(parts[-1:] if "state" in parts[1:-1] else ())])


def _is_inexact(value: Any) -> bool:
    return isinstance(value, float | complex) or (
        isinstance(value, np.ndarray | np.generic)
        and "float" in value.dtype.name + "float" * (value.dtype.kind == "c")
    )


def _widened(value: Any) -> Any:
    return np.asarray(value).astype(np.complex128 if np.iscomplexobj(value) else np.float64)


def _finite(value: Any) -> Any:
    return np.nan_to_num(_widened(value), nan=0, posinf=0, neginf=0)


def _distance(a: Any, b: Any) -> float:
    """Equal infinities and NaNs are no distance apart."""
    a, b = _widened(a), _widened(b)
    with np.errstate(all="ignore"):
        is_same = (a == b) | (np.isnan(a) & np.isnan(b))
        return float(np.linalg.norm(np.ravel(np.where(is_same, 0, a - b))))


def _shown(value: Any) -> str:
    return f"{value.dtype} of shape {value.shape}" if np.ndim(value) else repr(value)
