import math
from fractions import Fraction

import pytest

import confser as cs


def test_a_schedule_by_epoch_ignores_the_iteration():
    schedule = cs.JoinSchedule([1.0, cs.ExponentialSchedule(0.5, 0.5, by="epoch")], [2], by="epoch")
    assert [schedule(99, epoch) for epoch in range(5)] == [1, 1, 0.5, 0.25, 0.125]


def test_the_optimizers_epoch_drives_it():
    optimizer = cs.Optimizer({"w": [0.0]}, cs.Sgd(cs.PiecewiseSchedule({0: 1, 1: 10}, by="epoch")))
    optimizer.step({"w": [1]})
    optimizer.epoch = 1
    optimizer.step({"w": [1]})
    assert optimizer.params["w"].tolist() == [-11]


def test_curves_hold_their_end():
    assert cs.ExponentialSchedule(1, 0.5, steps=2)(10**9) == 0.25
    assert cs.CosineSchedule(1, 5, 0.1)(10**9) == cs.PolynomialSchedule(1, 5, 0.1)(10**9) == 0.1
    assert cs.SigmoidSchedule(1, -1, 5)(10**9) == pytest.approx(0)


def test_one_cycle_has_no_spike_when_its_triangle_is_odd():
    values = [cs.OneCycleSchedule(1, 3, steps=8, annealing=3, factor=0.5)(k) for k in range(9)]
    assert values == [1, 2, 3, 2, 1, 1, 0.5, 0.25, 1]


@pytest.mark.parametrize("exponent", [0, 1, 2, 37, 1000])
def test_power_is_close_to_the_exact_one(exponent):
    assert math.isclose(cs.power(0.999, exponent), Fraction(0.999) ** exponent, rel_tol=1e-13)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: cs.PiecewiseSchedule({5: 0.1}), "must start at 0"),
        (lambda: cs.JoinSchedule([1, 2], []), "one between each two"),
        (lambda: cs.JoinSchedule([1, 2, 3], [5, 5]), "do not rise"),
        (lambda: cs.OneCycleSchedule(1, 2, steps=4, annealing=4), "leaves none"),
        (lambda: cs.Adam(math.nan), "learning_rate"),
        (lambda: cs.Adam(beta1=1.5), "beta1: 1.5 is not below 1"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises(cs.ConfigError, match=message):
        build()
