"""Special functions on arrays that numpy lacks. They keep the dtype and never overflow."""

import math
from functools import cache

import numpy as np

from confser.optim.engine import Elementwise, Formula
from confser.preprocessors.workspace import Array

# Beyond this the normal distribution function is as good as 0 or 1. Its cube still fits float16.
NORMAL_LIMIT = 36.0


@Formula
def sigmoid(z: Elementwise) -> Elementwise:
    # An overflow to infinity gives 0, the right answer. The tanh form would lose all small values.
    return 1 / (np.exp(-z) + 1)


def softplus(z: Array) -> Array:
    return np.maximum(z, 0) + np.log1p(np.exp(-np.abs(z)))


@cache
def _tail_polynomial(degree: int) -> list[float]:
    """Coefficients, highest first, of `Φ(−x)·exp(x²/2)` in `u = (3 − x)/(3 + x)`, where it is smooth."""

    def scaled_tail(u: Array) -> Array:
        distances = 3 * (1 - u) / (1 + u)
        return np.array([math.erfc(x / math.sqrt(2)) / 2 * math.exp(x * x / 2) for x in distances])

    domain = [(3 - NORMAL_LIMIT) / (3 + NORMAL_LIMIT), 1]
    series = np.polynomial.Chebyshev.interpolate(scaled_tail, degree, domain)
    return [float(c) for c in series.convert(kind=np.polynomial.Polynomial).coef[::-1]]


def normal_cdf(z: Array) -> Array:
    """Φ(z), for `|z|` up to NORMAL_LIMIT."""
    # numpy has no erf, and math.erf would run once per entry in Python.
    distance = np.abs(z)
    u = (3 - distance) / (3 + distance)
    tail = np.zeros_like(z)
    for coefficient in _tail_polynomial(20 if z.itemsize > 4 else 10):
        tail *= u
        tail += coefficient
    tail *= np.exp(-0.5 * z * z)
    return np.where(z > 0, 1 - tail, tail)
