"""`confser verify`."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from confser import checkpoint
from confser.checkpoint import DamageError
from confser.cli import importing, sources
from confser.cli.messages import explain, tell
from confser.cli.output import print_json, say
from confser.cli.sources import Kind
from confser.errors import ConfserError


def verify(paths: Sequence[Path], as_json: bool) -> bool:
    """Whether all the files are sound."""
    results = []
    for result in _results(paths):
        results.append(result)
        if not as_json:
            if result["sound"]:
                say(f"{result['path']}: sound")
            else:
                tell(f"error: {result['problem']}")
    sound = all(result["sound"] for result in results)
    if as_json:
        print_json({"sound": sound, "files": results})
    return sound


def _results(paths: Sequence[Path]) -> Iterator[dict[str, Any]]:
    for path in paths:
        try:
            if path.is_dir():
                yield from _results(list(sources.checkpoints_in(path).values()))
            else:
                _check(path)
                yield {"path": path, "sound": True, "problem": None, "arrays": []}
        except (ConfserError, OSError) as error:
            arrays = error.arrays if isinstance(error, DamageError) else []
            yield {"path": path, "sound": False, "problem": explain(error), "arrays": arrays}


def _check(path: Path) -> None:
    kind = sources.kind_of(path)
    if kind.is_config:
        sources.read_config(path)
    elif kind is Kind.DL4J:
        importing.load(path, {})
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
