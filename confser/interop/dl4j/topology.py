"""A configuration.json as one list of layers and vertices, in the order of their parameters."""

from collections import deque
from typing import NamedTuple

from confser.interop.dl4j import dialects
from confser.interop.dl4j.dialects import Json
from confser.interop.dl4j.java import Context, JavaObject, PlacedError, blaming
from confser.nn.graph.model import unused_name

_IDLE_NETWORK_KEYS = (
    *("trainingWorkspaceMode", "inferenceWorkspaceMode", "validateOutputLayerConfig", "redistributeParams"),
    *("tbpttBackLength", "topologicalOrder", "defaultConfiguration", "dampingFactor", "useDropConnect"),
)


class Entry(NamedTuple):
    """A layer with the `conf` around it, or a vertex, whose `conf` is None."""

    name: str
    java: JavaObject
    conf: JavaObject | None
    preprocessor: JavaObject | None
    inputs: tuple[str, ...]


class Topology(NamedTuple):
    top: JavaObject
    inputs: list[str]
    entries: list[Entry]
    outputs: list[str]
    state_order: list[str] | None
    """Up to 0.8.0 each parameter has updater state of its own, and the entries' follow in this order."""

    @property
    def sequential(self) -> bool:
        return "confs" in self.top.fields

    @property
    def confs(self) -> list[JavaObject]:
        return [entry.conf for entry in self.entries if entry.conf is not None]


def read_topology(config: Json, context: Context) -> Topology:
    """Brings `config` to the newest dialect, and tells `context` what the old one implied."""
    top = JavaObject(config, "configuration", context)
    top.ignore(*_IDLE_NETWORK_KEYS)
    with blaming(top.path):
        if dialects.unwrap_tags(config):
            context.steps.add("wrapper objects became class tags")
        inputs, entries, outputs = _chain(top) if "confs" in config else _graph(top)
        confs = [entry.conf for entry in entries if entry.conf is not None]
        objects = [config, *(layer for conf in confs for layer in dialects.layers_of(dict(conf.fields)))]
        own_state = any(isinstance(one.get("updater"), str) and "iupdater" not in one for one in objects)
        beta3 = any(one.get("legacyBatchScaledL2") is False for one in objects)
        context.summed_gradients = not beta3 and any("l2" in one for one in objects)
        context.iteration, context.epoch = top.get("iterationCount", 0), top.get("epochCount", 0)
        if not all(type(count) is int and count >= 0 for count in (context.iteration, context.epoch)):
            raise top.error("iterationCount and epochCount must be whole numbers from 0")
        for conf in confs:
            assert isinstance(conf.fields, dict)
            for step in dialects.upgrade(conf.fields, conf.path):
                context.steps.add(step)
        state_order = [entry.name for entry in entries] if own_state else None
        if "vertices" in config:
            entries = _in_parameter_order(top, inputs, entries)
    return Topology(top, inputs, entries, outputs, state_order)


def _chain(top: JavaObject) -> tuple[list[str], list[Entry], list[str]]:
    names = [conf["layer"].get("layerName") for conf in top["confs"]]
    usable = [name if name and names.count(name) == 1 and all(name.split("/")) else None for name in names]
    taken = set(filter(None, usable))
    names = [name or unused_name(f"layer{index}", taken) for index, name in enumerate(usable)]
    sources = [unused_name("input", names), *names]
    preprocessors = dict(top.get("inputPreProcessors", {}))
    entries = []
    for index, name in enumerate(names):
        conf = JavaObject(top["confs"][index], f"confs[{index}]", top.context, name)
        step = preprocessors.pop(str(index), None)
        preprocessor = step and JavaObject(step, f"inputPreProcessors[{index}]", top.context, name)
        entries.append(Entry(name, conf.child("layer"), conf, preprocessor, (sources[index],)))
    if not entries:
        raise top.error("the network has no layers")
    return sources[:1], entries, names[-1:]


def _graph(top: JavaObject) -> tuple[list[str], list[Entry], list[str]]:
    entries = []
    for name, fields in top["vertices"].items():
        vertex = JavaObject(fields, f"vertices[{name!r}]", top.context, name)
        sources = tuple(top["vertexInputs"].get(name) or ())
        if not sources:
            raise vertex.error("vertexInputs names no input for it")
        # Transfer learning wraps a graph's vertices like this. They have nothing to freeze.
        if vertex.own_name == "FrozenVertex" and vertex.child("underlying").name != "LayerVertex":
            vertex = vertex.child("underlying")
        if vertex.own_name not in ("LayerVertex", "PreprocessorVertex"):
            entries.append(Entry(name, vertex, None, None, sources))
            continue
        step = vertex.child("preProcessor") if vertex.get("preProcessor") else None
        if vertex.name == "LayerVertex":
            conf = vertex.child("layerConf")
            entries.append(Entry(name, conf.child("layer"), conf, step, sources))
        else:
            entries.append(Entry(name, vertex.child("preProcessor"), None, None, sources))
        vertex.ignore("outputVertex", "outputType")
        vertex.require_all_read()
    return list(top["networkInputs"]), entries, list(top["networkOutputs"])


def _in_parameter_order(top: JavaObject, inputs: list[str], entries: list[Entry]) -> list[Entry]:
    by_name = {entry.name: entry for entry in entries}
    names = top.get("topologicalOrderStr") or _sorted_as_in_java(inputs, entries)
    ordered = [by_name[name] for name in names if name in by_name]
    seen = set(inputs)
    for entry in ordered:
        if seen.issuperset(entry.inputs):
            seen.add(entry.name)
    if stranded := [name for name in (*by_name, *top["networkOutputs"]) if name not in seen]:
        raise PlacedError("vertexInputs", f"{stranded[0]!r} cannot be computed from the network's inputs")
    return ordered


def _sorted_as_in_java(inputs: list[str], entries: list[Entry]) -> list[str]:
    """Kahn's algorithm, which meets a node's successors as a Java hash set of their numbers lists them."""
    names = [*inputs, *(entry.name for entry in entries)]
    waiting = {entry.name: set(entry.inputs) for entry in entries}
    successors: dict[str, list[int]] = {}
    for number, entry in enumerate(entries, len(inputs)):
        for source in waiting[entry.name]:
            successors.setdefault(source, []).append(number)
    order, ready = [], deque(inputs)
    while ready:
        order.append(name := ready.popleft())
        numbers, buckets = successors.pop(name, []), 16
        while len(numbers) > 0.75 * buckets:
            buckets *= 2
        for _, number in sorted((number % buckets, number) for number in numbers):
            waiting[names[number]].remove(name)
            if not waiting[names[number]]:
                ready.append(names[number])
    return order
