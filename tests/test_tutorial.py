"""Follows the tutorial: writes its files, applies its diffs, and checks what its commands print."""

import doctest
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.interop.forking import KILLED, alone
from tests.test_docs import ROOT

pytest.importorskip("torch")


def in_a_shell(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        f"exec {command} 2>&1",
        shell=True,
        cwd=folder,
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
    )
    return done.returncode, done.stdout.decode()


def in_a_fork(command, folder):
    """As a shell would run it, but without importing torch each time."""
    if command.startswith("cat "):
        return in_a_shell(command, folder)
    log = folder.parent / "printed"
    outcome = alone(run_here, shlex.split(command), folder, log)
    return -signal.SIGKILL if outcome == KILLED else outcome["exit"], log.read_text()


def run_here(words, folder, log):
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    sys.stdout = sys.stderr = open(log, "w", buffering=1)  # noqa: SIM115
    os.dup2(sys.stdout.fileno(), 1)
    if words[0] == "python":
        sys.argv = words[1:]
        runpy.run_path(words[1], run_name="__main__")
    else:
        sys.argv = words
        runpy.run_module(words[0], run_name="__main__")
    return {"exit": 0}


def apply_diff(diff, folder):
    header, *hunks = diff.split("@@\n")
    file = folder / header.split()[1]
    for hunk in hunks:
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
        assert file.read_text().count(old) == 1, old
        file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize("run", [in_a_fork, pytest.param(in_a_shell, marks=pytest.mark.stress)])
def test_the_tutorial_goes_as_written(run, tmp_path):
    (folder := tmp_path / "project").mkdir()
    text = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    commands = 0
    for kind, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S):
        if kind in ("py", "yaml"):
            (folder / block.split()[1]).write_text(block)
        elif kind == "diff":
            apply_diff(block, folder)
        elif kind == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block, re.M):
                status, printed = run(command, folder)
                printed += "Killed\n" * (status == -signal.SIGKILL)
                assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed
                assert bool(status) == ("Killed" in shown or "failed" in shown), printed
                commands += 1
    assert commands == text.count("\n$ ")
