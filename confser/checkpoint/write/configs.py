"""Writes a config file as durably as a checkpoint."""

from typing import Any

from confser.checkpoint.storage.locating import FilePath, replacing


def write_config(path: FilePath, config: Any) -> None:
    """Write a .json, .yaml, .yml or .msgpack file. One that is there is replaced whole, or not at all."""
    from confser.serial.files import content_for  # Few programs that save a checkpoint need its parsers.

    content = content_for(path, config)
    with replacing(path) as file:
        file.write(content)
