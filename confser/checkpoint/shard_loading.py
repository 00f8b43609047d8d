"""Loading on one rank of several: its own values, and only its ranges of sharded buffers."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from confser.checkpoint.memory import Array, Placement
from confser.checkpoint.nodes import Node, children_of, join, place, unwrap, walk
from confser.checkpoint.ranks import Ranks
from confser.checkpoint.reader import Reader
from confser.checkpoint.selection import Selection, select
from confser.checkpoint.sharded_views import ShardedViews
from confser.errors import CheckpointError, CheckpointMismatchError


def tree_for(reader: Reader, only: str | Iterable[str] | None, ranks: Ranks, rank: int | None) -> Node:
    """The selected part of the tree with the values of `rank`, or else of this process's place in `ranks`."""
    manifest, saved = reader.manifest, reader.manifest.ranks
    if saved and rank is not None and rank not in range(saved):
        raise CheckpointError(f"{reader.name} has the values of ranks 0 to {saved - 1}, not of {rank!r}")
    fits = rank is not None or ranks.size == saved
    root = manifest.seen_by(ranks.rank if rank is None else rank) if saved and fits else manifest.root
    if only is not None:
        root = select(root, only)
    if saved and not fits and (own := [path for path, node in walk(root, slices=False) if node.own]):
        outermost = [path for path in own if path.rpartition("/")[0] not in own] or own[:1]
        raise CheckpointMismatchError(
            f"{reader.name} was saved by {saved} ranks, but is read by {ranks.size}, and each had its own "
            f"{', '.join(map(place, outermost[:12]))}. Leave those out with only=, or pass rank=0 to take "
            "that rank's; either way the run will not repeat"
        )
    return root


def ranges_to_fill(
    saved: Node, target: ShardedViews, path: str, selection: Selection, problems: list[tuple[str, str]]
) -> Iterator[tuple[str, Placement | Array, Array]]:
    """Match slices by name, and give what each range that the target holds is filled from."""
    theirs = dict(_slices(saved, path))
    for name, slot, key, offset, shape, order in target.rows():
        where = join(path, name) if slot is None else join(join(path, name), slot)
        if where not in theirs:
            if saved.kind != "part" or selection.matches(where):
                problems.append((where, "missing from the checkpoint"))
            continue
        node = theirs.pop(where)
        flat = _flat(node.value, np.dtype(key), shape, order) if node.kind == "array" else None
        if flat is None:
            problems.append((where, f"the checkpoint does not have {key} of shape {shape} in {order} order"))
            continue
        for start, values in target.pieces_of(key, offset, shape):
            if isinstance(flat, Placement):
                yield where, flat.slice(start, values.shape, "C"), values
            else:
                yield where, flat[start : start + len(values)], values
    problems += [(where, "missing from the target") for where in theirs]


def _slices(node: Node, path: str) -> Iterator[tuple[str, Node]]:
    if unwrap(node).kind in ("views", "dict", "part"):
        for key, child in children_of(node).items():
            yield from _slices(child, join(path, key))
    else:
        yield path, unwrap(node)


def _flat(stored: Any, dtype: np.dtype[Any], shape: tuple[int, ...], order: str) -> Placement | Array | None:
    if (stored.dtype, stored.shape) != (dtype, shape):
        return None
    if not isinstance(stored, Placement):
        return np.asarray(stored.ravel(order))
    flat = stored._replace(shape=(stored.nbytes // dtype.itemsize,), strides=None)
    return flat if flat.slice(0, shape, order) == stored else None
