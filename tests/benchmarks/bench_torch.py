"""confser through torch's interfaces. `--tiny` only checks that it runs."""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, GPT2Config

import confser as cs
from confser.interop.torch import FlatOptimizer
from tests.benchmarks.harness import SETTLE_SECONDS, race, report

TINY = "--tiny" in sys.argv
ROUNDS = 1 if TINY else 7


def training_loop(make, count, size):
    """A function that runs one real iteration, and returns the seconds of `zero_grad` and `step` in it."""
    parameters = [torch.randn(size, requires_grad=True) for _ in range(count)]
    optimizer = make(parameters)

    def iterate():
        start = time.perf_counter()
        optimizer.zero_grad()
        clearing = time.perf_counter() - start
        torch.stack([parameter.square().sum() for parameter in parameters]).sum().backward()
        start = time.perf_counter()
        optimizer.step()
        return clearing + time.perf_counter() - start

    return iterate


def bench_step(count, size, target):
    # `race` would time the backward pass too, which takes longer than either step.
    loops = {
        "confser": training_loop(FlatOptimizer, count, size),
        "torch fused": training_loop(lambda params: torch.optim.Adam(params, fused=True), count, size),
    }
    seconds = {name: [] for name in loops}
    for iterate in [*loops.values()] * 2:
        iterate()
    for _ in range(ROUNDS):
        for name, iterate in loops.items():
            time.sleep(SETTLE_SECONDS)
            seconds[name] += [iterate() for _ in range(6)][1:]
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    report(f"zero_grad and Adam step, {count * size:,} values in {count:,}", medians, {"torch fused": target})


def stepped_distilgpt2():
    if TINY:
        model = AutoModelForCausalLM.from_config(GPT2Config(n_layer=1, n_head=1, n_embd=4))
    else:
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.arange(8)[None]
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def bench_checkpoint(folder):
    model, optimizer = stepped_distilgpt2()
    state = {"model": model, "optimizer": optimizer}
    ours, theirs = folder / "run.h5", folder / "run.pt"

    def torch_save():
        with theirs.open("wb") as file:
            torch.save({name: part.state_dict() for name, part in state.items()}, file)
            file.flush()
            os.fsync(file.fileno())

    def torch_restore():
        for name, loaded in torch.load(theirs).items():
            state[name].load_state_dict(loaded)

    def as_at_start(restore):
        optimizer.state.clear()
        restore()

    saves = race({"confser": lambda: cs.save(ours, state), "torch.save": torch_save}, ROUNDS)
    report("save distilgpt2 and AdamW", saves, {"torch.save": 2})
    restores = {
        "confser": lambda: as_at_start(lambda: cs.restore(ours, state)),
        "torch.load": lambda: as_at_start(torch_restore),
    }
    report("restore them, into an optimizer that has not stepped", race(restores, ROUNDS), {"torch.load": 3})


if __name__ == "__main__":
    # A run gets there by itself within its first forty steps.
    os.environ.setdefault("CONFSER_ENGINE", "auto" if TINY else "numba")
    bench_step(160, 20 if TINY else 156_250, target=1.05)
    bench_step(10 if TINY else 1000, 500, target=4)
    with tempfile.TemporaryDirectory() as folder:
        bench_checkpoint(Path(folder))
