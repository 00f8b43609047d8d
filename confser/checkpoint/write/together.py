"""Several ranks save one checkpoint: each writes its shard, and then rank 0 the main file that names them."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

from confser.checkpoint.arrays.boxed import Boxed, pieces_of
from confser.checkpoint.arrays.memory import Space
from confser.checkpoint.arrays.ranks import Ranks
from confser.checkpoint.arrays.strided import by_space
from confser.checkpoint.format.header import digest
from confser.checkpoint.format.layout import lay_out
from confser.checkpoint.format.manifest import SHARDS_SUFFIX, Manifest, shard_name
from confser.checkpoint.read.companions import Pack
from confser.checkpoint.read.reader import Reader, Shard
from confser.checkpoint.storage.locating import Location, saving_to
from confser.checkpoint.storage.packing import unpack
from confser.checkpoint.storage.store import FolderStore
from confser.checkpoint.tree.nodes import DictNode, Node, arrays_in, children_of
from confser.checkpoint.write.admission import Admit, Guard, write_if_admitted
from confser.checkpoint.write.incremental import PackShard
from confser.checkpoint.write.merging import Merger, Orders
from confser.checkpoint.write.outlines import Contents, Outline
from confser.checkpoint.write.writing import write_file
from confser.errors import CheckpointError

_SHARD = re.compile(r"rank-[0-9]+-([0-9a-f]{32}|new)\.h5")


def save_together(
    main: Location, guard: Guard, ranks: Ranks, root: Node, into_packs: PackShard | None = None
) -> None:
    """Three times each rank reports to rank 0, and hears what to do next."""
    with ExitStack() as stack:
        save = _Save(main, guard, ranks, root, stack)
        leads = ranks.consult("comparing trees", save.outline, save.begin)
        orders = Orders(*ranks.consult("planning a save", partial(save.contents, leads), save.plan))
        ranks.consult("writing shards", partial(save.write_shard, orders, into_packs), save.commit)


class _Save:
    _outline: Outline
    _skeletons: dict[bytes, list[int]]
    _merger: Merger
    _admit: Admit

    def __init__(self, main: Location, guard: Guard, ranks: Ranks, root: Node, stack: ExitStack) -> None:
        assert isinstance(main.store, FolderStore)
        self._main, self._guard, self._ranks, self._root, self._stack = main, guard, ranks, root, stack
        self._folder = main.store.beside(main.name, SHARDS_SUFFIX)

    def outline(self) -> bytes:
        self._outline = Outline(self._root, self._ranks.private)
        return digest([self._outline.skeleton])

    def begin(self, digests: list[bytes]) -> list[bool]:
        """Tells each rank whether it is the first with its skeleton."""
        with saving_to(self._main):
            self._admit = self._stack.enter_context(self._guard())
        self._skeletons = defaultdict(list)
        for rank, each in enumerate(digests):
            self._skeletons[each].append(rank)
        return [self._skeletons[each][0] == rank for rank, each in enumerate(digests)]

    def contents(self, leads: bool) -> tuple[bytes | None, tuple[Any, ...]]:
        return self._outline.skeleton if leads else None, tuple(self._outline.contents())

    def plan(self, reports: list[Any]) -> list[tuple[Any, ...]]:
        skeletons = {reports[ranks[0]][0]: ranks for ranks in self._skeletons.values()}
        self._merger = Merger(skeletons, [Contents(*contents) for _, contents in reports])
        return list(map(tuple, self._merger.orders()))

    def write_shard(self, orders: Orders, into_packs: PackShard | None) -> tuple[bytes, bytes]:
        """Returns its identity, and a manifest of its whole values, which the main file's tree will have."""
        rank, tree = self._ranks.rank, shard_tree(self._outline.nodes, orders)
        with saving_to(self._main):
            tree, packs = into_packs(tree, rank, self._ranks.size) if into_packs else (tree, None)
            location = Location(self._folder, f"rank-{rank}-new.h5")
            identity = write_file(location, lay_out(tree, {}, packs=packs), partial(shard_name, rank))
        if not orders.whole:
            return identity, b""
        with Reader(Location(self._folder, shard_name(rank, identity))) as shard:
            whole = children_of(shard.root)["whole"]
            used = by_space(pieces_of(arrays_in(whole)))
            packs = {space: name for space, name in shard.pack_spaces().items() if space in used}
            return identity, lay_out(whole, {}, {shard: identity}, packs=packs).manifest

    def commit(self, reports: list[Any]) -> list[None]:
        main, identities = self._main, tuple(identity for identity, _ in reports)
        names = [shard_name(*pair) for pair in enumerate(identities)]
        with saving_to(main), self._stack as stack:
            stack.callback(_clear_unused, main, self._folder, names)
            if unseen := sorted(set(names).difference(self._folder.names())):
                raise CheckpointError(
                    f"rank 0 cannot see {self._folder.label(unseen[0])}; "
                    "all ranks must save to one file system"
                )
            shards = [Shard(main, rank, identities) for rank in range(len(identities))]
            for shard in shards:
                stack.callback(shard.close)
            packs: dict[Space, bytes] = {}
            written = [
                self._values(each, shard, packs) for (_, each), shard in zip(reports, shards, strict=True)
            ]
            root = self._merger.tree(self._outline.nodes, written, shards)
            if write_if_admitted(main, self._admit, root, dict(zip(shards, identities, strict=True)), packs):
                clear_shards(main, keep=names)
        return [None] * len(reports)

    def _values(self, packed: bytes, shard: Space, packs: dict[Space, bytes]) -> Mapping[int, Node]:
        """Adds the `packs` that they lie in."""
        if not packed:
            return {}
        manifest = Manifest(unpack(packed))
        own = [self._stack.enter_context(closing(Pack(self._main, identity))) for identity in manifest.packs]
        packs |= {pack: pack.identity for pack in own}
        return children_of(manifest.decode([shard, shard, *own]).root)


def shard_tree(nodes: Sequence[Node], orders: Orders) -> Node:
    boxes: dict[Any, Node] = {}
    for entry, number, start in orders.boxes():
        array = nodes[entry]
        assert isinstance(array, Boxed)
        boxes[number, start] = next(piece for box, piece in array.pieces if box.start == start)
    return DictNode({"boxes": DictNode(boxes), "whole": DictNode({at: nodes[at] for at in orders.whole})})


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
