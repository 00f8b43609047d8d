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

from confser.checkpoint.adapters import Adapter, Peers
from confser.checkpoint.dtypes import dtype_name, dtype_named
from confser.checkpoint.nodes import classify
from confser.checkpoint.protocol import Varying
from confser.errors import CheckpointError

# Carry the bits of the dtypes that torch and numpy cannot pass to each other.
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16}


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
        and getattr(saved, "shape", None) == tuple(tensor.shape)
        and saved.dtype == numpy_dtype(tensor.dtype)
    )


def room_for(saved: Any, ours: Any) -> Any:
    """A target with the structure of `saved`, which reuses the tensors and objects of `ours` that fit."""
    if isinstance(ours, torch.Tensor):
        return ours if fits(ours, saved) else Varying(None)
    if classify(ours)[0] in ("adapted", "object"):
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

    def handles(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def get_state(self, value: Any, peers: Peers) -> Any:
        return to_array(value)

    def restore_target(self, value: Any, saved: Any, peers: Peers) -> Any:
        if is_viewable(value):
            return to_array(value)
        _require_values(value)
        return np.empty(tuple(value.shape), numpy_dtype(value.dtype))

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        if is_viewable(value):
            # Lets autograd refuse a backward pass through the values that were there before.
            increment_version(value)
        else:
            with torch.inference_mode(value.is_inference()), torch.no_grad():
                value.copy_(to_tensor(state))
        return value

    def build(self, state: Any) -> Any:
        return to_tensor(state)


class SparseAdapter(Adapter):
    name = "torch.SparseTensor"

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
