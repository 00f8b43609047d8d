"""Release 0.1 saved these runs after two steps."""

from pathlib import Path

import pytest

import confser as cs

pytest.importorskip("torch")
from tests.interop.torch_runs import RUNS, carry_on, lr, scheduled

FOLDER = Path(__file__).with_name("release_0_1")


@pytest.mark.parametrize("name", ["LambdaLR", "OneCycleLR", "SWA"])
def test_an_unchanged_script_resumes(name):
    make, step = RUNS[name]
    step(unbroken := make()), step(unbroken)
    losses = carry_on(name, unbroken)["losses"]
    cs.restore(file := FOLDER / f"{name}.h5", resumed := make())
    assert cs.differences(cs.load(file), resumed) == []
    # Another processor may have rounded the first two steps otherwise.
    assert carry_on(name, resumed)["losses"] == pytest.approx(losses, rel=1e-4)


def test_a_changed_function_is_noticed():
    edited = scheduled(lambda optimizer: lr.LambdaLR(optimizer, lambda count: 0.5**count))
    with pytest.raises(cs.CheckpointMismatchError, match=r"\[0\.0081\d*\].*gives \[0\.0025\]"):
        cs.restore(FOLDER / "LambdaLR.h5", edited)
    cs.restore(FOLDER / "LambdaLR.h5", edited, settings="new")
    assert edited["optimizer"].param_groups[0]["lr"] == 0.0025
