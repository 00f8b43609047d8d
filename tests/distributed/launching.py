"""Starts real ranks on this machine, and never leaves one running."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
TIMEOUT = 120
needs_mpi = pytest.mark.skipif(not (MPIEXEC and find_spec("mpi4py")), reason="needs mpi4py and mpiexec")


@contextmanager
def started(command, **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "MPIEXEC_TIMEOUT": str(TIMEOUT)} | variables
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(list(map(str, command)), env=environment, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()  # Both launchers pass that on to their ranks.


def finished(process):
    output = process.communicate(timeout=TIMEOUT)
    return subprocess.CompletedProcess(process.args, process.returncode, *output)


def on_ranks(count, *arguments):
    return [MPIEXEC, "-n", count, sys.executable, *arguments]


def mpi(count, *arguments, check=True):
    with started(on_ranks(count, *arguments)) as process:
        result = finished(process)
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


def job(count, name, *arguments, check=True):
    """Run a function of jobs.py on every rank."""
    return mpi(count, "-m", "tests.distributed.jobs", name, *arguments, check=check)
