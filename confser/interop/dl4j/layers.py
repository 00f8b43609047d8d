"""Translations of layers.

One gives a layer, or a chain of them in which all but the main one have a name, such as "last".
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from confser import nn
from confser import preprocessors as pp
from confser.interop.dl4j.java import BUILT_IN, JavaObject, plain, translates
from confser.interop.dl4j.layouts import WRAPPED, kernel_of, slope_shape
from confser.interop.dl4j.parts import channels_last
from confser.nn.core.shapes import spatial_axes

RANKS: dict[str, int] = {}
"""How many axes of time or space each class's input has, where the class says so."""

# Read elsewhere, or without effect. Old releases give every layer all of them.
_COMMON_KEYS = """
    layerName nin nout activationFn hasBias lossFn pretrain legacyBatchScaledL2 dataType
    iupdater updater biasUpdater regularization regularizationBias constraints idropout weightNoise
    gradientNormalization gradientNormalizationThreshold
    weightInitFn weightInitFnRecurrent weightInitRecurrent distRecurrent biasInit gainInit visibleBiasInit
    rnnDataFormat rnndataFormat cnn2dDataFormat cnn2DFormat dataFormat format timeDistributedFormat
    convolutionType defaultValueOverriden defaultValueOverridden
"""
_POOLING = {"MAX": "max", "AVG": "average", "SUM": "sum", "PNORM": "norm"}


def chain_of(java: JavaObject, input_type: pp.InputType) -> list[Any]:
    java.input_type = input_type
    java.ignore(*_COMMON_KEYS.split())
    result = java.translated()
    chain = result if isinstance(result, list) else [result]
    if not all(isinstance(layer, nn.Vertex | pp.InputPreProcessor) for layer in chain):
        raise java.error(f"the class {java.java_class!r} is no layer")
    return [layer if isinstance(layer, nn.Vertex) else nn.Preprocessing(layer) for layer in chain]


def wrappers_and_core(java: JavaObject) -> tuple[list[str], JavaObject]:
    """The wrappers' classes, and the layer inside them, which holds sizes and training settings."""
    wrappers = []
    while java.own_name in WRAPPED:
        wrappers.append(java.name)
        java = java.child(WRAPPED[java.name])
    return wrappers, java


def takes_channels_last(core: JavaObject) -> bool | None:
    """The layout in which DL4J reads the layer's input. None for a layer that takes any."""
    if core.own_name == "GlobalPoolingLayer":
        return 1 in core.get("poolingDimensions", ())
    if not RANKS.get(core.own_name or ""):
        return None
    if core.name == "EmbeddingSequenceLayer":
        return False
    return channels_last(core, "rnnDataFormat", "dataFormat", "format", "cnn2dDataFormat")


def _by_rank(translation: Callable[[JavaObject], Any], **ranks: int) -> None:
    BUILT_IN.update(dict.fromkeys(ranks, translation))
    RANKS.update(ranks)


def _activation(java: JavaObject) -> Any:
    return java.part("activationFn")


def _dense(java: JavaObject) -> nn.Layer:
    if java.name == "CenterLossOutputLayer":
        java.ignore("alpha", "lambda", "gradientCheck")
    fields: dict[str, Any] = {"layer_norm": True, "epsilon": 0} if java.get("hasLayerNorm") else {}
    return nn.Dense(java["nout"], _activation(java), bias=java.get("hasBias", True), **fields)


def _embedding(java: JavaObject) -> list[nn.Layer]:
    java.ignore("inputLength", "inferInputLength")
    layer = nn.Embedding(java["nin"], java["nout"], _activation(java), bias=java.get("hasBias", True))
    if channels_last(java, "outputFormat"):
        return [layer, nn.Preprocessing(pp.Permute([2, 1], channels_last=True), name="steps first")]
    return [layer]


def _autoencoder(java: JavaObject) -> nn.Layer:
    java.context.steps.add("run.pretrain would minimize MSE, with no sparsity penalty", java.layer)
    java.ignore("sparsity", "lossFunction", "customLossFunction", "preTrainIterations")
    activation, corruption = _activation(java), java.get("corruptionLevel", 0)
    return nn.AutoEncoder(java["nout"], activation, corruption=corruption, loss=nn.MSE(activation=activation))


