"""The running totals of an epoch or an evaluation."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from confser.checkpoint import State
from confser.errors import ConfigError
from confser.nn.graph.network import Network
from confser.training.evaluation.evaluators import Evaluator


def numbers_in(metrics: Mapping[str, Any]) -> dict[str, float]:
    """The metrics that are single numbers, unlike a confusion matrix."""
    return {name: float(value) for name, value in metrics.items() if isinstance(value, Real)}


def start_totals(evaluators: Sequence[Evaluator]) -> State:
    return {"loss": 0.0, "rows": 0, "evaluators": [evaluator.start() for evaluator in evaluators]}


def metrics_of(totals: State, evaluators: Sequence[Evaluator], network: Network) -> dict[str, Any]:
    """The loss per example, without penalties, and the evaluators' results, under their output's name."""
    metrics: dict[str, Any] = {"loss": totals["loss"] / max(1, totals["rows"])}
    for index, (evaluator, state) in enumerate(zip(evaluators, totals["evaluators"], strict=True)):
        prefix = f"{network.output_names[evaluator.output]}/" if len(network.output_names) > 1 else ""
        for name, value in evaluator.result(state).items():
            # Such as two binary accuracies with different thresholds.
            suffix = f"_{index}" if prefix + name in metrics else ""
            metrics[prefix + name + suffix] = value
    return metrics


def check_outputs(evaluators: Sequence[Evaluator], network: Network) -> None:
    for index, evaluator in enumerate(evaluators):
        if evaluator.output >= len(network.output_names):
            raise ConfigError(
                f"evaluators[{index}].output: {evaluator.output} is not below {len(network.output_names)}, "
                "the number of the model's outputs"
            )
