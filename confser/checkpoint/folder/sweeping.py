"""Frees the packs that no checkpoint names. Only a writer that holds the folder's lock does so."""

from contextlib import suppress

from confser.checkpoint.folder.catalog import UNSOUND, Catalog, Entry
from confser.checkpoint.format.header import ForeignFileError
from confser.checkpoint.read.reader import Reader
from confser.checkpoint.read.verifying import AbsentError
from confser.errors import CheckpointError

_OWN_PREFIX = ".confser-"  # Of the lock, and of unfinished files.
_LONGEST_SAVE_SECONDS = 24 * 3600


def sweep(catalog: Catalog, alone: bool) -> None:
    """Whatever it cannot read may name any pack, so then all stay, and a later save tries again."""
    with suppress(OSError, CheckpointError):
        unnamed = catalog.packs.all() - catalog.remembered_packs()
        if unnamed:
            entries = _settled_entries(catalog)
            unnamed = unnamed.difference(*map(catalog.packs_of, entries))
        if unnamed:
            unnamed -= _named_by_copies(catalog)
        if unnamed and not alone:
            # One that no checkpoint was ever seen to name may be part of a save on another machine.
            now = max((entry.status.modified for entry in entries), default=0)
            unnamed = {
                identity
                for identity in unnamed
                if identity in catalog.released
                or (
                    (status := catalog.packs.status(identity))
                    and status.modified < now - _LONGEST_SAVE_SECONDS
                )
            }
        if unnamed and catalog.owns_packs():
            catalog.packs.delete(unnamed)
        catalog.released.clear()
        catalog.is_swept = True


def _settled_entries(catalog: Catalog) -> list[Entry]:
    """A file that was listed and then not found may have been renamed, or the answer was a gateway's."""
    while True:
        surprises, entries = catalog.surprises, catalog.all_entries()
        if catalog.surprises == surprises:
            return entries


def _named_by_copies(catalog: Catalog) -> set[bytes]:
    """A checkpoint that was copied or renamed within the folder works as before, whatever its name."""
    named: set[bytes] = set()
    names = [name for name in catalog.other_names() if not name.startswith(_OWN_PREFIX)]
    foreign = {}
    for name, status in catalog.store.statuses_of(names).items():
        if status and catalog.foreign_files.get(name) == status:
            foreign[name] = status
        elif status and status.is_file:
            with suppress(AbsentError, *UNSOUND):
                try:
                    with Reader(catalog.location(name)) as reader:
                        named.update(reader.all_packs())
                except ForeignFileError:
                    foreign[name] = status
    catalog.foreign_files = foreign
    return named
