import copy
import dataclasses
import inspect
import math
import pickle
import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from confser.errors import ConfigError
from confser.serial import ABSENT, Change, diff, from_dict, replace, to_dict
from tests.serial import zoo
from tests.serial.zoo import Access, Color, Curve, Everything, Flat, Plan, Ramp, Step

RICH = Everything(
    count=2**100,
    number=math.nan,
    blob=b"\0\xff",
    color=Color.BLUE,
    access=Access.READ | Access.WRITE,
    curves=[Flat(-math.inf)],
    by_step={3: -0.0},
    extras={"a": [1, {"@class": None}], "b": Flat()},
    dtype=np.int8,
    array=np.zeros((0, 3)),
    weights=[[1.5, math.inf]],
    half=0.1,
)


@pytest.mark.parametrize(
    ("name", "given", "held"),
    [
        ("number", 1, 1.0),
        ("number", np.float32(0.5), 0.5),
        ("count", np.int64(3), 3),
        ("count", 1e5, 100_000),
        ("either", 3, 3),
        ("either", 3.0, 3.0),
        ("flag", np.True_, True),
        ("text", np.str_("a"), "a"),
        ("color", "blue", Color.BLUE),
        ("color_or_text", "blue", Color.BLUE),
        ("color_or_text", "green", "green"),
        ("pair", [1, "a"], (1, "a")),
        ("padding", np.arange(4), (0, 1, 2, 3)),
        ("dtype", "float64", np.dtype("float64")),
        ("dtype", np.dtype(">f4"), np.dtype("float32")),
        ("dtype", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)),
        ("half", 0.1, np.float16(0.1)),
    ],
)
def test_constructor_and_load_hold_the_same_value(name, given, held):
    for config in (Everything(**{name: given}), from_dict({"@class": "zoo.Everything", name: given})):
        assert getattr(config, name) == held
        assert type(getattr(config, name)) is type(held)


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("count", 3.9, "count: 3.9 is not an integer"),
        ("count", True, "count: True is not an integer"),
        ("count", "3", "count: '3' is not an integer"),
        ("count", 1e20, "count: 1e+20 is not an integer"),
        ("number", 10**400, "is not within the range of a float"),
        ("number", None, "number: None is not a number"),
        ("flag", "no", "flag: 'no' is not a boolean"),
        ("flag", 1, "flag: 1 is not a boolean"),
        ("text", "\ud800", "is not valid Unicode"),
        ("mode", True, "mode: True is not one of 'same', 'valid', 1, None"),
        ("mode", "Same", "did you mean 'same'?"),
        ("picked", "man", "picked: 'man' is not one of mean, sum; did you mean 'mean'?"),
        ("access", 4, "4 is not a combination of Access"),
        ("pair", [1], "pair: [1] is not a list of 2"),
        ("padding", [1, 2, 3], "is not a list of 2 or a list of 4"),
        ("padding", [1, 2, 3, "x"], "padding[3]: 'x' is not an integer"),
        ("curves", np.empty((2**40, 0)), "is not a list"),
        ("curves", "abc", "curves: 'abc' is not a list or a Curve"),
        ("curves", Step(), "curves: a Step is not a Curve"),
        ("curves", Flat, "call the class: Flat(...)"),
        ("by_step", {"x": 1}, "by_step.x: the key 'x' is not an integer"),
        ("by_step", {"1": 1, 1: 2}, "by_step[1]: this key is given more than once"),
        ("extras", {"a": [...]}, "extras.a[0]: Ellipsis is not plain data"),
        ("dtype", object, "is not a numeric dtype"),
        ("dtype", None, "is not a numeric dtype"),
        ("array", [[1], [1, 2]], "is not a rectangular array of numbers"),
        ("array", np.array(["a"]), "is not a rectangular array of numbers"),
        ("weights", [1e300], "is not within the range of float32"),
        ("byte", 256, "is not within the range of uint8"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_constructor_and_load_refuse_alike(name, given, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        Everything(**{name: given})
    with pytest.raises(ConfigError, match=re.escape(message)):
        from_dict({"@class": "zoo.Everything", name: given})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"beta": 1.5}, "Step.beta: 1.5 is not below 1"),
        ({"beta": math.nan}, "Step.beta: nan is not at least 0"),
        ({"rate": -1}, "Step.rate: -1.0 is not at least 0"),
        ({"size": [2, 0]}, "Step.size[1]: 0 is not at least 1"),
    ],
)
def test_range_bounds_every_number(arguments, message):
    with pytest.raises(ConfigError, match=f"^{re.escape(message)}$"):
        Step(**arguments)


