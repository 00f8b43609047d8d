"""Two MPI ranks against one, each on one thread, on a model whose time goes into matrix products."""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import confser as cs
from tests.benchmarks.harness import report
from tests.distributed.launching import finished, on_ranks, started

WIDTH, BATCH_SIZE, STEPS, ROUNDS = 512, 8192, 8, 3
ONE_THREAD = dict.fromkeys(["OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "CONFSER_THREADS"], "1")


def print_seconds_per_step(batch_size):
    layers = [*[cs.Dense(WIDTH, cs.ReLU())] * 4, cs.Dense(10)]
    config = cs.TrainingConfig(cs.CrossEntropy(), batch_size=batch_size, devices=cs.cpus(2), listeners=[])
    # One thread, since by default a lone process would compute its two parts on two.
    executor = cs.Mpi() if cs.Mpi().size > 1 else ThreadPoolExecutor(1)
    run = cs.Trainer(cs.Sequential(layers, input=cs.FeedForward(WIDTH)), config, executor=executor)
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((4 * batch_size, WIDTH), np.float32), rng.integers(0, 10, 4 * batch_size)
    times = []

    class Clock(cs.Listener):
        def on_batch(self, event, state):
            times.append(time.perf_counter())

    run.fit(x, y, until_step=STEPS + 2, listeners=[Clock()])
    if run.rank == 0:
        print(np.median(np.diff(times[1:])))


def seconds_per_step(ranks, batch_size):
    with started(on_ranks(ranks, "-m", __spec__.name, batch_size), **ONE_THREAD) as job:
        result = finished(job)
    assert result.returncode == 0, result.stderr
    return float(result.stdout)


def main(batch_size=BATCH_SIZE, rounds=ROUNDS):
    times = [[seconds_per_step(ranks, batch_size) for ranks in (2, 1)] for _ in range(rounds)]
    two, one = map(statistics.median, zip(*times, strict=True))
    work = f"A step on two MPI ranks: 4 dense layers of {WIDTH}, batch {batch_size}"
    report(work, {"confser": two, "one rank": one}, {"one rank": 1.6})


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print_seconds_per_step(int(sys.argv[1]))
    else:
        main()
