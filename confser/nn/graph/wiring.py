"""From a graph's config to nodes whose types, dtypes and parameters are known."""

from typing import Any, NamedTuple

import numpy as np

from confser.errors import ConfigError
from confser.nn.core.layer import Layer, ParameterSpec, Vertex
from confser.nn.core.shapes import type_in_words
from confser.nn.graph.model import Graph, unused_name
from confser.nn.layers.preprocessing import Preprocessing
from confser.preprocessors import InputType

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
                given = " and ".join(type_in_words(self.types[name]) for name in node.inputs)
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
