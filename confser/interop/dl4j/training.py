"""A run's settings, with what most layers share said once."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from confser import nn, optim
from confser.errors import ConfigError
from confser.interop.dl4j.java import blaming
from confser.interop.dl4j.layers import wrappers_and_core
from confser.interop.dl4j.parameters import Stored
from confser.interop.dl4j.topology import Topology
from confser.nn import ParameterSpec
from confser.optim.plan import Settings
from confser.training import Initialize
from confser.training.compute.plan import exactly

T = TypeVar("T")

_IDLE_CONF_KEYS = (
    *("iterationCount", "epochCount", "maxNumLineSearchIterations", "minimize", "pretrain", "variables"),
    *("updaterByParam", "regularizationByParam", "dataType", "timeSeriesLength", "resetAdaGradIterations"),
)


def _commonest(values: Iterable[T]) -> T:
    return Counter(values).most_common(1)[0][0]


def _usual(specs: Sequence[ParameterSpec], plan: Mapping[str, Settings]) -> Settings:
    """Each setting as most weights have it."""
    weights = [spec for spec in specs if spec.role == "weight"] or specs
    return Settings(*map(_commonest, zip(*(plan[spec.name] for spec in weights), strict=True)))


def _differing(settings: Settings, base: Settings, skipped: Iterable[str] = ()) -> dict[str, Any]:
    fields = [field for field in Settings._fields if field not in skipped]
    return {
        field: getattr(settings, field)
        for field in fields
        if getattr(settings, field) != getattr(base, field)
    }


def hoisted(
    specs: Sequence[ParameterSpec], plan: Mapping[str, Settings]
) -> tuple[dict[str, Any], dict[str, nn.LayerTraining]]:
    """Fields of the TrainingConfig, and each node's exceptions, that together resolve to `plan`."""
    specs = [spec for spec in specs if spec.role != "statistic" and spec.name in plan]
    frozen = {spec.layer for spec in specs if plan[spec.name].frozen}
    layers = dict.fromkeys(frozen, nn.LayerTraining(updater=optim.Frozen()))
    specs = [spec for spec in specs if spec.layer not in frozen]
    if not specs:
        return {}, layers
    run = _usual(specs, plan)
    by_role: dict[str, dict[str, Any]] = {}
    for role in dict.fromkeys(spec.role for spec in specs):
        alike = [plan[spec.name] for spec in specs if spec.role == role]
        # A run's rule comes after every layer's own settings, so one with an updater would thaw layers.
        varying = {field for settings in alike for field in _differing(settings, alike[0])}
        by_role[role] = _differing(alike[0], run, varying | {"updater"} if frozen else varying)
    by_layer: dict[str, list[ParameterSpec]] = {}
    for spec in specs:
        by_layer.setdefault(spec.layer, []).append(spec)
    for layer, own in by_layer.items():
        usual = _usual(own, plan)
        exceptions = {spec.name: _differing(plan[spec.name], usual, by_role[spec.role]) for spec in own}
        rules = [optim.Rule(exactly(name), **fields) for name, fields in exceptions.items() if fields]
        settled = set.intersection(*(set(by_role[spec.role]) for spec in own))
        if (fields := _differing(usual, run, settled)) or rules:
            layers[layer] = nn.LayerTraining(rules=rules, **fields)
    rules = [optim.Rule(optim.Role(role), **fields) for role, fields in by_role.items() if fields]
    return {**run._asdict(), "rules": rules}, layers


def initializers(specs: Sequence[ParameterSpec], parameters: Sequence[Stored]) -> list[Initialize]:
    """They draw the values of a bare configuration, and record how a trained model began."""
    cores = {name: wrappers_and_core(stored.entry.java)[1] for stored in parameters for name in stored.names}
    chosen: dict[str, dict[str, nn.Initializer]] = {"weight": {}, "bias": {}}
    for spec in specs:
        if (core := cores.get(spec.name)) is None:
            continue
        recurrent = spec.name.endswith("recurrent_weight") and core.get("weightInitFnRecurrent")
        try:
            if spec.role == "weight" and core.get("weightInitFn"):
                chosen["weight"][spec.name] = core.part(
                    "weightInitFnRecurrent" if recurrent else "weightInitFn"
                )
            elif spec.role == "bias" and core.get("biasInit") and not core.name.endswith("LSTM"):
                chosen["bias"][spec.name] = nn.ConstantInit(core["biasInit"])
        except ConfigError as error:
            if not core.context.has_weights:
                core.caveat(f"confser's default initializer is used, because of {error}")
    choices = []
    for role, own in chosen.items():
        if own and len(own) == sum(spec.role == role for spec in specs):
            usual = _commonest(own.values())
            choices.append(Initialize(optim.Role(role), usual))
            own = {name: initializer for name, initializer in own.items() if initializer != usual}
        choices += [Initialize(exactly(name), initializer) for name, initializer in own.items()]
    return choices


def run_fields(topology: Topology) -> dict[str, Any]:
    """What the network as a whole says about training. This also checks it and its confs for unknown keys."""
    top, fields = topology.top, dict[str, Any]()
    context = top.context
    for conf in topology.confs:
        with blaming(conf.path):
            conf.ignore(*_IDLE_CONF_KEYS)
            fields.setdefault("seed", conf.get("seed", 0) % 2**63)
            if not conf.get("miniBatch", True):
                fields["reduction"] = "sum"
            if not (solver := conf.get("optimizationAlgo", "STOCHASTIC")).startswith("STOCHASTIC"):
                context.caveats.add(
                    f"the line-search solver {solver} is replaced by the updater's plain steps"
                )
            if (repeats := conf.get("numIterations", 1)) > 1:
                context.caveats.add(f"DL4J made {repeats} updates for each batch, and confser makes one")
            if "negative" not in str(conf.get("stepFunction", "negative")).lower():
                context.caveats.add("the step function is not used: confser always descends")
            conf.require_all_read()
    if top.choice("backpropType", {"Standard": False, "TruncatedBPTT": True}, "Standard"):
        fields["truncate"] = top.size("tbpttFwdLength")
        context.caveats.add(
            f"past the first {fields['truncate']} steps of a sequence, DL4J takes an LSTM's gradient from "
            "a zero state, and confser from the state that was carried over"
        )
    if top.get("pretrain") and any(entry.java.name.endswith("ncoder") for entry in topology.entries):
        context.caveats.add("fit does not pretrain first; call run.pretrain for that")
    if not top.get("backprop", True):
        context.caveats.add("backpropagation was switched off in DL4J, and is on here")
    top.ignore("tbpttFwdLength", "legacyBatchScaledL2", "dataType")
    top.require_all_read()
    return fields
