import numpy as np
import pytest

import confser as cs
from confser.interop.weights import load_weights, read_weights, save_weights, weights_of


@pytest.fixture(params=["w.npz", "w.safetensors"])
def path(request, tmp_path):
    if request.param.endswith("safetensors"):
        pytest.importorskip("safetensors")
    return tmp_path / request.param


def trainer(seed):
    net = cs.Sequential([cs.Dense(3), cs.Dense(2)], input=cs.FeedForward(4))
    return cs.Trainer(net, cs.TrainingConfig(loss=cs.CrossEntropy(), seed=seed))


def test_the_formats_own_readers_agree(path):
    grid = np.arange(12.0).reshape(3, 4)
    flat = {
        "file": grid.T,
        "é 1": grid[:, ::2],
        "big": grid.astype(">f4"),
        "one": np.array(True),
        "no": grid[:0],
    }
    save_weights(path, {**flat, "a": {"b": [grid]}, "note": "text"})
    load = np.load if path.suffix == ".npz" else pytest.importorskip("safetensors.numpy").load_file
    for read in dict(load(path)), read_weights(path):
        np.testing.assert_equal(read, {**flat, "a/b/0": grid})
        assert read["one"].shape == ()


def test_a_trainer_from_memory_or_from_its_checkpoint(path):
    run, other = trainer(0), trainer(1)
    run.save(path.with_name("run.h5"))
    save_weights(path, run)
    direct = path.read_bytes()
    save_weights(path, path.with_name("run.h5"))
    assert path.read_bytes() == direct
    assert load_weights(path, other) == []
    np.testing.assert_equal(dict(other.params), dict(run.params))


def test_a_torch_module_with_tied_bfloat16_weights(path):
    torch = pytest.importorskip("torch")

    def make():
        model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 3)).bfloat16()
        model[1].weight = model[0].weight
        return model

    model, other = make(), make()
    cs.save(path.with_name("run.h5"), {"model": model, "extra": np.ones(2)})
    save_weights(path, path.with_name("run.h5"))
    weights = read_weights(path)
    assert sorted(weights) == sorted(model.state_dict())
    del weights["1.weight"]
    load_weights(weights, other)
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_jax_tree(path):
    jnp = pytest.importorskip("jax.numpy")
    save_weights(path, {"layer": {"w": jnp.full(2, 0.5)}})
    target = {"layer": {"w": jnp.zeros(2)}}
    load_weights(path, target)
    assert isinstance(target["layer"]["w"], jnp.ndarray) and target["layer"]["w"].tolist() == [0.5, 0.5]


def test_one_of_several_models_is_chosen_by_its_path():
    tree = {"runs": {"a": trainer(0), "b": trainer(1)}, "ema": {"x/w": np.ones(1)}}
    with pytest.raises(cs.CheckpointError, match="'runs/a', 'runs/b'"):
        weights_of(tree)
    np.testing.assert_equal(weights_of(tree, part="runs/b"), dict(tree["runs"]["b"].params))
    assert list(weights_of(tree, part="ema/x")) == ["w"]


@pytest.mark.parametrize(
    ("weights", "message"),
    [({}, "lack 'b'"), ({"b": np.ones(3)}, "shape"), ({"b": np.full(2, 0.1)}, "lose precision")],
)
def test_a_misfit_changes_nothing(weights, message):
    target = {"a": np.zeros(2), "b": np.zeros(2, np.float32)}
    with pytest.raises(cs.CheckpointMismatchError, match=message):
        load_weights({"a": np.ones(2), **weights}, target)
    assert not target["a"].any()


def test_without_strict_it_reports_what_is_left():
    target = {"a": np.zeros(2), "b": np.zeros(2)}
    assert load_weights({"a": np.ones(2, np.float16), "c": np.ones(1)}, target, strict=False) == ["b"]
    assert target["a"].all()


def test_a_failed_save_keeps_the_old_file_and_a_cut_one_is_refused(path):
    save_weights(path, {"a": np.ones(99)})
    with pytest.raises(cs.CheckpointError, match="cannot hold"):
        save_weights(path, {"a": np.zeros(1), "\0": np.array(["text"])})
    assert read_weights(path)["a"].all()
    assert list(path.parent.iterdir()) == [path]
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(cs.CorruptCheckpointError, match=path.name):
        read_weights(path)


def test_pickles_and_other_extensions_are_refused(tmp_path):
    np.savez(tmp_path / "objects.npz", a=np.array([{}]))
    with pytest.raises(cs.CorruptCheckpointError, match="plain arrays"):
        read_weights(tmp_path / "objects.npz")
    with pytest.raises(cs.CheckpointError, match="must end in"):
        save_weights(tmp_path / "w.pt", {"a": np.ones(1)})
