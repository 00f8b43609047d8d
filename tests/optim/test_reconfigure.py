import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import confser as cs
from tests.optim.cases import SHAPES, arrays, bits, train


def test_a_new_schedule_keeps_moments_step_and_views():
    optimizer = train(cs.Optimizer(arrays(0), cs.Adam(0.1)), 4)
    weight, gradient = optimizer.params["a/weight"], optimizer.grads["a/weight"]
    report = optimizer.reconfigure(cs.AdamW(cs.PiecewiseSchedule({0: 5, 4: 0.01}), weight_decay=0))
    straight = cs.Optimizer(arrays(0), cs.Adam(cs.PiecewiseSchedule({0: 0.1, 4: 0.01})))
    assert bits(train(optimizer, 8)) == bits(train(straight, 8))
    assert (report.kept, report.reset, report.dropped) == (dict.fromkeys(SHAPES, ("m", "v")), {}, {})
    assert optimizer.params["a/weight"] is weight
    assert optimizer.grads["a/weight"] is gradient


def test_another_updater_keeps_the_step_and_says_what_it_reset():
    optimizer = train(cs.Optimizer(arrays(0)), 4)
    with pytest.warns(cs.ConfserWarning, match=r"a/weight \(m, v\)"):
        report = optimizer.reconfigure(cs.Nesterovs())
    assert optimizer.iteration == 4
    assert report.reset == dict.fromkeys(SHAPES, ("velocity",))
    assert str(report).startswith("kept: nothing\nreset: 'a/weight (velocity)'")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (cs.AdaGrad(), cs.RmsProp()),
        (cs.Adam(), cs.AdaMax()),
        (cs.Nesterovs(), cs.Nesterovs(rate_in_velocity=True)),
    ],
)
def test_a_slot_of_the_same_name_but_another_meaning_is_reset(old, new):
    optimizer = train(cs.Optimizer(arrays(0), old), 2)
    with pytest.warns(cs.ConfserWarning):
        assert optimizer.reconfigure(new).kept == {}
    assert not any(slot.any() for slot in optimizer.state["a/bias"].values())


def test_state_follows_names_as_parameters_come_and_go():
    optimizer = train(cs.Optimizer(arrays(0), cs.Adam(0.1), roles={"a/bias": "offset"}), 300)
    before = {name: dict(slots) for name, slots in optimizer.state.items()}
    rename = {"a/bias": "b/bias", "b/bias": "a/bias"}
    report = optimizer.reconfigure(add={"c": np.zeros(2)}, drop=["a/weight"], rename=rename)
    assert (report.reset, report.dropped) == ({"c": ("m", "v")}, {"a/weight": ("m", "v")})
    assert_array_equal(optimizer.state["b/bias"]["v"], before["a/bias"]["v"])
    assert optimizer.config.roles == {"b/bias": "offset"}
    # A first step of Adam has the size of the rate, however late it comes.
    assert_allclose(abs(train(optimizer, 301).params["c"]), 0.1, rtol=1e-6)


def test_casting_takes_the_state_along_and_loses_nothing_through_half():
    optimizer = train(cs.Optimizer(arrays(0, dtype=np.float32)), 3)
    before = bits(optimizer)
    for dtype, of_state in [("float64", "float64"), ("float16", "float32"), ("float32", "float32")]:
        optimizer.reconfigure(dtype=dtype)
        assert (optimizer.params["a/bias"].dtype, optimizer.state["a/bias"]["m"].dtype) == (dtype, of_state)
    assert bits(optimizer) == before


@pytest.mark.parametrize(
    "change",
    [
        {"drop": ["nobody"]},
        {"rename": {"a/bias": "b/bias"}},
        {"add": {"a/bias": np.ones(1)}},
        {"dtype": "int32"},
        {"dtype": {"nobody": "float32"}},
        {"add": {"huge": np.array([1e9])}, "dtype": "float16"},
        {"rules": [cs.Rule(cs.Named("nobody"))]},
        {"learning_rate": 0.1},
    ],
    ids=str,
)
def test_a_refused_change_leaves_the_optimizer_as_it_was(change):
    optimizer = train(cs.Optimizer(arrays(0)), 2)
    with pytest.raises(cs.ConfserError):
        optimizer.reconfigure(**change)
    assert bits(train(optimizer, 4)) == bits(train(cs.Optimizer(arrays(0)), 4))
