"""Commands on a folder in which a job saves and deletes."""

import numpy as np
import pytest

import confser as cs
from tests.cli.helpers import damage


@pytest.mark.parametrize(
    "line",
    [
        "verify live",
        "inspect live",
        "diff live last.h5",
        "convert live out.h5",
        "convert live out.npz",
        "convert live out.json",
        "predict live x.npy",
    ],
)
def test_a_file_may_go_once_it_is_found(confser, monkeypatch, line):
    net = cs.Sequential([cs.Dense(2)], input=cs.FeedForward(3))
    trainer, job = cs.Trainer(net, cs.TrainingConfig(cs.CrossEntropy())), cs.Checkpoints("live", cs.Latest(1))
    job.save(1, trainer)
    trainer.save("last.h5")
    np.save("x.npy", np.ones((2, 3), np.float32))
    files, read_latest = cs.Checkpoints.files, cs.Checkpoints.read_latest

    def after_a_save(found):
        if job.steps() == [1]:
            job.save(2, trainer)
        return found

    monkeypatch.setattr(cs.Checkpoints, "files", lambda store: after_a_save(files(store)))
    monkeypatch.setattr(
        cs.Checkpoints,
        "read_latest",
        lambda store, read: read_latest(store, lambda path: read(after_a_save(path))),
    )
    assert confser(line).status == 0
    assert job.steps() == [2]


def test_a_checkpoint_that_was_set_aside_is_verified_and_listed(confser):
    store = cs.Checkpoints("live")
    store.save(1, {"w": np.full(4, 7.0)}, metrics={"loss": 1})
    store.save(1, {"w": np.zeros(4)})
    best = store.best("loss")
    report = confser("inspect live --json").json
    assert [each["metrics"] for each in report["checkpoints"]] == [{"loss": 1}, {}]
    assert report["path"].endswith(store.path(1).name)

    damage(best, np.full(4, 7.0).tobytes())
    outcome = confser("verify live --json")
    assert outcome.status == 1
    assert [each["arrays"] for each in outcome.json["files"]] == [["w"], []]
