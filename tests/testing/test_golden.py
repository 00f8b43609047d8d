import re
from collections.abc import Sequence

import numpy as np
import pytest

from confser.checkpoint import Blueprint, Stateful
from confser.serial import Config, migration, register, state_migration
from confser.serial.registry import REGISTRY
from confser.testing import Golden


def release(tag="acme.Warmup", version=1, aliases=(), base=Config, **members):
    """Declare the class anew, as a later release would. A field is given as (type,) or (type, default)."""
    for old in [name for name in REGISTRY if name == tag or name in aliases]:
        del REGISTRY[old]
    declared = {name: member for name, member in members.items() if isinstance(member, tuple)}
    namespace = {name: member for name, member in members.items() if name not in declared}
    namespace |= {name: field[1] for name, field in declared.items() if len(field) > 1}
    namespace["__annotations__"] = {name: field[0] for name, field in declared.items()}
    return register(tag, version=version, aliases=aliases)(type(tag[5:], (base,), namespace))


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.glob("*/*")}


def failure(message):
    return pytest.raises(AssertionError, match=re.escape(message))


@pytest.fixture
def check(tmp_path):
    return Golden(tmp_path)


@pytest.fixture
def record(tmp_path):
    """A recorder, with version 1 of the class already recorded."""
    recorder = Golden(tmp_path, record=True)
    recorder(release(lr=(float,), steps=(int, 100))(0.5))
    recorder.lock("acme")
    return recorder


def test_a_missing_file_fails_and_is_not_written(check, tmp_path):
    with failure("--record-golden"):
        check(release()())
    with failure("schema-1.json is missing"):
        check.lock("acme")
    assert files(tmp_path) == {}


def test_an_unchanged_class_passes_wherever_it_moves(record, check, tmp_path):
    assert sorted(files(tmp_path)) == [
        f"acme.Warmup/{name}"
        for name in ("1.json", "1.msgpack", "1.short.json", "schema-1.json", "trials-1.json")
    ]
    check(release(lr=(float,), steps=(int, 100), __module__="elsewhere")(0.5))
    check.lock("acme")


def test_a_rename_fails_until_it_has_a_migration_and_recording_only_adds(record, check, tmp_path):
    before = files(tmp_path)
    with failure("1.json no longer loads"):
        record(release(peak=(float,), steps=(int, 100))(0.5))
    with failure("lr is gone; peak is new.\n  Register it with version=2"):
        record.lock("acme")
    assert files(tmp_path) == before

    rename = migration(from_version=1)(lambda old: {"peak": old.pop("lr"), **old})
    warmup = release(version=2, peak=(float,), steps=(int, 100), rename=rename)
    with failure("no golden file for the current version"):
        check(warmup(0.5))
    with failure("in no golden file"):
        record.lock("acme")
    record(warmup(0.5))
    check(warmup(0.5))
    check.lock("acme")
    assert before.items() < files(tmp_path).items()


def test_a_wrong_migration_shows_a_diff_by_path(record):
    double = migration(from_version=1)(lambda old: old | {"lr": 2 * old["lr"]})
    with failure("lr: 1.0 -> 0.5"):
        record(release(version=2, lr=(float,), steps=(int, 100), double=double)(0.5))


def test_a_changed_default_needs_a_migration_that_writes_the_old_one(record):
    release(lr=(float,), steps=(int, 200))
    with failure("old.setdefault('steps', 100)"):
        record.lock("acme")
    careless = release(version=2, lr=(float,), steps=(int, 200), link=migration(from_version=1)(dict))
    with failure("1.short.json loads to another value (loaded -> expected):\n  steps: 200 -> 100"):
        record(careless(0.5, 100))
    keep = migration(from_version=1)(lambda old: {"steps": 100} | old)
    record(release(version=2, lr=(float,), steps=(int, 200), keep=keep)(0.5, 100))


def test_the_advice_for_a_lost_field_keeps_its_default(record):
    release(lr=(float,))
    with failure("old.pop('steps', 100)"):
        record.lock("acme")


def test_a_new_field_or_type_needs_a_new_version(record):
    warmup = release(lr=(float | None,), steps=(int, 100), floor=(float, 0.0))
    with failure("floor: nothing -> 0.0"):
        record(warmup(0.5))
    with failure("lr was float and is None | float; floor is new"):
        record.lock("acme")


def test_a_new_tag_needs_an_alias(record, check):
    del REGISTRY["acme.Warmup"]
    release("acme.Ramp", lr=(float,), steps=(int, 100))
    with failure("acme.Warmup is no longer registered"):
        check.lock("acme")
    check(release("acme.Ramp", aliases=["acme.Warmup"], lr=(float,), steps=(int, 100))(0.5))
    check.lock("acme")


def test_a_childs_new_version_adds_a_recording_and_leaves_the_parent_locked(record, tmp_path):
    for members in ({}, {"version": 2, "link": migration(from_version=1)(dict)}):
        warmup = release(lr=(float,), steps=(int, 100), **members)
        record(release("acme.Run", warmup=(Config, warmup(1.0)))())
        record.lock("acme")
    assert "acme.Run/2.json" in files(tmp_path)


def test_a_sample_is_made_once(record, check):
    thing = release("acme.Thing", size=(int,))
    with failure("--record-golden"):
        check.sample(thing, pytest.fail)
    record.sample(thing, lambda: thing(3))
    check.sample(thing, pytest.fail)
    with failure("size: 3 -> 3.0"):
        check.sample(release("acme.Thing", size=(float,)), pytest.fail)


class Average(Stateful):
    def __init__(self, config, state):
        self.config, self.state = config, state

    def blueprint(self):
        return self.config

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


def test_a_checkpoint_needs_its_state_migrated(record, check):
    def average(slot, **members):
        config = release("acme.Average", base=Blueprint, build=lambda *both: Average(*both), **members)
        return {"average": Average(config(), {slot: np.arange(3.0)})}

    record.checkpoint(average("m"), "run")
    check.checkpoint(average("m"), "run")
    with failure("average/mean"):
        check.checkpoint(average("mean"), "run")
    rename = state_migration(from_version=1)(lambda state: {"mean": state["m"]})
    with failure("no golden file for the current version"):
        check.checkpoint(average("mean", version=2, rename=rename), "run")
    record.checkpoint(average("mean", version=2, rename=rename), "run")
    assert sorted(path.name for path in (check.folder / "run").iterdir()) == ["1.h5", "2.h5"]


class Curve(Config):
    pass


class Line(Curve):
    pass


def test_a_field_may_take_more_kinds_of_config_but_not_fewer(record, check):
    ramp = release("acme.Ramp", base=Line)()
    record(release("acme.Run", rates=(Sequence[float | Curve],))([ramp]))
    record.lock("acme")
    release("acme.Run", rates=(Sequence[float | Config],))
    check.lock("acme")
    check(release("acme.Run", rates=(Sequence[float | Line],))([ramp]))
    with failure("rates no longer takes every tests.Curve"):
        check.lock("acme")


def test_a_class_may_not_leave_its_base_but_the_base_may_be_renamed(record, check):
    base = type("Slope", (Curve,), {"__module__": __name__})
    record(release("acme.Ramp", base=base)())
    record.lock("acme")
    release("acme.Ramp", base=Curve)
    with failure("it no longer derives from tests.Slope"):
        check.lock("acme")
    release("acme.Ramp", base=base)
    base.__qualname__ = "Incline"
    check.lock("acme")
