"""How a fault in a document is worded: its path, the value, and the remedy."""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from itertools import islice
from typing import Any

from marshmallow import ValidationError

from confser.errors import ConfigError, Problem, Remedy
from confser.serial.values import TAG, Record, is_record

MAX_REPORTED = 50
MAX_DEPTH = 100
TOO_DEEP = f"the config is nested more than {MAX_DEPTH} levels deep"
RECIPE = (
    "A function cannot be saved. Make it a class: subclass the field's base (or confser.Config), turn what "
    'the function captures into annotated fields, and decorate it with @confser.register("yourproject.Name")'
)


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxstring = self.maxother = 80
        self.maxlevel = 2


class _KeysOnly(_Brief):
    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, Mapping):
            entries = [f"{self.repr1(key, 0)}: ..." for key in islice(x, self.maxdict)]
            return "{" + ", ".join(entries + ["..."] * (len(x) > self.maxdict)) + "}"
        return super().repr1(x, level)


_BRIEF, _KEYS_ONLY = _Brief(), _KeysOnly()


class Unreadable:
    """Stands in a parsed tree for a value that was malformed, to be reported with the other faults."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __repr__(self) -> str:
        return f"<{self.reason}>"


def with_article(name: str) -> str:
    return f"an {name}" if name[:1] in "AEIOU" else f"a {name}"


def show(value: Any, brief: reprlib.Repr = _BRIEF) -> str:
    """A short rendering, with control characters escaped."""
    if is_record(value):
        return with_article(type(value).__name__)
    try:
        if isinstance(value, Mapping) and isinstance(value.get(TAG), str):
            return f"a {brief.repr(value[TAG])}"
        return brief.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "an enormous number"


def outline(value: Any) -> str:
    """`show` without the values of mappings. Until its class is known, any of those may be a secret."""
    return show(value, _KEYS_ONLY)


def mismatch(value: Any, expected: str) -> ValidationError:
    if isinstance(value, Unreadable):
        return ValidationError(value.reason)
    message = f"{outline(value)} is not {expected}"
    if isinstance(value, type) and issubclass(value, Record):
        message += f"; call the class: {value.__name__}(...)"
    elif callable(value) and not isinstance(value, type) and not is_record(value):
        message += f". {RECIPE}"
    return ValidationError(message)


class _Advised(str):
    """marshmallow's messages are text, so this one carries its parts along."""

    cause: str
    remedy: Remedy


def advised(cause: str, remedy: Remedy) -> ValidationError:
    message = _Advised(f"{cause}; {remedy.text}")
    message.cause, message.remedy = cause, remedy
    return ValidationError(message)


def suggest(word: Any, known: Iterable[str]) -> str:
    """The end of a message that offers near matches, or nothing if there are none."""
    by_lower_case = {name.lower(): name for name in known}
    matches = close_matches(word.lower(), by_lower_case) if isinstance(word, str) else []
    return offer([by_lower_case[match] for match in matches])


def close_matches(word: str, known: Iterable[str], cutoff: float = 0.6) -> list[str]:
    from difflib import get_close_matches  # Most programs never get here.

    return get_close_matches(word[:200], known, n=3, cutoff=cutoff)


def offer(matches: list[str]) -> str:
    return f"; did you mean {' or '.join(map(repr, matches))}?" if matches else ""


def extend(path: str, key: Any) -> str:
    """The path of a field, an index or a mapping key inside `path`."""
    if isinstance(key, str) and len(key) < 80 and key.removeprefix("@").isidentifier():
        return f"{path}.{key}" if path else key
    return f"{path}[{show(key)}]"


Keys = tuple[Any, ...]
# The line of a file on which the value at these keys stands, if that is known.
Locate = Callable[[Keys], int | None]


def _faults(messages: Any, keys: Keys) -> Iterator[tuple[Keys, Any]]:
    if isinstance(messages, dict):
        for key, inner in messages.items():
            yield from _faults(inner, keys if key is None else (*keys, key))
    elif isinstance(messages, list):
        for inner in messages:
            yield from _faults(inner, keys)
    else:
        yield keys, messages


def report(error: ValidationError, root: str = "", locate: Locate | None = None) -> ConfigError:
    """One error that lists every fault in marshmallow's tree of messages."""
    remaining = _faults(error.messages, ())
    problems = []
    for keys, message in islice(remaining, MAX_REPORTED):
        line, path = locate(keys) if locate else None, reduce(extend, keys, root)
        text, remedy = (message.cause, message.remedy) if type(message) is _Advised else (str(message), None)
        problems.append(
            Problem(": ".join(filter(None, (f"line {line}" if line else "", path, text))), path, line, remedy)
        )
    heading = f"{len(problems)} problems" if len(problems) > 1 else ""
    if unlisted := sum(1 for _ in remaining):
        heading = f"{len(problems) + unlisted} problems, of which these are the first {len(problems)}"
    return ConfigError(heading, problems=tuple(problems))


@contextmanager
def reporting(root: str = "", locate: Locate | None = None) -> Iterator[None]:
    """Turn the faults that fields raise into one `ConfigError`."""
    try:
        yield
    except ValidationError as error:
        raise report(error, root, locate) from None
    except RecursionError:
        raise report(ValidationError(TOO_DEEP), root) from None
