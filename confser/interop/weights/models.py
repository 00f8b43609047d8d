"""Finds the model in a tree whose weights are meant, and what a weights file notes of its versions."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from confser.checkpoint import UNTAGGED, Parts, describe, is_within, join, nodes, parts_of
from confser.errors import CheckpointError, Remedy, listing
from confser.interop.saved_modules import ADDED, MODULE_ADAPTER, RUNTIME, is_bare, notes_among
from confser.interop.weights.files import Notes

T = TypeVar("T")
Node = nodes.Node


def model_in(root: Node, part: str | None) -> tuple[Node, str]:
    """And the name of the submodule of it that the `part` goes on to, if any."""
    if part is not None and (found := list(_parts(root, part))):
        root = by_name((part, node) for node in found)[part]
    elif part is not None:
        models = by_name(_models(root, "")) | {
            str(key): child for key, child in nodes.children_of(root).items()
        }
        holders = [path for path in models if path and part.startswith(f"{path}/")]
        if holders:
            return models[max(holders, key=len)], part[len(max(holders, key=len)) + 1 :]
        return model_in(root, None)[0], part
    models = by_name(_models(root, ""))
    if len(models) > 1:
        remedy = Remedy("part", "choose one with part=", next(iter(models)))
        raise CheckpointError(f"there are several models: {listing(models)}", remedy=remedy)
    return next(iter(models.values()), root), ""


def submodule(model: Node, name: str) -> Node:
    """Of a state dict, whose names have dots."""
    start, children = parts_of(name), nodes.children_of(model)

    def inside(paths: Iterable[Any]) -> dict[Any, str]:
        found = (path for path in paths if is_within(parts_of(str(path)), start))
        return {path: str(path)[len(name) + 1 :] for path in found}

    if not (entries := {new: children[old] for old, new in inside(children).items() if new}):
        tops = dict.fromkeys(str(key).partition(".")[0] for key in children if key != RUNTIME)
        raise CheckpointError(f"there is no part {name!r} among {listing(tops)}")
    if RUNTIME not in children:
        return (
            nodes.Adapted(MODULE_ADAPTER, nodes.DictNode(entries))
            if _is_module(model)
            else nodes.DictNode(entries)
        )
    notes = _notes(model)
    records = (notes.get(nodes.VERSIONS) or {}).items()
    versions = {tag: {at: list(inside(paths).values()) for at, paths in own.items()} for tag, own in records}
    added = list(inside(notes.get(ADDED, ())).values())
    return with_notes(
        nodes.DictNode(entries), {nodes.VERSIONS: None if is_bare(notes) else versions, ADDED: added}
    )


def with_notes(entries: Node, notes: Notes) -> Node:
    """A state dict as a saved module."""
    if not notes:
        return entries
    return nodes.Adapted(
        MODULE_ADAPTER,
        nodes.DictNode({**nodes.children_of(entries), RUNTIME: describe({nodes.NOTES: notes})}),
    )


def notes_of(model: Node) -> Notes:
    """Nothing for a model with no versioned class, whose file is then like anyone else's."""
    notes = _notes(model)
    versions = {
        tag: own for tag, own in (notes.get(nodes.VERSIONS) or {}).items() if not tag.startswith(UNTAGGED)
    }
    return {nodes.VERSIONS: versions, ADDED: notes.get(ADDED, [])} if versions else {}


def added_in(model: Node) -> list[Parts]:
    """What an edit has declared new."""

    def visit(node: Node, path: str) -> Iterator[str]:
        if getattr(node, "adapter", None) == nodes.KEPT:
            yield path
        elif isinstance(state := nodes.unwrap(node), nodes.Branch):
            for key, child in state.children.items():
                yield from visit(child, join(path, key))

    return list(map(parts_of, _notes(model).get(ADDED, ()) if _is_module(model) else visit(model, "")))


def by_name(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Keys such as 1 and "1", or "a/b" and a nested "a" and "b", give one name."""
    found: dict[str, T] = {}
    for name, value in pairs:
        if name in found:
            raise CheckpointError(f"two parts of the tree are both named {name!r}; rename one")
        found[name] = value
    return found


def _is_module(node: Node) -> bool:
    return isinstance(node, nodes.Adapted) and node.adapter == MODULE_ADAPTER


def _notes(model: Node) -> Mapping[str, Any]:
    runtime = nodes.children_of(model).get(RUNTIME) if _is_module(model) else None
    return notes_among(nodes.children_of(runtime)) if runtime else {}


def _parts(root: Node, path: str) -> Iterator[Node]:
    children = [(str(key), child) for key, child in nodes.children_of(root).items()]
    for key, child in children:
        if path == key:
            yield child
        elif path.startswith(f"{key}/"):
            yield from _parts(child, path.removeprefix(f"{key}/"))
    # Flat names have slashes of their own.
    if below := {key[len(path) + 1 :]: child for key, child in children if key.startswith(f"{path}/")}:
        yield nodes.DictNode(below)


def _models(node: Node, path: str) -> Iterator[tuple[str, Node]]:
    """Torch modules, and the parameters of optimizers. A Trainer's are those of its own optimizer."""
    state = nodes.unwrap(node)
    children = state.children if isinstance(state, nodes.Branch) else {}
    if _is_module(node):
        yield path, node
    elif isinstance(node, nodes.ObjectNode) and "optimizer" in children:
        yield from ((path, model) for _, model in _models(children["optimizer"], path))
    elif isinstance(node, nodes.ObjectNode) and "params" in children:
        yield path, children["params"]
    else:
        for key, child in children.items():
            yield from _models(child, join(path, key))
