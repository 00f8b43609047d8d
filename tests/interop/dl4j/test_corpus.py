"""DL4J's own regression files, the runs that it recorded, and models that its users saved."""

import io
import json
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import confser as cs
from confser.interop import dl4j
from tests.interop.dl4j.building import with_values

pytestmark = pytest.mark.filterwarnings("ignore:this run will not train exactly")

RUNS = ["MLPMoon", "RnnCsvSequenceClassification1", "RnnCsvSequenceClassification2", "Cnn3dSynthetic"]
RENAMED = {"TanH": "Tanh", "LReLU": "LeakyReLU", "SoftSign": "Softsign"}
LOSSES = {"MCXENT": cs.CrossEntropy, "NegativeLogLikelihood": cs.CrossEntropy, "MSE": cs.MSE, "MAE": cs.MAE}
INITIALIZERS = {
    "Relu": cs.HeInit(),
    "Xavier": cs.XavierInit("normal"),
    "Distribution": cs.NormalInit(1.2, 0.1),
}
UPDATER_FIELDS = {"learningRate": "learning_rate", "rmsDecay": "rho"}
WINDOW_FIELDS = {"kernelSize": "kernel", "stride": "stride", "dilation": "dilation", "size": "factor"}


def regression_models(corpus):
    models = json.loads((corpus / "corpus-expected.json").read_text())["models"]
    return [(corpus / "regression_testing" / name, expected) for name, expected in models.items()]


def gradients(run, x, y):
    """Of the summed loss, without penalties."""
    trace = run.network.forward(run.params, x)
    _, slope = run.config.loss.loss_and_gradient(trace.outputs[0], y, axis=1)
    grads = {name: np.zeros_like(values) for name, values in run.params.items()}
    run.network.backward(trace, slope, grads)
    return grads


def assert_stored_as(arrays, path, flat, tolerance):
    expected = dl4j.read_weights(with_values(path, flat.ravel()))
    assert expected.keys() == arrays.keys()
    for name, values in expected.items():
        assert_allclose(arrays[name], values, 0, tolerance, err_msg=name)


def check_layer(run, node, asserted):
    layer, weight = node.layer, next(iter(node.parameters.values()), None)
    settings = weight and run.optimizer.plan[weight.name]
    penalties = {type(one): one.coefficient for one in settings.regularization} if settings else {}
    for key, value in asserted.items():
        if weight is None and key in ("weightInit", "l2", "updater"):
            continue  # DL4J gives these to layers without parameters too.
        if key == "nIn":
            assert node.input_types[0].shape[0] == value
        elif key == "nOut":
            assert getattr(layer, "layer", layer).output_type(node.input_types[0]).shape[0] == value
        elif key == "activation":
            layer = getattr(layer, "layer", layer)
            activation = run.config.loss.activation if node is run.network.nodes[-1] else layer.activation
            assert type(getattr(activation, "first", activation)).__name__ == RENAMED.get(value, value)
        elif key == "updater":
            assert type(settings.updater).__name__ == value["type"]
            for field in value.keys() - {"type"}:
                assert getattr(settings.updater, UPDATER_FIELDS.get(field, field)) == value[field]
        elif key == "weightInit":
            described = next(one for one in run.optimizer.parameters if one.name == weight.name)
            chosen = [one.initializer for one in run.config.initializers if one.selector.matches(described)]
            assert chosen[-1] == INITIALIZERS[value["type"]]
        elif key == "loss":
            assert type(run.config.loss) is LOSSES[value]
        elif key in WINDOW_FIELDS:
            assert list(getattr(layer, WINDOW_FIELDS[key])) == value
        elif key == "l1":
            assert penalties[cs.DecoupledL1] == value
        elif key == "l2":
            assert penalties[cs.WeightDecay if value["type"] == "WeightDecay" else cs.L2] == value["coeff"]
        elif key == "dropoutRetainProbability":
            assert any(
                one.name == f"{node.name}/dropout" and one.layer.rate == 1 - value
                for one in run.network.nodes
            )
        elif key == "gradientNormalizationThreshold":
            assert settings.gradient_normalization == cs.ClipValue(value)
        elif key == "convolutionMode":
            assert (layer.padding == "same") == (value == "Same")
        elif key == "poolingType":
            assert layer.kind == value.lower()
        elif key == "depthMultiplier":
            assert layer.multiplier == value
        elif key in ("fwd", "bwd"):
            check_layer(run, node._replace(layer=layer.layer), value)


def test_regression_models_have_the_expected_values(corpus, custom_layer):
    for path, expected in regression_models(corpus):
        # With batches of one, the settings of old files stay as they are written.
        run = dl4j.load(path, batch_size=1)
        assert run.config.dtype == {"HALF": "f2", "FLOAT": "f4", "DOUBLE": "f8"}[expected["dtype"]]
        assert sum(values.size for values in run.params.values()) == expected["numParams"]
        flat = dl4j.read_array(io.BytesIO(zipfile.ZipFile(path).read("coefficients.bin"))).ravel()
        nodes = {node.name: node for node in run.network.nodes}
        in_order = [node for name, node in nodes.items() if "/" not in name]
        for layer in expected["layers"]:
            node = (
                in_order[int(layer["name"])] if isinstance(run.model, cs.Sequential) else nodes[layer["name"]]
            )
            check_layer(run, node, layer.get("asserted", {}))
            for block in layer["params"]:
                values = flat[block["offset"] :][: np.prod(block["shape"])]
                if layer["type"] in ("DenseLayer", "OutputLayer", "ConvolutionLayer"):
                    name = f"{node.name}/{'weight' if block['key'] == 'W' else 'bias'}"
                    assert_array_equal(run.params[name], values.reshape(block["shape"], order=block["order"]))
        if expected["asserted"].get("updaterStateIsOneToN"):
            state = [slot.ravel() for slots in run.optimizer.state.values() for slot in slots.values()]
            assert_array_equal(np.sort(np.concatenate(state)), np.arange(expected["updaterStateLength"]) + 1)


