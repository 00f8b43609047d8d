"""The subcommands and their options."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from confser.cli.classes import class_named, imported
from confser.remote import as_path

# Plain help, since the rich kind takes longer to import than all the rest.
app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

USUAL_EPOCHS = 10


def _import_modules(modules: list[str] | None) -> list[str]:
    for module in modules or ():
        imported(module, "--import")
    return modules or []


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version  # Slow to import.

        print("confser", version("confser"))
        raise typer.Exit


Imports = Annotated[
    list[str] | None,
    Option("--import", metavar="MODULE", callback=_import_modules, help="A module or .py file of classes."),
]
Class = Annotated[
    str | None,
    Option("--class", metavar="NAME", help='The class of a config with no "@class": a tag, or MODULE:CLASS.'),
]
Json = Annotated[bool, Option("--json", help="Report as JSON.")]
Everything = Annotated[bool, Option("--all", help="Cut no table short.")]
Force = Annotated[bool, Option("--force", "-f", help="Overwrite the output.")]
Arrays = Annotated[
    list[str] | None,
    Option("--array", metavar="ROLE=NAME", help="Which array plays a role, as in x=x_train."),
]
Ignored = Annotated[
    list[str] | None, Option("--ignore", metavar="NAME", help="An array or a column to leave unused.")
]
DecimalComma = Annotated[bool, Option("--decimal-comma", help="The CSV file has 1,5 for 1.5.")]
Dl4jOptions = Annotated[
    list[str] | None,
    Option("--dl4j", metavar="NAME=VALUE", help="What a DL4J zip leaves open, as in batch_size=32."),
]


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Train, look inside, compare and migrate runs.

    Commands take JSON, YAML, TOML or msgpack configs, checkpoints, folders of checkpoints and DL4J zips.
    The exit status is 0 for success, 1 for a bad file, a difference or a refused overwrite, and 2 for bad
    usage.
    """


