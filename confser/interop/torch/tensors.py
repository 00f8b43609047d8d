"""Tensors as arrays, and back."""

import copy
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.autograd.graph import increment_version
from torch.nn.parameter import is_lazy

from confser.checkpoint import (
    HOST,
    Adapter,
    ArraySink,
    Box,
    Peers,
    Strided,
    Varying,
    dtype_name,
    dtype_named,
    has_own_state,
)
from confser.errors import CheckpointError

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


def to_array(tensor: torch.Tensor) -> NDArray[Any]:
    """A view of the tensor's memory if it `is_viewable`, or else a copy on the host."""
    _require_values(tensor)
    dtype = numpy_dtype(tensor.dtype)
    host = tensor.detach().cpu().resolve_conj().resolve_neg()
    if dtype_name(dtype) == dtype.str:
        return host.numpy()
    return host.view(_INTEGER_OF_SIZE[dtype.itemsize]).numpy().view(dtype)


def to_tensor(array: NDArray[Any]) -> torch.Tensor:
    """A view of the array's memory."""
    name = dtype_name(array.dtype)
    if name is None or name == array.dtype.str:
        return torch.from_numpy(array)
    bits = array.view(numpy_dtype(_INTEGER_OF_SIZE[array.itemsize]))
    dtype: torch.dtype = getattr(torch, name)
    return torch.from_numpy(bits).view(dtype)


def is_viewable(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg()


def as_sink(tensor: torch.Tensor) -> ArraySink:
    """The tensor for a checkpoint to read or fill. Unlike `numpy()`, it leaves its storage resizable."""
    if type(tensor) not in _PLAIN_TYPES or tensor.is_nested or tensor.layout is not torch.strided:
        _require_values(tensor)
    dtype, size = numpy_dtype(tensor.dtype), tensor.nbytes
    if not is_viewable(tensor) or not (address := tensor.data_ptr()):
        return _TensorElsewhere(tensor)
    strides = None if tensor.is_contiguous() else tuple(step * dtype.itemsize for step in tensor.stride())
    return Strided(HOST, address, dtype, tuple(tensor.shape), strides, size, tensor.untyped_storage())


class _TensorElsewhere(ArraySink):
    """One whose values torch must fetch, as from a GPU. They pass through the host a box at a time."""

    def __init__(self, tensor: torch.Tensor) -> None:
        _require_values(tensor)
        self._tensor = tensor.detach()
        self.dtype, self.shape, self.nbytes = numpy_dtype(tensor.dtype), tuple(tensor.shape), tensor.nbytes
        self.device = str(tensor.device)

    def read(self, box: Box) -> NDArray[Any]:
        return to_array(self._tensor[box.slices])

    def write(self, box: Box, values: NDArray[Any]) -> None:
        with torch.inference_mode(self._tensor.is_inference()):
            self._tensor[box.slices].copy_(to_tensor(np.array(values)))


def _require_values(tensor: torch.Tensor) -> None:
    if is_lazy(tensor):
        raise CheckpointError("this lazy tensor has no values yet; run the model once first")
    if tensor.is_meta:
        raise CheckpointError("a tensor on the meta device has no memory; call to_empty(device=...) first")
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


class TensorAdapter(Adapter):
    name = "torch.Tensor"
    types = (torch.Tensor,)

    def handles(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and not value.is_sparse

    def get_state(self, value: Any, peers: Peers) -> Any:
        return as_sink(value)

    def restore_target(self, value: Any, saved: Any, peers: Peers) -> Any:
        return as_sink(value)

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        # Lets autograd refuse a backward pass through the values that were there before.
        increment_version(value)
        return value

    def build(self, state: Any) -> Any:
        return to_tensor(state)


class SparseAdapter(Adapter):
    name = "torch.SparseTensor"
    types = (torch.Tensor,)

    def handles(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.is_sparse

    def get_state(self, value: Any, peers: Peers) -> Any:
        # Coalescing would change the order of later sums.
        parts = {"indices": value._indices(), "values": value._values()}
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
