"""Moves parameters and state from one layout or plan to another, by name."""

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from confser.checkpoint import FlatViews, ShardedViews
from confser.errors import CheckpointMismatchError, ConfserWarning, DataError, listing
from confser.optim import layout
from confser.optim.layout import MASTER
from confser.optim.plan import Settings
from confser.optim.selectors import Parameter
from confser.optim.stepper import take_edits

Arrays = dict[str, NDArray[Any]]
Slots = Mapping[str, tuple[str, ...]]


@dataclass(frozen=True)
class StateReport:
    """What `reconfigure` did with the updater's state.

    Each attribute maps the names of parameters to the names of slots. `print(report)` gives a summary.

    Attributes:
        kept: The slots that kept their values.
        reset: The slots that start afresh.
        dropped: The slots that are gone, by their parameters' former names.

    Examples:
        >>> report = cs.Optimizer({"w": np.ones(2)}, cs.Adam()).reconfigure(cs.AMSGrad())
        >>> report.kept, report.reset, report.dropped
        ({'w': ('m', 'v')}, {'w': ('v_max',)}, {})
    """

    kept: Slots
    reset: Slots
    dropped: Slots

    def __str__(self) -> str:
        parts = {"kept": self.kept, "reset": self.reset, "dropped": self.dropped}
        return "\n".join(f"{what}: {_described(slots) or 'nothing'}" for what, slots in parts.items())

    def warn_of_losses(self, remaining: Iterable[str]) -> None:
        """Warn if one of the `remaining` parameters, by its former name, has lost a slot."""
        lost = {name: self.dropped[name] for name in remaining if name in self.dropped}
        if lost:
            message = f"the new updater cannot use this state, which is dropped: {_described(lost)}"
            warnings.warn(message, ConfserWarning, stacklevel=3)


def _described(slots: Slots) -> str:
    return listing(f"{name} ({', '.join(names)})" if names else name for name, names in slots.items())


def filled(parameters: Sequence[Parameter], plan: Mapping[str, Settings], arrays: Arrays) -> FlatViews:
    """New flat parameters with the values of `arrays`."""
    params = layout.allocate_params(parameters, plan)
    for name, array in arrays.items():
        _cast(array, params[name], f"parameter {name!r}")
    return params


def edited(
    params: FlatViews, add: Mapping[str, Any], drop: Collection[str], rename: Mapping[str, str]
) -> tuple[Arrays, dict[str, str]]:
    """The parameters after these edits, and the former name of each one that remains."""
    dropped = {drop} if isinstance(drop, str) else set(drop)
    if unknown := [name for name in (*sorted(dropped), *rename) if name not in params]:
        raise DataError(f"cannot drop or rename {listing(unknown)}: there is no such parameter")
    remaining = [(rename.get(name, name), name) for name in params if name not in dropped]
    arrays: Arrays = {}
    for name, array in [*((new, params[old]) for new, old in remaining), *layout.flatten(add).items()]:
        if not isinstance(name, str):
            raise DataError(f"names must be text, but {name!r} is {type(name).__name__}")
        if name in arrays:
            raise DataError(f"two parameters would both be named {name!r}")
        arrays[name] = layout.as_array(array, name)
    return arrays, dict(remaining)


def at_full_precision(arrays: Arrays, former: Mapping[str, str], state: Mapping[str, Any]) -> Arrays:
    """`arrays`, with each half-precision parameter's master in its place."""
    masters = {name: state[old][MASTER] for name, old in former.items() if MASTER in state[old]}
    for name, master in masters.items():
        take_edits(arrays[name], master)
    return arrays | masters


