"""Saves that write only what changed."""

import io
import os
import shutil
import signal
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import count

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import confser as cs
from confser.checkpoint.storage.local import FileUpload, LocalStore
from confser.checkpoint.write import packs
from confser.checkpoint.write.writing import write_file
from tests.checkpoint.helpers import flip, model
from tests.checkpoint.test_folder_model import dying_at
from tests.checkpoint.test_ranks import on_threads

INDEX_BYTES = 40_000


def values(seed, size):
    return np.random.default_rng(seed).random(size // 8)


def run_at(step, base=0):
    """2.4 MB that are frozen, in arrays of many sizes, and 100 kB that change."""
    sizes = [1_000_000, 1_000_000, 200_000, *[2000] * 100]
    return {
        "base": [values([base, number], size) for number, size in enumerate(sizes)],
        "adapters": [values([1000 + step, number], 2000) for number in range(50)],
        "step": step,
    }


def sizes_in(folder):
    return {path: path.stat().st_size for path in folder.rglob("*") if path.is_file()}


def written_by(save, folder):
    before = sizes_in(folder)
    save()
    return sum(size for path, size in sizes_in(folder).items() if path not in before)


def pack_with(folder, array):
    """The pack that has these bytes, and where."""
    found = [(path, path.read_bytes().find(array.tobytes())) for path in folder.glob("blocks.shards/*.h5")]
    (place,) = [(path, at) for path, at in found if at >= 0]
    return place


def holds(path, tree):
    cs.verify(path)
    return cs.differences(cs.load(path), tree) == []


def assert_no_spare_packs(folder):
    named = {pack for path in folder.glob("*.h5") for pack in cs.read_index(path).packs}
    assert set(folder.glob("blocks.shards/*")) == named


@pytest.mark.parametrize("background", [False, True])
def test_only_what_changed_is_written_and_no_earlier_step_is_needed(tmp_path, background):
    def save(step):
        with cs.Checkpoints(tmp_path, cs.Latest(1), incremental=True, background=background) as store:
            store.save(step, run_at(step))

    assert written_by(lambda: save(0), tmp_path) > 2_500_000
    for step in 1, 2, 3:
        assert written_by(lambda step=step: save(step), tmp_path) < 100_000 + INDEX_BYTES
    store = cs.Checkpoints(tmp_path)
    assert store.steps() == [3] and store.restore(target := run_at(9, base=9)) == 3
    assert cs.differences(target, run_at(3)) == [] and holds(store.path(3), run_at(3))
    assert_no_spare_packs(tmp_path)
    with cs.open(tmp_path) as file:
        assert np.array_equal(file.array("base/1")[500:600], run_at(3)["base"][1][500:600])


def test_it_is_off_by_default(tmp_path):
    cs.Checkpoints(tmp_path).save(1, run_at(1))
    assert os.listdir(tmp_path) == ["step-00000001.h5"]


def test_ties_views_and_strides_stay_and_equal_arrays_are_not_tied(tmp_path):
    def tree(size):
        whole, gaps = np.arange(24.0).reshape(4, 6), np.arange(20)[::2]
        return {
            "tied": [whole, whole, whole[1], whole.T, whole[::-1, ::2], whole.view(np.uint8)],
            "odd": [
                np.asfortranarray(whole * 2),
                gaps,
                gaps,
                np.zeros((0, 3)),
                np.array(5),
                cs.Varying(whole + 1),
            ],
            "equal": [np.zeros(size) for _ in range(3)] + [np.zeros(size, np.int64)],
            "object": model(3),
        }

    store = cs.Checkpoints(tmp_path / "run", incremental=True)
    for step, size in enumerate([5, 5, 100_000, 100_000]):
        cs.save(tmp_path / "plain.h5", tree(size))
        cs.consolidate(store.save(step, tree(size)), tmp_path / "whole.h5")
        assert (tmp_path / "whole.h5").read_bytes() == (tmp_path / "plain.h5").read_bytes()
        loaded = cs.load(store.path(step))
        loaded["tied"][0][1, 0] = loaded["equal"][0][0] = -1
        assert (
            loaded["tied"][1] is loaded["tied"][0] and loaded["tied"][2][0] == loaded["tied"][3][0, 1] == -1
        )
        assert not np.any(loaded["equal"][1:])


def test_the_frozen_slices_of_a_flat_buffer_are_not_written_again(tmp_path):
    def make():
        params = {"frozen": values(0, 2_000_000), "head": values(1, 8000)}
        return cs.Optimizer(params, cs.Adam(0.1), rules=[cs.Rule(cs.Named("frozen"), updater=cs.Frozen())])

    optimizer, store = make(), cs.Checkpoints(tmp_path, incremental=True)
    store.save(0, optimizer)
    optimizer.step({name: np.ones_like(array) for name, array in optimizer.params.items()})
    assert written_by(lambda: store.save(1, optimizer), tmp_path) < 3 * 8000 + INDEX_BYTES
    store.restore(target := make())
    assert cs.differences(target, optimizer) == [] and holds(store.path(1), optimizer)


def test_a_file_that_was_copied_alone_says_what_it_lacks(tmp_path):
    path = cs.Checkpoints(tmp_path / "run", incremental=True).save(1, run_at(1))
    shutil.copy(path, tmp_path / "alone.h5")
    with pytest.raises(cs.DamageError, match=r"incremental.*blocks\.shards.*is missing.*consolidate"):
        cs.load(tmp_path / "alone.h5")
    with open(path, "rb") as file, pytest.raises(cs.CheckpointError, match="instead of a file object"):
        cs.load(file)
    (tmp_path / "link.h5").symlink_to(path)
    cs.consolidate(tmp_path / "link.h5", tmp_path / "whole.h5")
    shutil.move(tmp_path / "run", tmp_path / "moved")
    assert holds(tmp_path / "whole.h5", run_at(1)) and holds(tmp_path / "moved" / path.name, run_at(1))


def test_blocks_stay_for_the_best_the_rated_and_copies_and_go_with_the_last(tmp_path):
    store = cs.Checkpoints(tmp_path, [cs.Latest(1), cs.Best("loss")], incremental=True)
    store.save(1, run_at(1, base=1), metrics={"loss": 1})
    store.save(1, run_at(2, base=2))
    shutil.copy(store.path(1), tmp_path / "mine.h5")
    store.save(2, run_at(3, base=3))
    assert holds(store.best("loss"), run_at(1, base=1)) and holds(tmp_path / "mine.h5", run_at(2, base=2))
    (tmp_path / "mine.h5").unlink()
    plain = cs.Checkpoints(tmp_path, store.keep)
    plain.save(3, run_at(3), metrics={"loss": 0})
    assert os.listdir(tmp_path) == ["step-00000003.h5"]


def test_nothing_is_freed_while_a_checkpoint_cannot_be_read(tmp_path, monkeypatch):
    cs.Checkpoints(tmp_path, incremental=True).save(1, run_at(1, base=1))
    store = cs.Checkpoints(tmp_path, incremental=True)
    store.save(2, run_at(2))
    opening = LocalStore.open

    def failing(self, name):
        if name == "step-00000001.h5":
            raise OSError(5, "Input/output error")
        return opening(self, name)

    with monkeypatch.context() as patch:
        patch.setattr(LocalStore, "open", failing)
        cs.Checkpoints(tmp_path, cs.Latest(1)).save(3, {})
    assert holds(store.path(1), run_at(1, base=1))


def test_an_open_checkpoint_outlives_its_blocks(tmp_path):
    store = cs.Checkpoints(tmp_path, cs.Latest(1), incremental=True)
    store.save(1, run_at(1, base=1))
    with cs.open(tmp_path) as file:
        store.save(2, run_at(2, base=2))
        assert cs.differences(file["base"], run_at(1, base=1)["base"]) == []


@pytest.mark.parametrize("harm", ["flip", "cut", "delete", "foreign"])
@pytest.mark.parametrize("restart", [False, True])
def test_a_harmed_block_is_written_again(tmp_path, harm, restart):
    store = cs.Checkpoints(tmp_path, cs.Latest(1), incremental=True)
    store.save(1, run_at(1))
    path, at = pack_with(tmp_path, run_at(1)["base"][1])
    {
        "flip": lambda: flip(path, at + 900_000),
        "cut": lambda: os.truncate(path, at + 5),
        "delete": path.unlink,
        "foreign": lambda: shutil.copy(pack_with(tmp_path, run_at(1)["base"][0])[0], path),
    }[harm]()
    with pytest.raises(cs.DamageError, match=r"step-00000001\.h5 is damaged") as caught:
        cs.verify(store.path(1))
    assert caught.value.arrays == ("base/1",)
    store = cs.Checkpoints(tmp_path, cs.Latest(1), incremental=True) if restart else store
    assert written_by(lambda: store.save(2, run_at(2)), tmp_path) < 1_100_000 + 2 * INDEX_BYTES
    assert holds(store.path(2), run_at(2)) and store.steps() == [2]
    assert_no_spare_packs(tmp_path)


def test_rot_that_leaves_no_trace_is_found_within_32_saves(tmp_path, monkeypatch):
    status = LocalStore.status

    def unchanging(store, name):
        found = status(store, name)
        return found and found._replace(version=found.version[:2])

    monkeypatch.setattr(LocalStore, "status", unchanging)
    monkeypatch.setattr(packs, "_LEAST_SCRUBBED_BYTES", 1)
    store = cs.Checkpoints(tmp_path, cs.Latest(1), incremental=True)
    store.save(0, run_at(0))
    path, at = pack_with(tmp_path, run_at(0)["base"][1])
    flip(path, at + 900_000)
    for step in range(1, 34):
        store.save(step, run_at(step))
    assert holds(store.path(33), run_at(33))


def test_damage_to_a_block_that_a_checkpoint_does_not_name_leaves_it_sound(tmp_path):
    store = cs.Checkpoints(tmp_path, incremental=True)
    for step in 1, 2:
        store.save(step, run_at(step))
    flip(*pack_with(tmp_path, run_at(1)["adapters"][-1]))
    assert store.latest() == store.path(2) and holds(store.path(2), run_at(2))


def test_a_damaged_latest_falls_back_and_is_saved_again(tmp_path):
    store = cs.Checkpoints(tmp_path, cs.Latest(2), incremental=True)
    for step in 1, 2:
        store.save(step, run_at(step))
    flip(*pack_with(tmp_path, run_at(2)["adapters"][0]))
    with pytest.warns(cs.ConfserWarning, match="using step-00000001.h5"):
        assert store.restore(run_at(0)) == 1
    assert holds(store.save(2, run_at(2)), run_at(2))


def test_rating_a_running_jobs_step_does_not_disturb_it(tmp_path):
    job = cs.Checkpoints(tmp_path, incremental=True)
    job.save(1, tree := {"model": model(3), **run_at(1)})
    for score, incremental in enumerate([False, True]):
        cs.Checkpoints(tmp_path, incremental=incremental).save(1, tree, metrics={"score": score})
    assert cs.read_index(job.path(1)).metrics == {"score": 1} and holds(job.path(1), tree)
    job.save(1, run_at(2))


def test_arrays_that_freeze_one_by_one_do_not_pile_up_packs(tmp_path, monkeypatch):
    monkeypatch.setattr(packs, "_PACKS_OF_A_SAVE", 4)
    store = cs.Checkpoints(tmp_path, cs.Latest(1), incremental=True)
    for step in range(30):
        tree = [values([layer, min(step, layer)], 800) for layer in range(30)]
        assert holds(store.save(step, tree), tree) and len(os.listdir(tmp_path / "blocks.shards")) <= 9


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_at_any_moment_loses_nothing_and_leaves_nothing(tmp_path):
    for call in range(100):
        folder = tmp_path / str(call)
        cs.Checkpoints(folder, incremental=True).save(1, old := [values(0, 300_000), values(1, 300_000)])
        new = [old[0], values(2, 300_000)]
        if not (child := os.fork()):
            try:
                dying_at(call)
                cs.Checkpoints(folder, cs.Latest(1), incremental=True).save(2, new)
                os._exit(7)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        store = cs.Checkpoints(folder, cs.Latest(1), incremental=True)
        assert store.steps() and all(holds(store.path(step), [old, new][step - 1]) for step in store.steps())
        assert holds(store.save(3, [old[0], values(3, 300_000)]), [old[0], values(3, 300_000)])
        assert_no_spare_packs(folder)
        if status:
            break
    assert status == 7 and call > 8


def test_a_handlers_save_frees_nothing_of_the_save_that_it_interrupts(tmp_path, monkeypatch):
    store, calls = cs.Checkpoints(tmp_path, cs.Latest(1), incremental=True), count()
    store.save(1, run_at(1))

    def interrupted(*arguments):
        identity = write_file(*arguments)
        if next(calls) == 0:
            signal.raise_signal(signal.SIGUSR1)
        return identity

    monkeypatch.setattr(packs, "write_file", interrupted)
    old = signal.signal(signal.SIGUSR1, lambda *_: store.save(2, run_at(2, base=2)))
    try:
        assert holds(store.save(3, run_at(3)), run_at(3))
    finally:
        signal.signal(signal.SIGUSR1, old)


@pytest.mark.parametrize("shares", [False, True])
def test_where_locks_do_not_reach_a_save_in_flight_is_spared_or_told(tmp_path, monkeypatch, shares):
    monkeypatch.setattr(LocalStore, "locked", lambda store: nullcontext(False))
    monkeypatch.setattr("confser.checkpoint.folder.committing._locked", lambda store: nullcontext(False))
    cs.Checkpoints(tmp_path, incremental=True).save(1, run_at(1))
    slow, other = (cs.Checkpoints(tmp_path, cs.Latest(1), incremental=True) for _ in range(2))
    commit, tree = FileUpload.commit, run_at(3, base=0 if shares else 3)

    def overtaken(upload, name, **options):
        if name == "step-00000003.h5":
            other.save(2, run_at(2, base=2))
        commit(upload, name, **options)

    monkeypatch.setattr(FileUpload, "commit", overtaken)
    if shares:
        with pytest.raises(cs.CheckpointError, match="lacks blocks"):
            slow.save(3, tree)
        assert holds(other.path(2), run_at(2, base=2))
    else:
        assert holds(slow.save(3, tree), tree)


def test_ranks_write_their_common_frozen_arrays_once(tmp_path):
    def save(ranks, step):
        store = cs.Checkpoints(tmp_path, cs.Latest(1), incremental=True, ranks=ranks)
        store.save(step, {**run_at(step), "own": values(ranks.rank, 80)})

    on_threads(2, lambda ranks: save(ranks, 1))
    assert (
        written_by(lambda: on_threads(2, lambda ranks: save(ranks, 2)), tmp_path) < 100_000 + 2 * INDEX_BYTES
    )
    loaded = cs.load(tmp_path / "step-00000002.h5", rank=1)
    assert cs.differences(loaded, {**run_at(2), "own": values(1, 80)}) == []


def test_readers_beside_a_job_that_frees_packs_get_whole_checkpoints(tmp_path):
    def tree(step):
        return {"step": step, "slow": values([1, step // 3], 300_000), "fast": values([2, step], 300_000)}

    def write():
        for step in range(1, 60):
            writer.save(step, tree(step), metrics={"loss": -step})

    writer, reader = cs.Checkpoints(tmp_path, cs.Latest(1), incremental=True), cs.Checkpoints(tmp_path)
    writer.save(0, tree(0), metrics={"loss": 0})
    with ThreadPoolExecutor(1) as pool, warnings.catch_warnings(action="error"):
        job = pool.submit(write)
        while not job.done():
            step = reader.restore(target := tree(0))
            assert cs.differences(target, tree(step)) == [] and reader.best("loss") >= reader.path(step)
            with cs.open(tmp_path) as file:
                assert cs.differences(file[""], tree(file["step"])) == []
    job.result()


@settings(max_examples=20)
@given(st.data())
def test_any_views_of_any_buffers_load_as_from_a_plain_save(data):
    def view():
        buffer = data.draw(st.sampled_from(buffers))
        index = data.draw(arrays.basic_indices(buffer.shape, min_dims=1))
        return data.draw(st.sampled_from([buffer, buffer[index], buffer[index].T, buffer[index].copy("F")]))

    buffers = [np.zeros((4, 6)), np.zeros((4, 6)), np.arange(24.0).reshape(4, 6)]
    with tempfile.TemporaryDirectory() as folder:
        store = cs.Checkpoints(folder, cs.Latest(1), incremental=True)
        for step in range(3):
            tree = [view() for _ in range(data.draw(st.integers(0, 5)))]
            cs.save(plain := io.BytesIO(), tree)
            loaded = [cs.load(plain), cs.load(store.save(step, tree))]
            assert cs.differences(loaded[1], tree) == []
            sharing = [[np.shares_memory(a, b) for a in each for b in each] for each in loaded]
            assert sharing[0] == sharing[1]


def test_a_copy_under_any_name_keeps_its_packs_and_other_files_keep_none(tmp_path):
    store = cs.Checkpoints(tmp_path, cs.Latest(1), incremental=True)
    names = ["best", "best.pt", "BEST.H5", "best.h5~", ".best.h5"]
    for name in names:
        (tmp_path / name).write_text("no checkpoint yet")
    others = {"empty": b"", "log.txt": b"loss 1\n" * 999, "a.zip": b"PK\3\4", "b.h5": b"\x89HDF\r\n\x1a\n"}
    for name, content in others.items():
        (tmp_path / name).write_bytes(content)
    for step, name in enumerate(names):
        shutil.copy(store.save(step, {"w": values(step, 80)}), tmp_path / name)
    for step in 8, 9:
        store.save(step, {"w": values(step, 80)})
    assert all(holds(tmp_path / name, {"w": values(step, 80)}) for step, name in enumerate(names))
    assert len(os.listdir(tmp_path / "blocks.shards")) == len(names) + 1


def test_a_folder_that_links_to_anothers_packs_adds_none_and_frees_none(tmp_path):
    first = cs.Checkpoints(tmp_path / "first", incremental=True).save(1, run_at(1))
    (fork := tmp_path / "fork").mkdir()
    shutil.copy(first, fork)
    (fork / "blocks.shards").symlink_to(first.parent / "blocks.shards")
    with pytest.raises(cs.CheckpointError, match=r"blocks\.shards is a link"):
        cs.Checkpoints(fork, cs.Latest(1), incremental=True).save(2, run_at(2))
    cs.Checkpoints(fork, cs.Latest(1)).save(2, run_at(2))
    assert holds(first, run_at(1))
