"""Decides what a save will write, before any file is touched."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from confser.checkpoint.header import DIGEST_BYTES, EXTENT, count_chunks
from confser.checkpoint.manifest import Encoder
from confser.checkpoint.memory import Array, Placement, in_memory_order, share
from confser.checkpoint.nodes import Node
from confser.checkpoint.shards import Shards
from confser.errors import CheckpointError

_SMALL_VARYING_BYTES = 1 << 20
_LEAST_ROOM = 4096


class Layout(NamedTuple):
    """All that the HDF5 structure depends on. It stays equal from one save of a run to the next.

    Small varying arrays are no part of it. They share one dataset, and the other blocks are numbered
    without them.
    """

    index_room: int
    varying_room: int
    blocks: tuple[tuple[np.dtype[Any], int], ...]
    arrays: tuple[tuple[str, Placement], ...]
    views: tuple[tuple[str, bytes, tuple[tuple[str, Placement], ...]], ...]


@dataclass(frozen=True)
class Content:
    """A tree that is ready to be written. The blocks are the caller's own arrays, to be read in C order."""

    manifest: bytes
    blocks: list[Array]
    layout: Layout
    layout_numbers: dict[int, int]
    """Each block's number in the layout, unless it is a small varying one."""


def lay_out(
    root: Node,
    metrics: Mapping[str, Any] | None,
    shards: Shards | None = None,
    varying: Sequence[bool] | None = None,
) -> Content:
    """A placement in the tree refers to a block of the `shards`. `varying` overrules the nodes' marks."""
    encoder = Encoder(root)
    here = {index: array for index, array in enumerate(encoder.arrays) if not isinstance(array, Placement)}
    arrays = list(here.values())
    owners, found = share(arrays)
    blocks = [in_memory_order(arrays[owner]) for owner in owners]
    placements = dict(zip(here, found, strict=True))
    listed = [
        array._replace(block=len(blocks) + array.block) if isinstance(array, Placement) else placements[index]
        for index, array in enumerate(encoder.arrays)
    ]
    manifest = encoder.manifest(listed, check_metrics({} if metrics is None else metrics), shards)

    varying = varying or encoder.varying
    steady = {at.block for index, at in placements.items() if not varying[index]}
    named = [n for n, block in enumerate(blocks) if n in steady or block.nbytes > _SMALL_VARYING_BYTES]
    numbers = {block: number for number, block in enumerate(named)}
    renumbered = {
        i: Placement(numbers[at.block], *at[1:]) for i, at in placements.items() if at.block in numbers
    }
    chunks = sum(count_chunks(block.nbytes) for block in blocks)
    varying_bytes = sum(block.nbytes for n, block in enumerate(blocks) if n not in numbers)
    layout = Layout(
        index_room=_room_for(len(manifest) + len(blocks) * EXTENT.size + chunks * DIGEST_BYTES),
        varying_room=_room_for(varying_bytes) if varying_bytes else 0,
        blocks=tuple((blocks[n].dtype, blocks[n].size) for n in named),
        arrays=tuple(
            (path, renumbered[index]) for path, index in encoder.named_arrays if index in renumbered
        ),
        views=tuple(
            (path, table, tuple((name, renumbered[index]) for name, index in indices.items()))
            for path, table, indices in encoder.named_views
            if all(index in renumbered for index in indices.values())
        ),
    )
    return Content(manifest, blocks, layout, numbers)


def _room_for(size: int) -> int:
    """Rounded up by at most half, so that growth seldom changes the layout."""
    step = max(_LEAST_ROOM, 1 << max(size.bit_length() - 2, 0))
    return size + -size % step


def check_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    if not isinstance(metrics, Mapping):
        raise CheckpointError(f"metrics are named numbers, such as {{'loss': 0.1}}, not {metrics!r}")
    checked = {}
    for name, value in metrics.items():
        try:
            if not isinstance(name, str) or isinstance(value, str | bytes):
                raise TypeError
            # `float` of a tensor that needs a gradient warns.
            checked[name] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            raise CheckpointError(f"a metric is a name and one number, but {name!r} is {value!r}") from None
    return checked
