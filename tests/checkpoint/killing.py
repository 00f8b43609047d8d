"""Kills writers at random moments. It forks them, so it runs in a process of its own."""

import json
import os
import random
import signal
import sys
import time
from collections import Counter
from itertools import count
from pathlib import Path

import numpy as np

from confser.checkpoint import Checkpoints, Latest, differences, load, save


def state(step):
    return {"step": step, "large": np.full(600_000, step), "small": [np.full(9, step) for _ in range(5)]}


def keep_saving(path, store, first, started):
    try:
        os.write(started, b".")
        for step in count(first):
            store.save(step, state(step))
            save(path, state(step))
    finally:
        os._exit(1)


def main():
    folder, kills = Path(sys.argv[1]), int(sys.argv[2])
    path, store = folder / "run.h5", Checkpoints(folder / "folder", keep=Latest(2))
    save(path, state(0))
    store.save(0, state(0))
    delays = random.Random(0)
    counts = Counter()
    reading, started = os.pipe()
    step = 0
    for _ in range(kills):
        if not (writer := os.fork()):
            keep_saving(path, store, step + 1, started)
        os.read(reading, 1)
        time.sleep(delays.uniform(0, 0.05))
        os.kill(writer, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(writer, 0)[1]) == -signal.SIGKILL
        trees = load(path), load(store.latest())
        assert trees[1]["step"] >= max(step, trees[0]["step"])
        step = trees[1]["step"]
        counts["whole"] += not any(differences(tree, state(tree["step"])) for tree in trees)
        counts["killed while writing"] += any(folder.rglob("*.tmp"))
        # Saving again clears what was left, so that the next leftover is the next writer's.
        save(path, state(step))
        store.save(step, state(step))
    store.save(step + 1, state(step + 1))
    print(json.dumps(counts))
