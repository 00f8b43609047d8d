"""Small zips that show what the recordings do not, and that need no corpus."""

import ast
import re
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import confser as cs
from confser.interop import dl4j
from tests.interop.dl4j.building import adam, chain, graph, java, layer, model_zip, output

pytestmark = pytest.mark.filterwarnings("ignore:this run will not train exactly")

X, Y = np.array([[1.0, 2.0], [0.5, -1.0]]), np.array([[1.0], [0.0]])
PARAMS = np.array([0.3, -0.2, 0.1])


def reopened(run, tmp_path):
    run.save(tmp_path / "run.h5")
    return cs.Trainer.load(tmp_path / "run.h5")


def old_network(conf=(), **fields):
    dense = {"nin": 2, "nout": 1, "activationFunction": "identity", "lossFunction": "SQUARED_LOSS"}
    dense |= {"updater": "SGD", "learningRate": 0.1, "biasLearningRate": 0.1, "l1": 0, "l2": 0, "dropOut": 0}
    return {"confs": [{"layer": {"output": dense | fields}, "useRegularization": True, **dict(conf)}]}


def summed_gradient(params):
    return np.c_[X, np.ones(2)].T @ (2 * (X @ params[:2] + params[2] - Y[:, 0]))


def flat(run):
    return np.r_[run.params["layer0/weight"].ravel(), run.params["layer0/bias"]]


def test_state_blocks_cross_layers_and_end_where_the_updater_changes():
    config = chain(
        layer("DenseLayer", 2, 2), output(2, 1, biasUpdater=adam(0.5)), iterationCount=7, epochCount=2
    )
    run = dl4j.load(model_zip(config, np.arange(9.0), np.arange(18.0)))
    state = run.optimizer.state
    assert_array_equal(run.params["layer0/weight"], [[0, 2], [1, 3]])
    assert_array_equal(state["layer1/weight"]["m"], [[6], [7]])
    assert_array_equal(state["layer0/bias"]["v"], [12, 13])
    assert (state["layer1/bias"]["m"], state["layer1/bias"]["v"]) == (16, 17)
    assert (run.step, run.epoch, run.config.updater.learning_rate) == (7, 2, 0.01)
    assert run.optimizer.plan["layer1/bias"].updater.learning_rate == 0.5
    assert not dl4j.report(run).caveats


def test_an_old_file_needs_its_batch_size_only_to_train(tmp_path):
    run = reopened(dl4j.load(model_zip(old_network(l2=0.1), PARAMS)), tmp_path)
    assert_allclose(run.predict(X)[:, 0], X @ PARAMS[:2] + PARAMS[2])
    with pytest.raises(cs.ConfigError, match="batch_size"):
        run.train_batch(X, Y)
    assert_array_equal(flat(run), PARAMS)
    run.reconfigure(updater=cs.Sgd(0.1), regularization=[], rules=[])
    run.train_batch(X, Y)


@pytest.mark.parametrize(
    ("mode", "normalize"),
    [
        ("None", lambda g: g),
        ("ClipElementWiseAbsoluteValue", lambda g: g.clip(-1, 1)),
        ("RenormalizeL2PerLayer", lambda g: g / np.linalg.norm(g)),
    ],
)
def test_an_old_step_works_on_the_batch_sum(mode, normalize):
    config = old_network(updater="ADAGRAD", l1=0.02, l2=0.1, gradientNormalization=mode, biasLearningRate=0.3)
    run = dl4j.load(model_zip(config, PARAMS, np.full(3, 2.0)), batch_size=2)
    run.train_batch(X, Y)
    g = normalize(summed_gradient(PARAMS))
    penalty = (0.1 * PARAMS + 0.02 * np.sign(PARAMS)) * [1, 1, 0]
    assert_allclose(
        flat(run), PARAMS - ([0.1, 0.1, 0.3] * g / (np.sqrt(2 + g * g) + 1e-6) + penalty) / 2, 1e-12
    )


