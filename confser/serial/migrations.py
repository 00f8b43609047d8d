"""The links from one version of a class to the next."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from confser.errors import ConfigError, ConfserError, RegistrationError

Tree = dict[str, Any]


class Migration(staticmethod):  # type: ignore[type-arg]
    """A static method, since pydantic would take another object in a class's body for one of its fields."""

    def __init__(self, from_version: int, function: Callable[..., Tree], of_state: bool) -> None:
        self.function: Callable[..., Tree] = (
            function.__func__ if isinstance(function, staticmethod) else function
        )
        super().__init__(self.function)
        self.from_version = from_version
        self.of_state = of_state

    def __get__(self, instance: Any, owner: Any = None) -> "Migration":
        return self


def migration(*, from_version: int) -> Callable[[Callable[[Any], Tree]], Migration]:
    """Mark a function in a class's body that turns the saved fields of one version into those of the next.

    It has no `self`. It gets a dict that it may change, and returns the new fields. Nested configs are still
    dicts there, of their own old versions. To become another class, it sets `"@class"`, and `"@version"` if
    that is not 1.

    Args:
        from_version: The version of the fields that it gets.

    Returns:
        A decorator for the function.

    Examples:
        >>> @cs.register("acme.Train", version=2)
        ... class Train(cs.Config):
        ...     rate: float
        ...
        ...     @cs.migration(from_version=1)
        ...     def _rename(old):
        ...         old["rate"] = old.pop("lr")
        ...         return old
        >>> cs.from_dict({"@class": "acme.Train", "@version": 1, "lr": 0.1})
        Train(rate=0.1)
    """
    return lambda function: Migration(from_version, function, of_state=False)


def state_migration(*, from_version: int) -> Callable[[Callable[..., Tree]], Migration]:
    """Mark a function in a class's body that turns the saved state of one version into that of the next.

    It is for a `Blueprint` or an `Updater`, or for state that you pass to
    [`upgrade_state`][confser.serial.upgrade_state], which has an example. It has no `self`. It gets the state
    and returns the new one. If it has a second parameter, that gets the config's fields as they were at
    `from_version`.

    Args:
        from_version: The version of the state that it gets.

    Returns:
        A decorator for the function.
    """
    return lambda function: Migration(from_version, function, of_state=True)


class Link:
    """What takes one version to the next: either function, or both."""

    config: Migration | None = None
    state: Migration | None = None


Migrations = Mapping[int, Callable[[Any], Tree]] | Iterable[Migration]


def _listed(migrations: Migrations) -> Iterator[Migration]:
    pairs = migrations.items() if isinstance(migrations, Mapping) else ((None, each) for each in migrations)
    for start, function in pairs:
        if isinstance(function, Migration) and start in (None, function.from_version):
            yield function
        elif start is not None and callable(function) and not isinstance(function, Migration):
            yield Migration(start, function, of_state=False)
        else:
            raise RegistrationError("migrations must be {from_version: function}, or decorated functions")


def chain_of(cls: type, version: int, migrations: Migrations, remedy: str) -> dict[int, Link]:
    """The class's own migrations by the version that they start from. A parent's are not inherited."""
    chain: dict[int, Link] = {}
    for member in (*vars(cls).values(), *_listed(migrations)):
        found = member.__func__ if type(member) is staticmethod else member
        if not isinstance(found, Migration):
            continue
        start = found.from_version
        if start not in range(1, version):
            raise RegistrationError(
                f"{cls.__qualname__} is registered as version {version}, so it cannot have a migration from "
                f"version {start!r}; pass the new version to its decorator"
            )
        link, kind = chain.setdefault(start, Link()), "state" if found.of_state else "config"
        if getattr(link, kind) is not None:
            raise RegistrationError(f"{cls.__qualname__} has two {kind} migrations from version {start}")
        setattr(link, kind, found)
    for start in range(1, version):
        if start not in chain:
            raise RegistrationError(
                f"{cls.__qualname__} is version {version} but has no way from version {start} to "
                f"{start + 1}; add a function under {remedy.format(start)}"
            )
    return chain


@dataclass(frozen=True)
class MigrationStep:
    """One migration that ran, as `steps=` reports it. It prints as a line of text.

    Attributes:
        path: Where the config or the module is in what was loaded.
        tag: That of its class.
        from_version: The version before this step.
        to_version: The version after it.
        new_tag: The tag of its new class, if the step made it another class.
        changes_state: Whether the step migrates state or weights.
        config: The loaded config, or None for a module.
        migrate_state: The state migration, for `upgrade_state` to run.
    """

    path: str
    tag: str
    from_version: int
    to_version: int
    new_tag: str | None = None
    changes_state: bool = False
    config: Any = field(default=None, compare=False, repr=False)
    migrate_state: Callable[[Tree], Tree] | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        place = f"{self.path}: " if self.path else ""
        target = f"{self.new_tag} version" if self.new_tag else "version"
        state = ", with its state" if self.changes_state else ""
        return f"{place}{self.tag} version {self.from_version} to {target} {self.to_version}{state}"


def bind_old_fields(state: Migration, old: Tree) -> Callable[[Tree], Tree]:
    if len(inspect.signature(state.function).parameters) < 2:
        return state
    kept = deepcopy(old)
    return lambda stored: state(stored, deepcopy(kept))


def run_migration(function: Callable[[Tree], Tree], old: Tree, name: str) -> Tree:
    try:
        new = function(dict(old))
    except ConfserError as error:
        raise ConfigError(f"{name} failed: {error}") from error
    except Exception as error:
        raise ConfigError(f"{name} failed: {error!r}") from error
    if not isinstance(new, dict):
        raise ConfigError(f"{name} must return a dict, but returned a {type(new).__name__}")
    return new


def upgrade_state(steps: Iterable[MigrationStep], config: Any, state: Tree) -> Tree:
    """Run the state migrations that are due for state that you store yourself, beside a config.

    Args:
        steps: The list that you passed as `steps=` when you loaded the config.
        config: The very object that this load gave, or one nested in it.
        state: The state that was stored with it.

    Returns:
        The state for the config's current version.

    Raises:
        ConfigError: A migration fails.

    Examples:
        >>> @cs.register("acme.Timer", version=2)
        ... class Timer(cs.Config):
        ...     @cs.state_migration(from_version=1)
        ...     def _to_seconds(state):
        ...         return {"seconds": 60 * state["minutes"]}
        >>> steps = []
        >>> timer = cs.from_dict({"@class": "acme.Timer", "@version": 1}, steps=steps)
        >>> cs.upgrade_state(steps, timer, {"minutes": 2})
        {'seconds': 120}
    """
    for step in steps:
        if step.config is config and step.migrate_state is not None:
            name = f"the state migration of {step.tag} from version {step.from_version}"
            state = run_migration(step.migrate_state, state, name)
    return state
