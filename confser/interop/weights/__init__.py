"""Weights by name, to and from safetensors and npz files."""

import os
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from confser import checkpoint
from confser.checkpoint import (
    ArraySource,
    Box,
    FlatViews,
    Migrator,
    NamedParts,
    StoredArray,
    Strided,
    adapter_for,
    describe,
    is_within,
    join,
    nodes,
    parts_of,
    suggested_edit,
)
from confser.errors import CheckpointError, CheckpointMismatchError, Problem, listing
from confser.interop.saved_modules import MODULE_ADAPTER, RUNTIME, TENSOR_ADAPTER
from confser.interop.weights.files import (
    SUFFIXES,
    Weights,
    read_weights,
    read_weights_and_notes,
    write_weights,
)
from confser.interop.weights.models import added_in, by_name, model_in, notes_of, submodule, with_notes
from confser.interop.weights.values import converted, require_numbers
from confser.remote import FilePath

__all__ = ["load_weights", "read_weights", "save_weights", "weights_of"]

T = TypeVar("T")
Node = nodes.Node


def weights_of(source: Any, *, part: str | None = None) -> Weights:
    """Take the weights out of a model or a file, as one dict of numpy arrays.

    A torch module gives the names of its state dict, without the prefixes of `torch.compile` and DDP. A
    `cs.Trainer` or `cs.Optimizer` gives those of its `params`, without any normalizer. Nested keys are joined
    with slashes. Numbers and text are left out. Weights migrations that are due run first.

    Args:
        source: One of those, nested dicts of arrays, or the path of a checkpoint or a weights file. A tree
            gives the weights of its one model, or all its arrays if it has none.
        part: The path of the model to take, such as `"ema"`, where there are several.

    Returns:
        The arrays by name. Tied names have the same array object.

    Raises:
        CheckpointError: The file cannot be read, the source has several models or no such `part`, or two keys
            would give the same name.

    Examples:
        >>> from confser.interop.weights import weights_of
        >>> weights_of({"head": {"w": np.ones(2)}, "step": 7})
        {'head/w': array([1., 1.])}
    """
    with _model(source, part) as model:
        return _with_ties(_arrays(model), _values)


def save_weights(path: FilePath, source: Any, *, part: str | None = None) -> list[str]:
    """Write weights to a safetensors or npz file, which is replaced whole or not at all.

    The file records the versions of the modules, so that `load_weights` can migrate it later.

    Args:
        path: A path or URL that ends in `.safetensors` or `.npz`.
        source: A model or a file, as for [`weights_of`][confser.interop.weights.weights_of].
        part: The path of the model to take, where there are several.

    Returns:
        The names of the weights.

    Raises:
        CheckpointError: `weights_of` would fail, the extension is another one, or the file cannot be written.

    Examples:
        >>> import torch
        >>> from confser.interop.weights import save_weights
        >>> save_weights("model.safetensors", torch.nn.Linear(2, 1))
        ['weight', 'bias']
    """
    with _model(source, part) as model:
        weights = _with_ties(_arrays(model), lambda arrays: list(map(StoredArray, arrays)))
        write_weights(path, weights, notes_of(model))
    return list(weights)


