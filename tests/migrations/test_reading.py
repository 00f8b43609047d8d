"""Other programs' checkpoints, against those programs' own loading."""

import json
import os
from argparse import Namespace

import pytest

torch = pytest.importorskip("torch")

from torch import nn

import confser as cs
from confser.cli.commands.convert import convert as convert_file
from confser.interop.torch import read_checkpoint
from confser.interop.weights import read_weights


def run_of(model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9),
    }


def small():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))


def train(run, loss=lambda model: model(torch.arange(12.0).view(4, 3)).square().mean()):
    torch.manual_seed(0)
    for _ in range(3):
        run["optimizer"].zero_grad()
        loss(run["model"].train()).backward()
        run["optimizer"].step()
        run["scheduler"].step()
    return {key: each.state_dict() for key, each in run.items()}


def convert(source, target):
    convert_file(source, target, None, None, False, {}, True)
    return target


@pytest.mark.parametrize("wrap", [lambda m: m, nn.DataParallel, lambda m: torch.compile(m, backend="eager")])
@pytest.mark.parametrize("is_zip", [True, False])
def test_a_file_of_torch_save(wrap, is_zip, tmp_path):
    old = run_of(model := small())
    states = train(old) | {"model": wrap(model).state_dict(), "epoch": 4}
    torch.save(states, path := tmp_path / "é run.pt", _use_new_zipfile_serialization=is_zip)
    expected = train(old)
    for source in read_checkpoint(path), convert(path, tmp_path / "run.h5"):
        cs.restore(source, new := run_of(small()) | {"epoch": 0})
        assert new.pop("epoch") == 4
        assert not cs.differences(dict(train(new)["model"]), dict(expected["model"]))


def test_load_hooks_see_the_saved_versions(tmp_path):
    class Scaled(nn.Linear):
        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            if metadata["version"] < 2:
                state[prefix + "weight"] = state[prefix + "weight"] * 2
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    torch.save((old := Scaled(2, 2)).state_dict(), path := tmp_path / "model.pt")
    Scaled._version = 2
    cs.restore(read_checkpoint(path), new := Scaled(2, 2))
    assert torch.equal(new.weight, old.weight * 2)


@pytest.mark.filterwarnings("ignore")
def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, rate=0.01):
            super().__init__()
            self.save_hyperparameters()
            self.net = small()

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            return self(batch).square().mean()

        def configure_optimizers(self):
            return [(run := run_of(self))["optimizer"]], [run["scheduler"]]

    trainer = lightning.Trainer(
        max_epochs=2, logger=False, default_root_dir=tmp_path, enable_progress_bar=False
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(8, 3), batch_size=4))
    path = next(tmp_path.glob("**/*.ckpt"))
    saved, theirs = torch.load(path), run_of(Module.load_from_checkpoint(path))
    theirs["optimizer"].load_state_dict(saved["optimizer_states"][0])
    theirs["scheduler"].load_state_dict(saved["lr_schedulers"][0])
    tree, ours = read_checkpoint(path), run_of(Module())
    cs.restore(tree, ours, only=ours)
    assert (tree["lightning"]["global_step"], tree["lightning"]["hyper_parameters"]) == (4, {"rate": 0.01})
    assert not cs.differences(dict(train(ours)["model"]), dict(train(theirs)["model"]))
    assert read_weights(convert(path, tmp_path / "model.npz")).keys() == saved["state_dict"].keys()


@pytest.mark.parametrize("shard_size", ["1GB", "4kB"])
def test_a_transformers_folder(shard_size, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=2, n_head=2)
    words = torch.arange(16).view(2, 8)

    def loss(model):
        return model(words, labels=words).loss

    states = train(old := run_of(transformers.GPT2LMHeadModel(config)), loss)
    old["model"].save_pretrained(folder := tmp_path / "checkpoint-3", max_shard_size=shard_size)
    for key in ("optimizer", "scheduler"):
        torch.save(states[key], folder / f"{key}.pt")
    transformers.TrainerState(global_step=3).save_to_json(folder / "trainer_state.json")
    expected = train(old, loss)
    assert read_checkpoint(folder)["trainer_state"]["global_step"] == 3
    for source in read_checkpoint(folder), convert(folder, tmp_path / "run.h5"):
        cs.restore(source, new := run_of(transformers.GPT2LMHeadModel(config)), only=old)
        assert not cs.differences(dict(train(new, loss)["model"]), dict(expected["model"]))


@pytest.mark.parametrize(
    "name", ["../model.safetensors", "/tmp/model.safetensors", "a\\b.bin", "C:x.bin", "x.json"]
)
def test_an_index_names_only_files_beside_it(name, tmp_path):
    (index := tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": name}}))
    with pytest.raises(cs.CheckpointError, match="no file of weights beside it"):
        read_checkpoint(index)


def test_objects_are_not_unpickled(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for value, name in (Maker(), "mkdir"), (Namespace(a=1), "argparse.Namespace"):
        torch.save({"value": value}, path := tmp_path / "run.pt")
        with pytest.raises(cs.CheckpointError, match=f"{name}, which only unpickling could build"):
            read_checkpoint(path)
    assert not (tmp_path / "made").exists()
    with torch.serialization.safe_globals([Namespace]):
        assert read_checkpoint(path)["value"].a == 1


def test_an_unsafe_torch_is_refused(tmp_path, monkeypatch):
    torch.save({}, path := tmp_path / "run.pt")
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.9.1"))
    with pytest.raises(cs.CheckpointError, match=r"torch>=2\.10"):
        read_checkpoint(path)


def test_damage_is_named(tmp_path):
    torch.save({"w": torch.ones(1000)}, path := tmp_path / "run.pt")
    sound = path.read_bytes()
    at = sound.index(b"\0\0\x80\x3f" * 9)
    for damaged in sound[:2000], sound[:at] + b"\1" + sound[at + 1 :]:
        path.write_bytes(damaged)
        with pytest.raises(cs.CorruptCheckpointError, match=r"run\.pt"):
            read_checkpoint(path)
