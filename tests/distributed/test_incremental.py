"""Incremental saves of real sharded and replicated models."""

import pytest

import confser as cs

torch = pytest.importorskip("torch")

from tests.distributed.layouts import build, train, whole
from tests.distributed.worlds import world


def tuning(layout, seed=0):
    state = build(layout, seed)
    frozen = torch.randn(400, 500, generator=torch.Generator().manual_seed(seed))
    if layout == "fsdp":
        mesh = state["model"].up.weight.device_mesh
        frozen = torch.distributed.tensor.distribute_tensor(frozen, mesh, [torch.distributed.tensor.Shard(0)])
    return state | {"frozen": frozen}


def tune(folder, layout):
    state = tuning(layout)
    for step in 1, 2, 3:
        with cs.Checkpoints(folder, cs.Latest(2), incremental=True, background=step == 2) as store:
            store.restore(state)
            store.save(step, train(state, 1))
    resumed = tuning(layout, seed=1)
    assert cs.Checkpoints(folder).restore(resumed) == 3
    assert cs.differences(whole(train(resumed, 1)), whole(train(state, 1))) == []


@pytest.mark.parametrize("layout", ["fsdp", "ddp", "zero"])
def test_a_frozen_tensor_is_stored_once(tmp_path, layout):
    world(2, tune, tmp_path, layout)
    store = cs.Checkpoints(tmp_path)
    assert store.steps() == [2, 3] and sum(path.stat().st_size for path in tmp_path.rglob("*.h5")) < 1_200_000
    for step in 2, 3:
        cs.verify(store.path(step))
        assert torch.equal(cs.load(store.path(step), only="frozen")["frozen"], tuning("plain")["frozen"])
