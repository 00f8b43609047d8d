"""Checkpoints of several ranks, which here are threads."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import confser as cs
from confser.checkpoint import load_sharded, migrate, pack, unpack
from confser.optim.sharding import ArrayRanks
from tests.optim.test_resume import biases_by, bits, first_version, second_version, train


class Threads(ArrayRanks):
    def __init__(self, rank, board, barrier):
        self.rank, self.size, self.board, self.barrier = rank, len(board), board, barrier

    def exchange(self, value):
        self.board[self.rank] = pack(value)
        self.barrier.wait()
        values = list(map(unpack, self.board))
        self.barrier.wait()
        return values

    def complete(self, flat, bounds):
        own = flat[bounds[self.rank] : bounds[self.rank + 1]].tobytes()
        flat[...] = np.frombuffer(b"".join(self.exchange(own)), flat.dtype)


def on_threads(count, function):
    board, barrier = [None] * count, threading.Barrier(count, timeout=20)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(function, [Threads(rank, board, barrier) for rank in range(count)]))


def tree_of(rank):
    shared = np.arange(300_000.0)
    own = np.asfortranarray(np.arange(6).reshape(2, 3) + rank)
    rng = np.random.default_rng(rank)
    return {
        "shared": shared,
        "own": own,
        "row": own[1],
        "rng": rng,
        "again": rng,
        "uneven": [0] * rank,
        "n": 5,
    }


def test_what_differs_is_kept_for_each_rank(tmp_path):
    path = tmp_path / "run.h5"
    on_threads(3, lambda ranks: cs.save(path, tree_of(ranks.rank), ranks=ranks))
    cs.consolidate(path, tmp_path / "one.h5")
    cs.consolidate(path, tmp_path / "migrated.h5")
    migrate(tmp_path / "migrated.h5")
    assert sum(file.stat().st_size for file in (path, *cs.read_index(path).shards)) < 1.1 * 300_000 * 8
    assert np.shares_memory(*map(cs.load(path, rank=1).get, ("own", "row")))
    for file in path, tmp_path / "one.h5", tmp_path / "migrated.h5":
        assert cs.load(file, raw=True)["uneven"] == {"@rank0": [], "@rank1": [0], "@rank2": [0, 0]}
        for rank in range(3):
            assert cs.differences(cs.load(file, rank=rank), tree_of(rank)) == []
            target = tree_of(7)
            cs.restore(file, target, rank=rank)
            assert cs.differences(target, tree_of(rank)) == []
    with pytest.raises(cs.CheckpointError, match="ranks 0 to 2, not of 3"):
        cs.load(path, rank=3)


def optimizer(rng, names="abc", updater=None):
    shapes = {"a": (40, 3), "b": (1,), "c": (7, 5)}
    params = {name: np.ones(shapes[name], np.float32, order="F") for name in names}
    made = cs.Optimizer(params, updater or cs.Adam(), gradient_normalization=cs.ClipGlobalNorm(1))
    made.step({name: rng.random(shapes[name], np.float32) for name in sorted(names)})
    return made


@pytest.mark.parametrize("count", [2, 7])
def test_sharded_state_is_restored_by_name(count, tmp_path):
    whole = optimizer(np.random.default_rng(0))
    cs.save(tmp_path / "whole.h5", whole)
    grads = {name: np.array(values) for name, values in whole.params.items()}
    whole.step(grads)

    def resume(ranks):
        part = optimizer(np.random.default_rng(1), names="cab")
        part.shard(ranks)
        cs.restore(tmp_path / "whole.h5", part)
        part.step(grads)
        cs.save(tmp_path / "parts.h5", part)

    on_threads(count, resume)
    assert cs.differences(cs.load(tmp_path / "parts.h5"), whole) == []


def test_sharded_state_is_migrated_whichever_way_it_is_read(tmp_path):
    path, old = tmp_path / "run.h5", train(biases_by(first_version("tests.Sharded")), 3)

    def save(ranks):
        part = copy.deepcopy(old)
        part.shard(ranks)
        cs.save(path, part)

    on_threads(2, save)
    new = second_version("tests.Sharded", lambda state: {"step": 0.25 * state["v"]})
    expected = bits(train(old, 6))[0]

    def resume(ranks):
        restored, loaded = biases_by(new), load_sharded(path, ranks, ["state"])
        restored.shard(ranks)
        cs.restore(path, restored)
        return [bits(train(each, 6))[0] for each in (restored, loaded)]

    assert on_threads(3, resume) == [[expected] * 2] * 3
    migrate(path)
    steps = []
    assert bits(train(cs.load(path, steps=steps), 6))[0] == expected
    assert (steps, list(tmp_path.iterdir())) == ([], [path])


def test_a_failure_on_one_rank_is_raised_by_all_and_commits_nothing(tmp_path):
    def save(ranks):
        store = cs.Checkpoints(tmp_path, ranks=ranks)
        store.save(5, {"rank": ranks.rank})
        with pytest.raises(cs.CheckpointError, match="step 4 is below"):
            store.save(4, {})
        with pytest.raises(cs.ConfserError, match="is saving step 7"):
            store.save(6 + ranks.rank, {})
        state = {"rank": None}
        return store.restore(state), state

    assert on_threads(2, save) == [(5, {"rank": 0}), (5, {"rank": 1})]
    assert cs.Checkpoints(tmp_path).steps() == [5]


def test_paths_must_be_all_the_same_or_all_different(tmp_path):
    with pytest.raises(cs.CheckpointError, match="one path, or each to its own"):
        on_threads(3, lambda ranks: cs.save(tmp_path / f"{ranks.rank // 2}.h5", {}, ranks=ranks))


class Tally:
    def __init__(self, count):
        self.count = count


class TallyAdapter(cs.Adapter):
    name = "tests.Tally"
    types = (Tally,)

    def get_state(self, value, peers):
        return {"count": value.count}

    def set_state(self, value, state, peers):
        value.count = state["count"]
        return value

    def regroup(self, states, rank, size):
        return {"count": sum(state["count"] for state in states[rank::size])}


def test_an_object_sees_every_old_ranks_state_on_another_world_size(tmp_path):
    cs.register_adapter(TallyAdapter())
    path = tmp_path / "run.h5"
    on_threads(3, lambda ranks: cs.save(path, {"a": [Tally(10**ranks.rank)], "b": ranks.rank}, ranks=ranks))

    def restored(ranks, **options):
        state = {"a": [Tally(0)], "b": None}
        cs.restore(path, state, ranks=ranks, **options)
        return state["a"][0].count, state["b"]

    assert on_threads(3, restored) == [(1, 0), (10, 1), (100, 2)]
    assert on_threads(2, lambda ranks: restored(ranks, rank=2)) == [(101, 2), (10, 2)]
    assert restored(None, only="a") == (111, None)
    with pytest.raises(cs.CheckpointMismatchError, match=r"its own 'b'; pass rank=0"):
        restored(None)
