import copy
import tracemalloc
from collections import namedtuple
from types import MappingProxyType

import numpy as np
import pytest

from confser.checkpoint import (
    ArraySink,
    Blueprint,
    Latest,
    Stateful,
    Varying,
    differences,
    load,
    restore,
    save,
)
from confser.errors import CheckpointError, CheckpointMismatchError, CorruptCheckpointError
from confser.serial import migration, register, state_migration
from tests.checkpoint.helpers import damage, flat_views, model

Pair = namedtuple("Pair", "count mean")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.h5"


def refused(path, target, error=CheckpointMismatchError):
    before = copy.deepcopy(target)
    with pytest.raises(error) as caught:
        restore(path, target)
    assert differences(target, before) == []
    return str(caught.value)


def test_arrays_and_objects_are_filled_and_plain_data_is_replaced(path):
    def state(seed):
        return {
            "model": model(seed, inner=model(seed + 1)),
            "list": [np.full(2, seed), seed],
            "pair": Pair(seed, np.full(2, seed)),
            "frozen": MappingProxyType({"n": seed, "a": np.full(2, seed)}),
            "losses": [0.5] * seed,
            "notes": dict.fromkeys(range(seed), "x"),
            "config": Latest(seed),
            "best": np.ones(3) if seed == 5 else None,
        }

    save(path, state(5))
    target = state(1)
    before = dict(target)
    array, weight = target["list"][0], target["model"].inner.params["dense0/weight"]
    restore(path, target)
    assert differences(target, state(5)) == []
    assert (
        target["model"] is before["model"] and target["list"] is before["list"] and target["list"][0] is array
    )
    assert type(target["pair"]) is Pair and target["pair"].mean is before["pair"].mean
    assert np.array_equal(weight, model(6).params["dense0/weight"])


def test_every_mismatch_is_listed_and_nothing_changes(path):
    layers = {f"layer{index}": np.ones(2) for index in range(12)}
    save(
        path,
        {"layers": layers, "a": np.ones(2), "b": np.ones(2), "c": 1, "gone": 1, "m": model(2), "step": 9},
    )
    layers = {f"layer{index}": np.zeros(2) for index in range(16)}
    target = {
        "layers": layers,
        "a": np.zeros(3),
        "b": np.zeros(2, "f4"),
        "c": np.zeros(1),
        "m": model(1, 0.5),
    }
    message = refused(path, {**target, "step": 0})
    for index in range(12, 16):
        assert f"'layers/layer{index}': missing from the checkpoint" in message
    for part in (
        "shape (3,)",
        "float32",
        "'c': the checkpoint has a value",
        "'gone': missing from the target",
    ):
        assert part in message
    assert "rate: 0.1 -> 0.5" in message


def test_damage_to_the_last_array_leaves_the_first_untouched(path):
    save(path, {"step": 5, "a": np.ones(9), "z": np.ones(9)})
    damage(path, "z")
    assert "'z'" in refused(path, {"step": 0, "a": np.zeros(9), "z": np.zeros(9)}, CorruptCheckpointError)


def test_an_object_can_refuse_before_anything_is_written(path):
    save(path, {"a": np.ones(2), "model": model(1, inner=model(2))})
    saved = load(path)
    saved["model"].inner.step = -1
    save(path, saved)
    message = refused(path, {"a": np.zeros(2), "model": model(3, inner=model(4))})
    assert "'model/inner': the step is negative" in message


def test_a_generator_of_another_algorithm_is_refused(path):
    save(path, {"a": np.ones(2), "rng": np.random.default_rng(0)})
    assert "PCG64" in refused(path, {"a": np.zeros(2), "rng": np.random.Generator(np.random.Philox(0))})


def test_what_cannot_change_in_place_is_refused(path):
    save(path, (np.ones(2), 5))
    assert "inside a dict" in refused(path, (np.zeros(2), 0), CheckpointError)
    with pytest.raises(CheckpointMismatchError, match="read-only"):
        restore(path, [np.broadcast_to(0.0, 2), 0])


