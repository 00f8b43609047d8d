import dataclasses
import enum
import re
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import InitVar, dataclass, field, make_dataclass
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

import numpy as np
import pytest
from hypothesis import given
from marshmallow.validate import Range

import confser as cs
from confser.serial.adopted_fields import UnsavedSecret
from confser.testing import Golden, assert_round_trips
from confser.testing.strategies import configs
from tests.serial.routes import assert_comes_back, twins
from tests.serial.test_everyday import VALUES
from tests.serial.zoo import Color, Flat


@dataclass
class Adam:
    rate: float = 0.1
    betas: tuple[float, float] = (0.9, 0.99)


@dataclass
class Sgd:
    rate: float = 0.1


@dataclass
class AlsoSgd:
    rate: float = 0.1


@cs.register("adopted.Model", version=2, migrations={1: lambda old: {"dim": old.pop("width"), **old}})
@dataclass
class Model:
    dim: Annotated[int, Range(min=1)] = 8
    sizes: list[int] = field(default_factory=list)


@cs.register("adopted.Train")
@dataclass
class Train:
    model: Model = field(default_factory=Model)
    optimizer: Adam | Sgd = field(default_factory=Adam)
    out: Path = Path("runs")
    tags: set[str] = field(default_factory=set)
    extra: dict[str, Any] = field(default_factory=dict)
    color: Color = Color.RED
    since: date | None = None
    name: str = ""

    def __post_init__(self):
        if self.name == "bad":
            raise ValueError("that name is taken")


class Size(NamedTuple):
    height: int
    width: int = 1


class Options(TypedDict):
    depth: int


Shape = enum.Enum("Shape", {"WIDE": (1, 2), "TALL": (2, 1)})


def holder(hint, **options):
    return cs.register("acme.Holder")(make_dataclass("Holder", [("x", hint, field(**options))]))


def test_the_class_is_returned_unchanged():
    cls = make_dataclass("Plain", [("rate", float)], slots=True)
    before = dict(vars(cls))
    assert cs.register("acme.Plain")(cls) is cls
    assert dict(vars(cls)) == before
    assert (cs.tag_of(cls), cs.version_of(cls(1.0))) == ("acme.Plain", 1)


