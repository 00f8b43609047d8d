import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import confser as cs
from confser.optim import engine
from confser.optim.engine import compiled, norms
from tests.optim.cases import OPERATIONS, UPDATERS, TextbookAdam, arrays, bits, chained, train

# Large enough for several pieces and threads, and odd enough to leave tails.
LARGE = {"a/weight": (1201, 1013), "a/bias": (1013,), "b/weight": (7, 3)}
EVERYTHING = {
    "regularization": [cs.L1(1e-3), cs.L2(1e-3), cs.WeightDecay(0.1), cs.DecoupledL1(0.1)],
    "gradient_normalization": cs.ClipGlobalNorm(1.0),
}


@pytest.fixture
def numba():
    return pytest.importorskip("numba")


def run_large(updater, dtype=np.float32, **settings):
    params = arrays(0, LARGE, dtype)
    optimizer = cs.Optimizer(params, updater, **settings)
    for name in LARGE:
        optimizer.grads[name] = params[name][::-1]
    optimizer.step()
    optimizer.step(params)
    return bits(optimizer)


def assert_engines_agree(monkeypatch, *arguments, **settings):
    results = []
    for name, threads in [("numpy", 1), ("numpy", 3), ("numba", 1), ("numba", 2)]:
        monkeypatch.setenv("CONFSER_ENGINE", name)
        monkeypatch.setenv("CONFSER_THREADS", str(threads))
        results.append(run_large(*arguments, **settings))
    assert all(result == results[0] for result in results)


@pytest.fixture
def only_compiled(numba, monkeypatch):
    """Fails a test in which numba was asked for but numpy did the work."""
    choose = compiled.Upgradable.choose

    def checked(self, size):
        kernel = choose(self, size)
        assert (kernel is self.plain) == (os.environ["CONFSER_ENGINE"] == "numpy")
        return kernel

    monkeypatch.setattr(compiled.Upgradable, "choose", checked)


@pytest.mark.parametrize("updater", [*UPDATERS.values(), TextbookAdam()], ids=[*UPDATERS, "textbook"])
def test_engines_and_threads_give_the_same_bits(only_compiled, monkeypatch, updater):
    assert_engines_agree(monkeypatch, updater, **EVERYTHING)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("mode", [cs.ClipValue(0.3), cs.ClipNorm(2.0), cs.Renormalize("parameter")], ids=str)
def test_normalizations_give_the_same_bits(only_compiled, monkeypatch, mode, dtype):
    assert_engines_agree(monkeypatch, cs.Adam(), dtype, gradient_normalization=mode)


def test_a_rule_gives_the_bits_of_plain_numpy():
    updater, (g, m, v) = TextbookAdam(), abs(arrays(0, {"x": (3, 1000)}, np.float32)["x"])
    update, new_m, new_v = updater.rule(g, m, v, learning_rate=0.01, t=5)
    state = np.concatenate([m, v])
    updater.instantiate(state, initialize=False).apply(g, 4, 0)
    assert (g.tobytes(), state.tobytes()) == (update.tobytes(), new_m.tobytes() + new_v.tobytes())


@given(
    st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 99), st.integers(0, 99)), max_size=12),
    st.lists(st.integers(0, 99), min_size=1, max_size=4),
)
def test_any_function_runs_in_place_as_it_would_on_copies(steps, picks):
    function = chained(steps, picks)
    inputs = arrays(0, {"x": (4, 50)})["x"]
    expected = [*function(*inputs.copy()), *inputs.copy()[len(picks) :]]
    program, constants = engine.record(function, 4, inputs.dtype)
    program.plain(*inputs, constants)
    np.testing.assert_array_equal(inputs, expected)


@pytest.mark.parametrize("updater", UPDATERS.values(), ids=UPDATERS)
def test_a_built_in_rule_is_recorded_once_and_gives_the_bits_of_a_recording_at_each_step(
    updater, monkeypatch
):
    settings = {**EVERYTHING, "regularization": [cs.L2(1e-3), cs.WeightDecay(cs.CosineSchedule(0.1, 9))]}
    record, recordings = engine.record, []
    monkeypatch.setattr(engine, "record", lambda *arguments: recordings.append(1) or record(*arguments))
    once = bits(train(cs.Optimizer(arrays(0), updater, **settings), 5))
    assert len(recordings) <= 1
    monkeypatch.setattr("confser.optim.updater._is_built_in", lambda config: False)
    assert bits(train(cs.Optimizer(arrays(0), updater, **settings), 5)) == once


