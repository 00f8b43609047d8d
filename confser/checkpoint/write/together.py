"""Several ranks save one checkpoint: each writes its shard, and then rank 0 the main file that names them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np

from confser.checkpoint.arrays.boxed import Boxed, Piece
from confser.checkpoint.arrays.boxes import Box, cover_exactly
from confser.checkpoint.arrays.copying import read_bytes
from confser.checkpoint.arrays.memory import THREADED_BYTES
from confser.checkpoint.arrays.ranks import Ranks
from confser.checkpoint.arrays.sources import ArraySource
from confser.checkpoint.format.header import digest
from confser.checkpoint.format.layout import lay_out
from confser.checkpoint.format.manifest import SHARDS_SUFFIX, shard_name
from confser.checkpoint.read.reader import Reader
from confser.checkpoint.storage.locating import Location, saving_to
from confser.checkpoint.storage.packing import pack
from confser.checkpoint.storage.store import FolderStore
from confser.checkpoint.tree.describing import Description
from confser.checkpoint.tree.nodes import (
    Adapted,
    Branch,
    DictNode,
    Flat,
    Leaf,
    ListNode,
    Node,
    ObjectNode,
    PerRank,
    Values,
    arrays_in,
    children_of,
    rank_key,
    rebuilt,
)
from confser.checkpoint.write.admission import Admit, Guard, write_if_admitted
from confser.checkpoint.write.writing import write_file
from confser.dtypes import dtype_name
from confser.errors import CheckpointError

SAVING = "saving"

_SHARD = re.compile(r"rank-[0-9]+-([0-9a-f]{32}|new)\.h5")


def save_together(main: Location, description: Description, guard: Guard, ranks: Ranks) -> None:
    assert isinstance(main.store, FolderStore)
    folder = main.store.beside(main.name, SHARDS_SUFFIX)
    own = _own_nodes(description, ranks)
    admits: list[Admit] = []
    with ExitStack() as stack:

        def begin() -> None:
            if ranks.rank == 0:
                with saving_to(main):
                    admits.append(stack.enter_context(guard()))

        def write_shard() -> bytes:
            # Rank 0's own values go into the main file, which is then enough to load a replicated model.
            shard = _shard_tree(description.spread, own if ranks.rank else ())
            with saving_to(main):
                location = Location(folder, f"rank-{ranks.rank}-new.h5")
                return write_file(location, lay_out(shard, {}), partial(shard_name, ranks.rank))

        def commit() -> None:
            if ranks.rank == 0:
                with saving_to(main), stack:
                    names = [shard_name(*pair) for pair in enumerate(identities)]
                    stack.callback(_clear_unused, main, folder, names)
                    shards = [stack.enter_context(_open_shard(folder, name)) for name in names]
                    root = _main_tree(description, own, shards)
                    if write_if_admitted(main, admits[0], root, dict(zip(shards, identities, strict=True))):
                        clear_shards(main, keep=names)

        ranks.together(SAVING, begin)
        identities = ranks.together(SAVING, write_shard)
        ranks.together(SAVING, commit)


def clear_shards(main: Location, keep: Collection[str] = ()) -> None:
    """Delete the shards beside `main` apart from those to `keep`. What stays is cleared by a later save."""
    if isinstance(main.store, FolderStore):
        folder = main.store.beside(main.name, SHARDS_SUFFIX)
        with suppress(OSError):
            folder.delete(name for name in folder.names() if _SHARD.fullmatch(name) and name not in keep)
            folder.tidy()


def _clear_unused(main: Location, folder: FolderStore, written: Collection[str]) -> None:
    """Delete the shards of a save that was not committed. The file that stays may name some of them too."""
    assert isinstance(main.store, FolderStore)
    with suppress(OSError, CheckpointError):
        unused = set(written)
        if main.store.status(main.name):
            with Reader(main) as reader:
                unused -= {shard.name for shard in reader.shard_locations()}
        if unused:
            folder.delete(unused)
            folder.tidy()


def _own_nodes(description: Description, ranks: Ranks) -> list[Node]:
    """The outermost nodes that are not the same on every rank. All ranks find them in the same places."""
    marks = list(_marks(description.root, "/", ranks.private, set()))
    everyones = ranks.share(SAVING, {place: mark for place, mark, _ in marks})
    own, within = [], None
    for place, mark, node in marks:
        if within and place.startswith(within):
            continue
        if mark is None or any(theirs.get(place) != mark for theirs in everyones):
            own.append(node)
            within = place
    differing = not set(description.spread).isdisjoint(array for node in own for array in arrays_in(node))
    if any(ranks.share(SAVING, differing)):
        raise CheckpointError("the ranks' trees must have the same keys and configs around sharded state")
    return own


def _marks(
    node: Node, place: str, private: frozenset[str], seen: set[Node]
) -> Iterator[tuple[str, bytes | None, Node]]:
    """A digest of each node without its children, parents first; None for one that is private."""
    if node in seen:
        yield place, b"", node
        return
    seen.add(node)
    if getattr(node, "adapter", None) in private:
        yield place, None, node
        return
    yield place, digest(_content(node)), node
    if isinstance(node, Adapted):
        yield from _marks(node.state, f"{place}0/", private, seen)
    elif isinstance(node, Branch) and not (isinstance(node, ObjectNode) and node.replicated):
        for index, child in enumerate(node.children.values()):
            yield from _marks(child, f"{place}{index}/", private, seen)


def _content(node: Node) -> Iterator[Any]:
    if isinstance(node, ArraySource):
        yield pack([dtype_name(node.dtype), node.shape, node.adapter])
        if not (isinstance(node, Boxed) and node.ranks):
            for start in range(0, node.nbytes, THREADED_BYTES):
                yield read_bytes(node, start, min(start + THREADED_BYTES, node.nbytes))
    elif isinstance(node, Flat):
        yield node.table.packed
        for buffer in node.buffers.values():
            yield from _content(buffer)
    elif isinstance(node, Leaf) and isinstance(node.value, np.generic | complex):
        yield pack(
            [type(node.value).__name__, np.asarray(node.value).dtype.str, np.asarray(node.value).tobytes()]
        )
    elif isinstance(node, Leaf | Values):
        yield pack(node.value if isinstance(node, Leaf) else node.items)
    else:
        labels = [getattr(node, name, None) for name in ("packed", "adapter", "name")]
        yield pack([type(node).__name__, labels, list(node.children) if isinstance(node, Branch) else None])


def _shard_tree(spread: Sequence[Boxed], own: Sequence[Node]) -> Node:
    boxes: dict[Any, Node] = {
        (number, box.start): piece for number, array in enumerate(spread) for box, piece in array.pieces
    }
    return DictNode({"boxes": DictNode(boxes), "own": ListNode(dict(enumerate(own)))})


def _open_shard(folder: FolderStore, name: str) -> Reader:
    if folder.status(name) is None:
        raise CheckpointError(
            f"rank 0 cannot see {folder.label(name)}; all ranks must save to one file system"
        )
    return Reader(Location(folder, name))


def _main_tree(description: Description, own: Sequence[Node], shards: Sequence[Reader]) -> Node:
    """The whole tree, in which the other ranks' arrays are those of their shards."""
    values = [[node] for node in own]
    pieces: dict[int, list[Piece]] = defaultdict(list)
    for shard in shards:
        parts = children_of(shard.root)
        for (number, start), piece in children_of(parts["boxes"]).items():
            assert isinstance(piece, ArraySource)
            pieces[number].append((Box(start, piece.shape), piece))
        for index, node in children_of(parts["own"]).items():
            values[index].append(node)
    replacements: dict[Node, Node] = {
        node: PerRank({rank_key(rank): value for rank, value in enumerate(each)}, len(each))
        for node, each in zip(own, values, strict=True)
    }
    for number, array in enumerate(description.spread):
        replacements[array] = joined = Boxed(array.dtype, array.shape, pieces[number])
        joined.adapter, joined.device = array.adapter, array.device
        if not cover_exactly(joined.boxes, array.shape):
            raise CheckpointError("the ranks' own parts overlap, or leave a part of a sharded array out")
    return rebuilt(description.root, replacements.get)
