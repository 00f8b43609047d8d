"""Lightning's checkpoints, at any path or URL that it takes: writing, checking and choosing them."""

import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import IO, Any

import torch
from fsspec.core import url_to_fs
from fsspec.utils import get_protocol
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from confser.checkpoint import DamageError, replacing
from confser.errors import CheckpointError, ConfserWarning
from confser.interop import seals
from confser.interop.lightning import internals

KEY = "confser"
"""Of the checkpoint's dict."""
_FULL_ONLY = ("callbacks", "optimizer_states", "lr_schedulers", KEY)


def is_local(path: str) -> bool:
    return bool(get_protocol(path) == "file")


def exists(path: str) -> bool:
    fs, inner = url_to_fs(path)
    return bool(fs.exists(inner))


def is_sharded(path: str) -> bool:
    return is_local(path) and os.path.isdir(url_to_fs(path)[1])


@contextmanager
def _written(path: str) -> Iterator[IO[bytes]]:
    fs, inner = url_to_fs(path)
    fs.makedirs(os.path.dirname(inner), exist_ok=True)
    if is_local(path):
        if os.path.islink(inner):  # `save_last="link"` left it, and the file that it leads to must stay.
            os.unlink(inner)
        with replacing(inner) as file:
            yield file
    else:
        with fs.transaction, fs.open(inner, "wb") as file:
            yield file


class SealingIO(TorchCheckpointIO):
    """Writes the same `torch.save` file, durably and with a seal, and checks a file before it is loaded."""

    facts: dict[str, Any] | None = None
    checked: str | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise TypeError("Lightning's own checkpoint files take no storage_options")
        with _written(str(path)) as file:
            seals.write_sealed(file, self.facts or {}, lambda sealed: torch.save(checkpoint, sealed))

    def load_checkpoint(self, path: Any, *args: Any, **options: Any) -> dict[str, Any]:
        checked, self.checked = self.checked, None
        if str(path) != checked and not str(path).startswith("http"):
            check(str(path))
        return super().load_checkpoint(path, *args, **options)


def check(path: str, *, read_all: bool = True) -> dict[str, Any] | None:
    fs, inner = url_to_fs(path)
    if is_sharded(path):
        return (seals.check_folder if read_all else seals.facts_of_folder)(Path(inner))
    with fs.open(inner, "rb") as file:
        return (seals.check_file if read_all else seals.facts_of_file)(file, path)


def _spare_of(path: str) -> str:
    stem, ending = os.path.splitext(path)
    return f"{stem}.before{ending}"


def _resumes(path: str) -> Any:
    with suppress(CheckpointError, OSError):
        return (check(path, read_all=False) or {}).get("resumes")


def keep_spare(path: str) -> None:
    """An exact checkpoint gets a second name, before one from the midst of a step takes its place."""
    if _resumes(path) == "exactly" and not is_sharded(path):
        drop_spare(path)
        fs, inner = url_to_fs(path)
        with suppress(OSError):  # Not every disk has hard links.
            (os.link if is_local(path) else fs.copy)(inner, _spare_of(inner))


def drop_spare(path: str) -> None:
    fs, inner = url_to_fs(_spare_of(path))
    if _resumes(_spare_of(path)):
        fs.rm(inner)


@dataclass
class Choice:
    """What `fit` resumes from, and what rank 0 must tidy up before the run goes on."""

    path: Any = None
    folders: list[str] = field(default_factory=list)
    facts: dict[str, Any] | None = None
    in_the_way: dict[str, str] = field(default_factory=dict)
    """Each with the ending that its name gets."""
    loading: dict[str, Any] = field(default_factory=dict)
    """What the script passed to `fit` for `torch.load`."""


def folders_of(trainer: Any) -> list[str]:
    callbacks = [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]
    callbacks.sort(key=lambda each: not each.save_last)
    folders = [str(internals.folder_of(each, trainer)) for each in callbacks]
    return list(dict.fromkeys(folders)) or [os.path.join(trainer.default_root_dir, "checkpoints")]


