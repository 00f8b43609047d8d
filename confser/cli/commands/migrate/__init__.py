"""`confser migrate`."""

import difflib
import itertools
import json
import os
import shlex
import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from confser import checkpoint, serial
from confser.checkpoint import SHARDS_SUFFIX, ForeignFileError
from confser.cli.commands.migrate.secrets import masked
from confser.cli.commands.migrate.toml_edits import toml_edits
from confser.cli.commands.migrate.upgrading import rewritten, upgraded_tree
from confser.cli.inputs import dl4j_files, sources
from confser.cli.inputs.config_files import ConfigFile
from confser.cli.inputs.sources import Kind
from confser.cli.output.messages import explain, tell
from confser.cli.output.printing import counted, print_json, say
from confser.errors import CheckpointError, ConfigError, ConfserError, naming
from confser.remote import Url
from confser.serial import MigrationStep
from confser.serial.registry import REGISTRY
from confser.serial.texts import text_of
from confser.serial.values import TAG


class _Plan(NamedTuple):
    outdated: list[str]
    diff: list[str]
    write: Callable[[Callable[[], None]], None]
    """Does all that can fail for what the file holds, calls its argument, and then replaces the file."""


def migrate(paths: Sequence[Path], cls: type | None, check: bool, dry_run: bool, as_json: bool) -> bool:
    """Whether every file could be read, and under `check` whether all are up to date."""
    results = []
    for path in _files(paths, cls is not None):
        results.append(result := _migrate_file(path, cls, apply=not (check or dry_run)))
        if not as_json:
            _show(result, dry_run)
    statuses = [result["status"] for result in results]
    if as_json:
        print_json({"files": results})
    else:
        counts = [f"{statuses.count(status):,} {status}" for status in dict.fromkeys(statuses)]
        say(f"{counted(len(results), 'file')}: {', '.join(counts)}")
    return "failed" not in statuses and not (check and "out of date" in statuses)


def _files(paths: Sequence[Path], untagged: bool) -> list[Path]:
    files = []
    for path in paths:
        found = list(_search(path, untagged)) if path.is_dir() else [path]
        if not found:
            raise ConfserError(f"the folder {path} holds no config and no checkpoint")
        files += found
    return files


def _search(folder: Path, untagged: bool) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name.endswith(SHARDS_SUFFIX):
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _search(path, untagged)
        elif path.is_file() and _is_ours(path, untagged):
            yield path


def _is_ours(path: Path, untagged: bool) -> bool:
    """A folder may also hold data, JSON Schemas and other programs' files. A damaged file counts."""
    if path.suffix.lower() in sources.CONFIG_KINDS:
        content = path.read_bytes().replace(b"\0", b"")
        return (
            (untagged or TAG.encode() in content)
            and b'"$defs"' not in content
            and not dl4j_files.is_dl4j(path)
        )
    if path.suffix.lower() not in sources.CHECKPOINT_SUFFIXES:
        return False
    try:
        checkpoint.read_index(path)
    except CheckpointError as error:
        return not isinstance(error, ForeignFileError)
    return True


def _migrate_file(path: Path, cls: type | None, apply: bool) -> dict[str, Any]:
    result: dict[str, Any] = {"path": path, "status": "up to date", "steps": [], "diff": []}
    try:
        kind = sources.kind_of(path)
        if kind is Kind.DL4J:
            raise ConfserError(f"{path} is a DL4J file; `confser convert` makes a checkpoint of it")
        plan = _plan_config(ConfigFile(path, cls)) if kind.is_config else _plan_checkpoint(path)
        if plan.outdated:
            result |= {"status": "out of date", "steps": plan.outdated, "diff": plan.diff}
            if apply:
                plan.write(lambda: result.update(backup=_back_up(path)))
                result["status"] = "migrated"
    except (ConfserError, OSError) as error:
        result |= {"status": "failed", "problem": explain(error)}
    except MemoryError:
        result |= {"status": "failed", "problem": f"{path}: the state to migrate does not fit in memory"}
    return result


