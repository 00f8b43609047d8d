"""The built-in updaters. Each returns the update u, which is subtracted from the parameter.

Defaults and arithmetic agree with `torch.optim` or, for AdaBelief and Lion, with optax.
"""

from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY
from decimal import Context, Decimal
from functools import cached_property
from typing import Literal

import numpy as np

from confser.optim.engine import Elementwise
from confser.optim.engine.numbers import each_step
from confser.optim.regularization import Regularization, WeightDecay
from confser.optim.scalars import Decay, NotNegative, power, square_root
from confser.optim.schedules import Schedule
from confser.optim.updater import Updater
from confser.serial import register

Results = tuple[Elementwise, ...]


def _average(average: Elementwise, value: Elementwise, decay: float) -> Elementwise:
    return decay * average + (1 - decay) * value


@register("confser.NoOp")
class NoOp(Updater):
    """u = g: plain descent at rate 1. To hold a parameter still, use `Frozen`."""

    def rule(self, g: Elementwise) -> Elementwise:
        return g


@register("confser.Frozen")
class Frozen(Updater):
    """u = 0. An optimizer also leaves out the parameter's penalties, constraints and part in any norm."""

    def rule(self, g: Elementwise) -> Elementwise:
        return 0.0


class _Momentum(Updater):
    learning_rate: NotNegative | Schedule = 1e-3
    momentum: Decay | Schedule = 0.0
    _: KW_ONLY
    rate_in_velocity: bool = False

    def state_family(self) -> Hashable:
        return _Momentum, self.rate_in_velocity


@register("confser.Sgd")
class Sgd(_Momentum):
    """u = lr · g or, with classical momentum, velocity ← μ · velocity + g; u = lr · velocity.

    With `rate_in_velocity`: velocity ← μ · velocity − lr · g; u = −velocity. The two differ once lr changes.
    """

    def initial_state(self) -> dict[str, float]:
        return {} if self.momentum == 0 else {"velocity": 0.0}

    def rule(
        self, g: Elementwise, velocity: Elementwise = None, *, learning_rate: float, momentum: float
    ) -> Results:
        if velocity is None:
            return (learning_rate * g,)
        if self.rate_in_velocity:
            velocity = momentum * velocity - learning_rate * g
            return -velocity, velocity
        velocity = momentum * velocity + g
        return learning_rate * velocity, velocity


@register("confser.Nesterovs")
class Nesterovs(_Momentum):
    """velocity ← μ · velocity + g; u = lr · (g + μ · velocity).

    With `rate_in_velocity`: velocity ← μ · velocity − lr · g; u = lr · g − μ · velocity.
    """

    momentum: Decay | Schedule = 0.9

    def rule(
        self, g: Elementwise, velocity: Elementwise, *, learning_rate: float, momentum: float
    ) -> Results:
        if self.rate_in_velocity:
            step = learning_rate * g
            velocity = momentum * velocity - step
            return step - momentum * velocity, velocity
        velocity = momentum * velocity + g
        return learning_rate * (g + momentum * velocity), velocity


@register("confser.AdaGrad")
class AdaGrad(Updater):
    """v ← v + g²; u = lr · g / (√v + ε). v starts at `initial_v`."""

    learning_rate: NotNegative | Schedule = 1e-2
    epsilon: NotNegative = 1e-10
    _: KW_ONLY
    initial_v: NotNegative = 0.0

    def initial_state(self) -> dict[str, float]:
        return {"v": self.initial_v}

    def rule(self, g: Elementwise, v: Elementwise, *, learning_rate: float) -> Results:
        v = v + g * g
        return learning_rate * g / (np.sqrt(v) + self.epsilon), v