def test_old_rate_policies_compound(tmp_path):
    policy = {"learningRatePolicy": "Exponential", "lrPolicyDecayRate": 0.9}
    config = old_network(policy | {"learningRateByParam": {"W": 0.05, "b": 0.05}}) | {"iterationCount": 3}
    run, params, rate = dl4j.load(model_zip(config, PARAMS), batch_size=2), PARAMS, 0.05
    for step in range(3, 7):
        rate *= 0.9**step
        params = params - rate * summed_gradient(params) / 2
        run = reopened(run, tmp_path) if step == 5 else run
        run.train_batch(X, Y)
    assert_allclose(flat(run), params, 1e-12)


def test_caveats_are_told_once_when_training_starts(tmp_path):
    with warnings.catch_warnings(action="error"):
        run = dl4j.load(model_zip(chain(output(2, 1)), PARAMS))
        run.predict(X)
        run = reopened(run, tmp_path)
        with pytest.warns(cs.ConfserWarning, match="no updater state"):
            run.train_batch(X, Y)
        reopened(run, tmp_path).train_batch(X, Y)


@pytest.mark.parametrize(
    ("fields", "remedy"),
    [
        ({"lossFn": {"@class": "com.acme.Mine"}}, {"loss": cs.MSE()}),
        ({"iupdater": {"@class": "com.acme.Mine"}}, {"updater": cs.Adam()}),
        ({"iupdater": adam("NaN", learningRateSchedule={"@class": "com.acme.Mine"})}, {"updater": cs.Adam()}),
    ],
)
def test_an_unknown_class_in_training_blocks_only_training(fields, remedy, tmp_path):
    run = reopened(dl4j.load(model_zip(chain(output(2, 1, **fields)), PARAMS)), tmp_path)
    assert_allclose(run.predict(X)[:, 0], X @ PARAMS[:2] + PARAMS[2])
    with pytest.raises(cs.ConfigError, match=r"confs\[0\]\.layer.*com\.acme\.Mine"):
        run.train_batch(X, Y)
    run.reconfigure(**remedy)
    run.train_batch(X, Y)
    assert run.step == 1


def test_a_registered_schedule_is_used():
    dl4j.register("com.acme.Mine")(lambda java: cs.CosineSchedule(java["top"], 10))
    updater = adam("NaN", learningRateSchedule={"@class": "com.acme.Mine", "top": 0.3})
    run = dl4j.load(model_zip(chain(output(2, 1, iupdater=updater)), PARAMS))
    assert run.config.updater.learning_rate == cs.CosineSchedule(0.3, 10)


def test_a_users_class_is_not_taken_for_dl4js_of_the_same_name():
    with pytest.raises(cs.ConfigError, match=r"com\.acme\.OutputLayer"):
        dl4j.load(model_zip(chain(output(2, 1) | {"@class": "com.acme.OutputLayer"}), PARAMS))


@pytest.mark.parametrize("config", [chain(output(2, 1, twist=3)), chain(output(2, 1), twist=3)])
def test_an_unknown_key_is_refused_until_it_is_declared_harmless(config):
    with pytest.raises(cs.ConfigError, match=r"ignore_keys=\['twist'\]"):
        dl4j.load(model_zip(config, PARAMS))
    assert_array_equal(flat(dl4j.load(model_zip(config, PARAMS), ignore_keys=["twist"])), PARAMS)


def test_all_unknown_keys_are_listed_at_once():
    first = layer("DenseLayer", 2, 2, b=1, activationFn=java("ActivationTanH", c=1))
    file = model_zip(chain(first, output(2, 1, d=1, iupdater=adam(e=1)), a=1), np.arange(9.0))
    with pytest.raises(cs.ConfigError, match=r"'d' \(in confs\[1\]\.layer\)") as caught:
        dl4j.load(file, ignore_keys=["b"])
    keys = ast.literal_eval(re.search(r"ignore_keys=(\[.*\])", str(caught.value))[1])
    assert sorted(keys) == list("abcde")
    assert not dl4j.report(dl4j.load(file, ignore_keys=keys)).blockers


def test_an_unknown_key_of_an_updater_blocks_only_training():
    run = dl4j.load(model_zip(chain(output(2, 1, iupdater=adam(twist=1))), PARAMS))
    assert_array_equal(flat(run), PARAMS)
    with pytest.raises(cs.ConfigError, match=r"ignore_keys=\['twist'\]"):
        run.train_batch(np.ones((1, 2)), np.ones((1, 1)))


