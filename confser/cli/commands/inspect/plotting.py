"""Draws a run's loss, metrics and learning rate."""

import io
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from click import BadParameter

from confser.checkpoint import CheckpointIndex, replacing
from confser.cli.inputs import sources
from confser.cli.output.messages import harmless, tell
from confser.errors import ConfserError, needing_extra

# By title and then by label, the steps and values of each curve.
Panels = dict[str, dict[str, tuple[Sequence[int], Sequence[float]]]]

_STYLES: dict[str, dict[str, Any]] = {
    "batch, with penalties": {"color": "0.75", "linewidth": 0.8},
    "training": {"color": "C0"},
    "validation": {"color": "C1"},
}
_MOST_PANELS = 24
_MOST_MARKERS = 50
_LOGARITHMIC_FROM_RATIO = 100


def check_target(target: Path, force: bool) -> None:
    if target.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise BadParameter("it must end in .png, .svg or .pdf", param_hint="--plot")
    with needing_extra("plot", "--plot"):
        import_module("matplotlib")
    sources.require_free(target, force)


def curves(index: CheckpointIndex | None, checkpoints: Sequence[Mapping[str, Any]]) -> Panels:
    """From a trainer's `History`, or else from the metrics of a folder's checkpoints."""
    panels: Panels = {}
    history = sources.history_in(index) if index else None
    if history and history["steps"]["step"]:
        steps, epochs = history["steps"], history["epochs"]
        panels["loss"] = {"batch, with penalties": (steps["step"], steps["loss"])}
        for name in sorted(epochs.keys() - {"epoch", "step"}):
            _add(panels, name, epochs["step"], epochs[name])
        panels["learning rate"] = {"training": (steps["step"], steps["learning_rate"])}
    else:
        for name in dict.fromkeys(name for each in checkpoints for name in each["metrics"]):
            having = [each for each in checkpoints if name in each["metrics"]]
            _add(panels, name, [each["step"] for each in having], [each["metrics"][name] for each in having])
    return panels


def _add(panels: Panels, name: str, steps: Sequence[int], values: Sequence[float]) -> None:
    title = name.removeprefix("validation_")
    panels.setdefault(title, {})["training" if title == name else "validation"] = steps, values


def draw(
    target: Path, source: Path, index: CheckpointIndex | None, checkpoints: Sequence[Mapping[str, Any]]
) -> None:
    if not (panels := curves(index, checkpoints)):
        raise ConfserError(f"{source} has nothing to plot: no steps in a History, and no saved metrics")
    if len(panels) > _MOST_PANELS:
        tell(f"warning: drawing the first {_MOST_PANELS} of {len(panels):,} metrics")
        panels = dict(list(panels.items())[:_MOST_PANELS])
    from matplotlib.figure import Figure

    columns = 1 if len(panels) <= 3 else 2
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(3 + 4 * columns, 0.6 + 2.3 * rows), dpi=130, layout="constrained")
    figure.suptitle(harmless(str(source)), parse_math=False)
    first = None
    for number, (title, lines) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, number, sharex=first)
        first = first or axes
        _draw_panel(axes, title, lines)
        if number > len(panels) - columns:
            axes.set_xlabel("step")
    picture = io.BytesIO()
    figure.savefig(picture, format=target.suffix[1:].lower())
    with replacing(target) as file:
        file.write(picture.getvalue())
    tell(f"wrote {target}")


def _draw_panel(axes: Any, title: str, lines: Mapping[str, tuple[Sequence[int], Sequence[float]]]) -> None:
    for label, (steps, values) in lines.items():
        marker = "." if len(steps) <= _MOST_MARKERS else None
        axes.plot(steps, np.array(values, float), label=label, marker=marker, **_STYLES[label])
    drawn = np.concatenate([np.array(values, float) for _, values in lines.values()])
    if title == "loss" and 0 < np.nanmin(drawn) * _LOGARITHMIC_FROM_RATIO < np.nanmax(drawn):
        axes.set_yscale("log")
    axes.set_title(harmless(title), loc="left", parse_math=False)
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    if list(lines) != ["training"]:
        axes.legend(frameon=False)
