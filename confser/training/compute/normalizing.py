"""Applies a run's normalizers, so that its methods take and return raw data."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from confser.errors import ConfigError, listing
from confser.nn.graph.feeding import checked_input
from confser.nn.graph.model import Input
from confser.nn.graph.network import Network
from confser.preprocessors import FeedForward, InputType, Normalizer
from confser.preprocessors.workspace import Array
from confser.serial import replace
from confser.training.compute.plan import one_for_each
from confser.training.config import TrainingConfig
from confser.training.data.batch import Batch
from confser.training.data.datasets import Columns, Dataset, column_key

# Statistics are summed in batches of this size, so that they do not depend on the run's.
_ROWS_AT_ONCE = 256


class Normalizing(NamedTuple):
    """A normalizer, or None, for each input and each output."""

    features: list[Normalizer | None]
    labels: list[Normalizer | None]

    @classmethod
    def of(cls, network: Network, config: TrainingConfig) -> "Normalizing":
        return cls(
            one_for_each(config.normalizer, network.input_names, "normalizer"),
            one_for_each(config.label_normalizer, network.output_names, "label_normalizer"),
        )

    def fitted(self, network: Network, data: Dataset) -> "Normalizing":
        """With those fitted that were not yet, and for which `data` has values."""

        def features(index: int) -> Iterator[tuple[Array, Array | None]]:
            for batch in data.batches(_ROWS_AT_ONCE):
                yield _features(network, batch, index), batch.features_mask[index]

        def labels(index: int) -> Iterator[tuple[Array, Array | None]]:
            for batch in data.batches(_ROWS_AT_ONCE):
                yield _labels(network, batch, index), _labels_mask(network, batch, index)

        def fit(normalizer: Normalizer, batches: Any, kind: InputType, key: str) -> Normalizer:
            fitted = normalizer.fit(batches, kind.feature_axis)
            named = key in data.names and isinstance(kind, FeedForward) and hasattr(fitted, "columns")
            return replace(fitted, columns=data.names[key]) if named else fitted

        fitted = Normalizing(list(self.features), list(self.labels))
        for index, normalizer in enumerate(self.features):
            if normalizer and not normalizer.fitted:
                kind, key = network.input_types[index], column_key("features", index)
                fitted.features[index] = fit(normalizer, features(index), kind, key)
        for index, normalizer in enumerate(self.labels):
            if normalizer and not normalizer.fitted and data.take(slice(0, 1)).labels:
                kind, key = network.output_types[index], column_key("labels", index)
                fitted.labels[index] = fit(normalizer, labels(index), kind, key)
        return fitted

    def columns(self, network: Network, known: Columns) -> dict[str, Sequence[str]]:
        """The run's `known` names of columns, and those that only its normalizers know."""
        names = dict(known)
        for field, normalizers, kinds in zip(
            self._fields, self, (network.input_types, network.output_types), strict=True
        ):
            for index, normalizer in enumerate(normalizers):
                if (
                    normalizer
                    and (own := normalizer.fitted_columns)
                    and isinstance(kinds[index], FeedForward)
                ):
                    theirs = names.setdefault(column_key(field, index), tuple(own))
                    if tuple(theirs) != tuple(own):
                        raise ConfigError(
                            f"the {type(normalizer).__name__} was fitted to the columns {listing(own)}, "
                            f"but the run takes its {field} as {listing(theirs)}, in that order"
                        )
        return names

    def apply(self, network: Network, batch: Batch) -> Batch:
        if not any(self.features) and not any(self.labels):
            return batch
        for normalizer in (*self.features, *(self.labels if batch.labels else ())):
            if normalizer and not normalizer.fitted:
                raise ConfigError(
                    f"the run's {type(normalizer).__name__} is not fitted yet: call the run's `fit` first, "
                    "or put a fitted normalizer in the config"
                )
        features, labels = list(batch.features), list(batch.labels)
        for index, normalizer in enumerate(self.features):
            if normalizer:
                axis, mask = network.input_types[index].feature_axis, batch.features_mask[index]
                features[index] = normalizer.transform(_features(network, batch, index), mask, axis)
        for index, normalizer in enumerate(self.labels if labels else ()):
            if normalizer:
                axis = network.output_types[index].feature_axis
                labels[index] = normalizer.transform(_labels(network, batch, index), axis=axis)
        return batch._replace(features=features, labels=labels)

    def revert(self, network: Network, index: int, prediction: Array) -> Array:
        normalizer = self.labels[index]
        return (
            normalizer.revert(prediction, network.output_types[index].feature_axis)
            if normalizer
            else prediction
        )


def _features(network: Network, batch: Batch, index: int) -> Array:
    input = Input(network.input_names[index], network.input_types[index])
    return _widened(checked_input(input, batch.features[index], any_length=True), network)


def _labels(network: Network, batch: Batch, index: int) -> Array:
    y, kind = batch.labels[index], network.output_types[index]
    # Labels for a single column may come without its axis.
    return _widened(np.expand_dims(y, kind.feature_axis) if y.ndim == len(kind.shape) else y, network)


def _labels_mask(network: Network, batch: Batch, index: int) -> Array | None:
    """The label mask or, for padded sequences of labels, the feature mask that the loss will inherit."""
    mask: Array | None = batch.labels_mask[index]
    labels, axis = _labels(network, batch, index), network.output_types[index].feature_axis
    positions = labels.shape[:axis] + labels.shape[axis + 1 :]
    inherited = [given for given in batch.features_mask if given is not None and given.shape == positions]
    return np.any(inherited, axis=0) if mask is None and inherited else mask


def _widened(array: Array, network: Network) -> Array:
    return array.astype(np.promote_types(array.dtype, network.output_dtype), copy=False)
