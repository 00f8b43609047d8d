"""Translations of activations, losses, preprocessors, dropout and initializers."""

from functools import partial
from typing import Any

from confser import nn
from confser import preprocessors as pp
from confser.interop.dl4j.java import BUILT_IN, CLASS, JavaObject, Translation, plain, translates

_ACTIVATIONS: dict[str, Translation] = {
    "Identity": plain(nn.Identity),
    "Sigmoid": plain(nn.Sigmoid),
    "TanH": plain(nn.Tanh),
    "Softmax": plain(nn.Softmax),
    "SoftPlus": plain(nn.Softplus),
    "SoftSign": plain(nn.Softsign),
    "Swish": plain(nn.Swish),
    "Mish": plain(nn.Mish),
    "Cube": plain(nn.Cube),
    "SELU": plain(nn.SELU),
    "ReLU6": plain(nn.ReLU6),
    "HardSigmoid": plain(nn.HardSigmoid, steepness=0.2),
    "HardTanH": plain(nn.HardTanh),
    "RectifiedTanh": plain(nn.RectifiedTanh),
    "RationalTanh": plain(nn.RationalTanh),
    "ReLU": lambda java: nn.ReLU(java.get("threshold", 0), java.get("negativeSlope", 0), java.get("max")),
    "LReLU": lambda java: nn.LeakyReLU(java.get("alpha", 0.01)),
    "ThresholdedReLU": lambda java: nn.ThresholdedReLU(java.get("theta", 1)),
}
BUILT_IN.update({f"Activation{name}": translation for name, translation in _ACTIVATIONS.items()})


@translates("ActivationELU")
def _elu(java: JavaObject) -> nn.Activation:
    if java.get("alpha", 1) != 1:
        java.caveat("DL4J leaves alpha out of ELU's gradient, and confser does not")
    return nn.ELU(java.get("alpha", 1))


@translates("ActivationGELU")
def _gelu(java: JavaObject) -> nn.Activation:
    if not java.get("precise"):
        return nn.GELU("sigmoid")
    text = "DL4J's precise GELU cubes a constant by mistake, which moves it by up to 0.04 from confser's"
    java.context.prediction_caveats.add(text, java.layer)
    return nn.GELU("tanh")


@translates("ActivationRReLU")
def _rrelu(java: JavaObject) -> nn.Activation:
    text = "DL4J's RReLU uses its mean slope as a floor, and confser's as a slope"
    java.context.prediction_caveats.add(text, java.layer)
    return nn.RReLU(java.get("l", 1 / 8), java.get("u", 1 / 3))


def _loss(cls: type[nn.Loss], clip_key: str | None, java: JavaObject, **fields: Any) -> nn.Loss:
    if weights := java.get("weights"):
        fields["weights"] = weights["data"] if isinstance(weights, dict) else weights
    if clip_key:
        fields["clip"] = java.get(clip_key) or None
    return cls(**fields)


@translates("LossKLD")
def _divergence(java: JavaObject) -> nn.Loss:
    java.caveat("DL4J's KL divergence scores a label of 0 as one of 1e-5; the updates are the same")
    return nn.KLDivergence(clip=1e-5)


_LOSSES: dict[str, tuple[type[nn.Loss], str | None]] = {
    "MCXENT": (nn.CrossEntropy, "softmaxClipEps"),
    "SparseMCXENT": (nn.CrossEntropy, "softmaxClipEps"),
    "NegativeLogLikelihood": (nn.CrossEntropy, "softmaxClipEps"),
    "BinaryXENT": (nn.BinaryCrossEntropy, "clipEps"),
    "L1": (nn.AbsoluteError, None),
    "L2": (nn.SquaredError, None),
    "MSE": (nn.MSE, None),
    "MAE": (nn.MAE, None),
    "MAPE": (nn.MAPE, None),
    "MSLE": (nn.MSLE, None),
    "Hinge": (nn.Hinge, None),
    "SquaredHinge": (nn.SquaredHinge, None),
    "Poisson": (nn.Poisson, None),
    "Wasserstein": (nn.Wasserstein, None),
    "MultiLabel": (nn.MultiLabel, None),
}
BUILT_IN.update({f"Loss{name}": partial(_loss, *row) for name, row in _LOSSES.items()})
BUILT_IN["LossCosineProximity"] = plain(nn.CosineProximity, epsilon=1e-5)

