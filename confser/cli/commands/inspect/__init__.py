"""`confser inspect`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from confser import checkpoint
from confser.checkpoint import CheckpointIndex
from confser.cli.commands.inspect import plotting, summary
from confser.cli.commands.inspect.summary import Report
from confser.cli.inputs import dl4j_files, sources, trainer_folders
from confser.cli.inputs.config_files import ConfigFile
from confser.cli.inputs.sources import Kind
from confser.cli.output.messages import explain
from confser.cli.output.printing import Tables, counted, print_json, show_metrics, show_shape
from confser.errors import CheckpointError, naming
from confser.serial import MigrationStep

# What a restore needs to know of torch's and JAX's objects would crowd out the run's own values.
_BOOKKEEPING = frozenset({"@notes", "@runtime", "@shapes", "@kind"})


def inspect(
    path: Path, cls: type | None, plot: Path | None, force: bool, everything: bool, as_json: bool
) -> None:
    if plot is not None:
        plotting.check_target(plot, force)
    elif found := trainer_folders.found_at(path):
        trainer_folders.inspect(found, everything, as_json)
        return
    kind = sources.kind_of(path)
    report: Report = {"path": path, "kind": kind}
    index = None
    if kind.is_config:
        file = ConfigFile(path, cls)
        migrations: list[MigrationStep] = []
        config = file.load(migrations, opaque=True)
        with naming(path):
            report |= summary.of_config(config, file.tree, migrations)
    elif kind is Kind.FOLDER:
        report["checkpoints"], report["path"], index = _folder(path)
    else:
        index = checkpoint.read_index(sources.checkpoint_of(path))
    if index is not None:
        report |= summary.of_checkpoint(index)
        for name, files in ("shards", index.shards), ("packs", index.packs):
            if files:
                report[name] = [
                    {"path": each, "bytes": each.stat().st_size if each.is_file() else None} for each in files
                ]
    if kind is Kind.DL4J:
        del report["format"], report["environment"]
    report["bytes"] = path.stat().st_size if index is None or kind is Kind.DL4J else index.file_bytes
    if plot is not None:
        plotting.draw(plot, path, index, report.get("checkpoints", []))
    if as_json:
        print_json(report)
    else:
        _show(report, Tables(everything), everything)


def _folder(folder: Path) -> tuple[list[Report], Path, CheckpointIndex]:
    """Every checkpoint, and the latest whose index is sound: finding one that is wholly so would read it."""
    latest: tuple[Path, CheckpointIndex] | None = None

    def report(path: Path, step: int) -> Report:
        nonlocal latest
        try:
            latest = path, checkpoint.read_index(path)
        except CheckpointError as error:
            return {"step": step, "path": path, "metrics": {}, "problem": explain(error)}
        return {"step": step, "path": path, "metrics": latest[1].metrics, "problem": None}

    listed = list(sources.reports_on(folder, report))
    if latest is None:
        raise CheckpointError(f"no checkpoint in {folder} can be read: {listed[-1]['problem']}")
    return listed, *latest


def _show(report: Report, tables: Tables, everything: bool) -> None:
    rows = [
        (each["path"].name, each["problem"] or show_metrics(each["metrics"]))
        for each in reversed(report.get("checkpoints", []))
    ]
    tables.show("Checkpoints", rows)
    tables.show(str(report["path"]), _about_file(report))
    for run in report["runs"]:
        _show_run(run, tables)
    for optimizer in report["optimizers"]:
        _show_optimizer(optimizer, tables, alone=len(report["runs"]) == len(report["optimizers"]) == 1)
    tables.show("Configs", [(path or "the root", call) for path, call in report["configs"].items()])
    rows = [
        (path, show_shape(array["shape"]), array["dtype"], array["size"])  # type: ignore[misc]
        for path, array in report.get("arrays", {}).items()
    ]
    tables.show("Arrays", rows, ("path", "shape", "dtype", "size"))
    values = report.get("values", {}).items()
    tables.show(
        "Values", [pair for pair in values if everything or _BOOKKEEPING.isdisjoint(pair[0].split("/"))]
    )
    tables.show("Versions", _about_versions(report["versions"]))
    for run in report["runs"]:
        if run.get("import"):
            dl4j_files.show(run["import"], tables)


def _listed(entries: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in entries.items())


def _at(title: str, path: str) -> str:
    return f"{title} at {path}" if path else title


def _about_file(report: Report) -> Iterator[tuple[str, str]]:
    kind = f"checkpoint, format {report['format']}" if "format" in report else report["kind"]
    yield "file", f"{kind}, {report['bytes']:,} bytes"
    for rank, shard in enumerate(report.get("shards", ())):
        size = "missing" if shard["bytes"] is None else f"{shard['bytes']:,} bytes"
        yield f"shard {rank}", f"{shard['path'].name}, {size}"
    if sizes := [pack["bytes"] for pack in report.get("packs", ())]:
        missing = f"; {sizes.count(None):,} missing" if None in sizes else ""
        yield "packs", f"{len(sizes):,}, with {sum(filter(None, sizes)):,} bytes{missing}"
    if "environment" in report:
        yield "written with", _listed(report["environment"])
    if report.get("metrics") and not report["runs"]:
        yield "metrics", show_metrics(report["metrics"])


def _about_progress(run: Report) -> Iterator[tuple[str, str]]:
    further = f" and {counted(run['position'], 'example')}" if run["position"] else ""
    yield "done", f"{counted(run['step'], 'step')}; {counted(run['epoch'], 'epoch')}{further}"
    if run["stop_reason"]:
        yield "stopped", run["stop_reason"]
    if run["metrics"]:
        yield "last epoch", show_metrics(run["metrics"])
    for use, arrays in run["data"].items():
        yield from ((f"{use} {name}", fingerprint) for name, fingerprint in arrays.items())
    yield "computed with", _listed(run["environment"])


def _show_run(run: Report, tables: Tables) -> None:
    if "step" in run:
        tables.show(_at("Run", run["path"]), _about_progress(run))
    rows, previous = [], None
    for layer in run["layers"]:
        feeding = "" if layer["inputs"] in ([], [previous]) else f" of {', '.join(layer['inputs'])}"
        size = "?" if layer["parameters"] is None else layer["parameters"]
        rows.append((layer["name"], (layer["config"] or "?") + feeding, show_shape(layer["output"]), size))
        previous = layer["name"]
    tables.show(_at("Layers", run["path"]), rows, ("name", "layer", "output", "parameters"))
    tables.show(_at("Training", run["path"]), run.get("training", {}).items())


def _show_optimizer(optimizer: Report, tables: Tables, alone: bool) -> None:
    """Parameters with the same settings share a number, under which those are shown once."""
    place, parameters = "" if alone else optimizer["path"], optimizer["parameters"]
    numbers: dict[tuple[tuple[str, str, str], ...], int] = {}
    rows = []
    for each in parameters:
        settings = tuple(
            (name, setting["value"], setting["from"])
            for name, setting in each["settings"].items()
            if setting["value"] not in ("[]", "None") or setting["from"] != "default"
        )
        number = numbers.setdefault(settings, len(numbers) + 1)
        rows.append((each["name"], show_shape(each["shape"]), each["dtype"], each["size"], number))
    title = f"{_at('Parameters', place)}: {counted(sum(each['size'] for each in parameters), 'value')}"
    if not alone:
        title += f", at step {optimizer['step']:,} and epoch {optimizer['epoch']:,}"
    tables.show(title, rows, ("name", "shape", "dtype", "size", "settings"))
    tables.show(
        _at("Settings", place),
        [
            ("" if line else number, *setting)
            for settings, number in numbers.items()
            for line, setting in enumerate(settings)
        ],
        ("", "setting", "value", "from"),
    )
    slices = [(each["name"], _about_slices(each["state"])) for each in parameters if each["state"]]
    tables.show(_at("State slices", place), slices)


def _about_slices(slices: list[Report]) -> str:
    return "  ".join(
        f"{at['slot']} {at['dtype']}[{at['offset']}:{at['offset'] + at['size']}]" for at in slices
    )


def _about_versions(versions: list[Report]) -> Iterator[tuple[str, str]]:
    groups: dict[str, list[str]] = {}
    for each in versions:
        version, installed = each["version"], each["installed"]
        if installed is None:
            label = f"version {version}, not installed"
        else:
            label = f"version {version}, {'current' if version == installed else f'installed is {installed}'}"
        groups.setdefault(label, []).append(each["tag"].removeprefix("confser."))
    yield from ((label, ", ".join(tags)) for label, tags in groups.items())
