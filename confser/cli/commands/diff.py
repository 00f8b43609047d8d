"""`confser diff`."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from confser import checkpoint, serial
from confser.checkpoint import CheckpointIndex, Difference, join
from confser.cli.inputs import sources
from confser.cli.inputs.config_files import ConfigFile
from confser.cli.output.describing import as_call
from confser.cli.output.printing import Tables, print_json, say
from confser.errors import ConfigError
from confser.serial import ABSENT, Change
from confser.serial.registry import REGISTRY
from confser.serial.tree import encode
from confser.serial.values import TAG


class _Side:
    """One of the two paths. Its configs are in their current versions, with every field."""

    def __init__(self, path: Path, opened: ExitStack) -> None:
        self.path = path
        self.file = None
        if sources.kind_of(path).is_config:
            self._text = ConfigFile(path)
        else:
            self.file = opened.enter_context(checkpoint.open(sources.checkpoint_of(path)))
            self.index = self.file.index
            self.configs = {place: _current(tree) for place, tree in self.index.configs.items()}

    def main_config(self, cls: type | None, other: "_Side") -> Any:
        """A file with no tag is of the class given, or else of the other side's."""
        if self.file is not None:
            return self.configs[sources.main_config(self.path, self.configs)]
        if not self._text.is_tagged:
            self._text.cls = cls or other._class()
        return serial.to_dict(self._text.load(opaque=True))

    def _class(self) -> type | None:
        if self.file is None and not self._text.is_tagged:
            return None
        known = REGISTRY.get(self.main_config(None, self).get(TAG))
        return None if known is None else known.cls


def _current(tree: Any) -> Any:
    with suppress(ConfigError):  # One from a newer release is compared as it was written.
        return serial.to_dict(serial.from_dict(tree, opaque=True))
    return tree


def diff(path_a: Path, path_b: Path, cls: type | None, everything: bool, as_json: bool) -> bool:
    """Whether the two are the same. Beside a config, only a checkpoint's config counts."""
    with ExitStack() as opened:
        return _diff(_Side(path_a, opened), _Side(path_b, opened), cls, everything, as_json)


def _diff(a: _Side, b: _Side, cls: type | None, everything: bool, as_json: bool) -> bool:
    both_saved = a.file is not None and b.file is not None
    changes = (
        list(_config_changes(a, b))
        if both_saved
        else [("", change) for change in serial.diff(a.main_config(cls, b), b.main_config(cls, a))]
    )
    arrays: list[Difference] = []
    values: list[Difference] = []
    environment: list[Change] = []
    parting = None
    if both_saved:
        parting = _parting(a.index, b.index)
        for difference in _state_differences(a, b):
            is_array = difference.path in a.index.arrays or difference.path in b.index.arrays
            (arrays if is_array else values).append(difference)
        environment = serial.diff(a.index.environment, b.index.environment)
    same = not (changes or arrays or values)

    if as_json:
        print_json(
            {
                "same": same,
                "config": [{"object": place, **_as_json(change)} for place, change in changes],
                "loss_parts": parting,
                "values": [asdict(difference) for difference in values],
                "arrays": [asdict(difference) for difference in arrays],
                "environment": [_as_json(change) for change in environment],
            }
        )
        return same
    tables = Tables(everything)
    tables.show("Config", [_as_row(change, place) for place, change in changes])
    tables.show("Loss", [(name.replace("_", " "), step) for name, step in (parting or {}).items() if step])
    tables.show("Arrays", [(each.path, each.description) for each in arrays])
    tables.show("Counters and other values", [(each.path or "the root", each.description) for each in values])
    tables.show("Written with", map(_as_row, environment))
    if same:
        say("no config, array or value differs" if both_saved else "the configs are the same")
    return same


def _config_changes(a: _Side, b: _Side) -> Iterator[tuple[str, Change]]:
    derived = set()
    for place in a.configs | b.configs:
        first, second = (side.configs.get(place, ABSENT) for side in (a, b))
        if place not in derived and (changes := serial.diff(first, second)):
            yield from ((place, change) for change in changes)
            # A trainer's optimizer would repeat its changes.
            if first is not ABSENT and first.get(TAG) == sources.TRAINER_TAG:
                derived.add(join(place, "optimizer"))


def _state_differences(a: _Side, b: _Side) -> list[Difference]:
    """Those outside configs. No class is needed, and the arrays are read a part at a time."""
    assert a.file is not None and b.file is not None
    return list(checkpoint.compare(a.file.all_nodes, b.file.all_nodes, configs=False))


def _parting(a: CheckpointIndex, b: CheckpointIndex) -> dict[str, int | None] | None:
    """Between which of the steps that both histories have the losses part, if they do."""
    histories = [sources.history_in(index) for index in (a, b)]
    if not all(histories):
        return None
    first, second = (
        dict(zip(each["steps"]["step"], each["steps"]["loss"], strict=True)) for each in histories
    )
    agreed = None
    for step in sorted(first.keys() & second.keys()):
        if first[step] != second[step]:
            return {"same_at_step": agreed, "differs_at_step": step}
        agreed = step
    return None


def _as_row(change: Change, place: str = "") -> tuple[str, str]:
    path = ": ".join(filter(None, (place, change.path)))
    return path or "the root", f"{as_call(change.old)} -> {as_call(change.new)}"


def _as_json(change: Change) -> dict[str, Any]:
    sides = {"old": change.old, "new": change.new}
    return {"path": change.path} | {key: _written(side) for key, side in sides.items() if side is not ABSENT}


def _written(value: Any) -> Any:
    """A side of a change, whose nested configs are tagged dicts, as a file would have it."""
    if isinstance(value, dict):
        return {key: _written(item) for key, item in value.items()}
    return [_written(item) for item in value] if isinstance(value, list) else encode(value)
