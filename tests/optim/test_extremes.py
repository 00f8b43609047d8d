"""Norms at the ends of each dtype's range, and sums that must not depend on the layout."""

import math
from decimal import Decimal

import numpy as np
import pytest

import confser as cs

DIRECTION = np.array([3.0, -4.0, 0.0, 12.0])  # of length 13


def scales(dtype):
    """Powers of two, from the least at which DIRECTION is exact to the largest at which it is finite."""
    limits = np.finfo(dtype)
    least, most = limits.minexp - limits.nmant, limits.maxexp - 4
    return [math.ldexp(1, exponent) for exponent in (*range(least, most, (most - least) // 60), most)]


def update_by(normalization, grads):
    params = {name: np.zeros_like(g) for name, g in grads.items()}
    optimizer = cs.Optimizer(params, cs.Sgd(1.0), gradient_normalization=normalization)
    optimizer.step(grads)
    return {name: -p for name, p in optimizer.params.items()}


@pytest.mark.parametrize("engine", ["numpy", "numba"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gradient_norms_are_right_over_the_whole_range(dtype, engine, monkeypatch):
    monkeypatch.setenv("CONFSER_ENGINE", engine)
    close = {"rtol": 4 * np.finfo(dtype).eps, "atol": np.finfo(dtype).smallest_subnormal}
    for scale in scales(dtype):
        g = np.tile(DIRECTION * scale, 4).astype(dtype)
        grads, unit = {"a/w": g[:7], "a/b": g[7:]}, np.tile(DIRECTION, 4) / 26
        for normalization, expected in [
            (cs.Renormalize(), unit),
            (cs.ClipGlobalNorm(1e-3), unit * 1e-3 if scale > 1e-3 / 26 else g),
            (cs.ClipNorm(13 * scale), g / 2),
        ]:
            got = np.concatenate(list(update_by(normalization, grads).values()))
            np.testing.assert_allclose(got, expected, **close, err_msg=f"{normalization} at {scale}")


def test_one_norm_spans_dtypes_and_leaves_zeros_alone():
    grads = {"a/w": DIRECTION * 1e-300, "a/b": np.zeros(2, np.float32), "c/w": np.zeros(3)}
    update = update_by(cs.Renormalize(), grads)
    np.testing.assert_allclose(update["a/w"], DIRECTION / 13, rtol=1e-15)
    assert not update["a/b"].any()
    assert not update["c/w"].any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_constraints_are_right_over_the_whole_range(dtype):
    columns = np.outer(DIRECTION, [0.0, *scales(dtype)]).astype(dtype)
    unit = np.outer(DIRECTION / 13, columns.any(axis=0))
    for constraint, expected in [
        (cs.UnitNorm(), unit),
        (cs.MaxNorm(13.0), np.where(columns[0] > 3, 13 * unit, columns)),
    ]:
        constraint.apply(p := columns.copy())
        np.testing.assert_allclose(p, expected, rtol=4 * np.finfo(dtype).eps)


class Cubes(cs.L2):
    def score(self, p, c):
        return c * float(np.sum(abs(p) ** 3))


@pytest.mark.parametrize(
    ("penalty", "term"), [(cs.L1, abs), (cs.L2, lambda p: p**2 / 2), (Cubes, lambda p: abs(p) ** 3)]
)
def test_the_penalty_depends_on_the_values_alone(penalty, term):
    rng = np.random.default_rng(0)
    params = {f"p{i}": rng.normal(size=(31 + i, 40)).astype(np.float32) for i in range(9)}
    layouts = [params, dict(reversed(params.items())), {n: np.asfortranarray(p) for n, p in params.items()}]
    regularization = [cs.register("tests.Cubes")(Cubes)(0.5) if penalty is Cubes else penalty(0.5)]
    optimizers = [cs.Optimizer(layout, regularization=regularization) for layout in layouts]
    optimizers.append(
        cs.Optimizer(params, regularization=regularization, rules=[cs.Rule(cs.Named("p4"), updater=cs.Sgd())])
    )
    (score,) = {optimizer.penalty() for optimizer in optimizers}
    exact = sum(term(Decimal(float(value))) for p in params.values() for value in p.flat) / 2
    assert score == pytest.approx(float(exact), rel=1e-6)


@pytest.mark.parametrize("size", [3, 20_000])
def test_non_finite_grads_are_those_of_the_last_step(size):
    good, bad = np.ones(size, np.float32), np.full(size, np.inf, np.float32)
    optimizer = cs.Optimizer({"a": good, "b": good}, gradient_normalization=cs.ClipValue(1.0))
    optimizer.step({"a": good, "b": bad})
    assert optimizer.non_finite_grads() == ["b"]
    optimizer.step({"a": good}, skip=["b"])
    assert optimizer.non_finite_grads() == []
    held = optimizer.grads
    held["a"] = bad
    assert optimizer.non_finite_grads() == ["a"]
    optimizer.step()
    assert optimizer.non_finite_grads() == ["a"]
    optimizer.step({"a": good, "b": good})
    assert optimizer.non_finite_grads() == []
    held["b"] = bad
    assert optimizer.non_finite_grads() == ["b"]
    held["a"] = held["b"] = good
    optimizer.step_adjusted(lambda settings: settings, {"a": bad}, ())
    assert optimizer.non_finite_grads() == ["a"]