def _outdated(tree: Any, migrations: Sequence[MigrationStep]) -> list[str]:
    """What is out of date in how a config was written: former tags, and old versions."""
    tags = dict.fromkeys(node[TAG] for node in sources.tagged_in(tree))
    renamed = [
        f"{tag} is now {REGISTRY[tag].tag}" for tag in tags if tag in REGISTRY and REGISTRY[tag].tag != tag
    ]
    return [*renamed, *map(str, migrations)]


def _plan_config(file: ConfigFile) -> _Plan:
    migrations: list[MigrationStep] = []
    config = file.load(migrations)
    if not (outdated := _outdated(file.tree, migrations)):
        return _Plan([], [], lambda back_up: None)
    with naming(file.path):
        new = upgraded_tree(file, config)
        before, after = masked(file.tree, config), masked(new, config)
        if file.kind is Kind.TOML:
            edits = list(toml_edits(before, after))
            return _Plan(outdated, edits, lambda back_up: _refuse_toml(file, edits))
        content = rewritten(file, new)
        lines = _diff(_as_text(file, before), _as_text(file, after))

    def write(back_up: Callable[[], None]) -> None:
        back_up()
        with checkpoint.replacing(file.path) as target:
            target.write(content)

    return _Plan(outdated, lines, write)


def _refuse_toml(file: ConfigFile, edits: Sequence[str]) -> None:
    command = ["confser", "convert", str(file.path), str(file.path.with_suffix(".yaml"))]
    raise ConfigError(
        f"{file.path} is out of date, and confser does not write TOML. It still loads. Either run "
        f"`{shlex.join(command)}` with the same --import and --class, which leaves out comments and secrets, "
        "or edit it:" + "".join(f"\n  {edit}" for edit in edits)
    )


def _as_text(file: ConfigFile, tree: Any) -> str:
    if file.kind is Kind.MSGPACK:
        return _as_json(tree)
    return text_of(rewritten(file, tree), "text")


def _plan_checkpoint(path: Path) -> _Plan:
    index = checkpoint.read_index(path)
    due, lines = list(map(str, checkpoint.due_weights_migrations(path))), []
    for place, tree in index.configs.items():
        migrations: list[MigrationStep] = []
        with naming(f"{path}, at {place!r}" if place else path):
            config = serial.from_dict(tree, steps=migrations)
        if outdated := _outdated(tree, migrations):
            due += [f"{place}: {migration}" if place else migration for migration in outdated]
            lines += _diff(_as_json(tree), serial.to_json(config))
    return _Plan(due, lines, partial(checkpoint.migrate, path))


def _as_json(tree: Any) -> str:
    return json.dumps(tree, indent=2, ensure_ascii=False, default=repr)


def _diff(before: str, after: str) -> list[str]:
    return list(difflib.unified_diff(before.splitlines(), after.splitlines(), n=2, lineterm=""))[2:]


def _is_free(path: Path) -> bool:
    return not (path.is_symlink() or path.exists())


def _back_up(path: Path) -> Path:
    """Copy the file, durably, to a name that is free and that no folder takes for a checkpoint's."""
    names = (f"{path.name}.bak{number if number > 1 else ''}" for number in itertools.count(1))
    backup = next(path.with_name(name) for name in names if _is_free(path.with_name(name)))
    with checkpoint.replacing(backup) as copy:
        if os.name == "posix" and not isinstance(path, Url):
            # Before it has content, in case the original is private.
            os.fchmod(copy.fileno(), path.stat().st_mode & 0o777)
        index = checkpoint.read_index(path) if sources.kind_of(path) is Kind.CHECKPOINT else None
        if index and (index.shards or index.packs):
            checkpoint.consolidate(path, copy)  # So that it stands alone.
        else:
            with path.open("rb") as original:
                shutil.copyfileobj(original, copy)
    return backup


def _show(result: dict[str, Any], with_diff: bool) -> None:
    if result["status"] == "failed":
        tell(f"error: {result['problem']}")
    elif result["steps"]:
        kept = f"; the original is {result['backup'].name}" if "backup" in result else ""
        say(f"{result['path']}: {result['status']}{kept}")
        for line in (*result["steps"], *(result["diff"] if with_diff else ())):
            say(f"  {line.expandtabs(4)}")
