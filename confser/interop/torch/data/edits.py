"""What a trainer's hooks change in the data, such as a difficulty, a sampler's weights or a transform.

Only hooks are watched. What a dataset changes as it is read, such as a cache, must not come back in part.
"""

import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, Dataset, Sampler

from confser.checkpoint import nodes
from confser.errors import CheckpointError, Remedy
from confser.interop.torch.data.loader import ResumableLoader
from confser.interop.torch.state.attributes import is_plain
from confser.serial.layouts import tokens_in

_IN_WORKERS = ("dataset", "collate_fn")
_PARTS = (*_IN_WORKERS, "sampler", "batch_sampler")
_MAX_OWNERS, _MAX_ITEMS = 10_000, 1000
_MAX_WATCHED, _MAX_SAVED = 1 << 17, 1 << 24
"""In elements. A longer value is watched through a sample of them, and counts as an object."""


class Edits:
    """A path is the name of a loader or of another root, and the attributes that lead on from there."""

    def __init__(self, roots: Callable[[], dict[str, Any]], *ignored: Any) -> None:
        self._roots, self._ignored = roots, ignored
        self._values: dict[str, bool] = {}
        """The paths of plain values, and whether each was only ever changed in place."""
        self._objects: dict[str, str] = {}
        """The paths of transforms and the like, which cannot be saved, with a description of each."""
        self._awaited: dict[str, str] = {}

    @contextmanager
    def noted(self) -> Iterator[list[str]]:
        """After the block, the list has the paths of what it changed and a checkpoint cannot hold."""
        before = [
            (path, own, {name: (each, _contents(each)) for name, each in own.items()})
            for path, own in self._owners().items()
        ]
        yield (unsaved := [])
        changes = {
            f"{path}.{name}": (value, name in old and value is old[name][0])
            for path, own, old in before
            for name, value in own.items()
            if name not in old or not _is_same(value, *old[name])
        }
        for path, (value, is_in_place) in changes.items():
            self._awaited.pop(path, None)
            self._objects.pop(path, None)
            was_in_place = self._values.pop(path, True)
            if _can_be_saved(value):
                self._values[path] = was_in_place and is_in_place
                continue
            unsaved.append(path)
            self._values = {old: each for old, each in self._values.items() if not old.startswith(f"{path}.")}
            if _shapes_batches(value):
                self._objects[path] = self._description(value)
        for name, root in self._roots().items():
            inside = tuple(f"{name}.{part}" for part in _IN_WORKERS)
            if isinstance(root, ResumableLoader) and any(path.startswith(inside) for path in changes):
                root._source._workers.dismiss()  # Persistent ones would keep the old values until a resume.

    def state(self) -> dict[str, Any]:
        now = self._found(self._values)
        values = {path: [own[name], self._values[path]] for path, (own, name) in now.items() if name in own}
        values = {path: each for path, each in values.items() if _can_be_saved(each[0])}
        return {"values": values, "objects": self._awaited | self._objects}

    def restore(self, state: dict[str, Any]) -> None:
        for path, (own, name) in self._found(state["values"]).items():
            value, self._values[path] = state["values"][path]
            old = own.get(name)
            if not (self._values[path] and type(old) is type(value) and _filled(old, value)):
                own[name] = value
        self._awaited = {path: each for path, each in state["objects"].items() if path not in self._objects}

    def check(self) -> None:
        """Before a batch is read. By then a hook or the script must have built the objects again."""
        for path, (own, name) in self._found(self._awaited).items():
            if self._description(own.get(name)) != self._awaited[path]:
                raise CheckpointError(
                    f"a hook of the run replaced {path}, which a checkpoint cannot hold",
                    remedy=Remedy(
                        "ignore_data_skip",
                        "set it in the hook that starts each epoch, or resume with ignore_data_skip",
                        True,
                    ),
                )
        self._objects, self._awaited = self._awaited | self._objects, {}

    def _found(self, paths: dict[str, Any]) -> dict[str, tuple[dict[str, Any], str]]:
        owners, parts = self._owners() if paths else {}, {path: path.rpartition(".") for path in paths}
        return {path: (owners[owner], name) for path, (owner, _, name) in parts.items() if owner in owners}

    def _owners(self) -> dict[str, dict[str, Any]]:
        roots: dict[str, Any] = {}
        for name, root in self._roots().items():
            if isinstance(root, ResumableLoader):
                roots |= {f"{name}.{part}": getattr(root._shell.inner, part, None) for part in _PARTS}
            else:
                roots[name] = root
        return _attributes_under(roots, self._ignored)

    def _description(self, value: Any) -> str:
        owners = _attributes_under({"": value}, self._ignored)
        parts = [(path, name, _label(each)) for path, own in owners.items() for name, each in own.items()]
        return xxhash.xxh3_64_hexdigest(ascii([_label(value), parts]).encode())