_CHANNELS_LAST = {"NCW": False, "NCHW": False, "NCDHW": False, "NWC": True, "NHWC": True, "NDHWC": True}
_IMAGE = ("numChannels", "inputHeight", "inputWidth")
_VOLUME = ("numChannels", "inputDepth", "inputHeight", "inputWidth")


def channels_last(java: JavaObject, *keys: str) -> bool:
    """By the first of these layout keys that is set. Before beta7 none is, and channels come first."""
    stated = [java.choice(key, _CHANNELS_LAST) for key in keys if java.get(key)]
    return stated[0] if stated else False


def _preprocessor(cls: Any, size_keys: tuple[str, ...], java: JavaObject) -> Any:
    java.ignore("shape", "product")
    last = channels_last(java, "format", "rnnDataFormat") or not java.get("ncdhw", java.get("isNCDHW", True))
    # A size of 0 is one that DL4J learns from the data.
    return cls(*(java.get(key) or None for key in size_keys), channels_last=last)


_PREPROCESSORS = {
    pp.CnnToFeedForward: _IMAGE,
    pp.FeedForwardToCnn: _IMAGE,
    pp.CnnToRnn: _IMAGE,
    pp.RnnToCnn: _IMAGE,
    pp.Cnn3DToFeedForward: _VOLUME,
    pp.FeedForwardToCnn3D: _VOLUME,
    pp.RnnToFeedForward: (),
    pp.FeedForwardToRnn: (),
}
BUILT_IN.update(
    {f"{cls.__name__}PreProcessor": partial(_preprocessor, cls, keys) for cls, keys in _PREPROCESSORS.items()}
)


@translates("ComposableInputPreProcessor", "composableInput")
def _composable(java: JavaObject) -> pp.InputPreProcessor:
    return pp.Composable([part.translated() for part in java.children("inputPreProcessors")])


@translates("TensorFlowCnnToFeedForwardPreProcessor")
def _flatten_channels_last(java: JavaObject) -> pp.InputPreProcessor:
    flatten = pp.CnnToFeedForward(*(java.get(key) or None for key in _IMAGE), channels_last=True)
    if channels_last(java, "format"):
        raise java.error("confser knows this preprocessor only for NCHW data")
    return pp.Composable([pp.Permute([2, 3, 1], channels_last=True), flatten])


@translates("KerasFlattenRnnPreprocessor")
def _flatten_sequence(java: JavaObject) -> pp.InputPreProcessor:
    return pp.Reshape([java.size("depth") * java.size("tsLength")])


@translates("ReshapePreprocessor")
def _reshape(java: JavaObject) -> pp.InputPreProcessor:
    java.ignore("miniBatchSize", "staticTargetShape")
    skipped = 1 if java.get("hasMiniBatchDimension") else 0
    before, after = java["inputShape"][skipped:], java["targetShape"][skipped:]
    if "format" not in java.fields:
        return pp.Reshape(after)
    stated = java.get("format")
    stated = stated["value"] if isinstance(stated, dict) else stated
    if len(after) == 2:
        return pp.Reshape(after, channels_last=stated != "NCW")
    return pp.Reshape(after, channels_last=len(after) > 2 and (len(before) < 3 or stated == "NHWC"))


@translates("PermutePreprocessor")
def _permute(java: JavaObject) -> pp.InputPreProcessor:
    java.ignore("hasLeadingDimension")
    axes = [axis for axis in java["permutationIndices"] if axis != 0]
    if [axes[axis - 1] for axis in axes] != sorted(axes):
        java.caveat("DL4J does not invert this permutation for the gradient, and confser does")
    return pp.Permute(axes)


