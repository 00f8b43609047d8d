"""Several ranks save one checkpoint: each writes its shard, and then rank 0 the main file that names them."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from confser.checkpoint.atomic import sync_folder
from confser.checkpoint.header import digest
from confser.checkpoint.layout import lay_out
from confser.checkpoint.manifest import rank_key
from confser.checkpoint.memory import Placement, gather
from confser.checkpoint.nodes import Node, Survey, describe, map_arrays, walk
from confser.checkpoint.packing import pack
from confser.checkpoint.ranks import Ranks, current_ranks
from confser.checkpoint.reader import File, open_reader
from confser.checkpoint.shards import Run, Shards, clear_shards, shard_path
from confser.checkpoint.transfer import BATCH_BYTES
from confser.checkpoint.writing import cannot_save, write_path
from confser.errors import CheckpointError

_DOING = "saving"


def describe_for(file: File, tree: Any, ranks: Ranks | None) -> tuple[Node, Ranks | None]:
    """The tree's nodes, and the ranks that save it together, or None if this process does so alone."""
    if isinstance(file, str) and not os.path.basename(file):
        raise CheckpointError(
            f"save needs a file's name, not {file!r}; confser.Checkpoints saves into a folder"
        )
    survey = Survey()
    root = describe(tree, survey)
    if ranks is None:
        current = current_ranks()
        ranks = survey.ranks or (current if current.private & survey.adapters else None)
    if ranks is not None and ranks.size > 1:
        own_path = os.fsencode(os.path.realpath(file)) if isinstance(file, str | os.PathLike) else None
        paths = [path for path in ranks.share(_DOING, own_path) if path is not None]
        if len(paths) == ranks.size and len(set(paths)) == 1:
            return root, ranks
        if len(set(paths)) < len(paths):
            shown = sorted(map(os.fsdecode, set(paths)))
            raise CheckpointError(f"the ranks must save to one path, or each to its own, not to {shown}")
    return describe(tree) if survey.ranks else root, None


def save_together(
    path: Path,
    root: Node,
    metrics: Mapping[str, float] | None,
    ranks: Ranks,
    committing: AbstractContextManager[None] | None = None,
) -> None:
    """Rank 0 is within `committing` from before the first shard is written until the main file is durable."""
    own = _own_nodes(root, ranks)
    sharded = list(dict.fromkeys(node for _, node in walk(root, slices=False) if node.kind == "sharded"))
    with ExitStack() as stack:

        def begin() -> None:
            if ranks.rank == 0:
                stack.enter_context(committing or nullcontext())

        def commit() -> None:
            if ranks.rank == 0:
                with stack:
                    _write_main(path, root, metrics, own, sharded, digests)

        ranks.together(_DOING, begin)
        digests = ranks.together(_DOING, lambda: _write_shard(path, ranks.rank, own, sharded))
        ranks.together(_DOING, commit)


def _own_nodes(root: Node, ranks: Ranks) -> list[Node]:
    """The outermost nodes that are not the same on every rank. All ranks find them in the same places."""
    marks = list(_marks(root, "/", ranks.private, set()))
    everyones = ranks.share(_DOING, {place: mark for place, mark, _ in marks})
    own, within = [], None
    for place, mark, node in marks:
        if within and place.startswith(within):
            continue
        if mark is None or any(theirs.get(place) != mark for theirs in everyones):
            own.append(node)
            within = place
    differing = any(each.kind == "sharded" for node in own for _, each in walk(node, slices=False))
    if any(ranks.share(_DOING, differing)):
        raise CheckpointError("the ranks' trees must have the same keys and configs around sharded state")
    return own


def _marks(
    node: Node, place: str, private: frozenset[str], seen: set[Node]
) -> Iterator[tuple[str, bytes | None, Node]]:
    """A digest of each node without its children, parents first; None for one that is private."""
    if node in seen:
        return
    seen.add(node)
    if node.kind == "adapted" and node.value[0] in private:
        yield place, None, node
        return
    yield place, digest(_content(node)), node
    if not (node.kind == "object" and node.source.replicated):
        children = [node.value[1]] if node.kind == "adapted" else node.children.values()
        for index, child in enumerate(children):
            yield from _marks(child, f"{place}{index}/", private, seen)


