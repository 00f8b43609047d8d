"""How each layer's parameters lie in coefficients.bin, and how they become confser's."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from confser.errors import Remedy
from confser.interop.dl4j.java import REGISTERED_LAYOUTS, JavaObject, Translation, blaming
from confser.preprocessors.workspace import Array

Convert = Callable[[Array], Array]
Kind = Literal["weight", "bias", "unpenalized", "statistic"]

WRAPPED = {
    "FrozenLayer": "layer",
    "FrozenLayerWithBackprop": "underlying",
    "LastTimeStep": "underlying",
    "TimeDistributed": "underlying",
    "MaskZeroLayer": "underlying",
    "Bidirectional": "fwd",
}
# DL4J's columns are the candidate, then the forget, output and input gates.
_GATE_ORDER = (3, 1, 2, 0)


class Block(NamedTuple):
    """One parameter of a DL4J layer, as it lies in the model's flat array.

    Attributes:
        key: DL4J's name for it, such as `"W"`.
        shape: Its shape in DL4J.
        target: confser's name for it, such as `"weight"`. Or a mapping from several names to the functions
            that make each from DL4J's array.
        order: `"C"` if it is stored row by row, or `"F"` if column by column.
        kind: What it is to DL4J's updaters and penalties: a `"weight"`, a `"bias"`, an `"unpenalized"`
            parameter, or a `"statistic"`, which is not trained.
        pretrain_only: Whether only pretraining changes it.
    """

    key: str
    shape: tuple[int, ...]
    target: str | Mapping[str, Convert]
    order: Literal["C", "F"] = "C"
    kind: Kind = "weight"
    pretrain_only: bool = False
    keeps_axes: bool = True
    """Whether an axis that a constraint names means the same after the conversion."""

    @property
    def size(self) -> int:
        """How many values it has."""
        return math.prod(self.shape)

    @property
    def targets(self) -> Mapping[str, Convert]:
        """`target`, always as a mapping."""
        return {self.target: np.asarray} if isinstance(self.target, str) else self.target

    def converted(self, flat: Array) -> dict[str, Array]:
        """confser's arrays by name, given its part of the flat array."""
        values = flat.reshape(self.shape, order=self.order)
        return {name: convert(values) for name, convert in self.targets.items()}

    def renamed(self, key: str, prefix: str) -> "Block":
        """A copy with another key, and a prefix before each of confser's names."""
        return self._replace(key=key, target={prefix + name: how for name, how in self.targets.items()})


def blocks_of(java: JavaObject) -> list[Block] | None:
    """In storage order. None if the layout is not known."""
    if java.own_name in WRAPPED:
        inner = blocks_of(java.child(WRAPPED[java.name]))
        return _both_ways(inner, "f{}", "b{}") if inner and java.name == "Bidirectional" else inner
    layout = java.lookup(REGISTERED_LAYOUTS, _LAYOUTS)
    with blaming(java.path):
        if isinstance(layout, str):
            layout = _LAYOUTS[layout]
        return None if layout is None else list(layout(java))


def kernel_of(java: JavaObject, rank: int) -> tuple[int, ...]:
    kernel = tuple(java["kernelSize"][:rank])
    if len(kernel) != rank or not all(type(size) is int and size > 0 for size in kernel):
        raise java.error(f"kernelSize is {java['kernelSize']!r}, but must hold {rank} whole numbers from 1")
    return kernel


def _both_ways(blocks: Sequence[Block], forward: str, backward: str) -> list[Block]:
    directions = ((forward, "forward_"), (backward, "backward_"))
    return [block.renamed(key.format(block.key), prefix) for key, prefix in directions for block in blocks]


def _bias(java: JavaObject, size: int) -> list[Block]:
    return [Block("b", (size,), "bias", kind="bias")] if java.get("hasBias", True) else []


def _affine(inputs: int, units: int) -> list[Block]:
    return [Block("W", (inputs, units), "weight", "F"), Block("b", (units,), "bias", kind="bias")]


def _dense(java: JavaObject) -> list[Block]:
    units = java.size("nout")
    gain = [Block("g", (units,), "gain")] if java.get("hasLayerNorm") else []
    return [Block("W", (java.size("nin"), units), "weight", "F"), *_bias(java, units), *gain]


def _autoencoder(java: JavaObject) -> list[Block]:
    return [*_dense(java), Block("vb", (java.size("nin"),), "visible_bias", kind="bias", pretrain_only=True)]


def _center_loss(java: JavaObject) -> list[Block]:
    return [*_dense(java), Block("cL", (java.size("nout"), java.size("nin")), "centers", kind="statistic")]