@pytest.mark.parametrize("order", "CF")
def test_flat_views_are_matched_by_name(path, order):
    saved = flat_views({"a": (2, 3), "b": (3, 2)}, 1, slots=("m", "v"))
    save(path, saved)
    target = flat_views({"b": (3, 2), "a": (2, 3)}, 2, slots=("v", "m"), order=order)
    restore(path, target)
    assert all(np.array_equal(target[name][slot], saved[name][slot]) for name in "ab" for slot in "mv")
    assert "'c': missing" in refused(path, flat_views({"a": (2, 3), "c": (3, 2)}, slots=("m", "v")))


def test_equal_tables_make_no_views(path):
    shapes = {"a": (2,), "b": (3,)}
    saved, target = flat_views(shapes, 1), flat_views(shapes, 2)
    save(path, saved)
    restore(path, target)
    assert all("_entries" not in vars(views) for views in (saved, target, load(path)))
    assert np.array_equal(target.buffers["float32"], saved.buffers["float32"])


def test_targets_that_share_memory_need_saved_values_that_agree(path):
    def tied():
        array = np.zeros((2, 3))
        return {"whole": array, "again": array, "column": array[:, 1]}

    values = np.arange(6.0).reshape(2, 3)
    for again, column in ((values, values[:, 1]), (values.copy(), values[:, 1].copy())):
        save(path, {"whole": values, "again": again, "column": column})
        restore(path, target := tied())
        assert np.array_equal(target["whole"], values)
    save(path, {"whole": values, "again": values, "column": values[:, 2]})
    assert "'column' shares memory with 'whole'" in refused(path, tied())


def test_only_restores_a_part(path):
    save(path, {"model": model(5), "other": np.ones(2)})
    target = {"model": model(1), "new": np.zeros(1)}
    restore(path, target, only="model/params/*/bias")
    assert [each.path for each in differences(target["model"], model(1))] == ["params/dense0/bias"]
    assert isinstance(target["model"].history, np.ndarray)


@pytest.mark.parametrize("order", "CF")
def test_saving_and_restoring_need_little_memory(path, order):
    source, target = np.ones((3000, 8000))[:, ::2], np.zeros((3000, 4000), order=order)
    tracemalloc.start()
    try:
        save(path, [source])
        restore(path, [target])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert target.all() and peak < 32e6 < target.nbytes


class Counter(Stateful):
    def __init__(self, config, state):
        self.config, self.state = config, state

    def blueprint(self):
        return self.config

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


def test_state_migrations_run_on_load_and_restore(path):
    def declare(version):
        @register("tests.checkpoint.Counter", version=version)
        class CounterConfig(Blueprint):
            if version == 1:
                n: int
            else:
                size: int

                @migration(from_version=1)
                def _rename(old):
                    return {"size": old["n"]}

                @state_migration(from_version=1)
                def _total_to_mean(state):
                    return {"mean": state["total"] / state["count"], "count": state["count"]}

            def build(self, state):
                return Counter(self, state)

        return CounterConfig(2)

    save(path, {"counter": Counter(declare(1), {"total": np.array([4.0, 8.0]), "count": 4})})
    config = declare(2)
    steps = []
    expected = {"counter": Counter(config, {"mean": np.array([1.0, 2.0]), "count": 4})}
    assert differences(load(path, steps=steps), expected) == []
    mean = np.zeros(2)
    target = {"counter": Counter(config, {"mean": mean, "count": 0})}
    with pytest.raises(CheckpointMismatchError, match="only be restored whole"):
        restore(path, target, only="counter/count")
    restore(path, target, steps=steps)
    assert differences(target, expected) == [] and mean.tolist() == [1, 2]
    assert [(step.from_version, step.changes_state) for step in steps] == [(1, True)] * 2


