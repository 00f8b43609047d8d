"""What a subclass of Lightning's or Transformers' trainer holds that the framework does not save."""

import io
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from confser import checkpoint
from confser.checkpoint import Alone, digest, has_own_state, mark, nodes, pack
from confser.errors import CheckpointMismatchError, Problem
from confser.interop.torch.ranks.distributed import from_all_ranks, rank_of_this_process
from confser.interop.torch.ranks.dtensors import local_of
from confser.interop.torch.runtimes import Runtime
from confser.interop.torch.state.attributes import RUN_OBJECTS
from confser.interop.torch.state.module_table import table_of
from confser.interop.torch.state.tensors import has_values

# A larger model that the run leaves as it is, such as a teacher, is the script's to build again.
_ALWAYS_SAVED_BYTES = 64 << 20
_MAX_DEPTH, _MAX_ITEMS = 4, 1000
_OF_A_MODULE = vars(nn.Module()).keys()


class Subclass:
    """Its *objects* are its own models, parameters, optimizers, and whatever else has a state dict."""

    def __init__(self, trainer: Any, inherited: Collection[str], managed: Callable[[], list[Any]]) -> None:
        """The `inherited` attributes are the framework's, and so are the objects that are `managed`."""
        self._trainer, self._inherited, self._managed = trainer, inherited, managed
        self._holder = nn.Module()
        self._built: dict[str, bytes] = {}
        """The digests of the large models, as the script built them."""

    def note_as_built(self) -> None:
        objects = self._objects()
        checkpoint.note_as_built([self.attributes(), objects])
        self._built = {path: _digest(each) for path, each in objects.items() if _is_large(each)}

    def attributes(self) -> nn.Module:
        """The plain ones, on a module, so that they are saved as a module's are."""
        own = vars(self._holder)
        for name in own.keys() - _OF_A_MODULE:
            del own[name]
        plain = {name: _without_objects(each, 0) for name, each in self._own().items()}
        own.update({name: each for name, each in plain.items() if not _is_object(vars(self._trainer)[name])})
        return self._holder

    def take_attributes(self) -> None:
        """After a restore into `attributes()`."""
        restored, live = vars(self._holder), vars(self._trainer)
        for name in restored.keys() - _OF_A_MODULE:
            live[name] = _with_objects(restored[name], live.get(name), 0)

    def captured_objects(self) -> list[torch.Tensor]:
        """The bytes of each rank's. Ranks whose objects are equal get one tensor. All ranks must call it."""
        if not (objects := self._objects()):
            return []
        unchanged = {
            path: built for path, built in self._built.items() if _digest(objects.get(path)) == built
        }
        saved = {path: each for path, each in objects.items() if path not in unchanged}
        runtimes = {path: Runtime(objects[path]) for path in unchanged}
        tree = {"objects": saved, "unchanged": unchanged, "runtimes": runtimes}
        checkpoint.save(file := io.BytesIO(), tree, ranks=Alone())
        digests = from_all_ranks(own := digest([file.getbuffer()]))
        is_first = digests.index(own) == rank_of_this_process()
        contents = zip(digests, from_all_ranks(file.getvalue() if is_first else None), strict=True)
        tensors = {
            key: torch.frombuffer(bytearray(each), dtype=torch.uint8) for key, each in contents if each
        }
        return [tensors[key] for key in digests]

    def restore_objects(self, ranks: list[torch.Tensor]) -> None:
        """One that the script has gained since stays as it is built."""
        if not ranks:
            return
        file = io.BytesIO(ranks[rank_of_this_process() % len(ranks)].cpu().numpy().data)
        with checkpoint.open(file) as opened:
            unchanged = opened["unchanged"]
            paths = list(nodes.children_of(nodes.children_of(opened.nodes)["objects"]))
        objects = self._objects()
        problems = [
            Problem(f"{path!r} is missing; make it in __init__, so that it can be filled", path)
            for path in paths
            if path not in objects
        ] + [
            Problem(f"{path!r} was not saved, being large and unchanged; build it as the run did", path)
            for path, saved in unchanged.items()
            if self._built.get(path) != saved
        ]
        if problems:
            message = f"this {type(self._trainer).__name__} does not hold what the run's did"
            raise CheckpointMismatchError(message, problems=tuple(problems))
        target = {
            "objects": {path: objects[path] for path in paths},
            "unchanged": unchanged,
            "runtimes": {path: Runtime(objects[path]) for path in unchanged},
        }
        checkpoint.restore(file, target, ranks=Alone(), settings="new")

    def _own(self) -> dict[str, Any]:
        names = vars(self._trainer).keys() - self._inherited - _OF_A_MODULE
        return {name: vars(self._trainer)[name] for name in sorted(names)}

    def _objects(self) -> dict[str, Any]:
        found = dict(pair for name, each in self._own().items() for pair in _objects_in(each, name, 0))
        if not found:
            return {}
        managed = set()
        for each in self._managed():
            # accelerate wraps an optimizer and a scheduler.
            managed |= {id(each), id(getattr(each, "optimizer", None)), id(getattr(each, "scheduler", None))}
            managed.update(
                map(id, (*each.modules(), *each.parameters()) if isinstance(each, nn.Module) else ())
            )
        return {path: each for path, each in found.items() if id(each) not in managed}