def _variational_encoder(java: JavaObject) -> list[nn.Layer]:
    java.ignore("decoderLayerSizes", "outputDistribution", "numSamples")
    java.ignore("lossFunction", "customLossFunction", "preTrainIterations")
    java.caveat(
        "a variational autoencoder is only its encoder here; read_weights, or converting the zip to .npz, "
        "gives the other weights"
    )
    sizes = enumerate(java["encoderLayerSizes"])
    hidden = [nn.Dense(units, _activation(java), name=f"encoder{index}") for index, units in sizes]
    return [*hidden, nn.Dense(java["nout"], java.part("pzxActivationFn", nn.Identity()))]


def _activation_layer(java: JavaObject) -> nn.Layer:
    return nn.ActivationLayer(_activation(java))


def _multiplication(java: JavaObject) -> nn.Layer:
    return nn.ElementWiseAffine(_activation(java), bias=java.get("hasBias", True))


@translates("PReLULayer")
def _prelu(java: JavaObject) -> nn.Layer:
    return nn.PReLU(slope_shape(java), initial_slope=0)


_by_rank(_multiplication, ElementWiseMultiplicationLayer=0)
_by_rank(_dense, DenseLayer=0, OutputLayer=0, CenterLossOutputLayer=0, RnnOutputLayer=1)
_by_rank(_embedding, EmbeddingLayer=0, EmbeddingSequenceLayer=1)
_by_rank(_autoencoder, AutoEncoder=0)
_by_rank(_variational_encoder, VariationalAutoencoder=0)
_by_rank(_activation_layer, RnnLossLayer=1, CnnLossLayer=2, Cnn3DLossLayer=3)
# The noise of a DropoutLayer is added as every layer's is.
BUILT_IN.update(
    ActivationLayer=_activation_layer,
    LossLayer=_activation_layer,
    DropoutLayer=plain(nn.ActivationLayer, activation=nn.Identity()),
)


def _window(java: JavaObject) -> dict[str, Any]:
    """A 1D layer has two numbers for each setting, of which the first counts."""
    rank = RANKS[java.name]
    java.ignore("mode", "convolutionDim")
    cells = java["padding"][:rank]
    margins = cells if any(cells) else "valid"
    modes = {"Truncate": margins, "Strict": margins, "Same": "same", "Causal": "causal"}
    return {
        "kernel": kernel_of(java, rank),
        "stride": java["stride"][:rank],
        "dilation": java.get("dilation", [1] * rank)[:rank],
        "padding": java.choice("convolutionMode", modes, "Truncate"),
    }


def _filtering(cls: Any, java: JavaObject) -> Any:
    fields = _window(java)
    if cls is not nn.DepthwiseConvolution:
        fields["filters"] = java["nout"]
    if cls in (nn.DepthwiseConvolution, nn.SeparableConvolution):
        fields["multiplier"] = java["depthMultiplier"]
    return cls(activation=_activation(java), bias=java.get("hasBias", True), **fields)


def _reduction(java: JavaObject) -> dict[str, Any]:
    java.ignore("pnorm", "eps")
    kind = java.choice("poolingType", _POOLING)
    return {"kind": kind, "p": java["pnorm"]} if kind == "norm" else {"kind": kind}


def _pooling(java: JavaObject) -> nn.Layer:
    counts = java.get("avgPoolIncludePadInDivisor", False) and java["poolingType"] == "AVG"
    return nn.Pooling(count_padding=counts, **_window(java), **_reduction(java))


@translates("GlobalPoolingLayer")
def _global_pooling(java: JavaObject) -> list[nn.Layer]:
    axes, pooling = spatial_axes(java.input_type), nn.GlobalPooling(**_reduction(java))
    if sorted(java.get("poolingDimensions", axes)) != list(axes):
        raise java.error(f"confser pools the axes {list(axes)} together, not {java['poolingDimensions']}")
    if java.get("collapseDimensions", True):
        return [pooling]
    shape = [1 if axis in axes else -1 for axis in range(1, len(axes) + 2)]
    return [pooling, nn.Preprocessing(pp.Reshape(shape, channels_last=1 in axes), name="axes")]


def _border(cls: Callable[..., nn.Layer], key: str, java: JavaObject) -> nn.Layer:
    cells = java[key]
    return cls(cells) if len(cells) == RANKS[java.name] else cls(cells[::2], cells[1::2])


def _upsampling(java: JavaObject) -> nn.Layer:
    size = java["size"]
    return nn.Upsampling(size if isinstance(size, int) else size[: RANKS[java.name]])


