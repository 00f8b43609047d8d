import io
import json
import os
import pickle
import random
import shutil
import struct
import threading
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
import xxhash

from confser.checkpoint import DamageError, EditedError, differences, load, restore, save, verify
from confser.errors import CheckpointError, CorruptCheckpointError
from tests.checkpoint.helpers import ROOT, damage, flat_views, model, run_python


def small_state():
    return {"model": model(3), "rng": np.random.default_rng(0), "w": np.arange(500.0), "note": "é"}


def outcome(data):
    """Anything but these would propagate, and fail the test."""
    try:
        if differences(load(io.BytesIO(data)), small_state()):
            return "wrong"
    except CorruptCheckpointError:
        return "error"
    try:
        verify(io.BytesIO(data))
    except EditedError:
        return "identical, and verify says what changed"
    return "identical"


@pytest.fixture
def data():
    stream = io.BytesIO()
    save(stream, small_state())
    assert outcome(stream.getvalue()) == "identical"
    return stream.getvalue()


@pytest.mark.parametrize("count", [500, pytest.param(10_000, marks=pytest.mark.stress)])
def test_bit_flips_are_errors(data, count):
    outcomes = Counter()
    for bit in [*range(64), *random.Random(0).sample(range(64, len(data) * 8), count - 64)]:
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        outcomes[outcome(flipped)] += 1
    print(f"flips in {len(data)} bytes: {outcomes}")
    assert set(outcomes) == {"error", "identical, and verify says what changed"}


@pytest.mark.parametrize("stride", [41, pytest.param(1, marks=pytest.mark.stress)])
def test_truncations_are_errors(data, stride):
    outcomes = Counter(outcome(data[:length]) for length in range(0, len(data), stride))
    print(f"truncations: {outcomes}")
    assert set(outcomes) == {"error", "identical, and verify says what changed"}


@pytest.mark.parametrize("kills", [20, pytest.param(1000, marks=pytest.mark.stress)])
def test_a_killed_writer_leaves_a_whole_checkpoint(tmp_path, kills):
    result = run_python("from tests.checkpoint.killing import main; main()", tmp_path, kills)
    assert result.stderr == ""
    counts = json.loads(result.stdout)
    print(f"kills: {counts}")
    assert counts["whole"] == kills and counts["killed while writing"] > 0
    assert sorted(os.listdir(tmp_path)) == ["folder", "run.h5"]
    assert len(os.listdir(tmp_path / "folder")) == 2


@pytest.mark.parametrize("limits", [10, pytest.param(200, marks=pytest.mark.stress)])
def test_a_full_disk_loses_nothing(tmp_path, limits):
    source = """
        import os, resource, sys, numpy as np, pytest
        import confser.checkpoint as cs
        from confser.errors import CheckpointError
        folder, tree = sys.argv[1], {"w": np.ones(1_200_000)}
        store = cs.Checkpoints(folder, keep=cs.Latest(1))
        path = store.save(1, "old")
        for limit in np.linspace(0, tree["w"].nbytes, int(sys.argv[2]), dtype=int):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
            for attempt in (lambda: cs.save(path, tree), lambda: store.save(2, tree)):
                with pytest.raises(CheckpointError, match="cannot save .*File too large"):
                    attempt()
                assert cs.load(store.latest()) == "old" and os.listdir(folder) == [path.name]
    """
    result = run_python(source, tmp_path, limits)
    assert (result.returncode, result.stderr) == (0, "")


def test_data_is_synced_before_the_rename_and_the_folder_after(tmp_path, monkeypatch):
    calls = []
    replace = os.replace
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "replace", lambda *paths: calls.append("rename") or replace(*paths))
    save(tmp_path / "a.h5", 1)
    assert calls == [(tmp_path / "a.h5").stat().st_ino, "rename", tmp_path.stat().st_ino]


