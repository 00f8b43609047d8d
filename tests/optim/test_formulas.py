import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from confser.optim.engine import Formula, formulas, tracing
from confser.optim.engine.stages import stages_of
from tests.optim.cases import OPERATIONS, arrays, chained


@pytest.fixture(params=["numpy", "numba"])
def engine(request, monkeypatch):
    if request.param == "numba":
        pytest.importorskip("numba")
    monkeypatch.setenv("CONFSER_ENGINE", request.param)


def normal(*shape, seed=0):
    return arrays(seed, {"x": shape}, np.float32)["x"]


def scaled_and_clipped(x, factor):
    return np.maximum(np.maximum(x * factor, x), 0) / 3


LAYOUTS = {
    "contiguous": lambda: (normal(30, 700), normal(30, 700, seed=1)),
    "per row, in rows longer than a piece": lambda: (normal(2, 140_001), normal(2, 1, seed=1)),
    "transposed": lambda: (normal(9, 50, 41).transpose(2, 0, 1), normal(9, 1, seed=1)),
    "with gaps and reversed": lambda: (normal(60, 1403)[::-2, 1::2], normal(701, seed=1)),
    "small": lambda: (normal(3, 5), normal(5, seed=1)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_formula_gives_the_bits_of_plain_numpy_in_any_layout(engine, layout):
    x, factor = LAYOUTS[layout]()
    x[..., ::3], x[..., ::5] = -0.0, 0.0
    formula, expected = Formula(scaled_and_clipped), scaled_and_clipped(x, factor).tobytes()
    assert formula(x, factor).tobytes() == expected
    if layout == "contiguous":
        assert formula(x, factor, out=x).tobytes() == expected


def test_a_formula_converts_an_input_of_another_dtype_rather_than_read_its_bytes(engine):
    x, factor = normal(30, 700), np.full((30, 700), 2, np.int16)
    assert np.array_equal(Formula(scaled_and_clipped)(x, factor), scaled_and_clipped(x, factor))


def test_a_formula_refuses_arrays_that_do_not_fit(engine):
    formula, x, read_only = Formula(scaled_and_clipped), normal(30, 700), normal(30, 700)
    read_only.flags.writeable = False
    for factor, out in [(normal(30, 699), None), (x, read_only), (x, normal(29, 700))]:
        with pytest.raises(ValueError, match=r"broadcast|writable"):
            formula(x, factor, out=out)


def test_steps_take_up_what_earlier_ones_gave(engine):
    def step(state, total, x):
        state = np.tanh(state * 0.5 + x)
        return state, total + state * x

    x, states, total = normal(40, 3, 11), np.zeros((41, 3, 11), "f4"), np.zeros((1, 3, 11), "f4")
    run, expected = Formula(step).by_step(states[:-1], total, x, out=(states[1:], total)), (0, 0)
    for t in range(40):
        run(t)
        expected = step(*expected, x[t])
    assert (states[-1].tobytes(), total.tobytes()) == (expected[0].tobytes(), expected[1].tobytes())


@given(
    st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 99), st.integers(0, 99)), max_size=12),
    st.lists(st.integers(0, 99), min_size=1, max_size=4),
)
def test_stages_run_in_turn_give_what_the_whole_function_does(steps, picks):
    function, inputs = chained(steps, picks), arrays(0, {"x": (4, 50)})["x"]
    expected = [*function(*inputs.copy()), *inputs.copy()[len(picks) :]]
    stages, extra = stages_of(tracing.trace(function, 4))
    values = [*inputs, *np.full((extra, 50), np.nan)]
    for stage in stages:
        formulas._Program(stage.recorded, inputs.dtype).run([values[place] for place in stage.places])
    np.testing.assert_array_equal(inputs, expected)
