import signal
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

import pytest

from confser.checkpoint import Checkpoints, Preemption, load
from tests.checkpoint.helpers import run_python

LOOP = """
    import os, signal, sys
    from confser.checkpoint import Checkpoints, Preemption
    store, state = Checkpoints(sys.argv[1], background=True), {"begun": 0, "done": 0}
    with Preemption(lambda: store.save(state["done"], state)) as preemption:
        while state["done"] < 9:
            state["begun"] += 1
            for name in sys.argv[2:] if state["begun"] == 3 else ():
                signal.raise_signal(getattr(signal, name))
            state["done"] += 1
            preemption.stop_if_requested()
    print("finished")
"""


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 143), ("SIGINT", -signal.SIGINT)])
def test_a_signal_lets_the_step_finish_saves_and_stops(tmp_path, name, status):
    result = run_python(LOOP, tmp_path, name)
    assert (result.returncode, result.stdout) == (status, "")
    assert load(Checkpoints(tmp_path).latest()) == {"begun": 3, "done": 3}


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_second_signal_acts_at_once_and_saves_no_half_step(tmp_path, name):
    assert run_python(LOOP, tmp_path, "SIGTERM", name).returncode == -getattr(signal, name)
    assert Checkpoints(tmp_path).latest() is None


def test_nested_blocks_each_save_once_and_put_the_handlers_back():
    saves = []
    before = signal.getsignal(signal.SIGTERM)
    outer, inner = Preemption(lambda: saves.append("outer")), Preemption(lambda: saves.append("inner"))
    with pytest.raises(SystemExit), outer, inner:
        signal.raise_signal(signal.SIGTERM)
        assert inner.requested
    assert saves == ["inner", "outer"] and signal.getsignal(signal.SIGTERM) == before


def test_an_error_in_the_step_is_not_saved():
    saves = []
    with pytest.raises(ZeroDivisionError), Preemption(lambda: saves.append(1)):
        signal.raise_signal(signal.SIGTERM)
        raise ZeroDivisionError
    assert not saves


def test_a_forked_worker_can_still_be_terminated():
    source = """
        import os, signal
        from confser.checkpoint import Preemption
        with Preemption():
            if not (worker := os.fork()):
                signal.raise_signal(signal.SIGTERM)
                os._exit(0)
            print(os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]))
    """
    assert run_python(source).stdout == "-15\n"


def test_it_is_harmless_off_the_main_thread():
    def work():
        with Preemption() as preemption:
            return preemption.requested

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() is False


def test_an_earlier_handler_that_ends_the_process_waits_for_the_save(tmp_path):
    source = "import os, signal; signal.signal(signal.SIGTERM, lambda *_: os._exit(7))" + dedent(LOOP)
    assert run_python(source, tmp_path, "SIGTERM").returncode == 7
    assert load(Checkpoints(tmp_path).latest()) == {"begun": 3, "done": 3}


SAVE_IN_A_HANDLER = """
    import signal, sys
    import numpy as np
    import confser as cs

    class Signalling(cs.ArraySource):
        dtype, shape, nbytes = np.dtype("f8"), (1,), 8

        def read(self, box):
            signal.raise_signal(signal.SIGUSR1)
            return np.ones(1)

    signal.alarm(60)
    with cs.Checkpoints(sys.argv[1], background=sys.argv[2] == "True") as store:
        signal.signal(signal.SIGUSR1, lambda *_: store.save(1, {"x": np.full(4, 7.0)}))
        store.save(0, {"x": np.zeros(4)})
        store.save(2, {"x": np.ones(4), "signalling": Signalling()})
"""


@pytest.mark.parametrize("background", [False, True])
def test_a_signal_handler_can_save_in_the_midst_of_a_save(tmp_path, background):
    done = run_python(SAVE_IN_A_HANDLER, tmp_path, background)
    assert done.returncode == 0, done.stderr
    assert [load(path)["x"].tolist() for path in Checkpoints(tmp_path).files()] == [[0] * 4, [7] * 4, [1] * 4]