def _content(node: Node) -> Iterator[Any]:
    kind, value, arrays = node.kind, node.value, []
    if kind in ("array", "scalar", "complex"):
        value, arrays = None, [np.asarray(node.value)]
    elif kind == "views":
        value, arrays = value[0].packed, value[1].values()
    elif kind == "sharded":
        value = value.table.packed
    elif kind == "adapted":
        value = value[0]
    yield pack([kind, value, list(node.children), [(array.dtype.name, array.shape) for array in arrays]])
    for array in arrays:
        for start in range(0, array.nbytes, BATCH_BYTES):
            yield gather(array, start, min(start + BATCH_BYTES, array.nbytes))


def _write_shard(main: Path, rank: int, own: Sequence[Node], sharded: Sequence[Node]) -> bytes:
    """Rank 0's own values go into the main file, which is then enough to load a replicated model."""
    ranges = {
        (number, key, start): Node("array", array)
        for number, node in enumerate(sharded)
        for key, start, array in node.value.own()
    }
    parts = {
        "ranges": Node("dict", None, ranges),
        "own": Node("list", None, dict(enumerate(own if rank else ()))),
    }
    unnamed = shard_path(main, rank, None)
    identity = write_path(unnamed, lay_out(Node("dict", None, parts), None))
    try:
        os.replace(unnamed, shard_path(main, rank, identity))
        sync_folder(unnamed.parent)
    except OSError as error:
        raise cannot_save(main, error) from error
    return identity


def _write_main(
    main: Path,
    root: Node,
    metrics: Mapping[str, float] | None,
    own: Sequence[Node],
    sharded: Sequence[Node],
    digests: Sequence[bytes],
) -> None:
    paths = [shard_path(main, rank, identity) for rank, identity in enumerate(digests)]
    blocks: list[tuple[Run, ...]] = []
    ranges: dict[tuple[int, str], list[tuple[int, Run]]] = defaultdict(list)
    values = [[replace(node)] for node in own]
    for rank, path in enumerate(paths):
        if not path.is_file():
            raise CheckpointError(f"rank 0 cannot see {path}; all ranks must save to one file system")
        with open_reader(path) as reader:
            parts = reader.manifest.root.children
        for (number, key, start), node in parts["ranges"].children.items():
            at = node.value
            ranges[number, key].append((start, Run(rank, at.block, at.offset, at.nbytes)))
        _refer_to_shard(parts["own"], rank, reader.block_sizes, blocks)
        for index, node in parts["own"].children.items():
            values[index].append(node)

    for node, each in zip(own, values, strict=True):
        node.kind, node.value = "ranks", None
        node.children = {rank_key(rank): child for rank, child in enumerate(each)}
    for number, node in enumerate(sharded):
        table, buffers = node.value.table, {}
        for key, length in sorted(table.lengths.items()):
            buffers[key] = Placement(len(blocks), 0, np.dtype(key), (length,), None)
            blocks.append(_end_to_end(ranges[number, key], buffers[key]))
        node.kind, node.value = "views", (table, buffers)
    write_path(main, lay_out(root, metrics, Shards(tuple(digests), tuple(blocks), ())))
    clear_shards(main, keep=paths)


def _refer_to_shard(root: Node, rank: int, sizes: Sequence[int], blocks: list[tuple[Run, ...]]) -> None:
    """Renumber the blocks of a shard's nodes, so that they can stand in the main file."""
    numbers: dict[int, int] = {}

    def moved(at: Placement) -> Placement:
        if at.block not in numbers:
            numbers[at.block] = len(blocks)
            blocks.append((Run(rank, at.block, 0, sizes[at.block]),))
        return at._replace(block=numbers[at.block])

    map_arrays(root, moved)


def _end_to_end(ranges: list[tuple[int, Run]], buffer: Placement) -> tuple[Run, ...]:
    ranges.sort()
    starts = [start * buffer.dtype.itemsize for start, _ in ranges]
    if [*starts, buffer.nbytes] != list(accumulate((run.size for _, run in ranges), initial=0)):
        raise CheckpointError("the ranks' own ranges overlap, or leave a part of a sharded buffer out")
    return tuple(run for _, run in ranges)
