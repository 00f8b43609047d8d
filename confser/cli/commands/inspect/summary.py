"""What `inspect` reports, as plain data. It reads no array, and does without classes that are missing."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

from confser import serial
from confser.checkpoint import (
    BLUEPRINT_KEY,
    UNTAGGED,
    ArrayInfo,
    CheckpointIndex,
    join,
    nodes,
    versioned_classes,
)
from confser.cli.inputs import sources
from confser.cli.output.describing import Report as Report
from confser.cli.output.describing import about_array, as_call
from confser.errors import ConfigError
from confser.serial import MigrationStep
from confser.serial.layouts import tokens_in
from confser.serial.registry import REGISTRY
from confser.serial.values import TAG, VERSION, children


def of_config(config: Any, written: Any, migrations: Sequence[MigrationStep]) -> Report:
    versions = _versions([written, _implied_headers(config, written, migrations)])
    report: Report = {"runs": [], "optimizers": [], "configs": {"": as_call(config)}, "versions": versions}
    return report | _of_trainers().of_config(config) if _has_ours(versions) else report


def of_checkpoint(index: CheckpointIndex) -> Report:
    configs = {path: _loaded(tree) for path, tree in index.configs.items()}
    versions = _versions(index.configs.values())
    runs, optimizers = _of_trainers().of_checkpoint(index, configs) if _has_ours(versions) else ([], [])
    described = [each["path"] for each in (*runs, *optimizers)]

    def others(entries: Iterable[tuple[str, Any]]) -> Iterable[tuple[str, Any]]:
        return (entry for entry in entries if not any(sources.is_under(entry[0], at) for at in described))

    return {
        "format": index.format_version,
        "environment": index.environment,
        "metrics": index.metrics,
        "runs": runs,
        "optimizers": optimizers,
        "configs": {path: as_call(config) for path, config in configs.items() if path not in described},
        "arrays": {path: about_array(info) for path, info in others(index.arrays.items())},
        "values": dict(others(_plain_values(index.tree, ""))),
        "versions": [*versions, *_module_versions(index.tree)],
    }


def _module_versions(tree: Any) -> list[Report]:
    """From the notes of versioned modules, with no need for their library."""
    found = set()
    for value in sources.values_in(tree):
        notes = value.get(nodes.NOTES) if isinstance(value, dict) else None
        for tag, noted in ((notes.get(nodes.VERSIONS) if isinstance(notes, dict) else None) or {}).items():
            # torch's modules note the paths of each version.
            found |= {(tag, int(version)) for version in (noted if isinstance(noted, dict) else [noted])}
    installed = {name: each.version for each in versioned_classes().values() for name in each.names}
    return [
        {"tag": tag, "version": version, "installed": installed.get(tag)}
        for tag, version in sorted(found)
        if not tag.startswith(UNTAGGED)
    ]


def _has_ours(versions: list[Report]) -> bool:
    return any(each["tag"].startswith("confser.") for each in versions)


def _of_trainers() -> Any:
    """Imported only for files that need it, since the trainer and the layers take as long as all the rest."""
    return import_module("confser.cli.commands.inspect.run_summary")


def _loaded(tree: Any) -> Any:
    with suppress(ConfigError):  # One from a newer release is shown as it was written.
        return serial.from_dict(tree, opaque=True)
    return tree


def _plain_values(tree: Any, path: str) -> Iterable[tuple[str, str]]:
    is_mapping = isinstance(tree, dict)
    if isinstance(tree, ArrayInfo) or (is_mapping and TAG in tree):
        return
    items = tree._asdict() if hasattr(tree, "_asdict") else dict(children(tree))
    tokens = tokens_in(items)  # A format 1 file has them.
    is_nested = any(isinstance(item, dict | list | tuple | ArrayInfo) for item in items.values())
    if is_mapping or tokens or is_nested:
        for key, item in items.items():
            if key in tokens:
                yield join(path, key), "***"
            elif key != BLUEPRINT_KEY:
                yield from _plain_values(item, join(path, key))
    else:
        yield path, as_call(tree)


def _implied_headers(config: Any, written: Any, migrations: Sequence[MigrationStep]) -> list[Report]:
    """The tags and versions of the classes that only annotations name."""
    found = {
        serial.tag_of(part): serial.version_of(part)
        for _, part in serial.walk(config)
        if serial.is_config(part)
    }
    found |= {migration.tag: migration.from_version for migration in reversed(migrations)}
    named = {
        REGISTRY[tag].tag if (tag := node[TAG]) in REGISTRY else tag for node in sources.tagged_in(written)
    }
    named |= {migration.new_tag for migration in migrations}
    return [{TAG: tag, VERSION: version} for tag, version in found.items() if tag not in named]


def _versions(trees: Iterable[Any]) -> list[Report]:
    """Each class as it was written, beside the version that is installed, if any."""
    found = {(node[TAG], node.get(VERSION, 1)) for tree in trees for node in sources.tagged_in(tree)}
    return [
        {"tag": tag, "version": version, "installed": REGISTRY[tag].version if tag in REGISTRY else None}
        for tag, version in sorted(found, key=str)
    ]
