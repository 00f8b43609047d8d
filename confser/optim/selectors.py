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
    """What a selector knows about a parameter: everything but its values.

    Attributes:
        name: Its whole name, such as "encoder/bias".
        shape: Its shape.
        dtype: Its dtype.
        order: Its memory order, "C" or "F".
        role: What it is for. See [`Role`][confser.optim.Role].
        layer: The name of its layer. See [`InLayer`][confser.optim.InLayer].
    """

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
    """The base of configs that pick parameters, for rules and initializers.

    Join selectors with `&`, `|` and `~`. A subclass defines `matches`.

    Examples:
        >>> params = dict.fromkeys(["body/weight", "body/bias", "head/weight"], np.zeros(1))
        >>> selector = cs.Role("weight") & ~cs.InLayer("head")
        >>> [p.name for p in cs.Optimizer(params).parameters if selector.matches(p)]
        ['body/weight']
    """

    def matches(self, parameter: Parameter) -> bool:
        """Whether it picks this parameter."""
        raise NotImplementedError

    def __and__(self, other: "Selector") -> "Selector":
        return AllOf([*(self.selectors if isinstance(self, AllOf) else [self]), other])

    def __or__(self, other: "Selector") -> "Selector":
        return AnyOf([*(self.selectors if isinstance(self, AnyOf) else [self]), other])

    def __invert__(self) -> "Selector":
        return Not(self)


@register("confser.Named")
class Named(Selector):
    """Picks parameters by their whole name.

    Args:
        pattern: A name, or a shell pattern, in which `*` also matches slashes.

    Examples:
        >>> params = dict.fromkeys(["body/weight", "body/bias", "head/weight"], np.zeros(1))
        >>> selector = cs.Named("body/*")
        >>> [p.name for p in cs.Optimizer(params).parameters if selector.matches(p)]
        ['body/weight', 'body/bias']
    """

    pattern: str

    def matches(self, parameter: Parameter) -> bool:
        return parameter.name == self.pattern or fnmatchcase(parameter.name, self.pattern)


@register("confser.Role")
class Role(Selector):
    """Picks parameters by what they are for.

    A network's layers give their parameters roles. An optimizer on its own goes by the last part of each
    name: "b" and "bias" are biases, "gain" and "gamma" are gains, "beta" and "shift" are shifts, and all
    others are weights. Its `roles` argument corrects that.

    Args:
        role: "weight", "bias", "gain", "shift", "statistic" or one of your own.

    Examples:
        >>> params = dict.fromkeys(["body/weight", "body/bias", "head/weight"], np.zeros(1))
        >>> selector = cs.Role("bias")
        >>> [p.name for p in cs.Optimizer(params).parameters if selector.matches(p)]
        ['body/bias']
    """

    role: str

    def matches(self, parameter: Parameter) -> bool:
        return parameter.role == self.role


@register("confser.InLayer")
class InLayer(Selector):
    """Picks the parameters of one layer.

    An optimizer on its own takes a parameter's layer to be its name up to the last slash or dot. Its `layers`
    argument corrects that.

    Args:
        layer: The layer's exact name.

    Examples:
        >>> params = dict.fromkeys(["body/weight", "body/bias", "head/weight"], np.zeros(1))
        >>> selector = cs.InLayer("head")
        >>> [p.name for p in cs.Optimizer(params).parameters if selector.matches(p)]
        ['head/weight']
    """

    layer: str

    def matches(self, parameter: Parameter) -> bool:
        return parameter.layer == self.layer


@register("confser.AllOf")
class AllOf(Selector):
    """Picks the parameters that all its selectors pick. `a & b` makes one.

    Args:
        selectors: The selectors to join.

    Examples:
        >>> params = dict.fromkeys(["body/weight", "body/bias", "head/weight"], np.zeros(1))
        >>> selector = cs.InLayer("body") & cs.Role("weight")
        >>> [p.name for p in cs.Optimizer(params).parameters if selector.matches(p)]
        ['body/weight']
    """

    selectors: Sequence[Selector]

    def matches(self, parameter: Parameter) -> bool:
        return all(selector.matches(parameter) for selector in self.selectors)


@register("confser.AnyOf")
class AnyOf(Selector):
    """Picks the parameters that any of its selectors picks. `a | b` makes one.

    Args:
        selectors: The selectors to join.

    Examples:
        >>> params = dict.fromkeys(["body/weight", "body/bias", "head/weight"], np.zeros(1))
        >>> selector = cs.InLayer("head") | cs.Role("bias")
        >>> [p.name for p in cs.Optimizer(params).parameters if selector.matches(p)]
        ['body/bias', 'head/weight']
    """

    selectors: Sequence[Selector]

    def matches(self, parameter: Parameter) -> bool:
        return any(selector.matches(parameter) for selector in self.selectors)


@register("confser.Not")
class Not(Selector):
    """Picks the parameters that another selector does not. `~a` makes one.

    Args:
        selector: The selector to invert.

    Examples:
        >>> params = dict.fromkeys(["body/weight", "body/bias", "head/weight"], np.zeros(1))
        >>> selector = ~cs.Role("bias")
        >>> [p.name for p in cs.Optimizer(params).parameters if selector.matches(p)]
        ['body/weight', 'head/weight']
    """

    selector: Selector

    def matches(self, parameter: Parameter) -> bool:
        return not self.selector.matches(parameter)