def test_only_registered_classes_are_tagged():
    assert cs.to_dict(Train(tags={"b", "a"}, optimizer=Sgd())) == {
        "@class": "adopted.Train",
        "@version": 1,
        "model": {"@class": "adopted.Model", "@version": 2, "dim": 8, "sizes": []},
        "optimizer": {"rate": 0.1},
        "out": "runs",
        "tags": ["a", "b"],
        "extra": {},
        "color": "red",
        "since": None,
        "name": "",
    }


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (list[int], [1, 2]),
        (list[int], (1, 2)),
        (list[str], {"a"}),
        (tuple[int, ...], [1]),
        (tuple[int, str], (1, "a")),
        (Sequence[Adam], (Adam(),)),
        (Sequence[int], range(3)),
        (deque[int], deque([1])),
        (deque[int], deque([1], maxlen=4)),
        (frozenset[tuple[int, int]], frozenset({(1, 2)})),
        (dict[int, list[Adam]], {1: [Adam()]}),
        (dict[Color, int], {Color.RED: 1}),
        (dict[Path, int], {Path("a"): 1}),
        (dict, {(1, 2): [(3,)], "@class": None}),
        (dict[int, str] | dict[str, str], {"0": "a"}),
        (dict[int, str] | dict[str, str], {0: "a"}),
        (Mapping[str, Any], {"a": Flat(), "b": Model()}),
        (Adam | dict, {"rate": 0.1, "betas": [0.5, 0.5]}),
        (Adam | dict, {"rate": 0.1}),
        (Adam | dict, Adam()),
        (Adam | Sgd | None, Sgd()),
        (list[Sgd] | list[Adam], [Adam()]),
        (str | Path, "a"),
        (str | Path, Path("a")),
        (Literal["auto"] | Path, Path("auto")),
        (Path, "a"),
        (str, Path("a")),
        (Color | str, "blue"),
        (Color, "blue"),
        (float | Decimal, Decimal("0.10")),
        (date | datetime, datetime(2020, 1, 2)),
        (int | float, 3.0),
        (int, 2.5),
        (int, None),
        (bool, 1),
        (float, float("inf")),
        (Shape, Shape.TALL),
        (Size, Size(2, 3)),
        (Size, (2, 3)),
        (Options, {"depth": 1}),
        ("NeverImported", [1]),
        (Callable[[int], int] | None, None),
        *((hint, value) for value in VALUES for hint in (type(value), Any)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_comes_back_as_the_very_kind_that_it_was(hint, value):
    assert_comes_back(holder(hint)(value))


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
@pytest.mark.parametrize("is_annotated", [True, False])
def test_a_config_holds_everyday_values(value, is_annotated):
    @cs.register("acme.Frozen")
    class Frozen(cs.Config):
        x: type(value) if is_annotated else Any

    config = Frozen(value)
    assert config.x == (tuple(value) if isinstance(value, range) and not is_annotated else value)
    assert_comes_back(config)
    assert_round_trips(config)


def test_a_config_holds_dataclasses():
    @cs.register("acme.Run")
    class Run(cs.Config):
        optimizer: Adam
        model: Model | None = None

    assert_round_trips(Run(Adam(rate=1), Model()))


@pytest.mark.parametrize("default", [None, "auto"])
def test_a_default_that_belies_its_annotation_is_kept(default):
    cls = holder(int, default=default)
    assert_comes_back(cls())
    assert cs.from_dict({"x": default}, cls) == cls()


def test_an_array_stays_writable():
    for twin in twins(holder(np.ndarray)(np.arange(3, dtype="int8"))):
        twin.x[0] = 5
        assert (twin.x.tolist(), twin.x.dtype) == ([5, 1, 2], "int8")


@dataclass
class Nesterov(Sgd):
    pass


@pytest.mark.parametrize(
    ("hint", "value", "message"),
    [
        (int, "many", "x: 'many' is not an integer"),
        (list[Model], [Model(dim=0)], r"x\[0\].dim: 0 is not at least 1"),
        (Sgd, Nesterov(), "x: Nesterov is not registered"),
        (Any, Sgd(), "x: Sgd is not registered"),
        (Any, Color.RED, "annotate the field"),
        (Sgd | AlsoSgd, AlsoSgd(), "could not tell a Sgd or an AlsoSgd apart"),
        (Callable[[int], int], abs, "function cannot be saved"),
    ],
)
def test_what_would_not_come_back_is_refused_when_written(hint, value, message):
    with pytest.raises(cs.ConfigError, match=message):
        cs.to_json(holder(hint)(value))


def test_registered_subclasses_fill_a_field_of_their_base():
    class Loss(ABC):
        @abstractmethod
        def __call__(self): ...

    @cs.register("acme.Huber")
    @dataclass
    class Huber(Loss):
        delta: float

        def __call__(self):
            return self.delta

    assert_comes_back(holder(list[Loss])([Huber(0.5)]))
    with pytest.raises(cs.ConfigError, match="a Model is not a Loss"):
        cs.from_dict({"x": cs.to_dict(Model())}, holder(Loss))


def test_typed_loading_needs_no_tags():
    text = (
        '{"model": {"width": 4}, "optimizer": {"betas": [0, 1]}, "out": "a", "color": "BLUE", "tags": ["x"]}'
    )
    steps = []
    assert cs.from_json(text, Train, steps=steps) == Train(
        Model(4), Adam(0.1, (0, 1)), Path("a"), {"x"}, {}, Color.BLUE
    )
    assert list(map(str, steps)) == ["model: adopted.Model version 1 to version 2"]
    assert cs.from_json('[{"rate": 1}]', list[Sgd]) == [Sgd(1.0)]
    assert cs.from_json('{"value": 2}', Flat) == Flat(2)
    assert_comes_back(Adam())


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"nme": "a"}, "nme: Train has no such field; did you mean 'name'?"),
        ({"name": "bad"}, "Train does not accept these values: ValueError('that name is taken')"),
        ({"since": "soon"}, "since: 'soon' is not a valid date"),
        ({"optimizer": {}}, 'needs a "@class" key that names an Adam or a Sgd'),
        ({"model": {"dim": 4}}, "so it was taken for version 1"),
        ({"model": {"width": 0}}, "so it was taken for version 1"),
        ({"extra": {"a": {"@os.system": "x"}}}, "extra.a: unknown type 'os.system'"),
        ({"name": {"@value": {"@class": "os.system"}}}, "unknown tag"),
        ({"@class": "adopted.Model", "@version": 2}, "a Model is not a Train"),
    ],
)
def test_a_fault_is_named(tree, message):
    with pytest.raises(cs.ConfigError, match=re.escape(message)):
        cs.from_dict(tree, Train)


