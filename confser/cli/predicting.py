"""`confser predict`."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from typer import BadParameter

from confser.cli import importing, sources
from confser.cli.data import DataFiles
from confser.cli.output import print_json, say, show_shape
from confser.errors import DataError


def predict(
    model: Path,
    data: Path,
    out: Path | None,
    roles: Mapping[str, str],
    ignored: Sequence[str],
    force: bool,
    as_json: bool,
) -> None:
    if out is not None:
        if out.suffix.lower() not in (".npy", ".npz"):
            raise BadParameter("it must end in .npy or .npz", param_hint="--out")
        sources.require_free(out, force)
    importing.require_weights(model)
    run = sources.load_run(model, {})
    names = run.network.output_names
    if len(names) > 1 and not (out.suffix.lower() == ".npz" if out else as_json):
        raise DataError(f"the model has {len(names)} outputs, so it needs --out FILE.npz, or --json alone")
    with DataFiles(run.network, roles, ignored) as files:
        predicted = run.predict(**files.for_prediction(data))
    outputs = dict(zip(names, predicted if len(names) > 1 else [predicted], strict=True))

    if out is None and as_json:
        print_json({"outputs": outputs})
    elif out is None:
        digits = 17 if predicted.dtype == np.float64 else 9  # Enough to read the same bits back.
        np.savetxt(sys.stdout, predicted.reshape(len(predicted), -1), fmt=f"%.{digits}g")
    else:
        with sources.writing(out) as file:
            if out.suffix.lower() == ".npy":
                np.save(file, predicted)
            else:
                np.savez(file, **{f"y_{name}" if len(names) > 1 else "y": y for name, y in outputs.items()})
        shapes = {name: array.shape for name, array in outputs.items()}
        if as_json:
            print_json({"path": out, "shapes": shapes})
        else:
            say(f"wrote {out}: {', '.join(map(show_shape, shapes.values()))}")
