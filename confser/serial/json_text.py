"""Trees to and from JSON text."""

import json
import re
from typing import Any

from confser.errors import ConfigError
from confser.serial.problems import TOO_DEEP
from confser.serial.texts import check_size, parse_float, text_of
from confser.serial.tree import decode, from_pairs, is_shallow

# The keys of the wrapped values that `decode` unwraps, as they start.
_WRAPPED = b"@[fibam]"


def write_json(tree: Any, indent: int | None) -> str:
    import msgspec  # It would add a tenth to the time that importing this package takes.

    data = msgspec.json.format(msgspec.json.encode(tree), indent=indent or 0)
    check_size(len(data), "JSON")
    return data.decode()


def decode_json(data: str | bytes) -> Any:
    """What `decode(parse_json(data))` gives, several times as fast for a sound document.

    msgspec's parser says little about a fault, and lets the last of two equal keys win. A lost key shows as a
    lost colon, unless a colon was written as an escape. Anything doubtful is parsed again, for the message.
    """
    import msgspec

    text = text_of(data, "JSON")
    try:
        tree = msgspec.json.decode(text)
        again = msgspec.json.encode(tree)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return decode(parse_json(text))
    if again.count(b":") != text.count(":") or ("\\" in text and "\\u003" in text):
        return decode(parse_json(text))
    return tree if is_shallow(tree) and not re.search(_WRAPPED, again) else decode(tree)


def parse_json(data: str | bytes) -> Any:
    """The tagged tree in JSON text, for `from_dict` or `diff`."""
    text = text_of(data, "JSON")
    try:
        return json.loads(text, object_pairs_hook=from_pairs, parse_float=parse_float)
    except json.JSONDecodeError as error:
        raise ConfigError(_explain_syntax(error)) from None
    except ValueError as error:
        raise ConfigError(f"not valid JSON: {error}") from None
    except RecursionError:
        raise ConfigError(TOO_DEEP) from None


def _explain_syntax(error: json.JSONDecodeError) -> str:
    if not error.doc.strip():
        return "the JSON document is empty"
    # Not the value of a later key, which may be a secret.
    rest = re.split(r'\n|(?<=")\s*:', error.doc[error.pos : error.pos + 30])[0]
    found = f"at {rest!r}" if rest else "at the end of the line"
    message = f"line {error.lineno}, column {error.colno}: not valid JSON {found}: {error.msg}"
    if rest.startswith(("//", "/*", "#")):
        return f"{message}; JSON has no comments"
    if rest.startswith(("}", "]")) and error.doc[: error.pos].rstrip().endswith(","):
        return f"{message}; remove the comma before it"
    return message