def _convolution(rank: int, java: JavaObject) -> list[Block]:
    filters = java.size("nout")
    return [*_bias(java, filters), Block("W", (filters, java.size("nin"), *kernel_of(java, rank)), "weight")]


def _convolution_1d(java: JavaObject) -> list[Block]:
    *bias, weight = _convolution(1, java)
    context = java.context
    if context.flat_coefficients:
        newer = True
    elif "rnnDataFormat" not in java.fields or not context.has_weights or weight.size in weight.shape:
        newer = False
    elif context.conv1d_release is None:
        raise java.error(
            "DL4J changed the order of these weights after 1.0.0-beta7, and the file does not show which it "
            "has",
            Remedy(
                "conv1d_release",
                'pass conv1d_release="beta7", or conv1d_release="M1" if 1.0.0-M1 or later wrote it',
            ),
        )
    else:
        newer = context.conv1d_release == "M1"
    return [*bias, Block("W", weight.shape[::-1], {"weight": np.transpose}) if newer else weight]


def _by_channel(axes: tuple[int, ...], values: Array) -> Array:
    """(channels·multiplier, 1, height, width), given where those four axes are."""
    moved = values.transpose(axes)
    return moved.reshape(-1, 1, *moved.shape[2:])


def _depthwise(java: JavaObject) -> list[Block]:
    channels, multiplier = java.size("nin"), java.size("depthMultiplier")
    shape, target = (
        (*kernel_of(java, 2), channels, multiplier),
        {"weight": partial(_by_channel, (2, 3, 0, 1))},
    )
    return [*_bias(java, channels * multiplier), Block("W", shape, target, keeps_axes=False)]


def _separable(java: JavaObject) -> list[Block]:
    channels, multiplier, filters = java.size("nin"), java.size("depthMultiplier"), java.size("nout")
    shape, target = (
        (multiplier, channels, *kernel_of(java, 2)),
        {"weight": partial(_by_channel, (1, 0, 2, 3))},
    )
    pointwise = Block("pW", (filters, channels * multiplier), "pointwise_weight")
    return [*_bias(java, filters), Block("W", shape, target, keeps_axes=False), pointwise]


def _deconvolution_2d(java: JavaObject) -> list[Block]:
    filters = java.size("nout")
    return [*_bias(java, filters), Block("W", (java.size("nin"), filters, *kernel_of(java, 2)), "weight")]


def _deconvolution_3d(java: JavaObject) -> list[Block]:
    shape = (*kernel_of(java, 3), java.size("nout"), java.size("nin"))
    weight = Block("W", shape, {"weight": lambda values: values.transpose(4, 3, 0, 1, 2)}, keeps_axes=False)
    return [*_bias(java, java.size("nout")), weight]


def _simple_rnn(java: JavaObject) -> list[Block]:
    units = java.size("nout")
    weight, bias = _affine(java.size("nin"), units)
    gain = [Block("g", (2 * units,), "gain")] if java.get("hasLayerNorm") else []
    return [weight, Block("RW", (units, units), "recurrent_weight", "F"), bias, *gain]


def _lstm(peepholes: bool, java: JavaObject) -> list[Block]:
    units = java.size("nout")

    def gates(values: Array) -> Array:
        return np.concatenate(
            [values[..., gate * units : (gate + 1) * units] for gate in _GATE_ORDER], axis=-1
        )

    recurrent: dict[str, Convert] = {"recurrent_weight": gates}
    if peepholes:
        # The last three columns belong to the forget, output and input gates.
        recurrent["peephole_weight"] = lambda values: values[:, [-1, -3, -2]].T
    return [
        Block("W", (java.size("nin"), 4 * units), {"weight": gates}, "F"),
        Block("RW", (units, 4 * units + 3 * peepholes), recurrent, "F", keeps_axes=not peepholes),
        Block("b", (4 * units,), {"bias": gates}, kind="bias"),
    ]


def _batch_norm(java: JavaObject) -> list[Block]:
    shape = (java.size("nout"),)
    blocks = []
    if not java.get("lockGammaBeta"):
        blocks += [
            Block(key, shape, name, kind="unpenalized")
            for key, name in (("gamma", "gain"), ("beta", "shift"))
        ]
    if not java.get("hasStatistics", True):
        return blocks

    def variance(values: Array) -> Array:
        if java.get("useLogStd"):
            return np.power(10, 2 * values.astype(np.float64))
        return values - np.float64(java["eps"]) if java.context.epsilon_in_variance else values

    key = "log10stdev" if java.get("useLogStd") else "var"
    mean = Block("mean", shape, "mean", kind="statistic")
    return [*blocks, mean, Block(key, shape, {"variance": variance}, kind="statistic")]


