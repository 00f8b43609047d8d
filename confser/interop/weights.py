"""Weights by name, to and from safetensors and npz files."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from confser import checkpoint
from confser.checkpoint import ArraySource, Box, StoredArray, Strided, describe, join, nodes
from confser.errors import CheckpointError, CheckpointMismatchError
from confser.interop.weight_files import SUFFIXES, FilePath, Weights, read_weights, write_weights
from confser.interop.weight_values import converted, require_numbers
from confser.optim import Optimizer
from confser.optim.plan import listing
from confser.training import Trainer

__all__ = ["load_weights", "read_weights", "save_weights", "weights_of"]

T = TypeVar("T")
Node = nodes.Node

_TENSOR = "torch.Tensor"


def weights_of(source: Any, *, part: str | None = None) -> Weights:
    """The weights of a mapping, a Trainer, an Optimizer, a torch module, or a file of any kind that has some.

    Of a tree that holds one model among other things, they are that model's. `part` is the path of the one
    to take, such as "ema". The keys of nested mappings are joined with slashes. Tied names get the same
    array object.
    """
    with _sources(source, part) as sources:
        return _with_ties(sources, _values)


@contextmanager
def unread_weights(source: Any, part: str | None) -> Iterator[dict[str, StoredArray]]:
    """Like `weights_of`, but a checkpoint is read only as the arrays are sliced."""
    with _sources(source, part) as sources:
        yield _with_ties(sources, lambda arrays: list(map(StoredArray, arrays)))


def save_weights(path: FilePath, source: Any, *, part: str | None = None) -> None:
    """Write `weights_of(source)` atomically, in the format that the extension of `path` names."""
    with unread_weights(source, part) as weights:
        write_weights(path, weights)


def load_weights(source: Any, target: Any, *, part: str | None = None, strict: bool = True) -> list[str]:
    """Copy `weights_of(source)` into a mapping, a Trainer, an Optimizer or a torch module: all, or nothing.

    A dtype is converted if that changes no value. Without `strict`, names may be missing on either side.
    Returns the names in the target that got no value.
    """
    places = _by_name(_places(_entries(target), ""))
    leaves = {name: parent[key] for name, (parent, key) in places.items()}
    ours = _arrays(describe(leaves)) if leaves else {}
    with _sources(source, part) as weights:
        # Files commonly hold tied weights under just one of their names.
        given = {id(leaves[name]) for name in leaves.keys() & weights.keys()}
        missing = [name for name, leaf in leaves.items() if id(leaf) not in given]
        unused = [name for name in weights if name not in leaves]
        if (strict and (missing or unused)) or not given:
            raise CheckpointMismatchError(
                f"the target is unchanged, as the weights lack {listing(missing) or 'nothing'}, "
                f"and it has no place for {listing(unused) or 'nothing'}"
            )
        values = {name: _as(name, weights[name], ours[name].dtype) for name in leaves if name in weights}
        replaced = [name for name in values if ours[name].adapter not in (None, _TENSOR)]
        if not all(isinstance(places[name][0], MutableMapping | list) for name in replaced):
            raise CheckpointError("arrays that cannot change must lie in dicts or lists, which can")
        filled = {name: leaves[name] for name in values}
        checkpoint.restore(values, filled)
    for name, leaf in filled.items():
        if leaf is not leaves[name]:
            parent, key = places[name]
            parent[key] = leaf
    return missing


@contextmanager
def _sources(source: Any, part: str | None) -> Iterator[dict[str, ArraySource]]:
    if isinstance(source, str | os.PathLike):
        if Path(source).suffix.lower() not in SUFFIXES:
            with checkpoint.CheckpointFile(source, rank=0) as file:
                yield _arrays(_model_in(file.nodes, part))
            return
        source = read_weights(source)
        for name, array in source.items():
            require_numbers(name, array)
    yield _arrays(_model_in(describe(source), part))


def _values(arrays: list[ArraySource]) -> list[Any]:
    """Views of those in this process's memory, and copies of the others."""
    if any(isinstance(array, Strided) and array.space is not checkpoint.HOST for array in arrays):
        return checkpoint.load_arrays(arrays)
    return [array.read(Box((0,) * len(array.shape), array.shape)).view() for array in arrays]


