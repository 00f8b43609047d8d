"""Checkpoints of JAX parameters with optax's AdamW state, beside Orbax and safetensors.flax.

A save ends with its files synced, and a restore with all arrays ready on their devices. safetensors needs a
flat dict, so its times include flattening the tree, and rebuilding and placing it. Name workloads as
arguments to run only those. Set TMPDIR to a real disk.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import safetensors.flax

import confser as cs
from tests.benchmarks.harness import race, report, synced

ROUNDS = 5
# The number of parameter arrays, their shape, and their axes over four devices. AdamW triples the number.
WORKLOADS = {
    "large": (100, (512, 512), None),
    "small": (1000, (16, 32), None),
    "rows": (100, (512, 512), jax.P("x")),
    "columns": (100, (512, 512), jax.P(None, "x")),
}


def state_of(count, shape, spec):
    random = np.random.default_rng(0)
    params = {f"layer{index}": {"kernel": np.zeros(shape, np.float32)} for index in range(count)}
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")

    def filled(array):
        sharding = spec and jax.NamedSharding(mesh, spec if array.ndim else jax.P())
        return jax.device_put(random.random(array.shape, np.float32).astype(array.dtype), sharding)

    return jax.tree.map(filled, {"params": params, "slots": jax.eval_shape(optax.adamw(0.1).init, params)})


def measure(name, folder):
    state, orbax = state_of(*WORKLOADS[name]), ocp.StandardCheckpointer()
    ours, flat, tree = folder / "state.h5", folder / "state.safetensors", folder / "orbax"
    leaves, structure = jax.tree.flatten(state)
    shardings = [leaf.sharding for leaf in leaves]

    def save_orbax(path):
        shutil.rmtree(path, ignore_errors=True)
        orbax.save(path, state)
        orbax.wait_until_finished()

    def save_safetensors(path):
        safetensors.flax.save_file({str(at): leaf for at, leaf in enumerate(jax.tree.leaves(state))}, path)

    def restore():
        target = jax.tree.unflatten(structure, leaves)
        cs.restore(ours, target)
        return jax.block_until_ready(target)

    def restore_safetensors():
        found = safetensors.flax.load_file(flat)
        arrays = [found[str(at)] for at in range(len(leaves))]
        placed = jax.device_put(arrays, shardings) if WORKLOADS[name][2] else arrays
        return jax.block_until_ready(jax.tree.unflatten(structure, placed))

    saves = {
        "confser": lambda: cs.save(ours, state),
        "Orbax": synced(save_orbax, tree),
        "safetensors": synced(save_safetensors, flat),
    }
    restores = {
        "confser": restore,
        "Orbax": lambda: jax.block_until_ready(orbax.restore(tree, state)),
        "safetensors": restore_safetensors,
    }
    work = f"{len(leaves):,} arrays, {sum(leaf.nbytes for leaf in leaves) / 1e6:.0f} MB ({name})"
    report(f"Save {work}", race(saves, ROUNDS), {"Orbax": 2})
    report(f"Restore {work}", race(restores, ROUNDS), {"Orbax": 3})
    assert cs.differences(restore(), restores["Orbax"]()) == []


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    for name in sys.argv[1:] or WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, Path(folder))
