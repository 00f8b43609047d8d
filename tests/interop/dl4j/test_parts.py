"""Each updater, schedule, preprocessor, activation and loss, translated, against DL4J's own answers."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import confser as cs
from confser.interop.dl4j.java import Context, JavaObject


def translated(config):
    return JavaObject(config, "part", Context()).translated()


def recorded(corpus, part):
    lines = (corpus / "recorded" / "parts" / f"{part}.jsonl").read_text().splitlines()
    assert lines
    return [(JavaObject(case["config"], "", Context()).name, case) for case in map(json.loads, lines)]


def test_updaters(corpus):
    for name, case in recorded(corpus, "updaters"):
        view = np.empty(len(case["initial_view"]))
        updater = translated(case["config"]).instantiate(view)
        assert_allclose(view, case["initial_view"], 1e-11, 0, err_msg=name)
        for step, (gradient, update) in enumerate(zip(case["gradients"], case["updates"], strict=True)):
            values = np.array(gradient)
            updater.apply(values, step, step // 4)
            assert_allclose(values, update, 1e-11, 0, err_msg=name)
        assert_allclose(view, case["final_view"], 1e-11, 0, err_msg=name)


def test_schedules(corpus):
    for name, case in recorded(corpus, "schedules"):
        config, expected = case["config"], np.array(case["values"])
        if name == "RampSchedule":
            # DL4J leaves a ramp's settings out of its JSON.
            with pytest.raises(cs.ConfigError, match="without its settings"):
                translated(config)
            base = {"@class": "ExponentialSchedule", "scheduleType": "ITERATION", "initialValue": 0.2}
            config |= {"baseSchedule": base | {"gamma": 0.95}, "numIter": 7}
        if name == "PolySchedule":
            # DL4J adds k / maxIter to 1, where it should subtract it.
            share = np.arange(48) // (4 if config["scheduleType"] == "EPOCH" else 1) / config["maxIter"]
            expected *= ((1 - share) / (1 + share)) ** config["power"]
        schedule = translated(config)
        assert_allclose([schedule(step, step // 4) for step in range(48)], expected, 1e-12, 0, err_msg=name)


def test_activations(corpus):
    # DL4J rounds a constant of each of these to float32.
    rounded = (cs.HardSigmoid, cs.LeakyReLU, cs.RationalTanh, cs.GELU)
    for name, case in recorded(corpus, "activations"):
        activation, z = translated(case["config"]), np.array(case["input"])
        output, backprop = np.array(case["output"]), np.array(case["backprop"])
        a = activation.forward(z)
        if activation == cs.GELU("tanh"):
            # DL4J cubes the coefficient 0.044715 along with z.
            assert 0.01 < np.abs(a - output).max() < 0.04
            continue
        if isinstance(activation, cs.ELU):
            # DL4J's gradient leaves alpha out.
            backprop[z < 0] *= activation.alpha
        tolerance = 2e-7 if isinstance(activation, rounded) else 1e-12
        assert_allclose(a, output, 0, tolerance, err_msg=name)
        assert_allclose(
            activation.backward(z, a, np.array(case["epsilon"])), backprop, 0, tolerance, err_msg=name
        )


def test_losses(corpus):
    for name, case in recorded(corpus, "losses"):
        loss = cs.replace(translated(case["config"]), activation=translated(case["activation"]))
        output, labels, expected = np.array(case["input"]), np.array(case["labels"]), case["summed_loss"]
        if name == "LossKLD":
            # DL4J scores each label of 0 as one of 1e-5, although its gradient does not.
            zeros = (labels == 0) * np.array(case.get("mask", 1))
            expected -= (zeros * 1e-5 * np.log(1e-5 / loss.predict(output))).sum()
        value, gradient = loss.loss_and_gradient(output, labels, case.get("mask"))
        assert_allclose(value, expected, 1e-12, 1e-12, err_msg=name)
        assert_allclose(gradient, case["gradient"], 1e-12, 1e-12, err_msg=name)


def input_type(config):
    kind = config["@class"].rpartition("$InputType")[2]
    if kind == "FeedForward":
        return cs.FeedForward(config["size"])
    last = (config.get("format") or config["dataFormat"]).endswith("C")
    shape = [None if size == -1 else size for size in config["shape"]]
    return getattr(cs, kind)(*([shape[-1], *shape[:-1]] if last else shape), last)


def test_preprocessors(corpus):
    for name, case in recorded(corpus, "preprocessors"):
        preprocessor, x, size = translated(case["config"]), np.array(case["input"]), case["batch_size"]
        assert_array_equal(preprocessor.pre_process(x, size), case["output"], strict=True)
        back = preprocessor.backprop(np.array(case["epsilon"]), x.shape, size)
        assert_array_equal(back, case["backprop"], strict=True)
        if "mask" in case:
            mask, state = preprocessor.feed_forward_mask(np.array(case["mask"]), cs.MaskState.ACTIVE, size)
            assert_array_equal(mask, case["output_mask"], strict=True)
            assert state is cs.MaskState.ACTIVE
        expected = input_type(case["output_type"])
        if name == "FeedForwardToCnn3DPreProcessor" and case["config"]["ncdhw"]:
            # DL4J announces channels last here, although the data that it gives has them first.
            expected = cs.Convolutional3D(*np.shape(case["output"])[1:])
        assert preprocessor.output_type(input_type(case["input_type"])) == expected
