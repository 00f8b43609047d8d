import copy
from collections.abc import Mapping, Sequence
from typing import Any

import pytest

from confser.errors import ConfigError, RegistrationError
from confser.serial import Config, from_dict, migration, register, state_migration, upgrade_state


@register("moved.Rate", version=3, aliases=["moved.Speed", "older.Pace"])
class Rate(Config):
    peak: float
    steps: int = 200

    @migration(from_version=1)
    def _rename(old):
        old["peak"] = old.pop("lr")
        return old

    @staticmethod
    @migration(from_version=2)
    def _keep_old_default(old):
        return {"steps": 100} | old


@register("moved.Holder", version=2)
class Holder(Config):
    one: Config | None = None
    many: Sequence[Rate] = ()
    pair: tuple[Rate, int] | tuple[Rate, str] | None = None
    named: Mapping[int, Sequence[Rate]] | None = None
    anything: Any = None

    @migration(from_version=1)
    def _split(old):
        if "lr" in old:
            old["one"] = {"@class": "moved.Rate", "lr": old.pop("lr")}
        return old


@register("moved.Momentum", version=3)
class Momentum(Config):
    decay: float

    @state_migration(from_version=1)
    def _rename_slot(state):
        return {"velocity": state["v"]}

    @migration(from_version=2)
    def _complement(old):
        return {"decay": 1 - old["friction"]}

    @state_migration(from_version=2)
    def _rescale(state, old):
        return {"velocity": state["velocity"] * old["friction"]}


@register("moved.Heavy", version=2)
class Heavy(Config):
    @migration(from_version=1)
    def _became_momentum(old):
        return {"@class": "moved.Momentum", "@version": 2, **old}

    @state_migration(from_version=1)
    def _negate(state):
        return {"velocity": -state["push"]}


OLD = {"@class": "moved.Rate", "lr": 0.5}
NEW = Rate(0.5, 100)


@pytest.mark.parametrize("tag", ["moved.Rate", "moved.Speed", "older.Pace"])
def test_every_version_loads_under_every_tag(tag):
    assert from_dict({"@class": tag, "lr": 0.5}) == NEW
    assert from_dict({"@class": tag, "@version": 2, "peak": 0.5}) == NEW
    assert from_dict({"@class": tag, "@version": 3, "peak": 0.5}) == Rate(0.5, 200)


@pytest.mark.parametrize(
    ("fields", "expected", "path"),
    [
        ({"one": OLD}, Holder(one=NEW), "one"),
        ({"lr": 0.5}, Holder(one=NEW), "one"),
        ({"many": [OLD]}, Holder(many=[NEW]), "many[0]"),
        ({"pair": [OLD, "a"]}, Holder(pair=(NEW, "a")), "pair[0]"),
        ({"named": {"4": [OLD]}}, Holder(named={4: [NEW]}), "named[4][0]"),
        ({"anything": {"a b": OLD}}, Holder(anything={"a b": NEW}), "anything['a b']"),
    ],
)
def test_parent_and_child_both_migrate_in_any_container(fields, expected, path):
    tree, steps = {"@class": "moved.Holder", **fields}, []
    untouched = copy.deepcopy(tree)
    assert from_dict(tree, steps=steps) == expected
    assert tree == untouched
    assert [str(step) for step in steps] == [
        "moved.Holder version 1 to version 2",
        f"{path}: moved.Rate version 1 to version 2",
        f"{path}: moved.Rate version 2 to version 3",
    ]


def test_state_migrations_run_for_the_very_object_that_was_migrated():
    steps = []
    first, second, retagged, current = from_dict(
        [
            {"@class": "moved.Momentum", "friction": 0.25},
            {"@class": "moved.Momentum", "@version": 2, "friction": 0.25},
            {"@class": "moved.Heavy", "friction": 0.25},
            {"@class": "moved.Momentum", "@version": 3, "decay": 0.75},
        ],
        steps=steps,
    )
    assert first == second == retagged == current
    assert all(step.changes_state for step in steps)
    assert str(steps[3]) == "[2]: moved.Heavy version 1 to moved.Momentum version 2, with its state"
    assert upgrade_state(steps, first, {"v": 8}) == {"velocity": 2}
    assert upgrade_state(steps, second, {"velocity": 8}) == {"velocity": 2}
    assert upgrade_state(steps, retagged, {"push": 8}) == {"velocity": -2}
    assert upgrade_state(steps, current, {"velocity": 8}) == {"velocity": 8}
    with pytest.raises(
        ConfigError, match=r"state migration of moved\.Momentum from version 1 failed: KeyError"
    ):
        upgrade_state(steps, first, {})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"@version": 4}, "written as version 4, but the installed class is version 3"),
        ({"@version": 0}, "@version: 0 is not at least 1"),
        ({"@version": "2"}, "@version: '2' is not an integer"),
        ({"peak": 0.5}, r"migration of moved\.Rate from version 1 failed: KeyError\('lr'\).*\"@version\": 3"),
    ],
)
def test_a_version_that_does_not_fit_is_explained(fields, message):
    steps = []
    with pytest.raises(ConfigError, match=rf"^\[1\].*{message}"):
        from_dict([OLD, {"@class": "moved.Rate", **fields}], steps=steps)
    assert steps == []


def declare(tag, version, *migrations, base=Config):
    return register(tag, version=version)(
        type(tag[5:], (base,), {f"_{n}": m for n, m in enumerate(migrations)})
    )


@pytest.mark.parametrize(
    ("version", "starts", "message"),
    [
        (3, [2], "no way from version 1 to 2"),
        (1, [1], "pass the new version"),
        (2, [1, 1], "two config migrations"),
    ],
)
def test_a_broken_chain_fails_at_registration(version, starts, message):
    with pytest.raises(RegistrationError, match=message):
        declare("acme.Broken", version, *(migration(from_version=start)(dict) for start in starts))


def test_a_subclass_has_its_own_chain():
    child = declare("acme.Child", 1, base=Rate)
    assert from_dict({"@class": "acme.Child", "peak": 1}) == child(1)


def test_faulty_migrations_are_named():
    declare("acme.Silent", 2, migration(from_version=1)(lambda old: None))
    declare("acme.Ping", 2, migration(from_version=1)(lambda old: {"@class": "acme.Pong"}))
    declare("acme.Pong", 2, migration(from_version=1)(lambda old: {"@class": "acme.Ping"}))
    with pytest.raises(ConfigError, match="must return a dict"):
        from_dict({"@class": "acme.Silent"})
    with pytest.raises(ConfigError, match="lead back to version 1"):
        from_dict({"@class": "acme.Ping"})
