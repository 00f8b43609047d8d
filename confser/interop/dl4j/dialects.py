"""Steps that bring an old configuration.json to the newest dialect. No key names the release, so each
step knows its own old form, edits it in place, and says whether it found any.

What the newest dialect cannot say goes into a few keys and classes of confser's own: `updaterByParam`,
`regularizationByParam`, `stateGroup`, `hasStatistics`, `DecoupledL1` and `RatePolicy`.
"""

from collections.abc import Callable, Iterator
from typing import Any

from confser.interop.dl4j.java import BUILT_IN, CLASS, blaming

Json = dict[str, Any]

INNER_LAYERS = ("layer", "underlying", "fwd", "bwd")

_LAYER_TAGS = {
    "dense": "DenseLayer",
    "output": "OutputLayer",
    "rnnoutput": "RnnOutputLayer",
    "loss": "LossLayer",
    "convolution": "ConvolutionLayer",
    "convolution1d": "Convolution1DLayer",
    "subsampling": "SubsamplingLayer",
    "subsampling1d": "Subsampling1DLayer",
    "localResponseNormalization": "LocalResponseNormalization",
    "ElementWiseMult": "ElementWiseMultiplicationLayer",
}
_OLD_LOSSES = {
    "XENT": "BinaryXENT",
    "SQUARED_LOSS": "L2",
    "RECONSTRUCTION_CROSSENTROPY": "KLD",
    "KL_DIVERGENCE": "KLD",
    "MEAN_ABSOLUTE_ERROR": "MAE",
    "MEAN_ABSOLUTE_PERCENTAGE_ERROR": "MAPE",
    "MEAN_SQUARED_LOGARITHMIC_ERROR": "MSLE",
    "EXPLL": "Poisson",
}
_MOMENTS = {"beta1": ("adamMeanDecay", 0.9), "beta2": ("adamVarDecay", 0.999), "epsilon": ("epsilon", 1e-8)}
# For each field of the new class: the layer's old key, and its default.
_OLD_UPDATERS: dict[str, tuple[str, dict[str, tuple[str, float]]]] = {
    "SGD": ("Sgd", {}),
    "NONE": ("NoOp", {}),
    "NESTEROVS": ("Nesterovs", {"momentum": ("momentum", 0.9)}),
    "ADAGRAD": ("AdaGrad", {"epsilon": ("epsilon", 1e-6)}),
    "RMSPROP": ("RmsProp", {"rmsDecay": ("rmsDecay", 0.95), "epsilon": ("epsilon", 1e-8)}),
    "ADADELTA": ("AdaDelta", {"rho": ("rho", 0.95), "epsilon": ("epsilon", 1e-6)}),
    "ADAM": ("Adam", _MOMENTS),
    "ADAMAX": ("AdaMax", _MOMENTS),
    "NADAM": ("Nadam", _MOMENTS),
}
_LOOSE_NUMBERS = (
    *("updater", "learningRate", "biasLearningRate", "learningRateSchedule", "momentum", "momentumSchedule"),
    *("rho", "rmsDecay", "adamMeanDecay", "adamVarDecay", "epsilon"),
)
_POLICY_KEYS = ("learningRatePolicy", "lrPolicyDecayRate", "lrPolicyPower", "lrPolicySteps")


def layers_of(conf: Json) -> Iterator[Json]:
    """The conf's layer, and those that it wraps."""
    for key in INNER_LAYERS:
        if isinstance(conf.get(key), dict):
            yield conf[key]
            yield from layers_of(conf[key])


def _class_named(tag: str, prefix: str = "", *suffixes: str) -> str:
    """The built-in class that an old tag or enum value stands for. A user's own keeps its tag."""
    known = {name.lower(): name for name in BUILT_IN}
    candidates = [(prefix + tag + suffix).replace("_", "").lower() for suffix in (*suffixes, "")]
    return next((known[candidate] for candidate in candidates if candidate in known), tag)


