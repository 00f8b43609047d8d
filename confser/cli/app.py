"""The subcommands and their options."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
from click import argument, option

from confser.cli.inputs.classes import class_named, imported
from confser.remote import as_path

USUAL_EPOCHS = 10

_Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def _import_modules(context: click.Context, parameter: click.Parameter, modules: Sequence[str]) -> None:
    for module in modules:
        imported(module, "--import")


def _flag(*names: str, help: str) -> _Decorator:
    return option(*names, is_flag=True, help=help)


def _path(name: str, metavar: str, **more: Any) -> _Decorator:
    return argument(name, type=as_path, metavar=metavar, **more)


_imports = option(
    "--import",
    metavar="MODULE",
    multiple=True,
    expose_value=False,
    callback=_import_modules,
    help="A module or .py file of classes.",
)
_class_name = option(
    "--class", "cls", metavar="NAME", help='The class of a config with no "@class": a tag, or MODULE:CLASS.'
)
_json = _flag("--json", "as_json", help="Report as JSON.")
_everything = _flag("--all", "everything", help="Cut no table short, and hide no row.")
_force = _flag("--force", "-f", help="Overwrite the output.")
_arrays = option(
    "--array", "arrays", metavar="ROLE=NAME", multiple=True, help="Which array plays a role, as in x=x_train."
)
_ignored = option(
    "--ignore", "ignored", metavar="NAME", multiple=True, help="An array or a column to leave unused."
)
_decimal_comma = _flag("--decimal-comma", help="The CSV file has 1,5 for 1.5.")
_dl4j = option(
    "--dl4j", metavar="NAME=VALUE", multiple=True, help="What a DL4J zip leaves open, as in batch_size=32."
)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="confser", message="confser %(version)s", help="Show the version.")
def app() -> None:
    """Train, look inside, compare and migrate runs.

    Commands take JSON, YAML, TOML or msgpack configs, checkpoints, folders of checkpoints and DL4J zips.
    The exit status is 0 for success, 1 for a bad file, a difference or a refused overwrite, and 2 for bad
    usage.
    """


@app.command()
@_path("start", "CONFIG")
@_path("data", "DATA")
@option("--out", "-o", type=as_path, required=True, metavar="DIR", help="The folder for checkpoints.")
@option(
    "--epochs",
    type=click.IntRange(0),
    metavar="N",
    help=f"Epochs in all; {USUAL_EPOCHS} unless --until-step is given.",
)
@option("--until-step", type=click.IntRange(0), metavar="N", help="Steps in all.")
@option("--set", "overrides", metavar="PATH=VALUE", multiple=True, help="As in updater.learning_rate=3e-4.")
@option("--validation", type=as_path, metavar="FILE", help="Data to evaluate after each epoch.")
@option("--label", "labels", metavar="COLUMN", multiple=True, help="A column of the CSV file to learn.")
@_arrays
@_ignored
@_decimal_comma
@_flag("--reconfigure", help="Resume although the training settings have changed.")
@_flag("--new-data", help="Resume although the data has changed.")
@_dl4j
@_imports
@_json
def train(
    start: Path,
    data: Path,
    out: Path,
    epochs: int | None,
    until_step: int | None,
    overrides: Sequence[str],
    validation: Path | None,
    labels: Sequence[str],
    arrays: Sequence[str],
    ignored: Sequence[str],
    decimal_comma: bool,
    reconfigure: bool,
    new_data: bool,
    dl4j: Sequence[str],
    as_json: bool,
) -> None:
    """Train a model, or resume its run.

    CONFIG is a TrainerConfig, or a run to go on from. DATA is a CSV, npz or HDF5 file with x and y.
    """
    from confser.cli.commands import train
    from confser.cli.inputs.data import DataOptions

    settings = _pairs(overrides, "--set")
    options = DataOptions(dict(_pairs(arrays, "--array")), list(ignored), list(labels), decimal_comma)
    with train.speaking_once():
        run = train.open_run(start, out, settings, reconfigure, dict(_pairs(dl4j, "--dl4j")))
        epochs = USUAL_EPOCHS if epochs is None and until_step is None else epochs
        with options.reader(run, data, validation) as files:
            examples = files.for_training(data, validation)
            train.train(
                run, out, as_json, **examples, epochs=epochs, until_step=until_step, new_data=new_data
            )


@app.command()
@_path("path", "PATH")
@option("--plot", type=as_path, metavar="FILE", help="Draw the history to a .png, .svg or .pdf.")
@_force
@_everything
@_class_name
@_imports
@_json
def inspect(
    path: Path, plot: Path | None, force: bool, everything: bool, cls: str | None, as_json: bool
) -> None:
    """Show layers, settings, state and versions."""
    from confser.cli.commands import inspect

    inspect.inspect(path, _class(cls), plot, force, everything, as_json)


@app.command()
@_path("paths", "PATH...", nargs=-1, required=True)
@_class_name
@_imports
@_json
def verify(paths: Sequence[Path], cls: str | None, as_json: bool) -> None:
    """Check every byte, and name what is damaged."""
    from confser.cli.commands import verify

    sys.exit(0 if verify.verify(paths, _class(cls), as_json) else 1)


@app.command()
@_path("a", "A")
@_path("b", "B")
@_everything
@_class_name
@_imports
@_json
def diff(a: Path, b: Path, everything: bool, cls: str | None, as_json: bool) -> None:
    """Show where two configs or runs differ, and by how much."""
    from confser.cli.commands import diff

    sys.exit(0 if diff.diff(a, b, _class(cls), everything, as_json) else 1)


@app.command()
@_path("paths", "PATH...", nargs=-1, required=True)
@_flag("--check", help="Change nothing; fail if a file is out of date.")
@_flag("--dry-run", help="Change nothing; show what would change.")
@_class_name
@_imports
@_json
def migrate(paths: Sequence[Path], check: bool, dry_run: bool, cls: str | None, as_json: bool) -> None:
    """Bring files or folders up to the current versions.

    Each original is kept beside its file, as NAME.bak.
    """
    from confser.cli.commands import migrate

    sys.exit(0 if migrate.migrate(paths, _class(cls), check, dry_run, as_json) else 1)


@app.command()
@_path("source", "IN")
@_path("target", "OUT")
@option("--part", metavar="PATH", help="The weights or config to take from a tree, such as ema.")
@_force
@_class_name
@_dl4j
@_imports
@_json
def convert(
    source: Path,
    target: Path,
    part: str | None,
    force: bool,
    cls: str | None,
    dl4j: Sequence[str],
    as_json: bool,
) -> None:
    """Write a config, a checkpoint or weights in another format.

    The extension of OUT says which: .json, .yaml or .msgpack for the config, .h5 for a checkpoint, and .npz
    or .safetensors for the weights. IN may also be a checkpoint of torch.save, Lightning or Transformers.
    """
    from confser.cli.commands import convert

    convert.convert(source, target, _class(cls), part, force, dict(_pairs(dl4j, "--dl4j")), as_json)


@app.command()
@_path("model", "MODEL")
@_path("data", "IN")
@option("--out", "-o", type=as_path, metavar="FILE", help="A .csv, .npy or .npz file; else it prints.")
@_arrays
@_ignored
@_decimal_comma
@_force
@_imports
@_json
def predict(
    model: Path,
    data: Path,
    out: Path | None,
    arrays: Sequence[str],
    ignored: Sequence[str],
    decimal_comma: bool,
    force: bool,
    as_json: bool,
) -> None:
    """Run a model on raw features.

    MODEL is a checkpoint, a folder or a DL4J zip. IN is a CSV or npy file, or an npz or HDF5 file with x.
    """
    from confser.cli.commands import predict
    from confser.cli.inputs.data import DataOptions

    options = DataOptions(dict(_pairs(arrays, "--array")), list(ignored), [], decimal_comma)
    predict.predict(model, data, out, options, force, as_json)


@app.command()
@argument("name", required=False)
@_flag("--list", "listing", help="List the tags, or those of the family.")
@_imports
@_json
def schema(name: str | None, listing: bool, as_json: bool) -> None:
    """Print a JSON Schema, or the registered tags.

    NAME is a tag, a family, MODULE:CLASS or a config; by default TrainerConfig.
    """
    from confser.cli.commands import schema

    if listing:
        schema.list_tags(name, as_json)
    else:
        schema.print_schema(name or "TrainerConfig")


def _class(name: str | None) -> type | None:
    return None if name is None else class_named(name, "--class")


def _pairs(given: Sequence[str], option: str) -> list[tuple[str, str]]:
    pairs = []
    for text in given:
        key, equals, value = text.partition("=")
        if not (key.strip() and equals):
            raise click.BadParameter(f"{text!r} is not of the form NAME=VALUE", param_hint=option)
        pairs.append((key.strip(), value.strip()))
    return pairs
