"""Losses. In the formulas, `a` is a row of activated output, `y` its labels and `K` its length."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, ClassVar

import numpy as np
from marshmallow.validate import Range
from numpy.typing import ArrayLike

from confser.errors import DataError
from confser.nn.functions.activations import Activation, Identity, Sigmoid, Softmax
from confser.nn.functions.special import sigmoid
from confser.preprocessors.rows import as_rows, from_rows, label_rows, mask_rows, one_hot
from confser.preprocessors.workspace import Array
from confser.serial import Config, register

__all__ = [
    "MAE",
    "MAPE",
    "MSE",
    "MSLE",
    "AbsoluteError",
    "BinaryCrossEntropy",
    "CosineProximity",
    "CrossEntropy",
    "Hinge",
    "KLDivergence",
    "Loss",
    "MultiLabel",
    "Poisson",
    "QuantileError",
    "SquaredError",
    "SquaredHinge",
    "Wasserstein",
]

Clip = Annotated[float, Range(min=0, max=0.5, min_inclusive=False, max_inclusive=False)]


class Loss(Config):
    """The base of measures of how far a network's output is from its labels.

    In the formulas of the built-in losses, `a` is one row of the output after the activation, `y` is its
    labels and `K` is its length. A subclass need only define `measure`.

    Args:
        activation: What is applied to the output first, both here and in `predict`.

    Examples:
        >>> @cs.register("acme.FourthPower")
        ... class FourthPower(cs.Loss):
        ...     def measure(self, a, y):
        ...         return (a - y) ** 4, 4 * (a - y) ** 3
        >>> FourthPower().loss_and_gradient(np.array([[3.0]]), [[1.0]])
        (16.0, array([[32.]]))
    """

    _: KW_ONLY
    activation: Activation | None = None

    # What stands in where `activation` is None.
    _implied: ClassVar[Activation] = Identity()
    _takes_indices: ClassVar[bool] = False

    def measure(self, a: Array, y: Array) -> tuple[Array, Array]:
        """The losses and their gradient with respect to `a`, for matrices of shape (rows, features).

        The losses have that shape too, or (rows, 1) where they cannot be split by entry.
        """
        raise NotImplementedError

    def loss_and_gradient(
        self,
        output: Array,
        labels: ArrayLike,
        mask: ArrayLike | None = None,
        axis: int = -1,
        scale: float = 1.0,
    ) -> tuple[float, Array]:
        """Compute the loss of a batch, and its gradient.

        Args:
            output: The network's output.
            labels: An array of the same shape, or class indices for a loss that takes them.
            mask: 1 for each real example, step or entry, and 0 for padding. Softmax cross-entropy,
                `CosineProximity` and `MultiLabel` refuse a mask for each entry.
            axis: The feature axis of the output.
            scale: What the gradient is multiplied by, such as 1 / batch size.

        Returns:
            The loss summed over the batch, and the scaled gradient with respect to `output`.

        Raises:
            DataError: If the labels or the mask do not fit the output, or a value is outside the loss's
                range.
        """
        z = as_rows(output, axis)
        if z.itemsize < 4:
            z = z.astype(np.float32)
        row_mask = None if mask is None else mask_rows(mask, output.shape, axis).astype(z.dtype)
        y = label_rows(labels, output.shape, axis, row_mask, self._takes_indices)
        loss, gradient = self._total(z, y.astype(z.dtype, copy=False) if y.ndim == 2 else y, row_mask, scale)
        return loss, from_rows(gradient, output.shape, axis).astype(output.dtype, copy=False)

    def predict(self, output: Array, axis: int = -1) -> Array:
        """What a run predicts: the output with `activation` applied, if there is one."""
        return output if self.activation is None else self.activation.forward(output, axis)

    def scores(self, output: Array, axis: int = -1) -> Array:
        """What evaluators judge: probabilities where the loss defines them, else the prediction."""
        return self._link.forward(output, axis)

    @property
    def _link(self) -> Activation:
        return self._implied if self.activation is None else self.activation

    def _column_weights(self, z: Array) -> Array | None:
        return None

    def _total(self, z: Array, y: Array, mask: Array | None, scale: float) -> tuple[float, Array]:
        a = self._link.forward(z)
        # Every loss is finite at one half, whatever the network made of the padding.
        losses, slopes = self.measure(a if mask is None else np.where(mask != 0, a, 0.5), y)
        if losses.shape != z.shape:
            self._require_whole_rows(mask)
        loss, slopes = self._weigh(losses, slopes, mask, scale)
        return loss, self._link.backward(z, a, slopes, out=slopes)

    def _weigh(self, losses: Array, slopes: Array, mask: Array | None, scale: float) -> tuple[float, Array]:
        for factor in (mask, self._column_weights(slopes)):
            if factor is not None:
                losses, slopes = losses * factor, slopes * factor
        return float(losses.sum()), slopes * scale

    def _require_whole_rows(self, mask: Array | None) -> None:
        if mask is not None and mask.shape[1] > 1:
            raise DataError(f"{type(self).__name__} takes a mask per example or step, not one per entry")

    def _require_at_least(self, bound: float, values: Array, what: str) -> None:
        if (values < bound).any():
            raise DataError(
                f"{type(self).__name__} needs {what} of at least {bound}, not {np.nanmin(values)}"
            )


class _Weighted(Loss):
    """A loss whose columns can be given weights."""

    _: KW_ONLY
    weights: Sequence[Annotated[float, Range(min=0)]] | None = None

    def _column_weights(self, z: Array) -> Array | None:
        if self.weights is None:
            return None
        if len(self.weights) != z.shape[1]:
            raise DataError(f"{type(self).__name__} has {len(self.weights)} weights for {z.shape[1]} outputs")
        return np.array(self.weights, z.dtype)


def _positive(values: Array) -> Array:
    """Keeps a value that underflowed to 0 out of logarithms and divisors."""
    floored: Array = np.maximum(values, np.finfo(values.dtype).tiny)
    return floored


def _mean_of_columns(losses: Array, slopes: Array) -> tuple[Array, Array]:
    return losses / losses.shape[1], slopes / losses.shape[1]


@register("confser.CrossEntropy")
class CrossEntropy(_Weighted):
    """The loss for choosing one of several classes: `−Σ y·log(a)`.

    Labels are class indices, or rows of probabilities.

    Args:
        activation: With None or `Softmax()`, the output is taken as logits, in one stable step. With
            `Softmax()`, `predict` gives probabilities.
        weights: What each column's loss is multiplied by.
        clip: Holds `a` within `[clip, 1 − clip]` in the reported loss. The gradient stays as it is.

    Examples:
        >>> loss, gradient = cs.CrossEntropy().loss_and_gradient(np.array([[0.0, 0.0]]), [1])
        >>> round(loss, 4), gradient.round(4).tolist()
        (0.6931, [[0.5, -0.5]])
    """

    _: KW_ONLY
    clip: Clip | None = None

    _implied: ClassVar[Activation] = Softmax()
    _takes_indices: ClassVar[bool] = True

    def measure(self, a: Array, y: Array) -> tuple[Array, Array]:
        self._require_at_least(0, a, "activated outputs")
        a = _positive(a)
        return y * self._loss_per_label(np.log(a), y), -y / a

    def _loss_per_label(self, log_a: Array, y: Array | None) -> Array:
        """The loss per unit of label. `y` is None for labels that are all 1."""
        if self.clip is None:
            return -log_a
        return -np.clip(log_a, math.log(self.clip), math.log1p(-self.clip))

    def _total(self, z: Array, y: Array, mask: Array | None, scale: float) -> tuple[float, Array]:
        if y.ndim == 2:
            self._require_at_least(0, y, "labels")
        if type(self._link) is not Softmax:
            return super()._total(z, y if y.ndim == 2 else one_hot(y, z.shape[1], z.dtype), mask, scale)
        if z.shape[1] == 1:
            raise DataError("a softmax over one output is always 1; use BinaryCrossEntropy or two outputs")
        self._require_whole_rows(mask)
        # reduceat starts on a row faster than a reduction does, which counts where there are few classes.
        z = np.ascontiguousarray(z)
        starts = np.arange(0, z.size, z.shape[1])
        shifted = z - np.maximum.reduceat(z.ravel(), starts)[:, None]
        gradient = np.exp(shifted)
        totals = np.add.reduceat(gradient.ravel(), starts)[:, None]
        weights = self._column_weights(z)
        if y.ndim == 2:
            amounts = y if weights is None else y * weights
            amounts = amounts if mask is None else amounts * mask
            # A logit of −∞ rules a class out, and costs nothing where its label is 0.
            log_a = np.where(amounts != 0, shifted - np.log(totals), 0)
            gradient *= amounts.sum(axis=1, keepdims=True) * scale / totals
            gradient -= amounts * scale
            return float((amounts * self._loss_per_label(log_a, y)).sum()), gradient
        labelled = starts + y
        losses = self._loss_per_label(shifted.ravel()[labelled] - np.log(totals[:, 0]), None)
        gradient *= scale / totals
        gradient.ravel()[labelled] -= scale
        for factor in (mask, None if weights is None else weights[y, None]):
            if factor is not None:
                losses *= factor[:, 0]
                gradient *= factor
        return float(np.add.reduce(losses)), gradient


@register("confser.KLDivergence")
class KLDivergence(CrossEntropy):
    """The cross-entropy less that of a perfect output: `Σ y·log(y/a)`.

    Labels are class indices, or rows of probabilities.

    Args:
        activation: With None or `Softmax()`, the output is taken as logits, in one stable step.
        weights: What each column's loss is multiplied by.
        clip: The least `a` in the reported loss. The gradient stays as it is.

    Examples:
        >>> loss, gradient = cs.KLDivergence().loss_and_gradient(np.array([[0.0, 0.0]]), [[0.75, 0.25]])
        >>> round(loss, 4), gradient.round(4).tolist()
        (0.1308, [[-0.25, 0.25]])
    """

    def _loss_per_label(self, log_a: Array, y: Array | None) -> Array:
        if self.clip is not None:
            log_a = np.maximum(log_a, math.log(self.clip))
        return -log_a if y is None else np.log(_positive(y)) - log_a


@register("confser.BinaryCrossEntropy")
class BinaryCrossEntropy(_Weighted):
    """The loss for a yes or no in each column: `−Σ (y·log(a) + (1 − y)·log(1 − a))`.

    Labels run from 0 to 1.

    Args:
        activation: With None or `Sigmoid()`, the output is taken as logits, in one stable step. With
            `Sigmoid()`, `predict` gives probabilities.
        weights: What each column's loss is multiplied by.
        clip: Holds `a` within `[clip, 1 − clip]`, which also shrinks the gradient of a saturated output.

    Examples:
        >>> loss, gradient = cs.BinaryCrossEntropy().loss_and_gradient(np.array([[0.0]]), [1])
        >>> round(loss, 4), gradient.round(4).tolist()
        (0.6931, [[-0.5]])
    """

    _: KW_ONLY
    clip: Clip | None = None

    _implied: ClassVar[Activation] = Sigmoid()

    def measure(self, a: Array, y: Array) -> tuple[Array, Array]:
        if self.clip is None:
            self._require_probabilities(a, "activated outputs")
        else:
            a = np.clip(a, self.clip, 1 - self.clip)
        yes, no = _positive(a), _positive(1 - a)
        return -y * np.log(yes) - (1 - y) * np.log(no), (1 - y) / no - y / yes

    def _total(self, z: Array, y: Array, mask: Array | None, scale: float) -> tuple[float, Array]:
        self._require_probabilities(y, "labels")
        if type(self._link) is not Sigmoid or self.clip is not None:
            return super()._total(z, y, mask, scale)
        losses = np.maximum(z, 0) - y * z + np.log1p(np.exp(-np.abs(z)))
        return self._weigh(losses, sigmoid(z) - y, mask, scale)

    def _require_probabilities(self, values: Array, what: str) -> None:
        outside = (values < 0) | (values > 1)
        if outside.any():
            raise DataError(f"{type(self).__name__} needs {what} from 0 to 1, not {values[outside][0]}")


@register("confser.SquaredError")
class SquaredError(_Weighted):
    """The sum of the squared errors: `Σ (a − y)²`.

    Args:
        activation: What is applied to the output first, both here and in `predict`.
        weights: What each column's loss is multiplied by.

    Examples:
        >>> loss, gradient = cs.SquaredError().loss_and_gradient(np.array([[1.0, 4.0]]), [[2, 2]])
        >>> round(loss, 4), gradient.round(4).tolist()
        (5.0, [[-2.0, 4.0]])
    """

    def measure(self, a: Array, y: Array) -> tuple[Array, Array]:
        error = a - y
        return error * error, 2 * error


@register("confser.MSE")
class MSE(SquaredError):
    """The mean squared error: `Σ (a − y)² / K`.

    Args:
        activation: What is applied to the output first, both here and in `predict`.
        weights: What each column's loss is multiplied by.

    Examples:
        >>> loss, gradient = cs.MSE().loss_and_gradient(np.array([[1.0, 4.0]]), [[2, 2]])
        >>> round(loss, 4), gradient.round(4).tolist()
        (2.5, [[-1.0, 2.0]])
    """

    def measure(self, a: Array, y: Array) -> tuple[Array, Array]:
        return _mean_of_columns(*super().measure(a, y))


@register("confser.AbsoluteError")
class AbsoluteError(_Weighted):
    """The sum of the absolute errors: `Σ |a − y|`.

    Args:
        activation: What is applied to the output first, both here and in `predict`.
        weights: What each column's loss is multiplied by.

    Examples:
        >>> loss, gradient = cs.AbsoluteError().loss_and_gradient(np.array([[1.0, 4.0]]), [[2, 2]])
        >>> round(loss, 4), gradient.round(4).tolist()
        (3.0, [[-1.0, 1.0]])
    """

    def measure(self, a: Array, y: Array) -> tuple[Array, Array]:
        error = a - y
        return np.abs(error), np.sign(error)


@register("confser.MAE")
class MAE(AbsoluteError):
    """The mean absolute error: `Σ |a − y| / K`.

    Args:
        activation: What is applied to the output first, both here and in `predict`.
        weights: What each column's loss is multiplied by.

    Examples:
        >>> loss, gradient = cs.MAE().loss_and_gradient(np.array([[1.0, 4.0]]), [[2, 2]])
        >>> round(loss, 4), gradient.round(4).tolist()
        (1.5, [[-0.5, 0.5]])
    """

    def measure(self, a: Array, y: Array) -> tuple[Array, Array]:
        return _mean_of_columns(*super().measure(a, y))


@register("confser.MAPE")
class MAPE(_Weighted):
    """The mean absolute error in percent of the label: `100·Σ |(a − y)/y| / K`.

    A label whose magnitude is below 1e-7 divides as 1e-7.

    Args:
        activation: What is applied to the output first, both here and in `predict`.
        weights: What each column's loss is multiplied by.

    Examples:
        >>> loss, gradient = cs.MAPE().loss_and_gradient(np.array([[1.0, 4.0]]), [[2, 2]])
        >>> round(loss, 4), gradient.round(4).tolist()
        (75.0, [[-25.0, 25.0]])
    """

    def measure(self, a: Array, y: Array) -> tuple[Array, Array]:
        error, percent = a - y, 100 / np.maximum(np.abs(y), 1e-7)
        return _mean_of_columns(percent * np.abs(error), percent * np.sign(error))


@register("confser.MSLE")
class MSLE(_Weighted):
    """The mean squared error of the logarithms: `Σ (log(1 + a) − log(1 + y))² / K`.

    Outputs and labels must be above −1.

    Args:
        activation: What is applied to the output first, both here and in `predict`.
        weights: What each column's loss is multiplied by.

    Examples:
        >>> loss, gradient = cs.MSLE().loss_and_gradient(np.array([[1.0]]), [3])
        >>> round(loss, 4), gradient.round(4).tolist()
        (0.4805, [[-0.6931]])
    """

    def measure(self, a: Array, y: Array) -> tuple[Array, Array]:
        self._require_at_least(-1, a, "activated outputs")
        self._require_at_least(-1, y, "labels")
        error = np.log1p(a) - np.log1p(y)
        return _mean_of_columns(error * error, 2 * error / (1 + a))


@register("confser.QuantileError")
class QuantileError(_Weighted):
    """The loss for predicting a quantile: `Σ max(q·(y − a), (1 − q)·(a − y)) / K`.

    Args:
        quantile: The quantile q of the labels at which the loss is least.
        activation: What is applied to the output first, both here and in `predict`.
        weights: What each column's loss is multiplied by.

    Examples:
        >>> loss, gradient = cs.QuantileError(0.9).loss_and_gradient(np.array([[1.0, 4.0]]), [[2, 2]])
        >>> round(loss, 4), gradient.round(4).tolist()
        (0.55, [[-0.45, 0.05]])
    """

    quantile: Annotated[float, Range(min=0, max=1)] = 0.5

    def measure(self, a: Array, y: Array) -> tuple[Array, Array]:
        slopes = (a > y).astype(a.dtype) - self.quantile
        return _mean_of_columns(slopes * (a - y), slopes)


@register("confser.Hinge")
class Hinge(_Weighted):
    """The loss of a support vector machine: `Σ max(0, 1 − y·a)`.

    Labels are 1 and −1. A label of 0 counts as −1.

    Args:
        activation: What is applied to the output first, both here and in `predict`.
        weights: What each column's loss is multiplied by.

    Examples:
        >>> loss, gradient = cs.Hinge().loss_and_gradient(np.array([[0.5, 0.5]]), [[1, -1]])
        >>> round(loss, 4), gradient.round(4).tolist()
        (2.0, [[-1.0, 1.0]])
    """

    def measure(self, a: Array, y: Array) -> tuple[Array, Array]:
        y = np.where(y == 0, -1, y)
        shortfall = np.maximum(1 - y * a, 0)
        return shortfall, -y * (shortfall > 0)


@register("confser.SquaredHinge")
class SquaredHinge(Hinge):
    """The hinge loss with each term squared: `Σ max(0, 1 − y·a)²`.

    Labels are 1 and −1. A label of 0 counts as −1.

    Args:
        activation: What is applied to the output first, both here and in `predict`.
        weights: What each column's loss is multiplied by.

    Examples:
        >>> loss, gradient = cs.SquaredHinge().loss_and_gradient(np.array([[0.5, 0.5]]), [[1, -1]])
        >>> round(loss, 4), gradient.round(4).tolist()
        (2.5, [[-1.0, 3.0]])
    """

    def measure(self, a: Array, y: Array) -> tuple[Array, Array]:
        shortfall, slopes = super().measure(a, y)
        return shortfall * shortfall, 2 * shortfall * slopes


@register("confser.Poisson")
class Poisson(_Weighted):
    """The loss for predicting the rate `a` of counts `y`: `Σ (a − y·log(a))`.

    The rate must not be negative, which `activation=Softplus()` ensures.

    Args:
        activation: What is applied to the output first, both here and in `predict`.
        weights: What each column's loss is multiplied by.

    Examples:
        >>> loss, gradient = cs.Poisson().loss_and_gradient(np.array([[2.0]]), [3])
        >>> round(loss, 4), gradient.round(4).tolist()
        (-0.0794, [[-0.5]])
    """

    def measure(self, a: Array, y: Array) -> tuple[Array, Array]:
        self._require_at_least(0, a, "activated outputs")
        # A count divided by the smallest float would overflow.
        rate = np.maximum(a, np.sqrt(np.finfo(a.dtype).tiny))
        return a - y * np.log(rate), 1 - y / rate


@register("confser.Wasserstein")
class Wasserstein(_Weighted):
    """The loss of the critic in a Wasserstein GAN: `Σ y·a / K`.

    Labels are 1 and −1.

    Args:
        activation: What is applied to the output first, both here and in `predict`.
        weights: What each column's loss is multiplied by.

    Examples:
        >>> loss, gradient = cs.Wasserstein().loss_and_gradient(np.array([[1.0, 4.0]]), [[1, -1]])
        >>> round(loss, 4), gradient.round(4).tolist()
        (-1.5, [[0.5, -0.5]])
    """

    def measure(self, a: Array, y: Array) -> tuple[Array, Array]:
        return _mean_of_columns(y * a, y)


@register("confser.CosineProximity")
class CosineProximity(Loss):
    """Minus the cosine of the angle between output and labels: `−(y·a) / (‖y‖·‖a‖)`.

    Args:
        epsilon: The least value of each norm.
        activation: What is applied to the output first, both here and in `predict`.

    Examples:
        >>> loss, gradient = cs.CosineProximity().loss_and_gradient(np.array([[3.0, 4.0]]), [[1, 0]])
        >>> round(loss, 4), gradient.round(4).tolist()
        (-0.6, [[-0.128, 0.096]])
    """

    epsilon: Annotated[float, Range(min=0, min_inclusive=False)] = 1e-8

    def measure(self, a: Array, y: Array) -> tuple[Array, Array]:
        norm, label_norm = (
            np.maximum(np.linalg.norm(x, axis=1, keepdims=True), self.epsilon) for x in (a, y)
        )
        direction, target = a / norm, y / label_norm
        cosine = (direction * target).sum(axis=1, keepdims=True)
        return -cosine, (cosine * direction * (norm > self.epsilon) - target) / norm


@register("confser.MultiLabel")
class MultiLabel(Loss):
    """The loss for ranking the labels that apply above those that do not.

    It is the mean of `exp(a[n] − a[p])` over all pairs of a label `n` that is 0 and a label `p` that is 1. A
    row that lacks either kind costs nothing.

    Args:
        activation: What is applied to the output first, both here and in `predict`.

    Examples:
        >>> loss, gradient = cs.MultiLabel().loss_and_gradient(np.array([[1.0, 0.0]]), [[1, 0]])
        >>> round(loss, 4), gradient.round(4).tolist()
        (0.3679, [[-0.3679, 0.3679]])
    """

    def measure(self, a: Array, y: Array) -> tuple[Array, Array]:
        # The mean over pairs is the product of two means, so no pair is ever formed.
        absent_mean, absent_slopes = self._log_mean_exp(a, y <= 0)
        present_mean, present_slopes = self._log_mean_exp(-a, y > 0)
        losses = np.exp(absent_mean + present_mean)
        return losses, losses * (absent_slopes - present_slopes)

    def _log_mean_exp(self, x: Array, chosen: Array) -> tuple[Array, Array]:
        """`log(mean(exp(x)))` over each row's chosen entries, −∞ if there are none, and its gradient."""
        peak = x.max(axis=1, keepdims=True, where=chosen, initial=-np.inf)
        terms = np.exp(np.where(chosen, x - peak, -np.inf))
        total = np.maximum(terms.sum(axis=1, keepdims=True), 1)
        count = np.maximum(chosen.sum(axis=1, keepdims=True, dtype=x.dtype), 1)
        return peak + np.log(total / count), terms / total
