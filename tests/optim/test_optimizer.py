import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import confser as cs
from tests.optim.cases import SHAPES, arrays, bits, train

MIXED = {"large": (300, 200), "small": (4, 3), "scalar": (), "empty": (0, 3)}


def update_by(**settings):
    """What one step of plain descent subtracts from `arrays(0)` for the gradient `arrays(1)`."""
    optimizer = cs.Optimizer(arrays(0), settings.pop("updater", cs.NoOp()), **settings)
    optimizer.step(arrays(1))
    return {name: p - optimizer.params[name] for name, p in arrays(0).items()}


def test_parameters_are_copied_into_one_buffer_per_dtype():
    w = np.ones((2, 2), np.float32)
    optimizer = cs.Optimizer({"enc": {"w": w, "b": np.ones(2, ">f4")}, "t": np.ones(3)}, cs.Sgd(0.5))
    optimizer.step({"enc": {"w": w, "b": [1, 1]}, "t": np.ones(3)})
    assert list(optimizer.params) == ["enc/w", "enc/b", "t"]
    assert {name: b.tolist() for name, b in optimizer.params.buffers.items()} == {
        "float32": [0.5] * 6,
        "float64": [0.5] * 3,
    }
    assert (w == 1).all()
    assert dict(optimizer.state["t"]) == {}


def test_assignment_copies_into_the_view():
    optimizer = cs.Optimizer(arrays(0))
    view = optimizer.grads["a/bias"]
    optimizer.grads["a/bias"] = [1, 2, 3]
    optimizer.state["a/bias"]["m"] = 7
    assert view.tolist() == [1, 2, 3]
    assert (optimizer.get_state()["state"].buffers["float64"] == 7).sum() == 3
    with pytest.raises(cs.DataError, match=r"shape \(5, 3\)"):
        optimizer.grads["a/weight"] = [1, 2, 3]


@pytest.mark.parametrize("order", ["C", "F"])
def test_given_gradients_act_like_stored_ones_and_neither_changes(order):
    params = {name: np.array(p, order=order) for name, p in arrays(0, MIXED, np.float32).items()}
    stored, given = (cs.Optimizer(params, gradient_normalization=cs.ClipGlobalNorm(1)) for _ in range(2))
    grads = arrays(1, MIXED, np.float32)
    for name, g in grads.items():
        stored.grads[name] = g
    stored.step()
    given.step(grads)
    assert bits(stored) == bits(given)
    for name, g in arrays(1, MIXED, np.float32).items():
        assert_array_equal(grads[name], g)
        assert_array_equal(stored.grads[name], g)
        assert not given.grads[name].any()


def test_a_gradient_may_be_one_of_the_parameters():
    params = arrays(0, {"a": 20_000, "b": 20_000})
    optimizer = cs.Optimizer(params, cs.NoOp())
    optimizer.step({"a": optimizer.params["b"], "b": optimizer.params["a"]})
    assert_array_equal(optimizer.params["b"], params["b"] - params["a"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g: g.pop("b/bias"), "'b/bias' is missing"),
        (lambda g: g.update(extra=np.ones(2)), "no parameter for the gradient 'extra'"),
        (lambda g: g.update({"b/bias": np.ones(1)}), r"'b/bias' has shape \(1,\), not \(2,\)"),
        (lambda g: g.update({"b/bias": None}), "'b/bias' is None"),
        (lambda g: g.update({"b/bias": np.ones(2, complex)}), "complex128"),
    ],
)
def test_a_bad_gradient_changes_nothing(change, message):
    optimizer = train(cs.Optimizer(arrays(0)), 2)
    before, grads = bits(optimizer), arrays(1)
    change(grads)
    with pytest.raises(cs.DataError, match=message):
        optimizer.step(grads)
    assert bits(optimizer) == before


