"""Incremental saves of a LoRA run beside full ones, and a save in a large folder beside one in a small."""

import itertools
import shutil
import tempfile
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

import confser as cs
from tests.benchmarks.harness import race, report


def lora(folder):
    base = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))  # As distilgpt2 is.
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True))
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained)
    state, steps = {"model": model, "optimizer": optimizer}, itertools.count()
    tokens = torch.randint(50_000, (1, 16))
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    changing = [*trained, *(value for slots in optimizer.state.values() for value in slots.values())]

    def save(store):
        for tensor in changing:
            tensor.detach().add_(1)
        return store.save(next(steps), state)

    incremental = cs.Checkpoints(folder / "incremental", cs.Latest(2), incremental=True)
    full = cs.Checkpoints(folder / "full", cs.Latest(2))
    times = race({"confser": lambda: save(incremental), "its full save": lambda: save(full)})
    report("Incremental save of distilgpt2 with LoRA and AdamW", times, {"its full save": 10})

    before = set(incremental.folder.rglob("*.h5"))
    index = save(incremental).stat().st_size
    written = sum(path.stat().st_size for path in set(incremental.folder.rglob("*.h5")) - before)
    changed = sum(tensor.nbytes for tensor in changing)
    ratio = (written - index) / changed
    cells = (
        f"{written:,} bytes, {index:,} of them the index | what changed | {changed:,} bytes | {ratio:.2f}x"
    )
    print(f"| Written by that save | {cells} | at most 1.2x, {'met' if ratio <= 1.2 else 'missed'} |")


def saving_among(count, folder):
    tree, steps = {"w": np.ones(10)}, itertools.count(1000 * count + 1, 2)
    first = cs.Checkpoints(folder).save(0, tree)
    for step in range(1000, 1000 * count, 1000):
        shutil.copyfile(first, first.with_name(f"step-{step:08d}.h5"))
    store = cs.Checkpoints(folder, [cs.Latest(3), cs.Every(1000)])
    return lambda: store.save(next(steps), tree)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        lora(Path(scratch))
        large, small = (saving_among(count, Path(scratch, str(count))) for count in (10_000, 10))
        times = race({"confser": large, "in one of 10": small}, calls=10)
        report("A save with retention in a folder of 10,000", times, {"in one of 10": 0.333})
