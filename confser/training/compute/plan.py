"""From a model and a training config to each parameter's first values and settings. All of it is pure."""

import glob
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from confser.errors import ConfigError, DataError, listing
from confser.nn.core.layer import ParameterSpec, Vertex
from confser.nn.functions.activations import Sigmoid, Softmax
from confser.nn.functions.losses import BinaryCrossEntropy, CrossEntropy, Loss
from confser.nn.graph.model import Model, Sequential
from confser.nn.graph.network import Network
from confser.nn.layers.normalization import BatchNorm
from confser.optim import AnyOf, Frozen, InLayer, Named, Parameter, Role, Rule
from confser.preprocessors import FeedForward
from confser.serial import replace
from confser.training.config import TrainingConfig
from confser.training.data.randomness import generator
from confser.training.evaluation.metrics import check_outputs

T = TypeVar("T")


def optimizer_settings(network: Network, config: TrainingConfig, pretraining: bool = False) -> dict[str, Any]:
    """The optimizer's arguments: the run's defaults, then each layer's own settings, then the run's rules."""
    rules = list(_layer_rules(network))
    rules += [replace(rule, note=rule.note or f"rules[{index}]") for index, rule in enumerate(config.rules)]
    if any(spec.role == "statistic" for spec in network.parameters):
        rules.append(Rule(Role("statistic"), updater=Frozen(), note="running statistic"))
    if not pretraining and (names := list(_pretrain_only(network))):
        selector = AnyOf([exactly(name) for name in names])
        rules.append(Rule(selector, updater=Frozen(), note="pretraining only"))
    return {
        "updater": config.updater,
        "regularization": config.regularization,
        "gradient_normalization": config.gradient_normalization,
        "constraints": config.constraints,
        "rules": rules,
        "roles": {spec.name: spec.role for spec in network.parameters},
        "layers": {spec.name: spec.layer for spec in network.parameters},
    }


def exactly(name: str) -> Named:
    return Named(glob.escape(name))


def _layer_rules(network: Network) -> Iterator[Rule]:
    for node in network.nodes:
        if (training := node.layer.training) is not None:
            note = f"layer {node.name}"
            if given := training.given():
                yield Rule(InLayer(node.name), note=note, **given)
            for rule in training.rules:
                yield replace(rule, selector=InLayer(node.name) & rule.selector, note=rule.note or note)


def _pretrain_only(network: Network) -> Iterator[str]:
    for node in network.nodes:
        named = node.layer.training.pretrain_only if node.layer.training else ()
        if unknown := [name for name in named if name not in node.parameters]:
            raise ConfigError(
                f"pretrain_only: {node.name!r} has no {listing(unknown)}, only {listing(node.parameters)}"
            )
        yield from (
            spec.name for name, spec in node.parameters.items() if spec.pretrain_only or name in named
        )


def first_values(
    network: Network, config: TrainingConfig, given: Mapping[str, Any]
) -> dict[str, NDArray[Any]]:
    """Each parameter's values: those `given`, or else drawn from a stream of its own."""
    initializers = {spec.name: spec.initializer for spec in network.parameters}
    if unknown := [name for name in given if name not in initializers]:
        raise DataError(f"the model has no parameter {listing(unknown)}; it has {listing(initializers)}")
    for index, choice in enumerate(config.initializers):
        names = [spec.name for spec in network.parameters if choice.selector.matches(_described(spec))]
        if not names:
            raise ConfigError(
                f"initializers[{index}]: {choice.selector!r} matches none of {listing(initializers)}"
            )
        initializers.update(dict.fromkeys(names, choice.initializer))
    values = {}
    for name, shape, _, _, fan_in, fan_out, *_, dtype in network.parameters:
        if name in given:
            array = given[name]
        else:
            array = initializers[name].sample(
                shape, fan_in, fan_out, generator(config.seed, "initializer", name)
            )
        if np.shape(array) != shape:
            raise DataError(f"parameter {name!r} has shape {shape}, but its values have {np.shape(array)}")
        try:
            with np.errstate(over="raise"):
                values[name] = np.asarray(array, dtype, order="C")
        except FloatingPointError:
            raise DataError(f"parameter {name!r} holds values that are too large for {dtype}") from None
    return values


def _described(spec: ParameterSpec) -> Parameter:
    return Parameter(spec.name, spec.shape, spec.dtype, "C", spec.role, spec.layer)


def one_for_each(setting: T | Sequence[T], names: Sequence[str], field: str) -> list[T]:
    """A setting that is given once for all inputs or outputs, or as a list."""
    if not isinstance(setting, Sequence):
        return [setting] * len(names)
    if len(setting) != len(names):
        raise ConfigError(
            f"{field}: there must be one for each of {listing(names)}, but there are {len(setting)}"
        )
    return list(setting)


def listed(given: Any, kind: type[T], field: str) -> Sequence[T]:
    """An argument that must be a list of `kind`."""
    if not isinstance(given, Sequence) or not all(isinstance(item, kind) for item in given):
        raise ConfigError(f"{field}: {given!r} is not a list of {kind.__name__} objects")
    return given


def losses_of(network: Network, config: TrainingConfig) -> list[Loss]:
    losses: list[Loss] = one_for_each(config.loss, network.output_names, "loss")
    layers = {node.name: node.layer for node in network.nodes}
    for name, loss in zip(network.output_names, losses, strict=True):
        activation = getattr(layers.get(name), "activation", None)
        doubled = (type(loss), type(activation)) in ((CrossEntropy, Softmax), (BinaryCrossEntropy, Sigmoid))
        if doubled and loss.activation is None:
            kind, link = type(loss).__name__, type(activation).__name__
            raise ConfigError(
                f"{kind} takes logits, but layer {name!r} ends in {link}, which would be applied twice; "
                f"to predict probabilities, move it to the loss: {kind}(activation={link}())"
            )
    return losses


def check_fit(network: Network, config: TrainingConfig) -> None:
    """Refuse a config that cannot train this network."""
    losses_of(network, config)
    check_outputs(config.evaluators, network)
    devices = len(config.devices)
    for node in network.nodes if devices > 1 and config.batch_size < 2 * devices else ():
        flat = isinstance(node.output_type, FeedForward)
        if isinstance(node.layer, BatchNorm) and flat and not node.layer.inference_mode:
            raise ConfigError(
                f"devices: {devices} of them leave layer {node.name!r} single rows of the batch of "
                f"{config.batch_size}, which have no variance"
            )


def without_layer_dtypes(model: Model) -> Model:
    def plain(layer: Any) -> Any:
        if isinstance(layer, Vertex) and layer.training is not None:
            return replace(layer, training=replace(layer.training, dtype=None))
        return layer

    if isinstance(model, Sequential):
        return replace(model, layers=[plain(layer) for layer in model.layers])
    graph = model.as_graph()
    return replace(graph, nodes=[replace(node, layer=plain(node.layer)) for node in graph.nodes])
