"""Turns a tree into one whose arrays lie in packs. Ties, views and strides stay as they are."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from confser.checkpoint.arrays.aliases import find_views
from confser.checkpoint.arrays.boxed import Boxed, lies_in
from confser.checkpoint.arrays.boxes import Box
from confser.checkpoint.arrays.memory import Column, Space
from confser.checkpoint.arrays.sources import ArraySource
from confser.checkpoint.arrays.strided import Strided
from confser.checkpoint.format.blocks import OFFSET_BITS
from confser.checkpoint.format.layout import is_dense
from confser.checkpoint.tree.nodes import Branch, Flat, Node, arrays_in, rebuilt, unwrap
from confser.checkpoint.write.packs import BlockInPack

_MOST_PIECES = 1024


class InPacks(NamedTuple):
    root: Node
    packs: Mapping[Space, bytes]
    """Where its arrays lie, with the identity of each."""


PackShard = Callable[[Node, int, int], InPacks]
"""Takes the tree of a rank's shard, the rank and the number of ranks."""


class _Unread(Space):
    def copy(self, starts: Column, sizes: Column, targets: Column) -> None:
        raise AssertionError("an array in a pack is named, and not read")


def into_packs(
    root: Node,
    place: Callable[[Sequence[ArraySource]], tuple[list[bytes], list[BlockInPack]]],
    stored_in: Collection[Space],
) -> InPacks:
    """What is `stored_in` those files already stays there."""
    arrays = [array for array in arrays_in(root) if array.nbytes and not lies_in(array, stored_in)]
    views = {arrays[view]: arrays[owner] for view, owner in find_views(arrays).items()}
    cuts = _cuts(root, {*views, *views.values()})
    boxes = {array: cuts[array] for array in arrays if array in cuts}
    owners = [array for array in arrays if array not in views and array not in boxes]
    pieces = [array.part(box) for array, own in boxes.items() for box in own]
    identities, places = place([*owners, *pieces]) if arrays else ([], [])
    spaces = [_Unread() for _ in identities]

    def stored(array: ArraySource, where: BlockInPack, owner: ArraySource) -> Strided:
        address, strides = where[1] << OFFSET_BITS, None
        if isinstance(array, Strided) and isinstance(owner, Strided) and is_dense(owner):
            address, strides = address + array.address - owner.address, array.strides
        return Strided(spaces[where[0]], address, array.dtype, array.shape, strides, array.nbytes)

    place_of = dict(zip(owners, places, strict=False))
    new: dict[Node, ArraySource] = {
        array: stored(array, place_of[owner], owner)
        for array, owner in [*zip(owners, owners, strict=True), *views.items()]
    }
    later = zip(pieces, places[len(owners) :], strict=True)
    for array, own in boxes.items():
        parts = [(box, stored(piece, where, piece)) for box, (piece, where) in zip(own, later, strict=False)]
        new[array] = Boxed(array.dtype, array.shape, parts)
    for array in arrays:
        new[array].adapter, new[array].device, new[array].varying = array.adapter, array.device, array.varying
    return InPacks(rebuilt(root, new.get), dict(zip(spaces, identities, strict=True)))


def _flats_in(root: Node) -> Iterator[Flat]:
    waiting = [root]
    while waiting:
        if isinstance(node := unwrap(waiting.pop()), Branch):
            waiting += node.children.values()
        elif type(node) is Flat:
            yield node


def _cuts(root: Node, aliased: set[ArraySource]) -> dict[ArraySource, list[Box]]:
    """A flat buffer is cut between its slices, since some may be frozen. One with other views stays whole."""
    cuts = {}
    for flat in _flats_in(root):
        for key, buffer in flat.buffers.items():
            starts = sorted(
                {0, *(at for at, of in zip(flat.table.offsets, flat.table.dtypes, strict=True) if of == key)}
            )
            starts = [at for at in starts[:: -(-len(starts) // _MOST_PIECES)] if at < buffer.shape[0]]
            if len(starts) > 1 and buffer not in aliased:
                cuts[buffer] = [
                    Box((low,), (high - low,)) for low, high in pairwise([*starts, *buffer.shape])
                ]
    return cuts