def _class_in(key: str, tag: str) -> str | None:
    """The class of a wrapper object under `key`; None where there are no wrappers."""
    if key in INNER_LAYERS:
        return _LAYER_TAGS.get(tag) or _class_named(tag, "", "Layer")
    if "activation" in key.lower():
        return _class_named(tag, "Activation")
    if key in ("lossFn", "lossFunction"):
        return _class_named(tag, "Loss")
    if key in ("preProcessor", "inputPreProcessors"):
        return _class_named(tag, "", "PreProcessor")
    if key in ("dist", "distRecurrent", "distribution"):
        return _class_named(tag, "", "Distribution")
    if key in ("outputDistribution", "reconstructionDistributions"):
        return tag + "ReconstructionDistribution"
    return tag if key == "vertices" else None


def unwrap_tags(node: Any, key: str = "") -> bool:
    """{"dense": {...}} becomes {"@class": "DenseLayer", ...}."""
    if isinstance(node, list):
        return sum(_unwrap(item, key) for item in node) > 0
    if not isinstance(node, dict):
        return False
    found = False
    for name, value in node.items():
        if name in ("vertices", "inputPreProcessors") and isinstance(value, dict):
            found |= unwrap_tags(list(value.values()), name)
        else:
            found |= _unwrap(value, name)
    return found


def _unwrap(node: Any, key: str) -> bool:
    found = False
    if isinstance(node, dict) and len(node) == 1:
        ((tag, fields),) = node.items()
        if isinstance(fields, dict) and (java_class := _class_in(key, tag)):
            node.clear()
            node.update(fields, **{CLASS: java_class})
            found = True
    return unwrap_tags(node, key) or found


def _set(value: Any, default: Any = 0) -> Any:
    return default if value is None or value == "NaN" else value


def _activation_names(conf: Json, layer: Json) -> bool:
    found = False
    for old, new in (("activationFunction", "activationFn"), ("pzxActivationFunction", "pzxActivationFn")):
        if isinstance(name := layer.pop(old, None), str) and not layer.get(new):
            layer[new] = {CLASS: _class_named("lrelu" if name == "leakyrelu" else name, "Activation")}
            found = True
    return found


def _loss_names(conf: Json, layer: Json) -> bool:
    if layer.get(CLASS) not in ("OutputLayer", "RnnOutputLayer", "LossLayer", "CenterLossOutputLayer"):
        return False
    name, custom = layer.pop("lossFunction", None), layer.pop("customLossFunction", None)
    if not name or layer.get("lossFn"):
        return False
    name = custom if name == "CUSTOM" and custom else _OLD_LOSSES.get(name, name)
    layer["lossFn"] = {CLASS: _class_named(str(name), "Loss")}
    return True


def _by_iteration(values: Json, first: float) -> Json:
    return {CLASS: "MapSchedule", "scheduleType": "ITERATION", "values": {"0": first} | values}


def _old_updater(conf: Json, layer: Json, rate: float) -> Json:
    policy = conf.get("learningRatePolicy", "None")
    if layer.get("iupdater"):
        updater = dict(layer["iupdater"])
    else:
        name, fields = _OLD_UPDATERS.get(layer["updater"], (layer["updater"], {}))
        updater = {CLASS: name} | {new: _set(layer.get(old), usual) for new, (old, usual) in fields.items()}
    nesterovs = updater[CLASS].endswith("Nesterovs")
    if momenta := updater.pop("momentumSchedule", None) or (nesterovs and layer.get("momentumSchedule")):
        updater["momentumISchedule"] = _by_iteration(momenta, updater["momentum"])
    updater["stateGroup"] = rate
    # 0.9.1 has both forms, and hands the per-parameter rate to its updater object only in these cases.
    rate_counts = not layer.get("iupdater") or nesterovs or policy != "None"
    if rate_counts and not updater[CLASS].endswith(("AdaDelta", "NoOp")):
        updater["learningRate"] = rate
        if policy == "Schedule":
            updater["learningRateSchedule"] = _by_iteration(layer.get("learningRateSchedule") or {}, rate)
        elif policy != "None":
            settings = {key: conf.get(key) for key in (*_POLICY_KEYS, "numIterations")}
            updater["learningRateSchedule"] = {CLASS: "RatePolicy", "rate": rate, **settings}
    return updater


