from pathlib import Path

import numpy as np
import pytest

import confser as cs
from confser.checkpoint.read.verifying import VerifiedFile
from confser.cli.commands.inspect import plotting
from tests.cli.helpers import command, damage, imported_by, python

USERS_CLASSES = """
import confser as cs

@cs.register("acme.Same")
class Same(cs.Dense):
    pass

@cs.register("acme.Descent")
class Descent(cs.Updater):
    learning_rate: float = 0.5
    def rule(self, g, memory, *, learning_rate):
        return learning_rate * g, g

@cs.register("acme.Quiet")
class Quiet(cs.Listener):
    pass

@cs.register("acme.Biases")
class Biases(cs.Selector):
    def matches(self, parameter):
        return parameter.role == "bias"
"""


@pytest.mark.parametrize("path", ["run.json", "run.h5", "runs"])
def test_layers_and_where_settings_come_from(confser, trained, path):
    report = confser(f"inspect {path} --json").json
    layers = [(each["name"], each["output"], each["parameters"]) for each in report["runs"][0]["layers"]]
    assert layers == [("input", [4], 0), ("layer0", [8], 40), ("layer1", [8], 0), ("head", [2], 18)]
    settings = {each["name"]: each["settings"] for each in report["optimizers"][0]["parameters"]}
    assert settings["layer0/weight"]["updater"] == {"value": "Adam(learning_rate=0.01)", "from": "default"}
    assert settings["head/bias"]["updater"]["from"] == "layer head"
    assert settings["head/bias"]["regularization"] == {"value": "[]", "from": "rules[0]"}
    text = confser(f"inspect {path}").out
    assert "Dense(units=8, activation=ReLU())" in text and "\x1b" not in text


def test_a_rule_that_matches_nothing_is_an_error(confser, config):
    Path("run.json").write_text(cs.to_json(config).replace(': "bias"', ': "BIAS"'))
    outcome = confser("inspect run.json")
    assert outcome.status == 1 and "matches no parameter" in outcome.err


def test_counters_and_slices_without_reading_an_array(confser, trained, monkeypatch):
    monkeypatch.delattr(VerifiedFile, "_read_chunks")
    report = confser("inspect runs --json").json
    assert [each["step"] for each in report["checkpoints"]] == [3, 6]
    assert (report["runs"][0]["step"], report["runs"][0]["epoch"]) == (6, 2)
    buffer = trained.optimizer.get_state()["state"].buffers["float32"]
    for parameter in report["optimizers"][0]["parameters"]:
        state = trained.optimizer.state[parameter["name"]]
        found = {at["slot"]: buffer[at["offset"] :][: at["size"]] for at in parameter["state"]}
        assert cs.differences(found, {slot: array.ravel() for slot, array in state.items()}) == []


def test_missing_classes(confser, data):
    Path("acme_parts.py").write_text(USERS_CLASSES)
    python("""
import confser as cs, numpy as np
from acme_parts import *
layers = [cs.Dense(3, training=cs.LayerTraining(updater=Descent())), Same(2, name="own"), cs.Dense(2)]
rules = [cs.Rule(Biases(), regularization=[cs.L1(1)])]
config = cs.TrainingConfig(cs.CrossEntropy(), rules=rules, listeners=[Quiet(), cs.History()])
run = cs.Trainer(cs.Sequential(layers, cs.FeedForward(4)), config).fit(**np.load("data.npz"), epochs=1)
run.save("own.h5")
open("own.json", "w").write(cs.to_json(run.blueprint()))
""")
    report = confser("inspect own.h5 --json").json
    layers = [(each["name"], each["output"], each["parameters"]) for each in report["runs"][0]["layers"]]
    assert layers == [("input", [4], 0), ("layer0", [3], 15), ("own", None, 8), ("layer2", None, 6)]
    settings = report["optimizers"][0]["parameters"][0]["settings"]
    assert settings["updater"]["value"] == "acme.Descent(learning_rate=0.5)"
    assert settings["regularization"]["value"] == "?"
    for path in ("own.h5", "own.json"):
        assert "not installed" in confser(f"inspect {path}").out
    assert confser("diff own.h5 own.h5").status == confser("diff own.h5 own.json").status == 0

    refused = confser("predict own.h5 data.npz")
    assert refused.status == 1 and "--import" in refused.err and "=True" not in refused.err
    assert len(command("predict own.h5 data.npz --import acme_parts.py").stdout.splitlines()) == 40
    assert "acme.Descent" in command("schema --list Updater --import acme_parts").stdout


