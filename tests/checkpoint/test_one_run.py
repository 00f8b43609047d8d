"""A folder holds one run."""

import os
from contextlib import nullcontext

import numpy as np
import pytest

import confser as cs
from confser.checkpoint.storage.local import FileUpload, LocalStore
from tests.checkpoint.helpers import damage
from tests.checkpoint.test_ranks import on_threads
from tests.training.cases import dense, trained


def tree(value):
    return {"w": np.full(4, value)}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("restoring", [False, True])
@pytest.mark.parametrize("step", [10, 15])
@pytest.mark.parametrize("background", [False, True])
def test_the_second_of_two_runs_is_refused_and_changes_nothing(tmp_path, restoring, step, background):
    cs.Checkpoints(tmp_path).save(1, tree(0))
    first, second = (cs.Checkpoints(tmp_path, cs.Latest(1), background=background) for _ in range(2))
    for store in (first, second) if restoring else ():
        store.restore(tree(0))
    with first:
        first.save(10, tree(1))
    before = contents(tmp_path)
    with pytest.raises(cs.CheckpointError, match=r"another run .* step-00000010\.h5"), second:
        second.save(step, tree(2))
    assert contents(tmp_path) == before
    with first:
        first.save(20, tree(1))
    assert first.steps() == [20]


@pytest.mark.parametrize(("step", "rewind"), [(3, False), (2, True), (1, True)])
def test_a_store_that_another_has_overtaken_must_restore(tmp_path, step, rewind):
    old = cs.Checkpoints(tmp_path)
    old.save(2, tree(0))
    cs.Checkpoints(tmp_path).save(step, tree(1), rewind=rewind)
    with pytest.raises(cs.CheckpointError, match="another run"):
        old.save(4, tree(0))
    assert old.restore(tree(0)) == step
    old.save(step, tree(2))


def test_files_deleted_by_hand_are_no_sign_of_another_run(tmp_path):
    older = cs.Checkpoints(tmp_path).save(1, tree(1))
    os.utime(older, (1, 1))
    store = cs.Checkpoints(tmp_path)
    store.save(2, tree(2)).unlink()
    store.save(3, tree(3))
    assert store.steps() == [1, 3]


def test_other_content_replaces_only_what_the_store_has_restored(tmp_path):
    path = cs.Checkpoints(tmp_path).save(1, tree(0))
    store = cs.Checkpoints(tmp_path)
    with pytest.raises(cs.CheckpointError, match="neither saved nor restored"):
        store.save(1, tree(1))
    store.adopt(1)
    store.save(1, tree(1))
    assert cs.load(path)["w"][0] == 1


def test_a_step_saved_again_has_the_last_saves_order_and_the_first_ones_metrics(tmp_path):
    store = cs.Checkpoints(tmp_path)
    store.save(1, {"a": 1, "b": 2}, metrics={"loss": 1})
    path = store.save(1, {"b": 2, "a": 1})
    assert list(cs.load(path)) == ["b", "a"] and cs.read_index(path).metrics == {"loss": 1}


def test_a_file_that_is_no_checkpoint_is_replaced_only_by_a_run_that_went_back_past_it(tmp_path):
    store = cs.Checkpoints(tmp_path)
    store.save(1, tree(1))
    store.path(2).write_bytes(b"someone's notes" * 99)
    with pytest.raises(cs.CheckpointError, match="is no checkpoint"):
        store.save(2, tree(2))
    with pytest.warns(cs.ConfserWarning):
        store.restore(tree(0))
    assert store.save(2, tree(2)) == store.latest()


def test_ranks_may_each_save_the_same_content_at_their_own_pace(tmp_path):
    ranks = [cs.Checkpoints(tmp_path, cs.Latest(3)) for _ in range(2)]
    for rank, step in (0, 1), (0, 2), (1, 1), (1, 2), (1, 3), (0, 3), (1, 4), (0, 4), (1, 5):
        ranks[rank].save(step, tree(step), metrics={"loss": rank})
    assert ranks[0].steps() == [3, 4, 5]


