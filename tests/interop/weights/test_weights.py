import io
import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import confser as cs
from confser.interop.weights import load_weights, read_weights, save_weights, weights_of
from confser.interop.weights.files import write_weights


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


def safetensors_file(path, header, data):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


TORCH_DTYPES = """
    bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64 complex64
    float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2
"""


@pytest.mark.parametrize("name", TORCH_DTYPES.split())
def test_each_dtype_goes_to_and_from_torchs_safetensors(name, path):
    torch, library = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    bits = (torch.arange(48).reshape(2, 24) % (2 if name == "bool" else 47)).to(torch.uint8)
    tensor = bits.view(getattr(torch, name))
    theirs, ours = path.with_name("theirs.safetensors"), path.with_name("ours.safetensors")
    library.save_file({"x": tensor}, theirs)
    for source in theirs, {"x": tensor}:
        save_weights(ours, source)
        read = library.load_file(ours)["x"]
        assert read.dtype == tensor.dtype and read.view(torch.uint8).equal(bits)
        save_weights(path, source)
        target = torch.zeros_like(bits)
        load_weights(path, {"x": target.view(tensor.dtype)})
        assert target.equal(bits)


@pytest.mark.parametrize(
    ("code", "data", "values"),
    [
        ("F4", [0b0010_0001, 0b1111_0101], [0.5, 1, 3, -6]),
        ("F6_E2M3", [0b11_001000, 0b0001_0111, 0b110000_00], [1, 7.5, 0.125, -2]),
        ("F6_E3M2", [0b11_001100, 0b0001_0111, 0b110000_00], [1, 28, 0.0625, -2]),
    ],
)
def test_values_of_under_a_byte_start_at_the_lowest_bit(code, data, values, tmp_path):
    library = pytest.importorskip("safetensors")
    entry = {"dtype": code, "shape": [4, 1], "data_offsets": [0, len(data)]}
    path = safetensors_file(tmp_path / "w.safetensors", {"x": entry}, bytes(data))
    array = read_weights(path)["x"]
    assert array.shape == (4, 1) and array.astype(float).ravel().tolist() == values
    save_weights(path, {"x": array})
    assert dict(library.deserialize(path.read_bytes()))["x"]["data"] == bytes(data)
    with pytest.raises(cs.CheckpointError, match="whole bytes"):
        save_weights(path, {"x": array[:3]})


class Stored:
    """Has no more than the writers may use, and notes how much they ask for."""

    def __init__(self, array):
        self._array, self.dtype, self.shape, self.sizes = array, array.dtype, array.shape, []

    def __getitem__(self, index):
        self.sizes.append(self._array[index].size)
        return self._array[index].copy()


@pytest.mark.parametrize("shape", [(100,), (2, 50), (20, 3), (2, 2, 31), (4, 3, 2, 3), (0, 50)])
@pytest.mark.parametrize("dtype", [">f4", "bfloat16", "float4_e2m1fn", "float6_e3m2fn"])
def test_an_array_is_written_piece_by_piece(shape, dtype, path, monkeypatch):
    pytest.importorskip("ml_dtypes")
    monkeypatch.setattr("confser.interop.weights.values._PIECE_BYTES", 7 * 4)
    values = np.random.default_rng(0).integers(-4, 5, shape)
    stored = Stored(values.astype(dtype))
    write_weights(path, {"x": stored})
    assert max(stored.sizes) <= 7 and sum(stored.sizes) == values.size
    np.testing.assert_array_equal(read_weights(path)["x"].astype(int), values, strict=True)


@pytest.mark.parametrize("route", ["module", "state dict", "checkpoint", "arrays", "file"])
def test_load_model_takes_a_tied_model(route, tmp_path):
    torch, library = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")

    def make(tied=True):
        model = torch.nn.Sequential(
            torch.nn.Embedding(3, 2), torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3)
        )
        if tied:
            model[1].weight = model[0].weight
        return model

    model, path = make(), tmp_path / "w.safetensors"
    cs.save(tmp_path / "run.h5", {"model": model})
    save_weights(tmp_path / "first.safetensors", model)
    sources = {
        "module": model,
        "state dict": model.state_dict(),
        "checkpoint": tmp_path / "run.h5",
        "arrays": weights_of(tmp_path / "run.h5"),
        "file": tmp_path / "first.safetensors",
    }
    save_weights(path, sources[route])
    tied, untied = make(), make(tied=False)
    library.load_model(tied, path)
    load_weights(path, untied)
    for other in tied, untied:
        torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_tied_targets_refuse_two_values():
    shared = np.zeros(2)
    with pytest.raises(cs.CheckpointError):
        load_weights({"a": np.ones(2), "b": np.full(2, 2.0)}, {"a": shared, "b": shared})
    assert not shared.any()


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_one_jax_array_under_two_names_is_no_tie(dtype, tmp_path):
    jnp, library = pytest.importorskip("jax.numpy"), pytest.importorskip("safetensors.numpy")
    tree = dict.fromkeys("ab", jnp.full(2, 0.5, dtype))
    cs.save(tmp_path / "run.h5", tree)
    for source in tree, weights_of(tmp_path / "run.h5"):
        save_weights(tmp_path / "w.safetensors", source)
        assert sorted(library.load_file(tmp_path / "w.safetensors")) == ["a", "b"]


