"""The promises hold over a network that fails, beside other writers, and when a writer is killed."""

import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import confser as cs
from tests.buckets import server
from tests.buckets.helpers import LARGE, same, started, state, status_of
from tests.checkpoint.helpers import run_python

FAULTS = [503, "drop", "cut", "lose"]
PAGE = 200, b"<html><body>Back soon</body></html>"


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr("confser.checkpoint.storage.lease.LEASE_SECONDS", 0.5)


def from_request(number, fault):
    """An outage that begins with this request."""
    numbers = itertools.count()
    return lambda request: fault if next(numbers) >= number else None


def is_part(request):
    return "partNumber" in request.path


def test_a_missing_bucket_is_no_empty_folder_and_is_not_made(place):
    store = cs.Checkpoints("s3://misspelt/run", storage_options=place.options)
    for call in (
        lambda: store.restore(state(0)),
        lambda: store.save(1, state(0)),
        lambda: cs.save(store.path(1), state(0)),
        lambda: cs.load(store.path(1)),
        lambda: cs.open(store.folder),
    ):
        with pytest.raises(cs.CheckpointError, match=r"s3://misspelt/run.*no such bucket"):
            call()
    assert [each["Name"] for each in place.client.list_buckets()["Buckets"]] == [server.BUCKET]


def test_a_reader_needs_no_right_to_write(place):
    place.store().save(1, state(1))
    store = cs.Checkpoints(place.text, storage_options=place.options | {"access_key_id": server.READER_KEY})
    assert store.restore(state(0)) == 1
    with pytest.raises(cs.CheckpointError, match="access is denied"):
        store.save(2, state(2))


@pytest.mark.parametrize("harm", ["flip", "cut", "empty"])
def test_damage_falls_back_and_retention_keeps_the_last_sound_one(place, harm):
    store, name = place.store(cs.Latest(2)), "step-00000002.h5"
    for step in 1, 2:
        store.save(step, state(step, 400_000))
    if harm == "flip":
        place.damage(name, state(2, 400_000)["w"])
    else:
        place.write(name, place.read(name)[: 200_000 if harm == "cut" else 0])
    with pytest.warns(cs.ConfserWarning, match="using step-00000001.h5"):
        assert place.store().restore(target := state(0, 400_000)) == 1
        assert place.store().read_latest(cs.load)["seed"] == 1
        assert place.store().latest(verify=harm == "flip") == store.path(1)
    assert same(target, state(1, 400_000))
    store.save(3, state(3, 400_000))
    assert store.steps() == [1, 2, 3]


@pytest.mark.parametrize("fault", [*FAULTS, 403, 404])
def test_an_outage_at_any_request_of_a_restore_changes_nothing(place, fault):
    store = place.store()
    store.save(1, state(1, LARGE))
    store.save(2, saved := state(2, LARGE))
    target, before = state(0, LARGE), state(0, LARGE)
    for number in range(40):
        place.proxy.fault = from_request(number, fault)
        try:
            step = store.restore(target)
        except cs.CheckpointError as error:
            assert not isinstance(error, cs.CorruptCheckpointError) and same(target, before)
        else:
            break
    assert number > 3 and step == 2 and same(target, saved)


@pytest.mark.parametrize("fault", FAULTS)
def test_an_outage_at_any_request_of_a_save_loses_nothing(place, fault):
    store = place.store(cs.Latest(1))
    store.save(0, state(0))
    for number in range(60):
        place.proxy.fault, done = from_request(number, fault), False
        with suppress(cs.CheckpointError):
            done = bool(store.save(2 * number + 1, state(2 * number + 1)))
        place.proxy.fault = lambda request: None
        step = place.store().restore(target := state(0))
        assert step in (2 * number + done, 2 * number + 1) and same(target, state(step))
        store.save(2 * number + 2, state(2 * number + 2))
        assert place.names() == [store.path(2 * number + 2).name]
        if done:
            break
    assert 3 < number < 59


@pytest.mark.parametrize("fault", FAULTS)
def test_passing_faults_are_ridden_out(place, fault):
    seen = set()

    def each_first_try(request):
        again = request in seen
        seen.symmetric_difference_update([request])
        # obstore cannot know whether it may repeat the beginning or the end of an upload in parts.
        return None if again or (request.method == "POST" and fault != 503) else fault

    place.options["retry_config"] = {**place.options["retry_config"], "max_retries": 12}
    place.proxy.fault = (
        (lambda r: each_first_try(r) if is_part(r) else None) if fault == "cut" else each_first_try
    )
    store = place.store()
    for step, size in (1, 4000), (2, LARGE):
        store.save(step, state(step, size))
    assert place.store().restore(target := state(0, LARGE)) == 2 and same(target, state(2, LARGE))


def test_a_stalled_request_is_given_up(place):
    cs.save(place.url / "run.h5", state(1))
    place.proxy.fault = lambda request: "stall"
    with pytest.raises(cs.CheckpointError, match="out of reach"):
        cs.load(place.url / "run.h5", storage_options=place.options | {"timeout": "100ms"})


