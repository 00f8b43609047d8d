import io
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import confser as cs
from tests.checkpoint.helpers import ROOT, Model, damage, flat_views, model
from tests.checkpoint.test_ranks import on_threads, optimizer, tree_of


class Counting(io.BytesIO):
    count = 0

    def read(self, size):
        self.count += size
        return super().read(size)


def test_any_path_reads_as_load_gives_it(tmp_path):
    tree = {
        "model": model(2),
        "a/b": {"c": np.arange(3)},
        "list": [1, np.ones(2), [5, 6]],
        "keep": cs.Latest(2),
    }
    cs.save(tmp_path / "a.h5", tree, metrics={"loss": 0.5})
    with cs.open(tmp_path / "a.h5") as file:
        assert cs.differences(file[""], tree) == [] and isinstance(file["model"], Model)
        assert (file["model/step"], file["list/2/1"], file["keep"]) == (2, 6, cs.Latest(2))
        assert file["a/b/c"].tolist() == [0, 1, 2] and list(file["a"]) == ["b"]
        assert np.array_equal(file["model/params/dense0/weight"], tree["model"].params["dense0/weight"])
        assert (file.keys(), file.metrics) == (list(tree), {"loss": 0.5})
        assert "list/1" in file and "list/3" not in file and "list/1" in file.index.arrays
        for error in KeyError, cs.CheckpointError:
            with pytest.raises(error, match=r"a\.h5: there is no 'modle'.*'model'"):
                file["modle"]
        with pytest.raises(cs.CheckpointError, match="has an object at 'model', not an array"):
            file.array("model")
        array = file.array("a/b/c")
    with pytest.raises(cs.CheckpointError, match="is closed"):
        array[0]


def test_keys_that_spell_one_path_stay_apart(tmp_path):
    tree = {1: np.zeros(1), "1": np.zeros(2), "a/b": np.zeros(3), "a": {"b": np.zeros(4)}, "1~2": np.zeros(5)}
    cs.save(tmp_path / "a.h5", tree)
    with cs.open(tmp_path / "a.h5") as file:
        sizes = {path: info.size for path, info in file.index.arrays.items()}
        assert sizes == {"1": 1, "1~3": 2, "a/b": 3, "a/b~2": 4, "1~2": 5}
        assert sizes == {path: file[path].size for path in sizes}
    assert sizes == {path: array.size for path, array in cs.walk_arrays(tree)}


@pytest.mark.parametrize("order", "CF")
@given(st.data())
def test_a_slice_is_numpys(order, data):
    array = np.arange(120.0).reshape((4, 5, 6), order=order)
    cs.save(stream := io.BytesIO(), {"a": array, "scalar": np.array(3)})
    index = data.draw(arrays.basic_indices(array.shape, allow_newaxis=True))
    with cs.open(stream) as file:
        assert np.array_equal(file.array("a")[index], array[index])
        assert file.array("scalar")[()] == np.asarray(file.array("scalar")) == 3


@pytest.mark.parametrize(
    ("index", "chunks"), [(np.s_[100:110], 2), (np.s_[::-500], 8), (np.s_[7, 5], 1), (np.s_[-1:, ::3], 1)]
)
def test_a_slice_reads_only_its_chunks(index, chunks):
    array = np.random.default_rng(0).random((2000, 1000))
    cs.save(stream := Counting(), {"other": np.ones(500_000), "a": array})
    with cs.open(stream) as file:
        assert np.array_equal(file.array("a")[index], array[index])
        with pytest.raises(IndexError):
            file.array("a")[2000]
        with pytest.raises(TypeError, match="integers, slices"):
            file.array("a")[[1, 2]]
    assert stream.count < chunks * (256 << 10) + 20_000


def test_a_slice_is_verified(tmp_path):
    cs.save(tmp_path / "a.h5", {"a": np.ones(200_000)})
    damage(tmp_path / "a.h5", "a", 1_000_000)
    with cs.open(tmp_path / "a.h5") as file:
        assert file.array("a")[:90_000].all()
        with pytest.raises(cs.DamageError, match="'a'"):
            file.array("a")[120_000:130_000]


