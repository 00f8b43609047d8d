import argparse
import enum
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Annotated, NewType

import pytest

from confser.errors import ConfigError, RegistrationError
from confser.serial import Config, from_dict, from_json, register, registered_classes, tag_of, to_json

First = enum.Enum("First", {"A": "a"})
Second = enum.Enum("Second", {"A": "a"})


def declare(annotation, **namespace):
    return register("acme.Thing")(
        type("Thing", (Config,), {"__annotations__": {"x": annotation}, **namespace})
    )


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        (memoryview, "cannot be saved"),
        (list[set[object]], "cannot be saved"),
        (Callable[[int], float], "Make it a class"),
        (First | Second, "could not tell these choices apart"),
        (Mapping[int, int] | Mapping[str, int], "two mappings"),
        (Annotated[int, object()], "not a marshmallow validator"),
    ],
)
def test_an_unsupported_annotation_fails_at_registration(annotation, message):
    with pytest.raises(RegistrationError, match=rf"Thing\.x: .*{message}"):
        declare(annotation)


def test_a_name_that_never_appears_fails_on_first_use():
    with pytest.raises(RegistrationError, match="'Missing' is not defined"):
        declare("Missing")(1)


def test_a_bad_default_fails_at_registration():
    with pytest.raises(
        RegistrationError, match=r"Thing\.x: the default is not valid: None is not an integer"
    ):
        declare(int, x=None)


def test_a_function_validates_and_a_new_type_is_its_base():
    def odd(number):
        return number % 2 == 1

    thing = declare(Annotated[NewType("Size", int), odd])
    assert thing(3).x == 3
    with pytest.raises(ConfigError, match="2 is not accepted by odd"):
        thing(2)


def test_declarations_that_would_be_ignored_are_refused():
    with pytest.raises(RegistrationError, match="validate"):
        declare(int, __post_init__=lambda self: None)
    with pytest.raises(RegistrationError, match="needs an annotation"):
        type("Child", (declare(int, x=1),), {"x": 2})
    with pytest.raises(RegistrationError, match="is not a tag"):
        register(Config)


def test_a_plain_class_can_be_registered():
    @register("acme.Point")
    class Point:
        x: float
        rest: "Point | None" = None

        def validate(self):
            if self.x < 0:
                raise ConfigError("x is negative")

    point = Point(1, Point(float("nan")))
    assert isinstance(point, Config)
    assert from_json(to_json(point)) == point
    with pytest.raises(ConfigError, match="x is negative"):
        Point(-1)


def test_a_class_that_is_built_in_another_way_is_refused_unharmed():
    class Arguments(argparse.Namespace):
        rate: float = 0.1

    for cls in (Arguments, First):
        with pytest.raises(RegistrationError, match="register_type"):
            register("acme.Other")(cls)
    assert Arguments(other=1).other == 1


def test_postponed_annotations_see_local_classes():
    @register("acme.Inner")
    class Inner(Config):
        pass

    @register("acme.Outer")
    class Outer(Config):
        inner: "Inner"

    assert from_json(to_json(Outer(Inner()))) == Outer(Inner())


def test_running_a_declaration_again_replaces_it():
    first, second = declare(int), declare(str)
    assert type(from_dict({"@class": "acme.Thing", "x": "a"})) is second
    assert tag_of(first(1)) == "acme.Thing"


def test_a_clash_names_both_classes():
    declare(int)
    with pytest.raises(RegistrationError, match=r"belongs to .*Thing, so .*Other cannot"):

        @register("acme.Other", aliases=["acme.Thing"])
        class Other(Config):
            pass

    assert list(registered_classes("acme")) == ["acme.Thing"]


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A package with an entry point for the namespace "acme", and a module that nothing names."""
    (tmp_path / "acme-1.dist-info").mkdir()
    (tmp_path / "acme-1.dist-info/METADATA").write_text("Name: acme\nVersion: 1\n")
    (tmp_path / "acme-1.dist-info/entry_points.txt").write_text("[confser.classes]\nacme = acme_classes\n")
    source = "from confser.serial import *\n@register('acme.Plugged')\nclass Plugged(Config): pass\n"
    (tmp_path / "acme_classes.py").write_text(source)
    (tmp_path / "harmless.py").write_text("class Thing: pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("acme_classes", None)


def test_only_the_entry_point_of_a_tags_namespace_is_imported(installed):
    with pytest.raises(ConfigError, match=r"unknown tag 'harmless\.Thing'"):
        from_dict({"@class": "harmless.Thing"})
    assert not {"harmless", "acme_classes"} & sys.modules.keys()
    assert type(from_dict({"@class": "acme.Plugged"})).__module__ == "acme_classes"


def test_listing_loads_entry_points(installed):
    assert list(registered_classes("acme")) == ["acme.Plugged"]


def test_a_broken_entry_point_is_named(installed):
    (installed / "acme_classes.py").write_text("import not_installed_anywhere")
    with pytest.raises(ConfigError, match=r"\[0\]: .*acme_classes.*not_installed_anywhere"):
        from_dict([{"@class": "acme.Plugged"}])


def test_configs_need_none_of_the_heavy_libraries():
    code = "import sys, confser; confser.to_json; assert not {'h5py', 'numba', 'pytest'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
