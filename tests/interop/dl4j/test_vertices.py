"""Graphs of kinds that the recordings lack."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import confser as cs
from confser.interop import dl4j
from tests.interop.dl4j.building import graph, java, layer, model_zip, output

pytestmark = pytest.mark.filterwarnings("ignore:this run will not train exactly")

A, B = np.random.default_rng(0).normal(size=(2, 3, 2))


def test_a_siamese_network(tmp_path):
    config = graph(
        "ab",
        both=(java("StackVertex"), "a", "b"),
        shared=(layer("DenseLayer", 2, 2), "both"),
        unit=(java("L2NormalizeVertex", dimension=None, eps=1e-8), "shared"),
        left=(java("UnstackVertex", stackSize=2, **{"from": 0}), "unit"),
        right=(java("UnstackVertex", stackSize=2, **{"from": 1}), "unit"),
        distance=(java("L2Vertex"), "left", "right"),
        out=(output(1, 1), "distance"),
    )
    run = dl4j.load(model_zip(config, np.array([1.0, 0, 0, 2, 0, 0, 3, 1])))
    left, right = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (A * [1, 2], B * [1, 2]))
    assert_allclose(run.predict([A, B])[:, 0], 3 * np.linalg.norm(left - right, axis=1) + 1)
    before = run.train_batch([A, B], np.zeros((3, 1)))
    run.save(tmp_path / "run.h5")
    assert cs.Trainer.load(tmp_path / "run.h5").train_batch([A, B], np.zeros((3, 1))) < before


def test_an_encoder_and_a_decoder():
    config = graph(
        ["source", "target"],
        back=(java("ReverseTimeSeriesVertex", maskArrayInputName="source"), "source"),
        encoder=(layer("SimpleRnn", 1, 1), "back"),
        thought=(java("LastTimeStepVertex", maskArrayInputName="source"), "encoder"),
        spread=(java("DuplicateToTimeSeriesVertex", inputName="target"), "thought"),
        joined=(java("MergeVertex"), "target", "spread"),
        out=(layer("RnnOutputLayer", 2, 1, lossFn=java("LossMSE")), "joined"),
    )
    run = dl4j.load(model_zip(config, np.array([1.0, 10, 0, 0.5, 1, 0])))
    source, target = np.array([[[1.0, 2, 3, 9]]]), np.array([[[0.0, 1]]])
    y = run.predict([source, target], features_mask=[np.array([[1, 1, 1, 0]]), None])
    assert_allclose(y, [[[321, 321.5]]])


def test_transfer_learning_wraps_vertices_that_have_nothing_to_freeze():
    config = graph(
        "x",
        base=(java("FrozenLayer", layer=layer("DenseLayer", 2, 2)), "x"),
        skip=(java("FrozenVertex", underlying=java("ElementWiseVertex", op="Add")), "base", "x"),
        out=(output(2, 1), "skip"),
    )
    run = dl4j.load(model_zip(config, np.array([1.0, 0, 0, 1, 0, 0, 1, 1, 0])))
    assert_allclose(run.predict(A)[:, 0], 2 * A.sum(axis=1))
