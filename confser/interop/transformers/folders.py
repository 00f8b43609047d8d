"""Which of a run's checkpoint folders to resume from."""

import warnings
from itertools import count
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object

from confser.checkpoint import DamageError
from confser.errors import CheckpointError, ConfserWarning
from confser.interop import seals


def choose(resume: Any, args: Any) -> Path | None:
    """Rank 0 reads the files, and tells the others."""
    if not resume:
        return None
    outcome: Any = None
    if args.process_index == 0:
        try:
            outcome = _chosen(Path(args.output_dir if resume is True else resume), resume is True)
        except (CheckpointError, OSError) as error:
            outcome = error
    outcome = gather_object([outcome])[0]
    if isinstance(outcome, Exception):
        raise outcome
    return outcome  # type: ignore[no-any-return]


def spare_of(folder: Path) -> Path:
    """Where a checkpoint waits while its step is saved again. The Hub's uploads leave such a name out."""
    return folder.with_name(f"_{folder.name}")


def _chosen(path: Path, is_output: bool) -> Path | None:
    if not (is_output or path.is_dir()):
        raise CheckpointError(f"there is no checkpoint folder {path}")
    is_one = seals.STEP_FOLDER.fullmatch(path.name) or (path / seals.SEAL_NAME).exists()
    if not is_output and (is_one or ((path / seals.TRAINER_STATE).exists() and not _steps(path))):
        seals.check_folder(path)
        return path
    if not is_output and not _steps(path) and seals.files_in(path):
        raise CheckpointError(f"{path} is not empty, but holds no checkpoint")
    return _newest_sound(path)


def _steps(output: Path) -> list[int]:
    names = (each.name.removeprefix("_") for each in output.glob("*checkpoint-*") if each.is_dir())
    return sorted({int(match[1]) for match in map(seals.STEP_FOLDER.fullmatch, names) if match}, reverse=True)


def _newest_sound(output: Path) -> Path | None:
    unsound: dict[Path, CheckpointError] = {}
    found = None
    folders = [output / f"checkpoint-{step}" for step in _steps(output)]
    for folder in (each for usual in folders for each in (usual, spare_of(usual)) if each.exists()):
        try:
            seals.check_folder(folder)
        except CheckpointError as error:
            unsound[folder] = error
        else:
            found = folder
            break
    # A run that was killed in its first save has nothing to lose.
    is_first = len(unsound) == 1 and isinstance(next(iter(unsound.values())), seals.UnfinishedError)
    if unsound and not (found or is_first):
        raise DamageError(f"{output} has no sound checkpoint: " + "; ".join(map(str, unsound.values())))
    for folder, problem in unsound.items():
        # Rotation would count it as a checkpoint, and delete a sound one in its place.
        names = (output / f"_damaged-{number}-{folder.name}" for number in count(1))
        folder.rename(aside := next(name for name in names if not name.exists()))
        warnings.warn(f"{problem}. It is passed over, and is now {aside.name}", ConfserWarning, stacklevel=5)
    return found and found.rename(found.with_name(found.name.removeprefix("_")))