def _attributes_under(roots: dict[str, Any], ignored: tuple[Any, ...]) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    waiting, seen = deque(roots.items()), set(map(id, ignored))
    while waiting and len(seen) < _MAX_OWNERS:
        path, value = waiting.popleft()
        value = value.__self__ if inspect.ismethod(value) else value
        if id(value) in seen:
            continue
        seen.add(id(value))
        parts: Any = ()
        if isinstance(value, list | tuple | dict) and len(value) <= _MAX_ITEMS:
            parts = value.items() if isinstance(value, dict) else enumerate(value)
        elif _is_owner(value):
            parts = found.setdefault(path, vars(value)).items()
        waiting += (
            (f"{path}.{name}", each)
            for name, each in parts
            if isinstance(name, str | int) and type(each) not in nodes.PRIMITIVES
            if not isinstance(each, torch.Tensor | np.ndarray | DataLoader)
        )
    return found


def _is_owner(value: Any) -> bool:
    package = type(value).__module__.partition(".")[0]
    is_foreign = package in sys.stdlib_module_names and package not in ("types", "argparse")
    return not (is_foreign or inspect.isclass(value)) and isinstance(getattr(value, "__dict__", None), dict)


def _contents(value: Any) -> Any:
    """What shows a change in place."""
    if isinstance(value, torch.Tensor):
        return None if value.is_inference() else value._version
    if type(value) is np.ndarray:
        return xxhash.xxh3_64_digest(value.flat[:: value.size // _MAX_WATCHED + 1].tobytes())
    if isinstance(value, list):
        return len(value), list(map(id, sample := value[:: len(value) // _MAX_WATCHED + 1])), _Held(sample)
    if isinstance(value, dict | set):
        items = value.values() if isinstance(value, dict) else value
        return len(value), list(map(id, sample := list(islice(items, _MAX_WATCHED)))), _Held(sample)
    return None


class _Held(list[Any]):
    """Keeps objects alive, so that no other gets their ids. It takes no part in a comparison."""

    def __eq__(self, other: object) -> bool:
        return True


def _is_same(value: Any, old: Any, contents: Any) -> bool:
    if type(value) in nodes.PRIMITIVES:
        return type(value) is type(old) and (value is old or value == old)
    return value is old and _contents(value) == contents


def _can_be_saved(value: Any) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return bool(np.prod(value.shape) <= _MAX_SAVED) and is_plain(value)
    return is_plain(value)


def _shapes_batches(value: Any) -> bool:
    """Unlike an open file or a cache of images, which a dataset makes again by itself."""
    items = value[:_MAX_ITEMS] if isinstance(value, list | tuple) else [value]
    kinds = (Dataset, Sampler, torch.Tensor, np.ndarray)
    return any(callable(each) or isinstance(each, kinds) for each in items)


def _label(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_label(each) for each in value[:_MAX_ITEMS]]
    if isinstance(value, partial):
        return _label([value.func, value.args, list(value.keywords.items())])
    if inspect.isfunction(value):
        held = [*(value.__defaults__ or ()), *inspect.getclosurevars(value).nonlocals.values()]
        return value.__qualname__, [each for each in held if type(each) in nodes.PRIMITIVES]
    return value if type(value) in nodes.PRIMITIVES else type(value).__qualname__


def _filled(old: Any, value: Any) -> bool:
    if isinstance(old, torch.Tensor | np.ndarray) and old.shape == value.shape:
        old[...] = value
    elif isinstance(old, list):
        old[:] = value
    elif isinstance(old, dict | set):
        tokens = tokens_in(old) if isinstance(old, dict) else {}
        old.clear()
        old.update(value)
        old.update(tokens)
    else:
        return False
    return True
