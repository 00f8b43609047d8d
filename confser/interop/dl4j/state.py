"""Where each parameter's slots lie in updaterState.bin."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from confser.interop.dl4j.layers import wrappers_and_core
from confser.interop.dl4j.parameters import Stored


class Place(NamedTuple):
    """The parameter's first slot begins at `start`, and each further one `stride` values later."""

    stored: Stored
    start: int
    stride: int


def state_length(parameters: Sequence[Stored]) -> int:
    return sum(stored.block.size * len(stored.slots or ()) for stored in parameters)


def places_by_parameter(parameters: Sequence[Stored], layer_order: Sequence[str]) -> Iterator[Place]:
    """Up to 0.8.0 each parameter has its slots side by side."""
    ranks = {name: rank for rank, name in enumerate(layer_order)}
    start = 0
    for stored in sorted(parameters, key=lambda stored: ranks[stored.entry.name]):
        yield Place(stored, start, stored.block.size)
        start += state_length([stored])


def places_in_blocks(parameters: Sequence[Stored]) -> Iterator[Place]:
    """From 0.9.0 neighbours with equal updaters form a block, which stores each slot whole."""
    start = first = 0
    for _, members in groupby(_as_walked(parameters), lambda stored: stored.state_group):
        block = list(members)
        size = sum(stored.block.size for stored in block)
        for stored in block:
            if first <= stored.offset <= first + size - stored.block.size:
                yield Place(stored, start + stored.offset - first, size)
            elif stored.slots:
                stored.entry.java.caveat(
                    "DL4J mixed the updater state of bias and weights, so it starts afresh"
                )
        start, first = start + state_length(block), first + size


def _as_walked(parameters: Sequence[Stored]) -> Iterator[Stored]:
    """Two kinds of layer store their bias first, but DL4J meets it last when it forms blocks."""
    for _, members in groupby(parameters, lambda stored: stored.entry.name):
        own = list(members)
        if wrappers_and_core(own[0].entry.java)[1].name.startswith(("Depthwise", "Separable")):
            own.sort(key=lambda stored: stored.block.kind == "bias")
        yield from own
