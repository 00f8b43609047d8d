"""Updaters and problems that several tests share."""

import operator

import numpy as np

import confser as cs


@cs.register("tests.TextbookAdam")
class TextbookAdam(cs.Updater):
    """As a user would write it, with bare literals and no care for dtypes."""

    learning_rate: float | cs.Schedule = 1e-2
    beta: float = 0.9

    def rule(self, g, m, v, *, learning_rate, t):
        m = self.beta * m + (1 - self.beta) * g
        v = 0.999 * v + (1 - 0.999) * g**2
        m_hat = m / (1 - self.beta**t)
        v_hat = v / (1 - 0.999**t)
        return learning_rate * m_hat / (v_hat**0.5 + 1e-8), m, v


FALLING = cs.PolynomialSchedule(0.02, steps=40, final=0.001)

UPDATERS = {
    "Sgd": cs.Sgd(FALLING),
    "Sgd-momentum": cs.Sgd(FALLING, 0.9),
    "Sgd-rate-in-velocity": cs.Sgd(FALLING, 0.9, rate_in_velocity=True),
    "Nesterovs": cs.Nesterovs(FALLING, cs.PiecewiseSchedule({0: 0.5, 6: 0.9})),
    "Nesterovs-rate-in-velocity": cs.Nesterovs(FALLING, rate_in_velocity=True),
    "AdaGrad": cs.AdaGrad(FALLING),
    "RmsProp": cs.RmsProp(FALLING),
    "RmsProp-centered": cs.RmsProp(FALLING, momentum=0.5, centered=True),
    "AdaDelta": cs.AdaDelta(),
    "Adam": cs.Adam(FALLING),
    "Adam-epsilon-first": cs.Adam(FALLING, epsilon=1e-3, epsilon_before_correction=True),
    "AdamW": cs.AdamW(FALLING),
    "AdaMax": cs.AdaMax(FALLING),
    "Nadam": cs.Nadam(FALLING),
    "Nadam-uncorrected": cs.Nadam(FALLING, variant="uncorrected"),
    "AMSGrad": cs.AMSGrad(FALLING, beta2=0.8),
    "AdaBelief": cs.AdaBelief(FALLING),
    "Lion": cs.Lion(FALLING),
    "NoOp": cs.NoOp(),
    "Frozen": cs.Frozen(),
}

SHAPES = {"a/weight": (5, 3), "a/bias": (3,), "b/weight": (3, 2), "b/bias": (2,)}


def arrays(seed, shapes=SHAPES, dtype=np.float64):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}


def train(optimizer, until):
    """Step on seeded gradients until the iteration is `until`."""
    shapes = {name: p.shape for name, p in optimizer.params.items()}
    while optimizer.iteration < until:
        optimizer.step(arrays(1000 + optimizer.iteration, shapes))
    return optimizer


def bits(optimizer):
    state = {
        (name, slot): a.tobytes() for name, slots in optimizer.state.items() for slot, a in slots.items()
    }
    return {name: p.tobytes() for name, p in optimizer.params.items()}, state, optimizer.iteration


OPERATIONS = [
    operator.add,
    operator.sub,
    operator.mul,
    lambda a, b: 0.5 - a,
    lambda a, b: -abs(b),
    lambda a, b: np.tanh(a) / 3,
    lambda a, b: np.where((a > b) & ~(a >= 1), a, 2.0),
    lambda a, b: np.clip(a, -1, b),
]


def chained(steps, picks):
    """A function in which each step combines two earlier values, and which returns the `picks`."""

    def function(*values):
        values = list(values)
        for operation, a, b in steps:
            values.append(operation(values[a % len(values)], values[b % len(values)]))
        return [values[-1 - pick % len(values)] for pick in picks]

    return function