@pytest.mark.parametrize("refused", [java("MaskLayer"), java("OddLayer", nin=2), output(2, 1, twist=1)])
def test_a_refused_layer_points_to_read_weights(refused):
    file = model_zip(chain(layer("DenseLayer", 2, 2), refused), np.arange(9.0 if "nin" in refused else 6))
    with pytest.raises(cs.ConfigError, match=r"dl4j\.read_weights"):
        dl4j.load(file)
    assert dl4j.read_weights(file)["layer0/bias"].tolist() == [4, 5]


def test_read_weights_gives_no_layer_the_values_of_an_unknown_vertex():
    config = graph(
        ["in"],
        attention=(java("AttentionVertex"), "in"),
        dense=(layer("DenseLayer", 1, 1), "attention"),
        odd=(java("OddLayer"), "dense"),
        out=(output(1, 1), "odd"),
    )
    config["vertices"]["out"]["twist"] = 1
    weights = dl4j.read_weights(model_zip(config, np.arange(9.0)))
    assert {name: array.ravel().tolist() for name, array in weights.items()} == {
        "attention/flat": [0, 1, 2, 3, 4, 5, 6],
        "out/weight": [7],
        "out/bias": [8],
    }


def test_ambiguous_1d_weights_need_the_release():
    window = {"kernelSize": [2, 1], "stride": [1, 1], "padding": [0, 0], "hasBias": False}
    config = chain(layer("Convolution1DLayer", 3, 4, rnnDataFormat="NCW", **window))
    file = model_zip(config, np.arange(24.0)[None])
    with pytest.raises(cs.ConfigError, match="conv1d_release"):
        dl4j.load(file)
    for release, weight in (
        ("beta7", np.arange(24).reshape(4, 3, 2)),
        ("M1", np.arange(24).reshape(2, 3, 4).T),
    ):
        assert_array_equal(dl4j.load(file, conv1d_release=release).params["layer0/weight"], weight)


def test_a_deconvolution_spreads_each_pixel_over_its_kernel():
    window = {"kernelSize": [2, 2], "stride": [2, 2], "padding": [0, 0], "hasBias": False}
    run = dl4j.load(model_zip(chain(layer("Deconvolution2D", 2, 3, **window)), np.arange(24.0)))
    assert_allclose(run.predict(np.array([0.0, 1.0]).reshape(1, 2, 1, 1)).ravel(), np.arange(12, 24))


def test_a_variational_autoencoder_predicts_its_mean():
    sizes = {
        "encoderLayerSizes": [1],
        "decoderLayerSizes": [1],
        "pzxActivationFn": java("ActivationIdentity"),
    }
    vae = layer("VariationalAutoencoder", 2, 1, "ReLU", outputDistribution=java("GaussianOne"), **sizes)
    file = model_zip(chain(vae), np.arange(17.0))
    assert_allclose(dl4j.load(file).predict(X)[:, 0], (X[:, 1] + 2) * 3 + 4)
    assert_array_equal(dl4j.read_weights(file)["layer0/reconstruction/bias"], [13, 14, 15, 16])


def test_weights_are_readable_behind_a_layer_that_confser_lacks():
    file = model_zip(chain(layer("RBM", 1, 1), output(1, 1)), np.arange(5.0))
    with pytest.raises(cs.ConfigError, match=r"confs\[0\]\.layer.*RBM"):
        dl4j.load(file)
    assert {name: values.ravel().tolist() for name, values in dl4j.read_weights(file).items()} == {
        "layer0/weight": [0],
        "layer0/bias": [1],
        "layer0/visible_bias": [2],
        "layer1/weight": [3],
        "layer1/bias": [4],
    }


def test_inputs_that_are_only_merged_need_their_types():
    config = {
        "networkInputs": ["a", "b"],
        "networkOutputs": ["out"],
        "vertices": {
            "out": java("LayerVertex", layerConf={"layer": output(2, 1)}),
            "both": java("MergeVertex"),
        },
        "vertexInputs": {"out": ["both"], "both": ["a", "b"]},
    }
    with pytest.raises(cs.ConfigError, match="input_types"):
        dl4j.load(model_zip(config, PARAMS))
    run = dl4j.load(model_zip(config, PARAMS), input_types=dict.fromkeys("ab", cs.FeedForward(1)))
    assert_allclose(run.predict([X[:, :1], X[:, 1:]])[:, 0], X @ PARAMS[:2] + PARAMS[2])


