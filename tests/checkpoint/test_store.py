import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

import confser as cs
from confser.checkpoint import Best, Checkpoints, Every, Latest, load, migrate, read_index, replacing, save
from confser.checkpoint.storage import locks
from confser.errors import CheckpointError, CheckpointMismatchError, ConfserWarning, CorruptCheckpointError
from confser.serial import from_json, to_json
from tests.checkpoint.helpers import damage, flip


def state(step):
    return {"step": step, "w": np.full(4, step)}


def filled(folder, losses, **options):
    store = Checkpoints(folder, **options)
    for step, loss in enumerate(losses, start=1):
        store.save(step, state(step), metrics={"loss": loss})
    return store


def test_an_empty_folder_leaves_the_state_alone(tmp_path):
    store, target = Checkpoints(tmp_path / "new"), state(7)
    assert (store.latest(), store.restore(target), store.best("loss"), target["step"]) == (
        None,
        None,
        None,
        7,
    )


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    ("keep", "expected"),
    [
        ((), [1, 2, 3, 4, 5, 6, 7]),
        (Latest(2), [6, 7]),
        ([Best("loss")], [2, 7]),
        ([Best("loss", 2, "max")], [3, 6, 7]),
        ([Every(3), Latest(1), Best("loss", 2)], [2, 3, 4, 6, 7]),
    ],
)
def test_retention(tmp_path, keep, expected, background):
    store = filled(tmp_path, [np.nan, 1, 9, 1, np.nan, 5, 3], keep=keep, background=background)
    assert store.steps() == expected
    assert store.restore(target := state(0)) == target["step"] == 7
    assert read_index(store.latest()).metrics == {"loss": 3}
    assert tuple(from_json(to_json(store.keep))) == store.keep


def test_damaged_files_are_passed_over_aloud_but_not_all_of_them(tmp_path):
    store = filled(tmp_path, [3, 2, 1])
    damage(store.path(3), "w")
    store.path(2).write_bytes(bytes(9000))
    with pytest.warns(ConfserWarning) as warned:
        assert store.latest() == store.best("loss") == store.path(1)
        assert store.restore(state(0)) == 1
    assert "step-00000003.h5 is damaged" in str(warned[0].message) and warned[0].filename == __file__
    flip(store.path(1), 20)
    for attempt in (store.latest, lambda: store.restore(state(0))):
        with pytest.raises(CorruptCheckpointError, match=r"no checkpoint in .* is sound"):
            attempt()


def test_saving_the_best_step_again_keeps_it_the_best(tmp_path):
    store = filled(tmp_path, [2, 1], keep=Best("loss"))
    store.save(2, state(2))
    store.save(3, state(3), metrics={"loss": 3})
    assert store.best("loss") == store.path(2)


def test_a_mismatch_is_no_reason_to_fall_back(tmp_path):
    store = filled(tmp_path, [1])
    store.save(2, {"other": 1})
    with pytest.raises(CheckpointMismatchError):
        store.restore(state(0))


def test_a_damaged_file_fills_no_place_but_stays_while_it_would_have_one(tmp_path):
    store = filled(tmp_path, [1, 2, 3, 4], keep=[Latest(2), Best("loss", 2)])
    damage(store.path(1), "w")
    damage(store.path(4), "w")
    store = Checkpoints(tmp_path, keep=[Latest(2), Best("loss")])
    store.save(5, state(5), metrics={"loss": 5})
    assert store.steps() == [1, 2, 3, 4, 5]
    store.save(6, state(6), metrics={"loss": 0})
    assert store.steps() == [5, 6]


def test_saving_below_a_sound_step_needs_a_rewind(tmp_path):
    store = filled(tmp_path, [1, 1, 1, 1], keep=Latest(3))
    with pytest.raises(CheckpointError, match=r"step 3 is below .*00000004.*rewind=True"):
        store.save(3, "new")
    assert load(store.path(3))["step"] == 3
    damage(store.path(4), "w")
    store.save(3, "new")
    store.save(1, "rewound", rewind=True)
    assert store.steps() == [1] and load(store.latest()) == "rewound"