_by_rank(partial(_filtering, nn.Convolution), Convolution1DLayer=1, ConvolutionLayer=2, Convolution3D=3)
_by_rank(partial(_filtering, nn.Convolution), Convolution1D=1, Convolution2D=2)
_by_rank(partial(_filtering, nn.DepthwiseConvolution), DepthwiseConvolution2D=2)
_by_rank(partial(_filtering, nn.SeparableConvolution), SeparableConvolution2D=2)
_by_rank(partial(_filtering, nn.TransposedConvolution), Deconvolution2D=2, Deconvolution3D=3)
_by_rank(_pooling, Subsampling1DLayer=1, SubsamplingLayer=2, Subsampling3DLayer=3, Pooling1D=1, Pooling2D=2)
_by_rank(
    partial(_border, nn.ZeroPadding, "padding"),
    ZeroPadding1DLayer=1,
    ZeroPaddingLayer=2,
    ZeroPadding3DLayer=3,
)
_by_rank(partial(_border, nn.Cropping, "cropping"), Cropping1D=1, Cropping2D=2, Cropping3D=3)
_by_rank(_upsampling, Upsampling1D=1, Upsampling2D=2, Upsampling3D=3)


@translates("BatchNormalization")
def _batch_norm(java: JavaObject) -> list[nn.Layer]:
    java.ignore("useLogStd", "useBatchMean", "n")
    if not java.get("minibatch", True):
        java.caveat("batch norm keeps running averages, not the statistics of the last batch alone")
    if not java.get("hasStatistics", True):
        text = "this release saved no running statistics for batch norm, so they start at 0 and 1"
        java.context.prediction_caveats.add(text, java.layer)
    locked, gamma, beta = java.get("lockGammaBeta"), java.get("gamma", 1), java.get("beta", 0)
    layer = nn.BatchNorm(epsilon=java.get("eps", 1e-5), decay=java["decay"], affine=not locked)
    if not locked or (gamma, beta) == (1, 0):
        return [layer]
    if gamma == 1 or beta == 0:
        text = "DL4J can skip a locked gamma or beta if the other has its default, and confser applies both"
        java.context.prediction_caveats.add(text, java.layer)
    return [layer, nn.Scale(gamma, beta, name="scale")]


def _local_response_norm(java: JavaObject) -> nn.Layer:
    size = int(java["n"]) // 2 * 2 + 1
    return nn.LocalResponseNorm(size, alpha=java["alpha"], beta=java["beta"], k=java["k"])


def _lstm(java: JavaObject) -> nn.Layer:
    layer = nn.LSTM(
        java["nout"],
        _activation(java),
        gate_activation=java.part("gateActivationFn", nn.Sigmoid()),
        peepholes=java.name != "LSTM",
        forget_bias=java.get("forgetGateBiasInit", 1),
    )
    return nn.Bidirectional(layer, "sum") if java.name == "GravesBidirectionalLSTM" else layer


def _simple_rnn(java: JavaObject) -> nn.Layer:
    if java.get("hasLayerNorm"):
        raise java.error("confser's SimpleRNN has no layer norm")
    return nn.SimpleRNN(java["nout"], _activation(java))


_by_rank(_local_response_norm, LocalResponseNormalization=2)
_by_rank(_lstm, LSTM=1, GravesLSTM=1, GravesBidirectionalLSTM=1)
_by_rank(_simple_rnn, SimpleRnn=1)


@translates("FrozenLayer", "FrozenLayerWithBackprop", "TimeDistributed")
def _wrapped(java: JavaObject) -> list[Any]:
    java.ignore("timeAxis")
    return chain_of(java.child(WRAPPED[java.name]), java.input_type)


@translates("LastTimeStep")
def _last_time_step(java: JavaObject) -> list[Any]:
    return [*_wrapped(java), nn.LastTimeStep(name="last")]


@translates("Bidirectional")
def _bidirectional(java: JavaObject) -> nn.Layer:
    forward, backward = _wrapped(java), chain_of(java.child("bwd"), java.input_type)
    last_step = isinstance(forward[-1], nn.LastTimeStep)
    if forward != backward or len(forward) != 1 + last_step or not isinstance(forward[0], nn.RecurrentLayer):
        raise java.error("confser's Bidirectional runs one plain recurrent layer in both directions")
    modes: dict[str, Any] = {"CONCAT": "concatenate", "ADD": "sum", "MUL": "product", "AVERAGE": "average"}
    return nn.Bidirectional(forward[0], java.choice("mode", modes), last_step=last_step)
