"""Shards and incremental saves in a bucket."""

import numpy as np
import pytest

import confser as cs
from tests.buckets.helpers import LARGE, same, state
from tests.checkpoint.test_ranks import on_threads


def test_an_incremental_save_uploads_what_changed_and_writes_a_harmed_block_again(place):
    store, base = place.store(cs.Latest(1), incremental=True), state(0, LARGE)

    def uploaded_at(step):
        place.proxy.forget()
        store.save(step, {"base": base, "head": state(step)})
        uploaded = place.proxy.uploaded
        assert same(cs.load(store.path(step)), {"base": base, "head": state(step)})
        return uploaded

    assert uploaded_at(1) > LARGE and uploaded_at(2) < 40_000
    (pack,) = [each for each in cs.read_index(store.path(2)).packs if each.stat().st_size > LARGE]
    place.damage(f"blocks.shards/{pack.name}", base["w"][-2000:])
    assert uploaded_at(3) > LARGE and uploaded_at(4) < 40_000
    assert len(place.names()) == 3


@pytest.mark.parametrize("incremental", [False, True])
def test_ranks_save_sharded_state(place, incremental):
    def optimizer():
        return cs.Optimizer({"w": np.linspace(0, 1, 100_000)}, cs.Adam(0.1))

    def run(ranks):
        part, store = optimizer(), place.store(cs.Latest(1), ranks=ranks, incremental=incremental)
        part.shard(ranks)
        step = store.restore(part) or 0
        if not step:
            part.step({"w": np.ones(100_000)})
        store.save(step + 1, part)

    on_threads(2, run)
    place.proxy.forget()
    on_threads(2, run)
    assert place.proxy.uploaded < 100_000 if incremental else place.proxy.uploaded > 2_400_000
    (whole := optimizer()).step({"w": np.ones(100_000)})
    assert place.store().restore(target := optimizer()) == 2 and same(target, whole)
    cs.verify(place.store().path(2))
    place.store(cs.Latest(1)).save(3, {})
    assert place.names() == ["step-00000003.h5"]
