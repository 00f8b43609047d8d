"""Tensors as arrays, and back."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.autograd.graph import increment_version
from torch.nn.parameter import is_lazy

from confser.checkpoint import (
    HOST,
    Action,
    Adapt,
    Adapter,
    ArraySink,
    ArraySource,
    Box,
    Boxed,
    Fill,
    Matcher,
    Peers,
    PlanningAdapter,
    Restoration,
    Strided,
    Transfer,
    Varying,
    dtype_name,
    dtype_named,
    has_own_state,
    memo_of,
    nodes,
    outline,
)
from confser.errors import CheckpointError
from confser.interop.saved_modules import TENSOR_ADAPTER
from confser.interop.torch.internals import sparse_parts
from confser.interop.torch.ranks.distributed import TorchRanks
from confser.interop.torch.ranks.dtensors import (
    empty_beside,
    held_boxes,
    is_dtensor,
    is_repeated,
    local_of,
    pending_reduction,
)
from confser.interop.torch.state import devices

PENDING = "@pending"

# Carry the bits of the dtypes that torch and numpy cannot pass to each other.
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16}
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


@cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    try:
        return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    except TypeError:
        try:
            return dtype_named(str(dtype).removeprefix("torch."))
        except ValueError:
            raise CheckpointError(f"a checkpoint cannot hold {dtype}") from None


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return to_tensor(np.empty(0, dtype)).dtype


def to_array(tensor: torch.Tensor) -> NDArray[Any]:
    """A view of the tensor's memory if that is on the CPU and holds its plain values, or else a copy."""
    _require_values(tensor)
    dtype = numpy_dtype(tensor.dtype)
    host = tensor.detach().cpu().resolve_conj().resolve_neg()
    if dtype_name(dtype) == dtype.str:
        return host.numpy()
    return host.view(_INTEGER_OF_SIZE[dtype.itemsize]).numpy().view(dtype)


def to_tensor(array: NDArray[Any]) -> torch.Tensor:
    """A view of the array's memory."""
    name = None if array.dtype.kind in "biuc" or array.dtype.char in "efd" else dtype_name(array.dtype)
    if name is None:
        return torch.from_numpy(array)
    bits = array.view(numpy_dtype(_INTEGER_OF_SIZE[array.itemsize]))
    dtype: torch.dtype = getattr(torch, name)
    return torch.from_numpy(bits).view(dtype)


def as_sink(tensor: torch.Tensor) -> ArraySink:
    """The tensor for a checkpoint to read or fill. Unlike `numpy()`, it leaves its storage resizable."""
    if type(tensor) not in _PLAIN_TYPES or tensor.is_nested or tensor.layout is not torch.strided:
        if is_dtensor(tensor):
            if pending_reduction(tensor):
                raise CheckpointError(
                    "the target is a DTensor that is yet to be reduced; redistribute it first"
                )
            return _parts_of(tensor)
        _require_values(tensor)
    dtype, size, device = numpy_dtype(tensor.dtype), tensor.nbytes, devices.space_of(tensor)
    if (
        not (device or tensor.is_cpu)
        or tensor.is_conj()
        or tensor.is_neg()
        or not (address := tensor.data_ptr())
    ):
        return _TensorElsewhere(tensor)
    strides = None if tensor.is_contiguous() else tuple(step * dtype.itemsize for step in tensor.stride())
    sink = Strided(HOST, address, dtype, tuple(tensor.shape), strides, size, tensor.untyped_storage())
    if device:
        sink.space, sink.address, sink.device = device, device.address_of(tensor), str(tensor.device)
    return sink


def _parts_of(tensor: torch.Tensor) -> Boxed:
    """Of a DTensor."""
    ranks, sink = TorchRanks(), as_sink(local := local_of(tensor))
    pieces = [(box, sink.part(inside)) for box, inside in held_boxes(tensor, local)]
    parts = Boxed(sink.dtype, tuple(tensor.shape), pieces, ranks)
    parts.device, parts.repeated = sink.device, is_repeated(tensor, ranks.size)
    return parts


def _dtensors_among(peers: Peers) -> dict[tuple[int, ...], dict[Any, torch.Tensor]]:
    """By their shape, one for each way in which such are sharded."""
    memo = memo_of(peers)
    if _dtensors_among not in memo:
        found = memo[_dtensors_among] = {}
        for _, peer in peers:
            tensors: Any = peer.parameters() if isinstance(peer, torch.nn.Module) else [peer]
            for each in filter(is_dtensor, tensors):
                found.setdefault(tuple(each.shape), {})[each.device_mesh, each.placements] = each
    return memo[_dtensors_among]  # type: ignore[no-any-return]


