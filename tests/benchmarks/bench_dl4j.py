"""Loading a DL4J model beside merely unzipping it. An argument gives another size than 100 MB."""

import math
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from confser.interop import dl4j
from tests.benchmarks.harness import race, report
from tests.interop.dl4j.building import chain, layer, model_zip, output

LAYERS = 4


def unzip(path):
    with zipfile.ZipFile(path) as archive:
        return [archive.read(name) for name in archive.namelist()]


def compare(path, megabytes, with_state):
    width = math.isqrt(int(megabytes * 1e6 / 4 / LAYERS / (3 if with_state else 1)))
    config = chain(*[layer("DenseLayer", width, width, "ReLU")] * (LAYERS - 1), output(width, width))
    size, rng = LAYERS * width * (width + 1), np.random.default_rng(0)
    state = rng.random(2 * size, np.float32) if with_state else None
    path.write_bytes(model_zip(config, rng.standard_normal(size, np.float32), state).getvalue())
    times = race({"confser": lambda: dl4j.load(path), "unzipping": lambda: unzip(path)}, rounds=5)
    content = "weights and Adam's state" if with_state else "weights"
    report(f"Load a DL4J zip with {megabytes:g} MB of {content}", times, {"unzipping": 0.67})


def main(megabytes=100.0):
    with tempfile.TemporaryDirectory() as folder:
        for with_state in (False, True):
            compare(Path(folder, "model.zip"), megabytes, with_state)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
