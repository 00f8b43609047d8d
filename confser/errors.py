"""Everything that confser raises or warns about."""

from collections.abc import Iterable

__all__ = [
    "CheckpointError",
    "CheckpointMismatchError",
    "ConfigError",
    "ConfserError",
    "ConfserWarning",
    "CorruptCheckpointError",
    "DataError",
    "DivergenceError",
    "RegistrationError",
]


class ConfserError(Exception):
    """The base of every error that confser raises."""


class ConfigError(ConfserError, ValueError):
    """A config, or a document that should hold one, is not valid."""


class RegistrationError(ConfigError):
    """A class is declared in a way that cannot be saved."""


class CheckpointError(ConfserError):
    """A checkpoint cannot be saved or loaded."""


class CorruptCheckpointError(CheckpointError):
    """A checkpoint's bytes are not the ones that were written."""


class CheckpointMismatchError(CheckpointError):
    """A sound checkpoint does not fit the objects that it should be restored into."""


class DataError(ConfserError, ValueError):
    """Features, labels, masks or gradients do not fit the model."""


class DivergenceError(ConfserError, ArithmeticError):
    """A training step met a loss or a gradient that is not finite."""


class ConfserWarning(UserWarning):
    """Something worked, but not in the way that the caller may assume."""


def listing(names: Iterable[str], most: int = 12) -> str:
    """Names for a message, cut short where there are many."""
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more
