"""Manifests that are wrong although their digests are right."""

import io
import random
import resource
import shutil
import struct
from collections import Counter, namedtuple

import numpy as np
import pytest
import xxhash

import confser as cs
from confser.checkpoint import pack, unpack
from tests.checkpoint.helpers import ROOT, flat_views, model, run_python
from tests.checkpoint.test_ranks import on_threads, optimizer

Pair = namedtuple("Pair", "a b")
NUMBERS = [0, 1, 2, 3, 7, 8, 64, -1, -8, 255, 2**18, 2**31, 2**41, 2**42, 2**62, 2**63 - 1, -(2**63)]
OTHERS = [None, True, 0.5, 2**64, "", "array", "same", "ranks", "<f4", "|O8", "|S9", b"", [], [0], [[]], {}]
PACKED = ("tree", "specs", "boxes")


def forged(data, change):
    """The file with its manifest changed. The new index is put at the end."""
    version, _, start, size, manifest_size, blocks = struct.unpack_from("<6Q", data, 8)
    manifest = unpack(data[start : start + manifest_size], lists=True)
    if version == 2:
        manifest |= {key: unpack(manifest[key], lists=True) for key in PACKED}
        manifest["arrays"] = np.frombuffer(manifest["arrays"], "<i8").reshape(-1, 4).tolist()
    change(manifest)
    if version == 2:
        manifest |= {key: pack(manifest[key]) for key in PACKED if key in manifest}
        try:
            manifest["arrays"] = np.array(manifest["arrays"], "<i8").tobytes()
        except (KeyError, TypeError, ValueError, OverflowError):
            manifest["arrays"] = b"?"
    index = pack(manifest) + data[start + manifest_size : start + size]
    sizes = version, len(data) + len(index), len(data), len(index), len(pack(manifest)), blocks
    header = data[:8] + struct.pack("<6Q", *sizes) + xxhash.xxh3_128_digest(index) + data[72:4080]
    return header + xxhash.xxh3_128_digest(header) + data[4096:] + index


def spec(shape=(4,), strides=None, dtype="<f8"):
    return [dtype, shape, strides, None, "cpu", False]


def boxes(*pieces):
    rows = np.array([(1, 0, 0, offset) for _, offset in pieces], "<i8").tobytes()
    starts = [[start] for start, _ in pieces]
    return {"specs": [spec(), spec([2])], "arrays": [[0, -1, 0, 0]], "boxes": [[starts, rows]]}


def saved(tree):
    cs.save(stream := io.BytesIO(), tree)
    return stream.getvalue()


def test_an_array_is_put_together_from_its_boxes():
    data = forged(saved(np.arange(4.0)), lambda manifest: manifest.update(boxes((0, 16), (2, 0))))
    assert cs.load(io.BytesIO(data)).tolist() == [2, 3, 0, 1]


@pytest.mark.parametrize(
    "change",
    [
        {"specs": [spec([1 << 38])]},
        {"specs": [spec(strides=[-8])]},
        {"specs": [spec(strides=b"\x08")]},
        {"specs": [spec([-1])]},
        {"specs": [spec([1 << 40, 1 << 40], [0, 0])]},
        {"specs": [spec(dtype="|O8")]},
        {"arrays": [[0, 0, 9, 0]]},
        {"arrays": [[0, 1, 0, 0]]},
        {"arrays": [[0, 0, 0, 8]]},
        boxes((0, 0)),
        boxes((0, 0), (1, 16)),
        boxes((0, 0), (2, 8)),
        {"shards": ["../../somewhere"]},
        {"tree": ["pickle", b""]},
        {"tree": ["config", b"\xc1"]},
        {"tree": ["same", 0]},
        {"tree": ["views", pack(flat_views({"w": (5,)}).table.columns), {"float32": 0}]},
        {"metrics": None},
    ],
)
def test_a_malformed_manifest_is_refused(change):
    data = forged(saved(np.ones(4)), lambda manifest: manifest.update(change))
    with pytest.raises(cs.CorruptCheckpointError, match="malformed"):
        cs.load(io.BytesIO(data))


def mixed():
    base, rng = np.arange(24.0).reshape(4, 6), np.random.default_rng(0)
    plain = {"n": 1, 2: [1.5, None], "c": 1j, "s": np.float32(2), "config": cs.Latest(2)}
    views = [base, base[1], base[::-1, 2], np.asfortranarray(base), np.zeros((0, 2))]
    return {"model": model(2), "views": views, "rng": rng, "again": rng, "pair": Pair(plain, (np.ones(3),))}


