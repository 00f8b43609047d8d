"""`confser migrate`."""

import difflib
import itertools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgpack

from confser import checkpoint, serial
from confser.checkpoint import SHARDS_SUFFIX, ForeignFileError
from confser.cli import importing, sources
from confser.cli.messages import explain, naming, tell
from confser.cli.output import counted, print_json, say
from confser.cli.retyping import leaves_out, nearest, respelt
from confser.cli.sources import Kind
from confser.errors import CheckpointError, ConfigError, ConfserError
from confser.serial import MigrationStep
from confser.serial.formats import SCHEMA_KEY
from confser.serial.registry import REGISTRY
from confser.serial.values import TAG

_CONFIG_SUFFIXES = (".json", *sources.MSGPACK_SUFFIXES)


class _Plan(NamedTuple):
    steps: list[str]
    diff: list[str]
    write: Callable[[Callable[[], None]], None]
    """Does all that can fail for what the file holds, calls its argument, and then replaces the file."""


def migrate(paths: Sequence[Path], check: bool, dry_run: bool, as_json: bool) -> bool:
    """Whether every file could be read, and under `check` whether all are up to date."""
    results = []
    for path in _files(paths):
        results.append(result := _migrate_file(path, apply=not (check or dry_run)))
        if not as_json:
            _show(result, dry_run)
    statuses = [result["status"] for result in results]
    if as_json:
        print_json({"files": results})
    else:
        counts = [f"{statuses.count(status):,} {status}" for status in dict.fromkeys(statuses)]
        say(f"{counted(len(results), 'file')}: {', '.join(counts)}")
    return "failed" not in statuses and not (check and "out of date" in statuses)


def _files(paths: Sequence[Path]) -> list[Path]:
    files = []
    for path in paths:
        found = list(_search(path)) if path.is_dir() else [path]
        if not found:
            raise ConfserError(f"the folder {path} holds no config and no checkpoint")
        files += found
    return files


def _search(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name.endswith(SHARDS_SUFFIX):
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _search(path)
        elif path.is_file() and _is_ours(path):
            yield path


def _is_ours(path: Path) -> bool:
    """A folder may also hold data, JSON Schemas and other programs' files. A damaged file counts."""
    if path.suffix.lower() in _CONFIG_SUFFIXES:
        content = path.read_bytes().replace(b"\0", b"")
        return TAG.encode() in content and b'"$defs"' not in content and not importing.is_dl4j(path)
    if path.suffix.lower() not in sources.CHECKPOINT_SUFFIXES:
        return False
    try:
        checkpoint.read_index(path)
    except CheckpointError as error:
        return not isinstance(error, ForeignFileError)
    return True


def _migrate_file(path: Path, apply: bool) -> dict[str, Any]:
    result: dict[str, Any] = {"path": path, "status": "up to date", "steps": [], "diff": []}
    try:
        kind = sources.kind_of(path)
        if kind is Kind.DL4J:
            raise ConfserError(f"{path} is a DL4J file; `confser convert` makes a checkpoint of it")
        plan = _plan_config(path, kind) if kind.is_config else _plan_checkpoint(path)
        if plan.steps:
            result |= {"status": "out of date", "steps": plan.steps, "diff": plan.diff}
            if apply:
                plan.write(lambda: result.update(backup=_back_up(path)))
                result["status"] = "migrated"
    except (ConfserError, OSError) as error:
        result |= {"status": "failed", "problem": explain(error)}
    return result


def _upgrade(tree: Any) -> tuple[Any, list[str]]:
    """The config, and what is out of date in how it was written: old versions, and former tags."""
    steps: list[MigrationStep] = []
    config = serial.from_dict(tree, steps=steps)
    tags = dict.fromkeys(node[TAG] for node in sources.tagged_in(tree))
    renamed = [
        f"{tag} is now {REGISTRY[tag].tag}" for tag in tags if tag in REGISTRY and REGISTRY[tag].tag != tag
    ]
    return config, [*renamed, *map(str, steps)]


def _plan_config(path: Path, kind: Kind) -> _Plan:
    sources.read_config(path)
    old, content = sources.read_tree(path), path.read_bytes()
    config, steps = _upgrade(old)
    new = serial.to_dict(config)
    if isinstance(old, dict) and SCHEMA_KEY in old:
        new = {SCHEMA_KEY: old[SCHEMA_KEY], **new}
    # A file that confser wrote goes on having every field.
    if any(map(leaves_out, sources.tagged_in(old))):
        with suppress(ConfigError):
            if serial.from_dict(short := nearest(old, new)) == config:
                new = short
    if kind is Kind.JSON:
        encoding = json.detect_encoding(content)
        before = content.decode(encoding)
        after = respelt(before, new)
        content = after.encode(encoding)
    else:
        before, after, content = _as_json(old), _as_json(new), msgpack.packb(new)

    def write(back_up: Callable[[], None]) -> None:
        back_up()
        sources.write_bytes(path, content)

    return _Plan(steps, _diff(before, after), write)


def _plan_checkpoint(path: Path) -> _Plan:
    index = checkpoint.read_index(path)
    all_steps, lines = [], []
    for place, tree in index.configs.items():
        with naming(f"{path}, at {place!r}" if place else path):
            config, steps = _upgrade(tree)
        if steps:
            all_steps += [f"{place}: {step}" if place else step for step in steps]
            lines += _diff(_as_json(tree), serial.to_json(config))
    return _Plan(all_steps, lines, partial(checkpoint.migrate, path))


def _as_json(tree: Any) -> str:
    return json.dumps(tree, indent=2, ensure_ascii=False, default=repr)


def _diff(before: str, after: str) -> list[str]:
    return list(difflib.unified_diff(before.splitlines(), after.splitlines(), n=2, lineterm=""))[2:]


def _back_up(path: Path) -> Path:
    """Copy the file, durably, to a name that is free and that no folder takes for a checkpoint's."""
    names = (f"{path.name}.bak{number if number > 1 else ''}" for number in itertools.count(1))
    backup = next(path.with_name(name) for name in names if not os.path.lexists(path.with_name(name)))
    with checkpoint.replacing(backup) as copy:
        if os.name == "posix":  # Before it has content, in case the original is private.
            os.fchmod(copy.fileno(), path.stat().st_mode & 0o777)
        sources.copy_whole(path, copy)
    return backup


def _show(result: dict[str, Any], with_diff: bool) -> None:
    if result["status"] == "failed":
        tell(f"error: {result['problem']}")
    elif result["steps"]:
        kept = f"; the original is {result['backup'].name}" if "backup" in result else ""
        say(f"{result['path']}: {result['status']}{kept}")
        for line in (*result["steps"], *(result["diff"] if with_diff else ())):
            say(f"  {line.expandtabs(4)}")
