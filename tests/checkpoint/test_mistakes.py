import io
import warnings
from collections import Counter, defaultdict

import numpy as np
import pytest

import confser as cs


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def layers(count, value):
    return {"model": {f"l{i}": {"w": np.full(2, value)} for i in range(count)}}


@pytest.mark.parametrize("only", ["model", "model/*", "model/*/w", "*/w", "model/l?"])
def test_what_is_selected_in_the_target_must_be_in_the_checkpoint(only):
    cs.save("f.h5", layers(2, 1.0))
    target = layers(3, 0.0)
    with pytest.raises(cs.CheckpointMismatchError, match=r"model/l2.*missing from the checkpoint"):
        cs.restore("f.h5", target, only=only)
    assert not target["model"]["l0"]["w"].any()
    cs.restore("f.h5", target, only=iter(["model/l[01]"]))
    assert [layer["w"][0] for layer in target["model"].values()] == [1, 1, 0]


def test_selected_slices_of_an_object_must_be_in_the_checkpoint():
    cs.save("f.h5", {"a": cs.Optimizer({"w": np.ones(2)})})
    target = {"a": cs.Optimizer({"w": np.zeros(2)}), "b": cs.Optimizer({"w": np.zeros(2)})}
    with pytest.raises(cs.CheckpointMismatchError, match="b/params/w"):
        cs.restore("f.h5", target, only="*/params/w")


def test_plain_mappings_keep_their_class():
    cs.save("f.h5", {"seen": Counter("aab"), "deep": [{"by": {"x": Counter("c")}}]})
    target = {"seen": Counter("z"), "deep": [{"by": defaultdict(Counter)}]}
    cs.restore("f.h5", target)
    assert target["seen"].most_common() == [("a", 2), ("b", 1)]
    assert target["deep"][0]["by"]["x"].most_common() == [("c", 1)]
    assert target["deep"][0]["by"]["new"]["d"] == 0


def test_one_generator_takes_two_saved_ones_only_if_they_are_equal():
    rng = np.random.default_rng
    cs.save("f.h5", {"a": rng(1), "b": rng(1), "c": rng(2)})
    target = dict.fromkeys("abc", rng(3))
    with pytest.raises(cs.CheckpointMismatchError, match="'c': it is the same object as 'a'"):
        cs.restore("f.h5", target)
    cs.restore("f.h5", target, only=["a", "b"])
    assert target["a"].random() == rng(1).random()


def test_a_metric_may_need_a_gradient():
    torch = pytest.importorskip("torch")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        cs.save("f.h5", {}, metrics={"loss": torch.ones((), requires_grad=True) * 2})
    assert cs.read_index("f.h5").metrics == {"loss": 2}


@pytest.mark.parametrize("make", [lambda path: path.mkdir(), lambda path: path.symlink_to("gone")])
def test_a_checkpoints_name_on_something_else_counts_as_damage(make):
    store = cs.Checkpoints("d", keep=cs.Latest(1))
    store.save(1, {})
    make(store.path(5))
    store.save(2, {})
    with pytest.warns(cs.ConfserWarning, match="step-00000005"):
        assert store.latest() == store.path(2)
    assert store.steps() == [2, 5]


def test_ordinary_mistakes_are_named(tmp_path):
    cs.save("f.h5", {"a": 1})
    closed = io.BytesIO()
    closed.close()
    with open("f.h5", "rb") as for_reading:
        for call, message in [
            (lambda: cs.save("out/", {}), "file's name"),
            (lambda: cs.save("", {}), "file's name"),
            (lambda: cs.Checkpoints(""), "folder's name"),
            (lambda: cs.save(for_reading, {}), "only for reading"),
            (lambda: cs.save(closed, {}), "closed"),
            (lambda: cs.load(closed), "closed"),
            (lambda: cs.save("g.h5", {}, metrics=0.1), "named numbers"),
            (lambda: cs.load("f.h5", only=[1]), "patterns"),
        ]:
            with pytest.raises(cs.CheckpointError, match=message):
                call()
    assert [path.name for path in tmp_path.iterdir()] == ["f.h5"]


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.0.0", reason="numpy 1 has no such arrays")
def test_too_many_dimensions_are_named():
    with pytest.raises(cs.CheckpointError, match="'a' has 40 dimensions"):
        cs.save("f.h5", {"a": np.zeros((1,) * 40)})


def test_a_key_that_nests_too_deep_is_refused(tmp_path):
    key = ()
    for _ in range(600):
        key = (key,)
    with pytest.raises(cs.CheckpointError, match="'table' nests over"):
        cs.save(tmp_path / "run.h5", {"table": {key: 1}})
