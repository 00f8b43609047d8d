import subprocess
import sys
import threading
import weakref

import pytest

from confser.threads import offer, run_tasks


def test_a_signal_handler_offers_no_work_in_the_midst_of_an_offer():
    class Interrupted:
        def submit(self, function):
            return [offer(self, function)]

    assert offer(Interrupted(), print) == [None]


def test_tasks_run_at_once_also_when_they_ask_for_helpers_themselves():
    everyone = threading.Barrier(4, timeout=60)
    run_tasks([(run_tasks, ([(everyone.wait, ())] * 2, 2))] * 2, 2)
    assert not everyone.broken


def test_a_helpers_error_is_raised_in_the_caller():
    started = threading.Event()

    def fail():
        started.set()
        raise KeyError("of the helper")

    with pytest.raises(KeyError, match="of the helper"):
        run_tasks([(started.wait, (60,)), (fail, ())], 2)


def test_no_helper_keeps_a_task_alive():
    both = threading.Barrier(2, timeout=60)
    reference = weakref.ref(both)
    run_tasks([(both.wait, ())] * 2, 2)
    del both
    assert reference() is None


def test_tasks_run_in_a_destructor_at_exit():
    script = """
import os
from confser.threads import run_tasks
class Last:
    def __del__(self, run=run_tasks, write=os.write):
        run([(write, (1, b"x"))] * 2, 2)
last = Last()"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60).stdout == b"xx"
