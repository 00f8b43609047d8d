"""FSDP2 with AdamW, 300 MB, on gloo ranks, beside torch.distributed.checkpoint."""

import os
import shutil
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import confser as cs
from tests.benchmarks.harness import race, report
from tests.distributed.worlds import world


def trained():
    model = nn.Sequential(*(nn.TransformerEncoderLayer(512, 8, 2048) for _ in range(8)))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in *model, model:
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(2, 1, 512)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def on_all(function):
    def run():
        function()
        dist.barrier()

    return run


def measure(folder, saving):
    model, optimizer = trained()
    state, store = {"model": model, "optimizer": optimizer}, cs.Checkpoints(folder / "confser")

    def their_state():
        return dict(zip(state, get_state_dict(model, optimizer), strict=True))

    def their_restore():
        dcp.load(loaded := their_state(), checkpoint_id=folder / "dcp")
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )

    def raw_write():
        with (folder / f"raw-{dist.get_rank()}").open("wb") as file:
            for _ in range(150):
                file.write(megabyte)
            file.flush()
            os.fsync(file.fileno())

    megabyte, times = os.urandom(1_000_000), {}
    if saving:
        store.save(1, state)
        contenders = {
            "confser": lambda: cs.save(folder / "run.h5", state),
            "DCP": lambda: dcp.save(their_state(), checkpoint_id=folder / "dcp"),
            "a raw write and fsync": raw_write,
        }
        warnings.filterwarnings("ignore", "Detected an existing checkpoint")
        times["save"] = race({name: on_all(each) for name, each in contenders.items()}, rounds=5)
    work = "restore" if saving else "restore on 3 ranks"
    times[work] = race(
        {"confser": on_all(lambda: store.restore(state)), "DCP": on_all(their_restore)}, rounds=5
    )
    return times


def main():
    folder = Path(tempfile.mkdtemp())
    try:
        for work, times in (world(2, measure, folder, True)[0] | world(3, measure, folder, False)[0]).items():
            report(f"FSDP2 on 2 gloo ranks, 300 MB: {work}", times, {"DCP": 1.3 if work == "save" else 2})
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
