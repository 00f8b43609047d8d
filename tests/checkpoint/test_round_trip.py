import gc
import io
import os
import random
import struct
import threading
from collections import OrderedDict, namedtuple

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from confser.checkpoint import FlatViews, Latest, Varying, differences, load, restore, save, verify
from confser.errors import CheckpointError
from tests.checkpoint.helpers import Model, flat_views, model, run_python

Point = namedtuple("Point", "x y")


def round_trip(tree):
    stream = io.BytesIO()
    save(stream, tree)
    verify(stream)
    return load(stream)


def assert_same_array(a, b):
    assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


NUMBERS = ["?", "i1", "u8", ">i4", "f2", ">f8", "g", "c8", ">c16", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]


@pytest.mark.parametrize("dtype", [*NUMBERS, "S3", "U3", "M8[ns]", "m8[s]"])
@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (5,), (3, 4)])
def test_arrays_keep_their_bits(tmp_path, dtype, shape):
    array = np.random.default_rng(0).integers(0, 100, shape).astype(dtype)
    save(tmp_path / "a.h5", {"a": array})
    loaded = load(tmp_path / "a.h5")["a"]
    assert_same_array(loaded, array)
    assert loaded.flags.writeable and loaded.flags.aligned


LAYOUTS = {
    "fortran": np.asfortranarray,
    "permuted": lambda a: a.transpose(1, 2, 0),
    "strided": lambda a: a[:, ::2, 1:],
    "reversed": lambda a: a[::-1, :, ::-1],
    "line": lambda a: a.reshape(-1)[::3],
    "broadcast": lambda a: np.broadcast_to(a[0, 0], (7, a.shape[2])),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(2, 3, 4), (3, 700, 501)])
def test_any_memory_layout_loads_and_restores(tmp_path, layout, shape):
    base = np.random.default_rng(0).random(shape)
    array = LAYOUTS[layout](base)
    for tree in ({"a": array}, {"a": array, "base": base}):
        save(tmp_path / "a.h5", tree)
        assert_same_array(load(tmp_path / "a.h5")["a"], array)
        for target in (np.zeros(array.shape), np.zeros((*array.shape, 2))[..., 0], np.zeros_like(array)):
            restore(tmp_path / "a.h5", {"a": target}, only="a")
            assert_same_array(target, array)


@given(st.data())
def test_random_views_of_one_buffer_stay_views(data):
    base = np.arange(120.0).reshape(4, 5, 6)
    views = [base[data.draw(arrays.basic_indices(base.shape, min_dims=1))] for _ in range(3)]
    *loaded, loaded_base = round_trip([*views, base])
    base += 1
    loaded_base += 1
    for ours, theirs in zip(loaded, views, strict=True):
        assert_same_array(ours, theirs)


KEYS = (
    st.text(st.characters(exclude_categories=()), max_size=4)
    | st.integers()
    | st.sampled_from([".", "a/", "/"])
)
LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.binary() | KEYS
TREES = st.recursive(
    LEAVES | st.complex_numbers(allow_nan=False),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS | st.tuples(KEYS), inner),
)


@given(TREES)
def test_plain_data_keeps_its_types_and_order(tree):
    assert repr(round_trip(tree)) == repr(tree)


@given(st.lists(KEYS, unique=True))
def test_any_key_can_name_an_array(keys):
    tree = {key: {key: np.full(2, index)} for index, key in enumerate(keys)}
    assert repr(round_trip(tree)) == repr(tree)


def test_special_values():
    nan = struct.unpack("d", struct.pack("Q", 0xFFF8000000000123))[0]
    tree = OrderedDict(
        nan=[nan], big=-(2**200), f=np.float32(0.1), s=np.str_("é"), p=Point(1, 2), c=Latest(3)
    )
    loaded = round_trip(tree)
    assert struct.pack("d", loaded.pop("nan")[0]) == struct.pack("d", tree.pop("nan")[0])
    assert repr(loaded) == repr(dict(tree))


