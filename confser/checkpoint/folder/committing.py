"""One save into a folder: whether it may be written, with which metrics, and what is deleted after it."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from math import inf

from confser.checkpoint.arrays.memory import Space
from confser.checkpoint.folder.catalog import UNSOUND, Catalog, Entry, name_of
from confser.checkpoint.folder.lineage import Lineage
from confser.checkpoint.folder.retention import Retention, modes_of, unwanted
from confser.checkpoint.folder.sweeping import sweep
from confser.checkpoint.format.manifest import PACKS_FOLDER
from confser.checkpoint.read.reader import Reader
from confser.checkpoint.storage.packing import pack
from confser.checkpoint.storage.store import FolderStore
from confser.checkpoint.tree.compare import compare
from confser.checkpoint.tree.nodes import Node
from confser.checkpoint.write.admission import Admission, Admit
from confser.checkpoint.write.incremental import InPacks, into_packs
from confser.errors import CheckpointError

# An array that goes back to the values of an earlier checkpoint than these is written again.
_CHECKPOINTS_TO_SHARE_WITH = 8

_this_thread = threading.local()


@contextmanager
def _locked(store: FolderStore) -> Iterator[bool | None]:
    """A signal handler may save in the midst of a save, and must not wait for its own thread's lock.

    It then gets None, and otherwise whether the lock is sure.
    """
    held, folder = vars(_this_thread).setdefault("folders", set()), store.address("")
    if folder in held:
        yield None
        return
    try:
        held.add(folder)
        with store.locked() as alone:
            yield alone
    finally:
        held.discard(folder)


@dataclass
class Commit:
    catalog: Catalog
    lineage: Lineage
    keep: Sequence[Retention]
    step: int
    metrics: Mapping[str, float]
    rewind: bool
    incremental: bool = False
    checked: bool = False
    """Whether this process has looked at the folder; of ranks that save together, only one does."""
    _writing: bool = False
    _rating: bool = False
    _nested: bool = False
    _old: Entry | None = None
    _readers: ExitStack = field(default_factory=ExitStack)

    def check(self) -> None:
        """Raise the refusals that do not depend on the content."""
        self.checked = True
        self.catalog.refresh()
        if self.incremental and not self.catalog.owns_packs():
            raise CheckpointError(
                f"{self.catalog.folder / PACKS_FOLDER} is a link or is read-only, but an incremental save "
                "needs packs that belong to its folder alone; put a copy in its place"
            )
        if self.rewind:
            for entry in self.catalog.after(self.step):
                self._require_writable(entry)
        elif not self.lineage.may_repeat(self.step):
            self.lineage.require_next(self.step)

    @contextmanager
    def guard(self) -> Iterator[Admit]:
        with _locked(self.catalog.store) as alone:
            catalog, self._nested = self.catalog, alone is None
            self.check()
            if alone and catalog.has_packs and not catalog.is_swept:
                sweep(catalog, alone)  # What failed saves have left may be all the room there is.
            catalog.has_packs |= self.incremental
            catalog.is_swept = False
            with self._readers:
                yield self._admit
            self._note_file()
            self._delete_others()
            # Unless the lock is sure, the shards of a later step may be those of a live writer.
            catalog.clear_orphans(inf if alone else self.step)
            # The save that a signal handler's has interrupted may be about to name any pack.
            if catalog.has_packs and alone is not None:
                sweep(catalog, alone)

    def shard_into_packs(self, tree: Node, rank: int, ranks: int) -> InPacks:
        """Each rank does this for its own, while rank 0 is within the `guard`."""
        catalog = self.catalog
        offered: Sequence[bytes] = ()
        if not catalog.shard_packs.last_used:
            catalog.refresh()
            for listed in islice(catalog.newest_first(), 1):
                with suppress(*UNSOUND), Reader(catalog.location(listed.name)) as reader:
                    offered = reader.packs_of_shard(rank)
        place = partial(catalog.shard_packs.place, offered=offered, label=[self.step, rank], writers=ranks)
        return into_packs(tree, place, ())

    def _into_packs(self, root: Node, shards: Mapping[Space, bytes]) -> InPacks:
        catalog = self.catalog
        recent = [
            catalog.entry(each.name, anew=False) for each in catalog.files[-_CHECKPOINTS_TO_SHARE_WITH:]
        ]
        offered = [identity for entry in recent if entry for identity in entry.packs]
        packs = catalog.new_packs() if self._nested else catalog.packs
        return into_packs(root, partial(packs.place, offered=offered, label=[self.step]), shards)

    def _admit(self, root: Node) -> Admission | None:
        self._writing = self._rating = False
        old = self._old = self.catalog.entry(name_of(self.step))
        metrics = self.metrics
        if old is None:
            return self._admission(metrics)
        had = old.saved.metrics if old.saved else {}
        loses_metrics = not metrics.keys() >= had.keys()
        if self._holds(old, root):
            # A save on pre-emption often repeats the last step, which must still count as the best.
            metrics = {**had, **metrics}
            rates = pack(metrics) != pack(had)
            if rates and old.fingerprint != self.lineage.written and not old.shards:
                # Another's file gets only the metrics, so that it loses nothing and its run still knows it.
                reader = self._readers.enter_context(Reader(self.catalog.location(old.listed.name)))
                self._rating = True
                return self._admission(metrics)._replace(
                    into_packs=lambda *_: InPacks(reader.root, reader.pack_spaces())
                )
            # Its own file is written again for what no comparison sees, such as an adapter's notes.
            stays = old.status.read_only or not self.lineage.owns(old)
            return None if stays and not rates else self._admission(metrics)
        if not self.rewind:
            self.lineage.require_next(self.step)
            self.lineage.require_replaceable(old)
            self._require_writable(old)
            if loses_metrics and self.catalog.is_sound(old.listed.name):
                self.catalog.set_aside(old)
                self._old = self.catalog.entry(old.listed.name)
        return self._admission(metrics)

    def _admission(self, metrics: Mapping[str, float]) -> Admission:
        modes = {**self._recorded_modes(), **modes_of(self.keep)}
        self._writing = True
        # Where locks do not reach another machine, only this keeps two writers of one step apart.
        into_packs = self._into_packs if self.incremental else None
        return Admission(metrics, modes, self._old is not None, into_packs, self.lineage.attempted.add)

    def _recorded_modes(self) -> Mapping[str, str]:
        for listed in self.catalog.newest_first():
            if (entry := self.catalog.entry(listed.name)) and entry.saved:
                return entry.modes
        return {}

    def _holds(self, entry: Entry, root: Node) -> bool:
        if entry.saved is None:
            return False
        with suppress(*UNSOUND), Reader(self.catalog.location(entry.listed.name)) as reader:
            if next(compare(root, reader.root), None) is None:
                # What was known of it may be out of date, since bits rot without a trace.
                reader.verify_contents()
                self.catalog.note_sound(entry)
                return True
            return False
        self.catalog.note_damage(entry)
        return False

    def _require_writable(self, entry: Entry) -> None:
        if entry.status.read_only:
            raise CheckpointError(
                f"saving step {self.step} would remove {self.catalog.folder / entry.listed.name}, "
                "which is read-only"
            )

    def _note_file(self) -> None:
        if self._writing:
            self.catalog.forget(name_of(self.step))
        if entry := self.catalog.entry(name_of(self.step)):
            if entry.saved:
                self.catalog.note_sound(entry)
            # Where locks do not reach another machine, another run may have freed one meanwhile.
            if None in entry.pack_versions.values() and not self._is_sound_without(entry):
                raise CheckpointError(
                    f"step {self.step} lacks blocks that were deleted while it was saved; is another run "
                    f"saving in {self.catalog.folder}?"
                )
            if self._writing and not self._rating:
                self.lineage.written = entry.fingerprint
        self.lineage.carry_on_from(self.step, entry)

    def _is_sound_without(self, entry: Entry) -> bool:
        """A pack may also be damaged only where this checkpoint has nothing."""
        entry.sound = None
        return self.catalog.is_sound(entry.listed.name)

    def _delete_others(self) -> None:
        catalog = self.catalog
        if self.rewind:
            # The highest goes last, so that a kill in between leaves the folder's latest as it was.
            catalog.delete([entry.listed.name for entry in catalog.after(self.step)])
        # A rank that lags behind leaves this to the one that wrote the later steps.
        if self.keep and not any(catalog.is_sound(each.listed.name) for each in catalog.after(self.step)):
            catalog.delete(self._unwanted())

    def _unwanted(self) -> list[str]:
        """Each file that the decision rests on is looked at again. If one has changed, it is made anew."""
        catalog = self.catalog
        while True:
            saved, surprises = catalog.remembered(), catalog.surprises
            names = [
                each.path.name
                for each in unwanted(self.keep, saved, lambda each: catalog.is_sound(each.path.name))
            ]
            entries = [catalog.entry(name) for name in names if name != name_of(self.step)]
            if catalog.surprises == surprises:
                return [entry.listed.name for entry in entries if entry and not entry.status.read_only]
