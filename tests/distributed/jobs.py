"""What the ranks run: `python -m tests.distributed.jobs FUNCTION FOLDER [ARGUMENTS]`."""

import itertools
import os
import signal
import sys
import tracemalloc
import warnings
from pathlib import Path

import numpy as np

import confser as cs
from confser.checkpoint import load_sharded
from tests.training import cases


def mixed():
    """Five parts, of which the last batch has three; half precision under constraints and penalties."""
    half = cs.LayerTraining(
        dtype="float16", rules=[cs.Rule(cs.Role("weight"), constraints=[cs.MaxNorm(0.5)])]
    )
    layers = [
        cs.Dense(7, cs.Tanh(), training=cs.LayerTraining(updater=cs.Frozen())),
        cs.Dense(9, cs.Tanh(), training=half),
        cs.BatchNorm(),
        cs.Dense(5, cs.Tanh(), training=cs.LayerTraining(updater=cs.Sgd(0.1))),
        cs.Dense(3),
    ]
    _, config, data = cases.dense(
        devices=cs.cpus(5),
        batch_size=41,
        regularization=[cs.L1(0.01), cs.L2(0.1)],
        gradient_normalization=cs.ClipGlobalNorm(0.05),
    )
    return cs.Sequential(layers, input=cs.FeedForward(6)), config, data


def autoencoder():
    _, config, data = cases.dense(devices=cs.cpus(3))
    return cs.Sequential([cs.AutoEncoder(4), cs.Dense(3)], input=cs.FeedForward(6)), config, data


def plain(**changes):
    return cases.dense(devices=cs.cpus(4), **changes)


CASES = {
    "one_device": cases.dense,
    "stateless": lambda: plain(updater=cs.Sgd(0.1)),
    "by_layer": lambda: plain(gradient_normalization=cs.ClipNorm(0.1), updater=cs.AdaGrad(0.1)),
    "stopping": lambda: plain(listeners=[cs.EarlyStopping(patience=1, min_delta=9)]),
    "convolutional": cases.convolutional,
    "recurrent": cases.recurrent,
    "graph": cases.graph,
    "mixed": mixed,
    "autoencoder": autoencoder,
}


def first_leg(name, executor=None):
    model, config, data = CASES[name]()
    run = cs.Trainer(model, config, executor=executor)
    if name == "autoencoder":
        run.pretrain(data["x"], epochs=1)
    return run.fit(**data, until_step=3)


def second_leg(name, run):
    data = CASES[name]()[2]
    run.fit(**data, until_step=5)
    if name in ("mixed", "by_layer"):
        run.reconfigure(rules=[cs.Rule(cs.Role("bias"), regularization=[])])
        run.cast("float64" if name == "mixed" else "float16")
        run.train_batch(data["x"][:3], data["y"][:3])
    return run.fit(**data, until_step=8)


def third_leg(name, run):
    return run.fit(**CASES[name]()[2], until_step=14)


def begin(folder):
    for name in CASES:
        first_leg(name, cs.Mpi()).save(folder / f"{name}-1.h5")


def go_on(folder):
    for name in CASES:
        run = second_leg(name, cs.Trainer.load(folder / f"{name}-1.h5", executor=cs.Mpi()))
        run.save(folder / f"{name}-2.h5")
        assert cs.differences(run, cs.load(folder / f"{name}-2.h5")) == []
        if name == "stopping":
            assert cs.differences(run.best().optimizer.state, run.optimizer.state) == []


def finish(folder):
    for name in CASES:
        run = cs.Trainer.load(folder / f"{name}-2.h5", executor=cs.Mpi())
        third_leg(name, run).save(folder / f"{name}-3.h5")


