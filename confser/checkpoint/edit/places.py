"""A model's names as a tree, so that a submodule moves with all that lies in it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from confser.checkpoint.edit.origins import Origin, Parts
from confser.errors import CheckpointMismatchError

_SEPARATOR = re.compile(r"([./])")


def parts_of(name: str) -> Parts:
    """Dots and slashes both separate the parts of a name."""
    return tuple(name.replace("/", ".").split(".")) if name else ()


def is_within(parts: Parts, start: Parts) -> bool:
    return parts[: len(start)] == start


def common_length(a: Parts, b: Parts) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


@dataclass(eq=False)
class Weight:
    """Tied names have the same one."""

    origin: Origin
    functions: list[Any] = field(default_factory=list)
    """Those that have been applied to it, under any of its names."""


@dataclass(eq=False)
class Place:
    """A submodule, a weight or an attribute."""

    separator: str = ""
    """What stands before its own part of the name."""
    former: Parts | None = None
    """Where it was in the checkpoint."""
    weight: Weight | None = None
    functions_seen: int = 0
    record: dict[str, int] = field(default_factory=dict)
    """The versions of its classes."""
    is_new: bool = False
    """Whether it was added."""
    is_kept: bool = False
    """Whether it was added with no values, so that it is not known what lies in it."""
    children: dict[str, "Place"] = field(default_factory=dict)

    def find(self, parts: Parts) -> "Place | None":
        place = self
        for part in parts:
            if part not in place.children:
                return None
            place = place.children[part]
        return place

    def make(self, name: str, separator: str) -> "Place":
        """The place of that name, which is made if need be."""
        place, texts = self, [separator, *_SEPARATOR.split(name)] if name else []
        for before, part in zip(texts[::2], texts[1::2], strict=True):
            if part not in place.children:
                place.children[part] = Place(before)
            place = place.children[part]
        return place

    def make_saved(self, name: str, separator: str) -> "Place":
        made, place = self.make(name, separator), self
        for part in parts_of(name):
            assert place.former is not None
            place.children[part].former = (*place.former, part)
            place = place.children[part]
        return made

    def walk(self, name: str = "") -> Iterator[tuple[str, "Place"]]:
        """Itself and all that lies in it, parents first."""
        yield name, self
        for part, child in self.children.items():
            yield from child.walk(f"{name}{child.separator}{part}" if name else part)

    def origins(self) -> Iterator[tuple[str, Origin]]:
        return ((name, place.weight.origin) for name, place in self.walk() if place.weight)

    def take_over(self, other: "Place", name: str) -> None:
        """Become the other, and keep what lies in both."""
        if (self.weight and (other.weight or other.children)) or (other.weight and self.children):
            raise CheckpointMismatchError(f"{name!r} is taken already; drop or rename that first")
        if self.former is None or other.weight:
            self.former = other.former
        if other.weight:
            self.weight, self.functions_seen = other.weight, other.functions_seen
        self.is_new, self.is_kept = self.is_new or other.is_new, self.is_kept or other.is_kept
        self.record = other.record | self.record
        for part, child in other.children.items():
            own = self.children.setdefault(part, Place(child.separator))
            own.take_over(child, f"{name}{child.separator}{part}" if name else part)

    def copy(self, weights: dict[Weight, Weight]) -> "Place":
        """`weights` has the copy of each, and gains those that are made."""
        if self.weight and self.weight not in weights:
            weights[self.weight] = Weight(self.weight.origin, list(self.weight.functions))
        children = {part: child.copy(weights) for part, child in self.children.items()}
        weight = self.weight and weights[self.weight]
        return replace(self, weight=weight, record=dict(self.record), children=children)
