"""Pooling over windows, and over whole sequences, images and volumes."""

from dataclasses import KW_ONLY
from functools import reduce
from typing import Annotated, Literal, TypeAlias

import numpy as np
from marshmallow.validate import Range

from confser.nn.core.call import Array, Call
from confser.nn.core.layer import Layer
from confser.nn.core.shapes import (
    Sizes,
    broadcast_mask,
    feature_count,
    from_planes,
    masked,
    resized,
    spatial_sizes,
    to_planes,
    unflattening,
)
from confser.nn.core.windows import Padding, Placement, Window, output_sizes, place, window_mask, window_on
from confser.optim.engine import Elementwise, Formula
from confser.preprocessors import FeedForward, InputPreProcessor, InputType, Recurrent
from confser.serial import register

__all__ = ["GlobalPooling", "Pooling"]

Kind: TypeAlias = Literal["max", "average", "sum", "norm"]


class Reduction(Layer):
    """Takes the maximum, the average, the sum or the p-norm of some cells. Masked steps never count.

    Where no cell is left the result is 0. Of equal maxima the first gets the gradient.
    """

    _: KW_ONLY
    p: Annotated[float, Range(min=1)] = 2.0

    def preprocessor(self, input: InputType) -> InputPreProcessor | None:
        return unflattening(input)

    def _slope_at_cells(self, x: Array) -> Array:
        """The p-norm's derivative is this, times `_slope_at_norms`."""
        slope: Array = np.sign(x) * np.abs(x) ** (self.p - 1)
        return slope

    def _slope_at_norms(self, y: Array) -> Array:
        slope: Array = np.power(y, 1 - self.p, out=np.zeros_like(y), where=y != 0)
        return slope


# A formula for many more cells would take long to compile, and gain little.
_CELLS_AT_ONCE = 9
# With fewer values, starting a formula takes longer than its passes.
_WORTH_A_FORMULA_PER_CELL = 1 << 13

_maximum = Formula(lambda *cells: reduce(np.maximum, cells))
_sum = Formula(lambda *cells: reduce(np.add, cells))


@Formula
def _to_first_maximum(gradient: Elementwise, maximum: Elementwise, *cells: Elementwise) -> Elementwise:
    """The gradient of each cell."""
    parts = [gradient * (cells[0] == maximum)]
    for cell in cells[1:]:
        gradient = gradient - parts[-1]
        parts.append(gradient * (cell == maximum))
    return parts


@Formula
def _add_if_maximum(
    gradient: Elementwise, maximum: Elementwise, cell: Elementwise, dx: Elementwise
) -> Elementwise:
    """The cell's gradient so far, and what is left for later cells."""
    (part,) = _to_first_maximum(gradient, maximum, cell)
    return dx + part, gradient - part


def _reduce(operation: Formula, padded: Array, placement: Placement, out: Array) -> Array:
    cells = [padded[tap] for tap in placement.taps]
    operation(*cells[:_CELLS_AT_ONCE], out=out)
    for at in range(_CELLS_AT_ONCE, len(cells), _CELLS_AT_ONCE - 1):
        operation(out, *cells[at : at + _CELLS_AT_ONCE - 1], out=out)
    return out


