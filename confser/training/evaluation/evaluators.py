"""Evaluators turn scores and labels into metrics, a batch at a time."""

import math
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from marshmallow.validate import Range
from numpy.typing import ArrayLike

from confser.errors import DataError
from confser.optim.scalars import Count
from confser.preprocessors.rows import as_rows, label_rows, mask_rows, numbers, one_hot
from confser.preprocessors.statistics import Moments
from confser.preprocessors.workspace import Array
from confser.serial import Config, register

__all__ = [
    "Accuracy",
    "BinaryAccuracy",
    "Evaluator",
    "PrecisionRecallF1",
    "RegressionErrors",
    "RocAuc",
    "TopKAccuracy",
]

Totals = dict[str, Any]
Metrics = dict[str, float | Array]


class Evaluator(Config):
    """The base of metrics that are computed a batch at a time.

    Put evaluators in a training config, or pass them to `Trainer.evaluate`. The running totals are a tree of
    numbers, arrays and lists, which a checkpoint can hold. A subclass defines `start`, `add` and `result`.

    The built-in evaluators of classes take a single column of scores as the probability of class 1. A score
    of NaN is a miss for the accuracies, and makes other metrics NaN.

    Args:
        output: Which of the model's outputs to judge, by position.

    Attributes:
        takes_indices: Whether labels may be class indices. `add` gets them as one-hot rows.

    Examples:
        >>> @cs.register("acme.WorstError")
        ... class WorstError(cs.Evaluator):
        ...     def start(self):
        ...         return {"worst": 0.0}
        ...
        ...     def add(self, state, scores, labels, valid):
        ...         return {"worst": max(state["worst"], float(abs(scores - labels)[valid].max()))}
        ...
        ...     def result(self, state):
        ...         return {"worst_error": state["worst"]}
        >>> evaluator = WorstError()
        >>> evaluator.result(evaluator.update(evaluator.start(), [1.0, 5.0], [2.0, 2.0]))
        {'worst_error': 3.0}
    """

    _: KW_ONLY
    output: Annotated[int, Range(min=0)] = 0

    # Whether labels may be class indices. `add` gets them as one-hot rows.
    takes_indices: ClassVar[bool] = False

    def start(self) -> Totals:
        """The totals before any batch."""
        raise NotImplementedError

    def add(self, state: Totals, scores: Array, labels: Array, valid: Array) -> Totals:
        """The totals with a batch added. The arrays are (rows, features); `valid` is False where masked."""
        raise NotImplementedError

    def result(self, state: Totals) -> Metrics:
        """The metrics by name. One that the data so far does not define is NaN."""
        raise NotImplementedError

    def update(
        self,
        state: Totals,
        scores: ArrayLike,
        labels: ArrayLike,
        mask: ArrayLike | None = None,
        axis: int = -1,
    ) -> Totals:
        """Add a batch to the totals.

        Args:
            state: The totals so far, from `start` or the last `update`. Their arrays may be reused.
            scores: The predictions or probabilities.
            labels: An array of the same shape, or class indices for an evaluator that takes them.
            mask: 1 for each real example, step or entry, and 0 for padding.
            axis: The feature axis of the scores.

        Returns:
            The totals to go on with.

        Raises:
            DataError: If the labels or the mask do not fit the scores.
        """
        batch = numbers(scores, "scores")
        rows = as_rows(batch, axis)
        valid = None if mask is None else mask_rows(mask, batch.shape, axis) != 0
        targets = label_rows(labels, batch.shape, axis, valid, self.takes_indices)
        if valid is None:
            valid = np.ones((len(rows), 1), bool)
        else:
            kept = valid.any(axis=1)
            rows, targets, valid = rows[kept], targets[kept], valid[kept]
        return self._add_rows(state, rows, targets, valid) if len(rows) else state

    def _add_rows(self, state: Totals, scores: Array, labels: Array, valid: Array) -> Totals:
        if labels.ndim == 1:
            labels = one_hot(labels, scores.shape[1], scores.dtype)
        return self.add(state, scores, labels, np.broadcast_to(valid, scores.shape))

    def _require_columns(self, earlier: int, now: int) -> None:
        if earlier != now:
            raise DataError(
                f"{type(self).__name__} has totals for {earlier} columns, but this batch has {now}"
            )


