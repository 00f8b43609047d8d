import socket
import sys

import pytest

import confser as cs
from tests.distributed.launching import finished, started

torch = pytest.importorskip("torch")

from confser.interop.torch import GlobalRandomState
from tests.distributed.ddp import network

LAST = "step-00000012.h5"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    for leg in "begin", "resume":
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        with started(
            [*torchrun, "-m", "tests.distributed.ddp", folder, leg], GLOO_SOCKET_IFNAME=loopback
        ) as job:
            result = finished(job)
        assert result.returncode == 0, result.stderr
    return folder


def test_two_gloo_ranks_resume_exactly(folder):
    straight, resumed = folder / "straight" / LAST, folder / "resumed" / LAST
    cs.verify(resumed)
    assert cs.differences(cs.load(straight, raw=True), cs.load(resumed, raw=True)) == []
    # The main file has the digests of the shards.
    assert straight.read_bytes() == resumed.read_bytes()


def test_shared_state_is_written_once_and_the_rest_for_each_rank(folder, tmp_path):
    path = folder / "resumed" / LAST
    index = cs.read_index(path)
    sizes = [shard.stat().st_size for shard in index.shards]
    assert max(sizes) < 2.2 * min(sizes) and sum(sizes) + index.file_bytes < 1.3 * 3 * 4 * 300 * 300
    assert {"model/3.weight", "model/1.running_mean/@rank1", "rng/@rank1/torch/state"} <= index.arrays.keys()
    first, second = (cs.load(path, rank=rank) for rank in (0, 1))
    assert not torch.equal(first["model"]["1.running_mean"], second["model"]["1.running_mean"])
    network().load_state_dict(cs.load(path)["model"])
    cs.consolidate(path, tmp_path / "one.h5")
    assert cs.differences(cs.load(tmp_path / "one.h5", raw=True), cs.load(path, raw=True)) == []


def test_one_process_takes_rank_0s_statistics(folder):
    path, state = folder / "resumed" / LAST, {"model": network(), "rng": GlobalRandomState(), "step": 0}
    cs.restore(path, state, only=list(state))
    assert torch.equal(state["model"][1].running_mean, cs.load(path, rank=0)["model"]["1.running_mean"])
    assert state["step"] == state["model"][1].num_batches_tracked == 12


def test_one_rank_can_still_save_by_itself(folder):
    assert not cs.read_index(folder / "resumed/alone.h5").shards
    assert not cs.read_index(folder / "resumed/weights.h5").shards


def test_a_rank_that_waits_in_vain_says_for_whom_and_what_to_do(folder):
    message = (folder / "error.txt").read_text()
    assert "for rank 1" in message
    assert "ranks=confser.Alone()" in message
    assert not (folder / "never.h5").exists()