@app.command()
def train(
    start: Annotated[
        Path, Argument(parser=as_path, metavar="CONFIG", help="A TrainerConfig, or a run to go on from.")
    ],
    data: Annotated[
        Path,
        Argument(parser=as_path, metavar="DATA", help="A CSV file, or an npz or HDF5 file with x and y."),
    ],
    out: Annotated[
        Path, Option("--out", "-o", parser=as_path, metavar="DIR", help="The folder for checkpoints.")
    ],
    epochs: Annotated[
        int | None,
        Option(min=0, metavar="N", help=f"Epochs in all; {USUAL_EPOCHS} unless --until-step is given."),
    ] = None,
    until_step: Annotated[int | None, Option(min=0, metavar="N", help="Steps in all.")] = None,
    overrides: Annotated[
        list[str] | None, Option("--set", metavar="PATH=VALUE", help="As in updater.learning_rate=3e-4.")
    ] = None,
    validation: Annotated[
        Path | None, Option(parser=as_path, metavar="FILE", help="Data to evaluate after each epoch.")
    ] = None,
    labels: Annotated[
        list[str] | None, Option("--label", metavar="COLUMN", help="A column of the CSV file to learn.")
    ] = None,
    arrays: Arrays = None,
    ignored: Ignored = None,
    decimal_comma: DecimalComma = False,
    reconfigure: Annotated[
        bool, Option("--reconfigure", help="Resume although the training settings have changed.")
    ] = False,
    new_data: Annotated[bool, Option("--new-data", help="Resume although the data has changed.")] = False,
    dl4j: Dl4jOptions = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Train a model, or resume its run."""
    from confser.cli import training
    from confser.cli.data import DataOptions

    settings = _pairs(overrides, "--set")
    options = DataOptions(dict(_pairs(arrays, "--array")), ignored or [], labels or [], decimal_comma)
    with training.speaking_once():
        run = training.open_run(start, out, settings, reconfigure, dict(_pairs(dl4j, "--dl4j")))
        epochs = USUAL_EPOCHS if epochs is None and until_step is None else epochs
        with options.reader(run, data, validation) as files:
            examples = files.for_training(data, validation)
            training.train(
                run, out, as_json, **examples, epochs=epochs, until_step=until_step, new_data=new_data
            )


@app.command()
def inspect(
    path: Annotated[Path, Argument(parser=as_path, metavar="PATH")],
    plot: Annotated[
        Path | None, Option(parser=as_path, metavar="FILE", help="Draw the history to a .png, .svg or .pdf.")
    ] = None,
    force: Force = False,
    everything: Everything = False,
    cls: Class = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Show layers, settings, state and versions."""
    from confser.cli import inspecting

    inspecting.inspect(path, _class(cls), plot, force, everything, as_json)


@app.command()
def verify(
    paths: Annotated[list[Path], Argument(parser=as_path, metavar="PATH...")],
    cls: Class = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Check every byte, and name what is damaged."""
    from confser.cli import verifying

    raise typer.Exit(0 if verifying.verify(paths, _class(cls), as_json) else 1)


@app.command()
def diff(
    a: Annotated[Path, Argument(parser=as_path, metavar="A")],
    b: Annotated[Path, Argument(parser=as_path, metavar="B")],
    everything: Everything = False,
    cls: Class = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Show where two configs or runs differ, and by how much."""
    from confser.cli import comparing

    raise typer.Exit(0 if comparing.diff(a, b, _class(cls), everything, as_json) else 1)


@app.command()
def migrate(
    paths: Annotated[list[Path], Argument(parser=as_path, metavar="PATH...")],
    check: Annotated[bool, Option("--check", help="Change nothing; fail if a file is out of date.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Change nothing; show what would change.")] = False,
    cls: Class = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Bring files or folders up to the current versions.

    Each original is kept beside its file, as NAME.bak.
    """
    from confser.cli import migrating

    raise typer.Exit(0 if migrating.migrate(paths, _class(cls), check, dry_run, as_json) else 1)


@app.command()
def convert(
    source: Annotated[Path, Argument(parser=as_path, metavar="IN")],
    target: Annotated[Path, Argument(parser=as_path, metavar="OUT")],
    part: Annotated[
        str | None, Option(metavar="PATH", help="The weights or config to take from a tree, such as ema.")
    ] = None,
    force: Force = False,
    cls: Class = None,
    dl4j: Dl4jOptions = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Write a config, a checkpoint or weights in another format.

    The extension of OUT says which: .json, .yaml or .msgpack for the config, .h5 for a checkpoint, and .npz
    or .safetensors for the weights.
    """
    from confser.cli import converting

    converting.convert(source, target, _class(cls), part, force, dict(_pairs(dl4j, "--dl4j")), as_json)


@app.command()
def predict(
    model: Annotated[
        Path, Argument(parser=as_path, metavar="MODEL", help="A checkpoint, a folder or a DL4J zip.")
    ],
    data: Annotated[
        Path, Argument(parser=as_path, metavar="IN", help="A CSV or npy file, or an npz or HDF5 file with x.")
    ],
    out: Annotated[
        Path | None,
        Option(
            "--out", "-o", parser=as_path, metavar="FILE", help="A .csv, .npy or .npz file; else it prints."
        ),
    ] = None,
    arrays: Arrays = None,
    ignored: Ignored = None,
    decimal_comma: DecimalComma = False,
    force: Force = False,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Run a model on raw features."""
    from confser.cli import predicting
    from confser.cli.data import DataOptions

    options = DataOptions(dict(_pairs(arrays, "--array")), ignored or [], [], decimal_comma)
    predicting.predict(model, data, out, options, force, as_json)


@app.command()
def schema(
    name: Annotated[
        str | None,
        Argument(metavar="[NAME]", help="A tag, a family, MODULE:CLASS or a config; else TrainerConfig."),
    ] = None,
    listing: Annotated[bool, Option("--list", help="List the tags, or those of the family.")] = False,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Print a JSON Schema, or the registered tags."""
    from confser.cli import schemas

    if listing:
        schemas.list_tags(name, as_json)
    else:
        schemas.print_schema(name or "TrainerConfig")


def _class(name: str | None) -> type | None:
    return None if name is None else class_named(name, "--class")


def _pairs(given: list[str] | None, option: str) -> list[tuple[str, str]]:
    pairs = []
    for text in given or ():
        key, equals, value = text.partition("=")
        if not (key.strip() and equals):
            raise typer.BadParameter(f"{text!r} is not of the form NAME=VALUE", param_hint=option)
        pairs.append((key.strip(), value.strip()))
    return pairs
