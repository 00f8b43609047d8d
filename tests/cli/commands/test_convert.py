from pathlib import Path

import numpy as np
import pytest

import confser as cs


def test_configs_go_round(confser, trained):
    assert confser("convert runs a.msgpack").status == confser("convert a.msgpack a.json").status == 0
    assert cs.from_msgpack(Path("a.msgpack").read_bytes()) == trained.blueprint()
    assert Path("a.json").read_text() == cs.to_json(trained.blueprint()) + "\n"


def test_unknown_classes_pass_through(confser):
    Path("a.json").write_text('{"@class": "other.Thing", "@version": 3, "size": 1}')
    assert confser("convert a.json a.msgpack").status == 0
    assert cs.from_msgpack(Path("a.msgpack").read_bytes(), opaque=True).fields == {"size": 1}


def test_checkpoints_from_a_folder_and_from_a_config(confser, config, trained):
    confser("convert runs latest.h5")
    assert Path("latest.h5").read_bytes() == Path("runs/step-00000006.h5").read_bytes()
    confser("convert run.json new.h5")
    assert cs.differences(cs.load("new.h5"), cs.Trainer(config.model, config.training)) == []


def test_weights(confser, trained):
    load_file = pytest.importorskip("safetensors.numpy").load_file
    assert confser("convert run.h5 w.npz").status == confser("convert runs w.safetensors").status == 0
    with np.load("w.npz") as npz:
        assert cs.differences(dict(npz), trained.params) == []
    assert cs.differences(load_file("w.safetensors"), trained.params) == []


@pytest.mark.parametrize("target", ["b.npz", "b.json"])
def test_a_tree_with_several_parts_needs_a_choice(confser, target):
    cs.save("two.h5", {name: cs.Optimizer({name: np.ones(2)}) for name in "ab"})
    assert "--part" in confser(f"convert two.h5 {target}").err and not Path(target).exists()
    assert confser(f"convert two.h5 {target} --part b").status == 0


@pytest.mark.parametrize("target", ["a.json", "a.h5", "a.npz"])
def test_nothing_is_overwritten_unless_told(confser, trained, target):
    Path(target).write_text("precious")
    assert confser(f"convert run.h5 {target}").status == 1
    assert confser(f"convert data.h5 {target} --force").status == 1
    assert Path(target).read_text() == "precious"
    assert confser(f"convert run.h5 {target} --force").status == 0
    assert Path(target).read_bytes() != b"precious"
