"""How each edited weight was made of saved ones. Whatever hangs on a weight is made in the same way."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from math import prod
from typing import Any, TypeVar

import numpy as np

from confser.checkpoint.arrays.boxed import Boxed
from confser.checkpoint.arrays.boxes import Box, Shape, whole
from confser.checkpoint.arrays.copying import load_arrays
from confser.checkpoint.arrays.sources import Array, ArraySource
from confser.checkpoint.arrays.strided import in_host
from confser.checkpoint.tree.nodes import Leaf, Node
from confser.errors import CheckpointMismatchError

T = TypeVar("T")
Parts = tuple[str, ...]
Slots = Mapping[Any, Node]
Function = Callable[[Array], Array]

MASTER = "master"
"""The slot that holds a weight's own values at a higher precision."""
# These follow from the number of steps alone.
_COUNTERS = frozenset({"step", "@steps", "mu_product", "eta", "mu"})
# These stay zero for an element that has never had a gradient.
_BEGIN_AT_ZERO = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "grad_avg", "acc_delta"}
    | {"mu", "nu", "nu_max", "trace", "acc_grads", "m", "v", "v_max", "velocity"}
)
_DIGIT = 1 << 23  # A float32 holds every whole number up to twice this.
# What the first position is shown as. At 1, new elements that are ones would pass for copies of the first.
_FIRST = 4099


class Role(Enum):
    """What a set of slots is to its weight."""

    STATE = auto()
    GRADIENT = auto()
    COPY = auto()


@dataclass(eq=False)
class Origin:
    """Of a weight that was added. With no `value`, the target keeps its own."""

    name: str
    value: "Node | None"

    @property
    def array(self) -> ArraySource:
        if not isinstance(self.value, ArraySource):
            what = "was added with no value" if self.value is None else "is no plain array"
            raise CheckpointMismatchError(f"{self.name!r} {what}, so it can only be renamed or dropped")
        return self.value

    def sources(self) -> Iterator["Saved"]:
        return iter(())

    def carry(self, slots_of: Callable[["Saved"], Slots], role: Role) -> Slots:
        """Its slots, given those of the saved weights. It has none if its state starts afresh."""
        return {"": self.value} if role is Role.COPY and self.value is not None else {}

    def agreed(self, label_of: Callable[["Saved"], T], what: str, default: T) -> T:
        """A label, such as the group, which all the weights that were joined must share."""
        labels = [(source.name, label_of(source)) for source in self.sources()]
        for name, label in labels[1:]:
            if label != labels[0][1]:
                raise CheckpointMismatchError(
                    f"{labels[0][0]!r} and {name!r} differ in {what}, so they cannot be joined"
                )
        return labels[0][1] if labels else default

    def _stuck(self, key: Any, cause: str) -> CheckpointMismatchError:
        return CheckpointMismatchError(
            f"{f'the {key!r}' if key else 'what it holds'} of {self.name!r} cannot follow the edit: {cause}. "
            "To start that state afresh, call weights.reset on the new name"
        )

    def _elementwise(self, key: Any, slot: Node, shape: Shape) -> ArraySource:
        if not isinstance(slot, ArraySource) or slot.shape != shape:
            found = f"has shape {slot.shape}" if isinstance(slot, ArraySource) else "is no array"
            raise self._stuck(key, f"it {found}, and the weight has shape {shape}")
        return slot


@dataclass(eq=False)
class Saved(Origin):
    places: list[Parts]
    """Several, if they were tied."""

    def sources(self) -> Iterator["Saved"]:
        yield self

    def carry(self, slots_of: Callable[["Saved"], Slots], role: Role) -> Slots:
        return slots_of(self)

    def find(self, by_place: Mapping[Parts, T], default: T) -> T:
        return next((by_place[place] for place in self.places if place in by_place), default)


@dataclass(eq=False)
class Joined(Origin):
    parts: Sequence[Origin]
    axis: int

    def sources(self) -> Iterator[Saved]:
        return (source for part in self.parts for source in part.sources())

    def carry(self, slots_of: Callable[[Saved], Slots], role: Role) -> Slots:
        all_slots, joined = [part.carry(slots_of, role) for part in self.parts], {}
        for key in {key: None for slots in all_slots for key in slots}:
            if lacking := [
                part.name for part, own in zip(self.parts, all_slots, strict=True) if key not in own
            ]:
                raise self._stuck(key, f"{lacking[0]!r} has none")
            first, *others = found = [slots[key] for slots in all_slots]
            if _is_counter(key, first):
                if any(_count(other) != _count(first) for other in others):
                    raise self._stuck(key, "its parts have had different numbers of steps")
                joined[key] = first
            else:
                pairs = zip(found, self.parts, strict=True)
                arrays = [self._elementwise(key, slot, part.array.shape) for slot, part in pairs]
                joined[key] = concatenated(arrays, self.axis)
        return joined


