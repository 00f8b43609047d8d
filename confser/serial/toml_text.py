"""Trees from TOML text."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from confser.errors import ConfigError
from confser.serial.problems import TOO_DEEP, Keys, Locate
from confser.serial.texts import parse_float, text_of

# Lines are found by parsing statement by statement, which is given up at one that is longer than this.
_MOST_LINES = 200


def parse_located_toml(data: str | bytes) -> tuple[Any, Locate]:
    import tomllib

    text = text_of(data, "TOML")
    try:
        tree = tomllib.loads(text + "\n", parse_float=parse_float)
    except ValueError as error:
        raise ConfigError(f"not valid TOML: {error}") from None
    except RecursionError:
        raise ConfigError(TOO_DEEP) from None
    lines = cache(lambda: _lines(text))

    def locate(keys: Keys) -> int | None:
        return next((lines()[keys[:n]] for n in range(len(keys), 0, -1) if keys[:n] in lines()), None)

    return tree, locate


def _lines(text: str) -> dict[Keys, int]:
    """The line on which each table and key is first named. tomllib keeps no positions."""
    lines: dict[Keys, int] = {}
    counts: dict[Keys, int] = {}
    table: Keys = ()
    for number, source, parsed in _statements(text):
        is_header = source.lstrip().startswith("[")
        keys = () if is_header else table
        while isinstance(parsed, dict) and len(parsed) == 1:
            ((key, parsed),) = parsed.items()
            keys += (key,)
            lines.setdefault(keys, number)
            if is_header and isinstance(parsed, list):
                counts[keys] = counts.get(keys, -1) + 1
            if keys in counts:
                keys += (counts[keys],)
                lines.setdefault(keys, number)
        table = keys if is_header else table
    return lines


def _statements(text: str) -> Iterator[tuple[int, str, Any]]:
    import tomllib

    pending: list[str] = []
    for number, line in enumerate(text.split("\n"), 1):
        pending.append(line + "\n")
        try:
            parsed = tomllib.loads("".join(pending))
        except ValueError:
            if len(pending) > _MOST_LINES:
                return
            continue
        yield number - len(pending) + 1, pending[0], parsed
        pending = []