def test_images_may_come_flat_or_shaped():
    sizes = {"numChannels": 1, "inputHeight": 1, "inputWidth": 2}
    pooling = java("SubsamplingLayer", poolingType="MAX", kernelSize=[1, 1], stride=[1, 1], padding=[0, 0])
    config = chain(
        pooling, output(2, 1), inputPreProcessors={"0": java("FeedForwardToCnnPreProcessor", **sizes)}
    )
    run = dl4j.load(model_zip(config, PARAMS))
    for images in (X, X.reshape(2, 1, 1, 2)):
        assert_allclose(run.predict(images)[:, 0], X @ PARAMS[:2] + PARAMS[2])


def test_half_precision_trains_from_the_saved_values():
    run = dl4j.load(model_zip(chain(output(2, 1)), PARAMS.astype(np.float16)))
    run.train_batch(X, Y)
    assert_allclose(flat(run), PARAMS - 0.01 * np.sign(summed_gradient(PARAMS)), 0, 1e-3)


def test_a_layer_frozen_with_backprop_has_state_but_never_moves():
    frozen = java("FrozenLayerWithBackprop", underlying=layer("DenseLayer", 2, 2))
    run = dl4j.load(model_zip(chain(frozen, output(2, 1)), np.arange(9.0), np.arange(18.0)))
    assert_array_equal(run.optimizer.state["layer1/weight"]["v"], [[15], [16]])
    run.train_batch(X, Y)
    assert_array_equal(run.params["layer0/bias"], [4, 5])
    assert run.params["layer1/bias"] != 8


def test_state_that_dl4j_mixed_up_is_not_taken():
    window = {"kernelSize": [2, 1], "stride": [1, 1], "padding": [0, 0], "depthMultiplier": 1}
    config = chain(layer("DepthwiseConvolution2D", 1, 1, biasUpdater=adam(0.5), **window))
    run = dl4j.load(model_zip(config, np.ones(3), np.ones(6)))
    assert not any(slot.any() for slots in run.optimizer.state.values() for slot in slots.values())
    assert "starts afresh" in str(dl4j.report(run))


def test_a_graphs_parameters_follow_the_order_of_javas_hash_set():
    # The input's successors have the numbers 15 and 16, which a set with 16 buckets lists as 16, 15.
    names = [f"scale{index}" for index in range(14)]
    vertices = dict.fromkeys(names, java("ScaleVertex", scaleFactor=1))
    vertices |= {name: java("LayerVertex", layerConf={"layer": output(2, 1)}) for name in "ab"}
    sources = {name: [source] for name, source in zip(names, ["a", *names], strict=False)}
    config = {"networkInputs": ["x"], "networkOutputs": [names[-1], "b"], "vertices": vertices}
    config["vertexInputs"] = sources | {"a": ["x"], "b": ["x"]}
    run = dl4j.load(model_zip(config, np.arange(6.0)))
    assert (run.params["b/bias"], run.params["a/bias"]) == (2, 5)


def test_a_network_as_keras_lays_it_out():
    window = {"kernelSize": [1, 1], "stride": [1, 1], "padding": [0, 0], "hasBias": False}
    steps = {
        "0": java("ReshapePreprocessor", inputShape=[2], targetShape=[2, 1], format=None),
        "2": java("KerasFlattenRnnPreprocessor", depth=1, tsLength=2),
    }
    config = chain(
        layer("Convolution1DLayer", 1, 1, rnnDataFormat="NWC", **window),
        java("TimeDistributed", underlying=layer("DenseLayer", 1, 1), rnnDataFormat="NWC"),
        output(2, 1),
        inputPreProcessors=steps,
    )
    run = dl4j.load(model_zip(config, np.r_[2, 3, 1, PARAMS]))
    assert_allclose(run.predict(X)[:, 0], (6 * X + 1) @ PARAMS[:2] + PARAMS[2])


