"""`verify` and `inspect` for the checkpoints of Lightning and Transformers."""

from pathlib import Path
from typing import Any

from confser.cli.inputs.sources import CHECKPOINT_START
from confser.cli.output.messages import explain
from confser.cli.output.printing import Tables, print_json
from confser.errors import CheckpointError
from confser.interop import seals

_FACTS = ("framework", "step", "epoch", "ranks")


def found_at(path: Path) -> list[Path]:
    """The path itself, or those in it, or none."""
    if not isinstance(path, Path):
        return []
    if _is_one(path):
        return [path]
    if not path.is_dir() or any(path.glob("step-*.h5")):
        return []
    found = [each for each in path.iterdir() if _is_one(each)]
    if not found and (path / seals.SEAL_NAME).is_file():
        return [path]
    # By length first, so that step 10 comes after step 9.
    return sorted(found, key=lambda each: (each.name.startswith("last"), len(each.name), each.name))


def _is_one(path: Path) -> bool:
    if path.is_dir():
        return path.suffix == ".ckpt" or bool(seals.STEP_FOLDER.fullmatch(path.name))
    if path.suffix != ".ckpt" or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(CHECKPOINT_START)) != CHECKPOINT_START


def verify(path: Path) -> dict[str, Any]:
    try:
        facts, problem = _facts(path, seals.check_folder, seals.check_file), None
    except (CheckpointError, OSError) as error:
        facts, problem = None, explain(error)
    report = {"path": path, "sound": problem is None, "edited": False, "problem": problem, "arrays": []}
    return report | {"sealed": facts is not None}


def inspect(paths: list[Path], everything: bool, as_json: bool) -> None:
    reports = list(map(_about, paths))
    if as_json:
        print_json({"kind": "checkpoints of a framework", "checkpoints": reports})
        return
    rows = [
        (
            each["path"].name,
            *(each[name] if each[name] is not None else "" for name in _FACTS),
            each["bytes"],
            _note(each),
        )
        for each in reversed(reports)
    ]
    Tables(everything).show("Checkpoints", rows, ("name", *_FACTS, "bytes", ""))


def _note(report: dict[str, Any]) -> str:
    if report["problem"] or not report["sealed"]:
        return str(report["problem"] or "not written through confser")
    return f"resumes {report['resumes']}" if report["resumes"] else "weights only"


def _about(path: Path) -> dict[str, Any]:
    try:
        facts, problem = _facts(path, seals.facts_of_folder, seals.facts_of_file), None
    except (CheckpointError, OSError) as error:
        facts, problem = None, explain(error)
    files = seals.files_in(path).values() if path.is_dir() else [path]
    report = {name: (facts or {}).get(name) for name in (*_FACTS, "resumes")}
    sealed = None if problem else facts is not None
    return report | {
        "path": path,
        "bytes": sum(each.stat().st_size for each in files),
        "sealed": sealed,
        "problem": problem,
    }


def _facts(path: Path, of_folder: Any, of_file: Any) -> Any:
    if path.is_dir():
        return of_folder(path)
    with path.open("rb") as file:
        return of_file(file, path)
