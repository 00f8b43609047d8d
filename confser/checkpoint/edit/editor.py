"""What a weights migration or an `edit=` function is given."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from itertools import accumulate
from numbers import Number
from types import CellType, FunctionType
from typing import Any

import numpy as np

from confser.checkpoint.arrays.boxes import Box
from confser.checkpoint.arrays.copying import load_arrays
from confser.checkpoint.arrays.sources import Array, ArraySource
from confser.checkpoint.arrays.strided import in_host
from confser.checkpoint.edit.origins import (
    Changed,
    Function,
    Joined,
    Origin,
    Part,
    Rearranged,
    concatenated,
    like,
)
from confser.checkpoint.edit.places import Place, Weight, parts_of
from confser.checkpoint.edit.versions import versions_of
from confser.checkpoint.tree.adapters import adapter_named
from confser.checkpoint.tree.describing import describe
from confser.checkpoint.tree.nodes import arrays_in, unwrap
from confser.errors import CheckpointMismatchError


@dataclass
class Editing:
    """What the editors of one model share."""

    separator: str
    arrays: str | None = None
    """The adapter for the arrays that functions get, where a saved one names none."""
    has_only_weights: bool = False
    """If so, a name that is not there may be that of an attribute, or of a submodule with no weights."""
    made: dict[Any, list[Weight]] = field(default_factory=dict)
    """The results of joins and splits. A module in two places is edited in both, and stays one."""


class Weights:
    """The saved weights of one module, which a weights migration or an `edit=` function edits.

    A name is relative to the module, such as `"fc.weight"`. That of a submodule, such as `"fc"`, stands for
    all that lies in it, and `""` for everything. Iterating gives the names of the weights, and
    `weights[name]` reads a copy of one.

    Each edit takes along what hangs on a weight: optimizer state and groups, `requires_grad`, modes, ties and
    pending gradients. If a name is not there, or some state cannot follow, the restore raises a
    `CheckpointMismatchError` and changes nothing.

    Examples:
        >>> old = {"q": np.array([1, 2]), "k": np.array([3, 4]), "unused": np.ones(1)}
        >>> def edit(weights):
        ...     weights.join(["q", "k"], "qk")
        ...     weights.drop("unused")
        ...     weights.add("gain")
        >>> state = {"model": {"qk": np.zeros(4, int), "gain": np.ones(1)}}
        >>> cs.restore({"model": old}, state, edit={"model": edit})
        >>> state["model"]
        {'qk': array([1, 2, 3, 4]), 'gain': array([1.])}
    """

    def __init__(self, top: Place, editing: Editing, name: str = "") -> None:
        self._top, self._editing, self._name = top, editing, name

    def __iter__(self) -> Iterator[str]:
        return iter([name for name, _ in self._top.origins()])

    def __contains__(self, name: str) -> bool:
        return self._top.find(parts_of(name)) is not None

    def __getitem__(self, name: str) -> Any:
        array = self._weight(name).origin.array
        return self._for_function(array, load_arrays([array])[0])

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape of a weight, which is not read."""
        return self._weight(name).origin.array.shape

    def rename(self, old: str, new: str) -> None:
        """Move a weight, a submodule or an attribute. `rename("", "backbone")` moves everything down.

        Args:
            old: Its saved name.
            new: Its name now, which no other weight may have.
        """
        if not self._is_unknown(old):
            self._put(new, self._take(old))

    def drop(self, name: str) -> None:
        """Forget a weight, a submodule or an attribute."""
        if not self._is_unknown(name):
            self._take(name)

    def add(self, name: str, value: Any = None) -> None:
        """Declare a new weight or submodule, whose optimizer state starts afresh.

        Args:
            name: It must not be there yet. To replace a weight, drop it first.
            value: An array for a weight. By default the target keeps the values that it has.
        """
        found = self._top.find(parts_of(name))
        if found and (found.is_kept or any(found.origins())):
            raise CheckpointMismatchError(f"{name!r} is there already; to replace it, drop it first")
        if found:
            self._take(name)  # Such as an attribute that was None.
        weight = None
        if value is not None:
            node = describe(value)
            if len(arrays := arrays_in(node)) != 1 or unwrap(node) is not arrays[0]:
                raise CheckpointMismatchError(f"the value of {name!r} is no array but {type(value).__name__}")
            weight = Weight(Origin(self._full(name), like(arrays[0], in_host(load_arrays(arrays)[0]))))
        self._put(name, Place(weight=weight, is_new=True, is_kept=weight is None))

    def join(self, names: Sequence[str], into: str, *, axis: int | None = None) -> None:
        """Concatenate weights, or the like-named weights of submodules.

        Args:
            names: The parts, in order. They must agree in optimizer group, step count and `requires_grad`.
            into: The name of the result.
            axis: By default that of a linear layer's outputs, which is the first in torch and the last
                elsewhere.
        """
        if isinstance(names, str) or not names or len(set(names)) < len(names):
            raise CheckpointMismatchError(f"join takes a list of different names, not {names!r}")
        groups = [dict(self._places(name)) for name in names]
        for name, group in zip(names, groups, strict=True):
            if group.keys() != groups[0].keys():
                raise CheckpointMismatchError(
                    f"{names[0]!r} has {list(groups[0])} and {name!r} has {list(group)}; join each by name"
                )
        taken = [self._take(name) for name in names]
        for inner in groups[0]:
            parts = [_weight_in(group[inner]).origin for group in groups]
            joined = self._joined(self._within(into, inner), parts, axis)
            _replace_weight(taken[0], inner, joined)
        self._put(into, taken[0])

    def split(
        self, name: str, into: Sequence[str], *, axis: int | None = None, sizes: Sequence[int] | None = None
    ) -> None:
        """Cut a weight, or each weight of a submodule, into parts.

        Args:
            name: What to cut.
            into: The names of the parts, in order.
            axis: By default as for `join`.
            sizes: The lengths of the parts along that axis. By default they are equal.
        """
        if isinstance(into, str) or not into or len(set(into)) < len(into):
            raise CheckpointMismatchError(f"split takes a list of different names, not {into!r}")
        places = dict(self._places(name))
        cut = {
            inner: self._cut(
                _weight_in(place).origin, [self._within(new, inner) for new in into], axis, sizes
            )
            for inner, place in places.items()
        }
        taken = self._take(name)
        for number, new in enumerate(into):
            copy = taken.copy({})
            for inner, parts in cut.items():
                _replace_weight(copy, inner, parts[number])
            self._put(new, copy)

    def rearrange(self, name: str, function: Callable[[Any], Any]) -> None:
        """Move a weight's elements about. Their optimizer state moves with them.

        Args:
            name: One weight.
            function: Takes the array and returns the new one, as `lambda w: w.T` does. It may leave elements
                out or add some, such as rows for a larger vocabulary. It is also called with float32
                positions, to see where the elements go, so it must not depend on the values.
        """
        self._weight(name)
        for inner, weight, run in self._applying(name, function):
            old = weight.origin.array
            values = run(load_arrays([old])[0]).astype(old.dtype, copy=False)
            weight.origin = Rearranged(inner, like(old, in_host(values)), weight.origin, run)

    def change(self, name: str, function: Callable[[Any], Any]) -> None:
        """Give a weight other values or another dtype. Its optimizer state starts afresh, with a warning.

        Args:
            name: One weight.
            function: Takes the array and returns the new one.
        """
        self._weight(name)
        for inner, weight, run in self._applying(name, function):
            old = weight.origin.array
            weight.origin = Changed(inner, like(old, in_host(run(load_arrays([old])[0]))), weight.origin, run)

    def reset(self, name: str) -> None:
        """Keep the values of a weight or a submodule, and restart its optimizer state, with a warning."""
        for inner, place in self._places(name):
            weight = _weight_in(place)
            weight.origin = Changed(self._within(name, inner), weight.origin.value, weight.origin, None)

    def set_version(self, name: str, cls: type, version: int) -> None:
        """Say that a submodule now holds the weights of another versioned class.

        Args:
            name: The submodule.
            cls: Its new class.
            version: The version of that class whose weights it has. That class's migrations go on from there.
        """
        if not versions_of(cls):
            raise CheckpointMismatchError(f"{cls!r} is not a versioned class")
        *bases, own = versions_of(cls)
        self._place(name).record = {base.tag: base.version for base in bases} | {own.tag: version}

    def _full(self, name: str) -> str:
        return self._editing.separator.join(filter(None, (self._name, name)))

    def _within(self, name: str, inner: str) -> str:
        return self._full(self._editing.separator.join(filter(None, (name, inner))))

    def _is_unknown(self, name: str) -> bool:
        """Whether it may be there, although the checkpoint does not show it."""
        parts = parts_of(name)
        holders = (self._top.find(parts[:length]) for length in range(len(parts)))
        return name not in self and (
            self._editing.has_only_weights or any(holder and holder.is_kept for holder in holders)
        )

    def _place(self, name: str) -> Place:
        if not isinstance(name, str):
            raise CheckpointMismatchError(f"a name is text, such as 'fc.weight', not {name!r}")
        if (place := self._top.find(parts_of(name))) is None:
            close = get_close_matches(name, [known for known, _ in self._top.walk()], 1)
            hint = f"; did you mean {close[0]!r}?" if close else f", only {list(self._top.children)[:20]}"
            raise CheckpointMismatchError(f"there is no {name!r}{hint}")
        return place

    def _places(self, name: str) -> list[tuple[str, Place]]:
        """Those of the weights under a name."""
        found = [pair for pair in self._place(name).walk() if pair[1].weight or pair[1].is_kept]
        if not found or any(place.is_kept for _, place in found):
            raise CheckpointMismatchError(f"{name!r} has no saved weights, or some that were added since")
        return found

    def _weight(self, name: str) -> Weight:
        places = self._places(name)
        if places[0][0]:
            example = self._editing.separator.join(filter(None, (name, places[0][0])))
            raise CheckpointMismatchError(f"{name!r} is a submodule; name one weight, such as {example!r}")
        return _weight_in(places[0][1])

    def _take(self, name: str) -> Place:
        place, parts = self._place(name), parts_of(name)
        if not parts:
            taken = replace(place)
            place.children, place.record = {}, {}
            return taken
        del self._place(".".join(parts[:-1])).children[parts[-1]]
        return place

    def _put(self, name: str, place: Place) -> None:
        self._top.make(name, self._editing.separator).take_over(place, name)

    def _axis(self, origin: Origin, axis: int | None) -> int:
        shape = origin.array.shape
        if axis is None:
            axis = 0 if (origin.array.adapter or self._editing.arrays) == "torch.Tensor" else -1
        if axis not in range(-len(shape), len(shape)):
            raise CheckpointMismatchError(
                f"{origin.name!r} has shape {shape}, and so no axis {axis}; -1 is the last of every weight"
            )
        return axis % len(shape)

    def _joined(self, name: str, parts: list[Origin], axis: int | None) -> Weight:
        arrays, axis = [part.array for part in parts], self._axis(parts[0], axis)
        if (
            len({(each.dtype, len(each.shape), each.shape[:axis], each.shape[axis + 1 :]) for each in arrays})
            > 1
        ):
            listed = ", ".join(f"{part.name!r} ({part.array.dtype}, {part.array.shape})" for part in parts)
            raise CheckpointMismatchError(f"{listed} cannot be joined along axis {axis}")
        new = Weight(Joined(name, concatenated(arrays, axis), parts, axis))
        return self._editing.made.setdefault((*parts, axis), [new])[0]

    def _cut(
        self, origin: Origin, names: list[str], axis: int | None, sizes: Sequence[int] | None
    ) -> list[Weight]:
        array, axis = origin.array, self._axis(origin, axis)
        lengths = [array.shape[axis] // len(names)] * len(names) if sizes is None else list(sizes)
        if len(lengths) != len(names) or sum(lengths) != array.shape[axis] or min(lengths) < 0:
            raise CheckpointMismatchError(
                f"{origin.name!r} has shape {array.shape}, which cannot be cut along axis {axis} into "
                f"{len(names)} parts of {'equal length' if sizes is None else f'the lengths {lengths}'}"
            )
        weights = []
        for name, start, length in zip(names, accumulate(lengths, initial=0), lengths, strict=False):
            corner = tuple(start if at == axis else 0 for at in range(len(array.shape)))
            box = Box(corner, (*array.shape[:axis], length, *array.shape[axis + 1 :]))
            weights.append(Weight(Part(name, like(array, array.part(box)), origin, box)))
        return self._editing.made.setdefault((origin, axis, *lengths), weights)

    def _applying(self, name: str, function: Callable[[Any], Any]) -> Iterator[tuple[str, Weight, Function]]:
        """Nothing if the weight has had this function already, under a name that it is tied to."""
        # Each run of a migration makes its lambdas and partials anew, at other addresses.
        code = getattr(function, "__code__", None) or re.sub(r" at 0x\w+", "", repr(function))
        place, function = self._place(name), _as_it_is_now(function)
        weight = _weight_in(place)
        numbers = _numbers_in(function)
        unseen = weight.functions[place.functions_seen :]
        earlier_code, earlier_numbers = unseen[0] if unseen else (None, None)
        if earlier_code == code:
            if earlier_numbers != numbers:
                raise CheckpointMismatchError(
                    f"{name!r} is tied to a weight that has had this function with {earlier_numbers}, so "
                    f"it cannot have it with {numbers}; edit it under one of its names"
                )
            place.functions_seen += 1
            return
        weight.functions.append((code, numbers))
        place.functions_seen = len(weight.functions)
        array = weight.origin.array

        def run(values: Array) -> Array:
            result = arrays_in(describe(function(self._for_function(array, values))))
            if len(result) != 1:
                raise CheckpointMismatchError(f"the function for {name!r} must return an array")
            return np.asarray(load_arrays(result)[0], order="C")

        yield self._full(name), weight, run

    def _for_function(self, array: ArraySource, values: Array) -> Any:
        adapter = adapter_named(array.adapter or self._editing.arrays or "")
        return adapter.build(values) if adapter else values


def _as_it_is_now(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """It runs again later, for what follows the weight. By then a loop has moved its variables on."""
    if not isinstance(function, FunctionType) or not function.__closure__:
        return function
    cells = tuple(CellType() for _ in function.__closure__)
    for new, old in zip(cells, function.__closure__, strict=True):
        with suppress(ValueError):  # It has no value yet.
            new.cell_contents = old.cell_contents
    fixed = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    fixed.__kwdefaults__ = function.__kwdefaults__
    return fixed


def _numbers_in(function: Callable[[Any], Any]) -> str:
    """Those that it has taken from the code around it."""
    values = list(getattr(function, "__defaults__", None) or ())
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):
            values.append(cell.cell_contents)
    return repr([value for value in values if isinstance(value, Number)])


def _weight_in(place: Place) -> Weight:
    assert place.weight is not None
    return place.weight


def _replace_weight(top: Place, name: str, weight: Weight) -> None:
    place = top.make(name, "")
    place.weight, place.functions_seen = weight, 0