def memory(folder):
    """The share of the state that a rank holds, and that it ever has while it loads."""
    ranks = cs.Mpi()
    model = cs.Sequential([cs.Dense(2000), cs.Dense(2)], input=cs.FeedForward(4000))
    run = cs.Trainer(model, cs.TrainingConfig(cs.MSE()), executor=ranks)
    run.save(folder / "wide.h5")
    params = run.params.buffers["float32"].nbytes
    assert abs(sum(array.nbytes for array in run.optimizer.state_in_memory()) - 2 * params / ranks.size) <= 8
    tracemalloc.start()
    load_sharded(folder / "wide.h5", ranks, ["optimizer/state"])
    assert tracemalloc.get_traced_memory()[1] < params + 2 * params / ranks.size + (20 << 20)


class At(cs.Listener):
    """Does something on one rank at one step."""

    what: str
    rank: int
    step: int

    def on_batch(self, event, state):
        if (event.run.rank, event.run.step) == (self.rank, self.step):
            actions = {
                "raise": lambda: 1 / 0,
                "exit": sys.exit,
                "sigterm": lambda: os.kill(os.getpid(), signal.SIGTERM),
                "save": event.save,
                "stop": lambda: event.stop("asked"),
            }
            actions[self.what]()


def kept():
    return plain(listeners=[cs.History(), cs.Checkpointing(steps=4, keep=[cs.Latest(2)])])


def train(folder, until_step, what=None, step=0):
    """As a script that knows nothing of MPI would."""
    model, config, data = kept()
    listeners = [At(what, 1, int(step))] if what else []
    cs.Trainer(model, config).fit(**data, until_step=int(until_step), checkpoints=folder, listeners=listeners)


def killed(folder, rank, call):
    """Save step 4 again with other content, and die at one of the calls that change the disk."""
    run, calls = cs.Trainer.load(folder), itertools.count()

    def dying(function):
        def wrapper(*arguments, **options):
            if run.rank == int(rank) and next(calls) == int(call):
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return wrapper

    run.fit(**kept()[2], until_step=run.step + 1)
    for name in ("fsync", "replace", "unlink"):
        setattr(os, name, dying(getattr(os, name)))
    cs.Checkpoints(folder).save(4, run)


def expect(kind, text, function):
    try:
        function()
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no error about {text!r}")


def agreement(folder):
    """Errors that all ranks raise leave them in step, and wishes of one are everyone's."""
    rank, (model, config, data) = cs.Mpi().rank, kept()
    x, y = data["x"], data["y"]
    other = cs.Trainer(model, cs.replace(config, seed=rank))
    expect(cs.ConfigError, "config and parameters", lambda: other.fit(x, y, epochs=1))
    run = cs.Trainer(model, cs.replace(config, normalizer=None))
    expect(cs.ConfigError, "in their data", lambda: run.fit(x + rank, y, epochs=1))
    expect(cs.ConfigError, "in their data", lambda: run.train_batch(x + rank, y))
    expect(cs.DataError, "output", lambda: run.train_batch(x[:4], np.array([0, 7, 0, 0])))
    expect(cs.DivergenceError, "nan", lambda: run.train_batch(x * np.nan, y))
    expect(
        cs.ConfserError,
        "the same calls",
        lambda: run.save(folder / "a.h5") if rank else run.fit(x, y, epochs=1),
    )
    expect(cs.CheckpointError, "not a regular file", lambda: run.save(folder))
    assert run.step == 0

    run.fit(x, y, epochs=9, checkpoints=folder / "wishes", listeners=[At("save", 1, 2), At("stop", 1, 3)])
    assert (run.stop_reason, cs.Checkpoints(folder / "wishes").steps()) == ("asked", [2, 3])
    run.save(folder / f"own-{rank}.h5")
    assert not cs.read_index(folder / f"own-{rank}.h5").shards

    cs.save(folder / "tree.h5", {"run": run, "rng": np.random.default_rng(rank), "same": np.arange(3)})
    tree = {
        "run": cs.Trainer(model, run.config, executor=cs.Mpi()),
        "rng": np.random.default_rng(),
        "same": np.zeros(3, int),
    }
    cs.restore(folder / "tree.h5", tree)
    assert tree["rng"].random() == np.random.default_rng(rank).random()
    assert cs.differences(tree["run"], run) == []


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "only . of the|nothing will be saved")
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
