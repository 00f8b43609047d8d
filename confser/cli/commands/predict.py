"""`confser predict`."""

import io
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from click import BadParameter

from confser.checkpoint import replacing
from confser.cli.inputs import dl4j_files, sources
from confser.cli.inputs.csv_data import saved_labels
from confser.cli.inputs.csv_files import is_csv, write_rows
from confser.cli.inputs.data import DataOptions
from confser.cli.output.messages import harmless
from confser.cli.output.printing import print_json, say, show_shape
from confser.errors import DataError
from confser.preprocessors.workspace import Array
from confser.training import Trainer


def predict(
    model: Path, data: Path, out: Path | None, options: DataOptions, force: bool, as_json: bool
) -> None:
    if out is not None:
        if out.suffix.lower() not in (".csv", ".npy", ".npz"):
            raise BadParameter("it must end in .csv, .npy or .npz", param_hint="--out")
        sources.require_free(out, force)
    dl4j_files.require_weights(model)
    run = sources.load_run(model, {})
    names = run.network.output_names
    if len(names) > 1 and not (out.suffix.lower() == ".npz" if out else as_json):
        raise DataError(f"the model has {len(names)} outputs, so it needs --out FILE.npz, or --json alone")
    with options.reader(run, data) as files:
        predicted = run.predict(**files.for_prediction(data))
    outputs = dict(zip(names, predicted if len(names) > 1 else [predicted], strict=True))

    if out is None and as_json:
        chosen = saved_labels(run).chosen(run, predicted)
        print_json({"outputs": outputs} | ({} if chosen is None else {"labels": chosen}))
    elif out is None and is_csv(data):
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        write_rows(sys.stdout, _table(run, predicted, harmless))
    elif out is None:
        digits = 17 if predicted.dtype == np.float64 else 9  # Enough to read the same bits back.
        np.savetxt(sys.stdout, predicted.reshape(len(predicted), -1), fmt=f"%.{digits}g")
    else:
        with replacing(out) as file:
            if is_csv(out):
                text = io.TextIOWrapper(file, "utf-8", newline="")
                write_rows(text, _table(run, predicted, str))
                text.detach()
            elif out.suffix.lower() == ".npy":
                np.save(file, predicted)
            else:
                np.savez(file, **{f"y_{name}" if len(names) > 1 else "y": y for name, y in outputs.items()})
        shapes = {name: array.shape for name, array in outputs.items()}
        if as_json:
            print_json({"path": out, "shapes": shapes})
        else:
            say(f"wrote {out}: {', '.join(map(show_shape, shapes.values()))}")


def _table(run: Trainer, predicted: Array, shown: Callable[[str], str]) -> Iterator[list[str | float]]:
    """A header, then each example's class, if the run has classes, and its outputs."""
    labels, outputs = saved_labels(run), predicted.reshape(len(predicted), -1)
    chosen = labels.chosen(run, predicted)
    yield [shown(name) for name in labels.header(outputs.shape[1])]
    for index, row in enumerate(outputs):
        yield list(row) if chosen is None else [shown(chosen[index]), *row]