def _is_positive(labels: Array) -> Array:
    """Binary labels as booleans. Both 0 and −1 mean no."""
    known = (labels >= -1) & (labels <= 1)
    if not known.all():
        raise DataError(f"the label {labels[~known][0]} is not binary: use 1 for yes, and 0 or −1 for no")
    return labels >= 0.5


class _ByClass(Evaluator):
    """Judges one class per row. A single column is the probability of class 1, against class 0."""

    takes_indices: ClassVar[bool] = True

    def _add_classes(self, state: Totals, scores: Array, classes: Array) -> Totals:
        raise NotImplementedError

    def _add_rows(self, state: Totals, scores: Array, labels: Array, valid: Array) -> Totals:
        if not valid.all():
            raise DataError(f"{type(self).__name__} takes a mask per example or step, not one per entry")
        if scores.shape[1] == 1:
            both = np.hstack([1 - scores, scores])
            return self._add_classes(state, both, _is_positive(labels[:, 0]).astype(np.intp))
        return self._add_classes(state, scores, labels if labels.ndim == 1 else labels.argmax(axis=1))


class _HitRate(Evaluator):
    @property
    def _name(self) -> str:
        raise NotImplementedError

    def start(self) -> Totals:
        return {"hits": 0, "count": 0}

    def _tally(self, state: Totals, hits: Array) -> Totals:
        return {"hits": state["hits"] + int(np.count_nonzero(hits)), "count": state["count"] + hits.size}

    def result(self, state: Totals) -> Metrics:
        return {self._name: state["hits"] / state["count"] if state["count"] else math.nan}


@register("confser.Accuracy")
class Accuracy(_HitRate, _ByClass):
    """The fraction of rows whose class has the highest score, named "accuracy".

    The first class wins a tie.

    Args:
        output: Which of the model's outputs to judge, by position.

    Examples:
        >>> evaluator = cs.Accuracy()
        >>> totals = evaluator.update(evaluator.start(), [[0.9, 0.1], [0.6, 0.4]], [0, 1])
        >>> evaluator.result(totals)
        {'accuracy': 0.5}
    """

    @property
    def _name(self) -> str:
        return "accuracy"

    def _add_classes(self, state: Totals, scores: Array, classes: Array) -> Totals:
        return self._tally(state, (scores.argmax(axis=1) == classes) & ~np.isnan(scores).any(axis=1))


@register("confser.TopKAccuracy")
class TopKAccuracy(_HitRate, _ByClass):
    """The fraction of rows whose class is among the highest scores, named like "top_5_accuracy".

    Args:
        k: How many of the highest scores count.
        output: Which of the model's outputs to judge, by position.

    Examples:
        >>> evaluator = cs.TopKAccuracy(2)
        >>> totals = evaluator.update(evaluator.start(), [[0.5, 0.3, 0.2], [0.5, 0.3, 0.2]], [1, 2])
        >>> evaluator.result(totals)
        {'top_2_accuracy': 0.5}
    """

    k: Count = 5

    @property
    def _name(self) -> str:
        return f"top_{self.k}_accuracy"

    def _add_classes(self, state: Totals, scores: Array, classes: Array) -> Totals:
        own = np.take_along_axis(scores, classes[:, None], axis=1)
        earlier = np.arange(scores.shape[1]) < classes[:, None]
        beaten = np.where(earlier, own > scores, own >= scores).sum(axis=1)
        return self._tally(state, (scores.shape[1] - beaten < self.k) & ~np.isnan(scores).any(axis=1))


@register("confser.BinaryAccuracy")
class BinaryAccuracy(_HitRate):
    """The fraction of entries whose yes or no is right, named "binary_accuracy".

    A label is 1 for yes, and 0 or −1 for no.

    Args:
        threshold: A score above this means yes.
        output: Which of the model's outputs to judge, by position.

    Examples:
        >>> evaluator = cs.BinaryAccuracy()
        >>> totals = evaluator.update(evaluator.start(), [[0.9, 0.2], [0.7, 0.6]], [[1, 0], [0, 1]])
        >>> evaluator.result(totals)
        {'binary_accuracy': 0.75}
    """

    threshold: float = 0.5
    takes_indices: ClassVar[bool] = True

    @property
    def _name(self) -> str:
        return "binary_accuracy"

    def add(self, state: Totals, scores: Array, labels: Array, valid: Array) -> Totals:
        hits = ((scores > self.threshold) == _is_positive(labels)) & ~np.isnan(scores)
        return self._tally(state, hits[valid])


