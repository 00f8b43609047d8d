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
    """Subtracts the gradient as it is, which is plain descent at a rate of 1.

    To hold a parameter still, use [`Frozen`][confser.optim.Frozen].

    Examples:
        >>> opt = cs.Optimizer({"w": np.ones(1)}, cs.NoOp())
        >>> for _ in range(2):
        ...     opt.step({"w": [2.0]})
        >>> opt.params["w"].round(4)
        array([-3.])
    """

    def rule(self, g: Elementwise) -> Elementwise:
        return g


@register("confser.Frozen")
class Frozen(Updater):
    """Leaves a parameter as it is.

    The parameter needs no gradient and has no state. An optimizer also leaves out its penalties, its
    constraints and its part in any norm.

    Examples:
        >>> opt = cs.Optimizer({"w": np.ones(1)}, cs.Frozen())
        >>> for _ in range(2):
        ...     opt.step({"w": [2.0]})
        >>> opt.params["w"].round(4)
        array([1.])
    """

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
    """Stochastic gradient descent, with classical momentum if you give one.

        velocity ← μ · velocity + g
        u = lr · velocity

    With a momentum of 0 there is no slot, and u = lr · g. With `rate_in_velocity`:

        velocity ← μ · velocity − lr · g
        u = −velocity

    Args:
        learning_rate: The rate lr, or a schedule for it.
        momentum: The fraction μ of the velocity that each step keeps, or a schedule for it.
        rate_in_velocity: Whether lr is applied as the gradient enters the velocity, as in DL4J. The two forms
            differ once lr changes.

    Examples:
        >>> opt = cs.Optimizer({"w": np.ones(1)}, cs.Sgd(0.1, momentum=0.9))
        >>> for _ in range(2):
        ...     opt.step({"w": [2.0]})
        >>> opt.params["w"].round(4)
        array([0.42])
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
    """Gradient descent with Nesterov's momentum, which looks one step ahead along the velocity.

        velocity ← μ · velocity + g
        u = lr · (g + μ · velocity)

    With `rate_in_velocity`:

        velocity ← μ · velocity − lr · g
        u = lr · g − μ · velocity

    Args:
        learning_rate: The rate lr, or a schedule for it.
        momentum: The fraction μ of the velocity that each step keeps, or a schedule for it.
        rate_in_velocity: Whether lr is applied as the gradient enters the velocity, as in DL4J. The two forms
            differ once lr changes.

    Examples:
        >>> opt = cs.Optimizer({"w": np.ones(1)}, cs.Nesterovs(0.1))
        >>> for _ in range(2):
        ...     opt.step({"w": [2.0]})
        >>> opt.params["w"].round(4)
        array([0.078])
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
    """Divides each gradient by the root of the sum of its squares so far, so that steps shrink over time.

        v ← v + g²
        u = lr · g / (√v + ε)

    Args:
        learning_rate: The rate lr, or a schedule for it.
        epsilon: The ε that keeps the divisor above 0.
        initial_v: The value at which v starts.

    Examples:
        >>> opt = cs.Optimizer({"w": np.ones(1)}, cs.AdaGrad(0.1))
        >>> for _ in range(2):
        ...     opt.step({"w": [2.0]})
        >>> opt.params["w"].round(4)
        array([0.8293])
    """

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
    """Divides each gradient by the root of a running average of its squares.

        v ← ρ · v + (1 − ρ) · g²
        u = lr · g / (√v + ε)

    Args:
        learning_rate: The rate lr, or a schedule for it.
        rho: The decay ρ of the running averages.
        epsilon: The ε that keeps the divisor above 0.
        momentum: If it is not 0, the quotient passes through a velocity, as the gradient does in `Sgd`.
        centered: Whether to put v − m² under the root, where m is a running average of g with the same decay.
        initial_v: The value at which v starts.

    Examples:
        >>> opt = cs.Optimizer({"w": np.ones(1)}, cs.RmsProp(0.01))
        >>> for _ in range(2):
        ...     opt.step({"w": [2.0]})
        >>> opt.params["w"].round(4)
        array([0.8291])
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
    """Scales each gradient by the size of the recent updates over the size of the recent gradients.

        v ← ρ · v + (1 − ρ) · g²
        d = g · √(delta + ε) / √(v + ε)
        delta ← ρ · delta + (1 − ρ) · d²
        u = lr · d

    Args:
        learning_rate: The rate lr, or a schedule for it.
        rho: The decay ρ of the running averages.
        epsilon: The ε under both roots, which also sets the size of the first steps.

    Examples:
        >>> opt = cs.Optimizer({"w": np.ones(1)}, cs.AdaDelta())
        >>> for _ in range(2):
        ...     opt.step({"w": [2.0]})
        >>> opt.params["w"].round(4)
        array([0.9936])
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
    """Divides a running average of the gradient by the root of a running average of its squares.

    Both averages start at 0, and are corrected for that at step t:

        m ← β1 · m + (1 − β1) · g
        v ← β2 · v + (1 − β2) · g²
        m̂ = m / (1 − β1^t)
        v̂ = v / (1 − β2^t)
        u = lr · m̂ / (√v̂ + ε)

    With `epsilon_before_correction`, u = lr · √(1 − β2^t) · m̂ / (√v + ε).

    Args:
        learning_rate: The rate lr, or a schedule for it.
        beta1: The decay β1 of m, or a schedule for it.
        beta2: The decay β2 of v.
        epsilon: The ε that keeps the divisor above 0.
        epsilon_before_correction: Whether ε is added to the root before the bias correction, as in DL4J.

    Examples:
        >>> opt = cs.Optimizer({"w": np.ones(1)}, cs.Adam(0.1))
        >>> for _ in range(2):
        ...     opt.step({"w": [2.0]})
        >>> opt.params["w"].round(4)
        array([0.8])
    """