def _noise_level(java: JavaObject, key: str) -> Any:
    java.ignore(key, "alpha", "lambda", "alphaPrime", "a", "b", "lastPValue", "initializedHelper")
    for scheduled in (f"{key}Schedule", f"{key}schedule"):
        if java.get(scheduled):
            java.caveat("a dropout schedule is held at its current value")
            return java.part(scheduled)(java.context.iteration, java.context.epoch)
    return java[key]


# DL4J's p is the probability of keeping a value.
BUILT_IN.update(
    Dropout=lambda java: nn.Dropout(1 - _noise_level(java, "p")),
    SpatialDropout=lambda java: nn.Dropout(1 - _noise_level(java, "p"), whole_channels=True),
    AlphaDropout=lambda java: nn.AlphaDropout(1 - _noise_level(java, "p")),
    GaussianDropout=lambda java: nn.GaussianDropout(_noise_level(java, "rate")),
    GaussianNoise=lambda java: nn.GaussianNoise(_noise_level(java, "stddev")),
)


@translates("WeightInitDistribution")
def _distribution(java: JavaObject) -> Any:
    fields = dict(java.get("distribution", {CLASS: "NormalDistribution", "mean": 0, "std": 1}))
    if "type" in fields:
        fields[CLASS] = fields.pop("type")
    return java.within(fields, "distribution").translated()


def _variance_scaling(distribution: Any, scale: float, fan: Any) -> Translation:
    return lambda java: nn.VarianceScalingInit(distribution, scale * java.get("scale", 1), fan)


_INITIALIZERS: dict[str, Translation] = {
    "Xavier": plain(nn.XavierInit, distribution="normal"),
    "XavierUniform": plain(nn.XavierInit),
    "XavierLegacy": plain(nn.XavierInit, distribution="normal", scale=0.5),
    "SigmoidUniform": plain(nn.XavierInit, scale=16),
    "Relu": plain(nn.HeInit),
    "ReluUniform": plain(nn.HeInit, distribution="uniform"),
    "Normal": plain(nn.LeCunInit),
    "LecunNormal": plain(nn.LeCunInit),
    "XavierFanIn": plain(nn.LeCunInit),
    "LecunUniform": plain(nn.LeCunInit, distribution="uniform", scale=3),
    "Uniform": plain(nn.LeCunInit, distribution="uniform", scale=1 / 3),
    "Zero": plain(nn.ConstantInit),
    "Ones": plain(nn.ConstantInit, value=1),
    "Constant": plain(nn.ConstantInit, "value"),
    "Identity": lambda java: nn.IdentityInit(java.get("scale", 1)),
} | {
    f"VarScaling{kind}Fan{name}": _variance_scaling(distribution, 1, fan)
    for kind, distribution in (("Normal", "truncated_normal"), ("Uniform", "uniform"))
    for name, fan in (("In", "in"), ("Out", "out"), ("Avg", "average"))
}
BUILT_IN.update({f"WeightInit{name}": translation for name, translation in _INITIALIZERS.items()})
BUILT_IN.update(
    NormalDistribution=plain(nn.NormalInit, "std", "mean"),
    GaussianDistribution=plain(nn.NormalInit, "std", "mean"),
    TruncatedNormalDistribution=plain(nn.TruncatedNormalInit, "std", "mean"),
    LogNormalDistribution=plain(nn.LogNormalInit, "std", "mean"),
    UniformDistribution=plain(nn.UniformInit, "lower", "upper"),
    BinomialDistribution=plain(nn.BinomialInit, "numberOfTrials", "probabilityOfSuccess"),
    ConstantDistribution=plain(nn.ConstantInit, "value"),
    OrthogonalDistribution=plain(nn.OrthogonalInit, "gain"),
)
