"""Checks that a value comes back exactly, and that a loop carries on exactly."""

import pickle
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

from confser import checkpoint, serial
from confser.errors import CheckpointMismatchError
from confser.serial.secrets import secrets_in
from confser.serial.values import identity, is_record

T = TypeVar("T")
MAX_LISTED = 20


def fail_if_any(problems: Sequence[object], heading: str) -> None:
    __tracebackhide__ = True
    if problems:
        lines = [str(problem) for problem in problems[:MAX_LISTED]]
        if len(problems) > MAX_LISTED:
            lines.append(f"and {len(problems) - MAX_LISTED} more")
        raise AssertionError("\n  ".join([f"{heading}:", *lines]))


def class_to_load(config: Any) -> type | None:
    """An unregistered class is written with no tag, so loading must be told it."""
    return type(config) if is_record(config) and not serial.is_config(config) else None


def assert_round_trips(value: Any) -> None:
    """Assert that a value comes back exactly as it was saved.

    Args:
        value: A config, which goes through JSON, YAML and msgpack, and through pickle if it is a `Config`.
            Anything else goes through a checkpoint.

    Raises:
        AssertionError: It came back changed. The message lists the differences.
        ConfserError: It cannot be saved or loaded at all.

    Examples:
        >>> from confser.testing import assert_round_trips
        >>> assert_round_trips(cs.Best("loss"))
        >>> assert_round_trips({"w": np.ones(2), "rng": np.random.default_rng(0)})
    """
    __tracebackhide__ = True
    if not serial.is_config(value):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "value.h5")
            checkpoint.save(path, value)
            loaded = checkpoint.load(path)
        fail_if_any(checkpoint.differences(value, loaded), "saving and loading changed it (saved, loaded)")
        return
    opaque = any(isinstance(config, serial.Opaque) for _, config in serial.walk(value))
    returned = {
        "JSON": serial.from_json(serial.to_json(value), opaque=opaque),
        "msgpack": serial.from_msgpack(serial.to_msgpack(value), opaque=opaque),
        "YAML": serial.from_yaml(serial.to_yaml(value), opaque=opaque),
    }
    # Pickle finds a class by its name, which one that is declared in a function does not have.
    if isinstance(value, serial.Config) and not any(
        "<locals>" in type(config).__qualname__ for _, config in serial.walk(value)
    ):
        returned["pickle"] = pickle.loads(pickle.dumps(value))
    for route, twin in returned.items():
        fail_if_any(serial.diff(value, twin), f"a round trip through {route} changed it")
        if secrets_in(value):  # They are not saved.
            continue
        # An adopted class may have no equality of its own.
        if identity(twin) != identity(value) or (
            isinstance(value, serial.Config) and hash(twin) != hash(value)
        ):
            raise AssertionError(f"after a round trip through {route}, {twin!r} does not equal {value!r}")


def assert_resumes(
    make: Callable[[], T], step: Callable[[T], Any], *, steps: int, stop_at: Iterable[int] | None = None
) -> None:
    """Assert that a loop which is saved, rebuilt and restored gives the same bits as an unbroken one.

    Args:
        make: Builds the state as a new process would, seeding included.
        step: Takes the state one step on, in place or by returning a new one of the same type and keys.
        steps: How many steps the loop takes.
        stop_at: After how many steps to interrupt it, in one run each. By default it is every number from 0
            to `steps - 1`, which takes about `steps ** 2 / 2` steps in all.

    Raises:
        AssertionError: A resumed run differs, two unbroken runs differ, or the state never changes.
        ValueError: There is no stop, or one lies outside the loop.

    Examples:
        >>> from confser.testing import assert_resumes
        >>> def make():
        ...     return {"w": np.zeros(3), "rng": np.random.default_rng(0)}
        >>> def step(state):
        ...     state["w"] += state["rng"].normal(size=3)
        >>> assert_resumes(make, step, steps=3)
    """
    __tracebackhide__ = True
    stops = range(steps) if stop_at is None else list(stop_at)
    if not stops or not all(0 <= stop < steps for stop in stops):
        raise ValueError(f"stop_at needs one or more stops from 0 to steps - 1 = {steps - 1}, not {stops}")
    with tempfile.TemporaryDirectory() as folder:
        saved = [Path(folder, f"{done}.h5") for done in range(steps + 1)]
        notes: dict[Any, Any] = {}
        with checkpoint.noting_in(notes):  # As a folder does, from its first `restore` on.
            checkpoint.note_as_built(state := make())
            checkpoint.save(saved[0], state)
        for path in saved[1:]:
            state, _ = advance(step, state)
            with checkpoint.noting_in(notes):
                checkpoint.save(path, state)
        if not checkpoint.differences(checkpoint.load(saved[0]), state):
            raise AssertionError(f"the state is the same after {steps} steps, so resuming it proves nothing")
        _follow(make(), step, saved, 0, "the loop does not repeat even with no interruption: a second run")
        for stop in stops:
            state = make()
            try:
                checkpoint.restore(saved[stop], state)
            except CheckpointMismatchError as error:
                raise AssertionError(f"the state after step {stop} cannot be restored: {error}") from error
            _follow(state, step, saved, stop, f"the run that resumed after step {stop}")


def advance(step: Callable[[T], Any], state: T) -> tuple[T, Any]:
    """The next state, and whatever else the step returned."""
    result = step(state)
    # A step that works in place often returns its loss, or a dict of metrics.
    is_state = isinstance(result, type(state))
    if is_state and isinstance(state, Mapping):
        is_state = all(key in result for key in state)
    return (cast(T, result), None) if is_state else (state, result)


def _follow(state: T, step: Callable[[T], Any], saved: list[Path], start: int, run: str) -> None:
    __tracebackhide__ = True
    for done in range(start, len(saved)):
        if done > start:
            state, _ = advance(step, state)
        found = checkpoint.differences(checkpoint.load(saved[done]), state)
        fail_if_any(found, f"{run} first differs from the unbroken one after step {done}")
