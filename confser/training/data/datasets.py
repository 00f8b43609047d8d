"""Reads batches from arrays, memory maps, h5py datasets, data frames and anything else with an index."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from confser.errors import DataError
from confser.nn.graph.network import Network
from confser.preprocessors.columns import by_name, column_names
from confser.preprocessors.input_types import InputType, shape_fits
from confser.preprocessors.rows import refuse_masked
from confser.preprocessors.workspace import Array
from confser.training.data.batch import Batch

# The names of the columns of each input or output that has come as a data frame, under `column_key`.
Columns = Mapping[str, Sequence[str]]


def column_key(field: str, index: int) -> str:
    return f"{field}[{index}]"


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
    refuse_masked(values, what)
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
    if isinstance(source, _Lazy):
        return source
    if isinstance(source, np.ndarray | list | tuple) or hasattr(source, "to_numpy"):
        return _numbers(source, what)
    if not _has_rows(source):
        raise DataError(
            f"{what} must be an array, or have a length and rows by number, not {type(source).__name__}"
        )
    return _Stored(source, what) if hasattr(source, "shape") else _OneByOne(source, what)


def _sources(given: Any, names: Sequence[str], field: str, listed: bool) -> list[Any]:
    if given is None:
        return [None] * len(names)
    if len(names) == 1 and not listed:
        return [given]
    if not isinstance(given, list | tuple) or len(given) != len(names):
        raise DataError(f"{field} must be a list with one entry for each of {list(names)}")
    return list(given)


def _columns(sources: Sequence[Any], field: str) -> list[Any]:
    return [
        None if source is None else _column(source, field if len(sources) == 1 else f"{field}[{index}]")
        for index, source in enumerate(sources)
    ]


def _line_up(
    sources: list[Any],
    masks: list[Any],
    field: str,
    kinds: Sequence[InputType],
    names: dict[str, Sequence[str]],
) -> None:
    """Put the columns of data frames in the order of `names`, which learns those that it lacks."""
    for index, source in enumerate(sources):
        # Where they are the steps of sequences of any length, no list of names fits all.
        if (found := column_names(source)) and None not in kinds[index].shape:
            key = column_key(field, index)
            what = f"the {field}" if len(sources) == 1 else key
            sources[index], masks[index] = by_name(source, masks[index], names.setdefault(key, found), what)


def _sole_shape(given: Any) -> tuple[int, ...] | None:
    """The shape of the array in a list of one, which may be all the rows or the only row."""
    return getattr(given[0], "shape", None) if isinstance(given, list | tuple) and len(given) == 1 else None


def columns_of(
    network: Network,
    names: dict[str, Sequence[str]],
    x: Any,
    y: Any = None,
    features_mask: Any = None,
    labels_mask: Any = None,
) -> Batch:
    """The caller's data, checked, as a batch of things that give arrays when they are indexed."""
    inputs, outputs = network.input_names, network.output_names
    shape = _sole_shape(x)
    features = _sources(
        x, inputs, "features", shape is not None and not shape_fits(shape, network.input_types[0].shape)
    )
    if any(source is None for source in features):
        raise DataError("the features are missing")
    if column_names(features[0]) is None:
        features[0] = _column(features[0], "features")
    rows = len(features[0])

    def others(given: Any, ports: Sequence[str], field: str) -> list[Any]:
        only_none = isinstance(given, list | tuple) and len(given) == 1 and given[0] is None
        return _sources(given, ports, field, only_none or (_sole_shape(given) or ())[:1] == (rows,))

    labels = [] if y is None else others(y, outputs, "labels")
    if any(source is None for source in labels):
        raise DataError(f"there must be labels for each of {list(outputs)}")
    label_masks = others(labels_mask, outputs, "labels_mask") if labels else []
    masks = others(features_mask, inputs, "features_mask")
    _line_up(features, masks, "features", network.input_types, names)
    _line_up(labels, label_masks, "labels", network.output_types, names)
    batch = Batch(*map(_columns, (features, labels, masks, label_masks), Batch._fields))
    for field, columns in zip(Batch._fields, batch, strict=True):
        for column in columns:
            if column is not None and len(column) != rows:
                raise DataError(f"the features have {rows} rows, but {field} has {len(column)}")
    if not rows:
        raise DataError("the features have no rows")
    return batch


def whole_batch(
    network: Network, names: dict[str, Sequence[str]], x: Any, y: Any, features_mask: Any, labels_mask: Any
) -> Batch:
    """The caller's data, checked, as arrays."""
    one_each = len(network.input_names) == len(network.output_names) == 1
    if one_each and features_mask is None and labels_mask is None and type(x) is type(y) is np.ndarray:
        # The usual case. For a small model, the general one takes a tenth of the step.
        x, y = _numbers(x, "features"), _numbers(y, "labels")
        if len(x) == len(y) > 0:
            return Batch([x], [y], [None], [None])
    return columns_of(network, names, x, y, features_mask, labels_mask).take(slice(None))


class Dataset:
    """Examples by number. With `labelled` and no `y`, each item of `x` is a tuple like a `Batch`.

    Data frames are read in the order of `names`. The attribute of that name has theirs too.
    """

    on_read: Callable[[slice | Array, Batch], None] | None = None

    def __init__(
        self,
        network: Network,
        names: Columns,
        x: Any,
        y: Any = None,
        features_mask: Any = None,
        labels_mask: Any = None,
        *,
        labelled: bool = True,
    ) -> None:
        self._network, self.names = network, dict(names)
        self._items = self._columns = None
        if not labelled or y is not None:
            self._columns = columns_of(network, self.names, x, y, features_mask, labels_mask)
        elif hasattr(x, "shape") or not _has_rows(x) or not len(x) or not isinstance(x[0], tuple):
            raise DataError(
                "the labels are missing: pass y, or a data set whose items are (features, labels)"
            )
        elif features_mask is not None or labels_mask is not None or not 2 <= len(x[0]) <= 4:
            raise DataError("a data set's items must be (features, labels[, features_mask[, labels_mask]])")
        else:
            self._items = x
        self.size: int = len(x) if self._columns is None else self._columns.rows
        slow = any(isinstance(column, _OneByOne) for columns in self._columns or () for column in columns)
        self.one_by_one = slow or self._columns is None
        self.made_on_demand = slow or not isinstance(self._items, list | tuple | None)

    def take(self, rows: slice | Array) -> Batch:
        batch = self._read(rows)
        if self.on_read:
            self.on_read(rows, batch)
        return batch

    def _read(self, rows: slice | Array) -> Batch:
        if self._columns is not None:
            return self._columns.take(rows)
        counts = [len(self._network.input_names), len(self._network.output_names)] * 2
        fields = zip_longest(*_examples(self._items, rows))
        stacked = [_stacked(values, count) for values, count in zip(fields, counts, strict=False)]
        return columns_of(self._network, {}, *stacked)

    def batches(self, size: int) -> Iterator[Batch]:
        return (self.take(slice(start, start + size)) for start in range(0, self.size, size))


def _stacked(values: Sequence[Any], count: int) -> list[Any] | None:
    """One field of several examples, as an array for each input or output."""
    if _all_absent(values):
        return None
    parts = [values] if count == 1 else zip(*values, strict=True)
    return [None if _all_absent(part) else _numbers(part, "the data set's items") for part in parts]


def _all_absent(values: Sequence[Any]) -> bool:
    absent = sum(value is None for value in values)
    if 0 < absent < len(values):
        raise DataError("some of the data set's items have a mask or labels that others lack")
    return bool(absent)
