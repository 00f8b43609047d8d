"""Pins the arithmetic, bit for bit, on every platform and across releases. The file is only ever added to."""

import json
from pathlib import Path

import numpy as np
import pytest

import confser as cs
from tests.optim.cases import UPDATERS

RECORDED = Path(__file__).parents[2] / "fixtures" / "trajectories.json"
EXTRAS = {
    "plain": {},
    "regularized": {
        "regularization": [cs.L1(0.01), cs.L2(0.02), cs.WeightDecay(0.03), cs.DecoupledL1(0.04)],
        "gradient_normalization": cs.ClipGlobalNorm(2.0),
    },
}
CASES = [(name, extras, dtype) for name in UPDATERS for extras in EXTRAS for dtype in ("float32", "float64")]


def values(seed):
    """From whole numbers, since numpy does not promise to keep its random streams."""
    return (((np.arange(1300) + 7 * seed) ** 2 * 31 + seed) % 1009 - 504) / 337


def trajectory(name, extras, dtype):
    optimizer = cs.Optimizer({"w": values(0).astype(dtype)}, UPDATERS[name], **EXTRAS[extras])
    for step in range(1, 51):
        optimizer.step({"w": values(step) + optimizer.params["w"] / 4})
    return optimizer.params["w"][::433].tolist()


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_trajectory_is_the_recorded_one(case):
    assert trajectory(*case) == json.loads(RECORDED.read_text())[" ".join(case)]
