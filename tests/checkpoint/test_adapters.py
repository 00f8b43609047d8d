import importlib
import shutil
import sys
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest

from confser.checkpoint import differences, load, read_index, restore, save
from confser.checkpoint.tree import adapters
from confser.errors import CheckpointError, CheckpointMismatchError
from tests.checkpoint.helpers import run_python

Moments = namedtuple("Moments", "count mean")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder in which the toy is installed, with an entry point, as the package `toy`."""
    folder = tmp_path_factory.mktemp("site")
    shutil.copy(Path(__file__).with_name("toy_framework.py"), folder / "toy.py")
    (folder / "toy-1.dist-info").mkdir()
    (folder / "toy-1.dist-info/METADATA").write_text("Name: toy\nVersion: 1\n")
    (folder / "toy-1.dist-info/entry_points.txt").write_text("[confser.adapters]\ntoy = toy\n")
    return folder


@pytest.fixture(scope="module")
def toy(site):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        adapters._entry_points.cache_clear()
        yield importlib.import_module("toy")
    del sys.modules["toy"]


def training_state(toy, value, device="cpu", stepped=True):
    class Network(toy.Module):
        pass

    tied = toy.Tensor([value, value], device)
    module = Network(embedding=tied, head=tied, bias=toy.Tensor([value], device))
    optimizer = toy.Momentum(module)
    if stepped:
        optimizer.state[module.tensors["bias"]] = toy.Tensor([value * 10], device)
    return {"optimizer": optimizer, "model": module}


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("stepped", [False, True])
def test_modules_and_optimizers_are_filled_in_place(tmp_path, toy, device, stepped):
    save(tmp_path / "a.h5", training_state(toy, 1.0, device))
    target = training_state(toy, 2.0, device, stepped)
    bias = target["model"].tensors["bias"]
    memory, slot = bias.data, target["optimizer"].state.get(bias)
    restore(tmp_path / "a.h5", target)
    assert memory.tolist() == [1] and target["model"].tensors["head"].data.tolist() == [1, 1]
    assert target["optimizer"].state[bias].data.tolist() == [10]
    assert (target["optimizer"].state[bias] is slot) == stepped
    assert "optimizer/bias" in read_index(tmp_path / "a.h5").arrays


def test_a_refusal_names_the_path_and_changes_nothing(tmp_path, toy):
    state = training_state(toy, 1.0)
    with pytest.raises(CheckpointError, match="'optimizer': save the module too"):
        save(tmp_path / "a.h5", {"optimizer": state["optimizer"]})
    save(tmp_path / "a.h5", {**state, "extra": 1})
    target = training_state(toy, 2.0, stepped=False)
    with pytest.raises(CheckpointMismatchError):
        restore(tmp_path / "a.h5", target)
    assert differences(target, training_state(toy, 2.0, stepped=False)) == []


def test_another_kind_of_object_is_refused_even_if_its_state_would_fit(tmp_path, toy):
    for saved in (np.random.default_rng(0), 5):
        save(tmp_path / "a.h5", {"model": saved})
        with pytest.raises(CheckpointMismatchError, match="'model': the checkpoint has a"):
            restore(tmp_path / "a.h5", {"model": toy.Module()})


def test_immutable_leaves_are_replaced_in_their_parents(tmp_path, toy):
    save(tmp_path / "a.h5", {"state": (Moments(toy.Immutable(3), toy.Immutable([1.0])), ())})
    old = toy.Immutable([0.0])
    target = {"state": (Moments(toy.Immutable(0), old), ())}
    with pytest.raises(CheckpointError, match="inside a dict"):
        save(tmp_path / "b.h5", old) or restore(tmp_path / "b.h5", old)
    restore(tmp_path / "a.h5", target)
    moments = target["state"][0]
    assert type(moments) is Moments and (moments.count.data, moments.mean.data, old.data) == (3, [1], [0])


def test_load_gives_state_dicts_that_restore_like_the_objects(tmp_path, toy):
    save(tmp_path / "a.h5", training_state(toy, 1.0))
    loaded = load(tmp_path / "a.h5")
    assert (
        isinstance(loaded["model"]["head"], toy.Tensor)
        and loaded["model"]["head"] is loaded["model"]["embedding"]
    )
    raw = load(tmp_path / "a.h5", raw=True)
    assert isinstance(raw["model"]["head"], np.ndarray)
    save(tmp_path / "b.h5", raw)
    restore(tmp_path / "b.h5", target := training_state(toy, 2.0, stepped=False))
    assert differences(target, training_state(toy, 1.0)) == []


@pytest.mark.parametrize("importable", [False, True])
def test_a_new_process_finds_the_adapter_or_gives_arrays(tmp_path, site, toy, importable):
    save(tmp_path / "a.h5", training_state(toy, 1.0))
    source = f"""
        import sys
        sys.path.append(sys.argv[2])
        if not {importable}:
            sys.modules["toy"] = None
        from confser.checkpoint import load
        print(type(load(sys.argv[1])["model"]["bias"]).__name__)
    """
    assert run_python(source, tmp_path / "a.h5", site).stdout == ("Tensor\n" if importable else "ndarray\n")
