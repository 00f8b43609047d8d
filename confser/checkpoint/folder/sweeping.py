"""Frees the packs that no checkpoint names. Only a writer that holds the folder's lock does so."""

import re
from contextlib import suppress

from confser.checkpoint.folder.catalog import UNSOUND, Catalog
from confser.checkpoint.read.reader import AbsentError, Reader
from confser.errors import CheckpointError

_OTHER_CHECKPOINT = re.compile(r"[^.].*\.(h5|hdf5|ckpt)(\.[\w.]+)?")
_LONGEST_SAVE_SECONDS = 24 * 3600


def sweep(catalog: Catalog, alone: bool) -> None:
    """Whatever it cannot read may name any pack, so then all stay, and a later save tries again."""
    with suppress(OSError, CheckpointError):
        unnamed = catalog.packs.all() - catalog.remembered_packs()
        if unnamed:
            entries = catalog.all_entries()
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
        if unnamed:
            catalog.packs.delete(unnamed)
        catalog.released.clear()
        catalog.is_swept = True


def _named_by_copies(catalog: Catalog) -> set[bytes]:
    """A checkpoint that was copied or renamed within the folder, to best.h5 say, works as before."""
    named: set[bytes] = set()
    for name in filter(_OTHER_CHECKPOINT.fullmatch, catalog.other_names()):
        if (status := catalog.store.status(name)) and status.is_file:
            with suppress(AbsentError, *UNSOUND), Reader(catalog.location(name)) as reader:
                named.update(reader.all_packs())
    return named