def test_a_lambda_is_refused_with_the_recipe():
    with pytest.raises(ConfigError, match=r"Step\.rate: .*cannot be saved.*@confser\.register"):
        Step(rate=lambda step: 0.1)


def test_an_unregistered_subclass_is_never_saved_as_its_parent():
    class Steeper(Ramp):
        pass

    with pytest.raises(ConfigError, match="Steeper is not registered"):
        Step(rate=Steeper(1))
    with pytest.raises(ConfigError, match="Steeper is not registered"):
        to_dict(Steeper(1))


def test_validate_runs_on_construction_load_and_replace():
    for build in (
        lambda: Ramp(20),
        lambda: replace(Ramp(1), start=20),
        lambda: from_dict({"@class": "zoo.Ramp", "start": 20}),
    ):
        with pytest.raises(ConfigError, match=r"stop \(10\) must be after start \(20\)"):
            build()


def test_replace_changes_a_copy_and_names_unknown_fields():
    ramp = Ramp(1, label="a")
    assert replace(ramp, stop=5) == Ramp(1, 5, label="a")
    assert ramp.stop == 10
    with pytest.raises(ConfigError, match="did you mean 'stop'"):
        replace(ramp, stp=5)


def test_nothing_in_a_config_can_change():
    steps, array, extras = [Step()], np.ones(2), {"a": [1]}
    plan, config = Plan(steps), Everything(array=array, extras=extras)
    steps.clear()
    array[0] = 5
    extras["a"].append(2)
    assert (plan.steps, config.array[0], config.extras) == ((Step(),), 1, {"a": (1,)})
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.steps = ()
    with pytest.raises(ValueError, match="read-only"):
        config.array[0] = 2
    with pytest.raises(TypeError):
        config.extras["b"] = 1


def test_equality_follows_what_is_written():
    assert len({Flat(math.nan), Flat(float("nan")), Flat(0.0), Flat(-0.0)}) == 3
    assert Everything(extras={"a": 1}) != Everything(extras={"a": True})
    assert Everything(array=np.ones(2, "int32")) != Everything(array=np.ones(2, "int64"))
    assert len({Everything(extras={"a": 1, "b": 2}), Everything(extras={"b": 2, "a": 1})}) == 1
    assert Flat() != Curve()


def test_copies_are_equal_and_as_frozen():
    for twin in (copy.copy(RICH), copy.deepcopy(RICH), pickle.loads(pickle.dumps(RICH))):
        assert twin == RICH
        assert not twin.weights.flags.writeable


def test_a_pickled_config_hashes_like_a_new_one_in_another_process():
    config = Flat(label="text")
    hash(config)
    code = "import pickle, sys; c = pickle.load(sys.stdin.buffer); assert c in {type(c)(label='text')}"
    subprocess.run([sys.executable, "-c", code], input=pickle.dumps(config), check=True)


def test_repr_is_the_code_that_builds_it():
    assert repr(Step(Ramp(2), size=[3])) == "Step(rate=Ramp(start=2), size=(3,))"
    assert eval(repr(RICH), vars(zoo)) == RICH


def test_a_config_is_an_ordinary_dataclass():
    assert list(inspect.signature(Ramp).parameters) == ["start", "stop", "then", "label"]
    assert [field.name for field in dataclasses.fields(Step)] == ["rate", "beta", "size"]
    assert Step(beta=0.5).memory == 2


def test_diff_names_each_difference_by_path():
    before, after = Plan([Step(Flat(1)), Step(Flat())]), Plan([Step(Flat(2)), Step(Ramp(1)), Step()])
    assert [str(change) for change in diff(before, to_dict(after))] == [
        "steps[0].rate.value: 1.0 -> 2.0",
        "steps[1].rate: a 'zoo.Flat' -> a 'zoo.Ramp'",
        "steps[2]: nothing -> a 'zoo.Step'",
    ]
    assert diff({"a": Flat()}, {})[0].new is ABSENT
    assert diff(RICH, to_dict(RICH)) == []
    assert diff(Everything(array=[[1, 2]]), Everything(array=[[1, 3]])) == [Change("array[0, 1]", 2, 3)]
