"""Nodes that join, split and scale the branches of a graph."""

from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from marshmallow.validate import Range

from confser.errors import ConfigError, DataError
from confser.nn.core.call import Array, Call
from confser.nn.core.layer import Layer, Vertex
from confser.nn.core.shapes import feature_count, resized, sizes_of, spatial_axes, spatial_sizes
from confser.optim.scalars import Count
from confser.preprocessors import InputType
from confser.serial import register

__all__ = ["ElementWise", "Merge", "Scale", "Subset"]


def _common_type(inputs: Sequence[InputType], features: int) -> InputType:
    """The type with the inputs' shared layout, and with every size that one of them knows."""
    if len({spatial_axes(input) for input in inputs}) > 1:
        raise ConfigError("their axes differ")
    if not spatial_axes(inputs[0]):
        return resized(inputs[0], features)
    known = [set(sizes) - {None} for sizes in zip(*map(spatial_sizes, inputs), strict=True)]
    if any(len(sizes) > 1 for sizes in known):
        raise ConfigError("their sizes in time or space differ")
    return resized(inputs[0], features, [next(iter(sizes), None) for sizes in known])


def same_type(inputs: Sequence[InputType]) -> InputType:
    """The type of inputs that must have one shape."""
    if len(set(map(feature_count, inputs))) > 1:
        raise ConfigError("their numbers of features differ")
    return _common_type(inputs, feature_count(inputs[0]))


def check_sizes(inputs: Sequence[Array], call: Call) -> None:
    """Sizes that the types leave open can differ once there is data."""
    if len({(len(x), *sizes_of(x, call.input_type)) for x in inputs}) > 1:
        raise DataError(f"inputs of shapes {' and '.join(str(x.shape) for x in inputs)} do not fit together")


@register("confser.Merge")
class Merge(Vertex):
    """Joins its inputs along the features or channels.

    Args:
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> inputs = [cs.Input("a", cs.FeedForward(2)), cs.Input("b", cs.FeedForward(2))]
        >>> net = cs.Network(cs.Graph(inputs, [cs.Node("both", cs.Merge(), ["a", "b"])], ["both"]))
        >>> net.forward({}, [np.array([[1, 2]]), np.array([[4, 6]])]).outputs[0].tolist()
        [[1.0, 2.0, 4.0, 6.0]]
    """

    def combined_type(self, inputs: Sequence[InputType]) -> InputType:
        return _common_type(inputs, sum(map(feature_count, inputs)))

    def combine(self, inputs: Sequence[Array], call: Call) -> Array:
        check_sizes(inputs, call)
        axis = call.input_type.feature_axis
        call.saved = np.cumsum([x.shape[axis] for x in inputs[:-1]], dtype=np.intp)
        return np.concatenate(inputs, axis=axis)

    def distribute(self, gradient: Array, call: Call) -> Sequence[Array]:
        return np.split(gradient, call.saved, axis=call.input_type.feature_axis)


_OPERATIONS: dict[str, np.ufunc] = {
    "sum": np.add,
    "average": np.add,
    "difference": np.subtract,
    "product": np.multiply,
    "max": np.maximum,
}


@register("confser.ElementWise")
class ElementWise(Vertex):
    """Combines inputs of one shape, value by value.

    Args:
        operation: How. A "difference" takes two inputs, and is the first minus the second.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> inputs = [cs.Input("a", cs.FeedForward(2)), cs.Input("b", cs.FeedForward(2))]
        >>> model = cs.Graph(inputs, [cs.Node("both", cs.ElementWise("product"), ["a", "b"])], ["both"])
        >>> net = cs.Network(model)
        >>> net.forward({}, [np.array([[1, 2]]), np.array([[4, 6]])]).outputs[0].tolist()
        [[4.0, 12.0]]
    """

    operation: Literal["sum", "average", "difference", "product", "max"] = "sum"

    def combined_type(self, inputs: Sequence[InputType]) -> InputType:
        if self.operation == "difference" and len(inputs) != 2:
            raise ConfigError(f"a difference takes two inputs, not {len(inputs)}")
        return same_type(inputs)

    def combine(self, inputs: Sequence[Array], call: Call) -> Array:
        check_sizes(inputs, call)
        y = inputs[0]
        out = call.empty_like("y", y)
        for x in inputs[1:]:
            y = _OPERATIONS[self.operation](y, x, out=out)
        if self.operation == "average":
            y = np.divide(y, len(inputs), out=out)
        call.saved = inputs, y
        return y

    def distribute(self, gradient: Array, call: Call) -> Sequence[Array]:
        inputs, y = call.saved
        if self.operation == "sum":
            return [gradient] * len(inputs)
        if self.operation == "average":
            return [gradient / len(inputs)] * len(inputs)
        if self.operation == "difference":
            return [gradient, -gradient]
        parts = []
        for position, x in enumerate(inputs):
            if self.operation == "max":
                # What one input takes is gone, so the first of equal maxima gets the gradient.
                part = gradient * (x == y)
                gradient = gradient - part
            else:
                part = gradient
                for other in (*inputs[:position], *inputs[position + 1 :]):
                    part = part * other
            parts.append(part)
        return parts


@register("confser.Subset")
class Subset(Layer):
    """Keeps a range of the features or channels.

    Args:
        start: The first one to keep, counted from 0.
        stop: The one after the last.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.Subset(1, 3)], cs.FeedForward(4)))
        >>> net.forward({}, np.array([[5, 6, 7, 8]])).outputs[0].tolist()
        [[6.0, 7.0]]
    """

    start: Annotated[int, Range(min=0)]
    stop: Count

    def validate(self) -> None:
        if self.stop <= self.start:
            raise ConfigError(f"stop ({self.stop}) is not above start ({self.start})")

    def output_type(self, input: InputType) -> InputType:
        if self.stop > feature_count(input):
            raise ConfigError(f"it needs at least {self.stop} features")
        return resized(input, self.stop - self.start)

    def _select(self, x: Array, call: Call) -> Array:
        return x[(slice(None),) * call.input_type.feature_axis + (slice(self.start, self.stop),)]

    def forward(self, x: Array, call: Call) -> Array:
        call.saved = x
        return self._select(x, call)

    def backward(self, gradient: Array, call: Call) -> Array:
        dx = call.empty_like("dx", call.saved)
        dx.fill(0)
        self._select(dx, call)[...] = gradient
        return dx


@register("confser.Scale")
class Scale(Layer):
    """Computes x · factor + offset, with fixed numbers.

    Args:
        factor: What to multiply by.
        offset: What to add then.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.Scale(2, offset=1)], cs.FeedForward(2)))
        >>> net.forward({}, np.array([[3, 4]])).outputs[0].tolist()
        [[7.0, 9.0]]
    """

    factor: float
    offset: float = 0.0

    def forward(self, x: Array, call: Call) -> Array:
        y: Array = np.multiply(x, self.factor, out=call.empty_like("y", x))
        if self.offset:
            y += self.offset
        return y

    def backward(self, gradient: Array, call: Call) -> Array:
        return gradient * self.factor
