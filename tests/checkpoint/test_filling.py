"""A restore fills the user's own objects, of any everyday type, or changes nothing."""

import argparse
import copy
import datetime
import enum
import io
from collections import deque
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from uuid import UUID

import numpy as np
import pytest

import confser as cs
from tests.checkpoint.helpers import damage

cs.register_type(Fraction, "tests.Fraction", dump=str, load=Fraction)


class Phase(enum.IntEnum):
    WARM_UP = 1
    MAIN = 2


@dataclass
class Progress:
    mean: np.ndarray
    phase: Phase = Phase.WARM_UP
    losses: list = field(default_factory=list)


@dataclass(frozen=True)
class Score:
    value: float


@cs.register("tests.checkpoint.Adopted")
@dataclass
class Adopted:
    rate: float = 0.1


class Tally:
    def __init__(self):
        self.counts, self.log = np.zeros(3), []

    def state_dict(self):
        return {"counts": self.counts, "log": self.log}

    def load_state_dict(self, state):
        self.counts[:] = state["counts"]
        self.log += state["log"]
        if "refuse" in state["log"]:
            raise RuntimeError("refused")


def saved(tree):
    cs.save(file := io.BytesIO(), tree)
    return file


@pytest.mark.parametrize(
    ("value", "other"),
    [
        (Path("a b/é"), Path()),
        ({1, "a"}, set()),
        (frozenset({2}), frozenset()),
        (datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC), datetime.datetime.min),
        (datetime.timedelta(1, 2, 3), datetime.timedelta()),
        (Decimal("1.10"), Decimal(0)),
        (UUID(int=5), UUID(int=0)),
        (deque([1, 2], maxlen=3), deque()),
        (range(1, 9, 2), range(0)),
        (slice(1, None), slice(0)),
        (argparse.Namespace(rate=1, path=Path("x")), argparse.Namespace(rate=2, path=None)),
        (Fraction(1, 3), Fraction(0)),
        (Adopted(0.5), Adopted()),
    ],
)
def test_everyday_types_come_back(value, other):
    assert cs.differences(value, other) and not cs.differences(value, copy.deepcopy(value))
    for old in other, None:
        cs.restore(saved({"v": value}), target := {"v": old})
        for back in target["v"], cs.load(saved(value)):
            assert (type(back), back) == (type(value), value)


def test_mutable_things_keep_their_identity():
    def state(n):
        progress = Progress(np.full(2, n), Phase(n), [0.5] * n)
        notes = {"seen": set(range(n)), "by": {"a": [n]}, "recent": deque([np.ones(n)] * n)}
        return {
            "losses": [1] * n,
            "notes": notes,
            "progress": progress,
            "config": Adopted(n),
            "best": Score(n),
        }

    target = state(1)
    notes, progress = target["notes"], target["progress"]

    def parts():
        return [
            target["losses"],
            target["config"],
            *notes.values(),
            notes["by"]["a"],
            progress.mean,
            progress.losses,
        ]

    before = parts()
    cs.restore(saved(state(2)), target)
    assert cs.differences(target, state(2)) == []
    assert list(map(id, [notes, progress, *before])) == list(
        map(id, [target["notes"], target["progress"], *parts()])
    )
    assert progress.phase is Phase.MAIN and target["best"] == Score(2)


def test_a_dataclass_can_be_the_root_unless_it_is_frozen():
    cs.restore(saved(Progress(np.ones(2), Phase.MAIN)), target := Progress(np.zeros(2)))
    assert target.mean.all() and target.phase is Phase.MAIN
    with pytest.raises(cs.CheckpointError, match="inside a dict"):
        cs.restore(saved(Score(1)), Score(2))


