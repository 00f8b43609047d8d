"""How a run knows its data again."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
import xxhash

from confser.errors import DataError, Remedy
from confser.preprocessors.workspace import Array
from confser.training.data.batch import Batch
from confser.training.data.datasets import Dataset

NEW_DATA = Remedy("new_data", "if that is meant, pass new_data=True", True)

Fingerprint = dict[str, str]

_BYTES_AT_ONCE = 1 << 24
_EXAMPLES_AT_ONCE = 256
# More examples than this, each perhaps made by decoding a file, are too dear to read before training.
_MOST_READ_FIRST = 1 << 16
_SAMPLE_SIZE = 1024


class CheckedData:
    """A data set's `fingerprint`: the dtype, shape and digest of each array, whatever holds it.

    If that is `sampled`, each example has a digest too, which is checked whenever the example is read.
    """

    def __init__(self, data: Dataset) -> None:
        self.data, self._first = data, _named(data.take(slice(0, 1)))
        self.sampled = data.made_on_demand and data.size > _MOST_READ_FIRST
        self.fingerprint = self._sample if self.sampled else self._summary(b for _, b in self._everything())

    def fits(self, known: Fingerprint | None) -> bool:
        if known == self.fingerprint:
            return True
        # Release 0.1 took only the sample of any data that came example by example.
        return self.data.one_by_one and self.data.size > _SAMPLE_SIZE and known == self._sample

    def watch(self, digests: Array, use: str) -> None:
        """From now on, note each example's digest when it is first read, and refuse one that has changed."""

        def check(rows: slice | Array, batch: Batch) -> None:
            found = _example_digests(batch)
            if (changed := _changed(digests[rows], found)).any():
                row = np.arange(len(digests))[rows][changed.argmax()]
                raise DataError(f"{use} example {row} is not the one that the run has had", remedy=NEW_DATA)
            digests[rows] = found

        self.data.on_read = check

    def differs_from(self, digests: Array) -> bool:
        """Whether any example that has been read has changed. It may read them all."""
        return any(
            _changed(digests[rows], _example_digests(batch)).any() for rows, batch in self._everything()
        )

    @cached_property
    def _sample(self) -> Fingerprint:
        rows = np.linspace(0, self.data.size - 1, _SAMPLE_SIZE).astype(np.intp)
        return self._summary(self.data.take(rows[at : at + 1]) for at in range(len(rows)))

    def _everything(self) -> Iterator[tuple[slice, Batch]]:
        data = self.data
        count = max(1, _BYTES_AT_ONCE // max(1, sum(array.nbytes for array in self._first.values())))
        if data.one_by_one:
            count = min(count, _EXAMPLES_AT_ONCE) if data.size > _SAMPLE_SIZE else 1
        for start in range(0, data.size, count):
            rows = slice(start, min(start + count, data.size))
            try:
                yield rows, data.take(rows)
            except DataError:
                if not data.one_by_one:
                    raise
                # Examples of several shapes do not stack, but can be learnt in batches of one.
                singles = (slice(row, row + 1) for row in range(rows.start, rows.stop))
                yield from ((single, data.take(single)) for single in singles)

    def _summary(self, batches: Iterable[Batch]) -> Fingerprint:
        first, digests = dict(self._first), defaultdict[str, xxhash.xxh3_64](xxhash.xxh3_64)
        for batch in batches:
            for name, array in _named(batch).items():
                first.setdefault(name, array)
                digests[name].update(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)
        return {
            name: f"{array.dtype.name}{(self.data.size, *array.shape[1:])} "
            f"with digest {digests[name].hexdigest()}"
            for name, array in first.items()
        }


def _example_digests(batch: Batch) -> Array:
    """Never 0, which stands for an example that is still unread."""
    # In one dtype, since that of a stack depends on which examples are in it.
    rows = [array.reshape(len(array), -1) for array in _named(batch).values()]
    values = np.ascontiguousarray(np.concatenate(rows, axis=1, dtype="<f8"))
    return np.array([xxhash.xxh3_64_intdigest(row) | 1 for row in values], np.uint64)


def _changed(known: Array, found: Array) -> Array:
    changed: Array = (known != 0) & (known != found)
    return changed


def _named(batch: Batch) -> dict[str, Array]:
    return {
        field if len(arrays) == 1 else f"{field}[{index}]": array
        for field, arrays in zip(Batch._fields, batch, strict=True)
        for index, array in enumerate(arrays)
        if array is not None
    }