def _ratio(numerator: Array, denominator: Array, otherwise: float) -> Array:
    ratio = np.full(numerator.shape, otherwise)
    np.divide(numerator, denominator, out=ratio, where=denominator != 0)
    return ratio


def _mean_of_defined(values: Array, weights: Array | None = None) -> float:
    defined = ~np.isnan(values)
    if not defined.any():
        return math.nan
    return float(np.average(values[defined], weights=None if weights is None else weights[defined]))


@register("confser.PrecisionRecallF1")
class PrecisionRecallF1(_ByClass):
    """Precision, recall, their harmonic mean F1, and the confusion matrix.

    The metrics are "precision", "recall" and "f1", each also as an array with "_by_class" after its name, and
    "confusion_matrix", which has a row for each actual class. A ratio of 0/0 is 0.

    Args:
        average: How the classes make one number. "macro" averages those that occur as a label or a
            prediction, "weighted" weighs them by their labels, "micro" pools all rows, and "binary" reports
            class 1.
        output: Which of the model's outputs to judge, by position.

    Examples:
        >>> evaluator = cs.PrecisionRecallF1("binary")
        >>> totals = evaluator.update(evaluator.start(), [0.9, 0.8, 0.1], [1, 0, 0])
        >>> metrics = evaluator.result(totals)
        >>> metrics["precision"], metrics["recall"], metrics["confusion_matrix"].tolist()
        (0.5, 1.0, [[1, 1], [0, 1]])
    """

    average: Literal["macro", "weighted", "micro", "binary"] = "macro"

    def start(self) -> Totals:
        return {"matrix": np.zeros((0, 0), np.int64)}

    def _add_classes(self, state: Totals, scores: Array, classes: Array) -> Totals:
        size = scores.shape[1]
        if self.average == "binary" and size != 2:
            raise DataError(f'average="binary" needs two classes, not {size}')
        # Updated in place: a copy per batch would cost the square of the number of classes.
        matrix = np.require(state["matrix"], requirements="W")
        if not matrix.size:
            matrix = np.zeros((size, size), np.int64)
        self._require_columns(len(matrix), size)
        np.add.at(matrix, (classes, scores.argmax(axis=1)), 1)
        # A NaN predicts no class, so the matrix says nothing from then on.
        return state | {"matrix": matrix} | ({"undefined": True} if np.isnan(scores).any() else {})

    def result(self, state: Totals) -> Metrics:
        matrix = state["matrix"]
        hits, actual, predicted = matrix.diagonal(), matrix.sum(axis=1), matrix.sum(axis=0)
        metrics: Metrics = {}
        for name, total in {"precision": predicted, "recall": actual, "f1": (actual + predicted) / 2}.items():
            by_class = _ratio(hits, total, 0.0) * (math.nan if state.get("undefined") else 1)
            weights = {
                "macro": actual + predicted > 0,
                "weighted": actual,
                "micro": total,
                "binary": np.arange(len(matrix)) == 1,
            }[self.average]
            metrics[name] = _mean_of_defined(by_class, weights)
            metrics[f"{name}_by_class"] = by_class
        return metrics | {"confusion_matrix": matrix.copy()}


def _appended(chunks: list[Array], chunk: Array) -> list[Array]:
    """Keeps each chunk over twice as long as the next, so that there are few and a row is seldom copied."""
    chunks = list(chunks)
    while chunks and len(chunks[-1]) <= 2 * len(chunk):
        chunk = np.concatenate([chunks.pop(), chunk])
    return [*chunks, chunk]


def _area_under_curve(positives: Array, negatives: Array) -> float:
    """The chance that a positive outscores a negative, where a tie counts half."""
    if not (positives.size and negatives.size) or np.isnan(positives).any() or np.isnan(negatives).any():
        return math.nan
    positives, negatives = np.sort(positives), np.sort(negatives)
    twice_wins = (
        negatives.searchsorted(positives, "left").sum() + negatives.searchsorted(positives, "right").sum()
    )
    return int(twice_wins) / (2 * positives.size * negatives.size)