def _is_object(value: Any) -> bool:
    # Not a loader: reading it moves it.
    has_state_dict = hasattr(type(value), "load_state_dict") and not hasattr(type(value), "__iter__")
    return isinstance(value, (nn.Module, nn.Parameter, *RUN_OBJECTS)) or (
        has_state_dict and has_own_state(value)
    )


def _items(value: Any, depth: int) -> dict[Any, Any]:
    """Those of a container that is searched for objects."""
    if not isinstance(value, list | tuple | dict) or depth >= _MAX_DEPTH or len(value) > _MAX_ITEMS:
        return {}
    return dict(value.items() if isinstance(value, Mapping) else enumerate(value))


def _objects_in(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if _is_object(value):
        yield path, value
    for key, item in _items(value, depth).items():
        yield from _objects_in(item, f"{path}/{key}", depth + 1)


def _without_objects(value: Any, depth: int) -> Any:
    """The value, or a copy with None for each object, which leaves the counters that lie beside them."""
    if not any(_objects_in(value, "", depth)):
        return value
    if _is_object(value):
        return None
    items = {key: _without_objects(item, depth + 1) for key, item in _items(value, depth).items()}
    return items if isinstance(value, dict) else list(items.values())


def _with_objects(restored: Any, live: Any, depth: int) -> Any:
    """Undoes `_without_objects`, in the containers of the `live` value where they can change."""
    if not any(_objects_in(live, "", depth)):
        return restored
    if _is_object(live) or type(restored) is not (dict if isinstance(live, dict) else list):
        return live
    ours = _items(live, depth)
    theirs = restored.items() if isinstance(restored, dict) else enumerate(restored)
    items = {key: _with_objects(item, ours.get(key), depth + 1) for key, item in theirs}
    if isinstance(live, tuple):
        return getattr(live, "_make", type(live))(items.values())
    live.clear()
    if isinstance(live, dict):
        live.update(items)
    else:
        live.extend(items.values())
    return live


def _is_large(value: Any) -> bool:
    tensors = table_of(value).tensors.values() if isinstance(value, nn.Module) else ()
    return sum(each.numel() * each.element_size() for each in tensors) > _ALWAYS_SAVED_BYTES


def _digest(module: Any) -> bytes:
    tensors = table_of(module).tensors if isinstance(module, nn.Module) else {}
    return digest(pack([name, _mark(each)]) for name, each in tensors.items())


def _mark(tensor: torch.Tensor) -> Any:
    """One that a checkpoint cannot hold, such as a quantized one, counts as unchanged."""
    return mark(local_of(tensor)) if has_values(tensor) else None
