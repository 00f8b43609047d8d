"""Golden files: recorded once for each version, and required to load for ever."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from confser import checkpoint, serial
from confser.errors import ConfserError
from confser.serial import MigrationStep
from confser.serial.class_schemas import schema_of
from confser.serial.registry import REGISTRY, namespace_of
from confser.serial.tree import is_tagged
from confser.serial.values import TAG, VERSION, children, identity, is_record
from confser.testing import golden_runs, lock, trials
from confser.testing.assertions import class_to_load, fail_if_any

RECORD = "run pytest with --record-golden, and commit the new files"

T = TypeVar("T")


class Golden:
    """Golden files: samples of what a release saved, which every later release must read correctly.

    The pytest fixture `golden` is one of these. `golden(config)` asserts that every recording of that example
    loads to the config, and that the current version is still written as it was. A second argument names the
    example, which by default is its tag.

    Each example has a subfolder, in which recordings are numbered from 1. A new one is due when all that are
    there need a migration.

    Args:
        folder: Where the files are. Commit it.
        record: Write the recordings that are due, which otherwise fail the check. None is ever changed.

    Examples:
        >>> from confser.testing import Golden
        >>> Golden("fixtures", record=True)(cs.Latest(3))
        >>> Golden("fixtures")(cs.Latest(3))
        >>> Golden("fixtures")(cs.Latest(4))
        Traceback (most recent call last):
        AssertionError: ... loads to another value (loaded -> expected):
          count: 3 -> 4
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
            loaded, migrations = _load(path, cls=cls)
            fail_if_any(serial.diff(loaded, config), f"{path} loads to another value (loaded -> expected)")
            if not migrations and _is_complete(path):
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
        """Like `golden(config)`, for an example that is generated, and so may differ each time.

        Args:
            cls: A registered class.
            make: Gives an instance. It runs for the first recording only. After that, the expected value is
                what the newest recording loads to.

        Raises:
            AssertionError: A recording loads to another value, or one is due.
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
        """Assert that every recorded checkpoint of an example loads, and restores, to a tree, bit for bit.

        A weight that a migration adds is not compared, even if it replaces a dropped one.

        Args:
            tree: Build it from fixed values. Each recording is restored into it, and it ends as it began.
            name: The name of the example's subfolder.

        Raises:
            AssertionError: A recording gives other values, or one is due.

        Examples:
            >>> from confser.testing import Golden
            >>> Golden("fixtures", record=True).checkpoint({"w": np.ones(2)}, "small")
            >>> Golden("fixtures").checkpoint({"w": np.ones(2)}, "small")
        """
        __tracebackhide__ = True
        folders = self._folders(tree, name)
        is_recorded = False
        for path in _recordings(folders, ".h5"):
            loaded, migrations = _load(path)
            restoring = golden_runs.check_restore(path, tree)
            # Only a target has the weights that a migration adds, and knows the classes of an old file.
            if not any(migration.config is None for migration in restoring):
                fail_if_any(checkpoint.differences(loaded, tree), f"{path} loads to another value")
            is_recorded |= not migrations and golden_runs.modules_in(path) == golden_runs.versions_in(
                checkpoint.describe(tree)
            )
        if not is_recorded:
            checkpoint.save(self._next_file(folders[0], ".h5"), tree)

    def resumes(
        self,
        make: Callable[[], T],
        step: Callable[[T], Any],
        name: str,
        *,
        after: int = 2,
        steps: int = 3,
        tolerance: float = 1e-3,
    ) -> None:
        """Assert that every recorded run of an example restores into a fresh one, which goes on as it did.

        Each recorded step is taken from its own checkpoint, and compared with the next.

        Args:
            make: Builds a fresh run, as for [`assert_resumes`][confser.testing.assert_resumes].
            step: Takes one step. What it returns beside the state, such as its loss, is compared too.
            name: The name of the example's subfolder.
            after: A recording begins after so many steps.
            steps: It has a checkpoint for so many more.
            tolerance: Other machines round differently. So an array may be off by this fraction of how far
                the step moved the arrays of its kind, such as a model's weights. A number in the state may be
                off by this fraction of itself, and a result of `step` by a tenth of that. Integers must be
                equal.

        Raises:
            AssertionError: A recording does not restore or goes on differently, or one is due.

        Examples:
            >>> from confser.testing import Golden
            >>> def make():
            ...     return {"w": np.ones(2)}
            >>> def step(state):
            ...     state["w"] *= 0.9
            >>> Golden("fixtures", record=True).resumes(make, step, "decay")
            >>> Golden("fixtures").resumes(make, step, "decay")
        """
        __tracebackhide__ = True
        if after < 0 or steps < 1:
            raise ValueError(f"a recording needs after >= 0 and steps >= 1, not {after} and {steps}")
        folder = self._folders(None, name)[0]
        runs = _recordings([folder], ".run")
        if not [run for run in runs if golden_runs.follow(run, make, step, tolerance)]:
            run = self._next_file(folder, ".run")
            with tempfile.TemporaryDirectory(dir=folder) as draft:  # No half recording stays.
                golden_runs.record(Path(draft, run.name), make, step, after, steps)
                golden_runs.follow(Path(draft, run.name), make, step, tolerance)
                Path(draft, run.name).rename(run)

    def lock(self, namespace: str) -> None:
        """Assert that no class has changed without a new version. This is the pytest fixture `schema_lock`.

        Args:
            namespace: It checks the classes whose tags have this before the first dot.

        Raises:
            AssertionError: A class has changed or is in no golden file, a tag is gone, or a migration no
                longer loads what an old version allowed. The message gives the fix.

        Examples:
            >>> from confser.testing import Golden
            >>> @cs.register("acme.Warmup")
            ... class Warmup(cs.Config):
            ...     steps: int = 100
            >>> golden = Golden("fixtures", record=True)
            >>> golden(Warmup())
            >>> golden.lock("acme")
        """
        __tracebackhide__ = True
        classes = serial.registered_classes(namespace)
        modules = {
            tag: each.version
            for tag, each in checkpoint.versioned_classes().items()
            if namespace_of(tag) == namespace
        }
        if not classes and not modules:
            raise AssertionError(
                f"no class is registered under {namespace!r}; import the module that has them"
            )
        examples, problems = self._examples(), [*self._lost_tags(namespace)]
        for cls in classes.values():
            problems += self._check_schema(cls) or self._check_migrations(cls, examples)
        fail_if_any(problems, f"the schema lock of {namespace!r} fails")
        covered = self._covered_classes()
        fail_if_any(
            [f"{tag} version {serial.version_of(cls)}" for tag, cls in classes.items() if cls not in covered],
            f"these classes are in no golden file; pass an example of each to golden(), {RECORD}",
        )
        self._check_modules(namespace, modules)
        for cls in classes.values() if self.record else ():
            path = self._folders(cls, None)[0] / f"trials-{serial.version_of(cls)}.json"
            if not path.exists():
                _write_json(path, [trials.outcomes_of(*each, cls) for each in self._versions(cls, examples)])

    def _check_modules(self, namespace: str, modules: Mapping[str, int]) -> None:
        """Their names and shapes are in the golden checkpoints."""
        __tracebackhide__ = True
        covered = set()
        tags = {name: tag for tag, each in checkpoint.versioned_classes().items() for name in each.names}
        for path in (
            *_recordings(sorted(self.folder.glob("*/")), ".h5"),
            *sorted(self.folder.glob("*/*.run/0.h5")),
        ):
            if found := {pair for pair in golden_runs.modules_in(path) if namespace_of(pair[0]) == namespace}:
                lost = sorted({tag for tag, _ in found if tag not in tags})
                fail_if_any(lost, f"{path} has modules whose tags are gone; add each to a class's aliases")
                _load(path)  # It builds and restores each module that has its config.
                covered |= {(tags[tag], version) for tag, version in found}
        fail_if_any(
            [f"{tag} version {version}" for tag, version in modules.items() if (tag, version) not in covered],
            "these modules are in no golden checkpoint; pass a model that has each to golden.checkpoint() or "
            f"golden.resumes(), {RECORD}",
        )

    def _examples(self) -> dict[tuple[type, int], Any]:
        """A recorded config of each class in each version."""
        found: dict[tuple[type, int], Any] = {}
        files = filter(_is_complete, _recordings(sorted(self.folder.glob("*/")), ".json"))
        waiting = [json.loads(path.read_bytes()) for path in files]
        for tree in waiting:  # The outermost come first.
            if is_tagged(tree) and tree[TAG] in REGISTRY:
                found.setdefault((REGISTRY[tree[TAG]].cls, tree.get(VERSION, 1)), tree)
            waiting += tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ()
        return found

    def _versions(self, cls: type, examples: Mapping[tuple[type, int], Any]) -> list[tuple[Any, Any]]:
        """The recorded schema of each, with an example."""
        return [
            (json.loads(path.read_bytes()), examples[cls, version])
            for version in range(1, serial.version_of(cls) + 1)
            for folder in self._folders(cls, None)
            if (cls, version) in examples and (path := folder / f"schema-{version}.json").exists()
        ]

    def _check_migrations(self, cls: type, examples: Mapping[tuple[type, int], Any]) -> list[str]:
        old = [
            each for each in self._versions(cls, examples) if each[1].get(VERSION, 1) < serial.version_of(cls)
        ]
        problems = [problem for each in old for problem in trials.problems_of(*each, cls)]
        records = (
            path for folder in self._folders(cls, None) for path in sorted(folder.glob("trials-*.json"))
        )
        recorded = (each for path in records for each in json.loads(path.read_bytes()))
        return list(
            dict.fromkeys(
                problems or (change for each in recorded for change in trials.changes_since(each, cls))
            )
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
                loaded, migrations = _load(path, opaque=True)
                migrated = {id(migration.config) for migration in migrations}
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
    migrations: list[MigrationStep] = []
    try:
        if path.suffix == ".h5":
            return checkpoint.load(path, steps=migrations), migrations
        read = serial.from_msgpack if path.suffix == ".msgpack" else serial.from_json
        return read(path.read_bytes(), cls, steps=migrations, opaque=opaque), migrations
    except ConfserError as error:
        raise golden_runs.no_longer("loads", path, error) from error.__cause__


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