def load_weights(
    source: Any,
    target: Any,
    *,
    part: str | None = None,
    strict: bool = True,
    cast: bool = False,
    edit: Callable[[checkpoint.Weights], object] | None = None,
    versions: Mapping[str, int] | None = None,
) -> list[str]:
    """Copy weights into a model by their names: all of them, or none.

    Unlike a restore, it leaves alone the train or eval mode, and which parameters are frozen.

    Args:
        source: A model or a file, as for [`weights_of`][confser.interop.weights.weights_of].
        target: A torch module, a `cs.Trainer`, a `cs.Optimizer`, or nested dicts and lists of arrays.
        part: The path of the model to take, where the source has several.
        strict: If false, names may be missing on either side, as long as one fits.
        cast: Allow rounding to a smaller float type. Otherwise a dtype is converted only if no value changes.
        edit: A function that first edits the [`Weights`][confser.checkpoint.Weights], after any migrations.
        versions: The version of each module by its tag, for a source that does not record it.

    Returns:
        The names in the target that got no value.

    Raises:
        CheckpointMismatchError: The names, shapes or dtypes do not fit. The target is unchanged.
        CheckpointError: `weights_of` would fail.

    Examples:
        >>> from confser.interop.weights import load_weights
        >>> np.savez("model.npz", body=np.ones(2))
        >>> model = {"body": np.zeros(2), "head": np.zeros(1)}
        >>> load_weights("model.npz", model, strict=False)
        ['head']
        >>> model["body"]
        array([1., 1.])
    """
    target = _unwrapped(target)
    places = by_name(_places(_entries(target), ""))
    leaves = {name: parent[key] for name, (parent, key) in places.items()}
    ours = _arrays(describe(leaves)) if leaves else {}
    with _model(source, part, target, edit, versions) as model:
        weights, added = _arrays(model), added_in(model)
        # Files commonly hold tied weights under just one of their names.
        given = {id(leaves[name]) for name in leaves.keys() & weights.keys()}
        missing = [name for name, leaf in leaves.items() if id(leaf) not in given]
        lacking = [name for name in missing if not any(is_within(parts_of(name), at) for at in added)]
        unused = [name for name in weights if name not in leaves]
        if (strict and (lacking or unused)) or not given:
            raise CheckpointMismatchError(
                f"the target is unchanged, as the weights lack {listing(lacking) or 'nothing'}, "
                f"and it has no place for {listing(unused) or 'nothing'}",
                remedy=suggested_edit(model, target, is_one_model=True),
            )
        values = {
            name: _as(name, weights[name], ours[name].dtype, cast) for name in leaves if name in weights
        }
        replaced = [name for name in values if ours[name].adapter not in (None, TENSOR_ADAPTER)]
        if not all(isinstance(places[name][0], MutableMapping | list) for name in replaced):
            raise CheckpointError("arrays that cannot change must lie in dicts or lists, which can")
        filled = {name: leaves[name] for name in values}
        if misfits := tuple(
            Problem(f"{name!r} has shape {each.shape}, the target's {ours[name].shape}", name)
            for name, each in values.items()
            if each.shape != ours[name].shape
        ):
            remedy = suggested_edit(model, target, is_one_model=True)
            raise CheckpointMismatchError("the target is unchanged", problems=misfits, remedy=remedy)
        checkpoint.restore(values, filled)
    for name, leaf in filled.items():
        if leaf is not leaves[name]:
            parent, key = places[name]
            parent[key] = leaf
    return missing


@contextmanager
def _model(
    source: Any,
    part: str | None,
    target: Any = None,
    edit: Any = None,
    versions: Mapping[str, int] | None = None,
) -> Iterator[Node]:
    """The one model in the source, as today's code would have saved it."""
    with ExitStack() as stack:
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else None
        if name is None:
            root = describe(source)
        elif Path(name).suffix.lower() not in SUFFIXES:
            root = stack.enter_context(checkpoint.CheckpointFile(source, rank=0)).nodes
            checkpoint.require_no_loose_state(root, name)
        else:
            arrays, notes = read_weights_and_notes(source)
            for key, array in arrays.items():
                require_numbers(key, array)
            root = with_notes(describe(arrays), notes)
        name = name or "the source"
        root = checkpoint.with_objects_upgraded(root, name, [], lambda path: True)
        model, inner = model_in(root, part)
        if inner:  # The names within a model are today's.
            model = submodule(Migrator(name).with_weights_edited(model), inner)
        yield Migrator(name, target, {"": edit} if edit else {}, versions or {}).with_weights_edited(model)


def _values(arrays: list[ArraySource]) -> list[Any]:
    """Views of those in this process's memory, and copies of the others."""
    if any(isinstance(array, Strided) and array.space is not checkpoint.HOST for array in arrays):
        return checkpoint.load_arrays(arrays)
    return [array.read(Box((0,) * len(array.shape), array.shape)).view() for array in arrays]


def _as(name: str, array: ArraySource, dtype: np.dtype[Any], cast: bool) -> Any:
    return array if array.dtype == dtype else converted(name, _values([array])[0], dtype, rounding=cast)


def _arrays(root: Node) -> dict[str, ArraySource]:
    def visit(node: Node, name: str) -> Iterator[tuple[str, ArraySource]]:
        if isinstance(array := nodes.unwrap(node), ArraySource):
            yield name, array
        for key, child in nodes.children_of(node).items():
            # An adapter's marks, which are no part of a name.
            if isinstance(node, nodes.Adapted) and key == "@weak":
                yield from visit(nodes.adapted(node.adapter, child), name)
            elif key != nodes.NOTES and (not isinstance(node, nodes.Adapted) or key != RUNTIME):
                yield from visit(child, join(name, key))

    if not (found := by_name(visit(root, ""))):
        raise CheckpointError("there are no arrays to take as weights")
    return found


def _with_ties(
    sources: Mapping[str, ArraySource], make: Callable[[list[ArraySource]], list[T]]
) -> dict[str, T]:
    """One object for names that are tied, and separate ones for all others."""

    def identity(name: str, array: ArraySource) -> Any:
        if array.adapter not in (None, TENSOR_ADAPTER) or not array.nbytes:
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


def _unwrapped(target: Any) -> Any:
    """A Trainer or an Optimizer stands for its parameters."""
    params = getattr(target, "params", None)
    return params if isinstance(params, FlatViews) else target


def _entries(target: Any) -> Any:
    if isinstance(adapter := adapter_for(target), NamedParts) and adapter.name == MODULE_ADAPTER:
        return adapter.parts(target, ())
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