def test_a_schedule_that_overflows_changes_nothing():
    rules = [cs.Rule(cs.Named("b/*"), updater=cs.Sgd(cs.ExponentialSchedule(1e-300, 1e200)))]
    optimizer = train(cs.Optimizer(arrays(0), rules=rules), 2)
    before = bits(optimizer)
    with pytest.raises(cs.ConfigError, match="gives inf at iteration 2"):
        train(optimizer, 3)
    assert bits(optimizer) == before


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"w": np.arange(3)}, "'w' is int64"),
        ({"a/b": np.ones(1), "a": {"b": np.ones(1)}}, "both named 'a/b'"),
        ({1: np.ones(1)}, "must be text"),
        ([np.ones(1)], "mapping"),
    ],
)
def test_bad_parameters_are_named(params, message):
    with pytest.raises(cs.DataError, match=message):
        cs.Optimizer(params)


def test_the_last_matching_rule_wins_for_each_setting():
    rules = [
        cs.Rule(cs.Role("bias"), regularization=[], updater=cs.Sgd()),
        cs.Rule(cs.InLayer("b") & ~cs.Named("*/weight") | cs.Named("a/w*"), updater=cs.Lion()),
    ]
    plan = cs.Optimizer(arrays(0), regularization=[cs.L2(1)], rules=rules).plan
    assert {name: (s.updater, len(s.regularization)) for name, s in plan.items()} == {
        "a/weight": (cs.Lion(), 1),
        "a/bias": (cs.Sgd(), 0),
        "b/weight": (cs.Adam(), 1),
        "b/bias": (cs.Lion(), 0),
    }


def test_rules_act_like_separate_optimizers():
    rules = [cs.Rule(cs.Role("bias"), updater=cs.RmsProp(), gradient_normalization=None)]
    together = cs.Optimizer(arrays(0), gradient_normalization=cs.ClipGlobalNorm(1), rules=rules)
    weights, biases = ({n: p for n, p in arrays(0).items() if n.endswith(end)} for end in ("weight", "bias"))
    apart = [
        cs.Optimizer(weights, gradient_normalization=cs.ClipGlobalNorm(1)),
        cs.Optimizer(biases, cs.RmsProp()),
    ]
    for step in range(3):
        together.step(arrays(step))
        for optimizer in apart:
            optimizer.step({name: arrays(step)[name] for name in optimizer.params})
    assert bits(together)[0] == bits(apart[0])[0] | bits(apart[1])[0]


def test_a_rule_that_matches_nothing_is_an_error():
    with pytest.raises(cs.ConfigError, match=r"encoder.*matches no parameter.*a/weight"):
        cs.Optimizer(arrays(0), rules=[cs.Rule(cs.Named("encoder/*"), updater=cs.Frozen())])


def test_a_frozen_parameter_never_moves_and_needs_no_gradient():
    optimizer = cs.Optimizer(
        arrays(0),
        regularization=[cs.WeightDecay(0.5)],
        constraints=[cs.NonNegative()],
        rules=[cs.Rule(cs.InLayer("a"), updater=cs.Frozen())],
    )
    optimizer.step({name: g for name, g in arrays(1).items() if name.startswith("b")})
    assert_array_equal(optimizer.params["a/weight"], arrays(0)["a/weight"])
    assert not optimizer.state["a/weight"]


def norm(*names):
    return np.linalg.norm(np.concatenate([arrays(1)[name].ravel() for name in names]))


@pytest.mark.parametrize(
    ("mode", "factor"),
    [
        (cs.ClipGlobalNorm(0.5), 0.5 / norm(*SHAPES)),
        (cs.ClipGlobalNorm(500), 1),
        (cs.ClipNorm(0.5), 0.5 / norm("b/weight", "b/bias")),
        (cs.ClipNorm(0.5, per="parameter"), 0.5 / norm("b/weight")),
        (cs.Renormalize(), 1 / norm("b/weight", "b/bias")),
        (cs.Renormalize("parameter"), 1 / norm("b/weight")),
    ],
)
def test_normalization_comes_before_penalties(mode, factor):
    update = update_by(gradient_normalization=mode, regularization=[cs.L2(0.1)])["b/weight"]
    assert_allclose(update, factor * arrays(1)["b/weight"] + 0.1 * arrays(0)["b/weight"], rtol=1e-12)


