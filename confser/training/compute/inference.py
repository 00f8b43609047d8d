"""Predicts and evaluates, in batches."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from confser.checkpoint import State
from confser.nn.graph.network import Trace
from confser.preprocessors import Workspace
from confser.preprocessors.workspace import Array
from confser.signals import Uninterrupted
from confser.training.compute.learner import Learner
from confser.training.compute.machine import BlasThreads
from confser.training.compute.parts import Result, joined, score
from confser.training.data.batch import Batch
from confser.training.data.datasets import Dataset
from confser.training.evaluation.evaluators import Evaluator
from confser.training.evaluation.metrics import check_outputs, metrics_of, start_totals
from confser.training.listeners.base import Notifier

# A small model takes batches of about this many values in all its layers, if that is more than it trains on.
_VALUES_AT_ONCE = 1 << 19


class Inference:
    """Changes nothing in the run, so several threads may predict at once."""

    def __init__(self, learner: Learner) -> None:
        self._learner, self._network, self._normalizing = learner, learner.network, learner.normalizing

    @cached_property
    def _batch_size(self) -> int:
        kinds = [*self._network.input_types, *(node.output_type for node in self._network.nodes)]
        values = sum(math.prod(size or _VALUES_AT_ONCE for size in kind.shape) for kind in kinds)
        return max(self._learner.config.batch_size, _VALUES_AT_ONCE // values)

    def predict(self, data: Dataset, notifier: Notifier) -> list[Array]:
        network = self._network
        pieces: list[list[Array]] = [[] for _ in network.output_names]
        rows = []
        notifier.event.total = math.ceil(data.size / self._batch_size)
        with notifier:
            for raw, _, trace in self._forward(data, notifier):
                rows.append(raw.rows)
                for index, loss in enumerate(self._learner.losses):
                    prediction = loss.predict(trace.outputs[index], network.output_types[index].feature_axis)
                    pieces[index].append(self._normalizing.revert(network, index, prediction).copy())
        return [arrays[0] if len(rows) == 1 else joined(arrays, rows) for arrays in pieces]

    def evaluate(self, data: Dataset, evaluators: Sequence[Evaluator], notifier: Notifier) -> dict[str, Any]:
        check_outputs(evaluators, self._network)
        totals = start_totals(evaluators)
        notifier.event.total = math.ceil(data.size / self._batch_size)
        with notifier:
            for raw, batch, trace in self._forward(data, notifier):
                notifier.event.loss = self._add_batch(totals, evaluators, raw, batch, trace) / raw.rows
            metrics = metrics_of(totals, evaluators, self._network)
            notifier.epoch(metrics)
        return metrics

    def check_first_example(self, data: Dataset) -> None:
        """Raise whatever the model, the losses and the evaluators have against the first example."""
        network, evaluators, raw = self._network, self._learner.config.evaluators, data.take(slice(0, 1))
        batch = self._normalizing.apply(network, raw)
        with np.errstate(all="ignore"):
            trace = network.forward(self._learner.optimizer.params, batch.features, batch.features_mask)
            self._add_batch(start_totals(evaluators), evaluators, raw, batch, trace)

    def add(self, totals: State, evaluators: Sequence[Evaluator], raw: Batch, result: Result) -> None:
        """Add a batch's result to the totals. Evaluators see the labels' own units."""
        states = []
        for evaluator, state in zip(evaluators, totals["evaluators"], strict=True):
            index = evaluator.output
            axis = self._network.output_types[index].feature_axis
            scores = self._learner.losses[index].scores(result.outputs[index], axis)
            scores = self._normalizing.revert(self._network, index, scores)
            states.append(evaluator.update(state, scores, raw.labels[index], result.masks[index], axis))
        totals.update(loss=totals["loss"] + result.loss, rows=totals["rows"] + result.rows, evaluators=states)

    def _add_batch(
        self, totals: State, evaluators: Sequence[Evaluator], raw: Batch, batch: Batch, trace: Trace
    ) -> float:
        loss, _, masks = score(self._network, self._learner.losses, trace, batch, 1.0)
        self.add(totals, evaluators, raw, Result(raw.rows, loss, trace.outputs, masks, {}, {}, {}))
        return loss

    def _forward(self, data: Dataset, notifier: Notifier) -> Iterator[tuple[Batch, Batch, Trace]]:
        learner, params = self._learner, self._learner.optimizer.params
        try:
            workspace = learner.idle_workspaces.pop()
        except IndexError:
            workspace = Workspace()
        for raw in data.batches(self._batch_size):
            batch = self._normalizing.apply(self._network, raw)
            with Uninterrupted(), BlasThreads(learner.blas_threads):
                trace = self._network.forward(
                    params, batch.features, batch.features_mask, workspace=workspace
                )
            yield raw, batch, trace
            notifier.event.done += 1
            notifier.batch()
        learner.idle_workspaces.append(workspace)