@register("confser.RmsProp")
class RmsProp(Updater):
    """v ← ρ · v + (1 − ρ) · g²; u = lr · g / (√v + ε). v starts at `initial_v`.

    If `centered`, v − m² stands under the root, where m averages g likewise. With `momentum`, the quotient
    passes through a velocity as in `Sgd`.
    """

    learning_rate: NotNegative | Schedule = 1e-2
    rho: Decay = 0.99
    epsilon: NotNegative = 1e-8
    _: KW_ONLY
    momentum: Decay | Schedule = 0.0
    centered: bool = False
    initial_v: NotNegative = 0.0

    def initial_state(self) -> dict[str, float]:
        state = {"v": self.initial_v}
        if self.centered:
            state["m"] = 0.0
        if self.momentum != 0:
            state["velocity"] = 0.0
        return state

    def rule(
        self,
        g: Elementwise,
        v: Elementwise,
        m: Elementwise = None,
        velocity: Elementwise = None,
        *,
        learning_rate: float,
        momentum: float,
    ) -> Results:
        variance = v = _average(v, g * g, self.rho)
        if m is not None:
            m = _average(m, g, self.rho)
            # Rounding takes the difference below zero when the gradient is steady.
            variance = np.maximum(v - m * m, 0)
        direction = g / (np.sqrt(variance) + self.epsilon)
        if velocity is not None:
            direction = velocity = momentum * velocity + direction
        return learning_rate * direction, *(slot for slot in (v, m, velocity) if slot is not None)


@register("confser.AdaDelta")
class AdaDelta(Updater):
    """v ← ρ · v + (1 − ρ) · g²; d = g · √(delta + ε) / √(v + ε); u = lr · d.

    Then delta ← ρ · delta + (1 − ρ) · d².
    """

    learning_rate: NotNegative | Schedule = 1.0
    rho: Decay = 0.9
    epsilon: NotNegative = 1e-6

    def rule(self, g: Elementwise, v: Elementwise, delta: Elementwise, *, learning_rate: float) -> Results:
        v = _average(v, g * g, self.rho)
        d = g * np.sqrt((delta + self.epsilon) / (v + self.epsilon))
        return learning_rate * d, v, _average(delta, d * d, self.rho)


class _Moments(Updater):
    learning_rate: NotNegative | Schedule = 1e-3
    beta1: Decay | Schedule = 0.9
    beta2: Decay = 0.999
    epsilon: NotNegative = 1e-8

    def state_family(self) -> Hashable:
        # The mean m is of no use without the scale that it is divided by.
        return _Moments, self.slots[:2]


class _AdamLike(_Moments):
    _: KW_ONLY
    epsilon_before_correction: bool = False

    def _corrected(self, m: Elementwise, v: Elementwise, rate: float, beta1: float, t: int) -> Elementwise:
        # Both corrections are folded into numbers, which leaves one root and one division for each value.
        root = square_root(1 - power(self.beta2, t))
        epsilon = self.epsilon if self.epsilon_before_correction else self.epsilon * root
        return rate * root / (1 - power(beta1, t)) * m / (np.sqrt(v) + epsilon)


class _Adam(_AdamLike):
    def rule(
        self, g: Elementwise, m: Elementwise, v: Elementwise, *, learning_rate: float, beta1: float, t: int
    ) -> Results:
        m = _average(m, g, beta1)
        v = _average(v, g * g, self.beta2)
        return self._corrected(m, v, learning_rate, beta1, t), m, v


@register("confser.Adam")
class Adam(_Adam):
    """m ← β1 · m + (1 − β1) · g; v ← β2 · v + (1 − β2) · g²; u = lr · m̂ / (√v̂ + ε).

    Here m̂ = m / (1 − β1^t) and v̂ = v / (1 − β2^t). With `epsilon_before_correction`, ε is added to √v
    rather than to √v̂: u = lr · √(1 − β2^t) · m̂ / (√v + ε).
    """


@register("confser.AdamW")
class AdamW(_Adam):
    """Adam's u, plus lr · weight_decay · p."""

    weight_decay: NotNegative | Schedule = 1e-2

    def own_regularization(self) -> Sequence[Regularization]:
        return (WeightDecay(self.weight_decay),) if self.weight_decay != 0 else ()


@register("confser.AMSGrad")
class AMSGrad(_AdamLike):
    """Adam with v_max ← max(v_max, v) in the place of v."""

    def rule(
        self,
        g: Elementwise,
        m: Elementwise,
        v: Elementwise,
        v_max: Elementwise,
        *,
        learning_rate: float,
        beta1: float,
        t: int,
    ) -> Results:
        m = _average(m, g, beta1)
        v = _average(v, g * g, self.beta2)
        v_max = np.maximum(v_max, v)
        return self._corrected(m, v_max, learning_rate, beta1, t), m, v, v_max


