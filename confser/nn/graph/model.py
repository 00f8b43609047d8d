"""Configs that say which layers there are and how they are wired."""

from collections import Counter
from collections.abc import Container, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Annotated

from marshmallow.validate import Length

from confser.errors import ConfigError
from confser.nn.core.layer import Vertex
from confser.preprocessors import InputPreProcessor, InputType
from confser.serial import Config, register

__all__ = ["Graph", "Input", "Model", "Node", "Sequential"]


def unused_name(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


class Model(Config):
    """The base of configs that give the structure of a network, without values."""

    def as_graph(self) -> "Graph":
        """The same model as a `Graph`."""
        raise NotImplementedError


@register("confser.Input")
class Input(Config):
    """A named input of a [`Graph`][confser.nn.Graph].

    Args:
        type: What one example looks like, such as `cs.FeedForward(4)`.
        name: The name by which nodes read it.
    """

    name: str
    type: InputType


@register("confser.Node")
class Node(Config):
    """A layer, vertex or preprocessor in its place in a [`Graph`][confser.nn.Graph].

    Args:
        layer: What it computes.
        inputs: The names of the inputs or nodes that feed it.
        name: The name by which other nodes read it. Its parameters are called "name/weight" and so on.
    """

    name: str
    layer: Vertex | InputPreProcessor
    inputs: Annotated[Sequence[str], Length(min=1)]

    def validate(self) -> None:
        if not all(self.name.split("/")):
            raise ConfigError(f"{self.name!r} cannot name a layer: it, or a part between slashes, is empty")
        if isinstance(self.layer, Vertex) and self.layer.name not in (None, self.name):
            raise ConfigError(f"node {self.name!r} holds a layer named {self.layer.name!r}; keep one name")


@register("confser.Graph")
class Graph(Model):
    """A model with branches, or with several inputs or outputs.

    Args:
        inputs: The inputs, in the order in which you will pass their data.
        nodes: The nodes, in any order.
        outputs: The names of the nodes whose values are the outputs.

    Raises:
        ConfigError: If a name is unknown or used twice, a node leads nowhere, or the nodes form a cycle.

    Examples:
        >>> nodes = [cs.Node("change", cs.Dense(4), ["x"]), cs.Node("sum", cs.ElementWise(), ["x", "change"])]
        >>> residual = cs.Graph([cs.Input("x", cs.FeedForward(4))], nodes, outputs=["sum"])
        >>> [p.name for p in cs.Network(residual).parameters]
        ['change/weight', 'change/bias']
    """

    inputs: Annotated[Sequence[Input], Length(min=1)]
    nodes: Annotated[Sequence[Node], Length(min=1)]
    outputs: Annotated[Sequence[str], Length(min=1)]

    def validate(self) -> None:
        names = Counter([input.name for input in self.inputs] + [node.name for node in self.nodes])
        for name, count in names.items():
            if count > 1:
                raise ConfigError(f"the name {name!r} is used {count} times")
        for node in self.nodes:
            for name in node.inputs:
                if name not in names:
                    raise ConfigError(f"node {node.name!r} reads {name!r}, which is no input and no node")
        for name in self.outputs:
            if name not in names:
                raise ConfigError(f"the output {name!r} is no input and no node")
        used = {*self.outputs, *(name for node in self.nodes for name in node.inputs)}
        for node in self.sorted_nodes():
            if node.name not in used:
                raise ConfigError(f"node {node.name!r} is no output and feeds no other node")

    def as_graph(self) -> "Graph":
        return self

    def sorted_nodes(self) -> list[Node]:
        """The nodes, each after those that it reads."""
        nodes = {node.name: node for node in self.nodes}
        sorter = TopologicalSorter({node.name: node.inputs for node in self.nodes})
        try:
            return [nodes[name] for name in sorter.static_order() if name in nodes]
        except CycleError as error:
            raise ConfigError(f"the nodes form a cycle: {' -> '.join(map(repr, error.args[1]))}") from None


@register("confser.Sequential")
class Sequential(Model):
    """A model that is a chain of layers and preprocessors.

    Args:
        layers: The chain. A layer that has no name is called "layer" plus its position, from 0.
        input: What one example looks like, such as `cs.FeedForward(4)`.

    Examples:
        >>> model = cs.Sequential([cs.Dense(8, cs.ReLU()), cs.Dense(2, name="head")], cs.FeedForward(4))
        >>> {p.name: p.shape for p in cs.Network(model).parameters}
        {'layer0/weight': (4, 8), 'layer0/bias': (8,), 'head/weight': (8, 2), 'head/bias': (2,)}
    """

    layers: Annotated[Sequence[Vertex | InputPreProcessor], Length(min=1)]
    input: InputType

    def validate(self) -> None:
        self.as_graph()

    def as_graph(self) -> Graph:
        # Not named after the class: renaming a class must not rename the parameters in old checkpoints.
        names = [
            layer.name if isinstance(layer, Vertex) and layer.name is not None else f"layer{position}"
            for position, layer in enumerate(self.layers)
        ]
        source = unused_name("input", names)
        nodes = [
            Node(name, layer, [previous])
            for name, layer, previous in zip(names, self.layers, [source, *names], strict=False)
        ]
        return Graph([Input(source, self.input)], nodes, names[-1:])
