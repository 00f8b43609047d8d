"""Finds the class that a command line names."""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from click import BadParameter

from confser.errors import ConfigError


def imported(module: str, option: str) -> ModuleType:
    """A module that is installed or in the current folder, or a .py file."""
    folder, name = (Path(module).parent, Path(module).stem) if module.endswith(".py") else ("", module)
    sys.path.insert(0, str(Path(folder).absolute()))
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise ConfigError(f"{option} {module}: {type(error).__name__}: {error}") from error


def class_named(name: str, option: str) -> type[Any]:
    """By its tag, by its name or that of its family, or as MODULE:CLASS, which needs no registration."""
    from confser import serial  # Slow to import, and help does without.
    from confser.serial.layouts import layout_of
    from confser.serial.problems import suggest
    from confser.serial.registry import REGISTRY

    module, _, name = name.rpartition(":")
    if module:
        found = getattr(imported(module, option), name, None)
        if not (isinstance(found, type) and (issubclass(found, serial.Config) or layout_of(found))):
            raise BadParameter(f"{module} has no config class {name!r}", param_hint=option)
        return found
    tagged = serial.registered_classes()
    if name in REGISTRY:
        return REGISTRY[name].cls
    bases = {base for cls in tagged.values() for base in lineage(cls)}
    matches = [base for base in bases if base.__name__ == name]
    if len(matches) > 1:
        raise BadParameter(f"{len(matches)} classes are named {name!r}; give a whole tag", param_hint=option)
    if not matches:
        hint = suggest(name.rpartition(".")[2], sorted(base.__name__ for base in bases))
        spelt = ":".join(name.rsplit(".", 1)) if "." in name else "MODULE:CLASS"
        raise BadParameter(
            f"no class is named {name!r}{hint or '.'} Write {spelt} for a class in a module of yours, "
            "or see `confser schema --list`",
            param_hint=option,
        )
    return matches[0]


def lineage(cls: type) -> list[type]:
    """The class and its bases, without those that all configs of its kind have."""
    from confser.serial import Config

    if issubclass(cls, Config):
        return [base for base in cls.__mro__ if issubclass(base, Config) and base is not Config]
    general = ("builtins", "abc", "typing", "pydantic")
    return [base for base in cls.__mro__ if base.__module__.partition(".")[0] not in general or base is cls]
