"""Ways to pick parameters, as data that can be saved."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from confser.checkpoint import Order
from confser.serial import Config, register

_USUAL_ROLES = {
    "b": "bias",
    "bias": "bias",
    "gain": "gain",
    "gamma": "gain",
    "beta": "shift",
    "shift": "shift",
}
_LAYER_AND_LEAF = re.compile(r"(?:(.*)[/.])?(.*)", re.DOTALL)


class Parameter(NamedTuple):
    """What is known about a parameter, apart from its values."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Order
    role: str
    layer: str


def usual_role_and_layer(name: str) -> tuple[str, str]:
    """What a name such as "encoder/bias" or "encoder.bias" says about its parameter."""
    layer, leaf = _LAYER_AND_LEAF.findall(name)[0]
    return _USUAL_ROLES.get(leaf, "weight"), layer


class Selector(Config):
    """Picks parameters. Join selectors with `&`, `|` and `~`."""

    def matches(self, parameter: Parameter) -> bool:
        raise NotImplementedError

    def __and__(self, other: "Selector") -> "Selector":
        return AllOf([*(self.selectors if isinstance(self, AllOf) else [self]), other])

    def __or__(self, other: "Selector") -> "Selector":
        return AnyOf([*(self.selectors if isinstance(self, AnyOf) else [self]), other])

    def __invert__(self) -> "Selector":
        return Not(self)


@register("confser.Named")
class Named(Selector):
    """Parameters whose whole name is `pattern`, or fits it as a shell pattern; `*` crosses slashes."""

    pattern: str

    def matches(self, parameter: Parameter) -> bool:
        return parameter.name == self.pattern or fnmatchcase(parameter.name, self.pattern)


@register("confser.Role")
class Role(Selector):
    """Parameters with one role: "weight", "bias", "gain", "shift", "statistic" or one of your own."""

    role: str

    def matches(self, parameter: Parameter) -> bool:
        return parameter.role == self.role


@register("confser.InLayer")
class InLayer(Selector):
    """The parameters of the layer with exactly this name."""

    layer: str

    def matches(self, parameter: Parameter) -> bool:
        return parameter.layer == self.layer


@register("confser.AllOf")
class AllOf(Selector):
    """`a & b`."""

    selectors: Sequence[Selector]

    def matches(self, parameter: Parameter) -> bool:
        return all(selector.matches(parameter) for selector in self.selectors)


@register("confser.AnyOf")
class AnyOf(Selector):
    """`a | b`."""

    selectors: Sequence[Selector]

    def matches(self, parameter: Parameter) -> bool:
        return any(selector.matches(parameter) for selector in self.selectors)


@register("confser.Not")
class Not(Selector):
    """`~a`."""

    selector: Selector

    def matches(self, parameter: Parameter) -> bool:
        return not self.selector.matches(parameter)
