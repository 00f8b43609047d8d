"""From DL4J's layers to confser's nodes and losses."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from confser import nn
from confser import preprocessors as pp
from confser.errors import ConfigError, listing
from confser.interop.dl4j.inputs import input_type
from confser.interop.dl4j.java import JavaObject, blaming
from confser.interop.dl4j.layers import RANKS, chain_of, takes_channels_last, wrappers_and_core
from confser.interop.dl4j.layouts import blocks_of
from confser.interop.dl4j.stand_ins import UnknownLoss
from confser.interop.dl4j.topology import Entry, Topology
from confser.nn.core.shapes import feature_count, spatial_axes
from confser.nn.graph.model import unused_name
from confser.serial import replace

FREEZERS = {"FrozenLayer", "FrozenLayerWithBackprop"}

# DL4J hands a network-wide dropout to these too, but they never apply it.
_WITHOUT_DROPOUT = (
    *("BatchNormalization", "LocalResponse", "Embedding", "GlobalPooling", "ZeroPadding", "Cropping"),
    *("LossLayer", "RnnLossLayer", "CnnLossLayer", "Cnn3DLossLayer"),
)
_WITHOUT_DROPOUT_FROM_BETA4 = ("SubsamplingLayer", "Subsampling1DLayer", "Pooling1D", "Pooling2D")


class Structure:
    """The nodes, each after those that it reads, and a loss for each output."""

    def __init__(self, topology: Topology, input_types: Mapping[str, pp.InputType]) -> None:
        if unknown := [name for name in input_types if name not in topology.inputs]:
            raise ConfigError(f"input_types: there is no {listing(unknown)}, only {listing(topology.inputs)}")
        self._topology = topology
        self.types = {name: input_types.get(name) or input_type(name, topology) for name in topology.inputs}
        self.nodes: dict[str, nn.Node] = {}
        self._ends = {name: name for name in topology.inputs}
        self._taken = {*topology.inputs, *(entry.name for entry in topology.entries)}
        self._read = {source for entry in topology.entries for source in entry.inputs}
        self._losses: dict[str, nn.Loss] = {}
        for entry in topology.entries:
            with blaming(entry.java.path):
                self._add_entry(entry)
        self.losses = [
            self._losses.get(name, UnknownLoss("an input is an output")) for name in topology.outputs
        ]
        self.outputs = [self._ends[name] for name in topology.outputs]

    def model(self, training: Mapping[str, nn.LayerTraining]) -> nn.Model:
        """`training` is by the names of the nodes."""
        nodes = [
            replace(node, layer=replace(node.layer, training=training[name])) if name in training else node
            for name, node in self.nodes.items()
        ]
        inputs = [nn.Input(name, self.types[name]) for name in self._topology.inputs]
        if self._topology.sequential:
            return nn.Sequential([replace(node.layer, name=node.name) for node in nodes], inputs[0].type)
        return nn.Graph(inputs, nodes, self.outputs)

    def _add_entry(self, entry: Entry) -> None:
        wrappers, core = wrappers_and_core(entry.java)
        frozen = not FREEZERS.isdisjoint(wrappers)
        sources = [self._ends[name] for name in entry.inputs]
        if core.own_name == "DuplicateToTimeSeriesVertex":
            sources.append(core.choice("inputName", {name: name for name in self._topology.inputs}))
        if entry.conf is not None:
            if len(sources) > 1:
                sources = [self._add(entry, "merge", nn.Merge(), sources)]
            sources = [self._prepare(entry, core, sources[0])]
            if not frozen and (noise := _dropout(entry.conf, core)):
                if core.own_name == "DropoutLayer":
                    chain_of(entry.java, self.types[sources[0]])
                    self._end(entry, core, [noise], sources)
                    return
                sources = [self._add(entry, "dropout", noise, sources)]
        chain = chain_of(entry.java, self.types[sources[0]])
        self._end(entry, core, [replace(layer, inference_mode=frozen) for layer in chain], sources)

    def _end(self, entry: Entry, core: JavaObject, chain: list[Any], sources: list[str]) -> None:
        if entry.name in self._topology.outputs:
            activation: nn.Activation = nn.Identity()
            # Where no other layer needs it, the loss holds the activation.
            if core.get("lossFn") and entry.name not in self._read and hasattr(chain[-1], "activation"):
                activation, chain[-1] = chain[-1].activation, replace(chain[-1], activation=activation)
            self._losses[entry.name] = _loss(core, activation)
        for layer in chain:
            sources = [self._add(entry, layer.name, replace(layer, name=None), sources)]
        self._ends[entry.name] = sources[0]

    def _prepare(self, entry: Entry, core: JavaObject, source: str) -> str:
        """Add what makes the layer's input of `source`, and check that against the layer's own size."""
        preprocessor = None if entry.preprocessor is None else entry.preprocessor.translated()
        size = None if core.name.startswith("Embedding") else core.get("nin")
        if size and RANKS.get(core.own_name or "") == 0 and len(spatial_axes(self.types[source])) > 1:
            preprocessor = _flattening(preprocessor, size, core)
        if preprocessor is not None:
            source = self._add(entry, "input", nn.Preprocessing(preprocessor), [source])
        kind, last = self.types[source], takes_channels_last(core)
        if spatial_axes(kind) and last is not None and last != (kind.feature_axis != 1):
            # DL4J reads the axes as the layer says, whatever they meant before.
            relabel = pp.Permute(list(range(1, len(kind.shape) + 1)), channels_last=last)
            source = self._add(entry, "layout", nn.Preprocessing(relabel), [source])
        given = feature_count(self.types[source])
        if size and size != given and blocks_of(core):
            raise core.error(f"nin is {size}, but the layer is given {given} features")
        return source

    def _add(self, entry: Entry, part: str | None, layer: nn.Vertex, sources: Sequence[str]) -> str:
        name = entry.name if part is None else unused_name(f"{entry.name}/{part}", self._taken)
        self._taken.add(name)
        types = [self.types[source] for source in sources]
        if isinstance(layer, nn.Layer) and (preprocessor := layer.preprocessor(types[0])):
            types[0] = preprocessor.output_type(types[0])
        self.types[name] = layer.combined_type(types)
        self.nodes[name] = nn.Node(name, layer, sources)
        return name


def _flattening(preprocessor: Any, size: int, core: JavaObject) -> Any:
    """Old files may have no flattening in front of a dense layer, or one with the wrong sizes."""
    if isinstance(preprocessor, pp.CnnToFeedForward):
        if (
            math.prod(one or 0 for one in (preprocessor.channels, preprocessor.height, preprocessor.width))
            == size
        ):
            return preprocessor
    elif preprocessor is not None:
        return preprocessor
    core.context.steps.add("images are flattened to the size that the dense layer takes", core.layer)
    return pp.Reshape([size])


def _dropout(conf: JavaObject, core: JavaObject) -> nn.Layer | None:
    if core.get("weightNoise"):
        core.caveat("weight noise and DropConnect are not applied")
    if not core.get("idropout") or (core.own_name or "").startswith(_WITHOUT_DROPOUT):
        return None
    if core.own_name in _WITHOUT_DROPOUT_FROM_BETA4 and "dataType" in conf.fields:
        return None
    try:
        noise: nn.Layer = core.part("idropout")
    except ConfigError as error:
        core.caveat(f"dropout is not applied, because of {error}")
        return None
    if getattr(noise, "rate", None) == 0:
        return None
    core.caveat("DL4J saves no random generator, so dropout draws other values")
    return noise


def _loss(core: JavaObject, activation: nn.Activation) -> nn.Loss:
    try:
        if core.own_name == "CenterLossOutputLayer":
            raise core.error("confser has no center loss")
        if not core.get("lossFn"):
            raise core.error("this output is no output layer, so it has no loss")
        with blaming(core.path):
            loss: nn.Loss = replace(core.part("lossFn"), activation=activation)
    except ConfigError as error:
        return UnknownLoss(core.context.block(error), activation=activation)
    if isinstance(loss, nn.BinaryCrossEntropy) and isinstance(activation, nn.Softmax):
        core.caveat("DL4J scores a binary cross-entropy after softmax as a categorical one")
    if core.own_name == "LossLayer" and activation != nn.Identity():
        core.caveat("DL4J may score a LossLayer after overwriting its input; the updates are the same")
    return loss
