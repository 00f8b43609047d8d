"""The columns of data frames, which go by name."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from confser.errors import DataError, listing


def column_names(data: Any) -> tuple[str, ...] | None:
    """The names of a data frame's columns, as text. Other data has none."""
    is_frame = hasattr(data, "to_numpy") and hasattr(data, "columns")
    return tuple(map(str, data.columns)) if is_frame else None


def column_order(given: Sequence[str], wanted: Sequence[str], what: str) -> list[int] | None:
    """Where each wanted column is among the given ones; None if all are in place."""
    if tuple(given) == tuple(wanted):
        return None
    have, need = Counter(given), Counter(wanted)
    problems = {"missing": need - have, "extra": have - need}
    if have == need:
        problems = {"named twice, and so cannot be reordered": have - Counter(set(given))}
    if found := [f"{problem}: {listing(list(names))}" for problem, names in problems.items() if names]:
        raise DataError(f"the columns of {what} are not those that were fitted; {'; '.join(found)}")
    places = {name: place for place, name in enumerate(given)}
    return [places[name] for name in wanted]


def by_name(data: Any, mask: Any, wanted: Sequence[str] | None, what: str) -> tuple[Any, Any]:
    """A data frame with its columns in the wanted order, and its mask to match. Other data stays as it is.

    A mask for each entry goes by name if it has the frame's names, and otherwise lies as the frame does.
    """
    given = column_names(data)
    if given is None or wanted is None:
        return data, mask
    order = mask_order = column_order(given, wanted, what)
    if (mask_names := column_names(mask)) and sorted(mask_names) == sorted(given):
        mask_order = column_order(mask_names, wanted, f"the mask of {what}")
    if mask_order and np.shape(mask) == tuple(data.shape):
        mask = np.asarray(mask)[:, mask_order]
    return (np.asarray(data)[:, order] if order else data), mask
