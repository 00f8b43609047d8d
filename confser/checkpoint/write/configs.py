"""Writes a config file as durably as a checkpoint."""

from typing import Any

from confser.checkpoint.storage.locating import FilePath, replacing


def write_config(path: FilePath, config: Any) -> None:
    """Write a config to a file, in the format that its extension names.

    A file that is already there is replaced whole, or not at all.

    Args:
        path: A path or URL that ends in `.json`, `.yaml`, `.yml` or `.msgpack`.
        config: A config, or an instance of a dataclass, attrs class or pydantic model.

    Raises:
        ConfigError: The extension is another one, or the config holds a value that cannot be written.
        CheckpointError: The file cannot be written.

    Examples:
        >>> cs.write_config("adam.yaml", cs.Adam(0.01))
        >>> cs.read_config("adam.yaml") == cs.Adam(0.01)
        True
    """
    from confser.serial.files import content_for  # Few programs that save a checkpoint need its parsers.

    content = content_for(path, config)
    with replacing(path) as file:
        file.write(content)
