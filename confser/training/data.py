"""Reads batches from arrays, memory maps, h5py datasets, data frames and anything else with an index."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from confser.errors import DataError
from confser.nn.network import Network
from confser.preprocessors.input_types import shape_fits
from confser.training.batch import Array, Batch

_BYTES_AT_ONCE = 1 << 24
# Examples that are made one by one, perhaps by decoding files, are too slow to read just for a digest.
_SAMPLED_EXAMPLES = 1024


class _Lazy:
    """Rows that stay where they are until they are asked for."""

    def __init__(self, source: Any, what: str) -> None:
        self._source, self._what = source, what

    def __len__(self) -> int:
        return len(self._source)


class _Stored(_Lazy):
    """An array-like such as an h5py dataset, which wants its indices in rising order."""

    def __len__(self) -> int:
        return int(self._source.shape[0])

    def __getitem__(self, rows: slice | Array) -> Array:
        if isinstance(rows, slice):
            return _numbers(self._source[rows], self._what)
        rising, places = np.unique(rows, return_inverse=True)
        return _numbers(self._source[rising], self._what)[places]


class _OneByOne(_Lazy):
    def __getitem__(self, rows: slice | Array) -> Array:
        return _numbers(_examples(self._source, rows), self._what)


def _examples(source: Any, rows: slice | Array) -> list[Any]:
    return [source[row] for row in (range(len(source))[rows] if isinstance(rows, slice) else rows.tolist())]


def _numbers(values: Any, what: str) -> Array:
    if isinstance(values, np.ndarray) and type(values) is not np.ndarray and np.ma.is_masked(values):
        raise DataError(f"{what} has masked entries; fill them, and pass the mask as an argument of its own")
    try:
        # A sparse matrix becomes dense one batch at a time.
        array = np.asarray(values.toarray() if hasattr(values, "toarray") else values)
        # A data frame with columns of several kinds.
        array = array.astype(np.float64) if array.dtype == object else array
    except (TypeError, ValueError) as error:
        raise DataError(f"{what} must be numbers, in rows of one shape: {error}") from None
    if array.dtype.kind not in "fiub" or not array.ndim:
        raise DataError(f"{what} must be rows of real numbers, not {array.dtype} of shape {array.shape}")
    return array


def _has_rows(source: Any) -> bool:
    sized = hasattr(source, "__len__") and getattr(source, "shape", None) != ()
    return sized and hasattr(source, "__getitem__") and not hasattr(source, "keys")


def _column(source: Any, what: str) -> Any:
    if isinstance(source, np.ndarray | list | tuple) or hasattr(source, "to_numpy"):
        return _numbers(source, what)
    if not _has_rows(source):
        raise DataError(
            f"{what} must be an array, or have a length and rows by number, not {type(source).__name__}"
        )
    return _Stored(source, what) if hasattr(source, "shape") else _OneByOne(source, what)


def _columns(given: Any, names: Sequence[str], field: str, listed: bool) -> list[Any]:
    if given is None:
        return [None] * len(names)
    if len(names) == 1 and not listed:
        return [_column(given, field)]
    if not isinstance(given, list | tuple) or len(given) != len(names):
        raise DataError(f"{field} must be a list with one entry for each of {list(names)}")
    return [
        None if source is None else _column(source, f"{field}[{index}]") for index, source in enumerate(given)
    ]


def _sole_shape(given: Any) -> tuple[int, ...] | None:
    """The shape of the array in a list of one, which may be all the rows or the only row."""
    return getattr(given[0], "shape", None) if isinstance(given, list | tuple) and len(given) == 1 else None


def columns_of(
    network: Network, x: Any, y: Any = None, features_mask: Any = None, labels_mask: Any = None
) -> Batch:
    """The caller's data, checked, as a batch of things that give arrays when they are indexed."""
    inputs, outputs = network.input_names, network.output_names
    shape = _sole_shape(x)
    features = _columns(
        x, inputs, "features", shape is not None and not shape_fits(shape, network.input_types[0].shape)
    )
    if any(column is None for column in features):
        raise DataError("the features are missing")
    rows = len(features[0])

    def others(given: Any, names: Sequence[str], field: str) -> list[Any]:
        only_none = isinstance(given, list | tuple) and len(given) == 1 and given[0] is None
        return _columns(given, names, field, only_none or (_sole_shape(given) or ())[:1] == (rows,))

    labels = [] if y is None else others(y, outputs, "labels")
    if any(column is None for column in labels):
        raise DataError(f"there must be labels for each of {list(outputs)}")
    label_masks = others(labels_mask, outputs, "labels_mask") if labels else []
    batch = Batch(features, labels, others(features_mask, inputs, "features_mask"), label_masks)
    for field, columns in zip(Batch._fields, batch, strict=True):
        for column in columns:
            if column is not None and len(column) != rows:
                raise DataError(f"the features have {rows} rows, but {field} has {len(column)}")
    if not rows:
        raise DataError("the features have no rows")
    return batch


