"""Whether a tensor that a script builds differs from the saved one by chance, or because of a new setting."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from confser.checkpoint import ArraySource, nodes, read_bytes
from confser.interop.torch.state.tensors import as_sink

_SAMPLE = 4096
# With fewer different values, two independent draws may well look related.
_ENOUGH = 32
_RELATED = 0.7


def differs_by_chance(saved: nodes.Node, ours: Any, *, is_seeded: bool) -> bool:
    """Where the values do not tell, the answer is that of the script's other first values."""
    if not (isinstance(saved, ArraySource) and isinstance(ours, Tensor)) or ours.is_sparse:
        return not is_seeded
    if saved.shape != ours.shape:
        return False
    if not (ours.numel() and ours.is_floating_point()) or saved.dtype != (sink := as_sink(ours)).dtype:
        return not is_seeded
    theirs, now = _first_values(saved), _first_values(sink)
    variety = min(len(np.unique(theirs)), len(np.unique(now)))
    if theirs[0] == now[0] and variety > 3:  # As the powers of two rotary bases do; random masks may too.
        return False
    if variety < _ENOUGH or not np.isfinite([theirs, now]).all():
        return not is_seeded
    is_sorted = (steps := np.diff(now)).min() >= 0 or steps.max() <= 0
    return not is_sorted and bool(abs(np.corrcoef(theirs, now)[0, 1]) < _RELATED)


def _first_values(array: ArraySource) -> NDArray[np.float64]:
    size = min(array.nbytes, _SAMPLE * array.dtype.itemsize)
    return np.frombuffer(read_bytes(array, 0, size), array.dtype).astype(np.float64)