@register("confser.AdamW")
class AdamW(_Adam):
    """Adam with weight decay that does not pass through the running averages.

        u = Adam's u + lr · weight_decay · p

    Unlike a [`WeightDecay`][confser.optim.WeightDecay] penalty, it adds nothing to the reported loss.

    Args:
        learning_rate: The rate lr, or a schedule for it.
        beta1: The decay β1 of m, or a schedule for it.
        beta2: The decay β2 of v.
        epsilon: The ε that keeps the divisor above 0.
        weight_decay: The strength of the decay, or a schedule for it.
        epsilon_before_correction: Whether ε is added to the root before the bias correction, as in DL4J.

    Examples:
        >>> opt = cs.Optimizer({"w": np.ones(1)}, cs.AdamW(0.1, weight_decay=0.5))
        >>> for _ in range(2):
        ...     opt.step({"w": [2.0]})
        >>> opt.params["w"].round(4)
        array([0.7075])
    """

    weight_decay: NotNegative | Schedule = 1e-2

    def own_regularization(self) -> Sequence[Regularization]:
        return (WeightDecay(self.weight_decay),) if self.weight_decay != 0 else ()


@register("confser.AMSGrad")
class AMSGrad(_AdamLike):
    """Adam that divides by the largest v so far.

        v_max ← max(v_max, v)

    v_max then takes the place of v in the update of [`Adam`][confser.optim.Adam].

    Args:
        learning_rate: The rate lr, or a schedule for it.
        beta1: The decay β1 of m, or a schedule for it.
        beta2: The decay β2 of v.
        epsilon: The ε that keeps the divisor above 0.
        epsilon_before_correction: Whether ε is added to the root before the bias correction, as in DL4J.

    Examples:
        >>> opt = cs.Optimizer({"w": np.ones(1)}, cs.AMSGrad(0.1))
        >>> for _ in range(2):
        ...     opt.step({"w": [2.0]})
        >>> opt.params["w"].round(4)
        array([0.8])
    """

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
    """Adam that divides by how far the gradient strays from its average, rather than by its size.

        s ← β2 · s + (1 − β2) · (g − m)² + ε

    Here m is the new average. s then takes the place of v in the update of [`Adam`][confser.optim.Adam].

    Args:
        learning_rate: The rate lr, or a schedule for it.
        beta1: The decay β1 of m, or a schedule for it.
        beta2: The decay β2 of s.
        epsilon: The ε that is added both to s and to its root.
        epsilon_before_correction: Whether ε is added to the root before the bias correction, as in DL4J.

    Examples:
        >>> opt = cs.Optimizer({"w": np.ones(1)}, cs.AdaBelief(0.1))
        >>> for _ in range(2):
        ...     opt.step({"w": [2.0]})
        >>> opt.params["w"].round(4)
        array([0.7721])
    """

    epsilon: NotNegative = 1e-16

    def rule(
        self, g: Elementwise, m: Elementwise, s: Elementwise, *, learning_rate: float, beta1: float, t: int
    ) -> Results:
        m = _average(m, g, beta1)
        s = _average(s, np.square(g - m), self.beta2) + self.epsilon
        return self._corrected(m, s, learning_rate, beta1, t), m, s