@register("confser.RocAuc")
class RocAuc(Evaluator):
    """The exact area under the ROC curve: the chance that a positive outscores a negative.

    "roc_auc_by_class" has the area of each column, and "roc_auc" is their mean. A column that lacks positives
    or negatives is NaN, and is left out of the mean. The totals hold every score, so they grow with the data.

    Args:
        output: Which of the model's outputs to judge, by position.

    Examples:
        >>> evaluator = cs.RocAuc()
        >>> totals = evaluator.update(evaluator.start(), [0.1, 0.6, 0.5, 0.9], [0, 0, 1, 1])
        >>> metrics = evaluator.result(totals)
        >>> metrics["roc_auc"]
        0.75
    """

    takes_indices: ClassVar[bool] = True

    def start(self) -> Totals:
        return {"scores": [], "signs": []}

    def add(self, state: Totals, scores: Array, labels: Array, valid: Array) -> Totals:
        if state["scores"]:
            self._require_columns(state["scores"][0].shape[1], scores.shape[1])
        signs = (np.where(_is_positive(labels), 1, -1) * valid).astype(np.int8)
        return {
            "scores": _appended(state["scores"], scores.copy()),
            "signs": _appended(state["signs"], signs),
        }

    def result(self, state: Totals) -> Metrics:
        areas = np.zeros(0)
        if state["scores"]:
            columns = zip(np.concatenate(state["scores"]).T, np.concatenate(state["signs"]).T, strict=True)
            areas = np.array([_area_under_curve(x[signs > 0], x[signs < 0]) for x, signs in columns])
        undefined = any(
            np.isnan(x[signs != 0]).any() for x, signs in zip(state["scores"], state["signs"], strict=True)
        )
        return {"roc_auc": math.nan if undefined else _mean_of_defined(areas), "roc_auc_by_class": areas}


@register("confser.RegressionErrors")
class RegressionErrors(Evaluator):
    """The mean squared error, its root, the mean absolute error and R².

    "mse", "rmse", "mae" and "r2" are means over the columns, and each is also an array with "_by_column"
    after its name. A column of constant labels has an R² of 1 if it is predicted exactly, and otherwise 0.

    Args:
        output: Which of the model's outputs to judge, by position.

    Examples:
        >>> evaluator = cs.RegressionErrors()
        >>> totals = evaluator.update(evaluator.start(), [0.0, 6.0], [0.0, 4.0])
        >>> metrics = evaluator.result(totals)
        >>> metrics["mse"], metrics["mae"], metrics["r2"]
        (2.0, 1.0, 0.5)
    """

    def start(self) -> Totals:
        return {name: np.zeros(0) for name in ("count", "mean", "deviations", "squared", "absolute")}

    def add(self, state: Totals, scores: Array, labels: Array, valid: Array) -> Totals:
        labels = labels.astype(np.float64, order="C")
        errors = np.ascontiguousarray(np.where(valid, scores - labels, 0.0))
        moments = Moments.of(labels, valid)
        squared, absolute = np.square(errors).sum(axis=0), np.abs(errors).sum(axis=0)
        if state["count"].size:
            self._require_columns(state["count"].size, scores.shape[1])
            moments = Moments(state["count"], state["mean"], state["deviations"]).merge(moments)
            squared, absolute = state["squared"] + squared, state["absolute"] + absolute
        return vars(moments) | {"squared": squared, "absolute": absolute}

    def result(self, state: Totals) -> Metrics:
        count, squared, deviations = state["count"], state["squared"], state["deviations"]
        mse = _ratio(squared, count, math.nan)
        unexplained = np.where(deviations == 0, np.sign(mse), _ratio(squared, deviations, math.nan))
        mae = _ratio(state["absolute"], count, math.nan)
        metrics: Metrics = {}
        for name, by_column in {"mse": mse, "rmse": np.sqrt(mse), "mae": mae, "r2": 1 - unexplained}.items():
            metrics[name] = float(by_column[count > 0].mean()) if count.any() else math.nan
            metrics[f"{name}_by_column"] = by_column
        return metrics
