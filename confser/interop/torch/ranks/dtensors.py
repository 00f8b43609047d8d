"""Which boxes of a `DTensor` this rank holds."""

import sys
from functools import lru_cache
from itertools import accumulate, product
from math import prod
from typing import Any

import torch

from confser.checkpoint import Box
from confser.errors import CheckpointError

Runs = list[range]
"""The indices along one axis that a rank holds, in the order in which it holds them."""


def is_dtensor(value: Any) -> bool:
    # Importing its module would take a second.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, getattr(module, "DTensor", ()))


def local_of(tensor: Any) -> torch.Tensor:
    """The values that this rank holds; of a plain tensor, itself."""
    if not is_dtensor(tensor):
        return tensor  # type: ignore[no-any-return]
    with torch.no_grad():
        local = tensor.to_local()
    return local.wait() if hasattr(local, "wait") else local  # type: ignore[no-any-return]


def held_boxes(tensor: Any, local: torch.Tensor) -> tuple[tuple[Box, Box], ...]:
    """Each box that is not empty: where it lies in the whole tensor, and where in the local one."""
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return ()
    shape, boxes = _layout(tuple(tensor.shape), tensor.placements, mesh.shape, tuple(coordinate))
    if local.shape != shape and (boxes or local.numel()):
        raise CheckpointError(
            f"a DTensor of shape {tuple(tensor.shape)} with the placements {tensor.placements} should have "
            f"{shape} on this rank, but has {tuple(local.shape)}; give from_local its shape and stride"
        )
    return boxes


def is_repeated(tensor: Any, ranks: int) -> bool:
    """Whether several of so many ranks may hold the same box."""
    pairs = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    return prod(length for placement, length in pairs if hasattr(placement, "dim")) < ranks


def pending_reduction(tensor: Any) -> list[Any] | None:
    """For a tensor whose terms are yet to be reduced: its mesh's shape, and its placements."""
    if not (is_dtensor(tensor) and any(each.is_partial() for each in tensor.placements)):
        return None
    kinds = [
        each.reduce_op if each.is_partial() else getattr(each, "dim", None) for each in tensor.placements
    ]
    return [list(tensor.device_mesh.shape), kinds]


def empty_beside(
    like: Any, shape: tuple[int, ...], dtype: torch.dtype, pending: Any = None, *, is_alike: bool = True
) -> torch.Tensor:
    """On the mesh of `like`: sharded as that is if it `is_alike` in shape too, or else replicated."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    mesh, fits = like.device_mesh, is_alike and like.shape == shape
    if fits and not (pending or like.is_meta or pending_reduction(like)):
        return torch.empty_like(like, dtype=dtype, requires_grad=False)
    placements = [each if fits and not each.is_partial() else Replicate() for each in like.placements]
    for axis, kind in enumerate(pending[1] if pending and pending[0] == list(mesh.shape) else ()):
        placements[axis] = Partial(kind) if isinstance(kind, str) else placements[axis]
    coordinate = mesh.get_coordinate()
    own = (0,) if coordinate is None else _layout(shape, tuple(placements), mesh.shape, tuple(coordinate))[0]
    local = torch.empty(own, dtype=dtype, device=mesh.device_type)
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)


@lru_cache(maxsize=4096)
def _layout(
    shape: tuple[int, ...], placements: tuple[Any, ...], mesh: tuple[int, ...], coordinate: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[tuple[Box, Box], ...]]:
    """The local shape and the boxes. Each axis of the mesh divides what those before it have left."""
    axes: list[Runs] = [[range(length)] for length in shape]
    for placement, count, index in zip(placements, mesh, coordinate, strict=True):
        if hasattr(placement, "dim"):
            # A strided shard takes its chunk of each of several parts.
            parts, runs = int(getattr(placement, "split_factor", 1)), axes[placement.dim]
            axes[placement.dim] = [
                run for part in range(parts) for run in _chunk(_chunk(runs, parts, part), count, index)
            ]
        elif not (placement.is_replicate() or placement.is_partial()):
            raise CheckpointError(f"a checkpoint cannot hold a DTensor with the placement {placement}")
    placed = [list(zip(runs, accumulate(map(len, runs), initial=0), strict=False)) for runs in axes]
    boxes = []
    for corner in product(*placed):
        lengths = tuple(len(run) for run, _ in corner)
        if 0 not in lengths:
            starts = tuple(run.start for run, _ in corner), tuple(at for _, at in corner)
            boxes.append((Box(starts[0], lengths), Box(starts[1], lengths)))
    return tuple(sum(map(len, runs)) for runs in axes), tuple(boxes)


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """As `torch.chunk` cuts, so that the last may be short or empty."""
    size = -(-sum(map(len, runs)) // count)
    low, high = size * index, size * (index + 1)
    starts = accumulate(map(len, runs), initial=0)
    cut = (run[max(low - at, 0) : max(high - at, 0)] for run, at in zip(runs, starts, strict=False))
    return [run for run in cut if run]
