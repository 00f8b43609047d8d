import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import confser as cs
from confser.interop import dl4j
from tests.interop.dl4j.test_files import named_zip


@pytest.fixture
def old(corpus, tmp_path):
    """A zip that needs its batch size, as model.bin, and data for it."""
    path = tmp_path / "model.bin"
    shutil.copy(corpus / "regression_testing/080/080_ModelSerializer_Regression_MLP_1.zip", path)
    x = np.random.default_rng(0).normal(size=(8, 3))
    np.savez(tmp_path / "data.npz", x=x, y=np.eye(8, 5))
    return path


def test_convert_gives_the_run_and_the_report(confser, old):
    outcome = confser("convert model.bin run.h5")
    assert cs.differences(cs.load("run.h5"), dl4j.load(old)) == []
    for text in (outcome.out, confser("inspect run.h5").out, confser("inspect model.bin").out):
        assert "--dl4j batch_size=N" in text and "dl4j.load" not in text
    assert confser("convert model.bin sized.h5 --dl4j batch_size=4 --json").json["import"]["blockers"] == []
    assert confser("convert model.bin other.h5 --dl4j size=4").status == 2
    assert confser("diff model.bin run.h5").status == confser("verify model.bin").status == 0


def test_weights_and_predictions(confser, old):
    run = dl4j.load(old)
    assert (
        confser("convert model.bin w.npz").status
        == confser("predict model.bin data.npz -o y.npy").status
        == 0
    )
    with np.load("w.npz") as weights, np.load("data.npz") as data:
        assert cs.differences(dict(weights), run.params) == []
        assert np.array_equal(np.load("y.npy"), run.predict(data["x"]))


def test_training_asks_for_the_batch_size_and_resumes(confser, old):
    line = "train model.bin data.npz -o out"
    assert "--dl4j batch_size=N" in confser(line).err
    for epochs in (1, 2):
        assert confser(f"{line} --dl4j batch_size=4 --epochs {epochs}").status == 0
    with np.load("data.npz") as data, pytest.warns(cs.ConfserWarning):
        expected = dl4j.load(old, batch_size=4).fit(**data, epochs=2)
    assert cs.differences(cs.Trainer.load("out"), expected) == []


def test_a_bare_configuration_has_no_weights(confser, old):
    with zipfile.ZipFile(old) as archive:
        archive.extract("configuration.json")
    assert confser("convert configuration.json run.json").status == 0
    for line in ("predict configuration.json data.npz", "convert configuration.json w.npz"):
        assert "no weights" in confser(line).err
    assert confser("migrate . --check").out == "1 file: 1 up to date\n"


def test_a_zip_that_is_cut_short(confser, old):
    Path("model.bin").write_bytes(old.read_bytes()[:-100])
    outcome = confser("verify model.bin")
    assert outcome.status == 1 and "damaged" in outcome.err


def test_weights_of_a_model_with_a_custom_layer(confser, corpus):
    shutil.copy(corpus / "regression_testing/100b6/CustomLayerExample_100b6_float.bin", "model.bin")
    assert "--import" in confser("convert model.bin run.h5").err
    refusal = confser("convert model.bin run.h5").err
    assert "converting it to .npz or .safetensors" in refusal and "read_weights" not in refusal
    assert confser("convert model.bin w.npz").status == 0
    with np.load("w.npz") as weights:
        assert "layer0/weight" in weights


@pytest.mark.parametrize("target", ["run.h5", "weights.npz"])
def test_names_in_a_platforms_character_set(confser, target):
    Path("model.zip").write_bytes(named_zip("Größe", "cp1252").getvalue())
    assert "--dl4j encoding=cp1252" in confser(f"convert model.zip {target}").err
    confser(f"convert model.zip {target} --dl4j encoding=cp1252")
    assert "Größe/bias" in (cs.load(target).params if target == "run.h5" else dict(np.load(target)))
