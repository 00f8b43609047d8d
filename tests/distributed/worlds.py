"""Runs a function on real gloo ranks, forked from a server that has imported torch."""

import multiprocessing.connection
import os
import pickle
import socket
import sys
import tempfile
import traceback
import warnings
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from confser.checkpoint.write import background
from tests.forkserver import preloading

TIMEOUT = 180
PRELOADED = ["torch._dynamo", "torch.distributed.checkpoint.state_dict", "torch.distributed.optim"]
PRELOADED += ["torch.distributed.fsdp", "torch.distributed.tensor.parallel", "pytest", "h5py"]
CONTEXT = preloading(*PRELOADED, "confser.interop.torch", __name__)


def _rank(rank, size, port, folder, function, arguments):
    os.environ.update(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo", MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)
    background._waits_for_threads = lambda: True  # As under torchrun.
    warnings.filterwarnings("error", module="confser")
    timeout = timedelta(seconds=TIMEOUT)
    # Rank 0 hosts the store, so that it dies with that rank.
    hosting = {"is_master": True, "wait_for_workers": False} if rank == 0 else {}
    if rank == 0:
        hosting["master_listen_fd"] = port[1].detach()
    store = dist.TCPStore("127.0.0.1", port[0], timeout=timeout, **hosting)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    try:
        result = function(*arguments)
        Path(folder, str(rank)).write_bytes(pickle.dumps(result))
        dist.barrier()
    except BaseException:
        Path(folder, f"error-{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)


@contextmanager
def running(size, function, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            ports = [(listener.getsockname()[1], None if rank else listener) for rank in range(size)]
            processes = [
                CONTEXT.Process(target=_rank, args=(rank, size, ports[rank], folder, function, arguments))
                for rank in range(size)
            ]
            for process in processes:
                process.start()
        try:
            yield processes, Path(folder)
        finally:
            for process in processes:
                process.kill()
                process.join()


def world(size, function, *arguments):
    """Every rank's result."""
    with running(size, function, *arguments) as (processes, folder):
        waiting = processes
        while waiting and not any(process.exitcode for process in processes):
            assert multiprocessing.connection.wait([each.sentinel for each in waiting], TIMEOUT), "ranks hang"
            waiting = [process for process in waiting if process.is_alive()]
        errors = sorted(folder.glob("error-*"), key=lambda path: path.stat().st_mtime_ns)
        assert not errors, errors[0].read_text()
        return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(size)]