def retyped(
    parameters: Sequence[Parameter],
    former: Mapping[str, str],
    params: FlatViews,
    dtype: DTypeLike | Mapping[str, DTypeLike] | None,
) -> list[Parameter]:
    """The parameters in `dtype`, which may go by name, or else in the dtypes that they had."""
    dtypes: dict[str, Any] = {
        p.name: params[former[p.name]].dtype if p.name in former else p.dtype for p in parameters
    }
    if isinstance(dtype, Mapping):
        if unknown := [name for name in dtype if name not in dtypes]:
            raise DataError(f"a dtype is given for {listing(unknown)}, but there is no such parameter")
        dtypes.update(dtype)
    elif dtype is not None:
        dtypes = dict.fromkeys(dtypes, dtype)
    return [p._replace(dtype=layout.parameter_dtype(dtypes[p.name], "the dtype")) for p in parameters]


def carry_over(
    old_plan: Mapping[str, Settings],
    old_state: Mapping[str, Any],
    plan: Mapping[str, Settings],
    params: FlatViews,
    state: FlatViews,
    former: Mapping[str, str],
    values: Arrays,
) -> StateReport:
    """Copy into `state` every old slot that still means the same."""
    kept, reset = {}, {}
    dropped = {name: settings.updater.slots for name, settings in old_plan.items()}
    for name, settings in plan.items():
        updater, old = settings.updater, former.get(name)
        usable: tuple[str, ...] = ()
        if old is not None:
            if old_plan[old].updater.state_family() == updater.state_family():
                usable = tuple(slot for slot in updater.slots if slot in old_state[old])
            if unused := tuple(slot for slot in dropped.pop(old) if slot not in usable):
                dropped[old] = unused
            # A parameter that becomes wider takes its master's values, and so loses nothing.
            if MASTER in old_state[old] and settings.frozen and params[name].itemsize == 2:
                dropped[old] = (*unused, MASTER)
            for slot in usable:
                _cast(old_state[old][slot], state[name][slot], f"slot {slot!r} of {name!r}")
        if usable:
            kept[name] = usable
        if fresh := tuple(slot for slot in updater.slots if slot not in usable):
            reset[name] = fresh
        if MASTER in state.get(name, ()):
            state[name][MASTER] = values[name]
    return StateReport(kept, reset, dropped)


def require_slots(plan: Mapping[str, Settings], params: FlatViews, state: Any) -> None:
    """Refuse loaded state that is not what the updaters work with."""
    table = params.table
    kinds = {id(settings): settings for settings in plan.values()}
    slots = {
        (key, half): layout.slots_of(settings, half)
        for key, settings in kinds.items()
        for half in (False, True)
    }
    wanted = {
        (name, slot, shape)
        for name, dtype, shape in zip(table.names, table.dtypes, table.shapes, strict=True)
        for slot in slots[id(plan[name]), dtype in layout.HALVES]
    }
    found: set[tuple[str, Any, tuple[int, ...]]]
    if isinstance(state, FlatViews | ShardedViews):
        found = set(zip(state.table.names, state.table.slots, state.table.shapes, strict=True))
    else:
        found = {(name, slot, np.shape(array)) for name in state for slot, array in state[name].items()}
    if found != wanted:
        missing, extra = (
            listing(sorted(f"{name}/{slot} {shape}" for name, slot, shape in rows)) or "nothing"
            for rows in (wanted - found, found - wanted)
        )
        raise CheckpointMismatchError(
            f"the saved state does not fit the updater: it lacks {missing}, and has no use for {extra}; "
            "an updater whose slots change needs a new version with a state migration"
        )


def laid_out(
    parameters: Sequence[Parameter], plan: Mapping[str, Settings], params: FlatViews, slots: Mapping[str, Any]
) -> FlatViews:
    """Separate slots, as a state migration leaves them, in flat buffers."""
    state = layout.allocate_state(parameters, plan, params)
    for name in slots:
        for slot, array in slots[name].items():
            state[name][slot] = array
    return state


def _cast(source: NDArray[Any], target: NDArray[Any], what: str) -> None:
    with np.errstate(over="ignore"):
        np.copyto(target, source, casting="unsafe")
    if source.dtype != target.dtype and (np.isfinite(source) & ~np.isfinite(target)).any():
        raise DataError(f"{what} holds values that are too large for {target.dtype}")
