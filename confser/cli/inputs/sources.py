"""Tells what a path holds, and opens it."""

import io
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from enum import StrEnum
from pathlib import Path
from typing import Any, TypeVar

import confser as cs
from confser import checkpoint
from confser.checkpoint import BLUEPRINT_KEY, CheckpointIndex, Checkpoints, File, join
from confser.cli.inputs import dl4j_files
from confser.errors import CheckpointError, ConfserError, listing
from confser.serial.values import TAG, children

T = TypeVar("T")

CHECKPOINT_SUFFIXES = (".h5", ".hdf5")
CHECKPOINT_START = b"\x89CONFSER"
TRAINER_TAG = "confser.TrainerConfig"

# Byte order marks, white space, and the zeros of UTF-16 and UTF-32.
_BEFORE_JSON = b"\xef\xbb\xbf\xfe\xff \t\r\n\0"


class Kind(StrEnum):
    JSON = "JSON config"
    MSGPACK = "msgpack config"
    YAML = "YAML config"
    TOML = "TOML config"
    CHECKPOINT = "checkpoint"
    FOLDER = "folder of checkpoints"
    DL4J = "DL4J model"

    @property
    def is_config(self) -> bool:
        return self in CONFIG_KINDS.values()


CONFIG_KINDS = {
    ".json": Kind.JSON,
    ".yaml": Kind.YAML,
    ".yml": Kind.YAML,
    ".toml": Kind.TOML,
    ".msgpack": Kind.MSGPACK,
    ".mpk": Kind.MSGPACK,
}


def named_kind(path: Path) -> Kind | None:
    """The kind of config that the name says, be it a backup's."""
    return CONFIG_KINDS.get(Path(re.sub(r"\.bak\d*$", "", path.name)).suffix.lower())


def kind_of(path: Path) -> Kind:
    """Any file of no other kind counts as a checkpoint, whose reader then says what it is instead."""
    if path.is_dir():
        return Kind.FOLDER
    if not stat.S_ISREG(path.stat().st_mode):
        raise ConfserError(f"{path} is not a regular file")
    with path.open("rb") as file:
        start = file.read(256)
    if start.startswith(CHECKPOINT_START):
        return Kind.CHECKPOINT
    if dl4j_files.is_dl4j(path):
        return Kind.DL4J
    if b"\xa6@class" in start:
        return Kind.MSGPACK
    looks_like = Kind.JSON if start.lstrip(_BEFORE_JSON).startswith((b"{", b"[")) else Kind.CHECKPOINT
    return named_kind(path) or looks_like


def reports_on(folder: Path, report: Callable[[Path, int], dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """A report on each checkpoint, given with its step. One that a running job has deleted is left out."""
    reported = False
    while not reported:
        if not (steps := Checkpoints(folder).files()):
            others = "" if isinstance(folder, Path) else "; download those of Lightning to check them"
            raise CheckpointError(f"the folder {folder} holds no checkpoint named step-N.h5{others}")
        for listed, step in steps.items():
            result = report(folder / listed.name, step)
            if result["problem"] is None or listed.is_symlink() or listed.exists():
                reported = True
                yield result


def read_checkpoint(path: Path, read: Callable[[File], T], ranks: "cs.Mpi | None" = None) -> T:
    """What `read` makes of the checkpoint that a path stands for, also beside a job that deletes files."""
    if path.is_dir():
        return Checkpoints(path, ranks=ranks).read_latest(lambda latest: read(path / latest.name))
    return read(checkpoint_of(path))


def checkpoint_of(path: Path) -> File:
    """The checkpoint or folder itself, or a checkpoint made in memory from a DL4J zip."""
    kind = kind_of(path)
    if kind.is_config:
        raise CheckpointError(f"{path} is a config, which has no weights; `confser train` makes them")
    return _in_memory(dl4j_files.load(path, {})) if kind is Kind.DL4J else path


def _in_memory(run: "cs.Trainer") -> File:
    file = io.BytesIO()
    run.save(file)
    return file


def load_run(path: Path, dl4j_options: Mapping[str, str], ranks: "cs.Mpi | None" = None) -> "cs.Trainer":
    """The one trainer that a path holds, at its root or further in."""
    if kind_of(path) is Kind.DL4J:
        return dl4j_files.load(path, dl4j_options)
    return read_checkpoint(path, lambda file: _run_in(file, path, ranks), ranks)


def _run_in(file: File, path: Path, ranks: "cs.Mpi | None") -> "cs.Trainer":
    places = [
        place for place, config in checkpoint.read_index(file).configs.items() if config[TAG] == TRAINER_TAG
    ]
    if ranks and places == [""]:
        return cs.Trainer.load(file, executor=ranks)
    runs = (
        [value for value in values_in(checkpoint.load(file)) if isinstance(value, cs.Trainer)]
        if places
        else []
    )
    if len(runs) != 1:
        raise CheckpointError(f"{path} must hold one Trainer, but has {len(runs) or 'none'}")
    return runs[0]


def values_in(tree: Any) -> Iterator[Any]:
    yield tree
    for _, child in children(tree):
        yield from values_in(child)


def objects_in(raw: Any, path: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """The stateful objects of a raw tree, with their paths."""
    if isinstance(raw, dict) and BLUEPRINT_KEY in raw:
        yield path, raw
    for key, child in raw._asdict().items() if hasattr(raw, "_asdict") else children(raw):
        if key != BLUEPRINT_KEY and isinstance(child, dict | list | tuple):
            yield from objects_in(child, join(path, key))


def history_in(index: CheckpointIndex) -> Any:
    """The columns of the first trainer that has a `History`, or None."""
    for _, state in objects_in(index.tree):
        blueprint = state[BLUEPRINT_KEY]
        if blueprint[TAG] == TRAINER_TAG:
            for listener, kept in zip(blueprint["training"]["listeners"], state["listeners"], strict=True):
                if listener[TAG] == "confser.History":
                    return kept
    return None


def tagged_in(tree: Any) -> Iterator[Mapping[str, Any]]:
    """The tagged mappings of a tree as it was written."""
    return (value for value in values_in(tree) if isinstance(value, dict) and isinstance(value.get(TAG), str))


def main_config(file: Path, configs: Mapping[str, Any]) -> str:
    """The path of the config that all of a checkpoint's others are part of."""
    outermost: list[str] = []
    for path in configs:
        if not outermost or not is_under(path, outermost[-1]):
            outermost.append(path)
    if len(outermost) != 1:
        found = f"the configs {listing(outermost)}; `confser convert --part` takes one out"
        raise CheckpointError(f"{file} holds {found if outermost else 'no config'}")
    return outermost[0]


def is_under(path: str, parent: str) -> bool:
    return not parent or path == parent or path.startswith(f"{parent}/")


def require_free(path: Path, force: bool) -> None:
    if path.exists() and not force:
        raise ConfserError(f"{path} exists; add --force to overwrite it")
