"""`confser convert`."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from click import BadParameter

from confser import checkpoint, serial
from confser.checkpoint import Checkpoints
from confser.cli.inputs import dl4j_files, sources
from confser.cli.inputs.config_files import ConfigFile, read_trainer_config
from confser.cli.inputs.sources import CHECKPOINT_SUFFIXES, Kind
from confser.cli.output.messages import tell
from confser.cli.output.printing import Tables, counted, print_json, say
from confser.errors import CheckpointError, listing, naming, needing_extra
from confser.interop import weights
from confser.interop.weights import files
from confser.serial.secrets import secrets_in
from confser.training import Trainer

_CONFIG_SUFFIXES = (".json", ".yaml", ".yml", ".msgpack")
_SUFFIXES = (*_CONFIG_SUFFIXES, *CHECKPOINT_SUFFIXES, *files.SUFFIXES)


def convert(
    source: Path,
    target: Path,
    cls: type | None,
    part: str | None,
    force: bool,
    dl4j_options: Mapping[str, str],
    as_json: bool,
) -> None:
    suffix = target.suffix.lower()
    if suffix == ".toml":
        raise BadParameter("confser reads TOML but does not write it; use .yaml or .json", param_hint="OUT")
    if suffix not in _SUFFIXES:
        raise BadParameter(f"it must end in one of {', '.join(_SUFFIXES)}", param_hint="OUT")
    if part is not None and suffix in CHECKPOINT_SUFFIXES:
        raise BadParameter("a checkpoint is written whole", param_hint="--part")
    sources.require_free(target, force)
    run = imported = None
    is_torchs = _is_torchs(source)
    is_dl4j = not is_torchs and sources.kind_of(source) is Kind.DL4J
    if is_dl4j and suffix not in files.SUFFIXES:
        run = dl4j_files.load(source, dl4j_options)
        imported = dl4j_files.findings(run.config)

    if is_torchs:
        what = _convert_torchs(source, target, part)
    elif suffix in _CONFIG_SUFFIXES:
        config = _config_in(source, cls, part) if run is None else run.blueprint()
        checkpoint.write_config(target, config)
        if secrets := secrets_in(config):
            tell(f"warning: secrets are never written, so {target} lacks {listing(secrets)}")
        what = "the config"
    elif suffix in CHECKPOINT_SUFFIXES:
        _write_checkpoint(source, run, target)
        what = "a checkpoint"
    else:
        write = partial(_write_weights, part=part, target=target)
        if is_dl4j:
            what = write(dl4j_files.read_weights(source, dl4j_options))
        else:
            what = sources.read_checkpoint(source, write)

    if as_json:
        print_json({"path": target, "bytes": target.stat().st_size, "import": imported})
    else:
        if imported:
            dl4j_files.show(imported, Tables(everything=True))
        say(f"wrote {what} to {target}")


def _write_weights(source: Any, part: str | None, target: Path) -> str:
    return counted(len(weights.save_weights(target, source, part=part)), "array")


def _is_torchs(path: Path) -> bool:
    """Whether it is what `read_checkpoint` takes."""
    if path.is_dir():
        return (
            any(re.fullmatch(r".*model.*\.(safetensors|bin)", each.name) for each in path.iterdir())
            and not Checkpoints(path).steps()
        )
    with path.open("rb") as file:
        start = file.read(128)
    # A zip of torch.save begins with its pickle, and the older format with a pickled magic number.
    is_pickled = (start.startswith(b"PK") and b"data.pkl" in start) or start.startswith(b"\x80\x02\x8a\x0a")
    return (
        is_pickled
        or path.name.lower().endswith(".index.json")
        or (path.suffix.lower() in (".pt", ".pth", ".ckpt") and start.startswith(b"PK"))
    )


def _convert_torchs(source: Path, target: Path, part: str | None) -> str:
    with needing_extra("torch", f"reading {source}"):
        from confser.interop.torch import read_checkpoint
    tree = read_checkpoint(source)
    if target.suffix.lower() in CHECKPOINT_SUFFIXES:
        checkpoint.save(target, tree)
        return "a checkpoint"
    if target.suffix.lower() not in files.SUFFIXES:
        raise BadParameter(f"{source} holds no config", param_hint="OUT")
    has_model = part is None and isinstance(tree, dict) and isinstance(tree.get("model"), dict)
    return _write_weights(tree, "model" if has_model else part, target)


def _config_in(source: Path, cls: type | None, part: str | None) -> Any:
    if sources.kind_of(source).is_config:
        if part is not None:
            raise BadParameter("a config is written whole", param_hint="--part")
        return ConfigFile(source, cls).load(opaque=True)
    configs = sources.read_checkpoint(source, checkpoint.read_index).configs
    place = sources.main_config(source, configs) if part is None else part
    if place not in configs:
        raise CheckpointError(f"{source} has no config at {place!r}, only at {listing(configs)}")
    with naming(source):
        return serial.from_dict(configs[place], opaque=True)


def _write_checkpoint(source: Path, run: Trainer | None, target: Path) -> None:
    if run is not None:
        run.save(target)
    elif sources.kind_of(source).is_config:
        config = read_trainer_config(source)
        Trainer(config.model, config.training).save(target)
    else:
        sources.read_checkpoint(source, lambda file: checkpoint.consolidate(file, target))
