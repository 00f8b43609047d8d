"""Finds a folder's latest and best checkpoints, while a writer may be adding and deleting them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from confser.checkpoint.arrays.ranks import Alone, Ranks
from confser.checkpoint.folder.catalog import UNSOUND, Catalog, Check, Entry, name_of
from confser.checkpoint.folder.retention import Best
from confser.checkpoint.read.reader import Reader
from confser.errors import CheckpointError, CorruptCheckpointError, Problem

T = TypeVar("T")

_LOOKING = "looking for the latest checkpoint"


class SoundStep(NamedTuple, Generic[T]):
    step: int
    entry: Entry
    result: T
    damage: dict[str, str]
    """What is wrong with each later file, by its name."""


def find_latest(
    catalog: Catalog, ranks: Ranks, read: Callable[[Path], T], check: Check
) -> SoundStep[T] | None:
    """The highest step on which `read` meets no damage. To `check` it first, ranks divide its shards."""
    damage: dict[str, str] = {}
    steps = list(_as_rank_0_finds(ranks, catalog.steps))
    while steps:
        step = steps.pop()
        name, entries = name_of(step), list[Entry | None]()
        ranks.together(_LOOKING, partial(_look_up, catalog, name, entries))
        (entry,) = entries
        try:
            if check is not Check.NOTHING:
                checks = ranks.together(_LOOKING, partial(_damage_in, catalog, name, entry, ranks, check))
            else:
                checks = [_absence(catalog, name, entry)]
            if problem := next(filter(None, checks), None):
                raise CorruptCheckpointError(problem)
            assert entry
            return SoundStep(step, entry, read(catalog.folder / name), damage)
        except CheckpointError as error:
            if ranks.size > 1 and not isinstance(error, UNSOUND):
                raise  # Perhaps on this rank alone, which must then wait for no other.
            try:
                has_changed = _as_rank_0_finds(ranks, partial(_has_changed, catalog, name, entry))
            except CheckpointError:
                if isinstance(error, UNSOUND):
                    raise
                has_changed = False  # The first failure may say what has become of the target.
            if has_changed:
                damage, steps = {}, list(_as_rank_0_finds(ranks, catalog.steps))
            elif isinstance(error, UNSOUND):
                damage[name] = error.worded(lambda remedy: "")
            else:
                raise
    if damage:
        raise CorruptCheckpointError(
            f"no checkpoint in {catalog.folder} is sound; to start afresh, move them",
            problems=tuple(Problem(message, name) for name, message in damage.items()),
        )
    return None


def find_best(catalog: Catalog, metric: str, mode: str | None) -> Path | None:
    """With no `mode`, it is the one that the folder's files have last recorded for the metric."""
    while True:
        surprises = catalog.surprises
        entries = catalog.all_entries()
        recorded = {name: mode for entry in entries for name, mode in entry.modes.items()}
        policy = Best(metric, 1, mode or recorded.get(metric, "min"))  # type: ignore[arg-type]
        ranked = policy.ranked([entry.saved for entry in entries if entry.saved])
        best = next((each.path for each in ranked if _passes(catalog, each.path.name)), None)
        if catalog.surprises == surprises:
            return best


def _passes(catalog: Catalog, name: str) -> bool:
    if catalog.usual_check is Check.ARRAYS:
        return catalog.is_sound(name)
    entry = catalog.entry(name)
    return bool(entry and entry.sound is not False) and not _damage_in(
        catalog, name, entry, Alone(), Check.INDEX
    )


def _as_rank_0_finds(ranks: Ranks, look: Callable[[], T]) -> T:
    return ranks.consult(_LOOKING, lambda: None, lambda _: [look()] * ranks.size)  # type: ignore[no-any-return]


def _look_up(catalog: Catalog, name: str, entries: list[Entry | None]) -> None:
    entries.append(catalog.entry(name))


def _has_changed(catalog: Catalog, name: str, entry: Entry | None) -> bool:
    """A writer has replaced or deleted the file since it was listed."""
    return entry is None or catalog.entry(name) is not entry


def _absence(catalog: Catalog, name: str, entry: Entry | None) -> str | None:
    return None if entry and entry.status.is_file else f"{catalog.folder / name} leads to no file"


def _damage_in(catalog: Catalog, name: str, entry: Entry | None, ranks: Ranks, check: Check) -> str | None:
    if problem := _absence(catalog, name, entry):
        return problem
    try:
        with Reader(catalog.location(name)) as reader:
            if check is Check.ARRAYS:
                reader.verify_contents(ranks.rank, ranks.size)
            elif ranks.rank == 0:
                reader.require_contents()
    except CheckpointError as error:
        if not isinstance(error, UNSOUND) and not _has_changed(catalog, name, entry):
            raise
        return error.worded(lambda remedy: "")
    return None
