"""Buffers that are kept from one batch to the next, so that a step need not allocate."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]


class Workspace:
    """Buffers that are kept from one batch to the next, so that a step need not allocate.

    There is one buffer for each key, as large as the largest array that was asked for under that key. An
    array is valid until its key is asked for again. A workspace belongs to one thread.

    Examples:
        >>> workspace = cs.Workspace()
        >>> large = workspace.empty("rows", (8, 4), np.float32)
        >>> small = workspace.empty("rows", (2, 4), np.float32)
        >>> np.shares_memory(large, small), workspace.nbytes
        (True, 128)
    """

    def __init__(self) -> None:
        self._buffers: dict[Hashable, Array] = {}
        self._latest: dict[Hashable, Array] = {}
        self._scopes: dict[Hashable, Workspace] = {}

    def empty(self, key: Hashable, shape: Shape, dtype: DTypeLike) -> Array:
        """A C-contiguous array with arbitrary contents."""
        latest = self._latest.get(key)
        if latest is not None and latest.shape == shape and latest.dtype == dtype:
            return latest
        size = math.prod(shape)
        buffer = self._buffers.get(key)
        if buffer is None or buffer.size < size or buffer.dtype != dtype:
            buffer = self._buffers[key] = np.empty(size, dtype)
        array = self._latest[key] = buffer[:size].reshape(shape)
        return array

    def scope(self, key: Hashable) -> "Workspace":
        """The workspace nested under `key`, whose keys clash with no others."""
        if key not in self._scopes:
            self._scopes[key] = Workspace()
        return self._scopes[key]

    @property
    def nbytes(self) -> int:
        """The memory held, scopes included."""
        own = sum(buffer.nbytes for buffer in self._buffers.values())
        return own + sum(scope.nbytes for scope in self._scopes.values())

    def __reduce__(self) -> tuple[Any, ...]:
        # The contents are scratch, so a copy or another process starts empty.
        return Workspace, ()


def reshaped(x: Array, shape: Shape, workspace: Workspace | None, key: Hashable) -> Array:
    """`x` in another shape: a view if it is contiguous, else a copy in the workspace."""
    if workspace is None or x.flags.c_contiguous or x.shape == shape:
        return x.reshape(shape)
    result = workspace.empty(key, shape, x.dtype)
    np.copyto(result.reshape(x.shape), x)
    return result
