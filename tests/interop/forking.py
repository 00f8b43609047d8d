"""Real processes that start at once: they are forked from a server that has imported the libraries."""

import multiprocessing
import os
import pickle
import signal
import socket
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import wait
from pathlib import Path

from tests.forkserver import preloading

TIMEOUT = 300
KILLED = "killed"

_SCRIPTS = [
    "tests.interop.lightning.lightning_runs",
    "tests.interop.transformers.transformers_runs",
    "tests.interop.torch.data.test_prepared",
    "tests.interop.hooked_runs",
]
# Each run would import these, where they are installed.
_LAZY = ["gcsfs", "s3fs", "omegaconf", "h5py", "torchdata.stateful_dataloader"]
_context = preloading(*_SCRIPTS, *_LAZY)


def die():
    os.killpg(0, signal.SIGKILL)


def on_ranks(count, function, /, *args, **options):
    """What each rank returns or raises, or KILLED. A rank that is killed takes the others with it."""
    with socket.socket() as free, tempfile.TemporaryDirectory() as results:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
        free.close()
        paths = [Path(results, str(rank)) for rank in range(count)]
        jobs = [
            _context.Process(target=_run, args=(rank, count, port, paths[rank], function, args, options))
            for rank in range(count)
        ]
        for job in jobs:
            job.start()
        deadline = time.monotonic() + TIMEOUT
        while (alive := [job for job in jobs if job.is_alive()]) and time.monotonic() < deadline:
            if any(job.exitcode for job in jobs):
                break
            wait([job.sentinel for job in alive], 1)
        is_killed = any(job.exitcode == -signal.SIGKILL for job in jobs)
        for job in alive:
            job.kill()
            job.join()
        if is_killed:
            return [KILLED] * count
        outcomes = [pickle.loads(path.read_bytes()) for path in paths if path.exists()]
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        assert len(outcomes) == count, [job.exitcode for job in jobs]
        return outcomes


def alone(function, *args, **options):
    return on_ranks(1, function, *args, **options)[0]


def _run(rank, count, port, path, function, args, options):
    import torch

    os.setpgid(0, 0)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    if count > 1:
        variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        os.environ.update({name: str(value) for name, value in variables.items()}, GROUP_RANK="0")
        os.environ.update(TORCHELASTIC_RUN_ID="test", OMP_NUM_THREADS="1")
    status = 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            outcome = function(*args, **options)
        except SystemExit as stop:
            outcome = {"exit": stop.code}
        except Exception as error:
            traceback.print_exc(limit=-7)
            outcome, status = error, 1
    if isinstance(outcome, dict):
        outcome["warnings"] = [
            str(each.message) for each in caught if each.category.__name__ == "ConfserWarning"
        ]
    path.write_bytes(pickle.dumps(outcome))
    if count > 1 and not status and torch.distributed.is_initialized():
        torch.distributed.barrier()
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(status)