@pytest.mark.parametrize("fault", [{"depth": 1}, {"sizes": ["x"]}])
def test_a_fault_that_no_migration_touched_says_nothing_of_versions(fault):
    with pytest.raises(cs.ConfigError, match=next(iter(fault))) as caught:
        cs.from_dict({"width": 4, **fault}, Model)
    assert "version" not in str(caught.value)


def test_an_unknown_class_or_type_is_kept_on_request():
    tree = cs.to_dict(Train()) | {
        "extra": {"a": {"@gone.Type": [1]}, "b": {"@class": "gone.Thing", "c": {"@set": [1]}}}
    }
    assert cs.to_dict(cs.from_dict(tree, opaque=True)) == tree


def test_a_constructor_that_changes_its_arguments_does_so_once():
    @cs.register("acme.Scaled")
    @dataclass
    class Scaled:
        rate: float
        batch: int = 2
        name: str = "A"
        hooks: list[str] = field(default_factory=list)
        scale: InitVar[int] = 1
        double: int = field(init=False)
        run: uuid.UUID = field(init=False, default_factory=uuid.uuid4)
        log: Any = field(init=False, default=print, compare=False)

        def __post_init__(self, scale):
            self.rate *= self.batch * scale
            self.name = self.name.lower()
            self.hooks.append("log")
            self.double = 2 * self.batch

    config = Scaled(0.25)
    assert_comes_back(config)
    assert cs.from_dict({"rate": 0.25}, Scaled).rate == 0.5
    for changed in (cs.replace(config, batch=3), cs.override(config, ["batch=3"])):
        assert (changed.rate, changed.hooks, changed.double) == (0.5, ["log"], 6)
    assert config.hooks == ["log"]


@dataclass
class Derived:
    dim: int = 8
    wide: int = 0
    name: str = "A"
    limit: int = 1

    def __post_init__(self):
        self.wide, self.name, self.limit = 4 * self.dim, self.name.lower(), self.limit or 1


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_value_assigned_after_the_constructor_comes_back(is_nested):
    config = Derived()
    config.wide, config.name, config.limit = 7, "B", None
    assert_comes_back(holder(Derived)(config) if is_nested else config)


def test_a_typed_file_with_every_field_is_still_normalized():
    typed = {"@version": 1, "x": {"dim": 2, "wide": 0, "name": "B", "limit": 0}}
    assert vars(cs.from_dict(typed, holder(Derived)).x) == {"dim": 2, "wide": 8, "name": "b", "limit": 1}


def test_loaded_configs_share_no_default():
    @cs.register("acme.Run")
    class Run(cs.Config):
        model: Model = field(default_factory=Model)

    cs.from_dict({}, Run).model.sizes.append(1)
    assert cs.from_dict({}, Run).model.sizes == []


def test_a_restore_keeps_the_class_of_a_mapping(tmp_path):
    cls = holder(dict[str, list[int]])
    cs.save(tmp_path / "a.h5", {"config": cls(defaultdict(list, a=[1]))})
    cs.restore(tmp_path / "a.h5", {"config": (target := cls(defaultdict(list, b=[2])))})
    assert repr(target.x) == repr(defaultdict(list, a=[1]))


def test_an_argument_that_is_not_kept_is_refused():
    with pytest.raises(cs.RegistrationError, match="seed is an InitVar"):
        cs.register("acme.Seeded")(make_dataclass("Seeded", [("seed", InitVar[int])]))