def test_only_its_own_files_and_dead_writers_leftovers_are_deleted(tmp_path):
    others = ["notes.txt", "step-1.h5", "step-00000000.h5", "step-00000001.h5.bak", "x.tmp"]
    for name in [*others, ".confser-0123456789abcdef.tmp"]:
        (tmp_path / name).write_text("mine")
    with replacing(tmp_path / "in-progress") as file:
        filled(tmp_path, [1, 1], keep=Latest(1))
        file.write(b"still here")
    assert sorted(os.listdir(tmp_path)) == sorted([*others, "in-progress", "step-00000002.h5"])


def test_a_child_that_inherits_a_writer_does_not_keep_the_file_locked(tmp_path):
    save(tmp_path / "a.h5", state(1))
    with replacing(tmp_path / "b.h5") as file:
        file.write((tmp_path / "a.h5").read_bytes())
        child = subprocess.Popen(
            [sys.executable, "-c", "input()"], stdin=subprocess.PIPE, pass_fds=[file.fileno()]
        )
    with child, h5py.File(tmp_path / "b.h5") as opened:
        assert opened["w"][0] == 1
        child.communicate(b"\n")


def test_every_reading_call_copes_with_retention(tmp_path):
    writer = Checkpoints(tmp_path, keep=[Latest(1), Best("loss")])
    writer.save(0, state(0), metrics={"loss": 0})
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(
            lambda: [writer.save(step, state(step), metrics={"loss": -step}) for step in range(1, 150)]
        )
        reader, seen = Checkpoints(tmp_path), 0
        while not writing.done():
            target = state(-1)
            assert reader.restore(target) == target["step"] == target["w"][0] >= seen
            seen = target["step"]
            assert min(reader.latest(), reader.best("loss")) >= reader.path(seen)
            with cs.open(tmp_path) as file:
                assert file["w"][0] >= seen
            assert reader.read_latest(load)["step"] >= seen
        writing.result()
    assert os.listdir(tmp_path) == ["step-00000149.h5"]


@pytest.mark.parametrize("metrics", [None, {"loss": np.nan}])
def test_best_deletes_nothing_while_no_file_has_its_metric(tmp_path, metrics):
    store = Checkpoints(tmp_path, keep=Best("loss"))
    for step in range(3):
        store.save(step, state(step), metrics=metrics)
    assert store.steps() == [0, 1, 2]
    store.save(3, state(3), metrics={"loss": 1})
    assert store.steps() == [3]


def test_best_follows_the_folders_mode(tmp_path):
    store = filled(tmp_path, [5, 9, 2], keep=[Best("loss", mode="max"), Latest(9)])
    assert store.best("loss") == Checkpoints(tmp_path).best("loss") == store.path(2)
    assert store.best("loss", "min") == store.path(3)
    plain = Checkpoints(tmp_path, keep=Latest(2))
    for step in (4, 5):
        plain.save(step, state(step), metrics={"loss": step})
        migrate(plain.path(step))
    assert Checkpoints(tmp_path).best("loss") == store.path(5)


def test_a_read_only_checkpoint_is_neither_deleted_nor_replaced(tmp_path):
    store = filled(tmp_path, [1, 1], keep=Latest(2))
    store.path(2).chmod(0o444)
    store.save(2, state(2))
    for step, rewind in ((2, False), (2, True), (1, True)):
        with pytest.raises(CheckpointError, match=r"00000002\.h5.* read-only"):
            store.save(step, "other", rewind=rewind)
    assert load(store.path(1))["step"] == 1
    for step in (3, 4, 5):
        store.save(step, state(step))
    assert store.steps() == [2, 4, 5] and load(store.path(2))["step"] == 2


@pytest.mark.parametrize("below", ["", "a/b"])
def test_a_folder_out_of_reach_is_not_an_empty_one(tmp_path, below):
    (tmp_path / "runs").symlink_to(tmp_path / "volume/runs")
    store = Checkpoints(tmp_path / "runs" / below)
    for call in (
        store.steps,
        store.latest,
        lambda: store.best("loss"),
        lambda: store.restore({}),
        lambda: store.save(1, {}),
        lambda: save(store.path(1), {}),
    ):
        with pytest.raises(CheckpointError, match="mounted"):
            call()
    assert os.listdir(tmp_path) == ["runs"]
    (tmp_path / "volume/runs").mkdir(parents=True)
    assert store.save(1, {}) == store.latest()


