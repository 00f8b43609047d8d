import socket
import sys

import numpy as np
import pytest

import confser as cs
from tests.distributed.launching import finished, started

jnp = pytest.importorskip("jax.numpy")
pytest.importorskip("orbax.checkpoint")

from tests.distributed.jax_processes import SPECS, VALUES


def test_two_processes_save_together_and_one_reads_it_all(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        command = [sys.executable, "-m", "tests.distributed.jax_processes", tmp_path, free.getsockname()[1]]
    with started([*command, 0]) as first, started([*command, 1]) as second:
        for result in finished(second), finished(first):
            assert result.returncode == 0, result.stderr

    target = {"state": {str(number): jnp.zeros(VALUES.shape) for number in range(len(SPECS))}}
    cs.restore(tmp_path / "all.h5", target, only="state")
    assert all(np.array_equal(array, VALUES + int(name)) for name, array in target["state"].items())
    assert cs.load(tmp_path / "all.h5", rank=1)["own"].tolist() == [1, 1, 1]
    assert np.array_equal(cs.load(tmp_path / "alone.h5"), VALUES)
    written = [cs.load(shard, raw=True)["boxes"] for shard in cs.read_index(tmp_path / "all.h5").shards]
    assert sum(box.nbytes for boxes in written for box in boxes.values()) == len(SPECS) * VALUES.nbytes
