"""Tells a store's own run from another in the same folder.

It goes by what the folder holds, and by no lock or lease. So it needs no file of its own, works across
machines, and never has to guess whether another process is alive.
"""

import os
from contextlib import suppress

from confser.checkpoint.folder.catalog import Catalog, Entry, name_of
from confser.checkpoint.format.header import FORMAT_VERSION
from confser.errors import CheckpointError, Remedy


class Lineage:
    """The checkpoints that a store has saved or restored, and how far the folder had then got."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._process = os.getpid()
        self._own: dict[int, bytes] = {}
        self._passed_over: set[str] = set()
        self._last: Entry | None = None
        self._reached: int | None = None
        self.attempted: set[bytes] = set()
        """The identities of files whose saves have not been seen to succeed, and yet may have."""
        self.written = b""
        """The fingerprint of the last tree that the store wrote itself."""
        with suppress(CheckpointError):  # The first call that needs the folder reports that.
            self.note_latest(max(catalog.steps(), default=None))

    def note_latest(self, step: int | None) -> None:
        """Until it has saved or restored, a store may carry on from whatever it has seen."""
        if self._last is None:
            self._process, self._reached = os.getpid(), -1 if step is None else step

    def note_nothing_to_restore(self) -> None:
        self._last = None
        self.note_latest(None)

    def note_damage(self, name: str) -> None:
        self._passed_over.add(name)
        self._catalog.forget(name)
        self._catalog.note_damage(None)

    def carry_on_from(self, step: int, entry: Entry | None) -> None:
        self._process, self._reached, self._last = os.getpid(), step, entry
        if entry:
            self._own[step] = entry.fingerprint
            self.attempted.discard(entry.identity)
            self._passed_over.discard(entry.listed.name)

    def take_over(self, earlier: "Lineage") -> None:
        """Go on where another store of the same run and folder left off, unless this one has begun."""
        if self._last is None and earlier._last is not None:
            self._process, self._reached, self._last = earlier._process, earlier._reached, earlier._last
            self._own, self._passed_over = dict(earlier._own), set(earlier._passed_over)
            self.written, self.attempted = earlier.written, set(earlier.attempted)

    def is_at(self, step: int) -> bool:
        """Whether this is the step that the store saved or restored last."""
        return self._last is not None and self._reached == step

    def owns(self, entry: Entry) -> bool:
        return self._own.get(entry.listed.step) == entry.fingerprint or entry.identity in self.attempted

    def may_repeat(self, step: int) -> bool:
        """Whether the step has a file, and saving the same content again would be in order.

        It is also below later steps if they are news to this store, as they are to a rank that lags.
        """
        if self._catalog.entry(name_of(step)) is None:
            return False
        is_news = self._reached is not None and step > self._reached
        return is_news or not any(
            self._catalog.is_sound(each.listed.name) for each in self._catalog.after(step)
        )

    def require_next(self, step: int) -> None:
        """Refuse new content at this step unless it carries on the folder's run."""
        catalog = self._catalog
        for listed in catalog.newest_first():
            if (entry := catalog.entry(listed.name)) is None or entry.saved is None:
                continue
            if listed.step <= step and not self._is_another_runs(entry):
                return
            if not catalog.is_sound(listed.name):
                continue
            if listed.step > step:
                advice = (
                    "restore that first, save to another folder, or pass rewind=True to delete the later "
                    "checkpoints"
                )
                raise CheckpointError(
                    f"step {step} is below {entry.saved.path}", remedy=Remedy("rewind", advice, True)
                )
            raise CheckpointError(
                f"another run is saving in {catalog.folder}: it wrote {listed.name}, which this store "
                f"neither saved nor restored, so step {step} was not saved. Give each run a folder of its "
                "own, or restore that checkpoint first"
            )

    def require_replaceable(self, entry: Entry) -> None:
        """A run that went back to before a damaged file gets to its step again, and must be able to save."""
        name = entry.listed.name
        if entry.foreign and entry.listed.step not in self._own and name not in self._passed_over:
            what = "is no checkpoint"
        elif not self.owns(entry) and self._catalog.is_sound(name):
            what = "holds other content, which this store neither saved nor restored"
        else:
            return
        advice = "restore the folder's run first, save to another folder, or pass rewind=True to replace it"
        raise CheckpointError(f"{self._catalog.folder / name} {what}", remedy=Remedy("rewind", advice, True))

    def _is_another_runs(self, entry: Entry) -> bool:
        # A forked child is like a new store: its siblings may have saved before it.
        if self._reached is None or self._process != os.getpid() or self.owns(entry):
            return False
        if self._last is None:
            # No running store writes an older format.
            return entry.listed.step > self._reached and entry.format_version == FORMAT_VERSION
        if entry.listed.step > self._reached:
            return True
        # Another run has rewound the folder if this one's last file has given way to a newer one.
        now = self._catalog.entry(self._last.listed.name)
        gone = now is None or (now.saved is not None and not self.owns(now))
        return gone and entry.status.modified >= self._last.status.modified
