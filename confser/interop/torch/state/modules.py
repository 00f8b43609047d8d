"""Modules: their state dict under plain names, and what a state dict leaves out."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from confser.checkpoint import (
    Action,
    Judge,
    Matcher,
    Peers,
    PlanningAdapter,
    Restoration,
    Varying,
    nodes,
    outline,
    record_of,
)
from confser.errors import CheckpointError
from confser.interop.saved_modules import ADDED, RUNTIME, notes_among
from confser.interop.torch import internals
from confser.interop.torch.ranks.ddp_buckets import bucket_state, set_bucket_state
from confser.interop.torch.ranks.distributed import count_of_ranks
from confser.interop.torch.state.attributes_restoring import Assignments, AttributePlanner, note_objects
from confser.interop.torch.state.gradients import gradients_of, plan_gradients
from confser.interop.torch.state.module_notes import class_notes, plainly_named, under, with_parents
from confser.interop.torch.state.module_table import ModuleTable, table_of
from confser.interop.torch.state.module_tensors import plan_tensors
from confser.interop.torch.state.parts import whole
from confser.interop.torch.state.stages import BUFFERS, ModuleParts
from confser.interop.torch.state.state_dicts import SavedAsModule
from confser.interop.torch.state.tensors import fits


class ModuleAdapter(ModuleParts, SavedAsModule, PlanningAdapter):
    types = (nn.Module,)

    def get_state(self, value: Any, peers: Peers) -> Any:
        table = table_of(value, peers)
        if table.unreduced:
            raise CheckpointError(
                "FSDP has not reduced its gradients, as syncing was off; save after a pass that syncs"
            )
        gradients, of_gradients = gradients_of(table.parameters, peers)
        notes = table.as_built(is_exact=False).notes(table.attributes, table.buffers)
        notes |= {
            "versions": table.versions(),
            "buckets": _buckets(table),
            **of_gradients,
            **class_notes(table),
        }
        if count_of_ranks() > 1:
            notes[BUFFERS] = [
                name for name, each in table.tensors.items() if not isinstance(each, nn.Parameter)
            ]
        runtime = {
            **table.switches,
            "buffers": table.buffers,
            nodes.ATTRIBUTES: Varying(table.attributes.values),
            nodes.NOTES: notes,
        }
        return {**table.state_dict(), RUNTIME: runtime | ({"gradients": gradients} if gradients else {})}

    def note(self, value: Any, peers: Peers) -> None:
        (table := table_of(value, peers)).as_built(is_exact=True)
        class_notes(table)  # A mistake in a class should not wait for the first save.
        note_objects(table.attributes)

    def plan(self, value: Any, saved: nodes.Node, path: str, matcher: Matcher) -> Action:
        if not isinstance(saved, nodes.DictNode | nodes.Flat):
            raise CheckpointError(f"the checkpoint has {nodes.noun(saved)}, the target a module")
        table, entries = table_of(value, matcher.peers), dict(nodes.children_of(saved))
        built = table.as_built(is_exact=True)
        # A bare state dict has no such part.
        runtime = nodes.children_of(entries.pop(RUNTIME)) if RUNTIME in entries else {}
        notes = notes_among(runtime)
        assignments, added, versions = Assignments(matcher), notes.get(ADDED, ()), notes.get("versions")
        if "eval" not in runtime:
            versions = versions and plainly_named(versions, entries, table)
            entries = _with_ties(plainly_named(entries, entries, table), table)
        if versions is not None:
            versions |= {name: table.versions()[name] for name in under(table.versions(), added)}
        plan_tensors(table, entries, versions, path, assignments, added=added)
        if "zeroed" in notes:
            gradients = nodes.children_of(runtime["gradients"]) if "gradients" in runtime else {}
            plan_gradients(table.parameters, gradients, notes, path, matcher)
        if "eval" in runtime:
            judge = Judge(built, notes, matcher, path)
            _plan_attributes(
                table,
                runtime,
                notes,
                AttributePlanner(table.attributes, judge, assignments, path, table.buffers),
                built.extras,
            )
            switches = {
                key: _switched(key, outline(runtime[key]), notes, built.extras, matcher)
                for key in table.switches
            }
            if ADDED in notes:
                _switch_new_parts(
                    table,
                    switches,
                    {*entries, *nodes.children_of(runtime.get(nodes.ATTRIBUTES, saved))},
                    added,
                )
            elif strays := [
                name
                for name in outline(runtime["frozen"])
                if name not in entries and table.is_ordinary and table.tensors
            ]:
                matcher.problem(
                    path,
                    f"{strays[0]!r} was frozen, and is no longer among the weights; rename it in a "
                    "@confser.weights_migration of the module's class, which takes such things along",
                )
            matcher.add(_SetRuntime(table, switches, notes.get("buckets", {}), notes.get("sample")))
        saved_buffers = nodes.children_of(runtime["buffers"]) if "buffers" in runtime else {}
        for name, buffer in table.transient.items():
            if buffer is not None and buffer.is_meta and name not in saved_buffers:
                matcher.problem(
                    path, f"the buffer {name!r} is on the meta device, and the checkpoint lacks it"
                )
        return None

    def plan_part(self, value: Any, saved: nodes.Selected, path: str, matcher: Matcher) -> Action:
        table, assignments = table_of(value, matcher.peers), Assignments(matcher)
        built, inner = table.as_built(is_exact=True), nodes.join(path, RUNTIME)
        runtime = nodes.children_of(saved.children[RUNTIME]) if RUNTIME in saved.children else {}
        plan_tensors(table, _whole_children(saved, path, matcher), None, path, assignments, is_whole=False)
        attributes, buffers, gradients = (
            _whole_children(runtime[key], nodes.join(inner, key), matcher) if key in runtime else {}
            for key in (nodes.ATTRIBUTES, "buffers", "gradients")
        )
        planner = AttributePlanner(
            table.attributes, Judge(built, {}, matcher, path), assignments, path, table.buffers
        )
        planner.plan(attributes | buffers, buffers, is_whole=False)
        chosen = {name: each for name, each in table.parameters.items() if name in gradients}
        plan_gradients(chosen, gradients, {"zeroed": []}, path, matcher)
        switches = {
            key: set(outline(runtime[key]) if key in runtime else ours)
            for key, ours in table.switches.items()
        }
        matcher.add(_SetRuntime(table, switches, {}))
        return None

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        """Its plan has done all."""
        return value

    def on_versioned(self, cls: type) -> None:
        internals.mark_state_dicts(cls, record_of)


def _with_ties(entries: dict[str, nodes.Node], table: ModuleTable) -> dict[str, nodes.Node]:
    """safetensors holds tied weights under just one of their names."""
    given = {id(tensor): entries[name] for name, tensor in table.tensors.items() if name in entries}
    return {name: given[id(each)] for name, each in table.tensors.items() if id(each) in given} | entries


def _switch_new_parts(
    table: ModuleTable, switches: dict[str, set[str]], saved: Collection[str], added: Collection[str]
) -> None:
    """New parts are frozen or in eval mode if the target's are, and in eval mode if their parents are."""
    switches["frozen"].update(under(table.switches["frozen"], added))
    known = with_parents({name.rpartition(".")[0] for name in saved}).difference(under(table.modules, added))
    for path, module in table.modules.items():
        if path not in known and (not module.training or path.rpartition(".")[0] in switches["eval"]):
            switches["eval"].add(path)


