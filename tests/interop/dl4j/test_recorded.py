"""Predictions and next steps that thirteen releases of DL4J gave for small trained networks."""

import csv
import os
from pathlib import Path

import numpy as np
import pytest

import confser as cs
from confser.interop import dl4j

pytestmark = pytest.mark.filterwarnings("ignore:this run will not train exactly")

RECORDED = Path(os.environ.get("CONFSER_DL4J_CORPUS", ""), "recorded")
CASES = sorted(f"{path.parent.name}/{path.stem}" for path in RECORDED.glob("*/*.npz"))


def arrays(recording, prefix, count):
    found = [recording.get(f"{prefix}_{index}") for index in range(count)]
    return found[0] if count == 1 else found


def error(got, want):
    assert np.shape(got) == want.shape
    return np.abs(got - want).max() / max(1, np.abs(want).max())


def prediction_error(run, recording, key):
    got = run.predict(arrays(recording, "features_0", len(run.network.input_names)))
    outputs = got if isinstance(got, list) else [got]
    return max(error(output, recording[f"{key}_{index}"]) for index, output in enumerate(outputs))


def errors(corpus, case, between_steps=lambda run: run):
    """The run's errors against the recording, and its scores."""
    folder, name = case.split("/")
    recording = dict(np.load(corpus / "recorded" / f"{case}.npz"))
    models = corpus / "wild" if folder == "wild" else corpus / "recorded" / folder
    (path,) = [path for path in models.glob(f"{name}.*") if path.suffix != ".npz"]
    run = dl4j.load(path, batch_size=len(recording["features_0_0"]))
    found, scores = {"prediction": prediction_error(run, recording, "prediction")}, []
    inputs, outputs = len(run.network.input_names), len(run.network.output_names)
    kinds = (("features", inputs), ("labels", outputs), ("features_mask", inputs), ("labels_mask", outputs))
    for step in range(len(recording.get("scores", ()))):
        run = between_steps(run)
        scores.append(run.train_batch(*(arrays(recording, f"{kind}_{step}", count) for kind, count in kinds)))
    if scores:
        found["scores"] = error(scores, recording["scores"])
        found["final"] = prediction_error(run, recording, "final_prediction")
    return found, scores, run


def test_every_recording_is_found(corpus):
    assert len(CASES) == 190


@pytest.mark.parametrize("case", CASES)
def test_it_carries_on_as_the_jvm_did(corpus, case, tmp_path):
    with open(corpus / "recorded" / "exceptions.tsv") as table:
        check = {row["case"]: row["check"] for row in csv.DictReader(table, delimiter="\t")}.get(case)
    found, scores, run = errors(corpus, case)
    tolerance = 3e-8 if run.config.dtype == np.float64 else 1e-4
    assert found["prediction"] <= tolerance
    if check is not None:
        assert dl4j.report(run).caveats
    if check != "prediction":
        assert max(found.values()) <= float(check or tolerance)

    def reopened(run):
        run.save(tmp_path / "run.h5")
        return cs.Trainer.load(tmp_path / "run.h5")

    assert errors(corpus, case, reopened)[:2] == (found, scores)
