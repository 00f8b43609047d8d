"""Golden files catch the migrations that are wrong, and pass those that are right."""

from typing import Annotated, Literal

import numpy as np
import pytest
from marshmallow.validate import Range

import confser as cs
from confser.testing import Golden


@pytest.fixture
def releases():
    pytest.importorskip("torch")
    from tests.migrations import releases

    return releases


def resumes(releases, block, folder, *, record=False, make=None):
    def in_float32():
        return releases.run_of(block, wrap=lambda model: model.float())

    Golden(folder, record=record).resumes(make or in_float32, releases.step, "run")


def test_a_recorded_run_is_followed_by_later_releases(releases, tmp_path):
    with pytest.raises(AssertionError, match="--record-golden"):
        resumes(releases, releases.first(), tmp_path)
    for number, release in enumerate((releases.first, releases.second, releases.third), 1):
        resumes(releases, block := release(), tmp_path, record=True)
        resumes(releases, block, tmp_path)
        assert len(list(tmp_path.glob("run/*"))) == number
    Golden(tmp_path).lock("acme")


@pytest.mark.parametrize("mistake", ["no transpose", "swapped"])
def test_a_wrong_migration_is_caught(releases, mistake, tmp_path):
    def wrong(weights):
        releases.split(weights)
        if mistake == "swapped":
            weights.rearrange("qk.bias", lambda w: w.roll(releases.WIDTH))
        else:
            weights.rearrange("mix.weight", lambda w: w.T)

    resumes(releases, releases.second(), tmp_path, record=True)
    with pytest.raises(AssertionError, match="step 1 departs from the recorded one:\n  'result'"):
        resumes(releases, releases.third(wrong), tmp_path, record=True)
    assert len(list(tmp_path.glob("run/*"))) == 1


def test_a_changed_step_is_caught_with_no_loss_to_show_it(tmp_path):
    def check(rate, record=False):
        def step(state):
            state["w"] -= rate * np.sin(state["w"])

        Golden(tmp_path, record=record).resumes(lambda: {"w": np.arange(9.0)}, step, "run")

    check(1e-4, record=True)
    check(1e-4 * (1 + 1e-6))
    with pytest.raises(AssertionError, match="'w': off by"):
        check(1.01e-4)


def test_state_that_is_not_saved_cannot_be_recorded(tmp_path):
    rng = np.random.default_rng(0)
    with pytest.raises(AssertionError, match="departs"):
        Golden(tmp_path, record=True).resumes(
            lambda: {"w": np.zeros(2)}, lambda s: {"w": rng.random(2)}, "run"
        )
    assert not list(tmp_path.glob("run/*"))


def test_the_lock_covers_modules(releases, tmp_path):
    from torch import nn

    def release(name, version=1):
        def construct(self):
            nn.Module.__init__(self)
            self.register_buffer(name, releases.torch.arange(3))

        rename = cs.weights_migration(from_version=1)(lambda weights: weights.rename("a", "b"))
        body = {"__init__": construct} | ({"_rename": rename} if version > 1 else {})
        return cs.versioned("acme.Net", version=version)(type("Net", (nn.Module,), body))()

    golden, recorder = Golden(tmp_path), Golden(tmp_path, record=True)
    old = release("a")
    with pytest.raises(AssertionError, match=r"in no golden checkpoint.*\n  acme.Net version 1"):
        golden.lock("acme")
    recorder.checkpoint(old, "net")
    golden.lock("acme")
    with pytest.raises(AssertionError, match=r"'acme.Net', version=2[\s\S]*weights.rename\('a', 'b'\)"):
        recorder.checkpoint(release("b"), "net")
    new = release("b", 2)
    with pytest.raises(AssertionError, match=r"acme\.Net version 2"):
        golden.lock("acme")
    recorder.checkpoint(new, "net")
    golden.lock("acme")


