"""Versions for the classes of modules."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, wraps
from typing import Any, NamedTuple, TypeVar
from weakref import WeakSet, finalize

from confser.checkpoint.tree.adapters import adapters_of
from confser.errors import RegistrationError
from confser.serial import is_config
from confser.serial.migrations import Migration, chain_of
from confser.serial.registry import check_tag, is_redefinition

T = TypeVar("T")

UNTAGGED = ":"
"""Stands in a record before the name of a class that has no tag. The name is never imported."""
_MODULES = ("torch.nn.modules.module.Module", "flax.nnx.module.Module")


class Versioned(NamedTuple):
    cls: type[Any]
    tag: str
    version: int
    aliases: tuple[str, ...]
    chain: Mapping[int, Callable[[Any], object]]

    @property
    def names(self) -> tuple[str, ...]:
        return self.tag, *self.aliases, UNTAGGED + name_of(self.cls)

    def saved_version(self, record: Mapping[str, int]) -> int | None:
        """From the record of a saved module, which has tags, or the name of a class that had none yet."""
        return next((record[name] for name in self.names if name in record), None)


BY_NAME: dict[str, Versioned] = {}
"""By tag, by alias, and by the name of the class."""
_by_class: dict[type, Versioned] = {}
_with_migrations: WeakSet[type] = WeakSet()
_built_from: dict[int, Any] = {}


class _WeightsMigration(Migration):
    def __set_name__(self, owner: type, name: str) -> None:
        _with_migrations.add(owner)


def weights_migration(*, from_version: int) -> Callable[[Callable[[Any], Any]], Migration]:
    """Mark a function that edits a module's saved weights from one version to the next.

    It stands in the body of a [`versioned`][confser.checkpoint.versioned] class, which has an example. It has
    no `self`, and gets a [`Weights`][confser.checkpoint.Weights] whose names are relative to the module.

    Args:
        from_version: The version of the weights that it gets.

    Returns:
        A decorator for the function.
    """
    return lambda function: _WeightsMigration(from_version, function, of_state=True)


def versioned(tag: str, *, version: int = 1, aliases: Sequence[str] = ()) -> Callable[[type[T]], type[T]]:
    """Give a torch or flax nnx module's class a version, so that its old checkpoints are migrated.

    Args:
        tag: The name under which checkpoints record the version, such as `"acme.Block"`.
        version: Each one before it needs a function under `@weights_migration` in the class's body. A
            checkpoint from before the class was versioned is version 1.
        aliases: Tags that the class had earlier.

    Returns:
        A decorator for the class.

    Raises:
        RegistrationError: The class is no module, a migration is missing, or the tag belongs to another
            class.

    Examples:
        >>> import torch
        >>> class Block(torch.nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.fc = torch.nn.Linear(2, 2)
        >>> cs.save("old.h5", old := Block())

        A later release renames the layer:

        >>> @cs.versioned("acme.Block", version=2)
        ... class Block(torch.nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.mlp = torch.nn.Linear(2, 2)
        ...
        ...     @cs.weights_migration(from_version=1)
        ...     def _rename(weights):
        ...         weights.rename("fc", "mlp")
        >>> cs.restore("old.h5", new := Block())
        >>> torch.equal(new.mlp.weight, old.fc.weight)
        True
    """
    check_tag(tag, version, aliases, "versioned")

    def decorate(cls: type[T]) -> type[T]:
        if not isinstance(cls, type) or not is_module(cls):
            raise RegistrationError(
                f"versioned takes the class of a torch or flax nnx module, not {cls!r}; see register"
            )
        for name, member in vars(cls).items():
            if type(member) is Migration:
                raise RegistrationError(f"{cls.__qualname__}.{name} must be under @weights_migration")
        remedy = "@weights_migration(from_version={0}), with a name of its own"
        links = chain_of(cls, version, (), remedy).items()
        new = Versioned(
            cls, tag, version, tuple(aliases), {at: link.state for at, link in links if link.state}
        )
        for name in (tag, *aliases):
            if name in BY_NAME and not is_redefinition(old := BY_NAME[name].cls, cls):
                raise RegistrationError(
                    f"the tag {name!r} belongs to {name_of(old)}, so {name_of(cls)} cannot have it too"
                )
        BY_NAME.update(dict.fromkeys(new.names, new))
        _by_class[cls] = new
        versions_of.cache_clear()
        record_of.cache_clear()
        for adapter in adapters_of(cls):
            adapter.on_versioned(cls)
        if len(_arguments(cls)) == 1:
            cls.__init__ = _noting_config(cls, cls.__init__)  # type: ignore[method-assign]
        return cls

    return decorate


def versioned_classes() -> dict[str, Versioned]:
    """By their current tags."""
    return {name: each for name, each in sorted(BY_NAME.items()) if name == each.tag}


def is_any_versioned() -> bool:
    return bool(BY_NAME or _with_migrations)


def is_module(cls: type) -> bool:
    return any(name_of(base) in _MODULES for base in cls.__mro__)


def name_of(cls: type) -> str:
    # A process that multiprocessing spawns knows its script by another name.
    return f"{cls.__module__.replace('__mp_main__', '__main__')}.{cls.__qualname__}"


@lru_cache(maxsize=1024)
def versions_of(cls: type) -> tuple[Versioned, ...]:
    """Of a class and its bases, the bases first: a subclass has their weights too."""
    for base in cls.__mro__:
        if base in _with_migrations and base not in _by_class:
            raise RegistrationError(
                f"{base.__qualname__} has a weights migration but no version; put "
                f'@confser.versioned("yourproject.{base.__name__}", version=2) above the class'
            )
    return tuple(_by_class[base] for base in reversed(cls.__mro__) if base in _by_class)


@lru_cache(maxsize=1024)
def record_of(cls: type) -> Mapping[str, int]:
    """What a checkpoint notes of a module's class. The name of one with no tag is for when it gets one."""
    record = {each.tag: each.version for each in versions_of(cls)}
    if cls in _by_class or cls.__module__.startswith(("torch.", "flax.")) or not is_module(cls):
        return record
    return record | {UNTAGGED + name_of(cls): 1}


def config_of(module: Any) -> Any:
    """The registered config from which a versioned class alone can build this module again, if any."""
    cls = type(module)
    if cls not in _by_class or len(_arguments(cls)) != 1:
        return None
    if id(module) in _built_from:
        return _built_from[id(module)]
    # A copy was never constructed.
    kept = (vars(module).get(name) for name in (*_arguments(cls), "config", "cfg"))
    return next(filter(is_config, kept), None)


def class_to_build(record: Mapping[str, int]) -> type | None:
    """That of a saved module, if the program has it."""
    classes = [BY_NAME[name].cls for name in record if name in BY_NAME]
    return max(classes, key=lambda cls: len(cls.__mro__)) if 0 < len(classes) == len(record) else None


def _arguments(cls: type[Any]) -> list[str]:
    """nnx's `rngs` only draws the first values."""
    return [name for name in list(inspect.signature(cls.__init__).parameters)[1:] if name != "rngs"]


def _noting_config(cls: type, constructor: Callable[..., None]) -> Callable[..., None]:
    @wraps(constructor)
    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        constructor(self, *args, **kwargs)
        if type(self) is cls and (configs := list(filter(is_config, (*args, *kwargs.values())))):
            _built_from[id(self)] = configs[0]
            finalize(self, _built_from.pop, id(self), None)

    return construct
