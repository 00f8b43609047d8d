"""What a folder holds: the names of its checkpoints, what their indexes say, and which are sound."""

import re
from bisect import bisect_left, insort
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from confser.checkpoint.folder.retention import SavedStep
from confser.checkpoint.format.header import ForeignFileError
from confser.checkpoint.format.manifest import PACKS_FOLDER, SHARDS_SUFFIX
from confser.checkpoint.read.reader import Reader
from confser.checkpoint.storage.locating import Location
from confser.checkpoint.storage.store import FolderStore, Status
from confser.checkpoint.write.packs import Packs
from confser.checkpoint.write.together import clear_shards
from confser.errors import CheckpointError, CorruptCheckpointError

# A lost first page makes a checkpoint look foreign. A newer format or a failing disk is not damage.
UNSOUND = (CorruptCheckpointError, ForeignFileError)

_MOST_ABSENCES = 20
_NAME = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})(-rated-[0-9a-f]{8})?\.h5")


def name_of(step: int) -> str:
    return f"step-{step:08d}.h5"


class Check(Enum):
    """How much of a checkpoint is verified before it is taken."""

    NOTHING = auto()
    INDEX = auto()
    ARRAYS = auto()


class Listed(NamedTuple):
    step: int
    current: bool
    """False for a checkpoint that was set aside when its step was saved again."""
    name: str


@dataclass(eq=False)
class Entry:
    """What was learnt about one version of a file and its shards."""

    listed: Listed
    status: Status
    saved: SavedStep | None = None
    """None unless its index shows it to be a checkpoint. No other file is ever deleted."""
    foreign: bool = False
    format_version: int = 0
    identity: bytes = b""
    fingerprint: bytes = b""
    modes: Mapping[str, str] = field(default_factory=dict)
    shards: Mapping[str, Status | None] = field(default_factory=dict)
    packs: tuple[bytes, ...] = ()
    all_packs: frozenset[bytes] | None = None
    """With those of its shards, once they have been asked for."""
    sound: bool | None = False
    """None until it is verified."""
    pack_versions: Mapping[bytes, Hashable] = field(default_factory=dict)
    """As they were then."""


