"""Whatever takes a path takes a URL, and fetches no more than it needs."""

import io
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

import confser as cs
from confser.cli import main
from confser.interop import weights
from tests.buckets.helpers import LARGE, same, state
from tests.checkpoint.helpers import ROOT


@pytest.mark.parametrize("size", [4000, LARGE])
def test_a_bucket_gets_the_very_file_that_a_disk_does(place, tmp_path, size):
    url, tree = f"{place.text}/a b%20#é*.h5", state(1, size)
    cs.save(url, tree, metrics={"loss": 1})
    cs.save(tmp_path / "run.h5", tree, metrics={"loss": 1})
    assert place.read("a b%20#é*.h5") == (tmp_path / "run.h5").read_bytes()
    cs.verify(url)
    cs.restore(url, target := state(2, size))
    assert same(target, tree) and same(cs.load(url), tree) and cs.read_index(url).metrics == {"loss": 1}
    with cs.Url(url).open("rb") as file, h5py.File(file) as opened:
        assert np.array_equal(opened["w"], tree["w"])


def test_a_folder_keeps_finds_and_restores(place):
    with place.store([cs.Latest(2), cs.Best("loss")], background=True) as store:
        assert store.restore(state(0)) is None
        for step, loss in enumerate([3, 1, 2, 4, 5]):
            store.save(step, state(step), metrics={"loss": loss})
    assert place.names() == [f"step-0000000{step}.h5" for step in (1, 3, 4)]
    store = place.store()
    assert store.latest() == f"{place.text}/step-00000004.h5" and store.best("loss") == store.path(1)
    assert store.restore(target := state(9)) == 4 and same(target, state(4))
    with cs.open(place.text) as file:
        assert file["seed"] == 4
    with pytest.raises(cs.CheckpointError, match="is a folder"):
        cs.load(place.text)


def test_a_step_that_is_saved_again_keeps_its_rated_content(place):
    store = place.store([cs.Latest(1), cs.Best("loss")])
    store.save(1, state(1), metrics={"loss": 0})
    store.save(1, state(2))
    assert cs.load(store.best("loss"))["seed"] == 1 and cs.load(store.latest())["seed"] == 2


def test_parts_are_fetched_alone(place):
    cs.save(place.url / "run.h5", {"a": state(1, LARGE), "b": state(2), "c": state(3, LARGE)})
    place.proxy.forget()
    with cs.open(place.url / "run.h5") as file:
        assert np.array_equal(file.array("c/w")[100_000:100_010], state(3, LARGE)["w"][100_000:100_010])
    assert same(cs.load(place.url / "run.h5", only="b"), {"b": state(2)})
    assert place.proxy.downloaded < 1 << 20


def test_the_latest_and_the_best_are_found_without_their_arrays(place):
    store = place.store()
    for step in 1, 2:
        store.save(step, state(step, 4 << 20), metrics={"loss": step})
    place.proxy.forget()
    assert (place.store().latest(), place.store().best("loss")) == (store.path(2), store.path(1))
    assert place.proxy.downloaded < 1 << 20


def test_a_restore_downloads_each_byte_once(place):
    place.store().save(1, state(1, LARGE))
    place.proxy.forget()
    place.store().restore(target := state(2, LARGE))
    assert same(target, state(1, LARGE)) and place.proxy.downloaded < 1.05 * LARGE


def test_a_restore_of_more_than_is_kept_in_memory(place, monkeypatch):
    monkeypatch.setattr("confser.checkpoint.storage.buckets.KEPT_BYTES", 5 << 20)
    cs.save(place.url / "run.h5", state(1, LARGE))
    cs.restore(place.url / "run.h5", target := state(2, LARGE))
    assert same(target, state(1, LARGE))


def test_thousands_of_small_arrays_take_few_requests(place):
    tree = {f"a{number}": np.full(512, number, np.float32) for number in range(3000)}
    place.store().save(1, tree)
    place.proxy.forget()
    place.store().restore(target := {name: np.zeros(512, np.float32) for name in tree})
    assert same(target, tree) and len(place.proxy.requests) <= 10