def test_one_array_of_many_is_found_without_an_object_for_each(tmp_path):
    cs.save(tmp_path / "a.h5", {f"w{index}": np.full(2, index) for index in range(5000)})
    tracemalloc.start()
    try:
        with cs.open(tmp_path / "a.h5") as file:
            assert file["w4321"].tolist() == [4321] * 2
            objects = len(tracemalloc.take_snapshot().traces)
    finally:
        tracemalloc.stop()
    assert objects < 2000


def test_folders_shards_ranks_and_format_1_open_too(tmp_path):
    whole = optimizer(np.random.default_rng(0))

    def save(ranks):
        part = optimizer(np.random.default_rng(0))
        part.shard(ranks)
        cs.Checkpoints(tmp_path, ranks=ranks).save(3, {"optimizer": part, **tree_of(ranks.rank)})

    with pytest.raises(cs.CheckpointError, match="holds no checkpoint"):
        cs.open(tmp_path)
    on_threads(3, save)
    with cs.open(tmp_path, rank=2) as file:
        assert np.array_equal(
            file.array("optimizer/state/a/m")[3:38:2, 1:], whole.state["a"]["m"][3:38:2, 1:]
        )
        assert (file["uneven"], file["uneven/@rank1"]) == ([0, 0], [0])
    old = ROOT / "fixtures/format-1"
    with cs.open(old / "sharded.h5") as file:
        assert file.index.format_version == 1
        for path, array in cs.walk_arrays(cs.load(old / "trainer.h5", raw=True)):
            np.testing.assert_allclose(file.array(path)[...], array, rtol=1e-9)


def test_a_stored_array_stands_for_its_values(tmp_path):
    views = flat_views({"w": (300, 400)}, order="F")
    cs.save(tmp_path / "a.h5", views)
    with cs.open(tmp_path / "a.h5") as file:
        cs.save(tmp_path / "b.h5", {"renamed": file.array("w")})
        cs.restore([file.array("w")], [target := np.zeros((300, 400), "f4")])
    assert cs.differences([cs.load(tmp_path / "b.h5")["renamed"], target], [views["w"]] * 2) == []


def test_a_damaged_stored_array_leaves_a_target_unchanged(tmp_path):
    cs.save(tmp_path / "a.h5", {"w": np.ones(3_000_000)})
    damage(tmp_path / "a.h5", "w", 23_000_000)
    with cs.open(tmp_path / "a.h5") as file, pytest.raises(cs.DamageError):
        cs.restore([file.array("w")], [target := np.zeros(3_000_000)])
    assert not target.any()


def test_importing_everything_leaves_the_built_in_open():
    names = {}
    exec("from confser import *\nfrom confser.checkpoint import *", names)
    assert "open" not in names and "load" in names


@pytest.mark.parametrize("call", [cs.load, cs.open, cs.Checkpoints, lambda url: cs.save(url, {})])
def test_a_url_is_not_taken_for_a_local_path(tmp_path, monkeypatch, call):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(cs.CheckpointError, match="with no password") as caught:
        call("s3://key:secret@bucket/run")
    assert "secret" not in str(caught.value) and not list(tmp_path.iterdir())


class Wrapper:
    def __init__(self, inner):
        self.inner = inner


class WrapperAdapter(cs.Adapter):
    name, types = "tests.OpenWrapper", (Wrapper,)

    def get_state(self, value, peers):
        return value.inner

    def set_state(self, value, state, peers):
        return value

    def build(self, state):
        return Wrapper(state)


def test_an_object_around_one_array_comes_as_that_object(tmp_path):
    cs.register_adapter(WrapperAdapter())
    cs.save(tmp_path / "f.h5", {"x": Wrapper(Wrapper(np.arange(3)))})
    with cs.open(tmp_path / "f.h5") as file:
        assert file["x"].inner.inner.tolist() == file.array("x")[:].tolist() == [0, 1, 2]


def test_a_folders_open_checkpoint_outlives_its_shards(tmp_path):
    def save(ranks):
        cs.Checkpoints(tmp_path, ranks=ranks).save(1, {"own": np.full(3, ranks.rank)})

    on_threads(2, save)
    with cs.open(tmp_path, rank=1) as file:
        cs.Checkpoints(tmp_path, cs.Latest(1)).save(2, {})
        assert [path.name for path in tmp_path.iterdir()] == ["step-00000002.h5"]
        assert file["own"].tolist() == [1, 1, 1]
