"""The secrets that a typed file gave a config, which the library neither writes nor compares."""

from collections.abc import Iterator
from typing import Any

from confser import serial
from confser.serial.config import schema_of
from confser.serial.problems import extend
from confser.serial.values import children, is_record, values_of


def secrets_in(config: Any) -> dict[str, list[Any]]:
    """The texts and numbers in each secret field that is set, by its path."""
    found = {
        extend(path, name): list(_revealed(value))
        for path, part in serial.walk(config)
        for name, value in values_of(part).items()
        if name in schema_of(type(part)).secrets
    }
    return {path: values for path, values in found.items() if values}


def _revealed(value: Any) -> Iterator[Any]:
    if hasattr(value, "get_secret_value"):
        value = value.get_secret_value()
    if parts := values_of(value) if is_record(value) else dict(children(value)):
        for part in parts.values():
            yield from _revealed(part)
    elif value:
        yield value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def masked(tree: Any, config: Any) -> Any:
    """The tree with stars for each value under a secret's name, or that a secret has under any name."""
    values = {value for each in secrets_in(config).values() for value in each}
    names: set[str] = set()
    for _, part in serial.walk(config):
        schema = schema_of(type(part))
        names |= schema.secrets | {alias for alias, name in schema.aliases.items() if name in schema.secrets}

    def visit(node: Any, is_secret: bool) -> Any:
        if isinstance(node, dict):
            return {key: visit(item, is_secret or key in names) for key, item in node.items()}
        if isinstance(node, list):
            return [visit(item, is_secret) for item in node]
        return (
            "***"
            if node is not None and (is_secret or not values.isdisjoint({node, str(node).strip()}))
            else node
        )

    return visit(tree, False)
