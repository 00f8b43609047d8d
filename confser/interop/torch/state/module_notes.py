"""What a saved module says of its classes, and of the edits that it has had."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

from confser.checkpoint import config_of, nodes, record_of
from confser.interop.torch import internals
from confser.interop.torch.state.module_table import ModuleTable

T = TypeVar("T")

CONFIG = "config"


def class_notes(table: ModuleTable) -> dict[str, Any]:
    """For each tag and version, the paths of such modules; and the config from which the root was built."""
    wrappers = {id(wrapper) for _, wrapper in table.wrappers}
    paths: dict[type, list[str]] = {}
    for _, path, module in table.places:
        if id(module) not in wrappers:
            paths.setdefault(type(module), []).append(path)
    versions: dict[str, dict[int, list[str]]] = {}
    for cls, own in paths.items():
        for tag, version in record_of(cls).items():
            versions.setdefault(tag, {}).setdefault(version, []).extend(own)
    config = config_of(table.modules[""])
    return {nodes.VERSIONS: versions} | ({} if config is None else {CONFIG: config})


def records_in(notes: Mapping[str, Any]) -> dict[str, dict[str, int]]:
    """The version under each tag, for each path."""
    records: dict[str, dict[str, int]] = {}
    for tag, by_version in (notes.get(nodes.VERSIONS) or {}).items():
        for version, paths in by_version.items():
            for path in paths:
                records.setdefault(path, {})[tag] = int(version)
    return records


def state_dict_notes(state_dict: Any) -> dict[str, Any]:
    """What torch's own state dict says of its modules. It is bare if none of them was versioned."""
    classes = by_tag(internals.classes_in(state_dict))
    return {"versions": internals.versions_in(state_dict), nodes.VERSIONS: classes or None}


def by_tag(records: Mapping[str, Mapping[str, int]]) -> dict[str, dict[int, list[str]]]:
    """The inverse of `records_in`."""
    found: dict[str, dict[int, list[str]]] = {}
    for path, record in records.items():
        for tag, version in record.items():
            found.setdefault(tag, {}).setdefault(version, []).append(path)
    return found


def plainly_named(by_name: Mapping[str, T], saved: Collection[str], table: ModuleTable) -> dict[str, T]:
    """The names in a state dict show the wrappers that its module had, which the target need not have."""

    def uncompiled(name: str) -> str:
        return ".".join(part for part in str(name).split(".") if part != internals.COMPILED)

    names, found = list(map(uncompiled, saved)), {uncompiled(name): each for name, each in by_name.items()}
    if names and all(name.startswith("module.") for name in names) and "module" not in table.modules:
        return {name.partition(".")[2]: each for name, each in found.items()}
    return found if table.tensors.keys() >= set(names) else table.plainly_named(found)


def with_parents(paths: set[str]) -> set[str]:
    parents = {path.rpartition(".")[0] for path in paths} - paths
    return paths | with_parents(parents) if parents else paths


def under(names: Iterable[str], paths: Iterable[str]) -> list[str]:
    """The names that are one of the paths, or lie in one."""
    prefixes = tuple(f"{path}." if path else "" for path in paths)
    return [name for name in names if f"{name}.".startswith(prefixes)] if prefixes else []