def test_a_subclass_of_a_built_in_updater_may_branch_on_its_counters():
    @cs.register("tests.optim.EveryOther")
    class EveryOther(cs.Sgd):
        def rule(self, g, *, learning_rate, t):
            return learning_rate * g if t % 2 else 0.0

    optimizer = cs.Optimizer({"w": np.zeros(1)}, EveryOther(1.0))
    for _ in range(5):
        optimizer.step({"w": np.ones(1)})
    assert optimizer.params["w"] == -3


def test_a_subclass_may_branch_on_the_counters_in_run_rule():
    @cs.register("tests.optim.LateStart")
    class LateStart(cs.Sgd):
        def run_rule(self, g, state, iteration, epoch, t):
            return super().run_rule(g * (iteration >= 2), state, iteration, epoch, t)

    optimizer = cs.Optimizer({"w": np.zeros(1)}, LateStart(1.0))
    for _ in range(5):
        optimizer.step({"w": np.ones(1)})
    assert optimizer.params["w"] == -3


def test_a_kernel_that_differs_from_numpy_is_not_used(numba, monkeypatch):
    monkeypatch.setenv("CONFSER_ENGINE", "numba")
    monkeypatch.setitem(compiled._EXPRESSIONS, np.reciprocal, "1.0000001 / {0}")
    program, _ = engine.record(lambda a: [np.reciprocal(a)], 1, np.dtype(np.float32))
    assert program.choose(1) is program.plain


def test_a_rule_that_rounds_by_platform_stays_on_numpy(numba, monkeypatch):
    monkeypatch.setenv("CONFSER_ENGINE", "numba")
    program, _ = engine.record(lambda a: [np.exp(a)], 1, np.dtype(np.float32))
    assert program.choose(1) is program.plain


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda g: g / np.linalg.norm(g), "np.norm"),
        (lambda g: g - g.mean(), r"\.mean"),
        (lambda g: max(g, 0), "`max` on an array"),
        (lambda g: cs.FixedSchedule(1) * g, "keyword-only"),
    ],
)
def test_a_rule_that_is_not_elementwise_is_refused(function, message):
    with pytest.raises(cs.ConfigError, match=message):
        engine.record(lambda g: [function(g)], 1, np.dtype(np.float32))


@pytest.mark.parametrize(("name", "value"), [("CONFSER_ENGINE", "cuda"), ("CONFSER_THREADS", "0")])
def test_a_wrong_environment_variable_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(cs.ConfigError, match=name):
        run_large(cs.Sgd())


@pytest.mark.parametrize("size", [0, 1, 255, 257, 1025, 200_001])
@pytest.mark.parametrize("scale", [1.0, 1e25])
def test_sums_are_right_even_where_float32_squares_overflow(size, scale):
    values = arrays(0, {"x": size}, np.float32)["x"] * np.float32(scale)
    wide = values.astype(np.float64)
    assert norms.sum_of_squares(values) == pytest.approx(wide @ wide, rel=1e-6)
    assert norms.sum_of_magnitudes(values) == pytest.approx(abs(wide).sum(), rel=1e-6)


def test_several_threads_step_their_own_optimizers():
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: run_large(cs.Adam(), **EVERYTHING), range(4)))
    assert results == [run_large(cs.Adam(), **EVERYTHING)] * 4


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_steps_after_its_parent_used_threads():
    expected = run_large(cs.Adam())
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(run_large, [cs.Adam()]).get(60) == expected


@pytest.mark.parametrize(
    "preamble",
    [
        "import sys; sys.modules['numba'] = None",
        # What numba finds when no folder can be written to; permissions alone would not stop root.
        "import os, numba.core.caching as c; os.environ['CONFSER_ENGINE'] = 'numba'\n"
        "c.CacheImpl._locator_classes = []",
    ],
    ids=["without-numba", "read-only-install"],
)
def test_the_engine_needs_neither_numba_nor_its_cache(numba, preamble):
    script = f"""{preamble}
import confser as cs
from confser.optim.engine import compiled
from tests.optim.cases import *
compiled._WORTH_COMPILING = 0
print(bits(train(cs.Optimizer(arrays(0), cs.Adam()), 3)))"""
    printed = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert printed.strip() == str(bits(train(cs.Optimizer(arrays(0), cs.Adam()), 3)))
