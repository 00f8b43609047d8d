"""Golden files: recorded once for each version, and required to load for ever."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from confser import checkpoint, serial
from confser.errors import ConfserError
from confser.serial import MigrationStep
from confser.serial.config import schema_of
from confser.serial.registry import REGISTRY, namespace_of
from confser.serial.tree import is_tagged
from confser.serial.values import children, identity, is_record
from confser.testing import lock
from confser.testing.assertions import class_to_load, fail_if_any

RECORD = "run pytest with --record-golden, and commit the new files"


class Golden:
    """The golden files under `folder`. With `record`, missing ones are written; none is ever changed.

    Each example has a folder of its own, in which recordings are numbered from 1. A new one is due when
    every one that is there needs a migration.
    """

    def __init__(self, folder: str | os.PathLike[str], *, record: bool = False) -> None:
        self.folder = Path(folder)
        self.record = record

    def __call__(self, config: Any, name: str | None = None) -> None:
        """Assert that every recording of this example loads to `config`. The name defaults to its tag."""
        __tracebackhide__ = True
        folders = self._folders(config, name)
        tree = serial.to_dict(config)
        cls = class_to_load(config)
        is_recorded = False
        for path in (*_recordings(folders, ".json"), *_recordings(folders, ".msgpack")):
            loaded, steps = _load(path, cls=cls)
            fail_if_any(serial.diff(loaded, config), f"{path} loads to another value (loaded -> expected)")
            if not steps and _is_complete(path):
                is_recorded = True
                # Two tags differ here only if one is now an alias of the other.
                changes = serial.diff(json.loads(path.read_bytes()), tree)
                fail_if_any(
                    [change for change in changes if not is_tagged(change.old)],
                    f"{path} is now written differently, with no new version (recorded -> now)",
                )
        if not is_recorded:
            path = self._next_file(folders[0], ".json")
            _write_json(path, tree)
            path.with_suffix(".msgpack").write_bytes(serial.to_msgpack(config))
            short = _without_defaults(config, tree)
            if short != tree and _loads_to(short, config, cls):
                _write_json(path.with_suffix(".short.json"), short)

    def sample(self, cls: type, make: Callable[[], Any]) -> None:
        """Like a call, for a class whose example is generated: `make()` runs only for the first recording.

        After that, the expected value is what the newest recording loads to.
        """
        __tracebackhide__ = True
        recordings = _recordings(self._folders(cls, None), ".json")
        complete = [path for path in recordings if _is_complete(path)]
        if not complete:
            self._require_recording(self.folder / serial.tag_of(cls))
            self(make())
            return
        example, _ = _load(complete[-1])
        self(example, None if type(example) is cls else serial.tag_of(cls))

    def checkpoint(self, tree: Any, name: str) -> None:
        """Assert that every recorded checkpoint of this example loads to `tree`, bit for bit."""
        __tracebackhide__ = True
        folders = self._folders(tree, name)
        is_recorded = False
        for path in _recordings(folders, ".h5"):
            loaded, steps = _load(path)
            fail_if_any(checkpoint.differences(loaded, tree), f"{path} loads to another value")
            is_recorded |= not steps
        if not is_recorded:
            checkpoint.save(self._next_file(folders[0], ".h5"), tree)

    def lock(self, namespace: str) -> None:
        """Assert that each class of a namespace is as its version was recorded, and is in a golden file."""
        __tracebackhide__ = True
        classes = serial.registered_classes(namespace)
        if not classes:
            raise AssertionError(
                f"no class is registered under {namespace!r}; import the module that has them"
            )
        problems = [*self._lost_tags(namespace)]
        for cls in classes.values():
            problems += self._check_schema(cls)
        fail_if_any(problems, f"the schema lock of {namespace!r} fails")
        covered = self._covered_classes()
        fail_if_any(
            [f"{tag} version {serial.version_of(cls)}" for tag, cls in classes.items() if cls not in covered],
            f"these classes are in no golden file; pass an example of each to golden(), {RECORD}",
        )

    def _check_schema(self, cls: type) -> list[str]:
        paths = [folder / f"schema-{serial.version_of(cls)}.json" for folder in self._folders(cls, None)]
        if recorded := next((path for path in paths if path.exists()), None):
            return lock.compare(json.loads(recorded.read_bytes()), cls)
        if not self.record:
            return [f"{paths[0]} is missing; {RECORD}"]
        _write_json(paths[0], lock.describe_class(cls))
        return []

    def _lost_tags(self, namespace: str) -> Iterable[str]:
        for tag in sorted({path.parent.name for path in self.folder.glob("*/schema-*.json")}):
            if namespace_of(tag) == namespace and tag not in REGISTRY:
                yield f"{tag} is no longer registered, so its files cannot load; add it to a class's aliases"

    def _covered_classes(self) -> set[type]:
        """The classes that some recorded config holds in their current version."""
        covered = set()
        for path in _recordings(sorted(self.folder.glob("*/")), ".json"):
            if _is_complete(path) and _names_its_class(path):  # The folder may be shared.
                loaded, steps = _load(path, opaque=True)
                migrated = {id(step.config) for step in steps}
                covered |= {type(config) for _, config in serial.walk(loaded) if id(config) not in migrated}
        return covered

    def _folders(self, value: Any, name: str | None) -> list[Path]:
        """The folder of an example, and then those that it had under earlier tags."""
        if name is not None:
            if not re.fullmatch(r"\w[\w.-]*", name):
                raise ValueError(f"{name!r} names a folder, so use letters, digits, '.', '-' and '_'")
            return [self.folder / name]
        if not (serial.is_config(value) or isinstance(value, type)):
            raise TypeError("only a single config has a default name; pass name=...")
        tag = serial.tag_of(value)
        return [self.folder / each for each in (tag, *REGISTRY[tag].aliases)]

    def _require_recording(self, folder: Path) -> None:
        __tracebackhide__ = True
        if not self.record:
            raise AssertionError(f"{folder} has no golden file for the current version; {RECORD}")

    def _next_file(self, folder: Path, suffix: str) -> Path:
        __tracebackhide__ = True
        self._require_recording(folder)
        folder.mkdir(parents=True, exist_ok=True)
        return folder / f"{max(map(_number, _recordings([folder], suffix)), default=0) + 1}{suffix}"


def _recordings(folders: list[Path], suffix: str) -> list[Path]:
    """Oldest first, where `folders` has the current one first."""
    pattern = re.compile(rf"\d+(\.short)?{re.escape(suffix)}")
    return [
        path
        for folder in reversed(folders)
        for path in sorted(filter(lambda path: pattern.fullmatch(path.name), folder.glob("*")), key=_order)
    ]


def _is_complete(path: Path) -> bool:
    return path.suffixes == [".json"]


def _names_its_class(path: Path) -> bool:
    data = path.read_bytes()
    return b'"@class"' in data and not data.startswith(b'{\n  "@version"')


def _number(path: Path) -> int:
    return int(path.name.partition(".")[0])


def _order(path: Path) -> tuple[int, str]:
    return _number(path), path.name


def _load(path: Path, opaque: bool = False, cls: type | None = None) -> tuple[Any, list[MigrationStep]]:
    __tracebackhide__ = True
    steps: list[MigrationStep] = []
    try:
        if path.suffix == ".h5":
            return checkpoint.load(path, steps=steps), steps
        read = serial.from_msgpack if path.suffix == ".msgpack" else serial.from_json
        return read(path.read_bytes(), cls, steps=steps, opaque=opaque), steps
    except ConfserError as error:
        remedy = "Files that users saved will fail alike: raise the version and add a migration, or an alias."
        raise AssertionError(f"{path} no longer loads: {error}\n{remedy}") from error


def _without_defaults(value: Any, tree: Any) -> Any:
    """The tree of `value` as a person would type it."""
    if is_record(value) and not isinstance(value, serial.Opaque) and isinstance(tree, dict):
        defaults, short = schema_of(type(value)).written_defaults, dict(tree)
        for name, item in children(value):
            if name in defaults and identity(tree.get(name)) == identity(defaults[name]):
                short.pop(name, None)
            elif name in tree:
                short[name] = _without_defaults(item, tree[name])
        return short
    if isinstance(value, list | tuple) and isinstance(tree, list):
        return list(map(_without_defaults, value, tree))
    if isinstance(value, Mapping) and not any(key.startswith("@") for key in tree):
        return dict(zip(tree, map(_without_defaults, value.values(), tree.values()), strict=True))
    return tree


def _loads_to(tree: Any, config: Any, cls: type | None) -> bool:
    """An adopted class may take a missing field otherwise than its default, or need it to be told apart."""
    try:
        return not serial.diff(serial.from_dict(tree, cls, opaque=True), config)
    except ConfserError:
        return False


def _write_json(path: Path, tree: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8", newline="\n") as file:
        file.write(json.dumps(tree, indent=2, ensure_ascii=False) + "\n")
