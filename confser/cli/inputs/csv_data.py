"""Finds a run's features and labels among the columns of a CSV file."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from confser.cli.inputs.csv_files import Cells, CsvFile, cleaned
from confser.cli.inputs.labels import Labels, loss_of
from confser.cli.output.printing import counted, show_shape
from confser.errors import DataError, listing
from confser.nn import BinaryCrossEntropy, Hinge
from confser.preprocessors import InputType
from confser.preprocessors.rows import one_hot
from confser.preprocessors.workspace import Array
from confser.serial.problems import show, suggest
from confser.training import Trainer
from confser.training.data.datasets import column_key


@dataclass
class _Frame:
    """As much of a data frame as a run needs to note the names of its columns."""

    columns: Sequence[str]
    values: Array

    def to_numpy(self) -> Array:
        return self.values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.values, dtype, copy=copy)

    def __len__(self) -> int:
        return len(self.values)


def _saved_names(run: Trainer, field: str) -> Sequence[str]:
    return list(run.column_names.get(column_key(field, 0), ()))


def saved_labels(run: Trainer) -> Labels:
    return Labels.from_names(_saved_names(run, "labels"))


class CsvData:
    """Reads columns by the names that the run has had, or in the file's order if it has had none."""

    def __init__(
        self, run: Trainer, labels: Sequence[str], ignored: Sequence[str], decimal_comma: bool
    ) -> None:
        self._network, self._decimal_comma = run.network, decimal_comma
        self._features, self._labels = _saved_names(run, "features"), saved_labels(run)
        self._binary = isinstance(loss_of(run), BinaryCrossEntropy | Hinge)
        self._ignored = [cleaned(name) for name in ignored]
        asked = list(dict.fromkeys(map(cleaned, labels)))
        if asked and self._labels.columns and set(asked) != set(map(cleaned, self._labels.columns)):
            raise DataError(f"--label: the run learns {listing(self._labels.columns)}, not {listing(asked)}")
        if used := [name for name in self._ignored if name in (*self._features, *asked)]:
            raise DataError(f"--ignore: the run needs {listing(used)}")
        self._label_columns = self._labels.columns or asked

    def for_training(self, path: Path, validation: Path | None) -> dict[str, Any]:
        """The arguments of `fit`."""
        x, y = self._examples(path)
        return {"x": x, "y": y, "validation": None if validation is None else self._examples(validation)}

    def for_prediction(self, path: Path) -> dict[str, Any]:
        """The arguments of `predict`."""
        file = CsvFile(path, self._decimal_comma)
        self._find_features(file, ())
        return {"x": _Frame(self._features, file.read(self._features).numbers)}

    def _examples(self, path: Path) -> tuple[_Frame, _Frame]:
        file, columns = CsvFile(path, self._decimal_comma), self._label_columns
        outputs = _width(self._network.output_types, "output")
        if not columns:
            raise DataError(f"say with --label COLUMN what to learn; {_header_of(file)}")
        _require(file, columns)
        if len(columns) not in (1, outputs):
            raise DataError(f"--label names {len(columns)} columns, but the model gives {outputs} values")
        self._find_features(file, columns)
        known = set(map(cleaned, (*self._features, *columns, *self._ignored)))
        if extra := [name for name in file.columns if name not in known]:
            raise DataError(f"{path}: the run has not had {listing(extra)}; add --ignore for each")
        if len(columns) > 1:
            self._labels = Labels(columns)
            x, y = np.hsplit(file.read([*self._features, *columns]).numbers, [len(self._features)])
        else:
            cells = file.read(self._features, columns)
            x, y = cells.numbers, self._one_label(file, cells, outputs)
        return _Frame(self._features, x), _Frame(self._labels.names(outputs), y)

    def _find_features(self, file: CsvFile, labels: Sequence[str]) -> None:
        width = _width(self._network.input_types, "input")
        if self._features:
            _require(file, self._features)
            return
        _require(file, self._ignored)
        names = [name for name in file.columns if name not in (*labels, *self._ignored)]
        if "" in names:
            raise DataError(f"a column has no name; name it, or add --ignore ''; {_header_of(file)}")
        if all(math.isfinite(file.number(name)) for name in (*names, *labels)):
            raise DataError(f"the first row must name the columns, but holds numbers; {_header_of(file)}")
        if len(names) != width:
            remedy = "; leave out the others with --ignore COLUMN" if len(names) > width else ""
            raise DataError(
                f"the model takes {counted(width, 'feature')}, but {file.path}, line {file.header_line} "
                f"has {len(names)}: {listing(names)}{remedy}"
            )
        self._features = names

    def _one_label(self, file: CsvFile, cells: Cells, outputs: int) -> Array:
        (name,), (texts,) = self._label_columns, cells.texts
        if "" in texts:
            raise file.error(cells.lines[texts.index("")], name, "the cell is empty")
        if not self._labels.columns:
            self._labels = Labels([name], _classes_in(file, name, cells, outputs, self._binary))
        if classes := self._labels.classes:
            places = {_meaning(file, text): place for place, text in enumerate(classes)}
            found = {text: places.get(_meaning(file, text), -1) for text in set(texts)}
            indices = np.array([found[text] for text in texts])
            wrong, wanted = indices < 0, f"one of the run's classes, {listing(classes)}"
        else:
            indices = file.numbers(texts, [name], cells.lines)[:, 0]
            wrong = ~np.isin(indices, range(outputs)) & (outputs > 1)
            wanted = f"a class index from 0 to {outputs - 1}"
        if wrong.any():
            row = wrong.argmax()
            raise file.error(cells.lines[row], name, f"{show(texts[row])} is not {wanted}")
        return one_hot(indices, outputs, np.dtype(np.uint8)) if classes and outputs > 1 else indices[:, None]


