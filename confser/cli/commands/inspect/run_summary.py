"""What `inspect` reports of confser's own trainers, models and optimizers."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from confser import serial
from confser.checkpoint import BLUEPRINT_KEY, ArrayInfo, CheckpointIndex, join
from confser.cli.inputs import dl4j_files, sources
from confser.cli.output.describing import Report, about_array, as_call, name_of
from confser.nn.core.layer import Vertex
from confser.nn.graph.model import Graph, Model, Sequential
from confser.nn.graph.network import Network
from confser.optim import OptimizerConfig, Parameter, Rule, Selector
from confser.optim.plan import Settings
from confser.optim.selectors import usual_role_and_layer
from confser.serial import Config, Opaque
from confser.serial.values import children
from confser.training import TrainerConfig
from confser.training.compute.plan import optimizer_settings


def of_config(config: Any) -> Report:
    model = config.model if isinstance(config, TrainerConfig) else config
    if not isinstance(model, Sequential | Graph):
        return {}
    report: Report = {"configs": {}}
    run: Report = {"path": "", "layers": _layers(model, {})}
    if isinstance(config, TrainerConfig):
        run |= {"training": _fields(config.training), "import": dl4j_files.findings(config.training)}
        if not any(isinstance(part, Opaque) for _, part in serial.walk(model)):
            network = Network(model, config.training.dtype)
            optimizer = OptimizerConfig(**optimizer_settings(network, config.training))
            arrays = {spec.name: ArrayInfo(spec.dtype, spec.shape) for spec in network.parameters}
            if not any(isinstance(part, Opaque) for _, part in serial.walk(optimizer)):
                # It refuses what training would, such as a rule that matches nothing.
                optimizer.plan(
                    {name: np.broadcast_to(np.zeros((), a.dtype), a.shape) for name, a in arrays.items()}
                )
            report["optimizers"] = [{"path": "", "parameters": _parameters(optimizer, arrays, {})}]
    return report | {"runs": [run]}


def of_checkpoint(index: CheckpointIndex, configs: Mapping[str, Any]) -> tuple[list[Report], list[Report]]:
    """Its runs, and its optimizers."""
    runs, optimizers = [], []
    for path, state in sources.objects_in(index.tree):
        config = configs.get(path)
        if isinstance(config, TrainerConfig):
            runs.append(_run(path, config, state))
        elif isinstance(config, OptimizerConfig):
            parameters = _parameters(config, state["params"], _slices(index, join(path, "state")))
            counters = {"step": state["iteration"], "epoch": state["epoch"]}
            optimizers.append({"path": path, **counters, "parameters": parameters})
    return runs, optimizers


def _fields(config: Config) -> dict[str, str]:
    return {name: as_call(value) for name, value in children(config) if value not in (None, ())}


def _run(path: str, config: TrainerConfig, state: Mapping[str, Any]) -> Report:
    optimizer, progress, learner = state["optimizer"], state["progress"], state["learner"]
    sizes: Counter[str] = Counter()
    for name, info in optimizer["params"].items():
        sizes[optimizer[BLUEPRINT_KEY]["layers"].get(name)] += info.size
    metrics = {name: value for name, value in progress["metrics"].items() if isinstance(value, int | float)}
    return {
        "path": path,
        "step": optimizer["iteration"],
        "epoch": optimizer["epoch"],
        "position": progress["position"],
        "stop_reason": progress["stop_reason"],
        "metrics": metrics,
        "layers": _layers(config.model, sizes),
        "training": _fields(config.training),
        "import": dl4j_files.findings(config.training),
        "data": progress["fingerprints"],
        "environment": {**learner["environment"], "blas_threads": learner["blas_threads"]},
    }


def _layers(model: Model, saved_sizes: Mapping[str, int]) -> list[Report]:
    if not isinstance(model, Sequential | Graph):
        return [
            {"name": name, "type": "?", "config": None, "inputs": [], "output": None, "parameters": size}
            for name, size in saved_sizes.items()
        ]
    graph = model.as_graph()
    shapes = {each.name: getattr(each.type, "shape", None) for each in graph.inputs}
    sizes = {}
    for wired in _wired(graph):
        shapes[wired.name] = wired.output_type.shape
        sizes[wired.name] = sum(prod(spec.shape) for spec in wired.parameters.values())
    rows: list[tuple[str, Config, Sequence[str]]] = [(each.name, each.type, ()) for each in graph.inputs]
    rows += [(node.name, node.layer, node.inputs) for node in graph.sorted_nodes()]
    # A chain cannot ask a missing class for its name, and so calls it by its position.
    names = {name: _own_name(part) or name for name, part, _ in rows}
    return [
        {
            "name": names[name],
            "type": name_of(part),
            "config": as_call(part, without=("name", "training")),
            "inputs": [names[source] for source in inputs],
            "output": shapes.get(name),
            "parameters": saved_sizes.get(
                names[name], sizes.get(name, 0 if saved_sizes or not inputs else None)
            ),
        }
        for name, part, inputs in rows
    ]


def _own_name(part: Config) -> Any:
    return part.fields.get("name") if isinstance(part, Opaque) else None


def _wired(graph: Graph) -> Iterable[Any]:
    """The network's nodes, as far as no missing class stands before them."""
    inputs = [each for each in graph.inputs if not isinstance(each.type, Opaque)]
    known, nodes = {each.name for each in inputs}, []
    for node in graph.sorted_nodes():
        layer = serial.replace(node.layer, training=None) if isinstance(node.layer, Vertex) else node.layer
        if known.issuperset(node.inputs) and not any(
            isinstance(part, Opaque) for _, part in serial.walk(layer)
        ):
            known.add(node.name)
            nodes.append(serial.replace(node, layer=layer))
    return Network(Graph(inputs, nodes, [node.name for node in nodes])).nodes if nodes else ()


