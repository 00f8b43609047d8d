"""Saving and loading beside safetensors, torch.save, Orbax and plain h5py.

confser's side is always checksummed, fsynced and atomic. The peers get an fsync added, except against a
background save. Files go to a temporary folder, so set TMPDIR to a real disk.
`--tiny` only shows that it runs.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy
import torch

import confser as cs
from confser.checkpoint.arrays.flat import unpack_table
from confser.checkpoint.format.structure import build_structure
from tests.benchmarks.harness import SETTLE_SECONDS, race, report, synced

TINY = "--tiny" in sys.argv
ROUNDS = 1 if TINY else 9


def adam(megabytes, slices):
    """An optimizer whose parameters and two moments come to this size and this number of slices."""
    if TINY:
        megabytes, slices = megabytes / 1000, max(slices // 100, 3)
    count = slices // 3
    values = np.random.default_rng(0).random(int(megabytes * 1e6 / 4 / slices), dtype=np.float32)
    optimizer = cs.Optimizer({f"p{index}": values for index in range(count)}, cs.Adam())
    for buffer in optimizer.get_state()["state"].buffers.values():
        buffer[:] = np.resize(values, buffer.shape)
    return optimizer


def separate_arrays(optimizer):
    return {path.replace("/", "."): array.copy() for path, array in cs.walk_arrays(optimizer)}


def peers(arrays, folder, names):
    """For each named peer, a function that saves and one that loads everything into memory."""
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    orbax = ocp.StandardCheckpointer()

    def save_orbax(path):
        orbax.save(path, arrays, force=True)
        orbax.wait_until_finished()

    def save_h5py(path):
        with h5py.File(path, "w") as file:
            for name, array in arrays.items():
                file[name] = array

    def load_h5py(path):
        with h5py.File(path) as file:
            return {name: dataset[...] for name, dataset in file.items()}

    known = {
        "safetensors": (lambda path: safetensors.numpy.save_file(arrays, path), safetensors.numpy.load_file),
        "torch": (lambda path: torch.save(tensors, path), torch.load),
        "Orbax": (save_orbax, lambda path: orbax.restore(path, arrays)),
        "h5py": (save_h5py, load_h5py),
    }
    saves = {name: synced(known[name][0], folder / name) for name in names}
    loads = {name: lambda name=name: known[name][1](folder / name) for name in names}
    return saves, loads


def save_and_load(work, tree, arrays, folder, names, save_targets=None, load_targets=None):
    path = folder / "confser.h5"
    saves, loads = peers(arrays, folder, names)

    def first_save():
        build_structure.cache_clear()
        cs.save(path, tree)

    def load():
        unpack_table.cache_clear()  # As in a new process.
        return cs.load(path)

    size = sum(array.nbytes for array in arrays.values())
    saves["the disk alone"] = synced(np.ones(size, np.uint8).tofile, folder / "bytes")
    report(f"save {work}", race({"confser": lambda: cs.save(path, tree), **saves}, ROUNDS), save_targets)
    report(f"load {work}", race({"confser": load, **loads}, ROUNDS), load_targets)
    # A virtual machine may hand idle memory back to its host, and then pays dearly to get it again.
    again = race({"confser": load, "safetensors": loads["safetensors"]}, min(ROUNDS, 3), calls=10)
    report(f"load {work}, ten times in a row", again)
    restoring = {"confser": lambda: cs.restore(path, tree), "safetensors load": loads["safetensors"]}
    report(f"restore {work}", race(restoring, ROUNDS))
    report(f"first save of {work}", race({"confser": first_save, "h5py": saves["h5py"]}, ROUNDS), {"h5py": 1})
    assert not cs.differences(cs.load(path), tree)


def background(work, tree, arrays, folder):
    """`race` would count the wait for the previous save, which a training run does not meet."""
    saver = cs.BackgroundSaver()
    contenders = {
        "confser": lambda: saver.save(folder / "confser.h5", tree),
        "safetensors, no fsync": lambda: safetensors.numpy.save_file(arrays, folder / "safetensors"),
    }
    times = {name: [] for name in contenders}
    for _ in range(ROUNDS + 1):
        for name, function in contenders.items():
            time.sleep(SETTLE_SECONDS)
            start = time.perf_counter()
            function()
            times[name].append(time.perf_counter() - start)
            saver.wait()
            os.sync()
    medians = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
    report(f"pause for a background save of {work}", medians, {"safetensors, no fsync": 3})


def extra_megabytes(function):
    """The rise in peak resident memory, as Linux counts it."""

    def status(field):
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    function()
    return status("VmHWM") - before


def growth(folder):
    """Ten times the bytes, or ten times the slices, should take about ten times as long."""
    path = folder / "confser.h5"
    print("\n| State | First save | Save | Load | Restore | Extra memory: first save, save, restore |")
    print("|---|---|---|---|---|---|")
    for megabytes, slices in ((300, 480), (3000, 480), (6, 3000), (60, 30_000)):
        optimizer = adam(megabytes, slices)
        work = {
            "first save": lambda tree=optimizer: (build_structure.cache_clear(), cs.save(path, tree)),
            "save": lambda tree=optimizer: cs.save(path, tree),
            "load": lambda: (unpack_table.cache_clear(), cs.load(path)),
            "restore": lambda tree=optimizer: cs.restore(path, tree),
        }
        memory = [f"{extra_megabytes(work[name]):.0f}" for name in ("first save", "save", "restore")]
        times = [f"{seconds * 1e3:.4g} ms" for seconds in race(work, min(ROUNDS, 3)).values()]
        print(
            f"| {megabytes} MB in {slices} slices | {' | '.join(times)} | {', '.join(memory)} MB |",
            flush=True,
        )


def many_slices(folder):
    optimizer = adam(60, 30_000)
    saves, _ = peers(separate_arrays(optimizer), folder, ["h5py"])
    saves["confser"] = lambda: (build_structure.cache_clear(), cs.save(folder / "confser.h5", optimizer))
    report("first save of 60 MB in 30,000 slices", race(saves, min(ROUNDS, 3)), {"h5py": 2})


def small_arrays(folder):
    path = folder / "confser.h5"
    for count in (30, 300) if TINY else (3000, 30_000):
        arrays = {f"layer{index // 10}.w{index % 10}": np.full(512, index, "f4") for index in range(count)}
        saves, loads = peers(arrays, folder, ["safetensors"])
        saves = {"confser": lambda arrays=arrays: cs.save(path, arrays), **saves}
        report(f"save {count:,} arrays of 2 kB", race(saves, ROUNDS), {"safetensors": 1})
        loads = {"confser": lambda: cs.load(path), **loads}
        report(f"load {count:,} arrays of 2 kB", race(loads, ROUNDS), {"safetensors": 2})


def main():
    everyone = ["safetensors", "torch", "Orbax", "h5py"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        optimizer = adam(300, 480)
        arrays = separate_arrays(optimizer)
        for work, tree in (("300 MB in 480 slices", optimizer), ("300 MB in 480 separate arrays", arrays)):
            save_and_load(
                work, tree, arrays, folder, everyone, {"safetensors": 1.25, "torch": 2}, {"safetensors": 3}
            )
            background(work, tree, arrays, folder)
        optimizer = adam(6, 3000)
        arrays, twice = separate_arrays(optimizer), {"safetensors": 2}
        save_and_load(
            "6 MB in 3,000 slices", optimizer, arrays, folder, ["safetensors", "h5py"], twice, twice
        )
        many_slices(folder)
        small_arrays(folder)
        growth(folder)


if __name__ == "__main__":
    main()
