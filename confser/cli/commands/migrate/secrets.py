"""Hides the secrets that a typed file holds, where a command shows the file."""

from typing import Any

from confser import serial
from confser.serial.class_schemas import schema_of
from confser.serial.layouts import SECRET_NAMES
from confser.serial.secrets import secrets_in


def masked(tree: Any, config: Any) -> Any:
    """The tree with stars for each value under a secret's name, or that a secret has under any name."""
    values = {value for each in secrets_in(config).values() for value in each}
    names = set(SECRET_NAMES)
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
