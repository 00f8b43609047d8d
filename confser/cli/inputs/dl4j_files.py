"""Opens DL4J files with the options of `--dl4j`, and shows what the import did."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, cast

from click import BadParameter

import confser as cs
from confser import serial
from confser.cli.output.printing import Tables
from confser.errors import CheckpointError, naming
from confser.serial.changes import parse_value
from confser.serial.values import children

_OPTIONS = ("batch_size", "conv1d_release", "encoding", "ignore_keys", "input_types")
_TITLES = {
    "steps": "Import: steps applied",
    "prediction_caveats": "Import: predictions differ from DL4J's",
    "caveats": "Import: training differs from DL4J's",
    "blockers": "Import: training is blocked",
}


def _dl4j() -> Any:
    """Imported on first use, since it brings the trainer and every layer."""
    return import_module("confser.interop.dl4j")


def is_dl4j(path: Path) -> bool:
    return _dl4j().kind_of(path) is not None


def require_weights(path: Path) -> None:
    """The importer would draw some at random."""
    if path.is_file() and _dl4j().kind_of(path) == "configuration":
        raise CheckpointError(f"{path} is a DL4J configuration, which has no weights")


def load(path: Path, options: Mapping[str, str]) -> "cs.Trainer":
    arguments = _arguments(options)
    with naming(path):
        return cast("cs.Trainer", _dl4j().load(path, **arguments))


def read_weights(path: Path, options: Mapping[str, str]) -> Mapping[str, Any]:
    """These can be read even where a layer is a user's Java class."""
    require_weights(path)
    arguments = _arguments(options)
    with naming(path):
        return _dl4j().read_weights(  # type: ignore[no-any-return]
            path, conv1d_release=arguments.get("conv1d_release"), encoding=arguments.get("encoding")
        )


def _arguments(options: Mapping[str, str]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for name, text in options.items():
        if name not in _OPTIONS:
            raise BadParameter(f"{name!r} is none of {', '.join(_OPTIONS)}", param_hint="--dl4j")
        with naming(f"--dl4j {name}"):
            if name == "encoding":  # Some are spelt as numbers, such as 1252.
                arguments[name] = text
                continue
            is_list = name == "ignore_keys" and not text.startswith("[")
            value = text.split(",") if is_list else parse_value(text)
            arguments[name] = serial.from_dict(value) if name == "input_types" else value
    return arguments


def findings(config: "cs.TrainingConfig") -> dict[str, list[str]] | None:
    """The report of the import that a run stems from, if it does."""
    if (report := _dl4j().report(config)) is None:
        return None
    return {name: list(lines) for name, lines in children(report) if name in _TITLES}


def show(found: Mapping[str, list[str]], tables: Tables) -> None:
    for name, title in _TITLES.items():
        tables.show(title, [("-", line) for line in found[name]])
