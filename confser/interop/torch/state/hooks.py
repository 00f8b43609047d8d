"""Runs a module's own `load_state_dict`, hooks and all, before any of its tensors is overwritten.

The saved tensors are stand-ins with no values yet, and copying one into a parameter is only noted. Whatever a
hook really uses is read at that moment, and whatever it overwrites is kept so that it can be put back. So
hooks see what they would under torch's own loading, at the cost in memory of only what they touch.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from confser.checkpoint import ArraySource, Fill, LoadStateDict, Transfer
from confser.interop.torch.ranks.dtensors import local_of
from confser.interop.torch.state.tensors import as_sink, has_values, storage_behind, torch_dtype

# What needs no values. `data` and `detach` give another tensor in the same storage, which is what counts.
_HARMLESS = frozenset(
    {"shape", "size", "ndim", "dim", "numel", "stride", "dtype", "device", "layout", "requires_grad"}
    | {
        "data",
        "detach",
        "grad",
        "element_size",
        "empty_like",
        "zeros_like",
        "ones_like",
        "__hash__",
        "__len__",
    }
)
# They give the tensor itself if it needs no converting.
_CONVERSIONS = frozenset({"to", "type_as", "contiguous", "cpu", "float", "double", "half", "bfloat16"})
_IN_PLACE_OPERATORS = frozenset(
    {
        # What is done to an array cannot be seen.
        "numpy",
        "__array__",
        "__setitem__",
        *(
            f"__i{name}__"
            for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
        ),
    }
)


class LoadingOnUse(TorchFunctionMode):
    def __init__(self, planned: Sequence[Fill]) -> None:
        """The `planned` fills are those of other objects, whose tensors a hook may look at too."""
        super().__init__()
        self._planned = planned
        # Each by the storage that it is for, which lives for as long as any tensor lies in it.
        self._stand_ins = WeakKeyDictionary[torch.UntypedStorage, tuple[str, ArraySource]]()
        self._copies: dict[torch.UntypedStorage, list[tuple[Fill, torch.Tensor]]] = defaultdict(list)
        self._changed: list[tuple[torch.Tensor, type[torch.Tensor], torch.Tensor, torch.Tensor | None]] = []

    def stand_in(self, path: str, source: ArraySource) -> torch.Tensor:
        # Its pages cost nothing until they are written, as `torch.empty` does in deterministic mode.
        storage = torch.UntypedStorage(source.nbytes, device="cpu")  # type: ignore[no-untyped-call]
        if source.nbytes:
            self._stand_ins[storage] = path, source
        return _tensor_in(storage, source)

    def remaining(self) -> Iterator[Fill]:
        """The copies that were only noted, and the values of the stand-ins that a hook has kept."""
        yield from map(self._fill_of, list(self._stand_ins))
        yield from (fill for copies in self._copies.values() for fill, _ in copies)

    def put_back(self) -> None:
        for tensor, cls, memory, values in reversed(self._changed):
            tensor.data, tensor.__class__ = memory, cls
            if values is not None:
                memory.copy_(values)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        called = getattr(func, "__name__", "")
        name = func.__self__.__name__ if called in ("__get__", "__set__") else called  # type: ignore[attr-defined]
        if called == "__set__" and name == "data":
            self._keep(args[0], with_values=False)
        elif (name == "copy_" and len(args) == 2 and self._note_copy(*args)) or (
            name in _CONVERSIONS and func(*args, **kwargs) is args[0]
        ):
            return args[0]
        elif name not in _HARMLESS and not (name.startswith("is_") and not name.endswith("nonzero")):
            for tensor in _tensors_in([args, kwargs]):
                self._settle(tensor)
            in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
            # `nn.init`'s functions pass their tensor by keyword.
            for tensor in _tensors_in([args[:1] or kwargs if in_place else (), kwargs.get("out")]):
                self._keep(tensor, with_values=True)
        return func(*args, **kwargs)

    def _fill_of(self, storage: torch.UntypedStorage) -> Fill:
        path, source = self._stand_ins.pop(storage)
        return Fill(path, source, as_sink(_tensor_in(storage, source)))

    def _note_copy(self, target: torch.Tensor, given: Any) -> bool:
        storage, target_storage = _storage_of(given), _storage_of(target)
        if storage is None or target_storage is None:
            return False
        if storage not in self._stand_ins or target_storage in self._stand_ins:
            return False
        path, source = self._stand_ins[storage]
        sink = as_sink(target)
        if (sink.shape, sink.dtype) != (source.shape, source.dtype) or not sink.writeable:
            return False
        self._copies[target_storage].append((Fill(path, source, sink), target))
        return True

    def _settle(self, tensor: torch.Tensor) -> None:
        """Give it the values that it should have by now."""
        if (storage := _storage_of(tensor)) is not None:
            fills = [self._fill_of(storage)] if storage in self._stand_ins else []
            for fill, target in self._copies.pop(storage, ()):
                self._keep(target, with_values=True)
                fills.append(fill)
            if planned := self._planned_in.pop(storage, None):
                whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
                self._keep(whole, with_values=True)
                fills = planned + fills
            for fill in fills:
                Transfer([(fill.source, fill.sink)]).run()

    @cached_property
    def _planned_in(self) -> dict[torch.UntypedStorage | None, list[Fill]]:
        found = defaultdict(list)
        for fill in self._planned:
            found[storage_behind(fill.sink)].append(fill)
        return found

    def _keep(self, tensor: torch.Tensor, *, with_values: bool) -> None:
        if is_lazy(tensor) or has_values(tensor):
            memory = tensor.data
            # One that repeats its elements cannot be written, by the hook or by `put_back`.
            with_values = with_values and (tensor.is_sparse or 0 not in memory.stride())
            self._changed.append((tensor, type(tensor), memory, memory.clone() if with_values else None))


@dataclass(eq=False)
class LoadAfterFills(LoadStateDict):
    """Its method finds the saved values in the tensors that it looks at, as if the model had been loaded."""

    planned: Sequence[Fill] = ()
    _loading: LoadingOnUse = field(init=False)

    def __post_init__(self) -> None:
        self._loading = LoadingOnUse(self.planned)

    def load(self) -> None:
        with self._loading if self.planned else nullcontext():
            super().load()

    def undo(self) -> None:
        self._loading.put_back()
        super().undo()


def _tensor_in(storage: torch.UntypedStorage, like: ArraySource) -> torch.Tensor:
    return torch.empty(0, dtype=torch_dtype(like.dtype), device="cpu").set_(storage).view(like.shape)


def _storage_of(tensor: Any) -> torch.UntypedStorage | None:
    is_dense = isinstance(tensor, torch.Tensor) and has_values(tensor) and not tensor.is_sparse
    return local_of(tensor).untyped_storage() if is_dense else None


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)
