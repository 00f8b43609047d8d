import io
import json
import os
import pickle
import random
import struct
import zipfile
from collections import Counter

import h5py
import numpy as np
import pytest
import xxhash

from confser.checkpoint import DamageError, differences, load, manifest, restore, save, transfer, verify
from confser.errors import CheckpointError, CorruptCheckpointError
from tests.checkpoint.helpers import damage, flat_views, model, run_python


def small_state():
    return {"model": model(3), "rng": np.random.default_rng(0), "w": np.arange(500.0), "note": "é"}


def outcome(data):
    """Anything but these three would propagate, and fail the test."""
    try:
        return "wrong" if differences(load(io.BytesIO(data)), small_state()) else "identical"
    except CorruptCheckpointError:
        return "error"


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
    assert outcomes == {"error": count}


@pytest.mark.parametrize("stride", [41, pytest.param(1, marks=pytest.mark.stress)])
def test_truncations_are_errors(data, stride):
    outcomes = Counter(outcome(data[:length]) for length in range(0, len(data), stride))
    print(f"truncations: {outcomes}")
    assert set(outcomes) == {"error"}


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
        monkeypatch.delattr(transfer.os, "preadv")
        monkeypatch.delattr(transfer.os, "pwritev")
    else:
        for name in ("preadv", "pwritev"):
            call = getattr(os, name)
            monkeypatch.setattr(os, name, lambda fd, parts, at, call=call: call(fd, [parts[0][:999]], at))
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
        with pytest.raises(DamageError, match=r"cut short.*Arrays hit: 'b'\."):
            load(path, only=only)
    assert load(path, only="a")["a"].all()


@pytest.mark.parametrize("edit", ["link", "external storage", "virtual", "oversized"])
def test_a_file_edited_to_point_elsewhere_is_refused(tmp_path, edit):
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
    for read in (load, verify, lambda path: restore(path, {"w": np.zeros(4)})):
        with pytest.raises(CorruptCheckpointError):
            read(path)


@pytest.mark.parametrize(
    "change",
    [
        {"arrays": [[0, 0, "<f8", [1 << 40], None]]},
        {"arrays": [[0, 0, "<f8", [4], [-8]]]},
        {"arrays": [[0, 0, "<f8", [-1], None]]},
        {"arrays": [[0, 0, "<f8", [1 << 40, 1 << 40], [0, 0]]]},
        {"arrays": [[9, 0, "<f8", [4], None]]},
        {"arrays": [[0, 0, "|O8", [4], None]]},
        {"tree": ["pickle", b""]},
        {"tree": ["config", b"\xc1"]},
        {"tree": ["same", 0]},
        {"tree": ["views", manifest.pack(flat_views({"w": (5,)}).table.columns), {"float32": 0}]},
        {"metrics": None},
    ],
)
def test_a_malformed_manifest_with_right_digests_is_refused(monkeypatch, change):
    pack = manifest.pack
    monkeypatch.setattr(manifest, "pack", lambda content: pack(content | change))
    save(stream := io.BytesIO(), np.ones(4))
    with pytest.raises(CorruptCheckpointError, match="malformed"):
        load(stream)


def test_a_newer_format_is_named(data):
    header = data[:8] + struct.pack("<Q", 2) + data[16:4080]
    with pytest.raises(CheckpointError, match=r"has format 2.*newer release") as caught:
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