@dataclass(eq=False)
class Derived(Origin):
    source: Origin

    def sources(self) -> Iterator[Saved]:
        return self.source.sources()

    def carry(self, slots_of: Callable[[Saved], Slots], role: Role) -> Slots:
        return {
            # Each needs a counter of its own, since an optimizer adds to it in place.
            key: _own_copy(slot)
            if _is_counter(key, slot)
            else self._follow(key, self._elementwise(key, slot, self.source.array.shape), role)
            for key, slot in self.source.carry(slots_of, role).items()
        }

    def _follow(self, key: Any, slot: ArraySource, role: Role) -> ArraySource:
        raise NotImplementedError


@dataclass(eq=False)
class Part(Derived):
    box: Box

    def _follow(self, key: Any, slot: ArraySource, role: Role) -> ArraySource:
        return like(slot, slot.part(self.box))


@dataclass(eq=False)
class Rearranged(Derived):
    function: Function

    def _follow(self, key: Any, slot: ArraySource, role: Role) -> ArraySource:
        positions, is_new = self._positions
        values = np.asarray(load_arrays([slot])[0].reshape(-1)[positions])
        if is_new is not None:
            if role is Role.COPY or key == MASTER:
                values[is_new] = self.array.read(whole(values.shape))[is_new]
            elif role is Role.GRADIENT or key in _BEGIN_AT_ZERO:
                values[is_new] = 0
            else:
                raise self._stuck(key, "the weight has new elements, and it is not known how those begin")
        return like(slot, in_host(values))

    @cached_property
    def _positions(self) -> tuple[Array, Array | None]:
        """Where each element came from, and which came from nowhere.

        The function is shown the positions in place of the values. It is never run on the state: it may draw
        new rows at random, which would give an Adam negative variances.
        """
        old, new = load_arrays([self.source.array])[0].reshape(-1), self.array.read(whole(self.array.shape))
        kind = np.int32 if old.size < 1 << 30 else np.int64
        numbers, positions = np.arange(old.size, dtype=kind), np.zeros(new.shape, kind)
        is_moved = np.ones(new.shape, bool)
        for scale in (1, _DIGIT) if old.size > _DIGIT else (1,):
            digits = (numbers // scale % _DIGIT + _FIRST).astype(np.float32).reshape(self.source.array.shape)
            try:
                moved = self.function(digits)
            except Exception as error:
                raise self._stuck("", f"the function fails on float32 positions, with {error!r}") from error
            if moved.shape != new.shape:
                raise self._stuck("", "the shape that the function gives depends on the values")
            is_moved &= (moved >= _FIRST) & (moved < _FIRST + _DIGIT) & (moved == np.floor(moved))
            positions += (np.where(is_moved, moved, _FIRST).astype(kind) - _FIRST) * scale
        is_moved &= positions < old.size
        positions[~is_moved] = 0
        bits = f"u{old.itemsize}" if old.itemsize <= 8 else f"V{old.itemsize}"
        is_moved &= old.view(bits)[positions] == new.view(bits)
        if is_moved.all():
            return positions, None
        is_used = np.zeros(old.size, bool)
        is_used[positions[is_moved]] = True
        if not is_used.all():
            raise CheckpointMismatchError(
                f"the function that rearranges {self.name!r} changes its values, so their state cannot "
                "follow; use weights.change, which starts the state afresh"
            )
        return positions, ~is_moved


@dataclass(eq=False)
class Changed(Derived):
    """With no `function`, the values stay, and only the optimizer's state starts afresh."""

    function: Function | None

    def carry(self, slots_of: Callable[[Saved], Slots], role: Role) -> Slots:
        if role is Role.STATE or (role is Role.GRADIENT and self.function):
            return {}
        return super().carry(slots_of, role) if self.function else self.source.carry(slots_of, role)

    def _follow(self, key: Any, slot: ArraySource, role: Role) -> ArraySource:
        assert self.function is not None
        return like(slot, in_host(self.function(load_arrays([slot])[0])))


def _is_counter(key: Any, slot: Node) -> bool:
    return key in _COUNTERS and (isinstance(slot, Leaf) or getattr(slot, "shape", None) == ())


def _count(slot: Node) -> Any:
    return slot.read(whole(())) if isinstance(slot, ArraySource) else getattr(slot, "value", None)


def _own_copy(slot: Node) -> Node:
    return like(slot, in_host(np.array(_count(slot)))) if isinstance(slot, ArraySource) else slot


def like(model: ArraySource, array: ArraySource) -> ArraySource:
    """The array, for the library and the device of another."""
    array = copy(array)
    array.adapter, array.device = model.adapter, model.device
    return array


def concatenated(arrays: Sequence[ArraySource], axis: int) -> ArraySource:
    """Nothing is read."""
    pieces, end = [], 0
    for array in arrays:
        for box, piece in array.pieces if isinstance(array, Boxed) else [(whole(array.shape), array)]:
            if prod(box.shape):
                start = (*box.start[:axis], box.start[axis] + end, *box.start[axis + 1 :])
                pieces.append((Box(start, box.shape), piece))
        end += array.shape[axis]
    first = arrays[0]
    return like(first, Boxed(first.dtype, (*first.shape[:axis], end, *first.shape[axis + 1 :]), pieces))
