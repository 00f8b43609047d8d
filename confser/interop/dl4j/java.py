"""Objects of DL4J's JSON, and the table that says what each class becomes."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from confser.errors import ConfigError, Problem, Remedy
from confser.interop.dl4j.reports import Findings
from confser.preprocessors import InputType

T = TypeVar("T")
Translation = Callable[["JavaObject"], Any]

CLASS = "@class"
BUILT_IN: dict[str, Translation] = {}
"""By the class's name without its package."""
REGISTERED: dict[str, Translation] = {}
REGISTERED_LAYOUTS: dict[str, str | Translation] = {}

_OWN_PACKAGES = ("org.deeplearning4j.", "org.nd4j.")
_WITHOUT_EFFECT = {
    CLASS,
    "configProperties",
    "numOutputs",
    "gradientViewArray",
    "parametersViewArray",
    "helperAllowFallback",
    "cacheMode",
}


class PlacedError(ConfigError):
    """An error that already says where in the JSON it arose."""

    cause: str

    def __init__(self, path: str, cause: str, remedy: Remedy | None = None) -> None:
        super().__init__(problems=(Problem(f"{path}: {cause}", path, remedy=remedy),), cause=cause)


@contextmanager
def blaming(path: str) -> Iterator[None]:
    """Report a value of the wrong kind, whatever trips over it, as a fault at `path`."""
    try:
        yield
    except PlacedError:
        raise
    except ConfigError as error:
        raise PlacedError(path, str(error.at("", remedy=None)), error.remedy) from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        raise PlacedError(path, f"this is not as DL4J writes it ({error!r})") from error


@dataclass
class Context:
    """What holds for a whole import: the caller's choices, facts about the file, and findings."""

    batch_size: int | None = None
    conv1d_release: str | None = None
    ignore_keys: Collection[str] = ()
    encoding: str | None = None
    iteration: int = 0
    epoch: int = 0
    summed_gradients: bool = False
    epsilon_in_variance: bool = False
    flat_coefficients: bool = False
    has_weights: bool = False
    surveying: bool = False
    """Whether unknown keys are only noted, and not yet refused."""
    unknown_keys: dict[str, str] = field(default_factory=dict)
    """Each with the path of the first object that has it."""
    steps: Findings = field(default_factory=Findings)
    caveats: Findings = field(default_factory=Findings)
    blockers: Findings = field(default_factory=Findings)
    prediction_caveats: Findings = field(default_factory=Findings)
    _reasons: dict[str, str] = field(default_factory=dict)

    def survey(self) -> "Context":
        """A context with the same choices of the caller, for a pass that refuses no key."""
        return Context(self.batch_size, self.conv1d_release, self.ignore_keys, self.encoding, surveying=True)

    def block(self, error: ConfigError | str) -> str:
        """Report what stops training. Layers with one cause get one reason, so their settings stay equal."""
        reason = self._reasons.setdefault(getattr(error, "cause", str(error)), str(error))
        self.blockers.add(reason)
        return reason