@register("confser.AdaMax")
class AdaMax(_Moments):
    """Adam that divides by a decaying maximum of the gradient's size.

        m ← β1 · m + (1 − β1) · g
        peak ← max(β2 · peak, |g| + ε)
        u = lr · m / (1 − β1^t) / peak

    Args:
        learning_rate: The rate lr, or a schedule for it.
        beta1: The decay β1 of m, or a schedule for it.
        beta2: The decay β2 of the peak.
        epsilon: The ε that keeps the divisor above 0.

    Examples:
        >>> opt = cs.Optimizer({"w": np.ones(1)}, cs.AdaMax(0.1))
        >>> for _ in range(2):
        ...     opt.step({"w": [2.0]})
        >>> opt.params["w"].round(4)
        array([0.8])
    """

    learning_rate: NotNegative | Schedule = 2e-3

    def rule(
        self, g: Elementwise, m: Elementwise, peak: Elementwise, *, learning_rate: float, beta1: float, t: int
    ) -> Results:
        m = _average(m, g, beta1)
        peak = np.maximum(self.beta2 * peak, abs(g) + self.epsilon)
        return learning_rate / (1 - power(beta1, t)) * m / peak, m, peak


@register("confser.Nadam")
class Nadam(_Moments):
    """Adam with Nesterov's momentum, which rises over the run.

    m, v and v̂ are those of [`Adam`][confser.optim.Adam]:

        μ(t) = β1 · (1 − 0.96^(t · momentum_decay) / 2)
        Π(t) = μ(1) · μ(2) ··· μ(t)
        u = lr · (μ(t + 1) · m / (1 − Π(t + 1)) + (1 − μ(t)) · g / (1 − Π(t))) / (√v̂ + ε)

    The "uncorrected" variant has a constant momentum, and v in the place of v̂:

        u = lr · (β1 · m + (1 − β1) · g) / (1 − β1^t) / (√v + ε)

    Args:
        learning_rate: The rate lr, or a schedule for it.
        beta1: The decay β1 of m.
        beta2: The decay β2 of v.
        epsilon: The ε that keeps the divisor above 0.
        momentum_decay: How fast the momentum rises from β1 / 2 to β1.
        variant: "standard" is torch's, and "uncorrected" is DL4J's.

    Examples:
        >>> opt = cs.Optimizer({"w": np.ones(1)}, cs.Nadam(0.1))
        >>> for _ in range(2):
        ...     opt.step({"w": [2.0]})
        >>> opt.params["w"].round(4)
        array([0.816])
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
    """Moves each value by the learning rate, in the direction of its smoothed gradient.

        u = lr · sign(β1 · m + (1 − β1) · g)
        m ← β2 · m + (1 − β2) · g

    Args:
        learning_rate: The rate lr, or a schedule for it.
        beta1: The weight β1 of m in the update, or a schedule for it.
        beta2: The decay β2 of m.

    Examples:
        >>> opt = cs.Optimizer({"w": np.ones(1)}, cs.Lion(0.1))
        >>> for _ in range(2):
        ...     opt.step({"w": [2.0]})
        >>> opt.params["w"].round(4)
        array([0.8])
    """

    learning_rate: NotNegative | Schedule = 1e-4
    beta1: Decay | Schedule = 0.9
    beta2: Decay = 0.99

    def rule(self, g: Elementwise, m: Elementwise, *, learning_rate: float, beta1: float) -> Results:
        return learning_rate * np.sign(_average(m, g, beta1)), _average(m, g, self.beta2)
