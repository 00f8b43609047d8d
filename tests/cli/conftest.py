import json
import sys
from typing import NamedTuple

import numpy as np
import pytest

import confser as cs
from confser.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def confser(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder, with each word of `line` and each of `more` as an argument."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line, *more):
        with pytest.raises(SystemExit) as stop:
            main([*line.split(), *map(str, more)])
        outcome = Outcome(stop.value.code or 0, *capsys.readouterr())
        assert "CONFSER_TRACEBACK" not in outcome.err
        return outcome

    return run


@pytest.fixture
def data(tmp_path):
    """Also in data.npz."""
    x = np.random.default_rng(0).normal(3, 2, (40, 4))
    y = (x[:, 0] > x[:, 1]).astype(int)
    np.savez(tmp_path / "data.npz", x=x, y=y)
    return x, y


@pytest.fixture
def config(tmp_path):
    """Also in run.json."""
    head = cs.Dense(2, name="head", training=cs.LayerTraining(updater=cs.Nesterovs(0.1)))
    model = cs.Sequential([cs.Dense(8, cs.ReLU()), cs.Dropout(0.2), head], input=cs.FeedForward(4))
    training = cs.TrainingConfig(
        cs.CrossEntropy(),
        cs.Adam(0.01),
        batch_size=16,
        regularization=[cs.L2(0.01)],
        rules=[cs.Rule(cs.Role("bias"), regularization=[])],
        normalizer=cs.Standardize(),
        evaluators=[cs.Accuracy()],
    )
    config = cs.TrainerConfig(model, training)
    (tmp_path / "run.json").write_text(cs.to_json(config))
    return config


@pytest.fixture
def trained(tmp_path, config, data):
    """Also in run.h5, and in the folder runs."""
    run = cs.Trainer(config.model, config.training)
    run.fit(*data, epochs=2, validation=data, checkpoints=tmp_path / "runs").save(tmp_path / "run.h5")
    return run