@register("confser.AdaBelief")
class AdaBelief(_AdamLike):
    """Adam with s ← β2 · s + (1 − β2) · (g − m)² + ε, for the new m, in the place of v."""

    epsilon: NotNegative = 1e-16

    def rule(
        self, g: Elementwise, m: Elementwise, s: Elementwise, *, learning_rate: float, beta1: float, t: int
    ) -> Results:
        m = _average(m, g, beta1)
        s = _average(s, np.square(g - m), self.beta2) + self.epsilon
        return self._corrected(m, s, learning_rate, beta1, t), m, s


@register("confser.AdaMax")
class AdaMax(_Moments):
    """m as in Adam; peak ← max(β2 · peak, |g| + ε); u = lr · m̂ / peak."""

    learning_rate: NotNegative | Schedule = 2e-3

    def rule(
        self, g: Elementwise, m: Elementwise, peak: Elementwise, *, learning_rate: float, beta1: float, t: int
    ) -> Results:
        m = _average(m, g, beta1)
        peak = np.maximum(self.beta2 * peak, abs(g) + self.epsilon)
        return learning_rate / (1 - power(beta1, t)) * m / peak, m, peak


@register("confser.Nadam")
class Nadam(_Moments):
    """m and v as in Adam, and μ(t) = β1 · (1 − 0.96^(t · momentum_decay) / 2), with Π(t) = μ(1) ··· μ(t):

        u = lr · (μ(t + 1) · m / (1 − Π(t + 1)) + (1 − μ(t)) · g / (1 − Π(t))) / (√v̂ + ε)

    The "uncorrected" variant has a constant momentum, and v in the place of v̂:

        u = lr · (β1 · m + (1 − β1) · g) / (1 − β1^t) / (√v + ε)
    """

    learning_rate: NotNegative | Schedule = 2e-3
    beta1: Decay = 0.9
    _: KW_ONLY
    momentum_decay: NotNegative = 4e-3
    variant: Literal["standard", "uncorrected"] = "standard"

    def rule(
        self, g: Elementwise, m: Elementwise, v: Elementwise, *, learning_rate: float, t: int
    ) -> Results:
        m = _average(m, g, self.beta1)
        v = _average(v, g * g, self.beta2)
        if self.variant == "uncorrected":
            rate = learning_rate / (1 - power(self.beta1, t))
            return rate * _average(m, g, self.beta1) / (np.sqrt(v) + self.epsilon), m, v
        root = square_root(1 - power(self.beta2, t))
        of_m = learning_rate * root * self._momentum(t + 1) / (1 - self._product(t + 1))
        of_g = learning_rate * root * (1 - self._momentum(t)) / (1 - self._product(t))
        return (of_m * m + of_g * g) / (np.sqrt(v) + self.epsilon * root), m, v

    def _momentum(self, t: int) -> float:
        return self.beta1 * (1 - power(self._decay_per_step, t) / 2)

    @each_step
    def _product(self, t: int) -> float:
        products = self._products
        # Computed as far as needed, and no further than 1 − Π can show.
        while len(products) <= t and 1 - products[len(products) - 1] < 1:
            known = len(products)
            products[known] = products[known - 1] * self._momentum(known)
        return products.get(t, 0.0)

    @cached_property
    def _products(self) -> dict[int, float]:
        return {0: 1.0}

    @cached_property
    def _decay_per_step(self) -> float:
        # Decimal arithmetic, unlike the platform's pow, is the same everywhere.
        return float(Context(prec=30).power(Decimal("0.96"), Decimal(self.momentum_decay)))


@register("confser.Lion")
class Lion(Updater):
    """u = lr · sign(β1 · m + (1 − β1) · g); then m ← β2 · m + (1 − β2) · g."""

    learning_rate: NotNegative | Schedule = 1e-4
    beta1: Decay | Schedule = 0.9
    beta2: Decay = 0.99

    def rule(self, g: Elementwise, m: Elementwise, *, learning_rate: float, beta1: float) -> Results:
        return learning_rate * np.sign(_average(m, g, beta1)), _average(m, g, self.beta2)
