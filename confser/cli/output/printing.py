"""What goes to standard output: lines, tables and JSON."""

import json
import math
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from confser.cli.output.messages import harmless

_MOST_ROWS = 40
_UNLIMITED_WIDTH = 1_000_000


def say(line: str = "") -> None:
    print(harmless(line))


def print_json(report: Any) -> None:
    print(json.dumps(_plain(report), indent=2, allow_nan=False))


def _plain(value: Any) -> Any:
    """Numbers that JSON lacks become the text "nan", "inf" or "-inf"."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if value is None or isinstance(value, str | int) else str(value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def show_shape(shape: Sequence[int | None] | None) -> str:
    if shape is None:
        return "?"
    return " x ".join("any" if size is None else str(size) for size in shape) or "scalar"


def show_metrics(metrics: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items() if isinstance(value, Real))


class Tables:
    """Prints tables that wrap to fit a terminal, and in a pipe have one line for each row."""

    def __init__(self, everything: bool) -> None:
        from rich.console import Console  # Slow to import, and reports in JSON do without.

        terminal = sys.stdout.isatty()
        self._console = Console(
            width=None if terminal else _UNLIMITED_WIDTH,
            color_system="auto" if terminal and not os.environ.get("NO_COLOR") else None,
            markup=False,
            emoji=False,
            highlight=False,
        )
        self._most_rows = None if everything else _MOST_ROWS
        self._started = False

    def show(self, title: str, rows: Iterable[Sequence[Any]], header: Sequence[str] = ()) -> None:
        """Print nothing if there are no rows. Columns of integers are set to the right."""
        from rich.table import Table

        rows = list(rows)
        if not rows:
            return
        shown = rows[: self._most_rows]
        table = Table(box=None, show_header=bool(header), header_style="dim", padding=(0, 0, 0, 2))
        for index, column in enumerate(zip(*shown, strict=True)):
            numeric = all(type(cell) is int for cell in column)
            table.add_column(
                header[index] if header else "", justify="right" if numeric else "left", overflow="fold"
            )
        for row in shown:
            table.add_row(*(f"{cell:,}" if type(cell) is int else harmless(str(cell)) for cell in row))
        with self._console.capture() as captured:
            if self._started:
                self._console.print()
            self._console.print(harmless(title), style="bold")
            self._console.print(table)
        self._started = True
        print("\n".join(line.rstrip() for line in captured.get().splitlines()))
        if len(rows) > len(shown):
            say(f"  and {len(rows) - len(shown):,} more; --all shows them")
