"""The file as others see it: h5py, h5dump, and a reader written from docs/format.md."""

import shutil
import struct
import subprocess

import h5py
import ml_dtypes
import msgpack
import numpy as np
import pytest
import xxhash

from confser.checkpoint import Latest, Varying, load, save, verify, walk_arrays
from confser.checkpoint.format.structure import build_structure
from tests.checkpoint.helpers import flat_views, model


@pytest.fixture
def tree():
    base = np.arange(24.0).reshape(2, 3, 4)
    return {
        "optimizer": {
            "state": flat_views({"dense0/weight": (3, 4), "scale": (), "none": (0, 2)}, slots=("m", "v"))
        },
        "fortran": flat_views({"kernel": (2, 5, 3)}, order="F", dtype=np.float16),
        "views": [base, base[1], base[:, ::2, 1], base.T],
        "plain": {
            "flags": np.array([True, False]),
            "complex": np.array([1j]),
            "big": np.arange(3, dtype=">i4"),
        },
        "Größe 表": np.ones((600, 500)),
    }


def test_h5py_shows_every_array_under_its_path(tmp_path, tree):
    save(tmp_path / "a.h5", tree)
    (tmp_path / "a.h5").rename(tmp_path / "b.h5")
    with h5py.File(tmp_path / "b.h5") as file:
        assert file["optimizer/state/dense0/weight/m"].is_virtual
        for path, array in walk_arrays(tree):
            assert (file[path].dtype, file[path].shape) == (array.dtype, array.shape)
            assert np.array_equal(file[path][...], array), path


def test_h5py_shows_bfloat16_and_large_fortran_arrays(tmp_path):
    half = flat_views({"w": (2, 3)}, dtype=ml_dtypes.bfloat16)
    wide = np.asfortranarray(np.random.default_rng(0).random((1100, 1200), dtype="f4"))
    save(tmp_path / "a.h5", {"half": half, "wide": wide})
    with h5py.File(tmp_path / "a.h5") as file:
        assert np.array_equal(file["half/w"][...], half["w"].astype("f4"))
        assert np.array_equal(file["wide.T"][...], wide.T)


def test_keys_that_hdf5_would_confuse_get_names_of_their_own(tmp_path):
    keys = ["a", "a/b", "a//b", "a/./b", "a/", "/a", "a\0b", "", ".", "%", "\ud800", 1, "1", ".confser/index"]
    keys += ["\U0001f600" * 70_000, "\U0001f600" * 5000]
    save(tmp_path / "a.h5", {key: np.array([number]) for number, key in enumerate(keys)})
    found = []
    with h5py.File(tmp_path / "a.h5") as file:
        file.visititems(
            lambda _, item: found.append(item[0]) if getattr(item, "dtype", None) == "i8" else None
        )
    assert sorted(found) == list(range(len(keys)))


@pytest.mark.skipif(not shutil.which("h5dump"), reason="hdf5-tools is not installed")
def test_h5dump_reads_everything(tmp_path, tree):
    del tree["Größe 表"]
    save(tmp_path / "a.h5", {**tree, "model": model(3), "times": np.zeros(2, "M8[s]")})
    result = subprocess.run(["h5dump", tmp_path / "a.h5"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert f"{tree['optimizer']['state']['dense0/weight']['v'][0, 0]:g}" in result.stdout


def test_a_reader_written_from_the_specification(tmp_path):
    state = flat_views({"a": (100_000,), "w": (3, 4)}, slots=("m",))
    save(tmp_path / "a.h5", {"state": state, "step": 7})
    data = (tmp_path / "a.h5").read_bytes()
    magic, version, size, start, length, manifest_length, count = struct.unpack_from("<8s6Q", data)
    assert (magic, version, size) == (b"\x89CONFSER", 2, len(data))
    assert data[4080:4096] == xxhash.xxh3_128_digest(data[:4080])
    index = data[start : start + length]
    assert data[56:72] == xxhash.xxh3_128_digest(index)

    manifest = msgpack.unpackb(index[:manifest_length])
    _, _, keys, ((_, table, buffers), step) = msgpack.unpackb(manifest["tree"])
    spec, file, block, offset = struct.unpack_from("<4q", manifest["arrays"], 32 * buffers["float32"])
    dtype, shape, *others = msgpack.unpackb(manifest["specs"])[spec]
    assert (file, others) == (0, [None, None, "cpu", False])
    at, block_size = struct.unpack_from("<QQ", index, manifest_length + 16 * block)
    content = data[at : at + block_size]
    digests = [xxhash.xxh3_128_digest(content[i : i + 262144]) for i in range(0, block_size, 262144)]
    assert index[manifest_length + 16 * count :] == b"".join(digests)
    (a, b), (c, d) = sorted([(start, start + length), (at, at + block_size)])
    assert data[72:88] == xxhash.xxh3_128_digest(data[4096:a] + data[b:c] + data[d:])

    name, slot, _, first, slice_shape, _ = (column[1] for column in msgpack.unpackb(table))
    values = np.frombuffer(content, dtype, shape[0], offset)[first : first + 12].reshape(slice_shape)
    assert (keys, step) == (["state", "step"], 7) and np.array_equal(values, state[name][slot])


def test_the_structure_is_built_once_while_scalars_configs_and_histories_change(tmp_path):
    build_structure.cache_clear()
    for step in range(1, 20):
        tree = {
            "model": model(step),
            "keep": Latest(step),
            "past": Varying([np.ones(2)] * step),
            "w": np.ones(3),
        }
        save(tmp_path / "a.h5", tree, metrics={"loss": 1 / step})
        verify(tmp_path / "a.h5")
        assert len(load(tmp_path / "a.h5")["model"].history) == step
    assert build_structure.cache_info().misses == 1


def test_many_small_arrays_share_blocks_and_keep_their_names_and_alignment(tmp_path):
    rng = np.random.default_rng(0)
    dtypes = ["?", "f2", "f4", "c16", "S3", "i8"]
    tree = {
        f"group{index % 7}/w{index}": rng.integers(0, 9, rng.integers(0, 40)).astype(dtypes[index % 6])
        for index in range(2000)
    }
    save(tmp_path / "a.h5", tree | {"tied": tree["group3/w3"]})
    assert struct.unpack_from("<Q", (tmp_path / "a.h5").read_bytes(), 48)[0] < 100
    loaded = load(tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5") as file:
        assert file["tied"] == file["group3/w3"]
        for path, array in tree.items():
            assert loaded[path].flags.aligned and not file[path].is_virtual
            assert loaded[path].tobytes() == file[path][...].tobytes() == array.tobytes()