def test_the_latest_is_found_beyond_the_first_page_of_a_listing(place):
    cs.save(file := io.BytesIO(), state(1))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda step: place.write(f"step-{step:08d}.h5", file.getvalue()), range(1010)))
    assert place.store().latest().name == "step-00001009.h5"
    assert len(place.proxy.requests) <= 10


def test_shards_of_format_1_are_found_and_consolidated(place):
    old = ROOT / "fixtures/format-1"
    for path in old / "sharded.h5", *(old / "sharded.h5.shards").iterdir():
        place.write(path.relative_to(old).as_posix(), path.read_bytes())
    cs.consolidate(place.url / "sharded.h5", place.url / "whole.h5")
    assert same(cs.load(place.url / "whole.h5", raw=True), cs.load(old / "sharded.h5", raw=True))
    assert all(shard.is_file() for shard in cs.read_index(place.url / "sharded.h5").shards)


def test_configs_and_weights(place):
    cs.write_config(f"{place.text}/adam.yaml", cs.Adam(0.5))
    assert cs.read_config(f"{place.text}/adam.yaml") == cs.Adam(0.5)
    arrays = {"w": state(1, LARGE)["w"], "none": np.zeros((0, 3))}
    for name in "w.safetensors", "w.npz":
        weights.save_weights(f"{place.text}/{name}", arrays)
        weights.load_weights(
            f"{place.text}/{name}", target := {k: np.zeros_like(v) for k, v in arrays.items()}
        )
        assert same(target, arrays)


def test_a_file_of_torch_save(place):
    torch = pytest.importorskip("torch")
    from confser.interop.torch import read_checkpoint

    torch.save({"w": torch.arange(50_000.0)}, file := io.BytesIO())
    place.write("old.pt", file.getvalue())
    assert torch.equal(read_checkpoint(f"{place.text}/old.pt")["w"], torch.arange(50_000.0))


def test_a_url_is_saved_as_its_text_and_its_options_stay_out(place):
    url = place.url / "run.h5"
    cs.save(url, {"best": url, "all": [url]})
    assert cs.load(url) == {"best": f"{place.text}/run.h5", "all": [f"{place.text}/run.h5"]}
    assert b"dummy" not in (place.read("run.h5") + pickle.dumps(url) + repr(url).encode()).lower()


def test_the_commands(place, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main([str(each) for each in arguments])
        printed = capsys.readouterr()
        assert exit.value.code == 0, printed.err
        return printed.out

    at = place.text
    model = cs.Sequential([cs.Dense(1)], input=cs.FeedForward(2))
    training = cs.TrainingConfig(cs.MSE(), cs.Adam(0.1))
    cs.write_config(f"{at}/model.yaml", cs.TrainerConfig(model, training))
    np.savez(data := io.BytesIO(), x=np.ones((8, 2), np.float32), y=np.ones((8, 1), np.float32))
    place.write("data.npz", data.getvalue())
    place.write("rows.csv", b"a,b\n1,2\n")
    for epochs in 1, 2:
        run("train", f"{at}/model.yaml", f"{at}/data.npz", "--out", f"{at}/run", "--epochs", epochs)
    assert cs.Trainer.load(f"{at}/run").epoch == 2
    assert json.loads(run("inspect", f"{at}/run", "--json"))["path"].startswith(f"{at}/run/step-")
    assert "sound" in run("verify", f"{at}/run/", f"{at}/model.yaml")
    for name in "copy.h5", "config.json", "w.safetensors":
        run("convert", f"{at}/run", f"{at}/{name}")
    run("diff", f"{at}/run", f"{at}/copy.h5")
    run("predict", f"{at}/copy.h5", f"{at}/data.npz", "--out", f"{at}/y.npy")
    assert np.load(io.BytesIO(place.read("y.npy"))).shape == (8, 1)
    assert len(run("predict", f"{at}/copy.h5", f"{at}/rows.csv").splitlines()) == 2
    assert "up to date" in run("migrate", at)
    assert run("schema", f"{at}/model.yaml") == run("schema", "confser.TrainerConfig")