def whole_batch(network: Network, x: Any, y: Any, features_mask: Any, labels_mask: Any) -> Batch:
    """The caller's data, checked, as arrays."""
    one_each = len(network.input_names) == len(network.output_names) == 1
    if one_each and features_mask is None and labels_mask is None and type(x) is type(y) is np.ndarray:
        # The usual case. For a small model, the general one takes a tenth of the step.
        x, y = _numbers(x, "features"), _numbers(y, "labels")
        if len(x) == len(y) > 0:
            return Batch([x], [y], [None], [None])
    return columns_of(network, x, y, features_mask, labels_mask).take(slice(None))


class Dataset:
    """Examples by number. With `labelled` and no `y`, each item of `x` is a tuple like a `Batch`."""

    def __init__(
        self, network: Network, x: Any, y: Any, features_mask: Any, labels_mask: Any, labelled: bool = True
    ) -> None:
        self._network = network
        self._items = self._columns = None
        if not labelled or y is not None:
            self._columns = columns_of(network, x, y, features_mask, labels_mask)
        elif hasattr(x, "shape") or not _has_rows(x) or not len(x) or not isinstance(x[0], tuple):
            raise DataError(
                "the labels are missing: pass y, or a data set whose items are (features, labels)"
            )
        elif features_mask is not None or labels_mask is not None or not 2 <= len(x[0]) <= 4:
            raise DataError("a data set's items must be (features, labels[, features_mask[, labels_mask]])")
        else:
            self._items = x
        self.size: int = len(x) if self._columns is None else self._columns.rows

    def take(self, rows: slice | Array) -> Batch:
        if self._columns is not None:
            return self._columns.take(rows)
        counts = [len(self._network.input_names), len(self._network.output_names)] * 2
        fields = zip(*_examples(self._items, rows), strict=True)
        stacked = [_stacked(values, count) for values, count in zip(fields, counts, strict=False)]
        return columns_of(self._network, *stacked)

    def batches(self, size: int) -> Iterator[Batch]:
        return (self.take(slice(start, start + size)) for start in range(0, self.size, size))

    def fingerprint(self) -> dict[str, str]:
        """The dtype, shape and digest of each array, whatever holds it."""
        columns = [column for columns in self._columns or () for column in columns]
        slow = self._columns is None or any(isinstance(column, _OneByOne) for column in columns)
        first = _named(self.take(slice(0, 1)))
        if slow and self.size > _SAMPLED_EXAMPLES:
            sample = np.linspace(0, self.size - 1, _SAMPLED_EXAMPLES).astype(np.intp)
            batches: Iterator[Batch] = (self.take(sample[at : at + 1]) for at in range(len(sample)))
        else:
            row_bytes = sum(array.nbytes for array in first.values())
            batches = self.batches(1 if slow else max(1, _BYTES_AT_ONCE // max(1, row_bytes)))
        digests = {name: xxhash.xxh3_64() for name in first}
        for batch in batches:
            for name, array in _named(batch).items():
                digests[name].update(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)
        return {
            name: f"{array.dtype.name}{(self.size, *array.shape[1:])} with digest {digests[name].hexdigest()}"
            for name, array in first.items()
        }


def _stacked(values: Sequence[Any], count: int) -> list[Any] | None:
    """One field of several examples, as an array for each input or output."""
    if values[0] is None:
        return None
    parts = [values] if count == 1 else zip(*values, strict=True)
    return [None if part[0] is None else _numbers(part, "the data set's items") for part in parts]


def _named(batch: Batch) -> dict[str, Array]:
    return {
        field if len(arrays) == 1 else f"{field}[{index}]": array
        for field, arrays in zip(Batch._fields, batch, strict=True)
        for index, array in enumerate(arrays)
        if array is not None
    }
