"""Release 0.1 saved these runs after two steps."""

from pathlib import Path

import pytest

import confser as cs

pytest.importorskip("torch")
from tests.interop.torch.torch_runs import RUNS, carry_on, lr, scheduled

FOLDER = Path(__file__).with_name("release_0_1")


@pytest.mark.parametrize("name", ["LambdaLR", "OneCycleLR", "SWA"])
def test_an_unchanged_script_resumes(name):
    make, file = RUNS[name][0], FOLDER / f"{name}.h5"
    by_torch = make()
    for key, part in cs.load(file).items():
        if hasattr(by_torch[key], "load_state_dict"):
            by_torch[key].load_state_dict(part)
    cs.restore(file, by_torch, only="random")
    right = carry_on(name, by_torch)

    cs.restore(file, resumed := make())
    # A scheduler's entries vary with the version of torch.
    assert [each for each in cs.differences(cs.load(file), resumed) if each.path != "schedule/verbose"] == []
    assert carry_on(name, resumed) == right != carry_on(name, make())


def test_a_changed_function_is_noticed():
    edited = scheduled(lambda optimizer: lr.LambdaLR(optimizer, lambda count: 0.5**count))
    with pytest.raises(cs.CheckpointMismatchError, match=r"\[0\.0081\d*\].*gives \[0\.0025\]"):
        cs.restore(FOLDER / "LambdaLR.h5", edited)
    cs.restore(FOLDER / "LambdaLR.h5", edited, settings="new")
    assert edited["optimizer"].param_groups[0]["lr"] == 0.0025
