"""How a fault in a document is worded: its path, the value, and the remedy."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice
from typing import Any

from marshmallow import ValidationError

from confser.errors import ConfigError
from confser.serial.values import TAG, Record

MAX_REPORTED = 50
RECIPE = (
    "A function cannot be saved. Make it a class: subclass the field's base (or confser.Config), turn what "
    'the function captures into annotated fields, and decorate it with @confser.register("yourproject.Name")'
)

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80
_brief.maxlevel = 2


@dataclass(frozen=True)
class Unreadable:
    """Stands in a parsed tree for a value that was malformed, to be reported with the other faults."""

    reason: str


def with_article(name: str) -> str:
    return f"an {name}" if name[:1] in "AEIOU" else f"a {name}"


def show(value: Any) -> str:
    """A short rendering, with control characters escaped."""
    if isinstance(value, Record):
        return with_article(type(value).__name__)
    try:
        if isinstance(value, Mapping) and isinstance(value.get(TAG), str):
            return f"a {_brief.repr(value[TAG])}"
        return _brief.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "an enormous number"


def mismatch(value: Any, expected: str) -> ValidationError:
    if isinstance(value, Unreadable):
        return ValidationError(value.reason)
    message = f"{show(value)} is not {expected}"
    if isinstance(value, type) and issubclass(value, Record):
        message += f"; call the class: {value.__name__}(...)"
    elif callable(value) and not isinstance(value, Record | type):
        message += f". {RECIPE}"
    return ValidationError(message)


def suggest(word: Any, known: Iterable[str]) -> str:
    """The end of a message that offers near matches, or nothing if there are none."""
    by_lower_case = {name.lower(): name for name in known}
    matches = get_close_matches(word[:200].lower(), by_lower_case, n=3) if isinstance(word, str) else []
    return offer([by_lower_case[match] for match in matches])


def offer(matches: list[str]) -> str:
    return f"; did you mean {' or '.join(map(repr, matches))}?" if matches else ""


def extend(path: str, key: Any) -> str:
    """The path of a field, an index or a mapping key inside `path`."""
    if isinstance(key, str) and len(key) < 80 and key.removeprefix("@").isidentifier():
        return f"{path}.{key}" if path else key
    return f"{path}[{show(key)}]"


def _lines(messages: Any, path: str) -> Iterator[str]:
    if isinstance(messages, dict):
        for key, inner in messages.items():
            yield from _lines(inner, extend(path, key))
    elif isinstance(messages, list):
        for inner in messages:
            yield from _lines(inner, path)
    else:
        yield f"{path}: {messages}" if path else str(messages)


def report(error: ValidationError, root: str = "") -> ConfigError:
    """One error that lists every fault in marshmallow's tree of messages."""
    remaining = _lines(error.messages, root)
    lines = list(islice(remaining, MAX_REPORTED))
    if len(lines) == 1:
        return ConfigError(lines[0])
    unlisted = sum(1 for _ in remaining)
    heading = f"{len(lines) + unlisted} problems:"
    if unlisted:
        lines.append(f"and {unlisted} more")
    return ConfigError("\n  ".join([heading, *lines]))