@pytest.mark.parametrize("system", ["without vectored calls", "with short transfers"])
def test_other_systems_write_and_read_the_same(tmp_path, monkeypatch, data, system):
    if system == "without vectored calls":
        monkeypatch.delattr(os, "preadv")
        monkeypatch.delattr(os, "pwrite")
    else:
        read, write = os.preadv, os.pwrite
        monkeypatch.setattr(os, "preadv", lambda file, parts, at: read(file, [parts[0][:999]], at))
        monkeypatch.setattr(os, "pwrite", lambda file, data, at: write(file, data[:999], at))
    save(tmp_path / "a.h5", small_state())
    assert (tmp_path / "a.h5").read_bytes() == data
    assert differences(load(tmp_path / "a.h5"), small_state()) == []


def test_the_error_names_the_file_and_the_arrays_and_the_others_can_be_read(tmp_path):
    path = tmp_path / "a.h5"
    views = flat_views({"first": (200_000,), "second": (200_000,)})
    save(path, {"flat": views, "a": np.ones(2), "b\x1b": np.ones(2), "c": np.ones(2)})
    damage(path, ".confser/blocks/0", 1_500_000)
    damage(path, "b%1B")
    for read in (load, verify):
        with pytest.raises(DamageError, match=r"a\.h5 is damaged.*'flat/second', 'b\\x1b'") as caught:
            read(path)
        assert caught.value.arrays == ("flat/second", "b\x1b")
    sound = {"flat": {"first": views["first"]}, "a": np.ones(2), "c": np.ones(2)}
    assert differences(load(path, only=["flat/first", "a", "c"]), sound) == []


def test_arrays_before_a_cut_can_be_read(tmp_path):
    path = tmp_path / "a.h5"
    save(path, {"a": np.ones(9000), "b": np.ones(9000)})
    os.truncate(path, path.stat().st_size - 50_000)
    for only in (None, "b"):
        with pytest.raises(DamageError, match=r"cut short.*Arrays hit: 'b';"):
            load(path, only=only)
    assert load(path, only="a")["a"].all()


@pytest.mark.parametrize("edit", ["link", "external storage", "virtual", "oversized"])
def test_an_edit_that_points_elsewhere_is_not_followed(tmp_path, edit):
    other, path = str(tmp_path / "other.h5"), tmp_path / "a.h5"
    save(other, {"w": np.ones(4)})
    save(path, {"w": np.zeros(4)})
    with h5py.File(path, "r+") as file:
        del file["w"]
        if edit == "link":
            file["w"] = h5py.ExternalLink(other, "w")
        elif edit == "external storage":
            file.create_dataset("w", (4,), "f8", external=[(other, 0, 32)])
        elif edit == "virtual":
            layout = h5py.VirtualLayout((4,), "f8")
            layout[:] = h5py.VirtualSource(other, "w", (4,))
            file.create_virtual_dataset("w", layout)
        else:
            file.create_dataset("w", (1 << 40,), "f8", chunks=(4,))
    with pytest.raises(CorruptCheckpointError):
        verify(path)
    assert load(path)["w"].tolist() == [0] * 4


@pytest.mark.parametrize("version", [1, 2])
def test_a_file_annotated_with_h5py_loads_and_verify_says_so(tmp_path, version):
    path = tmp_path / "a.h5"
    shutil.copy(ROOT / "fixtures/format-1/optimizer.h5", path)
    before = load(path)
    if version == 2:
        save(path, before)
    with h5py.File(path, "r+") as file:
        file.attrs["note"] = "the best so far"
        file["params/head"].attrs["unit"] = "metres"
        file["notes/curve"] = np.arange(5000.0)
    assert differences(load(path), before) == []
    restore(path, before)
    with pytest.raises(EditedError, match=r"HDF5 structure was changed.*so it loads"):
        verify(path)
    with h5py.File(path, "r+") as file:
        file["params/head"][0] = 7
    with pytest.raises(DamageError, match="params/head") as caught:
        verify(path)
    assert not isinstance(caught.value, EditedError)