def _whole_children(saved: nodes.Node, path: str, matcher: Matcher) -> dict[str, nodes.Node]:
    children = nodes.children_of(saved).items()
    found = {key: whole(node, nodes.join(path, key), matcher) for key, node in children if key != RUNTIME}
    return {key: node for key, node in found.items() if node is not None}


def _plan_attributes(
    table: ModuleTable,
    runtime: Mapping[str, nodes.Node],
    notes: Mapping[str, Any],
    planner: AttributePlanner,
    built: Mapping[str, Any],
) -> None:
    buffers = nodes.children_of(runtime["buffers"])
    if nodes.ATTRIBUTES not in runtime:
        # Format 1 lacks the attributes and configs that a cache follows from, so its module fills it anew.
        planner.reconfigured |= built["configs"].keys()
        planner.plan(
            {name: node for name, node in buffers.items() if fits(table.transient.get(name), node)}, buffers
        )
        return
    planner.reconfigured |= {
        path for path, each in built["configs"].items() if notes["configs"].get(path, each) != each
    }
    samples = notes["sample"], built["sample"]
    planner.is_seeded = None if None in samples else samples[0] == samples[1]
    planner.plan({**nodes.children_of(runtime[nodes.ATTRIBUTES]), **buffers}, buffers)


def _switched(
    key: str, saved: list[str], notes: Mapping[str, Any], built: Mapping[str, Any], matcher: Matcher
) -> set[str]:
    """The names that are in eval mode, or frozen. Where the script has changed one, it has its way."""
    if notes.get("exact") is not True or matcher.settings == "saved":
        return set(saved)
    ours = set(built[key])
    changed_by_script = ours.symmetric_difference(notes[key])
    return set(saved).difference(changed_by_script) | (ours & changed_by_script)


def _buckets(table: ModuleTable) -> dict[str, Any]:
    parallel = nn.parallel.DistributedDataParallel
    return {path: bucket_state(each) for path, each in table.wrappers if isinstance(each, parallel)}


@dataclass(eq=False)
class _SetRuntime(Restoration):
    table: ModuleTable
    switches: dict[str, set[str]]
    buckets: Mapping[str, Any]
    sample: Any = None

    def finish(self) -> None:
        if self.sample is not None:  # The module now descends from the values that the first start drew.
            self.table.as_built(is_exact=True).extras["sample"] = self.sample
        for owner, name in self.table.unreduced:
            setattr(owner, name, None)
        in_eval, frozen = self.switches["eval"], self.switches["frozen"]
        for path, module in (*self.table.modules.items(), *self.table.wrappers):
            if module.training == (path in in_eval):
                module.training = path not in in_eval
        for name, parameter in self.table.parameters.items():
            if parameter.requires_grad == (name in frozen) and (
                parameter.is_floating_point() or parameter.is_complex()
            ):
                parameter.requires_grad = name not in frozen
        for path, wrapper in self.table.wrappers:
            if (
                isinstance(wrapper, nn.parallel.DistributedDataParallel)
                and self.buckets.get(path) is not None
            ):
                set_bucket_state(wrapper, self.buckets[path])
