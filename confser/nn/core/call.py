"""What a layer is handed for one forward pass and the backward pass that follows it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from confser.errors import ConfigError
from confser.nn.functions.activations import Activation, Identity
from confser.nn.functions.recorded import formulas_of, is_recordable
from confser.optim.engine.formulas import WORTH_A_LOOP
from confser.preprocessors import InputType, Workspace
from confser.preprocessors.workspace import Array as Array

__all__ = ["Call"]

Generators: TypeAlias = Callable[[str], np.random.Generator]
Carry: TypeAlias = Mapping[str, Mapping[str, Array]]


class Sample(NamedTuple):
    """What a layer's running statistics were taken from."""

    size: int  # how many values of each feature
    mean: Array


class Call:
    """What a layer is handed for one forward pass and the backward pass that follows it.

    All that changes lives here, so that several threads can run one layer. A network makes the calls.

    Args:
        name: The layer's name.
        dtype: The dtype of its arithmetic.
        training: Whether this is a training pass.
        batch_size: The network's batch size, which differs from `len(x)` while time is folded into rows.
        workspace: Where its buffers lie.
        generators: A function from a layer's name to its generator, if there is one.
    """

    input_type: InputType
    """The type of the layer's (first) input."""
    input_types: Sequence[InputType]
    """Those of all its inputs."""
    params: dict[str, Array]
    """The layer's parameters by their short names, C-contiguous and in `dtype`."""
    grads: dict[str, Array]
    """Laid out as `params`. `backward` overwrites every one."""
    mask: Array | None = None
    """True for each real step, shaped (batch, steps); outside sequences, one value for each row."""
    input_masks: Sequence[Array | None] = ()
    """Each input's own mask. `mask` is true where any of these is."""
    carry: Mapping[str, Array] | None = None
    """The state in which the previous piece of the sequence left this layer."""
    next_carry: dict[str, Array] | None = None
    """Set by a recurrent layer: the state for the next piece, in new arrays with the batch first."""
    statistics: dict[str, Array] | None = None
    """Set by a layer that keeps running statistics: their new values, by short name."""
    sample: Sample | None = None
    """Set with `statistics`, by a layer that needs it to join those of the parts of a batch."""
    needs_input_gradient: bool = True
    """Where this is false, `backward` may return None."""
    saved: Any = None
    """Whatever `forward` leaves for `backward`."""

    _rng: np.random.Generator | None = None
    _activated: tuple[Activation, Array, Array, int] | None = None

    def __init__(
        self,
        name: str,
        dtype: np.dtype[Any],
        training: bool,
        batch_size: int,
        workspace: Workspace,
        generators: Generators | None,
    ) -> None:
        self.name = name
        self.dtype = dtype
        self.training = training
        self.batch_size = batch_size
        self.workspace = workspace
        self._generators = generators

    def rng(self) -> np.random.Generator:
        """The layer's own random stream for this pass."""
        if self._rng is None:
            if self._generators is None:
                raise ConfigError(f"layer {self.name!r} draws random numbers in training: pass rng")
            self._rng = self._generators(self.name)
        return self._rng

    def empty(self, key: str, shape: tuple[int, ...], dtype: DTypeLike | None = None) -> Array:
        """A buffer that is reused from pass to pass, and holds anything until it is written."""
        return self.workspace.empty((self.name, key), shape, self.dtype if dtype is None else dtype)

    def zeros(self, key: str, shape: tuple[int, ...]) -> Array:
        """A buffer as from `empty`, filled with zeros."""
        buffer = self.empty(key, shape)
        buffer.fill(0)
        return buffer

    def empty_like(self, key: str, x: Array, dtype: DTypeLike | None = None) -> Array:
        """A buffer whose axes lie in memory as those of `x` do, which keeps elementwise work fast."""
        if x.flags.c_contiguous:
            return self.empty(key, x.shape, dtype)
        order = sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis]))
        buffer = self.empty(key, tuple(x.shape[axis] for axis in order), dtype)
        return buffer.transpose([order.index(axis) for axis in range(x.ndim)])

    def contiguous(self, key: str, x: Array) -> Array:
        """`x` itself if it is C-contiguous, or else a copy that is."""
        if x.flags.c_contiguous:
            return x
        buffer = self.empty(key, x.shape, x.dtype)
        buffer[...] = x
        return buffer

    def activate(self, activation: Activation, z: Array, axis: int = -1, *, overwrite: bool = True) -> Array:
        """Apply an activation, in place where possible, and keep what `activation_gradient` needs."""
        if type(activation) is Identity:
            return z
        # Making a generator takes longer than a small layer does, so only an activation that draws gets one.
        if self.training and type(activation).in_training is not Activation.in_training:
            activation = activation.in_training(self.rng(), z)
        out = z if overwrite and not activation.needs_input else self.empty_like("activated", z)
        a = (
            formulas_of(activation)[0](z, out=out)
            if _is_worth_fusing(activation, z)
            else activation.forward(z, axis, out)
        )
        self._activated = (activation, z, a, axis)
        return a

    def activation_gradient(self, gradient: Array) -> Array:
        """Take a gradient back through `activate`. The result may be `gradient` itself."""
        if self._activated is None:
            return gradient
        activation, z, a, axis = self._activated
        out = self.empty_like("activation gradient", a)
        if _is_worth_fusing(activation, a):
            return formulas_of(activation)[1](a, gradient, out=out)
        return activation.backward(z, a, gradient, axis, out)

    def inner(self, prefix: str) -> "Call":
        """The call for a layer inside this one, which owns the parameters whose names start with `prefix`."""
        workspace = self.workspace.scope((self.name, prefix))
        call = Call(self.name, self.dtype, self.training, self.batch_size, workspace, lambda _: self.rng())
        call.input_type, call.input_types = self.input_type, self.input_types
        call.needs_input_gradient = self.needs_input_gradient
        call.params = without_prefix(self.params, prefix)
        return call


def _is_worth_fusing(activation: Activation, z: Array) -> bool:
    # An activation is only a pass or two, so it takes more values than other formulas to gain.
    return z.size >= 4 * WORTH_A_LOOP and is_recordable(activation)


def without_prefix(arrays: Mapping[str, Array], prefix: str) -> dict[str, Array]:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
