"""Weights by name, to and from safetensors and npz files."""

import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from confser import checkpoint
from confser.checkpoint.loading import read_arrays
from confser.checkpoint.nodes import Node, children_of, describe, join, unwrap
from confser.checkpoint.reader import open_reader
from confser.errors import CheckpointError, CheckpointMismatchError
from confser.interop.weight_files import SUFFIXES, FilePath, Weights, read_weights, write_weights
from confser.interop.weight_values import converted
from confser.optim import Optimizer
from confser.optim.plan import listing
from confser.training import Trainer

__all__ = ["load_weights", "read_weights", "save_weights", "weights_of"]

T = TypeVar("T")


def weights_of(source: Any, *, part: str | None = None) -> Weights:
    """The weights of a mapping, a Trainer, an Optimizer, a torch module, or a file of any kind that has some.

    Of a tree that holds one model among other things, they are that model's. `part` is the path of the one
    to take, such as "ema". The keys of nested mappings are joined with slashes. Tied names get the same
    array object.
    """
    if not isinstance(source, str | os.PathLike):
        return _with_ties(_arrays(_model_in(describe(source), part)), lambda array: array)
    if Path(source).suffix.lower() in SUFFIXES:
        weights = read_weights(source)
        return weights if part is None else weights_of(weights, part=part)
    with open_reader(source) as reader:
        nodes = _arrays(_model_in(reader.manifest.root, part))
        read = read_arrays(reader, Node("dict", None, nodes))
    return _with_ties(nodes, read)


def save_weights(path: FilePath, source: Any, *, part: str | None = None) -> None:
    """Write `weights_of(source)` atomically, in the format that the extension of `path` names."""
    write_weights(path, weights_of(source, part=part))


def load_weights(source: Any, target: Any, *, part: str | None = None, strict: bool = True) -> list[str]:
    """Copy `weights_of(source)` into a mapping, a Trainer, an Optimizer or a torch module: all, or nothing.

    A dtype is converted if that changes no value. Without `strict`, names may be missing on either side.
    Returns the names in the target that got no value.
    """
    weights, places = weights_of(source, part=part), _by_name(_places(_entries(target), ""))
    leaves = {name: parent[key] for name, (parent, key) in places.items()}
    ours = {name: next(iter(weights_of({"": leaf}).values())) for name, leaf in leaves.items()}
    # Files commonly hold tied weights under just one of their names.
    given = {id(leaves[name]) for name in leaves.keys() & weights.keys()}
    missing = [name for name, leaf in leaves.items() if id(leaf) not in given]
    unused = [name for name in weights if name not in leaves]
    if (strict and (missing or unused)) or not given:
        raise CheckpointMismatchError(
            f"the target is unchanged, as the weights lack {listing(missing) or 'nothing'}, "
            f"and it has no place for {listing(unused) or 'nothing'}"
        )
    values = {name: converted(name, weights[name], ours[name].dtype) for name in leaves if name in weights}
    filled = {name: leaves[name] for name in values}
    # A restore checks everything first, and knows how to write each framework's arrays.
    file = io.BytesIO()
    file.name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the source"
    checkpoint.save(file, values)
    checkpoint.restore(file, filled)
    replaced = {name: leaf for name, leaf in filled.items() if leaf is not leaves[name]}
    if not all(isinstance(places[name][0], MutableMapping | list) for name in replaced):
        raise CheckpointError("arrays that cannot change must lie in dicts or lists, which can")
    for name, leaf in replaced.items():
        parent, key = places[name]
        parent[key] = leaf
    return missing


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
        raise CheckpointError(f"there is no part {path!r} among {listing(map(str, children_of(root)))}")
    return _by_name((path, node) for node in found)[path]


def _parts(root: Node, path: str) -> Iterator[Node]:
    children = [(str(key), child) for key, child in children_of(root).items()]
    for key, child in children:
        if path == key:
            yield child
        elif path.startswith(f"{key}/"):
            yield from _parts(child, path.removeprefix(f"{key}/"))
    # Flat names have slashes of their own.
    if below := {key[len(path) + 1 :]: child for key, child in children if key.startswith(f"{path}/")}:
        yield Node("dict", None, below)


def _models(node: Node, path: str) -> Iterator[tuple[str, Node]]:
    """Torch modules, and the parameters of optimizers. A Trainer's are those of its own optimizer."""
    children = unwrap(node).children
    if node.kind == "adapted" and node.value[0] == "torch.Module":
        yield path, node
    elif node.kind == "object" and "optimizer" in children:
        yield from ((path, model) for _, model in _models(children["optimizer"], path))
    elif node.kind == "object" and "params" in children:
        yield path, children["params"]
    else:
        for key, child in children.items():
            yield from _models(child, join(path, key))


def _arrays(root: Node) -> dict[str, Node]:
    def visit(node: Node, name: str) -> Iterator[tuple[str, Node]]:
        if unwrap(node).kind == "array":
            yield name, node
        for key, child in children_of(node).items():
            # An adapter's marks, which are no part of a name.
            if node.kind == "adapted" and key == "@weak":
                yield name, Node("adapted", (node.value[0], child))
            elif node.kind != "adapted" or key != "@runtime":
                yield from visit(child, join(name, key))

    if not (found := _by_name(visit(root, ""))):
        raise CheckpointError("there are no arrays to take as weights")
    return found


def _with_ties(nodes: Mapping[str, Node], array_of: Callable[[Any], Any]) -> Weights:
    """The arrays, with one object for names that are tied and separate ones for all others."""
    weights: Weights = {}
    tensors: dict[Any, Any] = {}
    for name, node in nodes.items():
        array = array_of(unwrap(node).value)
        if node.kind == "adapted" and node.value[0] != "torch.Tensor":
            array = array.view()  # JAX's arrays never change, so sharing one ties nothing.
        elif node.kind == "adapted" and (tensor := node.source) is not None:
            # A state dict has a tensor of its own for each name.
            memory = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
            array = tensors.setdefault((memory, tensor.is_conj(), tensor.is_neg()), array)
        weights[name] = array
    return weights


def _entries(target: Any) -> Any:
    if isinstance(target, Trainer | Optimizer):
        return target.params
    if (torch := sys.modules.get("torch")) and isinstance(target, torch.nn.Module):
        from confser.interop.torch.modules import plain_state_dict

        return plain_state_dict(target)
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
