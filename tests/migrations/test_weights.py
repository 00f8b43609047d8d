"""No tool hands out weights that a migration is still due for."""

import io
import subprocess
import sys

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch import nn

import confser as cs
from confser.interop.weights import load_weights, read_weights, save_weights
from tests.migrations.releases import WIDTH, first, model_of, second, third, trained

GAINS = ["0.gain", "1.0.gain", "1.1.gain"]


def assert_same_function(a, b):
    x = torch.randn(5, WIDTH).double()
    torch.testing.assert_close(a(x), b(x))


@pytest.mark.parametrize("start", [first, second])
@pytest.mark.parametrize("route", ["checkpoint", "old.safetensors", "old.npz", "new.safetensors", "new.npz"])
def test_load_weights_migrates(start, route, tmp_path):
    cs.save(source := tmp_path / "run.h5", old := trained(start()))
    if route.startswith("old"):
        save_weights(source := tmp_path / route, old["model"])
    new = model_of(third()).double()
    if route.startswith("new"):
        assert "0.mix.weight" in save_weights(tmp_path / route, source)
        source = tmp_path / route
    assert load_weights(source, new) == GAINS
    assert_same_function(new, old["model"])


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_a_weights_file_says_which_version_it_is(suffix, tmp_path):
    def release(version):
        body = {"_turn": cs.weights_migration(from_version=1)(lambda w: w.rearrange("weight", torch.t))}
        return cs.versioned("acme.Turned", version=version)(
            type("Turned", (nn.Linear,), body if version > 1 else {})
        )

    save_weights(tmp_path / f"1{suffix}", old := release(1)(3, 3))
    load_weights(tmp_path / f"1{suffix}", new := release(2)(3, 3))
    save_weights(tmp_path / f"2{suffix}", new)
    load_weights(tmp_path / f"2{suffix}", new)
    assert torch.equal(new.weight, old.weight.T)
    assert list(read_weights(tmp_path / f"2{suffix}")) in (["weight", "bias"], ["bias", "weight"])


@pytest.mark.parametrize("part", ["model/1.0", "1.0"])
def test_a_part_may_be_a_submodule(part, tmp_path):
    cs.save(path := tmp_path / "run.h5", old := trained(first()))
    new = third()().double()
    assert load_weights(path, new, part=part) == ["gain"]
    assert_same_function(new, old["model"][1][0])
    with pytest.raises(cs.CheckpointError, match="no part '7'"):
        load_weights(path, new, part="model/7")


def test_a_new_head():
    old, new = (nn.Sequential(nn.Linear(3, 3), nn.Linear(3, classes)) for classes in (2, 5))
    with pytest.raises(cs.CheckpointMismatchError, match=r"has shape \(2, 3\)[\s\S]*passed as edit=edit"):
        load_weights(old, new, strict=False)
    assert load_weights(old, new, edit=lambda w: (w.drop("1"), w.add("1"))) == ["1.weight", "1.bias"]
    assert torch.equal(new[0].weight, old[0].weight)


def test_a_cast_when_asked():
    old, new = nn.Linear(3, 3), nn.Linear(3, 3).bfloat16()
    with pytest.raises(cs.CheckpointMismatchError, match="cast=True"):
        load_weights(old, new)
    load_weights(old, new, cast=True)
    assert torch.equal(new.weight, old.weight.bfloat16())
    with pytest.raises(cs.CheckpointMismatchError, match="too large for float16"):
        load_weights({"w": np.array([1e6])}, {"w": np.zeros(1, "f2")}, cast=True)


class Run(cs.Stateful):
    def __init__(self, config):
        self.config, self.model = config, nn.Linear(2, 2, bias=False)

    def blueprint(self):
        return self.config

    def get_state(self):
        return {"model": self.model}

    def set_state(self, state): ...


def blueprint(version):
    def turn(state):
        state["model"]["weight"] = state["model"]["weight"].T.contiguous()
        return state

    migrations = [cs.state_migration(from_version=1)(turn)][: version - 1]
    return cs.register("acme.Net", version=version, migrations=migrations)(type("Net", (cs.Blueprint,), {}))()


def test_state_migrations_run_for_weights_too(tmp_path):
    cs.save(path := tmp_path / "run.h5", old := Run(blueprint(1)))
    new = Run(blueprint(2)).model
    load_weights(path, new)
    save_weights(tmp_path / "model.npz", path)
    with cs.open(path) as file:
        found = [new.weight.detach(), file["model/weight"], read_weights(tmp_path / "model.npz")["weight"]]
    assert all((np.asarray(each) == old.model.weight.detach().numpy().T).all() for each in found)


def test_state_that_no_object_owns_is_not_passed_off_as_current(tmp_path):
    cs.save(path := tmp_path / "run.h5", {"config": blueprint(1), "model": nn.Linear(2, 2, bias=False)})
    before, config = path.read_bytes(), blueprint(2)
    for read in (
        cs.checkpoint.migrate,
        lambda path: save_weights(tmp_path / "x.npz", path),
        lambda path: cs.open(path)["model"],
    ):
        with pytest.raises(
            cs.CheckpointError, match=r"acme\.Net at 'config' has a state migration.*upgrade_state"
        ):
            read(path)
    assert path.read_bytes() == before
    assert cs.open(io.BytesIO(before))["config"] == config


def test_the_command_migrates_modules(tmp_path):
    def command(*arguments):
        done = subprocess.run(
            [sys.executable, "-m", "confser", "migrate", path, *arguments], capture_output=True, text=True
        )
        return done.returncode, done.stdout + done.stderr

    cs.save(path := tmp_path / "run.h5", trained(second()))
    (code := tmp_path / "code_3.py").write_text("from tests.migrations.releases import third\nthird()\n")
    assert "no class has the tag 'acme.Block'" in command()[1]
    status, printed = command("--import", code)
    assert (status, "acme.Block version 2 to version 3" in printed) == (0, True)
    assert "0.mix.weight" in cs.load(path, raw=True)["model"]
