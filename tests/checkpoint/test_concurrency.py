import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import confser as cs
from tests.checkpoint.helpers import run_python

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def test_threads_on_one_saver_each_save_their_own_values(tmp_path):
    barrier = threading.Barrier(2)

    def save(number):
        tree = {"a": np.full(2_000_000, number)}
        barrier.wait()
        saver.save(tmp_path / f"{number}.h5", tree)

    with cs.BackgroundSaver() as saver, ThreadPoolExecutor(2) as pool:
        list(pool.map(save, range(6)))
    for number in range(6):
        assert (cs.load(tmp_path / f"{number}.h5")["a"] == number).all()


def test_a_dropped_saver_is_freed_once_its_save_is_done(tmp_path):
    saver = cs.BackgroundSaver()
    saver.save(tmp_path / "f.h5", {"a": np.ones(3)})
    reference = weakref.ref(saver)
    del saver
    for thread in threading.enumerate():
        if thread.name == "confser-save":
            thread.join()
    gc.collect()
    assert reference() is None


@needs_fork
@pytest.mark.parametrize(("name", "status"), [("run.h5", 0), ("file/run.h5", 1)])
def test_a_worker_forked_during_a_turn_saves_and_reports_failure(tmp_path, name, status):
    (tmp_path / "file").touch()
    script = f"""
import multiprocessing, threading
import confser as cs

saver = cs.BackgroundSaver()
worker = multiprocessing.get_context("fork").Process(
    target=saver.save, args=({str(tmp_path / name)!r}, [1]), daemon=True
)
with saver.turn():
    forking = threading.Thread(target=worker.start)
    forking.start()
    forking.join()
worker.join(20)
print(worker.exitcode)
"""
    result = run_python(script)
    assert result.stdout.strip() == str(status)
    assert ("is not a folder" in result.stderr) == bool(status)


@needs_fork
def test_the_child_of_a_killed_writer_does_not_keep_the_folder_locked(tmp_path):
    source = """
        import os, signal, sys
        import confser as cs
        from confser.checkpoint.storage.locating import locate_folder
        reading, writing = os.pipe()
        if not (writer := os.fork()):
            with locate_folder(sys.argv[1]).locked():
                if not os.fork():
                    os.close(writing)
                    os.read(reading, 1)
                os._exit(0)
        os.waitpid(writer, 0)
        signal.alarm(20)
        cs.Checkpoints(sys.argv[1]).save(1, {})
    """
    assert run_python(source, tmp_path).returncode == 0
