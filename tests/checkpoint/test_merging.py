"""Whatever trees the ranks save together, each gets its own back."""

import random

import numpy as np
import pytest

import confser as cs
from confser.checkpoint import Box, Boxed, in_host
from tests.checkpoint.test_ranks import on_threads


def random_tree(common, own, depth=0):
    """Drawn alike on all ranks, apart from a few places."""
    rng = random.Random(common.random())
    if rng.random() < 0.25:
        rng = random.Random(rng.random() + own.randrange(2 if rng.random() < 0.5 else 100))
    kind = rng.randrange(7 if depth < 3 else 3) if depth else 3
    if kind == 0:
        return rng.choice([None, 0, 0.0, -0.0, False, "", b"", [], [0], np.int8(0), np.zeros(()), {1, 2}])
    if kind == 1:
        return np.full(rng.choice([0, 3, 400]), rng.randrange(2), rng.choice(["i4", "f4"]))
    if kind == 2:
        return np.random.default_rng(rng.randrange(2))
    children = [random_tree(rng, own, depth + 1) for _ in range(rng.randrange(1, 5))]
    children += children[: rng.randrange(2)]
    if kind > 4:
        return children if kind == 5 else tuple(children)
    keys = [key for key in ["a", "b", 1, (1, "a"), "c", None] if own.random() < 0.9]
    return dict(zip(keys, children, strict=False))


@pytest.mark.parametrize("seed", range(60))
def test_any_trees(seed, tmp_path):
    path, size = tmp_path / "run.h5", 2 + seed % 4
    trees = [random_tree(random.Random(seed), random.Random(seed * 9 + rank)) for rank in range(size)]
    on_threads(size, lambda ranks: cs.save(path, trees[ranks.rank], ranks=ranks))
    cs.verify(path)
    cs.consolidate(path, tmp_path / "one.h5")
    for file in path, tmp_path / "one.h5":
        for rank, tree in enumerate(trees):
            own = cs.load(file, rank=rank)
            assert list(own) == list(tree) and cs.differences(own, tree) == []

    def restore(ranks):
        target = cs.load(path, rank=ranks.rank)
        for _, array in cs.walk_arrays(target):
            array[...] = 7
        cs.restore(path, target, ranks=ranks)
        return cs.differences(target, trees[ranks.rank])

    assert on_threads(size, restore) == [[]] * size


def rows(ranks, values, *held):
    pieces = [(Box((row, 0), (1, values.shape[1])), in_host(values[row : row + 1])) for row in held]
    array = Boxed(values.dtype, values.shape, pieces, ranks)
    array.repeated = True
    return array


def test_copies_that_differ_are_noticed_however_the_ranks_boxes_overlap(tmp_path):
    def save(ranks):
        values = np.zeros((3, 2))
        values[1] = ranks.rank
        cs.save(tmp_path / "run.h5", rows(ranks, values, ranks.rank, ranks.rank + 1))

    on_threads(2, save)
    assert [cs.load(tmp_path / "run.h5", rank=rank)[1, 0] for rank in (0, 1)] == [0, 1]


def test_more_shards_than_the_process_may_open_files(tmp_path):
    resource = pytest.importorskip("resource")
    values, limits = np.arange(120.0).reshape(60, 2), resource.getrlimit(resource.RLIMIT_NOFILE)
    on_threads(60, lambda ranks: cs.save(tmp_path / "run.h5", rows(ranks, values, ranks.rank)))
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (50, limits[1]))
        assert np.array_equal(cs.load(tmp_path / "run.h5"), values)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
