"""What a run's outputs stand for in a table."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from confser.nn import Hinge, Loss
from confser.preprocessors.workspace import Array
from confser.training import Trainer

_QUOTED = r'"(?:[^"\\]|\\.)*"'
_CLASS_NAME = re.compile(rf"(.*?)=({_QUOTED})(?:, not ({_QUOTED}))?", re.DOTALL)


def loss_of(run: Trainer) -> Loss:
    return run.config.loss if isinstance(run.config.loss, Loss) else run.config.loss[0]


class Labels(NamedTuple):
    """Columns of numbers, or one column and its classes.

    A run keeps the names of the columns that it learns, so those of classes say all that there is to know:
    `kind="cat"` for each output, or `kind="dog", not "cat"` for a single one.
    """

    columns: Sequence[str]
    classes: Sequence[str] = ()

    @classmethod
    def from_names(cls, names: Sequence[str]) -> "Labels":
        matches = [match for name in names if (match := _CLASS_NAME.fullmatch(name))]
        if not names or len(matches) < len(names):
            return cls(names)
        return cls(
            [matches[0][1]], [json.loads(text) for each in matches for text in each.group(3, 2) if text]
        )

    def names(self, outputs: int) -> list[str]:
        quoted = [json.dumps(name, ensure_ascii=False) for name in self.classes]
        if quoted and outputs == 1:
            quoted = [", not ".join(reversed(quoted))]
        return [f"{self.columns[0]}={name}" for name in quoted] or list(self.columns)

    def header(self, outputs: int) -> list[str]:
        """For a table of predictions."""
        if classes := self._classes(outputs):
            return [*self.columns, *(f"{self.columns[0]}={name}" for name in classes[-outputs:])]
        if len(self.columns) == outputs:
            return list(self.columns)
        return ["y"] if outputs == 1 else [f"y{index}" for index in range(outputs)]

    def chosen(self, run: Trainer, predicted: Array | list[Array]) -> list[str] | None:
        """Each example's class, if the run has classes."""
        if isinstance(predicted, list) or predicted.ndim != 2:
            return None
        if not (classes := self._classes(predicted.shape[1])):
            return None
        if predicted.shape[1] > 1:
            return [classes[index] for index in predicted.argmax(axis=1)]
        loss = loss_of(run)
        scores = loss.scores(predicted) if loss.activation is None else predicted
        positive = scores[:, 0] > (0 if isinstance(loss, Hinge) else 0.5)
        return [classes[index] for index in positive.astype(np.intp)]

    def _classes(self, outputs: int) -> Sequence[str]:
        """One column of numbers for several outputs holds their indices."""
        return self.classes or [str(index) for index in range(outputs) if len(self.columns) == 1 < outputs]
