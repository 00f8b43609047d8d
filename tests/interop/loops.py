"""Training scripts as users write them: `python -m tests.interop.loops NAME FOLDER KILL_AFTER WORKERS`."""

import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np

import confser as cs


def run_script(name, folder, kill_after=0, workers=2):
    """Run a loop in a new process, and return the bytes of its last checkpoint."""
    command = [sys.executable, "-m", __name__, name, str(folder), str(kill_after), str(workers)]
    status = subprocess.run(command, cwd=Path(__file__).parents[2], timeout=600).returncode
    assert status == (-signal.SIGKILL if kill_after else 0)
    return cs.Checkpoints(folder).latest().read_bytes()


def die_after(step, kill_after):
    if step == kill_after:
        os.kill(os.getpid(), signal.SIGKILL)


class Augmented:
    """Draws from every kind of generator."""

    def __init__(self, count=22):
        self.images = np.random.default_rng(0).normal(size=(count, 1, 6, 6)).astype(np.float32)
        self.own = {"numpy": np.random.default_rng(), "python": random.Random()}

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        import torch

        noise = sum(generator.random() for generator in (random, np.random, *self.own.values()))
        return torch.from_numpy(self.images[index]) + 0.1 * noise * torch.randn(1, 6, 6), index % 3


def train(folder, kill_after, model, loader, loss_of, epochs, save_every):
    import torch
    from torch.optim import lr_scheduler

    from confser.interop.torch import GlobalRandomState, ResumableLoader

    loader = ResumableLoader(loader)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    phases = [lr_scheduler.LinearLR(optimizer, 0.1, 1, 3), lr_scheduler.ExponentialLR(optimizer, 0.95)]
    schedule = lr_scheduler.ChainedScheduler(
        [lr_scheduler.SequentialLR(optimizer, phases, [3]), lr_scheduler.MultiStepLR(optimizer, [10])]
    )
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader}
    state |= {"random": GlobalRandomState(), "step": 0, "epoch": 0}
    store = cs.Checkpoints(folder, keep=[cs.Latest(1)])
    store.restore(state)
    for epoch in range(state["epoch"], epochs):
        for batch in loader:
            optimizer.zero_grad()
            loss_of(batch).backward()
            optimizer.step()
            schedule.step()
            state["step"] += 1
            if state["step"] % save_every == 0:
                store.save(state["step"], state)
            die_after(state["step"], kill_after)
        state["epoch"] = epoch + 1


def seeded_torch():
    import torch

    torch.manual_seed(0)
    np.random.seed(0)  # noqa: NPY002
    random.seed(0)
    return torch


def cnn(folder, kill_after, workers):
    torch = seeded_torch()
    nn = torch.nn
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.3), nn.Flatten(), nn.Linear(64, 3)
    )
    loader = torch.utils.data.DataLoader(Augmented(), 4, shuffle=True, num_workers=workers)

    def loss_of(batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    train(folder, kill_after, model, loader, loss_of, epochs=3, save_every=2)


def distilgpt2(folder, kill_after, workers):
    from transformers import AutoModelForCausalLM

    torch = seeded_torch()
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    loader = torch.utils.data.DataLoader(torch.randint(50000, (6, 16)), 2, shuffle=True, num_workers=workers)
    train(folder, kill_after, model, loader, lambda ids: model(ids, labels=ids).loss, epochs=2, save_every=2)


def optax_loop(folder, kill_after, workers):
    import jax
    import jax.numpy as jnp
    import optax

    x = jax.random.normal(jax.random.key(1), (32, 5))
    params = {"hidden": jax.random.normal(jax.random.key(2), (5, 8)), "out": jnp.full((8, 1), 0.1)}
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(0.1, 12)))

    def loss(params, key):
        hidden = jnp.tanh(x @ params["hidden"]) * jax.random.bernoulli(key, 0.7, (32, 8))
        return jnp.mean((hidden @ params["out"] - x[:, :1]) ** 2)

    @jax.jit
    def advance(params, slots, key):
        key, dropout = jax.random.split(key)
        updates, slots = optimizer.update(jax.grad(loss)(params, dropout), slots, params)
        return optax.apply_updates(params, updates), slots, key

    state = {"run": (params, optimizer.init(params), jax.random.key(0)), "step": 0}
    store = cs.Checkpoints(folder)
    store.restore(state)
    while state["step"] < 12:
        state = {"run": advance(*state["run"]), "step": state["step"] + 1}
        if state["step"] % 2 == 0:
            store.save(state["step"], state)
        die_after(state["step"], kill_after)


if __name__ == "__main__":
    name, folder, kill_after, workers = sys.argv[1:]
    {"cnn": cnn, "distilgpt2": distilgpt2, "optax": optax_loop}[name](folder, int(kill_after), int(workers))
