"""Nodes for networks that compare examples: shared layers, unit vectors and distances."""

from collections.abc import Sequence
from typing import Annotated, TypeAlias

import numpy as np
from marshmallow.validate import Range

from confser.errors import ConfigError, DataError
from confser.nn.core.call import Array, Call
from confser.nn.core.layer import Layer, Vertex
from confser.nn.core.shapes import masked
from confser.nn.layers.vertices import check_sizes, same_type
from confser.optim.scalars import Count
from confser.preprocessors import FeedForward, InputType
from confser.serial import register

__all__ = ["Distance", "L2Normalize", "Stack", "Unstack"]

Positive: TypeAlias = Annotated[float, Range(min=0, min_inclusive=False)]


def _sum_by_example(x: Array) -> Array:
    total: Array = x.sum(tuple(range(1, x.ndim)), keepdims=True)
    return total


@register("confser.Stack")
class Stack(Vertex):
    """Puts its inputs' rows one after another, so that the layers up to an `Unstack` serve them all.

    That is how several branches use the same weights. Each input keeps its own mask.

    Args:
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> inputs = [cs.Input("a", cs.FeedForward(2)), cs.Input("b", cs.FeedForward(2))]
        >>> net = cs.Network(cs.Graph(inputs, [cs.Node("both", cs.Stack(), ["a", "b"])], ["both"]))
        >>> net.forward({}, [np.array([[1, 2]]), np.array([[4, 6]])]).outputs[0].tolist()
        [[1.0, 2.0], [4.0, 6.0]]
    """

    casts_input = False

    def combined_type(self, inputs: Sequence[InputType]) -> InputType:
        return inputs[0] if len(set(inputs)) == 1 else same_type(inputs)

    def combine(self, inputs: Sequence[Array], call: Call) -> Array:
        check_sizes(inputs, call)
        call.saved = len(inputs)
        return np.concatenate(inputs)

    def distribute(self, gradient: Array, call: Call) -> Sequence[Array]:
        return np.split(gradient, call.saved)

    def output_mask(self, mask: Array, call: Call) -> Array:
        return np.concatenate([np.ones_like(mask) if own is None else own for own in call.input_masks])


@register("confser.Unstack")
class Unstack(Layer):
    """Takes the rows of one input back out of a `Stack`.

    Args:
        index: Which input, counted from 0.
        count: How many inputs were stacked.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.Unstack(1, count=2)], cs.FeedForward(2)))
        >>> net.forward({}, np.array([[1, 2], [4, 6]])).outputs[0].tolist()
        [[4.0, 6.0]]
    """

    index: Annotated[int, Range(min=0)]
    count: Count

    casts_input = False

    def validate(self) -> None:
        if self.index >= self.count:
            raise ConfigError(f"index ({self.index}) is not below count ({self.count})")

    def _rows(self, x: Array) -> Array:
        return np.split(x, self.count)[self.index]

    def forward(self, x: Array, call: Call) -> Array:
        if len(x) % self.count:
            raise DataError(f"{len(x)} rows are no stack of {self.count}")
        call.saved = x.shape
        return self._rows(x)

    def backward(self, gradient: Array, call: Call) -> Array:
        dx = call.zeros("dx", call.saved)
        self._rows(dx)[...] = gradient
        return dx

    def output_mask(self, mask: Array, call: Call) -> Array:
        return self._rows(mask)


@register("confser.L2Normalize")
class L2Normalize(Layer):
    """Divides each example by its Euclidean norm. Masked steps are left out.

    Args:
        epsilon: The least divisor.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.L2Normalize()], cs.FeedForward(4)))
        >>> net.forward({}, np.array([[3, 3, -3, 3]])).outputs[0].tolist()
        [[0.5, 0.5, -0.5, 0.5]]
    """

    epsilon: Positive = 1e-12

    def forward(self, x: Array, call: Call) -> Array:
        x = masked(x, call.mask, call.input_type)
        norm = np.sqrt(_sum_by_example(x * x))
        y: Array = x / np.maximum(norm, self.epsilon)
        call.saved = y, norm
        return y

    def backward(self, gradient: Array, call: Call) -> Array:
        y, norm = call.saved
        radial = y * (_sum_by_example(gradient * y) * (norm > self.epsilon))
        return masked((gradient - radial) / np.maximum(norm, self.epsilon), call.mask, call.input_type)


@register("confser.Distance")
class Distance(Vertex):
    """The Euclidean distance between two inputs, as (batch, 1).

    Args:
        epsilon: The least divisor in the gradient.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> inputs = [cs.Input("a", cs.FeedForward(2)), cs.Input("b", cs.FeedForward(2))]
        >>> net = cs.Network(cs.Graph(inputs, [cs.Node("both", cs.Distance(), ["a", "b"])], ["both"]))
        >>> net.forward({}, [np.array([[1, 2]]), np.array([[4, 6]])]).outputs[0].tolist()
        [[5.0]]
    """

    epsilon: Positive = 1e-12

    def combined_type(self, inputs: Sequence[InputType]) -> InputType:
        if len(inputs) != 2:
            raise ConfigError(f"a distance takes two inputs, not {len(inputs)}")
        same_type(inputs)
        return FeedForward(1)

    def combine(self, inputs: Sequence[Array], call: Call) -> Array:
        check_sizes(inputs, call)
        first, second = (
            masked(x, mask, call.input_type) for x, mask in zip(inputs, call.input_masks, strict=True)
        )
        difference = first - second
        distance: Array = np.sqrt(_sum_by_example(difference * difference))
        call.saved = difference / np.maximum(distance, self.epsilon)
        return distance.reshape(-1, 1)

    def distribute(self, gradient: Array, call: Call) -> Sequence[Array]:
        direction = call.saved
        part = direction * gradient.reshape(-1, *(1,) * (direction.ndim - 1))
        return [
            masked(dx, mask, call.input_type)
            for dx, mask in zip((part, -part), call.input_masks, strict=True)
        ]

    def output_mask(self, mask: Array, call: Call) -> Array:
        return np.asarray(mask.any(axis=1, keepdims=True))