@pytest.mark.parametrize("value", [1, 2])
def test_of_two_writers_that_no_lock_parts_the_first_to_commit_wins(tmp_path, monkeypatch, value):
    first, second, commit = cs.Checkpoints(tmp_path), cs.Checkpoints(tmp_path), FileUpload.commit

    def overtaken(*arguments, **options):
        monkeypatch.setattr(FileUpload, "commit", commit)
        first.save(1, tree(1))
        commit(*arguments, **options)

    monkeypatch.setattr(LocalStore, "locked", lambda store: nullcontext())
    monkeypatch.setattr(FileUpload, "commit", overtaken)
    with nullcontext() if value == 1 else pytest.raises(cs.CheckpointError, match="another run"):
        second.save(1, tree(value))
    assert cs.load(first.path(1))["w"][0] == 1 and len(os.listdir(tmp_path)) == 1


def test_a_save_that_is_interrupted_after_its_commit_is_still_the_runs_own(tmp_path, monkeypatch):
    store, commit = cs.Checkpoints(tmp_path), FileUpload.commit

    def interrupted(*arguments, **options):
        commit(*arguments, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FileUpload, "commit", interrupted)
        store.save(1, tree(1))
    store.save(2, tree(2))
    assert store.steps() == [1, 2]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("links", [True, False])
def test_other_content_gets_no_metrics_and_costs_no_best(tmp_path, monkeypatch, ranks, links):
    def no_links(*paths):
        raise PermissionError

    def run(ranks):
        store = cs.Checkpoints(tmp_path, [cs.Latest(1), cs.Best("loss")], ranks=ranks)
        store.save(1, tree(10 + ranks.rank), metrics={"loss": 1})
        store.save(1, tree(20 + ranks.rank))
        assert cs.read_index(store.path(1)).metrics == {} and cs.load(store.latest())["w"][0] == 20
        store.save(2, tree(30 + ranks.rank), metrics={"loss": 2})
        assert cs.load(store.best("loss"), rank=ranks.rank)["w"][0] == 10 + ranks.rank
        ranks.share("done with the best")
        store.save(3, tree(40 + ranks.rank), metrics={"loss": 0})

    if not links:
        monkeypatch.setattr(os, "link", no_links)
    on_threads(ranks, run)
    assert {name.removesuffix(".shards") for name in os.listdir(tmp_path)} == {"step-00000003.h5"}


def test_a_refused_or_repeated_sharded_save_leaves_the_shards_as_they_were(tmp_path):
    def save(value):
        on_threads(2, lambda ranks: cs.Checkpoints(tmp_path, ranks=ranks).save(1, tree(ranks.rank * value)))

    save(1)
    before = contents(tmp_path)
    save(1)
    with pytest.raises(cs.CheckpointError, match="other content"):
        save(2)
    assert contents(tmp_path) == before


def test_a_checkpoint_whose_shard_is_damaged_fills_no_place(tmp_path):
    def run(ranks):
        store = cs.Checkpoints(tmp_path, cs.Latest(2), ranks=ranks)
        for step in (1, 2, 3):
            if step == 3 and ranks.rank == 0:
                damage(cs.read_index(store.path(2)).shards[1], "whole/0")
            store.save(step, tree(ranks.rank))

    on_threads(2, run)
    assert cs.Checkpoints(tmp_path).steps() == [1, 2, 3]


def test_a_fit_is_refused_once_another_has_saved_in_its_folder(tmp_path):
    class Intruder(cs.Listener):
        def on_start(self, event, state):
            trained(dense(seed=2), epochs=1, checkpoints=tmp_path)

    with pytest.raises(cs.CheckpointError, match="another run"):
        trained(dense(seed=1), epochs=1, checkpoints=tmp_path, listeners=[Intruder()])
    assert cs.differences(cs.Trainer.load(tmp_path).params, trained(dense(seed=2), epochs=1).params) == []


@pytest.mark.parametrize("restores", [False, True])
def test_rating_the_step_of_a_running_job_changes_only_its_metrics(tmp_path, restores):
    job, judge = cs.Checkpoints(tmp_path), cs.Checkpoints(tmp_path)
    job.save(1, {"w": np.ones(2), "step": 1})
    state = {"step": 1, "w": np.ones(2)}
    if restores:
        judge.restore(state)
    for loss in 0.7, 0.5:
        judge.save(1, state, metrics={"loss": loss})
    job.save(2, {"w": np.zeros(2), "step": 2})
    assert job.best("loss") == job.path(1)
    assert list(cs.load(job.path(1))) == ["w", "step"]