def test_no_npz_name_reads_as_another(tmp_path):
    path, arrays = tmp_path / "w.npz", {"x": np.zeros(1), "x.npy": np.ones(1)}
    with pytest.raises(cs.CheckpointError, match=r"both 'x' and 'x\.npy'"):
        save_weights(path, arrays)
    np.savez(path, **arrays)
    np.testing.assert_equal(read_weights(path), arrays)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("x", archive.read("x.npy.npy"))
    with pytest.raises(cs.CorruptCheckpointError, match="several arrays named 'x'"):
        read_weights(path)


def test_a_name_that_a_safetensors_header_repeats_is_refused(tmp_path):
    pytest.importorskip("safetensors")
    one, two = (json.dumps({"dtype": code, "shape": [1], "data_offsets": [0, 1]}) for code in ("U8", "I8"))
    path = safetensors_file(tmp_path / "w.safetensors", f'{{"x": {one}, "x": {two}}}', b"\xff")
    with pytest.raises(cs.CorruptCheckpointError):
        read_weights(path)


@pytest.mark.parametrize(("one", "other", "name"), [(1, "1", "1"), ("a", "a/w", "a")])
def test_keys_that_give_one_name_are_refused(one, other, name):
    tree = {one: {"w": np.zeros(1)}, other: np.zeros(1) if "/" in other else {"w": np.zeros(1)}}
    for call in (
        lambda: weights_of(tree),
        lambda: weights_of(tree, part=name),
        lambda: load_weights({f"{name}/w": np.ones(1)}, tree),
    ):
        with pytest.raises(cs.CheckpointError, match="both named"):
            call()


def test_two_models_with_one_name_are_refused():
    with pytest.raises(cs.CheckpointError, match="both named '1'"):
        weights_of({1: trainer(0), "1": trainer(1)})


def test_bfloat16_from_savez_is_refused_with_a_remedy_that_works(tmp_path):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    np.savez(tmp_path / "w.npz", w=np.full(2, 1.5, bfloat16))
    target = {"w": np.zeros(2, bfloat16)}
    with pytest.raises(cs.CheckpointMismatchError, match=r"view\(ml_dtypes\.bfloat16\)"):
        load_weights(tmp_path / "w.npz", target)
    load_weights({"w": read_weights(tmp_path / "w.npz")["w"].view(bfloat16)}, target)
    assert target["w"].tolist() == [1.5, 1.5]


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.int8(-1), "uint8"),
        (np.uint64(2**63), "int64"),
        (np.int64(2**53 + 1), "float64"),
        (np.float32("nan"), "int32"),
        (np.float32("nan"), "bool"),
        (np.float32("nan"), "float4_e2m1fn"),
        (np.float16("-inf"), "int32"),
        (np.complex64(1j), "float32"),
        (np.str_("x"), "float32"),
    ],
)
def test_a_conversion_that_changes_a_value_is_refused(value, dtype):
    pytest.importorskip("ml_dtypes")
    with pytest.raises(cs.CheckpointMismatchError, match="lose precision"):
        load_weights({"a": np.array([value])}, {"a": np.zeros(1, dtype)})


def test_nan_and_infinity_survive_a_conversion():
    values, target = np.array([np.nan, -np.inf, 0.5]), {"a": np.zeros(3, np.float16), "b": np.zeros(())}
    load_weights({"a": values, "b": np.array(3)}, target)
    np.testing.assert_equal(target, {"a": values, "b": 3})


def test_bits_are_never_taken_for_numbers_without_ml_dtypes(tmp_path):
    code = """if True:
        import sys
        sys.modules["ml_dtypes"] = None
        import numpy as np
        from confser.interop.weights import save_weights
        save_weights("w.npz", {"a": np.array([0x3F80], "<u2").view([("bfloat16", "<u2")])})
    """
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert "MissingExtraError: converting bfloat16 needs ml_dtypes" in result.stderr


def test_an_npz_whose_shape_is_damaged_is_refused(tmp_path):
    file = io.BytesIO()
    np.savez(file, a=np.arange(9000.0))
    (tmp_path / "w.npz").write_bytes(file.getvalue().replace(b"(9000,)", b"(1000,)"))
    with pytest.raises(cs.CorruptCheckpointError, match="at 'a'"):
        read_weights(tmp_path / "w.npz")


def test_a_folder_is_called_one(tmp_path):
    for read in read_weights, weights_of:
        with pytest.raises(cs.CheckpointError, match="is a folder"):
            read(tmp_path)