def test_regression_models_give_their_stored_outputs(corpus, custom_layer):
    pairs = [(path, expected) for path, expected in regression_models(corpus) if expected.get("pair")]
    assert len(pairs) == 15
    for path, expected in pairs:
        files = {key: name for key, name in expected["pair"].items() if isinstance(name, str)}
        arrays = {key: dl4j.read_array(corpus / "regression_testing" / name) for key, name in files.items()}
        run, tolerance = dl4j.load(path), {"HALF": 5e-4, "FLOAT": 1e-6, "DOUBLE": 1e-14}[expected["dtype"]]
        assert_allclose(run.predict(arrays["input"]), arrays["output"], 0, tolerance, err_msg=path.name)
        if "gradient" in arrays:
            assert_stored_as(
                gradients(run, arrays["input"], arrays["labels"]), path, arrays["gradient"], 3e-5
            )


def test_a_custom_layer_is_named_and_its_neighbours_stay_readable(corpus):
    path = corpus / "regression_testing/100b6/CustomLayerExample_100b6_float.bin"
    with pytest.raises(cs.ConfigError, match=r"confs\[1\]\.layer.*CustomLayer.*register"):
        dl4j.load(path)
    assert [name.partition("/")[2] for name in dl4j.read_weights(path)] == [
        "weight",
        "bias",
        "flat",
        "weight",
        "bias",
    ]


def test_a_bare_configuration_of_a_frozen_resnet(corpus):
    config = dl4j.read_config(corpus / "regression_testing/misc/legacy_frozen/configuration.json")
    network = cs.Network(config.model)
    assert sum(np.prod(spec.shape) for spec in network.parameters) == 23591810
    names = [node.name for node in config.model.nodes]
    assert names.index("res5a_branch1") < names.index("res5a_branch2a")
    assert [node.name for node in network.nodes if node.parameters and not node.layer.inference_mode] == [
        "fc1000"
    ]


def test_every_loose_array_is_read(corpus):
    paths = [path for path in corpus.glob("[lr]e*/**/*.bin") if dl4j.kind_of(path) == "array"]
    assert len(paths) > 50
    assert all(np.isfinite(dl4j.read_array(path)).all() for path in paths)


def test_every_integration_model_and_configuration_loads(corpus):
    for folder in (corpus / "dl4j-integration-tests").iterdir():
        run = dl4j.load(folder / "Model_RANDOM_INIT_UNTRAINED.zip", conv1d_release="beta7")
        assert dl4j.read_config(next(folder.glob("*.json"))).model == run.model


def open_run(corpus, name):
    path = corpus / "dl4j-integration-tests" / name / "Model_RANDOM_INIT_UNTRAINED.zip"
    return path, dl4j.load(path), dict(np.load(corpus / "runs" / f"{name}.npz"))


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("resumed", [False, True])
def test_a_whole_run_matches_the_jvm(corpus, name, resumed, tmp_path):
    path, run, data = open_run(corpus, name)
    for key in (key for key in data if key.startswith("predict_features")):
        assert_allclose(run.predict(data[key]), data[f"expected_prediction_{key[-1]}"], 0, 3e-5)
    grads = gradients(run, data["gradient_features"], data["gradient_labels"])
    assert_stored_as(grads, path, data["expected_gradient"], 3e-5)
    for step, score in enumerate(data["expected_scores"]):
        if resumed and step == len(data["expected_scores"]) // 2:
            run.save(tmp_path / "run.h5")
            run = cs.Trainer.load(tmp_path / "run.h5")
        assert (
            abs(run.train_batch(data[f"train_features_{step}"], data[f"train_labels_{step}"]) - score) < 3e-5
        )
    assert_stored_as(run.params, path, data["expected_params"], 3e-5)
    confusion = np.zeros_like(data["expected_confusion"])
    np.add.at(confusion, (data["eval_labels"].argmax(1), run.predict(data["eval_features"]).argmax(1)), 1)
    assert_array_equal(confusion, data["expected_confusion"])


def test_the_character_model_predicts_and_reports_its_truncation(corpus):
    _, run, data = open_run(corpus, "RnnCharacterTestCase")
    assert_allclose(run.predict(data["predict_features_0"]), data["expected_prediction_0"], 0, 3e-5)
    assert run.config.truncate == 50
    assert any("zero state" in caveat for caveat in dl4j.report(run).caveats)


def test_every_users_model_predicts_and_trains(corpus):
    paths = [path for path in (corpus / "wild").iterdir() if dl4j.kind_of(path)]
    assert len(paths) == 17
    for path in paths:
        run, recording = dl4j.load(path, batch_size=2), corpus / "recorded/wild" / f"{path.stem}.npz"
        shape = [size or 3 for size in run.network.input_types[0].shape]
        x = np.load(recording)["features_0_0"][:2] if recording.exists() else np.ones((2, *shape))
        y = run.predict(x)
        if blockers := dl4j.report(run).blockers:
            assert "LearningShedule" in blockers[0]
            with pytest.raises(cs.ConfigError, match="LearningShedule"):
                run.train_batch(x, y)
            run.reconfigure(updater=cs.replace(run.config.updater, learning_rate=1e-3))
        assert np.isfinite(run.train_batch(x, y))
