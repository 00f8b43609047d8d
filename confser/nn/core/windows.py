"""The geometry of a window that slides over one to three axes, for convolution and pooling."""

import itertools
from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from confser.errors import ConfigError, DataError
from confser.nn.core.call import Array, Call
from confser.nn.core.shapes import Margins, Sizes, per_axis, real_range, spatial_sizes
from confser.preprocessors import InputType, Recurrent

Padding: TypeAlias = Literal["valid", "same", "causal"] | Margins
"""None; enough for ⌈size / stride⌉ outputs, any odd cell at the end; all in front; or cells on each side."""


# Below this, clearing all the columns is faster than clearing the margins of each cell.
_WORTH_MARGINS = 1 << 17


class Axis(NamedTuple):
    """How a window moves along one axis."""

    kernel: int
    stride: int
    dilation: int
    padding: int | str

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def margins(self, size: int) -> tuple[int, int]:
        if isinstance(self.padding, int):
            return self.padding, self.padding
        if self.padding == "causal":
            return self.span - 1, 0
        total = max((size - 1) // self.stride * self.stride + self.span - size, 0)
        return total // 2, total - total // 2

    def output_size(self, size: int) -> int:
        return (size + sum(self.margins(size)) - self.span) // self.stride + 1

    def transposed_size(self, size: int) -> int:
        """The size on which this window has `size` positions."""
        if isinstance(self.padding, int):
            return (size - 1) * self.stride + self.span - 2 * self.padding
        return size * self.stride


Window: TypeAlias = tuple[Axis, ...]


@lru_cache(maxsize=1024)
def window_on(input: InputType, kernel: Sizes, stride: Sizes, dilation: Sizes, padding: Padding) -> Window:
    rank = len(spatial_sizes(input))
    if padding == "causal" and rank != 1:
        raise ConfigError("causal padding needs a Recurrent input, of shape (batch, features, steps)")
    padding = 0 if padding == "valid" else padding
    paddings = (padding,) * rank if isinstance(padding, str) else per_axis("padding", padding, rank)
    kernels, strides = per_axis("kernel", kernel, rank), per_axis("stride", stride, rank)
    return tuple(map(Axis, kernels, strides, per_axis("dilation", dilation, rank), paddings))


def _too_small(window: Window, sizes: tuple[int | None, ...]) -> str:
    return f"a window that spans {tuple(axis.span for axis in window)} does not fit into {sizes}"


def output_sizes(window: Window, input: InputType) -> list[int | None]:
    sizes = spatial_sizes(input)
    outputs = [
        None if size is None else axis.output_size(size) for axis, size in zip(window, sizes, strict=True)
    ]
    if any(size is not None and size < 1 for size in outputs):
        raise ConfigError(_too_small(window, sizes))
    return outputs


def window_mask(window: Window, mask: Array, input: InputType, transposed: bool = False) -> Array:
    """An output step is real if the sequence, run without its padding, would have it."""
    if not isinstance(input, Recurrent):
        return mask
    (axis,) = window
    _, stop = real_range(mask)
    if transposed:
        times = np.arange(axis.transposed_size(mask.shape[1]))
        sources = times // axis.stride
        inside = times < axis.transposed_size(1) + (stop - 1) * axis.stride
    else:
        sources = np.arange(axis.output_size(mask.shape[1])) * axis.stride
        reach = axis.span - 1 - 2 * axis.padding if isinstance(axis.padding, int) else 0
        inside = sources + reach < stop
    # A gap inside the sequence stays a gap, and all before the first real step is one.
    real: Array = inside & np.take_along_axis(mask, np.minimum(sources, stop - 1), axis=1)
    return real


class Overlap(NamedTuple):
    """Where one cell of the kernel meets the planes."""

    planes: tuple[slice, ...]
    output: tuple[slice, ...]
    margins: tuple[tuple[slice, ...], ...]
    """The rest of the output, where it meets padding."""


class Placement(NamedTuple):
    """A window on planes, of shape (channels, sizes..., batch), whose sizes are known."""

    sizes: tuple[int, ...]
    padded_sizes: tuple[int, ...]
    output_sizes: tuple[int, ...]
    interior: tuple[slice, ...]
    """Where the planes lie in the padded planes."""
    taps: tuple[tuple[slice, ...], ...]
    """For each cell of the kernel, all that it meets in the padded planes."""
    overlaps: tuple["Overlap", ...]
    """For each cell of the kernel, all that it meets in the planes themselves."""

    def padded_shape(self, like: Array) -> tuple[int, ...]:
        return (len(like), *self.padded_sizes, like.shape[-1])

    def output_shape(self, like: Array) -> tuple[int, ...]:
        return (len(like), *self.output_sizes, like.shape[-1])

    def pad(self, key: str, planes: Array, call: Call, fill: float = 0) -> Array:
        if self.padded_sizes == self.sizes:
            return call.contiguous(key, planes)
        padded = call.empty(key, self.padded_shape(planes))
        padded.fill(fill)
        padded[self.interior] = planes
        return padded

    def gather(self, key: str, planes: Array, call: Call) -> Array:
        """Every window's cells, as (channels, kernel cells, output sizes..., batch)."""
        columns = call.empty(key, (len(planes), len(self.taps), *self.output_sizes, planes.shape[-1]))
        self.gather_into(columns, call.contiguous(f"{key} planes", planes))
        return columns

    def gather_into(self, columns: Array, planes: Array) -> None:
        if at_once := columns.size < _WORTH_MARGINS and self.padded_sizes != self.sizes:
            columns.fill(0)
        for cell, overlap in zip(columns.swapaxes(0, 1), self.overlaps, strict=True):
            cell[overlap.output] = planes[overlap.planes]
            for margin in () if at_once else overlap.margins:
                cell[margin] = 0

    def scatter(self, key: str, columns: Array, call: Call) -> Array:
        """The transpose of `gather`: adds each cell back to where it came from."""
        planes = call.zeros(key, (len(columns), *self.sizes, columns.shape[-1]))
        for cell, overlap in zip(columns.swapaxes(0, 1), self.overlaps, strict=True):
            planes[overlap.planes] += cell[overlap.output]
        return planes


@lru_cache(maxsize=1024)
def place(window: Window, sizes: tuple[int, ...]) -> Placement:
    padded, outputs, interior, cells = [], [], [], []
    for axis, size in zip(window, sizes, strict=True):
        before, after = axis.margins(size)
        count = axis.output_size(size)
        if size < 1 or count < 1:
            raise DataError(_too_small(window, sizes))
        padded.append(before + size + after)
        outputs.append(count)
        interior.append(slice(before, before + size))
        starts = range(0, axis.span, axis.dilation)
        cells.append([slice(start, start + (count - 1) * axis.stride + 1, axis.stride) for start in starts])
    channels = slice(None)
    taps = tuple((channels, *tap) for tap in itertools.product(*cells))
    overlaps = tuple(_overlap(tap[1:], interior, outputs) for tap in taps)
    return Placement(sizes, tuple(padded), tuple(outputs), (channels, *interior), taps, overlaps)


def _overlap(tap: Sequence[slice], interior: Sequence[slice], counts: Sequence[int]) -> Overlap:
    planes, output, margins = [slice(None)], [slice(None)], []
    for cells, real, count in zip(tap, interior, counts, strict=True):
        positions = range(cells.start - real.start, cells.stop - real.start, cells.step)
        first, last = bisect_left(positions, 0), bisect_left(positions, real.stop - real.start)
        margins += [(*output, slice(*ends)) for ends in ((0, first), (last, count)) if ends[0] < ends[1]]
        planes.append(
            slice(positions[first], positions[last - 1] + 1, cells.step) if first < last else slice(0)
        )
        output.append(slice(first, last))
    return Overlap(tuple(planes), tuple(output), tuple(margins))