@pytest.mark.parametrize(
    ("fields", "noise"),
    [
        (java("Dropout", p=0.75), cs.Dropout(0.25)),
        (java("SpatialDropout", p=0.75), cs.Dropout(0.25, whole_channels=True)),
        (java("AlphaDropout", p="NaN", pschedule=java("FixedSchedule", value=0.75)), cs.AlphaDropout(0.25)),
        (java("GaussianDropout", rate=0.25), cs.GaussianDropout(0.25)),
        (java("GaussianNoise", stddev=2), cs.GaussianNoise(2)),
    ],
)
def test_dropout_acts_on_the_layers_input(fields, noise):
    config = dl4j.read_config(model_zip(chain(output(2, 1, idropout=fields)), PARAMS))
    assert config.model.layers[0] == cs.replace(noise, name="layer0/dropout")


def test_an_old_batch_norm_has_epsilon_in_its_variance():
    config = chain(layer("BatchNormalization", 1, 1, eps=0.5, decay=0.9), output(1, 1))
    for mode, variance in (("JAVACPP", 4), ("LONG_SHAPE", 4.5)):
        run = dl4j.load(model_zip(config, np.array([3.0, 1, 2, 4, 1, 0]), mode=mode))
        assert_allclose(run.predict(X[:, :1]), 3 * (X[:, :1] - 2) / np.sqrt(variance) + 1)


@pytest.mark.parametrize(("conf", "drops"), [({}, True), ({"dataType": "FLOAT"}, False)])
def test_pooling_ignores_dropout_from_beta4(conf, drops):
    window = {"kernelSize": [1, 1], "stride": [1, 1], "padding": [0, 0], "poolingType": "MAX"}
    config = chain(java("SubsamplingLayer", idropout=java("Dropout", p=0.5), **window), output(2, 1))
    config["confs"][0] |= conf
    run = dl4j.load(model_zip(config, PARAMS), input_types={"input": cs.Convolutional(2, 1, 1)})
    images = X.reshape(2, 2, 1, 1)
    unperturbed = run.evaluate(images, Y)["loss"]
    assert (run.train_batch(images, Y) != pytest.approx(unperturbed)) == drops


def test_prelu_slopes_lie_in_column_major_order():
    prelu = layer("PReLULayer", 0, 0, "Sigmoid", inputShape=[2, 3, 1], sharedAxes=[3])
    run = dl4j.load(model_zip(chain(prelu), np.arange(6.0)), input_types={"input": cs.Convolutional(2)})
    x = np.broadcast_to([-1.0, 7.0], (1, 2, 3, 2))
    assert_array_equal(run.predict(x)[0], [[[0, 7], [-2, 7], [-4, 7]], [[-1, 7], [-3, 7], [-5, 7]]])


def test_element_wise_multiplication_has_its_weights_and_then_its_bias():
    config = chain(layer("ElementWiseMultiplicationLayer", 2, 2, "TanH"), output(2, 1))
    run = dl4j.load(model_zip(config, np.r_[2, 3, 0.5, -1, PARAMS], np.arange(14.0)))
    assert_allclose(run.predict(X)[:, 0], np.tanh(X * [2, 3] + [0.5, -1]) @ PARAMS[:2] + PARAMS[2])
    assert_array_equal(run.optimizer.state["layer0/gain"]["v"], [7, 8])


def test_a_locked_gamma_that_dl4j_may_skip_is_reported():
    norm = layer("BatchNormalization", 2, 2, decay=0.9, lockGammaBeta=True, gamma=2, beta=0)
    with pytest.warns(cs.ConfserWarning, match="locked gamma"):
        dl4j.load(model_zip(chain(norm), np.ones(4)))


def test_each_direction_may_give_its_own_last_step():
    one_way = java("LastTimeStep", underlying=layer("SimpleRnn", 1, 1))
    config = chain(java("Bidirectional", fwd=one_way, bwd=one_way, mode="CONCAT"))
    run = dl4j.load(model_zip(config, np.array([1.0, 10, 0] * 2)))
    assert_array_equal(run.predict(np.array([[[1.0, 2, 3]]])), [[123, 321]])