def _slices(index: CheckpointIndex, path: str) -> dict[str, list[Report]]:
    slices: dict[str, list[Report]] = {}
    if table := index.tables.get(path):
        for name, slot, dtype, offset, shape, order in zip(*table.columns, strict=True):
            place = {"slot": slot, "dtype": dtype, "offset": offset, "size": prod(shape), "order": order}
            slices.setdefault(name, []).append(place)
    return slices


def _parameters(
    config: OptimizerConfig, arrays: Mapping[str, ArrayInfo], slices: Mapping[str, list[Report]]
) -> list[Report]:
    defaults = {
        name: {"value": as_call(getattr(config, name)), "from": "default"} for name in Settings._fields
    }
    rules = [_rule(rule, number) for number, rule in enumerate(config.rules)]
    parameters = []
    for name, info in arrays.items():
        role, layer = usual_role_and_layer(name)
        role, layer = config.roles.get(name, role), config.layers.get(name, layer)
        parameter = Parameter(name, info.shape, info.dtype, "C", role, layer)
        settings = dict(defaults)
        for selector, given in rules:
            if selector is None or selector.matches(parameter):
                settings |= given
        if settings["updater"]["value"] == "Frozen()":  # Nothing else applies to it.
            settings = {"updater": settings["updater"]}
        state = slices.get(name, [])
        parameters.append(
            {"name": name, **about_array(info), "role": role, "settings": settings, "state": state}
        )
    return parameters


def _rule(rule: Rule, number: int) -> tuple[Selector | None, Report]:
    """The selector, or None if it cannot be run, and what the rule sets."""
    origin = rule.note or f"rules[{number}]"
    if missing := [part.tag for _, part in serial.walk(rule.selector) if isinstance(part, Opaque)]:
        unknown = {"value": "?", "from": f"{origin} may apply; it needs {missing[0]}"}
        return None, dict.fromkeys(rule.given(), unknown)
    return rule.selector, {
        name: {"value": as_call(each), "from": origin} for name, each in rule.given().items()
    }
