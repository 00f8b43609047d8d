"""Activations as parts of the engine's formulas."""

from functools import lru_cache, partial

from confser.nn.functions.activations import Activation, HardSigmoid, Identity, ReLU, Sigmoid, Tanh
from confser.optim.engine import Elementwise, Formula, as_one_operation


def is_recordable(activation: Activation) -> bool:
    """A subclass may do anything with its arrays, and is not."""
    return type(activation) in (HardSigmoid, Identity, ReLU, Sigmoid, Tanh)


def activated(activation: Activation, z: Elementwise) -> Elementwise:
    if type(activation) is HardSigmoid:
        return activation.value(z)
    return activation.forward(z) if is_recordable(activation) else as_one_operation(activation.forward, z)


def gradient_through(
    activation: Activation, z: Elementwise, a: Elementwise, gradient: Elementwise
) -> Elementwise:
    if not is_recordable(activation):
        return as_one_operation(activation.backward, z, a, gradient)
    return gradient if type(activation) is Identity else gradient * activation.slope(z, a)


@lru_cache(maxsize=64)
def formulas_of(activation: Activation) -> tuple[Formula, Formula]:
    """For a recordable one: from z to a, and from a and its gradient to the gradient of z."""
    return Formula(partial(activated, activation)), Formula(
        lambda a, gradient: gradient_through(activation, a, a, gradient)
    )
