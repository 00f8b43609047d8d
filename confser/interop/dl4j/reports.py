"""What an import did, and where the run cannot carry on as it would have in DL4J."""

import warnings
from collections.abc import Sequence

from confser.checkpoint import State
from confser.errors import ConfserWarning, listing
from confser.serial import register
from confser.training import Event, Listener, Trainer, TrainingConfig


@register("confser.ImportReport")
class ImportReport(Listener):
    """What an import did, and where the run differs from DL4J's. Print it to read it.

    It is one of the run's listeners, so it is saved with the run. It warns once when training starts.
    """

    steps: Sequence[str] = ()
    """How the file was brought up to date."""
    caveats: Sequence[str] = ()
    """Where training differs from DL4J's."""
    blockers: Sequence[str] = ()
    """What makes training an error until it is replaced."""
    prediction_caveats: Sequence[str] = ()
    """Where predictions differ too. `load` warns of these."""

    def initial_state(self) -> State:
        """It remembers whether it has warned."""
        return {"warned": False}

    def on_start(self, event: Event, state: State) -> None:
        if self.caveats and not state["warned"]:
            state["warned"] = True
            message = "this run will not train exactly as it would have in DL4J: " + "; ".join(self.caveats)
            warnings.warn(message, ConfserWarning, stacklevel=5)

    def __str__(self) -> str:
        sections = {
            "Steps applied": self.steps,
            "Predictions differ from DL4J's": self.prediction_caveats,
            "Training differs from DL4J's": self.caveats,
            "Training is blocked": self.blockers,
        }
        lines = []
        for title, items in sections.items():
            if items:
                lines += [f"{title}:", *(f"  - {item}" for item in items)]
        return "\n".join(lines) or "Nothing had to be changed."


def report(run: Trainer | TrainingConfig) -> ImportReport | None:
    """Find the report of the import that a run stems from, also after it was saved and loaded.

    Args:
        run: A trainer, or its config.

    Returns:
        The report, or None if the run was not imported.

    Examples:
        >>> import json
        >>> from confser.interop import dl4j
        >>> layer = {"nin": 4, "nout": 2, "activationFn": {"TanH": {}}, "lossFn": {"MSE": {}}}
        >>> with open("configuration.json", "w") as file:  # As DL4J's toJson writes it, but shorter.
        ...     json.dump({"confs": [{"layer": {"output": layer}}]}, file)
        >>> dl4j.report(dl4j.load("configuration.json")).prediction_caveats
        ()
    """
    config = run.config if isinstance(run, Trainer) else run
    return next((listener for listener in config.listeners if isinstance(listener, ImportReport)), None)


class Findings:
    """Texts for a report. One that holds for several layers appears once, with their names."""

    def __init__(self) -> None:
        self._layers: dict[str, dict[str, None]] = {}

    def add(self, text: str, layer: str | None = None) -> None:
        layers = self._layers.setdefault(text, {})
        if layer is not None:
            layers[layer] = None

    def lines(self) -> list[str]:
        texts = [
            f"{text} (in {listing(names, 4)})" if names else text for text, names in self._layers.items()
        ]
        # Names from the file must not steer a terminal.
        return [text if text.isprintable() else repr(text) for text in texts]
