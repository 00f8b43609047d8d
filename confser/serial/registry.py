"""Tags, and the classes that they stand for."""

import dataclasses
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import new_class
from typing import TYPE_CHECKING, Any, TypeVar, cast, dataclass_transform

from confser.errors import ConfigError, RegistrationError
from confser.serial.config import ClassSchema, Config, as_dataclass
from confser.serial.migrations import Link, chain_of
from confser.serial.opaque import Opaque
from confser.serial.tree import unregistered
from confser.serial.values import TAG, VERSION

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "confser.classes"

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Registration:
    cls: type[Config]
    tag: str
    version: int
    aliases: tuple[str, ...]
    chain: dict[int, Link]


# By tag and by alias.
REGISTRY: dict[str, Registration] = {}


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def register(tag: str, *, version: int = 1, aliases: Sequence[str] = ()) -> Callable[[type[T]], type[T]]:
    """Make a class saveable under `tag`, such as "acme.Warmup". Files that use an alias load too."""
    if isinstance(aliases, str):
        raise RegistrationError(f"aliases must be a list of tags: [{aliases!r}]")
    for name in (tag, *aliases):
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
            raise RegistrationError(f'{name!r} is not a tag; write @register("yourproject.Name")')
    if type(version) is not int or version < 1:
        raise RegistrationError(f"the version of {tag} must be an integer from 1 up, not {version!r}")

    def decorate(declared: type[T]) -> type[T]:
        chain = chain_of(declared, version)
        cls = declared if issubclass(declared, Config) else _with_config_base(declared)
        if cls._header is not None and cls._header[TAG] != tag:
            raise RegistrationError(f"{cls.__qualname__} is already {cls._header[TAG]!r}; use aliases=[...]")
        caller = sys._getframe(1)
        # An annotation that names a class further down its module is resolved on first use instead.
        with suppress(NameError):
            cls._schema = ClassSchema(cls, {} if caller.f_locals is caller.f_globals else caller.f_locals)
        _enter(Registration(cls, tag, version, tuple(aliases), chain))
        cls._header = {TAG: tag, VERSION: version}
        return cast(type[T], cls)

    return decorate


def _with_config_base(plain: type[Any]) -> type[Config]:
    """A subclass of the same name that is also a `Config`."""
    namespace = {name: getattr(plain, name) for name in ("__module__", "__qualname__", "__doc__")}
    if "__dataclass_params__" not in vars(plain):
        if "__init__" in vars(plain):
            raise RegistrationError(
                f"{plain.__qualname__} defines __init__; declare its fields by annotation"
            )
        as_dataclass(plain)
    elif plain.__dataclass_params__.frozen:
        namespace |= {"__eq__": Config.__eq__, "__hash__": Config.__hash__, "__repr__": Config.__repr__}
    else:
        raise RegistrationError(f"{plain.__qualname__} is a mutable dataclass; remove its @dataclass line")
    return new_class(plain.__name__, (plain, Config), exec_body=lambda body: body.update(namespace))


def _enter(new: Registration) -> None:
    names = (new.tag, *new.aliases)
    for name in names:
        old = REGISTRY.get(name)
        if old is not None and not _is_redefinition(old.cls, new.cls):
            raise RegistrationError(
                f"the tag {name!r} belongs to {old.cls.__module__}.{old.cls.__qualname__}, so "
                f"{new.cls.__module__}.{new.cls.__qualname__} cannot have it too"
            )
    if replaced := REGISTRY.get(new.tag):
        for name in (replaced.tag, *replaced.aliases):
            if REGISTRY.get(name) is replaced:
                del REGISTRY[name]
    REGISTRY.update(dict.fromkeys(names, new))


def _is_redefinition(old: type, new: type) -> bool:
    """Whether a notebook cell ran again, a module was reloaded, or a script was also imported by name."""
    modules = {old.__module__, new.__module__}
    files = {getattr(sys.modules.get(module), "__file__", None) or module for module in modules}
    return old.__qualname__ == new.__qualname__ and len(files) == 1


def installed_entry_points() -> list["EntryPoint"]:
    from importlib.metadata import entry_points  # Slow to import, and most programs never get here.

    return list(entry_points(group=ENTRY_POINT_GROUP))


def load_entry_point(entry_point: "EntryPoint") -> None:
    try:
        entry_point.load()
    except Exception as error:
        raise ConfigError(
            f"the classes of {entry_point.name!r} cannot be imported from {entry_point.value}: {error!r}"
        ) from error


def registered_classes(namespace: str | None = None) -> dict[str, type[Config]]:
    """The registered classes by tag, in one namespace or in all, with those of installed packages."""
    for entry_point in installed_entry_points():
        if namespace in (None, entry_point.name):
            load_entry_point(entry_point)
    return {
        tag: registration.cls
        for tag, registration in sorted(REGISTRY.items())
        if tag == registration.tag and namespace in (None, namespace_of(tag))
    }


def namespace_of(tag: str) -> str:
    return tag.partition(".")[0]


def tag_of(config: Config | type[Config]) -> str:
    """The tag that a config, or a registered class, is written with."""
    return config.tag if isinstance(config, Opaque) else str(_header_of(config)[TAG])


def version_of(config: Config | type[Config]) -> int:
    """The version that a config, or a registered class, is written with."""
    version: int = config.version if isinstance(config, Opaque) else _header_of(config)[VERSION]
    return version


def _header_of(config: Config | type[Config]) -> dict[str, Any]:
    if config._header is None:
        raise ConfigError(str(unregistered(config if isinstance(config, type) else type(config))))
    return config._header
