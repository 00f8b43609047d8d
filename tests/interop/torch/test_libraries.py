"""torch.optim, Transformers, peft and torchmetrics resume exactly, in this process and in a new one."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import confser as cs
from confser.testing import assert_resumes

torch = pytest.importorskip("torch")
for library in ("transformers", "peft", "torchmetrics"):
    pytest.importorskip(library)
from tests.interop.torch import torch_runs
from tests.interop.torch.torch_runs import (
    RUNS,
    carry_on,
)


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes(name):
    assert_resumes(*RUNS[name], steps=3, stop_at=[1, 2])


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """For each run: of the unbroken one, of a rollback into its objects, and of a new process."""
    root, here = tmp_path_factory.mktemp("runs"), {}
    for name, (make, step) in RUNS.items():
        store = cs.Checkpoints(root / name)
        store.restore(state := make())
        step(state), step(state)
        store.save(2, state)
        unbroken = carry_on(name, state)
        store.restore(state)
        here[name] = unbroken, carry_on(name, state)
    command = [sys.executable, "-m", torch_runs.__name__, str(root)]
    subprocess.run(command, cwd=Path(__file__).parents[3], timeout=600, check=True)
    there = json.loads((root / "resumed.json").read_text())
    return {name: (*here[name], there[name]) for name in RUNS}


@pytest.mark.parametrize("name", RUNS)
def test_a_rollback_and_a_new_process_carry_on_as_the_unbroken_run(outcomes, name):
    unbroken, rolled_back, resumed = outcomes[name]
    assert rolled_back == unbroken
    assert resumed == unbroken