def _meaning(file: CsvFile, text: str) -> float | str:
    """So that 1 and 1.0, or true and TRUE, are one class."""
    return number if math.isfinite(number := file.number(text)) else text


def _classes_in(file: CsvFile, name: str, cells: Cells, outputs: int, binary: bool) -> list[str]:
    """There are none if the column holds quantities for one output, or the indices of several."""
    counts = Counter(cells.texts[0])
    spellings = {_meaning(file, text): text for text in reversed(counts)}
    numbers = [meaning for meaning in spellings if isinstance(meaning, float)]
    numeric = len(numbers) == len(spellings)
    two_codes = binary and numeric and len(numbers) == 2 and all(map(float.is_integer, numbers))
    if (numbers and not two_codes) if outputs == 1 else (numeric and np.isin(numbers, range(outputs)).all()):
        return []
    classes = sorted(spellings.values(), key=file.number if numeric else str)
    if len(classes) != max(2, outputs):
        rarest = min(counts, key=counts.__getitem__)
        raise DataError(
            f"{file.path}, column {show(name)}: the model tells {max(2, outputs)} classes apart, but there "
            f"are {len(classes):,}: {listing(map(_short, classes))}; "
            f"the rarest is {show(rarest)}, on line {cells.lines[cells.texts[0].index(rarest)]}"
        )
    return classes


def _width(kinds: Sequence[InputType], what: str) -> int:
    shape = kinds[0].shape
    if len(kinds) > 1 or len(shape) > 1 or shape[0] is None:
        shapes = " and ".join(show_shape(kind.shape) for kind in kinds)
        raise DataError(f"a CSV row is one flat {what}, but the model has {shapes}; use an npz or HDF5 file")
    return shape[0]


def _require(file: CsvFile, names: Sequence[str]) -> None:
    present = set(file.columns)
    if missing := [name for name in names if cleaned(name) not in present]:
        near = suggest(missing[0], [name for name in file.columns if name not in names])
        raise DataError(f"{_header_of(file)}, but not {listing(missing)}{near}")


def _header_of(file: CsvFile) -> str:
    return f"{file.path}, line {file.header_line} names the columns {listing(map(_short, file.columns))}"


def _short(text: str) -> str:
    return text if len(text) <= 60 else f"{text[:60]}..."
