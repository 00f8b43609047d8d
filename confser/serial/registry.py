"""Tags, and the classes that they stand for."""

import re
import sys
from abc import ABCMeta
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import new_class
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar, cast

from confser.errors import ConfigError, RegistrationError
from confser.serial.adopted import SCOPES, check_adoptable, forget_schemas
from confser.serial.class_schemas import SCHEMAS
from confser.serial.config import Config, ConfigSchema, as_dataclass
from confser.serial.layouts import layout_of
from confser.serial.migrations import Link, Migrations, chain_of
from confser.serial.opaque import Opaque
from confser.serial.tree import unregistered
from confser.serial.values import HEADERS, TAG, VERSION

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "confser.classes"

T = TypeVar("T")


class Registration(NamedTuple):
    cls: type[Any]
    tag: str
    version: int
    aliases: tuple[str, ...]
    chain: dict[int, Link]


# By tag and by alias.
REGISTRY: dict[str, Registration] = {}


def register(
    tag: str,
    *,
    version: int = 1,
    aliases: Sequence[str] = (),
    migrations: Migrations = (),
    secrets: Sequence[str] = (),
) -> Callable[[type[T]], type[T]]:
    """Give a class a tag and a version, so that files can name it and old files keep loading.

    It takes a `Config`, a dataclass, an attrs or pydantic class or a Transformers config, and leaves it as it
    is. For a class with annotations but none of those bases, it gives a subclass that is a `Config`, whose
    constructor type checkers do not see.

    Args:
        tag: The class's name in files, such as `"acme.Warmup"`. Two classes cannot share one, but a notebook
            cell can declare the same class again.
        version: Raise it when the fields or defaults change. Each one before it needs a
            [`migration`][confser.serial.migration].
        aliases: Tags that the class had earlier, and that still load.
        migrations: More than those in the class's body: `{1: function}`, by the version that each one gets,
            or a list of decorated functions.
        secrets: Fields that are never written, of a class that is no `Config`.

    Returns:
        A decorator for the class.

    Raises:
        RegistrationError: The tag is malformed or taken, a migration is missing, or a `Config` has an
            annotation or a default that it cannot hold.

    Examples:
        >>> from dataclasses import dataclass
        >>> @cs.register("acme.Warmup")
        ... @dataclass
        ... class Warmup:
        ...     steps: int = 100
        >>> cs.to_dict(Warmup())
        {'@class': 'acme.Warmup', '@version': 1, 'steps': 100}
        >>> cs.from_json(cs.to_json(Warmup(50)))
        Warmup(steps=50)
    """
    check_tag(tag, version, aliases, "register")
    if isinstance(secrets, str):
        raise RegistrationError(f"secrets must be a list: [{secrets!r}]")

    def decorate(declared: type[T]) -> type[T]:
        if not isinstance(declared, type):
            raise RegistrationError(f"register takes a class, not {declared!r}")
        remedy = "@migration(from_version={0}), with a name of its own, or pass migrations={{{0}: function}}"
        chain = chain_of(declared, version, migrations, remedy)
        layout = layout_of(declared)
        cls = declared if layout or issubclass(declared, Config) else _with_config_base(declared)
        former = REGISTRY.get(HEADERS[cls][TAG]) if cls in HEADERS else None
        if former is not None and former.cls is cls and former.tag != tag:
            raise RegistrationError(f"{cls.__qualname__} is already {former.tag!r}; use aliases=[...]")
        if unknown := [
            name for name in secrets if not (layout and (layout.is_open or name in layout.declared))
        ]:
            raise RegistrationError(
                f"{unknown[0]!r} is no field of an adopted class, so it cannot be a secret"
            )
        caller = sys._getframe(1)
        scope = {} if caller.f_locals is caller.f_globals else caller.f_locals
        schema = None
        if layout is not None:
            check_adoptable(layout)
        else:
            # An annotation that names a class further down its module is resolved on first use instead.
            with suppress(NameError):
                schema = ConfigSchema(cast(type[Config], cls), scope)
        _enter(Registration(cls, tag, version, tuple(aliases), chain))
        HEADERS[cls] = {TAG: tag, VERSION: version}
        SCHEMAS.pop(cls, None)
        if schema is not None:
            SCHEMAS[cls] = schema
        if layout is not None and secrets:
            layout.add_secrets(secrets)
            forget_schemas()
        local = {name: value for name, value in scope.items() if isinstance(value, type)}
        SCOPES.update(dict.fromkeys((cls, *local.values()), local) if local else {})
        return cast(type[T], cls)

    return decorate


