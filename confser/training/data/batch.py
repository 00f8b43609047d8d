"""A batch of examples, and the ways to cut one up."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from confser.errors import DataError
from confser.nn.graph.network import Network
from confser.preprocessors import InputType, Recurrent
from confser.preprocessors.workspace import Array


class Batch(NamedTuple):
    """One entry for each input or output; a mask may be None. Without labels, their two lists are empty."""

    features: list[Any]
    labels: list[Any]
    features_mask: list[Any]
    labels_mask: list[Any]

    @property
    def rows(self) -> int:
        return len(self.features[0])

    def take(self, rows: slice | Array) -> "Batch":
        return Batch(*([None if array is None else array[rows] for array in arrays] for arrays in self))


def time_steps(batch: Batch, network: Network) -> int:
    """The length of the batch's sequences; 0 if it has none."""
    lengths = {
        x.shape[_time_axis(x, kind)]
        for x, kind in zip(batch.features, network.input_types, strict=True)
        if isinstance(kind, Recurrent) and x.ndim > 1
    }
    if len(lengths) > 1:
        raise DataError(
            f"truncate needs sequences of one length, but the inputs have {sorted(lengths)} steps"
        )
    return max(lengths, default=0)


def time_piece(batch: Batch, network: Network, start: int, stop: int) -> Batch:
    """Steps `start` to `stop` of every sequence."""
    length = time_steps(batch, network)
    for name, kind in zip(network.output_names, network.output_types, strict=True):
        if not isinstance(kind, Recurrent):
            raise DataError(f"truncate would cut these {length} steps, but output {name!r} is not a sequence")

    def cut(arrays: Sequence[Any], kinds: Sequence[InputType]) -> list[Any]:
        pieces = []
        for array, kind in zip(arrays, kinds, strict=True):
            if array is not None and isinstance(kind, Recurrent):
                axis = _time_axis(array, kind)
                if array.ndim < 2 or array.shape[axis] != length:
                    raise DataError(f"labels or a mask of shape {array.shape} do not have the {length} steps")
                array = array[(slice(None),) * axis + (slice(start, stop),)]
            pieces.append(array)
        return pieces

    kinds = (network.input_types, network.output_types) * 2
    return Batch(*(cut(arrays, kind) for arrays, kind in zip(batch, kinds, strict=True)))


def _time_axis(array: Array, kind: Recurrent) -> int:
    # Masks and class indices have no feature axis.
    return 2 if array.ndim == 3 and not kind.channels_last else 1