@pytest.mark.parametrize("algorithm", ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"])
def test_part_used_numpy_generators_continue(tmp_path, algorithm):
    def make(seed):
        kind = getattr(np.random, algorithm)
        return {
            "new": np.random.Generator(kind(seed)),
            "old": np.random.RandomState(kind(seed)),
            "bits": kind(seed),
        }

    def draw(tree):
        new = [tree["new"].random(dtype="f4"), tree["new"].spawn(1)[0].random()]
        return [*new, tree["old"].standard_normal(), tree["bits"].random_raw()]

    tree, target = make(1), make(2)
    draw(tree)
    save(tmp_path / "a.h5", tree)
    restore(tmp_path / "a.h5", dict(target))
    assert draw(tree) == draw(load(tmp_path / "a.h5")) == draw(target)


def test_standard_and_global_generators_continue(tmp_path):
    tree = {"own": random.Random(1), "python": random, "numpy": np.random}
    tree["own"].gauss()
    save(tmp_path / "a.h5", tree)
    expected = tree["own"].gauss(), tree["python"].random(), tree["numpy"].random()
    restore(tmp_path / "a.h5", tree)
    for each in (tree, load(tmp_path / "a.h5")):
        assert (each["own"].gauss(), each["python"].random(), each["numpy"].random()) == expected


def test_shared_things_are_stored_once_and_come_back_shared(tmp_path):
    big = np.zeros(1 << 18)
    inner = model(1)
    tree = {"model": dict(inner.params), "outer": model(2, inner=inner), "inner": inner, "a": big, "b": big}
    save(tmp_path / "a.h5", tree)
    loaded = load(tmp_path / "a.h5")
    assert (tmp_path / "a.h5").stat().st_size < 1.1 * big.nbytes
    assert loaded["a"] is loaded["b"]
    assert loaded["outer"].inner is loaded["inner"]
    assert isinstance(loaded["inner"], Model) and isinstance(loaded["inner"].params, FlatViews)
    assert differences(loaded, tree) == []
    loaded["inner"].params.buffers["float32"][:] = 7
    assert (loaded["model"]["dense0/weight"] == 7).all()


def test_equal_content_gives_equal_bytes_in_any_process(tmp_path):
    source = """
        import sys, numpy as np
        from confser.checkpoint import save
        from tests.checkpoint.helpers import model
        arrays = {key: np.full(99, ord(key)) for key in sys.argv[2]}
        save(sys.argv[1], {"model": model(3), **dict(sorted(arrays.items()))})
    """
    for name, order in (("a", "xyz"), ("b", "zyx")):
        assert run_python(source, tmp_path / name, order).stderr == ""
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_a_stream_gets_the_bytes_of_a_file_and_need_not_seek(tmp_path):
    tree = {"model": model(2), "strided": np.arange(10)[::2]}
    save(tmp_path / "a.h5", tree)
    reading, writing = os.pipe()
    with open(writing, "wb") as pipe:
        save(pipe, tree)
    with open(reading, "rb") as pipe:
        assert differences(load(pipe), tree) == []
    stream = io.BytesIO(bytes(100_000))
    save(stream, tree)
    assert stream.getvalue() == (tmp_path / "a.h5").read_bytes()


def test_loading_needs_neither_h5py_nor_ml_dtypes(tmp_path):
    every_pattern = np.arange(1 << 16, dtype="u2").view(ml_dtypes.bfloat16)
    save(tmp_path / "a.h5", {"a": every_pattern, "flat": flat_views({"w": (3,)}, dtype=ml_dtypes.bfloat16)})
    source = """
        import sys
        sys.modules["ml_dtypes"] = None
        from confser.checkpoint import load, save
        tree = load(sys.argv[1])
        assert "h5py" not in sys.modules and tree["flat"]["w"].shape == (3,)
        save(sys.argv[2], tree)
    """
    assert run_python(source, tmp_path / "a.h5", tmp_path / "b.h5").stderr == ""
    assert_same_array(load(tmp_path / "b.h5")["a"], every_pattern)


def cycle():
    items = [np.zeros(1)]
    items += [items, items]
    return items


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (object(), "'deep/1' is of type object"),
        (lambda: 0, "'deep/1' is of type function"),
        (np.array([None]), "'deep/1' has dtype object"),
        (np.zeros(2, "i4,f4"), "'deep/1' has dtype"),
        (np.ma.zeros(2), "'deep/1' is of type MaskedArray"),
        ({frozenset(): 1}, "'deep/1' has the key"),
        (Varying(random.SystemRandom()), "'deep/1' is of type SystemRandom"),
        (
            FlatViews(flat_views({"w": (4,)}).table, {"float32": np.zeros(3, "f4")}),
            "'deep/1' do not lie within",
        ),
        (cycle(), "contain itself"),
    ],
)
def test_anything_else_is_refused_with_its_path_and_the_old_file_stays(tmp_path, value, message):
    save(tmp_path / "a.h5", "old")
    with pytest.raises(CheckpointError, match=message):
        save(tmp_path / "a.h5", {"deep": [0, value]})
    assert load(tmp_path / "a.h5") == "old"
    assert os.listdir(tmp_path) == ["a.h5"]