def test_a_leftover_stays_if_its_free_lock_proves_nothing(tmp_path, monkeypatch):
    other_node = tmp_path / f".confser-{'0' * 16}{'f' * 16}.tmp"
    other_node.touch()
    with replacing(tmp_path / "in-progress") as file:
        monkeypatch.setattr("fcntl.flock", lambda *_: None)
        save(tmp_path / "a.h5", 1)
        monkeypatch.undo()
        save(tmp_path / "a.h5", 1)
        file.write(b"whole")
    assert (tmp_path / "in-progress").read_bytes() == b"whole" and other_node.exists()


@pytest.mark.parametrize(
    ("mount", "cleared_by_another_node"),
    [
        ("nfs4 server:/ rw,local_lock=none", True),
        ("nfs server:/ rw,nolock,local_lock=all", False),
        ("lustre mds:/fs rw,flock", True),
        ("lustre mds:/fs rw,localflock", False),
        ("fuse.sshfs host: rw", False),
    ],
)
def test_leftovers_are_cleared_as_far_as_locks_reach(tmp_path, monkeypatch, mount, cleared_by_another_node):
    folder = tmp_path / "shared disk"
    point = str(folder).replace(" ", r"\040")
    mounts = f"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 0:50 / {point} rw shared:1 - {mount}\n"

    def save_on(node):
        monkeypatch.setattr(locks, "_system_file", lambda path: mounts if "mountinfo" in path else node)
        locks._mount_of.cache_clear()
        save(folder / "a.h5", 1)

    save_on("first")
    with replacing(folder / "b"):
        (leftover,) = folder.glob("*.tmp")
    leftover.touch()
    save_on("second")
    assert leftover.exists() != cleared_by_another_node
    save_on("first")
    assert not leftover.exists()


def test_bad_arguments_are_named(tmp_path):
    store = Checkpoints(tmp_path, keep=Best("val_loss"))
    for step in (-1, 1.5, True, {"a": 1}):
        with pytest.raises(CheckpointError, match="a step is a whole number"):
            store.save(step, 0)
    with pytest.raises(CheckpointError, match="'loss' is 'low'"):
        store.save(1, 0, metrics={"loss": "low"})
    with pytest.raises(CheckpointError, match="keep takes policies"):
        Checkpoints(tmp_path, keep=3)
    with pytest.warns(ConfserWarning, match="val_loss"):
        store.save(np.int64(1), 0, metrics={"loss": np.float32(1)})


def test_a_misspelt_metric_costs_no_checkpoint(tmp_path):
    store = Checkpoints(tmp_path, keep=[Best("los")])
    with pytest.warns(ConfserWarning, match="'los'"):
        for step, loss in enumerate([2.0, 1.0, 3.0]):
            store.save(step, {"step": step}, metrics={"loss": loss})
    assert store.best("loss") == store.path(1)
    assert store.best("los") is None


def test_a_linked_step_of_another_run_is_never_written(tmp_path):
    theirs = cs.Checkpoints(tmp_path / "a")
    theirs.save(5, {"x": np.ones(2)})
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / theirs.latest().name).symlink_to(theirs.latest())
    ours, tree = cs.Checkpoints(tmp_path / "b", keep=Latest(1)), {"x": np.zeros(2)}
    ours.restore(tree)
    ours.save(5, tree)
    tree["x"] += 1
    with pytest.raises(cs.CheckpointError, match="read-only"):
        ours.save(5, tree)
    ours.save(6, tree)
    assert cs.load(theirs.latest())["x"].tolist() == [1, 1]


@pytest.mark.parametrize("background", [False, True])
def test_a_strided_array_in_two_places_stays_one(tmp_path, background):
    strided = np.arange(9.0)[::2]
    with cs.Checkpoints(tmp_path, background=background) as store:
        store.save(1, {"a": strided, "b": strided})
    loaded = cs.load(store.latest())
    assert np.shares_memory(loaded["a"], loaded["b"])
    assert loaded["a"].tolist() == [0, 2, 4, 6, 8]


@pytest.mark.parametrize(
    "option", [{"settings": "old"}, {"edit": len}, {"only": 3}, {"versions": {"a.B": 2}}]
)
def test_a_wrong_option_of_restore_is_refused_on_the_first_start_already(tmp_path, option):
    with pytest.raises(CheckpointError):
        Checkpoints(tmp_path).restore(state(0), **option)
