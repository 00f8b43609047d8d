"""`confser schema`."""

from typer import BadParameter

from confser import serial
from confser.cli.output import Tables, print_json
from confser.serial import Config
from confser.serial.problems import suggest
from confser.serial.registry import REGISTRY


def print_schema(name: str) -> None:
    print_json(serial.json_schema(_class_named(name)))


def list_tags(name: str, as_json: bool) -> None:
    base = _class_named(name)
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


def _lineage(cls: type[Config]) -> list[type[Config]]:
    return [base for base in cls.__mro__ if issubclass(base, Config)]


def _family(cls: type[Config]) -> str:
    """The name of the most general base below `Config`."""
    return _lineage(cls)[-2].__name__


def _class_named(name: str) -> type[Config]:
    tagged = serial.registered_classes()
    if name in REGISTRY:
        return REGISTRY[name].cls
    bases = {base for cls in tagged.values() for base in _lineage(cls)}
    matches = [base for base in bases if base.__name__ == name]
    if len(matches) > 1:
        raise BadParameter(f"{len(matches)} classes are named {name!r}; give a whole tag", param_hint="NAME")
    if not matches:
        hint = suggest(name.rpartition(".")[2], sorted(base.__name__ for base in bases))
        raise BadParameter(
            f"no class is named {name!r}{hint or '; see --list and --import'}", param_hint="NAME"
        )
    return matches[0]