@pytest.mark.parametrize("part", [1, 3])
def test_a_failed_upload_is_aborted_and_the_old_file_stays(place, part):
    cs.save(place.url / "run.h5", state(1))
    place.proxy.fault = lambda request: 503 if f"partNumber={part}" in request.path else None
    with pytest.raises(cs.CheckpointError, match="503"):
        cs.save(place.url / "run.h5", state(2, LARGE))
    assert same(cs.load(place.url / "run.h5"), state(1)) and place.unfinished_uploads() == []


def test_an_array_that_changes_during_its_upload_leaves_no_file(place):
    tree = state(1, 4 * LARGE)
    place.proxy.fault = lambda request: tree["w"][-9:].fill(0) if "uploads" in request.path else None
    with pytest.raises(cs.CheckpointError, match="an array changed"):
        cs.save(place.url / "run.h5", tree)
    assert place.names() == place.unfinished_uploads() == []


def test_a_file_that_is_replaced_while_it_is_open_is_neither_mixed_nor_damaged(place):
    cs.save(place.url / "run.h5", state(1, 400_000))
    with cs.open(place.url / "run.h5") as file:
        cs.save(place.url / "run.h5", state(2, 400_000))
        with pytest.raises(cs.CheckpointError, match="replaced while it was read"):
            file["w"]


@pytest.mark.parametrize(("size", "steps"), [(4000, [1, 1, 1]), (LARGE, [1, 1]), (4000, [1, 2, 3])])
def test_of_runs_that_start_together_one_saves(place, size, steps):
    stores = [place.store() for _ in steps]
    with ThreadPoolExecutor() as pool:
        saves = [pool.submit(stores[run].save, step, state(run, size)) for run, step in enumerate(steps)]
    (winner,) = [run for run, save in enumerate(saves) if not save.exception()]
    assert all(isinstance(save.exception(), cs.CheckpointError | None) for save in saves)
    assert len(place.names()) == 1 and same(place.store().read_latest(cs.load), state(winner, size))


def save_in_a_child(url, options, lease_seconds):
    from confser.checkpoint.storage import lease

    lease.LEASE_SECONDS = lease_seconds
    try:
        cs.Checkpoints(url, cs.Latest(1), storage_options=options).save(2, state(2, 4 * LARGE))
    except cs.CheckpointError as error:
        os._exit(3 if "taken over" in str(error) or "other content" in str(error) else 1)


def child_at_its_first_part(place, signal_number):
    children, signalled = [], threading.Event()

    def signalling(request):
        if is_part(request) and not signalled.is_set():
            os.kill(children[0].pid, signal_number)
            signalled.set()

    place.proxy.fault = signalling
    children.append(started(save_in_a_child, place.text, place.options, 0.5))
    assert signalled.wait(120)
    return children[0]


def test_a_writer_that_is_killed_in_its_upload_leaves_no_checkpoint_and_blocks_nobody(place, short_lease):
    place.store().save(1, state(1))
    assert status_of(child_at_its_first_part(place, signal.SIGKILL)) == -signal.SIGKILL
    store = place.store(cs.Latest(1))
    assert store.restore(state(0)) == 1
    store.save(2, state(3))
    assert place.names() == ["step-00000002.h5"] and same(cs.load(store.path(2)), state(3))


def test_a_writer_that_wakes_after_its_folder_was_taken_over_changes_nothing(place, short_lease):
    place.store().save(1, state(1))
    child = child_at_its_first_part(place, signal.SIGSTOP)
    try:
        place.store().save(3, state(3))
    finally:
        os.kill(child.pid, signal.SIGCONT)
    assert status_of(child) == 3
    assert place.store().steps() == [1, 3] and place.unfinished_uploads() == []


def test_a_slow_writer_keeps_its_lease(place, monkeypatch):
    monkeypatch.setattr("confser.checkpoint.storage.lease.LEASE_SECONDS", 3)
    uploading, first, second = threading.Event(), place.store(), place.store()

    def slow(request):
        if request.method == "PUT" and request.path.endswith("1.h5"):
            uploading.set()
            place.proxy.released.wait(5.5)

    place.proxy.fault = slow
    with ThreadPoolExecutor() as pool:
        save = pool.submit(first.save, 1, state(1))
        assert uploading.wait(60)
        with pytest.raises(cs.CheckpointError, match="another run"):
            second.save(2, state(2))
    assert save.result() == first.latest()


def get_preempted(url, options):
    store = cs.Checkpoints(url, background=True, storage_options=options)
    with cs.Preemption(lambda: store.save(2, state(2, LARGE))) as preemption:
        store.save(1, state(1, LARGE))
        os.kill(os.getpid(), signal.SIGTERM)
        preemption.stop_if_requested()


def test_a_save_on_preemption(place):
    assert status_of(started(get_preempted, place.text, place.options)) == 143
    assert place.store().steps() == [1, 2] and same(place.store().read_latest(cs.load), state(2, LARGE))