def test_an_array_that_changes_during_a_save_gives_a_sound_file(tmp_path):
    array, stop = np.zeros(4_000_000, "f4"), threading.Event()

    def change():
        while not stop.is_set():
            np.add(array, 1, out=array)

    with ThreadPoolExecutor() as pool:
        pool.submit(change)
        try:
            for _ in range(5):
                save(tmp_path / "a.h5", {"w": array})
                verify(tmp_path / "a.h5")
        finally:
            stop.set()


def test_an_array_that_changes_while_it_is_streamed_is_an_error():
    array = np.zeros(1000)

    class Changing(io.BytesIO):
        def write(self, data):
            array[0] += 1
            return super().write(data)

    with pytest.raises(CheckpointError, match="an array changed while it was saved"):
        save(Changing(), array)


@pytest.mark.parametrize("size", [1000, 3_000_000])
@pytest.mark.parametrize("order", "CF")
def test_only_verified_bytes_land_in_a_target(size, order):
    class Flaky(io.BytesIO):
        """Gives other bytes for whatever is read a second time."""

        def read(self, count):
            again = self.tell() in seen
            seen.add(self.tell())
            data = super().read(count)
            return b"\x55" * len(data) if again else data

    seen, file, target = set(), Flaky(), np.zeros((2, size // 2), order=order)
    save(file, [np.ones(target.shape)])
    if size == 1000:
        restore(file, [target])
        assert (target == 1).all()
    else:
        with pytest.raises(CheckpointError, match="changed after it was verified"):
            restore(file, [target])
        assert np.isin(target, (0, 1)).all()


def test_short_writes_are_finished_and_blocked_ones_raise(data):
    class Slow(io.RawIOBase):
        def __init__(self, room):
            self.taken, self.room = bytearray(), room

        def writable(self):
            return True

        def write(self, data):
            if len(self.taken) >= self.room:
                return None
            self.taken += data[:100]
            return len(data[:100])

    save(slow := Slow(len(data)), small_state())
    assert slow.taken == data
    for room in 0, 5000, len(data) - 200:
        for file in Slow(room), io.BufferedWriter(Slow(room), 64):
            with pytest.raises(CheckpointError, match="cannot save"):
                save(file, small_state())
            getattr(file, "raw", file).room = len(data) * 2


def test_a_read_only_file_is_not_replaced(tmp_path):
    save(tmp_path / "a.h5", "old")
    (tmp_path / "a.h5").chmod(0o444)
    with pytest.raises(CheckpointError, match="read-only"):
        save(tmp_path / "a.h5", "new")
    assert load(tmp_path / "a.h5") == "old" and os.listdir(tmp_path) == ["a.h5"]


def test_a_newer_format_is_named(data):
    header = data[:8] + struct.pack("<Q", 3) + data[16:4080]
    with pytest.raises(CheckpointError, match=r"has format 3.*newer release") as caught:
        load(io.BytesIO(header + xxhash.xxh3_128_digest(header) + data[4096:]))
    assert not isinstance(caught.value, CorruptCheckpointError)


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("configuration.json", "{}")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: pytest.importorskip("torch").save({}, path), "a torch file"),
        (
            lambda path: pytest.importorskip("safetensors.numpy").save_file({"a": np.ones(1)}, path),
            "safetensors",
        ),
        (write_zip, "a DL4J zip"),
        (lambda path: h5py.File(path, "w").close(), "HDF5 file that another program wrote"),
        (lambda path: path.write_bytes(pickle.dumps({})), "a pickle"),
        (lambda path: path.write_text('{"@class": "confser.Adam"}'), "a JSON config"),
        (lambda path: path.mkdir(), "is a folder"),
        (lambda path: None, "No such file"),
    ],
)
def test_files_of_other_kinds_are_named(tmp_path, write, message):
    write(tmp_path / "file")
    with pytest.raises(CheckpointError, match=message):
        load(tmp_path / "file")
