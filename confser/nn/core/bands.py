"""A convolution as one matrix product for each row of its output.

The cells of the windows are gathered along every axis but the first, and laid out row by row. The band of
rows that an output row needs is then a matrix as it lies, so a 3 x 3 kernel copies its input three times
rather than nine, and rows of padding are never multiplied.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from confser.nn.core.call import Array, Call
from confser.nn.core.windows import Axis, Window, place

# With less, the products are too small for BLAS to reach its speed.
_LEAST_CHANNELS, _LEAST_ROW = 16, 256


def suits_bands(window: Window, planes: Array) -> bool:
    kernel, stride, dilation, _ = window[0]
    if len(planes) < _LEAST_CHANNELS or len(window) == 1 or kernel == 1 or not stride == dilation == 1:
        return False
    row: int = math.prod(place(window, planes.shape[1:-1]).output_sizes[1:]) * planes.shape[-1]
    return row >= _LEAST_ROW


class Banded:
    """The convolution of `planes` by `weight`, of shape (filters, channels, kernel...)."""

    def __init__(self, planes: Array, weight: Array, window: Window, call: Call) -> None:
        first, *others = window
        channels, rows, *_, batch = planes.shape
        self._weight, self._call = weight, call
        self._height, self._above = first.kernel, first.margins(rows)[0]
        self._across = place((Axis(1, 1, 1, 0), *others), planes.shape[1:-1])
        sizes = self._across.output_sizes[1:]
        self._cells = call.empty("cells", (rows, len(self._across.taps), channels, *sizes, batch))
        self._across.gather_into(self._cells.swapaxes(0, 2), call.contiguous("planes", planes))

        self.output = call.empty("z", (len(weight), first.output_size(rows), *sizes, batch))
        # The kernel's cells come before the channels, as in a band.
        matrix = call.contiguous("cells first", np.moveaxis(weight, 1, -1)).reshape(len(weight), -1)
        for row, (columns, band) in zip(_by_row(self.output), self._input_bands(), strict=False):
            np.matmul(matrix[:, columns], band, out=row)

    def backward(self, gradient: Array, weight_gradient: Array, further: bool) -> Array | None:
        call, weight, height = self._call, self._weight, self._height
        rows = call.contiguous("gradient by row", _by_row(gradient))
        total, term = call.zeros("weight gradient", (2, len(weight), weight[0].size))
        for row, (columns, band) in zip(rows, self._input_bands(), strict=False):
            total[:, columns] += np.matmul(row, band.T, out=term[:, columns])
        cells_first = np.moveaxis(weight_gradient, 1, -1)
        cells_first[...] = total.reshape(cells_first.shape)
        if not further:
            return None

        # An input row meets a band of the gradient's rows, through the kernel's rows in reverse.
        reverse = weight.reshape(*weight.shape[:3], -1)[:, :, ::-1].transpose(3, 1, 2, 0)
        matrix = call.contiguous("reversed weight", reverse).reshape(-1, height * len(weight))
        d_cells = call.empty("cell gradients", self._cells.shape)
        targets = d_cells.reshape(len(d_cells), len(matrix), -1)
        for row, (columns, band) in zip(
            targets, _bands(rows, height, height - 1 - self._above), strict=False
        ):
            np.matmul(matrix[:, columns], band, out=row)
        return self._across.scatter("dx", d_cells.swapaxes(0, 2), call)

    def _input_bands(self) -> Iterator[tuple[slice, Array]]:
        rows = self._cells.reshape(len(self._cells), -1, self._cells[0, 0, 0].size)
        return _bands(rows, self._height, self._above)


def _bands(rows: Array, height: int, above: int) -> Iterator[tuple[slice, Array]]:
    """Each band of matrices as one, from the band that starts `above` the first; and which rows of a whole
    band that is, since it lacks what lies outside."""
    count, size, length = rows.shape
    for top in itertools.count(-above):
        start, stop = (min(max(end, 0), count) for end in (top, top + height))
        yield slice((start - top) * size, (stop - top) * size), rows[start:stop].reshape(-1, length)


def _by_row(planes: Array) -> Array:
    return planes.reshape(*planes.shape[:2], -1).swapaxes(0, 1)