def test_ctrl_c_aborts_an_upload_and_lets_go_of_the_folder(place):
    signals = iter([signal.SIGINT])

    def interrupting(request):
        for number in signals if is_part(request) else ():
            signal.pthread_kill(threading.main_thread().ident, number)

    place.proxy.fault = interrupting
    with pytest.raises(KeyboardInterrupt):
        place.store().save(1, state(1, 5 * LARGE))
    assert place.names() == place.unfinished_uploads() == []


def test_exit_waits_for_a_background_upload(place):
    code = """
        import sys, numpy, confser
        confser.Checkpoints(sys.argv[1], background=True).save(1, numpy.arange(3_000_000))
    """
    finished = run_python(code, place.text)
    assert (finished.returncode, finished.stderr) == (0, "")
    assert place.names() == ["step-00000001.h5"] and place.store().read_latest(cs.load)[-1] == 2_999_999


def test_a_trainer_passes_over_damage_and_resumes_exactly(place):
    def trainer():
        model = cs.Sequential([cs.Dense(1)], input=cs.FeedForward(200))
        return cs.Trainer(model, cs.TrainingConfig(cs.MSE(), cs.Adam(0.1)))

    data = np.random.default_rng(0).random((8, 200), np.float32), np.ones((8, 1), np.float32)
    first = trainer().fit(*data, epochs=2, checkpoints=place.store())
    place.damage(place.store().latest().name, *first.params.buffers.values())
    with pytest.warns(cs.ConfserWarning, match="using step-00000001.h5"):
        resumed = trainer().fit(*data, epochs=3, checkpoints=place.text)
    assert same(resumed.optimizer, trainer().fit(*data, epochs=3).optimizer)


def test_an_outage_beyond_what_a_restore_keeps_in_memory_says_what_it_has_done(place, monkeypatch):
    monkeypatch.setattr("confser.checkpoint.storage.buckets.KEPT_BYTES", 0)
    place.store().save(1, state(1, LARGE))
    place.store().save(2, state(2, LARGE))
    place.proxy.fault = lambda request: 503 if place.proxy.downloaded > LARGE else None
    place.proxy.forget()
    target = state(0, LARGE)
    with pytest.raises(cs.CheckpointError, match="only partly restored"):
        place.store().restore(target)


def test_a_file_that_is_listed_but_never_found_is_an_error(place):
    place.store().save(1, state(1))
    place.proxy.fault = lambda request: 404 if request.method == "HEAD" else None
    for call in place.store().latest, lambda: place.store().best("loss"):
        with pytest.raises(cs.CheckpointError, match="keeps listing step-00000001"):
            call()


def once(fault, is_hit):
    faults = [fault]
    return lambda request: faults.pop() if faults and is_hit(request) else None


def test_a_gateways_page_is_no_empty_folder(place):
    store = place.store()
    store.save(1, state(1))
    place.proxy.fault = lambda request: PAGE
    with pytest.raises(cs.CheckpointError, match="out of reach"):
        store.restore(state(0))
    place.proxy.fault = once(PAGE, lambda request: True)
    assert store.restore(state(0)) == 1


def test_a_gateways_page_for_any_one_listing_of_a_save_frees_no_pack_in_use(place):
    place.store(incremental=True).save(0, state(0))
    for step in range(1, 30):
        store, listings = place.store(incremental=True), itertools.count(1)
        place.proxy.fault = once(
            PAGE, lambda it, at=step, seen=listings: "list-type" in it.path and next(seen) == at
        )
        store.save(step, state(step))
        place.proxy.fault = lambda request: None
        assert all(same(cs.load(store.path(each)), state(each)) for each in (0, step))
        if next(listings) <= step:
            break
    assert 3 < step < 29


def test_a_gateway_that_does_not_find_a_pack_once_rewinds_nothing(place):
    store = place.store(incremental=True)
    for step in 1, 2:
        store.save(step, state(step))
    place.proxy.fault = once(404, lambda request: "/blocks.shards/" in request.path)
    assert store.restore(state(0)) == 2


def test_a_file_is_no_empty_folder(place):
    with pytest.raises(cs.CheckpointError, match="is a file"):
        cs.Checkpoints(place.store().save(1, state(1))).restore(state(0))


def test_a_role_needs_no_rights_but_below_its_folder(place):
    place.proxy.fault = lambda request: 403 if request.path.endswith(place.prefix[:-1]) else None
    assert place.store().restore(state(0)) is None
    place.store().save(1, state(1))
    with cs.open(place.url) as file:
        assert file["seed"] == 1


def test_a_lease_that_can_be_neither_made_nor_read_is_an_error(place, monkeypatch):
    monkeypatch.setattr("confser.checkpoint.storage.lease._LOOK_AGAIN_SECONDS", 0)
    place.proxy.fault = lambda request: 412 if request.method == "PUT" else None
    with pytest.raises(cs.CheckpointError, match="keeps refusing"):
        place.store().save(1, state(1))


def test_a_gateway_that_does_not_find_a_checkpoint_once_frees_none_of_its_packs(place):
    store = place.store(incremental=True)
    for step in 1, 2:
        store.save(step, state(step))
    place.proxy.fault = once(404, lambda request: request.path.endswith(store.path(1).name))
    place.store(incremental=True).save(3, state(3))
    assert same(cs.load(store.path(1)), state(1))