def test_a_checkpoint_must_also_restore(tmp_path):
    class Picky(cs.Stateful):
        refuses = False

        def blueprint(self):
            return config()

        def get_state(self):
            return {"count": self.count}

        def check_state(self, state):
            if self.refuses and state["count"] is not self.count:
                raise cs.DataError("no such count")

        def set_state(self, state): ...

    def build(self, state):
        (made := Picky()).count = state["count"]
        return made

    config = cs.register("acme.Picky")(type("Config", (cs.Blueprint,), {"build": build}))
    Golden(tmp_path, record=True).checkpoint(example := build(None, {"count": 10**6}), "picky")
    Picky.refuses = True
    with pytest.raises(AssertionError, match=r"(?s)restore.*no such count"):
        Golden(tmp_path).checkpoint(example, "picky")


def version_1():
    class Net(cs.Config):
        dim: Annotated[int, Range(min=1)]
        rate: float = 0.5
        dropout: Annotated[float, Range(0, 1)] = 0.1
        act: Literal["relu", "gelu", "tanh, it's"] = "relu"
        limit: int | None = 3

        def validate(self):
            if self.dim < 2 and self.limit:
                raise cs.ConfigError("a limit needs two")

    Net.__qualname__ = "Net"
    return cs.register("acme.Net")(Net)(8, dropout=0.3)


def version_2(migration, refuses=lambda self: False):
    class Net(cs.Config):
        width: Annotated[int, Range(min=1)]
        rate: float = 0.5
        dropout: Annotated[float, Range(0, 0.9)] = 0.0
        act: Literal["relu", "gelu"] = "relu"
        limit: int = 3

        def validate(self):
            if (self.width < 2 and self.limit) or refuses(self):
                raise cs.ConfigError("a limit needs two")

    Net.__qualname__ = "Net"
    return cs.register("acme.Net", version=2, migrations={1: migration})(Net)(8, dropout=0.3)


def migration_without(*left_out):
    def migrate(old):
        old["width"] = old.pop("dim")
        if "default" not in left_out:
            old.setdefault("dropout", 0.1)
        if "bound" not in left_out and old.get("dropout") == 1:
            old["dropout"] = 0.9
        if "choice" not in left_out and old.get("act", "relu").startswith("tanh"):
            old["act"] = "relu" if "meaning" in left_out else "gelu"
        if "none" not in left_out and old.get("limit", 3) is None:
            old["limit"] = 0
        return old | ({"rate": 0.5} if "value" in left_out else {})

    return migrate


def lock(example, folder):
    for golden in Golden(folder, record=True), Golden(folder):
        golden(example)
        golden.lock("acme")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("default", r"leaves out dropout meant 0.1.*\n.*\n +old.setdefault\('dropout', 0.1\)"),
        ("bound", r"with dropout = 1 no longer loads"),
        ("choice", r"""with act = "tanh, it's" no longer loads[\s\S]*if old.get\('act'\) =="""),
        ("none", "with limit = None no longer loads"),
        ("value", "loads alike whatever its rate is"),
    ],
)
def test_the_lock_tries_each_migration(mistake, message, tmp_path):
    lock(version_1(), tmp_path)
    with pytest.raises(AssertionError, match=message):
        lock(version_2(migration_without(mistake)), tmp_path)
    lock(version_2(migration_without()), tmp_path)


def test_a_released_migration_keeps_its_meaning(tmp_path):
    lock(version_1(), tmp_path)
    with pytest.raises(AssertionError, match=r"act = 'gelu' no longer means what it did: a limit needs two"):
        lock(version_2(migration_without(), lambda self: self.act == "gelu"), tmp_path)
    lock(version_2(migration_without()), tmp_path)
    with pytest.raises(AssertionError, match="no longer means what it did: act: 'gelu' -> 'relu'"):
        lock(version_2(migration_without("meaning")), tmp_path)


@pytest.mark.parametrize("mistake", [{"rate": 0.0}, {"rest": np.nan}])
def test_neither_statistics_nor_zeros_hide_a_changed_step(mistake, tmp_path):
    def make():
        return {"model": {"fc.weight": np.ones(3), "fc.bias": np.zeros(3), "norm.running_var": np.ones(3)}}

    def check(rate=1e-4, rest=0.0, record=False):
        def step(state):
            state["model"]["fc.weight"] -= rate
            state["model"]["fc.bias"][:] = rest
            state["model"]["norm.running_var"] += 5

        Golden(tmp_path, record=record).resumes(make, step, "run")

    check(record=True)
    with pytest.raises(AssertionError, match="departs from the recorded one:\n  'model/fc"):
        check(**mistake)