class JavaObject:
    """One object of DL4J's JSON, in the spelling of the newest release, as a translation gets it.

    `java[key]` reads a value that must be there. It notes which keys have been read, and one that a
    translation leaves unread is an error.
    """

    input_type: InputType
    """For a layer that is being translated: the type of its (first) input."""

    def __init__(self, fields: Any, path: str, context: Context, layer: str | None = None) -> None:
        if not isinstance(fields, Mapping):
            raise PlacedError(path, f"expected an object, not {repr(fields)[:40]}")
        self.fields, self.path, self.context, self.layer = fields, path, context, layer
        self.java_class = str(fields.get(CLASS, ""))
        """The name of its class, as the file gives it."""
        self.name = self.java_class.replace("$", ".").rpartition(".")[2]
        """The name of its class without the package."""
        self._read = {*_WITHOUT_EFFECT, *context.ignore_keys}

    @property
    def own_name(self) -> str | None:
        """The class's short name, if it can be one of DL4J's own."""
        return (
            self.name if self.java_class == self.name or self.java_class.startswith(_OWN_PACKAGES) else None
        )

    def get(self, key: str, default: Any = None) -> Any:
        """The value of a key. DL4J's ways to leave one unset, null and "NaN", give `default`."""
        self._read.add(key)
        value = self.fields.get(key)
        return default if value is None or value == "NaN" else value

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise self.error(f"{self.name or 'it'} needs a value for {key!r}")
        return value

    def size(self, key: str) -> int:
        """The value of a key, which must be a whole number from 1."""
        value = self[key]
        if type(value) is not int or value < 1:
            raise self.error(f"{key} is {value!r}, but must be a whole number from 1")
        return value

    def choice(self, key: str, table: Mapping[Any, T], default: Any = None) -> T:
        """What `table` has for the value of a key. Any other value is an error that lists the choices."""
        value = self.get(key, default)
        if value not in table:
            raise self.error(f"{key} is {value!r}, but confser knows only {', '.join(map(str, table))}")
        return table[value]

    def ignore(self, *keys: str) -> None:
        """Declare that these keys do not change the result."""
        self._read.update(keys)

    def child(self, key: str) -> "JavaObject":
        """The object under a key, untranslated."""
        return self.within(self[key], key)

    def children(self, key: str) -> list["JavaObject"]:
        """The objects in the list under a key, untranslated."""
        return [self.within(fields, f"{key}[{index}]") for index, fields in enumerate(self.get(key, ()))]

    def within(self, fields: Any, place: str) -> "JavaObject":
        """An object for `fields` that lie at `place` within this one."""
        return JavaObject(fields, f"{self.path}.{place}", self.context, self.layer)

    def part(self, key: str, default: Any = None) -> Any:
        """The translation of the object under `key`, such as an activation."""
        return default if default is not None and self.get(key) is None else self.child(key).translated()

    def lookup(self, registered: Mapping[str, T], built_in: Mapping[str, T]) -> T | None:
        """The entry for its class: a registered one, or else a built-in one, or else None."""
        own = built_in.get(self.own_name or "")
        return registered.get(self.java_class) or registered.get(self.name) or own

    def translated(self) -> Any:
        """The config that its class's translation makes of it."""
        translation = self.lookup(REGISTERED, BUILT_IN)
        if translation is None:
            raise self.error(
                f"confser has no translation for the class {self.java_class!r}",
                Remedy("dl4j.register", f"add one with dl4j.register({self.name!r})", self.name),
            )
        with blaming(self.path):
            result = translation(self)
        self.require_all_read()
        return result

    def require_all_read(self) -> None:
        """Raise a `ConfigError` if a key that has a value was neither read nor ignored."""
        unread = [key for key in self.fields if key not in self._read and not key.startswith("cudnn")]
        unknown = [key for key in unread if self.get(key) not in (None, [], {})]
        in_file = self.context.unknown_keys
        for key in unknown:
            in_file.setdefault(key, self.path)
        if unknown and not self.context.surveying:
            keys = (repr(key) if key in unknown else f"{key!r} (in {path})" for key, path in in_file.items())
            ignored = [*self.context.ignore_keys, *in_file]
            raise self.error(
                f"confser does not know what {', '.join(keys)} would change",
                Remedy("ignore_keys", f"if nothing, pass ignore_keys={ignored!r}", ignored),
            )

    def error(self, cause: str, remedy: Remedy | None = None) -> PlacedError:
        """A `ConfigError` to raise, which says where in the JSON this object is."""
        return PlacedError(self.path, cause, remedy)

    def caveat(self, text: str) -> None:
        """Report that training will differ from DL4J's."""
        self.context.caveats.add(text, self.layer)


def register(java_class: str, *, layout: str | Translation | None = None) -> Callable[[T], T]:
    """Add the translation of a Java class, which is a function from its `JavaObject` to a config.

    Args:
        java_class: Its name, with or without the package. A built-in translation of that name gives way.
        layout: For a layer with parameters. It is the name of the DL4J layer that stores its own alike, or a
            function from the `JavaObject` to a list of `Block`s, in the order of storage.

    Returns:
        A decorator for the function.

    Examples:
        >>> import json
        >>> from confser.interop import dl4j
        >>> @dl4j.register("AcmeActivation")
        ... def acme_activation(java):
        ...     return cs.LeakyReLU(java["slope"])
        >>> activation = {"@class": "com.acme.AcmeActivation", "slope": 0.1}
        >>> layer = {"nin": 4, "nout": 2, "activationFn": activation, "lossFn": {"MSE": {}}}
        >>> with open("configuration.json", "w") as file:
        ...     json.dump({"confs": [{"layer": {"output": layer}}]}, file)
        >>> run = dl4j.load("configuration.json")
    """

    def add(translation: Any) -> Any:
        REGISTERED[java_class] = translation
        REGISTERED_LAYOUTS[java_class] = layout or (lambda _: [])
        return translation

    return add


def translates(*names: str) -> Callable[[T], T]:
    def add(translation: Any) -> Any:
        BUILT_IN.update(dict.fromkeys(names, translation))
        return translation

    return add


def plain(cls: Callable[..., Any], *keys: str, ignored: Sequence[str] = (), **fixed: Any) -> Translation:
    """The translation that passes the values of `keys` to `cls`, in order."""

    def translation(java: JavaObject) -> Any:
        java.ignore(*ignored)
        return cls(*(java[key] for key in keys), **fixed)

    return translation
