import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import confser as cs
from confser import catalog

ROOT = Path(__file__).parents[1]


def modules_after(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    return set(
        subprocess.run(
            [sys.executable, "-c", script], capture_output=True, text=True, check=True
        ).stdout.split()
    )


def test_importing_everything_loads_no_extra_and_no_h5py():
    heavy = {"h5py", "numba", "torch", "jax", "mpi4py", "matplotlib", "sklearn", "rich", "click"}
    assert modules_after("from confser import *") & heavy == set()


@pytest.mark.parametrize(
    ("name", "later"), [("Config", "checkpoint"), ("save", "optim"), ("Optimizer", "nn")]
)
def test_a_part_works_without_those_after_it(name, later):
    assert f"confser.{later}" not in modules_after(f"import confser; confser.{name}")


def test_no_two_packages_export_one_name():
    packages = [cs.errors, cs.serial, cs.checkpoint, cs.optim, cs.preprocessors, cs.nn, catalog.training]
    assert sorted(name for package in packages for name in package.__all__) == sorted(set(cs.__all__))


def test_the_wheel_holds_the_whole_package(tmp_path):
    pytest.importorskip("build")
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "confser", tmp_path / "confser", ignore=shutil.ignore_patterns("__pycache__"))
    subprocess.run([sys.executable, "-m", "build", "--wheel"], cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if name.startswith("confser/")}
    assert packed == {path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("confser/**/*.*")}
    assert "confser/py.typed" in packed
