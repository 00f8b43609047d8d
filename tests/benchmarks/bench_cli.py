"""Times each subcommand as a user meets it: in a new process, on a small and on a large input.

It also measures the memory that rewriting and comparing a checkpoint take, as Linux counts it.

`--tiny` only checks that it runs, and `--streaming` runs only that last part. The full size needs 4 GB of
memory and 7 GB of disk.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import confser as cs
from confser.checkpoint import ShardedViews, SliceTable
from tests.benchmarks.harness import race, report
from tests.checkpoint.test_ranks import on_threads

TINY = "--tiny" in sys.argv
ROUNDS = 1 if TINY else 3
HELP_SECONDS = 0.3
EXTRA_MEGABYTES = 64
STREAMED_BYTES = 1 << 20 if TINY else 1_500_000_000
# A process that held the array would fail, even if it only mapped it.
ADDRESS_SPACE_BYTES = 750_000_000
MEASURED = f"""
import atexit, re, resource, sys
resource.setrlimit(resource.RLIMIT_AS, ({ADDRESS_SPACE_BYTES},) * 2)
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
from confser.cli import main
main(sys.argv[1:])
"""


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


@cs.register("bench.Old")
class Old(cs.Config):
    """The module "renamed" knows its new tag."""


RENAMED = 'import confser as cs\n@cs.register("bench.New", aliases=["bench.Old"])\nclass New(cs.Config): pass'


def subcommands(name, features, layers, rows):
    cs.save(f"{name}.old", {"run": write_run(name, features, layers, rows), "config": Old()})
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


def write_whole(path, size, value):
    cs.save(path, {"weights": np.full((4, size // 16), value, np.float32), "config": Old()})


def write_sharded(path, size, value):
    """One buffer, of which each of two ranks holds half."""
    half = size // 8
    table = SliceTable(("w",), (None,), ("float32",), (0,), ((2 * half,),), ("C",))

    def save(ranks):
        views = ShardedViews(table, ranks)
        own = {"float32": [(ranks.rank * half, (ranks.rank + 1) * half)]}
        views.hold(own, own)
        views.part("float32", *own["float32"][0])[...] = value
        cs.save(path, {"weights": views, "config": Old()}, ranks=ranks)

    on_threads(2, save)


def measured(line, status):
    """The seconds and the peak megabytes of one command."""
    start = time.perf_counter()
    # BLAS reserves address space for each core.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"}
    done = subprocess.run(
        [sys.executable, "-c", MEASURED, *line.split()], capture_output=True, text=True, env=environment
    )
    if done.returncode != status or "error" in done.stderr:
        raise RuntimeError(f"{line}: {done.stderr}")
    return time.perf_counter() - start, int(done.stdout.split()[-1]) * 1024 / 1e6


def streamed(write, size):
    with tempfile.TemporaryDirectory(dir=".") as folder:
        write(f"{folder}/a.h5", size, 1)
        write(f"{folder}/b.h5", size, 2)
        results = {
            "diff, all equal": measured(f"diff {folder}/a.h5 {folder}/a.h5", 0),
            "diff, all different": measured(f"diff {folder}/a.h5 {folder}/b.h5", 1),
        }
        for suffix in (".h5", ".safetensors", ".npz"):
            results[f"convert to {suffix}"] = measured(f"convert {folder}/a.h5 {folder}/out{suffix}", 0)
            Path(f"{folder}/out{suffix}").unlink()
        return results | {"migrate": measured(f"migrate {folder}/a.h5 --import renamed", 0)}


def streaming():
    """Extra memory is the peak beyond that of the same command on an array of 1 kB."""
    for kind, write in {"one file": write_whole, "two shards": write_sharded}.items():
        least = streamed(write, 1024)
        for work, (seconds, peak) in streamed(write, STREAMED_BYTES).items():
            extra = peak - least[work][1]
            verdict = f"{EXTRA_MEGABYTES} MB, {'met' if extra <= EXTRA_MEGABYTES else 'missed'}"
            work = f"{work}, an array of {STREAMED_BYTES / 1e9:.2g} GB in {kind}"
            print(f"| {work} | {seconds:.3g} s | {extra:.0f} MB extra | {verdict} |", flush=True)


def pytorch():
    import torch

    model = torch.nn.Linear(3, 3)
    cs.save("torch.h5", {"model": model, "optimizer": torch.optim.AdamW(model.parameters())})
    for command in "inspect", "verify":
        times = {"confser": partial(confser, f"{command} torch.h5")}
        times |= {peer: partial(python, "-c", peer) for peer in ("import numpy", "import numpy, marshmallow")}
        report(f"{command}, a small PyTorch checkpoint", race(times, 3 * ROUNDS), {"import numpy": 0.4})


def starting():
    seconds = timed("--help", partial(confser, "--help"), "import click")
    print(f"--help in under {HELP_SECONDS} s: {'met' if seconds < HELP_SECONDS else 'missed'}")
    for line in ("schema Updater", "schema", "schema --list"):
        timed(line, partial(confser, line))


def main():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("renamed.py").write_text(RENAMED)
        if sys.platform == "linux":
            streaming()
        if "--streaming" in sys.argv:
            return
        starting()
        pytorch()
        subcommands("small", features=16, layers=1, rows=256)
        if not TINY:
            subcommands("large", features=1024, layers=24, rows=4096)
        write_run("huge", features=8 if TINY else 2048, layers=60, rows=2)
        timed(f"inspect, {Path('huge.h5').stat().st_size / 1e9:.2g} GB", partial(confser, "inspect huge.h5"))


if __name__ == "__main__":
    main()
