"""What an error tells a command's user to add is added, and then the command works."""

import argparse
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import confser as cs
from confser.cli.output.messages import _REMEDIES
from tests.interop.dl4j.building import chain, java, layer, model_zip, output


def advice(outcome, pattern):
    """The arguments that the error offers. It speaks of no Python argument."""
    assert outcome.status == 1 and not re.search(r"\b(pass|with|as in) \w+=|\(\.\.\.", outcome.err), (
        outcome.err
    )
    return shlex.split(re.search(pattern, outcome.err)[0])


def write_zip(config, count):
    Path("model.zip").write_bytes(model_zip(config, np.ones((1, count), "f4")).getvalue())


def test_every_remedy_that_the_command_words_is_one_that_the_library_gives():
    source = "".join(path.read_text() for path in Path(cs.__file__).parent.rglob("*.py"))
    assert _REMEDIES.keys() <= set(re.findall(r'Remedy\(\s*"([\w. ]+)"', source))


def test_a_config_with_no_tag_or_an_unknown_one(confser):
    Path("adam.json").write_text('{"beta1": 0.5}')
    assert confser("verify adam.json", *advice(confser("verify adam.json"), "--class"), "Adam").status == 0

    declaration = "import confser as cs\n@cs.register('remedy.Own')\nclass Own(cs.Config): ..."
    Path("remedy_classes.py").write_text(declaration)
    Path("own.json").write_text('{"@class": "remedy.Own"}')
    option = advice(confser("verify own.json"), "--import")
    assert confser("verify own.json", *option, "remedy_classes.py").status == 0


def test_new_data_and_new_settings(confser, config, data):
    assert confser(line := "train run.json data.npz -o runs --epochs 1").status == 0
    np.savez("data.npz", x=data[0][:20], y=data[1][:20])
    line = "train run.json data.npz -o runs --epochs 2 --set batch_size=4"
    options = advice(confser(line), "--reconfigure")
    options += advice(confser(line, *options), "--new-data")
    assert "epoch 2" in confser(line, *options).out


def test_one_of_several_models_or_configs(confser):
    runs = {
        name: cs.Optimizer({"w": np.full(1, value)}, cs.Sgd(value))
        for name, value in (("a", 1.0), ("b", 2.0))
    }
    cs.save("two.h5", runs)
    for target in "b.npz", "b.json":
        assert (
            confser(
                f"convert two.h5 {target}", *advice(confser(f"convert two.h5 {target}"), "--part"), "b"
            ).status
            == 0
        )
    assert np.load("b.npz")["w"] == 2 and cs.read_config("b.json").updater == cs.Sgd(2)


def test_a_class_in_a_torch_file(confser):
    torch = pytest.importorskip("torch")
    torch.save({"args": argparse.Namespace(rate=1), "w": torch.ones(2)}, "old.pt")
    option = advice(refused := confser("convert old.pt new.h5"), "--import")
    name = re.search(r"pass (\S+) to torch.serialization.add_safe_globals", refused.err)[1]
    Path("remedy_allowed.py").write_text(
        f"import argparse, torch; torch.serialization.add_safe_globals([{name}])"
    )
    with torch.serialization.safe_globals([argparse.Namespace]):  # It takes the class out again at its end.
        assert confser("convert old.pt new.h5", *option, "remedy_allowed").status == 0
    assert cs.load("new.h5")["args"].rate == 1


def test_unknown_keys_in_a_dl4j_file(confser):
    write_zip(chain(layer("DenseLayer", 1, 1, first=1), output(1, 1, **{"it's": 2})), 4)
    options = advice(confser("convert model.zip run.h5"), "--dl4j .*")
    assert confser("convert model.zip run.h5", *options).status == 0


def test_the_size_of_a_dl4j_input(confser):
    write_zip(chain(java("LossLayer", activationFn=java("ActivationIdentity"), lossFn=java("LossMSE"))), 0)
    flag, value = advice(confser("convert model.zip run.h5"), "--dl4j .*")
    assert confser("convert model.zip run.h5", flag, value.replace(": N}", ": 3}")).status == 0
    assert cs.load("run.h5").model.input == cs.FeedForward(3)


def test_the_release_that_wrote_a_dl4j_convolution(confser):
    window = {"kernelSize": [2, 1], "stride": [1, 1], "padding": [0, 0], "rnnDataFormat": "NCW"}
    pooling = java("GlobalPoolingLayer", poolingType="MAX")
    write_zip(chain(layer("Convolution1DLayer", 2, 2, **window), pooling, output(2, 1)), 13)
    options = advice(confser("convert model.zip run.h5"), r"--dl4j \w+=\w+")
    assert confser("convert model.zip run.h5", *options).status == 0


def test_a_java_class_of_ones_own(confser):
    write_zip(chain(output(1, 1) | {"activationFn": {"@class": "org.acme.RemedyActivation"}}), 2)
    option = advice(refused := confser("convert model.zip run.h5"), "--import")
    assert ".npz" in refused.err and confser("convert model.zip weights.npz").status == 0
    call = re.search(r"dl4j\.register\(.*?\)", refused.err)[0]
    code = f"import confser; from confser.interop import dl4j; {call}(lambda java: confser.Tanh())"
    Path("remedy_java.py").write_text(code)
    assert confser("convert model.zip run.h5", *option, "remedy_java").status == 0


@pytest.mark.parametrize(
    ("fields", "setting", "config"),
    [
        ({"lossFn": java("LossOwn")}, "loss", cs.MSE()),
        ({"iupdater": java("OwnUpdater")}, "updater", cs.Sgd(0.1)),
    ],
)
def test_a_dl4j_run_that_lacks_a_setting(confser, fields, setting, config):
    write_zip(chain(output(1, 1) | fields), 2)
    np.savez("data.npz", x=np.ones((4, 1)), y=np.ones((4, 1)))
    line = "train model.zip data.npz -o runs --epochs 1"
    option = advice(confser(line), "--set")
    assert "epoch 1" in confser(line, *option, f"{setting}={json.dumps(cs.to_dict(config))}").out


def test_a_checkpoint_that_lacks_its_packs_is_made_whole_where_it_has_them(confser):
    store = cs.Checkpoints("runs", incremental=True)
    for step in 1, 2:
        store.save(step, {"w": np.arange(1 << 20)})
    Path("copy.h5").write_bytes(store.path(2).read_bytes())
    _, command = advice(confser("verify copy.h5"), "(?<=`)confser convert")
    assert (
        confser(f"{command} {store.path(2)} copy.h5 --force").status == confser("verify copy.h5").status == 0
    )


def test_a_yaml_file_whose_comments_cannot_be_kept(confser, monkeypatch):
    @cs.register("remedy.Rate", version=2, migrations={1: lambda old: {"rate": old["lr"]}})
    class Rate(cs.Config):
        rate: float

    Path("a.yaml").write_text('"@class": remedy.Rate\nlr: 0.5  # swept\n')
    with monkeypatch.context() as patch:  # No file is known that the library rewrites wrongly.
        patch.setattr("confser.serial.yaml_rewriting._updated", lambda document, *others: document)
        _, command = advice(confser("migrate a.yaml"), "(?<=`)confser convert")
    assert confser(f"{command} a.yaml a.yaml --force").status == confser("migrate a.yaml --check").status == 0
    assert cs.read_config("a.yaml") == Rate(0.5)
