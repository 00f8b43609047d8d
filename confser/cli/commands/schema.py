"""`confser schema`."""

from pathlib import Path

from confser import serial
from confser.cli.inputs import sources
from confser.cli.inputs.classes import class_named, lineage
from confser.cli.inputs.config_files import ConfigFile
from confser.cli.output.printing import Tables, print_json
from confser.errors import ConfigError
from confser.remote import as_path
from confser.serial import Config
from confser.serial.layouts import layout_of
from confser.serial.registry import REGISTRY


def print_schema(name: str) -> None:
    print_json(serial.json_schema(_class_of(name)))


def list_tags(name: str | None, as_json: bool) -> None:
    base = object if name is None else _class_of(name)
    tags = [
        {
            "tag": tag,
            "version": serial.version_of(cls),
            "family": _family(cls),
            "aliases": REGISTRY[tag].aliases,
        }
        for tag, cls in serial.registered_classes().items()
        if issubclass(cls, base)
    ]
    if as_json:
        print_json(tags)
    else:
        rows = [(each["tag"], each["version"], each["family"]) for each in tags]
        Tables(everything=True).show("Registered classes", rows, ("tag", "version", "family"))


def _family(cls: type) -> str:
    """The name of the most general base that is a config class too, and no mere mixin."""
    return [base for base in lineage(cls) if issubclass(base, Config) or layout_of(base)][-1].__name__


def _class_of(name: str) -> type:
    """The class of that name, or that of the config in that file."""
    if name == "Config":
        return Config
    if sources.named_kind(Path(name)) is None:
        return class_named(name, "NAME")
    file = ConfigFile(as_path(name))
    if not file.is_tagged:
        raise ConfigError(f"{name} does not say which class it is; give the class's name in its place")
    return type(file.load())
