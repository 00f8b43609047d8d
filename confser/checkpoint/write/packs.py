"""The files in which the incremental checkpoints of a folder keep their arrays, each in a block of its own.

A pack is named by its identity and never changes. A block is known by the digests of its chunks.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from confser.checkpoint.arrays.sources import ArraySource
from confser.checkpoint.format.header import ForeignFileError
from confser.checkpoint.format.layout import lay_out_pack
from confser.checkpoint.format.manifest import pack_name
from confser.checkpoint.read.verifying import AbsentError, VerifiedFile
from confser.checkpoint.storage.locating import Location
from confser.checkpoint.storage.store import FolderStore, Status
from confser.checkpoint.write.writing import block_digests, write_file
from confser.errors import CorruptCheckpointError

BlockInPack = tuple[int, int]
"""The number of a pack in a list of identities, and of a block in it."""

_NAME = re.compile(r"[0-9a-f]{32}\.h5")
_UNUSABLE = (CorruptCheckpointError, ForeignFileError, AbsentError)
# A pack is freed only as a whole, so small ones waste less; but a reader holds all of a checkpoint's open.
_PACKS_OF_A_SAVE = 48
_LEAST_ALONE_BYTES = 256 << 10
_LEAST_GROUP_BYTES = 4 << 20
# Bits rot without a trace, so each save reads a part of what it relies on, and in this many saves all.
_SAVES_TO_SCRUB = 32
_LEAST_SCRUBBED_BYTES = 8 << 20


@dataclass
class _KnownPack:
    version: Hashable
    digests: Sequence[bytes]
    """Of each block; none if the pack is damaged."""
    size: int
    verified: bool
    scrubbed: int = 0


class Packs:
    """What one writer knows of a folder's packs. It trusts none that it has neither written nor verified."""

    def __init__(self, store: FolderStore) -> None:
        self.store = store
        self.last_used: list[bytes] = []
        # In the order in which they are due to be scrubbed.
        self._known: dict[bytes, _KnownPack] = {}

    def place(
        self, arrays: Sequence[ArraySource], offered: Iterable[bytes], label: Sequence[int], writers: int = 1
    ) -> tuple[list[bytes], list[BlockInPack]]:
        """A block for each array: one with its bytes in the packs `offered`, or else one that is written now.

        No two get the same, since they would then be one array. `label` tells this save's packs from others.
        """
        most = max(_PACKS_OF_A_SAVE // writers, 4)
        digests = block_digests(lay_out_pack(arrays))
        self._look_at(list(dict.fromkeys([*self.last_used, *offered])))
        found = self._found(arrays, digests, 2 * most)
        while not self._are_sound({identity for identity, _ in found.values()}):
            found = self._found(arrays, digests, 2 * most)
        numbers = {
            identity: number for number, identity in enumerate(sorted({at for at, _ in found.values()}))
        }
        places = {index: (numbers[identity], block) for index, (identity, block) in found.items()}
        identities = list(numbers)
        new = [index for index in range(len(arrays)) if index not in found]
        for group in _groups(new, [array.nbytes for array in arrays], most):
            places |= {index: (len(identities), block) for block, index in enumerate(group)}
            identities.append(self._write([arrays[index] for index in group], [*label, len(identities)]))
        self.last_used = identities
        return identities, [places[index] for index in range(len(arrays))]

    def versions(self, identities: Collection[bytes]) -> dict[bytes, Hashable]:
        """None for one that is missing, or was found damaged as it is now."""
        versions = self._versions(identities)
        for identity, version in versions.items():
            if (pack := self._known.get(identity)) and pack.version == version and not pack.digests:
                versions[identity] = None
        return versions

    def trusted(self, versions: Mapping[bytes, Hashable]) -> set[bytes]:
        known = self._known.items()
        return {
            at for at, pack in known if pack.verified and pack.digests and versions.get(at) == pack.version
        }

    def distrust(self) -> None:
        """Damage has been found in the folder, which may lie in any pack."""
        for pack in self._known.values():
            pack.verified = False

    def all(self) -> set[bytes]:
        return {bytes.fromhex(name[:32]) for name in self.store.names() if _NAME.fullmatch(name)}

    def status(self, identity: bytes) -> Status | None:
        return self.store.status(pack_name(identity))

    def delete(self, identities: Iterable[bytes]) -> None:
        self.store.delete(map(pack_name, sorted(identities)))
        self.store.tidy()

    def _versions(self, identities: Collection[bytes]) -> dict[bytes, Hashable]:
        statuses = self.store.statuses_of([pack_name(identity) for identity in identities])
        return {at: status and status.version for at in identities for status in [statuses[pack_name(at)]]}

    def _look_at(self, identities: Collection[bytes]) -> None:
        versions = {at: version for at, version in self._versions(identities).items() if version}
        self._known = {at: pack for at, pack in self._known.items() if versions.get(at) == pack.version}
        for identity in [identity for identity in versions if identity not in self._known]:
            try:
                self._known[identity] = self._read(identity, versions[identity], verified=False)
            except _UNUSABLE:
                self._known[identity] = _KnownPack(versions[identity], (), 0, False)

    def _read(self, identity: bytes, version: Hashable, verified: bool) -> _KnownPack:
        with self._open(identity) as reader:
            return _KnownPack(version, reader.block_digests(), int(reader.extents()[1].sum()), verified)

    def _open(self, identity: bytes) -> VerifiedFile:
        reader = VerifiedFile(Location(self.store, pack_name(identity)))
        if reader.identity != identity:
            reader.close()
            raise CorruptCheckpointError(f"{reader.name} is not the pack that its name says")
        return reader

    def _found(
        self, arrays: Sequence[ArraySource], digests: Sequence[bytes], most: int
    ) -> dict[int, tuple[bytes, int]]:
        free: dict[bytes, list[tuple[bytes, int]]] = defaultdict(list)
        last = set(self.last_used)
        # They are taken from the end: first those in use, so that the others can be freed.
        for identity in sorted(self._known, key=lambda identity: (identity in last, identity)):
            for block, key in reversed(list(enumerate(self._known[identity].digests))):
                free[key].append((identity, block))
        found = {index: free[key].pop() for index, key in enumerate(digests) if free.get(key)}
        used: Counter[bytes] = Counter()
        for index, (identity, _) in found.items():
            used[identity] += arrays[index].nbytes
        # Arrays that stopped changing at different steps are gathered again.
        kept = dict(used.most_common(most * 3 // 4)) if len(used) > most else used
        return {index: place for index, place in found.items() if place[0] in kept}

    def _are_sound(self, identities: Collection[bytes]) -> bool:
        budget = max(sum(self._known[at].size for at in identities) // _SAVES_TO_SCRUB, _LEAST_SCRUBBED_BYTES)
        sound = True
        for identity, pack in [pair for pair in self._known.items() if pair[0] in identities]:
            start, stop = (
                (pack.scrubbed, min(pack.scrubbed + budget, pack.size)) if pack.verified else (0, pack.size)
            )
            if start == stop:
                continue
            try:
                self._scan(identity, start, stop)
            except _UNUSABLE:
                pack.digests, sound = (), False
            budget = max(budget - (stop - start), 0)
            pack.verified, pack.scrubbed = True, stop % pack.size
            if stop == pack.size:
                self._known[identity] = self._known.pop(identity)
        return sound

    def _scan(self, identity: bytes, start: int, stop: int) -> None:
        with self._open(identity) as reader:
            addresses, sizes = reader.extents()
            before = sizes.cumsum() - sizes
            low, high = np.clip(start - before, 0, sizes), np.clip(stop - before, 0, sizes)
            reader.scan((addresses + low)[low < high], (high - low)[low < high])

    def _write(self, arrays: Sequence[ArraySource], label: Sequence[int]) -> bytes:
        identity = write_file(Location(self.store, "new.h5"), lay_out_pack(arrays, label), pack_name)
        status = self.status(identity)
        # Its digests are those of what was written, which an array may not have had when it was looked up.
        self._known[identity] = self._read(identity, status and status.version, verified=True)
        return identity


def _groups(indices: Sequence[int], sizes: Sequence[int], most: int) -> list[list[int]]:
    """A large array has a pack to itself, and the others share theirs with their neighbours."""
    alone = max(sum(sizes) // most, _LEAST_ALONE_BYTES)
    enough = max(2 * alone, _LEAST_GROUP_BYTES)
    groups = [[index] for index in indices if sizes[index] >= alone]
    held = enough
    for index in [index for index in indices if sizes[index] < alone]:
        if held >= enough:
            groups.append([])
            held = 0
        groups[-1].append(index)
        held += sizes[index]
    return groups
