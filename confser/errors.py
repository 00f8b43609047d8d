"""Everything that confser raises or warns about, and the facts that those carry."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self, TypeVar

__all__ = [
    "CheckpointError",
    "CheckpointMismatchError",
    "ConfigError",
    "ConfserError",
    "ConfserWarning",
    "CorruptCheckpointError",
    "DataError",
    "DivergenceError",
    "MissingExtraError",
    "Problem",
    "RegistrationError",
    "Remedy",
]

E = TypeVar("E", bound="_Explained")


class Remedy(NamedTuple):
    """What would put a problem right.

    Attributes:
        name: Which remedy it is, for a program. Mostly that is the argument to pass, such as "new_data".
        text: The same in words, for someone who calls confser from Python.
        value: What to pass, where that is known.
    """

    name: str
    text: str
    value: Any = None


class Problem(NamedTuple):
    """One of the things that are wrong with a config or a restore.

    Attributes:
        message: What is wrong, and where.
        path: That of the value: "layers[0].units" in a config, or "model/head.weight" in a checkpoint.
        line: Its line in a YAML or TOML file.
        remedy: What would put this one right, if an argument can.
    """

    message: str
    path: str = ""
    line: int | None = None
    remedy: Remedy | None = None


class _Explained(Exception):
    """Its text is made of its facts, which are plain data. Each is an attribute with a default."""

    place: str = ""
    message: str = ""
    problems: Sequence[Problem] = ()
    remedy: Remedy | None = None
    file: str | None = None
    rank: int | None = None

    def __init__(self, message: object = "", **facts: Any) -> None:
        vars(self).update(facts, message=str(message))
        self.args = (self.worded(),)

    def worded(self, wording: Callable[[Remedy], str] = lambda remedy: remedy.text) -> str:
        """Its text, with each remedy as `wording` gives it. One for which that is empty is left out."""

        def advised(text: str, remedy: Remedy | None, is_apart: bool = False) -> str:
            advice = wording(remedy) if remedy else ""
            joint = "\n" if is_apart or "\n" in text + advice else " If not, " if text.endswith("?") else "; "
            return joint.join(filter(None, (text, advice)))

        lines = [advised(problem.message, problem.remedy) for problem in self.problems]
        body = "\n  ".join([f"{self.message}:", *lines] if self.message and lines else lines) or self.message
        is_second = any(problem.remedy for problem in self.problems)
        return advised(": ".join(filter(None, (self.place, body))), self.remedy, is_second)

    def at(self, place: object, **facts: Any) -> Self:
        """A copy that says first where it arose, and has these facts too."""
        return self.as_a(type(self), place, **facts)

    def as_a(self, cls: type[E], place: object = "", **facts: Any) -> E:
        """Like `at`, but of another class."""
        # Not through the constructor, which a subclass may have changed.
        copy = _blank(cls)
        known = {"message": str(self), **vars(self), **facts}
        _Explained.__init__(copy, **known | {"place": ": ".join(filter(None, (str(place), self.place)))})
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (type(self), *self.args), vars(self)


def _blank(cls: type[E], *args: Any) -> E:
    return cls.__new__(cls, *args)


class ConfserError(_Explained):
    """The base of every error that confser raises. Its facts survive pickling, and reach the other ranks.

    Attributes:
        message: What went wrong, without the place, the problems and the remedy.
        place: Where, as the error's text begins.
        problems: A `Problem` for each bad value of a config, or each misfit of a restore.
        remedy: A `Remedy`, if an argument or a command would put it right.
        file: The name of the checkpoint or the config file that was being read.
        rank: The rank on which it arose, if that is another than this one.
    """


class ConfigError(ConfserError, ValueError):
    """A config, or a document that should hold one, is not valid.

    Examples:
        >>> try:
        ...     cs.Best("loss", count=0, mode="least")
        ... except cs.ConfigError as error:
        ...     [problem.path for problem in error.problems]
        ['Best.count', 'Best.mode']
    """


class RegistrationError(ConfigError):
    """A class is declared in a way that cannot be saved, as with a taken tag or a missing migration."""


class CheckpointError(ConfserError):
    """A checkpoint cannot be saved or loaded."""


class CorruptCheckpointError(CheckpointError):
    """A checkpoint's bytes are not the ones that were written.

    Attributes:
        arrays: The paths of the arrays that are hit, where they are known.
    """

    arrays: Sequence[str] = ()


class CheckpointMismatchError(CheckpointError):
    """A sound checkpoint does not fit the objects that it should be restored into, which are unchanged."""


class DataError(ConfserError, ValueError):
    """Features, labels, masks or gradients do not fit the model."""


class DivergenceError(ConfserError, ArithmeticError):
    """A training step met a loss or a gradient that is not finite.

    Attributes:
        step: How many steps were taken before that one.
    """

    step: int | None = None


class MissingExtraError(ConfserError, ModuleNotFoundError):
    """An optional package is not installed. The message gives the command that installs it.

    Attributes:
        name: The module that is missing.
        extra: The extra of confser that has it, such as `"torch"`.
    """

    name: str | None = None
    extra: str = ""


class ConfserWarning(_Explained, UserWarning):
    """Something worked, but not in the way that the caller may assume. It has an error's attributes."""


@contextmanager
def naming(place: object, **facts: Any) -> Iterator[None]:
    """Put a place, such as a file's name, in front of a config's errors."""
    try:
        yield
    except ConfigError as error:
        raise error.at(place, **facts) from error.__cause__


def installing(requirement: str) -> Remedy:
    return Remedy("install", f"run: pip install '{requirement}'", requirement)


def missing_extra(extra: str, module: str | None, purpose: str) -> MissingExtraError:
    message, remedy = f"{purpose} needs {module}, which is not installed", installing(f"confser[{extra}]")
    return MissingExtraError(message, name=module, extra=extra, remedy=remedy)


@contextmanager
def needing_extra(extra: str, purpose: str) -> Iterator[None]:
    """For a block that imports the packages of one of confser's extras."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise missing_extra(extra, error.name and error.name.partition(".")[0], purpose) from error


def portable(error: Exception) -> tuple[str, dict[str, Any]]:
    """An error as plain data, for another rank to raise: its nearest class in this module, and its facts."""
    if not isinstance(error, ConfserError):
        return ConfserError.__name__, {"message": f"{type(error).__name__}: {error}"}
    cls = next(base for base in type(error).__mro__ if base.__module__ == __name__)
    facts = {name: fact for name, fact in vars(error.as_a(cls)).items() if hasattr(cls, name)}
    problems = [(*problem[:-1], problem.remedy and tuple(problem.remedy)) for problem in error.problems]
    return cls.__name__, facts | {"problems": problems, "remedy": error.remedy and tuple(error.remedy)}


def from_rank(rank: int, class_name: str, facts: dict[str, Any]) -> ConfserError:
    """The error that `portable` described on that rank."""
    problems = [Problem(*each[:-1], each[-1] and Remedy(*each[-1])) for each in facts.get("problems", ())]  # type: ignore[call-arg]
    remedy = facts.get("remedy") and Remedy(*facts["remedy"])
    error: ConfserError = globals()[class_name](**facts | {"problems": tuple(problems), "remedy": remedy})
    return error if error.rank is not None else error.at(f"on rank {rank}", rank=rank)


def listing(names: Iterable[str], most: int = 12) -> str:
    """Names for a message, cut short where there are many."""
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more
