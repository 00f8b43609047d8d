"""From a graph's config to nodes whose types, dtypes and parameters are known."""

from typing import Any, NamedTuple

import numpy as np

from confser.errors import ConfigError, DataError
from confser.nn.call import Array, Call
from confser.nn.layer import Layer, ParameterSpec, Vertex
from confser.nn.model import Graph, unused_name
from confser.nn.shapes import describe, sizes_of
from confser.preprocessors import InputPreProcessor, InputType, MaskState, Recurrent

FLOATS = (np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64))


class NetworkNode(NamedTuple):
    """A layer in its place in a network. `dtype` is that of its arithmetic."""

    name: str
    layer: Vertex
    inputs: tuple[str, ...]
    input_types: tuple[InputType, ...]
    output_type: InputType
    dtype: np.dtype[Any]
    parameters: dict[str, ParameterSpec]
    needs_input_gradient: bool


class Preprocessing(Layer):
    """Runs a preprocessor as a layer."""

    step: InputPreProcessor

    casts_input = False

    def output_type(self, input: InputType) -> InputType:
        return self.step.output_type(input)

    def forward(self, x: Array, call: Call) -> Array:
        y = self.step.pre_process(x, call.batch_size, call.workspace.scope(call.name))
        call.saved = x.shape, y
        return y

    def backward(self, gradient: Array, call: Call) -> Array:
        return self.step.backprop(gradient, call.saved[0], call.batch_size, call.workspace.scope(call.name))

    def output_mask(self, mask: Array, call: Call) -> Array | None:
        converted, _ = self.step.feed_forward_mask(mask, MaskState.ACTIVE, call.batch_size)
        if converted is None:
            return None
        y, output_type = call.saved[1], self.output_type(call.input_type)
        steps = sizes_of(y, output_type)[0] if isinstance(output_type, Recurrent) else 1
        if converted.size == len(y):
            return np.broadcast_to(converted.reshape(-1, 1), (len(y), steps))
        if not isinstance(output_type, Recurrent):
            return None  # The steps have become features or positions, which have no mask.
        if converted.shape != (len(y), steps):
            raise DataError(f"the mask of shape {mask.shape} does not fit its output, of {steps} steps")
        return converted


def arithmetic_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype not in FLOATS:
        raise ConfigError(f"dtype: {dtype} is not float16, float32 or float64")
    return np.promote_types(dtype, np.float32)


class Wiring:
    """Infers every node's input, and inserts a preprocessor named "NAME/input" where one is needed."""

    def __init__(self, graph: Graph, dtype: np.dtype[Any]) -> None:
        self.nodes: list[NetworkNode] = []
        self.types = {input.name: input.type for input in graph.inputs}
        self._dtype = dtype
        self._trainable: set[str] = set()
        self._names = {*self.types, *(node.name for node in graph.nodes)}
        for node in graph.sorted_nodes():
            layer = node.layer if isinstance(node.layer, Vertex) else Preprocessing(node.layer)
            try:
                self._add(node.name, layer, self._adapted(node.name, layer, tuple(node.inputs)))
            except ConfigError as error:
                given = " and ".join(describe(self.types[name]) for name in node.inputs)
                raise ConfigError(
                    f"layer {node.name!r} ({type(node.layer).__name__}) cannot take {given}: {error}"
                ) from None

    def _adapted(self, name: str, layer: Vertex, inputs: tuple[str, ...]) -> tuple[str, ...]:
        if isinstance(layer, Layer) and len(inputs) == 1:
            step = layer.preprocessor(self.types[inputs[0]])
            if step is not None:
                inserted = unused_name(f"{name}/input", self._names)
                self._names.add(inserted)
                self._add(inserted, Preprocessing(step), inputs)
                return (inserted,)
        return inputs

    def _add(self, name: str, layer: Vertex, inputs: tuple[str, ...]) -> None:
        input_types = tuple(self.types[source] for source in inputs)
        self.types[name] = layer.combined_type(input_types)
        dtype = (
            self._dtype if layer.training is None or layer.training.dtype is None else layer.training.dtype
        )
        parameters = {
            spec.name: spec._replace(name=f"{name}/{spec.name}", layer=name, dtype=dtype)
            for spec in layer.parameters(input_types[0])
        }
        after_trainable = not self._trainable.isdisjoint(inputs)
        if parameters or after_trainable:
            self._trainable.add(name)
        self.nodes.append(
            NetworkNode(
                name=name,
                layer=layer,
                inputs=inputs,
                input_types=input_types,
                output_type=self.types[name],
                dtype=arithmetic_dtype(dtype),
                parameters=parameters,
                needs_input_gradient=after_trainable,
            )
        )