def _terms_in(saved: nodes.Node) -> tuple[nodes.Node, Any]:
    """The array, and the reduction that it still needs."""
    parts = {} if isinstance(saved, ArraySource) else nodes.children_of(saved)
    if parts.keys() == {PENDING, "terms"}:
        return parts["terms"], outline(parts[PENDING])
    return saved, None


def _sink_for(tensor: torch.Tensor, pending: Any) -> ArraySink:
    if pending and pending != pending_reduction(tensor):
        raise CheckpointError(
            f"the checkpoint has terms that were yet to be reduced, on a mesh of shape {pending[0]} with the "
            f"placements {pending[1]}; only the same layout can take them"
        )
    return _parts_of(tensor) if pending else as_sink(tensor)


class _TensorElsewhere(ArraySink):
    """One whose values torch must fetch, as from Apple's GPUs. They pass through the host a box at a time."""

    def __init__(self, tensor: torch.Tensor) -> None:
        _require_values(tensor)
        self._tensor = tensor.detach()
        self.dtype, self.shape, self.nbytes = numpy_dtype(tensor.dtype), tuple(tensor.shape), tensor.nbytes
        self.device = str(tensor.device)
        # torch copies into no tensor that repeats its elements.
        self.writeable = all(
            step or length < 2 for step, length in zip(tensor.stride(), self.shape, strict=True)
        )

    def read(self, box: Box) -> NDArray[Any]:
        return to_array(self._tensor[box.slices])

    def write(self, box: Box, values: NDArray[Any]) -> None:
        with torch.inference_mode(self._tensor.is_inference()):
            self._tensor[box.slices].copy_(to_tensor(np.array(values)))


def storage_behind(sink: ArraySink) -> torch.UntypedStorage | None:
    """Of the tensor that `as_sink` was given."""
    owner: Any = sink.pieces[0][1] if isinstance(sink, Boxed) and sink.pieces else sink
    while isinstance(owner, Strided):
        owner = owner.owner
    if isinstance(owner, _TensorElsewhere):
        owner = owner._tensor.untyped_storage()
    return owner if isinstance(owner, torch.UntypedStorage) else None


def has_values(tensor: torch.Tensor) -> bool:
    """Whether a checkpoint can hold it."""
    try:
        numpy_dtype(tensor.dtype)
        if not tensor.is_sparse:
            _require_values(local_of(tensor))
    except CheckpointError:
        return False
    return True


def _require_values(tensor: torch.Tensor) -> None:
    if is_lazy(tensor):
        raise CheckpointError("this lazy tensor has no values yet; run the model once first")
    if tensor.is_meta:
        raise CheckpointError("a tensor on the meta device has no values to save")
    if tensor.is_quantized or tensor.is_nested or tensor.layout != torch.strided:
        raise CheckpointError("only dense and sparse COO tensors fit in a checkpoint; convert this one first")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise CheckpointError(f"a {type(tensor).__name__} does not hold its own values; use a plain tensor")


def fits(tensor: Any, saved: Any) -> bool:
    """Whether `saved` outlines an array that can be read straight into `tensor`."""
    return (
        isinstance(tensor, torch.Tensor)
        and tensor.layout == torch.strided
        and getattr(saved, "shape", None) == tensor.shape
        and saved.dtype == numpy_dtype(tensor.dtype)
        and (type(tensor) in _PLAIN_TYPES or not pending_reduction(tensor))
    )


def room_for(saved: Any, ours: Any) -> Any:
    """A target with the structure of `saved`, which reuses the tensors and objects of `ours` that fit."""
    if isinstance(ours, torch.Tensor):
        return ours if fits(ours, saved) else Varying(None)
    if has_own_state(ours):
        return ours
    if isinstance(ours, dict) and isinstance(saved, Mapping) and ours:
        room = copy.copy(ours)  # Keeps the class: the milestones of a scheduler are a Counter.
        room.clear()
        for key, part in saved.items():
            room[key] = room_for(part, ours.get(key))
        return room
    if isinstance(ours, list) and isinstance(saved, list) and len(ours) == len(saved):
        return [room_for(*pair) for pair in zip(saved, ours, strict=True)]
    return Varying(None)


