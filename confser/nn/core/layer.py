"""The two bases that every node of a network derives from."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple

import numpy as np

from confser.errors import ConfigError
from confser.nn.core.call import Array, Call, Sample
from confser.nn.core.layer_training import LayerTraining
from confser.nn.functions.activations import (
    ELU,
    GELU,
    SELU,
    Activation,
    LeakyReLU,
    Mish,
    ReLU,
    ReLU6,
    RReLU,
    Swish,
)
from confser.nn.functions.initializers import ConstantInit, HeInit, Initializer, LeCunInit, XavierInit
from confser.preprocessors import InputPreProcessor, InputType
from confser.serial import Config

__all__ = ["Layer", "ParameterSpec", "Vertex"]


_RECTIFIERS = (ReLU, ReLU6, LeakyReLU, RReLU, ELU, GELU, Swish, Mish)


class ParameterSpec(NamedTuple):
    """A parameter without its values, as a layer declares it.

    Attributes:
        name: A layer gives the short name, such as "weight". A network makes that "layer/weight".
        shape: Its shape.
        role: "weight", "bias", "gain", "shift" or "statistic".
        initializer: What draws its first values, unless the run chooses another.
        fan_in: How many inputs feed one output, for the initializer.
        fan_out: How many outputs one input feeds.
        pretrain_only: Whether only pretraining uses it.
        layer: The name of its layer, which the network fills in.
        dtype: Its dtype, which the network fills in.
    """

    name: str
    shape: tuple[int, ...]
    role: str
    initializer: Initializer = ConstantInit(0.0)
    fan_in: float = 1
    fan_out: float = 1
    pretrain_only: bool = False
    layer: str = ""
    dtype: np.dtype[Any] = np.dtype(np.float32)


def weight_spec(
    name: str, shape: tuple[int, ...], fan_in: int, fan_out: int, activation: Activation
) -> ParameterSpec:
    """A weight whose default initializer suits the activation behind it."""
    initializer: Initializer = XavierInit()
    if isinstance(activation, _RECTIFIERS):
        initializer = HeInit()
    elif isinstance(activation, SELU):
        initializer = LeCunInit()
    return ParameterSpec(name, shape, "weight", initializer, fan_in, fan_out)


class Vertex(Config):
    """The base of a network's nodes, which may have any number of inputs.

    Most nodes have one input, and derive from [`Layer`][confser.nn.Layer]. A subclass with several defines
    `combined_type`, `combine` and `distribute`. No method may write to an array that it is given, apart from
    `call.grads`.

    Args:
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.
    """

    _: KW_ONLY
    name: str | None = None
    training: LayerTraining | None = None
    inference_mode: bool = False

    casts_input: ClassVar[bool] = True
    """False for a node that must see its input's own dtype, such as one that takes indices."""
    pretrains: ClassVar[bool] = False
    """True for a node that implements `pretrain`."""

    def combined_type(self, inputs: Sequence[InputType]) -> InputType:
        """The type of the output. Raises ConfigError for inputs that do not fit."""
        raise NotImplementedError

    def parameters(self, input: InputType) -> list[ParameterSpec]:
        """The node's parameters, given the type of its first input."""
        return []

    def combine(self, inputs: Sequence[Array], call: Call) -> Array:
        """The forward pass: the output, given the inputs."""
        raise NotImplementedError

    def distribute(self, gradient: Array, call: Call) -> Sequence[Array | None]:
        """Overwrite `call.grads`, and return the gradient of each input."""
        raise NotImplementedError

    def output_mask(self, mask: Array, call: Call) -> Array | None:
        """The mask of the output. Called after the forward pass, and only if an input has a mask."""
        return mask

    def between_parts(self, samples: Sequence[Sample]) -> dict[str, Array]:
        """What the whole batch's running statistics have beyond the weighted mean of those of its parts."""
        return {}

    def pretrain(self, x: Array, call: Call) -> float:
        """Return the batch's mean unsupervised loss, and overwrite `call.grads` with its gradient."""
        raise NotImplementedError


class Layer(Vertex):
    """The base of nodes with one input.

    A subclass defines `forward` and `backward`, and also `parameters` if it has any and `output_type` if it
    changes the shape. A layer is immutable, so what `backward` needs goes into `call.saved`.

    Args:
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> @cs.register("acme.Square")
        ... class Square(cs.Layer):
        ...     def forward(self, x, call):
        ...         call.saved = x
        ...         return x * x
        ...
        ...     def backward(self, gradient, call):
        ...         return 2 * call.saved * gradient
        >>> net = cs.Network(cs.Sequential([Square()], cs.FeedForward(2)))
        >>> net.forward({}, np.array([[2, 3]])).outputs[0].tolist()
        [[4.0, 9.0]]
    """

    def preprocessor(self, input: InputType) -> InputPreProcessor | None:
        """What to put in front of this layer so that it can take `input`, if anything."""
        return None

    def output_type(self, input: InputType) -> InputType:
        """The type of the output. Raises ConfigError for an input that does not fit."""
        return input

    def forward(self, x: Array, call: Call) -> Array:
        """The output for the batch `x`, which must not be changed."""
        raise NotImplementedError

    def backward(self, gradient: Array, call: Call) -> Array | None:
        """Overwrite `call.grads`, and return the gradient of the input."""
        raise NotImplementedError

    def combined_type(self, inputs: Sequence[InputType]) -> InputType:
        if len(inputs) != 1:
            raise ConfigError(f"it takes one input, not {len(inputs)}; join them with a Merge")
        return self.output_type(inputs[0])

    def combine(self, inputs: Sequence[Array], call: Call) -> Array:
        return self.forward(inputs[0], call)

    def distribute(self, gradient: Array, call: Call) -> Sequence[Array | None]:
        return (self.backward(gradient, call),)