def test_any_tree(confser):
    optimizer = cs.Optimizer({"w": np.ones(3)}, cs.Adam())
    tree = {
        "a": optimizer,
        "many": [np.ones(2)] * 50,
        "step": 7,
        "rng": np.random.default_rng(0),
        "c": cs.L1(1),
    }
    cs.save("tree.h5", tree, metrics={"loss": float("nan")})
    report = confser("inspect tree.h5 --json").json
    assert (report["metrics"], report["values"]["step"]) == ({"loss": "nan"}, "7")
    assert report["optimizers"][0]["path"] == "a" and report["configs"] == {"c": "L1(coefficient=1.0)"}
    assert "and 10 more" in confser("inspect tree.h5").out
    assert "many/49" in confser("inspect tree.h5 --all").out


def test_a_torch_tree_does_not_import_torch(confser):
    torch = pytest.importorskip("torch")
    cs.save("torch.h5", {"model": torch.nn.Linear(2, 3)})
    assert confser("inspect torch.h5 --json").json["arrays"]["model/weight"]["shape"] == [3, 2]
    assert "torch" not in imported_by("inspect torch.h5")


def test_names_stay_text(confser):
    name = "[red]a\x1b[2J\n:smile:\u202e"
    cs.save("a.h5", {name: np.ones(1)}, metrics={name: 1})
    cs.save("b.h5", {name: np.zeros(1)})
    for line in ("inspect a.h5", "diff a.h5 b.h5"):
        out = confser(line).out
        assert r"[red]a\x1b[2J\n:smile:\u202e" in out and "\x1b" not in out
    assert "\x1b" not in confser("inspect", name).err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_config_as_windows_saves_it(confser, config, encoding):
    Path("my é.txt").write_text("\n" + cs.to_json(config), encoding=encoding, newline="\r\n")
    assert confser("diff run.json", "my é.txt").status == 0


def test_a_folder_with_a_damaged_index(confser, trained):
    damage("runs/step-00000006.h5", b"environment")
    report = confser("inspect runs --json").json
    assert report["runs"][0]["step"] == 3 and "damaged" in report["checkpoints"][1]["problem"]


def test_the_plot_has_the_history(confser, trained):
    pytest.importorskip("matplotlib")
    panels = plotting.curves(cs.read_index("run.h5"), [])
    assert list(panels) == ["loss", "accuracy", "learning rate"]
    assert panels["loss"]["validation"] == ([3, 6], trained.history["epochs"]["validation_loss"])
    assert confser("inspect run.h5 --plot plot.png").status == 0
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")
    assert "--force" in confser("inspect run.h5 --plot plot.png").err
    assert "nothing to plot" in confser("inspect run.json --plot other.png").err


def test_the_plot_of_a_folder_has_its_metrics(confser):
    pytest.importorskip("matplotlib")
    for step in (1, 2):
        cs.Checkpoints("own").save(step, {}, metrics={r"$\oops$": step})
    assert confser("inspect own --plot plot.svg").status == 0
    assert r"$\oops$" in Path("plot.svg").read_text()


def test_diff_says_in_words_that_a_side_is_missing(confser, config):
    fewer = cs.replace(config, training=cs.replace(config.training, evaluators=[]))
    Path("fewer.json").write_text(cs.to_json(fewer))
    assert "Accuracy(output=0) -> nothing" in confser("diff run.json fewer.json").out


def test_an_incremental_checkpoint_shows_its_packs_and_converts_to_one_file(confser):
    path = cs.Checkpoints("lora", incremental=True).save(1, {"a": np.ones(40_000), "b": np.zeros(40_000)})
    assert confser("convert lora whole.h5").status == confser("diff lora whole.h5").status == 0
    cs.read_index(path).packs[0].unlink()
    assert "; 1 missing" in confser("inspect lora").out
    assert confser("verify lora --json").json["files"][0]["arrays"] == ["a"]


def test_a_torch_run_shows_its_own_values_and_its_modules_versions(confser):
    torch = pytest.importorskip("torch")

    @cs.versioned("inspected.Net")
    class Net(torch.nn.Linear): ...

    model = Net(2, 2)
    cs.save("run.h5", {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "step": 7})
    shown = confser("inspect run.h5").out
    assert "@" not in shown and "step" in shown and "version 1, current  inspected.Net" in shown
    assert "model/@runtime/@notes" in confser("inspect run.h5 --all").out
