"""Where parameters, gradients and state lie in their flat buffers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from confser.checkpoint import FlatViews, Order, ShardedViews, SliceTable
from confser.errors import ConfigError, DataError
from confser.optim.engine.blocked import aligned_zeros
from confser.optim.plan import Settings
from confser.optim.selectors import Parameter

# The slot that holds the float32 values behind a half-precision parameter.
MASTER = "master"
HALVES = ("float16", "bfloat16")


class _Row(NamedTuple):
    name: str
    slot: str | None
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    order: Order


def working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype of a parameter's gradient, state and arithmetic."""
    return np.dtype(np.float32) if dtype.itemsize == 2 else dtype


def parameter_dtype(dtype: Any, what: str) -> np.dtype[Any]:
    try:
        checked: np.dtype[Any] = np.dtype(dtype)
    except (TypeError, ValueError) as error:
        raise DataError(f"{what} is {dtype!r}, which numpy does not know") from error
    if checked.name not in (*HALVES, "float32", "float64"):
        raise DataError(f"{what} is {checked}, but it must be float16, bfloat16, float32 or float64")
    return checked if checked.isnative else checked.newbyteorder()


def as_array(value: Any, name: str) -> NDArray[Any]:
    try:
        return np.asarray(value)
    except ValueError as error:
        raise DataError(f"parameter {name!r} is not an array: {error}") from error


def flatten(tree: Mapping[str, Any]) -> dict[str, Any]:
    """The leaves of nested mappings, by their keys joined with slashes."""
    if not isinstance(tree, Mapping):
        raise DataError(f"expected a mapping from names to arrays, not {type(tree).__name__}")
    flat: dict[str, Any] = {}
    for name, value in _leaves(tree, ""):
        if name in flat:
            raise DataError(f"two arrays are both named {name!r}")
        flat[name] = value
    return flat


def _leaves(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if not isinstance(key, str):
            raise DataError(f"names must be text, but {prefix}{key!r} is {type(key).__name__}")
        if not isinstance(value, np.ndarray) and isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value


def allocate_params(parameters: Sequence[Parameter], plan: Mapping[str, Settings]) -> FlatViews:
    """Zeroed parameters. Those with equal settings are made neighbours, so that they run as one block."""
    rows = [_Row(p.name, None, p.dtype, p.shape, p.order) for p in parameters]
    positions = _positions(id(plan[row.name]) for row in rows)
    return _allocate(rows, sorted(rows, key=lambda row: positions[id(plan[row.name])]))


def allocate_grads(parameters: Sequence[Parameter], params: FlatViews) -> FlatViews:
    """Zeroed gradients, in the order in which the parameters lie."""
    rows = [_Row(p.name, None, working_dtype(p.dtype), p.shape, p.order) for p in parameters]
    return _allocate(rows, _as_they_lie(rows, params))


def allocate_state(
    parameters: Sequence[Parameter], plan: Mapping[str, Settings], params: FlatViews
) -> FlatViews:
    """State at its initial values. Each slot lies whole, in the order in which the parameters lie."""
    rows = [
        _Row(p.name, slot, working_dtype(p.dtype), p.shape, p.order)
        for p in parameters
        for slot in slots_of(plan[p.name], half=p.dtype.itemsize == 2)
    ]
    positions = _positions(row.slot for row in rows)
    state = _allocate(rows, sorted(_as_they_lie(rows, params), key=lambda row: positions[row.slot]))
    initial = {id(settings): settings for settings in plan.values()}
    values = {key: settings.updater.initial_state() for key, settings in initial.items()}
    for name, slot, *_ in rows:
        value = params[name] if slot == MASTER else values[id(plan[name])][str(slot)]
        # Untouched zeros cost no memory yet.
        if slot == MASTER or value != 0:
            state[name][slot] = value
    return state


def slots_of(settings: Settings, half: bool) -> tuple[str, ...]:
    slots = settings.updater.slots
    if MASTER in slots:
        raise ConfigError(f"{type(settings.updater).__name__} needs another name for its slot {MASTER!r}")
    return (*slots, MASTER) if half and not settings.frozen else slots


def locations(views: FlatViews | ShardedViews) -> dict[tuple[str, str | None], tuple[str, int]]:
    """The buffer and the offset of each name and slot."""
    table = views.table
    keys = zip(table.names, table.slots, strict=True)
    return dict(zip(keys, zip(table.dtypes, table.offsets, strict=True), strict=True))


def _positions(keys: Iterable[Any]) -> dict[Any, int]:
    return {key: rank for rank, key in enumerate(dict.fromkeys(keys))}


def _as_they_lie(rows: Sequence[_Row], params: FlatViews) -> list[_Row]:
    where = locations(params)
    return sorted(rows, key=lambda row: where[row.name, None])


def _allocate(rows: Sequence[_Row], in_memory_order: Sequence[_Row]) -> FlatViews:
    sizes: dict[np.dtype[Any], int] = {}
    offsets = {}
    for row in in_memory_order:
        offsets[row] = sizes.get(row.dtype, 0)
        sizes[row.dtype] = offsets[row] + prod(row.shape)
    dtype_names = {dtype: dtype.name for dtype in sizes}
    table = SliceTable(
        names=tuple(row.name for row in rows),
        slots=tuple(row.slot for row in rows),
        dtypes=tuple(dtype_names[row.dtype] for row in rows),
        offsets=tuple(offsets[row] for row in rows),
        shapes=tuple(row.shape for row in rows),
        orders=tuple(row.order for row in rows),
    )
    return FlatViews(table, {dtype.name: aligned_zeros(size, dtype) for dtype, size in sizes.items()})
