"""What the readers of JSON, YAML and TOML share: turning bytes into text, and the limit of size."""

import json
import math
from typing import Any

from confser.errors import ConfigError
from confser.serial.problems import Unreadable, show

MAX_BYTES = 256 * 2**20
# The parsers of these two formats are written in Python, and take seconds for each megabyte.
MAX_YAML_OR_TOML_BYTES = 4 * 2**20


def check_size(size: int, format_name: str, what: str = "the document has") -> None:
    limit = MAX_YAML_OR_TOML_BYTES if format_name in ("YAML", "TOML") else MAX_BYTES
    if size > limit:
        raise ConfigError(
            f"{what} {size} bytes, and the limit is {limit} for {format_name}; "
            "put large arrays in a checkpoint"
        )


def text_of(data: Any, format_name: str) -> str:
    """Text, from itself or from the bytes of a file in UTF-8, UTF-16 or UTF-32."""
    if not isinstance(data, str | bytes | bytearray):
        raise ConfigError(f"{show(data)} is not {format_name} text; for a file, use read_config")
    check_size(len(data), format_name)
    try:
        text = data if isinstance(data, str) else data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"line {line}: byte {error.start} is not valid {error.encoding}; save the file as UTF-8"
        ) from None
    return text.removeprefix("\ufeff")


def parse_float(text: str) -> float | Unreadable:
    number = float(text)
    is_too_large = math.isinf(number) and "inf" not in text
    return Unreadable(f"{show(text)} is too large for a float") if is_too_large else number