def test_migrations_come_from_the_body_or_the_call():
    @cs.migration(from_version=2)
    def double(old):
        return {"c": old["b"] * 2}

    @cs.register("acme.Moved", version=3, migrations=[double])
    @dataclass
    class Moved:
        c: int

        @cs.migration(from_version=1)
        def _rename(old):
            return {"b": old["a"]}

    assert cs.from_dict({"a": 2}, Moved) == Moved(4)
    with pytest.raises(cs.RegistrationError, match="decorated functions"):
        cs.register("acme.Moved", version=2, migrations=[dict])(Sgd)


def test_diff_replace_and_walk():
    before = Train(extra={"a": {1}})
    after = cs.replace(before, optimizer=Adam(0.5), extra={"a": {2}}, out="elsewhere")
    assert after.out == Path("elsewhere")
    assert list(map(str, cs.diff(before, after))) == [
        "optimizer.rate: 0.1 -> 0.5",
        "out: 'runs' -> 'elsewhere'",
        "extra.a[0]: 1 -> 2",
    ]
    assert after.model.sizes is not before.model.sizes
    assert [(path, type(each)) for path, each in cs.walk(after)] == [
        ("", Train),
        ("model", Model),
        ("optimizer", Adam),
    ]
    with pytest.raises(cs.ConfigError, match=r"Train\.name: 1 is not text"):
        cs.replace(before, name=1)
    assert cs.marshmallow_schema(Train).load(cs.marshmallow_schema(Train).dump(after)) == after


def test_a_named_secret_is_never_written_nor_shown(tmp_path):
    @cs.register("acme.Login", secrets=["password", "key"])
    @dataclass
    class Login:
        password: str
        key: str = "hunter1"
        user: str = "me"

    child = cs.register("acme.Child")(make_dataclass("Child", [], bases=(Login,)))
    login = Login("hunter2")
    Golden(tmp_path, record=True)(login)
    Golden(tmp_path, record=True)(child("hunter2"))
    Golden(tmp_path, record=True).lock("acme")
    written = [path.read_bytes() for path in tmp_path.glob("*/*")]
    assert "hunter" not in str(
        [written, cs.json_schema(Login), cs.to_plain(login), cs.diff(login, Login("hunter3"))]
    )
    loaded = cs.from_json(cs.to_json(login))
    assert loaded == Login(UnsavedSecret("password"))
    assert cs.refill(login, loaded) == cs.override(login, ["user=me"]) == Login("hunter2")
    several = holder(dict[str, list[Login]])({"a": [login]})
    assert cs.refill(several, cs.from_json(cs.to_json(several))).x == {"a": [Login("hunter2")]}
    assert cs.from_yaml("password: hunter2", Login) == login
    with pytest.raises(cs.ConfigError, match=r"^password: this secret is not text$"):
        cs.from_dict({"password": 1234}, Login)
    with pytest.raises(cs.ConfigError, match="password: missing"):
        cs.from_dict({"@version": 1, "user": "me"}, Login)


@given(configs(Train))
def test_generated_instances_come_back(train):
    assert_round_trips(train)


def test_the_lock_watches_an_unregistered_class_through_its_holder(tmp_path):
    def release(rate):
        inner = make_dataclass(
            "Inner", [("rate", float, rate), ("id", uuid.UUID, field(default_factory=uuid.uuid4))]
        )
        return holder(list[inner])([inner(id=uuid.UUID(int=1))])

    recorder = Golden(tmp_path, record=True)
    recorder(release(0.1))
    recorder.lock("acme")
    Golden(tmp_path)(release(0.1))
    Golden(tmp_path).lock("acme")
    changed = release(0.2)
    with pytest.raises(AssertionError, match=r"in x, the default of rate was 0\.1 and is 0\.2"):
        recorder.lock("acme")
    with pytest.raises(AssertionError, match=r"short\.json loads to another value"):
        recorder(dataclasses.replace(changed, x=[dataclasses.replace(changed.x[0], rate=0.1)]))
