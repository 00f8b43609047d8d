"""Checkpoints of real PyTorch models with AdamW, beside safetensors.torch, torch.save and DCP.

Each side's time includes making or applying its state dicts, and ends with all values in the process's own
memory or synced to the disk. Name models as arguments to run only those. Set TMPDIR to a real disk.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import confser as cs
from confser.checkpoint.format.structure import build_structure
from tests.benchmarks.harness import SETTLE_SECONDS, race, report, synced

ROUNDS = 9
CONFIGS = {
    "ResNet-50": lambda: transformers.ResNetConfig(),
    "MobileViT": lambda: transformers.MobileViTConfig(),
    "MobileBERT": lambda: transformers.MobileBertConfig(),
    "BERT-tiny": lambda: transformers.BertConfig(
        hidden_size=128, num_hidden_layers=2, num_attention_heads=2, intermediate_size=512
    ),
    # Nothing was tuned to these two.
    "ALBERT": lambda: transformers.AlbertConfig(
        hidden_size=768, num_attention_heads=12, intermediate_size=3072
    ),
    "Swin-T": lambda: transformers.SwinConfig(),
}
FIRST_LOAD = """
import sys, time, torch, safetensors.torch, confser.interop.torch, confser as cs
loads = {
    "confser": cs.load,
    "safetensors": lambda path: {k: v.clone() for k, v in safetensors.torch.load_file(path).items()},
    "torch": torch.load,
}
start = time.perf_counter()
loaded = loads[sys.argv[1]](sys.argv[2])
print(time.perf_counter() - start)
"""


def stepped(name):
    model = transformers.AutoModel.from_config(CONFIGS[name]())
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


class Contenders:
    def __init__(self, name, folder):
        self.model, self.optimizer = stepped(name)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self.paths = {peer: folder / peer for peer in ("confser", "safetensors", "torch", "DCP", "bytes")}

    def flat(self):
        slots = self.optimizer.state_dict()["state"]
        moments = {f"{number}/{key}": value for number, each in slots.items() for key, value in each.items()}
        return self.model.state_dict() | moments

    def nested(self):
        return dict(zip(self.state, get_state_dict(self.model, self.optimizer), strict=True))

    def saves(self):
        paths, size = self.paths, sum(tensor.nbytes for tensor in self.flat().values())
        return {
            "confser": lambda: cs.save(paths["confser"], self.state),
            "safetensors": synced(
                lambda path: safetensors.torch.save_file(self.flat(), path), paths["safetensors"]
            ),
            "torch": synced(
                lambda path: torch.save({key: each.state_dict() for key, each in self.state.items()}, path),
                paths["torch"],
            ),
            "DCP": lambda: dcp.save(self.nested(), checkpoint_id=paths["DCP"]),
            "a raw write": synced(np.ones(size, np.uint8).tofile, paths["bytes"]),
        }

    def restores(self):
        def from_safetensors():
            weights, slots = {}, {}
            for key, tensor in safetensors.torch.load_file(self.paths["safetensors"]).items():
                number, is_slot, slot = key.partition("/")
                if is_slot:  # The optimizer keeps what it is given, which is only a map of the file.
                    slots.setdefault(int(number), {})[slot] = tensor.clone()
                else:
                    weights[key] = tensor
            self.model.load_state_dict(weights)
            self.optimizer.load_state_dict({"state": slots, "param_groups": groups})

        def from_torch():
            for key, loaded in torch.load(self.paths["torch"]).items():
                self.state[key].load_state_dict(loaded)

        def from_dcp():
            dcp.load(state := self.nested(), checkpoint_id=self.paths["DCP"])
            set_state_dict(
                self.model,
                self.optimizer,
                model_state_dict=state["model"],
                optim_state_dict=state["optimizer"],
            )

        groups = self.optimizer.state_dict()["param_groups"]
        return {
            "confser": lambda: cs.restore(self.paths["confser"], self.state),
            "safetensors": from_safetensors,
            "torch": from_torch,
            "DCP": from_dcp,
        }

    def loads(self):
        return {
            "confser": lambda: cs.load(self.paths["confser"]),
            "safetensors": lambda: {
                key: tensor.clone()
                for key, tensor in safetensors.torch.load_file(self.paths["safetensors"]).items()
            },
            "torch": lambda: torch.load(self.paths["torch"]),
        }

    def first_loads(self):
        def once(peer):
            command = [sys.executable, "-c", FIRST_LOAD, peer, self.paths[peer]]
            return float(subprocess.run(command, capture_output=True, check=True).stdout)

        times = [{peer: once(peer) for peer in ("confser", "safetensors", "torch")} for _ in range(3)]
        return {peer: statistics.median(each[peer] for each in times) for peer in times[0]}

    def single_reads(self):
        names = [name for name, parameter in self.model.named_parameters() if parameter.ndim > 1]
        name = names[len(names) // 2]

        def ours():
            with cs.open(self.paths["confser"]) as file:
                return file[f"model/{name}"]

        def theirs():
            with safetensors.safe_open(self.paths["safetensors"], "pt") as file:
                return file.get_tensor(name).clone()

        assert torch.equal(ours(), theirs())
        return {"confser": ours, "safetensors": theirs}

    def pauses(self):
        """`race` would count the wait for the previous save, which a training run does not meet."""
        saver = cs.BackgroundSaver()
        source, copy = (np.ones(self.paths["bytes"].stat().st_size, np.uint8) for _ in range(2))
        contenders = {
            "confser": lambda: saver.save(self.paths["confser"], self.state),
            "DCP": lambda: dcp.async_save(self.nested(), checkpoint_id=self.paths["DCP"]),
            "a plain copy": lambda: np.copyto(copy, source),
        }
        times = {name: [] for name in contenders}
        for _ in range(6):
            for name, function in contenders.items():
                time.sleep(SETTLE_SECONDS)
                start = time.perf_counter()
                future = function()
                times[name].append(time.perf_counter() - start)
                future.result() if future else saver.wait()
        return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def bench(name, folder):
    sides = Contenders(name, folder)
    saves, flat = sides.saves(), sides.flat()
    name = f"{name}, {len(flat):,} arrays, {sum(tensor.nbytes for tensor in flat.values()) / 1e6:.0f} MB"
    first = {"confser": lambda: (build_structure.cache_clear(), saves["confser"]()), "torch": saves["torch"]}
    report(f"{name}: later save", race(saves, 5), {"safetensors": 1})
    report(f"{name}: first save", race(first, 5), {"torch": 1})
    os.sync()
    restores = sides.restores()
    slow = {"confser": restores["confser"], "DCP": restores.pop("DCP")}
    report(f"{name}: restore", race(restores, ROUNDS), {"safetensors": 1, "torch": 2.5})
    report(f"{name}: restore", race(slow, 3))
    report(f"{name}: load", race(sides.loads(), ROUNDS), {"safetensors": 1.2, "torch": 2.5})
    report(f"{name}: a process's first load", sides.first_loads())
    report(f"{name}: one tensor", race(sides.single_reads(), ROUNDS), {"safetensors": 1})
    report(f"{name}: background pause", sides.pauses(), {"DCP": 4})


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or CONFIGS:
        with tempfile.TemporaryDirectory() as folder:
            bench(name, Path(folder))
