"""Reads and writes CSV files."""

import csv
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from confser.errors import DataError
from confser.serial.problems import show

_SUFFIXES = (".csv", ".tsv", ".txt")
_SEPARATORS = "\t;,|"
_CELLS_AT_ONCE = 1 << 12
_TRUTHS = {"true": 1.0, "false": 0.0}
_SWAPPED_MARKS = str.maketrans(",.", ".,")
_EXCEL_HINT = re.compile(r"sep=.")
# A spreadsheet that expects another separator starts a cell after it.
_FORMULA_START = re.compile(
    r"(?:^|(?<=[;\t\r\n]))(?![+-]?[\d.]+(?:e[+-]?\d+)?\Z)(?=[ \"]*[=+\-@])|^(?=[\t\r])"
)


def is_csv(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def cleaned(text: str) -> str:
    """Without spaces around it, and with accents and no-break spaces in one spelling."""
    return unicodedata.normalize("NFC", text.strip().replace("\xa0", " "))


class Cells(NamedTuple):
    """Some columns as numbers and some as text, with the line on which each row starts."""

    numbers: NDArray[np.float64]
    texts: list[list[str]]
    lines: NDArray[np.int64]


class CsvFile:
    """A table whose first row names its columns. Empty rows and empty unnamed columns are left out."""

    def __init__(self, path: Path, decimal_comma: bool) -> None:
        self.path, self._decimal_comma = path, decimal_comma
        with path.open("rb") as file:
            self._encoding = json.detect_encoding(file.read(4))
        self._separator = max(_SEPARATORS, key=self._fit_of)
        self.header_line, header = next(self._rows(self._separator), (0, []))
        if not header:
            raise DataError(f"{path} is empty")
        self._header = [self._text(cell, self.header_line, place + 1) for place, cell in enumerate(header)]
        unnamed = [place for place, name in enumerate(self._header) if not name]
        filled = unnamed and any(row[place].strip() for _, row in self._body() for place in unnamed)
        self.columns = [name for name in self._header if name or filled]

    def read(self, numbers: Sequence[str], texts: Sequence[str] = ()) -> Cells:
        number_places, text_places = ([self._place(name) for name in names] for names in (numbers, texts))
        blocks, lines, body = [], [], self._body()
        words: list[list[str]] = [[] for _ in texts]
        while block := list(islice(body, 1 + _CELLS_AT_ONCE // len(self._header))):
            lines.append(np.array([line for line, _ in block]))
            cells = [row[place] for _, row in block for place in number_places]
            blocks.append(self.numbers(cells, numbers, lines[-1]))
            for column, name, place in zip(words, texts, text_places, strict=True):
                column += [self._text(row[place], line, name) for line, row in block]
        if not blocks:
            raise DataError(f"{self.path} has no rows below the names of its columns")
        return Cells(np.concatenate(blocks), words, np.concatenate(lines))

    def numbers(
        self, cells: Sequence[str], names: Sequence[str], lines: NDArray[np.int64]
    ) -> NDArray[np.float64]:
        """The cells of these columns and lines, given row by row, as a matrix."""
        values = np.fromiter(map(self.number, cells), np.float64, len(cells)).reshape(len(lines), len(names))
        if np.isfinite(values).all():
            return values
        first = int(np.isfinite(values).argmin())
        cell, (row, column) = cells[first].strip(), divmod(first, len(names))
        problem = f"{show(cell)} is not a finite number" if cell else "the cell is empty"
        if math.isfinite(_number(cell if self._decimal_comma else cell.translate(_SWAPPED_MARKS))):
            mark, remedy = ("a point", "leave out") if self._decimal_comma else ("a comma", "add")
            problem += f"; if {mark} marks the decimals, {remedy} --decimal-comma"
        raise self.error(lines[row], names[column], problem)

    def number(self, cell: str) -> float:
        """NaN if the cell holds none."""
        return _number(cell.translate(_SWAPPED_MARKS) if self._decimal_comma else cell)

    def error(self, line: int, column: str | int, problem: str) -> DataError:
        return DataError(f"{self.path}, line {line}, column {show(column)}: {problem}")

    def _place(self, name: str) -> int:
        if self._header.count(cleaned(name)) > 1:
            raise self.error(self.header_line, name, "several columns have this name")
        return self._header.index(cleaned(name))

    def _text(self, cell: str, line: int, column: str | int) -> str:
        if "\ufffd" in cell:
            raise self.error(line, column, f"{show(cell)} is not Unicode; save the file as CSV in UTF-8")
        return cleaned(cell)

    def _fit_of(self, separator: str) -> tuple[bool, bool, int]:
        """Best is one that splits the first two rows alike, is no decimal mark, and finds more columns."""
        widths = [len(row) for _, row in islice(self._rows(separator, strict=False), 2)] or [0]
        fits = 1 < widths[0] == widths[-1]
        is_clear = fits and not (self._decimal_comma and separator == ",")
        return fits, is_clear, widths[0] if widths[0] > 1 else separator == "\t"

    def _body(self) -> Iterator[tuple[int, list[str]]]:
        width = len(self._header)
        needed = max((place + 1 for place, name in enumerate(self._header) if name), default=0)
        for line, row in islice(self._rows(self._separator), 1, None):
            if len(row) != width:
                if len(row) < needed or "".join(row[width:]).strip():
                    raise DataError(
                        f"{self.path}, line {line}: {show(self._separator.join(row))} has {len(row)} cells, "
                        f"but line {self.header_line}, which must name the columns, has {width}"
                    )
                row += [""] * (width - len(row))
            yield line, row

    def _rows(self, separator: str, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
        with self.path.open(encoding=self._encoding, errors="replace", newline="") as file:
            first = file.readline()
            text = chain(["" if _EXCEL_HINT.fullmatch(first.rstrip("\r\n")) else first], file)
            reader, line = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=strict), 1
            try:
                for row in reader:
                    if any(map(str.strip, row)):
                        yield line, row
                    line = reader.line_num + 1
            except csv.Error as error:
                if strict:
                    raise DataError(
                        f"{self.path}, line {line}: {error}; is a quotation mark out of place?"
                    ) from error


def _number(cell: str) -> float:
    try:
        # Python would read a code such as 2024_01 as one number.
        return math.nan if "_" in cell else float(cell.replace("−", "-"))
    except ValueError:
        return _TRUTHS.get(cell.strip().lower(), math.nan)


def write_rows(file: IO[str], rows: Iterable[Iterable[str | float]]) -> None:
    """Text that a spreadsheet would take for a formula gets an apostrophe in front."""
    csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerows(
        [_FORMULA_START.sub("'", cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