def test_a_tree_in_memory_restores_by_the_same_rules_and_is_copied():
    source = {
        "model": model(5, inner=model(6)),
        "best": np.ones(3),
        "rng": np.random.default_rng(1),
        "n": [1],
    }
    target = {"model": model(1, inner=model(2)), "best": None, "rng": np.random.default_rng(2), "n": []}
    restore(source, target)
    assert differences(target, source) == []
    assert not np.shares_memory(target["best"], source["best"]) and target["n"] is not source["n"]
    assert not np.shares_memory(target["model"].history, source["model"].history)
    assert "rate: 0.1 -> 0.5" in refused(source, {**target, "model": model(1, 0.5, model(2))})
    restore({"best": np.zeros(3), "other": 1}, target, only="best")
    assert not target["best"].any()


@pytest.mark.parametrize("size", [3, 1_500_000])
def test_a_source_in_memory_may_overlap_its_target(size):
    a, b = np.zeros(size), np.arange(float(size))
    restore({"a": b[::-1], "b": a}, {"a": a, "b": b})
    assert np.array_equal(a, np.arange(size)[::-1]) and not b.any()


class Remote(ArraySink):
    """Stands for an array on a device."""

    def __init__(self, values):
        self.values, self.largest = values, 0
        self.dtype, self.shape, self.nbytes, self.device = values.dtype, values.shape, values.nbytes, "gpu:1"

    def read(self, box):
        self.largest = max(self.largest, box.size)
        return np.array(self.values[box.slices])

    def write(self, box, values):
        self.largest = max(self.largest, box.size)
        self.values[box.slices] = values


def test_any_source_and_sink_pass_a_box_at_a_time(path):
    values = np.random.default_rng(0).random((3, 1100, 1001))
    source, sink = Remote(values), Remote(np.zeros_like(values))
    save(path, {"a": source, "tied": source})
    restore(path, {"a": sink, "tied": sink})
    assert np.array_equal(sink.values, values) and np.array_equal(load(path)["tied"], values)
    assert path.stat().st_size < 1.1 * values.nbytes
    assert max(source.largest, sink.largest) < values.size / 8


def test_an_edit_may_join_large_arrays_that_lie_in_the_target():
    half = 3 << 20
    both = np.arange(2 * half, dtype=np.float32)
    swapped = np.roll(both, half)
    source = {"model": {"q": both[:half], "k": both[half:]}}
    restore(source, {"model": {"kq": both}}, edit={"model": lambda weights: weights.join(["k", "q"], "kq")})
    assert np.array_equal(both, swapped)


def test_only_finds_what_the_checkpoint_lacks_within_a_varying_part():
    target = {"a": {"x": np.zeros(1)}, "b": Varying({"x": np.zeros(1)})}
    with pytest.raises(CheckpointMismatchError, match="'b/x': missing from the checkpoint"):
        restore({"a": {"x": np.ones(1)}}, target, only="*/x")


@pytest.mark.parametrize("text", [np.bytes_(b"a\0"), np.str_("a\0\0"), np.bytes_(b""), np.str_("")])
def test_a_numpy_text_keeps_the_zeros_at_its_end(path, text):
    save(path, {"text": text})
    restore(path, target := {"text": None})
    assert (type(target["text"]), len(target["text"]), target["text"]) == (type(text), len(text), text)


def test_ones_that_an_edit_adds_to_a_weight_of_ones_start_with_no_state():
    State = namedtuple("ScaleByAdamState", "count mu")

    def run(size, mean):
        return {"params": {"gain": np.ones(size)}, "opt": State(np.array(1), {"gain": np.full(size, mean)})}

    def grow(weights):
        weights.rearrange("gain", lambda gain: np.append(gain, 1))

    restore(run(2, 0.5), target := run(3, 9.0), edit={"params": grow})
    assert target["opt"].mu["gain"].tolist() == [0.5, 0.5, 0]
