"""The shorthands of `--set PATH=VALUE`."""

import re
from collections.abc import Sequence

from confser import serial
from confser.errors import naming
from confser.serial.problems import close_matches
from confser.serial.values import children
from confser.training import TrainerConfig, cpus


def overridden(config: TrainerConfig, settings: Sequence[tuple[str, str]]) -> TrainerConfig:
    """The config with all the settings made, in order, and then checked as a whole."""
    with naming("--set"):
        return serial.override(config, [_in_full(config, path, text) for path, text in settings])


def _in_full(config: TrainerConfig, path: str, text: str) -> str:
    starts = {
        name: f"{part}." for part in ("training", "model") for name, _ in children(getattr(config, part))
    }
    starts |= {"model": "", "training": ""}
    # A misspelt name goes where its nearest match is, so that the error offers that.
    nearest = close_matches(re.split(r"[.\[]", path)[0].strip(), starts)
    path = (starts[nearest[0]] if nearest else "training.") + path
    if path == "training.devices" and re.fullmatch(r"-?\d{1,9}", text):
        text = serial.to_json(cpus(int(text)), indent=None)
    return f"{path}={text}"
