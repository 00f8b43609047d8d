import threading

import numpy as np
import pytest

from confser.checkpoint import BackgroundSaver, Checkpoints, differences, load, save
from confser.checkpoint.write import admission
from confser.errors import CheckpointError
from tests.checkpoint.helpers import model, run_python


def state(step):
    grid = np.arange(3e6).reshape(1500, 2000) + step
    return {
        "model": model(step),
        "grid": grid,
        "gaps": np.ones((4, 4))[::2] * step,
        "column": (grid + 1)[:, 3],
        "log": [step],
    }


def test_the_file_holds_the_values_at_the_call(tmp_path, monkeypatch):
    changed = threading.Event()
    write = admission.write_file
    monkeypatch.setattr(admission, "write_file", lambda *a, **k: changed.wait() and write(*a, **k))
    with BackgroundSaver() as saver:
        for step in (1, 2, 2):
            changed.clear()
            tree = state(step)
            saver.save(tmp_path / "a.h5", tree)
            tree["grid"][:] = tree["column"][:] = tree["model"].params["dense0/bias"][:] = 0
            tree["log"].append(0)
            changed.set()
            saver.wait()
            assert differences(load(tmp_path / "a.h5"), state(step)) == []
    save(tmp_path / "b.h5", state(2))
    assert (tmp_path / "a.h5").read_bytes() == (tmp_path / "b.h5").read_bytes()


@pytest.mark.parametrize("next_call", [BackgroundSaver.wait, lambda saver: saver.save("unused", 1)])
def test_a_failure_reaches_the_next_call_once(tmp_path, next_call):
    saver = BackgroundSaver()
    saver.save(tmp_path, 1)
    with pytest.raises(CheckpointError, match="not a regular file"):
        next_call(saver)
    saver.wait()


def test_refusals_come_at_once(tmp_path):
    with Checkpoints(tmp_path, background=True) as store:
        store.save(2, 0)
        for step, tree in ((1, 0), (3, object())):
            with pytest.raises(CheckpointError):
                store.save(step, tree)


def test_exit_waits_for_a_save_and_reports_its_failure(tmp_path):
    source = """
        import sys, numpy as np
        from confser.checkpoint import BackgroundSaver
        BackgroundSaver().save(sys.argv[1], np.ones(3_000_000))
    """
    result = run_python(source, tmp_path / "a.h5")
    assert (result.returncode, result.stderr) == (0, "") and load(tmp_path / "a.h5").all()
    result = run_python(source, tmp_path)
    assert result.returncode == 1 and "a background save failed" in result.stderr
