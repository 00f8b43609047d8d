"""Times each subcommand as a user meets it: in a new process, on a small and on a large input.

`--tiny` only checks that it runs. The full size needs 4 GB of memory and 7 GB of disk.
"""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import confser as cs
from tests.benchmarks.harness import race, report

TINY = "--tiny" in sys.argv
ROUNDS = 1 if TINY else 3
HELP_SECONDS = 0.3


def python(*arguments):
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def confser(line):
    python("-m", "confser", *line.split())


def timed(work, function, peer="import numpy"):
    """Beside a Python process that runs `peer`, which by default is the least that any such tool does."""
    times = race({"confser": function, peer: partial(python, "-c", peer)}, ROUNDS)
    report(work, times)
    return times["confser"]


def write_run(name, features, layers, rows):
    model = cs.Sequential([*[cs.Dense(features, cs.ReLU())] * layers, cs.Dense(2)], cs.FeedForward(features))
    config = cs.TrainerConfig(model, cs.TrainingConfig(cs.CrossEntropy(), batch_size=128))
    x = np.random.default_rng(0).standard_normal((rows, features), np.float32)
    np.savez(f"{name}.npz", x=x, y=(x[:, 0] > 0).astype(int))
    Path(f"{name}.json").write_text(cs.to_json(config))
    run = cs.Trainer(model, config.training)
    run.save(f"{name}.h5")
    return run


def write_old_files(name, run):
    """A checkpoint with a former tag, and the module that knows its new one."""

    @cs.register("bench.Old")
    class Old(cs.Config):
        pass

    cs.save(f"{name}.old", {"run": run, "config": Old()})
    Path("renamed.py").write_text(
        'import confser as cs\n@cs.register("bench.New", aliases=["bench.Old"])\nclass New(cs.Config): pass'
    )


def subcommands(name, features, layers, rows):
    write_old_files(name, write_run(name, features, layers, rows))
    size = f"{Path(f'{name}.h5').stat().st_size / 1e6:.3g} MB"

    def train():
        shutil.rmtree("out", ignore_errors=True)
        confser(f"train {name}.json {name}.npz --out out --epochs 1")

    def migrate():
        Path("old.h5.bak").unlink(missing_ok=True)
        shutil.copyfile(f"{name}.old", "old.h5")
        confser("migrate old.h5 --import renamed")

    timed(f"train, an epoch of {rows:,} rows, {size}", train)
    timed(f"migrate, with a copy to start from, {size}", migrate)
    for line in (
        f"inspect {name}.h5",
        f"verify {name}.h5",
        f"diff {name}.h5 {name}.h5",
        f"migrate {name}.h5 --check",
        f"convert {name}.h5 weights.safetensors --force",
        f"convert {name}.json config.msgpack --force",
        f"predict {name}.h5 {name}.npz -o y.npy --force",
    ):
        timed(f"{line}, {size}", partial(confser, line))


def main():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        seconds = timed("--help", partial(confser, "--help"), "import typer")
        print(f"--help in under {HELP_SECONDS} s: {'met' if seconds < HELP_SECONDS else 'missed'}")
        for line in ("schema Updater", "schema", "schema --list"):
            timed(line, partial(confser, line))
        subcommands("small", features=16, layers=1, rows=256)
        if not TINY:
            subcommands("large", features=1024, layers=24, rows=4096)
        write_run("huge", features=8 if TINY else 2048, layers=60, rows=2)
        timed(f"inspect, {Path('huge.h5').stat().st_size / 1e9:.2g} GB", partial(confser, "inspect huge.h5"))


if __name__ == "__main__":
    main()
