"""Help, verify, diff, predict and schema."""

from pathlib import Path

import h5py
import jsonschema
import numpy as np
import pytest

import confser as cs
from tests.cli.helpers import damage, imported_by


def test_help_imports_nothing_slow():
    assert imported_by("--help").isdisjoint({"numpy", "marshmallow", "rich", "h5py"})


@pytest.mark.parametrize(
    "line", ["oops", "diff a", "convert a b.txt", "schema Nothing", "predict a b -o c.png"]
)
def test_bad_usage(confser, line):
    assert confser(line).status == 2


def test_a_module_that_fails_to_import(confser):
    outcome = confser("schema --import no_such_module")
    assert outcome.status == 1 and outcome.err.startswith("error: --import no_such_module")


def test_verify_names_the_damage(confser, trained):
    assert confser("verify runs run.h5 run.json").status == 0
    damage("runs/step-00000006.h5", trained.params["head/weight"].tobytes())
    outcome = confser("verify runs missing.h5 data.npz --json")
    assert outcome.status == 1
    assert [file["sound"] for file in outcome.json["files"]] == [True, False, False, False]
    assert "optimizer/params/head/weight" in outcome.json["files"][1]["arrays"]
    text = confser("verify runs").err
    assert "head/weight" in text and "only=" not in text


def test_diff_finds_one_changed_value(confser, trained):
    assert confser("diff run.h5 runs").status == confser("diff run.json runs").status == 0
    trained.params["head/bias"][0] += 0.5
    trained.save("other.h5")
    outcome = confser("diff run.h5 other.h5 --json")
    (array,) = outcome.json["arrays"]
    assert (outcome.status, outcome.json["config"], outcome.json["values"]) == (1, [], [])
    assert (array["path"], array["count"]) == ("optimizer/params/head/bias", 1)
    assert array["largest"] == pytest.approx(0.5)


def test_diff_says_why_and_where_a_run_diverged(confser, trained, data):
    trained.fit(*data, epochs=3).save("straight.h5")
    resumed = cs.Trainer.load("run.h5")
    resumed.reconfigure(seed=1)
    resumed.fit(*data, epochs=3).save("resumed.h5")
    report = confser("diff straight.h5 resumed.h5 --json").json
    assert report["config"] == [{"object": "", "path": "training.seed", "old": 0, "new": 1}]
    assert report["loss_parts"] == {"same_at_step": 6, "differs_at_step": 7}
    assert "training.seed  0 -> 1" in confser("diff straight.h5 resumed.h5").out


def test_diff_of_trees_with_configs_on_one_side(confser):
    cs.save("a.h5", {"both": cs.Adam(), "first": cs.L1(1), "step": 1})
    cs.save("b.h5", {"both": cs.Sgd(), "step": 1})
    report = confser("diff a.h5 b.h5 --json").json
    assert [change["object"] for change in report["config"]] == ["both", "first"]
    assert [value["path"] for value in report["values"]] == ["first"]


def test_predict(confser, trained, data):
    np.save("x.npy", data[0])
    expected = trained.predict(data[0])
    assert confser("predict runs x.npy -o y.npy").status == 0
    assert np.array_equal(np.load("y.npy"), expected)
    assert np.array_equal(
        np.loadtxt(confser("predict run.h5 data.npz").out.splitlines(), np.float32), expected
    )
    cs.save("tree.h5", {"run": trained})
    assert confser("predict tree.h5 x.npy --json").json["outputs"]["head"] == expected.tolist()
    assert "no weights" in confser("predict run.json x.npy").err


def test_predict_overwrites_only_when_told(confser, trained):
    Path("y.npy").write_text("precious")
    assert confser("predict run.h5 data.npz -o y.npy").status == 1
    assert Path("y.npy").read_text() == "precious"
    assert confser("predict run.h5 data.npz -o y.npy --force").status == 0


def test_schema(confser, config):
    jsonschema.validate(cs.to_dict(config), confser("schema").json)
    updaters = jsonschema.Draft202012Validator(confser("schema Updater").json)
    assert updaters.is_valid(cs.to_dict(cs.Adam())) and not updaters.is_valid(cs.to_dict(cs.L1(1)))
    adam = {"tag": "confser.Adam", "version": 1, "family": "Updater", "aliases": []}
    assert adam in confser("schema --list --json").json


def test_verify_says_that_an_edited_file_still_loads(confser, trained):
    with h5py.File("run.h5", "r+") as file:
        file.attrs["note"] = "mine"
    outcome = confser("verify run.h5")
    assert outcome.status == 1 and "changed with an HDF5 tool" in outcome.err and "still loads" in outcome.err
    assert confser("verify run.h5 --json").json["files"][0]["edited"]
    assert confser("convert run.h5 clean.h5").status == confser("verify clean.h5").status == 0
    assert cs.differences(cs.load("clean.h5"), trained) == []
