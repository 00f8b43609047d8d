"""Finds the secrets that a config holds, so that they can be kept in a file and out of messages."""

from collections.abc import Collection, Iterator, Sized
from typing import Any

from confser.serial import omegaconf_nodes
from confser.serial.adopted_fields import UnsavedSecret
from confser.serial.class_schemas import schema_of
from confser.serial.everyday import is_namespace
from confser.serial.layouts import SECRET_NAMES, tokens_in
from confser.serial.problems import extend
from confser.serial.values import Record, children, is_record, values_of


def secrets_in(value: Any, names: Collection[str] = ()) -> dict[str, list[str]]:
    """The texts and numbers in each secret that is set, by its path. `names` are a mapping's secret keys."""
    found: dict[str, list[str]] = {}
    for path, text in _search(value, "", names, None):
        found.setdefault(path, []).append(text)
    return found


def _search(value: Any, path: str, names: Collection[str], secret: str | None) -> Iterator[tuple[str, str]]:
    """`secret` is the path of the secret that the value is a part of."""
    if isinstance(value, UnsavedSecret):
        return
    if hasattr(value, "get_secret_value"):
        value, secret = value.get_secret_value(), secret or path
    if isinstance(value, Record) and value._is_opaque:
        value = value._values()["node"]
    if is_record(value):
        parts, names = values_of(value), schema_of(type(value)).secrets
    elif is_namespace(value):
        parts, names = vars(value), SECRET_NAMES
    elif omegaconf_nodes.is_node(value):
        parts, names = dict(children(omegaconf_nodes.dump(value, with_secrets=True))), SECRET_NAMES
    else:
        parts = dict(children(value))
        names = {*names, *tokens_in(parts)}
    for key, part in parts.items():
        place = extend(path, key)
        yield from _search(part, place, (), secret or (place if key in names else None))
    if secret and not parts and (len(value) if isinstance(value, Sized) else value):
        yield secret, value.decode(errors="replace") if isinstance(value, bytes) else str(value)
