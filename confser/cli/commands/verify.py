"""`confser verify`."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from confser import checkpoint
from confser.checkpoint import DamageError, EditedError
from confser.cli.inputs import dl4j_files, sources, trainer_folders
from confser.cli.inputs.config_files import ConfigFile
from confser.cli.inputs.sources import Kind
from confser.cli.output.messages import explain, tell
from confser.cli.output.printing import print_json, say
from confser.errors import ConfserError

_EDITED = (
    "was changed with an HDF5 tool, or damaged where only such tools read. It still loads, exactly as it "
    "was saved; `confser convert` to another .h5 makes a sound copy, without the change"
)
_UNSEALED = ", as far as can be told without digests"


def verify(paths: Sequence[Path], cls: type | None, as_json: bool) -> bool:
    """Whether all the files are sound."""
    results = []
    for result in _results(paths, cls):
        results.append(result)
        if not as_json:
            if result["sound"]:
                say(f"{result['path']}: sound{'' if result.get('sealed', True) else _UNSEALED}")
            else:
                tell(f"error: {result['problem']}")
    sound = all(result["sound"] for result in results)
    if as_json:
        print_json({"sound": sound, "files": results})
    return sound


def _results(paths: Sequence[Path], cls: type | None) -> Iterator[dict[str, Any]]:
    for path in paths:
        try:
            if found := trainer_folders.found_at(path):
                yield from map(trainer_folders.verify, found)
            elif path.is_dir():
                yield from sources.reports_on(path, lambda file, step: _result(file, cls))
            else:
                yield _result(path, cls)
        except (ConfserError, OSError) as error:
            yield _report(path, error)


def _result(path: Path, cls: type | None) -> dict[str, Any]:
    try:
        _check(path, cls)
    except (ConfserError, OSError) as error:
        return _report(path, error)
    return _report(path, None)


def _report(path: Path, error: ConfserError | OSError | None) -> dict[str, Any]:
    edited = isinstance(error, EditedError)
    problem = None if error is None else f"{path} {_EDITED}" if edited else explain(error)
    arrays = error.arrays if isinstance(error, DamageError) else []
    return {"path": path, "sound": error is None, "edited": edited, "problem": problem, "arrays": arrays}


def _check(path: Path, cls: type | None) -> None:
    kind = sources.kind_of(path)
    if kind.is_config:
        ConfigFile(path, cls).load()
    elif kind is Kind.DL4J:
        dl4j_files.load(path, {})
        if zipfile.is_zipfile(path):
            _check_zip(path)
    else:
        checkpoint.verify(path)


def _check_zip(path: Path) -> None:
    """An import checks only the entries that it reads."""
    try:
        with zipfile.ZipFile(path) as archive:
            if entry := archive.testzip():
                raise DamageError(f"{path} is damaged: {entry!r} does not match its checksum")
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise DamageError(f"{path} is damaged: {error}") from error
