"""DL4J does not save a network's input types, so they are read off the layers behind each input."""

import math
from collections import deque
from collections.abc import Iterator

from confser import preprocessors as pp
from confser.errors import ConfigError, Remedy
from confser.interop.dl4j.java import blaming
from confser.interop.dl4j.layers import RANKS, takes_channels_last, wrappers_and_core
from confser.interop.dl4j.topology import Entry, Topology
from confser.nn.core.shapes import feature_count, resized
from confser.preprocessors.input_types import lay_out, type_of_shape

# These keep the number of features. Those that RANKS leaves out keep the number of axes too.
_KEEP_FEATURES = (
    *("Activation", "Dropout", "Subsampling", "Pooling", "ZeroPadding", "Cropping", "Upsampling"),
    *("BatchNormalization", "LocalResponse", "ScaleVertex", "ShiftVertex", "ElementWiseVertex"),
    *("LastTimeStepVertex", "GlobalPooling", "PReLU", "L2NormalizeVertex", "StackVertex", "UnstackVertex"),
    *("ReverseTimeSeriesVertex", "DuplicateToTimeSeriesVertex"),
)


def input_type(name: str, topology: Topology) -> pp.InputType:
    if kind := _wanted(name, topology) or _left_by_merge(name, topology):
        return kind
    advice = f"pass it as input_types={{{name!r}: cs.FeedForward(size)}}, or as another input type"
    raise ConfigError(
        f"the file does not show the size of the input {name!r}", remedy=Remedy("input_types", advice, name)
    )


def _wanted(name: str, topology: Topology) -> pp.InputType | None:
    """The type that the layers behind an input or a vertex take, if they say."""
    layout, features = None, None
    for entry in _readers(name, topology):
        core = wrappers_and_core(entry.java)[1]
        with blaming(core.path):
            preprocessor = _first_preprocessor(entry)
            if whole := _taken_by(preprocessor):
                if layout is None:
                    return whole
                features = features or feature_count(whole)
            layout = layout or _layout(entry, preprocessor)
            features = features or (1 if core.name.startswith("Embedding") else core.get("nin"))
        if layout and features:
            break
    rank, last = layout or (0, False)
    return type_of_shape(lay_out(features, (None,) * rank, last), last) if features else None


def _layout(entry: Entry, preprocessor: pp.InputPreProcessor | None) -> tuple[int, bool] | None:
    """How many axes of time or space the entry takes, and whether the channels come last."""
    wrappers, core = wrappers_and_core(entry.java)
    if isinstance(preprocessor, pp.RnnToFeedForward):
        return 1, preprocessor.channels_last
    if isinstance(preprocessor, pp.FeedForwardToRnn) or core.name == "DuplicateToTimeSeriesVertex":
        return 0, False
    if "TimeDistributed" in wrappers or core.name in ("LastTimeStepVertex", "ReverseTimeSeriesVertex"):
        return 1, entry.java.get("rnnDataFormat") == "NWC"
    rank = (
        len(core.get("poolingDimensions", [2])) if core.name == "GlobalPoolingLayer" else RANKS.get(core.name)
    )
    return None if rank is None else (rank, bool(takes_channels_last(core)))


def _left_by_merge(name: str, topology: Topology) -> pp.InputType | None:
    """An input that is merged with others has the features that those do not account for."""
    for entry in topology.entries:
        if (
            entry.java.name == "MergeVertex"
            and name in entry.inputs
            and (total := _wanted(entry.name, topology))
        ):
            sizes = [_features_of(source, topology) for source in entry.inputs if source != name]
            if all(sizes):
                return resized(total, feature_count(total) - sum(sizes))
    return None


def _features_of(name: str, topology: Topology) -> int:
    """How many features an input or a vertex gives; 0 if the file does not show it."""
    entries = {entry.name: entry for entry in topology.entries}
    while name in entries:
        wrappers, core = wrappers_and_core(entries[name].java)
        if not core.name.startswith(_KEEP_FEATURES):
            return 0 if "Bidirectional" in wrappers else int(core.get("nout", 0))
        name = entries[name].inputs[0]
    kind = _wanted(name, topology)
    return feature_count(kind) if kind else 0


def _readers(name: str, topology: Topology) -> Iterator[Entry]:
    """Those that get as many features as the input has, the nearest first."""
    sources, seen = deque([name]), set()
    while sources:
        source = sources.popleft()
        for entry in topology.entries:
            if source in entry.inputs and entry.name not in seen:
                seen.add(entry.name)
                yield entry
                if wrappers_and_core(entry.java)[1].name.startswith(_KEEP_FEATURES):
                    sources.append(entry.name)


def _first_preprocessor(entry: Entry) -> pp.InputPreProcessor | None:
    java = entry.java if entry.java.name.lower().endswith("preprocessor") else entry.preprocessor
    if java is None:
        return None
    if java.own_name == "ReshapePreprocessor":
        shape = java["inputShape"][1 if java.get("hasMiniBatchDimension") else 0 :]
        return pp.Reshape(shape)
    if java.own_name == "TensorFlowCnnToFeedForwardPreProcessor":
        return pp.CnnToFeedForward(java["numChannels"], java["inputHeight"], java["inputWidth"])
    preprocessor: pp.InputPreProcessor = java.translated()
    while isinstance(preprocessor, pp.Composable):
        preprocessor = preprocessor.preprocessors[0]
    return preprocessor


def _taken_by(preprocessor: pp.InputPreProcessor | None) -> pp.InputType | None:
    """The input type of a preprocessor that knows its sizes."""
    match preprocessor:
        case pp.Reshape(shape):
            return type_of_shape(shape)
        case pp.FeedForwardToCnn(int(channels), int(height), int(width)):
            return pp.ConvolutionalFlat(channels, height, width, preprocessor.channels_last)
        case pp.FeedForwardToCnn3D(int(channels), int(depth), int(height), int(width)):
            return pp.FeedForward(math.prod((channels, depth, height, width)))
        case pp.RnnToCnn(int(channels), int(height), int(width)):
            return pp.Recurrent(channels * height * width, None, preprocessor.channels_last)
        case pp.CnnToFeedForward(int(channels), height, width):
            return pp.Convolutional(channels, height, width, preprocessor.channels_last)
        case pp.CnnToRnn(int(channels), height, width):
            return pp.Convolutional(channels, height, width)
        case pp.Cnn3DToFeedForward(int(channels), depth, height, width):
            return pp.Convolutional3D(channels, depth, height, width, preprocessor.channels_last)
    return None
