"""Runs the state migrations of `Stateful` objects on nodes, for readers that do not build the objects."""

from collections.abc import Callable

from confser.checkpoint.edit.versions import BY_NAME
from confser.checkpoint.storage.packing import pack
from confser.checkpoint.tree.building import Builder, changes_state, loaded, unpack_config, upgraded
from confser.checkpoint.tree.describing import describe
from confser.checkpoint.tree.nodes import (
    Branch,
    ConfigNode,
    DictNode,
    Node,
    ObjectNode,
    by_path,
    children_of,
    place,
    rebuilt,
    walk,
)
from confser.checkpoint.tree.protocol import Blueprint
from confser.errors import CheckpointError, ConfigError
from confser.serial import MigrationStep, to_dict
from confser.serial.registry import REGISTRY


def may_be_due(packed_tree: bytes) -> bool:
    """A quick answer, from whether the tree so much as names a class whose state or weights can migrate."""
    tags = [
        tag
        for tag, each in REGISTRY.items()
        if each.chain and any(link.state for link in each.chain.values())
    ]
    return any(tag.encode() in packed_tree for tag in (*tags, *BY_NAME))


def with_objects_upgraded(
    root: Node, source_name: str, all_steps: list[MigrationStep], is_wanted: Callable[[str], bool]
) -> Node:
    """An object whose classes this program lacks stays as it is, with its old version."""
    paths = {node: path for path, node in by_path(root, ObjectNode, slices=False).items() if is_wanted(path)}

    def change(node: Node) -> "Node | None":
        if not isinstance(node, ObjectNode) or node not in paths:
            return None
        try:
            blueprint, steps = unpack_config(node.packed, paths[node], source_name, None)
        except ConfigError:
            return None
        if not (changes_state(steps) and isinstance(blueprint, Blueprint)):
            return None
        all_steps.extend(steps)
        state = Builder(loaded(node), source_name, all_steps).children(node, paths[node])
        children = children_of(describe(upgraded(blueprint, steps, state)))
        return ObjectNode(dict(children), pack(to_dict(blueprint)), node.replicated)

    return rebuilt(root, change) if paths else root


def require_no_loose_state(root: Node, source_name: str) -> None:
    """Refuse a tree with a state migration that only its user can run, since no object owns that state."""
    outside = rebuilt(root, lambda node: DictNode({}) if isinstance(node, ConfigNode | ObjectNode) else None)
    has_loose_state = any(not isinstance(node, Branch) for _, node in walk(outside, slices=False))
    for path, node in by_path(
        root, ConfigNode | ObjectNode if has_loose_state else ObjectNode, slices=False
    ).items():
        try:
            config, steps = unpack_config(node.packed, path, source_name, None)
        except ConfigError:
            continue
        is_object = isinstance(node, ObjectNode) and isinstance(config, Blueprint)
        if is_object and type(config).upgrade_state is not Blueprint.upgrade_state:
            continue
        for step in steps:
            if step.changes_state and not (is_object and step.config is config):
                raise CheckpointError(
                    f"{source_name}: {step.tag} at {place(path)} has a state migration from version "
                    f"{step.from_version}, and it is not known which state that is for. Load the file with "
                    "steps=, pass that state through confser.upgrade_state, and save it again"
                )