def _listed(folders: list[str], trainer: Any) -> Iterator[str]:
    endings = {".ckpt"} | {getattr(each, "FILE_EXTENSION", ".ckpt") for each in trainer.checkpoint_callbacks}
    for folder in folders:
        fs, inner = url_to_fs(folder)
        fs.invalidate_cache()
        for name in sorted(fs.ls(inner, detail=False)) if fs.exists(inner) else ():
            if name.endswith(tuple(endings)) and not (is_local(folder) and os.path.islink(name)):
                yield os.path.join(folder, os.path.basename(name))


def last_serial(trainer: Any) -> int:
    """Saves are numbered, since neither the step nor a file's time tells which of two runs' is the newer."""
    serials = [0]
    for path in _listed(folders_of(trainer), trainer):
        with suppress(CheckpointError, OSError):
            serials.append(_serial(check(path, read_all=False)))
    return max(serials)


def _serial(facts: dict[str, Any] | None) -> int:
    serial = (facts or {}).get("serial")
    return serial if isinstance(serial, int) else 0


def choose(trainer: Any, wanted: Any) -> Choice:
    path = str(wanted)
    if wanted is None or path in ("best", "hpc") or path.startswith(("http", "registry")):
        return Choice(wanted)
    fs, inner = url_to_fs(path)
    if path == "last":
        choice = _newest_sound(folders_of(trainer), trainer)
        has_new_folder = trainer.loggers and any(not each.dirpath for each in trainer.checkpoint_callbacks)
        if choice.path is None and has_new_folder and getattr(trainer.loggers[0], "version", 0):
            warnings.warn(
                f"the run starts afresh, since {choice.folders[0]} has no checkpoint. If its logger makes a "
                "new version at each start, give ModelCheckpoint a dirpath",
                ConfserWarning,
                stacklevel=3,
            )
    elif fs.isdir(inner) and not path.rstrip("/").endswith(".ckpt") and not fs.exists(f"{inner}/meta.pt"):
        choice = _newest_sound([path], trainer)
        if choice.path is None and fs.ls(inner) and path not in folders_of(trainer):
            raise CheckpointError(f"{path} is not empty, but holds no checkpoint")
    else:
        has_spare = _resumes(path) == "roughly" and _resumes(_spare_of(path)) and not trainer.accept_inexact
        if has_spare:
            wanted = _spare_of(path)
            message = f"{path} was saved in the midst of a step. It is passed over for {wanted}"
            warnings.warn(message, ConfserWarning, stacklevel=3)
        choice = Choice(wanted)
        if is_sharded(path) or _is_torchs(trainer):
            check(str(wanted))
    if isinstance(trainer.strategy.checkpoint_io, SealingIO):
        trainer.strategy.checkpoint_io.checked = str(choice.path)
    return choice


def _is_torchs(trainer: Any) -> bool:
    """A script's own `CheckpointIO` may have a format of its own."""
    io = trainer.strategy.checkpoint_io
    return type(getattr(io, "checkpoint_io", io)) in (SealingIO, TorchCheckpointIO)


def _newest_sound(folders: list[str], trainer: Any) -> Choice:
    damaged: dict[str, CheckpointError] = {}

    def checked(path: str, read_all: bool) -> dict[str, Any] | None:
        try:
            return check(path, read_all=read_all) if is_sharded(path) or _is_torchs(trainer) else None
        except CheckpointError as error:
            damaged[path] = error
            return None

    listed = {path: checked(path, False) for path in _listed(folders, trainer)}
    order = _newest_first(
        {path: facts for path, facts in listed.items() if path not in damaged}, bool(damaged)
    )
    found = next((path for path in order if checked(path, True) or path not in damaged), None)
    is_first = len(listed) == 1 and all(isinstance(each, seals.UnfinishedError) for each in damaged.values())
    if damaged and not (found or is_first):
        raise DamageError("there is no sound checkpoint to resume: " + "; ".join(map(str, damaged.values())))
    choice = Choice(found, folders, listed[found] if found else None)
    for path, facts in listed.items():
        # The rest of its own save is checked too, as that may hold the best checkpoint.
        if path != found and facts and _serial(facts) == _serial(choice.facts) and path not in damaged:
            checked(path, True)
        is_later = facts and facts.get("resumes") == "roughly" and _serial(facts) > _serial(choice.facts)
        if path in damaged or is_later:
            choice.in_the_way[path] = "damaged" if path in damaged else "unfinished"
            problem = damaged.get(path) or f"{path} was saved in the midst of a step"
            warnings.warn(f"{problem}. It is passed over", ConfserWarning, stacklevel=4)
    return choice


