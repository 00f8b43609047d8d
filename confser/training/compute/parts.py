"""The gradient of one batch, computed in as many parts as there are devices and summed in their order."""

from collections.abc import Iterable, Sequence
from concurrent.futures import BrokenExecutor, Executor, wait
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from confser.checkpoint import FlatViews
from confser.errors import DataError
from confser.nn.core.call import Sample
from confser.nn.functions.losses import Loss
from confser.nn.graph.network import Network, Trace
from confser.optim import Optimizer
from confser.preprocessors import Workspace
from confser.preprocessors.workspace import Array
from confser.threads import shared_pool
from confser.training.compute.machine import BlasThreads
from confser.training.data.batch import Batch
from confser.training.data.randomness import generator

Carry = dict[str, dict[str, Array]]


class Work(NamedTuple):
    """What all parts of a batch have in common. It can be pickled, for an executor with processes."""

    network: Network
    losses: Sequence[Loss]
    params: FlatViews
    scale: float
    seed: int
    place: tuple[int, int]  # the step, and how many of its batches came before
    blas_threads: int


class Result(NamedTuple):
    """Of a batch or a part. `outputs` last until the next batch."""

    rows: int
    loss: float  # summed over the rows
    outputs: list[Array]
    masks: list[Array | None]  # those that the loss used
    statistics: dict[str, Array]
    samples: dict[str, Sample]
    carry: Carry


def score(
    network: Network, losses: Sequence[Loss], trace: Trace, batch: Batch, scale: float
) -> tuple[float, list[Array], list[Array | None]]:
    """The summed loss, its scaled gradients and its masks. An output with no label mask keeps its own."""
    total, gradients, masks = 0.0, [], []
    for index, loss in enumerate(losses):
        mask = trace.masks[index] if batch.labels_mask[index] is None else batch.labels_mask[index]
        axis = network.output_types[index].feature_axis
        try:
            value, gradient = loss.loss_and_gradient(
                trace.outputs[index], batch.labels[index], mask, axis, scale
            )
        except DataError as error:
            raise DataError(f"output {network.output_names[index]!r}: {error}") from None
        total += value
        gradients.append(gradient)
        masks.append(mask)
    return total, gradients, masks


def compute_part(
    work: Work, index: int, batch: Batch, carry: Carry | None, grads: FlatViews, workspace: Workspace
) -> tuple[Result, FlatViews]:
    """Returns `grads` too, which in another process is a copy."""
    network, rng = work.network, partial(generator, work.seed, "layer", *work.place, index)
    # A value that is not finite is reported once, by the step that meets it.
    with BlasThreads(work.blas_threads), np.errstate(all="ignore"):
        trace = network.forward(work.params, batch.features, batch.features_mask, True, rng, carry, workspace)
        loss, gradients, masks = score(network, work.losses, trace, batch, work.scale)
        network.backward(trace, gradients, grads)
    return Result(batch.rows, loss, trace.outputs, masks, trace.statistics, trace.samples, trace.carry), grads


def split(batch: Batch, carry: Carry | None, devices: int) -> list[tuple[Batch, Carry | None]]:
    """Parts of nearly equal size. None is empty, so a short batch has fewer."""
    count = min(devices, batch.rows)
    if any(len(h) != batch.rows for state in (carry or {}).values() for h in state.values()):
        raise DataError("a layer that changes the number of rows cannot carry its state on several devices")
    parts = []
    for start, stop in pairwise(batch.rows * index // count for index in range(count + 1)):
        rows = slice(start, stop)
        own = carry and {layer: {key: h[rows] for key, h in state.items()} for layer, state in carry.items()}
        parts.append((batch.take(rows), own))
    return parts


def merge(network: Network, results: Sequence[Result]) -> Result:
    """The batch's result."""
    first, rows, loss = results[0], sum(result.rows for result in results), 0.0
    for result in results:
        loss += result.loss
    counts = [result.rows for result in results]
    return Result(
        rows,
        loss,
        [joined(arrays, counts) for arrays in zip(*(result.outputs for result in results), strict=True)],
        [
            None if arrays[0] is None else joined(arrays, counts)
            for arrays in zip(*(result.masks for result in results), strict=True)
        ],
        _whole_statistics(network, results),
        {},
        {
            layer: {key: np.concatenate([result.carry[layer][key] for result in results]) for key in state}
            for layer, state in first.carry.items()
        },
    )


def _whole_statistics(network: Network, results: Sequence[Result]) -> dict[str, Array]:
    """The parts' running statistics, weighted by their samples or else rows, plus the layer's own term."""
    whole = {}
    for node in network.nodes if any(result.statistics for result in results) else ():
        samples = [result.samples[node.name] for result in results if node.name in result.samples]
        between = node.layer.between_parts(samples) if samples else {}
        for key, spec in node.parameters.items():
            # A part that is all padding has none.
            if having := [
                result.statistics[spec.name] for result in results if spec.name in result.statistics
            ]:
                sizes = [sample.size for sample in samples] or [
                    result.rows for result in results if spec.name in result.statistics
                ]
                size = sum(sizes)
                mean = np.sum(
                    [values * (own / size) for values, own in zip(having, sizes, strict=True)], axis=0
                )
                whole[spec.name] = mean + between[key] if key in between else mean
    return whole


def joined(arrays: Sequence[Array], rows: Iterable[int]) -> Array:
    """Outputs of several batches as one. Where time is folded into the rows, it stays their outer order."""
    unfolded = [array.reshape(-1, count, *array.shape[1:]) for array, count in zip(arrays, rows, strict=True)]
    return np.concatenate(unfolded, axis=1).reshape(-1, *arrays[0].shape[1:])


def zeros_like(grads: FlatViews) -> FlatViews:
    return FlatViews(grads.table, {dtype: np.zeros_like(buffer) for dtype, buffer in grads.buffers.items()})


class Parts:
    """Runs the parts on an executor, and leaves their sum in the optimizer's gradients."""

    def __init__(self, optimizer: Optimizer, devices: int, executor: Executor | None) -> None:
        self._optimizer, self._devices, self._executor = optimizer, devices, executor
        self._workspaces = [Workspace() for _ in range(devices)]
        self._spare_grads: list[FlatViews] = []

    def compute(self, work: Work, batch: Batch, carry: Carry | None) -> Result:
        total = self._optimizer.grads
        if self._devices == 1:
            return compute_part(work, 0, batch, carry, total, self._workspaces[0])[0]
        parts = split(batch, carry, self._devices)
        while len(self._spare_grads) < len(parts) - 1:
            self._spare_grads.append(zeros_like(total))
        work, executor = work._replace(blas_threads=1), self._executor or shared_pool()
        grads = [total, *self._spare_grads]
        with BlasThreads(1):
            futures = [
                executor.submit(compute_part, work, index, *part, grads[index], self._workspaces[index])
                for index, part in enumerate(parts)
            ]
            # All of them, so that none is still writing if one has failed.
            wait(futures)
        if any(isinstance(future.exception(), KeyboardInterrupt) for future in futures):
            raise BrokenExecutor("a worker of the executor was interrupted")
        results, gradients = zip(*(future.result() for future in futures), strict=True)
        with np.errstate(all="ignore"):
            for dtype, buffer in total.buffers.items():
                if gradients[0] is not total:
                    buffer[...] = gradients[0].buffers[dtype]
                for part in gradients[1:]:
                    buffer += part.buffers[dtype]
        return merge(work.network, results)