class Catalog:
    """It lists the folder when told to, and reads a file again only if that has changed."""

    def __init__(self, store: FolderStore, folder: Path) -> None:
        self.store, self.folder = store, folder
        self.usual_check = Check.INDEX if store.is_remote else Check.ARRAYS
        self.files: list[Listed] = []
        self.surprises = 0
        """How often a file has turned out to be changed or gone."""
        self.packs, self.shard_packs = self.new_packs(), self.new_packs()
        """As the writer of the main files knows them, and as that of one rank's shards does."""
        self.has_packs = False
        self.is_swept = False
        """Whether no save can have left a pack behind since they were last freed."""
        self.released: set[bytes] = set()
        """The packs of checkpoints that have since been deleted or replaced."""
        self.foreign_files: dict[str, Status] = {}
        """Those with other names that were found to be no checkpoints, as they were then."""
        self._names: set[str] = set()
        self._absences: dict[str, int] = {}
        self._with_shards: set[Listed] = set()
        self._entries: dict[str, Entry] = {}
        # Kept up to date, so that a save in a large folder need not go through all entries.
        self._unread: set[str] = set()
        self._saved: list[SavedStep] = []

    def refresh(self) -> None:
        with self._looking():
            names = set(self.store.names())
        self._take_names(names)

    def all_entries(self) -> list[Entry]:
        """Of all files as they are now, with no request for one that a new listing shows unchanged."""
        with self._looking():
            statuses = self.store.listed_statuses()
        self._take_names(set(statuses))
        found = []
        for each in self.files.copy():
            known = self._entries.get(each.name)
            found.append(known if known and known.status == statuses[each.name] else self.entry(each.name))
        return [entry for entry in found if entry]

    def steps(self) -> list[int]:
        self.refresh()
        return [each.step for each in self.files if each.current]

    def newest_first(self) -> Iterator[Listed]:
        return (each for each in self.files[::-1] if each.current)

    def after(self, step: int) -> list[Entry]:
        later = self.files[bisect_left(self.files, (step + 1,)) :]
        return [entry for each in later if (entry := self.entry(each.name)) and entry.saved]

    def new_packs(self) -> Packs:
        return Packs(self.store.beside(PACKS_FOLDER, ""))

    def owns_packs(self) -> bool:
        """Not through a link, behind which another folder names them and frees them."""
        status = None if self.store.is_remote else self.store.status(PACKS_FOLDER)
        return not (status and status.read_only)

    def packs_of(self, entry: Entry) -> frozenset[bytes]:
        if not (entry.shards and self.has_packs):
            return frozenset(entry.packs)
        if entry.all_packs is None:
            with Reader(self.location(entry.listed.name)) as reader:
                entry.all_packs = frozenset(reader.all_packs())
        return entry.all_packs

    def remembered_packs(self) -> set[bytes]:
        return set().union(*(entry.all_packs or entry.packs for entry in self._entries.values()))

    def other_names(self) -> list[str]:
        return sorted(self._names.difference(each.name for each in self.files))

    def location(self, name: str) -> Location:
        return Location(self.store, name)

    def entry(self, name: str, anew: bool = True) -> Entry | None:
        """As the file is now, or if not `anew` as it was when last looked at; None if there is none."""
        if not anew and name in self._entries:
            return self._entries[name]
        while True:
            with self._looking():
                status, known = self.store.status(name), self._entries.get(name)
                if known and (known.status, known.shards) == (status, self._statuses(name, known.shards)):
                    return known
                if status is None and name in self._names:
                    self._note_absence(name)
                elif status:
                    self._absences.pop(name, None)
                if known or (status is None and name in self._names):
                    self.surprises += 1
                    self._remove(name)
                if status is None:
                    return None
                self._add(name)
                try:
                    entry = self._entries[name] = self._read(name, status)
                    self._unread.discard(name)
                    if entry.saved:
                        insort(self._saved, entry.saved, key=_order)
                    return entry
                except CheckpointError:
                    if self.store.status(name) == status:
                        raise

    def remembered(self) -> list[SavedStep]:
        """All checkpoints, as they were when last looked at. One that cannot be read is left out."""
        for name in sorted(self._unread):
            try:
                self.entry(name)
            except CheckpointError as error:
                if self.store.is_remote and isinstance(error.__cause__, OSError):
                    raise  # In an outage each further file would take as long to fail.
        return [each for each in self._saved if not (each.superseded and self._is_duplicate(each))]

    def is_sound(self, name: str) -> bool:
        if (entry := self.entry(name)) is None:
            return False
        try:
            if entry.saved and (versions := self._pack_versions(entry)) != entry.pack_versions:
                entry.sound, entry.pack_versions = None, versions
            if entry.sound is None:
                with Reader(self.location(name)) as reader:
                    reader.verify_contents(trusted_packs=self.packs.trusted(entry.pack_versions))
                entry.sound = True
        except CheckpointError as error:
            if self.entry(name) is not entry:
                return self.is_sound(name)
            if not isinstance(error, UNSOUND):
                raise
            self.note_damage(entry)
        return bool(entry.sound)

    def note_sound(self, entry: Entry) -> None:
        entry.sound, entry.pack_versions = True, self._pack_versions(entry)

    def note_damage(self, entry: Entry | None) -> None:
        """It may lie in a pack, and so in any checkpoint that has one."""
        self.packs.distrust()
        self.shard_packs.distrust()
        for other in self._entries.values() if self.has_packs else ():
            if other.sound and other.pack_versions:
                other.sound = None
        if entry:
            entry.sound = False

    def forget(self, name: str) -> None:
        if entry := self._entries.pop(name, None):
            self._unread.add(name)
            self.released.update(entry.all_packs or entry.packs)
            if entry.saved:
                del self._saved[bisect_left(self._saved, entry.listed, key=_order)]

    def set_aside(self, entry: Entry) -> None:
        """Give a checkpoint a second name, under which it outlives the replacement of the first."""
        name = entry.listed.name
        aside = f"{name.removesuffix('.h5')}-rated-{entry.fingerprint[:4].hex()}.h5"
        for shard in entry.shards:
            self._shards_of(name).copy(shard, self._shards_of(aside), shard)
        self.store.copy(name, self.store, aside)
        self._add(aside)

    def delete(self, names: list[str]) -> None:
        for entry in filter(None, map(self._entries.get, names)):
            with suppress(CheckpointError):
                self.packs_of(entry)  # While its shards can still say.
        self.store.delete(names)
        for name in names:
            self._remove(name)
            clear_shards(self.location(name))

    def clear_orphans(self, last_step: float) -> None:
        """The shards of saves that were never finished."""
        for step, _, name in [each for each in self._with_shards if each.name not in self._names]:
            if step <= last_step and self.store.status(name) is None:
                clear_shards(self.location(name))

    def _note_absence(self, name: str) -> None:
        """Whoever looks again after a surprise would otherwise do so forever."""
        count = self._absences.pop(name, 0) + 1
        if count > _MOST_ABSENCES:
            raise CheckpointError(f"{self.folder} keeps listing {name}, but there is no such file")
        self._absences[name] = count

    def _pack_versions(self, entry: Entry) -> Mapping[bytes, Hashable]:
        with self._looking():
            return self.packs.versions(self.packs_of(entry))

    def _take_names(self, names: set[str]) -> None:
        self.has_packs |= PACKS_FOLDER in names
        for name in sorted(names ^ self._names):
            (self._add if name in names else self._remove)(name)

    def _read(self, name: str, status: Status) -> Entry:
        listed = _parse(name)
        assert listed
        if not status.is_file:
            return Entry(listed, status, foreign=True)
        try:
            with Reader(self.location(name)) as reader:
                manifest = reader.manifest
                return Entry(
                    listed,
                    status,
                    SavedStep(listed.step, self.folder / name, manifest.metrics, not listed.current),
                    format_version=reader.header.version,
                    identity=reader.identity,
                    fingerprint=reader.fingerprint(),
                    modes=manifest.modes,
                    shards=self._statuses(name, [shard.name for shard in reader.shard_locations()]),
                    packs=manifest.packs,
                    sound=None,
                )
        except UNSOUND as error:
            return Entry(listed, status, foreign=isinstance(error, ForeignFileError) and status.size > 0)

    def _is_duplicate(self, aside: SavedStep) -> bool:
        """Its replacement failed, and it must not fill two places among the best."""
        current = self._entries.get(name_of(aside.step))
        if current is None or current.saved is None:
            return False
        same = current.fingerprint == self._entries[aside.path.name].fingerprint
        return same and current.saved.metrics.keys() >= aside.metrics.keys()

    def _shards_of(self, name: str) -> FolderStore:
        return self.store.beside(name, SHARDS_SUFFIX)

    def _statuses(self, name: str, shards: Collection[str]) -> dict[str, Status | None]:
        return self._shards_of(name).statuses_of(shards) if shards else {}

    def _add(self, name: str) -> None:
        if name not in self._names:
            self._names.add(name)
            if listed := _parse(name):
                insort(self.files, listed)
                self._unread.add(name)
            elif listed := _parse(name.removesuffix(SHARDS_SUFFIX)):
                self._with_shards.add(listed)

    def _remove(self, name: str) -> None:
        self.forget(name)
        self._unread.discard(name)
        if name in self._names:
            self._names.remove(name)
            if listed := _parse(name):
                del self.files[bisect_left(self.files, listed)]
            elif listed := _parse(name.removesuffix(SHARDS_SUFFIX)):
                self._with_shards.discard(listed)

    @contextmanager
    def _looking(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(f"cannot list {self.folder}: {error.strerror or error}") from error


def _order(saved: SavedStep) -> Listed:
    return Listed(saved.step, not saved.superseded, saved.path.name)


def _parse(name: str) -> Listed | None:
    match = _NAME.fullmatch(name)
    return Listed(int(match[1]), not match[2], name) if match else None