def usable_device(name: str) -> torch.device:
    """The device of that name if this machine has it, or else the CPU."""
    try:
        torch.empty(0, device=name)
    except (RuntimeError, AssertionError, ImportError):  # Which one depends on how torch was built.
        return torch.device("cpu")
    return torch.device(name)


@dataclass(eq=False)
class Materialize(Restoration):
    """Gives a tensor on the meta device memory. It stays the same object, so ties and optimizers hold."""

    tensor: torch.Tensor
    other: torch.Tensor
    _swapped: bool = False

    def begin(self) -> Iterator[Fill]:
        vars(self.other).update(vars(self.tensor))
        torch.utils.swap_tensors(self.tensor, self.other)  # type: ignore[no-untyped-call]
        self._swapped = True
        return iter(())

    def undo(self) -> None:
        if self._swapped:
            torch.utils.swap_tensors(self.tensor, self.other)  # type: ignore[no-untyped-call]


def with_memory(tensor: torch.Tensor, saved: nodes.Node, matcher: Matcher) -> torch.Tensor:
    """What a tensor on the meta device will be once the restore has begun."""
    key = Materialize, id(tensor)
    if key not in matcher.peers.memo:
        if is_dtensor(tensor):
            memory = empty_beside(tensor, tuple(tensor.shape), tensor.dtype)
        else:
            memory = torch.empty_like(tensor, device=usable_device(getattr(saved, "device", "cpu")))
        if isinstance(tensor, torch.nn.Parameter):
            memory = torch.nn.Parameter(memory, tensor.requires_grad)
        # The sink must not refer to the object, which the swap gives the meta tensor's insides.
        matcher.peers.memo[key] = memory.data
        matcher.add(Materialize(tensor, memory.requires_grad_(tensor.requires_grad)))
    return matcher.peers.memo[key]  # type: ignore[no-any-return]


class TensorAdapter(PlanningAdapter):
    name = TENSOR_ADAPTER
    types = (torch.Tensor,)

    def handles(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and not value.is_sparse

    def get_state(self, value: Any, peers: Peers) -> Any:
        if type(value) not in _PLAIN_TYPES and (pending := pending_reduction(value)):
            return {PENDING: pending, "terms": _parts_of(value)}
        return as_sink(value)

    def plan(self, value: Any, saved: nodes.Node, path: str, matcher: Matcher) -> Action:
        saved, pending = _terms_in(saved)
        sink = _sink_for(with_memory(value, saved, matcher) if value.is_meta else value, pending)
        return Adapt(self, sink, matcher.fill(saved, sink, path))

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        # Lets autograd refuse a backward pass through the values that were there before.
        increment_version(value)
        return value

    def build(self, state: Any) -> Any:
        return state if isinstance(state, dict) else to_tensor(state)

    def sharded_like(self, value: Any, saved: Any, peers: Peers) -> Any:
        source, pending = _terms_in(saved) if value is None or is_dtensor(value) else (None, None)
        if not isinstance(source, ArraySource):
            return None
        is_alike = True
        if value is None:
            if not (known := _dtensors_among(peers)):
                return None
            alike = known.get(source.shape, {})
            value, is_alike = next(iter((alike or next(iter(known.values()))).values())), len(alike) == 1
        made = empty_beside(value, source.shape, torch_dtype(source.dtype), pending, is_alike=is_alike)
        Transfer([(source, _sink_for(made, pending))]).run()
        return made

    def moved(self, value: Any, device: str) -> Any:
        return value.to(usable_device(device))


class SparseAdapter(Adapter):
    name = "torch.SparseTensor"
    types = (torch.Tensor,)

    def handles(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.is_sparse

    def get_state(self, value: Any, peers: Peers) -> Any:
        parts = sparse_parts(value)
        return Varying({**parts, "size": list(value.shape), "is_coalesced": value.is_coalesced()})

    def restore_target(self, value: Any, saved: Any, peers: Peers) -> Any:
        same_size = isinstance(saved, dict) and saved.get("size") == list(value.shape)
        if not same_size or saved["values"].dtype != numpy_dtype(value.dtype):
            raise CheckpointError(f"the checkpoint has no sparse {value.dtype} of shape {tuple(value.shape)}")
        return Varying(None)

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        with torch.no_grad():
            return value.copy_(self.build(state))

    def build(self, state: Any) -> Any:
        return torch.sparse_coo_tensor(**state, check_invariants=True)