def _distribution_size(distribution: JavaObject, size: int) -> int:
    if distribution.name.startswith("Composite"):
        parts = zip(
            distribution.children("reconstructionDistributions"),
            distribution["distributionSizes"],
            strict=True,
        )
        return sum(_distribution_size(*part) for part in parts)
    return 2 * size if distribution.name.startswith("Gaussian") else size


def _variational(java: JavaObject) -> list[Block]:
    encoder = [java.size("nin"), *java["encoderLayerSizes"]]
    decoder = [java.size("nout"), *java["decoderLayerSizes"]]
    outputs = _distribution_size(java.child("outputDistribution"), encoder[0])
    supervised = [
        *((f"e{index}", f"encoder{index}/", sizes) for index, sizes in enumerate(pairwise(encoder))),
        ("pZXMean", "", (encoder[-1], decoder[0])),
    ]
    generative = [
        ("pZXLogStd2", "log_variance/", (encoder[-1], decoder[0])),
        *((f"d{index}", f"decoder{index}/", sizes) for index, sizes in enumerate(pairwise(decoder))),
        ("pXZ", "reconstruction/", (decoder[-1], outputs)),
    ]
    return [
        block.renamed(key + block.key, prefix)._replace(pretrain_only=layers is generative)
        for layers in (supervised, generative)
        for key, prefix, sizes in layers
        for block in _affine(*sizes)
    ]


def _self_attention(java: JavaObject) -> list[Block]:
    if not java.get("projectInput"):
        return []
    heads, size = java.size("nheads"), java.size("headSize")
    names = {"Wq": "query_weight", "Wk": "key_weight", "Wv": "value_weight"}
    projections = [Block(key, (heads, size, java.size("nin")), name) for key, name in names.items()]
    return [*projections, Block("Wo", (heads * size, java.size("nout")), "output_weight")]


def slope_shape(java: JavaObject) -> tuple[int, ...]:
    shared = java.get("sharedAxes", ())
    return tuple(1 if axis in shared else size for axis, size in enumerate(java["inputShape"], 1))


def _multiplication(java: JavaObject) -> list[Block]:
    return [Block("W", (java.size("nin"),), "gain"), *_bias(java, java.size("nout"))]


_WITHOUT_PARAMETERS = """
    ActivationLayer DropoutLayer LossLayer RnnLossLayer CnnLossLayer Cnn3DLossLayer Yolo2OutputLayer
    SubsamplingLayer Subsampling1DLayer Subsampling3DLayer Pooling1D Pooling2D GlobalPoolingLayer
    ZeroPaddingLayer ZeroPadding1DLayer ZeroPadding3DLayer Cropping1D Cropping2D Cropping3D
    Upsampling1D Upsampling2D Upsampling3D LocalResponseNormalization
    SpaceToDepthLayer SpaceToBatchLayer RepeatVector MaskLayer
"""
_DENSE = "DenseLayer OutputLayer RnnOutputLayer EmbeddingLayer EmbeddingSequenceLayer"
_LAYOUTS: dict[str, Translation] = {
    **dict.fromkeys(_WITHOUT_PARAMETERS.split(), lambda _: []),
    **dict.fromkeys(_DENSE.split(), _dense),
    **dict.fromkeys(("AutoEncoder", "RBM"), _autoencoder),
    **dict.fromkeys(("Convolution1DLayer", "Convolution1D"), _convolution_1d),
    **dict.fromkeys(("ConvolutionLayer", "Convolution2D"), partial(_convolution, 2)),
    "Convolution3D": partial(_convolution, 3),
    "DepthwiseConvolution2D": _depthwise,
    "SeparableConvolution2D": _separable,
    "Deconvolution2D": _deconvolution_2d,
    "Deconvolution3D": _deconvolution_3d,
    "SimpleRnn": _simple_rnn,
    "LSTM": partial(_lstm, False),
    "GravesLSTM": partial(_lstm, True),
    "GravesBidirectionalLSTM": lambda java: _both_ways(_lstm(True, java), "{}F", "{}B"),
    "BatchNormalization": _batch_norm,
    "CenterLossOutputLayer": _center_loss,
    "VariationalAutoencoder": _variational,
    "SelfAttentionLayer": _self_attention,
    "PReLULayer": lambda java: [Block("W", slope_shape(java), "slope", "F")],
    "ElementWiseMultiplicationLayer": _multiplication,
}