def test_a_class_that_no_tag_names_comes_from_the_target():
    file = saved({"scores": [Score(1), Score(2)], "phase": Phase.MAIN})
    assert cs.load(file) == {"scores": [{"value": 1}, {"value": 2}], "phase": 2}
    with pytest.raises(cs.CheckpointMismatchError, match=r"(?s)'scores/0'.*as its one item.*'phase'.*enum"):
        cs.restore(file, {"scores": [], "phase": None})
    cs.restore(file, target := {"scores": [Score(0)], "phase": Phase.WARM_UP})
    assert target["scores"] == [Score(1), Score(2)] and target["phase"] is Phase.MAIN


def test_a_container_in_two_places_is_shared_only_while_its_values_are():
    shared = []
    cs.restore(saved({"a": [1], "b": [1], "c": [2]}), target := dict.fromkeys("abc", shared))
    assert target == {"a": [1], "b": [1], "c": [2]} and target["a"] is target["b"] is shared


def test_targets_that_cross_need_saved_values_that_agree():
    def halves(array):
        return [array[:6], array[4:], array[::2]]

    cs.restore(saved([each.copy() for each in halves(np.arange(10))]), halves(target := np.zeros(10, int)))
    assert target.tolist() == list(range(10))
    with pytest.raises(cs.CheckpointMismatchError, match="shares memory"):
        cs.restore(saved([np.ones(6, int), np.zeros(6, int)]), halves(target)[:2])
    cs.restore(saved([np.ones(5, int), np.zeros(5, int)]), [target[::2], target[1::2]])
    assert target.tolist() == [1, 0] * 5


def test_an_object_with_a_state_dict_loads_it_or_is_left_as_it_was(tmp_path):
    tally, path = Tally(), tmp_path / "a.h5"
    tally.counts += 1
    tally.log.append("a")
    cs.save(path, {"tally": tally, "w": np.ones(2)})
    cs.restore(path, target := {"tally": Tally(), "w": np.zeros(2)})
    assert cs.differences(target, {"tally": tally, "w": np.ones(2)}) == []
    damage(path, "w")
    tally.log.append("refuse")
    for source, error in (path, cs.DamageError), ({"tally": tally, "w": np.ones(2)}, RuntimeError):
        with pytest.raises(error):
            cs.restore(source, target := {"tally": Tally(), "w": np.zeros(2)})
        assert cs.differences(target, {"tally": Tally(), "w": np.zeros(2)}) == []


class Patience:
    def __init__(self, limit, waited=0):
        self.limit, self.waited = limit, waited

    def state_dict(self):
        return {"limit": self.limit, "waited": self.waited, "@own": 1}

    def load_state_dict(self, state):
        assert state.keys() == self.state_dict().keys()
        self.limit, self.waited = state["limit"], state["waited"]


def test_a_setting_in_any_state_dict_is_not_overwritten_in_silence(tmp_path):
    store, first = cs.Checkpoints(tmp_path), Patience(3)
    store.restore({"stop": first})
    first.waited = 2
    store.save(1, {"stop": first})
    assert cs.load(store.latest()) == {"stop": first.state_dict()}
    with pytest.raises(cs.CheckpointMismatchError, match=r"'limit' is 3 in the checkpoint.* sets 9"):
        cs.restore(store.latest(), {"stop": Patience(9)})
    for limit, settings, expected in (3, None, 3), (9, "saved", 3), (9, "new", 9):
        cs.restore(store.latest(), {"stop": (again := Patience(limit))}, settings=settings)
        assert (again.limit, again.waited) == (expected, 2)


@dataclass
class Rate:
    learning_rate: float


@pytest.mark.parametrize("earlier", [{"learning_rate": 0.5}, Rate(0.5)])
def test_plain_data_comes_back_as_the_registered_config_that_has_replaced_it(earlier):
    cs.restore(saved({"updater": earlier}), target := {"updater": cs.Sgd(0.1)})
    assert target == {"updater": cs.Sgd(0.5)}
    with pytest.raises(cs.CheckpointMismatchError, match=r"(?s)'updater'.*learning_rate"):
        cs.restore(saved({"updater": {"learning_rate": "high"}}), {"updater": cs.Sgd(0.1)})
