"""Configs to and from dicts, JSON and msgpack. Each takes a config, or lists and mappings of configs."""

import json
import math
from typing import Any

import msgpack
from marshmallow import ValidationError

from confser.errors import ConfigError
from confser.serial.containers import DOCUMENT
from confser.serial.migrations import MigrationStep
from confser.serial.problems import Unreadable, report, show
from confser.serial.reader import Reader
from confser.serial.tree import TOO_DEEP, decode, encode, from_pairs

MAX_BYTES = 256 * 2**20
# Editors find a file's JSON Schema under this key.
SCHEMA_KEY = "$schema"


def to_dict(config: Any) -> Any:
    """A tree of dicts, lists, text, finite numbers, booleans and None, which both formats hold exactly."""
    try:
        return encode(DOCUMENT.read(config, None))
    except ValidationError as error:
        raise report(error) from None
    except RecursionError:
        raise ConfigError(TOO_DEEP) from None


def from_dict(tree: Any, *, steps: list[MigrationStep] | None = None, opaque: bool = False) -> Any:
    """Load what `to_dict` gave, in this or any earlier version. The tree is not changed.

    The migrations that were applied are appended to `steps`. With `opaque`, a config whose tag is unknown
    loads as an `Opaque` instead of being an error.
    """
    reader = Reader(opaque)
    try:
        tree = decode(tree)
        if isinstance(tree, dict) and isinstance(tree.get(SCHEMA_KEY), str):
            del tree[SCHEMA_KEY]
        loaded = DOCUMENT.read(tree, reader)
    except ValidationError as error:
        raise report(error) from None
    except RecursionError:
        raise ConfigError(TOO_DEEP) from None
    if steps is not None:
        steps.extend(reader.steps(loaded))
    return loaded


def to_json(config: Any, *, indent: int | None = 2) -> str:
    """Standard JSON, with fields in the order of their declaration."""
    text = json.dumps(to_dict(config), indent=indent, ensure_ascii=False, check_circular=False)
    _check_size(len(text.encode()))
    return text


def from_json(data: str | bytes, *, steps: list[MigrationStep] | None = None, opaque: bool = False) -> Any:
    """Load JSON text, or the bytes of a file in UTF-8, UTF-16 or UTF-32. See `from_dict` for the options."""
    return from_dict(parse_json(data), steps=steps, opaque=opaque)


def parse_json(data: str | bytes) -> Any:
    """The tagged tree in JSON text, for `from_dict` or `diff`."""
    if not isinstance(data, str | bytes | bytearray):
        raise ConfigError(f"{show(data)} is not JSON text; for a file, pass path.read_bytes()")
    _check_size(len(data))
    if isinstance(data, str):
        data = data.removeprefix("\ufeff")
    try:
        return json.loads(data, object_pairs_hook=from_pairs, parse_float=_parse_float)
    except json.JSONDecodeError as error:
        raise ConfigError(_explain_syntax(error)) from None
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"byte {error.start} is not valid {error.encoding}; save the file as UTF-8"
        ) from None
    except ValueError as error:
        raise ConfigError(f"not valid JSON: {error}") from None
    except RecursionError:
        raise ConfigError(TOO_DEEP) from None


def _parse_float(text: str) -> float | Unreadable:
    number = float(text)
    return Unreadable(f"{show(text)} is too large for a float") if math.isinf(number) else number


def _explain_syntax(error: json.JSONDecodeError) -> str:
    if not error.doc.strip():
        return "the JSON document is empty"
    rest = error.doc[error.pos : error.pos + 30].partition("\n")[0]
    found = f"at {rest!r}" if rest else "at the end of the line"
    message = f"line {error.lineno}, column {error.colno}: not valid JSON {found}: {error.msg}"
    if rest.startswith(("//", "/*", "#")):
        return f"{message}; JSON has no comments"
    if rest.startswith(("}", "]")) and error.doc[: error.pos].rstrip().endswith(","):
        return f"{message}; remove the comma before it"
    return message


def to_msgpack(config: Any) -> bytes:
    """The same tree as in JSON, but smaller."""
    data: bytes = msgpack.packb(to_dict(config))
    _check_size(len(data))
    return data


def from_msgpack(data: bytes, *, steps: list[MigrationStep] | None = None, opaque: bool = False) -> Any:
    """Load what `to_msgpack` gave. See `from_dict` for the options."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise ConfigError(f"{show(data)} is not msgpack bytes; for a file, pass path.read_bytes()")
    _check_size(len(data))
    try:
        tree = msgpack.unpackb(
            data,
            object_pairs_hook=lambda pairs: from_pairs(list(pairs)),
            ext_hook=lambda code, _: Unreadable(f"msgpack extension type {code} is not supported"),
        )
    except msgpack.StackError:
        raise ConfigError(TOO_DEEP) from None
    except (ValueError, OverflowError, msgpack.UnpackException) as error:
        raise ConfigError(f"not valid msgpack: {str(error) or type(error).__name__}") from None
    return from_dict(tree, steps=steps, opaque=opaque)


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ConfigError(
            f"the document has {size} bytes, and the limit is {MAX_BYTES}; put large arrays in a checkpoint"
        )