def _as(name: str, array: ArraySource, dtype: np.dtype[Any]) -> Any:
    return array if array.dtype == dtype else converted(name, _values([array])[0], dtype)


def _model_in(root: Node, part: str | None) -> Node:
    if part is not None:
        root = _at(root, part)
    models = _by_name(_models(root, ""))
    if len(models) > 1:
        raise CheckpointError(f"there are several models; choose one of {listing(models)} with `part`")
    return next(iter(models.values()), root)


def _by_name(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Keys such as 1 and "1", or "a/b" and a nested "a" and "b", give one name."""
    found: dict[str, T] = {}
    for name, value in pairs:
        if name in found:
            raise CheckpointError(f"two parts of the tree are both named {name!r}; rename one")
        found[name] = value
    return found


def _at(root: Node, path: str) -> Node:
    found = list(_parts(root, path))
    if not found:
        raise CheckpointError(f"there is no part {path!r} among {listing(map(str, nodes.children_of(root)))}")
    return _by_name((path, node) for node in found)[path]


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
    if isinstance(node, nodes.Adapted) and node.adapter == "torch.Module":
        yield path, node
    elif isinstance(node, nodes.ObjectNode) and "optimizer" in children:
        yield from ((path, model) for _, model in _models(children["optimizer"], path))
    elif isinstance(node, nodes.ObjectNode) and "params" in children:
        yield path, children["params"]
    else:
        for key, child in children.items():
            yield from _models(child, join(path, key))


def _arrays(root: Node) -> dict[str, ArraySource]:
    def visit(node: Node, name: str) -> Iterator[tuple[str, ArraySource]]:
        if isinstance(array := nodes.unwrap(node), ArraySource):
            yield name, array
        for key, child in nodes.children_of(node).items():
            # An adapter's marks, which are no part of a name.
            if isinstance(node, nodes.Adapted) and key == "@weak":
                yield from visit(nodes.adapted(node.adapter, child), name)
            elif not isinstance(node, nodes.Adapted) or key != "@runtime":
                yield from visit(child, join(name, key))

    if not (found := _by_name(visit(root, ""))):
        raise CheckpointError("there are no arrays to take as weights")
    return found


def _with_ties(
    sources: Mapping[str, ArraySource], make: Callable[[list[ArraySource]], list[T]]
) -> dict[str, T]:
    """One object for names that are tied, and separate ones for all others."""

    def identity(name: str, array: ArraySource) -> Any:
        if array.adapter not in (None, _TENSOR) or not array.nbytes:
            return name  # JAX's arrays never change, so sharing one ties nothing.
        if isinstance(array, Strided) and isinstance(array.owner, np.ndarray):
            return id(array.owner)
        if isinstance(array, Strided):  # A state dict has a tensor of its own for each name.
            return array.space, array.address, array.dtype, array.shape, array.strides
        return array

    identities = {name: identity(name, array) for name, array in sources.items()}
    distinct = dict(zip(identities.values(), sources.values(), strict=True))
    made = dict(zip(distinct, make(list(distinct.values())), strict=True))
    return {name: made[each] for name, each in identities.items()}


def _entries(target: Any) -> Any:
    if isinstance(target, Trainer | Optimizer):
        return target.params
    if (torch := sys.modules.get("torch")) and isinstance(target, torch.nn.Module):
        from confser.interop.torch.module_table import table_of

        return table_of(target).state_dict()
    if not isinstance(target, Mapping | list):
        raise CheckpointError(f"cannot load weights into a {type(target).__name__}")
    return target


def _places(tree: Any, path: str) -> Iterator[tuple[str, tuple[Any, Any]]]:
    """For the name of each array, the container and the key under which it lies."""
    for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        if isinstance(value, Mapping | list | tuple):
            yield from _places(value, join(path, key))
        elif hasattr(value, "dtype") and not isinstance(value, np.generic):
            yield join(path, key), (tree, key)
