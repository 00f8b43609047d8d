"""The graph runtime: forward and backward passes over values that the caller owns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from confser.errors import ConfigError, DataError
from confser.nn.core.call import Array, Call, Carry, Generators, Sample
from confser.nn.graph.feeding import checked_input, masked_input
from confser.nn.graph.model import Model
from confser.nn.graph.wiring import NetworkNode, Wiring, arithmetic_dtype
from confser.preprocessors import Workspace
from confser.serial import Opaque, walk

__all__ = ["Network", "Trace"]

Arrays: TypeAlias = Array | Sequence[ArrayLike]
OptionalArrays: TypeAlias = Array | Sequence[ArrayLike | None] | None


@dataclass(slots=True)
class Trace:
    """The result of [`Network.forward`][confser.nn.Network.forward].

    `outputs` and `values` last until the workspace is used again.

    Attributes:
        outputs: One array for each of the model's outputs.
        masks: For each output, None or an array that is true where the output is real.
        statistics: New values for running statistics, by parameter name. The caller stores them.
        samples: What those were taken from, by layer.
        carry: The last state of each recurrent layer, with the batch first.
        values: Every input, and the output of every node, by name.
        calls: What each node has kept for the backward pass.
    """

    outputs: list[Array] = field(default_factory=list)
    masks: list[Array | None] = field(default_factory=list)
    statistics: dict[str, Array] = field(default_factory=dict)
    samples: dict[str, Sample] = field(default_factory=dict)
    carry: dict[str, dict[str, Array]] = field(default_factory=dict)
    values: dict[str, Array] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list, repr=False)


class Network:
    """A model made ready to run, for a training loop of your own.

    It infers the size of every layer, and inserts a preprocessor where a dense layer follows an image or
    volume, where an image layer follows a `ConvolutionalFlat`, and where a recurrent layer follows vectors or
    images. It holds no values, so several threads may use it at once, each with its own workspace.

    Args:
        model: A `Sequential` or a `Graph`.
        dtype: That of the parameters: float16, float32 or float64. Arithmetic is in at least float32.

    Attributes:
        output_dtype: The dtype of the outputs.
        nodes: The layers with their inferred types, in the order in which they run.
        parameters: A [`ParameterSpec`][confser.nn.ParameterSpec] for each parameter.
        input_names: The names of the inputs, in order.
        input_types: Their types.
        output_names: The names of the outputs, in order.
        output_types: Their types.

    Raises:
        ConfigError: If a layer cannot take its input. The message names the layer.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.Dense(1, name="line")], cs.FeedForward(1)))
        >>> opt = cs.Optimizer({"line/weight": np.zeros((1, 1)), "line/bias": np.zeros(1)}, cs.Sgd(0.25))
        >>> trace = net.forward(opt.params, np.array([[2.0]]), training=True)
        >>> loss, gradient = cs.MSE().loss_and_gradient(trace.outputs[0], [[3.0]])
        >>> net.backward(trace, gradient, opt.grads)
        >>> opt.step()
        >>> loss, opt.params["line/weight"], opt.params["line/bias"]
        (9.0, array([[3.]]), array([1.5]))
    """

    def __init__(self, model: Model, dtype: DTypeLike = np.float32) -> None:
        for path, config in walk(model):
            if isinstance(config, Opaque):
                raise ConfigError(f"{path or 'model'}: cannot run {config.tag!r}, which is not registered")
        self.model = model
        self.dtype = np.dtype(dtype)
        self.output_dtype = arithmetic_dtype(self.dtype)
        graph = model.as_graph()
        wiring = Wiring(graph, self.dtype)
        self.nodes = tuple(wiring.nodes)
        self.parameters = tuple(spec for node in self.nodes for spec in node.parameters.values())
        self.input_names = tuple(input.name for input in graph.inputs)
        self.input_types = tuple(input.type for input in graph.inputs)
        self.output_names = tuple(graph.outputs)
        self.output_types = tuple(wiring.types[name] for name in graph.outputs)
        self._inputs = graph.inputs

    def initial_parameters(self, rng: np.random.Generator) -> dict[str, Array]:
        """Draw each parameter from its default initializer.

        Args:
            rng: The source of the random numbers.

        Returns:
            New arrays, by name.
        """
        return {
            spec.name: spec.initializer.sample(spec.shape, spec.fan_in, spec.fan_out, rng).astype(spec.dtype)
            for spec in self.parameters
        }

    def forward(
        self,
        params: Mapping[str, Array],
        inputs: Arrays,
        masks: OptionalArrays = None,
        training: bool = False,
        rng: Generators | None = None,
        carry: Carry | None = None,
        workspace: Workspace | None = None,
    ) -> Trace:
        """Run the network on a batch.

        Args:
            params: The parameters' values, by name.
            inputs: One array, or a list with one for each input.
            masks: Likewise, with 1 for each real step or example and 0 for padding.
            training: Whether to apply dropout and to use the batch's own statistics.
            rng: A function from a layer's name to its generator. Layers that draw numbers in training need
                it.
            carry: To run a sequence in pieces, pass `{}` with the first piece and then the last trace's
                `carry`.
            workspace: Buffers to reuse. By default every pass has new ones.

        Returns:
            The outputs, and what `backward` needs.

        Raises:
            DataError: If an input, a mask or a parameter has the wrong shape.
            ConfigError: If a layer needs `rng`, and there is none.
        """
        trace, all_masks = self._run(self.nodes, params, inputs, masks, training, rng, carry, workspace)
        for name in self.output_names:
            trace.outputs.append(trace.values[name].astype(self.output_dtype, copy=False))
            trace.masks.append(all_masks.get(name))
        return trace

    def backward(self, trace: Trace, output_gradients: OptionalArrays, grads: Mapping[str, Array]) -> None:
        """Compute the gradients of the parameters.

        Args:
            trace: The result of `forward`.
            output_gradients: The gradient of the output, or a list with one for each. None leaves an output
                out.
            grads: An array for each parameter, by name. They are overwritten, apart from those of running
                statistics and of parameters that a layer uses only in pretraining.

        Raises:
            DataError: If a gradient does not have the shape of its output.
        """
        pending: dict[str, Array] = {}
        given = _listed(output_gradients, len(self.output_names), "output gradient")
        for name, output, values in zip(self.output_names, trace.outputs, given, strict=True):
            if values is not None:
                gradient = np.asarray(values)
                if gradient.shape != output.shape:
                    raise DataError(
                        f"the gradient of output {name!r} has shape {gradient.shape}, not {output.shape}"
                    )
                pending[name] = pending[name] + gradient if name in pending else gradient
        for node, call in zip(reversed(self.nodes), reversed(trace.calls), strict=True):
            if node.parameters or node.needs_input_gradient:
                _backward(node, call, pending, grads)

    def pretrain(
        self,
        layer: str,
        params: Mapping[str, Array],
        inputs: Arrays,
        grads: Mapping[str, Array],
        masks: OptionalArrays = None,
        rng: Generators | None = None,
        workspace: Workspace | None = None,
    ) -> float:
        """Compute one layer's own unsupervised loss and its gradients.

        The layers in front of it run as in prediction.

        Args:
            layer: The name of one of the `pretrainable` layers.
            params: The parameters' values, by name.
            inputs: One array, or a list with one for each input.
            grads: Arrays by name. Only this layer's are overwritten.
            masks: As in `forward`.
            rng: As in `forward`.
            workspace: As in `forward`.

        Returns:
            The loss, as a mean over the batch.

        Raises:
            ConfigError: If the layer cannot be pretrained.
        """
        if layer not in self.pretrainable:
            raise ConfigError(
                f"{layer!r} is not among the layers that can be pretrained: {self.pretrainable}"
            )
        position = [node.name for node in self.nodes].index(layer)
        node = self.nodes[position]
        workspace = Workspace() if workspace is None else workspace
        trace, all_masks = self._run(
            self.nodes[:position], params, inputs, masks, False, rng, None, workspace
        )
        call = Call(layer, node.dtype, True, len(trace.values[self.input_names[0]]), workspace, rng)
        _prepare(node, call, params, all_masks)
        stand_ins = _bind_gradients(node, call, grads, pretraining=True)
        loss = node.layer.pretrain(trace.values[node.inputs[0]].astype(node.dtype, copy=False), call)
        for target, values in stand_ins:
            target[...] = values
        return loss

    @property
    def pretrainable(self) -> list[str]:
        """The layers that `pretrain` takes, in the order in which to train them."""
        return [node.name for node in self.nodes if node.layer.pretrains]

    def _feed(
        self, inputs: Arrays, masks: OptionalArrays, any_length: bool
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        count = len(self._inputs)
        values: dict[str, Array] = {}
        checked_masks: dict[str, Array] = {}
        for input, x in zip(self._inputs, _listed(inputs, count, "input"), strict=True):
            if x is None:
                raise DataError(f"input {input.name!r} is missing")
            values[input.name] = checked_input(input, x, any_length)
        if count > 1 and len({len(x) for x in values.values()}) > 1:
            rows = ", ".join(f"{name!r} has {len(x)}" for name, x in values.items())
            raise DataError(f"the inputs differ in their number of rows: {rows}")
        if masks is not None:
            for input, mask in zip(self._inputs, _listed(masks, count, "mask"), strict=True):
                if mask is not None:
                    values[input.name], checked_masks[input.name] = masked_input(
                        input, values[input.name], mask
                    )
        return values, checked_masks

    def _run(
        self,
        nodes: Sequence[NetworkNode],
        params: Mapping[str, Array],
        inputs: Arrays,
        input_masks: OptionalArrays,
        training: bool,
        rng: Generators | None,
        carry: Carry | None,
        workspace: Workspace | None,
    ) -> tuple[Trace, dict[str, Array]]:
        values, masks = self._feed(inputs, input_masks, any_length=carry is not None)
        trace = Trace(values=values)
        batch_size = len(values[self.input_names[0]])
        workspace = Workspace() if workspace is None else workspace
        for node in nodes:
            name, layer = node.name, node.layer
            call = Call(name, node.dtype, training and not layer.inference_mode, batch_size, workspace, rng)
            if carry:
                call.carry = carry.get(name)
            xs = [values[source] for source in node.inputs]
            if layer.casts_input:
                xs = [x.astype(node.dtype, copy=False) for x in xs]
            try:
                _prepare(node, call, params, masks)
                values[name] = layer.combine(xs, call)
                if call.mask is not None and (mask := layer.output_mask(call.mask, call)) is not None:
                    masks[name] = mask
            except DataError as error:
                raise DataError(f"layer {name!r}: {error}") from None
            if call.statistics:
                trace.statistics.update((f"{name}/{key}", value) for key, value in call.statistics.items())
            if call.sample:
                trace.samples[name] = call.sample
            if call.next_carry:
                trace.carry[name] = call.next_carry
            trace.calls.append(call)
        return trace, masks


def _listed(arrays: OptionalArrays, count: int, what: str) -> Sequence[ArrayLike | None]:
    listed = arrays if isinstance(arrays, (list, tuple)) else (arrays,)
    if len(listed) != count:
        raise DataError(f"the model takes {count} {what}{'s' * (count > 1)}, not {len(listed)}")
    return listed


def _prepare(node: NetworkNode, call: Call, params: Mapping[str, Array], masks: Mapping[str, Array]) -> None:
    call.input_type, call.input_types = node.input_types[0], node.input_types
    call.needs_input_gradient = node.needs_input_gradient
    call.params = {}
    for key, spec in node.parameters.items():
        values = params[spec.name]
        if values.shape != spec.shape:
            raise DataError(f"parameter {spec.name!r} has shape {values.shape}, not {spec.shape}")
        call.params[key] = np.asarray(values, node.dtype, "C")
    call.input_masks = list(map(masks.get, node.inputs))
    for mask in call.input_masks if masks else ():
        if mask is None:
            continue
        if call.mask is not None and call.mask.shape != mask.shape:
            raise DataError(f"its inputs have masks of shapes {call.mask.shape} and {mask.shape}")
        call.mask = mask if call.mask is None else call.mask | mask


def _bind_gradients(
    node: NetworkNode, call: Call, grads: Mapping[str, Array], pretraining: bool = False
) -> list[tuple[Array, Array]]:
    """Fill `call.grads`. Returns (target, stand-in) for each view that the layer cannot write directly."""
    stand_ins = []
    call.grads = {}
    for key, spec in node.parameters.items():
        if spec.role == "statistic" or (spec.pretrain_only and not pretraining):
            continue
        target = call.grads[key] = grads[spec.name]
        if target.dtype != node.dtype or not target.flags.c_contiguous:
            call.grads[key] = call.empty(f"gradient of {key}", spec.shape)
            stand_ins.append((target, call.grads[key]))
    return stand_ins


def _backward(node: NetworkNode, call: Call, pending: dict[str, Array], grads: Mapping[str, Array]) -> None:
    stand_ins = _bind_gradients(node, call, grads)
    gradient = pending.pop(node.name, None)
    if gradient is None:
        for values in call.grads.values():
            values.fill(0)
    else:
        parts = node.layer.distribute(gradient.astype(node.dtype, copy=False), call)
        for source, part in zip(node.inputs, parts, strict=True):
            if part is not None:
                pending[source] = pending[source] + part if source in pending else part
    for target, values in stand_ins:
        target[...] = values