def mutate(manifest, chance):
    places, waiting = [], [manifest]
    while waiting:
        parent = waiting.pop()
        for key in list(parent) if isinstance(parent, dict) else range(len(parent)):
            places.append((parent, key))
            if isinstance(parent[key], list | dict) and key != "environment" and len(parent[key]) < 50:
                waiting.append(parent[key])
    parent, key = chance.choice(places)
    old, way = parent[key], chance.random()
    if way < 0.1:
        del parent[key]
    elif way < 0.25:
        other, other_key = chance.choice(places)
        parent[key] = unpack(pack(other[other_key]), lists=True)
    elif isinstance(old, bytes) and old and way < 0.9:
        at = chance.randrange(len(old))
        parent[key] = old[:at] + bytes([chance.choice([0, 1, 0x90, 0xFF, old[at] ^ 1])]) + old[at + 1 :]
    else:
        parent[key] = chance.choice(NUMBERS if isinstance(old, int) and way < 0.9 else NUMBERS + OTHERS)


def read_each_array(path):
    with cs.open(path) as file:
        for name in file.index.arrays:
            file[name]


def restore_agrees_with_load(path, make):
    cs.restore(path, target := make(), rank=0)
    loaded = dict(cs.walk_arrays(cs.load(path, raw=True, rank=0)))
    assert all(array.tobytes() == loaded[name].tobytes() for name, array in cs.walk_arrays(target))


def fuzz(folder, count):
    """Runs in a process of its own, under a cap on its memory."""

    def save_sharded(ranks):
        part = optimizer(np.random.default_rng(0))
        part.shard(ranks)
        cs.save(folder / "sharded.h5", {"optimizer": part, "own": np.full(3, ranks.rank)})

    on_threads(2, save_sharded)
    cs.save(folder / "mixed.h5", mixed())
    shutil.copytree(ROOT / "fixtures/format-1", folder / "old")
    targets = {
        "mixed.h5": mixed,
        "sharded.h5": lambda: {"optimizer": optimizer(np.random.default_rng(1)), "own": np.full(3, 9)},
        "old/sharded.h5": dict,
    }
    originals = {name: (folder / name).read_bytes() for name in targets}
    mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()  # noqa: SIM115
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (1 << 30), resource.RLIM_INFINITY))
    outcomes = Counter()
    for seed in range(count):
        chance = random.Random(seed)
        name = chance.choice(["mixed.h5", *targets])
        path = folder / name
        path.write_bytes(forged(originals[name], lambda manifest, chance=chance: mutate(manifest, chance)))
        for read in (
            cs.verify,
            cs.load,
            lambda path: cs.read_index(path).tree,
            lambda path: cs.load(path, raw=True, only="*a*"),
            read_each_array,
            lambda path, name=name: restore_agrees_with_load(path, targets[name]),
        ):
            try:
                read(path)
                outcomes["read"] += 1
            except cs.ConfserError:
                outcomes["refused"] += 1
            except Exception as error:
                error.add_note(f"seed {seed}")
                raise
    print(outcomes["read"], outcomes["refused"])


@pytest.mark.parametrize("count", [300, pytest.param(20_000, marks=pytest.mark.stress)])
def test_any_mutation_is_read_or_refused(tmp_path, count):
    source = """
        import pathlib, sys
        from tests.checkpoint.test_malformed import fuzz
        fuzz(pathlib.Path(sys.argv[1]), int(sys.argv[2]))
    """
    result = run_python(source, tmp_path, count)
    assert result.returncode == 0, result.stderr
    read, refused = map(int, result.stdout.split())
    print(f"mutations: {read} reads and {refused} refusals")
    assert min(read, refused) > count // 2


def test_boxes_serve_one_array():
    change = boxes((0, 0), (2, 16)) | {"arrays": [[0, -1, 0, 0]] * 2}
    with pytest.raises(cs.CorruptCheckpointError, match="same entry"):
        cs.load(io.BytesIO(forged(saved(np.ones(4)), lambda manifest: manifest.update(change))))


def shared_at_two_depths():
    deep = model(0, inner=nested(None))
    return [deep, nested(deep)]


def nested(value):
    for _ in range(60):
        value = [value]
    return value


@pytest.mark.parametrize(
    "tree",
    [
        shared_at_two_depths(),
        [model(0, inner=dict.fromkeys(range(20_000)))] * 600,
        np.zeros((0, 1 << 50), np.uint8),
        np.void(b""),
        {np.datetime64(1, "ns"): "a time", 1: "a number"},
    ],
)
def test_what_would_not_load_as_it_is_is_not_saved(tmp_path, tree):
    with pytest.raises(cs.CheckpointError):
        cs.save(tmp_path / "f.h5", tree)
    assert not list(tmp_path.iterdir())