def _updater_objects(conf: Json, layer: Json) -> bool:
    if not isinstance(layer.get("updater"), str):
        return False
    rate = _set(layer.get("learningRate"), "NaN")
    conf["updaterByParam"] = {
        key: _old_updater(conf, layer, own) for key, own in (conf.get("learningRateByParam") or {}).items()
    }
    layer["biasUpdater"] = _old_updater(conf, layer, _set(layer.get("biasLearningRate"), rate))
    layer["iupdater"] = _old_updater(conf, layer, rate)
    for key in _LOOSE_NUMBERS:
        layer.pop(key, None)
    return True


def _penalties(l1: Any, l2: Any) -> list[Json]:
    """Up to beta3 both came after the updater, and neither was multiplied by the rate."""
    return [
        {CLASS: name, "coeff": {CLASS: "FixedSchedule", "value": value}, "applyLR": False}
        for name, value in (("WeightDecay", l2), ("DecoupledL1", l1))
        if _set(value) > 0
    ]


def _penalty_lists(conf: Json, layer: Json) -> bool:
    if "l2" not in layer:
        return False
    weights = _penalties(layer.pop("l1", 0), layer.pop("l2"))
    biases = _penalties(*(layer.pop(f"l{n}Bias", layer.pop(f"biasL{n}", 0)) for n in (1, 2)))
    if conf.get("useRegularization", True):
        layer["regularization"], layer["regularizationBias"] = weights, biases
        l1, l2 = conf.get("l1ByParam") or {}, conf.get("l2ByParam") or {}
        conf["regularizationByParam"] = {key: _penalties(l1.get(key), l2[key]) for key in l2}
    return True


def _dropout_objects(conf: Json, layer: Json) -> bool:
    kept = _set(layer.pop("dropOut", 0))
    if not 0 < kept < 1:
        return False
    if conf.get("useDropConnect"):
        layer["weightNoise"] = {CLASS: "DropConnect", "weightRetainProb": kept}
    else:
        layer["idropout"] = {CLASS: "Dropout", "p": kept}
    return True


def _initializer_objects(conf: Json, layer: Json) -> bool:
    name, distribution = layer.pop("weightInit", None), layer.pop("dist", None)
    if not isinstance(name, str):
        return False
    layer["weightInitFn"] = {CLASS: _class_named(name, "WeightInit")}
    if name == "DISTRIBUTION":
        layer["weightInitFn"]["distribution"] = distribution
    return True


def _average_divisor(conf: Json, layer: Json) -> bool:
    windowed = "kernelSize" in layer and layer.get("poolingType") == "AVG"
    if not windowed or "avgPoolIncludePadInDivisor" in layer or "dataType" in conf:
        return False
    layer["avgPoolIncludePadInDivisor"] = True
    return True


def _batch_norm_variables(conf: Json, layer: Json) -> bool:
    variables = conf.get("variables")
    if not variables or not layer.get(CLASS, "").endswith("BatchNormalization"):
        return False
    stated = layer.get("useLogStd")
    layer["useLogStd"], layer["hasStatistics"] = (
        "log10stdev" in variables,
        set(variables) != {"gamma", "beta"},
    )
    return stated is not layer["useLogStd"]


_UPGRADES: dict[str, Callable[[Json, Json], bool]] = {
    "activation names became objects": _activation_names,
    "loss names became objects": _loss_names,
    "updater names, per-parameter rates and rate policies became updater objects": _updater_objects,
    "l1 and l2 became penalties that act after the updater": _penalty_lists,
    "dropout numbers became objects": _dropout_objects,
    "initializer names became objects": _initializer_objects,
    "average pooling counts padded cells, as it did before beta4": _average_divisor,
    "batch norm's statistics were identified by the names of its variables": _batch_norm_variables,
}
_SPENT_CONF_KEYS = (
    *_POLICY_KEYS,
    *("learningRateByParam", "l1ByParam", "l2ByParam", "useRegularization", "useDropConnect"),
    *("extraArgs", "leakyreluAlpha"),
)


def upgrade(conf: Json, path: str) -> Iterator[str]:
    """Bring one layer's conf up to date, and name the steps that this took."""
    with blaming(path):
        for text, apply in _UPGRADES.items():
            if sum(apply(conf, layer) for layer in layers_of(conf)):
                yield text
    for key in _SPENT_CONF_KEYS:
        conf.pop(key, None)
