import numpy as np
import pytest

import confser as cs
from confser.interop import dl4j
from confser.interop.dl4j import java


@pytest.fixture(autouse=True)
def forget_translations():
    yield
    java.REGISTERED.clear()
    java.REGISTERED_LAYOUTS.clear()


@cs.register("tests.SplitActivation")
class SplitActivation(cs.Activation):
    """One activation for the first half of the columns, and another for the rest."""

    first: cs.Activation
    second: cs.Activation

    def value(self, z):
        half = z.shape[-1] // 2
        return np.concatenate([self.first.forward(z[..., :half]), self.second.forward(z[..., half:])], -1)


@pytest.fixture
def custom_layer():
    @dl4j.register("CustomLayer", layout="DenseLayer")
    def translate(java):
        both = SplitActivation(java.part("activationFn"), java.part("secondActivationFunction"))
        return cs.Dense(java["nout"], both)