@register("confser.Pooling")
class Pooling(Reduction):
    """Reduces each window of a sequence, an image or a volume to one value for each channel.

    Masked steps and padded cells are left out, and a window with no other cell gives 0. Of equal maxima, the
    first gets the gradient.

    Args:
        kernel: The window's size: one number, or one for each spatial axis.
        kind: Whether to take the maximum, the average, the sum or the p-norm.
        p: The exponent of the norm, for the kind "norm".
        stride: How far the window moves at a time. By default that is the kernel's size.
        dilation: The distance between the window's cells.
        padding: "valid" adds none. "same" adds enough for ⌈size / stride⌉ outputs, with any odd cell at the
            end. "causal" puts it all in front of a sequence. A number adds that many cells on each side.
        count_padding: Whether an average divides by the whole kernel, even where some cells are left out.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.Pooling(2)], cs.Recurrent(1)))
        >>> net.forward({}, np.array([[[1, 5, 3, 2]]])).outputs[0].tolist()
        [[[5.0, 3.0]]]
    """

    kernel: Sizes = 2
    kind: Kind = "max"
    _: KW_ONLY
    stride: Sizes | None = None
    dilation: Sizes = 1
    padding: Padding = "valid"
    count_padding: bool = False

    def window(self, input: InputType) -> Window:
        """How the window moves along each spatial axis of this input."""
        stride = self.kernel if self.stride is None else self.stride
        return window_on(input, self.kernel, stride, self.dilation, self.padding)

    def output_type(self, input: InputType) -> InputType:
        return resized(input, sizes=output_sizes(self.window(input), input))

    def output_mask(self, mask: Array, call: Call) -> Array:
        return window_mask(self.window(call.input_type), mask, call.input_type)

    def forward(self, x: Array, call: Call) -> Array:
        input = call.input_type
        fill = -np.inf if self.kind == "max" else 0
        planes = to_planes(masked(x, call.mask, input, fill), input)
        placement = place(self.window(input), planes.shape[1:-1])
        padded = placement.pad("padded", planes, call, fill)
        y = call.empty("y", placement.output_shape(planes))
        divisor: Array | int = 1
        if self.kind == "max":
            _reduce(_maximum, padded, placement, y)
            if (counts := self._real_cells(placement, call)) is not None and not counts.all():
                np.copyto(y, 0, where=counts == 0)
        elif self.kind == "norm":
            _reduce(_sum, np.abs(padded) ** self.p, placement, y)
            y **= 1 / self.p
        else:
            _reduce(_sum, padded, placement, y)
            if self.kind == "average":
                counts = None if self.count_padding else self._real_cells(placement, call)
                divisor = len(placement.taps) if counts is None else np.maximum(counts, 1)
                y /= divisor
        call.saved = placement, padded, y, divisor
        return from_planes(y, input)

    def _real_cells(self, placement: Placement, call: Call) -> Array | None:
        """How many cells of each window are neither padded nor masked; None if all are."""
        if call.mask is None and placement.padded_sizes == placement.sizes:
            return None
        real = np.ones((1, *placement.sizes, 1), call.dtype)
        if call.mask is not None:
            real = real * to_planes(broadcast_mask(call.mask, call.input_type), call.input_type)
        counts = call.empty("counts", placement.output_shape(real))
        return _reduce(_sum, placement.pad("real", real, call), placement, counts)

    def backward(self, gradient: Array, call: Call) -> Array:
        placement, padded, y, divisor = call.saved
        dy, taps = call.empty("dy", y.shape), placement.taps
        dy[...] = to_planes(gradient, call.input_type)
        apart = all(axis.stride >= axis.span for axis in self.window(call.input_type))
        at_once = self.kind == "max" and apart and len(taps) <= _CELLS_AT_ONCE
        # Where the windows tile the planes, each cell is written once.
        dx = (call.empty if at_once and len(taps) * y.size == padded.size else call.zeros)("dx", padded.shape)
        if at_once:
            _to_first_maximum(dy, y, *(padded[tap] for tap in taps), out=[dx[tap] for tap in taps])
        elif self.kind == "max" and len(taps) <= _CELLS_AT_ONCE and y.size < _WORTH_A_FORMULA_PER_CELL:
            parts = list(call.empty("parts", (len(taps), *y.shape)))
            _to_first_maximum(dy, y, *(padded[tap] for tap in taps), out=parts)
            for tap, part in zip(taps, parts, strict=True):
                dx[tap] += part
        elif self.kind == "max":
            for tap in taps:
                _add_if_maximum(dy, y, padded[tap], cell := dx[tap], out=(cell, dy))
        else:
            dy *= self._slope_at_norms(y) if self.kind == "norm" else 1 / divisor
            for tap in taps:
                dx[tap] += dy
            if self.kind == "norm":
                dx *= self._slope_at_cells(padded)
        return masked(from_planes(dx[placement.interior], call.input_type), call.mask, call.input_type)


@register("confser.GlobalPooling")
class GlobalPooling(Reduction):
    """Reduces all steps or positions of each channel to one value, which gives (batch, channels).

    Masked steps are left out, and an example with no other step gives 0.

    Args:
        kind: Whether to take the maximum, the average, the sum or the p-norm.
        p: The exponent of the norm, for the kind "norm".
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.GlobalPooling()], cs.Recurrent(2)))
        >>> net.forward({}, np.array([[[1, 3], [4, 6]]])).outputs[0].tolist()
        [[2.0, 5.0]]
    """

    kind: Kind = "average"

    def output_type(self, input: InputType) -> InputType:
        spatial_sizes(input)
        return FeedForward(feature_count(input))

    def output_mask(self, mask: Array, call: Call) -> Array | None:
        return None if isinstance(call.input_type, Recurrent) else mask

    def forward(self, x: Array, call: Call) -> Array:
        input = call.input_type
        planes = to_planes(masked(x, call.mask, input, -np.inf if self.kind == "max" else 0), input)
        cells = call.contiguous("cells", planes).reshape(len(planes), -1, len(x))
        counts = np.full(len(x), cells.shape[1], call.dtype)
        if call.mask is not None:
            counts[:] = np.broadcast_to(call.mask.reshape(len(x), -1), (len(x), cells.shape[1])).sum(axis=1)
        y: Array
        if self.kind == "max":
            y = np.where(counts > 0, cells.max(axis=1), 0)
        elif self.kind == "norm":
            y = (np.abs(cells) ** self.p).sum(axis=1) ** (1 / self.p)
        else:
            y = cells.sum(axis=1)
        divisor = np.maximum(counts, 1) if self.kind == "average" else 1
        y /= divisor
        call.saved = planes.shape, cells, y, divisor
        return y.T

    def backward(self, gradient: Array, call: Call) -> Array:
        shape, cells, y, divisor = call.saved
        dy = (gradient.T / divisor)[:, None]
        dx = call.empty("dx", cells.shape)
        if self.kind == "max":
            dx.fill(0)
            np.put_along_axis(dx, cells.argmax(axis=1, keepdims=True), dy, axis=1)
        elif self.kind == "norm":
            np.multiply(self._slope_at_cells(cells), dy * self._slope_at_norms(y)[:, None], out=dx)
        else:
            dx[...] = dy
        return masked(from_planes(dx.reshape(shape), call.input_type), call.mask, call.input_type)