def _newest_first(listed: dict[str, dict[str, Any] | None], has_damage: bool) -> list[str]:
    def is_last(path: str) -> bool:
        return os.path.basename(path).startswith(ModelCheckpoint.CHECKPOINT_NAME_LAST)

    def time_of(path: str) -> Any:
        fs, inner = url_to_fs(path)
        return fs.modified(inner)

    sealed = [path for path, facts in listed.items() if facts and facts.get("resumes")]
    sealed.sort(key=lambda path: (listed[path]["resumes"] == "exactly", _serial(listed[path]), is_last(path)))  # type: ignore[index]
    # Nothing tells what a file with no seal holds, so Lightning's rule goes: the latest one named "last".
    plain = [path for path, facts in listed.items() if facts is None]
    plain = sorted(
        plain if has_damage or any(map(is_last, listed)) else [],
        key=lambda path: (is_last(path), time_of(path)),
    )
    if plain and sealed and is_last(plain[-1]) and time_of(plain[-1]) > max(map(time_of, sealed)):
        sealed.append(plain.pop())
    return (plain + sealed)[::-1]


def tidy(choice: Choice, trainer: Any) -> None:
    """Set aside what would take the names of new files, and finish the save that the run was killed in."""
    for path, ending in choice.in_the_way.items():
        fs, inner = url_to_fs(path)
        names = (f"{inner}.{ending}{number or ''}" for number in count())
        fs.mv(inner, next(name for name in names if not fs.exists(name)), recursive=is_sharded(path))
    if not choice.facts:
        return
    ours = {tag_of(folder): folder for folder in choice.folders}

    def paths(key: str) -> Iterator[tuple[str, Any]]:
        """Only files of this script's own folders, whatever the seal names."""
        for tag, name, *rest in choice.facts.get(key, ()):  # type: ignore[union-attr]
            if (
                tag in ours
                and name == os.path.basename(name)
                and name.endswith(os.path.splitext(choice.path)[1])
            ):
                yield os.path.join(ours[tag], name), rest

    for path, (weights_only, has_later_weights) in paths("saves"):
        if not exists(path) or _serial(check(path, read_all=False)) < _serial(choice.facts):
            _copy(choice, path, weights_only, has_later_weights)
    for path, _ in paths("removes"):
        trainer.strategy.checkpoint_io.remove_checkpoint(path)


def tag_of(folder: str) -> str:
    """Tells a run's folders apart, also after the run has been moved."""
    return os.path.basename(folder.rstrip("/"))


def _copy(choice: Choice, path: str, weights_only: bool, has_later_weights: bool) -> None:
    if is_sharded(choice.path):
        shutil.rmtree(path, ignore_errors=True)
        shutil.copytree(choice.path, path)
        return
    whole = TorchCheckpointIO().load_checkpoint(choice.path, **choice.loading)
    if has_later_weights:
        whole["state_dict"].update(whole[KEY]["weights"])
    io = SealingIO()
    io.facts = {**(choice.facts or {}), "resumes": None if weights_only else "exactly"}
    io.save_checkpoint(
        {key: each for key, each in whole.items() if not (weights_only and key in _FULL_ONLY)}, path
    )
