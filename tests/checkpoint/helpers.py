"""Stateful toys, and ways to harm a file, that the checkpoint tests share."""

import subprocess
import sys
import textwrap
from math import prod
from pathlib import Path

import h5py
import numpy as np

from confser.checkpoint import Blueprint, FlatViews, SliceTable, Stateful, Varying
from confser.errors import CheckpointError
from confser.serial import register

ROOT = Path(__file__).parents[2]


def flat_views(shapes, seed=0, dtype=np.float32, slots=(None,), order="C"):
    rows = []
    length = 0
    for slot in slots:
        for name, shape in shapes.items():
            rows.append((name, slot, np.dtype(dtype).name, length, shape, order))
            length += prod(shape)
    buffer = np.random.default_rng(seed).random(length).astype(dtype)
    return FlatViews(SliceTable(*zip(*rows, strict=True)), {np.dtype(dtype).name: buffer})


@register("tests.checkpoint.ModelConfig")
class ModelConfig(Blueprint):
    rate: float = 0.1

    def build(self, state):
        return Model(self, **state)


class Model(Stateful):
    def __init__(self, config, params, step, history, inner):
        self.config, self.params, self.step, self.history, self.inner = config, params, step, history, inner

    def blueprint(self):
        return self.config

    def get_state(self):
        return {
            "params": self.params,
            "step": self.step,
            "history": Varying(self.history),
            "inner": self.inner,
        }

    def check_state(self, state):
        if type(state["step"]) is not int or state["step"] < 0:
            raise CheckpointError("the step is negative")

    def set_state(self, state):
        self.step, self.history = state["step"], state["history"]


def model(seed, rate=0.1, inner=None):
    params = flat_views({"dense0/weight": (3, 4), "dense0/bias": (4,)}, seed)
    return Model(ModelConfig(rate), params, seed, np.arange(float(seed)), inner)


def flip(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def damage(path, dataset, offset=0):
    with h5py.File(path) as file:
        start = file[dataset].id.get_offset()
    flip(path, start + offset)


def run_python(source, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, cwd=ROOT)
