"""A killed script that is started again ends with the very bytes of one that was left alone."""

import sys

import pytest

from tests.interop.loops import run_script

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGKILL")


def test_torch_cnn(tmp_path):
    pytest.importorskip("torch")
    unbroken = run_script("cnn", tmp_path / "unbroken")
    # An epoch has six batches: the first run is resumed mid-epoch, the second after an epoch's last batch.
    assert run_script("cnn", tmp_path / "broken", kill_after=9) != unbroken
    run_script("cnn", tmp_path / "broken", kill_after=12, workers=0)
    assert run_script("cnn", tmp_path / "broken", workers=1) == unbroken


def test_optax_loop(tmp_path):
    pytest.importorskip("optax")
    unbroken = run_script("optax", tmp_path / "unbroken")
    assert run_script("optax", tmp_path / "broken", kill_after=5) != unbroken
    assert run_script("optax", tmp_path / "broken") == unbroken


@pytest.mark.stress
def test_fine_tuning_distilgpt2(tmp_path):
    pytest.importorskip("transformers")
    unbroken = hash(run_script("distilgpt2", tmp_path / "unbroken"))
    assert hash(run_script("distilgpt2", tmp_path / "broken", kill_after=3)) != unbroken
    assert hash(run_script("distilgpt2", tmp_path / "broken")) == unbroken
