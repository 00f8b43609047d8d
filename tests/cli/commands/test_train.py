import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import confser as cs
from confser.cli.inputs import data as data_module
from confser.cli.inputs.overrides import overridden

TRAIN = "train run.json data.npz --out out"


def fitted(config, *data, **options):
    return cs.Trainer(config.model, config.training).fit(*data, **options)


def test_running_again_resumes_to_the_same_bits(confser, config, data):
    assert confser(f"{TRAIN} --until-step 4").status == 0
    again = confser(f"{TRAIN} --epochs 3 --json")
    assert "resuming out from step 4" in again.err and "epoch 3: loss" in again.err
    assert again.json["steps_taken"] == 5
    assert cs.differences(cs.load(again.json["checkpoint"]), fitted(config, *data, epochs=3)) == []
    assert "nothing to do" in confser(f"{TRAIN} --epochs 3").out


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_terminated_run_saves_and_resumes(confser, config, data):
    arguments = [sys.executable, "-m", "confser", *TRAIN.split(), "--epochs", "1000000"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        assert "epoch 1" in process.stderr.readline()
        process.send_signal(signal.SIGTERM)
        assert "run the same command to resume" in process.stderr.read()
    assert process.returncode == 143
    step = cs.Checkpoints("out").steps()[-1] + 2
    confser(f"{TRAIN} --until-step {step}")
    assert cs.differences(cs.Trainer.load("out"), fitted(config, *data, until_step=step)) == []


@pytest.mark.parametrize(
    ("setting", "path", "value"),
    [
        ("updater.learning_rate=3e-4", "training.updater.learning_rate", 3e-4),
        ("training.updater.beta1=.5", "training.updater.beta1", 0.5),
        ("model.layers[0].units=5", "model.layers[0].units", 5),
        ("layers[-1].name=top", "model.layers[2].name", "top"),
        ("layers.1.rate=0", "model.layers[1].rate", 0.0),
        ("layers[-1].name=2024", "model.layers[2].name", "2024"),
        ("updater={'@class': confser.Lion}", "training.updater", cs.to_dict(cs.Lion())),
        ("devices=2", "training.devices[1]", cs.to_dict(cs.cpus(2)[1])),
        ("shuffle=false", "training.shuffle", False),
        ("dtype=float64", "training.dtype", "float64"),
        ('updater={"@class": "confser.Lion"}', "training.updater", cs.to_dict(cs.Lion())),
        (
            'regularization[1]={"@class": "confser.L1", "coefficient": 1}',
            "training.regularization[1]",
            cs.to_dict(cs.L1(1)),
        ),
    ],
)
def test_an_override_changes_just_its_path(config, setting, path, value):
    (change,) = cs.diff(config, overridden(config, [setting.split("=", 1)]))
    assert (change.path, change.new) == (path, value)


@pytest.mark.parametrize(
    ("setting", "status", "message"),
    [
        ("updater.learning_rat=1", 1, "did you mean 'learning_rate'"),
        ("updatr.learning_rate=1", 1, "did you mean 'updater'"),
        ("updater.beta1=1.5", 1, "training.updater.beta1: 1.5 is not below 1"),
        ("layers[7].units=1", 1, "a list of 3"),
        ("layers[0].training.dtype=float64", 1, "set it whole"),
        ("updater={oops", 1, "not valid YAML"),
        ("a..b=1", 1, "is not a setting such as"),
        ("layrs[0].units=1", 1, "did you mean 'layers'"),
        ("devices=0", 1, "--set: "),
        ("seed", 2, "NAME=VALUE"),
    ],
)
def test_a_bad_override_starts_nothing(confser, config, data, setting, status, message):
    outcome = confser(f"{TRAIN} --set", setting)
    assert outcome.status == status and message in outcome.err
    assert not Path("out").exists()


def test_changed_settings_are_taken_only_on_purpose(confser, config, data):
    confser(f"{TRAIN} --epochs 1")
    changed = f"{TRAIN} --epochs 2 --set updater.learning_rate=3e-4"
    refused = confser(changed)
    assert refused.status == 1 and "--reconfigure" in refused.err and "0.01 -> 0.0003" in refused.err
    assert confser(f"{changed} --reconfigure").status == confser(changed).status == 0
    expected = fitted(config, *data, epochs=1)
    expected.reconfigure(updater=cs.Adam(3e-4))
    assert cs.differences(cs.Trainer.load("out"), expected.fit(*data, epochs=2)) == []
    assert "another model" in confser(f"{changed} --reconfigure --set layers[0].units=3").err


def test_changed_data_is_taken_only_on_purpose(confser, config, data):
    confser(f"{TRAIN} --epochs 1")
    np.savez("data.npz", x=data[0] + 1, y=data[1])
    refused = confser(TRAIN)
    assert refused.status == 1 and "--new-data" in refused.err and "new_data" not in refused.err
    assert confser(f"{TRAIN} --new-data --json").json["epoch"] == 10


@pytest.mark.parametrize("start", ["run.h5", "runs"])
def test_a_run_is_a_starting_point(confser, trained, data, start):
    for epochs in (3, 4):
        line = f"train {start} data.npz --validation data.npz -o out --set batch_size=8 --epochs {epochs}"
        assert confser(line).status == 0
    trained.reconfigure(batch_size=8)
    assert cs.differences(cs.Trainer.load("out"), trained.fit(*data, validation=data, epochs=4)) == []
    assert "another --out" in confser("train out data.npz -o runs").err


@pytest.mark.parametrize("in_memory_bytes", [0, 1 << 20])
def test_hdf5_with_other_names_and_validation(confser, config, data, monkeypatch, in_memory_bytes):
    monkeypatch.setattr(data_module, "_IN_MEMORY_BYTES", in_memory_bytes)
    x, y = data
    with h5py.File("data.h5", "w") as file:
        file.update({"train/images": x, "y": y, "validation_x": x[:9], "validation_y": y[:9], "names": ["a"]})
    assert "--array x=NAME" in confser("train run.json data.h5 -o out").err
    assert confser("train run.json data.h5 -o out --epochs 2 --array x=train/images").status == 0
    expected = fitted(config, x, y, validation=(x[:9], y[:9]), epochs=2)
    assert cs.differences(cs.Trainer.load("out"), expected) == []


@pytest.mark.parametrize("name", ["mask", "label_mask", "validaton_x", "val_x", "x_valid"])
def test_a_misnamed_array_is_not_passed_over(confser, config, data, name):
    np.savez("data.npz", x=data[0], y=data[1], **{name: np.ones(40)})
    assert f"{name!r} would go unused" in confser(TRAIN).err
    assert confser(f"{TRAIN} --epochs 1 --ignore {name}").status == 0


def test_several_inputs_outputs_and_masks(confser):
    graph = cs.Graph(
        [cs.Input("a", cs.Recurrent(2)), cs.Input("b", cs.FeedForward(3))],
        [cs.Node("left", cs.LSTM(2), ["a"]), cs.Node("right", cs.Dense(1), ["b"])],
        ["left", "right"],
    )
    config = cs.TrainerConfig(graph, cs.TrainingConfig(cs.MSE()))
    Path("run.json").write_text(cs.to_json(config))
    rng = np.random.default_rng(0)
    a, b, left, right = (rng.normal(size=shape) for shape in [(6, 2, 5), (6, 3), (6, 2, 5), (6, 1)])
    mask = np.tri(6, 5)
    np.savez("data.npz", x_a=a, x_1=b, y_left=left, y_right=right, features_mask_a=mask)
    assert confser(f"{TRAIN} --epochs 2").status == 0
    expected = fitted(config, [a, b], [left, right], features_mask=[mask, None], epochs=2)
    assert cs.differences(cs.Trainer.load("out"), expected) == []

    assert "2 outputs" in confser("predict out data.npz -o y.npy").err
    assert confser("predict out data.npz -o y.npz").status == 0
    with np.load("y.npz") as written:
        assert cs.differences(list(written.values()), expected.predict([a, b], [mask, None])) == []
        assert list(written) == ["y_left", "y_right"]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: Path("data.npz").write_text("1,2,3"), "not an npy, npz or HDF5 file"),
        (lambda: Path("data.npz").write_bytes(Path("data.npz").read_bytes()[:200]), "cannot read data.npz"),
        (lambda: np.savez("data.npz", x=np.array([{}]), y=[0]), "cannot read data.npz"),
        (lambda: np.savez("data.npz", x=np.ones((3, 5)), y=[0, 0, 0]), "5"),
        (lambda: Path("data.npz").unlink(), "data.npz: No such file"),
        (lambda: Path("run.json").write_text(cs.to_json(cs.Adam())), "confser.TrainerConfig"),
        (lambda: Path("run.json").write_text("[]"), "is not a TrainerConfig"),
    ],
)
def test_bad_files_get_one_line(confser, config, data, write, message):
    write()
    outcome = confser(TRAIN)
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (1, "", 1)
    assert message in outcome.err
