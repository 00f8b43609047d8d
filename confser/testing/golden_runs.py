"""Records checkpoints and the steps after them, and holds a later release to them."""

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from confser import checkpoint
from confser.errors import CheckpointError, ConfserError, ConfserWarning
from confser.serial import MigrationStep
from confser.testing.assertions import advance, fail_if_any
from confser.testing.following import departures, values_in

T = TypeVar("T")


def no_longer(verb: str, path: Path, error: ConfserError) -> AssertionError:
    advice = "Files that users saved will fail alike: raise the version and add a migration, or an alias."
    subject = "this golden file" if error.file else path  # The error names it then.
    return AssertionError(f"{subject} no longer {verb}: {error}\n{advice}")


def modules_in(path: Path) -> set[tuple[str, int]]:
    with checkpoint.open(path) as file:
        return versions_in(file.nodes)


def versions_in(root: checkpoint.nodes.Node) -> set[tuple[str, int]]:
    return {pair for pair in checkpoint.module_versions(root) if not pair[0].startswith(checkpoint.UNTAGGED)}


def _restore(path: Path, target: Any) -> list[MigrationStep]:
    __tracebackhide__ = True
    migrations: list[MigrationStep] = []
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConfserWarning)
            checkpoint.restore(path, target, steps=migrations)
    except ConfserError as error:
        raise no_longer("restores", path, error) from error.__cause__
    return migrations


def check_restore(path: Path, tree: Any) -> list[MigrationStep]:
    """The migrations that it took. A tree that no restore could fill, such as a tuple, is left alone."""
    __tracebackhide__ = True
    with tempfile.TemporaryDirectory() as folder:
        checkpoint.save(expected := Path(folder, "expected.h5"), tree)
        try:
            checkpoint.restore(expected, tree)
        except CheckpointError as error:
            remedies = (error.remedy, *(problem.remedy for problem in error.problems))
            if any(remedy and remedy.name == "mutable target" for remedy in remedies):
                return []
            raise AssertionError(f"the example cannot be restored from its own checkpoint: {error}") from None
        migrations = _restore(path, tree)
        with checkpoint.open(expected) as file:
            found = list(checkpoint.compare(checkpoint.describe(tree), file.nodes))
        checkpoint.restore(expected, tree)
    fail_if_any(found, f"{path} restores to another value")
    return migrations


def record(run: Path, make: Callable[[], T], step: Callable[[T], Any], after: int, steps: int) -> None:
    __tracebackhide__ = True
    run.mkdir()
    notes: dict[Any, Any] = {}
    with checkpoint.noting_in(notes):
        checkpoint.note_as_built(state := make())
    for done in range(-after, steps + 1):
        if done > -after:
            state, result = advance(step, state)
        if done > 0:
            checkpoint.save(run / f"{done}.result.h5", _numbers_in(result))
        if done >= 0:
            with checkpoint.noting_in(notes):
                checkpoint.save(run / f"{done}.h5", state)
    with checkpoint.open(run / "0.h5") as first:
        if not any(checkpoint.compare(first.nodes, checkpoint.describe(state))):
            raise AssertionError(f"the state is the same after {steps} steps, so following it proves nothing")


def follow(run: Path, make: Callable[[], T], step: Callable[[T], Any], tolerance: float) -> bool:
    """Returns whether the recording is of the current versions."""
    __tracebackhide__ = True
    migrations: list[MigrationStep] = []
    count = len(list(run.glob("*.result.h5")))
    fail_if_any([] if count else ["record it anew"], f"{run} has no steps")
    for done in range(1, count + 1):
        migrations += _restore(run / f"{done - 1}.h5", state := make())
        before = values_in(checkpoint.describe(state))
        state, result = advance(step, state)
        actual, results = values_in(checkpoint.describe(state)), _numbers_in(result)
        # Migrated as the first was. What a migration adds stays as the step left it.
        _restore(run / f"{done}.h5", state)
        found = [
            *departures({}, results, checkpoint.load(run / f"{done}.result.h5"), tolerance / 10),
            *departures(before, actual, values_in(checkpoint.describe(state)), tolerance),
        ]
        fail_if_any(found, f"resumed from {run}, step {done} departs from the recorded one")
    return not migrations and modules_in(run / "0.h5") == versions_in(checkpoint.describe(state))


def _numbers_in(result: Any) -> dict[str, Any]:
    """Of what a step returned, if a checkpoint can hold it."""
    try:
        return values_in(checkpoint.describe({} if result is None else {"result": result}))
    except CheckpointError:
        return {}