def check_tag(tag: str, version: int, aliases: Sequence[str], decorator: str) -> None:
    if isinstance(aliases, str):
        raise RegistrationError(f"aliases must be a list: [{aliases!r}]")
    for name in (tag, *aliases):
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
            raise RegistrationError(f'{name!r} is not a tag; write @{decorator}("yourproject.Name")')
    if type(version) is not int or version < 1:
        raise RegistrationError(f"the version of {tag} must be an integer from 1 up, not {version!r}")


def _with_config_base(plain: type[Any]) -> type[Config]:
    """A subclass of the same name that is also a `Config`."""
    makers = [base for base in plain.__mro__ if "__init__" in vars(base)] + [type(plain)]
    # Making a dataclass of it would break a class that is built in some other way.
    if any(
        maker not in (object, type, ABCMeta, type(Protocol)) and not vars(maker).get("_is_protocol")
        for maker in makers
    ):
        raise RegistrationError(
            f"{plain.__qualname__} has an __init__ or a metaclass of its own, and is no dataclass, attrs or "
            "pydantic class; declare its fields by annotation, or see register_type"
        )
    namespace = {name: getattr(plain, name) for name in ("__module__", "__qualname__", "__doc__")}
    as_dataclass(plain)
    return new_class(plain.__name__, (plain, Config), exec_body=lambda body: body.update(namespace))


def _enter(new: Registration) -> None:
    names = (new.tag, *new.aliases)
    for name in names:
        old = REGISTRY.get(name)
        if old is not None and not is_redefinition(old.cls, new.cls):
            raise RegistrationError(
                f"the tag {name!r} belongs to {old.cls.__module__}.{old.cls.__qualname__}, so "
                f"{new.cls.__module__}.{new.cls.__qualname__} cannot have it too"
            )
    if replaced := REGISTRY.get(new.tag):
        for name in (replaced.tag, *replaced.aliases):
            if REGISTRY.get(name) is replaced:
                del REGISTRY[name]
    REGISTRY.update(dict.fromkeys(names, new))


def is_redefinition(old: type, new: type) -> bool:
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


def registered_classes(namespace: str | None = None) -> dict[str, type[Any]]:
    """List the registered classes, with those that installed packages announce.

    Args:
        namespace: Only those whose tags have this before the first dot.

    Returns:
        The classes by their current tags, in order.

    Examples:
        >>> cs.registered_classes("confser")["confser.Latest"] is cs.Latest
        True
    """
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


def tag_of(config: Any) -> str:
    """Give the tag that a config is written with.

    Args:
        config: A config, or a registered class.

    Returns:
        Its current tag.

    Raises:
        ConfigError: The class is not registered.

    Examples:
        >>> cs.tag_of(cs.Latest(3))
        'confser.Latest'
    """
    return config.tag if isinstance(config, Opaque) else str(_header_of(config)[TAG])


def version_of(config: Any) -> int:
    """Give the version that a config is written with.

    Args:
        config: A config, or a registered class.

    Returns:
        Its current version.

    Raises:
        ConfigError: The class is not registered.

    Examples:
        >>> cs.version_of(cs.Latest)
        1
    """
    version: int = config.version if isinstance(config, Opaque) else _header_of(config)[VERSION]
    return version


def _header_of(config: Any) -> dict[str, Any]:
    cls = config if isinstance(config, type) else type(config)
    if cls not in HEADERS:
        raise ConfigError(str(unregistered(cls)))
    return HEADERS[cls]
