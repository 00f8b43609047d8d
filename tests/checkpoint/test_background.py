import gzip
import threading

import h5py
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


@pytest.mark.parametrize("next_call", [BackgroundSaver.wait, lambda saver: saver.save("next.h5", 1)])
def test_a_failure_reaches_the_next_call_once(tmp_path, monkeypatch, next_call):
    monkeypatch.chdir(tmp_path)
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


def test_a_failure_keeps_no_later_save_from_being_tried(tmp_path):
    saver = BackgroundSaver()
    saver.save(tmp_path, 1)
    with pytest.raises(CheckpointError, match="not a regular file"):
        saver.save(tmp_path / "a.h5", 2)
    assert load(tmp_path / "a.h5") == 2
    saver.save(tmp_path, 1)
    with pytest.raises(CheckpointError, match="not a regular file") as raised:
        saver.save(tmp_path / "a.h5/b.h5", 3)
    assert "is not a folder" in raised.value.__notes__[0]


def test_a_failure_at_exit_costs_no_unflushed_file(tmp_path):
    source = """
        import atexit, gzip, sys, h5py
        atexit.register(print, "an earlier handler")
        from confser.checkpoint import BackgroundSaver
        log, packed = open(sys.argv[1] + "/log", "w"), gzip.open(sys.argv[1] + "/log.gz", "wb")
        table = h5py.File(sys.argv[1] + "/table.h5", "w")
        log.write("text"), packed.write(b"bytes"), table.create_dataset("x", data=[7])
        BackgroundSaver().save(sys.argv[1], 1)
    """
    result = run_python(source, tmp_path)
    assert (result.returncode, result.stdout) == (1, "an earlier handler\n")
    assert (tmp_path / "log").read_text() == "text"
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"bytes"
    with h5py.File(tmp_path / "table.h5") as table:
        assert table["x"][0] == 7


@pytest.mark.parametrize(
    "ending",
    [
        "with get_context('fork').Pool(1) as pool: pool.apply(job)",
        "with get_context('spawn').Pool(1) as pool: pool.apply(job)",
        "os.wait() if os.fork() else os._exit(job() or 0)",
        "atexit.register(job)",
    ],
)
def test_a_process_that_waits_for_no_thread_loses_no_save(tmp_path, ending):
    (tmp_path / "script.py").write_text(f"""
import atexit, os, numpy as np
from multiprocessing import get_context
from confser.checkpoint import Checkpoints
def job():
    Checkpoints({str(tmp_path)!r}, background=True).save(1, np.ones(3_000_000))
if __name__ == "__main__":
    {ending}
""")
    result = run_python(
        "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')", tmp_path / "script.py"
    )
    assert result.stderr == "" and load(Checkpoints(tmp_path).path(1)).all()
