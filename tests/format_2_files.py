"""What fixtures/format-2 holds.

`python -m tests.format_2_files` writes the files that are missing; under `mpiexec -n 2`, sharded.h5.
"""

import dataclasses
import datetime
import os
import random
import shutil
import tempfile
from collections import deque, namedtuple
from pathlib import Path

import ml_dtypes
import numpy as np

import confser as cs
from tests import frozen_runs
from tests.frozen_runs import STEPS, STOP

FOLDER = frozen_runs.FOLDER.with_name("format-2")

Point = namedtuple("Point", "x y")


@cs.register("tests.FrozenSettings")
@dataclasses.dataclass
class Settings:
    rate: float
    folder: Path
    sizes: tuple[int, ...]


def packed():
    """Enough small arrays to share blocks, one of two chunks, and every kind of plain node."""
    grid = np.arange(24, dtype=np.float32).reshape(4, 6)
    rng, dtypes = np.random.default_rng(1), ["<f4", "<i2", ">f8", "u1"]
    return {
        "small": {f"a{at}": np.arange(at, at + at % 7).astype(dtypes[at % 4]) for at in range(200)},
        "large": np.arange(270_000).astype(np.uint8),
        "views": [grid, grid, grid.T, grid[1:3, ::-2], np.asfortranarray(grid + 1)],
        "dtypes": (grid.astype(ml_dtypes.bfloat16), np.array(["é", "ab"]), np.array(["2020-02-29"], "M8[D]")),
        "plain": {
            1: None,
            ("a", 2): 2**70,
            "text": "é\n",
            "bytes": b"\xff",
            "z": 1j,
            "history": [0.5, 1, "x"],
        },
        "scalars": [np.float16(0.1), [np.float32(0.1), np.float32(2)]],
        "typed": [Point(1, grid[0]), {3, 1}, deque([1], 4), datetime.date(2020, 2, 29)],
        "configs": [cs.Adam(0.5), Settings(0.1, Path("data"), (1, 2))],
        "generators": [rng, rng, random.Random(2)],
        "varying": cs.Varying(np.arange(3)),
    }


def incremental(step):
    """Only the head changes from step to step."""
    return {
        "frozen": np.arange(1000.0),
        "head": np.full(5, step),
        "optimizer": frozen_runs.optimizer(),
        "step": step,
    }


def sharded_state(filled):
    """Tensors split by rows and by columns and copied, on as many ranks as there are."""
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    whole = torch.arange(35.0).reshape(5, 7) * filled
    placements = {"rows": Shard(0), "columns": Shard(1), "copies": Replicate()}
    return {name: distribute_tensor(whole, mesh, [each]) for name, each in placements.items()}


def versioned_state(version):
    import torch
    from torch import nn

    @cs.versioned("tests.FrozenNet", version=version)
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.add_module("fc" if version == 1 else "head", nn.Linear(2, 1))
            self.temperature = 1.0

        if version > 1:

            @cs.weights_migration(from_version=1)
            def _rename(weights):
                weights.rename("fc", "head")

    model = Net()
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)}


def _save_versioned(path):
    import torch

    state = versioned_state(1)
    for parameter in state["model"].parameters():
        parameter.detach().fill_(1)
        parameter.grad = torch.full_like(parameter, 4)
    store = cs.Checkpoints(path)
    store.restore(state)
    state["optimizer"].step()
    state["model"].temperature = 0.25
    store.save(1, state)


def save_on_rank(path, is_incremental):
    import torch

    rank = torch.distributed.get_rank()
    own = {"own": np.full(300, rank), "stage": {f"layer{rank}": np.full(2, rank)}}
    store = cs.Checkpoints(path, incremental=is_incremental)
    for step in 1, 2:
        store.save(step, {"tensors": sharded_state(1), "step": step, **own})


def _save_incrementally(path):
    store = cs.Checkpoints(path, incremental=True)
    for step in 1, 2:
        store.save(step, incremental(step), metrics={"loss": 1 / step})


def _kill_midway(run, path, **options):
    from tests.interop.forking import KILLED, alone

    with tempfile.TemporaryDirectory() as folder:
        assert alone(run, Path(folder, "run"), 9, **options) == KILLED
        shutil.copytree(Path(folder, "run"), path)


def _writers():
    from tests import format_2_files
    from tests.distributed.worlds import world
    from tests.interop.jax import jax_runs
    from tests.interop.lightning import lightning_runs
    from tests.interop.transformers import transformers_runs

    def saving(make):
        return lambda path: cs.save(path, make())

    runs = frozen_runs
    return {
        "packed.h5": saving(packed),
        "incremental": _save_incrementally,
        "optimizer.h5": saving(lambda: runs.step_optimizer(runs.optimizer(), STOP)),
        "trainer.h5": saving(lambda: runs.fit(runs.trainer(), STOP)),
        "trainer-finished.h5": saving(lambda: runs.fit(runs.trainer(), STEPS)),
        "torch.h5": saving(lambda: runs.step_torch(runs.torch_state(), STOP)),
        "torch-finished.h5": saving(lambda: runs.step_torch(runs.torch_state(), STEPS)),
        "versioned": _save_versioned,
        "jax-libraries.h5": saving(lambda: jax_runs.released_tree(2)),
        "lightning": lambda path: _kill_midway(lightning_runs.fit, path, saves="link"),
        "transformers": lambda path: _kill_midway(transformers_runs.train, path),
        "dtensors": lambda path: world(2, format_2_files.save_on_rank, path, False),
        "dtensors-incremental": lambda path: world(2, format_2_files.save_on_rank, path, True),
    }


if __name__ == "__main__":
    if "PMI_RANK" in os.environ:
        writers = {"sharded.h5": lambda path: cs.save(path, frozen_runs.fit(frozen_runs.trainer(), STOP))}
    else:
        writers = _writers()
    for name, write in writers.items():
        if not (FOLDER / name).exists():
            write(FOLDER / name)