def test_whatever_depth_saves_also_loads_and_restores(tmp_path):
    tree = np.ones(1)
    for _ in range(100):
        tree = {"a": tree}
    save(tmp_path / "a.h5", tree)
    restore(tmp_path / "a.h5", tree)
    assert differences(load(tmp_path / "a.h5"), tree) == []


def test_saving_keeps_links_and_permissions_and_makes_folders(tmp_path):
    path = tmp_path / "new földer" / "a.h5"
    save(path, 1)
    path.chmod(0o600)
    (tmp_path / "link").symlink_to(path)
    save(tmp_path / "link", 2)
    assert (load(path), path.stat().st_mode & 0o777) == (2, 0o600)
    with pytest.raises(CheckpointError, match="not a regular file"):
        save(tmp_path, 3)


def test_swapped_arguments_and_text_files_are_named():
    with pytest.raises(CheckpointError, match="needs a path"):
        save({"a": 1}, "a.h5")
    with pytest.raises(CheckpointError, match="'rb'"):
        load(io.StringIO())


def test_only_selects_within_objects_and_flat_views(tmp_path):
    state = flat_views({"a/w": (2,), "b/w": (3,)}, slots=("m", "v"))
    save(tmp_path / "a.h5", {"model": model(1), "state": state, "x[0]": 1, "ema": {"w": np.ones(2)}})
    assert differences(load(tmp_path / "a.h5", only="ema/*"), {"ema": {"w": np.ones(2)}}) == []
    expected = {"state": {name: {"v": state[name]["v"]} for name in state}, "x[0]": 1}
    assert differences(load(tmp_path / "a.h5", only=["state/*/v", "x[0]"]), expected) == []
    expected = {"model": {"params": dict(model(1).params)}}
    assert differences(load(tmp_path / "a.h5", only="model/params/dense0"), expected) == []
    assert isinstance(load(tmp_path / "a.h5", only="model")["model"], Model)
    with pytest.raises(CheckpointError, match=r"no path matches \['emma'\].*'ema'"):
        load(tmp_path / "a.h5", only=["model", "emma"])


def test_only_reads_just_the_chunks_that_it_needs():
    class Counting(io.BytesIO):
        count = 0

        def read(self, size):
            self.count += size
            return super().read(size)

    stream = Counting()
    views = flat_views({f"w{index}": (100_000,) for index in range(20)})
    save(stream, views)
    assert differences(load(stream, only=["w3", "w17"]), {"w3": views["w3"], "w17": views["w17"]}) == []
    assert stream.count < 1_700_000


@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "f2", "f4", "f8", "c8", "M8[s]"])
def test_a_list_of_numpy_scalars_keeps_their_type_and_bits(dtype, tmp_path):
    bits = np.random.default_rng(0).integers(0, 2 if dtype == "?" else 256, 1 << 14, np.uint8)
    losses, target = list(bits.view(dtype)), {"losses": [], "mixed": []}
    save(tmp_path / "a.h5", {"losses": losses, "mixed": [losses[0], 1.5]})
    restore(tmp_path / "a.h5", target)
    for found in load(tmp_path / "a.h5"), target:
        assert set(map(type, found["losses"])) == {np.dtype(dtype).type}
        assert b"".join(each.tobytes() for each in found["losses"]) == bits.tobytes()
        assert list(map(type, found["mixed"])) == [np.dtype(dtype).type, float]


def test_lists_of_equal_numbers_of_other_types_differ():
    assert differences([np.float32(1)], [np.float64(1)]) and differences([np.float64(1)], [1.0])


def test_only_picks_an_item_of_a_list_of_numpy_scalars(tmp_path):
    save(tmp_path / "a.h5", {"losses": list(np.float32([5, 6, 7]))})
    assert load(tmp_path / "a.h5", only="losses/1") == {"losses": {1: 6}}
    restore(tmp_path / "a.h5", target := {"losses": [np.float32(0)] * 3}, only="losses/1")
    assert target == {"losses": [0, 6, 0]}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_while_another_thread_saves_collects_its_garbage():
    writing, forked = threading.Event(), threading.Event()

    class Slow(io.BytesIO):
        def write(self, data):
            writing.set()
            forked.wait(60)
            return super().write(data)

    (saver := threading.Thread(target=save, args=(Slow(), {"step": 1}))).start()
    assert writing.wait(60)
    if not (child := os.fork()):
        os._exit(0 if gc.isenabled() else 1)
    forked.set()
    saver.join()
    assert os.waitpid(child, 0)[1] == 0 and gc.isenabled()