def test_zero_gradients_survive_renormalizing():
    optimizer = cs.Optimizer(arrays(0), cs.NoOp(), gradient_normalization=cs.Renormalize())
    optimizer.step()
    assert_array_equal(optimizer.params["a/bias"], arrays(0)["a/bias"])


@pytest.mark.parametrize("kind", [cs.L1, cs.L2, cs.WeightDecay, cs.DecoupledL1])
def test_a_penalty_descends_its_score(kind):
    def score(nudge):
        params = arrays(0)
        params["a/weight"][1, 2] += nudge
        return cs.Optimizer(params, regularization=[kind(cs.FixedSchedule(0.3))]).penalty()

    extra = update_by(updater=cs.Sgd(0.5), regularization=[kind(0.3)])["a/weight"] - arrays(1)["a/weight"] / 2
    assert extra[1, 2] == pytest.approx(0.5 * (score(1e-6) - score(-1e-6)) / 2e-6, rel=1e-7)


def test_decay_can_ignore_the_rate():
    update = update_by(updater=cs.Sgd(0), regularization=[cs.WeightDecay(0.25, scale_by_rate=False)])
    assert_allclose(update["a/bias"], arrays(0)["a/bias"] / 4)


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [
        (cs.MaxNorm(1), [[0.6, -0.3, 0], [0.8, 0.4, 0]]),
        (cs.UnitNorm(), [[0.6, -0.6, 0], [0.8, 0.8, 0]]),
        (cs.MinMaxNorm(1.5, 3, rate=0.5), [[2.4, -0.6, 0], [3.2, 0.8, 0]]),
        (cs.MaxNorm(25.25**0.5 / 2, axes=[0, -1]), [[1.5, -0.15, 0], [2, 0.2, 0]]),
        (cs.NonNegative(), [[3, 0, 0], [4, 0.4, 0]]),
    ],
)
def test_constraints(constraint, expected):
    optimizer = cs.Optimizer({"w": np.array([[3, -0.3, 0], [4, 0.4, 0]])}, cs.Sgd(), constraints=[constraint])
    optimizer.step()
    assert_allclose(optimizer.params["w"], expected)


def test_a_constraint_on_a_missing_axis_is_refused_at_once():
    with pytest.raises(cs.ConfigError, match="a/bias"):
        cs.Optimizer(arrays(0), constraints=[cs.MaxNorm(1, axes=[1])])


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_half_precision_follows_a_float32_master(half):
    pytest.importorskip("ml_dtypes")
    start = arrays(0, dtype=half)
    low = train(cs.Optimizer(start, cs.Adam(1e-5)), 50)
    full = train(cs.Optimizer({name: p.astype(np.float32) for name, p in start.items()}, cs.Adam(1e-5)), 50)
    for name in start:
        assert_array_equal(low.state[name]["master"], full.params[name], strict=True)
        assert_array_equal(low.state[name]["m"], full.state[name]["m"], strict=True)
        assert_array_equal(low.params[name], full.params[name].astype(half), strict=True)


def test_writing_to_a_half_precision_parameter_is_not_lost():
    optimizer = cs.Optimizer({"w": np.ones(2, np.float16)}, cs.Sgd(1))
    optimizer.params["w"][0] = 5
    optimizer.step({"w": np.ones(2)})
    assert optimizer.params["w"].tolist() == [4, 0]


def test_non_finite_gradients_are_named():
    optimizer = cs.Optimizer(arrays(0, dtype=np.float32))
    optimizer.grads["a/bias"] = 1e30
    assert optimizer.non_finite_grads() == []
    optimizer.grads["b/weight"][0, 0] = np.inf
    assert optimizer.non_finite_grads() == ["b/weight"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_a_copy_trains_on_by_itself(duplicate):
    original = train(cs.Optimizer(arrays(0)), 2)
    twin = train(duplicate(original), 5)
    assert original.iteration == 2
    assert bits(twin) == bits(train(original, 5))
